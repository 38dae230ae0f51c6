"""What the stages of one pass share, and how a longer-lived object keeps something for one pass."""

import threading
import time
from collections.abc import Callable, Iterator, Sized
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
import torch

from streamload.concurrency.loop_bridge import CallerLoop
from streamload.concurrency.tasks import Tasks
from streamload.concurrency.workers import Workers
from streamload.data.columns import Array
from streamload.kernels import recycler
from streamload.stats import Counters

T = TypeVar("T")
Judge: TypeAlias = Callable[[Any, Any], Exception | None]
"""Given two ranks' values, the lower rank's first, it returns a `RankError`, a warning or None. "ranks 0 and 1"
will be put before the message."""


@dataclass(kw_only=True, eq=False)
class PassContext:
    """The threads, tasks and counters of one pass. All of them end with it."""

    workers: Workers
    """Threads for work that keeps a core busy."""
    io: Workers
    """Threads for calls that wait more than they work."""
    tasks: Tasks
    counters: Counters
    cleanup: AsyncExitStack
    """It is unwound when the pass ends, after its tasks have."""
    stopped: threading.Event
    """Set once the pass is ending. Long loops in worker threads check it."""
    caller: CallerLoop | None
    """The event loop on which the caller runs `async for`, if it does."""
    gpu: torch.device | None = None
    """The GPU that is current where a user's code runs."""
    rank: int = 0
    world_size: int = 1
    compare: Callable[[str, int, Any, Judge], None] | None = None
    """Takes a topic, an epoch and a JSON value that must be equal on all ranks. It blocks briefly, for the store."""
    reads_ahead: bool = True
    """If false, no block is read, and no shard opened, before it is asked for."""
    share_ahead: float = 1.0
    """The part of the usual reading ahead that a source gets, as those of a large mix cannot each have it all."""
    began_ns: int = field(default_factory=time.time_ns)
    rows_wanted: int = 1
    """How many more rows the current pool needs for one batch. A live source takes no more than that."""
    batch_memory: Callable[[tuple[int, ...], np.dtype[Any]], Array] = recycler.empty
    """Gives an array that a batch could take as it is. Call it in a worker thread."""
    batches_ready: Sized = ()
    """The jobs whose batches wait for the caller."""
    own_threads: list[Workers] = field(default_factory=list)

    @contextmanager
    def as_one_of(self, world_size: int) -> Iterator[None]:
        """For working out what another number of ranks had, which is not compared with today's."""
        own, self.world_size, self.compare = (self.world_size, self.compare), world_size, None
        try:
            yield
        finally:
            self.world_size, self.compare = own

    def new_threads(self, name: str, count: int = 1) -> Workers:
        """Threads for one purpose. A single one keeps its calls in order."""
        self.own_threads.append(Workers(count, name, gpu=self.gpu))
        return self.own_threads[-1]


class PerPass(Generic[T]):
    """Holds one value for each running pass, such as its open files. Use it on the pass's event loop alone."""

    def __init__(self) -> None:
        self._values: dict[Tasks, T] = {}

    def get(self, context: PassContext, make: Callable[[], T]) -> T:
        """This pass's value, which is made at the first call and dropped when the pass ends."""
        if (key := context.tasks) not in self._values:  # Virtual ranks have copies of the context, with its tasks.
            self._values[key] = make()
            context.cleanup.callback(self._values.pop, key)
        return self._values[key]
