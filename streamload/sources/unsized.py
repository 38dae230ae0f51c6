"""Reads a source of unknown length: ranks take its blocks in turn."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from streamload.concurrency.context import Run
from streamload.data.block import Block, origins
from streamload.errors import StreamloadError
from streamload.sources.source import ONE, Address, Cursor, Loaded, Piece, Settings, Supply, coordinate, locate


@dataclass(slots=True)
class Taken:
    """One block's items."""

    items: list[Any]
    first_row: int
    mark: str | None = None
    memo: dict[int, Any] = field(default_factory=dict)


class StripedSupply(Supply):
    """A source that can only be read from its start, a block at a time. Each block is a part of the line."""

    costly, seeks = True, False

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.held: dict[int, Taken] = {}
        """The latest block, or for a source that cannot repeat itself, all that a saved place may still need."""
        self._first_block = 0
        self._next = 0
        """The coordinate of the block that the iterator gives next."""

    @abstractmethod
    async def take(self, run: Run, epoch: int, x: int, mark: tuple[int, str] | None) -> Taken | None:
        """The block at a coordinate, or None past the end."""

    @abstractmethod
    def next_unseen(self, run: Run, epoch: int, x: int) -> int:
        """Where reading must begin for every block up to `x` to be seen."""

    def mark_after(self, x: int) -> tuple[int, str] | None:
        return None

    def piece(self, run: Run, x: int, taken: Taken | None) -> Piece:
        lap = locate(x)[0]
        items = taken.items if taken else []
        rows = np.arange(len(items)) + (taken.first_row if taken else 0)
        block = Block(origins(self.settings.index, 0, rows, lap), samples=items, nested=True)
        return Piece(x, x + ONE, partial(Loaded, block))

    def _placed(self, run: Run, epoch: int, x: int, taken: Taken | None) -> Piece:
        piece = self.piece(run, x, taken)
        piece.strand, piece.final = (0 if self.once else epoch, locate(x)[0]), taken is None
        piece.first = locate(x)[1] == self._first_block
        if taken:
            piece.mark, piece.memo = taken.mark, taken.memo
        return piece

    async def start(self, run: Run, epoch: int, rank: int, world: int, lap: int = 0) -> Cursor:
        if self.sharded:
            rank, world = 0, 1
        first = locate(self._next)[1] if self.once else 0
        return Cursor(rank, world, lap=lap + 1, stripes=((lap, first + (rank - first) % world, world),))

    async def deal(self, run: Run, epoch: int, cursors: Sequence[Cursor], world: int) -> list[Cursor]:
        laps = max(cursor.lap for cursor in cursors)
        stripes = [stripe for cursor in cursors for stripe in cursor.stripes]
        stripes += [(lap, each.rank, each.world) for each in cursors for lap in range(each.lap, laps)]
        blocks = [span for cursor in cursors for span in cursor.spans]
        shares: list[list[tuple[int, int, int]]] = [[] for _ in range(world)]
        for lap in sorted({stripe[0] for stripe in stripes}):
            own = [stripe for stripe in stripes if stripe[0] == lap]
            if len(own) < own[0][2]:  # A rank has met the end, so little is left.
                for index, stripe in enumerate(own):
                    shares[index % world].append(stripe)
                continue
            common = max(first for _, first, _ in own)
            blocks += [
                (coordinate(lap, b), coordinate(lap, b + 1))
                for _, first, stride in own
                for b in range(first, common, stride)
            ]
            for rank in range(world):
                shares[rank].append((lap, common + rank, world))
        mark = None if any(c.mark is None for c in cursors) else min(c.mark for c in cursors if c.mark)
        return [
            Cursor(rank, world, tuple(sorted(blocks)[rank::world]), lap=laps, stripes=tuple(shares[rank]), mark=mark)
            for rank in range(world)
        ]

    async def walk(self, run: Run, epoch: int, cursor: Cursor) -> AsyncGenerator[tuple[Piece, Cursor | None], None]:
        while not cursor.exhausted:
            x = min(
                [span[0] for span in cursor.spans[:1]] + [coordinate(lap, block) for lap, block, _ in cursor.stripes]
            )
            async with aclosing(self._up_to(run, epoch, x, cursor.mark)) as pieces:
                async for piece in pieces:
                    if piece.start < x:
                        yield piece, None
            lap, block, _ = locate(x)
            spans, stripes = tuple(span for span in cursor.spans if span[0] != x), cursor.stripes
            if piece.final:
                spans = tuple(span for span in spans if locate(span[0])[0] != lap)
                stripes = tuple(stripe for stripe in stripes if stripe[0] != lap)
                if piece.start < x:
                    piece = self._placed(run, epoch, x, None)
                    piece.first = True
            stripes = tuple((a, b + c, c) if (a, b) == (lap, block) else (a, b, c) for a, b, c in stripes)
            cursor = cursor._replace(spans=spans, stripes=stripes, mark=self.mark_after(x))
            yield piece, cursor

    def revisit(self, run: Run, epoch: int, address: Address) -> AsyncGenerator[Piece, None]:
        return self._up_to(run, epoch, address.x, (address.x, address.mark) if address.mark else None)

    async def _up_to(self, run: Run, epoch: int, x: int, mark: tuple[int, str] | None) -> AsyncGenerator[Piece, None]:
        if self.settings.sequential:
            mark = None
            for earlier in range(self.next_unseen(run, epoch, x), x, ONE):
                taken = await self.take(run, epoch, earlier, None)
                yield self._placed(run, epoch, earlier, taken)
                if taken is None:
                    return
        piece = self._placed(run, epoch, x, await self.take(run, epoch, x, mark))
        # Only the empty block right at the end brings the last window.
        piece.first |= piece.final and x > self._next
        yield piece

    def release(self, x: int) -> None:
        if self.once:
            while self.held and (oldest := next(iter(self.held))) < x:
                del self.held[oldest]

    def used_up(self) -> StreamloadError:
        return StreamloadError(
            "the wrapped iterator was used up by an earlier pass; for several epochs, "
            "wrap an object that starts anew each time it is iterated"
        )
