"""A rank's reads: a block of a single source, or the rows that are due from each source of a mix."""

from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from typing import NamedTuple

import numpy as np

from streamload.checkpoint.migrate.chain import Chain, Rows
from streamload.checkpoint.migrate.former import Former
from streamload.checkpoint.migrate.records import Address, Cursor, Span, Unread, locate
from streamload.data.columns import Array, Indices

_OWN_LAPS = 1 << 56
_MOST_EMPTY_LAPS = _FEW_SOURCES = 8


class Read(NamedTuple):
    rows: list[Rows]
    after: Unread
    due: Array | None = None
    """Where sources are interleaved, what orders the rows."""
    spans: tuple[Span, ...] = ()
    repeats: bool = False
    """It has rows of a source that a mix has started again."""


async def reads(former: Former, unread: Unread) -> AsyncGenerator[Read, None]:
    while most := max(len(cursor.returned) for cursor in unread.cursors):
        found, due, cursors = list[Rows](), [], []
        for chain, cursor in zip(former.chains, unread.cursors, strict=True):
            count = round(len(cursor.returned) / -(-most // 2))
            own = [await _rows_at(chain, *block) for block in cursor.returned[:count]]
            size, found = sum(len(rows.block) for rows in own), [*found, *own]
            due.append((np.arange(size) + 0.5) / max(1, size))
            cursors.append(cursor._replace(returned=cursor.returned[count:]))
        yield Read(found, unread := Unread(tuple(cursors), unread.ended), np.concatenate(due))
    if unread.ended:
        return
    if former.saved["stop"]:
        async with aclosing(_Mixer(former, unread).reads()) as mixed:
            async for read in mixed:
                yield read
    else:
        async with aclosing(former.chains[0].blocks(unread.cursors[0])) as blocks:
            async for rows, span, cursor in blocks:
                yield Read([rows], Unread((cursor,), not cursor.next_coordinates()), spans=(span,))


async def _rows_at(chain: Chain, address: Address, indices: Indices) -> Rows:
    made, places = await chain.made_at(address, indices)
    return made.rows.take(np.sort(places[places >= 0]))


class _Mixer:
    """Holds a block of each source. A row is due at what its source has served up to its middle, over the weight."""

    def __init__(self, former: Former, unread: Unread) -> None:
        self._former, self._stop, self._cursors = former, former.saved["stop"], list(unread.cursors)
        self._running = {source: self._blocks(source) for source, each in enumerate(self._cursors) if each.weight}
        self._unseen = set(self._running)
        """The sources that have something left of their first lap."""
        self._at_hand: dict[int, Rows] = {}
        self._ends, self._time = np.full(len(self._cursors), np.inf), 0.0
        self._taken: list[tuple[Rows, Array]] = []

    async def reads(self) -> AsyncGenerator[Read, None]:
        running, goes_on = self._running, True
        whole_blocks = len(running) // 2 if self._former.rules > 1 and len(running) > _FEW_SOURCES else 0

        def is_over() -> bool:
            return not goes_on or not running or (self._stop == "all" and not self._unseen)

        async with AsyncExitStack() as stack:
            for each in running.values():
                stack.push_async_callback(each.aclose)
            while True:
                for source in [source for source in running if source not in self._at_hand]:
                    goes_on = bool((goes_on or whole_blocks) and await self._refill(source) and goes_on)
                for _ in range(whole_blocks):
                    if not is_over():
                        self._time = self._ends[source := int(self._ends.argmin())]
                        self._take(source)
                        goes_on = await self._refill(source)
                if not (last := is_over()):
                    self._time = self._ends.min()
                for source in sorted(self._at_hand) if self._taken or not last else ():
                    self._take(source)
                found, self._taken, taken = [rows for rows, _ in self._taken], [], self._taken
                due = np.concatenate([times for _, times in taken]) if taken else None
                repeats = any(locate(rows.address.start)[0] for rows in found)
                yield Read(found, Unread(tuple(self._cursors), last), due, repeats=repeats)
                if last:
                    return

    async def _refill(self, source: int) -> bool:
        """Brings a source's next block to hand, and tells whether the mix goes on."""
        self._unseen.discard(source)
        if not (found := await anext(self._running[source], None)):
            del self._running[source]
            return bool(self._stop != "first")
        (rows, cursor), old = found, self._cursors[source]
        pending = (rows.address, rows.indices), *cursor.pending
        self._cursors[source] = cursor._replace(weight=old.weight, served=old.served, pending=pending)
        self._at_hand[source], self._ends[source] = rows, (old.served + rows.costs.sum()) / old.weight
        if not all(locate(at)[0] for at in [*(address.start for address, _ in pending), *cursor.next_coordinates()]):
            self._unseen.add(source)
        return True

    def _take(self, source: int) -> None:
        rows, cursor = self._at_hand[source], self._cursors[source]
        served = cursor.served + np.cumsum(rows.costs)
        due = (served - rows.costs / 2) / cursor.weight
        if not (count := int(np.searchsorted(due, self._time, side="right"))):
            return
        pending = cursor.pending[1:]
        if count < len(due):
            rest = self._at_hand[source] = rows.take(np.arange(count, len(due)))
            pending = (rest.address, rest.indices), *pending
        else:
            del self._at_hand[source]
            self._ends[source] = np.inf
        self._taken.append((rows.take(np.arange(count)), due[:count]))
        self._cursors[source] = cursor._replace(pending=pending, served=int(served[count - 1]))

    async def _blocks(self, source: int) -> AsyncGenerator[tuple[Rows, Cursor], None]:
        """One source's blocks that have rows, lap after lap."""
        chain, cursor = self._former.chains[source], self._cursors[source]
        had_rows, empty_laps = bool(cursor.pending or cursor.served), 0
        for block in cursor.pending:
            cursor = cursor._replace(pending=cursor.pending[1:])
            if len((rows := await _rows_at(chain, *block)).block):
                yield rows, cursor
        while empty_laps < _MOST_EMPTY_LAPS:
            empty_laps += 1
            async with aclosing(chain.blocks(cursor)) as blocks:
                async for rows, _, cursor in blocks:
                    if len(rows.block):
                        empty_laps, had_rows = 0, True
                        yield rows, cursor
            if self._stop == "first":
                return
            rank, world_size, lap = cursor.rank, cursor.world_size, cursor.next_lap
            if self._former.rules > 1 and world_size > 1 and not had_rows:  # It reads a whole lap by itself.
                cursor = await chain.reader.start(0, 1, _OWN_LAPS + (lap << 20) + rank)
                cursor = cursor._replace(rank=rank, world_size=world_size, next_lap=lap + 1)
            else:
                cursor = await chain.reader.start(rank, world_size, lap)
            had_rows = False
