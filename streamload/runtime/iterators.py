"""`for` and `async for`: two thin readers of the one batch queue."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import anyio
import anyio.lowlevel

from streamload.concurrency.loop_bridge import CallerLoop
from streamload.errors import LoaderTimeoutError, RankError
from streamload.runtime.engine import Engine, PipelineStatus

_END = object()
_NOT_YET = object()
_RUNNING = PipelineStatus.RUNNING  # To look up a member of an enum takes as long as a call.
_SECONDS_BETWEEN_LOOKS = 0.02


class _Pass:
    """What both iterators share. The pass begins when its first batch is asked for, and dropping this ends it."""

    def __init__(self, loader: object, engine: Engine) -> None:
        self._loader, self._engine = loader, engine  # The loader is held because its finalizer would end the pass.
        self._ticket: int | None = None
        self._queue = engine.turns.queue
        """That of the latest wait."""
        self._outcome: BaseException | object | None = None
        """Once the pass is over: `_END`, or the error that is raised again for whoever asks again."""
        self._skipped_at = 0.0
        """When a batch was last skipped. Timeouts count from then, as they are for one batch."""
        self._awaits_peers = False
        """It has given all its batches, and the other ranks have yet to begin it."""
        self._leave: Any = lambda: None

    def _poll(self, *, is_async: bool, take: bool = True) -> Any:
        """The next batch, `_END` or `_NOT_YET`. It never waits. Unless `take`, None stands for a batch or an error."""
        engine = self._engine
        if (
            self._ticket != engine.ticket
            or engine.status is not _RUNNING
            or self._outcome is not None
            or engine.pid != os.getpid()
        ):
            if self._outcome is _END:
                return _END
            self._begin(is_async)
        turns, agreement = engine.turns, engine.peers.agreement
        while True:
            if engine.steps_in_pass >= engine.steps_of_a_pass:
                return self._end()
            queue = turns.queue
            ended = queue.ended  # It is read first, so that batches put just before the end are seen.
            if not (is_ready := bool(queue.ready)) and ended and turns.pass_over():
                continue
            if not is_ready or not engine.to_skip:
                break
            if (made := queue.ready[0].contents) and made.by_source is not None:
                queue.passed_over = queue.passed_over + made.by_source[queue.ready[0].next_index]
            queue.take()
            engine.totals.last = None
            engine.to_skip -= 1
            engine.count_step()
            self._skipped_at = time.perf_counter()
        if not take and (is_ready or (ended and queue.error is not None)):
            return None
        if is_ready:
            if agreement:
                self._ask(agreement.count_batch)
            ready, counters = queue.ready[0], engine.counters
            contents, index, batch = ready.contents, ready.next_index, queue.take()
            assert contents
            batch = ready.arrival.hand_over(batch) if ready.arrival else batch
            counters.batches += 1
            counters.rows += contents.samples[index]
            if contents.repeated:
                counters.repeated += contents.repeated[index]
            if contents.truncated:
                counters.truncated += contents.truncated[index]
            if contents.by_source is not None:
                engine.totals.last = contents.by_source[index]
                queue.given += engine.totals.last
            engine.last_batch = contents.origins, index
            engine.count_step()
            return batch
        if not ended:
            if queue is not self._queue:
                self._queue.waiting_since, self._queue = None, queue
            if agreement and engine.peers.syncs and engine.peers.syncs[turns.turn].holds_up_caller:
                self._ask(partial(agreement.look, stuck=True))
            return _NOT_YET
        assert engine.thread
        engine.thread.join()
        if queue.error is not None:
            self._fail(queue.error)
            raise queue.error
        return self._end()

    def _begin(self, is_async: bool) -> None:
        """Begins the pass, or raises why it cannot go on."""
        engine = self._engine
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        if engine.pid != os.getpid():
            raise RuntimeError("this pass was begun before a fork; begin a new one in the child process")
        if self._ticket == engine.ticket and engine.status is PipelineStatus.DRAINED:
            engine.start_pipeline(CallerLoop() if is_async else None)
            return
        if self._ticket is not None:
            raise RuntimeError("this pass is over: its loader was closed, restored, or has begun another pass")
        engine.begin_pass(CallerLoop() if is_async else None)
        self._ticket = engine.ticket
        self._leave = weakref.finalize(self, _leave, engine, self._ticket)

    def _ask(self, question: Callable[[], Any]) -> Any:
        """Asks the agreement. It raises, and may warn, if the ranks disagree."""
        try:
            return question()
        except Exception as error:
            self._fail(error)
            raise

    def _end(self) -> object:
        agreement = self._engine.peers.agreement
        self._awaits_peers = bool(agreement and not self._ask(partial(agreement.look, at_end=True)))
        if self._awaits_peers:
            return _NOT_YET
        self._outcome = _END
        self._leave.detach()
        self._engine.end_pass()
        return _END

    def _fail(self, error: BaseException) -> None:
        self._outcome = error
        if isinstance(error, RankError):
            self._engine.peers.leave(refused=True)
        self._leave()

    def _time_left(self, since: float) -> float | None:
        """The seconds that the loader's `timeout` still allows for a wait. It raises if there are none."""
        timeout = self._engine.config.timeout
        if timeout is None or self._awaits_peers:
            return None
        if (left := max(since, self._skipped_at) + timeout - time.perf_counter()) <= 0:
            self._fail(error := LoaderTimeoutError(f"no batch came within timeout={timeout:g} s"))
            raise error
        return left

    def _end_wait(self, since: float) -> None:
        self._queue.waiting_since = None
        self._engine.counters.wait(since)


def _leave(engine: Engine, ticket: int) -> None:
    if ticket == engine.ticket:
        engine.peers.leave(had_all=engine.turns.have_ended)
    engine.leave_pass(ticket)


class BatchIterator(_Pass):
    """One pass for a `for` loop."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        batch = self._poll(is_async=False)
        if batch is _NOT_YET:
            batch = self._wait()
        if batch is _END:
            raise StopIteration
        return batch

    def has_next(self) -> bool:
        """Waits until it is known whether the pass goes on, without taking a batch. If not, this ends the pass."""
        return self._wait(take=False) is not _END

    def _wait(self, *, take: bool = True) -> Any:
        since = time.perf_counter()
        try:
            while (batch := self._poll(is_async=False, take=take)) is _NOT_YET:
                left, news = self._time_left(since), threading.Event()
                if self._awaits_peers:
                    time.sleep(_SECONDS_BETWEEN_LOOKS)
                elif self._queue.must_wait(news.set, max(since, self._skipped_at)):
                    self._engine.counters.gil.look()
                    # Ctrl-C may land on another thread, and is then noticed only when this one wakes.
                    news.wait(min(left or 0.2, 0.2))
        except KeyboardInterrupt:
            self._fail(RuntimeError("this pass was interrupted"))
            raise
        finally:
            self._end_wait(since)
        return batch

    def close(self) -> None:
        """Leaves the pass, as `break` does."""
        self._leave()


class AsyncBatchIterator(_Pass):
    """One pass for an `async for` loop, under asyncio or trio."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        # Every wait comes before a batch is taken, so a cancelled one loses nothing.
        await anyio.lowlevel.checkpoint()
        batch = self._poll(is_async=True)
        if batch is _NOT_YET:
            batch = await self._wait()
        if batch is _END:
            raise StopAsyncIteration
        return batch

    async def _wait(self) -> Any:
        since, loop = time.perf_counter(), CallerLoop()
        try:
            while (batch := self._poll(is_async=True)) is _NOT_YET:
                left, news = self._time_left(since), anyio.Event()
                if self._awaits_peers:
                    await anyio.sleep(_SECONDS_BETWEEN_LOOKS)
                elif self._queue.must_wait(partial(loop.soon, news.set), max(since, self._skipped_at)):
                    self._engine.counters.gil.look()
                    with anyio.move_on_after(min(left or 0.2, 0.2)):  # The ranks may be waiting for each other.
                        await news.wait()
        finally:
            self._end_wait(since)
        return batch

    async def aclose(self) -> None:
        """Leaves the pass, as `break` does."""
        self._leave()
