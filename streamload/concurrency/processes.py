"""Runs one function in worker processes, for work that holds the GIL."""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import cloudpickle
import torch

from streamload.concurrency import messages, shared_memory
from streamload.concurrency.context import PassContext, PerPass
from streamload.concurrency.shared_memory import SharedMemory
from streamload.concurrency.worker_process import WorkerProcess
from streamload.concurrency.workers import Workers
from streamload.errors import WorkerError
from streamload.stats import log

_CALLS_FOR_EACH = 2


def pickled_work(work: Callable[..., Any], option: str) -> bytes:
    """A function as another process loads it, with torch's default dtype. `option` is the argument that asks for it."""
    if (script := sys.modules["__main__"]).__name__ != "__main__":  # It has another name in a spawned rank.
        cloudpickle.register_pickle_by_value(script)
    try:
        return messages.pickled((work, str(torch.get_default_dtype()).removeprefix("torch.")))
    except Exception as error:
        error.add_note(f"With {option}=, the function or dataset and all it refers to must be picklable.")
        raise


class _Team:
    """The processes and the memory that they share. Only Linux has such memory; elsewhere the pipes carry all."""

    def __init__(self, count: int) -> None:
        self.memory = SharedMemory(spare=4 * count + 4) if shared_memory.AVAILABLE else None
        self.members: list[WorkerProcess] = []
        self.end = weakref.finalize(self, _kill, self.members, os.getpid())
        for _ in range(count):
            self.members.append(WorkerProcess(self.memory.descriptor if self.memory else None))


def _kill(members: list[WorkerProcess], parent: int) -> None:
    if os.getpid() == parent:
        for member in members:
            member.kill()
        for member in members:
            member.wait()


class Processes:
    """Worker processes that run one function. They serve later passes too, since starting one can take seconds.

    In each epoch they get the function anew if it has changed, as a dataset does by `set_epoch`.
    """

    def __init__(self, count: int, work: Callable[..., Any]) -> None:
        self._count, self._work = count, work
        self._team: _Team | None = None
        self._pickled_work = b""
        self._pickled_for = threading.Event(), 0
        """The pass, by its `stopped` event, and the epoch."""
        self._lock = threading.Lock()
        self._callers: PerPass[Workers] = PerPass()

    async def call(self, context: PassContext, epoch: int, stage: str, *args: Any, rows: int = 1) -> Any:
        """Calls the function in one of the processes, and counts its time as that stage's. `rows` is for executors."""

        def callers() -> Workers:
            context.cleanup.callback(self._end_pass)
            return context.new_threads("process", _CALLS_FOR_EACH * self._count)

        return await self._callers.get(context, callers).run(self._call, context, epoch, stage, args)

    def _call(self, context: PassContext, epoch: int, stage: str, args: tuple[Any, ...]) -> Any:
        with self._lock:
            if context.stopped.is_set():
                raise InterruptedError
            team, work = self._prepared(context, epoch), self._pickled_work
            member = min(team.members, key=attrgetter("calls"))
            member.calls += 1
        try:
            loan = team.memory.lend() if team.memory else None
            place = loan.place if loan else None
            request = place, messages.write(args, place)
            try:
                envelope, start, seconds = member.ask(work, request)
            except (EOFError, OSError):
                member.kill()
                code = member.wait()
                with self._lock:
                    self._team = None if self._team is team else self._team
                team.end()
                cause = "perhaps killed for lack of memory" if code == -9 else f"with exit code {code}"
                raise WorkerError(f"a worker process of {stage} died, {cause}") from None
        finally:
            with self._lock:
                member.calls -= 1
                began, member.began = member.began, None
        if began:
            context.counters.spend_in_process("starting processes", member.pid, began, start - began)
        context.counters.spend_in_process(stage, member.pid, start, seconds)
        result, failure = team.memory.read(envelope, loan) if team.memory and loan else messages.read(envelope, None)
        if failure:
            failure.add_note(f"in a worker process of {stage}")
            raise failure
        return result

    def _prepared(self, context: PassContext, epoch: int) -> _Team:
        """Starts the processes if need be, and pickles the function for a new epoch."""
        if self._team is None or self._pickled_for[0] is not context.stopped or self._pickled_for[1] < epoch:
            try:
                if (work := pickled_work(self._work, "processes")) != self._pickled_work:
                    self._pickled_work = work
            except Exception as error:
                if self._team is None:
                    raise
                # The main process may have opened a file in it since.
                log.warning("the worker processes keep their old copy of a function or dataset, since now %s", error)
            self._pickled_for = context.stopped, epoch
        self._team = self._team or _Team(self._count)
        return self._team

    def _end_pass(self) -> None:
        """Work that a pass leaves behind cannot be called off, and would hold up the next pass or the exit."""
        with self._lock:
            is_busy = self._team and any(member.calls for member in self._team.members)
        if is_busy:
            self.close()

    def close(self) -> None:
        """Kills the processes. The next call starts new ones."""
        with self._lock:
            team, self._team = self._team, None
        if team:
            team.end()
