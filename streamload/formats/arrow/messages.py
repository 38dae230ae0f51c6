"""The flatbuffers of Arrow IPC, as far as pyarrow does not show them: where batches and buffers lie."""

import struct
from itertools import chain
from typing import Any, NamedTuple

from streamload.kernels import extension
from streamload.storage.file import Bytes

MAGIC = b"ARROW1"
SCHEMA, DICTIONARY, BATCH = 1, 2, 3
_CONTINUATION = b"\xff" * 4
_EXTENT, _PAIR = struct.Struct("<qi4xq"), struct.Struct("<qq")
_TABLES = [struct.Struct(f"<{count}H") for count in range(5)]
"""Of any table, only the first four fields are needed here."""
_UINT16, _UINT32, _INT32, _INT64 = (struct.Struct(f"<{code}").unpack_from for code in "HIiq")
_OUTSIDE = "Arrow's metadata points outside itself"


def _table(data: Bytes, pointer: int | None) -> list[int | None]:
    """Where the first four fields lie of the flatbuffer table that is pointed at. None stands for a missing one."""
    if pointer is None:
        raise ValueError("a part of Arrow's metadata is missing")
    position = pointer + _UINT32(data, pointer)[0]
    if (slots := position - _INT32(data, position)[0]) < 0:
        raise ValueError(_OUTSIDE)
    fields: list[int | None] = [None] * 4
    for slot, offset in enumerate(
        _TABLES[min(4, max(0, _UINT16(data, slots)[0] - 3) // 2)].unpack_from(data, slots + 4)
    ):
        if offset:
            fields[slot] = position + offset
    return fields


def _vector(data: Bytes, pointer: int | None, member: struct.Struct) -> tuple[Any, ...]:
    """The flatbuffer vector of structs that is pointed at, each as a tuple."""
    if pointer is None:
        return ()
    start = pointer + _UINT32(data, pointer)[0] + 4
    if (stop := start + _UINT32(data, start - 4)[0] * member.size) > len(data):
        raise ValueError(_OUTSIDE)
    return tuple(member.iter_unpack(data[start:stop]))


class MessageExtent(NamedTuple):
    """The offsets in a file at which a message starts, its body starts, and it stops. Arrow calls it a Block."""

    start: int
    body: int
    stop: int


class Footer(NamedTuple):
    """The schema of an Arrow file, and where its dictionaries and record batches lie."""

    schema: bytes
    """The schema, in the form of the message that starts a stream."""
    dictionaries: list[MessageExtent]
    batches: list[MessageExtent]


class BatchMetadata(NamedTuple):
    """What a record batch's message tells about its body."""

    rows: int
    nodes: tuple[tuple[int, int], ...]
    """A length and a count of nulls for each array, parents first."""
    buffers: tuple[tuple[int, int], ...]
    """An offset into the body and a stored length for each buffer."""
    codec: str | None


class Message(NamedTuple):
    """The metadata of a schema, a dictionary or a record batch. `body` is the size of the body after it."""

    kind: int
    body: int
    batch: BatchMetadata | None = None
    dictionary: int = 0
    delta: bool = False
    big_endian: bool = False
    version: int = 0
    """For a schema, the version of Arrow's metadata, from 1."""


def metadata_size(prefix: Bytes) -> tuple[int, int]:
    """From a message's first eight bytes, where its flatbuffer starts and how long it is: 0 at a stream's end."""
    start = 8 if prefix[:4] == _CONTINUATION else 4  # streams before Arrow 0.15 have no marker
    if len(prefix) < start:
        raise EOFError("it ends inside a message")
    return start, int.from_bytes(prefix[start - 4 : start], "little")


def parse_message(data: Bytes) -> Message:
    data = data[metadata_size(data[:8])[0] :]
    try:
        version, kind, header, body = _table(data, 0)
        kind, body = data[kind] if kind else 0, _INT64(data, body)[0] if body else 0
        if body < 0 or kind not in (SCHEMA, DICTIONARY, BATCH):
            raise ValueError("a message is neither a schema, a dictionary nor a record batch")
        if kind == BATCH:
            return Message(kind, body, _batch(data, header, body))
        first, values, delta, _ = _table(data, header)
        if kind == SCHEMA:
            big_endian = bool(first and _UINT16(data, first)[0])
            return Message(kind, body, big_endian=big_endian, version=1 + (data[version] if version else 0))
        number = _INT64(data, first)[0] if first else 0
        return Message(kind, body, _batch(data, values, body), number, bool(delta and data[delta]))
    except (struct.error, IndexError):
        raise ValueError(_OUTSIDE) from None


def parse_batch(data: Bytes, room: int) -> BatchMetadata:
    """The message of a record batch, whose body may have so many bytes."""
    if (found := extension.native and extension.native.arrow_batch(data)) and found[0] <= room:
        return tuple.__new__(BatchMetadata, found[1])
    message = parse_message(data)
    if message.kind != BATCH or message.batch is None or message.body > room:
        raise ValueError("its footer points at something that is not a record batch")
    return message.batch


def _batch(data: Bytes, pointer: int | None, body: int) -> BatchMetadata:
    count, nodes_at, buffers_at, compression = _table(data, pointer)
    codec = compression and ("lz4", "zstd")[data[at] if (at := _table(data, compression)[0]) else 0]
    rows, nodes, buffers = (
        _INT64(data, count)[0] if count else 0,
        _vector(data, nodes_at, _PAIR),
        _vector(data, buffers_at, _PAIR),
    )
    if min(0, rows, *chain(*nodes, *buffers)) < 0 or max(map(sum, buffers), default=0) > body:
        raise ValueError("a buffer lies outside its record batch")
    return BatchMetadata(rows, nodes, buffers, codec or None)


def parse_footer(footer: bytes, file_size: int) -> Footer:
    try:
        version, schema, *vectors = _table(footer, 0)
        if schema is None:
            raise ValueError("its footer has no schema")
        version, schema = _UINT16(footer, version)[0] if version else 0, schema + _UINT32(footer, schema)[0]
        dictionaries, batches = (
            [
                MessageExtent(start, start + size, start + size + body)
                for start, size, body in _vector(footer, at, _EXTENT)
            ]
            for at in vectors
        )
    except struct.error:
        raise ValueError(_OUTSIDE) from None
    if schema > len(footer):
        raise ValueError(_OUTSIDE)
    if not all(0 < extent.start < extent.body <= extent.stop <= file_size for extent in dictionaries + batches):
        raise ValueError("a record batch lies outside the file")
    # A message that points at the footer's own schema: one that pyarrow wrote anew would renumber the dictionaries.
    slots = struct.pack("<I5H2x", 16, 10, 12, 4, 6, 8)
    table = struct.pack("<iHBxI4x", 12, version, SCHEMA, 8 + schema)
    message = slots + table + footer + bytes(-len(footer) % 8)
    return Footer(_CONTINUATION + struct.pack("<i", len(message)) + message, dictionaries, batches)
