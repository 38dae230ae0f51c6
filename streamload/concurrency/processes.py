"""Runs one function in worker processes, for work that holds the GIL."""

import asyncio
import os
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import cloudpickle

from streamload.concurrency import worker_main
from streamload.concurrency.context import PassContext, PerPass
from streamload.errors import WorkerError

cloudpickle.register_pickle_by_value(worker_main)


class Processes:
    """Worker processes that run one function. They serve later passes too, since starting one can take seconds."""

    def __init__(self, count: int, work: Callable[..., Any]) -> None:
        self._count, self._work = count, work
        self._executor: Any = None
        self._submitted: list[Future[tuple[bytes, float]]] = []
        self._lock = threading.Lock()
        self._cleanup_registered: PerPass[object] = PerPass()

    async def call(self, context: PassContext, stage: str, *args: Any) -> Any:
        """Calls the function in one of the processes, and counts its time as that stage's."""
        import loky

        self._cleanup_registered.get(context, lambda: context.cleanup.callback(self._end_pass))
        try:
            submitted = await context.workers.run(self._submit, context, args)
            # Cancelling loky's future would race with its own shutdown.
            pickled, seconds = await asyncio.shield(asyncio.wrap_future(submitted))
        except loky.BrokenProcessPool as error:
            raise WorkerError(f"a worker process of {stage} died, perhaps killed for lack of memory") from error
        context.counters.spend(stage, seconds)
        result, failure = await context.workers.run(pickle.loads, pickled)
        if failure:
            raise failure
        return result

    def _submit(self, context: PassContext, args: tuple[Any, ...]) -> "Future[tuple[bytes, float]]":
        import loky

        pickled = cloudpickle.dumps(args)
        with self._lock:
            if context.stopped.is_set():
                raise InterruptedError
            if self._executor is None:
                try:
                    work = cloudpickle.dumps(self._work)
                except Exception as error:
                    error.add_note("With processes=, the function or dataset and all it refers to must be picklable.")
                    raise
                self._executor = loky.ProcessPoolExecutor(
                    self._count,
                    initializer=_ByValue(worker_main.prepare_process),
                    initargs=(os.getpid(), work),
                    env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"},
                )
            submitted: Future[tuple[bytes, float]] = self._executor.submit(_DO_WORK, pickled)
            self._submitted = [*(each for each in self._submitted if not each.done()), submitted]
            return submitted

    def _end_pass(self) -> None:
        """Work that a pass leaves behind cannot be called off, and would hold up the next pass or the exit."""
        with self._lock:
            submitted, self._submitted = self._submitted, []
        if not all(each.done() for each in submitted):
            self.close()

    def close(self) -> None:
        """Kills the processes. The next call starts new ones."""
        with self._lock:
            executor, self._executor = self._executor, None
        if executor:
            executor.shutdown(wait=True, kill_workers=True)


class _ByValue:
    """Wraps a function so that it is pickled by value, whichever pickler loky is set to use."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._pickled = function, cloudpickle.dumps(function)

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)


_DO_WORK = _ByValue(worker_main.do_work)
