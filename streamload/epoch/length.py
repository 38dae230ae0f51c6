"""Counts an epoch's batches without reading its rows, where that can be done."""

from collections.abc import Sequence

from streamload.distributed.ranks import RankInfo
from streamload.epoch.pools import Epoch
from streamload.epoch.position import Position
from streamload.epoch.stream import RankStream


def may_be_counted(stream: RankStream) -> bool:
    """Whether the number of batches follows from the number of stored rows."""
    return stream.traits.seekable and stream.keeps_rows() and stream.config.sampler.count(0) is not None


async def count_batches(epoch: Epoch, position: Position, *, cheaply: bool) -> int | None:
    """How many batches of its own a rank has left. Unless `cheaply`, it may open many shards to find out."""
    stream, sampler = epoch.stream, epoch.stream.config.sampler
    if sampler.count(0) is None:
        return None
    stored = None
    if position.draws != 0 and stream.keeps_rows():
        cursor = position.cursor.sources[0]
        stored = await stream.readers[0].remaining_rows(epoch.context, epoch.number, cursor, cheaply=cheaply)
    if position.draws is not None:
        if position.draws and not stored:  # Without rows, a rank cannot make its draws.
            return None
        rows = position.draws
    elif stored is None:
        return None
    else:
        rows = stored + position.rows_before_cursor
    return (sampler.count(rows) or 0) + sum(pool.undelivered.bit_count() for pool in position.open_pools)


async def count_steps(
    epoch: Epoch, ranks: RankInfo, positions: Sequence[Position] | None = None, *, cheaply: bool
) -> int | None:
    """The steps that all ranks take under "fill" or "drop", from their positions or else from the epoch's start."""
    if epoch.stream.traits.sharded and ranks.world_size > 1:
        return None
    counts = []
    for rank in range(ranks.world_size):
        position = positions[rank] if positions else await epoch.start(rank, ranks.world_size)
        if (count := await count_batches(epoch, position, cheaply=cheaply)) is None:
            return None
        counts.append(count)
    return min(counts) if ranks.uneven == "drop" else max(counts)
