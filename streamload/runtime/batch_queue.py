"""The one queue between the pipeline and the caller.

It is bounded by credits: the pipeline spends one for each batch before it begins to make it, and gets it back when the
caller takes that batch. So putting a batch, or the news of the end, never has to wait.
"""

import asyncio
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from streamload.collate.fields import Layout
from streamload.concurrency.doorbell import Doorbell
from streamload.data.columns import Array
from streamload.engine.ledger import OpenPool
from streamload.runtime.origins import JobOrigins
from streamload.transfer.delivery import Arrival


@dataclass(slots=True, kw_only=True)
class Contents:
    """What is in each of a job's batches."""

    samples: list[int]
    repeated: list[int] | None
    """How many of each batch's samples are repeats, if any are."""
    truncated: list[int] | None
    by_source: Array | None
    """In a mix, what each batch adds to the sources' totals."""
    origins: JobOrigins


@dataclass(slots=True)
class ReadyBatches:
    """The batches of one job, which are for consecutive steps."""

    batches: Iterator[Any]
    count: int
    place: OpenPool
    step: int
    """The step of the first batch."""
    contents: Contents | None = None
    """None if the batches are blanks, which stand for those that the caller skips."""
    arrival: Arrival | None = None
    late_layout: Layout | None = None
    """The types that the fields of late steps have had, up to these batches."""
    next_index: int = 0


class BatchQueue:
    """Hands batches to the caller, whose side takes no lock unless it must wait, so that taking costs microseconds."""

    def __init__(self, given: Array | None = None) -> None:
        self.given: Any = given
        """In a mix, the totals to which the caller adds each batch that it receives."""
        self.passed_over: Any = 0
        """What the batches that were made, and then skipped, would have added."""
        self.ready: deque[ReadyBatches] = deque()
        self.taken = 0
        """How many batches the caller has taken or skipped."""
        self.skip_until = 0
        """The caller skips batches until `taken` has reached this."""
        self.delivered: tuple[OpenPool, int] | None = None
        """The open pool, and the step after the last batch that the caller took."""
        self.delivered_before: tuple[OpenPool, int] | None = None
        """The same, one batch earlier."""
        self.late_layout: Layout | None = None
        self.waiting_since: float | None = None
        """When the caller began to wait, by `time.perf_counter`, if it is waiting."""
        self.ended = False
        self.error: BaseException | None = None
        self._lock = threading.Lock()
        self._wake_caller: Callable[[], None] | None = None
        self._spent = 0
        self._wake_pipeline: Callable[[], object] = bool
        self._wake_at = math.inf
        """The pipeline is waiting for the caller to have taken so many batches."""

    # These are for the pipeline.

    async def room(self, count: int, capacity: int) -> None:
        """Waits until so many more batches fit. With a capacity of 0, that is when the caller waits for one."""
        try:
            while True:
                freed = asyncio.Event()
                self._wake_pipeline = partial(Doorbell.of_this_loop().call, freed.set)
                self._wake_at = self._spent + count - capacity
                if self.taken >= self._wake_at or (self.waiting_since is not None and self.taken == self._spent):
                    return
                await freed.wait()
        finally:
            self._wake_pipeline, self._wake_at = bool, math.inf

    @property
    def skips_ahead(self) -> int:
        """How many of the batches that are not begun the caller is sure to skip."""
        return max(0, self.skip_until - self._spent)

    def spend(self, count: int) -> None:
        """Spends the credits for so many batches."""
        self._spent += count

    def refund(self) -> None:
        """Gives back the credit of a batch that came to nothing."""
        self._spent -= 1
        self._wake_pipeline()

    def put(self, ready: ReadyBatches) -> None:
        self.ready.append(ready)
        self._notify()

    def end(self, error: BaseException | None) -> None:
        """Says that no more batches will come. The caller gets the error after those that are ready."""
        self.error, self.ended = error, True
        self._notify()

    def _notify(self) -> None:
        with self._lock:
            wake, self._wake_caller = self._wake_caller, None
        if wake:
            wake()

    # These are for the caller.

    def take(self) -> Any:
        """Moves past the next ready batch or blank, and returns it as it is."""
        ready = self.ready[0]
        for batch in ready.batches:  # noqa: B007  # After a call of `next`, a Ctrl-C could come before the count.
            break
        ready.next_index += 1
        if ready.next_index == ready.count:
            self.late_layout = self.ready.popleft().late_layout
        self.delivered_before, self.delivered = self.delivered, (ready.place, ready.step + ready.next_index)
        self.waiting_since = None
        self.taken += 1
        if self.taken >= self._wake_at:
            self._wake_at = math.inf
            self._wake_pipeline()
        return batch

    def must_wait(self, wake: Callable[[], None], since: float) -> bool:
        """Whether the caller must wait. If so, `wake` is called, on another thread, when there is news."""
        with self._lock:
            if self.ready or self.ended:
                return False
            self._wake_caller, self.waiting_since = wake, since
        if self.taken == self._spent:  # Otherwise batches are under way, and the pipeline needs no telling.
            self._wake_pipeline()
        return True
