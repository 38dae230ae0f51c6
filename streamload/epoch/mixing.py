"""Interleaves sources so that each has its share at every point.

Each row is due at a time, which is the cost that its source has served up to its middle, divided by the source's
weight. Rows leave in the order of those times.
"""

import warnings
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.columns import Array
from streamload.data.order_rules import OrderRules
from streamload.epoch.config import Config
from streamload.epoch.position import Bits, BlockRows, MixProgress, StreamCursor, from_bits, shared_out, to_bits
from streamload.epoch.stream import RankStream, Read
from streamload.errors import StreamloadError
from streamload.sources.cursor import Address, Cursor, lap_of
from streamload.sources.cut import Cut
from streamload.transforms.source_rows import SourceRows

_OWN_LAPS, _RANK_BITS = 1 << 56, 20
"""Laps from the first number on are each read by a single rank, whose number is in their lowest bits."""


class MixStream(RankStream):
    """Reads a mix. It holds one block of each source at hand, and gives those of their rows that are due."""

    def __init__(self, config: Config, rules: OrderRules, cuts: Sequence[Cut | None] = ()) -> None:
        super().__init__(config, rules, cuts)
        self._empty: set[int] = set()
        """The sources that were found to have no row for any rank."""

    async def start(self, context: PassContext, epoch: int, rank: int, world_size: int) -> StreamCursor:
        cursors = await context.tasks.gather(reader.start(context, epoch, rank, world_size) for reader in self.readers)
        return StreamCursor(
            tuple(cursors), False, tuple(MixProgress(each.weight) for each in self.config.data.branches)
        )

    async def _reshard_sources(
        self, context: PassContext, epoch: int, old: Sequence[StreamCursor], world_size: int
    ) -> list[StreamCursor]:
        cursors, shares = [], []
        for source, reader in enumerate(self.readers):
            cursors.append(await reader.reshard(context, epoch, [each.sources[source] for each in old], world_size))
            pending = shared_out((block for each in old for block in each.shares[source].pending), world_size)
            shares.append([MixProgress(old[0].shares[source].weight, 0, own) for own in pending])
        ended = all(each.ended for each in old)
        return [
            StreamCursor(tuple(each[rank] for each in cursors), ended, tuple(each[rank] for each in shares))
            for rank in range(world_size)
        ]

    async def remaining_extent(self, context: PassContext, epoch: int, cursor: StreamCursor) -> None:
        return None

    def share_of(self, shares: Sequence[float | None]) -> float | None:
        own = [share for share, branch in zip(shares, self.config.data.branches, strict=True) if branch.weight]
        known = [share for share in own if share is not None]
        if not known or self.config.data.stop == "never":
            return None
        return max(known) if self.config.data.stop == "first" else min(known)

    async def _read_sources(
        self, context: PassContext, epoch: int, cursor: StreamCursor, *, counted: bool
    ) -> AsyncGenerator[Read, None]:
        stop, few = self.config.data.stop, self.rules.few_sources
        mixer, self._empty = _Mixer(cursor), set()
        async with AsyncExitStack() as stack:
            running = {
                source: await stack.enter_async_context(aclosing(self._blocks(context, epoch, source, cursor, counted)))
                for source, share in enumerate(cursor.shares)
                if share.weight
            }

            async def refill(source: int) -> bool:
                """Brings a source's next block to hand, and tells whether the mix goes on."""
                if found := await anext(running[source], None):
                    mixer.hold(source, *found)
                else:
                    del running[source]
                    mixer.unseen.discard(source)
                return found is not None or stop != "first"

            # A read cuts a piece off every source's block. So that this costs no more than the blocks do, a read of
            # many sources first takes as many whole blocks.
            whole_blocks = len(running) // 2 if few and len(running) > few else 0
            while True:
                empty = [source for source in running if source not in mixer.at_hand]
                if whole_blocks:
                    goes_on = all(await context.tasks.gather(map(refill, empty)))
                else:
                    goes_on = True
                    for source in empty:
                        goes_on = goes_on and await refill(source)
                for _ in range(whole_blocks):
                    if not goes_on or not running or (stop == "all" and not mixer.unseen):
                        break
                    goes_on = await refill(mixer.take_earliest())
                ends = not goes_on or not running or (stop == "all" and not mixer.unseen)
                read = mixer.read(last=ends)
                context.counters.add("repeated", read.repeats * counted)
                yield read
                if ends:
                    return

    async def _blocks(
        self, context: PassContext, epoch: int, source: int, start: StreamCursor, counted: bool
    ) -> AsyncGenerator[tuple[SourceRows, BlockRows, Cursor], None]:
        """One source's blocks that have rows, lap after lap, each with what is pending and the cursor after it."""
        chain, cursor, pending = self.chains[source], start.sources[source], start.shares[source].pending
        for number, (address, rows) in enumerate(pending):
            if len(block := await chain.rows_at(context, epoch, address, from_bits(rows))):
                yield block, pending[number + 1 :], cursor
        had_rows, empty_laps = bool(pending or start.shares[source].served), 0
        ever_had_rows, was_whole = had_rows, False
        while empty_laps < self.rules.most_empty_laps:
            empty_laps += 1
            async with aclosing(chain.blocks(context, epoch, cursor, counted=counted and not was_whole)) as blocks:
                async for block, cursor, _ in blocks:
                    if len(block):
                        empty_laps, had_rows, ever_had_rows = 0, True, True
                        yield block, (), cursor
            if self.config.data.stop == "first":
                break
            rank, world_size, lap = cursor.rank, cursor.world_size, cursor.next_lap
            if was_whole := self.rules.shares_laps_around and world_size > 1 and not had_rows:
                # The other ranks have all the rows. This one reads them too, in a lap whose number is its own.
                cursor = await chain.reader.start(context, epoch, 0, 1, _OWN_LAPS + (lap << _RANK_BITS) + rank)
                cursor = cursor._replace(rank=rank, world_size=world_size, next_lap=lap + 1)
            else:
                cursor = await chain.reader.start(context, epoch, rank, world_size, lap)
            had_rows = False
        if not ever_had_rows:
            await self._report_if_empty(context, epoch, source)

    async def _report_if_empty(self, context: PassContext, epoch: int, source: int) -> None:
        """Raises or warns if a source that has given this rank no row has none for any rank."""
        chain = self.chains[source]
        if chain.reader.traits.once:
            if context.world_size > 1 and not chain.reader.traits.sharded:
                return
        else:
            whole = await chain.reader.start(context, epoch, 0, 1)
            async with aclosing(chain.blocks(context, epoch, whole, counted=False)) as blocks:
                async for block, _, _ in blocks:
                    if len(block):
                        return
        data = self.config.data
        message = f"source {data.labels[source]!r} of the mix, {data.branches[source].source!r}, gives no sample"
        if self.config.data.stop == "first":
            raise StreamloadError(f"{message}, so the mix ends at once; give it the weight 0 to leave it out")
        self._empty.add(source)
        if len(self._empty) == sum(branch.weight > 0 for branch in self.config.data.branches):
            raise StreamloadError("no source of the mix gives a sample, so it can never give a batch")
        warnings.warn(f"{message}, so the mix misses its weights", stacklevel=1)


def new_stream(config: Config, rules: OrderRules, cuts: Sequence[Cut | None] = ()) -> RankStream:
    """A stream of the kind that the data set needs."""
    return (MixStream if config.data.is_mix else RankStream)(config, rules, cuts)


class _Mixer:
    """Holds a block of each source, and takes their rows in the order in which they are due."""

    def __init__(self, cursor: StreamCursor) -> None:
        self._cursors, self._shares = list(cursor.sources), list(cursor.shares)
        self.at_hand: dict[int, SourceRows] = {}
        self._ends = np.full(len(self._shares), np.inf)
        """For each source, the time at which its block is used up."""
        self.unseen = {source for source, share in enumerate(self._shares) if share.weight}
        """The sources that have something left of their first lap."""
        self.taken: list[tuple[SourceRows, Array]] = []
        """The rows of the coming read, with the times at which they are due."""
        self._time = 0.0

    def hold(self, source: int, rows: SourceRows, pending: BlockRows, cursor: Cursor) -> None:
        """Makes these a source's rows at hand. `pending` and `cursor` are what it has after them."""
        share = self._shares[source] = self._shares[source]._replace(pending=(_as_pending(rows), *pending))
        self.at_hand[source], self._cursors[source] = rows, cursor
        self._ends[source] = (share.served + np.asarray(rows.mix_costs).sum()) / share.weight
        if _seen_whole(cursor, share):
            self.unseen.discard(source)
        else:
            self.unseen.add(source)

    def take_earliest(self) -> int:
        """Takes the block that is used up first, and returns its source."""
        source = int(self._ends.argmin())
        self._time = self._ends[source]
        self._take(source)
        return source

    def read(self, *, last: bool) -> Read:
        """All that was taken, and the other rows that are due by then. Unless `last`, it uses up one more block."""
        if not last:
            self._time = self._ends.min()
        for source in sorted(self.at_hand) if self.taken or not last else ():
            self._take(source)
        taken, self.taken = self.taken, []
        order = np.argsort(np.concatenate([times for _, times in taken]), kind="stable") if taken else None
        repeats = sum(len(rows) for rows, _ in taken if lap_of(rows.address.start))
        cursor = StreamCursor(tuple(self._cursors), last, tuple(self._shares))
        return Read([rows for rows, _ in taken], cursor, order=order, repeats=repeats)

    def _take(self, source: int) -> None:
        """Takes those of a source's rows at hand that are due by now."""
        rows, share = self.at_hand[source], self._shares[source]
        costs = np.asarray(rows.mix_costs)
        served = share.served + np.cumsum(costs)
        due = (served - costs / 2) / share.weight
        if not (count := int(np.searchsorted(due, self._time, side="right"))):
            return
        pending = share.pending[1:]
        if count < len(due):
            rows, self.at_hand[source] = rows.take(np.arange(count)), rows.take(np.arange(count, len(due)))
            pending = (_as_pending(self.at_hand[source]), *pending)
        else:
            del self.at_hand[source]
            self._ends[source] = np.inf
        self.taken.append((rows, due[:count]))
        self._shares[source] = share._replace(pending=pending, served=int(served[count - 1]))


def _as_pending(rows: SourceRows) -> tuple[Address, Bits]:
    return rows.address, to_bits(rows.indices)


def _seen_whole(cursor: Cursor, share: MixProgress) -> bool:
    """Whether nothing is left of a source's first lap."""
    return all(map(lap_of, [*(address.start for address, _ in share.pending), *cursor.next_coordinates()]))
