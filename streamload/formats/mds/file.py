"""MosaicML Streaming's MDS shards: a count, the samples' offsets, the columns in JSON, and the samples."""

import hashlib
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import xxhash

from streamload.data.columns import Indices
from streamload.errors import ShardError
from streamload.formats import json_values
from streamload.formats.compression import bursts, named_codec
from streamload.formats.content import Content, whole_stream
from streamload.formats.damage import as_damage, check_size, damaged, select
from streamload.formats.mds import values as mds_values
from streamload.formats.mds.values import Schema
from streamload.formats.reader import Chunk, FormatReader, ReadOptions, Rows, Shard, Unit
from streamload.formats.spans import TAIL, cut_by_size
from streamload.storage.file import Bytes, File

_LARGEST_HEAD = 1 << 28
_WHOLE_CODECS = {"br": "brotli", "snappy": "snappy"}


@dataclass(frozen=True, slots=True)
class ListedShard:
    """A shard as `index.json` describes it."""

    raw: str
    packed: str | None
    rows: int
    size: int
    """Its bytes before compression."""
    raw_hashes: dict[str, str]
    """The digests of those bytes, by algorithm."""
    packed_hashes: dict[str, str]


def parse_index(name: str, data: bytes) -> list[ListedShard] | None:
    """The shards that an `index.json` lists, or None if it is not an MDS index."""
    with as_damage(name, AttributeError):
        index = json_values.loads(data)
        if not isinstance(index, dict) or "version" not in index or not isinstance(index.get("shards"), list):
            return None
        if any(shard["format"] != "mds" for shard in index["shards"]):
            return None
        if index["version"] != 2:
            raise ShardError(f"{name} has version {index['version']!r}, and only MDS version 2 can be read")
        return [
            ListedShard(
                str(shard["raw_data"]["basename"]),
                shard["zip_data"] and str(shard["zip_data"]["basename"]),
                int(shard["samples"]),
                int(shard["raw_data"]["bytes"]),
                dict(shard["raw_data"].get("hashes") or {}),
                dict((shard["zip_data"] or {}).get("hashes") or {}),
            )
            for shard in index["shards"]
        ]


def _head_size(start: Bytes) -> int:
    """From the first eight bytes, where the first sample starts."""
    count, size = (int.from_bytes(start[at : at + 4], "little") for at in (0, 4))
    if not 4 * (count + 2) < size < _LARGEST_HEAD:
        raise ValueError("it does not start as an MDS shard does")
    return size


class _Head:
    """A shard's header: its columns and its samples' offsets, with the rows of each chunk in `spans`."""

    def __init__(self, name: str, data: Bytes, shard: Shard, options: ReadOptions) -> None:
        self._name, self._options = name, options
        if len(data) < _head_size(data):
            raise EOFError("it ends inside its header")
        count = int.from_bytes(data[:4], "little")
        self.offsets = np.frombuffer(data, "<u4", count + 1, 4).astype(np.int64)
        config = json_values.loads(data[4 * (count + 2) : self.offsets[0]])
        self._schema = Schema(config["column_names"], config["column_encodings"], config["column_sizes"])
        if shard.rows not in (None, count):
            raise ValueError(f"it has {count} samples, and index.json says {shard.rows}")
        if ((sizes := np.diff(self.offsets)) < 0).any():
            raise ValueError("its offsets are out of order")
        if not options.skip:
            check_size(name, "its largest sample", int(sizes.max(initial=0)), options.limits)
        self._chosen = select(name, self._schema.names, options)
        self.spans = cut_by_size(self.offsets, options.block_bytes)

    def decode(self, data: Bytes, first: int, last: int) -> Rows:
        offsets: Indices = self.offsets[first : last + 1] - self.offsets[first]
        with as_damage(self._name, AttributeError):
            return mds_values.decode(self._name, self._schema, self._chosen, data, offsets, first, self._options)


class MdsReader(FormatReader):
    """Reads an MDS shard that is not compressed. Each run of samples is a unit."""

    tag = "mds"
    indexed = True

    def __init__(self, shard: Shard, file: File, sidecars: Sequence[File], options: ReadOptions) -> None:
        with as_damage(file.name):
            data = file.read(0, min(file.size, 4 * (shard.rows or 0) + TAIL // 4))
            if (size := _head_size(data)) > len(data):
                data = b"".join([data, file.read(len(data), size)])
            self._head = _Head(file.name, data, shard, options)
        offsets = self._head.offsets
        if offsets[-1] != file.size:
            raise damaged(file.name, f"it has {file.size} bytes, and its header says {offsets[-1]}")
        ranges = ((last - first, int(offsets[first]), int(offsets[last])) for first, last in self._head.spans)
        self.units = [Unit(rows, stop - start, [(start, stop)], single=True) for rows, start, stop in ranges]

    def chunks(self, unit: int, file: File) -> Generator[Chunk, None, None]:
        yield Chunk(1.0, lambda: self._head.decode(file.read(*self.units[unit].ranges[0]), *self._head.spans[unit]))


def is_packed(name: str) -> bool:
    """Whether the name is that of a shard compressed as a whole."""
    return bool(named_codec(name)) or name.rpartition(".")[2] in _WHOLE_CODECS


class PackedMdsReader(FormatReader):
    """A shard that is compressed as a whole. `Shard.info` is its `ListedShard`, where an index has one."""

    tag = "compressed mds"

    def __init__(self, shard: Shard, file: File, sidecars: Sequence[File], options: ReadOptions) -> None:
        self._shard, self._options = shard, options
        self._codec = _WHOLE_CODECS.get(file.name.rpartition(".")[2])
        if self._codec and shard.info is None:
            raise ShardError(f"{file.name} cannot be read without its index.json; give their folder")
        unit = whole_stream(file, options)
        self.units = [unit._replace(held=2 * shard.info.size) if self._codec else unit]

    def chunks(self, unit: int, file: File) -> Generator[Chunk, None, None]:
        with as_damage(file.name, pa.ArrowException), self._content(file) as content:
            content.fill(8)
            content.fill(size := _head_size(content.peek(8)))
            head = _Head(file.name, content.take(size), self._shard, self._options)
            for first, last in head.spans or [(0, 0)]:
                if not content.fill(size := int(head.offsets[last] - head.offsets[first])):
                    raise EOFError(f"it ends before sample {last}")
                data, share = content.take(size), content.share()
                if (share == 1) != (last == len(head.offsets) - 1):
                    raise ValueError("its samples do not end where it ends")
                decode = partial(head.decode, data, first, last) if last else partial(Rows, {}, np.arange(0))
                yield Chunk(share, decode, last)

    def _content(self, file: File) -> Content:
        return Content(_unpacked(file, self._shard.info), self._options)


def _unpacked(file: File, listed: ListedShard) -> File:
    """The file to stream from. Brotli and Snappy are unpacked whole, as pyarrow cannot stream them."""
    if not (codec := _WHOLE_CODECS.get(file.name.rpartition(".")[2])):
        return file
    if not 0 <= listed.size < 1 << 32:
        raise ValueError("index.json gives it an impossible size")
    return _Unpacked(file.name, pa.decompress(file.read(0, file.size), listed.size, codec, asbytes=True))


def check_hashes(file: File, listed: ListedShard, options: ReadOptions) -> None:
    """Reads a whole shard, and raises unless it has every hash that its index gives, packed and unpacked."""
    with as_damage(file.name, pa.ArrowException):
        with closing(file.stream()) as stored:
            _compare(file.name, stored, listed.packed_hashes if is_packed(file.name) else listed.raw_hashes)
        if is_packed(file.name) and listed.raw_hashes:
            with closing(bursts(_unpacked(file, listed), options)) as unpacked:
                _compare(file.name, (data for data, _ in unpacked), listed.raw_hashes)


def _compare(name: str, pieces: Iterable[Bytes], digests: dict[str, str]) -> None:
    if unknown := digests.keys() - hashlib.algorithms_available - set(xxhash.algorithms_available):
        raise ShardError(f"{name} cannot be checked: index.json has a hash of an unknown kind, {min(unknown)!r}")
    hashes = {
        kind: getattr(xxhash, kind)() if kind in xxhash.algorithms_available else hashlib.new(kind) for kind in digests
    }
    for piece in pieces:
        for each in hashes.values():
            each.update(piece)
    if wrong := [kind for kind, each in hashes.items() if each.hexdigest() != digests[kind]]:
        raise damaged(name, f"its {wrong[0]} hash differs from that in index.json")


class _Unpacked(File):
    """A file whose decompressed bytes are all in memory."""

    def __init__(self, name: str, data: bytes) -> None:
        self.name, self.size, self.version, self._data = name, len(data), None, memoryview(data)

    def read(self, start: int, stop: int) -> Bytes:
        return self._data[start:stop]
