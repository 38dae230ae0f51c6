"""Runs one function on a user's `concurrent.futures.Executor`, in trips that are large enough to be worth making."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from streamload.concurrency.context import PassContext, PerPass
from streamload.concurrency.processes import Processes
from streamload.concurrency.shipping import Shipped, outcome, submit

SECONDS_IN_A_TRIP = 0.05
"""A trip costs its sender about a millisecond."""
_TRIPS_FOR_EACH = 2
"""A worker's next trip waits at its side, so that it never waits for ours."""
_MOST_BYTES_IN_A_TRIP = 1 << 22


def other_processes(count: int, executor: Any, work: Callable[..., Any]) -> "Processes | ExecutorCalls | None":
    """What runs a transform's function outside the loader's threads, if `processes=` or `executor=` ask for that."""
    if not count:
        return None
    return Processes(count, work) if executor is None else ExecutorCalls(executor, count, work)


class _Call(NamedTuple):
    stage: str
    epoch: int
    args: tuple[Any, ...]
    rows: int
    answer: "asyncio.Future[Any]"


class ExecutorCalls:
    """The counterpart of `Processes` for an executor with so many workers. It never shuts that down."""

    def __init__(self, executor: Any, workers: int, work: Callable[..., Any]) -> None:
        self.executor, self.workers, self._work = executor, workers, work
        self.rows_in_a_trip = 1.0
        """So many are worth a trip, by the time and the bytes of the last ones."""
        self._senders: PerPass[_Sender] = PerPass()

    async def call(self, context: PassContext, epoch: int, stage: str, *args: Any, rows: int = 1) -> Any:
        """Calls the function in a worker, and counts its time as that stage's."""
        call = _Call(stage, epoch, args, max(1, rows), asyncio.get_running_loop().create_future())
        self._senders.get(context, lambda: _Sender(self, context, self._work)).add(call)
        return await call.answer

    def close(self) -> None:
        """Nothing outlives a pass."""


class _Sender:
    """The calls of one pass. They wait until there is room and enough of them, or until nothing else is under way."""

    def __init__(self, owner: ExecutorCalls, context: PassContext, work: Callable[..., Any]) -> None:
        self._owner, self._context, self._work = owner, context, work
        self._shipped, self._epoch = Shipped(work, owner.workers), -1
        self._waiting: deque[_Call] = deque()
        self._rows = self._trips = 0
        self._thread = context.new_threads("executor")  # `submit` may block, and calls should go in their order.
        self._futures: set[Future[Any]] = set()
        context.cleanup.callback(self._call_off)

    def add(self, call: _Call) -> None:
        self._waiting.append(call)
        self._rows += call.rows
        self._send()

    def _send(self) -> None:
        owner, waiting = self._owner, self._waiting
        while waiting and self._trips < _TRIPS_FOR_EACH * owner.workers and not self._context.stopped.is_set():
            if self._rows < owner.rows_in_a_trip and self._trips >= owner.workers:
                return
            calls, rows = [], 0
            while waiting and rows < owner.rows_in_a_trip:
                self._rows -= (call := waiting.popleft()).rows
                if not call.answer.done():
                    calls.append(call)
                    rows += call.rows
            if calls:
                self._trips += 1
                self._context.tasks.start(self._trip(calls, rows))

    async def _trip(self, calls: list[_Call], rows: int) -> None:
        stage = calls[0].stage
        try:
            if (epoch := calls[-1].epoch) > self._epoch:  # The function may have changed, as by `set_epoch`.
                self._shipped, self._epoch = Shipped(self._work, self._owner.workers, self._shipped), epoch
            shipped, args, reply = self._shipped, [call.args for call in calls], None
            for insists in (False, True):
                reply = reply or outcome(await self._ended(shipped.call(args, with_function=insists)), stage)
            assert reply
            results = await self._context.workers.run(reply.results, stage, urgent=True)
        except Exception as error:
            for call in (each for each in calls if not each.answer.done()):
                call.answer.set_exception(error)
        else:
            self._context.counters.spend_in_process(
                stage, reply.pid, time.perf_counter() - reply.seconds, reply.seconds
            )
            worth = rows / max(reply.seconds / SECONDS_IN_A_TRIP, reply.nbytes / _MOST_BYTES_IN_A_TRIP, 1e-3)
            self._owner.rows_in_a_trip += (worth - self._owner.rows_in_a_trip) / 2
            for call, result in zip(calls, results, strict=True):
                if not call.answer.done():
                    call.answer.set_result(result)
        self._trips -= 1
        self._send()

    async def _ended(self, job: Callable[[], Any]) -> "Future[Any]":
        """The job's future, once it is done. `asyncio.wrap_future` would take a cancelled job for a cancelled task."""
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake(future: "Future[Any]") -> None:
            self._futures.discard(future)
            with suppress(RuntimeError):  # The pass has ended, and its loop with it.
                loop.call_soon_threadsafe(done.set)

        def start() -> "Future[Any]":
            self._futures.add(future := submit(self._owner.executor, job))
            future.add_done_callback(wake)
            return future

        future = await self._thread.run(start)
        await done.wait()
        return future

    def _call_off(self) -> None:
        for future in self._futures.copy():
            future.cancel()
