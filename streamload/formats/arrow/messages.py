"""The flatbuffers of Arrow IPC, as far as pyarrow does not show them: where batches and buffers lie."""

import struct
from dataclasses import dataclass
from itertools import chain
from typing import Any

from streamload.storage.file import Bytes

MAGIC = b"ARROW1"
SCHEMA, DICTIONARY, BATCH = 1, 2, 3
_CONTINUATION = b"\xff" * 4
_EXTENT, _PAIR = struct.Struct("<qi4xq"), struct.Struct("<qq")
_MOST_FIELDS = 4
"""Of any table, only the first so many fields are needed here."""


class _Table:
    """A flatbuffer table, whose fields are known by their numbers. Reading outside the data is a ValueError."""

    def __init__(self, data: Bytes, pointer: int) -> None:
        self._data = data
        self.position = pointer + self._at("<I", pointer)[0]
        slots = self.position - self._at("<i", self.position)[0]
        self._offsets = self._at(f"<{min(_MOST_FIELDS, max(0, self._at('<H', slots)[0] - 3) // 2)}H", slots + 4)
        self._offsets += (0,) * _MOST_FIELDS

    def _at(self, code: str, position: int) -> tuple[int, ...]:
        try:
            if position >= 0:
                return struct.unpack_from(code, self._data, position)
        except struct.error:
            pass
        raise ValueError("Arrow's metadata points outside itself")

    def number(self, slot: int, code: str) -> int:
        return self._at(code, self.position + offset)[0] if (offset := self._offsets[slot]) else 0

    def has(self, slot: int) -> bool:
        return bool(self._offsets[slot])

    def table(self, slot: int) -> "_Table":
        if not (offset := self._offsets[slot]):
            raise ValueError("a part of Arrow's metadata is missing")
        return _Table(self._data, self.position + offset)

    def vector(self, slot: int, member: struct.Struct) -> list[Any]:
        """A vector of structs, each as a tuple."""
        if not (offset := self._offsets[slot]):
            return []
        position = self.position + offset + self._at("<I", self.position + offset)[0]
        stop = position + 4 + self._at("<I", position)[0] * member.size
        if stop > len(self._data):
            raise ValueError("Arrow's metadata points outside itself")
        return list(member.iter_unpack(self._data[position + 4 : stop]))


@dataclass(frozen=True, slots=True)
class MessageExtent:
    """The offsets in a file at which a message starts, its body starts, and it stops. Arrow calls it a Block."""

    start: int
    body: int
    stop: int


@dataclass(frozen=True, slots=True)
class Footer:
    """The schema of an Arrow file, and where its dictionaries and record batches lie."""

    schema: bytes
    """The schema, in the form of the message that starts a stream."""
    dictionaries: list[MessageExtent]
    batches: list[MessageExtent]


@dataclass(frozen=True, slots=True)
class BatchMetadata:
    """What a record batch's message tells about its body."""

    rows: int
    nodes: list[tuple[int, int]]
    """A length and a count of nulls for each array, parents first."""
    buffers: list[tuple[int, int]]
    """An offset into the body and a stored length for each buffer."""
    codec: str | None


@dataclass(frozen=True, slots=True)
class Message:
    """The metadata of a schema, a dictionary or a record batch. `body` is the size of the body after it."""

    kind: int
    body: int
    batch: BatchMetadata | None = None
    dictionary: int = 0
    delta: bool = False
    big_endian: bool = False


def metadata_size(prefix: Bytes) -> tuple[int, int]:
    """From a message's first eight bytes, where its flatbuffer starts and how long it is: 0 at a stream's end."""
    start = 8 if prefix[:4] == _CONTINUATION else 4  # streams before Arrow 0.15 have no marker
    if len(prefix) < start:
        raise EOFError("it ends inside a message")
    return start, int.from_bytes(prefix[start - 4 : start], "little")


def parse_message(data: Bytes) -> Message:
    root = _Table(data[metadata_size(data[:8])[0] :], 0)
    kind, body = root.number(1, "<B"), root.number(3, "<q")
    if body < 0 or kind not in (SCHEMA, DICTIONARY, BATCH):
        raise ValueError("a message is neither a schema, a dictionary nor a record batch")
    header = root.table(2)
    if kind == SCHEMA:
        return Message(kind, body, big_endian=bool(header.number(0, "<h")))
    if kind == BATCH:
        return Message(kind, body, _batch(header, body))
    return Message(kind, body, _batch(header.table(1), body), header.number(0, "<q"), bool(header.number(2, "<B")))


def _batch(header: _Table, body: int) -> BatchMetadata:
    codec = ("lz4", "zstd")[header.table(3).number(0, "<B")] if header.has(3) else None
    rows, nodes, buffers = header.number(0, "<q"), header.vector(1, _PAIR), header.vector(2, _PAIR)
    if min(0, rows, *chain(*nodes, *buffers)) < 0 or max(map(sum, buffers), default=0) > body:
        raise ValueError("a buffer lies outside its record batch")
    return BatchMetadata(rows, nodes, buffers, codec)


def parse_footer(footer: bytes, file_size: int) -> Footer:
    root = _Table(footer, 0)
    dictionaries, batches = (
        [MessageExtent(start, start + size, start + size + body) for start, size, body in root.vector(slot, _EXTENT)]
        for slot in (2, 3)
    )
    if not all(0 < extent.start < extent.body <= extent.stop <= file_size for extent in dictionaries + batches):
        raise ValueError("a record batch lies outside the file")
    # A message that points at the footer's own schema: one that pyarrow wrote anew would renumber the dictionaries.
    slots = struct.pack("<I5H2x", 16, 10, 12, 4, 6, 8)
    table = struct.pack("<ihBxI4x", 12, root.number(0, "<h"), SCHEMA, 8 + root.table(1).position)
    message = slots + table + footer + bytes(-len(footer) % 8)
    return Footer(_CONTINUATION + struct.pack("<i", len(message)) + message, dictionaries, batches)
