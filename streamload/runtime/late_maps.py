"""Runs the maps and filters with `late=True` on the rows of one planned batch."""

from contextlib import aclosing

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.block import SOURCE, Block, join
from streamload.epoch.planning import PlannedPool
from streamload.epoch.stream import RankStream
from streamload.errors import ShardError, StreamloadError
from streamload.runtime.schedule import Schedule, Scheduled
from streamload.samplers.plan import PlanTable
from streamload.transforms.decode import DecodeRunner


async def map_late(
    context: PassContext, stream: RankStream, schedule: Schedule, due: Scheduled
) -> tuple[Block, PlanTable]:
    """The mapped rows of a single scheduled plan, with a plan for them. There is none if no row is left.

    Where the step is counted on, another plan stands in for one that lost all its rows: the pool's next that keeps a
    row, or else the epoch's first.
    """
    (number,), epoch = due.plans, due.position.epoch
    if len(block := await _map_plan(context, stream, epoch, due.pool, number, counted=not due.repeats)):
        return block, PlanTable.one_batch(len(block), min(len(block), due.pool.plans.repeated[number]))
    # A source that is read once may have no other batch to give, and a single rank can do without the step.
    if not schedule.needs_every_step or (
        stream.traits.once and context.world_size == 1 and stream.rules.repeats_widely
    ):
        return block, PlanTable.empty()

    async def stand_in(pool: PlannedPool, numbers: list[int]) -> tuple[Block, PlanTable] | None:
        for other in numbers:
            if len(block := await _map_plan(context, stream, epoch, pool, other, counted=False)):
                return block, PlanTable.one_batch(len(block), repeated=len(block))
        return None

    if found := await stand_in(due.pool, [*range(number + 1, len(due.pool.plans)), *range(number)]):
        return found
    async with aclosing(schedule.repeats.pools(epoch)) as pools:
        async for _, pool in pools:
            if found := await stand_in(pool, list(range(len(pool.plans)))):
                return found
    refuse_if_all_was_skipped(context, stream)
    raise StreamloadError("a late map or filter leaves no sample of all that can be read, so this step has no batch")


def refuse_if_all_was_skipped(context: PassContext, stream: RankStream) -> None:
    """For a pass that has no batch to give: raises if that is because no file could be decoded."""
    for chain in stream.chains:
        for mapper in chain.late_mappers:
            if isinstance(mapper, DecodeRunner) and (message := mapper.watch(context).all_skipped()):
                raise ShardError(message)


async def _map_plan(
    context: PassContext, stream: RankStream, epoch: int, pool: PlannedPool, number: int, *, counted: bool
) -> Block:
    return await map_rows(context, stream, epoch, pool.rows_for_late_maps(number), counted=counted)


async def keeps_a_row(context: PassContext, epoch: int, pool: PlannedPool, number: int) -> bool:
    """Whether a plan gives a batch. It runs no late map after the last that can leave rows out."""
    rows = pool.rows_for_late_maps(number)
    return bool(len(await map_rows(context, pool.stream, epoch, rows, counted=False, only_to_count=True)))


async def map_rows(
    context: PassContext, stream: RankStream, epoch: int, rows: Block, *, counted: bool, only_to_count: bool = False
) -> Block:
    """Runs the late maps. In a mix, each source has its own, so the rows are mapped source by source."""
    sources, blocks = rows.origin[:, SOURCE], []
    for source in np.unique(sources).tolist():
        block = rows.take(np.flatnonzero(sources == source)) if len(stream.chains) > 1 else rows
        mappers = list(stream.chains[source].late_mappers)
        while only_to_count and mappers and mappers[-1].transform.keeps_rows:
            mappers.pop()
        for mapper in mappers:
            block, skipped, filtered = await mapper.apply(context, epoch, block)
            if counted:
                context.counters.skip(skipped)
                context.counters.add("filtered", filtered)
        blocks.append(block)
    joined = join(blocks)
    order_is_known = len(blocks) > 1 and len(joined) == len(rows)
    return joined.take(np.argsort(np.argsort(sources, kind="stable"))) if order_is_known else joined
