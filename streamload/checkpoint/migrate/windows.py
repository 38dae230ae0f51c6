"""Windows over rows, as they were when a block had those that end in it."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from streamload.data import measure
from streamload.data.block import PART, ROW, SHARD, Block, Describe, join
from streamload.data.columns import MISSING, Column, Fixed, Indices, Objects, Ragged, ranges
from streamload.formats.lerobot import EPISODE
from streamload.kernels.spans import compact
from streamload.transforms.infer_dtypes import infer
from streamload.transforms.offsets import OffsetWindows
from streamload.transforms.windows import Windows

POSITION, ORDINAL, LEFT_OUT = range(5, 8)
"""Further columns of an origin: its stored row's position and count, and how many rows splits have left out before."""


class Tail(NamedTuple):
    """The last rows before a block."""

    rows: Block | None = None
    seen: int = 0
    """How many rows their sequence has had."""
    sure: bool = True
    """False while it was begun in the middle of a shard, and may still be wrong."""


def rows_back(windows: Windows) -> int:
    """So many of the last rows may begin windows that are not given yet."""
    if isinstance(windows, OffsetWindows):
        return max(0, *(max(offsets) for _, offsets in windows.offsets))
    return windows.span - 1


def over_rows(
    windows: Windows, block: Block, tail: Tail, describe: Describe, *, final: bool, consecutive: bool
) -> tuple[Block, Tail]:
    """With `consecutive`, a row's number tells its place in the sequence."""
    rows = join([tail.rows, block.by_field(describe)] if tail.rows else [block]).by_field(describe)
    if not len(rows):
        return rows, tail
    index, old, span = np.arange(len(rows)), len(tail.rows or ()), windows.span
    begins = np.append(False, (np.diff(_sequences(windows, rows, describe)) | np.diff(rows.origin[:, LEFT_OUT])) != 0)
    if isinstance(windows, OffsetWindows):
        kept, lag = rows.take(index[max(0, len(rows) - span + 1) :]), rows_back(windows)
        own = np.arange(max(0, old - lag), len(rows) - lag * (not final))
        made = _with_offsets(windows, rows, own, begins, describe) if len(own) else join([])
        return made, Tail(kept.with_columns(compact), sure=tail.sure or len(kept) == span - 1)
    anchored = consecutive and windows.by is None
    place = index - np.maximum.accumulate(
        np.where(begins, index, -rows.origin[0, ROW] if anchored else old - tail.seen)
    )
    starts = index[(index >= max(old, span - 1)) & (place >= span - 1) & ((place - span + 1) % windows.stride == 0)]
    starts, sizes = starts - (span - 1), np.full(len(starts), windows.size)
    if windows.partial:
        lasts = index[np.append(begins[1:], final)]
        lengths = place[lasts] + 1
        skipped = np.maximum(0, (lengths - span) // windows.stride + 1) * windows.stride
        firsts, rest = lasts - place[lasts] + skipped, -((skipped - lengths) // windows.dilation)
        wanted = (rest > 0) & (firsts >= 0) & ((skipped == 0) | (skipped - windows.stride + span != lengths))
        order = np.argsort(starts := np.append(starts, firsts[wanted]), kind="stable")
        starts, sizes = starts[order], np.append(sizes, rest[wanted])[order]
    columns = {
        key: _stacked(_elements(column), starts, sizes, windows.dilation, whole=not windows.partial)
        for key, column in (rows.columns or {}).items()
    }
    kept = rows.take(index[-min(span, int(place[-1]) + 1) :]).with_columns(compact)
    sure = tail.sure or bool(begins.any()) or ((anchored or windows.stride == 1) and len(kept) == span)
    return replace(rows, origin=rows.origin[starts], columns=columns), Tail(kept, int(place[-1]) + 1, sure)


def _sequences(windows: Windows, rows: Block, describe: Describe) -> Indices:
    """A number for each row, which changes where a sequence ends."""
    if windows.by is not None:
        return measure.groups(rows, windows.by, describe)[0]
    if not (isinstance(windows, OffsetWindows) and windows.episode_starts):
        return np.zeros(len(rows), np.int64)
    starts = windows.episode_starts[rows.origin[0, SHARD]]
    if EPISODE in (rows.columns or ()) or not starts or rows.origin[:, PART].any():
        return measure.groups(rows, EPISODE, describe)[0]
    return np.searchsorted(starts, rows.origin[:, ROW], side="right")


def _with_offsets(windows: OffsetWindows, rows: Block, own: Indices, begins: Any, describe: Describe) -> Block:
    """The columns are laid out as they were, since their bytes have sized the pools."""
    borders = np.concatenate([[0], np.flatnonzero(begins), [len(rows)]])
    sequence = np.searchsorted(borders, own, side="right")
    columns = dict(rows.take(own).trimmed().columns or {})
    for name, offsets in windows.offsets:
        step = offsets[1] - offsets[0] if len(offsets) > 1 else 1
        if 0 < step <= 16 and (np.diff(offsets) == step).all():
            firsts = np.flatnonzero(np.diff(sequence, prepend=-1))
            counts = np.diff(firsts, append=len(own))
            lengths = counts + offsets[-1] - offsets[0]
            wanted, owners = ranges(own[firsts] + offsets[0], lengths), sequence[firsts].repeat(lengths)
            starts = ranges(lengths.cumsum() - lengths, counts)
        else:
            wanted, owners = (own[:, None] + np.array(offsets)).ravel(), sequence.repeat(len(offsets))
            starts, step = np.arange(len(own)) * len(offsets), 1
        index, sizes = wanted.clip(borders[owners - 1], borders[owners] - 1), np.full(len(own), len(offsets))
        values = _elements(rows.column(name, describe)).take(index)
        for key, column in {name: values, f"{name}_is_pad": Fixed(index != wanted)}.items():
            stacked = _stacked(column, starts, sizes, step, whole=True)
            columns[key] = replace(stacked, fixed=True) if isinstance(stacked, Ragged) else stacked
    return replace(rows, origin=rows.origin[own], columns=columns)


def _elements(column: Column) -> Column:
    elements = infer(column)
    if isinstance(elements, Ragged) and (elements.lengths == elements.lengths[0]).all():
        return Fixed(elements.stacked(), elements.plain)
    return elements


def _stacked(elements: Column, starts: Indices, sizes: Indices, step: int, *, whole: bool) -> Column:
    if isinstance(elements, Fixed):
        chunks = [np.ascontiguousarray(elements.values)]
        return Ragged(chunks, np.zeros_like(starts), starts, sizes, step, elements.plain, windows=whole)
    items = [None if value is MISSING else value for value in elements.tolist()]
    listed = [items[start : start + size * step : step] for start, size in zip(starts, sizes, strict=True)]
    nested = isinstance(elements, Objects) and elements.nested
    return Objects(list(map(_by_member, listed)) if nested else listed, nested)


def _by_member(elements: list[Any]) -> Any:
    if all(isinstance(element, dict) and element.keys() == elements[0].keys() for element in elements):
        return {key: _by_member([element[key] for element in elements]) for key in elements[0]}
    return elements
