"""Finds the blocks in a range of one shard: each chunk of its format becomes a block."""

import asyncio
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamload.concurrency.context import PassContext, PerPass
from streamload.concurrency.cpu_slots import CpuSlots
from streamload.concurrency.tasks import Prefetcher
from streamload.data.block import LEAST_ROW_BYTES, Block, origins
from streamload.data.columns import MISSING, Column, Objects
from streamload.formats.function import NOT_YET, FormedRows, FunctionReader
from streamload.formats.reader import Chunk, FormatReader, Rows
from streamload.formats.selection import selected
from streamload.kernels.spans import compact
from streamload.sources.block_task import BlockTask, Load, LoadedBlock
from streamload.sources.catalog import Catalog, ShardIndex
from streamload.sources.column_types import ColumnTypes, found_types
from streamload.sources.fingerprints import block_fingerprint
from streamload.sources.ranges import END, Range
from streamload.sources.source import ReadSettings
from streamload.storage.file import File

_CLOSE_SECONDS = 1.0
_MOST_PARKED, _MOST_OPENED_EARLY = 32, 16
_LABELS_OF_A_MIX: PerPass[ColumnTypes] = PerPass()


class ShardBlocks:
    """Makes the block tasks for a catalog's shards."""

    def __init__(self, catalog: Catalog, settings: ReadSettings, read_ahead: int) -> None:
        self.catalog, self.settings = catalog, settings
        self._horizon = max(4 * settings.block_bytes, read_ahead // 2 // (settings.lanes if settings.shuffle else 1))
        """How many bytes ahead of a lane remote units are opened. More would starve the streams that are in use."""
        self.types = ColumnTypes(catalog.shards, settings.split_keys)
        self._cpu_slots: PerPass[CpuSlots] = PerPass()
        self._closing: PerPass[set[asyncio.Future[None]]] = PerPass()
        self._opened: PerPass[dict[int, OpenShard]] = PerPass()
        self._parked: PerPass[dict[tuple[int, int, int], _Cutter]] = PerPass()
        """Streams that were left inside a unit, since the next range often begins there. By shard, lap and unit."""

    async def open(self, context: PassContext, shard: int, reader: FormatReader) -> "OpenShard":
        opened = self._opened.get(context, dict)
        if shard in opened and opened[shard].reader is reader:
            return opened[shard]
        if len(opened) > 2 * _MOST_PARKED:
            del opened[next(iter(opened))]
        file, labels = await self.catalog.file(context, shard), _LABELS_OF_A_MIX.get(context, ColumnTypes)
        by_offsets = reader.has_offsets and self.catalog.shards[shard].rows is None
        opened[shard] = OpenShard(self, context, asyncio.get_running_loop(), labels, shard, reader, file, by_offsets)
        return opened[shard]

    async def find(self, context: PassContext, index: ShardIndex, whole: Range) -> AsyncGenerator[BlockTask, None]:
        """The blocks of a range of an opened shard."""
        assert index.reader
        shard, bounds, rest = await self.open(context, whole.shard, index.reader), index.bounds, whole
        remote = self.catalog.shards[whole.shard].entry.remote
        horizon = self._horizon if remote and context.reads_ahead else 0
        early: dict[int, Prefetcher[BlockTask]] = {}

        def span(place: int) -> tuple[int, int]:
            return bounds[place], END if place == len(index.units) - 1 else bounds[place + 1]

        def cut(place: int) -> AsyncGenerator[BlockTask, None]:
            start, stop = span(place)
            own = rest._replace(start=max(start, rest.start), stop=min(stop, rest.stop))
            return self._cut(shard, index.numbers[place], start, stop, own)

        def open_early(place: int, position: int) -> None:
            """The first block of a remote unit takes several round trips."""
            for later in range(place + 1, min(len(index.units), place + 1 + _MOST_OPENED_EARLY)):
                if bounds[later] >= rest.stop or (bounds[later] - position) * shard.file.size > horizon * bounds[-1]:
                    break
                if later not in early and not index.units[index.numbers[later]].single:
                    early[later] = Prefetcher(context.tasks, cut(later), 1)

        try:
            while True:
                place = min(bisect_right(bounds, rest.first_from(0)), len(index.units)) - 1
                if (unit := index.units[number := index.numbers[place]]).single:
                    start, stop = span(place)
                    own, later = rest.split(stop, _size_before(rest, stop, bounds[-1]))
                    load = partial(
                        shard.decode, own, start, stop, partial(shard.reader.read_single, number, shard.file)
                    )
                    fetch = partial(shard.fetch, own, start, stop, number) if remote else None
                    yield BlockTask(own, later, load, fetch, None, unit.size + LEAST_ROW_BYTES * (unit.rows or 0))
                    if later is None:
                        return
                    rest = later
                    continue
                async with aclosing(early.pop(place) if place in early else cut(place)) as tasks:
                    async for task in tasks:
                        size = task.range.size if bounds[-1] == END else _size_before(rest, task.range.stop, bounds[-1])
                        task.range, task.rest = rest.split(task.range.stop if task.rest else span(place)[1], size)
                        if horizon and task.rest:
                            open_early(place, task.rest.start)
                        yield task
                        if task.rest is None:
                            return
                        rest = task.rest
        finally:
            for unused in early.values():
                unused.close()

    async def _cut(
        self, shard: "OpenShard", unit: int, start: int, stop: int, rest: Range
    ) -> AsyncGenerator[BlockTask, None]:
        """The blocks of a unit that must be read in order, such as a compressed stream."""
        context, key = shard.context, (rest.shard, rest.lap, unit)
        threads, parked = (
            self.catalog.threads(context, rest.shard),
            self._parked.get(context, partial(self._park, context)),
        )
        if key in parked and parked[key].earliest > rest.first_from(0):
            self._close(context, rest.shard, parked.pop(key))
        if key in parked:
            cutter = parked.pop(key)
        else:
            file = await shard.file.fetch(shard.reader.units[unit].ranges)
            length = file.size if shard.by_offsets else shard.reader.units[unit].rows
            if length and rest.stop < min(stop, start + length):  # The rest of the unit may be another rank's.
                file = file.wanted_up_to((rest.stop - start) / length)
            cutter = _Cutter(shard, unit, file, start, stop, kept=4 if self.settings.window_rows else 1)
        # With a lane for each worker, a second job would only find the chunk gone from the processor's cache.
        side_by_side = self.settings.shuffle and min(self.settings.lanes, len(self.catalog.shards))
        finish = self.settings.cast_at_once if side_by_side >= context.workers.count else None

        def next_task(rest: Range) -> BlockTask:
            found = cutter.chunk_with(rest.first_from(0))
            own, later = rest.split(found.stop, rest.size * found.share)
            load: Load = partial(shard.decode, own, found.start, found.stop, found.decode)
            if finish is None:
                return BlockTask(own, later, load, nbytes=self.settings.block_bytes)
            finish(loaded := load())
            return BlockTask(own, later, loaded)

        if threads is context.io:
            next_task = self._cpu_slots.get(context, lambda: CpuSlots(context.workers.count)).taken()(next_task)
        is_parked = False
        try:
            while True:
                try:
                    task = await threads.run(next_task, rest)
                except self.catalog.skippable as error:
                    # Of the ranks that share the stream, the one whose range has the place of the damage reports it.
                    damage = str(error) if rest.first_from(cutter.reached) == cutter.reached else None
                    yield BlockTask(*rest.split(stop, 0), LoadedBlock.empty(damage))
                    return
                if is_parked := task.rest is None and cutter.reached < stop and key not in parked:
                    parked[key] = cutter
                    if len(parked) > _MOST_PARKED:
                        self._close(context, (oldest := next(iter(parked)))[0], parked.pop(oldest))
                yield task
                if task.rest is None or task.rest.first_from(0) >= stop:
                    return
                rest = task.rest
        finally:
            if not is_parked:
                self._close(context, rest.shard, cutter)

    def _park(self, context: PassContext) -> "dict[tuple[int, int, int], _Cutter]":
        parked: dict[tuple[int, int, int], _Cutter] = {}

        async def close_all() -> None:
            if parked:
                await _wait_briefly({context.io.run(cutter.close) for cutter in parked.values()})

        context.cleanup.push_async_callback(close_all)
        return parked

    def _close(self, context: PassContext, shard: int, cutter: "_Cutter") -> None:
        """A user's function may hold a thread, so the pass waits for that before it stops its own."""

        def start() -> set[asyncio.Future[None]]:
            context.cleanup.push_async_callback(_wait_briefly, pending := set[asyncio.Future[None]]())
            return pending

        closed = self.catalog.threads(context, shard).run(cutter.close)
        if any(each.shards[shard].reader is FunctionReader for each in self.catalog.members or [self.catalog]):
            (jobs := self._closing.get(context, start)).add(closed)
            closed.add_done_callback(jobs.discard)


@dataclass(slots=True)
class OpenShard:
    """One shard while a pass reads it. Its methods run in worker threads."""

    source: ShardBlocks
    context: PassContext
    loop: asyncio.AbstractEventLoop
    labels: ColumnTypes
    """The class labels of all sources of a mix."""
    number: int
    reader: FormatReader
    file: File
    by_offsets: bool
    """Its positions are bytes, and not rows."""
    checked: tuple[str, ...] | None = None
    """The columns that were checked, if they were all typed. Later blocks like that need no check."""
    as_stored: tuple[str, ...] | None = None
    """The same, if they are also just those that the format gives."""

    async def fetch(self, own: Range, start: int, stop: int, unit: int) -> Load:
        """Brings the bytes of a unit that is a single chunk to hand, on the loop."""
        file = await self.file.fetch(self.reader.units[unit].ranges)
        return partial(self.decode, own, start, stop, partial(self.reader.read_single, unit, file))

    def decode(self, own: Range, start: int, stop: int, read: Callable[[], Rows]) -> LoadedBlock:
        """The block of a range's rows in a chunk, which lies from `start` to `stop`."""
        catalog, is_whole = self.source.catalog, not own.period and own.start <= start and own.stop >= stop
        stored, wanted = catalog.shards[self.number], catalog.options.columns
        reports = is_whole or own.first_from(start) == start
        try:
            with self.context.counters.timed("decode"):
                rows = read()
            form = rows.form if isinstance(rows, FormedRows) else dict
            # Typed columns that have passed before are all that was asked for, and have no gaps to fill.
            is_known = tuple(found := rows.columns) == self.as_stored and Objects not in map(type, found.values())
            found = found if is_known or form is not dict else selected(stored, rows, catalog.options)
        except catalog.skippable as error:
            return LoadedBlock.empty(str(error) if reports else None)
        columns: Any = dict(found)
        if not is_known:
            if count := len(rows.numbers):
                self._check(rows, found)
            columns = {name: found[name] if name in found else Objects([MISSING] * count) for name in wanted or found}
        origin = origins(self.source.settings.index, self.number, rows.numbers, own.lap)
        block = Block(origin, columns, None, form, form is not dict)
        positions = rows.offsets if self.by_offsets and rows.offsets is not None else rows.numbers
        if not is_whole:
            kept = np.flatnonzero(own.holds(positions))
            block, positions = block.take(kept), positions[kept]
            block = block.with_columns(compact) if own.period else block.trimmed()
        lasting = block
        if stored.lerobot:  # A camera's values depend on where its videos lie, and data may move before a restore.
            cameras = stored.lerobot.cameras
            lasting = replace(block, columns={k: v for k, v in (block.columns or {}).items() if k not in cameras})
        return LoadedBlock(block, positions, rows.skipped if reports else [], block_fingerprint(lasting))

    def _check(self, stored_rows: Rows, found: dict[str, Column]) -> None:
        """Raises if the rows lack a column that was asked for, or have other types than other shards."""
        if (names := tuple(found)) == self.checked and Objects not in map(type, found.values()):
            return
        rows = Rows(found, stored_rows.numbers)
        catalog, declared = self.source.catalog, self.reader.types(self.file)
        stored, opener = catalog.shards[self.number], partial(catalog.reader_in_thread, self.context, self.loop)
        for member in catalog.members:
            member.check_columns(self.context, self.loop, stored_rows.columns)
        catalog.check_columns(self.context, self.loop, rows.columns)
        self.source.types.check(stored, declared, rows, opener)
        if name_in_mix := self.source.settings.name_in_mix:
            for path, kind in found_types(declared, rows):
                if isinstance(kind, tuple) and (name := name_in_mix(path)):
                    self.labels.add(name, kind, stored)
        self.checked = None if Objects in map(type, found.values()) else names
        is_as_stored = names == tuple(stored_rows.columns) == (catalog.options.columns or names) and not stored.lerobot
        self.as_stored = self.checked if is_as_stored else None


class _Found(NamedTuple):
    """A chunk with its positions, and its share of all that its unit has from its start on."""

    start: int
    stop: int
    share: float
    decode: Callable[[], Rows]


class _Cutter:
    """Goes through a unit's chunks, on any thread. It keeps the latest few, which a neighbouring range may need."""

    def __init__(self, shard: OpenShard, unit: int, file: File, start: int, stop: int, *, kept: int) -> None:
        self._shard, self._chunks, self._stop = shard, shard.reader.chunks(unit, file), stop
        self.reached, self._end = start, 0.0
        self._latest: deque[_Found] = deque(maxlen=kept)
        self._lock = threading.Lock()

    @property
    def earliest(self) -> int:
        return self._latest[0].start if self._latest else self.reached

    def chunk_with(self, position: int) -> _Found:
        """The chunk that has this position. Earlier ones are passed over without being decoded."""
        context = self._shard.context
        with self._lock, context.counters.timed("decode"):
            while self.reached <= position:
                if context.stopped.is_set():
                    self._chunks.close()
                    raise InterruptedError
                if (chunk := next(self._chunks, _NO_MORE)) is NOT_YET:
                    continue
                stop = self._stop if chunk.end >= 1 else chunk.offset_stop if self._shard.by_offsets else chunk.stop
                assert stop is not None
                if stop > self.reached:
                    share = (chunk.end - self._end) / (1 - self._end)
                    self._latest.append(_Found(self.reached, stop, share, chunk.decode))
                    self.reached, self._end = stop, chunk.end
            return next(each for each in self._latest if each.stop > position)

    def close(self) -> None:
        with self._lock:
            self._chunks.close()


_NO_MORE = Chunk(1.0, lambda: Rows({}, np.zeros(0, np.int64)))


def _size_before(whole: Range, at: int, length: int) -> float:
    """How much of a range's size lies before a position, in a shard of this length."""
    return whole.size * (at - whole.start) / max(1, min(whole.stop, length) - whole.start)


async def _wait_briefly(jobs: set[asyncio.Future[None]]) -> None:
    if jobs:
        await asyncio.wait(jobs, timeout=_CLOSE_SECONDS)
