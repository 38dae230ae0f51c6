"""Cuts columns of plain numbers straight out of a record batch's buffers.

pyarrow would parse the schema again for each batch, decompress into fresh memory, and let go of the GIL a dozen times.
Anything unusual, damage too, is left to it.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from streamload.data.columns import Column, Fixed, Ragged
from streamload.formats.arrow.columns import NumberLayout
from streamload.formats.arrow.messages import BatchMetadata
from streamload.formats.compression import BEST_RATIO, decompressed
from streamload.kernels.integers import spans_between
from streamload.storage.file import Bytes

Body: TypeAlias = Sequence[tuple[int, Bytes]]
"""The parts of a batch's body that were read, in order, each after its offset."""
_OFFSET = itemgetter(0)


class NumberColumn(NamedTuple):
    """A column of numbers, and the places of its arrays and buffers among those of a batch."""

    name: str
    layout: NumberLayout
    offset_dtype: np.dtype[Any]
    node: int
    buffer: int

    def cut(self, batch: BatchMetadata, body: Body, most: int) -> Column | None:
        """The column, or None if it has nulls, does not add up, or takes more than `most` bytes."""
        layout, rows = self.layout, batch.rows
        shape, ragged = layout.element_shape, int(layout.ragged)
        lengths, nulls = zip(*batch.nodes[self.node : self.node + ragged + len(shape) + 1], strict=True)
        if any(nulls) or lengths[0] != rows:
            return None
        for axis, size in enumerate(shape, ragged):
            if lengths[axis] * size != lengths[axis + 1]:
                return None
        # Each array has a bitmap of nulls. The first has offsets after that if it is ragged, and the last has values.
        count = lengths[ragged]
        place = self.buffer + len(lengths) + ragged
        if (values := _array(batch, place, body, (count, *shape), layout.dtype, most)) is None:
            return None
        if not ragged:
            return Fixed(values, layout.plain)
        offsets = _array(batch, self.buffer + 1, body, (rows + 1,), self.offset_dtype, most)
        if offsets is None or (spans := spans_between(offsets, count)) is None:
            return None
        return Ragged.from_spans(values[offsets.item(0) : offsets.item(-1)], *spans, plain=layout.plain)


def _array(
    batch: BatchMetadata, buffer: int, body: Body, shape: tuple[int, ...], dtype: np.dtype[Any], most: int
) -> np.ndarray[Any, Any] | None:
    """The start of a buffer as an array, or None if that is too short or longer than `most`."""
    start, length = batch.buffers[buffer]
    offset, part = body[bisect_right(body, start, key=_OFFSET) - 1]
    data, backing = memoryview(part)[start - offset : start - offset + length], len(part)
    # A compressed buffer starts with its full size, or with -1 if it was stored as it is after all.
    if batch.codec and length:
        claim, data = int.from_bytes(data[:8], "little", signed=True), data[8:]
        if claim != -1:
            if not 0 <= claim <= min(most, length * BEST_RATIO):
                return None
            try:
                data, backing = decompressed(data, claim, batch.codec), claim
            except ValueError:
                return None
    if not math.prod(shape) * dtype.itemsize <= len(data) <= most:
        return None
    array = np.ndarray(shape, dtype, data)
    # A small view would keep much memory alive that is not its own.
    return array if array.flags.aligned and 2 * array.nbytes >= backing else array.copy()
