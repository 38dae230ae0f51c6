"""Decides which batch a rank delivers at each step of an epoch, so that all ranks end together."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from streamload.checkpoint import encoding
from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.restore import restore
from streamload.concurrency.context import PassContext
from streamload.concurrency.workers import Workers
from streamload.distributed.ranks import RankInfo
from streamload.distributed.sync import Progress, RankSync, pauses, silence
from streamload.epoch.planning import PlannedPool
from streamload.epoch.pools import Epoch
from streamload.epoch.position import Position, quantiles
from streamload.errors import RankError, StreamloadError
from streamload.runtime.batch_queue import BatchQueue


@dataclass(slots=True)
class Scheduled:
    """Plans of one pool that are due at consecutive steps."""

    pool: PlannedPool
    plans: list[int]
    position: Position
    """The position in which the pool is the first open one."""
    step: int
    """The step of the first plan."""
    repeats: bool
    """The batches only fill steps, with rows that some rank delivers anyway."""


class Schedule:
    """The steps of one epoch. Where ranks have unequal numbers of batches, it drops or repeats some.

    If the step at which all ranks end cannot be counted ahead, they find it through `sync` as they go.
    """

    def __init__(
        self,
        epochs: Callable[[int], Epoch],
        context: PassContext,
        ranks: RankInfo,
        sync: RankSync | None,
        queue: BatchQueue,
    ) -> None:
        self._epochs, self._context, self._ranks, self._sync, self._queue = epochs, context, ranks, sync, queue

    @property
    def _uneven(self) -> str:
        """What is done about ranks with unequal numbers of batches."""
        return self._ranks.uneven if self._ranks.equal_steps else "exact"

    @property
    def needs_every_step(self) -> bool:
        """Whether a batch that late maps have emptied must be replaced, since its step is counted on."""
        return self._uneven != "exact"

    async def steps(self, checkpoint: Checkpoint, pools_ahead: int) -> AsyncGenerator[Scheduled, None]:
        """This rank's plans from the checkpoint on, in their order."""
        start, step = await restore(checkpoint, self._epochs, self._ranks, equal_steps=self._uneven != "exact")
        self._queue.delivered = start, step
        ends_by_sync = self._uneven != "exact" and start.end_step is None
        if ends_by_sync and self._sync is None:
            raise RankError(
                "with this data and sampler, ranks can only stay in step by telling each other their counts, and "
                "there is no process group; initialise torch.distributed, or give steps=, or Ranks(uneven='exact')"
            )
        await self._post(start)
        stream, counters = self._epochs(start.epoch).stream, self._context.counters
        dropped_before, ended, last = counters.count("dropped"), False, None
        with self._context.tasks.prefetch(self._pools(start), pools_ahead) as pools:
            async for position, pool in pools:
                plans = position.open_pools[0].delivery_order(position.step)[max(0, step - position.step) :]
                last = (position, pool) if self._uneven == "fill" else None
                while plans and not ended:
                    count = await self._steps_all_can_take(start, step) if self._uneven == "drop" else len(plans)
                    due, plans, ended = plans[:count], plans[count:], not count
                    if due:
                        yield Scheduled(pool, due, position, step, position.open_pools[0].borrowed)
                        step += len(due)
                counters.add("dropped", int(pool.plans.counts[plans].sum()))
                # After the end, reading on only serves to count what is dropped, so it must be harmless and finite.
                if ended and (stream.traits.once or stream.traits.sharded or stream.config.data.is_mix):
                    break
                del pool
        while self._uneven == "fill" and (count := await self._steps_some_can_take(start, step)):
            last = last or (start, (await self._borrow(start.epoch))[1])
            yield _repeats(*last, step, count)
            step += count
        if self._sync and ends_by_sync:
            await self._call_store(self._sync.leave)
        if not step and (self._ranks.world_size == 1 or self._uneven != "exact"):
            await self._refuse_if_all_was_dropped(start, counters.count("dropped") > dropped_before)

    async def _pools(self, start: Position) -> AsyncGenerator[tuple[Position, PlannedPool], None]:
        """This rank's own pools, each with the position in which it is the first open one."""
        async with (
            aclosing(self._epochs(start.epoch)) as epoch,
            aclosing(epoch.pools(start, self._ranks.rank, self._ranks.world_size)) as pools,
        ):
            async for position, pool in pools:
                if epoch.stream.traits.once and self._queue.delivered:
                    epoch.stream.forget_before(self._queue.delivered[0])
                await self._post(position)
                yield position, pool
                del pool
        await self._own_pools_ended()

    async def _own_pools_ended(self) -> None:
        if self._sync:
            await self._call_store(self._sync.finish)

    async def _borrow(self, number: int) -> tuple[Position, PlannedPool]:
        """For a rank without data: the first pool of the lowest rank that has some. That rank need not be asked."""
        traits, world_size = self._epochs(number).stream.traits, self._ranks.world_size
        if world_size > 1 and (traits.sharded or traits.once):
            raise RankError(f"rank {self._ranks.rank} has no batch of its own to repeat; give Ranks(uneven='exact')")
        for rank in range(world_size) if world_size > 1 else ():
            async with aclosing(self._epochs(number)) as epoch:
                # It is read as if far into the epoch, where pools are at their largest.
                start = (await epoch.start(rank, world_size))._replace(reads_made=1 << 30)
                async with aclosing(epoch.pools(start, rank, world_size)) as pools:
                    if found := await anext(pools, None):
                        return found
        raise StreamloadError("the data gives no batch at all, so the steps cannot be filled")

    async def _refuse_if_all_was_dropped(self, start: Position, dropped_rows: bool) -> None:
        """Raises if an epoch without a single step had data, on this rank or another."""
        if not dropped_rows and self._uneven == "drop":
            if start.end_step is None:
                dropped_rows = await self._steps_some_can_take(start, 0) > 0
            else:
                dropped_rows = not (await self._epochs(start.epoch).start(0, 1)).cursor.exhausted
        if dropped_rows:
            raise StreamloadError(
                "'drop' leaves this epoch without a batch, as there are too few samples for the batch size and "
                "the number of ranks; use 'fill' or smaller batches"
            )

    async def _steps_all_can_take(self, start: Position, step: int) -> int:
        """For how many steps from this one every rank is known to have a batch. It is 0 only at the end."""
        if start.end_step is not None:
            return max(0, start.end_step - step)

        def undecided(progress: list[Progress]) -> list[int]:
            behind = [rank for rank, each in enumerate(progress) if each.planned_step <= step]
            return [] if any(progress[rank].finished for rank in behind) else behind

        return max(0, min(await self._planned_steps(undecided, step)) - step)

    async def _steps_some_can_take(self, start: Position, step: int) -> int:
        """For how many steps from this one some rank is known to have a batch. It is 0 only at the end."""
        if start.end_step is not None:
            return max(0, start.end_step - step)

        def undecided(progress: list[Progress]) -> list[int]:
            busy = [rank for rank, each in enumerate(progress) if not each.finished]
            return [] if any(each.planned_step > step for each in progress) else busy

        return max(0, max(await self._planned_steps(undecided, step)) - step)

    async def _planned_steps(self, undecided: Callable[[list[Progress]], list[int]], step: int) -> list[int]:
        """Every rank's planned step, once `undecided` names no more ranks to wait for."""
        assert self._sync
        for pause in pauses():
            progress: list[Progress] = await self._call_store(self._sync.progress)
            if not (awaited := undecided(progress)):
                break
            # Only the caller's own waiting counts: a rank that is busy saving a checkpoint is not dead.
            since = self._queue.waiting_since
            if since is not None and time.perf_counter() - since > self._ranks.timeout:
                raise silence(awaited, step + 1, self._ranks.timeout)
            await asyncio.sleep(pause)
        return [each.planned_step for each in progress]

    async def _post(self, position: Position) -> None:
        """Tells the other ranks a position, for their steps and for their saved states."""
        if sync := self._sync:
            steps = position.step, position.planned_step
            await self._call_store(lambda: sync.post(encoding.pack(encoding.dump_position(position)), *steps))

    @cached_property
    def _sync_thread(self) -> Workers:
        return self._context.own_thread("ranks")

    async def _call_store(self, call: Callable[[], Any]) -> Any:
        """Makes a call to the store, in order and off the event loop."""
        return await self._sync_thread.run(call)


def _repeats(position: Position, pool: PlannedPool, step: int, count: int) -> Scheduled:
    """A pool's plans once more for so many steps, of the sizes that the other ranks take at those steps."""
    phase = position.open_pools[0].phase if position.open_pools else None
    if phase is None:
        plans = np.arange(step, step + count) % len(pool.plans)
    else:
        plans = (quantiles(phase, step, step + count) * len(pool.plans)).astype(np.int64)
    return Scheduled(pool, plans.tolist(), position, step, repeats=True)
