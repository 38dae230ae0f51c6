"""Reads a source of known size: each rank gets a range of the parts, and reads several of them in turn."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from itertools import islice

from streamload.concurrency.context import PassContext, PerPass
from streamload.concurrency.tasks import Prefetcher
from streamload.data.columns import Array
from streamload.errors import StateError
from streamload.sources.block_task import BlockTask
from streamload.sources.cursor import WHOLE, Address, Cursor, Lane, Span, coordinate, lap_of, locate, rows_before
from streamload.sources.cut import REMOVED
from streamload.sources.lookahead import ComingParts
from streamload.sources.order import PartOrder, count_parts, each_part, equal_shares
from streamload.sources.source import ReadSettings, SourceReader, Traits

_REMEMBERED_ORDERS = 5
_BLOCKS_AHEAD = 16
"""How many blocks all open parts together may find before they are asked for."""


class SizedReader(SourceReader):
    """The base of readers that can tell all their parts ahead. A subclass orders the parts and finds their blocks."""

    def __init__(self, settings: ReadSettings, traits: Traits) -> None:
        super().__init__(settings, traits)
        # They are not kept longer, since a sequence may grow between passes.
        self._orders: PerPass[dict[tuple[int, int], PartOrder]] = PerPass()

    @abstractmethod
    async def _make_order(self, context: PassContext, epoch: int, lap: int) -> PartOrder:
        """The lap's parts in the order of reading."""

    @abstractmethod
    def _shard_blocks(
        self, context: PassContext, epoch: int, lap: int, shard: int, low: int, high: int, lanes: int
    ) -> AsyncGenerator[BlockTask, None]:
        """The shard's blocks that overlap the fractions from `low` to `high`, with fractions as their start and stop.

        `lanes` is how many parts are being read side by side.
        """

    @abstractmethod
    def _useful_lanes(self) -> int:
        """How many parts are worth reading in turn for the shuffle. It is asked after an order was made."""

    def _parts_opened_early(self, context: PassContext) -> int:
        """How many parts should be finding their blocks at once. It is 0 where finding a block never waits."""
        return 0

    def _horizon(self, context: PassContext, lanes: int) -> int:
        """How many blocks ahead of each lane a remote source opens what comes next. It is 0 for other sources."""
        return 0

    async def _order_for_shares(self, context: PassContext, epoch: int, lap: int) -> PartOrder:
        """The lap's order with the best extents that can be had, for cutting it among ranks."""
        return await self._order(context, epoch, lap)

    async def _order(self, context: PassContext, epoch: int, lap: int) -> PartOrder:
        orders = self._orders.get(context, dict)
        if (epoch, lap) not in orders:
            order = await self._make_order(context, epoch, lap)
            if len(orders) >= _REMEMBERED_ORDERS:
                del orders[next(iter(orders))]
            orders[epoch, lap] = order
        return orders[epoch, lap]

    async def _orders_by_lap(self, context: PassContext, epoch: int, cursor: Cursor) -> dict[int, PartOrder]:
        laps = {lap_of(start) for start, _ in cursor.unread_spans()}
        orders = {lap: await self._order(context, epoch, lap) for lap in laps}
        # A state cannot tell a file from a compressed copy whose size the store has not told.
        if any(locate(stop - 1)[1] >= len(orders[lap_of(start)]) for start, stop in cursor.unread_spans()):
            raise StateError("the shards have fewer parts than when the state was saved; are they compressed now?")
        return orders

    async def start(self, context: PassContext, epoch: int, rank: int, world_size: int, lap: int = 0) -> Cursor:
        if self.traits.sharded:
            rank, world_size = 0, 1
        order = await (self._order_for_shares if world_size > 1 else self._order)(context, epoch, lap)
        whole = [(coordinate(lap, 0), coordinate(lap, len(order)))] if len(order) else []
        turn = (rank + lap) % world_size if self.settings.rules.shares_laps_around else rank
        (share,) = equal_shares({lap: order}, whole, world_size, [turn], shuffle=self.settings.shuffle)
        return self._cursor(rank, world_size, share, lap + 1)

    async def reshard(self, context: PassContext, epoch: int, old: Sequence[Cursor], world_size: int) -> list[Cursor]:
        next_lap = max(cursor.next_lap for cursor in old)
        spans = [span for cursor in old for span in cursor.unread_spans()]
        for cursor in old:  # A rank also leaves its share of the laps that only others have begun.
            for lap in range(cursor.next_lap, next_lap):
                spans += (await self.start(context, epoch, cursor.rank, cursor.world_size, lap)).spans
        laps = {lap_of(start) for start, _ in spans}
        orders = {lap: await self._order_for_shares(context, epoch, lap) for lap in laps}
        shares = equal_shares(orders, spans, world_size, range(world_size), shuffle=self.settings.shuffle)
        return [self._cursor(rank, world_size, share, next_lap) for rank, share in enumerate(shares)]

    def _cursor(self, rank: int, world_size: int, spans: tuple[Span, ...], next_lap: int) -> Cursor:
        parts, lanes = count_parts(spans), self._useful_lanes() if self.settings.shuffle else 1
        if lanes > 1:  # The parts are read in equal waves, so that the epoch does not end on a few shards.
            waves = max(1, round(parts / lanes))
            lanes = max(1, -(-parts // waves))
        return Cursor(rank, world_size, spans, next_lap, most_lanes=lanes, end_together=lanes >= parts)

    async def latest_intake(self, context: PassContext, epoch: int) -> Span:
        """The coordinates, in the first lap, of the parts that have joined the epoch last."""
        order = await self._order(context, epoch, 0)
        return coordinate(0, order.intakes[-1]), coordinate(0, len(order))

    async def holds(self, context: PassContext, epoch: int, at: int) -> bool:
        lap, part, _ = locate(at)
        return bool((await self._order(context, epoch, lap)).shards[part] != REMOVED)

    async def block_span(self, context: PassContext, epoch: int, at: int) -> Span:
        async with aclosing(self.blocks(context, epoch, Cursor.of_block(Address(at)))) as found:
            async for task, _ in found:
                return task.start, task.stop
        return at, at  # It lies between two parts.

    async def remaining_extent(self, context: PassContext, epoch: int, cursor: Cursor) -> float:
        orders = await self._orders_by_lap(context, epoch, cursor)
        return sum([orders[lap_of(span[0])].extent_of(span) for span in cursor.unread_spans()])

    async def share_read(self, context: PassContext, epoch: int, cursor: Cursor, extents: Array | None = None) -> float:
        if extents is None:
            order = await self._order_for_shares(context, epoch, 0)
        else:
            order = replace(await self._order(context, epoch, 0), extents=extents)
        whole = order.extent_before(coordinate(0, len(order))) / cursor.world_size
        left = sum(order.extent_of(span) for span in cursor.unread_spans() if not lap_of(span[0]))
        return max(0.0, 1 - left / whole) if whole else 1.0

    async def _count_remaining(self, context: PassContext, epoch: int, cursor: Cursor, counts: Sequence[int]) -> int:
        """The stored rows that a cursor has left, given those of each shard."""
        orders, total = await self._orders_by_lap(context, epoch, cursor), 0
        for (start, stop), _ in each_part(orders, tuple(cursor.unread_spans())):
            lap, part, low = locate(start)
            rows = 0 if (shard := orders[lap].shards.item(part)) == REMOVED else counts[shard]
            total += self._samples_before(low + stop - start, rows) - self._samples_before(low, rows)
        return total

    def _samples_before(self, fraction: int, rows: int) -> int:
        """How many samples a shard of so many rows gives before a fraction of it."""
        return rows if fraction == WHOLE else max(0, rows_before(fraction, 0, WHOLE, rows) - self.settings.lag)

    async def blocks(
        self, context: PassContext, epoch: int, cursor: Cursor
    ) -> AsyncGenerator[tuple[BlockTask, Cursor], None]:
        """Keeps `most_lanes` parts open, and takes a block from each in turn, or from the one furthest behind."""
        orders = await self._orders_by_lap(context, epoch, cursor)
        lanes, spans, most = list(cursor.lanes), cursor.spans, cursor.most_lanes
        early = self._parts_opened_early(context) if context.reads_ahead else 0
        # The open parts, by the coordinate of their end, which does not move as they are read.
        opened: dict[int, Prefetcher[BlockTask] | AsyncGenerator[BlockTask, None]] = {}
        coming = ComingParts(most, early, self._horizon(context, most))

        def open_part(start: int, stop: int) -> None:
            if stop not in opened:
                tasks = self._part_blocks(context, epoch, orders[lap_of(start)], stop, locate(start)[2], most)
                depth = max(1, _BLOCKS_AHEAD // max(most, early))
                opened[stop] = Prefetcher(context.tasks, tasks, depth) if early else tasks

        def open_coming_parts() -> None:
            for span, _ in islice(each_part(orders, spans), coming.count):
                open_part(*span)

        try:
            while True:
                if not opened or (spans and len(lanes) < most):
                    for (start, stop), later_spans in islice(each_part(orders, spans), most - len(lanes)):
                        lanes.append(Lane(start, stop, start))
                        spans = later_spans
                    for lane in lanes:
                        open_part(*lane[:2])
                    open_coming_parts()
                if not lanes:
                    return
                at, stop, began = lanes.pop(_furthest_behind(lanes) if cursor.end_together else 0)
                task = await anext(opened[stop])
                if coming.note(task, began, stop):
                    open_coming_parts()
                if task.start < at or task.stop > stop:
                    task.own_span = max(at, task.start), min(stop, task.stop)
                task.extent = orders[lap_of(at)].extent_of((at, min(stop, task.stop)))
                if task.stop < stop:
                    lanes.append(Lane(task.stop, stop, began))
                else:
                    await opened.pop(stop).aclose()
                yield task, cursor._replace(spans=spans, lanes=tuple(lanes))
        finally:
            for tasks in opened.values():
                await tasks.aclose()

    async def _part_blocks(
        self, context: PassContext, epoch: int, order: PartOrder, stop: int, low: int, lanes: int
    ) -> AsyncGenerator[BlockTask, None]:
        """The blocks of one part's shard from the fraction `low` up to the coordinate `stop`, with coordinates."""
        lap, part, _ = locate(stop - 1)
        base = coordinate(lap, part)
        tasks = self._shard_blocks(context, epoch, lap, int(order.shards[part]), low, stop - base, lanes)
        async with aclosing(tasks):
            async for task in tasks:
                task.run, task.begins_shard, task.ends_shard = (epoch, base), task.start == 0, task.stop == WHOLE
                task.is_all = len(order) == 1 and task.begins_shard and task.ends_shard
                task.start += base
                task.stop += base
                if self.settings.row_windows:
                    task.blocks_before = partial(self._blocks_before, context, epoch, order, task.start, task.stop)
                yield task

    def _blocks_before(
        self, context: PassContext, epoch: int, order: PartOrder, start: int, stop: int
    ) -> list[AsyncGenerator[BlockTask, None]]:
        """See `BlockTask.blocks_before`. It is for the block from `start` to `stop`."""
        fraction = locate(start)[2]
        lows, back = [fraction - 1], 2 * (stop - start)
        while lows[-1] > 0:
            lows.append(max(0, fraction - back))
            back *= 4
        return [self._part_blocks(context, epoch, order, start, low, 1) for low in lows]


def _furthest_behind(lanes: list[Lane]) -> int:
    progress = [(at - began) / (stop - began) for at, stop, began in lanes]
    return progress.index(min(progress))
