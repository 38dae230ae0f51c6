"""Runs the maps and filters with `late=True` on the rows of one planned batch."""

from typing import Any, NamedTuple

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data import measure
from streamload.data.block import SOURCE, Block, Describe, join, places_among, places_of
from streamload.data.columns import Indices
from streamload.data.groups import Group
from streamload.engine.planning import PlannedPool
from streamload.engine.setup import Setup
from streamload.errors import FieldError
from streamload.runtime.late.decode_checks import (
    check_fields,
    check_rates,
    check_skipped,
    pair_masks,
)
from streamload.samplers.plan import Packing, PlanTable
from streamload.transforms.decode import DecodeBatch, DecodeRunner


class Mapped(NamedTuple):
    """What the late maps have made of one plan of a pool."""

    block: Block
    pool: PlannedPool
    number: int
    stands_in: bool

    def places(self) -> Indices:
        """For each row of the plan, its place in the block, or -1 if it was left out."""
        return places_of(self.block.origin, self.pool.block.origin[self.pool.plans.rows_of(self.number)])

    def plans(self) -> PlanTable:
        """A plan for all the rows. The segments of those that were left out are gone from its packing."""
        plans, count = PlanTable.one_batch(np.arange(len(self.block))), len(self.block)
        repeated = min(count, self.pool.plans.repeated[self.number])
        if packing := self.pool.plans.select([self.number]).segments():
            kept = np.flatnonzero((places := self.places()) >= 0)
            plans = PlanTable.one_batch(places[kept], packing.take(kept))
            plans, count = plans if len(kept) == len(places) else plans.closed_up(), int(plans.samples()[0])
            repeated = int((places[packing.begins][::-1][: self.pool.plans.repeated[self.number]] >= 0).sum())
        plans.repeated = [count if self.stands_in else repeated]
        return plans


async def map_plan(context: PassContext, pool: PlannedPool, number: int, *, counted: bool) -> Block:
    """What the late steps make of a plan's rows."""
    rows = pool.late_rows(number)
    mapped = await map_rows(context, pool.setup, pool.before.epoch, rows, counted=counted, pool=pool)
    if len(rows) == len(mapped) == 1 and rows.samples and mapped.samples:  # It may be a batch sampler's batch.
        (before,), (after,) = rows.samples, mapped.samples
        if isinstance(before, Group) and isinstance(after, list) and len(before) == len(after):
            mapped.samples = [Group(after, before.origin)]
    if (packing := pool.plans.packing) and len(mapped):
        await context.workers.run(_check_packed_fields, rows, mapped, packing, pool.setup.describe, urgent=True)
    return mapped


def _check_packed_fields(before: Block, after: Block, packing: Packing, describe: Describe) -> None:
    """Raises unless late steps have left each sample as long as it was when it was packed."""
    if (places := places_among(before.origin, after.origin)) is None:
        raise FieldError("a late batched map has changed the number of rows, which were packed already; run it early")

    def lengths(block: Block) -> list[Any]:
        if packing.members is None:
            return measure.aligned_lengths(block, packing.fields, describe).tolist()  # type: ignore[no-any-return]
        return [each.tolist() for each in measure.group_lengths(block, packing.fields, describe).views()]

    for row, (old, new) in enumerate(zip(lengths(before.take(places)), lengths(after), strict=True)):
        if old != new:
            raise FieldError(
                f"field {packing.fields[0]!r} of {describe(after.origin[row])} was packed with {old} steps, but has "
                f"{new} after a late map; give it its final length, with any tokens for images, before the late steps"
            )


async def keeps_a_row(context: PassContext, pool: PlannedPool, number: int) -> bool:
    """Whether a plan gives a batch. It runs no late step after the last that can leave rows out."""
    rows, epoch = pool.late_rows(number), pool.before.epoch
    return bool(len(await map_rows(context, pool.setup, epoch, rows, counted=False, only_to_count=True, pool=pool)))


async def kept_batches(context: PassContext, pool: PlannedPool, plans: range) -> int:
    """How many of the plans give a batch, where one that late steps have emptied is left out."""
    if all(each.keeps_rows for each in pool.setup.late_steps):
        return len(plans)
    return sum(
        await context.tasks.gather((keeps_a_row(context, pool, plan) for plan in plans), context.workers.count + 1)
    )


async def map_rows(
    context: PassContext,
    setup: Setup,
    epoch: int,
    rows: Block,
    *,
    counted: bool,
    only_to_count: bool = False,
    pool: PlannedPool | None = None,
) -> Block:
    """Runs the late maps. In a mix, each source has its own, so the rows are mapped source by source.

    With a `pool`, the rows are one of its batches.
    """
    sources, blocks, batches = rows.origin[:, SOURCE], [], []
    for source in np.unique(sources).tolist():
        block = rows.take(np.flatnonzero(sources == source)) if len(setup.chains) > 1 else rows
        mappers = list(setup.late_chains[source].steps)
        pair_masks(mappers)
        batches.append(DecodeBatch())
        while only_to_count and mappers and mappers[-1].transform.keeps_rows:
            mappers.pop()
        for place, mapper in enumerate(mappers):
            if isinstance(mapper, DecodeRunner):
                await check_fields(context, setup, epoch, mapper, block, pool.block if pool else rows)
                block, skipped, filtered = await mapper.apply(context, epoch, block, batches[-1])
            else:
                block, skipped, filtered = await mapper.apply(context, epoch, block)
            if counted:
                context.counters.skip(skipped)
                context.counters.add("filtered", filtered)
            if isinstance(mapper, DecodeRunner):
                await check_skipped(context, setup, epoch, mapper, source, place)
        blocks.append(block)
    if any(batch.rates for batch in batches):
        check_rates(context, batches, is_batch=pool is not None)
    joined = join(blocks)
    order_is_known = len(blocks) > 1 and len(joined) == len(rows)
    return joined.take(np.argsort(np.argsort(sources, kind="stable"))) if order_is_known else joined
