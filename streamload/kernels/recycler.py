"""Uses large buffers again once nothing refers to them.

The system hands out fresh memory a page at a time, which costs several times as much as filling it, and the C library
gives freed memory back too soon for a loader, which frees and needs a whole pool at a time.
"""

import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from streamload.data.columns import Array
from streamload.kernels import extension

_SMALLEST, _LARGEST = 1 << 16, 1 << 27
"""Smaller and larger arrays are not worth keeping."""
_new_buffer = partial(np.empty, dtype=np.uint8)  # numpy asks the system for huge pages.


ANY, STORED, DECOMPRESSED, BATCHES = range(4)
"""Each use has buffers of its own. Those that come back at once are then few, and stay in the processor's cache."""


class _OfThisThread(threading.local):
    lenders: Sequence[Callable[[int], Any]] = ()


_thread = _OfThisThread()


def empty(shape: tuple[int, ...], dtype: np.dtype[Any], use: int = ANY, recycler: "Recycler | None" = None) -> Array:
    """Like `np.empty`, but from a recycler: by default that of this thread's pass, if it has one."""
    if _SMALLEST <= (size := math.prod(shape) * dtype.itemsize) <= _LARGEST and (own := (recycler or _thread).lenders):
        return np.ndarray(shape, dtype, own[use](size))
    return np.empty(shape, dtype)


class Recycler:
    """The buffers of one pass. Those that are still lent when it ends are freed like any other memory.

    Without the native kernel, every buffer is a new one.
    """

    def __init__(self) -> None:
        uses = range(BATCHES + 1 if extension.available() else 0)
        self.lenders = [extension.native.Lender(_new_buffer).lend for _ in uses]

    def serve_this_thread(self) -> None:
        """Makes `empty` take its buffers from this recycler on the calling thread."""
        _thread.lenders = self.lenders

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return empty(shape, dtype, ANY, self)
