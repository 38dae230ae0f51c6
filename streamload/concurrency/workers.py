"""Threads for blocking work, and tasks that run stages ahead of their readers."""

import asyncio
import math
import queue
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import cache
from typing import Any, Generic, TypeAlias, TypeVar

import anyio
import torch
from threadpoolctl import ThreadpoolController

from streamload.kernels.recycler import Recycler

T = TypeVar("T")
_Job: TypeAlias = tuple[asyncio.Future[Any], Callable[..., Any], tuple[Any, ...]]


class EscapedError(Exception):
    """Carries an exception that asyncio would take for a signal, such as `SystemExit`, as its cause."""


def _carried(error: BaseException) -> Exception:
    """The error in a form that can cross a future or a generator."""
    if isinstance(error, StopIteration):
        carrier: Exception = RuntimeError("a function raised StopIteration, which would look like the end of the data")
    elif isinstance(error, Exception):
        return error
    else:
        carrier = EscapedError()
    carrier.__cause__ = error
    return carrier


@cache
def _openmp() -> Any:
    return ThreadpoolController().select(user_api="openmp")


def _use_one_core() -> None:
    # OpenMP's limit is per thread, unlike torch.set_num_threads. Torch sets it on a thread's first use, so go after.
    torch.get_num_threads()
    _openmp().limit(limits=1)


def _settle(future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


class Workers:
    """Daemon threads, started as needed. Unlike an executor's, a stuck one does not hold up the interpreter's exit."""

    def __init__(self, count: int, name: str, recycler: Recycler | None = None) -> None:
        self.count, self._name, self._recycler = count, name, recycler
        self._urgent: deque[_Job] = deque()
        self._ordinary: deque[_Job] = deque()
        self._tickets: queue.SimpleQueue[None] = queue.SimpleQueue()
        """One for each job. Threads wait here, which costs far less than waiting on a priority queue."""
        self._choosing = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._unfinished = 0
        self._stopped = False
        self._loop = asyncio.get_running_loop()

    def run(self, function: Callable[..., T], *args: Any, urgent: bool = False) -> asyncio.Future[T]:
        """Starts a job. Urgent ones, which the consumer needs next, go before the reading ahead."""
        future: asyncio.Future[T] = self._loop.create_future()
        (self._urgent if urgent else self._ordinary).append((future, function, args))
        self._tickets.put(None)
        if len(self._threads) < self.count:
            self._unfinished += 1
            future.add_done_callback(self._finished)
            if len(self._threads) < self._unfinished:
                self._threads.append(threading.Thread(target=self._work, name=f"streamload-{self._name}", daemon=True))
                self._threads[-1].start()
        return future

    def _finished(self, _: object) -> None:
        self._unfinished -= 1

    def _work(self) -> None:
        _use_one_core()
        if self._recycler:
            self._recycler.serve_this_thread()
        while self._do_next():
            pass

    def _do_next(self) -> bool:
        # A method of its own, so that an idle thread holds no rows.
        self._tickets.get()
        if self._stopped:
            return False
        with self._choosing:
            future, function, args = (self._urgent or self._ordinary).popleft()
        if future.cancelled():
            return True
        result, failure = None, None
        try:
            result = function(*args)
        except BaseException as error:
            failure = _carried(error)
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(_settle, future, result, failure)
        return True

    def stop(self) -> None:
        self._stopped, self._recycler = True, None
        for _ in self._threads:
            self._tickets.put(None)

    def join(self, deadline: float) -> None:
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))


class Tasks:
    """Every task of one pass. With no cancel scope around them, generators may yield while their tasks run."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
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
    def ahead(self, stage: AsyncGenerator[T, None], depth: int) -> Iterator[AsyncIterator[T]]:
        """The stage's items, up to `depth` of which are made before they are asked for."""
        reader = Ahead(self, stage, depth)
        try:
            yield reader
        finally:
            reader.close()

    async def close(self) -> None:
        with anyio.move_on_after(2, shield=True):
            while self._running:
                for task in self._running:
                    task.cancel()
                await asyncio.wait(self._running)


class Ahead(Generic[T]):
    """Runs an async generator in a task of its own. Its error arrives after the items before it."""

    def __init__(self, tasks: Tasks, stage: AsyncGenerator[T, None], depth: int) -> None:
        self._ready: deque[tuple[T] | tuple[()] | Exception] = deque()
        self._closed = False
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
                self._put(_carried(error))

    def _put(self, item: tuple[T] | tuple[()] | Exception) -> None:
        self._ready.append(item)
        if self._arrived and not self._arrived.done():
            self._arrived.set_result(None)

    def __aiter__(self) -> "Ahead[T]":
        return self

    async def __anext__(self) -> T:
        # Asking makes room for one item, so with a depth of 0 the stage runs only on demand.
        self._room += 1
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
        self._closed = True
        self._task.cancel()
        self._ready.clear()


class Stride:
    """How many small pieces of work to put in one job, so that handing jobs to threads costs little.

    It follows the clock, so it may only decide how work is grouped, never what the work gives.
    """

    def __init__(self, most: int, seconds: float = 0.004) -> None:
        self.size, self._most, self._seconds = 1, most, seconds

    def record(self, pieces: int, seconds: float) -> None:
        fitting = self._seconds * pieces / seconds if seconds else math.inf
        self.size = int(max(1, min(fitting, 2 * self.size, self._most)))
