"""Uses the `state_dict` and `load_state_dict` of a user's dataset, iterator or sampler."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import suppress
from itertools import repeat
from typing import Any

_DEEPEST = 64


def has_state(value: Any) -> bool:
    """Whether it has both methods, and its state is not known to lose samples."""
    methods = callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))
    return methods and not _has_shuffle_buffer(value, _DEEPEST)


def _has_shuffle_buffer(value: Any, depth: int) -> bool:
    """Whether it is, or holds, a shuffled Hugging Face `IterableDataset`, whose state leaves out the buffered rows."""
    if type(value).__name__ == "BufferShuffledExamplesIterable":
        return True
    members = [each for member in getattr(value, "__dict__", {}).values() for each in _first_members(member)]
    theirs = (each for each in members if type(each).__module__ == "datasets.iterable_dataset")
    return depth > 0 and any(_has_shuffle_buffer(each, depth - 1) for each in theirs)


def _first_members(value: Any) -> list[Any]:
    return list(value[:_DEEPEST]) if type(value) in (list, tuple) else [value]


def iterate_from(items: Any, state: Any) -> Any:
    """An iterator that goes on from a state of the iterable.

    Most iterables want their state before they are iterated. One whose `__iter__` makes its state, or resets it, wants
    it afterwards.
    """
    if inspect.isgeneratorfunction(type(items).__iter__):  # None of it runs before the first item.
        items.load_state_dict(copy.deepcopy(state))
        return iter(items)
    loaded = None
    with suppress(AttributeError):
        items.load_state_dict(copy.deepcopy(state))
        loaded = repr(items.state_dict())
    iterator = iter(items)
    if repr(items.state_dict()) not in (loaded, repr(state)):
        items.load_state_dict(copy.deepcopy(state))
    return iterator


def only_next(iterator: Any) -> Iterator[Any]:
    """The iterator's items. `islice` and its like would call its `__iter__`, which may start it anew."""
    return iterator if inspect.isgenerator(iterator) else map(next, repeat(iterator))
