"""Windows with offsets for each field: one sample for each row, with the edge row repeated past a sequence's ends."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamload import arguments
from streamload.data import measure
from streamload.data.block import PART, ROW, SHARD, Block, Describe, Key
from streamload.data.columns import MISSING, Array, Column, Fixed, Indices, Objects, Ragged, ranges
from streamload.errors import FieldError
from streamload.formats.lerobot import EPISODE
from streamload.transforms.overlaps import Overlaps
from streamload.transforms.windows import Surrounded, Windows, as_elements, listed_windows

_WIDEST_STEP = 16
"""Offsets that lie further apart are copied, since padding short sequences for them could take far more memory."""


@dataclass(frozen=True, kw_only=True)
class OffsetWindows(Windows):
    """`Dataset.windows` with a dict. Its `size` covers a row and all the rows at its offsets."""

    offsets: tuple[tuple[Key, tuple[int, ...]], ...]
    episode_starts: tuple[tuple[int, ...], ...] = ()
    """For a robot's steps without a `by`: the rows at which episodes begin, in each shard."""

    keeps_rows = True

    @property
    def context(self) -> tuple[int, int]:
        after = max(0, *(max(offsets) for _, offsets in self.offsets))
        return self.span - 1 - after, after

    def identity(self) -> str:
        by = "a function" if callable(self.by) else EPISODE if self.episode_starts else self.by
        return f"windows({ {name: list(offsets) for name, offsets in self.offsets} }, by={by})"

    def begins(self, rows: Block, gaps: Array, describe: Describe) -> Array:
        if rows.form is not dict:
            raise FieldError(f"windows with offsets need samples that are dicts, unlike {describe(rows.origin[0])}")
        begins: Array = gaps[1:] | (np.diff(self._sequences(rows, describe)) != 0)
        return begins

    def over_rows(self, around: Surrounded, begins: Array, describe: Describe) -> tuple[Block, Overlaps]:
        rows, own = around.rows, np.arange(around.start, around.stop)
        borders = np.concatenate([[0], np.flatnonzero(begins) + 1, [len(rows)]])
        sequence = np.searchsorted(borders, own, side="right")
        places = _Places(own, borders[sequence - 1], borders[sequence] - 1)
        columns = dict(rows.take(own).trimmed().columns or {})
        for name, offsets in self.offsets:
            if (mask := f"{name}_is_pad") in columns:
                raise FieldError(f"windows would overwrite the field {mask!r} of {describe(rows.origin[0])}")
            columns[name], columns[mask] = places.windows(rows.column(name, describe), np.array(offsets))
        origin, lasts = rows.origin[own], own + self.context[1]
        firsts = np.maximum(lasts - (self.span - 1), places.firsts)
        overlaps = Overlaps(origin, firsts, np.minimum(lasts, places.lasts), rows.origin)
        return replace(rows, origin=origin, columns=columns), overlaps

    def _sequences(self, rows: Block, describe: Describe) -> Indices:
        """A number for each row, which changes where a sequence ends."""
        if self.by is not None:
            return measure.groups(rows, self.by, describe)[0]
        if not self.episode_starts:
            return np.zeros(len(rows), np.int64)
        starts = self.episode_starts[rows.origin[0, SHARD]]
        if EPISODE in (rows.columns or ()) or not starts or rows.origin[:, PART].any():
            return measure.groups(rows, EPISODE, describe)[0]
        # The field was left out or renamed, but the rows' numbers still tell their episodes.
        return np.searchsorted(starts, rows.origin[:, ROW], side="right")


@dataclass(frozen=True)
class _Places:
    """Consecutive rows, each with the first and the last row of its sequence."""

    rows: Indices
    firsts: Indices
    lasts: Indices

    def windows(self, column: Column, offsets: Indices) -> tuple[Column, Column]:
        """Each row's window of a column, and the mask of its padding."""
        elements = as_elements(column)
        index, padded, starts, step = self._layout(offsets)
        sizes = np.full(len(starts), len(offsets))
        mask = Ragged([padded], np.zeros_like(starts), starts, sizes, step, fixed=True, windows=True)
        if isinstance(elements, Fixed):
            return replace(mask, chunks=[elements.values[index]], plain=elements.plain), mask
        items = Objects([None if value is MISSING else value for value in elements.tolist()]).take(index).values
        return listed_windows(items, starts, sizes, step, isinstance(elements, Objects) and elements.nested), mask

    def _layout(self, offsets: Indices) -> tuple[Indices, Any, Indices, int]:
        """The rows to lay end to end, which of those are padding, and each window's start and step among them."""
        steps = np.diff(offsets)
        step = int(steps[0]) if len(steps) else 1
        if 0 < step <= _WIDEST_STEP and (steps == step).all():  # Each sequence is padded once, and windows overlap.
            begins = np.flatnonzero(np.diff(self.firsts, prepend=-1))
            counts = np.diff(begins, append=len(self.rows))
            lengths = counts + offsets[-1] - offsets[0]
            wanted, owners = ranges(self.rows[begins] + offsets[0], lengths), begins.repeat(lengths)
            starts = ranges(lengths.cumsum() - lengths, counts)
        else:
            numbers = np.arange(len(self.rows))
            wanted, owners = (self.rows[:, None] + offsets).ravel(), numbers.repeat(len(offsets))
            starts, step = numbers * len(offsets), 1
        index = wanted.clip(self.firsts[owners], self.lasts[owners])
        return index, index != wanted, starts, step


def checked_offsets(fields: Mapping[Key, Iterable[int]], by: measure.By | None, pad: str) -> OffsetWindows:
    """The transform for `Dataset.windows` with a dict, after checking its arguments."""
    arguments.choice("pad", pad, "edge")
    named = []
    for name in arguments.fields("the fields of windows", list(fields)):
        given = fields[name]
        offsets = np.asarray(list(given) if isinstance(given, Iterable) and not isinstance(given, bytes) else given)
        if not offsets.size:
            raise ValueError(f"the offsets of {name!r} are empty")
        if offsets.ndim != 1 or offsets.dtype.kind not in "iu":
            raise TypeError(f"the offsets of {name!r} must be whole numbers of rows, as [-1, 0] is, not {given!r:.60}")
        named.append((name, tuple(offsets.tolist())))
    every = [0, *(offset for _, offsets in named for offset in offsets)]
    return OffsetWindows(
        size=max(every) - min(every) + 1,
        stride=1,
        dilation=1,
        along=None,
        by=None if by is None else measure.check_by(by),
        partial=False,
        offsets=tuple(named),
    )
