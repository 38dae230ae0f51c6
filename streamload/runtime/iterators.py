"""`for` and `async for`: two thin readers of one hand-over."""

import os
import threading
import time
import weakref
from functools import partial
from typing import Any, Self

import anyio
import anyio.lowlevel

from streamload.concurrency.loop_bridge import CallerLoop
from streamload.errors import LoaderTimeoutError
from streamload.runtime.engine import Active, Engine

_END = object()
_NOT_YET = object()


class _Pass:
    """It begins with the first batch that is asked for. Dropping it ends its pipeline."""

    def __init__(self, loader: object, engine: Engine) -> None:
        self._loader, self._engine = loader, engine  # The loader's finalizer would end the pass.
        self._active: Active | None = None
        self._number = 0
        self._limit = engine.config.steps or float("inf")
        self._outcome: BaseException | object | None = None
        self._leave: Any = lambda: None

    def _poll(self, caller: type[CallerLoop] | None) -> Any:
        """The next batch, `_END` or `_NOT_YET`."""
        engine, active = self._engine, self._active
        if self._outcome is not None:
            if isinstance(self._outcome, BaseException):
                raise self._outcome
            return _END
        if engine.pid != os.getpid():
            raise RuntimeError("this pass was begun before a fork; begin a new one in the child process")
        if active is None:
            active = self._active = engine.begin_pass(caller() if caller else None)
            self._number = engine.passes
            self._leave = weakref.finalize(self, engine.leave_pass, self._number)
        if self._number != engine.passes or active.stopped:
            raise RuntimeError("this pass is over: its loader was closed, restored, or has begun another pass")
        if engine.taken >= self._limit:
            return self._end()
        handover = active.handover
        ended = handover.ended  # Read first, so that batches put just before the end are seen.
        if handover.ready:
            batch, rows, repeated = handover.take()
            tally = engine.tally
            tally.batches, tally.rows, tally.repeated = tally.batches + 1, tally.rows + rows, tally.repeated + repeated
            engine.used = True
            engine.taken += engine.config.steps is not None
            return batch
        if not ended:
            return _NOT_YET
        active.thread.join()
        if handover.error is not None:
            self._fail(handover.error)
            raise handover.error
        return self._end()

    def _end(self) -> object:
        self._outcome = _END
        self._leave.detach()
        self._engine.end_pass()
        return _END

    def _fail(self, error: BaseException) -> None:
        self._outcome = error
        self._leave()

    def _time_left(self, since: float) -> float | None:
        timeout = self._engine.config.timeout
        if timeout is None:
            return None
        if (left := since + timeout - time.perf_counter()) <= 0:
            self._fail(error := LoaderTimeoutError(f"no batch came within timeout={timeout:g} s"))
            raise error
        return left

    def _waited(self, since: float) -> None:
        assert self._active
        self._active.handover.waiting_since = None
        self._engine.tally.waited += time.perf_counter() - since


class Batches(_Pass):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        batch = self._poll(None)
        if batch is _NOT_YET:
            batch = self._wait()
        if batch is _END:
            raise StopIteration
        return batch

    def _wait(self) -> Any:
        assert self._active
        since = time.perf_counter()
        try:
            while (batch := self._poll(None)) is _NOT_YET:
                left, news = self._time_left(since), threading.Event()
                if self._active.handover.ask(news.set, since):
                    # Ctrl-C may land on another thread, and is then noticed only when this one wakes.
                    news.wait(min(left or 0.2, 0.2))
        except KeyboardInterrupt:
            self._fail(RuntimeError("this pass was interrupted"))
            raise
        finally:
            self._waited(since)
        return batch

    def close(self) -> None:
        self._leave()


class AsyncBatches(_Pass):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        # Every wait comes before a batch is taken, so a cancelled one loses nothing.
        await anyio.lowlevel.checkpoint()
        batch = self._poll(CallerLoop)
        if batch is _NOT_YET:
            batch = await self._wait()
        if batch is _END:
            raise StopAsyncIteration
        return batch

    async def _wait(self) -> Any:
        assert self._active
        since, loop = time.perf_counter(), CallerLoop()
        try:
            while (batch := self._poll(CallerLoop)) is _NOT_YET:
                left, news = self._time_left(since), anyio.Event()
                if self._active.handover.ask(partial(loop.soon, news.set), since):
                    with anyio.move_on_after(left):
                        await news.wait()
        finally:
            self._waited(since)
        return batch

    async def aclose(self) -> None:
        self._leave()
