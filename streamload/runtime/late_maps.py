"""Runs the maps and filters with `late=True` on the rows of one planned batch."""

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.block import SOURCE, Block, join
from streamload.epoch.stream import RankStream
from streamload.errors import StreamloadError
from streamload.runtime.schedule import Scheduled
from streamload.samplers.plan import PlanTable


async def map_late(
    context: PassContext, stream: RankStream, due: Scheduled, *, needs_every_step: bool
) -> tuple[Block, PlanTable]:
    """The mapped rows of a single scheduled plan, with a plan for them. There is none if no row is left.

    With `needs_every_step`, the pool's next plan that keeps a row stands in for one that lost them all.
    """
    plans, (number,) = due.pool.plans, due.plans
    if len(block := await _map_plan(context, stream, due, number, counted=True)):
        return block, PlanTable.one_batch(len(block), min(len(block), plans.repeated[number]))
    if not needs_every_step:
        return block, PlanTable.empty()
    for other in [*range(number + 1, len(plans)), *range(number)]:
        if len(block := await _map_plan(context, stream, due, other, counted=False)):
            return block, PlanTable.one_batch(len(block), repeated=len(block))
    raise StreamloadError("a late map or filter left no sample of a whole pool, so this step has no batch")


async def _map_plan(context: PassContext, stream: RankStream, due: Scheduled, number: int, *, counted: bool) -> Block:
    """In a mix, each source has its own maps, so the rows are mapped source by source."""
    whole, rows = due.pool.rows.block, due.pool.plans.rows_of(number)
    sources, blocks = whole.origin[rows, SOURCE], []
    for source in np.unique(sources).tolist():
        block = whole.take(rows[sources == source])
        for mapper in stream.chains[source].late_mappers:
            block, skipped, filtered = await mapper.apply(context, due.position.epoch, block)
            if counted:
                context.counters.skip(skipped)
                context.counters.add("filtered", filtered)
        blocks.append(block)
    joined = join(blocks)
    order_is_known = len(blocks) > 1 and len(joined) == len(rows)
    return joined.take(np.argsort(np.argsort(sources, kind="stable"))) if order_is_known else joined
