"""Lets many threads wait for a network, while only a few of them compute."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_thread = threading.local()
_SECONDS_TO_REGAIN_A_SLOT = 0.25


class CpuSlots:
    """A limit on how many threads compute at once."""

    def __init__(self, count: int) -> None:
        self._free = threading.Semaphore(count)

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Holds a slot for this thread, except while it is `waiting`."""
        self._free.acquire()
        _thread.slots = self._free
        try:
            yield
        finally:
            _release_slot()


@contextmanager
def waiting() -> Iterator[None]:
    """Gives up this thread's slot meanwhile, if it holds one.

    A thread that gets none back soon goes on without one, since it may hold a lock for which the slots' holders wait.
    """
    slots = _release_slot()
    try:
        yield
    finally:
        if slots and slots.acquire(timeout=_SECONDS_TO_REGAIN_A_SLOT):
            _thread.slots = slots


def _release_slot() -> threading.Semaphore | None:
    """Frees this thread's slot, if it holds one, and returns where it came from."""
    slots: threading.Semaphore | None = getattr(_thread, "slots", None)
    _thread.slots = None
    if slots:
        slots.release()
    return slots
