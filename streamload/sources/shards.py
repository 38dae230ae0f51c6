"""Stored shards as a source."""

import asyncio
import hashlib
import posixpath
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from streamload.concurrency.context import Run
from streamload.concurrency.cpu_slots import Turns
from streamload.data.block import Block, Key, origins
from streamload.data.columns import MISSING, Column, Objects
from streamload.errors import StreamloadError
from streamload.formats.reader import FormatReader, ReadOptions, Rows, Shard, Unit
from streamload.sources.catalog import REMEMBERED, Catalog, Opened
from streamload.sources.cutter import Cutter
from streamload.sources.order import Line, spread
from streamload.sources.sized import LinedSupply
from streamload.sources.source import ONE, Cursor, Loaded, Piece, Settings, Source, rows_before
from streamload.storage.file import File
from streamload.storage.local import LocalFile
from streamload.storage.store import Store

FEW = 32
"""Up to this many shards are all opened at the start, and their blocks shuffled as one. More are opened as read."""
_ASKED_FOR_SIZE = 1024
_OPENED_FOR_LEN = 2048


def _digest(parts: Sequence[object]) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=6).hexdigest()


@dataclass(frozen=True, eq=False)
class Shards(Source):
    shards: tuple[Shard, ...]
    store: Store
    options: ReadOptions

    def __repr__(self) -> str:
        return f"{len(self.shards)} shards from {self.shards[0].entry.name}"

    def supply(self, settings: Settings) -> "ShardSupply":
        return ShardSupply(self, settings)

    def identity(self) -> dict[str, Any]:
        return self._identity

    @cached_property
    def _identity(self) -> dict[str, Any]:
        # Folders are left out, so that data may move, or be read from a URL, between a save and its restore.
        names = [posixpath.basename(shard.entry.name) for shard in self.shards]
        sizes = [shard.entry.size for shard in self.shards]
        content = None
        if not any(shard.entry.remote for shard in self.shards):
            with suppress(StreamloadError):
                files = [LocalFile(shard.entry) for shard in (self.shards[0], self.shards[-1])]
                spots = [(file, file.size * eighth // 8) for file in files for eighth in range(8)]
                content = _digest([bytes(file.read(spot, spot + 128)) for file, spot in spots])
        return {
            "shards": f"{len(names)}, {names[0]} to {names[-1]} ({_digest(names)})",
            "shard sizes": None if None in sizes else f"{sum(size or 0 for size in sizes)} bytes ({_digest(sizes)})",
            "shard contents": content,
            "format": self.shards[0].reader.__name__,
            "columns": sorted(self.options.columns or ["all"]),
        }


class ShardSupply(LinedSupply):
    def __init__(self, source: Shards, settings: Settings) -> None:
        super().__init__(settings)
        options = replace(source.options, block_bytes=settings.block_bytes, slices=settings.slices)
        self._catalog = Catalog(source.shards, source.store, options)
        self._shards = source.shards
        self._few = len(source.shards) <= FEW
        self.remote = any(shard.entry.remote for shard in source.shards)
        self.numbered = not options.skip
        self._counted: dict[int, list[Any] | None] = {}
        self._weighed: tuple[Line, Line] | None = None
        self._all_single = False
        self._lanes = settings.lanes

    def describe(self, shard: int, row: int) -> str:
        return f"row {row} of {self._shards[shard].entry.name}"

    def most_lanes(self) -> int:
        return self._lanes

    def quick(self) -> bool:
        return self._few and self._shards[0].reader.indexed

    def instant(self) -> bool:
        return self._all_single and not self.remote

    async def lay_out(self, run: Run, epoch: int, lap: int) -> Line:
        if self._few:
            line = self._line_of_units(await self._catalog.open_all(run))
        else:
            count = len(self._shards)
            line = Line(np.arange(count), np.zeros(count, np.int64), np.full(count, ONE), np.ones(count))
            if self.settings.shuffle and self._shards[0].reader.indexed:
                self._fit_lanes([await self._catalog.open(run, 0)])
        return line.reordered(spread(len(line), self.settings.rng(epoch, lap))) if self.settings.shuffle else line

    def _fit_lanes(self, shards: list[Opened]) -> None:
        held = max((unit.held for opened in shards for unit in opened.units.values() if not unit.single), default=0)
        self._lanes = max(1, min(self.settings.lanes, max(self.settings.pool, 32_000_000) // max(1, held)))

    def _line_of_units(self, shards: list[Opened]) -> Line:
        self._fit_lanes(shards)
        units = [unit for opened in shards for unit in opened.units.values()]
        self._all_single = all(unit.single for unit in units)
        joined = 1
        if self.settings.sequential:
            # Windows read a little before each part, so parts are longer than one unit where there are enough.
            joined = min(8, max(1, len(units) // 32)) if self.settings.shuffle else max(1, len(units))
        if self._all_single and joined == 1:
            self._lanes = 1
        counted = all(unit.rows is not None for unit in units)
        parts: list[tuple[int, int, int, float]] = []
        for shard, opened in enumerate(shards):
            own = list(opened.units.values())
            bounds = _bounds(own)
            for first in range(0, len(own), joined):
                group = own[first : first + joined]
                weight = sum((unit.rows or 0) if counted else max(1, unit.size) for unit in group)
                parts.append((shard, bounds[first], bounds[first + len(group)], weight))
            if opened.damage:
                parts.append((shard, 0, ONE, 1e-3))
        shard, low, high = (np.array([part[field] for part in parts], np.int64) for field in range(3))  # type: ignore[assignment]
        return Line(shard, low, high, np.array([part[3] for part in parts], np.float64))  # type: ignore[arg-type]

    async def weighed(self, run: Run, epoch: int, lap: int) -> Line:
        line = await self.line(run, epoch, lap)
        if self._few:
            return line
        if self._weighed is None or self._weighed[0] is not line:
            self._weighed = line, await self._weigh(run, line)
        return self._weighed[1]

    async def _weigh(self, run: Run, line: Line) -> Line:
        weights = await self._counts(run, REMEMBERED)
        if weights is None and (len(self._shards) <= _ASKED_FOR_SIZE or None not in self._sizes):
            weights = self._sizes
            if None in weights:
                weights = await run.tasks.gather(self._catalog.size(run, shard) for shard in range(len(weights)))
        if weights is None:
            return line
        return replace(line, weights=np.maximum(np.array(weights, np.float64), 1e-3)[line.shards])

    @cached_property
    def _sizes(self) -> list[Any]:
        return [shard.entry.size for shard in self._shards]

    async def _counts(self, run: Run, most_opened: int) -> list[Any] | None:
        """Every shard's rows, if no more than so many shards must be opened to know them."""
        if most_opened not in self._counted:
            self._counted[most_opened] = await self._count(run, most_opened)
        return self._counted[most_opened]

    async def _count(self, run: Run, most_opened: int) -> list[Any] | None:
        counts: list[Any] = [shard.rows for shard in self._shards]
        unknown = [shard for shard, count in enumerate(counts) if count is None]
        if len(unknown) > most_opened or not all(self._shards[shard].reader.indexed for shard in unknown):
            return None
        found = await run.tasks.gather(self._catalog.rows(run, shard) for shard in unknown)
        for shard, count in zip(unknown, found, strict=True):
            counts[shard] = count
        return None if None in counts else counts

    async def rows(self, run: Run, epoch: int, cursor: Cursor, *, cheaply: bool) -> int | None:
        if self._catalog.options.skip or self.settings.slices:
            return None
        if (counts := await self._counts(run, REMEMBERED if cheaply else _OPENED_FOR_LEN)) is None:
            return None
        total = 0
        async for shard, low, high in self.parts(run, epoch, cursor):
            total += rows_before(high, 0, ONE, counts[shard]) - rows_before(low, 0, ONE, counts[shard])
        return total

    def _units(self, opened: Opened, epoch: int, lap: int, shard: int) -> list[tuple[int, Unit, int, int]]:
        """Each unit's number, and its range of the shard's fractions."""
        units = list(opened.units.items())
        if self.settings.shuffle and not self._few and not self.settings.sequential:
            units = [units[index] for index in spread(len(units), self.settings.rng(epoch, lap, shard, 1))]
        bounds = pairwise(_bounds([unit for _, unit in units]))
        return [(*unit, *span) for unit, span in zip(units, bounds, strict=True)]

    async def pieces(
        self, run: Run, epoch: int, lap: int, shard: int, low: int, high: int
    ) -> AsyncGenerator[Piece, None]:
        opened = await self._catalog.open(run, shard)
        decode = partial(self._decode, run, asyncio.get_running_loop(), lap, shard)
        if opened.reader is None or not opened.units:
            yield Piece(0, ONE, partial(_nothing, opened.damage))
            return
        file = await self._catalog.file(run, shard)
        layouts = run.shared.setdefault((self, "layouts"), {}) if self._few else {}
        if shard not in layouts:
            units = self._units(opened, epoch, lap, shard)
            layouts[shard] = units, np.array([unit[3] for unit in units])
        units, stops = layouts[shard]
        for index in range(int(np.searchsorted(stops, low, side="right")), len(units)):
            number, unit, start, stop = units[index]
            if start >= high:
                return
            if unit.single:
                whole = partial(_whole, opened.reader, number)
                fetch = partial(_fetch, decode, whole, file, unit) if self.remote else None
                yield Piece(start, stop, partial(decode, partial(whole, file)), fetch)
                continue
            cutter = Cutter(run, opened.reader, number, await file.fetch(unit.ranges), start, stop)
            async with aclosing(self._cut(run, shard, cutter, decode, low, high)) as pieces:
                async for piece in pieces:
                    yield piece

    async def _cut(
        self, run: Run, shard: int, cutter: Cutter, decode: Callable[..., Loaded], low: int, high: int
    ) -> AsyncGenerator[Piece, None]:
        threads = self._catalog.threads(run, shard)
        # With a lane for each worker, a second job would only find the chunk gone from the processor's cache.
        at_once = run.shared.get((self, "lanes"), 0) >= run.workers.count
        at_once &= not self.settings.transformed

        def next_piece() -> Piece:
            start, chunk = cutter.next_past(low)
            load = partial(decode, chunk.decode) if chunk else _nothing
            if not at_once:
                return Piece(start, cutter.position, load)
            loaded = load().prepared(self.settings.prepare)
            return Piece(start, cutter.position, lambda: loaded, instant=True)

        if threads is run.io:
            next_piece = run.shared.setdefault(Turns, Turns(run.workers.count)).taken()(next_piece)
        try:
            while cutter.position < min(high, cutter.stop):
                try:
                    yield await threads.run(next_piece)
                except self._catalog.skippable as error:
                    yield Piece(cutter.position, cutter.stop, partial(_nothing, str(error)))
                    return
        finally:
            threads.run(cutter.close)

    def _decode(
        self, run: Run, loop: asyncio.AbstractEventLoop, lap: int, shard: int, decode: Callable[[], Rows]
    ) -> Loaded:
        try:
            with run.tally.timed("decode"):
                rows = decode()
        except self._catalog.skippable as error:
            return _nothing(str(error))
        count = len(rows.numbers)
        if count:
            self._catalog.require(run, loop, rows.columns)
        columns: dict[Key, Column] = {
            name: rows.columns[name] if name in rows.columns else Objects([MISSING] * count)
            for name in self._catalog.options.columns or rows.columns
        }
        return Loaded(Block(origins(self.settings.index, shard, rows.numbers, lap), columns), rows.skipped)


def _bounds(units: Sequence[Unit]) -> list[int]:
    counted = all(unit.rows is not None for unit in units)
    totals = list(accumulate(((unit.rows or 0) if counted else max(1, unit.size) for unit in units), initial=0))
    return [total * ONE // max(1, totals[-1]) for total in totals]


def _nothing(damage: str | None = None) -> Loaded:
    return Loaded(Block(np.empty((0, 5), np.int64), {}), [damage] if damage else [])


def _whole(reader: FormatReader, unit: int, file: File) -> Rows:
    with closing(reader.chunks(unit, file)) as chunks:
        return next(chunks).decode()


async def _fetch(
    decode: Callable[..., Loaded], whole: Callable[[File], Rows], file: File, unit: Unit
) -> Callable[[], Loaded]:
    return partial(decode, partial(whole, await file.fetch(unit.ranges)))
