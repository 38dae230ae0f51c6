"""An executor whose workers are actors on a Ray cluster."""

import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, ParamSpec, TypeVar

from streamload import arguments
from streamload.concurrency import messages
from streamload.errors import WorkerError
from streamload.stats import log

try:
    import ray
    from ray.exceptions import RayActorError, RayError, RayTaskError
except ImportError as error:
    raise ImportError("RayExecutor needs Ray: install streamload with the extra 'ray'") from error

P = ParamSpec("P")
T = TypeVar("T")
_CALLS_FOR_EACH = 2
_MOST_DEATHS = 4
"""A call under which so many workers have died is taken for the cause."""
_SECONDS_BETWEEN_CHECKS = 1.0
_SECONDS_OF_SILENCE = 30.0
"""After a minute without its cluster, Ray ends the whole process."""


class RayExecutor(futures.Executor):
    """A `concurrent.futures.Executor` on the Ray cluster that the program has joined with `ray.init`.

    A worker that dies is replaced, and its calls run again.

    Args:
        workers: How many actors to start. Calls go to those that have found a place.
        timeout: The seconds that calls may wait while no worker has a place, as when the cluster is full.
        options: Ray's options for each actor, such as `num_gpus`, `resources` or `runtime_env`. `num_cpus` is 1.
    """

    def __init__(self, workers: int, *, timeout: float = 300.0, **options: Any) -> None:
        self.max_workers = arguments.integer("workers", workers)
        if ours := {"max_restarts", "max_task_retries", "max_concurrency", "name", "lifetime"} & options.keys():
            raise ValueError(f"RayExecutor starts and replaces its workers itself, so it takes no {min(ours)}")
        if not ray.is_initialized():  # Any other call of Ray's would start a cluster.
            raise RuntimeError("RayExecutor starts no cluster: join one first, with ray.init(address=...)")
        self._team = _Team(self.max_workers, arguments.number("timeout", timeout), {"num_cpus": 1, **options})
        weakref.finalize(self, self._team.close).atexit = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> "futures.Future[T]":
        """Runs `fn(*args, **kwargs)` in a worker."""
        return self._team.add(partial(fn, *args, **kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Ends the workers once the calls are done. The cluster goes on."""
        unfinished = self._team.close()
        for future in unfinished if cancel_futures else ():
            future.cancel()
        if wait:
            self._team.ended.wait()


def _actor_class() -> Any:
    """A class that Ray sends by value, so that a worker imports only what its calls need."""
    ray.cloudpickle.register_pickle_by_value(messages)
    read, write = messages.read, messages.write

    class Worker:
        def run(self, job: bytes) -> Any:
            try:
                return write((read(job, None)(), None), None)
            except BaseException as error:  # Ray would wrap it in an error of its own, and exit on some.
                return write((None, error), None)

    return ray.remote(Worker)


@dataclass(eq=False)
class _Call:
    job: bytes
    future: "futures.Future[Any]" = field(default_factory=futures.Future)
    deaths: int = 0


@dataclass(eq=False)
class _Worker:
    actor: Any
    calls: deque[_Call] = field(default_factory=deque)
    load: int = _CALLS_FOR_EACH
    """It counts as full until it has answered, so that no call waits for an actor that never finds a place."""
    is_up: bool = False


class _Team:
    """The actors. One thread talks to Ray, and another watches it, since Ray's calls block when its cluster is gone.

    Ray's own restarts are not used: they keep a call with its actor, which may never find a place again.
    """

    def __init__(self, count: int, timeout: float, options: dict[str, Any]) -> None:
        self._start_actor, self._timeout, self._options = _actor_class().options(**options).remote, timeout, options
        self._context = ray.get_runtime_context()  # Asked for later, it could start a cluster.
        self._job_id = self._context.get_job_id()
        self._news: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._waiting: deque[_Call] = deque()
        self._lock, self.ended = threading.RLock(), threading.Event()
        self._unfinished: set[futures.Future[Any]] = set()
        self._is_closed, self._failure = False, ""
        self._heard = self._served = time.monotonic()
        self._failed_starts = 0
        self._workers: list[_Worker] = []
        for _ in range(count):
            self._hire()
        for target in (self._serve, self._watch):
            threading.Thread(target=target, name="streamload-ray", daemon=True).start()

    def add(self, job: Callable[[], Any]) -> "futures.Future[Any]":
        call = _Call(messages.write(job, None))  # type: ignore[arg-type]
        with self._lock:
            if self._failure:
                raise WorkerError(self._failure)
            if self._is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._unfinished.add(call.future)
        call.future.add_done_callback(self._unfinished.discard)
        self._news.put(partial(self._waiting.append, call))
        return call.future

    def close(self) -> "set[futures.Future[Any]]":
        with self._lock:
            self._is_closed = True
            self._news.put(bool)
            return self._unfinished.copy()

    def _hire(self) -> None:
        self._workers.append(worker := _Worker(self._start_actor()))
        self._ask(worker, messages.write(bool, None), self._arrived)

    def _ask(self, worker: _Worker, job: Any, then: Callable[..., None]) -> None:
        answer = worker.actor.run.remote(job).future()
        answer.add_done_callback(lambda _: self._news.put(partial(self._answered, worker, answer, then)))

    def _serve(self) -> None:
        try:
            while not self._failure and not (self._is_closed and not self._unfinished):
                self._hand_out()
                with suppress(queue.Empty):
                    self._news.get(timeout=_SECONDS_BETWEEN_CHECKS)()
                self._check()
        except Exception as error:
            self._break(str(error) if isinstance(error, WorkerError) else f"Ray has failed: {error!r}")
        with suppress(Exception):
            for worker in self._workers if self._is_joined() else ():
                ray.kill(worker.actor)
        self.ended.set()

    def _is_joined(self) -> bool:
        return bool(ray.is_initialized() and self._context.get_job_id() == self._job_id)

    def _check(self) -> None:
        now = time.monotonic()
        if not self._waiting or any(worker.is_up for worker in self._workers):
            self._served = now
        elif now - self._served > self._timeout:
            raise WorkerError(
                f"no worker has found a place on the Ray cluster in timeout={self._timeout:g} s. Each needs "
                f"{self._options}, and the cluster has {ray.available_resources()} free"
            )
        if not self._unfinished:
            self._heard = now
        elif now - self._heard > _SECONDS_BETWEEN_CHECKS and self._is_joined():
            with suppress(Exception):  # The watcher judges the silence.
                ray.cluster_resources()
                self._heard = time.monotonic()
        if not self._is_joined():
            raise WorkerError("the program has left its Ray cluster")

    def _watch(self) -> None:
        checks, heard = 0, self._heard  # Counted, since a clock also runs while this process is suspended.
        while not self.ended.wait(_SECONDS_BETWEEN_CHECKS):
            checks, heard = checks + 1 if heard == self._heard else 0, self._heard
            if checks * _SECONDS_BETWEEN_CHECKS > _SECONDS_OF_SILENCE:
                self._break(f"the Ray cluster is gone: it has not answered for {_SECONDS_OF_SILENCE:g} s")
                self.ended.set()

    def _break(self, cause: str) -> None:
        with self._lock:
            self._failure = self._failure or cause
        for future in self._unfinished.copy():
            with suppress(futures.InvalidStateError):
                future.set_exception(WorkerError(self._failure))

    def _hand_out(self) -> None:
        while self._waiting and ray.is_initialized():
            worker = min(self._workers, key=attrgetter("load"))
            # A long call had better wait here for a worker that is starting, than behind another call.
            spare = len(self._waiting) > sum(not each.is_up for each in self._workers) if worker.load else True
            if worker.load >= _CALLS_FOR_EACH or not spare:
                return
            call = self._waiting.popleft()
            if call.future.running() or call.future.set_running_or_notify_cancel():
                worker.calls.append(call)
                worker.load += 1
                self._ask(worker, call.job, partial(self._finished, call))

    def _answered(self, worker: _Worker, answer: "futures.Future[Any]", then: Callable[..., None]) -> None:
        if worker not in self._workers:
            return
        if (error := answer.exception()) is None:
            then(worker, answer.result())
        elif isinstance(error, RayError) and (isinstance(error, RayActorError) or not isinstance(error, RayTaskError)):
            self._replace(worker, error)
        else:
            raise error

    def _arrived(self, worker: _Worker, _: bytes) -> None:
        worker.is_up, worker.load, self._failed_starts = True, 0, 0

    def _finished(self, call: _Call, worker: _Worker, answer: bytes) -> None:
        worker.calls.remove(call)
        worker.load -= 1
        try:
            result, error = messages.read(answer, None)
        except Exception as failure:
            result, error = None, failure
        with suppress(futures.InvalidStateError):  # The watcher has given it up.
            call.future.set_exception(error) if error else call.future.set_result(result)

    def _replace(self, worker: _Worker, cause: Exception) -> None:
        if not self._is_joined():
            raise WorkerError("the program has left its Ray cluster")
        self._workers.remove(worker)
        self._failed_starts += not worker.is_up
        if self._failed_starts > _MOST_DEATHS * (len(self._workers) + 1):
            raise WorkerError(f"the workers on the Ray cluster cannot start: {cause}")
        log.warning("a worker on the Ray cluster is lost, and its calls run again: %s", cause)
        if worker.calls:  # Those behind the first had not begun.
            worker.calls[0].deaths += 1
            if worker.calls[0].deaths >= _MOST_DEATHS:
                error = WorkerError(f"{_MOST_DEATHS} workers on the Ray cluster have died in the same call: {cause}")
                worker.calls.popleft().future.set_exception(error)
        self._waiting.extendleft(reversed(worker.calls))
        ray.kill(worker.actor)
        self._hire()
