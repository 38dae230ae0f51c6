"""Joins thousands of spans of bytes in one call that does not hold the GIL.

numpy can only gather item by item. Arrow's binary views are spans of several buffers, and casting them to plain
binary copies each in turn.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute

from streamload.columns import LONG_ROW, Array, Indices

LARGEST = 2**31 - 1
"""The bytes that a buffer or a gap may have."""
_INLINE, _VIEW = 12, 16
# The fields of a view. The prefix only serves comparisons, and is left empty.
_SIZE, _PREFIX, _BUFFER, _OFFSET = range(4)


class Buffers(list[Array]):
    """Contiguous arrays to gather from many times. The list must not change."""

    @cached_property
    def sources(self) -> list[pa.Buffer]:
        flat = (buffer.reshape(-1).view(np.uint8) for buffer in self)
        return [
            pa.py_buffer(each if len(each) >= _VIEW else np.append(each, np.zeros(_VIEW, np.uint8))) for each in flat
        ]

    @cached_property
    def sizes(self) -> Indices:
        return np.array([max(_VIEW, buffer.nbytes) for buffer in self])

    @classmethod
    def of(cls, arrays: Sequence[Array]) -> "Buffers":
        return arrays if isinstance(arrays, cls) else cls(arrays)


def gather(buffers: Buffers, which: Indices, starts: Indices, sizes: Indices, gaps: Indices | None = None) -> Array:
    """New bytes, with `sizes[i]` from `starts[i]` of `buffers[which[i]]` for each `i`.

    `gaps` are runs of zeros, before each span and after the last.
    """
    sources, ends = buffers.sources, buffers.sizes[which]
    # Arrow would read wherever it is pointed.
    if ends.max(initial=0) > LARGEST or ((starts < 0) | (sizes < 0) | (starts + sizes > ends)).any():
        raise ValueError("a span lies outside its buffer")
    spans = _views(which, starts, sizes)
    if len(short := np.flatnonzero(sizes <= _INLINE)):
        # A view holds so few bytes itself, so they are fetched first, with their surroundings.
        around = np.minimum(starts[short], ends[short] - _VIEW)
        windows = _joined(_views(which[short], around, np.full(len(short), _VIEW)), sources).reshape(-1, _VIEW)
        places = np.minimum((starts[short] - around)[:, None] + np.arange(_INLINE), _VIEW - 1)
        inline = np.take_along_axis(windows, places, axis=1) * (np.arange(_INLINE) < sizes[short, None])
        spans[short, _PREFIX:] = inline.view(np.int32)
    if gaps is None:
        return _joined(spans, sources)
    if gaps.min() < 0 or gaps.max() > LARGEST:
        raise ValueError("spans overlap")
    views = np.zeros((2 * len(spans) + 1, 4), np.int32)
    views[1::2], views[::2, _SIZE], views[::2, _BUFFER] = spans, gaps, (gaps > _INLINE) * len(sources)
    return _joined(views, [*sources, pa.py_buffer(np.zeros(gaps.max(), np.uint8))])


def _views(which: Indices, starts: Indices, sizes: Indices) -> Array:
    views = np.zeros((len(sizes), 4), np.int32)
    views[:, _SIZE], views[:, _BUFFER], views[:, _OFFSET] = sizes, which, starts
    return views


def _joined(views: Array, sources: list[pa.Buffer]) -> Array:
    if not (total := int(views[:, _SIZE].sum())):
        return np.zeros(0, np.uint8)
    array = pa.Array.from_buffers(pa.binary_view(), len(views), [None, pa.py_buffer(views), *sources])
    # Long spans give buffers of very unequal sizes. In glibc's heap, aligned ones leave holes that keep growing.
    memory = pa.default_memory_pool() if total >= LONG_ROW * len(views) else pa.system_memory_pool()
    joined = pyarrow.compute.cast(array, pa.large_binary(), memory_pool=memory)
    return np.require(np.frombuffer(joined.buffers()[2], np.uint8, total), requirements="W")
