"""Copies spans of rows into a batch's buffer: the one operation behind padding, windows and packing."""

import numpy as np

from streamload.columns import LONG_ROW, Array, Indices, Ragged, ranges
from streamload.transfer.cast import CastError, cast, cast_into

# Below this, a copy is over sooner than the GIL could be taken back after letting it go.
_WORTH_THE_GIL = 1 << 20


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
    elif spans.dtype == out.dtype and fill is not None and 2 * real >= len(out):
        # One gather over the whole buffer, which reads on past each span's end. The padding then covers that.
        borders = np.append(0, slots[1:])
        index = ranges(spans.starts - (slots - borders) * spans.step, np.diff(borders, append=len(out)), spans.step)
        spans.chunks[0].take(index, axis=0, out=out, mode="clip")
        _fill_gaps(spans.lengths, slots, out, fill)
    else:
        try:
            values = cast(spans.chunks[0].take(ranges(spans.starts, spans.lengths, spans.step), axis=0), out.dtype)
        except CastError as error:
            error.index = int(np.searchsorted(np.cumsum(spans.lengths), error.index, side="right"))
            raise
        if fill is not None:
            out[:] = fill
        out[ranges(slots, spans.lengths)] = values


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
