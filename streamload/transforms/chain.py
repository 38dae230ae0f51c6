"""Loads a source's blocks and runs their transforms, several blocks at a time, and gives them back in order."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import TypeAlias, TypeVar

import numpy as np

from streamload.concurrency.context import PassContext, PerPass
from streamload.concurrency.workers import JobSize
from streamload.data.block import PARTS, REGROUPED, ROW, SHARD, Block, Describe, before_yield, join
from streamload.data.columns import Array
from streamload.data.groups import Group
from streamload.data.text_size import text_bytes
from streamload.sources.block_task import BlockTask, Load, LoadedBlock
from streamload.sources.ranges import HalfUsed, Order, Range
from streamload.sources.source import Effort, Source, SourceReader
from streamload.transforms.documents import Documents
from streamload.transforms.inline import Inline
from streamload.transforms.kinds import Transform
from streamload.transforms.map import Map, Mapper
from streamload.transforms.probe import Probe, Prober
from streamload.transforms.rare_fields import add_absent, renamed_fields
from streamload.transforms.row_windows import RowWindows
from streamload.transforms.source_rows import SourceRows, hash_of_regrouping, keys_of, plain_keys
from streamload.transforms.split import Split
from streamload.transforms.weigh import Weigh, tokens_of
from streamload.transforms.windows import Windows

T = TypeVar("T")
_Found: TypeAlias = tuple[BlockTask, HalfUsed | None, T]
_Tally: TypeAlias = tuple[int, list[str], int] | None
"""The arguments of `Counters.add_block`, for a block that is new."""
_MOST_BLOCKS_IN_A_JOB, _SMALL_BLOCKS_IN_A_TRIP = 64, 4
_JOB_BYTES = 5
"""A job takes stored data of up to so many times a block's size."""


class TransformChain:
    """One source with the transforms that run before the sampler.

    Args:
        cast: The last thing done to each block, unless the source has done it.
        counts_text: The text that maps take is measured, as it limits the pools.
    """

    def __init__(
        self,
        source: Source,
        reader: SourceReader,
        transforms: Sequence[Transform],
        cast: Callable[[LoadedBlock], None],
        describe: Describe,
        *,
        counts_text: bool,
    ) -> None:
        self.reader, self._cast, self._describe, self._counts_text = reader, cast, describe, counts_text
        self.transforms = [each for each in transforms if not each.late]
        self.weigh = next((each for each in transforms if isinstance(each, Weigh)), None)
        self._renamed = renamed_fields(source, transforms)
        self.mappers: dict[int, Mapper | Prober] = {}
        self._windows: dict[int, RowWindows] = {}
        """Those over rows, by their number. Each draws on the transforms before it."""
        settings, traits, first = reader.settings, reader.traits, 0
        for number, each in enumerate(self.transforms):
            if isinstance(each, Probe):
                self.mappers[number] = Prober(each, source, describe)
            elif isinstance(each, Map):
                # Only values that were just decoded belong to one sample alone, and a map's are not used again.
                shared, seed = bool(number) or each.filters or not traits.decodes, (settings.seed, number)
                by_rank = traits.local_row_numbers
                self.mappers[number] = Mapper(each, seed, describe, settings.block_rows, by_rank=by_rank, shared=shared)
            elif isinstance(each, Windows) and not each.along:
                consecutive = traits.consecutive and all(step.keeps_rows for step in self.transforms[:number])
                self._windows[number] = RowWindows(each, reader, describe, consecutive=consecutive)
                first = number + 1
        self._last_steps = range(first, len(self.transforms))
        """The transforms after the last windows over rows."""
        self._is_one_job = all(isinstance(each, Inline | Weigh) for each in self.transforms)
        self._noted_keys: PerPass[dict[tuple[int, int], dict[bytes, int]]] = PerPass()
        """By epoch and transform. See `Overlaps.noted`."""

    def find(
        self,
        context: PassContext,
        order: Order,
        wanted: Range | HalfUsed,
        before: int | None = None,
        ahead: bool = True,
    ) -> AsyncGenerator[BlockTask, None]:
        """The blocks of a range, or a half-used one, after the last windows over rows that lie `before` a transform."""
        if numbers := [number for number in self._windows if before is None or number < before]:
            upstream = partial(self._transformed, context, order, numbers[-1])
            return self._windows[numbers[-1]].blocks(context, order, wanted, upstream, ahead and context.reads_ahead)
        return (
            self.reader.blocks(context, order, wanted)
            if isinstance(wanted, Range)
            else self._reread(context, order, wanted)
        )

    async def finds_at_once(self, context: PassContext, whole: Range) -> bool:
        """See `SourceReader.finds_at_once`."""
        return not self._windows and await self.reader.finds_at_once(context, whole)

    async def _reread(self, context: PassContext, order: Order, block: HalfUsed) -> AsyncGenerator[BlockTask, None]:
        yield await self.reader.reread(context, order, block)

    async def _transformed(
        self, context: PassContext, order: Order, stop: int, wanted: Range | HalfUsed, ahead: bool
    ) -> AsyncGenerator[BlockTask, None]:
        """The blocks of a range, loaded and transformed up to the windows with the number `stop`."""
        steps = range(max((number + 1 for number in self._windows if number < stop), default=0), stop)

        async def run(task: BlockTask) -> BlockTask:
            task = replace(task, load=await self._transform(context, order.epoch, task, steps), fetch=None)
            task.thread = task.thread if all(isinstance(self.transforms[each], Inline) for each in steps) else None
            return replace(task, load=_noted(await task.loaded(context)))

        async def jobs() -> AsyncGenerator[asyncio.Task[BlockTask], None]:
            async with aclosing(self.find(context, order, wanted, stop, ahead)) as tasks:
                async for task in tasks:
                    yield context.tasks.start(run(task))

        depth = -(-self._jobs_ahead(context) // (self.reader.settings.lanes if self.reader.settings.shuffle else 1))
        with context.tasks.prefetch(jobs(), depth if ahead else 0) as started:
            async for job in started:
                yield await job

    async def rows(
        self,
        context: PassContext,
        epoch: int,
        found: AsyncGenerator[_Found[T], None],
        *,
        counted: bool,
    ) -> AsyncGenerator[tuple[SourceRows, T], None]:
        """The samples of blocks from `find`, each with its value. `counted` enters new ones in the stats."""
        # A block may take less time than handing it to a thread, so a job has several, unless they are slow to come.
        size = JobSize(
            _MOST_BLOCKS_IN_A_JOB if self._is_one_job and self.reader.traits.seekable and context.reads_ahead else 1
        )

        def finish(group: list[_Found[T]], loads: list[Load | LoadedBlock]) -> list[tuple[SourceRows, T, _Tally]]:
            start, done = time.perf_counter(), []
            for (task, left, value), load in zip(group, loads, strict=True):
                rows = self._finish(task.range, loaded := _loaded(load), left)
                done.append(
                    (rows, value, None if left else (loaded.uncast_bytes or 0, loaded.skipped, loaded.filtered))
                )
            size.record(len(done), time.perf_counter() - start)
            return done

        async def job(group: list[_Found[T]]) -> list[tuple[SourceRows, T, _Tally]]:
            loads = [await self._transform(context, epoch, task, self._last_steps) for task, _, _ in group]
            if all(isinstance(load, LoadedBlock) and load.uncast_bytes is not None for load in loads):
                return finish(group, loads)
            thread = group[0][0].thread if self._is_one_job else None
            return await (
                thread.run(context, finish, group, loads) if thread else context.workers.run(finish, group, loads)
            )

        async def jobs() -> AsyncGenerator[asyncio.Task[list[tuple[SourceRows, T, _Tally]]], None]:
            group, room = [], _JOB_BYTES * self.reader.settings.block_bytes
            async with aclosing(found):
                try:
                    async for each in found:
                        group.append(each)
                        task = each[0]
                        is_full = len(group) >= size.size or task.nbytes * (len(group) + 1) > room
                        if is_full or task.fetch or not callable(task.load):
                            yield context.tasks.start(job(group))
                            group = []
                except Exception:
                    if group:  # The blocks before an error still come.
                        yield context.tasks.start(job(group))
                    raise
            if group:
                yield context.tasks.start(job(group))

        with context.tasks.prefetch(jobs(), self._jobs_ahead(context)) as started:
            async for running in started:
                for rows, value, tally in await running:
                    if counted and tally:  # Only now, since timing decides what is read ahead and never used.
                        context.counters.add_block(*tally)
                    yield rows, value

    def _jobs_ahead(self, context: PassContext) -> int:
        """How many jobs must be under way to keep the threads, processes and async calls busy."""
        traits, maps = self.reader.traits, [mapper.transform for mapper in self.mappers.values()]
        if traits.live or not context.reads_ahead:
            return 0
        awaited = max((each.concurrency for each in maps if each.is_async), default=0)
        if traits.effort == Effort.HIGH or traits.permutes:  # These have small blocks, so it takes several.
            awaited //= self.reader.settings.block_rows
        elif not any(each.batched for each in maps):
            awaited = 0
        gathered = _SMALL_BLOCKS_IN_A_TRIP if traits.effort == Effort.HIGH or traits.permutes else 1
        processes = max((each.processes * (gathered if each.executor else 1) for each in maps), default=0)
        usual = max(context.workers.count + 1, 2 * processes + 1, awaited + 1, traits.blocks_at_once)
        return round(usual * context.share_ahead)

    async def _transform(self, context: PassContext, epoch: int, task: BlockTask, steps: range) -> Load | LoadedBlock:
        """Runs these transforms. Loading and inline ones are put off, so that one job does those and what follows."""
        load, thread = await task.fetch() if task.fetch else task.load, task.thread
        if self._renamed and not steps.start:
            load = await context.workers.run(_loaded, load)
            await context.workers.run(add_absent, load.block, self._renamed, context, asyncio.get_running_loop())
        for number in steps:
            if isinstance(transform := self.transforms[number], Inline):
                noted = self._noted_keys.get(context, dict).setdefault((epoch, number), {})
                load = partial(self._apply_inline, load, transform, noted)
                continue
            if isinstance(transform, Weigh):
                load = partial(self._weighed, load, transform)
                continue
            if not isinstance(load, LoadedBlock):
                load = await (thread.run(context, load) if thread else context.workers.run(load))
            loaded, thread = _noted(load), None
            if isinstance(transform, Map):
                await self._map(context, epoch, self.mappers[number], loaded)
            elif isinstance(transform, Windows):
                await context.workers.run(self._windows_inside, context, transform, loaded)
        return load

    async def _map(self, context: PassContext, epoch: int, mapper: Mapper | Prober, loaded: LoadedBlock) -> None:
        block = loaded.block
        if self._counts_text and not mapper.transform.filters:
            loaded.mapped_text = max(loaded.mapped_text, text_bytes(block))
        loaded.block, skipped, filtered = await mapper.apply(context, epoch, block)
        loaded.skipped, loaded.filtered = [*loaded.skipped, *skipped], loaded.filtered + filtered
        if mapper.transform.batched and len(loaded.block) + len(skipped) + filtered != len(block):
            assert loaded.stored_numbers is not None
            loaded.regrouped = hash_of_regrouping(loaded.regrouped, block, loaded.stored_numbers, len(loaded.block))
            loaded.overlaps = loaded.overlaps and replace(loaded.overlaps, origin=None)

    def _weighed(self, load: Load | LoadedBlock, weigh: Weigh) -> LoadedBlock:
        loaded = _noted(_loaded(load))
        loaded.mix_costs, loaded.weighed = weigh.costs(loaded.block, self._describe), loaded.block.origin
        return loaded

    def _windows_inside(self, context: PassContext, windows: Windows, loaded: LoadedBlock) -> None:
        with context.counters.timed("windows"):
            loaded.block, overlaps = windows.inside(loaded.block, self._describe)
        if loaded.overlaps:
            loaded.overlaps = replace(loaded.overlaps, origin=None)
        elif windows.overlaps:
            loaded.overlaps = overlaps

    def _apply_inline(self, load: Load | LoadedBlock, transform: Inline, noted: dict[bytes, int]) -> LoadedBlock:
        loaded = _noted(_loaded(load))
        if isinstance(transform, Split) and loaded.overlaps:
            transform = replace(transform, overlaps=replace(loaded.overlaps, noted=noted))
        if len(loaded.block) and isinstance(transform, Split) and self._windows:
            loaded.splits.append((loaded.block.origin, kept := transform.rows(loaded.block, self._describe)))
            loaded.block = loaded.block.take(kept)
        elif len(loaded.block):
            loaded.block = transform.apply(loaded.block, self._describe)
        return loaded

    def _finish(self, own: Range, loaded: LoadedBlock, left: HalfUsed | None) -> SourceRows:
        """Casts a transformed block, and names its samples."""
        keys = loaded.keys
        if loaded.grouped:
            loaded.block = _one_item_for_each_group(loaded.block)
            keys = plain_keys(loaded.block.origin[:, SHARD] - own.start)
        elif keys is None and loaded.stored_numbers is not None:
            keys = keys_of(loaded.block, loaded.stored_numbers, regrouped=bool(loaded.regrouped))
        if loaded.uncast_bytes is None:
            self._cast(loaded)
        count, nbytes = len(loaded.block.origin) or 1, loaded.uncast_bytes or 0
        source, regrouped, row_bytes = self.reader.settings.index, loaded.regrouped, loaded.row_bytes or nbytes / count
        rows = SourceRows(loaded.block, source, own, keys, regrouped, row_bytes, loaded.fingerprint)
        rows.row_text = loaded.mapped_text / count
        if (costs := loaded.mix_costs) is not None:
            # After a filter behind the mix, the rows left bear all the cost.
            rows.mix_costs = costs if len(costs) == len(rows) else np.full(len(rows), max(1, costs.sum() // count))
            rows.tokens = self._tokens(loaded)
        return rows.only(left) if left else rows

    def _tokens(self, loaded: LoadedBlock) -> Array | None:
        """In a mix with `by`, what each row of a transformed block measures."""
        if not self.weigh or self.weigh.by is None or loaded.mix_costs is None or loaded.weighed is None:
            return None
        if isinstance(self.transforms[-1], Weigh):
            return tokens_of(loaded.mix_costs)
        return self.weigh.tokens_after(loaded.block, tokens_of(loaded.mix_costs), loaded.weighed, self._describe)

    def start_of(self, part: int) -> int | None:
        """The element of its stored row at which the sample with this PART begins. None if a map has regrouped it."""
        start, part = 0, int(before_yield(before_yield(part)))
        for each in reversed(self.transforms):
            if part % PARTS >= REGROUPED:
                return None
            if isinstance(each, Documents) or (isinstance(each, Windows) and each.along):
                part, own = divmod(part, PARTS)
                start += own * (each.stride if isinstance(each, Windows) else 1)
                part = int(before_yield(part))
        return None if part else start

    def forget_before(self, position: int) -> None:
        """For a source that is read once: all before this position was delivered."""
        for windows in self._windows.values():
            windows.forget_before(position)

    def close(self) -> None:
        """Ends the worker processes of the source and of its maps."""
        for mapper in self.mappers.values():
            mapper.close()
        self.reader.close()


def _loaded(load: Load | LoadedBlock) -> LoadedBlock:
    return load if isinstance(load, LoadedBlock) else load()


def _noted(loaded: LoadedBlock) -> LoadedBlock:
    """Notes a block's stored rows, unless a transform has run on it already."""
    if loaded.stored_numbers is None:
        loaded.stored_numbers = loaded.block.origin[:, ROW]
    return loaded


def _one_item_for_each_group(block: Block) -> Block:
    """Turns the samples of each of a batch sampler's batches into one row, which is a list of them."""
    if not len(block):
        return join([])
    firsts = np.flatnonzero(np.diff(block.origin[:, SHARD], prepend=-1))
    samples = block.to_samples()
    spans = map(slice, firsts, [*firsts[1:], len(block)])
    groups = [Group(samples[span], block.origin[span]) for span in spans]
    return Block(block.origin[firsts], samples=groups, nested=True)
