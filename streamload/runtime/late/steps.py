"""Runs the maps and filters with `late=True` on the rows of one planned batch."""

from typing import NamedTuple

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.block import SOURCE, Block, join
from streamload.data.groups import Group
from streamload.engine.planning import PlannedPool
from streamload.engine.setup import Setup
from streamload.runtime.late.decode_checks import (
    check_fields,
    check_rates,
    check_skipped,
    pair_masks,
)
from streamload.samplers.plan import PlanTable
from streamload.transforms.decode import DecodeBatch, DecodeRunner


class Mapped(NamedTuple):
    """What the late maps have made of one plan of a pool."""

    block: Block
    pool: PlannedPool
    number: int
    stands_in: bool

    def plans(self) -> PlanTable:
        """A plan for all the rows."""
        count = len(self.block)
        return PlanTable.one_batch(
            count, count if self.stands_in else min(count, self.pool.plans.repeated[self.number])
        )


async def map_plan(context: PassContext, pool: PlannedPool, number: int, *, counted: bool) -> Block:
    """What the late steps make of a plan's rows."""
    rows = pool.late_rows(number)
    mapped = await map_rows(context, pool.setup, pool.before.epoch, rows, counted=counted, pool=pool)
    if len(rows) == len(mapped) == 1 and rows.samples and mapped.samples:  # It may be a batch sampler's batch.
        (before,), (after,) = rows.samples, mapped.samples
        if isinstance(before, Group) and isinstance(after, list) and len(before) == len(after):
            mapped.samples = [Group(after, before.origin)]
    return mapped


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
