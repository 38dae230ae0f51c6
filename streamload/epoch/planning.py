"""Runs the sampler on one pool."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import xxhash

from streamload.collate.collate import Assembler
from streamload.concurrency.context import Judge, PassContext
from streamload.data.block import LAP, REPEAT, Block, times_before
from streamload.data.columns import Array, Indices, ranges
from streamload.data.measure import By
from streamload.epoch.ledger import Ledger
from streamload.epoch.pool_size import overdue
from streamload.epoch.position import OpenPool
from streamload.epoch.rows import PoolRows
from streamload.epoch.stream import RankStream, Read
from streamload.samplers.plan import Plan, PlanTable
from streamload.samplers.sampler import Pool, PoolFacts

_FEWEST_ROWS_FOR_A_THREAD = 4096
_PLANS_BETWEEN_PAUSES = 1024
_DETAILS_OF_A_PLAN = 5


class PlannedPool:
    """A pool's rows with the sampler's plans for them. Make one with `plan`."""

    def __init__(self, stream: RankStream, open_pool: OpenPool, rows: PoolRows) -> None:
        self.stream, self._open_pool, self.rows = stream, open_pool, rows
        self._rng = np.random.default_rng(open_pool.seed)
        self._packed = rows.packed()
        self.nbytes = rows.block.spanned_bytes
        """About what the rows of all its batches take, before padding and widening."""
        self.plans = PlanTable.empty()
        """Their rows are indices into `rows.block`. If all have a size, they are sorted by it."""
        self.leftover = PoolRows.empty()
        """The rows that wait for the next pool."""
        self.ledger: Ledger | None = None
        self.dropped = 0
        self.has_mapped_text = False
        """Text was counted for its new rows, so they are costly to make again."""
        self.measured: list[By] = []
        """What the sampler has taken lengths of."""
        self.layout = dict(open_pool.layout)
        self.assemble: Assembler | None = None
        """Makes its batches. It is None where late maps must run first."""
        self._hash = xxhash.xxh3_64(_as_bytes(rows.block.origin))

    @classmethod
    async def plan(
        cls, stream: RankStream, context: PassContext, open_pool: OpenPool, waiting: PoolRows, reads: list[Read]
    ) -> "PlannedPool":
        """Joins the waiting rows and the reads, and plans them. It empties `reads`, so that their blocks can go.

        Of the rows that the sampler leaves, those that have waited too long are shown to it again, as a last pool.
        """

        def gather() -> tuple[PlannedPool, Indices]:
            with context.counters.timed("pool"):
                new = [rows for read in reads for rows in read.rows]
                pool = cls(stream, open_pool, waiting.with_new(new))
                pool._hash.update("".join([rows.fingerprint for rows in new]).encode())
                pool.has_mapped_text = any(rows.row_text for rows in new)
                order = pool._order(reads)
                reads.clear()
                return pool, order

        pool, order = await context.workers.run(gather, urgent=True)
        left = await pool._sample(context, order, last=open_pool.last)
        if open_pool.last or (open_pool.draws and stream.rules.balances_whole):
            pool.dropped, left = pool.dropped + len(left), left[:0]
        elif len(left) and (due := overdue(stream, pool.rows, left)).any():
            unplanned = await pool._sample(context, left[due], last=True)
            pool.dropped, left = pool.dropped + len(unplanned), left[~due]
        await context.workers.run(pool._finish, context, left, urgent=True)
        return pool

    @property
    def sorted_by_size(self) -> bool:
        """Whether every plan has a size, so that ranks can take plans of similar sizes at each step."""
        return None not in self.plans.sizes

    @property
    def digest(self) -> str:
        """A hash of where its rows come from, of the fingerprints of their blocks, and of each plan's rows."""
        return self._hash.hexdigest()

    def _order(self, reads: Sequence[Read]) -> Indices:
        """The order in which the sampler sees the rows. Those that have waited come first."""
        order, start = np.arange(len(self.rows)), self.rows.first_new
        if self.stream.shuffles_pools:
            self._rng.shuffle(order[start:])
            return order
        for read in reads:
            if read.order is not None:
                order[start : start + len(read.order)] = start + read.order
            start += sum(map(len, read.rows))
        return order

    async def _sample(self, context: PassContext, order: Indices, *, last: bool) -> Indices:
        """Adds the sampler's plans for these rows, and returns the rows that it leaves."""
        if not len(order):
            return order
        stream, sampler = self.stream, self.stream.config.sampler
        pool = Pool(
            context,
            self.rows.block,
            order,
            self._facts(context),
            rng=self._rng,
            last=last,
            shuffled=stream.config.shuffle,
            live=stream.traits.live,
            world_size=self._open_pool.world_size,
            offsets=self._packed.take(order),
            draws=self._open_pool.draws,
        )
        details: list[Any] = []  # One flat list, for the reason that `PlanTable` gives.
        if not hasattr(plans := sampler.plans(pool), "__aiter__"):
            getattr(plans, "close", bool)()  # Or Python would also warn of a coroutine that was never awaited.
            raise TypeError(f"{type(sampler).__name__}.plans must be an `async def` that yields each Plan")
        async with aclosing(plans):
            async for plan in plans:
                if not isinstance(plan, Plan):
                    raise TypeError(f"{type(sampler).__name__}.plans must yield Plan objects, such as Plan([0, 1, 2])")
                if len(plan.rows):
                    # The rows are copied, since the sampler may fill the same array or list again.
                    details += np.array(plan.rows), plan.size, plan.repeated, plan.packing, bool(plan.drop)
                    if not len(details) % (_PLANS_BETWEEN_PAUSES * _DETAILS_OF_A_PLAN):
                        await asyncio.sleep(0)
        if not details:
            return order
        if len(order) < _FEWEST_ROWS_FOR_A_THREAD:
            return self._add_plans(details, order)
        return await pool.run(self._add_plans, details, order)

    def _facts(self, context: PassContext) -> PoolFacts:
        stream, (_, epoch, *_) = self.stream, self._open_pool.seed

        async def after_maps(block: Block) -> Block:
            for mapper in stream.put_off_maps:
                block, _, _ = await mapper.apply(context, epoch, block)
            return block

        def compare(topic: str, value: Any, judge: Judge) -> None:
            if context.compare:
                context.compare(topic, epoch, value, judge)

        return PoolFacts(
            describe=stream.describe,
            rules=stream.rules,
            costly_to_reload=self.has_mapped_text and stream.shuffles_pools,
            drawn_ahead=stream.drawn_ahead,
            sliced_sources=[index for index, reader in enumerate(stream.readers) if reader.traits.sliced],
            after_maps=after_maps if stream.put_off_maps else None,
            seconds=partial(stream.seconds, context),
            padding=stream.config.collator.padding if stream.rules.budgets_padding else None,
            measured=self.measured,
            notes=stream.notes,
            compare=compare,
        )

    def rows_for_late_maps(self, number: int) -> Block:
        """A plan's rows, with origins that tell each from the times that the pool's plans have had it before."""
        return replace(self.rows.block.take(self.plans.rows_of(number)), origin=self.late_origin(number))

    def late_origin(self, number: int) -> Indices:
        """The origins of `rows_for_late_maps`."""
        origin = self.rows.block.origin.take(self.plans.rows_of(number), axis=0)
        if self.stream.rules.seeds_repeats:
            # Ranks that draw from the same rows must differ too.
            rank = self._open_pool.seed[2] if self.stream.balances else 0
            repeats = self._times_before[self.plans.starts[number] :][: len(origin)]
            origin[:, LAP] += REPEAT * (repeats * self._open_pool.world_size + rank)
        return origin

    def planned_again(self, numbers: list[int]) -> Array:
        """For each row of these plans, whether the sampler has planned it before, to fill a batch or as a draw."""
        plans = self.plans.select(numbers)
        if not any(plans.repeated):
            return np.zeros(plans.counts.sum(), bool)
        return self._times_before[ranges(plans.starts, plans.counts)] > 0

    @cached_property
    def _times_before(self) -> Indices:
        return times_before(self.plans.rows)

    def _add_plans(self, details: list[Any], order: Indices) -> Indices:
        """Checks the plans and enters them in `plans`. Returns the rows that are in none, or not packed to the end."""
        plan_rows, sizes, repeated, packings, drops = (
            details[field::_DETAILS_OF_A_PLAN] for field in range(_DETAILS_OF_A_PLAN)
        )
        rows = np.concatenate(plan_rows)
        if rows.dtype.kind not in "iu" or rows.ndim != 1 or rows.min() < 0 or rows.max() >= len(order):
            name = type(self.stream.config.sampler).__name__
            raise ValueError(f"{name} planned rows that are not among the pool's, which are 0 to {len(order) - 1}")
        left, rows = np.ones(len(order), bool), rows.astype(np.int64, copy=False)
        left[rows] = False
        counts = np.fromiter(map(len, plan_rows), np.int64, len(plan_rows))
        table = PlanTable(order.take(rows), counts.cumsum() - counts, counts, sizes, repeated, packings)
        kept = np.flatnonzero(np.logical_not(drops)).tolist()
        self.plans += table if len(kept) == len(table) else table.select(kept)
        self.dropped += int(counts[drops].sum())
        if any(packings):
            last_plan = np.zeros(len(order), np.int64)
            last_plan[rows] = np.repeat(np.arange(len(table)), counts)
            for number in kept:
                row, packing = plan_rows[number][-1], packings[number]
                if packing and packing.unfinished and last_plan[row] == number:
                    left[row], self._packed[order[row]] = True, packing.unfinished
        return order[left]

    def _finish(self, context: PassContext, left: Indices) -> None:
        """Sets aside the rows that wait, sorts and hashes the plans, and binds the rules of collation."""
        with context.counters.timed("pool"):
            if len(left):
                self.leftover = self.rows.left_to_wait(left, self._packed[left])
            if self.sorted_by_size:
                self.plans = self.plans.select(np.argsort(np.array(self.plans.sizes), kind="stable").tolist())
            for numbers in (self.plans.counts, self.plans.all_rows()):
                self._hash.update(_as_bytes(numbers))
            fills = self.stream.config.sampler.fills()
            self.ledger = Ledger.of_plans(self.rows, self.plans, left, self._packed[left], fills=fills)
            collator = self.stream.config.collator
            packed = collator.packed_fields(self.plans.packings)
            if len(self.rows) and not self.stream.late_maps:
                self.assemble = collator.bind(self.rows.block, self.stream.describe, self.layout, packed)


def _as_bytes(numbers: Indices) -> memoryview:
    """The same bytes on every machine."""
    return np.ascontiguousarray(numbers, "<i8").reshape(-1).data
