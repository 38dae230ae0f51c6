"""Decodes single record batches of Arrow IPC, and tells from their metadata what that takes."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import pyarrow as pa
from pyarrow import types

from streamload.data.columns import OBJECT_BYTES, counting
from streamload.formats.arrow.buffers import is_text, is_view, offset_dtype
from streamload.formats.arrow.columns import MEMORY, NumberLayout, check_schema, to_rows
from streamload.formats.arrow.declared import declared_types
from streamload.formats.arrow.messages import BatchMetadata, parse_message
from streamload.formats.arrow.numbers import Body, NumberColumn
from streamload.formats.compression import BEST_RATIO
from streamload.formats.damage import as_damage, check_size, select
from streamload.formats.reader import Chunk, ReadOptions, Rows
from streamload.formats.spans import merged, rows_per_chunk
from streamload.storage.file import Bytes, Range

HUGE = 6_000_000
"""A larger batch is not decoded whole, if it can be helped."""
_TEXT_RATIO = 3
_WORTH_JOINING = 1 << 20


def storage_type(kind: Any) -> Any:
    """The type in which an extension type is stored, or any other type itself."""
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def _has_dictionary(kind: Any) -> bool:
    kind = storage_type(kind)
    return types.is_dictionary(kind) or any(_has_dictionary(kind.field(i).type) for i in range(kind.num_fields))


@dataclass(frozen=True, slots=True)
class _Node:
    """One array among those that a column is stored as."""

    column: int
    buffers: int
    bits: int
    text: bool = False


def _nodes(kind: Any, column: int) -> Iterator[_Node]:
    """The arrays that a type is stored as, parents first. It raises `NotImplementedError` for unions and views."""
    kind = storage_type(kind)
    if types.is_null(kind):
        yield _Node(column, 0, 64)
    elif is_text(kind):
        yield _Node(column, 3, 8 * OBJECT_BYTES, text=True)
    elif types.is_struct(kind) or types.is_fixed_size_list(kind):
        yield _Node(column, 1, 0)
    elif types.is_list(kind) or types.is_large_list(kind) or types.is_map(kind):
        yield _Node(column, 2, 64)
    elif types.is_nested(kind) or types.is_run_end_encoded(kind) or is_view(kind):
        raise NotImplementedError
    else:
        yield _Node(column, 2, max(8, kind.bit_width))
    for child in range(kind.num_fields):
        yield from _nodes(kind.field(child).type, column)


class _Parts:
    """Consecutive pieces of a stream as pyarrow reads them, uncopied. No read spans two pieces."""

    closed = False

    def __init__(self, parts: Sequence[Bytes]) -> None:
        self._parts = deque(memoryview(part) for part in parts if len(part))

    def read(self, size: int) -> Bytes:
        if not self._parts or not size:
            return b""
        if len(part := self._parts.popleft()) > size:
            self._parts.appendleft(part[size:])
        return part[:size]

    def close(self) -> None:
        self._parts.clear()


class BatchDecoder:
    """Decodes the chosen columns of the record batches that follow one schema message."""

    def __init__(self, name: str, schema_message: Bytes, options: ReadOptions) -> None:
        self._name, self._message, self._options = name, bytes(schema_message), options
        self._most = int(options.limits.sample)
        self.schema = pa.ipc.open_stream(self._message).schema
        self.names = select(name, self.schema.names, options)
        self.types = declared_types(self.schema, set(self.names))
        self.chosen = [index for index, each in enumerate(self.schema.names) if each in self.names]
        self.everything = len(self.chosen) == len(self.schema)
        self._reordered = options.columns is not None and self.names != [self.schema.names[i] for i in self.chosen]
        fields = None if self.everything else self.chosen
        self._read_options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        check_schema([self.schema.field(index) for index in self.chosen], options.limits)
        try:
            nodes = [node for index, field in enumerate(self.schema) for node in _nodes(field.type, index)]
        except NotImplementedError:  # unions and views: their batches are read whole
            nodes = []
        firsts = [0, *accumulate(node.buffers for node in nodes)]
        self._counts = (len(nodes), firsts[-1]) if nodes else None
        self.arrays = [(place, firsts[place], node) for place, node in enumerate(nodes) if node.column in self.chosen]
        """The stored arrays of the chosen columns: each after its place in a batch, and that of its first buffer."""
        plain = not any(_has_dictionary(self.schema.field(index).type) for index in self.chosen)
        self._sliceable = plain and bool(nodes) and not (message := parse_message(self._message)).big_endian
        # Older versions may tell of their compression in a way that only pyarrow reads.
        self._numbers = self._number_columns() if self._sliceable and message.version >= 5 else []

    def _number_columns(self) -> list[NumberColumn]:
        """The chosen columns in the order asked for, if all of them have plain numbers and names of their own."""
        firsts = {node.column: (place, buffer) for place, buffer, node in reversed(self.arrays)}
        found = {
            field.name: NumberColumn(field.name, layout, offset_dtype(field.type), *firsts[index])
            for index, (field, layout) in zip(self.chosen, self.fields, strict=True)
            if layout
        }
        return [found[name] for name in self.names] if len(found) == len(self.chosen) else []

    @cached_property
    def fields(self) -> list[tuple[Any, NumberLayout | None]]:
        """The chosen fields in stored order, each with its layout if it has plain numbers."""
        return [(field, NumberLayout.of(field)) for field in map(self.schema.field, self.chosen)]

    def reads_in_slices(self, decoded: int) -> bool:
        """Whether a batch of so many decoded bytes is read a few rows at a time."""
        return self._sliceable and decoded > HUGE

    def fits(self, batch: BatchMetadata) -> bool:
        """Whether the layout is known, and the batch has as many arrays and buffers as that demands."""
        return self._counts == (len(batch.nodes), len(batch.buffers))

    def buffers(self, batch: BatchMetadata) -> list[Range]:
        """The buffers of the chosen columns, or none unless the batch `fits`."""
        arrays = self.arrays if self.fits(batch) else []
        return [each for _, first, node in arrays for each in batch.buffers[first : first + node.buffers]]

    def needs(self, batch: BatchMetadata, body: int) -> tuple[list[Range], int]:
        """The ranges of the body that the chosen columns lie in, and about how large they are once decoded."""
        ratio, size = _TEXT_RATIO if batch.codec else 1, 0
        if not self.fits(batch):
            return [(0, body)], body * ratio
        for place, first, node in self.arrays:
            size += batch.nodes[place][0] * node.bits // 8
            if node.text:
                size += batch.buffers[first + 2][1] * ratio
        if size > self._most:
            check_size(self._name, "a row", size // max(1, batch.rows) // ratio, self._options.limits)
        if self.everything:
            return [(0, body)], size
        ranges = merged(((start, start + length) for start, length in self.buffers(batch)), gap=64)
        # Reading a little that is not needed costs less than piecing the body together.
        return [(0, body)] if 16 * sum(stop - start for start, stop in ranges) >= 15 * body else ranges, size

    def check_claims(self, batch: BatchMetadata, body: Bytes) -> None:
        """Refuses, before room is made for it, a compressed buffer that claims more than its rows may have."""
        if batch.codec:
            for start, length in self.buffers(batch) or batch.buffers:
                claim = int.from_bytes(body[start : start + min(8, length)], "little", signed=True)
                check_size(self._name, "a row", claim // max(1, batch.rows), self._options.limits)
                if claim > length * BEST_RATIO:
                    raise ValueError("a compressed buffer claims more bytes than it can hold")

    def number_rows(self, batch: BatchMetadata, body: Body, first: int) -> Rows | None:
        """A batch's rows without pyarrow's help, if the chosen columns are plain numbers and nothing is unusual."""
        if not (self._numbers and body and self.fits(batch)):
            return None
        # With a share for each buffer, no row can be past the limit.
        columns, most = {}, self._most // (2 * len(self._numbers))
        for each in self._numbers:
            if (column := each.cut(batch, body, most)) is None:
                return None
            columns[each.name] = column
        return Rows(columns, counting(first, first + batch.rows))

    def read(self, parts: Sequence[Bytes]) -> Any:
        """The chosen columns of these messages, dictionaries and record batches, as one table."""
        parts = [self._message, *parts]
        # Each read of a Python file waits for the GIL, which costs more than copying a small batch.
        small = sum(map(len, parts)) < _WORTH_JOINING
        source = pa.BufferReader(b"".join(parts)) if small else pa.PythonFile(_Parts(parts), mode="r")
        table = pa.ipc.open_stream(source, options=self._read_options, memory_pool=MEMORY).read_all()
        table.validate(full=True)
        return table.select(self.names) if self._reordered else table

    def rows(self, table: Any, first: int, backing: int) -> Rows:
        """Converts a table whose first row has the number `first`. See `to_rows` for `backing`."""
        with as_damage(self._name, pa.ArrowException):
            return to_rows(self._name, table, first, self._options.limits, backing)

    def slices(self, table: Any, first: int, decoded: int) -> Iterator[Chunk]:
        """A large batch that had to be decoded whole, as chunks that end at shares of its rows."""
        count = table.num_rows
        step = rows_per_chunk(decoded, count, self._options)
        for start in range(0, count, step):
            decode = partial(self.rows, table.slice(start, step), first + start, 4 * decoded)
            stop = min(start + step, count)
            yield Chunk(stop / count, decode, first + stop)
