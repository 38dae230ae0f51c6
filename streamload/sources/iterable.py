"""An iterable as a source. Its length is unknown, so ranks take its blocks in turn."""

import base64
import io
import pickle
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch

from streamload.block import Block, origins
from streamload.errors import StateError, StreamloadError
from streamload.sources.sequence import Loading, tell_epoch
from streamload.sources.supply import (
    ONE,
    Address,
    Cursor,
    Loaded,
    Piece,
    Run,
    Settings,
    Source,
    Supply,
    coordinate,
    locate,
)


@dataclass(frozen=True, eq=False)
class Streamed(Source):
    items: Iterable[Any]
    sharded: bool
    dataset: Any = None
    """If given, the items are indices into it."""
    processes: int = 0

    def __repr__(self) -> str:
        return f"the items of a {type(self.items).__name__}"

    def supply(self, settings: Settings) -> "IterableSupply":
        return IterableSupply(self, settings)

    def identity(self) -> dict[str, Any]:
        return {"iterable": True, "sharded": self.sharded}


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


class IterableSupply(StripedSupply):
    def __init__(self, source: Streamed, settings: Settings) -> None:
        super().__init__(settings)
        self._items, self.sharded, self.processes = source.items, source.sharded, source.processes
        self._loading = None if source.dataset is None else Loading(source.dataset, source.processes, settings)
        self.once = isinstance(source.items, Iterator) and not self._has_state()
        self._stateful = self._has_state() and not settings.sequential
        self._iterator: Iterator[Any] | None = None
        self._reading: tuple[Any, ...] = ()
        self._ended = False
        self._failure: Exception | None = None
        self._mark: str | None = None
        self._checked = False

    def _has_state(self) -> bool:
        return hasattr(self._items, "state_dict") and hasattr(self._items, "load_state_dict")

    def describe(self, shard: int, row: int) -> str:
        return f"item {row} of the wrapped {'dataset' if self._loading else type(self._items).__name__}"

    def piece(self, run: Run, x: int, taken: Taken | None) -> Piece:
        if self._loading is None or taken is None:
            return super().piece(run, x, taken)
        return self._loading.piece(run, x, x + ONE, taken.items, locate(x)[0])

    def _continues(self, run: Run, epoch: int, x: int) -> bool:
        return self._reading == (run.stopped, epoch, locate(x)[0]) and (x >= self._next or x in self.held)

    def next_unseen(self, run: Run, epoch: int, x: int) -> int:
        return min(x, self._next) if self.once or self._continues(run, epoch, x) else coordinate(locate(x)[0], 0)

    def mark_after(self, x: int) -> tuple[int, str] | None:
        return (self._next, self._mark) if self._mark and self._next == x + ONE else None

    async def start(self, run: Run, epoch: int, rank: int, world: int, lap: int = 0) -> Cursor:
        if self.once and self._next and (lap or self._ended):
            raise self.used_up()
        return await super().start(run, epoch, rank, world, lap)

    async def take(self, run: Run, epoch: int, x: int, mark: tuple[int, str] | None) -> Taken | None:
        # One thread for every call, since an iterator may hold things that belong to a thread.
        return await run.thread(self, "iterator").run(self._take, run, epoch, x, mark)

    def _take(self, run: Run, epoch: int, x: int, mark: tuple[int, str] | None) -> Taken | None:
        with run.tally.timed("load"):
            if self.once:
                self._iterator = iter(self._items)
                if x < self._next and x not in self.held:
                    raise StateError("the wrapped iterator is past this state's place; restore into a new one")
            elif not self._continues(run, epoch, x):
                self._restart(run, epoch, x, mark)
            while x not in self.held and not self._ended and not run.stopped.is_set():
                self._advance(keep=x == self._next)
            return self.held.get(x)

    def _restart(self, run: Run, epoch: int, x: int, mark: tuple[int, str] | None) -> None:
        lap = locate(x)[0]
        self._reading, self._next, self._mark, self._ended = (run.stopped, epoch, lap), coordinate(lap, 0), None, False
        self.held.clear()
        tell_epoch(self._items, epoch, lap)
        if mark and self._next <= mark[0] <= x:
            self._next, self._mark = mark
            self._items.load_state_dict(_unpack(mark[1]))  # type: ignore[attr-defined]
        self._iterator = iter(self._items)

    def _advance(self, keep: bool) -> None:
        assert self._iterator is not None
        size = self.settings.block_rows
        if self._failure:
            raise self._failure
        try:
            items = list(islice(self._iterator, size))
        except Exception as error:
            error.add_note(f"while reading the wrapped iterable, from item {locate(self._next)[1] * size} on")
            # A generator that has raised would look finished from now on.
            self._failure = error if self.once else None
            raise
        if not self.once:
            self.held.clear()
        if not items:
            self._ended = True
            return
        if keep:
            self.held[self._next] = Taken(items, locate(self._next)[1] * size, self._mark)
        self._next += ONE
        self._ended = len(items) < size
        self._mark = self._snapshot() if self._stateful and not self._ended else None

    def _snapshot(self) -> str | None:
        buffer = io.BytesIO()
        torch.save(self._items.state_dict(), buffer)  # type: ignore[attr-defined]
        mark = base64.b64encode(buffer.getvalue()).decode()
        if not self._checked:
            self._checked = True
            try:
                _unpack(mark)
            except pickle.UnpicklingError:  # Loading it would mean running code from a checkpoint, so skip instead.
                self._stateful = False
                return None
        return mark

    def close(self) -> None:
        if self._loading:
            self._loading.close()
        if not self.once:
            self._iterator, self._reading = None, ()


def _unpack(mark: str) -> Any:
    return torch.load(io.BytesIO(base64.b64decode(mark)), weights_only=True)
