"""Interleaves sources so that each has its share at every point.

Each row is due at a time: what its source has served before it, over the source's weight. Rows leave in that order.
"""

from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing
from typing import Any

import numpy as np

from streamload.concurrency.context import Run
from streamload.epoch.position import Head, MixCursor, Place, Track, from_bits, to_bits
from streamload.epoch.stream import Feed, Read
from streamload.sources.source import Address, Cursor, locate
from streamload.transforms.chain import Portion

# A rank may have no row of a tiny source. After so many empty laps, it goes on without it.
_EMPTY_LAPS = 8


class MixFeed(Feed):
    @property
    def _weights(self) -> list[float]:
        return [branch.weight for branch in self.data.branches]

    async def start(self, run: Run, epoch: int, rank: int, world: int) -> Place:
        cursors = await run.tasks.gather(supply.start(run, epoch, rank, world) for supply in self.supplies)
        return MixCursor(tuple(map(Track, self._weights, cursors)))

    def is_reweighted(self, place: Any) -> bool:
        return not np.allclose([track.weight for track in place.tracks], self._weights, rtol=1e-12, atol=0)

    def reweighted(self, place: MixCursor, unused: Sequence[tuple[int, Address, int]]) -> MixCursor:
        """With this mix's weights, and with rows that were pooled but not given put back, by source."""
        tracks = []
        for source, (track, weight) in enumerate(zip(place.tracks, self._weights, strict=True)):
            heads = [*track.heads, *(Head(address, rows) for each, address, rows in unused if each == source)]
            tracks.append(Track(weight, track.cursor, _merged(heads)))
        return MixCursor(tuple(tracks))

    async def deal(self, run: Run, epoch: int, places: Sequence[Any], world: int) -> Sequence[Place]:
        tracks: list[list[Track]] = [[] for _ in range(world)]
        for source, supply in enumerate(self.supplies):
            old = [place.tracks[source] for place in places]
            cursors = await supply.deal(run, epoch, [track.cursor for track in old], world)
            heads = _merged([head for track in old for head in track.heads])
            for rank, own in enumerate(_shared_out(heads, world)):
                tracks[rank].append(Track(old[0].weight, cursors[rank], own))
        return [MixCursor(tuple(own), all(place.exhausted for place in places)) for own in tracks]

    async def left(self, run: Run, epoch: int, place: Any) -> None:
        return None

    async def rows(self, run: Run, epoch: int, place: Any, *, cheaply: bool) -> None:
        return None

    def cursors(self, place: Any) -> list[tuple[Cursor, list[int]]]:
        return [(track.cursor, [head.address.x for head in track.heads]) for track in place.tracks]

    async def _portions(self, run: Run, epoch: int, source: int, track: Track) -> AsyncGenerator[Any, None]:
        """The source's portions that have rows, each with the heads and the cursor after it."""
        chain, cursor = self.chains[source], track.cursor
        for index, head in enumerate(track.heads):
            portion = (await chain.revisit(run, epoch, head.address)).take(from_bits(head.rows))
            yield portion, track.heads[index + 1 :], cursor
        empty_laps = 0
        while empty_laps < _EMPTY_LAPS:
            empty_laps += 1
            async with aclosing(chain.portions(run, epoch, cursor)) as portions:
                async for portion, cursor, _ in portions:
                    if len(portion.rows):
                        empty_laps = 0
                        yield portion, (), cursor
            if self.data.stop == "first":
                return
            cursor = await chain.supply.start(run, epoch, cursor.rank, cursor.world, cursor.lap)

    async def reads(self, run: Run, epoch: int, place: Any) -> AsyncGenerator[Read, None]:
        if place.exhausted:
            return
        tracks: list[Track] = list(place.tracks)
        at_hand: dict[int, Portion] = {}
        async with AsyncExitStack() as stack:
            streams = {
                source: await stack.enter_async_context(aclosing(self._portions(run, epoch, source, track)))
                for source, track in enumerate(tracks)
                if track.weight
            }
            while True:
                for source in [source for source in streams if source not in at_hand]:
                    if found := await anext(streams[source], None):
                        at_hand[source], heads, cursor = found
                        heads = (Head(at_hand[source].address, to_bits(at_hand[source].rows)), *heads)
                        tracks[source] = tracks[source]._replace(heads=heads, cursor=cursor)
                    else:
                        del streams[source]
                        if self.data.stop == "first":
                            streams.clear()
                            break
                if not streams or (self.data.stop == "all" and all(_seen_whole(tracks[each]) for each in streams)):
                    yield Read([], MixCursor(tuple(tracks), exhausted=True))
                    return
                yield _take_due(run, tracks, at_hand)


def _take_due(run: Run, tracks: list[Track], at_hand: dict[int, Portion]) -> Read:
    """Takes the rows that are due before any that is not read yet."""
    served = {source: tracks[source].served + np.cumsum(portion.costs) for source, portion in at_hand.items()}  # type: ignore[arg-type]
    horizon = min(totals[-1] / tracks[source].weight for source, totals in served.items())
    portions, times, repeats = [], [], 0
    for source in sorted(at_hand):
        portion, track = at_hand.pop(source), tracks[source]
        assert portion.costs is not None
        due = (served[source] - portion.costs / 2) / track.weight
        count = int(np.searchsorted(due, horizon, side="right"))
        heads = track.heads[1:]
        if count < len(due):
            at_hand[source] = portion.take(np.arange(count, len(due))) if count else portion
            heads = (Head(portion.address, to_bits(at_hand[source].rows)), *heads)
        if count:
            portions.append(portion if count == len(due) else portion.take(np.arange(count)))
            times.append(due[:count])
            tracks[source] = track._replace(heads=heads, served=int(served[source][count - 1]))
            repeats += count if locate(portion.address.x)[0] else 0
    run.tally.add("repeated", repeats)
    order = np.argsort(np.concatenate(times), kind="stable")
    return Read(portions, MixCursor(tuple(tracks)), order=order, repeats=bool(repeats))


def _seen_whole(track: Track) -> bool:
    cursor = track.cursor
    coming = [*(head.address.x for head in track.heads), *(span[0] for span in (*cursor.spans, *cursor.lanes))]
    return all(locate(x)[0] for x in coming) and all(lap for lap, _, _ in cursor.stripes)


def _merged(heads: list[Head]) -> tuple[Head, ...]:
    rows: dict[Address, int] = {}
    for head in heads:
        rows[head.address] = rows.get(head.address, 0) | head.rows
    return tuple(Head(address, rows[address]) for address in sorted(rows, key=lambda address: address.x))


def _shared_out(heads: tuple[Head, ...], world: int) -> list[tuple[Head, ...]]:
    """Equal numbers of rows for each rank, in as few blocks as can be."""
    total, before = sum(head.rows.bit_count() for head in heads), 0
    shares: list[list[Head]] = [[] for _ in range(world)]
    for head in heads:
        rows = from_bits(head.rows)
        owners = (before + np.arange(len(rows))) * world // total
        for rank in np.unique(owners).tolist():
            shares[rank].append(Head(head.address, to_bits(rows[owners == rank])))
        before += len(rows)
    return [tuple(share) for share in shares]
