"""Windows inside samples, and over consecutive rows. They are spans of the rows' own arrays, so overlap is free."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from streamload import arguments
from streamload.data import measure
from streamload.data.block import Block, Describe, Key, cut_origins
from streamload.data.columns import MISSING, Array, Column, Fixed, Indices, Objects, Ragged, ranges
from streamload.errors import FieldError
from streamload.transforms.infer_dtypes import infer
from streamload.transforms.overlaps import Overlaps


class Surrounded(NamedTuple):
    """A block's rows between those that its windows may need of the rows before and after."""

    rows: Block
    start: int
    stop: int
    """The block's own rows."""
    place: int
    """How many rows of its sequence lie before the first row."""
    final: bool
    """No row follows the last."""


@dataclass(frozen=True, kw_only=True)
class Windows:
    """`Dataset.windows` among a data set's transforms, with its options."""

    size: int
    stride: int
    dilation: int
    along: tuple[Key, ...] | None
    by: measure.By | None
    partial: bool

    keeps_rows = late = False

    @property
    def span(self) -> int:
        """How many elements lie between a window's first and last, both included."""
        return (self.size - 1) * self.dilation + 1

    @property
    def overlaps(self) -> bool:
        """Whether two windows can have an element in common."""
        return math.lcm(self.stride, self.dilation) < self.span

    @property
    def context(self) -> tuple[int, int]:
        """How many rows before and after a block its windows over rows depend on."""
        return 1, self.span - 1 + self.partial

    def identity(self) -> str:
        """How a saved state and a data set's `repr` name it."""
        return (
            f"windows(size={self.size}, stride={self.stride}, dilation={self.dilation}, along={self.along}, "
            f"by={'a function' if callable(self.by) else self.by}, partial={self.partial})"
        )

    def _counts(self, lengths: Indices) -> tuple[Indices, Indices]:
        """For sequences of these lengths: how many full windows, and the size of the partial one, or 0."""
        full = np.maximum(0, (lengths - self.span) // self.stride + 1)
        covered = (full > 0) & ((full - 1) * self.stride + self.span == lengths)
        rest = np.maximum(0, -((full * self.stride - lengths) // self.dilation))
        return full, np.where(covered | (not self.partial), 0, rest)

    def inside(self, block: Block, describe: Describe) -> tuple[Block, Overlaps | None]:
        """The windows inside each sample, as rows, and where they lie."""
        if not len(block):
            return block, None
        block = block.by_field(describe)
        fields = {block.key(name): _sequences(block, name, describe) for name in self.along or ()}
        lengths = measure.aligned_lengths(block, list(fields), describe)
        full, rest = self._counts(lengths)
        counts = full + (rest > 0)
        rows, numbers = np.repeat(np.arange(len(block)), counts), ranges(np.zeros_like(counts), counts)
        starts, sizes = numbers * self.stride, np.where(numbers < full[rows], self.size, rest[rows])
        columns = {}
        for key, column in {**(block.columns or {}), **fields}.items():
            if key in fields:
                columns[key] = self._cut(column, rows, starts, sizes)
            else:
                wide = isinstance(column, Fixed) and column.values.ndim > 1
                columns[key] = (column.ragged() if wide else column).take(rows)  # type: ignore[union-attr]
        origin = cut_origins(block.origin, rows, numbers)
        firsts = (lengths.cumsum() - lengths)[rows] + starts
        overlaps = Overlaps(origin, firsts, firsts + (sizes - 1) * self.dilation)
        return replace(block, origin=origin, columns=columns), overlaps

    def _cut(self, column: Column, rows: Indices, starts: Indices, sizes: Indices) -> Column:
        if isinstance(column, Ragged):
            starts, stride = column.starts[rows] + starts * column.stride, column.stride * self.dilation
            cut = replace(column, chunk=column.chunk[rows], starts=starts, lengths=sizes, stride=stride)
            return replace(cut, fixed=False, windows=not self.partial)
        spans = zip(rows.tolist(), starts.tolist(), (sizes * self.dilation).tolist(), strict=True)
        values = column.tolist()
        return Objects([values[row][start : start + size : self.dilation] for row, start, size in spans])

    def begins(self, rows: Block, gaps: Array, describe: Describe) -> Array:
        """Whether a new sequence begins with each row after the first. One also ends where a split left out rows."""
        return gaps[1:] if self.by is None else gaps[1:] | (np.diff(measure.groups(rows, self.by, describe)[0]) != 0)

    def over_rows(self, around: Surrounded, begins: Array, describe: Describe) -> tuple[Block, Overlaps]:
        """The windows that begin in a block, and where they lie."""
        rows, index, begins = around.rows, np.arange(len(around.rows)), np.append(False, begins)
        place = index - np.maximum.accumulate(np.where(begins, index, -around.place))
        start_place = place - (self.span - 1)
        starts = index[(start_place >= 0) & (start_place % self.stride == 0)] - (self.span - 1)
        sizes = np.full(len(starts), self.size)
        if self.partial:
            lasts = index[np.append(begins[1:], around.final)]
            full, rest = self._counts(place[lasts] + 1)
            short_starts = lasts - place[lasts] + full * self.stride
            starts, sizes = np.append(starts, short_starts[rest > 0]), np.append(sizes, rest[rest > 0])
        own = np.flatnonzero((starts >= around.start) & (starts < around.stop))
        own = own[np.argsort(starts[own], kind="stable")]
        starts, sizes = starts[own], sizes[own]
        columns = {key: self._stack(column, starts, sizes) for key, column in (rows.columns or {}).items()}
        origin = rows.origin[starts]
        overlaps = Overlaps(origin, starts, starts + (sizes - 1) * self.dilation, rows.origin)
        return replace(rows, origin=origin, columns=columns), overlaps

    def _stack(self, column: Column, starts: Indices, sizes: Indices) -> Column:
        """A column in which each row is a window of this column's rows."""
        elements = as_elements(column)
        if isinstance(elements, Fixed):
            chunks, chunk = [np.ascontiguousarray(elements.values)], np.zeros_like(starts)
            return Ragged(chunks, chunk, starts, sizes, self.dilation, elements.plain, windows=not self.partial)
        items = [None if value is MISSING else value for value in elements.tolist()]
        return listed_windows(items, starts, sizes, self.dilation, isinstance(elements, Objects) and elements.nested)


def as_elements(column: Column) -> Column:
    """A column whose rows are to be the elements of windows. It is `Fixed` if they are numbers of one shape."""
    elements = infer(column)
    if isinstance(elements, Ragged) and (elements.lengths == elements.lengths[0]).all():
        return Fixed(elements.stacked(), elements.plain)
    return elements


def listed_windows(items: list[Any], starts: Indices, sizes: Indices, step: int, nested: bool) -> Objects:
    """Windows of values that no array can hold."""
    spans = zip(starts.tolist(), (sizes * step).tolist(), strict=True)
    windows = [items[start : start + size : step] for start, size in spans]
    return Objects(list(map(_by_member, windows)) if nested else windows, nested)


def _by_member(elements: list[Any]) -> Any:
    """Turns a window of dicts into a dict of windows."""
    if all(isinstance(element, dict) and element.keys() == elements[0].keys() for element in elements):
        return {key: _by_member([element[key] for element in elements]) for key in elements[0]}
    return elements


def _sequences(block: Block, name: Key, describe: Describe) -> Column:
    """A field that windows can be cut from. It is an error if a row holds no sequence."""
    column = infer(block.column(name, describe))
    if isinstance(column, Fixed) and column.values.ndim > 1:
        return column.ragged()
    if not isinstance(column, Ragged):
        for row, value in enumerate(column.tolist()):
            if not hasattr(value, "__len__") or isinstance(value, dict):
                raise FieldError(f"windows need a sequence in field {name!r} of {describe(block.origin[row])}")
    return column


def checked_windows(
    size: int, stride: int, dilation: int, along: Key | Sequence[Key] | None, by: measure.By | None, partial: bool
) -> Windows:
    """The transform for `Dataset.windows`, after checking its arguments."""
    if along is not None and by is not None:
        raise ValueError("give along= for windows inside a sample, or by= for windows over rows, not both")
    return Windows(
        size=arguments.integer("size", size),
        stride=arguments.integer("stride", stride),
        dilation=arguments.integer("dilation", dilation),
        along=None if along is None else arguments.fields("along", along),
        by=None if by is None else measure.check_by(by),
        partial=arguments.flag("partial", partial),
    )
