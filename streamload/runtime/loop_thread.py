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

from streamload.concurrency.context import Run
from streamload.concurrency.loop_bridge import CallerLoop
from streamload.concurrency.workers import EscapedError, Tasks, Workers
from streamload.kernels.recycler import Recycler
from streamload.stats import Tally, log

_IO_THREADS = 32
_PATIENCE = 1.0
"""Seconds to wait for a worker that is inside a user's function. After that it is left to end by itself."""
_running: set["LoopThread"] = set()


class LoopThread:
    """Runs `main`, releases all that it used, and only then reports how it ended. It never refers to the loader."""

    def __init__(
        self,
        main: Callable[[Run], Awaitable[None]],
        report: Callable[[BaseException | None], None],
        *,
        workers: int,
        tally: Tally,
        caller: CallerLoop | None = None,
        after: "LoopThread | None" = None,
    ) -> None:
        self._stopped = threading.Event()
        self._cancel: Callable[[], None] = lambda: None
        self._thread = threading.Thread(
            target=self._run, args=(main, report, workers, tally, caller, [after]), name="streamload", daemon=True
        )
        self.pid = os.getpid()
        _running.add(self)
        self._thread.start()

    def _run(
        self,
        main: Callable[[Run], Awaitable[None]],
        report: Callable[[BaseException | None], None],
        workers: int,
        tally: Tally,
        caller: CallerLoop | None,
        earlier: list["LoopThread | None"],
    ) -> None:
        if after := earlier.pop():  # It may still be using the sources.
            after.join()
        pools: list[Workers] = []
        failure: BaseException | None = None

        async def root() -> None:
            nonlocal failure
            loop, tasks, here = asyncio.get_running_loop(), Tasks(), CallerLoop()
            loop.set_exception_handler(_unheard)
            recycler = Recycler()
            pools.extend([Workers(workers, "worker", recycler), Workers(_IO_THREADS, "io", recycler)])
            failure = RuntimeError("the loader was closed during this pass")
            async with AsyncExitStack() as stack:
                run = Run(
                    workers=pools[0],
                    io=pools[1],
                    tasks=tasks,
                    tally=tally,
                    stack=stack,
                    stopped=self._stopped,
                    caller=caller,
                    extra_workers=pools,
                )
                try:
                    with anyio.CancelScope() as scope:
                        self._cancel = lambda: here.soon(scope.cancel)
                        if not self._stopped.is_set():
                            await main(run)
                            failure = None
                except BaseException as error:
                    failure = error
                self._stopped.set()
                await tasks.close()
                run.shared.clear()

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
        """Signals, and never waits: a finalizer may call it on any thread."""
        if self.pid == os.getpid():
            self._stopped.set()
            self._cancel()

    def wait(self, timeout: float | None) -> bool:
        """Whether it has ended."""
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def join(self) -> None:
        if self.pid == os.getpid() and self._thread is not threading.current_thread():
            self._thread.join(5 + _PATIENCE)


def _unheard(loop: object, context: dict[str, Any]) -> None:
    # Work that was read ahead may fail after the pass has ended for another reason.
    log.debug("after the pass: %s", context["message"])


def _public(error: BaseException | None) -> BaseException | None:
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
