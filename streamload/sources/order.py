"""The order of a source's parts in one lap, and how it is cut into the ranks' shares."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from streamload.data.columns import Array, Indices
from streamload.data.order_rules import OrderRules
from streamload.sources.cursor import WHOLE, Span, coordinate, lap_of, locate

_GOLDEN_RATIO = (5**0.5 - 1) / 2
_TURNS = 32
"""A shuffled share changes between its intakes up to so many times. Each change adds a span to its cursor."""


def stratified_order(count: int, rules: OrderRules, rng: np.random.Generator) -> Indices:
    """A random order in which neighbours come from all over, since data is often stored sorted."""
    if count <= (strata := rules.strata):
        return rng.permutation(count)
    if rules.spreads_parts:
        # Steps of the golden ratio cover the data evenly over any stretch. The noise gives each part new neighbours.
        places = (rng.random() + np.arange(count) * _GOLDEN_RATIO) % 1
        nearly_sorted = np.argsort(np.arange(count) + rng.random(count) * max(4, count / (4 * strata)), kind="stable")
        return nearly_sorted[np.argsort(np.argsort(places, kind="stable"), kind="stable")]
    stratum = np.arange(count) * strata // count
    sizes = np.bincount(stratum)
    shuffled = np.argsort(stratum + rng.random(count), kind="stable")
    turn = np.arange(count) - (np.cumsum(sizes) - sizes)[stratum]
    return shuffled[np.argsort((turn + rng.random(count)) / sizes[stratum], kind="stable")]


@dataclass
class PartOrder:
    """A lap's parts in the order of reading. Part `i` is the fractions `lows[i]` to `highs[i]` of `shards[i]`."""

    shards: Indices
    lows: Indices
    highs: Indices
    extents: Array
    """Each part's rows, or its bytes where the rows are not counted, or 1 where neither is known. None is 0."""
    intakes: tuple[int, ...] = (0,)
    """The first part of each `Intake`."""

    @classmethod
    def joined(cls, orders: Sequence["PartOrder"]) -> "PartOrder":
        """The orders of a source's intakes, one after another."""
        columns = zip(*((each.shards, each.lows, each.highs, each.extents) for each in orders), strict=True)
        shards, lows, highs, extents = map(np.concatenate, columns)
        return cls(shards, lows, highs, extents, tuple(accumulate(map(len, orders[:-1]), initial=0)))

    def __len__(self) -> int:
        return len(self.shards)

    def shuffled(self, rules: OrderRules, rng: np.random.Generator) -> "PartOrder":
        order = stratified_order(len(self), rules, rng)
        return PartOrder(self.shards[order], self.lows[order], self.highs[order], self.extents[order])

    @cached_property
    def _totals(self) -> Array:
        return np.append(0.0, np.cumsum(self.extents, dtype=np.float64))

    def span_of(self, lap: int, part: int) -> Span:
        return coordinate(lap, part, int(self.lows[part])), coordinate(lap, part, int(self.highs[part]))

    def extent_before(self, at: int) -> float:
        """The extent of all that the lap has before a coordinate."""
        _, part, fraction = locate(at)
        if part >= len(self.shards):
            return float(self._totals[-1])
        low, high = self.lows.item(part), self.highs.item(part)
        share = 0.0 if fraction <= low else 1.0 if fraction >= high else (fraction - low) / (high - low)
        return self._totals.item(part) + self.extents.item(part) * share  # type: ignore[no-any-return]

    def extent_of(self, span: Span) -> float:
        return self.extent_before(span[1]) - self.extent_before(span[0])

    def coordinate_at(self, lap: int, extent: float) -> int:
        """The coordinate that has this much extent before it."""
        part = min(int(np.searchsorted(self._totals, extent, side="right")) - 1, len(self) - 1)
        share = (extent - self._totals[part]) / self.extents[part]
        # Rounding must not leave a sliver of a part, which would be read for no row, nor land on a row's middle.
        if share < 1e-9 or share > 1 - 1e-9:
            return coordinate(lap, part + round(share))
        start, stop = self.span_of(lap, part)
        return start + int((stop - start) * (share + 1e-10))

    def split(self, span: Span) -> tuple[Span, Span]:
        """What a span has of its first part, and the rest of it. Either may be empty."""
        lap, part, _ = locate(span[0])
        start, stop = self.span_of(lap, part)
        return (max(span[0], start), min(span[1], stop)), (coordinate(lap, part, WHOLE), span[1])


def count_parts(spans: Sequence[Span]) -> int:
    return sum(locate(stop - 1)[1] - locate(start)[1] + 1 for start, stop in spans)


def each_part(orders: Mapping[int, PartOrder], spans: tuple[Span, ...]) -> Iterator[tuple[Span, tuple[Span, ...]]]:
    """Each part of the spans, with the spans that are left after it."""
    while spans:
        part, rest = orders[lap_of(spans[0][0])].split(spans[0])
        spans = (rest, *spans[1:]) if rest[0] < rest[1] else spans[1:]
        if part[0] < part[1]:
            yield part, spans


def equal_shares(
    orders: Mapping[int, PartOrder], spans: Sequence[Span], world_size: int, ranks: Sequence[int], *, shuffle: bool
) -> list[tuple[Span, ...]]:
    """Cuts the spans into shares of equal extent, and gives those of `ranks`. `orders` is by lap.

    Each share has some of each intake. With `shuffle` they take turns, so that added shards do not all come last.
    """
    if all(len(order.intakes) == 1 for order in orders.values()):
        return _consecutive_shares(orders, spans, world_size, ranks)
    shares: list[list[tuple[int, float, Span]]] = [[] for _ in ranks]
    for lap, order in orders.items():
        for intake, (first, last) in enumerate(pairwise([*order.intakes, len(order)])):
            clipped = _clipped(spans, coordinate(lap, first), coordinate(lap, last))
            for share, own in zip(shares, _consecutive_shares(orders, clipped, world_size, ranks), strict=True):
                parts = [part for part, _ in each_part(orders, own)]
                for number, part in enumerate(parts):
                    share.append((lap, (number + 0.5) * _TURNS // len(parts) if shuffle else intake, part))
    return [_coalesced(orders, [part for _, _, part in sorted(share)]) for share in shares]


def _clipped(spans: Sequence[Span], low: int, high: int) -> tuple[Span, ...]:
    clipped = ((max(start, low), min(stop, high)) for start, stop in spans)
    return tuple(span for span in clipped if span[0] < span[1])


def _coalesced(orders: Mapping[int, PartOrder], parts: Sequence[Span]) -> tuple[Span, ...]:
    """Joins each part to the span before it, where no row lies between them."""
    spans: list[Span] = []
    for start, stop in parts:
        follows = spans and spans[-1][1] <= start and lap_of(spans[-1][0]) == lap_of(start)
        if follows and next(each_part(orders, ((spans[-1][1], stop),)))[0][0] == start:
            start = spans.pop()[0]
        spans.append((start, stop))
    return tuple(spans)


def _consecutive_shares(
    orders: Mapping[int, PartOrder], spans: Sequence[Span], world_size: int, ranks: Sequence[int]
) -> list[tuple[Span, ...]]:
    spans = sorted(set(spans))  # Ranks that each draw from all the data have the same.
    if world_size == 1 or not spans:
        return [tuple(spans) for _ in ranks]
    totals = np.append(0.0, np.cumsum([orders[lap_of(span[0])].extent_of(span) for span in spans]))

    def border(rank: int) -> tuple[int, int]:
        """The number of the span in which a rank's share begins, and the coordinate."""
        if rank in (0, world_size):
            return (0, spans[0][0]) if rank == 0 else (len(spans) - 1, spans[-1][1])
        extent = totals[-1] * rank / world_size
        index = min(int(np.searchsorted(totals, extent, side="right")) - 1, len(spans) - 1)
        start, stop = spans[index]
        order = orders[lap_of(start)]
        at = order.coordinate_at(lap_of(start), order.extent_before(start) + extent - totals[index])
        return index, min(max(at, start), stop)

    shares = []
    for rank in ranks:
        (first, low), (last, high) = border(rank), border(rank + 1)
        shares.append(_clipped(spans[first : last + 1], low, high))
    return shares
