"""Counts a pass's batches by planning them, or estimates them by planning a part of the data."""

from collections import Counter
from contextlib import aclosing
from dataclasses import replace

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.restore import restore
from streamload.concurrency.context import PassContext
from streamload.data.order_rules import OrderRules
from streamload.distributed.ranks import RankInfo
from streamload.epoch.config import Config
from streamload.epoch.mixing import new_stream
from streamload.epoch.planning import PlannedPool
from streamload.epoch.pools import Epoch
from streamload.epoch.position import OpenPool, StreamCursor, WaitingRows, from_bits
from streamload.epoch.rows import PoolRows
from streamload.epoch.stream import RankStream, Read
from streamload.runtime.late_maps import keeps_a_row

_SAMPLED_SHARE = 0.06
_FEWEST_SAMPLED_ROWS, _FEWEST_SAMPLED_BATCHES = 500, 24
_MOST_SAMPLED_BYTES = 256_000_000
_SAMPLED_STRATA, _SAMPLED_BLOCK_BYTES = 64, 32_000
"""A sample of many small blocks from all over the data varies less than one of a few large ones."""


async def planned_batches(context: PassContext, stream: RankStream, start: Checkpoint, ranks: RankInfo) -> int:
    """The steps of the pass that begins at a checkpoint, with those before it. Equal steps take every rank's plans."""
    counts = []
    for rank in range(ranks.world_size) if ranks.equal_steps else [ranks.rank]:
        context.rank, context.world_size = rank, ranks.world_size

        def epochs(number: int) -> Epoch:
            return Epoch(number, stream, context, counted=False)

        position, _ = await restore(start, epochs, replace(ranks, rank=rank), equal_steps=False)
        counts.append(position.step)
        async with (
            aclosing(epochs(position.epoch)) as epoch,
            aclosing(epoch.pools(position, rank, ranks.world_size)) as pools,
        ):
            async for opened, pool in pools:
                plans = from_bits(opened.open_pools[0].undelivered).tolist()
                counts[-1] += len(plans) if ranks.equal_steps else await _batches(context, epoch.number, pool, plans)
    return min(counts) if ranks.uneven == "drop" else max(counts)


async def _batches(context: PassContext, epoch: int, pool: PlannedPool, plans: list[int]) -> int:
    """How many of the plans give a batch, where one that late maps have emptied is left out."""
    if all(each.keeps_rows for each in pool.stream.late_maps):
        return len(plans)
    kept = (keeps_a_row(context, epoch, pool, plan) for plan in plans)
    return sum(await context.tasks.gather(kept, context.workers.count + 1))


async def estimated_batches(context: PassContext, config: Config, rules: OrderRules, ranks: RankInfo) -> float | None:
    """About how many batches all ranks have together. It is None where the data is too small to be worth a guess.

    It depends on neither the rank nor the epoch, so that all ranks make the same schedule of it.
    """
    size = _SAMPLED_BLOCK_BYTES
    rules = replace(
        rules, strata=_SAMPLED_STRATA, largest_block=size, largest_mapped_block=size, largest_json_block=size
    )
    stream = new_stream(replace(config, shuffle=True), rules)
    try:
        return await _estimate(context, stream, ranks)
    finally:
        stream.close()


async def _estimate(context: PassContext, stream: RankStream, ranks: RankInfo) -> float | None:
    config, start = stream.config, await stream.start(context, 0, 0, 1)
    rows: Counter[int] = Counter()
    unplanned: list[Read] = []
    batches, pools, size, wanted = 0.0, 0, 0.0, _SAMPLED_SHARE

    async def plan() -> float:
        open_pool = OpenPool(WaitingRows(), start, len(unplanned), True, (config.seed, 0, 0, 0, pools), 1, (), None)
        pool = await PlannedPool.plan(stream, context, open_pool, PoolRows.empty(), list(unplanned))
        count = len(pool.plans) if ranks.equal_steps else await _batches(context, 0, pool, list(range(len(pool.plans))))
        # On average a pool's last batch is half full, and is either given or dropped.
        return count + (0.5 if getattr(config.sampler, "last_batch", None) == "drop" else -0.5 if count else 0)

    async with aclosing(stream.reads(context, 0, start, counted=False)) as reads:
        async for read in reads:
            unplanned.append(read)
            for each in read.rows:
                rows[each.source] += len(each)
                size += each.row_bytes * len(each)
            if read.cursor.exhausted or (share := await _share_given(context, stream, read.cursor, rows)) is None:
                return None
            if size >= config.pool_bytes * (pools + 1):
                batches, pools = batches + await plan(), pools + 1
                unplanned.clear()
            large = size >= _MOST_SAMPLED_BYTES
            if share and (large or (share >= wanted and rows.total() >= _FEWEST_SAMPLED_ROWS)):
                if (total := batches + await plan()) >= _FEWEST_SAMPLED_BATCHES or (large and total):
                    return total / share
                wanted = share * 1.5
    return None


async def _share_given(
    context: PassContext, stream: RankStream, cursor: StreamCursor, rows: Counter[int]
) -> float | None:
    """The share of the epoch that so many rows of each source are. A mix has read more rows than it has given."""
    shares = await stream.shares_read(context, 0, cursor)
    for source, progress in enumerate(cursor.shares):
        pending = sum(bits.bit_count() for _, bits in progress.pending)
        if pending and (share := shares[source]):
            shares[source] = share * rows[source] / (rows[source] + pending)
    return stream.share_of(shares)
