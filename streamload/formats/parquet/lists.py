"""Decodes a Parquet column of numeric lists, such as tokens, waveforms or spectrograms, with the native kernel.

Parquet gives each value a repetition and a definition level, and pyarrow spends more time and memory on those than on
the values. Without nulls, all that the levels tell is where lists begin. Anything else, damage too, is left to pyarrow.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import zstandard
from pyarrow import types

from streamload.data.columns import Array, Indices, counting
from streamload.errors import StreamloadError
from streamload.formats.arrow.buffers import number_dtype, offset_dtype
from streamload.formats.arrow.columns import NumberLayout
from streamload.formats.damage import NOT_DECODABLE
from streamload.formats.parquet.footer import ColumnChunk
from streamload.formats.parquet.pages import CODECS, DataPage, ReadAt, data_pages
from streamload.kernels import extension, recycler
from streamload.storage.file import Bytes

_FEWEST_VALUES = 8192
"""For a column chunk with fewer values, pyarrow is faster than this module's Python overhead."""
_MOST_LISTS_IN_A_PAGE = 1 << 24
_EMPTY = -1
"""Stands in place of the repetition level 0 for a row without values."""
_INT32, _INT64, _FLOAT, _DOUBLE, _FIXED_BYTES = 1, 2, 4, 5, 7
_STORED = {
    **{(_INT32, kind): "<i4" for kind in (pa.int8(), pa.uint8(), pa.int16(), pa.uint16(), pa.int32(), pa.uint32())},
    **{(_INT64, kind): "<i8" for kind in (pa.int64(), pa.uint64())},
    (_FIXED_BYTES, pa.float16()): "<f2",
    (_FLOAT, pa.float32()): "<f4",
    (_DOUBLE, pa.float64()): "<f8",
}
"""The dtype in the file, by Parquet's physical type and Arrow's type."""
_NOT_UNDERSTOOD: tuple[type[Exception], ...] = (
    *NOT_DECODABLE,
    MemoryError,
    pa.ArrowException,
    zstandard.ZstdError,
)


class UnusualError(Exception):
    """The native kernel cannot decode these pages, so pyarrow must."""


@dataclass(frozen=True, slots=True)
class ListColumn:
    """The layout of a column that this module can decode."""

    lists: tuple[Any, ...]
    """The Arrow type of each axis, from the outermost."""
    ragged: int
    """How many of the axes, from the outermost, need offsets. The others have a fixed size."""
    defined: int
    """The definition level of a value."""
    empty: int
    """The definition level of a row without values."""
    layout: NumberLayout | None

    @classmethod
    def of(cls, field: Any, leaf: Any) -> Self | None:
        """The layout for an Arrow field and its Parquet leaf, or None unless it is lists of numbers."""
        lists, kind = [], field.type
        while types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
            lists.append(kind)
            kind = kind.value_type
        if not (types.is_integer(kind) or types.is_floating(kind)) or not 0 < len(lists) == leaf.max_repetition_level:
            return None
        ragged = 1 + max((axis for axis, each in enumerate(lists) if not types.is_fixed_size_list(each)), default=0)
        return cls(tuple(lists), ragged, leaf.max_definition_level, int(field.nullable), NumberLayout.of(field))

    def suits(self, column: ColumnChunk) -> bool:
        """Whether the native kernel can decode this column chunk, and it is large enough to gain by that."""
        known = (column.physical_type, self.lists[-1].value_type) in _STORED and column.codec in CODECS
        return known and column.values >= _FEWEST_VALUES and extension.available()

    def arrays(self, read: ReadAt, column: ColumnChunk, rows: int, step: int) -> Iterator[Any]:
        """Columns or Arrow arrays of `step` rows each. It raises `UnusualError` at the first that it cannot make."""
        try:
            yield from self._arrays(read, column, rows, step)
        except StreamloadError:
            raise
        except _NOT_UNDERSTOOD as error:
            raise UnusualError from error

    def _arrays(self, read: ReadAt, column: ColumnChunk, rows: int, step: int) -> Iterator[Any]:
        member = self.lists[-1].value_type
        dtype = number_dtype(member)
        pages = data_pages(read, column, np.dtype(_STORED[column.physical_type, member]), dtype)
        unread: deque[tuple[DataPage, int]] = deque()  # Each page with the number of values that it has left.
        # The lists that begin in those pages: how many of their values lie before each, and its repetition level.
        starts, levels = np.zeros(0, np.int64), np.zeros(0, np.int8)
        entries_left, values_held = column.values, 0
        for first in range(0, rows, step):
            count, row_firsts = min(step, rows - first), self._row_firsts(levels)
            # A row may go on in the next page, so it is whole only once the row after it has begun.
            while len(row_firsts) <= count and entries_left > 0:
                page = next(pages, None)
                if page is None or not 0 < page.entries <= entries_left:
                    raise ValueError("the pages do not hold as many values as their column")
                own_starts, own_levels, values = self._list_starts(page)
                starts = _joined(starts, own_starts + values_held if values_held else own_starts)
                levels = _joined(levels, own_levels)
                unread.append((page, values))
                entries_left, values_held = entries_left - page.entries, values_held + values
                row_firsts = self._row_firsts(levels)
            more = len(row_firsts) > count
            if len(row_firsts) < count or row_firsts[0] or starts[0] or more != (first + count < rows):
                raise ValueError("the levels do not give the rows of the row group")
            cut, size = (row_firsts[count], int(starts[row_firsts[count]])) if more else (len(starts), values_held)
            yield self._array(_read_values(unread, size, dtype), starts[:cut], levels[:cut])
            starts, levels, values_held = starts[cut:] - size, levels[cut:], values_held - size

    def _row_firsts(self, levels: Array) -> Indices:
        """Which of the lists with these levels begin a row."""
        return np.flatnonzero(levels <= 0) if self.ragged > 1 else counting(0, len(levels))

    def _list_starts(self, page: DataPage) -> tuple[Indices, Array, int]:
        """Where the lists of the ragged axes begin among a page's values, their levels, and the number of values."""
        places, levels = _levels_below(page.repetition_levels, len(self.lists), page.entries, self.ragged)
        holes, kinds = _levels_below(page.definition_levels, self.defined, page.entries, self.defined)
        if not len(holes):
            return places, levels, page.entries
        rows = np.searchsorted(places, holes)
        if (kinds != self.empty).any() or (places[rows] != holes).any() or levels[rows].any():
            raise ValueError("there is a null, or an empty list inside a row")
        levels[rows] = _EMPTY
        return places - np.searchsorted(holes, places), levels, page.entries - len(holes)

    def _array(self, values: Array, starts: Indices, levels: Array) -> Any:
        """Nests flat values into a column or an Arrow array, by the starts and levels of their lists."""
        bounds = _joined(starts, np.array([len(values)], np.int64))
        if (width := math.prod(kind.list_size for kind in self.lists[self.ragged :])) != 1:
            bounds, rest = np.divmod(bounds, width)
            if not width or rest.any():
                raise ValueError("a list of a fixed size has another")
        if self.layout and self.layout.ragged:
            return self.layout.column(values, bounds)
        array = pa.Array.from_buffers(self.lists[-1].value_type, len(values), [None, pa.py_buffer(values)])
        for kind in reversed(self.lists[self.ragged :]):
            array = pa.Array.from_buffers(kind, len(array) // kind.list_size, [None], children=[array])
        # Going outwards, `bounds` has for each entry of `levels` how many members of the current axis lie before it.
        for axis in reversed(range(1, self.ragged)):
            begins = (levels >= 0) & (levels <= axis)
            array = _list_array(self.lists[axis], bounds[np.append(begins, True)], array)
            bounds = np.append(0, np.cumsum(begins))
        return _list_array(self.lists[0], bounds[np.append(levels <= 0, True)] if self.ragged > 1 else bounds, array)


def _joined(first: Array, second: Array) -> Array:
    """Like `np.append` for contiguous arrays of one dtype, without letting go of the GIL."""
    return np.frombuffer(bytearray().join([first.data, second.data]), first.dtype)


def _list_array(kind: Any, offsets: Indices, members: Any) -> Any:
    if types.is_fixed_size_list(kind):
        if (np.diff(offsets) != kind.list_size).any():
            raise ValueError("a list of a fixed size has another")
        return pa.Array.from_buffers(kind, len(offsets) - 1, [None], children=[members])
    if offsets[-1] > np.iinfo(dtype := offset_dtype(kind)).max:
        raise ValueError("the lists are too long for their offsets")
    return pa.Array.from_buffers(
        kind, len(offsets) - 1, [None, pa.py_buffer(offsets.astype(dtype))], children=[members]
    )


def _levels_below(data: Bytes, highest: int, count: int, below: int) -> tuple[Indices, Array]:
    """The places and values of those of a page's levels that are less than `below`."""
    room = min(count, len(data), 1 << 16)  # This guess is seldom too low, as most such levels take a byte or more.
    while True:
        places, levels = np.empty(room, np.int64), np.empty(room, np.int8)
        found = extension.native.find_levels(data, highest.bit_length(), count, below, places, levels)
        if found <= room:
            return places[:found], levels[:found]
        if (room := found) > _MOST_LISTS_IN_A_PAGE:
            raise ValueError("a page has too many lists to hold at once")


def _read_values(unread: deque[tuple[DataPage, int]], count: int, dtype: np.dtype[Any]) -> Array:
    """Takes the next `count` values from the pages at the front of the queue."""
    values, done = recycler.empty((count,), dtype), 0
    while done < count:
        page, left = unread.popleft()
        taken = min(left, count - done)
        page.read_values(values[done : done + taken])
        if taken < left:
            unread.appendleft((page, left - taken))
        done += taken
    return values
