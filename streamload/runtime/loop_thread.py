"""The thread that runs a pass's event loop, and how it ends."""

import asyncio
import atexit
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

import anyio
import torch

from streamload.concurrency.context import PassContext
from streamload.concurrency.doorbell import Doorbell
from streamload.concurrency.loop_bridge import CallerLoop
from streamload.concurrency.tasks import Tasks
from streamload.concurrency.workers import EscapedError, Workers, forget_callers_loop, use_gpu
from streamload.kernels.recycler import Recycler
from streamload.stats import Counters, log

_IO_THREADS = 32
_PATIENCE = 1.0
"""Seconds to wait for a worker that is inside a user's function. After that it is left to end by itself."""
_running: set["LoopThread"] = set()


class LoopThread:
    """Runs `main` on a new event loop in a daemon thread. It never refers to the loader.

    Args:
        report: Is called with the error or None, once `main` has ended and all that it used is released.
        after: The thread of an earlier pass, which is waited for first, as it may still be using the sources.
        gpu: The GPU that is to be current on all of the pass's threads.
    """

    def __init__(
        self,
        main: Callable[[PassContext], Awaitable[None]],
        report: Callable[[BaseException | None], None],
        *,
        workers: int,
        counters: Counters,
        caller: CallerLoop | None = None,
        after: "LoopThread | None" = None,
        gpu: torch.device | None = None,
    ) -> None:
        self._stopped, self._gpu = threading.Event(), gpu
        self._cancel: Callable[[], None] = lambda: None
        self._thread = threading.Thread(
            target=self._run, args=(main, report, workers, counters, caller, [after]), name="streamload", daemon=True
        )
        self.pid = os.getpid()
        _running.add(self)
        self._thread.start()

    def _run(
        self,
        main: Callable[[PassContext], Awaitable[None]],
        report: Callable[[BaseException | None], None],
        workers: int,
        counters: Counters,
        caller: CallerLoop | None,
        earlier: list["LoopThread | None"],
    ) -> None:
        if after := earlier.pop():  # It comes in a list so that this thread does not keep it alive.
            after.join()
        forget_callers_loop()
        pools: list[Workers] = []
        failure: BaseException | None = None

        async def root() -> None:
            nonlocal failure
            loop, tasks, here = asyncio.get_running_loop(), Tasks(), CallerLoop()
            loop.set_exception_handler(_log_late_error)
            recycler = Recycler()
            pools.extend([Workers(workers, "worker", recycler, self._gpu), Workers(_IO_THREADS, "io", recycler)])
            failure = RuntimeError("the loader was closed during this pass")
            async with AsyncExitStack() as cleanup:
                cleanup.enter_context(Doorbell().installed())
                context = PassContext(
                    workers=pools[0],
                    io=pools[1],
                    tasks=tasks,
                    counters=counters,
                    cleanup=cleanup,
                    stopped=self._stopped,
                    caller=caller,
                    own_threads=pools,
                    gpu=self._gpu,
                )
                try:
                    with anyio.CancelScope() as scope:
                        self._cancel = lambda: here.soon(scope.cancel)
                        if not self._stopped.is_set():
                            use_gpu(self._gpu)
                            await main(context)
                            failure = None
                except BaseException as error:
                    failure = error
                self._stopped.set()
                await tasks.close()

        try:
            anyio.run(root, backend_options={"use_uvloop": sys.platform != "win32"})
        except BaseException as error:
            failure = error
        for pool in pools:
            pool.stop()
        deadline = time.monotonic() + _PATIENCE
        for pool in pools:
            pool.join(deadline)
        _running.discard(self)
        report(_public(failure))

    def stop(self) -> None:
        """Tells it to end. This never waits, so a finalizer may call it on any thread."""
        if self.pid == os.getpid():
            self._stopped.set()
            self._cancel()

    def wait(self, timeout: float | None) -> bool:
        """Waits for it to end, and tells whether it has."""
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def join(self) -> None:
        """Waits a few seconds at most for it to end."""
        if self.pid == os.getpid() and self._thread is not threading.current_thread():
            self._thread.join(5 + _PATIENCE)


def _log_late_error(loop: object, context: dict[str, Any]) -> None:
    # Work that was read ahead may fail after the pass has ended for another reason.
    log.debug("after the pass: %s", context["message"])


def _public(error: BaseException | None) -> BaseException | None:
    """The error as the caller should see it, without the wrappings that took it across the loop."""
    while isinstance(error, EscapedError) or (isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1):
        error = error.__cause__ if isinstance(error, EscapedError) else error.exceptions[0]
    if isinstance(error, asyncio.CancelledError):  # It must not look like the caller's own cancellation.
        cancelled, error = error, RuntimeError("a function or source raised CancelledError")
        error.__cause__ = cancelled
    return error


@atexit.register
def _stop_all() -> None:
    threads = list(_running)
    for thread in threads:
        thread.stop()
    for thread in threads:
        thread.join()
