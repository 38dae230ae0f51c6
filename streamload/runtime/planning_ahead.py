"""Counts a pass's batches by planning them."""

from contextlib import aclosing
from dataclasses import replace

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.restore import restore
from streamload.concurrency.context import PassContext
from streamload.distributed.ranks import RankInfo
from streamload.engine.planning import PlannedPool
from streamload.engine.pools import Epoch
from streamload.engine.position import from_bits
from streamload.engine.stream import RankStream
from streamload.runtime.late_maps import keeps_a_row


async def planned_batches(context: PassContext, stream: RankStream, start: Checkpoint, ranks: RankInfo) -> int:
    """The steps of the pass that begins at a checkpoint, with those before it. Equal steps take every rank's plans."""
    counts = []
    for rank in range(ranks.world_size) if ranks.equal_steps else [ranks.rank]:
        context.rank, context.world_size = rank, ranks.world_size

        def epochs(number: int) -> Epoch:
            return Epoch(number, stream, context, counted=False, lenient=start.lenient)

        position, _ = await restore(start, epochs, replace(ranks, rank=rank), equal_steps=False)
        counts.append(position.step)
        async with (
            aclosing(epochs(position.epoch)) as epoch,
            aclosing(epoch.pools(position, rank, ranks.world_size)) as pools,
        ):
            async for opened, pool in pools:
                plans = from_bits(opened.open_pools[0].undelivered).tolist()
                counts[-1] += (
                    len(plans) if ranks.equal_steps else await kept_batches(context, epoch.number, pool, plans)
                )
    return min(counts) if ranks.uneven == "drop" else max(counts)


async def kept_batches(context: PassContext, epoch: int, pool: PlannedPool, plans: list[int]) -> int:
    """How many of the plans give a batch, where one that late maps have emptied is left out."""
    if all(each.keeps_rows for each in pool.stream.late_maps):
        return len(plans)
    kept = (keeps_a_row(context, epoch, pool, plan) for plan in plans)
    return sum(await context.tasks.gather(kept, context.workers.count + 1))
