"""An async iterable as a source. It is read on the caller's own loop, and only as far as batches are wanted."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable
from dataclasses import dataclass, replace
from functools import partial
from inspect import isasyncgen
from typing import Any

import anyio
import numpy as np

from streamload.concurrency.context import PassContext
from streamload.concurrency.loop_bridge import CallerLoop
from streamload.data.block import ROW
from streamload.data.columns import Indices
from streamload.sources.block_task import BlockTask, LoadedBlock
from streamload.sources.forward import ForwardReader, used_up
from streamload.sources.ranges import END, Order, Range, as_ranges, as_table
from streamload.sources.shares import striped_share
from streamload.sources.source import Access, Effort, ReadSettings, Source, Traits

_DRAINED = object()
"""Stands in the place of an item that was given back, so that the others keep their positions."""


@dataclass(frozen=True, eq=False)
class LiveSource(Source):
    """A wrapped async iterable."""

    items: AsyncIterable[Any]
    sharded: bool

    def __repr__(self) -> str:
        return f"the live items of a {type(self.items).__name__}"

    @property
    def is_read_once(self) -> bool:
        return True

    def reader(self, settings: ReadSettings) -> "LiveReader":
        return LiveReader(self, settings)

    def identity(self) -> dict[str, Any]:
        return {"kind": "live"}


class _Pump:
    """A task on the source's event loop that moves items into a queue, as many as the loader's loop asks for.

    It outlives a pass, since cancelling a generator's wait would end the generator. For a caller without a loop, it
    has a thread and a loop of its own.
    """

    def __init__(self, iterator: AsyncIterator[Any], loop: CallerLoop | None, items: deque[Any]) -> None:
        self.callers, self._loop, self._iterator, self._items = loop and loop.token, loop, iterator, items
        self._lock = threading.Lock()
        self._wanted = 0
        self._notify: Callable[[], None] | None = None
        self._asked: anyio.Event | None = None
        self._scope: anyio.CancelScope | None = None
        self._closed = False
        self.exhausted = False
        """The iterator has given its last item."""
        self.gone = False
        """The task has ended, for any reason."""
        self.error: BaseException | None = None
        if loop:
            loop.start(self._pump)
        else:
            threading.Thread(target=anyio.run, args=[self._pump], name="streamload-live", daemon=True).start()

    def serves(self, loop: CallerLoop | None) -> bool:
        """Whether a pass on this loop, or on none, can use it."""
        return not self._closed if self.callers is None else self.callers is (loop and loop.token)

    def _soon(self, function: Callable[[], None]) -> None:
        if self._loop:  # Otherwise the task has yet to begin, and will see what has changed.
            self._loop.soon(function)

    async def fill(self, count: int) -> None:
        """Returns when the queue holds so many items, or no more will come."""
        here, filled = CallerLoop(), asyncio.Event()
        with self._lock:
            if self.gone or len(self._items) >= count:
                return
            self._wanted, self._notify = count, lambda: here.soon(filled.set)
        self._soon(self._ask)
        try:
            await filled.wait()
        finally:
            self._wanted = 0

    def _ask(self) -> None:
        if self._asked:
            self._asked.set()

    async def _pump(self) -> None:
        self._loop = self._loop or CallerLoop()
        try:
            with anyio.CancelScope() as self._scope:
                while not self._closed:
                    self._asked = anyio.Event()
                    while len(self._items) < self._wanted:
                        self._items.append(await anext(self._iterator))
                    self._tell(gone=False)
                    await self._asked.wait()
            if hasattr(self._iterator, "aclose"):
                await self._iterator.aclose()
        except StopAsyncIteration:
            self.exhausted = True
        except Exception as error:
            self.error = error
        finally:
            self._tell(gone=True)

    def _tell(self, gone: bool) -> None:
        """Wakes `fill` if it has what it waits for, or never will."""
        with self._lock:
            self.gone = gone
            if self._notify and (gone or len(self._items) >= self._wanted):
                self._notify()
                self._notify, self._wanted = None, 0

    def close(self) -> None:
        self._closed = True
        self._soon(self._cancel)

    def _cancel(self) -> None:
        if self._scope:
            self._scope.cancel()


class LiveReader(ForwardReader):
    """Makes a block of the items that the next batch still needs, as soon as they have come."""

    def __init__(self, source: LiveSource, settings: ReadSettings) -> None:
        traits = Traits(
            access=Access.LIVE, effort=Effort.HIGH, sharded=source.sharded, local_row_numbers=source.sharded
        )
        super().__init__(settings, traits)
        self._source = source.items
        self._arrived: deque[Any] = deque()
        self._pump: _Pump | None = None
        self.first_steps: dict[int, int] = {}
        """By an item's position: the first step whose batch has a sample of it."""

    def describe(self, shard: int, row: int) -> str:
        return f"item {row} of the live source"

    async def ranges(self, context: PassContext, order: Order, lap: int) -> Indices:
        return self._whole(order.epoch, lap)

    def _whole(self, epoch: int, lap: int) -> Indices:
        return as_table([Range(0, lap, self.first if self._epoch in (None, epoch) else self._next)])

    def unbegun(self, epoch: int, rank: int, world_size: int) -> list[Range]:
        """What a rank has left before its first batch of an epoch."""
        whole = self._whole(epoch, 0)
        return as_ranges(whole if self.traits.sharded else striped_share(whole, self._stripe_width, rank, world_size))

    def give_back(self, positions: list[int], unread: list[Range]) -> list[Any]:
        """Forgets and returns the items at these positions, and all in these ranges that have come. No pass may run."""
        self._held.append((self._next, arrived := [self._arrived.popleft() for _ in range(len(self._arrived))]))
        self._next, wanted, found = self._next + len(arrived), set(positions), []
        for first, items in self._held:
            for number, item in enumerate(items):
                at = first + number
                if item is not _DRAINED and (
                    at in wanted or any(own.first_from(at) == at < own.stop for own in unread)
                ):
                    found.append(item)
                    items[number] = _DRAINED
        return found

    def _task(self, context: PassContext, epoch: int, own: Range, rest: Range | None, items: list[Any]) -> BlockTask:
        task = super()._task(context, epoch, own, rest, items)
        if len(kept := [number for number, item in enumerate(items) if item is not _DRAINED]) == len(items):
            return task
        assert callable(task.load)
        whole = task.load()
        rows, left = whole.block.origin[:, ROW], whole.block.take(np.array(kept, int))
        return replace(task, load=partial(LoadedBlock, left, rows[kept], stored_numbers=rows))

    def forget_before(self, position: int) -> None:
        super().forget_before(position)
        self.first_steps = {row: step for row, step in self.first_steps.items() if row >= self._keep_from}

    def begin(self, epoch: int, lap: int) -> None:
        has_ended = self._pump and self._pump.exhausted and not self._arrived
        if lap or (has_ended and epoch != self._epoch):
            if lap or (self._next and isinstance(self._source, AsyncIterator)):
                raise used_up()
            self._pump, self.first = None, self._next
        self._epoch = epoch

    def _block_stop(self, context: PassContext, start: int, rest: Range) -> int:
        # Ranks that share a source must cut it into the same blocks, and windows must not wait for more than they need.
        wanted = context.rows_wanted if self.traits.sharded and not self.settings.window_rows else 1
        return start + wanted if rest.stop == END else rest.stop

    @property
    def _stripe_width(self) -> int:
        return 1

    def _pump_on(self, loop: CallerLoop | None) -> _Pump:
        """The pump, which is started anew if the last pass ran on another event loop, or on none."""
        if (old := self._pump) is None or not (old.serves(loop) or old.exhausted):
            if old:
                old.close()
                # An async generator is closed together with its pump, or with the loop that ran it.
                if isasyncgen(self._source) and (self._source.ag_frame is None or old.callers is None):
                    raise used_up()
            self._pump = _Pump(aiter(self._source), loop, self._arrived)
        assert self._pump
        return self._pump

    async def _take(self, context: PassContext, epoch: int, lap: int, start: int, stop: int) -> list[Any]:
        while (wanted := stop - self._next) > 0:
            pump = self._pump_on(context.caller)
            with context.counters.timed("live source"):
                await pump.fill(wanted)
            items = [self._arrived.popleft() for _ in range(min(wanted, len(self._arrived)))]
            if not items:
                if pump.exhausted:
                    break
                self.close()
                raise pump.error or RuntimeError("the live source was cancelled, or its event loop has ended")
            self._hold(lap, self._next, items, start, stop)
            self._next += len(items)
        return self._give(start, stop)

    def close(self) -> None:
        if self._pump:
            self._pump.close()
            if not (self._pump.exhausted or isinstance(self._source, AsyncIterator)):
                self._pump = None  # The next pass iterates the source anew.
