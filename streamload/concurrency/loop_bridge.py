"""Reaches the caller's event loop, asyncio or trio, from the loader's threads."""

import asyncio
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any


class CallerLoop:
    """A handle on the event loop that is running when this is made. Its `token` identifies that loop."""

    def __init__(self) -> None:
        self._trio: Any = None
        self._tasks: set[asyncio.Task[None]] = set()
        self.token: Any
        try:
            self.token = asyncio.get_running_loop()
            self._soon = self.token.call_soon_threadsafe
        except RuntimeError:
            self._trio = sys.modules["trio"].lowlevel
            self.token = self._trio.current_trio_token()
            self._soon = self.token.run_sync_soon

    def soon(self, function: Callable[..., object], *args: Any) -> None:
        """Calls the function on that loop, unless the loop has ended."""
        with suppress(RuntimeError):
            self._soon(function, *args)

    def start(self, task: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Runs a task on that loop. It must not raise."""
        self.soon(self._start, task)

    def _start(self, task: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if self._trio:
            with suppress(RuntimeError):  # The run is ending.
                self._trio.spawn_system_task(task)
        else:
            started = asyncio.create_task(task())
            self._tasks.add(started)
            started.add_done_callback(self._tasks.discard)
