"""The flatbuffers of Arrow IPC, as far as pyarrow does not show them: where batches and buffers lie."""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamload.columns import Indices
from streamload.storage.file import Bytes

MAGIC = b"ARROW1"
SCHEMA, DICTIONARY, BATCH = 1, 2, 3
_CONTINUATION = b"\xff" * 4
_BLOCK = np.dtype([("offset", "<i8"), ("metadata", "<i4"), ("padding", "<i4"), ("body", "<i8")])
_PAIR = np.dtype(("<i8", 2))


class _Table:
    def __init__(self, data: Bytes, pointer: int) -> None:
        self._data = data
        self.position = pointer + self._at("I", pointer)
        self._slots = self.position - self._at("i", self.position)

    def _at(self, code: str, position: int) -> int:
        if not 0 <= position <= len(self._data) - struct.calcsize(code):
            raise ValueError("Arrow's metadata points outside itself")
        return int(struct.unpack_from("<" + code, self._data, position)[0])

    def _find(self, slot: int) -> int:
        offset = self._at("H", self._slots + 4 + 2 * slot) if 4 + 2 * slot < self._at("H", self._slots) else 0
        return offset and self.position + offset

    def number(self, slot: int, code: str) -> int:
        return self._at(code, position) if (position := self._find(slot)) else 0

    def has(self, slot: int) -> bool:
        return bool(self._find(slot))

    def table(self, slot: int) -> "_Table":
        if not (position := self._find(slot)):
            raise ValueError("a part of Arrow's metadata is missing")
        return _Table(self._data, position)

    def vector(self, slot: int, dtype: np.dtype[Any]) -> Any:
        if not (position := self._find(slot)):
            return np.empty(0, dtype)
        position += self._at("I", position)
        return np.frombuffer(self._data, dtype, self._at("I", position), position + 4).copy()


@dataclass(frozen=True, slots=True)
class Block:
    """Where a message lies in a file."""

    start: int
    body: int
    stop: int


@dataclass(frozen=True, slots=True)
class Footer:
    schema: bytes
    """As the message that starts a stream."""
    dictionaries: list[Block]
    batches: list[Block]


@dataclass(frozen=True, slots=True)
class Batch:
    rows: int
    nodes: Indices
    """A length and a count of nulls for each array, parents first."""
    buffers: Indices
    """An offset into the body and a stored length for each buffer."""
    codec: str | None


@dataclass(frozen=True, slots=True)
class Message:
    kind: int
    body: int
    batch: Batch | None = None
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
    kind, body = root.number(1, "B"), root.number(3, "q")
    if body < 0 or kind not in (SCHEMA, DICTIONARY, BATCH):
        raise ValueError("a message is neither a schema, a dictionary nor a record batch")
    header = root.table(2)
    if kind == SCHEMA:
        return Message(kind, body, big_endian=bool(header.number(0, "h")))
    if kind == BATCH:
        return Message(kind, body, _batch(header, body))
    return Message(kind, body, _batch(header.table(1), body), header.number(0, "q"), bool(header.number(2, "B")))


def _batch(header: _Table, body: int) -> Batch:
    codec = ("lz4", "zstd")[header.table(3).number(0, "B")] if header.has(3) else None
    rows, nodes, buffers = header.number(0, "q"), header.vector(1, _PAIR), header.vector(2, _PAIR)
    if rows < 0 or (nodes < 0).any() or (buffers < 0).any() or (buffers[:, 1] > body - buffers[:, 0]).any():
        raise ValueError("a buffer lies outside its record batch")
    return Batch(rows, nodes, buffers, codec)


def parse_footer(footer: bytes, file_size: int) -> Footer:
    root = _Table(footer, 0)
    dictionaries, batches = (
        [Block(start, start + size, start + size + body) for start, size, _, body in root.vector(slot, _BLOCK).tolist()]
        for slot in (2, 3)
    )
    if not all(0 < block.start < block.body <= block.stop <= file_size for block in dictionaries + batches):
        raise ValueError("a record batch lies outside the file")
    # A message that points at the footer's own schema: one that pyarrow wrote anew would renumber the dictionaries.
    slots = struct.pack("<I5H2x", 16, 10, 12, 4, 6, 8)
    table = struct.pack("<ihBxI4x", 12, root.number(0, "h"), SCHEMA, 8 + root.table(1).position)
    message = slots + table + footer + bytes(-len(footer) % 8)
    return Footer(_CONTINUATION + struct.pack("<i", len(message)) + message, dictionaries, batches)
