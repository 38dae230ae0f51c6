"""Gets a function and its calls to the workers of any `concurrent.futures.Executor`, and their results back."""

import os
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Future
from functools import cache, partial
from typing import Any, NamedTuple

import xxhash

from streamload.concurrency import messages, worker_main
from streamload.concurrency.processes import pickled_work
from streamload.errors import WorkerError, brief

_SMALL_FUNCTION = 1 << 12
"""Up to so many bytes, it goes with every call."""
_UNTOLD_WORKERS = 16


def adopt(executor: object) -> int:
    """Checks an `executor=` argument, and gives its number of workers. The standard interface has no name for that."""
    if isinstance(executor, type) or not callable(getattr(executor, "submit", None)):
        raise TypeError(f"executor must be a concurrent.futures.Executor, not {brief(executor)}")
    context = getattr(executor, "_mp_context", None)
    if context and context.get_start_method() == "fork" and not getattr(executor, "_processes", True):
        # It forks at its first call. In a pass, the children would inherit locks that our threads hold.
        submit(executor, int)
    told = getattr(executor, "max_workers", None) or getattr(executor, "_max_workers", None)
    return told if isinstance(told, int) else _UNTOLD_WORKERS


class Reply(NamedTuple):
    """What a worker has made of a trip."""

    packed: bytes | tuple[list[Any], None]
    """The results and the error, which are pickled if they come from another process."""
    pid: int
    seconds: float

    @property
    def nbytes(self) -> int:
        return len(self.packed) if isinstance(self.packed, bytes) else 0

    def results(self, stage: str) -> list[Any]:
        """One for each call. It raises what the function has raised."""
        results, failure = messages.read(self.packed, None) if isinstance(self.packed, bytes) else self.packed
        if failure:
            failure.add_note(f"in a worker of {stage}")
            raise failure
        return results


class Shipped:
    """A function that workers load once. It is pickled only if the executor pickles a call, which threads do not.

    A large one goes with as many calls as there are workers. A worker that still lacks it answers None.
    """

    def __init__(self, work: Callable[..., Any], workers: int, former: "Shipped | None" = None) -> None:
        self.work, self._lock = work, threading.Lock()
        self._key, self._pickled, self._to_carry = "", b"", workers
        self._former_key: str = former._key if former else ""

    def call(self, args: Sequence[tuple[Any, ...]], *, with_function: bool) -> Callable[[], Any]:
        """The job that calls it with each of these arguments."""
        return _Job(self, args, with_function)

    def carried(self, insists: bool) -> tuple[str, bytes | None]:
        """Its key in the workers, and its pickle if this call is to take that along."""
        with self._lock:
            if not self._key:
                self._pickled = pickled_work(partial(worker_main.answer_trip, self.work), "executor")
                self._key = xxhash.xxh3_128_hexdigest(self._pickled)
                self._to_carry *= self._key != self._former_key
            self._to_carry -= 1
            goes = insists or self._to_carry >= 0 or len(self._pickled) <= _SMALL_FUNCTION
            return self._key, self._pickled if goes else None


class _Job:
    """One trip. In another process it turns into a call of `worker_main.run_trip`, which needs no streamload there."""

    def __init__(self, shipped: Shipped, args: Sequence[tuple[Any, ...]], insists: bool) -> None:
        self._shipped, self._args, self._insists = shipped, args, insists

    def __call__(self) -> Any:
        start = time.perf_counter()
        return ([self._shipped.work(*each) for each in self._args], None), os.getpid(), time.perf_counter() - start

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (_ByValue(), *self._shipped.carried(self._insists), messages.write(self._args, None))


class _ByValue:
    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (_pickled_runner(),)


@cache
def _pickled_runner() -> bytes:
    return messages.pickled(worker_main.run_trip)


def submit(executor: Any, job: Callable[[], Any]) -> "Future[Any]":
    """The executor's future for a job."""
    try:
        return executor.submit(job)  # type: ignore[no-any-return]
    except WorkerError:
        raise
    except RuntimeError as error:
        if type(error) is not RuntimeError and not isinstance(error, BrokenExecutor):
            raise
        raise WorkerError(f"the {type(executor).__name__} takes no calls: {error}") from error


def outcome(future: "Future[Any]", stage: str) -> Reply | None:
    """The reply in a job's future that is done, or None if its worker lacked the function."""
    try:
        reply = future.result()
    except CancelledError:
        raise WorkerError(f"the executor of {stage} has cancelled a call, as it does when it is shut down") from None
    except BrokenExecutor as error:
        raise WorkerError(f"the executor of {stage} is broken: {error}") from error
    return reply and Reply(*reply)
