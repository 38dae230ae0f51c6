"""Lays spans of rows into a batch's buffer: the one operation behind padding, windows and packing."""

import math
from typing import Any

import numpy as np

from streamload.columns import LONG_ROW, Array, Indices, Ragged, ranges
from streamload.gather import LARGEST, Buffers, gather
from streamload.transfer.cast import CastError, cast_into
from streamload.transfer.delivery import Buffer, Delivery

# Below this, a copy is over sooner than the GIL could be taken back after letting it go.
_WORTH_THE_GIL = 1 << 20


def lay_spans(
    spans: Ragged, slots: Indices, steps: int, dtype: np.dtype[Any], fill: float, delivery: Delivery | None = None
) -> Buffer:
    """A buffer of so many steps, with span `i` from step `slots[i]`, which must rise, and `fill` everywhere else.

    With `delivery`, it is one of that job's buffers. A `CastError` has the span's number as its index.
    """
    shape, width = (steps, *spans.step_shape), math.prod(spans.step_shape)
    step_bytes, pinned = width * spans.dtype.itemsize, delivery is not None and delivery.pins
    gap_starts = np.append(0, slots + spans.lengths)
    gaps = np.append(slots, steps) - gap_starts
    as_it_is = spans.dtype == dtype and not pinned
    long = spans.spanned_bytes >= LONG_ROW * len(spans)
    buffers = Buffers.of(spans.chunks)
    small = max(steps * step_bytes, int(buffers.sizes.max())) <= LARGEST
    gathered = None
    if spans.step == 1 and small and (as_it_is or not long):
        in_bytes = (each * step_bytes for each in (spans.starts, spans.lengths, gaps))
        gathered = gather(buffers, spans.chunk, *in_bytes).view(spans.dtype)
    if gathered is not None and as_it_is:
        buffer = Buffer(gathered)
    else:
        buffer = delivery.buffer(steps * width, dtype) if delivery else Buffer(np.empty(steps * width, dtype))
    out = buffer.array.reshape(shape)
    if gathered is None:
        _copy_each(spans, slots, out)
    elif not as_it_is:
        try:
            cast_into(out, gathered.reshape(shape))
        except CastError as error:
            error.index = int(np.searchsorted(slots, error.index, side="right")) - 1
            raise
    if fill or gathered is None:
        _fill(gap_starts, gaps, out, fill)
    return buffer


def _bytes(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _copy_each(spans: Ragged, slots: Indices, out: Array) -> None:
    target, step_bytes = _bytes(out), out[:1].nbytes
    for index, (view, slot) in enumerate(zip(spans.views(), slots.tolist(), strict=True)):
        if view.dtype == out.dtype and view.nbytes < _WORTH_THE_GIL:
            target[slot * step_bytes : slot * step_bytes + view.nbytes] = _bytes(np.ascontiguousarray(view))
            continue
        try:
            cast_into(out[slot : slot + len(view)], view)
        except CastError as error:
            error.index = index
            raise


def _fill(starts: Indices, sizes: Indices, out: Array, fill: float) -> None:
    step_bytes = out[:1].nbytes
    if int(sizes.sum()) * step_bytes < LONG_ROW * len(sizes):
        out[ranges(starts, sizes)] = fill
        return
    target, padding = _bytes(out), _bytes(np.full((sizes.max(), *out.shape[1:]), fill, out.dtype))
    for start, size in zip((starts * step_bytes).tolist(), (sizes * step_bytes).tolist(), strict=True):
        target[start : start + size] = padding[:size]
