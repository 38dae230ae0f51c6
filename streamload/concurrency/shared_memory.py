"""The memory through which worker processes return arrays.

It is one sparse file without a name. So it needs no room in /dev/shm, and it goes with the last process that has it.
"""

import ctypes
import mmap
import os
import pickle
import sys
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamload.concurrency import messages
from streamload.concurrency.messages import Envelope, Place
from streamload.data.columns import Array

AVAILABLE = sys.platform == "linux"
_CLOSE_ON_EXEC = 1
_SLOT_BYTES = 1 << 40
"""How far the calls' places lie apart. Only what is written takes memory."""
_WORTH_A_LOAN = 1 << 19
_LENT_BYTES, _LEAST_COUNTED = 1 << 28, 1 << 22
"""One array keeps its whole slot, though a filter may have dropped all others. So beyond a limit, results are copied
out. Each slot counts for some MB, since its mapping holds a file descriptor."""


class Mapping:
    """The start of a slot, as this process sees it."""

    def __init__(self, place: Place, size: int) -> None:
        size += size // 8  # With a little to spare, it fits the next of its kind.
        size += -size % mmap.PAGESIZE
        os.posix_fallocate(place[0], place[1] + size - 1, 1)  # A mapping must end within the file.
        self.memory = np.frombuffer(mmap.mmap(place[0], size, offset=place[1]), np.uint8)
        self.is_pinned: bool | None = None
        """None until pinning was tried."""


@dataclass(eq=False)
class _Slot:
    place: Place
    mapping: Mapping | None = None


class Loan:
    """The use of a slot, by a call and then by the arrays that it has returned. It ends when nothing refers to it."""

    __array_interface__: dict[str, Any]
    mapping: Mapping

    def __init__(self, slot: _Slot) -> None:
        self.slot, self.place = slot, slot.place


def owner(array: Array) -> Any:
    """The object whose memory an array shows."""
    found: Any = array
    while isinstance(found, np.ndarray | memoryview):
        if (base := found.obj if isinstance(found, memoryview) else found.base) is None:
            break
        found = base
    return found


class SharedMemory:
    """Lends a slot to each call, and uses it again once the call's results are gone.

    Args:
        spare: So many results may be held, whatever their size.
    """

    def __init__(self, spare: int) -> None:
        # Conda's builds of Python lack `os.memfd_create`.
        self.descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"streamload", _CLOSE_ON_EXEC)
        if self.descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._lock, self._spare = threading.Lock(), spare
        self._slots: dict[_Slot, weakref.ref[Loan]] = {}

    def lend(self) -> Loan:
        """The first slot that is free, so that few are ever touched."""
        with self._lock:
            slot = next((slot for slot, loan in self._slots.items() if loan() is None), None)
            loan = Loan(slot or _Slot((self.descriptor, len(self._slots) * _SLOT_BYTES)))
            self._slots[loan.slot] = weakref.ref(loan)
        return loan

    def read(self, envelope: Envelope, loan: Loan) -> Any:
        """The value that a worker has written. Its large arrays are views of the slot."""
        if isinstance(envelope, bytes) or sum(envelope[1:]) < _WORTH_A_LOAN or not self._may_keep(sum(envelope)):
            return messages.read(envelope, loan.place)
        spans, slot = list(messages.spans(envelope)), loan.slot
        if not slot.mapping or len(slot.mapping.memory) < spans[-1][1]:
            slot.mapping = Mapping(slot.place, spans[-1][1])
        loan.mapping, loan.__array_interface__ = slot.mapping, slot.mapping.memory.__array_interface__
        memory = np.asarray(loan)
        stream, *arrays = (memory[start:stop] for start, stop in spans)
        return pickle.loads(stream.data, buffers=arrays)

    def _may_keep(self, size: int) -> bool:
        with self._lock:
            held = [each.mapping.memory.size for loan in self._slots.values() if hasattr(each := loan(), "mapping")]  # type: ignore[union-attr]
        return len(held) < self._spare or sum(max(each, _LEAST_COUNTED) for each in [size, *held]) <= _LENT_BYTES
