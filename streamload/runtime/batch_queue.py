"""The one queue between the pipeline and the caller. It is bounded by credits, so the last message never blocks."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from streamload.epoch.position import Position
from streamload.transfer.delivery import Arrival


@dataclass(slots=True)
class Ready:
    """The batches of one job, for consecutive steps, with how many samples each has and how many of those repeat."""

    batches: list[Any]
    rows: list[int]
    repeated: list[int]
    position: Position
    step: int
    """The step of the first batch."""
    arrival: Arrival | None
    taken: int = 0


class Handover:
    """The caller's side takes no lock unless it must wait, so that taking a ready batch costs microseconds."""

    def __init__(self) -> None:
        self.ready: deque[Ready] = deque()
        self.taken = 0
        self.place: tuple[Position, int] | None = None
        self.earlier: tuple[Position, int] | None = None
        """The place before the last batch that was taken."""
        self.waiting_since: float | None = None
        self.ended = False
        self.error: BaseException | None = None
        self._lock = threading.Lock()
        self._wake_caller: Callable[[], None] | None = None
        self._issued = 0
        self._wake_at: float = float("inf")
        self._wake_pipeline: Callable[[], None] = lambda: None

    # The pipeline's side.

    async def room(self, count: int, capacity: int) -> None:
        """Waits until so many more batches fit. With a capacity of 0, that is when the caller waits for one."""
        loop = asyncio.get_running_loop()
        while True:
            freed = asyncio.Event()

            def wake(freed: asyncio.Event = freed) -> None:
                with suppress(RuntimeError):
                    loop.call_soon_threadsafe(freed.set)

            self._wake_pipeline, self._wake_at = wake, self._issued + count - capacity
            if self.taken >= self._wake_at or (self.waiting_since is not None and self.taken == self._issued):
                self._wake_at = float("inf")
                return
            await freed.wait()

    def issue(self, count: int) -> None:
        """Spends credits, or with a negative count gives back those of batches that came to nothing."""
        self._issued += count
        if count < 0:
            self._wake_pipeline()

    def put(self, ready: Ready) -> None:
        self.ready.append(ready)
        self._notify()

    def end(self, error: BaseException | None) -> None:
        self.error, self.ended = error, True
        self._notify()

    def _notify(self) -> None:
        with self._lock:
            wake, self._wake_caller = self._wake_caller, None
        if wake:
            wake()

    # The caller's side.

    def take(self) -> tuple[Any, int, int]:
        """The next batch, its number of samples, and how many of those are repeats."""
        ready = self.ready[0]
        index = ready.taken
        batch, ready.batches[index], ready.taken = ready.batches[index], None, index + 1
        if ready.taken == len(ready.batches):
            self.ready.popleft()
        self.earlier, self.place, self.waiting_since = self.place, (ready.position, ready.step + ready.taken), None
        self.taken += 1
        if self.taken >= self._wake_at:
            self._wake_at = float("inf")
            self._wake_pipeline()
        if ready.arrival:
            ready.arrival.hand_over()
        return batch, ready.rows[index], ready.repeated[index]

    def ask(self, wake: Callable[[], None], since: float) -> bool:
        """Whether the caller must wait. If so, `wake` is called, on another thread, when there is news."""
        with self._lock:
            if self.ready or self.ended:
                return False
            self._wake_caller, self.waiting_since = wake, since
        self._wake_pipeline()
        return True
