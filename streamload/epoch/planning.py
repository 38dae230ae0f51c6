"""Runs the sampler on one pool, and keeps the rows that it leaves within bounds."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass

import numpy as np

from streamload.collate.collate import Assembler
from streamload.collate.collator import Collator
from streamload.collate.fields import Layout
from streamload.concurrency.context import Run
from streamload.data.columns import Indices
from streamload.epoch.position import Recipe
from streamload.epoch.rows import Carry, PoolRows
from streamload.epoch.stream import Feed, Read
from streamload.samplers.plan import Packing, Plan, PlanTable
from streamload.samplers.sampler import Pool, Sampler

MOST_POOLS_WAITED = 8


@dataclass
class Planned:
    rows: PoolRows
    plans: PlanTable
    """Their rows are places in `rows.block`."""
    by_size: bool
    rest: Carry
    dropped: int
    nbytes: int
    """About what the rows of all its batches take, before padding and widening."""
    layout: Layout
    assemble: Assembler | None
    """None where late maps must run first."""


class _Yielded:
    """The plans that a sampler has yielded, field by field, as `PlanTable` wants them."""

    def __init__(self) -> None:
        self.rows: list[Indices | Sequence[int]] = []
        self.sizes: list[float | None] = []
        self.repeated: list[int] = []
        self.packings: list[Packing | None] = []
        self.drops: list[bool] = []

    def add(self, plan: Plan) -> None:
        self.rows.append(plan.rows)
        self.sizes.append(plan.size)
        self.repeated.append(plan.repeated)
        self.packings.append(plan.packing)
        self.drops.append(bool(plan.drop))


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
        planned.by_size = None not in planned.plans.sizes
        if planned.by_size:
            planned.plans = planned.plans.select(np.argsort(np.array(planned.plans.sizes), kind="stable").tolist())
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
            return Planned(
                rows, PlanTable.empty(), False, Carry.empty(), 0, rows.block.spanned_bytes, layout, assemble
            ), order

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
            offsets=offsets.take(order),
            draws=recipe.draws,
        )
        yielded = _Yielded()
        async with aclosing(self.sampler.plans(pool)) as plans:
            async for plan in plans:
                if not isinstance(plan, Plan):
                    raise TypeError(
                        f"{type(self.sampler).__name__}.plans must yield Plan objects, such as Plan([0, 1, 2])"
                    )
                if len(plan.rows):
                    yielded.add(plan)
                    if not len(yielded.rows) % 1024:
                        await asyncio.sleep(0)
        if len(order) < 4096:
            return self._adopt(planned, yielded, order, offsets)
        return await pool.run(self._adopt, planned, yielded, order, offsets)

    def _adopt(self, planned: Planned, plans: _Yielded, order: Indices, offsets: Indices) -> Indices:
        if not plans.rows:
            return order
        rows = np.concatenate(plans.rows)
        if rows.dtype.kind not in "iu" or rows.ndim != 1 or rows.min() < 0 or rows.max() >= len(order):
            name = type(self.sampler).__name__
            raise ValueError(f"{name} planned rows that are not among the pool's, which are 0 to {len(order) - 1}")
        left, rows = np.ones(len(order), bool), rows.astype(np.int64, copy=False)
        left[rows] = False
        counts = np.fromiter(map(len, plans.rows), np.int64, len(plans.rows))
        table = PlanTable(
            order.take(rows), counts.cumsum() - counts, counts, plans.sizes, plans.repeated, plans.packings
        )
        kept = np.flatnonzero(np.logical_not(plans.drops)).tolist()
        planned.plans += table if len(kept) == len(table) else table.select(kept)
        planned.dropped += int(counts[plans.drops].sum())
        if kept and (packing := plans.packings[kept[-1]]) and packing.unfinished:
            row = plans.rows[kept[-1]][-1]
            left[row], offsets[order[row]] = True, packing.unfinished
        return order[left]

    def _overdue(self, rows: PoolRows, rest: Indices) -> np.ndarray:
        """Which of the waiting rows, oldest first, must leave now."""
        due = np.zeros(len(rest), bool)
        if not self.feed.live:
            due = rows.ages(rest) >= MOST_POOLS_WAITED
        if len(rest) >= max(2, self.sampler.least_rows()):
            due |= np.cumsum(rows.row_bytes(rest)[::-1])[::-1] > self.pool_bytes
        return due
