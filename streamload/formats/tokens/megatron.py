"""Megatron's indexed data sets: tokens in a `.bin`, and the lengths of their sequences in an `.idx`."""

import struct
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any

import numpy as np

from streamload.data.columns import Array, Ragged
from streamload.errors import ShardError
from streamload.formats.damage import check_size, damaged, select
from streamload.formats.npy_arrays import native
from streamload.formats.reader import Chunk, FormatReader, ReadOptions, Rows, Shard, Unit
from streamload.formats.spans import cut_by_size
from streamload.formats.tokens.flat_arrays import TOKENS
from streamload.storage.file import File

_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}


def _read_index(index: File, data: File) -> tuple[np.dtype[Any], Array]:
    """Checks an `.idx` against its `.bin`, and gives the tokens' dtype and the sequences' lengths."""
    head = bytes(index.read(0, _HEADER.size))
    if head.startswith(b"TNTIDX"):
        raise ShardError(f"{index.name} is Megatron's old lazy format; build it again with --dataset-impl mmap")
    if len(head) < _HEADER.size or not head.startswith(b"MMIDIDX\0\0"):
        raise damaged(index.name, "it does not start as a Megatron index does")
    _, version, code, count, documents = _HEADER.unpack(head)
    if version != 1 or code not in _DTYPES:
        raise damaged(index.name, f"its version ({version}) or its dtype ({code}) is unknown")
    pointers = _HEADER.size + 4 * count
    size = pointers + 8 * count + 8 * documents
    if index.size not in (size, size + count):  # multimodal data has one more byte a sequence
        raise damaged(index.name, f"it has {index.size} bytes, and its header says {size}")
    last = pointers + 8 * max(0, count - 1)
    stored, pointer = index.read_many([(_HEADER.size, pointers), (last, pointers + 8 * count)])
    lengths, dtype = np.frombuffer(stored, "<i4"), np.dtype(_DTYPES[code])
    tokens = int(lengths.sum(dtype=np.int64))
    if dtype.kind == "f" and data.size != tokens * dtype.itemsize:  # older forks swap the two floats
        dtype = np.dtype(_DTYPES[13 - code])
    before_last = int(lengths[:-1].sum(dtype=np.int64)) * dtype.itemsize
    if (lengths < 0).any() or int.from_bytes(pointer, "little") != before_last:
        raise damaged(index.name, "its lengths and its offsets disagree")
    if data.size != tokens * dtype.itemsize:
        raise damaged(data.name, f"it has {data.size} bytes, and {index.name} says {tokens * dtype.itemsize}")
    return dtype, lengths


class MegatronReader(FormatReader):
    """Reads each sequence of the index as a row. Their lengths stay in memory, at four bytes each."""

    tag = "megatron"
    indexed = True

    def __init__(self, shard: Shard, file: File, sidecars: Sequence[File], options: ReadOptions) -> None:
        self._names = select(file.name, [TOKENS], options)
        self._dtype, self._lengths = _read_index(sidecars[0], file)
        width = self._dtype.itemsize
        check_size(file.name, "its longest sequence", int(self._lengths.max(initial=0)) * width, options.limits)
        offsets = np.zeros(len(self._lengths) + 1, np.int64)
        np.cumsum(self._lengths, dtype=np.int64, out=offsets[1:])
        offsets *= width
        self._spans = cut_by_size(offsets, options.block_bytes)
        ranges = [(int(offsets[first]), int(offsets[last])) for first, last in self._spans]
        self.units = [
            Unit(last - first, stop - start, [(start, stop)], single=True)
            for (first, last), (start, stop) in zip(self._spans, ranges, strict=True)
        ]

    def chunks(self, unit: int, file: File) -> Generator[Chunk, None, None]:
        yield Chunk(1.0, partial(self._decode, unit, file))

    def _decode(self, unit: int, file: File) -> Rows:
        first, last = self._spans[unit]
        values = native(np.frombuffer(file.read(*self.units[unit].ranges[0]), self._dtype))
        tokens = Ragged.from_offsets(values, np.append(0, np.cumsum(self._lengths[first:last], dtype=np.int64)))
        return Rows(dict.fromkeys(self._names, tokens), np.arange(first, last))
