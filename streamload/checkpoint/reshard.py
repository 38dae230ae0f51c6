"""Shares out what the ranks of a checkpoint had left among another number of ranks."""

from collections.abc import Callable

import numpy as np

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.epoch.pools import Epoch
from streamload.epoch.position import OpenPool, Position, WaitingRows, to_bits


async def saved_position(checkpoint: Checkpoint, epochs: Callable[[int], Epoch], rank: int) -> tuple[Position, int]:
    """The position and step of one of the checkpoint's ranks, also if it had not begun the epoch or had finished it."""
    step, position = checkpoint.ranks[rank]
    if position:
        return position, step
    position = await epochs(checkpoint.epoch).start(rank, checkpoint.world_size)
    return finished(position) if step else position, 0


def finished(start: Position) -> Position:
    """The position of a rank that has had all of its share, from the one at its start."""
    sources = tuple(cursor._replace(spans=(), stripes=()) for cursor in start.cursor.sources)
    return start._replace(cursor=start.cursor._replace(sources=sources, ended=True), draws=start.draws and 0)


async def positions_by_epoch(checkpoint: Checkpoint, epochs: Callable[[int], Epoch]) -> dict[int, dict[int, Position]]:
    """Each known rank's position, at its step, in each epoch that some rank has begun and not all have finished.

    There are several such epochs only with `steps=`. A rank is left out of those that it has finished.
    """
    begun: dict[int, dict[int, Position]] = {}
    for rank in sorted(checkpoint.ranks):
        position, step = await saved_position(checkpoint, epochs, rank)
        begun[rank] = {each.epoch: each for each in (position.at(step), *position.later_epochs)}
    return {
        number: {
            rank: own.get(number) or await epochs(number).start(rank, checkpoint.world_size)
            for rank, own in begun.items()
            if number >= min(own)
        }
        for number in range(min(map(min, begun.values())), max(map(max, begun.values())) + 1)
    }


async def reshard(checkpoint: Checkpoint, epochs: Callable[[int], Epoch], world_size: int) -> list[list[Position]]:
    """Every new rank's position in each epoch that an old rank had begun."""
    return [
        await _reshard_epoch(epochs(number), list(old.values()), checkpoint.step, world_size)
        for number, old in (await positions_by_epoch(checkpoint, epochs)).items()
    ]


async def _reshard_epoch(epoch: Epoch, old: list[Position], step: int, world_size: int) -> list[Position]:
    """Shares out the unread data, the undelivered batches, the waiting rows and the draws."""
    cursors = await epoch.stream.reshard(epoch.context, epoch.number, [each.cursor for each in old], world_size)
    pools = [pool for each in old for pool in each.open_pools if not pool.borrowed]
    own_pools = _share_batches([pool for pool in pools if pool.undelivered or pool.leftover], world_size)
    waiting = [WaitingRows()] * world_size
    for index, rows in enumerate(each.waiting for each in old if len(each.waiting.table)):
        waiting[index % world_size] = waiting[index % world_size].followed_by(rows)
    draws = None if old[0].draws is None else sum(each.draws or 0 for each in old)
    with_data = [rank for rank in range(world_size) if not cursors[rank].exhausted] or [0]
    own_draws = {rank: epoch.share_of_draws(draws, index, len(with_data)) for index, rank in enumerate(with_data)}
    common = Position(
        epoch.number,
        step,
        cursors[0],
        pools_made=max(each.pools_made for each in old),
        reshards=1 + max(each.reshards for each in old),
        layout=max((each.layout for each in old), key=len),
    )
    return [
        common._replace(
            cursor=cursors[rank],
            open_pools=tuple(own_pools[rank]),
            waiting=waiting[rank],
            draws=own_draws.get(rank, draws and 0),
        )
        for rank in range(world_size)
    ]


def _share_batches(pools: list[OpenPool], world_size: int) -> list[list[OpenPool]]:
    """Gives each rank an equal number of batches, of all sizes, from as few pools as can be."""
    total, before = sum(pool.undelivered.bit_count() for pool in pools), 0
    shares: list[list[OpenPool]] = [[] for _ in range(world_size)]
    for pool in pools:
        plans = np.array(pool.delivery_order(0), np.int64)
        owners = (before + np.arange(len(plans))) * world_size // max(1, total)
        ranks = np.unique(owners).tolist() or [min(world_size - 1, before * world_size // max(1, total))]
        for rank in ranks:  # The last of the ranks that replay a pool takes the rows that it leaves.
            leftover = pool.leftover if rank == ranks[-1] else 0
            shares[rank].append(pool._replace(undelivered=to_bits(plans[owners == rank]), leftover=leftover))
        before += len(plans)
    return shares
