"""Runs the maps and filters with `late=True` on the rows of one planned batch."""

from contextlib import aclosing
from typing import NamedTuple

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.block import SOURCE, Block, join
from streamload.data.groups import Group
from streamload.engine.planning import PlannedPool
from streamload.engine.stream import RankStream
from streamload.errors import StreamloadError
from streamload.runtime.decode_checks import (
    check_fields,
    check_rates,
    check_skipped,
    pair_masks,
    refuse_if_all_was_skipped,
)
from streamload.runtime.schedule import Schedule, Scheduled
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


async def map_late(context: PassContext, stream: RankStream, schedule: Schedule, due: Scheduled) -> Mapped | None:
    """The mapped rows of a single scheduled plan, or None if no row is left.

    Where the step is counted on, another plan stands in for one that lost all its rows: the pool's next that keeps a
    row, or else the epoch's first.
    """
    (number,), epoch = due.plans, due.position.epoch
    if len(block := await _map_plan(context, stream, epoch, due.pool, number, counted=not due.repeats)):
        return Mapped(block, due.pool, number, stands_in=False)
    if not _needs_stand_ins(context, stream, schedule):
        return None

    async def stand_in(pool: PlannedPool, numbers: list[int]) -> Mapped | None:
        for other in numbers:
            if len(block := await _map_plan(context, stream, epoch, pool, other, counted=False)):
                return Mapped(block, pool, other, stands_in=True)
        return None

    if found := await stand_in(due.pool, [*range(number + 1, len(due.pool.plans)), *range(number)]):
        return found
    async with aclosing(schedule.repeats.pools(epoch)) as pools:
        async for _, pool in pools:
            if found := await stand_in(pool, list(range(len(pool.plans)))):
                return found
    refuse_if_all_was_skipped(context, stream)
    raise StreamloadError("a late map or filter leaves no sample of all that can be read, so this step has no batch")


def _needs_stand_ins(context: PassContext, stream: RankStream, schedule: Schedule) -> bool:
    # A source that is read once may have no other batch to give, and a single rank can do without the step.
    return schedule.needs_every_step and not (
        stream.traits.once and context.world_size == 1 and stream.rules.repeats_widely
    )


async def gives_a_batch(context: PassContext, schedule: Schedule, due: Scheduled) -> bool:
    """Whether `map_late` would give rows. It runs only those late maps that could decide otherwise."""
    (number,), stream = due.plans, due.pool.stream
    return _needs_stand_ins(context, stream, schedule) or await keeps_a_row(
        context, due.position.epoch, due.pool, number
    )


async def _map_plan(
    context: PassContext, stream: RankStream, epoch: int, pool: PlannedPool, number: int, *, counted: bool
) -> Block:
    rows = pool.rows_for_late_maps(number)
    mapped = await map_rows(context, stream, epoch, rows, counted=counted, pool=pool)
    if len(rows) == len(mapped) == 1 and rows.samples and mapped.samples:  # It may be a batch sampler's batch.
        (before,), (after,) = rows.samples, mapped.samples
        if isinstance(before, Group) and isinstance(after, list) and len(before) == len(after):
            mapped.samples = [Group(after, before.origin)]
    return mapped


async def keeps_a_row(context: PassContext, epoch: int, pool: PlannedPool, number: int) -> bool:
    """Whether a plan gives a batch. It runs no late map after the last that can leave rows out."""
    rows = pool.rows_for_late_maps(number)
    return bool(len(await map_rows(context, pool.stream, epoch, rows, counted=False, only_to_count=True, pool=pool)))


async def map_rows(
    context: PassContext,
    stream: RankStream,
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
        block = rows.take(np.flatnonzero(sources == source)) if len(stream.chains) > 1 else rows
        mappers = list(stream.chains[source].late_mappers)
        pair_masks(mappers)
        batches.append(DecodeBatch())
        while only_to_count and mappers and mappers[-1].transform.keeps_rows:
            mappers.pop()
        for place, mapper in enumerate(mappers):
            if isinstance(mapper, DecodeRunner):
                await check_fields(context, stream, epoch, mapper, block, pool.rows.block if pool else rows)
                block, skipped, filtered = await mapper.apply(context, epoch, block, batches[-1])
            else:
                block, skipped, filtered = await mapper.apply(context, epoch, block)
            if counted:
                context.counters.skip(skipped)
                context.counters.add("filtered", filtered)
            if isinstance(mapper, DecodeRunner):
                await check_skipped(context, stream, epoch, mapper, source, place)
        blocks.append(block)
    if any(batch.rates for batch in batches):
        check_rates(context, batches, is_batch=pool is not None)
    joined = join(blocks)
    order_is_known = len(blocks) > 1 and len(joined) == len(rows)
    return joined.take(np.argsort(np.argsort(sources, kind="stable"))) if order_is_known else joined
