"""Uses large buffers again once nothing refers to them.

The system hands out fresh memory a page at a time, which costs several times as much as filling it, and the C library
gives freed memory back too soon for a loader, which frees and needs a whole pool at a time.
"""

import math
import threading
import weakref
from bisect import bisect_left, insort
from collections import deque
from typing import Any

import numpy as np

from streamload.data.columns import Array

_SMALLEST, _LARGEST = 1 << 16, 1 << 27
_SLACK = 1.05
"""How much more memory all buffers may take than the most that were in use at once."""
_thread = threading.local()


def empty(shape: tuple[int, ...], dtype: np.dtype[Any], recycler: "Recycler | None" = None) -> Array:
    """Like `np.empty`, but from a recycler: by default that of this thread's pass, if it has one."""
    size = math.prod(shape) * dtype.itemsize
    # Small and huge arrays are not worth keeping.
    if _SMALLEST <= size <= _LARGEST and (recycler := recycler or getattr(_thread, "recycler", None)):
        return np.ndarray(shape, dtype, recycler.lend(size))
    return np.empty(shape, dtype)


class _Loan:
    """The owner of a lent buffer in numpy's eyes. Every array and tensor on that memory keeps it alive."""

    __slots__ = ("__array_struct__", "__weakref__", "buffer")
    buffer: Array
    __array_struct__: Any


class Recycler:
    """The buffers of one pass. Those that are still lent when it ends are freed like any other memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lent: dict[weakref.ref[_Loan], Array] = {}
        self._returned: deque[weakref.ref[_Loan]] = deque()
        self._idle: list[Array] = []
        """Sorted by size."""
        self._lent_bytes = self._idle_bytes = self._most_lent_bytes = 0

    def serve_this_thread(self) -> None:
        """Makes `empty` take its buffers from this recycler on the calling thread."""
        _thread.recycler = self

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return empty(shape, dtype, self)

    def lend(self, size: int) -> Array:
        """A buffer of at least so many bytes, with any content. It comes back once nothing refers to it."""
        with self._lock:
            while self._returned:
                buffer = self._lent.pop(self._returned.popleft())
                insort(self._idle, buffer, key=len)
                self._lent_bytes -= len(buffer)
                self._idle_bytes += len(buffer)
            # The smallest idle buffer that fits without much waste, or else a new one.
            best = bisect_left(self._idle, size, key=len)
            if best < len(self._idle) and len(self._idle[best]) <= 2 * size:
                self._idle_bytes -= len(buffer := self._idle.pop(best))
            else:
                buffer = np.empty(size + size // 16, np.uint8)  # With a little to spare, it fits the next of its kind.
            self._lent_bytes += len(buffer)
            self._most_lent_bytes = max(self._most_lent_bytes, self._lent_bytes)
            while self._idle and self._lent_bytes + self._idle_bytes > _SLACK * self._most_lent_bytes:
                self._idle_bytes -= len(self._idle.pop(0))
            loan = _Loan()
            loan.buffer, loan.__array_struct__ = buffer, buffer.__array_struct__
            # The callback is not Python code, so it takes no lock on the user's thread and cannot swallow a Ctrl-C.
            self._lent[weakref.ref(loan, self._returned.append)] = buffer
        return np.asarray(loan)
