"""Lets many threads wait for a network, while only a few of them compute."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_own = threading.local()


class Turns:
    def __init__(self, count: int) -> None:
        self._free = threading.Semaphore(count)

    @contextmanager
    def taken(self) -> Iterator[None]:
        with self._free:
            _own.turn = self._free
            try:
                yield
            finally:
                _own.turn = None


@contextmanager
def waiting() -> Iterator[None]:
    """Gives up this thread's turn meanwhile, if it has one."""
    if turn := getattr(_own, "turn", None):
        turn.release()
    try:
        yield
    finally:
        if turn:
            turn.acquire()
