"""Takes each pool's new rows from a rank's sources: from a single one, or from those of a mix in their shares.

In a mix, each row is due at a time, which is the cost that its source has served up to its middle, divided by the
source's weight. A pool has the rows that are due by some time.
"""

import heapq
import math
import warnings
from collections import defaultdict, deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.concurrency.tasks import Prefetcher
from streamload.data.columns import Array, Indices
from streamload.engine.budget import PoolBudget
from streamload.engine.caps import read_capped
from streamload.engine.lanes import read_share
from streamload.engine.remainder import Remainder, Share, Waiting
from streamload.engine.setup import Setup
from streamload.engine.sharing import lap_share
from streamload.engine.starvation import Starvation
from streamload.engine.weights import awaited_weights
from streamload.errors import StreamloadError
from streamload.transforms.source_rows import SourceRows

_OWN_LAPS, _RANK_BITS = 1 << 56, 20
"""Laps from the first number on are each read by a single rank, whose number is in their lowest bits."""
_SOURCES_READ_AHEAD = 8
"""A source with this share of a mix, as one in so many, is read ahead as if alone. Of the others, so many are."""
_MOST_EMPTY_LAPS = 8
"""After so many laps without a row of a source, a rank's mix goes on without it."""


class Taken(NamedTuple):
    """The new rows of one pool."""

    rows: list[SourceRows]
    order: Indices | None
    """How a mix interleaves them."""
    shares: tuple[Share, ...]
    """What the sources have left."""
    ended: bool


class Feed:
    """Reads a single source ahead, from a remainder on. Close it when it is done."""

    def __init__(
        self, setup: Setup, context: PassContext, left: Remainder, rank: int, world_size: int, *, counted: bool
    ) -> None:
        self._setup, self._context, self._counted = setup, context, counted
        self._rank, self._world_size, self._shares = rank, world_size, list(left.shares)
        self._blocks = [self._read(source, share) for source, share in enumerate(left.shares)]
        self.starvation = Starvation("a filter has left out, or the sampler has dropped, every row")

    def _read(self, source: int, share: Share) -> AsyncGenerator[tuple[SourceRows, Share], None]:
        return read_share(self._setup.chains[source], self._context, share, counted=self._counted)

    async def take(self, left: Remainder, budget: PoolBudget) -> Taken:
        """The rows of the next pool. `left` must have the shares that the last one has left."""
        taken, (share,), is_live = [], left.shares, self._setup.traits.live
        while not share.is_empty:
            if is_live:
                self._context.rows_wanted = max(1, budget.missing_rows)
            rows, share = await anext(self._blocks[0])
            if len(rows):
                taken.append(rows)
            elif budget.missing_rows > 0:
                self.starvation.lost(self._setup.readers[0].settings.block_rows, left)
            if budget.add(rows):
                break
        return Taken(taken, None, (share,), share.is_empty)

    async def aclose(self) -> None:
        for blocks in self._blocks:
            await blocks.aclose()


class MixFeed(Feed):
    """Reads a mix. A block of which only some rows are due goes back to its source as a half-used one."""

    def __init__(
        self, setup: Setup, context: PassContext, left: Remainder, rank: int, world_size: int, *, counted: bool
    ) -> None:
        super().__init__(setup, context, left, rank, world_size, counted=counted)
        self._contexts = [replace(context) for _ in left.shares]
        self._looks_ahead = setup.traits.seekable and context.reads_ahead
        # Each has a task of its own, so it can be closed while it is being read, as when another has raised.
        self._sources = [Prefetcher(context.tasks, blocks, 0) for blocks in self._blocks]
        self._at_hand: dict[int, deque[SourceRows]] = defaultdict(deque)
        """Each source's rows that were read and are in no pool. A remainder has them as its first half-used blocks."""
        self._ends: dict[int, Share] = {}
        """What each source had left at the end of the latest lap that was read."""
        self._empty: set[int] = set()
        """The sources that were found to have no row for any rank."""

    async def take(self, left: Remainder, budget: PoolBudget) -> Taken:
        if left.ended:
            return Taken([], None, left.shares, True)
        # A new epoch would begin a paused source anew, so the mix waits for its turn, or at its caps takes it early.
        data = self._setup.config.data
        awaited = {} if data.stop == "first" else awaited_weights(left, data)
        if not (awaited and all(share.has_reached_its_cap for share in left.shares if share.weight)):
            return await self._take(left, budget, goes_on=bool(awaited))
        shares = (share._replace(weight=awaited.get(source, 0)) for source, share in enumerate(left.shares))
        taken = await self._take(left._replace(shares=tuple(shares)), budget, goes_on=False)
        pairs = zip(taken.shares, left.shares, strict=True)
        return taken._replace(shares=tuple(new._replace(weight=old.weight) for new, old in pairs))

    async def _take(self, left: Remainder, budget: PoolBudget, *, goes_on: bool) -> Taken:
        config, stop = self._setup.config, self._setup.config.data.stop
        stop = "never" if goes_on else stop
        running = [source for source, share in enumerate(left.shares) if share.weight]
        unseen = {source for source in running if left.shares[source].has_first_lap}
        held: dict[int, list[SourceRows]] = {source: [] for source in running}
        served = {source: left.shares[source].served for source in running}
        # By the time at which each source's rows at hand are used up. Before its first block, that is the start.
        turns = sorted((served[source] / left.shares[source].weight, source) for source in running)
        for source in running:
            self._contexts[source].share_ahead = min(1, _SOURCES_READ_AHEAD * left.shares[source].weight)
        if len(running) > 1 and not self._setup.traits.once:  # So that their first blocks load side by side.
            await self._context.tasks.gather(self._bring_to_hand(source) for source in running)
        time, ended, first = turns[0][0], stop == "all" and not unseen, running[0]
        while turns and not ended:
            time, source = turns[0]
            if held[source] and budget.add(held[source][-1]):
                break
            self._contexts[source].rows_wanted = max(1, budget.missing_rows)
            for _, soon in turns[1:_SOURCES_READ_AHEAD] if self._looks_ahead and held[source] else ():
                if not self._at_hand[soon] and self._contexts[soon].share_ahead < 1:
                    self._sources[soon].begin_next()
            await self._bring_to_hand(source)
            at_hand = self._at_hand[source]
            rows, repeats = at_hand[0] if at_hand else None, all(each.range.lap for each in at_hand)
            if source in unseen and (rows is None or (repeats and not self._shares[source].has_first_lap)):
                unseen.remove(source)
                ended = (stop == "first" and rows is None) or (stop == "all" and not unseen)
                # A pool's order is not that of the reading, so a repeat in it could come before the row's first time.
                if ended or (rows and held[source] and (config.shuffle or self._setup.needs_pool)):
                    first = source
                    break
            if rows is None:
                heapq.heappop(turns)
                ended = stop == "first" or not turns
                continue
            held[source].append(at_hand.popleft())
            served[source] += _cost(rows)
            heapq.heapreplace(turns, (served[source] / left.shares[source].weight, source))
        # Samplers leave the rows read last to wait, which should not be those of a source that is about to repeat.
        due = [
            each for source in sorted(running, key=first.__ne__) for each in self._due(left, source, held[source], time)
        ]
        taken, times = [rows for rows, _ in due], [own for _, own in due]
        order = (
            np.lexsort((np.repeat([rows.source for rows in taken], list(map(len, taken))), np.concatenate(times)))
            if due
            else None
        )
        self._context.counters.add("repeated", self._counted * sum(len(rows) for rows in taken if rows.range.lap))
        shares, costs = list(left.shares), [0] * len(left.shares)
        for rows in taken:
            costs[rows.source] += _cost(rows)
        for source in running:
            shares[source] = self._share(source, shares[source], costs[source])
        is_capped = goes_on and all(shares[source].has_reached_its_cap for source in running)
        return Taken(taken, order, tuple(shares), ended and not is_capped)

    def take_back(self, left: Remainder, waited: list[SourceRows]) -> Remainder:
        """The remainder once its waiting rows have gone back to their sources, which other weights may not want."""
        shares = list(left.shares)
        for rows in reversed(waited):
            self._at_hand[rows.source].appendleft(rows)
        for source in {rows.source for rows in waited}:
            cost = sum(_cost(rows) for rows in waited if rows.source == source)
            shares[source] = self._share(source, shares[source], -cost)
        self._context.counters.add("repeated", -self._counted * sum(len(rows) for rows in waited if rows.range.lap))
        return left._replace(shares=tuple(shares), waiting=Waiting())

    def _share(self, source: int, before: Share, cost: int) -> Share:
        """What a source has left now, when it has served so much more than `before`."""
        own = self._shares[source]
        halves = *(each.half_used() for each in self._at_hand[source]), *own.half_used
        return own._replace(
            half_used=halves, weight=before.weight, is_paused=before.is_paused, served=before.served + cost
        )

    async def aclose(self) -> None:
        for source in self._sources:
            source.close()

    async def _bring_to_hand(self, source: int) -> None:
        if not self._at_hand[source]:
            rows, self._shares[source] = await anext(self._sources[source], None) or (None, self._ends[source])
            self._at_hand[source] += [] if rows is None else [rows]

    def _due(self, left: Remainder, source: int, held: list[SourceRows], time: float) -> list[tuple[SourceRows, Array]]:
        """Those of a source's rows at hand that are due by a time, with their own times. It puts the others back."""
        due, share, served = [], left.shares[source], left.shares[source].served
        for rows in held:
            costs = np.asarray(rows.mix_costs)
            ends = served + np.cumsum(costs)
            times, served = (ends - costs / 2) / share.weight, int(ends[-1])
            if (count := int(np.searchsorted(times, time, side="right"))) < len(rows):
                self._at_hand[source].appendleft(rows.take(np.arange(count, len(rows))))
                rows = rows.take(np.arange(count))
            if count:
                due.append((rows, times[:count]))
        return due

    async def _read(self, source: int, share: Share) -> AsyncGenerator[tuple[SourceRows, Share], None]:
        """One source's blocks that have rows, lap after lap."""
        setup, context, rank, world_size = self._setup, self._contexts[source], self._rank, self._world_size
        chain, repeats = setup.chains[source], setup.config.data.branches[source].repeats
        laps = repeats or (1 if setup.config.data.stop == "first" else math.inf)
        had_rows = ever_had_rows = bool(share.half_used or share.served)
        empty_laps, is_own_lap = 0, False
        while empty_laps < _MOST_EMPTY_LAPS:
            empty_laps += 1
            async with aclosing(
                read_capped(setup, context, source, share, rank, world_size, counted=self._counted)
                if repeats
                else read_share(chain, context, share, counted=self._counted and not is_own_lap)
            ) as blocks:
                async for rows, share in blocks:
                    if len(rows):
                        empty_laps, had_rows, ever_had_rows = 0, True, True
                        yield rows, share
            self._ends[source] = share
            if share.next_lap >= laps:
                break
            if source in setup.forward:
                setup.forward[source].begin(share.order.epoch, share.next_lap)
            if is_own_lap := world_size > 1 and not had_rows and not repeats:
                # The other ranks have all the rows. This one reads them too, in a lap whose number is its own.
                queue = await chain.reader.ranges(
                    context, share.order, _OWN_LAPS + (share.next_lap << _RANK_BITS) + rank
                )
            else:
                queue = await lap_share(chain.reader, context, share.order, share.next_lap, rank, world_size)
            share, had_rows = share._replace(queue=queue, next_lap=share.next_lap + 1), False
        if not ever_had_rows:
            await self._report_if_empty(source, share)

    async def _report_if_empty(self, source: int, share: Share) -> None:
        """Raises or warns if a source that has given this rank no row has none for any rank."""
        chain, data = self._setup.chains[source], self._setup.config.data
        if chain.reader.traits.once:
            if self._world_size > 1 and not chain.reader.traits.sharded:
                return
        else:
            whole = Share(share.order, await chain.reader.ranges(self._context, share.order, 0))
            async with aclosing(read_share(chain, self._context, whole)) as blocks:
                async for rows, _ in blocks:
                    if len(rows):
                        return
        message = f"source {data.labels[source]!r} of the mix, {data.branches[source].source!r}, gives no sample"
        if data.stop == "first":
            raise StreamloadError(f"{message}, so the mix ends at once; give it the weight 0 to leave it out")
        self._empty.add(source)
        if len(self._empty) == sum(branch.is_used for branch in data.branches):
            raise StreamloadError("no source of the mix gives a sample, so it can never give a batch")
        warnings.warn(f"{message}, so the mix misses its weights", stacklevel=1)


def _cost(rows: SourceRows) -> int:
    return int(np.asarray(rows.mix_costs).sum())


def new_feed(setup: Setup, context: PassContext, left: Remainder, rank: int, world_size: int, *, counted: bool) -> Feed:
    """A feed of the kind that the data set needs. Iterables are told what is left, and whether a new epoch begins."""
    for source, reader in setup.forward.items():
        if not left.pools:
            reader.begin(left.epoch, 0)
        reader.resume(left.epoch, left.ranges_of(source), left.shares[source].snapshot)
    return (MixFeed if setup.config.data.is_mix else Feed)(setup, context, left, rank, world_size, counted=counted)
