"""Copies spans of rows into a buffer: the one operation behind padding, windows, packing, stacking and casting."""

import math
from functools import cache, lru_cache
from typing import Any

import numpy as np

from streamload.data.columns import Array, Column, Indices, Ragged, is_floating
from streamload.kernels import extension, recycler, reference
from streamload.kernels.reference import CastError

__all__ = ["CastError", "cast", "cast_into", "compact", "concatenated", "copy_spans", "holds", "joined_bytes"]

_BYTE = np.dtype(np.uint8)


def copy_spans(spans: Ragged, slots: Indices, out: Array, fill: float | None = None, mask: Array | None = None) -> None:
    """Casts span `i` into `out[slots[i]:]`, in one pass and without the GIL.

    Args:
        slots: They must rise, and leave room for each span.
        out: A contiguous array, whose axes after the first are those of the spans' elements.
        fill: The value for all that no span covers. With None, that is left as it is.
        mask: A bool for each element of `out`, which is set to whether a span covers it.

    Raises:
        CastError: A value would change by more than rounding. Its index is the span's number.
    """
    if not extension.available() or (types := _native_types(spans.dtype, out.dtype)) is None:
        reference.copy_spans(spans, slots, out, fill, mask)
        return
    chunk, starts, lengths, slots = (
        np.ascontiguousarray(each, np.int64) for each in (spans.chunk, spans.starts, spans.lengths, slots)
    )
    width, filler = math.prod(spans.element_shape), None if fill is None else np.full(1, fill, out.dtype).tobytes()
    span = extension.native.copy_spans(
        *types, spans.chunks, chunk, starts, lengths, slots, spans.stride, width, len(out), out, filler, mask
    )
    if span >= 0:
        try:
            reference.cast(spans.take(np.array([span])).views()[0], out.dtype)  # It finds the value to name.
        except CastError as error:
            error.index = span
            raise


def concatenated(spans: Ragged, dtype: np.dtype[Any]) -> Array:
    """The spans end to end, in a new array of this dtype."""
    out = recycler.empty((int(spans.lengths.sum()), *spans.element_shape), dtype)
    copy_spans(spans, np.cumsum(spans.lengths) - spans.lengths, out)
    return out


def compact(column: Column) -> Column:
    """The same rows in memory of their own, so that the arrays they were part of can be freed."""
    if not isinstance(column, Ragged) or not len(column):
        return column
    own = Ragged.from_lengths(concatenated(column, column.dtype), column.lengths.copy(), plain=column.plain)
    own.fixed, own.windows = column.fixed, column.windows
    return own


def joined_bytes(parts: list[bytes | memoryview]) -> memoryview:
    """Like `b"".join`, which takes fresh memory, and keeps the GIL while it copies if any part is a view."""
    if not extension.available():
        return memoryview(b"".join(parts))
    extension.native.join(parts, out := recycler.empty((sum(map(len, parts)),), _BYTE))
    return out.data.toreadonly()


def cast(values: Array, dtype: np.dtype[Any]) -> Array:
    """The values in this dtype, which are the array itself if it has that already."""
    if values.dtype == dtype:
        return values
    out = recycler.empty(values.shape, dtype)
    cast_into(out, values)
    return out


def cast_into(out: Array, values: Array) -> None:
    """Fills a contiguous array with as many values. A `CastError` has the place along the first axis as its index."""
    types = _native_types(values.dtype, out.dtype) if extension.available() else None
    if types is None or not extension.native.cast(*types, np.ascontiguousarray(values), out):
        out.reshape(values.shape)[...] = reference.cast(values, out.dtype)  # After an overflow, it finds the value.


@lru_cache(typed=True)
def holds(dtype: np.dtype[Any], value: float) -> bool:
    """Whether a pad value keeps its meaning in this dtype."""
    given = np.array([value])
    try:
        return given.dtype != object and bool((reference.cast(given, dtype) == given).all() or is_floating(dtype))
    except CastError:
        return False


@cache
def _native_types(source: np.dtype[Any], target: np.dtype[Any]) -> tuple[str, str] | None:
    """The names by which the extension knows the two dtypes, if it has a loop for them."""
    names = source.name, target.name
    if source == np.bool_:  # It is a byte of 0 or 1.
        names = "uint8", "uint8" if target == np.bool_ else target.name
    return names if source.isnative and target.isnative and extension.native.can_cast(*names) else None
