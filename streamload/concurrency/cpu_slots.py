"""Lets many threads wait for a network, while only a few of them compute."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_thread = threading.local()


class CpuSlots:
    """A limit on how many threads compute at once.

    Only new work waits for a slot, and it holds nothing yet. So no thread that it waits for can be waiting for it.
    """

    def __init__(self, count: int) -> None:
        self._free, self._changed = count, threading.Condition()

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Waits for a slot, and holds it for this thread, except while it is `waiting`. Hold no lock on entering."""
        with self._changed:
            self._changed.wait_for(lambda: self._free > 0)
            self._take()
        try:
            yield
        finally:
            self._give_back()

    def _take(self) -> None:
        with self._changed:
            self._free, _thread.slots = self._free - 1, self

    def _give_back(self) -> None:
        with self._changed:
            self._free, _thread.slots = self._free + 1, None
            self._changed.notify()


@contextmanager
def waiting() -> Iterator[None]:
    """Gives up this thread's slot meanwhile, if it holds one.

    It takes one back at once, beyond the limit if need be, since it may hold a lock for which the slots' holders wait.
    """
    slots: CpuSlots | None = getattr(_thread, "slots", None)
    if slots:
        slots._give_back()
    try:
        yield
    finally:
        if slots:
            slots._take()
