"""Reads a huge record batch a few rows at a time, by going through all of its buffers side by side."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import zstandard
from pyarrow import types

from streamload.data.columns import Column, Indices
from streamload.formats.arrow.batches import BatchDecoder, storage_type
from streamload.formats.arrow.buffers import is_text, offset_dtype
from streamload.formats.arrow.columns import NumberLayout, mixed_rows
from streamload.formats.arrow.messages import BatchMetadata
from streamload.formats.compression import BEST_RATIO
from streamload.formats.damage import too_large
from streamload.formats.reader import Chunk, Limits, ReadOptions, Rows
from streamload.formats.spans import rows_per_chunk
from streamload.kernels import recycler
from streamload.storage.file import Bytes, File, Range

_READ = 1 << 19
_NOTHING = memoryview(b"")
_BYTE = np.dtype(np.uint8)


class _RangeReader:
    """A range of a file as pyarrow reads it."""

    closed = False

    def __init__(self, file: File, start: int, stop: int) -> None:
        self._file, self._next, self._stop, self._held = file, start, stop, _NOTHING

    def read(self, size: int) -> Bytes:
        if len(self._held) < size and self._next < self._stop:
            missing = size - len(self._held)  # Small reads look ahead. For a large one, that would mean a copy.
            more = self._file.read(
                self._next, min(self._stop, self._next + (_READ if missing < _READ // 8 else missing))
            )
            self._next += len(more)
            self._held = memoryview(b"".join([self._held, more]) if self._held else more)
        data, self._held = self._held[:size], self._held[size:] or _NOTHING  # An empty view would keep the memory.
        return data

    def close(self) -> None:
        self._held = _NOTHING


class _PieceReader:
    """A range of a file as zstandard reads it: in whole pieces, so that none is copied."""

    def __init__(self, file: File, start: int, stop: int) -> None:
        self._pieces = file.stream(start, stop)

    def read(self, size: int) -> Bytes:
        return next(self._pieces, b"")


class _BufferReader:
    """Reads one buffer of a record batch from start to end, and decompresses it on the way."""

    def __init__(self, file: File, start: int, length: int, codec: str | None) -> None:
        self._bits = np.zeros(0, np.uint8)
        self._left, stop = length, start + length
        # A compressed buffer starts with its full size, or with -1 if it was stored as it is after all.
        claim = int.from_bytes(file.read(start, start + 8), "little", signed=True) if codec and length else None
        self._source: Any = _RangeReader(file, start if claim is None else start + 8, stop)
        if claim is not None and claim != -1:
            self._left = min(claim, length * BEST_RATIO)
            if codec == "zstd":  # pyarrow's stream makes two more copies
                pieces: Any = _PieceReader(file, start + 8, stop)
                self._source = zstandard.ZstdDecompressor().stream_reader(pieces, read_across_frames=True)
            else:
                self._source = pa.CompressedInputStream(pa.PythonFile(self._source, mode="r"), codec)

    def take(self, size: int) -> Bytes:
        self._left -= size
        data: Bytes = b""
        try:
            if size > 0 and self._left >= 0 and isinstance(self._source, _RangeReader):
                data = self._source.read(size)
            elif size > 0 and self._left >= 0:
                out = recycler.empty((size,), _BYTE).data
                data = out[: self._source.readinto(out)].toreadonly()
        except zstandard.ZstdError as error:
            raise ValueError(error) from None
        if len(data) != size:
            raise ValueError("a buffer is shorter than its array")
        return data

    def take_bits(self, count: int) -> Any:
        """The next `count` bits of a bitmap, as an Arrow buffer that starts at the first of them."""
        fresh = np.frombuffer(self.take(max(0, count - len(self._bits) + 7) // 8), np.uint8)
        bits = np.append(self._bits, np.unpackbits(fresh, bitorder="little"))
        self._bits = bits[count:].copy()
        return pa.py_buffer(np.packbits(bits[:count], bitorder="little"))


class _ArrayReader:
    """Reads one array of a record batch a few values at a time, from its buffers and its children's."""

    def __init__(self, kind: Any, stored: Iterator[tuple[int, list[_BufferReader]]], limits: Limits) -> None:
        self._kind, self._storage, self._limits = kind, storage_type(kind), limits
        self._nulls, self._buffers = next(stored)
        members = (self._storage.field(index).type for index in range(self._storage.num_fields))
        self._children = [_ArrayReader(member, stored, limits) for member in members]
        self._offset: int | None = None
        self._offset_dtype = offset_dtype(self._storage)
        self.has_nulls: bool = bool(self._nulls) or any(child.has_nulls for child in self._children)

    def take(self, count: int, rows: int) -> Any:
        """The next `count` values as an Arrow array. They belong to `rows` samples, which sets their limit."""
        kind = self._storage
        if count > 8 * rows * int(self._limits.sample):
            raise too_large(self._limits)
        if types.is_null(kind):
            return pa.nulls(count)
        buffers = [self._buffers[0].take_bits(count) if self._nulls else None]
        members = count * kind.list_size if types.is_fixed_size_list(kind) else count
        if types.is_boolean(kind):
            buffers.append(self._buffers[1].take_bits(count))
        elif is_text(kind) or (self._children and len(self._buffers) > 1):
            offsets = self._offsets(count, rows)
            members = int(offsets[-1])
            buffers.append(pa.py_buffer(offsets.astype(self._offset_dtype)))
            if is_text(kind):
                if members > rows * int(self._limits.sample):
                    raise too_large(self._limits)
                buffers.append(pa.py_buffer(self._buffers[2].take(members)))
        elif len(self._buffers) > 1:
            buffers.append(pa.py_buffer(self._buffers[1].take(count * kind.bit_width // 8)))
        children = [child.take(members, rows) for child in self._children]
        array = pa.Array.from_buffers(kind, count, buffers, children=children or None)
        return array if kind is self._kind else pa.ExtensionArray.from_storage(self._kind, array)

    def take_numbers(self, layout: NumberLayout, rows: int) -> Column:
        """The next rows of a column without nulls."""
        offsets = self._offsets(rows, rows) if layout.ragged else None
        elements, leaf = rows if offsets is None else offsets.item(-1), self
        while leaf._children:
            leaf = leaf._children[0]
        if (size := elements * math.prod(layout.element_shape) * layout.dtype.itemsize) > rows * int(
            self._limits.sample
        ):
            raise too_large(self._limits)
        return layout.column(leaf._buffers[1].take(size), offsets)

    def _offsets(self, count: int, rows: int) -> Indices:
        """The bounds of the next `count` lists or texts, from 0."""
        dtype, offsets = self._offset_dtype, np.zeros(count + 1, np.int64)
        if not count:
            return offsets
        if self._offset is None:
            self._offset = int(np.frombuffer(self._buffers[1].take(dtype.itemsize), dtype)[0])
            if self._children:
                self._children[0].take(self._offset, rows)
            else:
                self._buffers[2].take(self._offset)
        offsets[1:] = np.frombuffer(self._buffers[1].take(count * dtype.itemsize), dtype)
        offsets[1:] -= self._offset
        self._offset += offsets.item(-1)
        if np.count_nonzero(offsets[1:] < offsets[:-1]):
            raise ValueError("its offsets are out of order")
        return offsets


def first_ranges(decoder: BatchDecoder, batch: BatchMetadata, body: int) -> list[Range]:
    """The small buffers, and the sizes that the large ones begin with. A remote store gives these in one round trip."""
    buffers = decoder.buffers(batch)
    return [(body + start, body + start + (length if length < _READ // 8 else 8)) for start, length in buffers]


def sliced_chunks(
    decoder: BatchDecoder, batch: BatchMetadata, file: File, body: int, first: int, decoded: int, options: ReadOptions
) -> Iterator[Chunk]:
    """Chunks that end at shares of the batch's rows. `body` is where its body starts in the file."""
    if not decoder.fits(batch):
        raise ValueError("a record batch does not fit the schema")
    readers = (_BufferReader(file, body + start, length, batch.codec) for start, length in decoder.buffers(batch))
    stored = ((batch.nodes[place][1], list(islice(readers, node.buffers))) for place, _, node in decoder.arrays)
    columns = []
    for field, layout in decoder.fields:
        array = _ArrayReader(field.type, stored, options.limits)
        columns.append((field, array, None if array.has_nulls else layout))
    if options.columns is not None:
        columns.sort(key=lambda column: decoder.names.index(column[0].name))

    # A function of its own, so that no variable of the waiting generator keeps a chunk's memory.
    def take(first: int, rows: int) -> Callable[[], Rows]:
        parts = [
            (field, array.take_numbers(layout, rows) if layout else array.take(rows, rows))
            for field, array, layout in columns
        ]
        return partial(mixed_rows, file.name, parts, first, rows, options.limits)

    step = rows_per_chunk(decoded, batch.rows, options)
    for start in range(0, batch.rows, step):
        rows = min(step, batch.rows - start)
        yield Chunk((start + rows) / batch.rows, take(first + start, rows), first + start + rows)
