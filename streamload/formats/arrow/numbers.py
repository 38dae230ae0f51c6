"""Cuts columns of plain numbers straight out of a record batch's buffers.

pyarrow would parse the schema again for each batch, decompress into fresh memory, and let go of the GIL a dozen times.
Anything unusual, damage too, is left to it.
"""

from bisect import bisect_right
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from streamload.data.columns import Column, Fixed
from streamload.formats.arrow.columns import NumberLayout
from streamload.formats.arrow.messages import BatchMetadata
from streamload.formats.compression import BEST_RATIO, decompressed
from streamload.kernels.integers import spanned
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
        layout, rows, node = self.layout, batch.rows, self.node
        length = count = batch.nodes[node + layout.ragged][0]
        expected = [(rows, 0), (count, 0)] if layout.ragged else [(rows, 0)]
        for size in layout.element_shape:
            expected.append((length := length * size, 0))
        if batch.nodes[node : node + len(expected)] != tuple(expected):
            return None
        # Each array has a bitmap of nulls. The first has offsets after that if it is ragged, and the last has values.
        data = _buffer(batch, self.buffer + len(expected) + layout.ragged, body, length * layout.dtype.itemsize, most)
        if data is None:
            return None
        values = np.ndarray((count, *layout.element_shape), layout.dtype, data)
        # A small view would keep much memory alive that is not its own.
        if not values.flags.aligned or 2 * len(data) < memoryview(data.obj).nbytes:
            values = values.copy()
        if not layout.ragged:
            return Fixed(values, layout.plain)
        if (data := _buffer(batch, self.buffer + 1, body, (rows + 1) * self.offset_dtype.itemsize, most)) is None:
            return None
        return spanned(values, np.frombuffer(data, self.offset_dtype), layout.plain)


def _buffer(batch: BatchMetadata, buffer: int, body: Body, size: int, most: int) -> memoryview | None:
    """So many bytes from the start of a buffer, or None if that is too short or longer than `most`."""
    start, length = batch.buffers[buffer]
    offset, part = body[bisect_right(body, start, key=_OFFSET) - 1]
    data = memoryview(part)[start - offset :][:length]
    # A compressed buffer starts with its full size, or with -1 if it was stored as it is after all.
    if batch.codec and length:
        claim, data = int.from_bytes(data[:8], "little", signed=True), data[8:]
        if claim != -1:
            if not 0 <= claim <= min(most, length * BEST_RATIO):
                return None
            try:
                data = decompressed(data, claim, batch.codec)
            except ValueError:
                return None
    return data[:size] if size <= len(data) <= most else None
