"""An async iterable as a source. It is read on the caller's own loop, and only as far as batches are wanted."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

import anyio

from streamload.concurrency.context import Run
from streamload.concurrency.loop_bridge import CallerLoop
from streamload.sources.source import ONE, Cursor, Settings, Source, locate
from streamload.sources.unsized import StripedSupply, Taken


@dataclass(frozen=True, eq=False)
class Live(Source):
    items: AsyncIterable[Any]
    sharded: bool

    def __repr__(self) -> str:
        return f"the live items of a {type(self.items).__name__}"

    def supply(self, settings: Settings) -> "LiveSupply":
        return LiveSupply(self, settings)

    def identity(self) -> dict[str, Any]:
        return {"live": True}


class _Pump:
    """A task on the source's loop. It outlives a pass, since cancelling a generator's wait would end the generator."""

    def __init__(self, iterator: AsyncIterator[Any], loop: CallerLoop, items: deque[Any]) -> None:
        self.loop, self._iterator, self._items = loop, iterator, items
        self._lock = threading.Lock()
        self._wanted = 0
        self._notify: Callable[[], None] | None = None
        self._asked: anyio.Event | None = None
        self._scope: anyio.CancelScope | None = None
        self._closed = False
        self.exhausted = self.gone = False
        self.error: BaseException | None = None
        loop.start(self._pump)

    async def fill(self, count: int) -> None:
        """Returns when the queue holds so many items, or no more will come."""
        here, filled = CallerLoop(), asyncio.Event()
        with self._lock:
            if self.gone or len(self._items) >= count:
                return
            self._wanted, self._notify = count, lambda: here.soon(filled.set)
        self.loop.soon(self._ask)
        try:
            await filled.wait()
        finally:
            self._wanted = 0

    def _ask(self) -> None:
        if self._asked:
            self._asked.set()

    async def _pump(self) -> None:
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
        with self._lock:
            self.gone = gone
            if self._notify and (gone or len(self._items) >= self._wanted):
                self._notify()
                self._notify, self._wanted = None, 0

    def close(self) -> None:
        self._closed = True
        self.loop.soon(self._cancel)

    def _cancel(self) -> None:
        if self._scope:
            self._scope.cancel()


class LiveSupply(StripedSupply):
    live = once = True

    def __init__(self, source: Live, settings: Settings) -> None:
        super().__init__(settings)
        self._source, self.sharded = source.items, source.sharded
        self.own_numbers = source.sharded
        self._items: deque[Any] = deque()
        self._pump: _Pump | None = None
        self._rows = 0

    def describe(self, shard: int, row: int) -> str:
        return f"item {row} of the live source"

    def next_unseen(self, run: Run, epoch: int, x: int) -> int:
        return min(x, self._next)

    async def start(self, run: Run, epoch: int, rank: int, world: int, lap: int = 0) -> Cursor:
        if lap or (self._pump and self._pump.exhausted and not self._items):
            if lap or (self._rows and isinstance(self._source, AsyncIterator)):
                raise self.used_up()
            self._pump, self._first_block = None, locate(self._next)[1]
        return await super().start(run, epoch, rank, world, lap)

    async def take(self, run: Run, epoch: int, x: int, mark: tuple[int, str] | None) -> Taken | None:
        while x >= self._next:
            loop = run.caller or CallerLoop()
            if self._pump is None or (self._pump.loop.token is not loop.token and not self._pump.exhausted):
                if self._pump:
                    self._pump.close()
                    if isinstance(self._source, AsyncIterator) and getattr(self._source, "ag_frame", True) is None:
                        raise self.used_up()
                self._pump = _Pump(aiter(self._source), loop, self._items)
            # Ranks that share a source must cut it into the same blocks.
            pump, wanted = self._pump, run.wanted if self.sharded else 1
            with run.tally.timed("live source"):
                await pump.fill(wanted)
            items = [self._items.popleft() for _ in range(min(wanted, len(self._items)))]
            if not items:
                if pump.exhausted:
                    return None
                self.close()
                raise pump.error or RuntimeError("the live source was cancelled, or its event loop has ended")
            if x == self._next:
                self.held[x] = Taken(items, self._rows)
            self._next += ONE
            self._rows += len(items)
        return self.held[x]

    def close(self) -> None:
        if self._pump:
            self._pump.close()
            if not (self._pump.exhausted or isinstance(self._source, AsyncIterator)):
                self._pump = None  # The next pass iterates the source anew.
