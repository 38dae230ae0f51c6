"""Decodes a Parquet column of long numeric rows, such as spectrograms, waveforms or documents, from its pages.

Parquet gives each value two levels, and pyarrow spends more time on those than on the values. Without nulls, all that
the levels tell is where the rows begin. Anything else, damage too, is left to pyarrow.
"""

import math
import re
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from streamload.columns import Array
from streamload.errors import StreamloadError
from streamload.formats.parquet_footer import ColumnChunk
from streamload.formats.thrift import Wanted, struct, varint
from streamload.storage.file import Bytes

_LONG = 1024
"""Values in a row, on average."""
_HEADER_BYTES, _LARGEST_PAGE = 512, 1 << 26
_STORED = {1: "<i4", 2: "<i8", 4: "<f4", 5: "<f8"}
_DTYPES = {
    (1, pa.int32()): "<i4", (1, pa.uint32()): "<u4", (1, pa.int16()): "<i2", (1, pa.uint16()): "<u2",
    (2, pa.int64()): "<i8", (4, pa.float32()): "<f4", (5, pa.float64()): "<f8",
}  # fmt: skip
_CODECS = {0: None, 1: "snappy", 2: "gzip", 6: "zstd", 7: "lz4_raw"}
_DATA, _DICTIONARY, _DATA_2 = 0, 2, 3
_PLAIN, _RLE, _INDEXED = 0, 3, (2, 8)
_HEADER: Wanted = {number: {member: {} for member in range(1, 8)} for number in (1, 2, 3, 4, 5, 7, 8)}


class UnusualError(Exception):
    """These pages need pyarrow."""


def _widths(kind: Any) -> tuple[list[int], Any]:
    """The sizes of the fixed lists inside a list type, and the type of their members."""
    widths, kind = [], kind.value_type
    while types.is_fixed_size_list(kind):
        widths.append(kind.list_size)
        kind = kind.value_type
    return widths, kind


def has_long_rows(field: Any, column: ColumnChunk, rows: int) -> bool:
    if column.values < _LONG * rows or not (types.is_list(field.type) or types.is_large_list(field.type)):
        return False
    widths, member = _widths(field.type)
    return len(widths) < 3 and (column.physical_type, member) in _DTYPES and column.codec in _CODECS


def long_rows(
    read: Callable[[int, int], Bytes], column: ColumnChunk, kind: Any, defined: int, rows: int, step: int
) -> Iterator[Any]:
    """Arrow arrays of `step` rows. `defined` is the level of a value that is not null."""
    widths, member = _widths(kind)
    pages = _pages(read, column, defined, (1 + len(widths)).bit_length())
    parts: list[Array] = []
    starts: list[int] = []
    given = held = 0
    try:
        for first in range(0, rows, step):
            count = min(step, rows - first)
            while len(starts) <= count and given + held < column.values:
                values, begins = next(pages)
                starts += [held + begin for begin in begins]
                parts.append(values)
                held += len(values)
            if len(starts) < count or starts[0] or (len(starts) > count) != (first + count < rows):
                raise UnusualError
            size = starts[count] if len(starts) > count else held
            # Pages are read only until the next row begins, so it begins in the last one.
            cut = len(parts[-1]) - (spare := held - size)
            values, rest = np.concatenate([*parts[:-1], parts[-1][:cut]]), parts[-1][cut:]
            dtype = _DTYPES[column.physical_type, member]
            yield _lists(kind, values.astype(dtype, copy=False), np.array([*starts[:count], size]))
            parts, starts, given, held = [rest], [start - size for start in starts[count:]], given + size, spare
    except StreamloadError:
        raise
    except (ValueError, LookupError, TypeError, StopIteration, OverflowError, OSError, pa.ArrowException):
        raise UnusualError from None


def _members(kind: Any, values: Array) -> Any:
    if not types.is_fixed_size_list(kind):
        return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])
    inner = _members(kind.value_type, values)
    return pa.Array.from_buffers(kind, len(inner) // kind.list_size, [None], children=[inner])


def _lists(kind: Any, values: Array, bounds: Array) -> Any:
    width = max(1, math.prod(_widths(kind)[0]))
    if (bounds % width).any() or bounds[-1] >= 2**31:
        raise UnusualError
    offsets = (bounds // width).astype(np.int32 if types.is_list(kind) else np.int64)
    return pa.Array.from_buffers(
        kind, len(bounds) - 1, [None, pa.py_buffer(offsets)], children=[_members(kind.value_type, values)]
    )


def _pages(
    read: Callable[[int, int], Bytes], column: ColumnChunk, defined: int, bits: int
) -> Iterator[tuple[Array, list[int]]]:
    """Each data page's values, and the places among them where rows begin."""
    dtype, dictionary = _STORED[column.physical_type], None
    for header, body in _stored_pages(read, *column.range):
        kind, size = header[1], header[2]
        if not 0 <= size <= _LARGEST_PAGE or (4 in header and zlib.crc32(body) != header[4] % 2**32):
            raise UnusualError
        if kind == _DICTIONARY:
            dictionary = np.frombuffer(_unpacked(body, size, column.codec), dtype, header[7][1])
            continue
        if kind == _DATA and header[5][3] == header[5][4] == _RLE:
            (count, encoding), data, levels = (header[5][1], header[5][2]), _unpacked(body, size, column.codec), []
            for _ in range(2):
                end = 4 + int.from_bytes(data[:4], "little")
                levels.append(bytes(data[4:end]))
                data = data[end:]
        elif kind == _DATA_2:
            page = header[8]
            count, encoding, end = page[1], page[4], page[6] + page[5]
            levels = [bytes(body[: page[6]]), bytes(body[page[6] : end])]
            data = _unpacked(body[end:], size - end, column.codec if page.get(7, True) else 0)
        else:
            raise UnusualError
        run, at = varint(levels[1], 0)
        if not 0 < count <= min(column.values, _LARGEST_PAGE) or run != count << 1 or levels[1][at] != defined:
            raise UnusualError
        if encoding == _PLAIN:
            values = np.frombuffer(data, dtype, count)
        elif encoding in _INDEXED and dictionary is not None:
            values = dictionary.take(_indices(bytes(data[1:]), data[0], count))
        else:
            raise UnusualError
        if len(values) != count:
            raise UnusualError
        yield values, _zeros(levels[0], bits, count)


def _stored_pages(read: Callable[[int, int], Bytes], start: int, stop: int) -> Iterator[tuple[Any, memoryview]]:
    held = memoryview(b"")
    while held or start < stop:
        # Reads follow one another exactly, as a remote stream needs, and each brings the next header.
        if not held:
            held = memoryview(read(start, min(_HEADER_BYTES, stop - start)))
            start += len(held)
        header, at = struct(bytes(held[:_HEADER_BYTES]), 0, _HEADER)
        end = at + header[3]
        if not 0 < header[3] <= _LARGEST_PAGE or end - len(held) > stop - start:
            raise UnusualError
        if (more := min(end + _HEADER_BYTES - len(held), stop - start)) > 0:
            held, start = memoryview(b"".join([held, read(start, more)])), start + more
        yield header, held[at:end]
        held = memoryview(bytes(held[end:]))


def _unpacked(data: memoryview, size: int, codec: int) -> memoryview:
    if _CODECS[codec] is None:
        return data
    # Not into Arrow's aligned buffers: glibc reuses those poorly, and its heap would keep growing.
    return memoryview(pa.decompress(data, size, _CODECS[codec], asbytes=True))


@lru_cache(256)
def _repeats(period: bytes) -> re.Pattern[bytes]:
    return re.compile(b"(?:%b)*+" % re.escape(period))


def _zeros(levels: bytes, bits: int, count: int) -> list[int]:
    """Where the run-length and bit-packed levels are 0. A row's steps encode alike, so repeats are passed over."""
    zeros: list[int] = []
    recent: list[tuple[int, int]] = []
    at = done = 0
    for _ in range(64 + count // 32):  # More runs than that, and pyarrow is faster.
        recent = [(at, done), *recent[:15]]
        header, at = varint(levels, at)
        size, found = header >> 1, len(zeros)
        if header & 1:
            word, ones = int.from_bytes(levels[at : at + size * bits], "little"), (1 << 8 * bits * min(size, 4096)) - 1
            clear = ~(word | word >> bits - 1) & ones // (2**bits - 1)
            while clear:
                zeros.append(done + ((clear & -clear).bit_length() - 1) // bits)
                clear &= clear - 1
            at, done = at + size * bits, done + 8 * size
        else:
            zeros += range(done, min(count, done + size)) if levels[at] == 0 else ()
            at, done = at + 1, done + size
        if at > len(levels) or (header & 1 and size > 4096):
            break
        if len(zeros) > found:
            recent = []
        for start, before in recent:
            if levels.startswith(period := levels[start:at], at) and (match := _repeats(period).match(levels, at)):
                done += (match.end() - at) // len(period) * (done - before)
                at, recent = match.end(), []
                break
        if done >= count:
            return [zero for zero in zeros if zero < count]
    raise UnusualError


def _indices(data: bytes, bits: int, count: int) -> Array:
    """Run-length and bit-packed numbers."""
    sizes: list[int] = []
    packed, repeated = [], []
    at = done = 0
    while done < count:
        header, at = varint(data, at)
        size, width = (8 * (header >> 1), (header >> 1) * bits) if header & 1 else (header >> 1, (bits + 7) // 8)
        if not size or bits > 32 or len(sizes) > 64 + count // 64 or at + width > len(data):
            raise UnusualError
        if header & 1:
            packed.append(data[at : at + width])
        repeated.append(-1 if header & 1 else int.from_bytes(data[at : at + width], "little"))
        sizes.append(min(size, count - done))
        at, done = at + width, done + size
    # Eight numbers take `bits` bytes, so each of the eight lies at one offset in every group.
    stream, groups = b"".join([*packed, bytes(8 + bits)]), sum(map(len, packed)) // max(1, bits)
    numbers = np.empty((groups, 8), np.int64)
    for place in range(8):
        words = np.ndarray(groups, "<i8", stream, place * bits // 8, bits)
        np.right_shift(words, place * bits % 8, out=numbers[:, place])
    numbers &= 2**bits - 1
    if max(repeated) < 0:
        return numbers.reshape(-1)[:count]
    indices = np.repeat(repeated, sizes)
    literal = indices < 0
    indices[literal] = numbers.reshape(-1)[: np.count_nonzero(literal)]
    return indices
