"""Finds the rows that a former loader had read and not delivered."""

from contextlib import aclosing

import numpy as np

from streamload.checkpoint.adapt.report import Report
from streamload.epoch.closing import closed, unfinished_pools
from streamload.epoch.pools import Epoch
from streamload.epoch.position import BLOCK, INDEX, PACKED, OpenPool, Position, WaitingRows
from streamload.errors import FieldError, ReplayError

_POOLS_COME_AGAIN = (
    "the half-used pools cannot be made again, and the state does not tell which of their samples were delivered, so "
    "those come again. None is lost."
)


async def close_pools(
    positions: dict[int, Position], epoch: Epoch, report: Report, *, replayed_ranks: list[int]
) -> dict[int, Position]:
    """The positions with the undelivered rows of their pools among the waiting ones.

    The pools of `replayed_ranks` are made again where the state has no exact ledger for them.
    """
    result, passed_over = {}, set[object]()
    for rank, position in positions.items():
        pools = []
        for pool in unfinished_pools(position):
            if not (pool.ledger and pool.ledger.is_exact_for(pool)) and rank in replayed_ranks:
                pool = await _with_new_ledger(pool, epoch)
            if not (pool.ledger and pool.ledger.is_exact_for(pool)):
                report.add_cost(_POOLS_COME_AGAIN)
            passed_over |= _later_pieces(pool)
            pools.append(pool)
        result[rank] = closed(position._replace(open_pools=tuple(pools)))
    if passed_over.difference(*(_pieces(each.waiting) for each in result.values())):
        report.add_cost("a few samples were packed out of order on several ranks, so parts of them come again.")
    return result


async def _with_new_ledger(pool: OpenPool, epoch: Epoch) -> OpenPool:
    try:
        async with aclosing(epoch):
            return pool._replace(ledger=(await epoch.replay(pool)).ledger)
    except (ReplayError, FieldError):
        return pool


def _later_pieces(pool: OpenPool) -> set[object]:
    """The pieces of split rows that this rank does not owe, although it owes the piece before."""
    if not pool.ledger:
        return set()
    rows, owed = pool.ledger.entries.rows, pool.ledger.undelivered(pool)
    same_row = (np.diff(rows.table[:, [BLOCK, INDEX]], axis=0) == 0).all(axis=1)
    return _pieces(rows.take(np.flatnonzero(same_row & owed[:-1] & ~owed[1:]) + 1))


def _pieces(rows: WaitingRows) -> set[object]:
    rows = rows.take(rows.table[:, PACKED] > 0)
    return set(zip(rows.names(), rows.table[:, PACKED].tolist(), strict=True))
