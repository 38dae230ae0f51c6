"""Lets other threads call a pass's event loop.

uvloop's `call_soon_threadsafe` wakes the loop while it holds the GIL. On busy cores the system then often runs the loop
in the caller's place, and every thread waits for that GIL. Writing to a pipe lets go of it first.
"""

import asyncio
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_thread = threading.local()


class _Pipe:
    """It closes once nothing refers to it, since a thread may be about to write when the loop ends."""

    def __init__(self) -> None:
        self.reading, self.writing = os.pipe()
        for end in (self.reading, self.writing):
            weakref.finalize(self, os.close, end).atexit = False


class Doorbell:
    """Calls functions on one loop, in the order that they are given. Once the loop has ended, it drops them."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._calls: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._pipe: _Pipe | None = None

    @staticmethod
    def of_this_loop() -> "Doorbell":
        return getattr(_thread, "doorbell", None) or Doorbell()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Makes it the running loop's own. Windows' loop cannot watch a pipe, and has no need to."""
        if sys.platform == "win32":
            yield
            return
        _thread.doorbell, self._pipe = self, _Pipe()
        self.loop.add_reader(self._pipe.reading, self._answer, self._pipe.reading)
        try:
            yield
        finally:
            self.loop.remove_reader(self._pipe.reading)
            _thread.doorbell = self._pipe = None
            self._run_calls()

    def call(self, function: Callable[..., object], *args: Any) -> None:
        if (pipe := self._pipe) is None:
            with suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(function, *args)
            return
        self._calls.append((function, args))
        os.write(pipe.writing, b"!")

    def _answer(self, end: int) -> None:
        os.read(end, 4096)
        self._run_calls()

    def _run_calls(self) -> None:
        while self._calls:
            function, args = self._calls.popleft()
            function(*args)
