"""Arrow IPC files (Feather). A record batch is a unit."""

from collections.abc import Generator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamload.errors import ShardError
from streamload.formats.arrow.batches import HUGE, BatchDecoder
from streamload.formats.arrow.messages import MAGIC, BatchMetadata, MessageExtent, parse_batch, parse_footer
from streamload.formats.arrow.numbers import Body
from streamload.formats.arrow.slices import first_ranges, sliced_chunks
from streamload.formats.arrow.stream import ArrowStreamReader
from streamload.formats.damage import as_damage, damaged
from streamload.formats.reader import Chunk, DeclaredTypes, FormatReader, ReadOptions, Rows, Shard, Unit
from streamload.formats.spans import is_single, merged, read_footer, read_tail
from streamload.storage.file import Bytes, File, Range


class _BatchPlace(NamedTuple):
    """Where a record batch lies in the file, which rows it has, and which ranges its chosen columns need."""

    extent: MessageExtent
    first: int
    rows: int
    decoded: int
    ranges: list[Range]
    metadata: bytes | None
    """None where the ranges are the whole message."""
    batch: BatchMetadata | None = None


class ArrowReader(FormatReader):
    """Reads an Arrow IPC file. A stream, which has the same suffix, gives one unit whose rows are not counted.

    `Shard.info` may list the rows and decoded bytes of each batch, which spares reading their metadata.
    """

    tag = "arrow"
    indexed = decompresses = True

    def __init__(self, shard: Shard, file: File, sidecars: Sequence[File], options: ReadOptions) -> None:
        self._name, self._options = file.name, options
        self._stream: FormatReader | None = None
        tail = read_tail(file)
        if file.size < 18 or tail[-len(MAGIC) :] != MAGIC:
            head = bytes(tail[:6] if len(tail) == file.size else file.read(0, 6))
            if head == MAGIC:
                raise damaged(file.name, "it does not end with Arrow's footer")
            if head.startswith(b"FEA1"):
                raise ShardError(f"{file.name} is Feather version 1; save it again as version 2, which is Arrow IPC")
            self._stream = ArrowStreamReader(shard, file, sidecars, options)
            self.units = self._stream.units
            return
        with as_damage(file.name, pa.ArrowException):
            footer = parse_footer(read_footer(file, tail, 4 + len(MAGIC)), file.size)
            self._decoder = BatchDecoder(file.name, footer.schema, options)
            self._dictionaries = [(extent.start, extent.stop) for extent in footer.dictionaries]
            if shard.info and self._decoder.everything and not self._dictionaries:
                self._places = _recorded(footer.batches, shard.info)
            else:
                self._places = self._indexed(footer.batches, file)
        self.units = [self._unit(place) for place in self._places]

    def _indexed(self, extents: list[MessageExtent], file: File) -> list[_BatchPlace]:
        """Places the record batches by reading the metadata of each."""
        places, first = [], 0
        found = file.read_many([each[:2] for each in extents])
        for extent, metadata in zip(extents, map(bytes, found), strict=True):
            _, body, stop = extent
            batch = parse_batch(metadata, stop - body)
            needed, decoded = self._decoder.needs(batch, stop - body)
            ranges = [(body + low, body + high) for low, high in needed]
            if batch.rows:
                places.append(_BatchPlace(extent, first, batch.rows, decoded, ranges, metadata, batch))
            first += batch.rows
        return places

    def _unit(self, place: _BatchPlace) -> Unit:
        size = place.extent.stop - place.extent.start
        if is_single(place.decoded, place.rows, self._options):
            ranges = merged([*self._dictionaries, *place.ranges]) if self._dictionaries else place.ranges
            return Unit(place.rows, size, ranges, single=True)
        if self._decoder.reads_in_slices(place.decoded):
            ranges = first_ranges(self._decoder, place.batch, place.extent.body) if place.batch else []
            return Unit(place.rows, size, ranges, held=min(place.decoded, HUGE))
        return Unit(
            place.rows, size, merged([*self._dictionaries, *place.ranges]) if size < HUGE else (), held=place.decoded
        )

    def types(self, file: File) -> DeclaredTypes:
        return self._decoder.types if self._stream is None else self._stream.types(file)

    def chunks(self, unit: int, file: File) -> Generator[Chunk, None, None]:
        if self._stream is not None:
            yield from self._stream.chunks(unit, file)
        elif self.units[unit].single:
            yield Chunk(1.0, partial(self.read_single, unit, file))
        elif self._decoder.reads_in_slices((place := self._places[unit]).decoded):
            with as_damage(self._name, pa.ArrowException):
                extent = place.extent
                batch = place.batch or parse_batch(file.read(extent.start, extent.body), extent.stop - extent.body)
                yield from sliced_chunks(
                    self._decoder, batch, file, extent.body, place.first, place.decoded, self._options
                )
        else:
            table, _ = self._table(place, file, *self._read(place, file))
            yield from self._decoder.slices(table, place.first, place.decoded)

    def read_single(self, unit: int, file: File) -> Rows:
        if self._stream is not None:
            return self._stream.read_single(unit, file)
        metadata, batch, body = self._read(place := self._places[unit], file)
        if batch.rows == place.rows and (rows := self._decoder.number_rows(batch, body, place.first)):
            return rows
        table, backing = self._table(place, file, metadata, batch, body)
        return self._decoder.rows(table, place.first, backing)

    def _read(self, place: _BatchPlace, file: File) -> tuple[Bytes, BatchMetadata, Body]:
        """A batch's metadata as it is stored and as it is parsed, and what is needed of its body."""
        extent, ranges = place.extent, place.ranges
        pieces = [file.read(*ranges[0])] if len(ranges) == 1 else file.read_many(ranges)
        if place.metadata and place.batch:
            return place.metadata, place.batch, [(at[0] - extent.body, pieces[i]) for i, at in enumerate(ranges)]
        message, size = memoryview(pieces[0]), extent.body - extent.start
        with as_damage(self._name):
            return message[:size], parse_batch(message[:size], extent.stop - extent.body), [(0, message[size:])]

    def _table(
        self, place: _BatchPlace, file: File, metadata: Bytes, batch: BatchMetadata, parts: Body
    ) -> tuple[Any, int]:
        """The batch as pyarrow reads it, and the size of the memory that its buffers share."""
        dictionaries, size = file.read_many(self._dictionaries), place.extent.stop - place.extent.body
        with as_damage(self._name, pa.ArrowException):
            if parts and len(parts[0][1]) == size:
                body = memoryview(parts[0][1])
            else:
                # The pages of the other columns are never touched, so they take no memory.
                body = np.zeros(size, np.uint8).data
                for start, piece in parts:
                    body[start : start + len(piece)] = memoryview(piece).cast("B")
            self._decoder.check_claims(batch, body)
            table = self._decoder.read([*dictionaries, metadata, body])
            if table.num_rows != place.rows:
                raise ValueError(f"a record batch has {table.num_rows} rows in place of {place.rows}")
        return table, 0 if batch.codec else size


def _recorded(extents: list[MessageExtent], batches: Sequence[tuple[int, int]]) -> list[_BatchPlace]:
    """Places the record batches from the rows and decoded bytes that the manifest recorded, without reading."""
    if len(extents) != len(batches):
        raise ValueError(f"it has {len(extents)} record batches, and the manifest says {len(batches)}")
    places, first = [], 0
    for extent, (rows, decoded) in zip(extents, batches, strict=True):
        places.append(_BatchPlace(extent, first, rows, decoded, [(extent.start, extent.stop)], None))
        first += rows
    return places
