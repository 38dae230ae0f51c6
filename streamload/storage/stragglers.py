"""Gives up on a request that is silent for far longer than the others, so that it can be sent again.

Blocks are delivered in order, so one stalled request holds up all that follows it. A new connection most often answers
at once, which is why the stores' makers advise short timeouts.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

_TICK = 0.025
_SHORTEST, _TIMES_THE_USUAL = 0.1, 4
"""A request may be silent for so many seconds, and for so many times the usual wait for a reply."""
_RECENT_REPLIES = 32
_AFTER_GIVING_UP, _AFTER_SUCCESS = 1.5, 0.95
"""Factors for the allowed silence. Where pauses are normal, it so grows until few requests are given up."""


class StraggledError(Exception):
    """The request was given up. That is no failure of the store."""


@dataclass(eq=False)
class Watch:
    """One request under way."""

    timeout: asyncio.Timeout
    progress: Callable[[], object]
    """Gives another value whenever something has come."""
    seen: object = None
    silent_ticks: int = 0


class Stragglers:
    """Watches the requests of one client. It counts ticks of the loop, so a loop that was held up blames no request."""

    def __init__(self) -> None:
        self._watches: set[Watch] = set()
        self._waits: deque[float] = deque(maxlen=_RECENT_REPLIES)
        self._leniency = 1.0
        self._timer: asyncio.TimerHandle | None = None

    def note_wait(self, seconds: float) -> None:
        """Takes the time that a reply needed to begin."""
        self._waits.append(seconds)

    @asynccontextmanager
    async def watching(self, progress: Callable[[], object]) -> AsyncIterator[None]:
        """Cancels its block, and raises `StraggledError`, if `progress` gives the same for too long."""
        try:
            async with asyncio.timeout(None) as timeout:
                self._watches.add(watch := Watch(timeout, progress))
                self._timer = self._timer or asyncio.get_running_loop().call_later(_TICK, self._tick)
                try:
                    yield
                finally:
                    self._watches.discard(watch)
        except TimeoutError:
            if not timeout.expired():
                raise
            raise StraggledError from None
        self._leniency = max(1.0, self._leniency * _AFTER_SUCCESS)

    def _tick(self) -> None:
        usual = sorted(self._waits)[len(self._waits) * 3 // 4] if self._waits else float("inf")
        allowed, late = max(_SHORTEST, _TIMES_THE_USUAL * usual) * self._leniency, []
        for watch in self._watches:
            now = watch.progress()
            watch.seen, watch.silent_ticks = now, watch.silent_ticks + 1 if now == watch.seen else 0
            if watch.silent_ticks * _TICK >= allowed:
                late.append(watch)
        for watch in late:
            self._watches.discard(watch)
            watch.timeout.reschedule(0)
        self._leniency *= _AFTER_GIVING_UP if late else 1
        self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick) if self._watches else None

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
