"""Loads a source's blocks and runs their transforms, several blocks at a time, and gives them back in order."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from streamload.concurrency.context import PassContext, PerPass
from streamload.concurrency.workers import JobSize
from streamload.data.block import PARTS, ROW, SHARD, Block, Describe, Key, join
from streamload.data.columns import Array, Indices, counting
from streamload.data.groups import Group
from streamload.data.text_size import text_bytes
from streamload.errors import ReplayError
from streamload.media.audio import Audio
from streamload.media.decoder import Decoder
from streamload.sources.block_task import BlockTask, Load, LoadedBlock
from streamload.sources.cursor import Address, Cursor, rows_before
from streamload.sources.source import Effort, Source, SourceReader
from streamload.transforms.carries import Carries, CarryTracker
from streamload.transforms.decode import Decode, DecodeRunner
from streamload.transforms.documents import Documents
from streamload.transforms.inline import Inline, LateInline
from streamload.transforms.kinds import Transform
from streamload.transforms.map import Map, Mapper
from streamload.transforms.overlaps import Overlaps
from streamload.transforms.rare_fields import add_absent, renamed_fields
from streamload.transforms.source_rows import SourceRows, hash_of_origins, stored_places
from streamload.transforms.split import Split, gaps_in
from streamload.transforms.weigh import Weigh, tokens_of
from streamload.transforms.windows import WindowCarry, Windows

_Found: TypeAlias = tuple[BlockTask, Cursor | None]

_MOST_BLOCKS_IN_A_JOB = 64


class TransformChain:
    """One source with its transforms. `cast` is the last thing done to each block, unless it was done early."""

    def __init__(
        self,
        source: Source,
        reader: SourceReader,
        transforms: Sequence[Transform],
        cast: Callable[[LoadedBlock], None],
        describe: Describe,
    ) -> None:
        self._source, self.reader, self._cast, self._describe = source, reader, cast, describe
        self.transforms = [each for each in transforms if not each.late]
        self.weigh = next((each for each in transforms if isinstance(each, Weigh)), None)
        settings, by_rank = reader.settings, reader.traits.local_row_numbers
        self._mappers: dict[int, Mapper] = {}
        self.late_mappers: list[Mapper | LateInline | DecodeRunner] = []
        """The chain does not run these. They wait until the sampler has made its plans."""
        for number, each in enumerate(sorted(transforms, key=lambda each: each.late)):
            if isinstance(each, Map):
                # Only values that were just decoded belong to one sample alone, and a map's are not used again.
                shared = bool(number) or each.late or each.filters or not reader.traits.decodes
                seed = settings.seed, number
                rows, stacks = settings.block_rows, settings.rules.stacks_windows_for_maps
                mapper = Mapper(each, seed, describe, rows, by_rank=by_rank, shared=shared, stacks_windows=stacks)
                if each.late:
                    self.late_mappers.append(mapper)
                else:
                    self._mappers[number] = mapper
            elif isinstance(each, Decode):
                self.late_mappers.append(DecodeRunner(each, source, (settings.seed, number), describe, by_rank=by_rank))
            elif isinstance(each, Inline) and each.late:
                self.late_mappers.append(LateInline(each, describe))
        self._is_one_job = all(isinstance(each, Inline) for each in self.transforms)
        self._carries = CarryTracker(self.transforms)
        self._renamed = renamed_fields(source, transforms)
        self._noted_keys: PerPass[dict[tuple[int, int], dict[bytes, int]]] = PerPass()
        """By epoch and transform. See `Overlaps.noted`."""

    async def blocks(
        self, context: PassContext, epoch: int, cursor: Cursor, *, counted: bool
    ) -> AsyncGenerator[tuple[SourceRows, Cursor, float], None]:
        """This rank's rows of each block, with the cursor after it and the block's extent."""
        with context.tasks.prefetch(self._jobs(context, epoch, cursor, counted), self._jobs_ahead(context)) as jobs:
            async for job, found in jobs:
                for rows, (task, after) in zip(await job, found, strict=True):
                    if after is not None:
                        yield rows, after, task.extent

    async def block_at(self, context: PassContext, epoch: int, address: Address) -> SourceRows:
        """Reads a whole block again. It is not counted in the stats."""
        async with aclosing(self.reader.blocks(context, epoch, Cursor.of_block(address))) as found:
            async for task, after in found:
                task.own_span = None
                (rows,) = await self._start_job(context, epoch, [(task, None)], JobSize(1), False)
                if after is not None:
                    break
        return rows

    async def rows_at(self, context: PassContext, epoch: int, address: Address, indices: Indices) -> SourceRows:
        """Reads those rows of a block again that the transforms still give.

        If they regroup the block differently now, the indices have lost their meaning, and all of it comes.
        """
        whole = await self.block_at(context, epoch, address)
        if not self.reader.settings.rules.indexes_stored_rows and indices.max(initial=-1) >= len(whole):
            raise ReplayError
        if whole.address.regrouped != address.regrouped:
            return whole
        return whole.take(np.flatnonzero(np.isin(whole.indices, indices)))

    def start_of(self, part: int) -> int:
        """The element of its stored row at which the document or window with this PART begins."""
        start = 0
        for each in reversed(self.transforms):
            if isinstance(each, Documents) or (isinstance(each, Windows) and each.along):
                part, own = divmod(part, PARTS)
                start += own * (each.stride if isinstance(each, Windows) else 1)
        return start

    def _jobs_ahead(self, context: PassContext) -> int:
        """How many jobs must be under way to keep the threads, processes and async calls busy."""
        traits, maps = self.reader.traits, [mapper.transform for mapper in self._mappers.values()]
        if traits.live or not context.reads_ahead:
            return 0
        awaited = max((each.concurrency for each in maps if each.is_async), default=0)
        if traits.effort == Effort.HIGH or traits.shuffles_rows:  # These have small blocks, so it takes several.
            awaited //= self.reader.settings.block_rows
        elif not any(each.batched for each in maps):
            awaited = 0
        processes = max((each.processes for each in maps), default=0)
        return max(context.workers.count + 1, 2 * processes + 1, awaited + 1, traits.blocks_at_once)

    async def _jobs(
        self, context: PassContext, epoch: int, cursor: Cursor, counted: bool
    ) -> AsyncGenerator[tuple[asyncio.Task[list[SourceRows]], list[_Found]], None]:
        # A map-style dataset's blocks are one batch each, which may take less time than handing it to a thread.
        traits = self.reader.traits
        small = traits.seekable and traits.effort == Effort.HIGH and self._is_one_job
        size, found = JobSize(_MOST_BLOCKS_IN_A_JOB if small else 1), []
        async with aclosing(self.reader.blocks(context, epoch, cursor)) as blocks:
            async for task, after in blocks:
                found.append((task, after))
                if len(found) >= size.size or task.fetch:
                    yield self._start_job(context, epoch, found, size, counted), found
                    found = []
        if found:
            yield self._start_job(context, epoch, found, size, counted), found

    def _start_job(
        self, context: PassContext, epoch: int, found: list[_Found], size: JobSize, counted: bool
    ) -> asyncio.Task[list[SourceRows]]:
        """The one way in which blocks are run. Those without a cursor are not counted in the stats."""
        carries = [self._carries.link(context, task) for task, _ in found]

        def finish(loads: list[Load]) -> list[SourceRows]:
            start = time.perf_counter()
            rows = [
                self._finish(context, task, load(), counted=counted and after is not None)
                for (task, after), load in zip(found, loads, strict=True)
            ]
            size.record(len(rows), time.perf_counter() - start)
            return rows

        async def job() -> list[SourceRows]:
            loads = []
            for (task, _), (before, after) in zip(found, carries, strict=True):
                if before is None:
                    before = await self._carries.look_back(task, partial(self._transform, context, epoch))
                loads.append(await self._transform(context, epoch, task, before, after, self.transforms))
            needs_no_thread = all(isinstance(task.load, LoadedBlock) for task, _ in found)
            if needs_no_thread:
                return finish(loads)
            thread = found[0][0].thread if self._is_one_job else None
            return await (thread.run(context, finish, loads) if thread else context.workers.run(finish, loads))

        return context.tasks.start(job())

    async def _transform(
        self,
        context: PassContext,
        epoch: int,
        task: BlockTask,
        before: Carries,
        after: Carries,
        transforms: Sequence[Transform],
    ) -> Load:
        """Runs the transforms. Loading and inline ones are put off, so that one job does those and what follows."""
        load = await task.fetch() if task.fetch else task.load
        thread = task.thread
        if self._renamed:
            load = await context.workers.run(_loaded, load)
            await context.workers.run(add_absent, load.block, self._renamed, context, asyncio.get_running_loop())
        overlaps: Overlaps | None = None
        for number, transform in enumerate(transforms):
            assert not isinstance(transform, Decode)
            if overlaps and isinstance(transform, Split):
                noted = self._noted_keys.get(context, dict).setdefault((epoch, number), {})
                transform = replace(transform, overlaps=replace(overlaps, noted=noted))
            if isinstance(transform, Inline):
                load = partial(self._load_and_apply, load, transform)
                continue
            if not isinstance(load, LoadedBlock):
                load = await (thread.run(context, load) if thread else context.workers.run(load))
            loaded, block, thread = _noted(load), load.block, None
            regrouped = isinstance(transform, Windows)
            if isinstance(transform, Map):
                if self.reader.settings.counts_text and not transform.filters:
                    loaded.mapped_text = max(loaded.mapped_text, text_bytes(block))
                loaded.block, skipped, filtered = await self._mappers[number].apply(context, epoch, block)
                loaded.skipped, loaded.filtered = [*loaded.skipped, *skipped], loaded.filtered + filtered
                regrouped = len(loaded.block) + len(skipped) + filtered != len(block)
            elif isinstance(transform, Weigh):
                loaded.mix_costs = await context.workers.run(transform.costs, block, self._describe)
                loaded.weighed = block.origin
            elif transform.along:
                loaded.block, found = await self._run_windows(context, transform.inside, block)
            else:
                carry = WindowCarry() if task.begins_shard else await asyncio.shield(before[number])
                if task.window_carries is not None:
                    task.window_carries[number] = carry
                consecutive = self.reader.traits.consecutive and all(each.keeps_rows for each in transforms[:number])
                gaps = gaps_in(block, loaded.splits)
                over_rows = partial(transform.over_rows, gaps=gaps, final=task.ends_shard, consecutive=consecutive)
                loaded.stored_rows = len(block) if loaded.stored_rows is None else loaded.stored_rows
                loaded.block, carry, found = await self._run_windows(context, over_rows, block, carry)
                after[number].set_result(carry)
            loaded.regrouped |= regrouped
            if isinstance(transform, Windows) and transform.overlaps and not (overlaps and transform.along):
                overlaps = found
            elif overlaps and regrouped:
                overlaps = replace(overlaps, origin=None)
        return partial(_loaded, load)

    def _load_and_apply(self, load: Load | LoadedBlock, transform: Inline) -> LoadedBlock:
        loaded = _noted(_loaded(load))
        if (count := len(loaded.block)) and isinstance(transform, Split) and self.reader.settings.row_windows:
            loaded.splits.append((loaded.block.origin, kept := transform.rows(loaded.block, self._describe)))
            loaded.block = loaded.block.take(kept)
        elif count:
            loaded.block = transform.apply(loaded.block, self._describe)
            loaded.regrouped |= isinstance(transform, Documents) and len(loaded.block) != count
        return loaded

    async def _run_windows(self, context: PassContext, cut: Callable[..., Any], *args: Any) -> Any:
        def timed() -> Any:
            with context.counters.timed("windows"):
                return cut(*args, self._describe)

        return await context.workers.run(timed)

    def _tokens(self, loaded: LoadedBlock) -> Array | None:
        """In a mix with `by`, what each row of a transformed block measures."""
        if not self.weigh or self.weigh.by is None or loaded.mix_costs is None or loaded.weighed is None:
            return None
        if self.transforms[-1] is self.weigh:
            return tokens_of(loaded.mix_costs)
        return self.weigh.tokens_after(loaded.block, tokens_of(loaded.mix_costs), loaded.weighed, self._describe)

    def _finish(self, context: PassContext, task: BlockTask, loaded: LoadedBlock, *, counted: bool) -> SourceRows:
        """Casts a transformed block, and keeps this rank's rows of it."""
        if loaded.grouped:
            loaded.block, loaded.regrouped = _one_item_for_each_group(loaded.block), True
        if loaded.uncast_bytes is None:
            self._cast(loaded)
        count, costs = len(loaded.block), loaded.mix_costs
        if costs is not None and len(costs) != count:  # After a filter behind the mix, the rows left bear all the cost.
            costs = np.full(count, max(1, int(costs.sum()) // max(1, count)))
        settings, row_bytes = self.reader.settings, (loaded.uncast_bytes or 0) / max(1, count)
        address, indices, stored = Address(task.start, task.snapshot), counting(0, count), None
        if settings.rules.indexes_stored_rows and loaded.regrouped:
            address = address._replace(regrouped=hash_of_origins(loaded.block))
        elif settings.rules.indexes_stored_rows and (stored := loaded.stored_numbers) is not None:
            indices = stored_places(loaded.block, stored)
        rows = SourceRows(loaded.block, settings.index, address, indices, row_bytes, costs, loaded.fingerprint)
        rows.row_text, rows.tokens = loaded.mapped_text / max(1, count), self._tokens(loaded)
        # Ranks share out a source's only block after its filters, or one of them might get nothing.
        if task.own_span and (stored is None or task.is_all):
            rows = rows.take(np.arange(*(self._rows_before(at, task, loaded) for at in task.own_span)))
        elif task.own_span and stored is not None:
            low, high = (rows_before(at, task.start, task.stop, len(stored)) for at in task.own_span)
            rows = rows.take(np.flatnonzero((low <= indices) & (indices < high)))
        if counted:
            context.counters.add("bytes", round(row_bytes * len(rows)))
            if not task.own_span or task.own_span[0] == task.start:  # Of the ranks that share a block, one reports.
                context.counters.skip(loaded.skipped)
                context.counters.add("filtered", loaded.filtered)
        return rows

    def _rows_before(self, at: int, task: BlockTask, loaded: LoadedBlock) -> int:
        """How many of a transformed block's rows lie before a coordinate, as `remaining_rows` counts them."""
        count, stored, lag = len(loaded.block), loaded.stored_rows, self.reader.settings.lag
        if not lag or stored is None or at == task.stop:
            return rows_before(at, task.start, task.stop, count)
        later = stored - rows_before(at, task.start, task.stop, stored) + (lag if task.ends_shard else 0)
        return max(0, count - later)

    def decoder_of(self, field: Key) -> tuple[DecodeRunner, Decoder]:
        """What decodes a field. Where the data set does not, it is taken for audio."""
        for runner in self.late_mappers:
            if isinstance(runner, DecodeRunner) and (decoder := dict(runner.transform.decoders).get(field)):
                return runner, decoder
        return self._header_reader, self._header_reader.transform.decoders[0][1]

    @cached_property
    def _header_reader(self) -> DecodeRunner:
        transform = Decode(decoders=((0, Audio()),), skip=False)
        return DecodeRunner(transform, self._source, (), self._describe, by_rank=False)

    def close(self) -> None:
        """Ends the worker processes of the source and of its maps."""
        for mapper in [*self._mappers.values(), *self.late_mappers]:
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
