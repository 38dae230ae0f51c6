"""Closes a position's open pools, and returns their undelivered rows to its stream to be planned anew."""

from collections.abc import Sequence

import numpy as np

from streamload.epoch.position import (
    BLOCK,
    INDEX,
    PACKED,
    Bits,
    MixProgress,
    OpenPool,
    Position,
    StreamCursor,
    merged,
    to_bits,
)
from streamload.errors import StateError
from streamload.sources.cursor import Address


def unfinished_pools(position: Position) -> list[OpenPool]:
    """The open pools that still owe this rank a row."""
    return [pool for pool in position.open_pools if not pool.borrowed and (pool.undelivered or pool.leftover)]


def closed(position: Position) -> Position:
    """The position with the undelivered rows of its pools among the waiting ones, where a row may stand several times.

    A pool without a ledger is read again from its start.
    """
    waiting, cursor = position.waiting, position.cursor
    for pool in unfinished_pools(position):
        if pool.ledger:
            waiting = waiting.followed_by(pool.ledger.entries.rows.take(pool.ledger.undelivered(pool)))
        elif pool.reshards == position.reshards:
            waiting, cursor = waiting.followed_by(pool.waiting), pool.cursor
        else:  # What followed the pool was shared out since, so its cursor would bring other ranks' rows too.
            raise StateError(
                "the state was taken just after a change in the number of ranks, and its pools can neither be made "
                "again nor traced. Take a state some hundred steps later, or pass a list of every rank's state"
            )
    return position._replace(cursor=cursor, open_pools=(), waiting=waiting, reshards=position.reshards + 1)


def returned(position: Position, *, keeps_pieces: bool) -> Position:
    """Moves the waiting rows to the cursor, from which they are read a few blocks at a time.

    With `keeps_pieces`, a row that is partly packed stays, to go on from its earliest undelivered piece.
    """
    waiting, cursor = position.waiting, position.cursor
    is_piece = (waiting.table[:, PACKED] > 0) & keeps_pieces
    whole, blocks = waiting.table[~is_piece], [list(own) for own in cursor.returned or [()] * len(cursor.sources)]
    whole = whole[np.argsort(whole[:, BLOCK], kind="stable")]
    numbers, firsts = np.unique(whole[:, BLOCK], return_index=True)
    for number, indices in zip(numbers, np.split(whole[:, INDEX], firsts[1:]), strict=False):
        source, address = waiting.blocks[number]
        blocks[source].append((address, to_bits(indices)))
    cursor = cursor._replace(returned=tuple(map(merged, blocks)) if any(blocks) else ())
    return with_each_piece_once([position._replace(cursor=cursor, waiting=waiting.take(is_piece))])[0]


def with_each_piece_once(positions: Sequence[Position]) -> list[Position]:
    """Of a row that waits several times, keeps its earliest piece, or none if some rank has all of it to come."""
    whole: dict[tuple[int, Address], Bits] = {}
    for source, blocks in (pair for each in positions for pair in enumerate(each.cursor.returned)):
        for address, rows in blocks:
            whole[source, address] = whole.get((source, address), 0) | rows
    earliest: dict[object, tuple[int, int, int]] = {}
    for rank, position in enumerate(positions):
        for place, (source, address, index) in enumerate(position.waiting.names()):
            if not whole.get((source, address), 0) >> index & 1:
                piece = int(position.waiting.table[place, PACKED]), rank, place
                earliest[source, address, index] = min(piece, earliest.get((source, address, index), piece))
    kept: list[list[int]] = [[] for _ in positions]
    for _, rank, place in earliest.values():
        kept[rank].append(place)
    return [
        each._replace(waiting=each.waiting.take(np.array(sorted(own), np.int64)))
        for each, own in zip(positions, kept, strict=True)
    ]


def mixed_anew(cursor: StreamCursor, weights: Sequence[float]) -> StreamCursor:
    """A mix's cursor under other weights, which hold for its returned rows too."""
    blocks = cursor.returned or [()] * len(weights)
    shares = (
        MixProgress(weight, 0, merged([*share.pending, *own]))
        for weight, share, own in zip(weights, cursor.shares, blocks, strict=True)
    )
    return StreamCursor(cursor.sources, False, tuple(shares))
