"""The blocks of stored shards."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from streamload.checkpoint.migrate.parts import Found, Loaded, Parts, SizedReader
from streamload.checkpoint.migrate.records import WHOLE, coordinate, locate
from streamload.data.block import Block, Key, join, origins
from streamload.data.columns import MISSING, Column, Objects
from streamload.errors import NotFoundError, ShardError, StateError
from streamload.formats.function import NOT_YET, FormedRows
from streamload.formats.reader import DocumentEnds, FormatReader, Rows, Unit
from streamload.formats.selection import selected
from streamload.formats.tokens.flat_arrays import FlatArrayReader
from streamload.sources.catalog import Catalog, ShardIndex
from streamload.sources.fingerprints import block_fingerprint
from streamload.sources.ranges import END, Range
from streamload.sources.shards import ShardSource

REMOVED = _DAMAGED = -1
_FEW = 32
"""Up to so many shards were opened at the start, and their units were the parts."""
_NEARLY_NOTHING = 1e-3
_UNKNOWN_SIZE = 1 << 40


class ShardReader(SizedReader):
    """`source` has the shards in their saved order, with any other in the place of each that is `gone`."""

    def __init__(self, source: ShardSource, gone: set[int], number_lines: bool, *settings: object) -> None:
        super().__init__(*settings)
        self._shards, cut = source.shards, self.cut
        self._options = replace(
            source.options,
            block_bytes=cut.block_bytes,
            slices=(cut.slices[0], cut.slices[1]) if cut.slices else None,
            slices_as_rows=cut.slices_as_rows,
            document_ends=cut.document_ends and DocumentEnds(*cut.document_ends),
            conventions=self.rules > 1,
            split_lines=cut.split_lines,
            scan_lines=cut.scan_lines,
            number_lines=number_lines,
        )
        self._catalog = Catalog(source.shards, source.store, self._options)
        self._skippable = (ShardError, NotFoundError) if source.options.skip else ()
        intakes = cut.intakes or [(range(len(source.shards)), None)]
        self._intakes = [([REMOVED if each in gone else each for each in own], units) for own, units in intakes]
        every = [(shard, len(own) > _FEW) for own, _ in self._intakes for shard in own]
        self._shuffled_inside = {shard: place for place, (shard, of_many) in enumerate(every) if of_many}
        self._few = len(intakes) == 1 and not self._shuffled_inside and REMOVED not in self._intakes[0][0]
        self.consecutive = not source.options.skip
        self.effort = 0 if self._few and source.shards[0].reader.indexed else 1
        self.sliced = cut.slices_as_rows and source.shards[0].reader is FlatArrayReader
        self._latest: tuple[Found, AsyncGenerator[Found, None]] | None = None

    async def block_at(self, at: int) -> Found:
        """It goes on from the latest block where it can, since a stream would else be cut from its start each time."""
        if not self._latest or self._latest[0].start > at or self._latest[0].start // WHOLE != at // WHOLE:
            await self.aclose()
            blocks = self.find(at, at - at % WHOLE + WHOLE)
            self._latest = await anext(blocks), blocks
        while self._latest[0].stop <= at:
            self._latest = await anext(self._latest[1]), self._latest[1]
        return self._latest[0]

    async def aclose(self) -> None:
        if self._latest:
            await self._latest[1].aclose()
        self._latest = None

    def _size_of(self, shard: int) -> int:
        return _UNKNOWN_SIZE if (size := self._shards[shard].entry.size) is None else size

    def size(self) -> int:
        return sum(map(self._size_of, range(len(self._shards))))

    async def _open(self, shard: int) -> ShardIndex:
        return ShardIndex(None, {}) if shard == REMOVED else await self._catalog.open(self.context, shard)

    async def _list_parts(self, lap: int) -> Parts:
        tables, extents, cut = [], [], self.cut
        for number, (shards, counts) in enumerate(self._intakes):
            if len(shards) > _FEW:
                parts = [(shard, 0, WHOLE, _NEARLY_NOTHING if shard == REMOVED else 1.0) for shard in shards]
            else:
                parts = await self._units_as_parts(shards, counts)
            order = np.arange(len(parts))
            order = self.stratified(len(parts), lap, *((number, 2) if number else ())) if cut.shuffle else order
            tables.append(np.array([part[:3] for part in parts], np.int64).reshape(-1, 3)[order])
            extents.append(np.array([part[3] for part in parts])[order])
        return Parts(np.concatenate(tables), np.concatenate(extents), [0, *accumulate(map(len, tables[:-1]))])

    async def _units_as_parts(self, shards: Sequence[int], saved: Sequence[int] | None) -> list[Any]:
        if saved is None and REMOVED in shards:
            raise StateError("the data has lost shards that the state's rank had not opened, so its order is unknown")
        indexes = await self.context.tasks.gather(map(self._open, shards))
        counts = [_DAMAGED if index.damage else len(index.units) for index in indexes]
        counts = [saved[at] if saved and shard == REMOVED else counts[at] for at, shard in enumerate(shards)]
        if saved and any(old != new and _DAMAGED not in (old, new) for old, new in zip(saved, counts, strict=True)):
            raise StateError("the shards have other parts than when the state was saved; are they compressed now?")
        counted, parts = all(unit.rows is not None for index in indexes for unit in index.units.values()), []
        step = self._units_in_a_part(sum(count for count in counts if count > 0))
        for shard, index, count in zip(shards, indexes, counts, strict=True):
            units, bounds = list(index.units.values()), _bounds(list(index.units.values()))
            for first in range(0, abs(count), step):
                own = units[first : first + step]
                low, high = (bounds[first], bounds[first + len(own)]) if own else (0, WHOLE)
                extent = sum(_extent(unit, counted) for unit in own) if own else _NEARLY_NOTHING
                parts.append((shard, low, high, extent if self._few or shard == REMOVED else (high - low) / WHOLE))
        return parts

    def _units_in_a_part(self, units: int) -> int:
        if not self.cut.row_windows:
            return 1
        return min(8, max(1, units // 32)) if self.cut.shuffle else max(1, units)

    async def _count_lanes(self) -> int:
        units: list[Unit] = []
        for shards, _ in self._intakes:
            looked_at = len(shards) if len(shards) <= _FEW else int(self._shards[0].reader.indexed)
            for shard in [shard for shard in shards if shard != REMOVED][:looked_at]:
                units += (await self._open(shard)).units.values()
        held = max((unit.held for unit in units if not unit.single), default=0)
        if not self._shuffled_inside and all(unit.single for unit in units) and self._units_in_a_part(len(units)) == 1:
            return 1
        return max(1, min(self.most_lanes, max(self.pool_bytes, 32_000_000) // max(1, held)))

    async def _for_shares(self, parts: Parts) -> Parts:
        if self._few:
            return parts
        context, catalog = self.context, self._catalog
        measures = [shard.rows for shard in self._shards]
        unknown = [shard for shard, count in enumerate(measures) if count is None]
        if len(unknown) <= 128 and all(self._shards[shard].reader.indexed for shard in unknown):
            for shard in unknown:
                measures[shard] = await catalog.rows(context, shard)
        if None in measures and None in (measures := [shard.entry.size for shard in self._shards]):
            if len(measures) > 1024:
                return parts
            measures = list(await context.tasks.gather(catalog.size(context, each) for each in range(len(measures))))
        extents = np.array([*measures, 0], np.float64)[parts.table[:, 0]] * parts.extents
        return Parts(parts.table, np.maximum(extents, _NEARLY_NOTHING), parts.intakes)

    async def shard_at(self, at: int) -> int:
        return int((await self.parts(at)).table[locate(at)[1], 0])

    async def sliced_length(self, shard: int) -> int | None:
        """The tokens of a flat file that is read in slices."""
        reader = (await self._open(shard)).reader
        return reader.sequence_length if self.cut.slices and isinstance(reader, FlatArrayReader) else None

    async def _edges(self, shard: int, reader: FormatReader, units: list[Unit]) -> list[int]:
        """The position at which each unit begins, and at last `END`."""
        if self.cut.slices and (length := await self.sliced_length(shard)):
            overlap = self.cut.slices[1]
            width = sum(unit.size for unit in units) // (length + (len(units) - 1) * overlap)
            return [*accumulate((unit.size // width - overlap for unit in units[:-1]), initial=0), END]
        stops = [unit.offsets[1] for unit in units[:-1] if unit.offsets]
        if stops and not self._by_offsets(shard, reader):
            file = await self._catalog.file(self.context, shard)
            stops = await self.context.io.run(lambda: [reader.row_at(stop, file) or 0 for stop in stops])
        return [0, *(stops or accumulate(unit.rows or 0 for unit in units[:-1])), END]

    async def has_offsets(self, at: int) -> bool:
        """Whether the shard at a coordinate goes by offsets."""
        reader = (await self._open(shard := await self.shard_at(at))).reader
        return reader is not None and self._by_offsets(shard, reader)

    def _by_offsets(self, shard: int, reader: FormatReader) -> bool:
        return reader.has_offsets and self._shards[shard].rows is None

    async def find(self, start: int, stop: int, *, coarse: bool = False) -> AsyncGenerator[Found, None]:
        (lap, part, low), shard = locate(start), await self.shard_at(start)
        base, only_part = coordinate(lap, part), len((await self.parts(start)).table) == 1
        high = stop - base

        def found(first: int, last: int, edges: Sequence[int], decode: Callable[[], Any] | None = None) -> Found:
            own = Range(shard, lap, edges[0], edges[1], self._size_of(shard) * (last - first) // WHOLE)
            load, begins, ends = partial(self._load, own, decode), first == 0, last == WHOLE
            return Found(base + first, base + last, own, load, begins, ends, only_part and begins and ends)

        is_whole = coarse and (low, high) == (0, WHOLE)
        if is_whole or not (index := await self._open(shard)).reader or not index.units:
            yield found(0, WHOLE, (0, END))
            return
        reader, file = index.reader, await self._catalog.file(self.context, shard)
        units = list(zip(index.units, pairwise(await self._edges(shard, reader, [*index.units.values()])), strict=True))
        if self.cut.shuffle and shard in self._shuffled_inside and not self.cut.row_windows:
            units = [units[at] for at in self.stratified(len(units), lap, self._shuffled_inside[shard], 1)]
        bounds = _bounds([index.units[number] for number, _ in units])
        for (number, (edge, last_edge)), (first, last) in zip(units, pairwise(bounds), strict=True):
            unit, reached, width = index.units[number], first, last - first
            if last <= low or first >= high:
                continue
            if unit.single or (coarse and low <= first and last <= high):
                yield found(first, last, (edge, last_edge), partial(_only_chunk, reader, number, file))
                continue
            with closing(reader.chunks(number, await file.fetch(unit.ranges))) as chunks:
                while reached < min(high, last):
                    chunk = None
                    try:
                        while not (coarse and low <= reached and last <= high):
                            if (chunk := await self.context.io.run(next, chunks, None)) is not NOT_YET:
                                break
                    except self._skippable:
                        chunk = None
                    before, edges, reached = reached, [edge, last_edge], last
                    if chunk and chunk.end < 1:
                        end = min(int(chunk.end * width), width - (1 if unit.rows is not None else width >> 14))
                        reached = min(max(first + end, before + (width >> 30) + 1), last - 1)
                        edges[1] = edge = (chunk.offset_stop if self._by_offsets(shard, reader) else chunk.stop) or 0
                    if reached > low:
                        yield found(before, reached, edges, chunk.decode if chunk else None)

    async def _load(self, own: Range, decode: Callable[[], Rows] | None) -> Loaded:
        shard, reader = self._shards[own.shard], (await self._open(own.shard)).reader
        try:
            if not (decode and reader):
                return Loaded(join([]), np.zeros(0, np.int64))
            rows = await self.context.io.run(decode)
            form = rows.form if isinstance(rows, FormedRows) else dict
            found = selected(shard, rows, self._options) if form is dict else rows.columns
        except self._skippable:
            return Loaded(join([]), np.zeros(0, np.int64))
        count, names = len(rows.numbers), self._options.columns or found
        columns: dict[Key, Column] = {name: found.get(name, Objects([MISSING] * count)) for name in names}
        block = Block(
            origins(self.number, own.shard, rows.numbers, own.lap), columns, form=form, nested=form is not dict
        )
        positions = rows.numbers if (rows.numbers >= 0).all() else own.start + np.arange(count)
        if rows.offsets is not None and self._by_offsets(own.shard, reader):
            positions = rows.offsets
        elif self.cut.slices and await self.sliced_length(own.shard):
            positions = own.start + np.arange(count) * self.cut.slices[0]
        cameras = shard.lerobot.cameras if shard.lerobot else {}
        lasting = replace(block, columns={name: column for name, column in columns.items() if name not in cameras})
        return Loaded(block, positions, block_fingerprint(lasting))


def _only_chunk(reader: FormatReader, unit: int, file: Any) -> Rows:
    with closing(reader.chunks(unit, file)) as chunks:
        return next(chunks).decode()


def _extent(unit: Unit, counted: bool) -> int:
    return (unit.rows or 0) if counted else max(1, unit.size)


def _bounds(units: Sequence[Unit]) -> list[int]:
    """The fraction at which each unit begins, and at last `WHOLE`."""
    counted = all(unit.rows is not None for unit in units)
    totals = list(accumulate((_extent(unit, counted) for unit in units), initial=0))
    return [total * WHOLE // max(1, totals[-1]) for total in totals]
