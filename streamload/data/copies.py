"""Copies samples, so that a user's code may change them in place.

`copy.deepcopy` would not do: it takes the whole storage of a tensor's row, and follows a sample into files and models.
"""

import array
import copy
import dataclasses
import enum
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import MemberDescriptorType, ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from streamload.data.groups import Group

_Seen: TypeAlias = dict[int, Any]
"""The copies that were begun, by the original's id, since a value may hold itself."""
_IMMUTABLE = frozenset({int, float, str, bytes, bool, type(None)})
_CONTAINERS = dict, list, set, deque, bytearray, array.array
_MANY_REFERENCES = 16
_LARGE_BYTES = 16_000_000
"""A read-only array of this size is shared. It is usually a mapped file, of which a function wants only a piece."""


def own_copies(values: list[Any]) -> list[Any]:
    """The values with nothing in common with the given ones, or with each other, that could be changed in place."""
    if not any(map(_copier, set(map(type, values)))):
        return values
    return [_copied(value, {}, is_whole=True) for value in values]


def _copied(value: Any, seen: _Seen, *, is_whole: bool = False) -> Any:
    if (copier := _copier(type(value))) is None:  # type: ignore[arg-type]
        return value
    if copier is _object and not is_whole and id(value) not in seen and _is_only_referred_to(value):
        return value
    if (new := seen.get(id(value))) is None:
        new = seen[id(value)] = copier(value, seen)
    return new


def _is_only_referred_to(value: Any) -> bool:
    """Whether an object in a sample is no part of it, such as its corpus or its speaker.

    A copy of a corpus for each sample would take for ever, and a copy of a speaker would not equal the speaker.
    """
    if isinstance(value, _CONTAINERS):
        return False
    if sys.getrefcount(value) > _MANY_REFERENCES:
        return True
    kind: Any = type(value)
    if kind.__eq__ is not object.__eq__ or not kind.__dictoffset__:
        return False
    return {_array, _image}.isdisjoint(map(_copier, map(type, vars(value).values())))


@lru_cache(1024)
def _copier(kind: type) -> Callable[[Any, _Seen], Any] | None:
    """How to copy values of a type. None for those that cannot change, and for tools such as files and models."""
    if kind in (dict, list, Group):
        return _dict if kind is dict else _list
    if issubclass(kind, np.ndarray | np.void | torch.Tensor):
        return _array
    if issubclass(kind, tuple):
        return _tuple if kind is tuple or hasattr(kind, "_make") else None
    if hasattr(kind, "getbands"):
        return _image
    tools = Callable, Iterator, ModuleType, enum.Enum, random.Random, torch.utils.data.Dataset
    if is_hashed_by_value(kind) or issubclass(kind, tools) or hasattr(kind, "__del__") or hasattr(kind, "__exit__"):  # type: ignore[arg-type]
        return None
    holds_values = issubclass(kind, _CONTAINERS)
    return _object if holds_values or kind.__dictoffset__ or hasattr(kind, "__slots__") else None


def is_hashed_by_value(kind: Any) -> bool:
    """Such values, like dates and paths, do not change. A frozen dataclass may still hold arrays."""
    return kind.__hash__ not in (None, object.__hash__) and not dataclasses.is_dataclass(kind)


def _dict(value: dict[Any, Any], seen: _Seen) -> dict[Any, Any]:
    new = seen[id(value)] = value.copy()
    for key, member in value.items():
        if type(member) not in _IMMUTABLE:
            new[key] = _copied(member, seen)
    return new


def _list(value: list[Any], seen: _Seen) -> list[Any]:
    new = seen[id(value)] = list(value)
    if not _IMMUTABLE.issuperset(map(type, value)):
        new[:] = [_copied(member, seen) for member in value]
    return new


def _tuple(value: tuple[Any, ...], seen: _Seen) -> tuple[Any, ...]:
    return tuple.__new__(type(value), [_copied(member, seen) for member in value])


def _array(value: Any, seen: _Seen) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    if value.nbytes >= _LARGE_BYTES and not value.flags.writeable:
        return value
    return copy.deepcopy(value) if value.dtype.hasobject else value.copy(order="K")


def _image(value: Any, seen: _Seen) -> Any:
    """A Pillow image of the same class, which its own `copy` is not. One with several frames is an open file."""
    with suppress(Exception):  # A damaged image fails again in the user's function, which may skip it.
        if not getattr(value, "is_animated", False):
            pixels, new = value.copy(), object.__new__(type(value))
            vars(new).update(vars(value) | vars(pixels))
            return new
    return value


def _object(value: Any, seen: _Seen) -> Any:
    """A copy with copies of its members and attributes. One that cannot be made in any way is shared."""
    with suppress(Exception):
        if hasattr(type(value), "__deepcopy__"):
            with _CloningTensors():
                return copy.deepcopy(value)
        try:
            new = seen[id(value)] = copy.copy(value)
        except Exception:  # It is frozen, or has a `__getattr__` that fails on an empty object.
            new = seen[id(value)] = (dict if isinstance(value, dict) else object).__new__(type(value))
        if new is value:
            return value
        if isinstance(value, dict):
            dict.update(new, {key: _copied(member, seen) for key, member in dict.items(value)})
        elif isinstance(value, list | deque):
            new.clear()
            new.extend([_copied(member, seen) for member in value])
        if (attributes := vars(value) if type(value).__dictoffset__ else None) is value:
            object.__setattr__(new, "__dict__", new)
        elif attributes:
            vars(new).update(_copied(attributes, seen))
        for slot in _slots(type(value)):  # type: ignore[arg-type]
            with suppress(AttributeError):
                slot.__set__(new, _copied(slot.__get__(value), seen))
        return new
    return value


@lru_cache(1024)
def _slots(kind: type) -> list[MemberDescriptorType]:
    owners = [vars(each) for each in kind.__mro__ if "__slots__" in vars(each)]
    return [each for owner in owners for each in owner.values() if isinstance(each, MemberDescriptorType)]


class _CloningTensors(TorchFunctionMode):
    """Inside it, the deep copy of a tensor holds its own values alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is torch.Tensor.__deepcopy__ else func(*args, **(kwargs or {}))
