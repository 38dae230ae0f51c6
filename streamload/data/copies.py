"""Copies the lists and dicts of samples, so that a user's function may change them in place."""

import copy
from collections import UserDict
from typing import Any

from streamload.data.groups import Group

_CONTAINERS = (list, dict, tuple, set, UserDict)
_NO_CONTAINERS = {int, float, str, bytes, bool, type(None)}


def with_own_containers(samples: list[Any]) -> list[Any]:
    """The samples with new lists, dicts and sets at every depth. Arrays and other objects are shared."""
    if not any(issubclass(kind, _CONTAINERS) for kind in set(map(type, samples))):
        return samples
    return [_copied(sample, {}) if isinstance(sample, _CONTAINERS) else sample for sample in samples]


def _copied(value: Any, seen: dict[int, Any]) -> Any:
    """`seen` has the copies that were begun, by the original's id, since a container may hold itself."""
    if id(value) in seen:
        return seen[id(value)]
    if isinstance(value, tuple):
        members = [_copied(each, seen) if isinstance(each, _CONTAINERS) else each for each in value]
        return tuple(members) if type(value) is tuple else value._make(members) if hasattr(value, "_make") else value
    if type(value) not in (list, dict, set, Group) and not _is_plain_subclass(value):
        return value
    new = seen[id(value)] = list(value) if type(value) is Group else copy.copy(value)
    if isinstance(value, set) or (isinstance(value, list) and set(map(type, value)) <= _NO_CONTAINERS):
        return new
    for key, member in enumerate(value) if isinstance(value, list) else value.items():
        if isinstance(member, _CONTAINERS):
            new[key] = _copied(member, seen)
    return new


def _is_plain_subclass(value: Any) -> bool:
    """Whether copying it is safe. Other subclasses may be frozen, lazy, or need arguments that a copy would lack."""
    return type(value).__module__ == "collections" or type(value).__name__ == "BatchEncoding"
