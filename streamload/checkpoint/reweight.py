"""Lets a restored mix go on with other weights than it was saved with."""

from collections.abc import Callable
from contextlib import aclosing

import numpy as np

from streamload.epoch.mixing import merge_pending
from streamload.epoch.pools import Epoch
from streamload.epoch.position import BLOCK, INDEX, PACKED, MixProgress, Position, WaitingRows, from_bits, to_bits
from streamload.epoch.stream import RankStream

_DELIVERED = np.iinfo(np.int64).max


def has_other_weights(position: Position, stream: RankStream) -> bool:
    """Whether the position is in a mix whose weights are not those of the stream."""
    saved, current = position.cursor.shares, stream.config.data.branches
    return bool(saved) and not np.allclose([s.weight for s in saved], [c.weight for c in current], rtol=1e-12, atol=0)


async def reweight(position: Position, epochs: Callable[[int], Epoch]) -> Position:
    """Closes the open pools, which the old weights filled, and gives their undelivered rows back to their sources."""
    async with aclosing(epochs(position.epoch)) as epoch:
        unused = await _undelivered_rows(position, epoch)
    pending, partly_packed = [list(share.pending) for share in position.cursor.shares], [WaitingRows().table]
    for source, address in dict.fromkeys(unused.blocks):
        numbers = [number for number, block in enumerate(unused.blocks) if block == (source, address)]
        rows = unused.table[np.isin(unused.table[:, BLOCK], numbers)]
        # A row that was split over several pools is listed in each. It goes on from the earliest cut.
        rows = rows[np.argsort(rows[:, PACKED], kind="stable")]
        rows = rows[np.unique(rows[:, INDEX], return_index=True)[1]]
        if (whole := rows[:, PACKED] == 0).any():
            pending[source].append((address, to_bits(rows[whole, INDEX])))
        partly_packed.append(rows[~whole])
    table = np.concatenate(partly_packed)
    used, table[:, BLOCK] = np.unique(table[:, BLOCK], return_inverse=True)
    branches = zip(epoch.stream.config.data.branches, pending, strict=True)
    shares = tuple(MixProgress(branch.weight, 0, merge_pending(blocks)) for branch, blocks in branches)
    return position._replace(
        cursor=position.cursor._replace(shares=shares, exhausted=False),
        open_pools=(),
        waiting=WaitingRows(tuple(unused.blocks[number] for number in used), table),
        reshards=position.reshards + 1,
        later_epochs=tuple([await reweight(each, epochs) for each in position.later_epochs]),
    )


async def _undelivered_rows(position: Position, epoch: Epoch) -> WaitingRows:
    """The addresses of all rows that were read but not delivered, with how much of each was packed and delivered."""
    unused, fills = position.waiting, epoch.stream.config.sampler.fills()
    for saved in (each for each in position.open_pools if not each.borrowed):
        pool = await epoch.replay(saved)
        packed = np.full(len(pool.rows), _DELIVERED)
        for plan in from_bits(saved.undelivered).tolist():
            rows, packing = pool.plans.rows_of(plan), pool.plans.packings[plan]
            # Rows that fill a batch come last in it, and were delivered before.
            count = len(rows) - (pool.plans.repeated[plan] if fills else 0)
            np.minimum.at(packed, rows[:count], packing.starts[:count] if packing else 0)
        rows = np.flatnonzero(packed != _DELIVERED)
        unused = unused.followed_by(pool.rows.addresses(rows, packed[rows]))
        if saved.leftover:
            unused = unused.followed_by(pool.leftover.waiting_addresses)
    return unused
