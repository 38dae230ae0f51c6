"""Reads a source of unknown size, such as an iterable. Every rank reads all of it, and keeps every n-th block."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.block import Block, origins
from streamload.errors import StreamloadError
from streamload.sources.block_task import BlockTask, LoadedBlock
from streamload.sources.cursor import WHOLE, Address, Cursor, Stripe, coordinate, lap_of, locate
from streamload.sources.source import ReadSettings, SourceReader, Traits


@dataclass(slots=True)
class HeldItems:
    """The items of one block, as they were taken from the iterator."""

    items: list[Any]
    first_row: int
    snapshot: str | None = None
    window_carries: dict[int, Any] = field(default_factory=dict)


class UnsizedReader(SourceReader):
    """The base of readers that can only go forwards, a block at a time. Block `n` of a lap is its part `n`."""

    def __init__(self, settings: ReadSettings, traits: Traits) -> None:
        super().__init__(settings, traits)
        self._held: dict[int, HeldItems] = {}
        """By coordinate: the latest block, or for a source that is read once, all that a later pass may need."""
        self._first_block = 0
        """The number of the block with which the iterator began."""
        self._next = 0
        """The coordinate of the block that the iterator gives next."""
        self._given_to: tuple[object, int] = None, 0
        """The iteration of the latest block that was handed on, and the coordinate after it."""

    @abstractmethod
    async def _take(self, context: PassContext, epoch: int, at: int, snapshot: Address | None) -> HeldItems | None:
        """The items of the block at a coordinate, or None past the end. A snapshot may spare reading from the start."""

    def _first_unseen(self, context: PassContext, epoch: int, at: int) -> int:
        """Where reading must begin so that windows see every block up to a coordinate."""
        if self.traits.once:
            return min(at, self._next)
        # The iterator's own place would not do: a read that was called off may have moved it past what windows saw.
        iteration, given_to = self._given_to
        return (
            given_to
            if iteration == (context.stopped, epoch, lap_of(at)) and given_to <= at
            else coordinate(lap_of(at), 0)
        )

    def _snapshot_after(self, at: int) -> Address | None:
        """The iterable's own state after the block at a coordinate, if that is at hand."""
        return None

    def _new_task(self, context: PassContext, epoch: int, at: int, held: HeldItems) -> BlockTask:
        rows = held.first_row + np.arange(len(held.items))
        block = Block(origins(self.settings.index, 0, rows, lap_of(at)), samples=held.items, nested=True)
        return BlockTask(at, at + WHOLE, partial(LoadedBlock, block))

    def _task(self, context: PassContext, epoch: int, at: int, held: HeldItems | None) -> BlockTask:
        """The task for a block's items. Without items it is the empty block that marks the end."""
        task = self._new_task(context, epoch, at, held or HeldItems([], 0))
        task.run = 0 if self.traits.once else epoch, lap_of(at)
        task.begins_shard, task.ends_shard = locate(at)[1] == self._first_block, held is None
        self._given_to = ((context.stopped, epoch, lap_of(at)) if held else None), at + WHOLE
        if held:
            task.snapshot, task.window_carries = held.snapshot, held.window_carries if self.traits.once else None
        return task

    async def start(self, context: PassContext, epoch: int, rank: int, world_size: int, lap: int = 0) -> Cursor:
        if self.traits.sharded:
            rank, world_size = 0, 1
        first = locate(self._next)[1] if self.traits.once else 0
        stripe = Stripe(lap, first + (rank - first) % world_size, world_size)
        return Cursor(rank, world_size, next_lap=lap + 1, stripes=(stripe,))

    async def reshard(self, context: PassContext, epoch: int, old: Sequence[Cursor], world_size: int) -> list[Cursor]:
        """New stripes begin at the block that the foremost rank has reached. Unread blocks before it become spans."""
        next_lap = max(cursor.next_lap for cursor in old)
        stripes = [stripe for cursor in old for stripe in cursor.stripes]
        stripes += [Stripe(lap, each.rank, each.world_size) for each in old for lap in range(each.next_lap, next_lap)]
        spans = [span for cursor in old for span in cursor.spans]
        new_stripes: list[list[Stripe]] = [[] for _ in range(world_size)]
        for lap in sorted({stripe.lap for stripe in stripes}):
            own = [stripe for stripe in stripes if stripe.lap == lap]
            if len(own) < own[0].stride:  # A rank has met the end, so little is left, and stripes are handed on whole.
                for index, stripe in enumerate(own):
                    new_stripes[index % world_size].append(stripe)
                continue
            foremost = max(block for _, block, _ in own)
            behind = (block for _, first, stride in own for block in range(first, foremost, stride))
            spans += [(coordinate(lap, block), coordinate(lap, block + 1)) for block in behind]
            for rank in range(world_size):
                new_stripes[rank].append(Stripe(lap, foremost + rank, world_size))
        snapshots = [cursor.resume_at for cursor in old if cursor.resume_at]
        snapshot = min(snapshots) if len(snapshots) == len(old) else None
        spans.sort()
        return [
            Cursor(rank, world_size, tuple(spans[rank::world_size]), next_lap, stripes=tuple(own), resume_at=snapshot)
            for rank, own in enumerate(new_stripes)
        ]

    async def blocks(
        self, context: PassContext, epoch: int, cursor: Cursor
    ) -> AsyncGenerator[tuple[BlockTask, Cursor | None], None]:
        while not cursor.exhausted:
            at = min(cursor.next_coordinates())
            async with aclosing(self._blocks_up_to(context, epoch, at, cursor.resume_at)) as tasks:
                async for task in tasks:
                    if task.start < at:
                        yield task, None
            lap, block, _ = locate(at)
            spans = [span for span in cursor.spans if span[0] != at]
            stripes = [
                each._replace(block=block + each.stride) if (each.lap, each.block) == (lap, block) else each
                for each in cursor.stripes
            ]
            if task.ends_shard:
                spans = [span for span in spans if lap_of(span[0]) != lap]
                stripes = [stripe for stripe in stripes if stripe.lap != lap]
                if task.start < at:  # The end lay in another rank's block, and that rank gives the last window.
                    task = self._task(context, epoch, at, None)
                    task.begins_shard = True
            cursor = cursor._replace(spans=tuple(spans), stripes=tuple(stripes), resume_at=self._snapshot_after(at))
            yield task, cursor

    async def _blocks_up_to(
        self, context: PassContext, epoch: int, at: int, snapshot: Address | None
    ) -> AsyncGenerator[BlockTask, None]:
        """The block at a coordinate, after the earlier ones that windows have yet to see. It stops at the end."""
        if self.settings.row_windows:
            snapshot = None
            for earlier in range(self._first_unseen(context, epoch, at), at, WHOLE):
                held = await self._take(context, epoch, earlier, None)
                yield self._task(context, epoch, earlier, held)
                if held is None:
                    return
        task = self._task(context, epoch, at, await self._take(context, epoch, at, snapshot))
        # Only the empty block right at the end brings the last window. Later ones start afresh, and so bring none.
        task.begins_shard |= task.ends_shard and at > self._next
        yield task

    def forget_before(self, at: int) -> None:
        if self.traits.once:
            while self._held and (oldest := next(iter(self._held))) < at:
                del self._held[oldest]


def used_up() -> StreamloadError:
    """The error for a second epoch of an iterator."""
    return StreamloadError(
        "the wrapped iterator was used up by an earlier pass; for several epochs, "
        "wrap an object that starts anew each time it is iterated"
    )
