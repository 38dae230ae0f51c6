"""Turns a rank's remainder into one pool after another. Each follows from the remainder before it alone."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.columns import Array
from streamload.engine.budget import PoolBudget
from streamload.engine.census import extra_rows, rows_if_small
from streamload.engine.feeds import Feed, MixFeed, new_feed
from streamload.engine.lanes import read_share
from streamload.engine.planning import PlannedPool
from streamload.engine.remainder import Remainder, Share
from streamload.engine.setup import Setup
from streamload.engine.weights import next_weights
from streamload.errors import ReplayError
from streamload.kernels.spans import compact
from streamload.sources.ranges import END, as_ranges, as_table
from streamload.sources.source import Effort
from streamload.transforms.source_rows import SourceRows

_FEWEST_IN_RESERVE, _MOST_IN_RESERVE, _IN_RESERVE_IF_COUNTED, _BYTES_IN_RESERVE = 8, 64, 2, 4_000_000
"""A rank that may have to cut its last batches smaller leaves so many to the next pool, which may be a tiny one."""
PREVIEWED = 2
"""So many come without word from the other ranks, since one rank may be looking at them alone."""
STEPS_FORESEEN = 64
"""An iterable cannot be counted beside its pass, so it answers how many steps it has by planning up to so many more."""


@dataclass(eq=False)
class Planner:
    """Plans the pools of one rank."""

    setup: Setup
    context: PassContext
    rank: int
    world_size: int
    counted: bool = False
    """Whether its rows enter the stats. Those that are only read to be repeated or counted do not."""
    last_step: Callable[[int, int], Awaitable[int]] | None = None
    """Given the rank's last step and the latest to which it could stretch, it gives the step at which all ranks end."""

    async def pools(self, left: Remainder) -> AsyncGenerator[PlannedPool, None]:
        """Each pool that has batches. To keep the rows that one leaves to the next only spares reading them again."""
        async with aclosing(
            new_feed(self.setup, self.context, left, self.rank, self.world_size, counted=self.counted)
        ) as feed:
            left = self._with_snapshots(left)
            self.setup.notes.pop("marks", None)  # Repeated draws are counted from here on.
            waited = await self._reread(left)
            while (waited or not left.ended) and left.draws != 0:
                if left.steps_to_other_weights == 0 and isinstance(feed, MixFeed):
                    left = next_weights(feed.take_back(left, waited), self.setup.config.data)
                    left, waited = self._with_snapshots(left), []
                pool = await self._next_pool(feed, left, waited)
                left, waited, pool.leftover = pool.open.after, pool.leftover, []
                if len(pool.plans):
                    feed.starvation.fed()
                    yield pool
                else:
                    feed.starvation.lost(pool.dropped + pool.emptied, left)
                del pool

    async def _next_pool(self, feed: Feed, left: Remainder, waited: list[SourceRows]) -> PlannedPool:
        setup, context, budget = self.setup, self.context, PoolBudget(self.setup, left, self.world_size)
        is_shared = self.world_size > 1 and not setup.traits.sharded
        if is_all := is_shared and setup.balances and bool(await rows_if_small(setup, context)):
            budget.take_all()
        taken = await feed.take(left, budget)
        draws, extra = budget.draws(last=taken.ended), None
        is_all = is_all or (taken.ended and not left.pools and not is_shared)
        if setup.balances and not is_all and draws != 0 and (waited or taken.rows):
            count = sum(map(len, [*waited, *taken.rows]))
            extra = await extra_rows(setup, context, left, count, self.rank, self.world_size if is_shared else 1)
        drawn = left.draws is not None or (
            setup.balances and taken.ended and not setup.config.data.is_mix and not left.pools
        )
        after = left._replace(
            shares=taken.shares,
            ended=taken.ended,
            draws=None if left.draws is None else left.draws - (draws or 0) * bool(waited or taken.rows),
            pools=left.pools + 1,
            cut_to=None,
            blocks=left.blocks + budget.blocks,
        )
        nbytes = 0 if left.until is None else sum(map(budget.bytes_of, [*waited, *taken.rows]))
        cuts = setup.config.cuts_batches and self.world_size > 1 and not setup.traits.live

        async def plan() -> PlannedPool:
            nonlocal after, cuts
            pool = await context.workers.call(gather)
            await pool.plan(context, last=taken.ended, draws=draws)
            if pool.holds_rows and not len(pool.plans) and not taken.ended:  # Its draws wait for more groups too.
                after = after._replace(draws=left.draws)
            if (steps := left.steps_to_other_weights) is not None and len(pool.plans):
                after = after._replace(step_bytes=nbytes / len(pool.plans))
                if len(pool.plans) > steps:
                    pool.end_after(steps, last=taken.ended)
                    drawn_now, cuts = int(pool.plans.counts.sum()), False
                    after = after._replace(ended=False, draws=left.draws and left.draws - drawn_now)
            if not cuts:
                await context.workers.call(pool.finish, context, after, drawn)
            return pool

        def gather() -> PlannedPool:
            with context.counters.timed("pool"):
                return PlannedPool(setup, left, waited, taken, self.rank, self.world_size, extra)

        pool = await (context.workers.run_whole(plan) if setup.plans_alone else plan())
        if cuts:
            await self._stay_in_step(pool, last=taken.ended)
            await context.workers.call(pool.finish, context, after, drawn)
        context.counters.add("dropped", pool.dropped * self.counted)
        pool.open.after = self._with_snapshots(pool.open.after)
        return pool

    async def _stay_in_step(self, pool: PlannedPool, *, last: bool) -> None:
        """Keeps a few batches in reserve, and cuts those of the last pool smaller to last as long as the others'."""
        await self.drop_emptied(pool, survives := np.zeros(len(pool.block), bool))
        left, count, rows = pool.before, len(pool.plans), int(pool.plans.units().sum())
        own, traits = left.step + count, self.setup.traits
        if not last:
            fitting = min(_MOST_IN_RESERVE, int(count * _BYTES_IN_RESERVE / max(1, pool.nbytes)))
            if traits.effort == Effort.HIGH:  # The first batch would come late.
                fitting = min(fitting, own * 3 // 4)
            is_counted = left.end_step is not None and not self.setup.sifts_batches
            reserve = _IN_RESERVE_IF_COUNTED if is_counted else max(_FEWEST_IN_RESERVE, fitting)
            pool.keep_first(max(0, count - reserve))
        elif (traits.sharded or not traits.seekable) and (first := min(PREVIEWED - left.step, count - 1)) > 0:
            pool.keep_first(first)
        elif rows > count:
            most = left.step + rows if traits.seekable else min(left.step + rows, own + STEPS_FORESEEN)
            if end := left.cut_to or (self.last_step and (left.end_step or await self.last_step(own, most))):
                pool.before = left._replace(cut_to=end)
                wanted, is_short = rows if end >= most else end - left.step, True
                while is_short:
                    pool.plans = pool.plans.cut_into(min(wanted, int(pool.plans.units().sum())))
                    is_short = await self.drop_emptied(pool, survives)
                if end == most < left.step + rows:  # The others may go on for longer, so it asks again after these.
                    pool.keep_first(min(len(pool.plans), STEPS_FORESEEN))

    async def drop_emptied(self, pool: PlannedPool, survives: Array) -> bool:
        """Takes out the plans that late steps would empty, if any. `survives` marks the rows known to outlast those."""
        return False

    async def _reread(self, left: Remainder) -> list[SourceRows]:
        """The rows of a remainder's waiting samples."""
        found: dict[int, SourceRows] = {}
        for source in sorted({source for source, _ in left.waiting.blocks}):
            own = [number for number, (each, _) in enumerate(left.waiting.blocks) if each == source]
            own.sort(key=lambda number: left.waiting.blocks[number][1].range)  # A stream can only go forwards.
            halves = tuple(left.waiting.blocks[number][1] for number in own)
            share = Share(left.shares[source].order, as_table([]), half_used=halves)
            async with aclosing(read_share(self.setup.chains[source], self.context, share)) as blocks:
                for number, half in zip(own, halves, strict=True):
                    found[number], _ = await anext(blocks)
                    if not np.array_equal(found[number].keys, half.keys):
                        raise ReplayError
                    found[number].block = found[number].block.with_columns(compact)
        return [found[number] for number in range(len(found))]

    def _with_snapshots(self, left: Remainder) -> Remainder:
        """Gives each iterable's share the latest state of its own that lies before all that is left, and its marks."""
        shares = list(left.shares)
        for source, reader in self.setup.forward.items():
            lap, start = min(((each.lap, each.start) for each in left.ranges_of(source)), default=(0, END))
            unread = min(((each.lap, each.start) for each in as_ranges(shares[source].unread())), default=(END, 0))
            shares[source] = shares[source]._replace(
                snapshot=reader.snapshot_before(left.epoch, lap, start, forget=True),
                marks=reader.trail.between(left.epoch, lap, unread),
            )
        return left._replace(shares=tuple(shares))
