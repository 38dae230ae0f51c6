"""Makes windows over consecutive rows, which run from one block into the next.

A window belongs to the block in which it begins. So a range reads a little beyond both of its ends, and which windows
exist does not depend on how the data is cut into ranges and blocks.
"""

from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from streamload.concurrency.context import PassContext, PerPass
from streamload.data import measure
from streamload.data.block import LAP, ROW, Block, Describe, join
from streamload.data.columns import Array
from streamload.errors import FieldError
from streamload.kernels.spans import compact
from streamload.sources.block_task import BlockTask, LoadedBlock
from streamload.sources.forward import ForwardReader
from streamload.sources.ranges import END, HalfUsed, Order, Range
from streamload.sources.source import SourceReader
from streamload.transforms.source_rows import stored_places
from streamload.transforms.split import gaps_in
from streamload.transforms.windows import Surrounded, Windows

Upstream: TypeAlias = Callable[[Range | HalfUsed, bool], AsyncGenerator[BlockTask, None]]
"""Gives a range's blocks, loaded and transformed up to the windows. The flag allows it to read ahead."""

_REMEMBERED = 64
_FIRST_LOOK_BACK = 16
_MOST_WATCHED, _SHORT_RUNS_OF_LABELS = 1 << 18, 256
"""A `by` may be a label that comes back, so it takes many runs that are too short to show interleaved series."""


class _Carry(NamedTuple):
    """What windows must know of the rows before a position."""

    tail: Block = join([])
    gaps: Array = np.zeros(1, bool)
    """Whether a split has left out rows before each row of the tail, and after its last."""
    seen: int = 0
    """How many rows the sequence that is under way has had."""
    sure: bool = True
    """False while it was begun in the middle of a shard, and may still be wrong."""


class RowWindows:
    """One `Windows` over the rows of one source.

    Args:
        consecutive: A row's number tells its place in its shard.
    """

    def __init__(self, windows: Windows, reader: SourceReader, describe: Describe, *, consecutive: bool) -> None:
        self._windows, self._reader, self._describe = windows, reader, describe
        self._before, self._after = windows.context
        self._anchored = consecutive and windows.by is None
        self._carries: PerPass[dict[tuple[Order, int, int, int], _Carry]] = PerPass()
        """By shard, lap and position. The next range often begins where one has ended."""
        self._lasting: dict[tuple[Order, int, int, int], _Carry] = {}
        """The same for a source that is read once, which a pass after `break` cannot look back in."""
        self._has_windows = windows.span == 1
        self._has_neighbours, self._firsts, self._values = False, set[tuple[int, ...]](), set[object]()
        """Until there is a window: whether two rows have belonged together, and the sequences' first rows and keys."""

    async def blocks(
        self, context: PassContext, order: Order, wanted: Range | HalfUsed, upstream: Upstream, ahead: bool
    ) -> AsyncGenerator[BlockTask, None]:
        """The blocks of windows that begin in a range."""
        whole = wanted.range if isinstance(wanted, HalfUsed) else wanted
        plain = Range(*whole[:5])
        carry, rest = await self._carry_at(context, order, upstream, plain), whole
        asked = wanted._replace(range=plain) if isinstance(wanted, HalfUsed) else plain
        coming: deque[tuple[BlockTask, LoadedBlock]] = deque()
        async with aclosing(self._and_beyond(order, upstream, asked, ahead)) as found:
            final = False
            while True:
                while not final and (not coming or sum(len(each.block) for _, each in coming) < self._needed(coming)):
                    if not (final := (task := await anext(found, None)) is None):
                        assert task and isinstance(task.load, LoadedBlock)
                        coming.append((task, task.load))
                task, loaded = coming.popleft()
                is_own = rest.first_from(task.range.start) < task.range.stop or task.rest is None
                later = [each for _, each in coming]
                carry = await context.workers.run(self._make, context, carry, loaded, later, final, is_own)
                self._remember(context, order, task.range, carry)
                if is_own:
                    size = task.range.size if task.rest else rest.size
                    own, after = rest.split(task.range.stop if task.rest else END, size)
                    own = own._replace(start=max(own.start, task.range.start), stop=min(own.stop, task.range.stop))
                    yield BlockTask(own, after, _in_stripes(loaded, own) if own.period else loaded)
                    if after is None:
                        return
                    rest = after

    def _needed(self, coming: deque[tuple[BlockTask, LoadedBlock]]) -> int:
        """How many rows must be at hand for the first of these blocks."""
        return count + self._after if (count := len(coming[0][1].block)) else 0

    async def _and_beyond(
        self, order: Order, upstream: Upstream, asked: Range | HalfUsed, ahead: bool
    ) -> AsyncGenerator[BlockTask, None]:
        """The blocks of a range, and then all that a sequence may run into."""
        shard, lap, _, stop, *_ = asked.range if isinstance(asked, HalfUsed) else asked
        async with aclosing(upstream(asked, ahead)) as tasks:
            async for task in tasks:
                yield task
        beyond: Range | None = Range(shard, lap, stop)
        while beyond:
            if beyond.start < END:
                async with aclosing(upstream(beyond, False)) as tasks:
                    async for task in tasks:
                        yield task
            following = self._neighbour(order, beyond.shard, 1)
            beyond = None if following is None else Range(following, lap)

    def _neighbour(self, order: Order, shard: int, step: int) -> int | None:
        """Only `by` tells that the rows of two shards are one sequence."""
        return self._reader.neighbour(shard, step) if order.joins_shards and self._windows.by is not None else None

    def _make(
        self,
        context: PassContext,
        carry: _Carry,
        loaded: LoadedBlock,
        later: list[LoadedBlock],
        final: bool,
        wanted: bool,
    ) -> _Carry:
        """Puts a block's windows in its place, if they are wanted, and returns the carry for the next block."""
        with context.counters.timed("windows"):
            blocks, gaps, room = [carry.tail], carry.gaps, len(loaded.block) + self._after
            for each in [loaded, *later] if wanted else [loaded]:
                own, count = gaps_in(each.block, each.splits), min(room, len(each.block))
                blocks.append(each.block if count == len(each.block) else each.block.take(np.arange(count)).trimmed())
                gaps = np.concatenate([gaps[:-1], gaps[-1:] | own[:1], own[1 : count + 1]])
                room, final = room - count, final and count == len(each.block)
                if each is loaded:
                    last_gap = gaps[-1]
            start, stop = len(carry.tail), len(carry.tail) + len(loaded.block)
            if start == stop:
                return carry._replace(gaps=np.append(carry.gaps[:-1], last_gap))
            rows = join([block.by_field(self._describe) for block in blocks]).by_field(self._describe)
            begins = self._windows.begins(rows, gaps[:-1], self._describe)
            place = int(rows.origin[0, ROW]) if self._anchored else carry.seen - start
            if wanted:
                around = Surrounded(rows, start, stop, place, final)
                loaded.block, overlaps = self._windows.over_rows(around, begins, self._describe)
                loaded.overlaps = overlaps if self._windows.overlaps else None
                self._refuse_interleaved(rows, begins & ~gaps[1:-1], len(loaded.block))
            own_begins = np.flatnonzero(begins[: stop - 1]) + 1
            seen = stop - int(own_begins[-1]) if len(own_begins) else place + stop
            kept = np.arange(max(0, stop - self._before), stop)
            needs_no_start = (self._anchored or self._windows.stride == 1) and seen > self._windows.span
            sure = carry.sure or bool(len(own_begins)) or needs_no_start
            return _Carry(rows.take(kept).with_columns(compact), np.append(gaps[kept], last_gap), seen, sure)

    def _refuse_interleaved(self, rows: Block, firsts: Array, windows: int) -> None:
        """Series whose rows take turns would give no window, or only padded ones, and nothing would show that."""
        if self._has_windows or self._windows.by is None:
            return
        self._has_neighbours |= not firsts.all()
        self._has_windows = (self._has_neighbours and windows > 0) or len(self._firsts) > _MOST_WATCHED
        begun = rows.take(np.flatnonzero(firsts) + 1)
        self._firsts.update(map(tuple, begun.origin[:, :LAP].tolist()))
        self._values.update(measure.groups(begun, self._windows.by, self._describe)[1])
        allowed = 2 * len(self._values) + (_SHORT_RUNS_OF_LABELS if self._has_neighbours else 2)
        if not self._has_windows and len(self._firsts) > allowed:
            raise FieldError(
                f"windows need the rows of each sequence next to each other, but by={self._windows.by!r} leaves a "
                f"value and comes back to it near {self._describe(rows.origin[0])}, so no window is whole. Sort the "
                "rows by it, and then by time, before you save them"
            )

    def _remember(self, context: PassContext, order: Order, block: Range, carry: _Carry) -> None:
        carries = self._lasting if self._reader.traits.once else self._carries.get(context, dict)
        carries[self._key(order, block._replace(start=block.stop))] = carry
        if len(carries) > _REMEMBERED and not self._reader.traits.once:
            del carries[next(iter(carries))]

    def _key(self, order: Order, at: Range) -> tuple[Order, int, int, int]:
        return order, at.shard, at.lap, at.start

    def forget_before(self, position: int) -> None:
        """For a source that is read once: no range will begin before this position."""
        for key in [key for key in self._lasting if key[3] <= position][:-1]:
            del self._lasting[key]

    async def _carry_at(self, context: PassContext, order: Order, upstream: Upstream, at: Range) -> _Carry:
        """What lies before a range. It looks back ever further, until that is sure."""
        carries = self._lasting if self._reader.traits.once else self._carries.get(context, dict)
        if (carry := carries.get(self._key(order, at))) is not None:
            return carry
        if isinstance(self._reader, ForwardReader):
            known = [key[3] for key in carries if key[:3] == self._key(order, at)[:3] and key[3] < at.start]
            start = max(known, default=self._reader.first)
            carry = carries.get(self._key(order, at._replace(start=start)), _Carry())
            return await self._through(context, order, upstream, Range(0, at.lap, start, at.start), carry)
        if not at.start:
            if (shard := self._neighbour(order, at.shard, -1)) is None:
                return _Carry()
            at = Range(shard, at.lap, END)
        length = await self._length(context, order, at)
        back = max(_FIRST_LOOK_BACK, 2 * self._windows.span)
        while True:
            start = max(0, length - back)
            stretch = Range(at.shard, at.lap, start, at.start)
            carry = _Carry(sure=False) if start else await self._carry_at(context, order, upstream, stretch)
            if (carry := await self._through(context, order, upstream, stretch, carry)).sure:
                return carry
            back *= 16

    async def _length(self, context: PassContext, order: Order, at: Range) -> int:
        """The position of a range's start, which for a shard's end is found by cutting the shard in two."""
        return at.start if at.start < END else 2 * (await self._reader.cut(context, Range(at.shard), 0.5, 1)).start

    async def _through(
        self, context: PassContext, order: Order, upstream: Upstream, stretch: Range, carry: _Carry
    ) -> _Carry:
        """The carry after a stretch of rows."""
        if stretch.start < stretch.stop:
            async with aclosing(upstream(stretch, False)) as tasks:
                async for task in tasks:
                    assert isinstance(task.load, LoadedBlock)
                    carry = await context.workers.run(partial(self._make, context, carry, task.load, [], False, False))
                    if carry.sure:
                        self._remember(context, order, task.range, carry)
        return carry


def _in_stripes(loaded: LoadedBlock, own: Range) -> LoadedBlock:
    """The windows that begin in a range's stripes, as if the block had no other stored rows."""
    assert loaded.positions is not None
    held = own.holds(loaded.positions)
    if loaded.stored_numbers is None or held.all():
        return loaded
    kept = np.flatnonzero(held[stored_places(loaded.block, loaded.stored_numbers)])
    block, numbers = loaded.block.take(kept), loaded.stored_numbers[held]
    return replace(loaded, block=block, stored_numbers=numbers, positions=loaded.positions[held])
