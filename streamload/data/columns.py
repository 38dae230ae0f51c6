"""The three kinds of column that hold a field's values for many rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import chain
from operator import attrgetter
from typing import Any, Self, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Indices: TypeAlias = NDArray[np.int64]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# From this many bytes a row, Python's cost for each row is small beside that of copying it.
LONG_ROW = 4096
OBJECT_BYTES = 48
"""What Python adds to each string."""
_MANY_CHUNKS, _SMALL_CHUNK = 128, 1 << 16
_NBYTES = attrgetter("nbytes")
_COUNTING, _ZEROS = np.arange(1 << 16), np.zeros(1 << 16, np.int64)
_COUNTING.flags.writeable = _ZEROS.flags.writeable = False
_PYTHON_DTYPES = (np.dtype(np.int64), np.dtype(np.float64), np.dtype(np.bool_))


class _Missing(Enum):
    """The type of `MISSING`. As an enum, it stays the same object when it is pickled."""

    MISSING = "missing"


MISSING = _Missing.MISSING
"""Stands in an `Objects` column for a key that the row does not have, as opposed to a null."""


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or dtype == BFLOAT16


def is_floating(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def counting(start: int, stop: int) -> Indices:
    """Like `np.arange`, but the result may be read-only. It spares numpy's release of the GIL, and the wait for it."""
    return _COUNTING[start:stop] if stop <= len(_COUNTING) else np.arange(start, stop)


def ranges(starts: Indices, lengths: Indices) -> Indices:
    """The concatenation of `starts[i] + arange(lengths[i])`."""
    ends = np.cumsum(lengths)
    index = np.repeat(starts - (ends - lengths), lengths)
    index += np.arange(len(index))
    return index


@dataclass(slots=True)
class Fixed:
    """Numbers, or arrays whose shape the schema fixes: `values[row]`."""

    values: Array
    plain: bool = False
    """The values were JSON or Python ones, and users' functions get them as such."""
    is_spare: bool = False
    """The array was made for these rows' batch, which may take it as it is."""

    def __len__(self) -> int:
        return len(self.values)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def take(self, rows: Indices) -> Self:
        return type(self)(self.values[rows], self.plain)

    def tolist(self) -> list[Any]:
        if self.plain or (self.values.ndim == 1 and self.dtype in _PYTHON_DTYPES):
            return self.values.tolist()  # type: ignore[no-any-return]
        return list(self.values.copy())

    def ragged(self) -> "Ragged":
        """The same rows as a `Ragged` column. They must have at least one axis."""
        rows, length, *rest = self.values.shape
        flat = self.values.reshape(rows * length, *rest)
        return replace(Ragged.from_offsets(flat, np.arange(rows + 1) * length), plain=self.plain, fixed=True)


@dataclass(slots=True)
class Ragged:
    """Arrays that differ in their first axis alone, as spans of a few shared arrays.

    Row `i` is `lengths[i]` elements of `chunks[chunk[i]]`, `stride` apart, from `starts[i]`. Spans may overlap.
    """

    chunks: list[Array]
    chunk: Indices
    starts: Indices
    lengths: Indices
    stride: int = 1
    plain: bool = False
    fixed: bool = False
    """Every row has the same length by construction."""
    windows: bool = False
    """The rows are whole windows, so they have one length too. Unless they are `fixed`, they are still padded."""

    @classmethod
    def from_offsets(cls, values: Array, offsets: Array, *, plain: bool = False) -> Self:
        """Row `i` is `values[offsets[i]:offsets[i + 1]]`."""
        bounds, first = offsets.astype(np.int64, copy=False), offsets.item(0)
        values = np.ascontiguousarray(values[first : offsets.item(-1)])
        starts = bounds[:-1] - first if first else bounds[:-1]
        return cls.from_spans(values, starts, bounds[1:] - bounds[:-1], plain=plain)

    @classmethod
    def from_lengths(cls, values: Array, lengths: Indices, *, plain: bool = False) -> Self:
        """The rows lie end to end in a contiguous array."""
        return cls.from_spans(values, lengths.cumsum() - lengths, lengths, plain=plain)

    @classmethod
    def from_spans(cls, values: Array, starts: Indices, lengths: Indices, *, plain: bool = False) -> Self:
        """Row `i` is `values[starts[i]:][:lengths[i]]`, of a contiguous array."""
        chunk = _ZEROS[: len(starts)] if len(starts) <= len(_ZEROS) else np.zeros(len(starts), np.int64)
        return cls([values], chunk, starts, lengths, 1, plain)

    @classmethod
    def from_arrays(cls, arrays: Sequence[Array], *, plain: bool = False) -> Self:
        """From at least one array, all of one dtype and with the same shape after the first axis."""
        lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
        if sum(array.nbytes for array in arrays) < LONG_ROW * len(arrays):
            return cls.from_lengths(np.ascontiguousarray(np.concatenate(arrays)), lengths, plain=plain)
        chunks = [np.ascontiguousarray(array) for array in arrays]
        return cls(chunks, np.arange(len(chunks)), np.zeros_like(lengths), lengths, plain=plain)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.chunks[0].dtype

    @property
    def element_shape(self) -> tuple[int, ...]:
        return self.chunks[0].shape[1:]

    @property
    def nbytes(self) -> int:
        return sum(map(_NBYTES, self.chunks)) + self.lengths.nbytes

    @property
    def spanned_bytes(self) -> int:
        """What the rows take once copied out, which is more than `nbytes` where they overlap."""
        return int(self.lengths.sum()) * self.dtype.itemsize * math.prod(self.element_shape)

    def take(self, rows: Indices) -> Self:
        spans = self.chunk[rows], self.starts[rows], self.lengths[rows]
        return type(self)(self.chunks, *spans, self.stride, self.plain, self.fixed, self.windows)

    def with_chunks(self, chunks: list[Array]) -> Self:
        """The same spans of other arrays."""
        spans = self.chunk, self.starts, self.lengths
        return type(self)(chunks, *spans, self.stride, self.plain, self.fixed, self.windows)

    def stacked(self) -> Array:
        """A new array of the rows. There must be some, and all of one length."""
        if self.spanned_bytes >= LONG_ROW * len(self):
            return np.stack(self.views())
        steps = np.arange(self.lengths[0]) * self.stride
        stack = np.empty((len(self), len(steps), *self.element_shape), self.dtype)
        order = np.argsort(self.chunk, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(self.chunk[order])) + 1):
            stack[rows] = self.chunks[self.chunk[rows[0]]][self.starts[rows, None] + steps]
        return stack

    def sums(self, values: Array | None = None) -> Array:
        """For a single array of numbers: each row's sum, of those or of as many other `values`."""
        totals = np.append(0, np.cumsum(self.chunks[0] if values is None else values))
        return totals[self.starts + self.lengths] - totals[self.starts]  # type: ignore[no-any-return]

    def views(self) -> list[Array]:
        """Each row as a view of the shared arrays."""
        chunks, stride = self.chunks, self.stride
        spans = zip(self.chunk.tolist(), self.starts.tolist(), self.lengths.tolist(), strict=True)
        return [chunks[chunk][start : start + length * stride : stride] for chunk, start, length in spans]

    def tolist(self) -> list[Any]:
        # Copies, since users' functions may write to a row or keep it.
        return [view.tolist() if self.plain else view.copy() for view in self.views()]


@dataclass(slots=True)
class Objects:
    """Any Python values, with `MISSING` where a row lacks the field."""

    values: list[Any]
    nested: bool = False
    """Dicts and tuples among the values are parts of the sample, to be collated member by member."""
    stacked: Fixed | None = field(default=None, init=False)
    """The same rows, where the values are views of one array. No changed copy of the column has it."""

    def __len__(self) -> int:
        return len(self.values)

    @property
    def nbytes(self) -> int:
        """An estimate from a few rows, the same on every machine."""
        probes = self.values[:: max(1, len(self.values) // 4)] if len(self.values) < 128 else self.values[::16]
        return sum(map(_size, probes)) * len(self.values) // max(1, len(probes))

    def take(self, rows: Indices) -> Self:
        values = self.values
        return replace(self, values=[values[row] for row in rows.tolist()])

    def tolist(self) -> list[Any]:
        return self.values


Column: TypeAlias = Fixed | Ragged | Objects


def _size(value: Any) -> int:
    """Estimates a Python value's bytes in memory, with the same result on every machine."""
    if isinstance(value, str | bytes):
        return OBJECT_BYTES + len(value)
    if isinstance(value, list | tuple):
        if len(value) > 8:
            return 56 + len(value) * (_size(value[0]) + _size(value[-1])) // 2
        return 56 + sum(map(_size, value))
    if isinstance(value, dict):
        return 128 + sum(map(_size, value.values()))
    if isinstance(value, int | float):
        return 16
    try:
        if isinstance(nbytes := getattr(value, "nbytes", None), int):
            return 96 + nbytes
    except RuntimeError:  # A sparse tensor does not tell.
        return 1024
    if hasattr(value, "getbands"):  # a Pillow image
        return 512 + 4 * int(value.width * value.height)
    members = getattr(value, "__dict__", {}).values()
    return 64 + sum(_size(each) for each in members if isinstance(each, str | bytes) or hasattr(each, "nbytes"))


def common_dtype(dtypes: set[np.dtype[Any]]) -> np.dtype[Any]:
    """The dtype to which numpy promotes these. Among others, bfloat16 counts as float32."""
    if len(dtypes) == 1:
        return next(iter(dtypes))
    return np.result_type(*(np.float32 if dtype == BFLOAT16 else dtype for dtype in dtypes))


def concatenate(columns: Sequence[Column]) -> Column:
    """One column with the rows of all. Columns of different types give `Objects`, so no value changes."""
    first = columns[0]
    if len(columns) == 1:
        return first
    typed = [column for column in columns if not isinstance(column, Objects)]
    if len(typed) == len(columns) and len({(column.dtype, column.plain) for column in typed}) == 1:
        fixed = [column.values for column in typed if isinstance(column, Fixed)]
        alike = len(fixed) == len(typed) and len({values.shape[1:] for values in fixed}) == 1
        if alike and fixed[0][:1].nbytes < LONG_ROW:
            return Fixed(np.concatenate(fixed), typed[0].plain)
        if all(values.ndim > 1 for values in fixed):
            ragged = [column.ragged() if isinstance(column, Fixed) else column for column in typed]
            if len({column.element_shape for column in ragged}) == 1:
                return _concatenate_ragged(ragged)
    nested = any(isinstance(column, Objects) and column.nested for column in columns)
    return Objects(list(chain.from_iterable(column.tolist() for column in columns)), nested)


def _concatenate_ragged(columns: list[Ragged]) -> Ragged:
    fixed, windows = all(column.fixed for column in columns), all(column.windows for column in columns)
    plain = columns[0].plain
    if len({column.stride for column in columns}) > 1:
        columns = [column if column.stride == 1 else Ragged.from_arrays(column.views()) for column in columns]
    chunks = [chunk for column in columns for chunk in column.chunks]
    bases = np.cumsum([0] + [len(column.chunks) for column in columns])
    chunk = np.repeat(bases[:-1], list(map(len, columns)))
    if len(chunks) > len(columns):
        chunk += np.concatenate([column.chunk for column in columns])
    starts = np.concatenate([column.starts for column in columns])
    lengths = np.concatenate([column.lengths for column in columns])
    small = min(LONG_ROW * len(lengths), _SMALL_CHUNK * len(chunks))
    if len(chunks) > _MANY_CHUNKS and sum(column.spanned_bytes for column in columns) < small:
        starts += np.cumsum([0, *map(len, chunks)])[chunk]
        chunks, chunk = [np.concatenate(chunks)], np.zeros(len(chunk), np.int64)
    even = (fixed or windows) and bool((lengths == lengths[:1]).all())
    return Ragged(chunks, chunk, starts, lengths, columns[0].stride, plain, fixed and even, windows and even)
