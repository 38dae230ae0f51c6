"""Threads that run blocking jobs for an event loop."""

import asyncio
import math
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import closing
from functools import cache
from typing import Any, TypeAlias, TypeVar

import torch
from threadpoolctl import ThreadpoolController

from streamload.concurrency.doorbell import Doorbell
from streamload.kernels.recycler import Recycler

T = TypeVar("T")
_Job: TypeAlias = tuple[Doorbell, asyncio.Future[Any], Callable[..., Any], tuple[Any, ...]]
_JOB_SECONDS = 0.016
"""A job's time includes its waits for the GIL, which are 5 ms each, so it must be a few of those."""


class EscapedError(Exception):
    """Carries an exception that asyncio would take for a signal, such as `SystemExit`, as its cause."""


def transportable(error: BaseException) -> Exception:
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


def forget_callers_loop() -> None:
    """Without a GIL, a new thread inherits its starter's context variables, and would seem to run that one's loop."""
    if sniffio := sys.modules.get("sniffio"):
        sniffio.current_async_library_cvar.set(None)


def use_gpu(gpu: torch.device | None) -> None:
    """Makes a GPU current on this thread, which would else have GPU 0 whatever its rank."""
    if gpu is not None and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.set_device(gpu)


def _settle(future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


class _Whole(threading.local):
    is_running = False


_whole = _Whole()


def _to_its_end(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    _whole.is_running = True
    try:
        with closing(coroutine := work()):
            while coroutine.send(None) is None:  # `asyncio.sleep(0)` gives that.
                pass
            raise RuntimeError("a coroutine in a worker thread has waited for the loop")
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        _whole.is_running = False


class Workers:
    """Daemon threads, started as needed. Unlike an executor's, a stuck one does not hold up the interpreter's exit."""

    def __init__(
        self, count: int, name: str, recycler: Recycler | None = None, gpu: torch.device | None = None
    ) -> None:
        self.count, self._name, self._recycler, self._gpu = count, name, recycler, gpu
        self._urgent: deque[_Job] = deque()
        self._ordinary: deque[_Job] = deque()
        self._tickets: queue.SimpleQueue[None] = queue.SimpleQueue()
        """One for each job. Threads wait here, which costs far less than waiting on a priority queue."""
        self._choosing = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._unfinished = 0
        self._stopped = False

    def run(self, function: Callable[..., T], *args: Any, urgent: bool = False) -> asyncio.Future[T]:
        """Starts a job. Urgent ones, which the consumer needs next, go before the reading ahead."""
        doorbell = Doorbell.of_this_loop()
        future: asyncio.Future[T] = doorbell.loop.create_future()
        (self._urgent if urgent else self._ordinary).append((doorbell, future, function, args))
        self._tickets.put(None)
        if len(self._threads) < self.count:
            self._unfinished += 1
            future.add_done_callback(self._finished)
            if len(self._threads) < self._unfinished:
                _openmp()  # Its first call is slow, and threads that start together would each make it.
                self._threads.append(threading.Thread(target=self._work, name=f"streamload-{self._name}", daemon=True))
                self._threads[-1].start()
        return future

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        """Runs an urgent job. Inside `run_whole` that is a plain call."""
        return function(*args) if _whole.is_running else await self.run(function, *args, urgent=True)

    def run_whole(self, work: Callable[[], Coroutine[Any, Any, T]]) -> asyncio.Future[T]:
        """Runs a coroutine that awaits nothing but `call` as one urgent job, since each wait for a thread is long."""
        return self.run(_to_its_end, work, urgent=True)

    def _finished(self, _: object) -> None:
        self._unfinished -= 1

    def _work(self) -> None:
        _use_one_core()
        forget_callers_loop()
        use_gpu(self._gpu)
        if self._recycler:
            self._recycler.serve_this_thread()
        while self._do_next():
            pass

    def _do_next(self) -> bool:
        """Waits for a job and runs it. It returns False once the thread should end."""
        # A method of its own, so that an idle thread holds no rows.
        self._tickets.get()
        with self._choosing:
            if self._stopped:
                return False
            doorbell, future, function, args = (self._urgent or self._ordinary).popleft()
        if future.cancelled():
            return True
        result, failure = None, None
        try:
            result = function(*args)
        except BaseException as error:
            failure = transportable(error)
        doorbell.call(_settle, future, result, failure)
        return True

    def stop(self) -> None:
        """Lets each thread end after its current job. Jobs that have not begun are dropped."""
        with self._choosing:
            self._stopped, self._recycler = True, None
            # They refer to the pass, which refers to them, so their rows would wait for the garbage collector.
            self._urgent.clear()
            self._ordinary.clear()
        for _ in self._threads:
            self._tickets.put(None)

    def join(self, deadline: float) -> None:
        """Waits for the threads to end, up to a time of `time.monotonic`."""
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))


class JobSize:
    """How many small pieces of work to put in one job, so that handing jobs to threads costs little.

    It follows the clock, so it may only decide how work is grouped, never what the work gives.
    """

    def __init__(self, most: int) -> None:
        self.size, self._most = 1, most

    def record(self, pieces: int, seconds: float) -> None:
        """Adjusts `size` to the time that a job of so many pieces took."""
        fitting = _JOB_SECONDS * pieces / seconds if seconds else math.inf
        self.size = int(max(1, min(fitting, 2 * self.size, self._most)))
