"""The asyncio tasks of a pass, and running a stage ahead of its reader."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Coroutine, Iterable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, Generic, TypeVar

import anyio

from streamload.concurrency.workers import transportable

T = TypeVar("T")


class Tasks:
    """Every task of one pass. With no cancel scope around them, generators may yield while their tasks run."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Runs the coroutine as a task that is cancelled when the pass ends."""
        task = asyncio.create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def gather(self, coroutines: Iterable[Coroutine[Any, Any, T]], width: int = 32) -> list[T]:
        """The results in order, with a bounded number running. Of several errors, the first in order is raised."""
        running: deque[asyncio.Task[T]] = deque()
        results = []
        try:
            for coroutine in coroutines:
                running.append(self.start(coroutine))
                if len(running) >= width:
                    results.append(await running.popleft())
            while running:
                results.append(await running.popleft())
        finally:
            for task in running:
                task.cancel()
        return results

    @contextmanager
    def prefetch(self, stage: AsyncGenerator[T, None], depth: int) -> Iterator["Prefetcher[T]"]:
        """The stage's items, up to `depth` of which are made before they are asked for."""
        reader = Prefetcher(self, stage, depth)
        try:
            yield reader
        finally:
            reader.close()

    async def close(self) -> None:
        """Cancels every task, and waits briefly for them to end."""
        with anyio.move_on_after(2, shield=True):
            while self._running:
                for task in self._running:
                    task.cancel()
                await asyncio.wait(self._running)


class Prefetcher(Generic[T]):
    """Runs an async generator in a task of its own. Its error arrives after the items before it."""

    def __init__(self, tasks: Tasks, stage: AsyncGenerator[T, None], depth: int) -> None:
        self._ready: deque[tuple[T] | tuple[()] | Exception] = deque()
        """An item in a tuple, an empty tuple for the end, or the error."""
        self._closed = self._is_begun = False
        self._room = depth
        # Either side waits only for the other, so two futures do what a queue and a semaphore would do more slowly.
        self._loop = asyncio.get_running_loop()
        self._asked: asyncio.Future[None] | None = None
        self._arrived: asyncio.Future[None] | None = None
        self._task = tasks.start(self._pump(stage))

    async def _pump(self, stage: AsyncGenerator[T, None]) -> None:
        try:
            async with aclosing(stage):
                while True:
                    while self._room <= 0:
                        self._asked = self._loop.create_future()
                        await self._asked
                    self._room -= 1
                    self._put((await anext(stage),))
        except StopAsyncIteration:
            self._put(())
        except BaseException as error:
            if not self._closed:  # Else the error's traceback would keep the stage's rows in a cycle.
                self._put(transportable(error))

    def _put(self, item: tuple[T] | tuple[()] | Exception) -> None:
        self._ready.append(item)
        if self._arrived and not self._arrived.done():
            self._arrived.set_result(None)

    def widen_if_idle(self) -> None:
        """Lets the generator run one more item ahead, if it is waiting for room."""
        if self._asked and not self._asked.done():
            self._room += 1
            self._asked.set_result(None)

    def begin_next(self) -> None:
        """With a depth of 0: lets the generator make the next item before it is asked for, this once."""
        if not self._ready and self._asked and not self._asked.done():
            self.widen_if_idle()
            self._is_begun = True

    def __aiter__(self) -> "Prefetcher[T]":
        return self

    async def __anext__(self) -> T:
        # Asking makes room for one item, so with a depth of 0 the stage runs only on demand.
        self._room, self._is_begun = self._room + (not self._is_begun), False
        if self._asked and not self._asked.done():
            self._asked.set_result(None)
        while not self._ready:
            self._arrived = self._loop.create_future()
            await self._arrived
        item = self._ready[0]
        if isinstance(item, Exception) or not item:  # It stays, for whoever asks again.
            raise item if isinstance(item, Exception) else StopAsyncIteration
        self._ready.popleft()
        return item[0]

    def close(self) -> None:
        """Cancels the generator's task, and drops the items that were not taken."""
        self._closed = True
        self._task.cancel()
        self._ready.clear()

    async def aclose(self) -> None:
        """The same as `close`, so that a prefetcher can stand in for its generator."""
        self.close()
