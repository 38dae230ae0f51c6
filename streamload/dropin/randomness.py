"""Saves and sets the random generators that datasets and samplers draw from."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch

Generators: TypeAlias = Mapping[str, Any]
States: TypeAlias = dict[str, Any]
"""The states of some generators, by their names, as plain values."""

GLOBAL: Generators = {"torch": torch.default_generator, "python": random, "numpy": np.random}
_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def held_by(owners: Mapping[str, Any]) -> Generators:
    """The generators among the attributes of these objects."""
    members = ((f"{name}.{key}", each) for name, owner in owners.items() for key, each in _attributes(owner).items())
    return {name: each for name, each in members if isinstance(each, _KINDS) and type(each) is not random.SystemRandom}


def _attributes(owner: Any) -> dict[str, Any]:
    return getattr(owner, "__dict__", {})


def states_of(generators: Generators) -> States:
    return {name: _state_of(each) for name, each in generators.items()}


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return _without_arrays(generator.bit_generator.state)
    return _without_arrays(generator.get_state(legacy=False))


def _without_arrays(state: Mapping[str, Any]) -> dict[str, Any]:
    """Numpy's state with each array as its dtype and bytes, so that states can be compared."""
    return {
        key: _without_arrays(each)
        if type(each) is dict
        else (each.dtype.str, each.tobytes())
        if type(each) is np.ndarray
        else each
        for key, each in state.items()
    }


def _with_arrays(state: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _with_arrays(each)
        if type(each) is dict
        else np.frombuffer(each[1], each[0])
        if type(each) is tuple
        else each
        for key, each in state.items()
    }


def set_states(generators: Generators, states: States) -> None:
    """Sets those of the generators that have a state."""
    for name in generators.keys() & states.keys():
        generator, state = generators[name], states[name]
        if isinstance(generator, torch.Generator):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        elif generator is random or isinstance(generator, random.Random):
            generator.setstate(state)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = _with_arrays(state)
        else:
            generator.set_state(_with_arrays(state))


def changed(old: States, new: States) -> States:
    """Those of the new states that differ from the old."""
    return {name: state for name, state in new.items() if old.get(name) != state}


@contextmanager
def undone(generators: Generators) -> Iterator[None]:
    """Whatever is drawn inside leaves no trace in these generators."""
    before = states_of(generators)
    try:
        yield
    finally:
        set_states(generators, before)
