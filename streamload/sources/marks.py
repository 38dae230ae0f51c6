"""Tells whether two iterations of a user's iterable give the same items, though they may augment them differently."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
import xxhash

from streamload.data.columns import Array
from streamload.data.copies import is_hashed_by_value
from streamload.data.dtypes import as_array
from streamload.errors import ReplayError, StreamloadError

Marks: TypeAlias = dict[str, int]
"""A hash of each field of an item, the same in every process. States hold these, so they must never change."""
Marked: TypeAlias = tuple[int, int, Marks]
"""A lap, a position in it, and the marks of the item there."""
_LABEL = "#"
"""It ends the name of a field that is one whole number or text, which augmentation rarely changes."""
_MOST_MEMBERS, _SHORT_LIST, _DEEPEST, _ELEMENTS = 32, 8, 3, 1024
_FIRST_PLACES, _FIRST_OF_A_TRAIL, _LAST_OF_A_TRAIL = 256, 8, 4


def marks_of(value: Any, name: str = "", depth: int = _DEEPEST, *, may_label: bool = True) -> Marks:
    if not depth or not (members := _members(value)):
        is_whole, mark = mark_of(value)
        return {name + _LABEL if may_label and is_whole else name: mark}
    # A list of one type may as well be tokens, of which augmentation changes some.
    may_label &= not isinstance(value, list) or len(set(map(type, value))) > 1
    marks: Marks = {}
    for key, member in members[:_MOST_MEMBERS]:
        marks |= marks_of(member, f"{name}.{key}", depth - 1, may_label=may_label)
    return marks


def mark_of(value: Any) -> tuple[bool, int]:
    """Whether a value is one whole number or text, and a hash of some of it."""
    if isinstance(value, torch.Tensor):
        value = as_array(value) if value.is_cpu and not (value.is_nested or value.is_quantized) else None
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if isinstance(value, list) and value and isinstance(value[0], int | float):
        value = value if (numbers := as_array(value)) is None else numbers
    if isinstance(value, np.ndarray):
        some = value.flat[:: 1 + value.size // _ELEMENTS]
        value = some.tolist() if value.dtype.hasobject else some.tobytes()
    encoded = value if isinstance(value, bytes) else _text(value).encode(errors="replace")
    return isinstance(value, int | str), xxhash.xxh32_intdigest(encoded)


def _members(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value)) if len(value) <= _SHORT_LIST else []
    if dataclasses.is_dataclass(value):
        return [(each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value)]
    if callable(value) or isinstance(value, torch.Tensor | np.ndarray):
        return []
    return [(key, member) for key, member in getattr(value, "__dict__", {}).items() if not key.startswith("_")]


def _text(value: Any, depth: int = _DEEPEST) -> str:
    """It is empty for objects whose text may hold an address, or differ between processes."""
    if isinstance(value, list | tuple) and depth:
        return f"{len(value)} {[_text(each, depth - 1) for each in value[:: 1 + len(value) // _SHORT_LIST]]}"
    if isinstance(value, str | frozenset | tuple):
        return value if isinstance(value, str) else ""
    return text if is_hashed_by_value(type(value)) and " at 0x" not in (text := str(value)) else ""


def differing(first: Iterable[Marks], second: Iterable[Marks]) -> set[str]:
    """The fields in which any of the first items is unlike its counterpart."""
    return {name for one, other in zip(first, second, strict=False) for name, _ in one.items() ^ other.items()}


def varying(items: Sequence[Marks]) -> set[str]:
    """The fields that tell these items apart."""
    return differing(items, items[1:])


def is_label(name: str) -> bool:
    return name.endswith(_LABEL)


def are_other_items(changed: set[str], telling: set[str]) -> bool:
    """Whether augmentation cannot explain the changed fields: one is a label, or no other tells items apart."""
    return bool(changed) and (any(map(is_label, changed)) or changed >= telling)


class Trail:
    """The marks of a few items that an iterable has given, by which a restore tells whether it gives them again."""

    def __init__(self) -> None:
        self._marks: dict[tuple[int, int, int], Marks] = {}
        """By epoch, lap and position."""
        self.go_on(0, (), checks=False)

    def go_on(self, epoch: int, saved: Iterable[Marked], *, checks: bool) -> None:
        """Begins a pass with the marks of its checkpoint."""
        self._marks = {(epoch, lap, position): marks for lap, position, marks in saved}
        self.expected, known = dict(self._marks) if checks else {}, list(self._marks.values())
        self._changed, self._telling = set[str](), varying(known) or {name for each in known for name in each}

    def note(self, epoch: int, lap: int, first: int, items: list[Any], what: str) -> None:
        """Is shown each block. It raises if these are not the items that the checkpoint has seen."""
        for key in [key for key in self.expected if (epoch, lap, first) <= key < (epoch, lap, first + len(items))]:
            self._changed |= differing([self.expected.pop(key)], [marks_of(items[key[2] - first])])
        if are_other_items(self._changed, self._telling):
            raise ReplayError(
                f"{what} does not repeat itself: it gives other items than when the state was saved, so going on would "
                "lose and repeat samples. Seed its order by the epoch that its set_epoch is told, or hold its "
                "generator in a state_dict, or leave chance to shuffle=True and map(random=True). To give up the rest "
                "of this epoch, call loader.set_epoch(loader.epoch + 1)"
            )
        for index, item in enumerate(items[: max(1, _FIRST_OF_A_TRAIL - first)]):
            self._marks[epoch, lap, first + index] = marks_of(item)

    def between(self, epoch: int, lap: int, stop: tuple[int, int]) -> tuple[Marked, ...]:
        """From a lap up to a lap and position: the first, the last, and ever fewer between. It forgets the others."""
        keys, kept, scale = sorted(key for key in list(self._marks) if key < (epoch, *stop)), [], None
        for key in keys:
            scale, before = (*key[:2], key[2].bit_length()), scale
            if key >= (epoch, lap) and (
                key[2] < _FIRST_OF_A_TRAIL or scale != before or key in keys[-_LAST_OF_A_TRAIL:]
            ):
                kept.append((*key[1:], self._marks[key]))
            else:
                del self._marks[key]
        return tuple(kept)


class Places:
    """The marks of the items at some places of an iterable, which every iteration of it must agree with.

    It keeps the first places and ever fewer of the later ones: a few thousand in all.
    """

    def __init__(self) -> None:
        self._marks: dict[int, Marks] = {}
        self._varying: set[str] = set()
        self._differing: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._marks)

    def check(self, items: list[Any] | Array, first: int, what: str) -> None:
        """Notes or compares consecutive items, from the place `first` on."""
        step = 1 << (first // _FIRST_PLACES).bit_length()
        indices = range(-first % step, len(items), step)
        found = [marks_of(items[index]) for index in indices]
        known = [self._marks.setdefault(first + index, marks) for index, marks in zip(indices, found, strict=True)]
        # New sets, since the other side of the split may be reading these on its thread.
        self._differing = self._differing | differing(known, found)
        self._varying = self._varying | varying([self._marks.get(0, {}), *known])
        if are_other_items(self._differing, self._varying):
            raise StreamloadError(
                f"split goes by each item's place, but {what} gives other items there each time that it is iterated, "
                "so they would be on both sides. Give split a by= that tells the items apart, or shuffle and augment "
                "after the split"
            )
