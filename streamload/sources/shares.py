"""Cuts a table of ranges into the ranks' shares."""

from collections.abc import Awaitable, Callable
from functools import lru_cache

import numpy as np

from streamload.data.columns import Array, Indices
from streamload.sources.ranges import END, LAP, Range, as_ranges, as_table

_MOST_TRADES = 32


async def equal_share(
    table: Indices,
    amounts: Array,
    rank: int,
    world_size: int,
    cut: Callable[[Range, float, float], Awaitable[Range]],
) -> Indices:
    """A rank's stretch of the ranges: an equal part of their amounts, which are their rows or their sizes."""
    table, amounts = table[amounts > 0], amounts[amounts > 0]
    stops = np.cumsum(amounts)
    starts, total = stops - amounts, int(stops[-1]) if len(stops) else 0
    low, high = (-(-total * each // world_size) for each in (rank, rank + 1))
    first, last = int((stops <= amounts.dtype.type(low)).sum()), int((starts < amounts.dtype.type(high)).sum())
    if low == high or first >= last:
        return table[:0]
    own = table[first:last].copy()
    for place in {first, last - 1}:
        if (
            shares := np.clip((np.array([low, high], amounts.dtype) - starts[place]) / amounts[place], 0, 1).tolist()
        ) != [0, 1]:
            own[place - first] = await cut(Range._make(table[place].tolist()), *shares)
    is_empty = [place for place in {0, len(own) - 1} if _is_empty(Range._make(own[place].tolist()))]
    return np.delete(own, is_empty, axis=0)


def uncut_share(table: Indices, amounts: Indices, rank: int, world_size: int, slack: float) -> Indices | None:
    """A rank's whole ranges, or None if shares would differ by more than 1 and this fraction of their mean."""
    places = _even_places(amounts.astype(np.int64).tobytes(), world_size, slack)
    return None if places is None else table[places[rank][places[rank] < len(table)]]


@lru_cache(maxsize=8)  # A rank may work out the shares of all.
def _even_places(packed: bytes, world_size: int, slack: float) -> Indices | None:
    """A line for each rank, with places in the table. Those past its end stand for no range.

    Ranks begin with stretches, as those of a shuffle's order are spread over the data. Then the fullest trades a
    range with the emptiest, the second with the second, and so on.
    """
    amounts = np.frombuffer(packed, np.int64)
    width = -(-len(amounts) // world_size)
    amounts = np.pad(amounts, (0, width * world_size - len(amounts)))
    places = np.arange(len(amounts)).reshape(world_size, width)
    for _ in range(_MOST_TRADES):
        shares = amounts[places].sum(axis=1)
        if np.ptp(shares) <= 1 + slack * shares.mean():
            return places
        by_share = np.argsort(shares, kind="stable")
        empty, full = by_share[: world_size // 2], by_share[::-1][: world_size // 2]
        gaps = shares[full] - shares[empty]
        moved = amounts[places[full], None] - amounts[places[empty]][:, None]
        left = abs(gaps[:, None] - 2 * moved.reshape(len(gaps), -1))
        if not (helps := left.min(axis=1) < gaps).any():
            break
        given, taken = np.divmod(left[helps].argmin(axis=1), width)
        one, other = (full[helps], given), (empty[helps], taken)
        places[one], places[other] = places[other], places[one]
    return None


def _is_empty(part: Range) -> bool:
    return part.first_from(part.start) >= part.stop


def striped_share(table: Indices, width: int, rank: int, world_size: int) -> Indices:
    """A rank's turns at items whose number is unknown: every n-th block of this width.

    The new stripes begin where the foremost of the old ones stands, and the blocks before that are handed out singly.
    """
    singles, own = list[Range](), list[Range]()
    for lap in np.unique(table[:, LAP]).tolist():
        parts = as_ranges(table[table[:, LAP] == lap])
        endless = [each for each in parts if each.stop == END]
        singles += [each for each in parts if each.stop < END]
        if not endless or sum(each.high - each.low for each in endless) < endless[0].period:
            singles += endless  # Some rank has met the end, so little is left.
            continue
        foremost = max(each.start for each in endless)
        for each in endless:
            at = each.first_from(0)
            while at < foremost:
                singles.append(Range(0, lap, at, stop := min(foremost, at - at % each.period + each.high)))
                at = each.first_from(stop)
        low = (foremost // width + rank) % world_size * width
        stripes = (world_size * width, low, low + width) if world_size > 1 else ()
        own.append(Range(0, lap, foremost, END, 0, *stripes))
    return as_table(sorted([*sorted(singles)[rank::world_size], *own]))
