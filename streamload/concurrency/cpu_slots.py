"""Lets many threads wait for a network, while only a few of them compute."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_thread = threading.local()


class CpuSlots:
    """A limit on how many threads compute at once."""

    def __init__(self, count: int) -> None:
        self._free = threading.Semaphore(count)

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Holds a slot for this thread, except while it is `waiting`."""
        with self._free:
            _thread.slots = self._free
            try:
                yield
            finally:
                _thread.slots = None


@contextmanager
def waiting() -> Iterator[None]:
    """Gives up this thread's slot meanwhile, if it holds one."""
    if slots := getattr(_thread, "slots", None):
        slots.release()
    try:
        yield
    finally:
        if slots:
            slots.acquire()
