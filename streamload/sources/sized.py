"""Reads a source of known extent: cuts its line among the ranks, and interleaves a rank's parts."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing
from itertools import islice

from streamload.concurrency.context import Run
from streamload.concurrency.workers import Ahead
from streamload.sources.order import Line, Span, cut, parts_in
from streamload.sources.source import ONE, Address, Cursor, Piece, Settings, Supply, coordinate, locate


class LinedSupply(Supply):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._lines: dict[tuple[int, int], Line] = {}

    @abstractmethod
    async def lay_out(self, run: Run, epoch: int, lap: int) -> Line:
        """The lap's parts in order. None may weigh 0."""

    @abstractmethod
    def pieces(self, run: Run, epoch: int, lap: int, shard: int, low: int, high: int) -> AsyncGenerator[Piece, None]:
        """The shard's pieces that overlap these fractions, with fractions for their start and stop."""

    def most_lanes(self) -> int:
        """How many parts are worth reading in turn."""
        return 1

    async def line(self, run: Run, epoch: int, lap: int) -> Line:
        if (epoch, lap) not in self._lines:
            line = await self.lay_out(run, epoch, lap)
            if len(self._lines) > 4:
                del self._lines[next(iter(self._lines))]
            self._lines[epoch, lap] = line
        return self._lines[epoch, lap]

    async def weighed(self, run: Run, epoch: int, lap: int) -> Line:
        """The line with the best weights that can be had for cutting it."""
        return await self.line(run, epoch, lap)

    async def start(self, run: Run, epoch: int, rank: int, world: int, lap: int = 0) -> Cursor:
        if self.sharded:
            rank, world = 0, 1
        line = await (self.weighed if world > 1 else self.line)(run, epoch, lap)
        whole = [(coordinate(lap, 0), coordinate(lap, len(line)))] if len(line) else []
        return self._cursor(rank, world, cut({lap: line}, whole, world, [rank])[0], lap + 1)

    async def deal(self, run: Run, epoch: int, cursors: Sequence[Cursor], world: int) -> list[Cursor]:
        laps = max(cursor.lap for cursor in cursors)
        spans = [span for cursor in cursors for span in _spans(cursor)]
        for cursor in cursors:
            for lap in range(cursor.lap, laps):
                spans += (await self.start(run, epoch, cursor.rank, cursor.world, lap)).spans
        lines = {lap: await self.weighed(run, epoch, lap) for lap in {locate(start)[0] for start, _ in spans}}
        shares = cut(lines, spans, world, range(world))
        return [self._cursor(rank, world, share, laps) for rank, share in enumerate(shares)]

    def _cursor(self, rank: int, world: int, spans: tuple[Span, ...], lap: int) -> Cursor:
        parts, lanes = parts_in(spans), self.most_lanes() if self.settings.shuffle else 1
        # Equal waves of lanes, so that the epoch does not end on a few shards.
        width = 1 if lanes == 1 else max(1, -(-parts // max(1, round(parts / lanes))))
        return Cursor(rank, world, spans, width=width, even=width >= parts, lap=lap)

    async def left(self, run: Run, epoch: int, cursor: Cursor) -> float:
        return sum([(await self.line(run, epoch, locate(span[0])[0])).weight(span) for span in _spans(cursor)])

    async def parts(self, run: Run, epoch: int, cursor: Cursor) -> AsyncIterator[tuple[int, int, int]]:
        """The shard and the range of fractions of each part to come."""
        lines = await self._lines_of(run, epoch, cursor)
        for (start, stop), _ in _parts(lines, tuple(_spans(cursor))):
            lap, part, low = locate(start)
            yield int(lines[lap].shards[part]), low, low + stop - start

    async def _lines_of(self, run: Run, epoch: int, cursor: Cursor) -> dict[int, Line]:
        return {lap: await self.line(run, epoch, lap) for lap in {locate(span[0])[0] for span in _spans(cursor)}}

    async def walk(self, run: Run, epoch: int, cursor: Cursor) -> AsyncGenerator[tuple[Piece, Cursor], None]:
        lines = await self._lines_of(run, epoch, cursor)
        lanes, spans = list(cursor.lanes), cursor.spans
        # By the end of their range, which does not move.
        readers: dict[int, Ahead[Piece] | AsyncGenerator[Piece, None]] = {}
        upcoming = 0 if self.instant() else max(0, (16 if self.remote else run.workers.count) - cursor.width)
        depth = max(1, 16 // (cursor.width + upcoming))
        run.shared[self, "lanes"] = cursor.width

        def open_lane(span: Span) -> None:
            if span[1] not in readers:
                pieces = self._placed(run, epoch, lines[locate(span[0])[0]], span)
                readers[span[1]] = pieces if self.instant() else Ahead(run.tasks, pieces, depth)

        try:
            while True:
                if not readers or (spans and len(lanes) < cursor.width):
                    coming = _parts(lines, spans)
                    for span, rest in islice(coming, cursor.width - len(lanes)):
                        lanes.append((*span, span[0]))
                        spans = rest
                    for span in [*(lane[:2] for lane in lanes), *(span for span, _ in islice(coming, upcoming))]:
                        open_lane(span)
                if not lanes:
                    return
                turn = _least_advanced(lanes) if cursor.even else 0
                x, stop, began = lanes.pop(turn)
                piece = await anext(readers[stop])
                if piece.start < x or piece.stop > stop:
                    piece.keep = max(x, piece.start), min(stop, piece.stop)
                piece.weight = lines[locate(x)[0]].weight((x, min(stop, piece.stop)))
                if piece.stop < stop:
                    lanes.append((piece.stop, stop, began))
                else:
                    await _close(readers.pop(stop))
                yield (
                    piece,
                    Cursor(cursor.rank, cursor.world, spans, tuple(lanes), cursor.width, cursor.even, cursor.lap),
                )
        finally:
            for reader in readers.values():
                await _close(reader)

    async def _placed(
        self, run: Run, epoch: int, line: Line, span: Span, low: int | None = None
    ) -> AsyncGenerator[Piece, None]:
        lap, part, fraction = locate(span[0])
        base = coordinate(lap, part)
        pieces = self.pieces(run, epoch, lap, int(line.shards[part]), fraction if low is None else low, span[1] - base)
        async with aclosing(pieces):
            async for piece in pieces:
                piece.first, piece.final, piece.strand = piece.start == 0, piece.stop == ONE, (epoch, base)
                piece.start += base
                piece.stop += base
                yield piece

    async def revisit(self, run: Run, epoch: int, address: Address) -> AsyncGenerator[Piece, None]:
        line = await self.line(run, epoch, locate(address.x)[0])
        async with aclosing(self._placed(run, epoch, line, (address.x, address.x + 1))) as pieces:
            yield await anext(pieces)

    def lead_ins(self, run: Run, epoch: int, piece: Piece) -> list[AsyncGenerator[Piece, None]]:
        lap, _, fraction = locate(piece.start)

        async def since(low: int) -> AsyncGenerator[Piece, None]:
            line = await self.line(run, epoch, lap)
            async with aclosing(self._placed(run, epoch, line, (piece.start, piece.start), low)) as pieces:
                async for earlier in pieces:
                    yield earlier

        lows, back = [fraction - 1], 2 * (piece.stop - piece.start)
        while lows[-1] > 0:
            lows.append(max(0, fraction - back))
            back *= 4
        return [since(low) for low in lows]


def _spans(cursor: Cursor) -> list[Span]:
    return [*(lane[:2] for lane in cursor.lanes), *cursor.spans]


def _parts(lines: dict[int, Line], spans: tuple[Span, ...]) -> Iterator[tuple[Span, tuple[Span, ...]]]:
    """Each part of the spans, with the spans after it."""
    while spans:
        part, rest = lines[locate(spans[0][0])[0]].split(spans[0])
        spans = (rest, *spans[1:]) if rest[0] < rest[1] else spans[1:]
        if part[0] < part[1]:
            yield part, spans


def _least_advanced(lanes: list[tuple[int, int, int]]) -> int:
    progress = [(x - began) / (stop - began) for x, stop, began in lanes]
    return progress.index(min(progress))


async def _close(reader: Ahead[Piece] | AsyncGenerator[Piece, None]) -> None:
    if isinstance(reader, Ahead):
        reader.close()
    else:
        await reader.aclose()
