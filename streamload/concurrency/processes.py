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
from streamload.concurrency.context import Run
from streamload.errors import WorkerError

cloudpickle.register_pickle_by_value(worker_main)


class Processes:
    """They start at the first call and serve later passes too, since starting one can take seconds."""

    def __init__(self, count: int, work: Callable[..., Any]) -> None:
        self._count, self._work = count, work
        self._executor: Any = None
        self._submitted: list[Future[tuple[bytes, float]]] = []
        self._lock = threading.Lock()

    async def call(self, run: Run, stage: str, *args: Any) -> Any:
        import loky

        if self not in run.shared:
            run.shared[self] = run.stack.callback(self._end_pass)
        try:
            submitted = await run.workers.run(self._submit, run, args)
            # Cancelling loky's future would race with its own shutdown.
            pickled, seconds = await asyncio.shield(asyncio.wrap_future(submitted))
        except loky.BrokenProcessPool as error:
            raise WorkerError(f"a worker process of {stage} died, perhaps killed for lack of memory") from error
        run.tally.spend(stage, seconds)
        result, failure = await run.workers.run(pickle.loads, pickled)
        if failure:
            raise failure
        return result

    def _submit(self, run: Run, args: tuple[Any, ...]) -> "Future[tuple[bytes, float]]":
        import loky

        pickled = cloudpickle.dumps(args)
        with self._lock:
            if run.stopped.is_set():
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
        with self._lock:
            executor, self._executor = self._executor, None
        if executor:
            executor.shutdown(wait=True, kill_workers=True)


class _ByValue:
    """Unpickles as the function, whichever pickler loky is set to use."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._pickled = function, cloudpickle.dumps(function)

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)


_DO_WORK = _ByValue(worker_main.do_work)
