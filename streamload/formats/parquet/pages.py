"""The data pages of a Parquet column of numbers in lists: their levels, and their values as they are asked for."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import zstandard

from streamload.data.columns import Array
from streamload.formats.compression import decompressed
from streamload.formats.parquet.footer import ColumnChunk
from streamload.formats.parquet.input import REREAD
from streamload.formats.parquet.thrift import Wanted, struct
from streamload.kernels import extension
from streamload.storage.file import Bytes

ReadAt: TypeAlias = Callable[[int, int], Bytes]
"""Gives so many bytes of the file from an offset."""

CODECS = {0: None, 1: "snappy", 2: "gzip", 6: "zstd", 7: "lz4_raw"}
"""By their numbers in parquet.thrift, as are the kinds of page, the encodings and the fields of a header."""
_DATA, _DICTIONARY, _DATA_2 = 0, 2, 3
_PLAIN, _RLE, _INDEXED = 0, 3, (2, 8)
_HEADER: Wanted = {number: {member: {} for member in range(1, 8)} for number in (1, 2, 3, 4, 5, 7, 8)}
_KIND, _SIZE, _STORED_SIZE, _CHECKSUM, _DATA_HEADER, _DICTIONARY_HEADER, _DATA_2_HEADER = 1, 2, 3, 4, 5, 7, 8
_AT_ONCE = 1 << 23
"""A larger page is decompressed in pieces of this size, where its codec allows that."""


@dataclass(frozen=True, slots=True)
class DataPage:
    """One data page, with its levels still encoded and its values yet to be read."""

    entries: int
    """How many levels of each kind it has: one for each value, empty list or null."""
    repetition_levels: Bytes
    definition_levels: Bytes
    read_values: Callable[[Array], None]
    """Fills an array with the next values."""


def data_pages(read: ReadAt, column: ColumnChunk, stored: np.dtype[Any], dtype: np.dtype[Any]) -> Iterator[DataPage]:
    """The pages of a column chunk. Anything unusual is a ValueError.

    `stored` is the values' type in the file, where small integers take four bytes.
    """
    codec, dictionary = CODECS[column.codec], None
    for header, body in _stored_pages(read, *column.range):
        kind, size = header[_KIND], header[_SIZE]
        if not 0 <= size <= column.uncompressed:
            raise ValueError("a page is larger than its column")
        if _CHECKSUM in header and zlib.crc32(body) != header[_CHECKSUM] % 2**32:
            raise ValueError("the checksum of a page does not match")
        if kind == _DICTIONARY:
            entries = np.frombuffer(_PageBody(body, size, codec).rest(), stored, header[_DICTIONARY_HEADER][1])
            dictionary = entries.astype(dtype, copy=False)
            continue
        if kind == _DATA and header[_DATA_HEADER][3] == header[_DATA_HEADER][4] == _RLE:
            count, encoding, content = header[_DATA_HEADER][1], header[_DATA_HEADER][2], _PageBody(body, size, codec)
            repetition, definition = (content.take(int.from_bytes(content.take(4), "little")) for _ in range(2))
        elif kind == _DATA_2:  # Here the levels come first, and are never compressed.
            own = header[_DATA_2_HEADER]
            count, encoding, end = own[1], own[4], own[6] + own[5]
            repetition, definition = body[: own[6]], body[own[6] : end]
            content = _PageBody(body[end:], size - end, codec if own.get(7, True) else None)
        else:
            raise ValueError("a page is of an old or unknown kind")
        if encoding == _PLAIN:
            yield DataPage(count, repetition, definition, _plain_values(content, stored))
        elif encoding in _INDEXED and dictionary is not None:
            yield DataPage(count, repetition, definition, _indexed_values(content.rest(), dictionary))
        else:
            raise ValueError("a page has a rare encoding")


def _stored_pages(read: ReadAt, start: int, stop: int) -> Iterator[tuple[Any, memoryview]]:
    """Each page's parsed header, with its body as it is stored."""
    ahead = read(start, min(REREAD, stop - start))
    while start < stop:
        header, header_size = struct(bytes(ahead), 0, _HEADER)
        start, size = start + header_size, header[_STORED_SIZE]
        if not 0 < size <= stop - start:
            raise ValueError("a page lies outside its column")
        data = memoryview(read(start, min(size + REREAD, stop - start)))  # It brings the next header along.
        yield header, data[:size]
        start, ahead = start + size, data[size:]


class _PageBody:
    """The decompressed bytes of a page, to be taken in order."""

    def __init__(self, body: memoryview, size: int, codec: str | None) -> None:
        self._left, self._whole, self._stream = size, body, None
        if codec == "zstd" and size > _AT_ONCE:
            self._stream = zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True)
        elif codec == "zstd":
            self._whole = decompressed(body, size, codec)
        elif codec:
            # Not into Arrow's aligned buffers: glibc reuses those poorly, and its heap would keep growing.
            self._whole = memoryview(pa.decompress(body, size, codec, asbytes=True))

    def take(self, size: int) -> Bytes:
        data: Bytes = b""
        if self._stream is None:
            data, self._whole = self._whole[:size], self._whole[size:]
        elif 0 < size <= self._left:
            data = self._stream.read(size)
        if len(data) != size:
            raise ValueError("a page is shorter than its values")
        self._left -= size
        return data

    def rest(self) -> Bytes:
        return self.take(self._left)


def _plain_values(content: _PageBody, stored: np.dtype[Any]) -> Callable[[Array], None]:
    step = _AT_ONCE // stored.itemsize

    def read_values(out: Array) -> None:
        for start in range(0, len(out), step):
            part = out[start : start + step]
            part[:] = np.frombuffer(content.take(len(part) * stored.itemsize), stored)

    return read_values


def _indexed_values(data: Bytes, dictionary: Array) -> Callable[[Array], None]:
    indices, cursor = memoryview(data)[1:], (0, 0)

    def read_values(out: Array) -> None:
        nonlocal cursor
        cursor = extension.native.look_up_indices(indices, data[0], dictionary, out.itemsize, out, cursor)

    return read_values
