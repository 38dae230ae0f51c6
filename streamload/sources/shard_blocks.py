"""Finds the blocks of one shard: each chunk of its format becomes a block, with a range of the shard's fractions."""

import asyncio
import threading
from bisect import bisect_left, bisect_right
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, closing
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from streamload.concurrency.context import PassContext, PerPass
from streamload.concurrency.cpu_slots import CpuSlots
from streamload.concurrency.tasks import Prefetcher
from streamload.data.block import Block, Key, join, origins
from streamload.data.columns import MISSING, Column, Objects
from streamload.formats.function import NOT_YET, FormedRows, FunctionReader
from streamload.formats.reader import Chunk, FormatReader, Rows
from streamload.formats.selection import selected
from streamload.sources.block_task import BlockTask, Load, LoadedBlock
from streamload.sources.catalog import Catalog, ShardIndex
from streamload.sources.column_types import ColumnTypes, found_types
from streamload.sources.cursor import WHOLE
from streamload.sources.fingerprints import block_fingerprint
from streamload.sources.lookahead import REMOTE_PARTS_AT_ONCE, reach
from streamload.sources.source import ReadSettings
from streamload.storage.file import File

_CLOSE_SECONDS = 1.0
_Decode: TypeAlias = Callable[[Callable[[], Rows]], LoadedBlock]
"""Calls a function that decodes rows of one shard, and makes a block of them."""
_LABELS_OF_A_MIX: PerPass[ColumnTypes] = PerPass()


class ShardBlocks:
    """Makes the block tasks for a catalog's shards."""

    def __init__(self, catalog: Catalog, settings: ReadSettings, remote: bool) -> None:
        self._catalog, self._settings, self._remote = catalog, settings, remote
        self._types = ColumnTypes(catalog.shards, settings.split_keys)
        self._cpu_slots: PerPass[CpuSlots] = PerPass()
        self._closing: PerPass[set[asyncio.Future[None]]] = PerPass()

    async def find(
        self,
        context: PassContext,
        lap: int,
        shard: int,
        index: ShardIndex,
        low: int,
        high: int,
        lanes: int,
        horizon: int,
    ) -> AsyncGenerator[BlockTask, None]:
        """The blocks that overlap the fractions from `low` to `high`, when `lanes` parts are read side by side.

        Units of several blocks are opened early if they begin within `horizon` blocks.
        """
        if (reader := index.reader) is None or not index.units:
            yield BlockTask(0, WHOLE, partial(_no_rows, index.damage))
            return
        file, bounds = await self._catalog.file(context, shard), index.bounds
        loop, labels = asyncio.get_running_loop(), _LABELS_OF_A_MIX.get(context, ColumnTypes)

        def check_types(rows: Rows) -> None:
            stored, declared = self._catalog.shards[shard], reader.types(file)
            self._types.check(stored, declared, rows, partial(self._catalog.reader_in_thread, context, loop))
            if name_in_mix := self._settings.name_in_mix:
                for path, kind in found_types(declared, rows):
                    if isinstance(kind, tuple) and (name := name_in_mix(path)):
                        labels.add(name, kind, stored)

        decode = partial(self._decode, context, loop, lap, shard, check_types)
        end = min(bisect_left(bounds, high), len(index.units))
        early: dict[int, Prefetcher[BlockTask]] = {}
        most_early = max(1, REMOTE_PARTS_AT_ONCE // lanes) if horizon else 0

        async def blocks_of(place: int) -> AsyncGenerator[BlockTask, None]:
            number = index.numbers[place]
            fetched = await file.fetch(index.units[number].ranges)
            cutter = _Cutter(context, reader, number, fetched, bounds[place], bounds[place + 1])
            async with aclosing(self._cut(context, shard, cutter, decode, low, high, lanes)) as tasks:
                async for task in tasks:
                    yield task

        def look_ahead(place: int, task: BlockTask) -> BlockTask:
            # The bytes are counted too, because a block of one huge row says little about those that follow.
            up_to, room = reach(task, horizon), horizon * self._settings.block_bytes
            for later in range(place + 1, min(end, place + 1 + most_early)):
                if bounds[later] > up_to or room <= 0:
                    break
                if not (unit := index.units[index.numbers[later]]).single and later not in early:
                    early[later] = Prefetcher(context.tasks, blocks_of(later), 1)
                room -= unit.size
            return task

        try:
            for place in range(bisect_right(bounds, low) - 1, end):
                if index.units[number := index.numbers[place]].single:
                    load = partial(decode, partial(_read_unit, reader, number, file))
                    fetch = partial(_fetch_unit, decode, reader, number, file) if self._remote else None
                    yield look_ahead(place, BlockTask(bounds[place], bounds[place + 1], load, fetch))
                    continue
                async with aclosing(early.pop(place) if place in early else blocks_of(place)) as tasks:
                    async for task in tasks:
                        yield look_ahead(place, task)
        finally:
            for unused in early.values():
                unused.close()

    async def _cut(
        self, context: PassContext, shard: int, cutter: "_Cutter", decode: _Decode, low: int, high: int, lanes: int
    ) -> AsyncGenerator[BlockTask, None]:
        """The blocks of a unit that must be read in order, such as a compressed stream."""
        threads = self._catalog.threads(context, shard)
        # With a lane for each worker, a second job would only find the chunk gone from the processor's cache.
        finish = self._settings.cast_at_once if lanes >= context.workers.count else None

        def next_task() -> BlockTask:
            start, chunk = cutter.next_past(low)
            load: Load = partial(decode, chunk.decode) if chunk else _no_rows
            if finish is None:
                return BlockTask(start, cutter.reached, load)
            finish(loaded := load())
            return BlockTask(start, cutter.reached, loaded)

        if threads is context.io:
            next_task = self._cpu_slots.get(context, lambda: CpuSlots(context.workers.count)).taken()(next_task)
        try:
            while cutter.reached < min(high, cutter.stop):
                try:
                    yield await threads.run(next_task)
                except self._catalog.skippable as error:
                    yield BlockTask(cutter.reached, cutter.stop, partial(_no_rows, str(error)))
                    return
        finally:
            closed = threads.run(cutter.close)
            if self._catalog.shards[shard].reader is FunctionReader:
                self._await_at_the_end(context, closed)

    def _await_at_the_end(self, context: PassContext, job: asyncio.Future[None]) -> None:
        """Lets a job finish before the pass stops its threads, which would drop it."""

        def start() -> set[asyncio.Future[None]]:
            context.cleanup.push_async_callback(_wait_briefly, pending := set[asyncio.Future[None]]())
            return pending

        jobs = self._closing.get(context, start)
        jobs.add(job)
        job.add_done_callback(jobs.discard)

    def _decode(
        self,
        context: PassContext,
        loop: asyncio.AbstractEventLoop,
        lap: int,
        shard: int,
        check_types: Callable[[Rows], None],
        read: Callable[[], Rows],
    ) -> LoadedBlock:
        stored, options = self._catalog.shards[shard], self._catalog.options
        try:
            with context.counters.timed("decode"):
                rows = read()
            form = rows.form if isinstance(rows, FormedRows) else dict
            found = selected(stored, rows, options) if form is dict else rows.columns
        except self._catalog.skippable as error:
            return _no_rows(str(error))
        count = len(rows.numbers)
        if count:
            self._catalog.check_columns(context, loop, found)
            check_types(Rows(found, rows.numbers))
        columns: dict[Key, Column] = {
            name: found[name] if name in found else Objects([MISSING] * count) for name in options.columns or found
        }
        origin = origins(self._settings.index, shard, rows.numbers, lap)
        block = Block(origin, columns, form=form, nested=form is not dict)
        # A camera's values depend on where its videos lie, and data may move between a save and its restore.
        cameras = stored.lerobot.cameras if stored.lerobot else {}
        lasting = replace(block, columns={k: v for k, v in columns.items() if k not in cameras}) if cameras else block
        return LoadedBlock(block, rows.skipped, block_fingerprint(lasting))


class _Cutter:
    """Goes through a unit's chunks, on any thread, and gives each its share of the unit's fractions."""

    def __init__(
        self, context: PassContext, reader: FormatReader, unit: int, file: File, start: int, stop: int
    ) -> None:
        self._context, self._chunks = context, reader.chunks(unit, file)
        self._start, self.stop = start, stop
        self.reached = start
        """The fraction at which the latest chunk ended."""
        self._counted = reader.units[unit].rows is not None
        self._lock = threading.Lock()

    def next_past(self, low: int) -> tuple[int, Chunk | None]:
        """Where the next chunk that ends after the fraction `low` starts, and that chunk. Earlier ones are skipped."""
        width = self.stop - self._start
        with self._lock, self._context.counters.timed("decode"):
            while not self._context.stopped.is_set():
                start, chunk = self.reached, next(self._chunks, None)
                if chunk is NOT_YET:
                    continue
                if chunk is None or chunk.end >= 1:
                    self.reached = self.stop
                    return start, chunk
                # A decompressor may give chunks after it has taken all its input. Each needs a range of its own.
                # Saved states hold these fractions, so the sums must stay as they are.
                end = min(int(chunk.end * width), width - (1 if self._counted else width >> 14))
                self.reached = min(max(self._start + end, start + (width >> 30) + 1), self.stop - 1)
                if self.reached > low:
                    return start, chunk
            self._chunks.close()
        return self.reached, None

    def close(self) -> None:
        with self._lock:
            self._chunks.close()


async def _wait_briefly(jobs: set[asyncio.Future[None]]) -> None:
    if jobs:
        await asyncio.wait(jobs, timeout=_CLOSE_SECONDS)


def _no_rows(damage: str | None = None) -> LoadedBlock:
    return LoadedBlock(join([]), [damage] if damage else [])


def _read_unit(reader: FormatReader, unit: int, file: File) -> Rows:
    """Decodes a unit that is a single chunk."""
    with closing(reader.chunks(unit, file)) as chunks:
        return next(chunks).decode()


async def _fetch_unit(decode: _Decode, reader: FormatReader, unit: int, file: File) -> Load:
    return partial(decode, partial(_read_unit, reader, unit, await file.fetch(reader.units[unit].ranges)))
