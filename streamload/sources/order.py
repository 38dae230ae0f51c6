"""The order of a source's parts in one lap, and how it is cut into the ranks' shares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamload.data.columns import Array, Indices
from streamload.data.order_rules import OrderRules
from streamload.sources.cursor import WHOLE, Span, coordinate, lap_of, locate

_GOLDEN_RATIO = (5**0.5 - 1) / 2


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


def equal_shares(
    orders: Mapping[int, PartOrder], spans: Sequence[Span], world_size: int, ranks: Sequence[int]
) -> list[tuple[Span, ...]]:
    """Cuts the spans into consecutive shares of equal extent, and gives those of `ranks`. `orders` is by lap."""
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
        clipped = ((max(start, low), min(stop, high)) for start, stop in spans[first : last + 1])
        shares.append(tuple(span for span in clipped if span[0] < span[1]))
    return shares
