"""Reads one source's share: its half-used blocks, and then its ranges, several side by side for the shuffle."""

import asyncio
import heapq
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from operator import attrgetter
from typing import TypeAlias

from streamload.concurrency.context import PassContext
from streamload.concurrency.tasks import Prefetcher
from streamload.data.columns import Indices
from streamload.engine.remainder import Lane, Share
from streamload.sources.block_task import BlockTask
from streamload.sources.ranges import SIZE, HalfUsed, Order, as_ranges
from streamload.transforms.chain import TransformChain
from streamload.transforms.source_rows import SourceRows

_Reading: TypeAlias = "Prefetcher[tuple[BlockTask, Lane]] | AsyncGenerator[tuple[BlockTask, Lane], None]"
_MOST_OPENED_EARLY = 16
_RANGES, _SIZE = attrgetter("ranges"), attrgetter("size")


def read_share(
    chain: TransformChain, context: PassContext, share: Share, *, counted: bool = False, width: int | None = None
) -> AsyncGenerator[tuple[SourceRows, Share], None]:
    """The samples of each block, with what is left after it. Reading on from any of those shares gives the same.

    `counted` enters the blocks in the stats, and `width` overrides the number of lanes.
    """
    return chain.rows(context, share.order.epoch, _find(chain, context, share, width), counted=counted)


async def _find(
    chain: TransformChain, context: PassContext, share: Share, width: int | None
) -> AsyncGenerator[tuple[BlockTask, HalfUsed | None, Share], None]:
    order, queue, halves, others = share.order, share.queue, share.half_used, share[4:]
    for number, half in enumerate(halves):
        async with aclosing(chain.find(context, order, half)) as tasks:
            async for task in tasks:
                yield task, half, share._replace(half_used=halves[number + 1 :])
    if not (share.lanes or len(queue)):
        return
    width = width or (await chain.reader.lanes(context) if chain.reader.settings.shuffle else 1)
    opener = _Opener(chain, context, order, width)
    opening = [opener.open(lane, scatter=False) for lane in share.lanes]
    try:
        while opening or len(queue):
            if not opening:
                count = _wave(len(queue), width)
                opening, queue = opener.take(queue, count), queue[count:]
            lanes, readings = map(list, zip(*[await each for each in opening], strict=True))
            left, turns = sum(map(_size_left, lanes)), [(_done(lane), number) for number, lane in enumerate(lanes)]
            heapq.heapify(turns)
            while turns:
                number = turns[0][1]
                found, lane = await anext(readings[number])
                lanes[number] = lane
                if lane.ranges:
                    heapq.heapreplace(turns, (_done(lane), number))
                else:
                    heapq.heappop(turns)
                    await opener.close(readings[number])
                opener.look_ahead(queue, left := left - found.range.size, found.range.size)
                yield found, None, Share(order, queue, tuple(filter(_RANGES, lanes)), (), *others)
            opening = []
    finally:
        for each in [*opening, *opener.early]:
            each.cancel()
        for reading in list(opener.readings):
            await opener.close(reading)


def _wave(ranges: int, width: int) -> int:
    """How many of the next ranges are read together. Equal waves keep an epoch from ending on a few shards."""
    return -(-ranges // max(1, round(ranges / width)))


def _size_left(lane: Lane) -> int:
    return sum(map(_SIZE, lane.ranges))


def _done(lane: Lane) -> float:
    """The lane that is furthest behind goes next, so that all of a wave end together."""
    return 1 - _size_left(lane) / (lane.size or 1)


class _Opener:
    """Opens the lanes of one share, and those of the coming ranges early where finding a block takes reading."""

    def __init__(self, chain: TransformChain, context: PassContext, order: Order, width: int) -> None:
        self._chain, self._context, self._order, self._width = chain, context, order, width
        self._ahead = round(chain.reader.traits.finds_ahead * context.share_ahead) if context.reads_ahead else 0
        self._block_size = 0.0
        """A moving mean, because one short range must not open many long ones."""
        self.early: deque[asyncio.Task[tuple[Lane, _Reading]]] = deque()
        """The lanes of the first ranges in the queue."""
        self.readings: set[_Reading] = set()

    def open(self, lane: Lane, *, scatter: bool) -> asyncio.Task[tuple[Lane, _Reading]]:
        """Gives the lane as it is once it is open, and its blocks."""
        return self._context.tasks.start(self._open(lane, scatter))

    async def _open(self, lane: Lane, scatter: bool) -> tuple[Lane, _Reading]:
        chain, context = self._chain, self._context
        if scatter and chain.reader.settings.shuffle and context.reads_ahead:
            lane = Lane(tuple(await chain.reader.scattered(context, self._order, lane.ranges[0])), lane.size)
        reading: _Reading
        if self._ahead and not await chain.finds_at_once(context, lane.ranges[0]):
            reading = Prefetcher(context.tasks, self._blocks(lane), max(1, self._ahead // max(2, self._width)))
        else:
            reading = self._blocks(lane)
        self.readings.add(reading)
        return lane, reading

    async def close(self, reading: _Reading) -> None:
        self.readings.remove(reading)
        await reading.aclose()

    def take(self, queue: Indices, count: int) -> list[asyncio.Task[tuple[Lane, _Reading]]]:
        """The lanes of the next ranges."""
        self._open_up_to(queue, count)
        return [self.early.popleft() for _ in range(count)]

    def look_ahead(self, queue: Indices, left: int, block_size: int) -> None:
        """Opens the ranges that will begin within the blocks that may be found ahead. The open lanes have `left`."""
        self._block_size += (block_size - self._block_size) / (16 if self._block_size else 1)
        room, most = self._ahead * self._block_size - left, min(len(queue), max(_MOST_OPENED_EARLY, self._width))
        if room > 0 and len(self.early) < most:
            count = int(queue[:most, SIZE].cumsum().searchsorted(room)) + 1
            self._open_up_to(queue, min(most, max(count, self._width)))

    def _open_up_to(self, queue: Indices, count: int) -> None:
        for each in as_ranges(queue[len(self.early) : count]):
            self.early.append(self.open(Lane((each,), each.size), scatter=True))

    async def _blocks(self, lane: Lane) -> AsyncGenerator[tuple[BlockTask, Lane], None]:
        """Each block, with what the lane has left."""
        ranges = lane.ranges
        while ranges:
            whole, ranges = ranges[0], ranges[1:]
            async with aclosing(self._chain.find(self._context, self._order, whole)) as tasks:
                async for task in tasks:
                    yield task, Lane((task.rest, *ranges) if task.rest else ranges, lane.size)
