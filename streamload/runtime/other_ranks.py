"""What one pass tells the other ranks, and what it learns from them of the step at which all end."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from streamload.checkpoint import encoding
from streamload.concurrency.context import Judge, PassContext
from streamload.concurrency.tasks import Prefetcher
from streamload.concurrency.workers import Workers
from streamload.data.columns import Array
from streamload.distributed.ranks import RankInfo
from streamload.distributed.sync import Progress, RankSync, pauses, silence
from streamload.engine.ledger import OpenPool
from streamload.engine.planner import STEPS_FORESEEN, Planner
from streamload.engine.remainder import Remainder
from streamload.errors import RankError
from streamload.runtime.batch_queue import BatchQueue, ReadyBatches
from streamload.runtime.totals import post_totals


class Lines(NamedTuple):
    """The ways in which one rank's pipeline reaches the others."""

    sync: RankSync | None
    compare: Callable[[str, int, Any, Judge], None] | None
    board: RankSync | None
    """Where it posts what a mix's sources have given it."""
    given: Array
    """What that was when the pipeline began."""


class OtherRanks:
    """Without a process group there is no `sync`, and only an end that was counted ahead is known."""

    reached: Remainder
    """What follows the latest pool that this rank has planned."""

    def __init__(
        self, context: PassContext, ranks: RankInfo, lines: Lines, queue: BatchQueue, *, seekable: bool
    ) -> None:
        self._context, self._ranks, self._queue, self._seekable = context, ranks, queue, seekable
        self._sync, _, self._board, self._made = lines
        self.are_reachable = self._sync is not None
        self._end: int | None = None
        self._first_step = 0

    async def begin(self, place: OpenPool, step: int, *, compares: bool) -> None:
        """Posts where the pass begins, and checks that all ranks have counted the same end."""
        self._end = end = place.before.end_step
        self._first_step = step
        await self.post(place)
        if compares and self._context.compare:
            await self._call(partial(self._context.compare, "steps", place.before.epoch, end, _judge_steps))

    async def post(self, place: OpenPool) -> None:
        """Tells the other ranks of a pool, for their steps and for their saved states."""
        self.reached = place.after
        if sync := self._sync:
            await self._call(lambda: sync.post(self._record(place), place.before.step, place.after.step))

    def _record(self, place: OpenPool) -> bytes:
        """It is for other processes, as this one knows the places of its own virtual ranks."""
        return encoding.pack(encoding.dump_pool(place)) if self._ranks.group else b""

    async def post_totals(self, ready: ReadyBatches) -> None:
        """Tells the other ranks what these batches add to the sources' totals, for their saved states."""
        assert self._board
        added = ready.contents.by_source if ready.contents else None
        added = np.zeros((ready.count, *self._made.shape)) if added is None else added
        before, self._made = self._made - self._queue.passed_over, self._made + added.sum(axis=0)
        delivered = self._first_step + self._queue.taken
        await self._call(partial(post_totals, self._board, before, added, ready.step, delivered))

    async def finish(self) -> None:
        if self._sync:
            await self._call(self._sync.finish)

    async def leave(self) -> None:
        if self._sync and self._end is None:
            await self._call(self._sync.leave)

    async def steps_all_can_take(self, step: int) -> int:
        """For how many steps from this one every rank is known to have a batch. It is 0 only at the end."""
        if self._end is not None:
            return max(0, self._end - step)

        def undecided(progress: list[Progress]) -> list[int]:
            behind = [rank for rank, each in enumerate(progress) if each.planned_step <= step]
            return [] if any(progress[rank].finished for rank in behind) else behind

        return max(0, min(each.planned_step for each in await self._progress(undecided, step)) - step)

    async def steps_some_can_take(self, step: int) -> int:
        """For how many steps from this one some rank is known to have a batch. It is 0 only at the end."""
        if self._end is not None:
            return max(0, self._end - step)

        def undecided(progress: list[Progress]) -> list[int]:
            busy = [rank for rank, each in enumerate(progress) if not each.finished]
            return [] if any(each.planned_step > step for each in progress) else busy

        return max(0, max(each.planned_step for each in await self._progress(undecided, step)) - step)

    async def last_step(self, own: int, most: int) -> int:
        """See `Planner.last_step`. The ranks that are not there yet are asked to count what they have left."""
        assert self._sync
        await self._call(partial(self._sync.tell_total, own, asks=True))

        def undecided(progress: list[Progress]) -> list[int]:
            busy = [rank for rank, each in enumerate(progress) if not each.finished and each.total < 0]
            return [] if any(each.steps >= most for each in progress) else busy

        return min(most, max(each.steps for each in await self._progress(undecided, self.reached.step)))

    @contextmanager
    def answering(self, planner: Planner, pools: Prefetcher[Any]) -> Iterator[None]:
        """Meanwhile answers the ranks that call `last_step`."""
        asked = self._sync and self._end is None and planner.setup.config.cuts_batches
        task = self._context.tasks.start(self._answer(planner, pools)) if asked else None
        try:
            yield
        finally:
            if task:
                task.cancel()

    async def _answer(self, planner: Planner, pools: Prefetcher[Any]) -> None:
        sync = self._sync
        assert sync
        for pause in pauses():
            await asyncio.sleep(pause)
            if sync.has_told_total:
                return
            if await self._call(sync.is_asked):
                break
        while not self._seekable and not sync.has_told_total:
            wanted = max(each.total for each in await self._call(sync.progress)) + STEPS_FORESEEN
            if is_behind := self.reached.step < wanted:
                pools.widen_if_idle()
            await asyncio.sleep(0.002 if is_behind else 0.05)
        total = self.reached.step
        if not sync.has_told_total:
            with suppress(Exception):  # The pass meets the same error in its turn.
                async with aclosing(replace(planner, counted=False, last_step=None).pools(self.reached)) as coming:
                    async for pool in coming:
                        total = pool.open.after.step
            await self._call(partial(sync.tell_total, total, asks=False))

    async def _progress(self, undecided: Callable[[list[Progress]], list[int]], step: int) -> list[Progress]:
        """Every rank's progress, once `undecided` names no more ranks to wait for."""
        assert self._sync
        for pause in pauses():
            progress: list[Progress] = await self._call(self._sync.progress)
            awaited, delivered = undecided(progress), self._queue.delivered
            self._sync.holds_up_caller = bool(awaited and (delivered[1] if delivered else self._first_step) >= step)
            if not awaited:
                break
            # Only the caller's own waiting counts: a rank that is busy saving a checkpoint is not dead.
            since = self._queue.waiting_since
            if since is not None and time.perf_counter() - since > self._ranks.timeout:
                raise silence(awaited, step + 1, self._ranks.timeout)
            await asyncio.sleep(pause)
        return progress

    @cached_property
    def _thread(self) -> Workers:
        return self._context.new_threads("ranks")

    async def _call(self, call: Callable[[], Any]) -> Any:
        """Makes a call to the store, in order and off the event loop."""
        return await self._thread.run(call)


def _judge_steps(first: int | None, own: int | None) -> Exception:
    counts = " and ".join("an unknown number" if steps is None else str(steps) for steps in (first, own))
    return RankError(f"would take {counts} steps. Give all ranks the same data, transforms, sampler and batch size")
