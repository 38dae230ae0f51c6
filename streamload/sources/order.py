"""The order of a source's parts in one lap, and cutting it into ranks' shares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from streamload.data.columns import Array, Indices
from streamload.sources.source import ONE, coordinate, locate

Span: TypeAlias = tuple[int, int]
STRATA = 16


def spread(count: int, rng: np.random.Generator) -> Indices:
    """A random order in which any 16 neighbours come from all over, since data is often stored sorted."""
    if count <= STRATA:
        return rng.permutation(count)
    stratum = np.arange(count) * STRATA // count
    sizes = np.bincount(stratum)
    shuffled = np.argsort(stratum + rng.random(count), kind="stable")
    turn = np.arange(count) - (np.cumsum(sizes) - sizes)[stratum]
    return shuffled[np.argsort((turn + rng.random(count)) / sizes[stratum], kind="stable")]


@dataclass
class Line:
    """Part `i` is the fractions `lows[i]` to `highs[i]` of shard `shards[i]`."""

    shards: Indices
    lows: Indices
    highs: Indices
    weights: Array

    def __len__(self) -> int:
        return len(self.shards)

    def reordered(self, order: Indices) -> "Line":
        return Line(self.shards[order], self.lows[order], self.highs[order], self.weights[order])

    @cached_property
    def _totals(self) -> Array:
        return np.append(0.0, np.cumsum(self.weights, dtype=np.float64))

    def bounds(self, lap: int, part: int) -> Span:
        return coordinate(lap, part, int(self.lows[part])), coordinate(lap, part, int(self.highs[part]))

    def weight_before(self, x: int) -> float:
        _, part, fraction = locate(x)
        if part >= len(self.shards):
            return float(self._totals[-1])
        low, high = self.lows.item(part), self.highs.item(part)
        share = 0.0 if fraction <= low else 1.0 if fraction >= high else (fraction - low) / (high - low)
        return self._totals.item(part) + self.weights.item(part) * share  # type: ignore[no-any-return]

    def weight(self, span: Span) -> float:
        return self.weight_before(span[1]) - self.weight_before(span[0])

    def at_weight(self, lap: int, weight: float) -> int:
        part = min(int(np.searchsorted(self._totals, weight, side="right")) - 1, len(self) - 1)
        share = (weight - self._totals[part]) / self.weights[part]
        # Rounding must not leave a sliver of a part, which would be read for no row, nor land on a row's middle.
        if share < 1e-9 or share > 1 - 1e-9:
            return coordinate(lap, part + round(share))
        start, stop = self.bounds(lap, part)
        return start + int((stop - start) * (share + 1e-10))

    def split(self, span: Span) -> tuple[Span, Span]:
        """What a span has of its first part, and the rest. Either may be empty."""
        lap, part, _ = locate(span[0])
        start, stop = self.bounds(lap, part)
        return (max(span[0], start), min(span[1], stop)), (coordinate(lap, part, ONE), span[1])


def parts_in(spans: Sequence[Span]) -> int:
    return sum(locate(stop - 1)[1] - locate(start)[1] + 1 for start, stop in spans)


def cut(lines: Mapping[int, Line], spans: Sequence[Span], world: int, ranks: Sequence[int]) -> list[tuple[Span, ...]]:
    """These ranks' shares of the spans, of equal weight. `lines` has the line of each lap."""
    spans = sorted(spans)
    if world == 1 or not spans:
        return [tuple(spans) for _ in ranks]
    totals = np.append(0.0, np.cumsum([lines[locate(span[0])[0]].weight(span) for span in spans]))

    def border(rank: int) -> tuple[int, int]:
        if rank in (0, world):
            return (0, spans[0][0]) if rank == 0 else (len(spans) - 1, spans[-1][1])
        weight = totals[-1] * rank / world
        index = min(int(np.searchsorted(totals, weight, side="right")) - 1, len(spans) - 1)
        start, stop = spans[index]
        lap = locate(start)[0]
        x = lines[lap].at_weight(lap, lines[lap].weight_before(start) + weight - totals[index])
        return index, min(max(x, start), stop)

    shares = []
    for rank in ranks:
        (first, low), (last, high) = border(rank), border(rank + 1)
        clipped = ((max(start, low), min(stop, high)) for start, stop in spans[first : last + 1])
        shares.append(tuple(span for span in clipped if span[0] < span[1]))
    return shares
