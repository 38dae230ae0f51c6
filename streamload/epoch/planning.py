"""Runs the sampler on one pool, and keeps the rows that it leaves within bounds."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass

import numpy as np

from streamload.collate.collate import Assembler
from streamload.collate.collator import Collator
from streamload.collate.fields import Layout
from streamload.columns import Indices
from streamload.epoch.feed import Feed, Read
from streamload.epoch.position import Recipe
from streamload.epoch.rows import Carry, PoolRows
from streamload.plan import Plan
from streamload.run import Run
from streamload.samplers.sampler import Pool, Sampler

MOST_POOLS_WAITED = 8


@dataclass
class Planned:
    rows: PoolRows
    plans: list[Plan]
    """Their rows are places in `rows.block`."""
    by_size: bool
    rest: Carry
    dropped: int
    nbytes: int
    """About what the rows of all its batches take, before padding and widening."""
    layout: Layout
    assemble: Assembler | None
    """None where late maps must run first."""


@dataclass(frozen=True)
class Planner:
    feed: Feed
    sampler: Sampler
    collator: Collator
    seed: int
    shuffle: bool
    pool_bytes: int

    @property
    def permutes(self) -> bool:
        return self.shuffle and not (self.feed.premixed and not self.sampler.needs_pool())

    async def plan(self, run: Run, recipe: Recipe, carry: Carry, reads: list[Read]) -> Planned:
        """Empties `reads`, so that their blocks can go once they are joined."""
        rng = np.random.default_rng(recipe.seed)
        planned, order = await run.workers.run(self._gather, run, recipe, carry, reads, rng, urgent=True)
        offsets = planned.rows.offsets()
        rest = await self._sample(run, recipe, planned, order, offsets, rng, recipe.last)
        if recipe.last:
            planned.dropped += len(rest)
        elif len(rest):
            if (due := self._overdue(planned.rows, rest)).any():
                planned.dropped += len(await self._sample(run, recipe, planned, rest[due], offsets, rng, last=True))
                rest = rest[~due]
            planned.rest = await run.workers.run(planned.rows.carry, rest, offsets[rest], urgent=True)
        planned.by_size = all(plan.size is not None for plan in planned.plans)
        if planned.by_size:
            planned.plans.sort(key=lambda plan: plan.size or 0)
        return planned

    def _gather(
        self, run: Run, recipe: Recipe, carry: Carry, reads: list[Read], rng: np.random.Generator
    ) -> tuple[Planned, Indices]:
        with run.tally.timed("pool"):
            portions = [portion for read in reads for portion in read.portions]
            rows = PoolRows(carry, portions)
            order = self._order(rows, reads, rng)
            reads.clear()
            del portions
            layout = dict(recipe.layout)
            assemble = None
            if len(rows) and not self.feed.late:
                assemble = self.collator.bind(rows.block, self.feed.describe, layout)
            return Planned(rows, [], False, Carry.empty(), 0, rows.block.spanned_bytes, layout, assemble), order

    def _order(self, rows: PoolRows, reads: Sequence[Read], rng: np.random.Generator) -> Indices:
        order = np.arange(len(rows))
        if self.permutes:
            rng.shuffle(order[rows.carried :])
            return order
        start = rows.carried
        for read in reads:
            if read.order is not None:
                order[start : start + len(read.order)] = start + read.order
            start += sum(len(portion.rows) for portion in read.portions)
        return order

    async def _sample(
        self,
        run: Run,
        recipe: Recipe,
        planned: Planned,
        order: Indices,
        offsets: Indices,
        rng: np.random.Generator,
        last: bool,
    ) -> Indices:
        """Adds the sampler's plans for these rows. Returns the rows left, and notes their offsets."""
        if not len(order):
            return order
        pool = Pool(
            run,
            planned.rows.block,
            order,
            self.feed.describe,
            rng=rng,
            last=last,
            shuffled=self.shuffle,
            live=self.feed.live,
            world_size=recipe.world,
            offsets=offsets[order],
            draws=recipe.draws,
        )
        plans = []
        async with aclosing(self.sampler.plans(pool)) as made:
            async for plan in made:
                plans.append(plan)
                if not len(plans) % 1024:
                    await asyncio.sleep(0)
        if len(order) < 4096:
            return self._adopt(planned, plans, order, offsets)
        return await pool.run(self._adopt, planned, plans, order, offsets)

    def _adopt(self, planned: Planned, plans: list[Plan], order: Indices, offsets: Indices) -> Indices:
        name = type(self.sampler).__name__
        if not all(isinstance(plan, Plan) for plan in plans):
            raise TypeError(f"{name}.plans must yield Plan objects, such as Plan([0, 1, 2])")
        plans = [plan for plan in plans if len(plan.rows)]
        if not plans:
            return order
        rows = np.concatenate([plan.rows for plan in plans])
        if rows.dtype.kind not in "iu" or rows.ndim != 1 or rows.min() < 0 or rows.max() >= len(order):
            raise ValueError(f"{name} planned rows that are not among the pool's, which are 0 to {len(order) - 1}")
        left = np.ones(len(order), bool)
        left[rows] = False
        places, start, unfinished = order[rows], 0, None
        for plan in plans:
            own = places[start : (start := start + len(plan.rows))]
            if plan.drop:
                planned.dropped += len(own)
                continue
            planned.plans.append(Plan(own, size=plan.size, repeated=plan.repeated, packing=plan.packing))
            unfinished = plan.packing and plan.packing.unfinished and (plan.rows[-1], plan.packing.unfinished)
        if unfinished:
            left[unfinished[0]], offsets[order[unfinished[0]]] = True, unfinished[1]
        return order[left]

    def _overdue(self, rows: PoolRows, rest: Indices) -> np.ndarray:
        """Which of the waiting rows, oldest first, must leave now."""
        due = np.zeros(len(rest), bool)
        if not self.feed.live:
            due = rows.ages(rest) >= MOST_POOLS_WAITED
        if len(rest) >= max(2, self.sampler.least_rows()):
            due |= np.cumsum(rows.row_bytes(rest)[::-1])[::-1] > self.pool_bytes
        return due
