"""How a source of known size was put in order, shared among ranks, and read in lanes."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from streamload.checkpoint.migrate.records import GOLDEN_RATIO, WHOLE, Cursor, Cut, Span, coordinate, locate
from streamload.concurrency.context import PassContext
from streamload.data.block import Block
from streamload.data.columns import Array, Indices
from streamload.sources.ranges import Range

STRATA = 16
_TURNS = 32


class Loaded(NamedTuple):
    """A block's stored rows, with the position of each in today's terms."""

    block: Block
    positions: Indices
    fingerprint: str = ""


class Found(NamedTuple):
    """A block with its coordinates, and the same rows as a range."""

    start: int
    stop: int
    range: Range
    load: Callable[[], Awaitable[Loaded]]
    begins: bool
    ends: bool
    """Whether it is the first of its shard, and the last."""
    is_all: bool = False


@dataclass(eq=False)
class Reader(ABC):
    """One epoch of one source, under a version of the order rules."""

    context: PassContext
    number: int
    epoch: int
    rules: int
    cut: Cut
    pool_bytes: int
    most_lanes: int

    sharded = consecutive = shuffles_rows = grouped = local_numbers = sliced = False
    seekable = True
    effort = 2
    """0 if a pool is read in a moment, 1 if rows must be parsed or shards opened, and 2 if a user's code makes them."""

    def rng(self, *key: int) -> np.random.Generator:
        return np.random.default_rng([*self.cut.seed, self.epoch, *key])

    def stratified(self, count: int, *key: int) -> Indices:
        rng = self.rng(*key)
        if count <= STRATA:
            return rng.permutation(count)
        if self.rules > 1:
            places = (rng.random() + np.arange(count) * GOLDEN_RATIO) % 1
            noisy = np.argsort(np.arange(count) + rng.random(count) * max(4, count / (4 * STRATA)), kind="stable")
            return noisy[np.argsort(np.argsort(places, kind="stable"), kind="stable")]
        stratum = np.arange(count) * STRATA // count
        sizes = np.bincount(stratum)
        shuffled = np.argsort(stratum + rng.random(count), kind="stable")
        turn = np.arange(count) - (np.cumsum(sizes) - sizes)[stratum]
        return shuffled[np.argsort((turn + rng.random(count)) / sizes[stratum], kind="stable")]

    @abstractmethod
    async def start(self, rank: int, world_size: int, lap: int = 0) -> Cursor:
        """A rank's share of a lap."""

    @abstractmethod
    def blocks(self, cursor: Cursor) -> AsyncGenerator[tuple[Found, Span, Cursor], None]:
        """A cursor's blocks, each with the coordinates of the rank's rows and the cursor after it."""

    @abstractmethod
    def find(self, start: int, stop: int, *, coarse: bool = False) -> AsyncGenerator[Found, None]:
        """The blocks that overlap some coordinates of one shard. With `coarse`, those wholly inside may come as one."""

    async def block_at(self, at: int) -> Found:
        async with aclosing(self.find(at, at + 1)) as blocks:
            return await anext(blocks)

    def size(self) -> int:
        """About the size of all its ranges together."""
        return 0

    async def aclose(self) -> None:  # noqa: B027
        """Ends what is being read, and undoes what that has done to a user's object."""


class Parts:
    """A lap's parts in the order of reading. Each line of `table` has a shard and two fractions."""

    def __init__(self, table: Indices, extents: Array, intakes: Sequence[int] = (0,)) -> None:
        self.table, self.extents, self.intakes = table, extents, intakes
        self._totals = np.append(0.0, np.cumsum(extents, dtype=np.float64))

    def each(self, spans: tuple[Span, ...]) -> Iterator[Span]:
        for start, stop in spans:
            (lap, first, _), last = locate(start), locate(stop - 1)[1]
            for part in range(first, last + 1):
                low, high = (coordinate(lap, part, fraction) for fraction in self.table[part, 1:].tolist())
                if max(start, low) < min(stop, high):
                    yield max(start, low), min(stop, high)

    def _before(self, at: int) -> float:
        _, part, fraction = locate(at)
        if part >= len(self.table):
            return float(self._totals[-1])
        _, low, high = self.table[part].tolist()
        share = 0.0 if fraction <= low else 1.0 if fraction >= high else (fraction - low) / (high - low)
        return float(self._totals[part] + self.extents[part] * share)

    def extent_of(self, span: Span) -> float:
        return self._before(span[1]) - self._before(span[0])

    def border(self, span: Span, rank: int, world_size: int) -> int:
        """The coordinate at which a rank's share of a span begins."""
        if rank in (0, world_size):
            return span[bool(rank)]
        extent, lap = self._before(span[0]) + self.extent_of(span) * rank / world_size, locate(span[0])[0]
        part = min(int(np.searchsorted(self._totals, extent, side="right")) - 1, len(self.table) - 1)
        share, (_, low, high) = (extent - self._totals[part]) / self.extents[part], self.table[part].tolist()
        at = coordinate(lap, part, low + int((high - low) * (share + 1e-10)))
        return min(max(at if 1e-9 <= share <= 1 - 1e-9 else coordinate(lap, part + round(share)), span[0]), span[1])


class SizedReader(Reader):
    """The base of those that can tell all their parts ahead."""

    def __init__(self, *settings: object) -> None:
        super().__init__(*settings)  # type: ignore[arg-type]
        self._parts: dict[int, Parts] = {}

    @abstractmethod
    async def _list_parts(self, lap: int) -> Parts: ...

    @abstractmethod
    async def _count_lanes(self) -> int: ...

    async def _for_shares(self, parts: Parts) -> Parts:
        return parts

    async def parts(self, at: int) -> Parts:
        """Those of the lap that a coordinate lies in."""
        if (lap := locate(at)[0]) not in self._parts:
            self._parts = {**dict(list(self._parts.items())[-4:]), lap: await self._list_parts(lap)}
        return self._parts[lap]

    async def pieces(self, spans: tuple[Span, ...]) -> list[Span]:
        """The spans, cut where one part ends and the next begins."""
        return [piece for span in spans for piece in (await self.parts(span[0])).each((span,))]

    async def extent(self, spans: tuple[Span, ...]) -> float:
        return sum([(await self.parts(span[0])).extent_of(span) for span in spans])

    async def start(self, rank: int, world_size: int, lap: int = 0) -> Cursor:
        rank, world_size = (0, 1) if self.sharded else (rank, world_size)
        parts = await self.parts(coordinate(lap, 0))
        parts = await self._for_shares(parts) if world_size > 1 else parts
        turn, due = (rank + lap * (self.rules > 1)) % world_size, list[tuple[float, Span]]()
        for first, last in pairwise([*parts.intakes, len(parts.table)] if len(parts.table) else []):
            whole = coordinate(lap, first), coordinate(lap, last)
            own = [(parts.border(whole, turn, world_size), parts.border(whole, turn + 1, world_size))]
            own = list(parts.each(tuple(own))) if len(parts.intakes) > 1 else own
            due += [((at + 0.5) * _TURNS // len(own) * self.cut.shuffle, span) for at, span in enumerate(own)]
        spans = tuple(span for _, span in sorted(due) if span[0] < span[1])
        count = sum(locate(stop - 1)[1] - locate(start)[1] + 1 for start, stop in spans)
        lanes = await self._count_lanes() if self.cut.shuffle else 1
        lanes = max(1, -(-count // max(1, round(count / lanes)))) if lanes > 1 else 1
        return Cursor(rank, world_size, spans, most_lanes=lanes, end_together=lanes >= count, next_lap=lap + 1)

    async def blocks(self, cursor: Cursor) -> AsyncGenerator[tuple[Found, Span, Cursor], None]:
        lanes, spans = list(cursor.lanes), cursor.spans
        opened: dict[int, AsyncGenerator[Found, None]] = {}
        try:
            while True:
                while spans and len(lanes) < cursor.most_lanes:
                    (start, stop), *later = spans
                    piece = list(islice((await self.parts(start)).each(spans[:1]), 1))
                    lanes += [(low, high, low) for low, high in piece]
                    start = -(-piece[0][1] // WHOLE) * WHOLE if piece else stop
                    spans = ((start, stop), *later) if start < stop else tuple(later)
                if not lanes:
                    return
                progress = [(at - began) / (stop - began) for at, stop, began in lanes]
                at, stop, began = lanes.pop(progress.index(min(progress)) if cursor.end_together else 0)
                found = await anext(opened.setdefault(stop, self.find(at, stop)))
                if found.stop < stop:
                    lanes.append((found.stop, stop, began))
                else:
                    await opened.pop(stop).aclose()
                yield found, (at, min(stop, found.stop)), cursor._replace(spans=spans, lanes=tuple(lanes))
        finally:
            for each in opened.values():
                await each.aclose()
