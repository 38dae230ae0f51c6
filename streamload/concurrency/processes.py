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
from streamload.stats import log

cloudpickle.register_pickle_by_value(worker_main)


class Processes:
    """Worker processes that run one function. They serve later passes too, since starting one can take seconds.

    In each epoch they get the function anew if it has changed, as a dataset does by `set_epoch`.
    """

    def __init__(self, count: int, work: Callable[..., Any]) -> None:
        self._count, self._work = count, work
        self._executor: Any = None
        self._submitted: list[Future[Any]] = []
        self._pickled_work, self._version = b"", 0
        self._pickled_for = threading.Event(), 0
        """The pass, by its `stopped` event, and the epoch."""
        self._lock = threading.Lock()
        self._cleanup_registered: PerPass[object] = PerPass()

    async def call(self, context: PassContext, epoch: int, stage: str, *args: Any) -> Any:
        """Calls the function in one of the processes, and counts its time as that stage's."""
        import loky

        self._cleanup_registered.get(context, lambda: context.cleanup.callback(self._end_pass))
        try:
            for with_work in (False, True):
                submitted = await context.workers.run(self._submit, context, epoch, args, with_work)
                # Cancelling loky's future would race with its own shutdown.
                if outcome := await asyncio.shield(asyncio.wrap_future(submitted)):
                    break
        except loky.BrokenProcessPool as error:
            raise WorkerError(f"a worker process of {stage} died, perhaps killed for lack of memory") from error
        pickled, seconds = outcome
        context.counters.spend(stage, seconds)
        result, failure = await context.workers.run(pickle.loads, pickled)
        if failure:
            raise failure
        return result

    def _submit(self, context: PassContext, epoch: int, args: tuple[Any, ...], with_work: bool) -> "Future[Any]":
        import loky

        pickled = cloudpickle.dumps(args)
        with self._lock:
            if context.stopped.is_set():
                raise InterruptedError
            if self._executor is None:
                try:
                    self._pickled_work, self._version = cloudpickle.dumps(self._work), 0
                except Exception as error:
                    error.add_note("With processes=, the function or dataset and all it refers to must be picklable.")
                    raise
                self._pickled_for = context.stopped, epoch
                self._executor = loky.ProcessPoolExecutor(
                    self._count,
                    initializer=_ByValue(worker_main.prepare_process),
                    initargs=(os.getpid(), self._pickled_work),
                    env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"},
                )
            elif self._pickled_for[0] is not context.stopped or self._pickled_for[1] < epoch:
                self._pickled_for = context.stopped, epoch
                self._pickle_again()
            work = self._pickled_work if with_work else None
            submitted: Future[Any] = self._executor.submit(_DO_WORK, pickled, self._version, work)
            self._submitted = [*(each for each in self._submitted if not each.done()), submitted]
            return submitted

    def _pickle_again(self) -> None:
        try:
            work = cloudpickle.dumps(self._work)
        except Exception as error:  # The main process may have opened a file in it since.
            log.warning("the worker processes keep their old copy of a function or dataset, since now %s", error)
        else:
            self._pickled_work, self._version = work, self._version + (work != self._pickled_work)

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
