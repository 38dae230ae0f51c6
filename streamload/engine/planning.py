"""Runs the sampler on one pool."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from functools import cached_property, partial
from typing import Any

import numpy as np
import xxhash

from streamload.collate.collate import Assembler
from streamload.concurrency.context import Judge, PassContext
from streamload.data.block import LAP, REPEAT, ROW, SOURCE, Block, join, times_before
from streamload.data.columns import Array, Indices, ranges
from streamload.data.measure import By
from streamload.engine.budget import shuffles_pools
from streamload.engine.census import GOLDEN_RATIO
from streamload.engine.feeds import Taken
from streamload.engine.ledger import Ledger, OpenPool
from streamload.engine.remainder import Remainder, Waiting
from streamload.engine.setup import Setup
from streamload.kernels.spans import compact
from streamload.samplers.gathered import GatheredPlans
from streamload.samplers.plan import PlanTable
from streamload.samplers.sampler import ExtraRows, Pool, PoolFacts
from streamload.sources.ranges import OFFSET, HalfUsed, Range
from streamload.transforms.source_rows import SourceRows, plain_keys

PLANNER = 4
"""The version of all that decides which batches a remainder gives. Raise it with any change to that."""

_MOST_POOLS_WAITED = 8
_FEWEST_ROWS_FOR_A_THREAD = 4096
_PLANS_BETWEEN_PAUSES = 1024


class PlannedPool:
    """A pool's rows, with the sampler's plans for them in the order of delivery.

    Args:
        before: The remainder at which it begins.
        waited: The rows of that remainder's waiting samples.
        taken: The new rows. The list is emptied, so that their blocks can go.
        extra: Rows that the sampler may draw too. They are no part of the remainder.
    """

    def __init__(
        self,
        setup: Setup,
        before: Remainder,
        waited: list[SourceRows],
        taken: Taken,
        rank: int,
        world_size: int,
        extra: ExtraRows | None = None,
    ) -> None:
        self.setup, self.before, self._rank, self._world_size = setup, before, rank, world_size
        self._rng = np.random.default_rng([setup.config.seed, before.epoch, rank, before.step, before.pools])
        parts = [*waited, *taken.rows]
        taken.rows.clear()
        self.block = join([rows.block for rows in parts] + ([extra.block] if extra else []))
        self._extra = extra and extra._replace(block=_NO_VALUES)
        self._stops = np.cumsum([0, *map(len, parts)])
        self.tokens = _joined([rows.tokens for rows in parts])
        """In a mix by tokens, those of each row."""
        self._offsets = np.zeros(len(self.block), np.int64)
        """How much of each row is packed: before the pool, and once it is planned, after it."""
        for rows, start in zip(parts, self._stops.tolist(), strict=False):
            if rows.own_keys is not None:
                self._offsets[start : start + len(rows)] = rows.own_keys[:, OFFSET]
            rows.block = _NO_VALUES
        self._parts = parts
        self._shuffled = shuffles_pools(setup, before)
        self._order = self._first_order(taken.order)
        self._left, self.holds_rows = self._order[:0], False

        self.nbytes = self.block.spanned_bytes
        """About what the rows of all its batches take, before padding and widening."""
        self.plans = PlanTable.empty()
        self.dropped = self.emptied = 0
        """The rows that the sampler has dropped, and those of the plans that late steps would leave nothing of."""
        self.measured: list[By] = []
        """What the sampler has taken lengths of."""
        self.assemble: Assembler | None = None
        """Makes its batches. It is None where late steps must run first."""
        self.leftover: list[SourceRows] = []
        """The rows that wait for the next pool."""
        self.open = OpenPool(before, before)

    def _first_order(self, interleaved: Indices | None) -> Indices:
        """The order in which the sampler sees the rows. Those that have waited come first."""
        order, start = np.arange(self._stops[-1]), len(self.before.waiting.order)
        order[:start] = self.before.waiting.order
        if interleaved is not None and not self._shuffled:
            order[start:] = start + interleaved
        elif self._shuffled:
            self._rng.shuffle(new := order[start:])
            if any(rows.range.lap for rows in self._parts):  # Each source's rows still come lap by lap.
                sources, laps = self.block.origin[new, SOURCE], self.block.origin[new, LAP] % REPEAT
                new[np.argsort(sources, kind="stable")] = new[np.lexsort((laps, sources))]
        return order

    async def plan(self, context: PassContext, *, last: bool, draws: int | None) -> None:
        """Asks the sampler. Of the rows that it leaves, those that have waited too long are shown to it again."""
        order, self._order = self._order, self._left
        left = await self._sample(context, order, last, draws)
        if last or (draws and not self.holds_rows):
            self.dropped, left = self.dropped + len(left), left[:0]
        elif len(left) and not self.holds_rows and (due := self._overdue(left)).any():
            unplanned = await self._sample(context, left[due], True, draws)
            self.dropped, left = self.dropped + len(unplanned), left[~due]
        self._left = left
        if len(self.plans) and None not in self.plans.sizes:
            self.plans = self.plans.select(self._by_size())

    def _by_size(self) -> list[int]:
        """An order in which all ranks take about the same quantile of their sizes at each step, and those vary."""
        by_size, step = np.argsort(np.array(self.plans.sizes), kind="stable").tolist(), self.before.step
        phase = np.random.default_rng([self.setup.config.seed, self.before.epoch]).random()
        quantiles = (phase + np.arange(step, step + len(by_size)) * GOLDEN_RATIO) % 1
        return list(map(by_size.pop, (quantiles * np.arange(len(by_size), 0, -1)).astype(np.int64).tolist()))

    def _ages(self, rows: Indices) -> Indices:
        """How many pools each of these rows has waited."""
        ages: Indices = np.append(self.before.waiting.ages, 0).take(rows, mode="clip")
        return ages

    def _overdue(self, rows: Indices) -> Array:
        """Which of the rows that the sampler has left, oldest first, must go into batches now."""
        traits, config = self.setup.traits, self.setup.config
        # A live source's pools are a few rows each, so their number says nothing. A flat file's rest needs another.
        due: Array = (self._ages(rows) >= _MOST_POOLS_WAITED) & (not traits.live and not traits.sliced)
        if len(rows) >= max(2, config.sampler.least_rows()):
            sizes = np.array([each.row_bytes for each in self._parts])[np.searchsorted(self._stops, rows, "right") - 1]
            due |= np.cumsum(sizes[::-1])[::-1] > config.pool_bytes
        return due

    def keep_first(self, count: int) -> None:
        """Leaves the rows of all later plans to wait for the next pool."""
        later, self.plans = self.plans.select(range(count, len(self.plans))), self.plans.select(range(count))
        rows = later.all_rows()
        if packing := later.segments():
            self._offsets[rows[::-1]] = packing.starts[::-1]
        rows = np.append(rows, self._left)
        self._left = rows[times_before(rows) == 0]

    def end_after(self, count: int, *, last: bool) -> None:
        """Like `keep_first`, where other weights follow. No row is then dropped for having come last."""
        self.keep_first(count)
        if last:
            unplanned = np.setdiff1d(np.arange(self._stops[-1]), self.plans.all_rows())
            self._left, self.dropped = np.append(self._left, unplanned), 0
        self._left = np.unique(self._left[self._left < self._stops[-1]])

    async def _sample(self, context: PassContext, order: Indices, last: bool, draws: int | None) -> Indices:
        """Adds the sampler's plans for these rows, and returns the rows that it leaves."""
        if not len(order):
            return order
        setup, sampler = self.setup, self.setup.config.sampler
        if self._extra:
            order = np.append(order, np.arange(self._stops[-1], len(self.block)))
        pool = Pool(
            context,
            self.block,
            order,
            self._facts(context),
            rng=self._rng,
            last=last,
            shuffled=setup.config.shuffle,
            live=setup.traits.live,
            world_size=self._world_size,
            offsets=self._offsets.take(order)
            if any(each.own_keys is not None for each in self._parts)
            else np.zeros(len(order), np.int64),
            draws=draws,
        )
        if not hasattr(plans := sampler._in_bulk(pool), "__aiter__"):
            getattr(plans, "close", bool)()  # Or Python would also warn of a coroutine that was never awaited.
            raise TypeError(f"{type(sampler).__name__}.plans must be an `async def` that yields each Plan")
        found = GatheredPlans(type(sampler).__name__)
        async with aclosing(plans):
            async for plan in plans:
                if not found.add(plan) % _PLANS_BETWEEN_PAUSES:
                    await asyncio.sleep(0)
        if len(order) < _FEWEST_ROWS_FOR_A_THREAD:
            left = self._add_plans(found, order)
        else:
            left = await pool.run(self._add_plans, found, order)
        if pool.facts.held:
            self.holds_rows, left = True, order[pool.facts.held[0]]
        return left.compress(left < self._stops[-1])

    def _facts(self, context: PassContext) -> PoolFacts:
        setup, epoch = self.setup, self.before.epoch

        async def after_maps(block: Block) -> Block:
            for mapper in setup.put_off_maps:
                block, _, _ = await mapper.apply(context, epoch, block)
            return block

        def compare(topic: str, value: Any, judge: Judge) -> None:
            if context.compare:
                context.compare(topic, epoch, value, judge)

        return PoolFacts(
            describe=setup.describe,
            costly_to_reload=self._shuffled and any(rows.row_text for rows in self._parts),
            drawn_ahead=setup.drawn_ahead,
            sliced_sources=[index for index, reader in enumerate(setup.readers) if reader.traits.sliced],
            after_maps=after_maps if setup.put_off_maps else None,
            seconds=partial(setup.seconds, context),
            padding=setup.config.collator.padding,
            measured=self.measured,
            notes=setup.notes,
            compare=compare,
            extra=self._extra,
            step=self.before.step,
            ages=np.append(self.before.waiting.ages, 0),
        )

    def _add_plans(self, found: GatheredPlans, order: Indices) -> Indices:
        """Enters the plans in `plans`. Returns the rows that are in none, or not packed to the end."""
        table, dropped, unfinished = found.table(len(order), like=self.plans)
        left = np.ones(len(order), bool)
        left[table.rows] = False
        if unfinished.any():  # A sample goes on if this was its last segment.
            ends, last = (table.starts + table.counts - 1)[unfinished > 0], np.zeros(len(order), np.int64)
            last[table.rows] = np.arange(len(table.rows))
            goes_on = (last[rows := table.rows[ends]] == ends) & ~np.isin(rows, dropped)
            left[rows[goes_on]], self._offsets[order[rows[goes_on]]] = True, unfinished[unfinished > 0][goes_on]
        left[dropped], table.rows = False, order.take(table.rows)
        self.plans, self.dropped = self.plans + table, self.dropped + len(dropped)
        return order[left]

    @property
    def has_waiting(self) -> bool:
        return bool(len(self._left))

    def finish(self, context: PassContext, after: Remainder, drawn: bool) -> None:
        """Sets aside the rows that wait, binds the rules of collation, and sets `open`. Call it in a worker thread.

        Args:
            after: What follows the pool, apart from what this method finds.
            drawn: What is left after any of its batches is a number of draws, and not certain rows.
        """
        with context.counters.timed("pool"):
            layout, collator, plans = dict(after.layout), self.setup.config.collator, self.plans
            if plans.packing:
                collator.check_packing(plans.packing.fields)
            can_bind = plans.packing or not self.setup.config.sampler.needs().packs or len(plans)
            if len(self.block) and can_bind and not self.setup.late_steps:
                self.assemble = collator.bind(self.block, self.setup.describe, layout, plans.packing)
            waiting = self._set_aside() if self.has_waiting else Waiting()
            after = after._replace(waiting=waiting, step=after.step + len(plans), layout=tuple(layout.items()))
            digest = xxhash.xxh3_64(ascii([(each.range[:4], each.fingerprint) for each in self._parts]).encode())
            for numbers in (self.block.origin[:, ROW], plans.counts, plans.starts, plans.rows):
                digest.update(np.ascontiguousarray(numbers, "<i8").data)
            blocks = [(each.source, each.range, each.own_keys, each.regrouped) for each in self._parts]
            costs = _joined([each.mix_costs for each in self._parts]) if self.setup.config.data.counts_tokens else None
            pays = self.setup.balances
            ledger = partial(_ledger, blocks, np.diff(self._stops), plans, self._left, costs, pays=pays, drawn=drawn)
            self.open = OpenPool(self.before, after, digest.hexdigest(), ledger, self.setup.traits.seekable)
            self._parts, self._offsets = [], self._left

    def _set_aside(self) -> Waiting:
        """Copies the rows that wait, so that this pool's memory can go."""
        rows = np.sort(self._left)
        bounds = np.searchsorted(rows, self._stops)
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            own = rows[bounds[number] : bounds[number + 1]]
            start, stop = self._stops[number : number + 2].tolist()
            self.leftover.append(
                self._parts[number].take(own - start, self.block.take(own).with_columns(compact), stop - start)
            )
            self.leftover[-1].keys[:, OFFSET] = self._offsets[own]
        blocks = tuple((each.source, each.half_used()) for each in self.leftover)
        return Waiting(blocks, np.searchsorted(rows, self._left), self._ages(rows) + 1)

    def late_rows(self, number: int) -> Block:
        """A plan's rows, with origins that tell each from the times that the pool's plans have had it before."""
        rows = self.plans.rows_of(number)
        if self.plans.packing:  # All segments of a sample must get the same result.
            return self.block.take(rows[times_before(rows) == 0])
        block = self.block.take(rows)
        # Ranks that draw from the same rows must differ too.
        repeats = self._times_before[self.plans.starts[number] :][: len(block)]
        block.origin[:, LAP] += REPEAT * (repeats * self._world_size + self._rank * self.setup.balances)
        return block

    def planned_again(self, plans: PlanTable) -> Array:
        """For each row of some plans, whether the sampler has planned it before, to fill a batch or as a draw."""
        if not any(plans.repeated):
            return np.zeros(plans.counts.sum(), bool)
        return self._times_before[ranges(plans.starts, plans.counts)] > 0

    @cached_property
    def _times_before(self) -> Indices:
        return times_before(self.plans.rows)


_NO_VALUES = join([])


def _joined(arrays: Sequence[Array | None]) -> Array | None:
    known = [each for each in arrays if each is not None]
    return np.concatenate(known) if known else None


def _ledger(
    blocks: list[tuple[int, Range, Indices | None, int]],
    counts: Indices,
    plans: PlanTable,
    waiting: Indices,
    costs: Indices | None,
    *,
    pays: bool,
    drawn: bool,
) -> Ledger:
    """With `pays`, each row has paid for one draw, so it leaves with that and not when it is drawn itself."""
    halves = tuple(
        (source, HalfUsed(own, plain_keys(np.arange(count)) if keys is None else keys, regrouped))
        for (source, own, keys, regrouped), count in zip(blocks, counts.tolist(), strict=True)
    )
    rows, numbers = plans.all_rows(), np.repeat(np.arange(len(plans)), plans.counts)
    batches, pieces = np.full(counts.sum(), -1), np.zeros((0, 3), np.int64)
    if pays:
        paying = np.delete(np.arange(len(batches)), waiting)[: len(rows)]
        rows, numbers = np.random.default_rng(len(rows)).permutation(paying), numbers[: len(paying)]
    elif packing := plans.segments():
        stops = packing.starts + packing.lengths
        reached = np.zeros(len(batches), np.int64)
        np.maximum.at(reached, rows, stops)
        reached[waiting] += 1
        is_piece = stops < reached[rows]
        pieces, rows, numbers = np.stack([rows, numbers, stops], 1)[is_piece], rows[~is_piece], numbers[~is_piece]
    batches[rows[::-1]] = numbers[::-1]  # A row that also fills a batch is finished when it first comes.
    batches[waiting] = len(plans)
    return Ledger(halves, batches, pieces, costs, plans.counts if drawn else None)
