"""Decides which batch a rank delivers at each step of an epoch, so that all ranks end together."""

import asyncio
import time
import warnings
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from streamload.checkpoint import encoding
from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.restore import restore
from streamload.concurrency.context import PassContext
from streamload.concurrency.workers import Workers
from streamload.distributed.ranks import RankInfo
from streamload.distributed.sync import Progress, RankSync, pauses, silence
from streamload.epoch.planning import PlannedPool
from streamload.epoch.pools import Epoch
from streamload.epoch.position import Position, from_bits
from streamload.errors import RankError, StreamloadError
from streamload.runtime.batch_queue import BatchQueue
from streamload.runtime.repeats import Opened, Repeats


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
        self.repeats = Repeats(epochs, ranks)
        self._epoch: Epoch | None = None
        """The one whose pools are being read."""
        self._last: Opened | None = None
        """Under "fill", the latest pool that was scheduled."""
        self._first_step = 0
        self._planned_rows = 0
        """The rows of the plans that were made, and not yet scheduled."""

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
        self._queue.delivered, self._first_step = (start, step), step
        ends_by_sync = self._uneven != "exact" and start.end_step is None
        if ends_by_sync and self._sync is None:
            raise RankError(
                "with this data and sampler, ranks can only stay in step by telling each other their counts, and "
                "there is no process group; initialise torch.distributed, or give steps=, or Ranks(uneven='exact')"
            )
        await self._post(start)
        if self._context.compare and self._uneven != "exact":
            end = start.end_step
            await self._call_store(partial(self._context.compare, "steps", start.epoch, end, _judge_steps))
        dropped_before = self._context.counters.count("dropped")
        async with aclosing(self._own_steps(start, step, pools_ahead)) as own_steps:
            async for due in own_steps:
                step = due.step + len(due.plans)
                yield due
                del due
        if self._uneven == "fill":
            async with aclosing(self.repeats.plans(start, self._last, step)) as repeats:
                plans: list[int] = []
                while count := await self._steps_some_can_take(start, step):
                    if not plans:
                        pool, plans = await anext(repeats)
                    yield Scheduled(pool, plans[:count], self._last[0] if self._last else start, step, repeats=True)
                    step, plans = step + len(plans[:count]), plans[count:]
        if self._sync and ends_by_sync:
            await self._call_store(self._sync.leave)
        if not step and (self._ranks.world_size == 1 or self._uneven != "exact"):
            await self._refuse_if_all_was_dropped(start, self._context.counters.count("dropped") > dropped_before)

    async def _own_steps(self, start: Position, step: int, pools_ahead: int) -> AsyncGenerator[Scheduled, None]:
        """The plans of this rank's own share from a step on. Under "drop" they end when any rank's do."""
        drops, ended = self._uneven == "drop", False
        with self._context.tasks.prefetch(self._pools(start), pools_ahead) as pools:
            async for position, pool in pools:
                order, passed = position.open_pools[0].delivery_order(position.step), max(0, step - position.step)
                plans, self._last = order[passed:], (position, pool) if self._uneven == "fill" else None
                while plans and not ended:
                    count = await self._steps_all_can_take(start, step) if drops else len(plans)
                    due, plans, ended = plans[:count], plans[count:], not count
                    if due:
                        yield Scheduled(pool, due, position, step, position.open_pools[0].borrowed)
                        step += len(due)
                self._planned_rows -= int(pool.plans.counts[order[: len(order) - len(plans)]].sum())
                if ended := ended or (drops and start.end_step is not None and step >= start.end_step):
                    break
                del pool
        if ended:
            self._context.counters.add("dropped", self._planned_rows + await self._unread_rows(start))
            if not (stream := self._epochs(start.epoch).stream).config.data.is_mix:
                await stream.readers[0].finish(self._context, start.epoch)

    async def _unread_rows(self, start: Position) -> int:
        """At least so many rows are in no plan yet. They are not read for this, so only metadata can tell more."""
        epoch, reached = self._epoch or self._epochs(start.epoch), self._epoch and self._epoch.reached
        position = reached or start
        waiting = position.rows_before_cursor
        if position.draws is not None or not epoch.stream.keeps_rows():
            return waiting + (position.draws or 0)
        reader, cursor = epoch.stream.readers[0], position.cursor.sources[0]
        return waiting + (await reader.remaining_rows(self._context, epoch.number, cursor, cheaply=True) or 0)

    async def _pools(self, start: Position) -> AsyncGenerator[tuple[Position, PlannedPool], None]:
        """This rank's own pools, each with the position in which it is the first open one."""
        ranks, fills = self._ranks, self._uneven == "fill"
        async with (
            aclosing(self._epochs(start.epoch)) as epoch,
            aclosing(epoch.pools(start, ranks.rank, ranks.world_size, self._first_step, repeats_last=fills)) as pools,
        ):
            self._epoch = epoch
            async for position, pool in pools:
                self._planned_rows += int(pool.plans.counts[from_bits(position.open_pools[0].undelivered)].sum())
                if fills or (self.needs_every_step and epoch.stream.late_maps):
                    self.repeats.note(position, pool)
                if epoch.stream.traits.once and self._queue.delivered:
                    epoch.stream.forget_before(self._queue.delivered[0])
                await self._post(position)
                yield position, pool
                del pool
        await self._own_pools_ended()

    async def _own_pools_ended(self) -> None:
        if self._sync:
            await self._call_store(self._sync.finish)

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
        if self._epochs(start.epoch).stream.config.data.splits:
            warnings.warn(
                "this side of the split has no sample; give a larger fraction, another seed, or a by= with more values",
                stacklevel=1,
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
            awaited, delivered = undecided(progress), self._queue.delivered
            self._sync.holds_up_caller = bool(awaited and delivered and delivered[1] >= step)
            if not awaited:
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
            dump = partial(encoding.dump_posted_position, position, self._ranks.world_size)
            await self._call_store(lambda: sync.post(encoding.pack(dump()), *steps))

    @cached_property
    def _sync_thread(self) -> Workers:
        return self._context.own_thread("ranks")

    async def _call_store(self, call: Callable[[], Any]) -> Any:
        """Makes a call to the store, in order and off the event loop."""
        return await self._sync_thread.run(call)


def _judge_steps(first: int | None, own: int | None) -> Exception:
    counts = " and ".join("an unknown number" if steps is None else str(steps) for steps in (first, own))
    return RankError(f"would take {counts} steps. Give all ranks the same data, transforms, sampler and batch size")
