"""Copies spans of rows into a batch's buffer: the one operation behind padding, windows and packing."""

import numpy as np

from streamload.columns import LONG_ROW, Array, Indices, Ragged, ranges
from streamload.transfer.cast import CastError, cast_into

# Below this, a copy is over sooner than the GIL could be taken back after letting it go.
_WORTH_THE_GIL = 1 << 20
_UNIT_BYTES = 96


def copy_spans(spans: Ragged, slots: Indices, out: Array, fill: float | None) -> None:
    """Writes span `i` to `out` from step `slots[i]`, which must rise, and `fill` everywhere else.

    A `CastError` has the span's number as its index.
    """
    real = int(spans.lengths.sum())
    step_bytes = out[:1].nbytes
    if not real or not step_bytes:
        if fill is not None:
            out[:] = fill
    elif len(spans.chunks) > 1 or real * step_bytes >= LONG_ROW * len(spans):
        _copy_each(spans, slots, out)
        _fill_gaps(spans.lengths, slots, out, fill)
    elif spans.dtype == out.dtype:
        if fill is not None:
            out[:] = fill
        _copy_in_units(spans, slots, out)
    elif fill is None or 2 * real < len(out):
        dense, ends = np.empty((real, *out.shape[1:]), spans.dtype), np.cumsum(spans.lengths)
        _copy_in_units(spans, ends - spans.lengths, dense)
        converted = np.empty(dense.shape, out.dtype)
        _cast_spans(converted, dense, ends - spans.lengths)
        copy_spans(Ragged.from_offsets(converted, np.append(0, ends)), slots, out, fill)
    else:
        stored = np.zeros(out.shape, spans.dtype)
        _copy_in_units(spans, slots, stored)
        _cast_spans(out, stored, slots)
        if fill:
            _fill_gaps(spans.lengths, slots, out, fill)


def _cast_spans(out: Array, values: Array, slots: Indices) -> None:
    try:
        cast_into(out, values)
    except CastError as error:
        error.index = int(np.searchsorted(slots, error.index, side="right")) - 1
        raise


def _copy_in_units(spans: Ragged, slots: Indices, out: Array) -> None:
    """Gathers runs of several steps as single items, since numpy's cost is per item.

    A span's last run overlaps the one before it, so that it ends with the span. Shorter spans get shorter runs.
    """
    source, starts, lengths = spans.chunks[0], spans.starts, spans.lengths
    unit = max(1, _UNIT_BYTES // out[:1].nbytes) if spans.step == 1 else 1
    while len(lengths):
        fits = lengths >= unit
        if len(own := lengths[fits]):
            counts = -(-own // unit)
            offsets = ranges(np.zeros_like(own), counts, unit)
            offsets[np.cumsum(counts) - 1] = own - unit
            runs = _runs(source, unit)[np.repeat(starts[fits], counts) + offsets * spans.step]
            _runs(out, unit)[np.repeat(slots[fits], counts) + offsets] = runs
        if unit == 1:
            return
        starts, slots, lengths, unit = starts[~fits], slots[~fits], lengths[~fits], max(1, unit // 8)


def _runs(array: Array, unit: int) -> Array:
    """Item `i` is the bytes of `unit` steps from step `i` on."""
    step_bytes = array[:1].nbytes
    return np.ndarray(len(array) - unit + 1, f"V{unit * step_bytes}", array.reshape(-1).view(np.uint8), 0, step_bytes)


def _copy_each(spans: Ragged, slots: Indices, out: Array) -> None:
    target, step_bytes = out.reshape(-1).view(np.uint8).data, out[:1].nbytes
    for index, (view, slot) in enumerate(zip(spans.views(), slots.tolist(), strict=True)):
        if view.dtype == out.dtype and spans.step == 1 and view.nbytes < _WORTH_THE_GIL:
            target[slot * step_bytes : slot * step_bytes + view.nbytes] = view.reshape(-1).view(np.uint8).data
            continue
        try:
            cast_into(out[slot : slot + len(view)], view)
        except CastError as error:
            error.index = index
            raise


def _fill_gaps(lengths: Indices, slots: Indices, out: Array, fill: float | None) -> None:
    if fill is None:
        return
    starts = np.append(0, slots + lengths)
    sizes = np.append(slots, len(out)) - starts
    if int(sizes.sum()) * out[:1].nbytes < LONG_ROW * len(sizes):
        out[ranges(starts, sizes)] = fill
        return
    step_bytes, target = out[:1].nbytes, out.reshape(-1).view(np.uint8).data
    padding = np.full((sizes.max(), *out.shape[1:]), fill, out.dtype).reshape(-1).view(np.uint8).data
    for start, size in zip((starts * step_bytes).tolist(), (sizes * step_bytes).tolist(), strict=True):
        target[start : start + size] = padding[:size]
