"""Decides which batch a rank delivers at each step of an epoch, so that all ranks end together."""

import asyncio
import warnings
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.restore import restore
from streamload.concurrency.context import PassContext
from streamload.distributed.ranks import RankInfo
from streamload.engine.ledger import OpenPool, Position
from streamload.engine.planner import PREVIEWED, Planner
from streamload.engine.planning import PlannedPool
from streamload.engine.remainder import Remainder
from streamload.engine.setup import Setup
from streamload.engine.sharing import new_epoch, rows_left
from streamload.errors import RankError, ReplayError, StreamloadError
from streamload.runtime.batch_queue import BatchQueue
from streamload.runtime.late.planner import LatePlanner
from streamload.runtime.other_ranks import OtherRanks
from streamload.runtime.repeats import Repeats


class Scheduled(NamedTuple):
    """Plans of one pool that are due at consecutive steps."""

    pool: PlannedPool
    plans: range
    step: int
    """The step of the first plan."""
    place: OpenPool
    """What tells the rank's position at these steps. It is the pool's own, unless the plans are repeats."""

    @property
    def repeats(self) -> bool:
        """Whether the batches only fill steps, with rows that some rank delivers anyway."""
        return self.step >= self.place.after.step or self.place is not self.pool.open


async def restored_pools(planner: Planner, position: Position, *, lenient: bool) -> AsyncGenerator[PlannedPool, None]:
    """The pools from a position on. Its open pool must come out as it did, or with `lenient` is planned anew."""
    digest, is_first = position.digest, True
    try:
        async with aclosing(planner.pools(position.before or position.rest)) as pools:
            async for pool in pools:
                if is_first and digest not in (None, pool.open.digest):
                    raise ReplayError
                is_first = False
                yield pool
                del pool
        if is_first and digest:
            raise ReplayError
    except ReplayError:
        if not (lenient and is_first):
            raise
        async with aclosing(planner.pools(position.rest)) as pools:
            async for pool in pools:
                yield pool
                del pool


class Schedule:
    """The steps of one epoch. Where ranks have unequal numbers of batches, it drops or repeats some."""

    def __init__(
        self, setup: Setup, context: PassContext, ranks: RankInfo, others: OtherRanks, queue: BatchQueue
    ) -> None:
        self._setup, self._context, self._ranks, self._others, self._queue = setup, context, ranks, others, queue
        self.repeats = Repeats(setup, context, ranks)
        self._uneven = ranks.uneven if ranks.equal_steps and setup.config.steps is None else "exact"
        self.needs_every_step = self._uneven != "exact"
        """A batch that late steps have emptied must be replaced, since its step is counted on."""
        self._planner = LatePlanner(setup, context, ranks.rank, ranks.world_size, True, self._last_step)
        self._lenient = self._is_whole = False
        self._planned_rows = 0
        """The rows of the plans that were made, and not yet scheduled."""

    async def steps(self, checkpoint: Checkpoint) -> AsyncGenerator[Scheduled, None]:
        """This rank's plans from the checkpoint on, in their order."""
        context, others, in_step = self._context, self._others, self._uneven != "exact"
        position = await restore(checkpoint, self._setup, context, self._ranks, equal_steps=in_step)
        start, self.repeats.earlier = position.rest, position.rest.earlier
        # A file that was skipped may be there again, which changes the plans.
        self._lenient = checkpoint.lenient or (in_step and self._setup.sifts_batches)
        self._is_whole = not checkpoint.world_size
        for source, reader in self._setup.forward.items():
            reader.trail.go_on(start.epoch, start.shares[source].marks, checks=checkpoint.restored)
        place, step = OpenPool(position.before or start, position.before or start), start.step
        if in_step and start.end_step is None and not others.are_reachable:
            raise RankError(
                "with this data and sampler, ranks can only stay in step by telling each other their counts, and "
                "there is no process group; initialise torch.distributed, or give steps=, or Ranks(uneven='exact')"
            )
        await others.begin(place, step, compares=in_step)
        dropped_before = context.counters.count("dropped")
        async with aclosing(self._own_steps(position)) as own_steps:
            async for due in own_steps:
                place, step = due.place, due.step + len(due.plans)
                yield due
                del due
        if self._uneven == "fill":
            async with aclosing(self.repeats.plans(start.epoch, place.after.step, step)) as repeats:
                plans = range(0)
                while count := await others.steps_some_can_take(step):
                    if not plans:
                        pool, plans = await anext(repeats)
                    yield Scheduled(pool, plans[:count], step, place)
                    step, plans = step + len(plans[:count]), plans[count:]
        if in_step:
            await others.leave()
        if not step and (self._ranks.world_size == 1 or in_step):
            await self._refuse_if_all_was_dropped(start, context.counters.count("dropped") > dropped_before)

    async def _last_step(self, own: int, most: int) -> int:
        """Asks the other ranks. For a preview they may never come, so it also plans their shares where it can."""
        traits, reached, start = self._setup.traits, self._others.reached, self._context.tasks.start
        ways = [start(self._others.last_step(own, most))]
        if reached.step < PREVIEWED and self._is_whole and traits.seekable and not traits.sharded:
            ways.append(start(self.repeats.last_step(reached.epoch, most)))
        try:
            done, _ = await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            for way in ways:
                way.cancel()

    async def _own_steps(self, position: Position) -> AsyncGenerator[Scheduled, None]:
        """The plans of this rank's own share. Under "drop" they end when any rank's do."""
        drops, ended, step, end = self._uneven == "drop", False, position.rest.step, position.rest.end_step
        with (
            self._context.tasks.prefetch(self._pools(position), 0 if self._setup.traits.live else 1) as pools,
            self._others.answering(self._planner, pools),
        ):
            async for pool, place in pools:
                plans = range(max(0, step - place.before.step), len(pool.plans))
                while plans and not ended:
                    count = await self._others.steps_all_can_take(step) if drops else len(plans)
                    due, plans, ended = plans[:count], plans[count:], not count
                    if due:
                        yield Scheduled(pool, due, step, place)
                        step += len(due)
                if not plans and step == position.rest.step:  # It was used up before the restore.
                    yield Scheduled(pool, plans, step, place)
                self._planned_rows -= int(pool.plans.units()[: len(pool.plans) - len(plans)].sum())
                if ended := ended or (drops and end is not None and step >= end):
                    break
                del pool
        if ended:
            self._context.counters.add("dropped", self._planned_rows + await self._unplanned_rows())
            if not self._setup.config.data.is_mix and 0 in self._setup.forward:
                await self._setup.forward[0].finish(self._context, position.rest.epoch)

    async def _unplanned_rows(self) -> int:
        """At least so many rows are in no plan yet. They are not read for this, so only metadata can tell more."""
        left = self._others.reached
        known = await rows_left(self._setup, self._context, left, cheaply=True) if left.draws is None else None
        return len(left.waiting.order) + (left.draws or 0) if known is None else known

    async def _pools(self, position: Position) -> AsyncGenerator[tuple[PlannedPool, OpenPool], None]:
        """This rank's own pools, each with its place."""
        async with aclosing(self._epoch(position)) as pools:
            async for pool in pools:
                yield pool, pool.open
                del pool
        await self._others.finish()

    async def _epoch(self, position: Position) -> AsyncGenerator[PlannedPool, None]:
        async with aclosing(restored_pools(self._planner, position, lenient=self._lenient)) as pools:
            async for pool in pools:
                self._planned_rows += int(pool.plans.units().sum())
                if self._uneven == "fill" or (self.needs_every_step and self._setup.late_steps):
                    self.repeats.note(pool)
                if self._setup.traits.once and self._queue.delivered:
                    self._forget_before((self._queue.delivered_before or self._queue.delivered)[0].before)
                await self._others.post(pool.open)
                yield pool
                del pool

    def _forget_before(self, left: Remainder) -> None:
        """Sources that are read once hold their items for a pass after `break`, but only those of this remainder."""
        for source, reader in self._setup.forward.items():
            if starts := [each.start for each in left.ranges_of(source)]:
                reader.forget_before(min(starts))
                self._setup.chains[source].forget_before(min(starts))

    async def _refuse_if_all_was_dropped(self, start: Remainder, dropped_rows: bool) -> None:
        """Raises if an epoch without a single step had data, on this rank or another."""
        if not dropped_rows and self._uneven == "drop":
            if start.end_step is None:
                dropped_rows = await self._others.steps_some_can_take(0) > 0
            else:
                with self._context.as_one_of(1):
                    (whole,) = await new_epoch(self._setup, self._context, start.epoch, 1, [0])
                dropped_rows = not whole.shares[0].is_empty
        if dropped_rows:
            raise StreamloadError(
                "'drop' leaves this epoch without a batch, as there are too few samples for the batch size and "
                "the number of ranks; use 'fill' or smaller batches"
            )
        if self._setup.config.data.splits:
            warnings.warn(
                "this side of the split has no sample; give a larger fraction, another seed, or a by= with more values",
                stacklevel=1,
            )


class EndlessSchedule(Schedule):
    """For `steps=`: each rank runs through one epoch after another at its own pace, until the caller has had enough."""

    def __init__(
        self, setup: Setup, context: PassContext, ranks: RankInfo, others: OtherRanks, queue: BatchQueue
    ) -> None:
        super().__init__(setup, context, ranks, others, queue)
        self.needs_every_step = True

    async def _pools(self, position: Position) -> AsyncGenerator[tuple[PlannedPool, OpenPool], None]:
        ranks = self._ranks
        while True:
            start = position.before or position.rest
            step = start.step
            async with aclosing(self._epoch(position)) as pools:
                async for pool in pools:
                    step = pool.open.after.step
                    yield pool, pool.open
                    del pool
            # A rank whose share of a whole epoch gives no batch repeats another's, or it would never deliver one.
            if step == start.step and not start.pools:
                pool = await self.repeats.borrow(start.epoch, step)
                step += len(pool.plans)
                await self._others.post(place := OpenPool(start, start._replace(step=step)))
                yield pool, place
            if start.later:
                following = start.later[0]._replace(later=start.later[1:])
            else:
                (following,) = await new_epoch(
                    self._setup, self._context, start.epoch + 1, ranks.world_size, [ranks.rank]
                )
            position = Position(following._replace(step=step, earlier=start.earlier))
