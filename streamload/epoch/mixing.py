"""Interleaves sources so that each has its share at every point.

Each row is due at a time, which is the cost that its source has served up to its middle, divided by the source's
weight. Rows leave in the order of those times.
"""

from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import AsyncExitStack, aclosing
from typing import TypeAlias

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.epoch.position import Bits, MixProgress, StreamCursor, from_bits, to_bits
from streamload.epoch.stream import RankStream, Read
from streamload.errors import ReplayError
from streamload.sources.cursor import Address, Cursor, lap_of
from streamload.transforms.chain import SourceRows

_Pending: TypeAlias = tuple[tuple[Address, Bits], ...]


class MixStream(RankStream):
    """Reads a mix. It holds one block of each source at hand, and gives those of their rows that are due."""

    async def start(self, context: PassContext, epoch: int, rank: int, world_size: int) -> StreamCursor:
        cursors = await context.tasks.gather(reader.start(context, epoch, rank, world_size) for reader in self.readers)
        return StreamCursor(
            tuple(cursors), False, tuple(MixProgress(each.weight) for each in self.config.data.branches)
        )

    async def reshard(
        self, context: PassContext, epoch: int, old: Sequence[StreamCursor], world_size: int
    ) -> list[StreamCursor]:
        cursors, shares = [], []
        for source, reader in enumerate(self.readers):
            cursors.append(await reader.reshard(context, epoch, [each.sources[source] for each in old], world_size))
            pending = merge_pending(block for each in old for block in each.shares[source].pending)
            shares.append(
                [MixProgress(old[0].shares[source].weight, 0, own) for own in _share_out(pending, world_size)]
            )
        exhausted = all(each.exhausted for each in old)
        return [
            StreamCursor(tuple(each[rank] for each in cursors), exhausted, tuple(each[rank] for each in shares))
            for rank in range(world_size)
        ]

    async def remaining_extent(self, context: PassContext, epoch: int, cursor: StreamCursor) -> None:
        return None

    async def reads(self, context: PassContext, epoch: int, cursor: StreamCursor) -> AsyncGenerator[Read, None]:
        if cursor.exhausted:
            return
        cursors, shares, stop = list(cursor.sources), list(cursor.shares), self.config.data.stop
        at_hand: dict[int, SourceRows] = {}
        async with AsyncExitStack() as stack:
            running = {
                source: await stack.enter_async_context(aclosing(self._blocks(context, epoch, source, cursor)))
                for source, share in enumerate(shares)
                if share.weight
            }
            while True:
                for source in [source for source in running if source not in at_hand]:
                    if found := await anext(running[source], None):
                        at_hand[source], pending, cursors[source] = found
                        shares[source] = shares[source]._replace(pending=(_as_pending(at_hand[source]), *pending))
                    else:
                        del running[source]
                        if stop == "first":
                            running.clear()
                            break
                if not running or (stop == "all" and all(_seen_whole(cursors[i], shares[i]) for i in running)):
                    yield Read([], StreamCursor(tuple(cursors), True, tuple(shares)))
                    return
                yield _take_due(context, cursors, shares, at_hand)

    async def _blocks(
        self, context: PassContext, epoch: int, source: int, start: StreamCursor
    ) -> AsyncGenerator[tuple[SourceRows, _Pending, Cursor], None]:
        """One source's blocks that have rows, lap after lap, each with what is pending and the cursor after it."""
        chain, cursor, pending = self.chains[source], start.sources[source], start.shares[source].pending
        for number, (address, rows) in enumerate(pending):
            whole = await chain.block_at(context, epoch, address)
            if rows.bit_length() > len(whole):
                raise ReplayError
            yield whole.take(from_bits(rows)), pending[number + 1 :], cursor
        empty_laps = 0
        while empty_laps < self.rules.most_empty_laps:
            empty_laps += 1
            async with aclosing(chain.blocks(context, epoch, cursor)) as blocks:
                async for block, cursor, _ in blocks:
                    if len(block):
                        empty_laps = 0
                        yield block, (), cursor
            if self.config.data.stop == "first":
                return
            cursor = await chain.reader.start(context, epoch, cursor.rank, cursor.world_size, cursor.next_lap)


def _take_due(
    context: PassContext, cursors: list[Cursor], shares: list[MixProgress], at_hand: dict[int, SourceRows]
) -> Read:
    """Takes the rows that are due before any row that is not read yet, and updates `shares` and `at_hand`."""
    costs = {source: np.asarray(rows.mix_costs) for source, rows in at_hand.items()}
    served = {source: shares[source].served + np.cumsum(costs[source]) for source in at_hand}
    horizon = min(totals[-1] / shares[source].weight for source, totals in served.items())
    taken, times, repeats = [], [], 0
    for source in sorted(at_hand):
        rows, share = at_hand.pop(source), shares[source]
        due = (served[source] - costs[source] / 2) / share.weight
        count, pending = int(np.searchsorted(due, horizon, side="right")), share.pending[1:]
        if count < len(due):
            at_hand[source] = rows.take(np.arange(count, len(due))) if count else rows
            pending = (_as_pending(at_hand[source]), *pending)
        if count:
            taken.append(rows if count == len(due) else rows.take(np.arange(count)))
            times.append(due[:count])
            shares[source] = share._replace(pending=pending, served=int(served[source][count - 1]))
            repeats += count if lap_of(rows.address.start) else 0
    context.counters.add("repeated", repeats)
    order = np.argsort(np.concatenate(times), kind="stable")
    return Read(taken, StreamCursor(tuple(cursors), False, tuple(shares)), order=order, repeats=bool(repeats))


def _as_pending(rows: SourceRows) -> tuple[Address, Bits]:
    return rows.address, to_bits(rows.indices)


def _seen_whole(cursor: Cursor, share: MixProgress) -> bool:
    """Whether nothing is left of a source's first lap."""
    return all(map(lap_of, [*(address.start for address, _ in share.pending), *cursor.next_coordinates()]))


def merge_pending(blocks: Iterable[tuple[Address, Bits]]) -> _Pending:
    """The same rows with each block named once, in the order of reading."""
    rows: dict[Address, Bits] = {}
    for address, bits in blocks:
        rows[address] = rows.get(address, 0) | bits
    return tuple(sorted(rows.items(), key=lambda block: block[0].start))


def _share_out(pending: _Pending, world_size: int) -> list[_Pending]:
    """Gives each rank an equal number of the rows, in as few blocks as can be."""
    total, before = sum(bits.bit_count() for _, bits in pending), 0
    shares: list[list[tuple[Address, Bits]]] = [[] for _ in range(world_size)]
    for address, bits in pending:
        rows = from_bits(bits)
        owners = (before + np.arange(len(rows))) * world_size // total
        for rank in np.unique(owners).tolist():
            shares[rank].append((address, to_bits(rows[owners == rank])))
        before += len(rows)
    return [tuple(share) for share in shares]
