"""The tasks and threads of one pass's transfers, so that all of them end with it."""

import asyncio
import concurrent.futures
import threading
import time
from collections.abc import Callable, Coroutine, Iterable
from contextlib import nullcontext, suppress
from typing import Any, Generic, TypeAlias, TypeVar

from streamload.concurrency.cpu_slots import waiting
from streamload.concurrency.workers import Workers
from streamload.errors import StorageError
from streamload.kernels.recycler import Recycler

T = TypeVar("T")
Work: TypeAlias = Callable[[], Coroutine[Any, Any, T]]

_CLOSE_SECONDS = 2


class StorageTasks:
    """Runs a connection's requests on the event loop and its disk work in threads, and ends them all on closing."""

    def __init__(self) -> None:
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._threads = Workers(4, "storage")
        self.buffers = Recycler()
        """For the bytes that are downloaded."""
        self._running: set[asyncio.Task[Any]] = set()
        # A collected stream cancels its requests, on whichever thread the collector interrupts.
        self._lock = threading.RLock()
        self._closed = False

    def _spawn(self, work: Work[T]) -> "asyncio.Task[T]":
        task = self._loop.create_task(work())
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def gather(self, name: str, works: Iterable[Work[T]]) -> list[T]:
        """Runs them at once. The first failure is raised as it is, and ends the others."""
        if self._closed:
            raise _ended(name)
        tasks = [self._spawn(work) for work in works]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def in_thread(self, function: Callable[..., T], *arguments: object) -> T:
        return await self._threads.run(function, *arguments)

    def submit(self, name: str, work: Work[T]) -> "Request[T]":
        """Starts the work from another thread."""
        if threading.get_ident() == self._thread and not self._closed:
            raise RuntimeError(f"a blocking read of {name} on the loader's own loop would never end")
        request = Request[T](name, self._call)
        if not self._call(lambda: request.follow(self._spawn(work))):
            raise _ended(name)
        return request

    def _call(self, function: Callable[[], object]) -> bool:
        """Schedules a call on the loop from any thread. It returns False once this is closed."""
        with self._lock:
            if not self._closed:
                self._loop.call_soon_threadsafe(function)
            return not self._closed

    async def close(self) -> None:
        with self._lock:
            self._closed = True
        # What threads submitted before now is in the loop's queue, and must start to be cancelled.
        await asyncio.sleep(0)
        try:
            for task in self._running:
                task.cancel()
            if self._running:
                await asyncio.wait(self._running, timeout=_CLOSE_SECONDS)
        finally:
            self._threads.stop()
            self._threads.join(time.monotonic() + _CLOSE_SECONDS / 2)


class Request(Generic[T]):
    """A handle by which another thread waits for a task on the event loop, or cancels it."""

    def __init__(self, name: str, call: Callable[[Callable[[], object]], bool]) -> None:
        self._name, self._call = name, call
        self._task: asyncio.Task[T] | None = None
        self._outcome = concurrent.futures.Future[T]()

    def follow(self, task: "asyncio.Task[T]") -> None:
        """Makes the task's outcome this request's."""
        self._task = task
        task.add_done_callback(self._finish)

    def _finish(self, task: "asyncio.Task[T]") -> None:
        self._task = None
        if error := _ended(self._name) if task.cancelled() else task.exception():
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(task.result())

    def done(self) -> bool:
        return self._outcome.done()

    def result(self) -> T:
        with nullcontext() if self.done() else waiting():
            return self._outcome.result()

    def cancel(self) -> None:
        self._call(lambda: self._task and self._task.cancel())


def _ended(name: str) -> StorageError:
    return StorageError(f"cannot read {name}: the pass has ended")


def run_blocking(work: Work[T]) -> T:
    """Runs the work on a loop and a thread of its own, since the caller's thread may be running a loop already."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work())
    finished = threading.Event()

    def run() -> None:
        try:
            loop.run_until_complete(asyncio.wait([task]))
            loop.run_until_complete(loop.shutdown_default_executor())
        finally:
            loop.close()
            finished.set()

    thread = threading.Thread(target=run, name="streamload-listing", daemon=True)
    thread.start()
    try:
        finished.wait()
    except BaseException:
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(task.cancel)
        raise
    finally:
        thread.join(2 * _CLOSE_SECONDS)
    return task.result()
