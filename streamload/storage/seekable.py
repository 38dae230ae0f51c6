"""A stored object as the raw layer of a Python file, for code that reads and seeks as it likes."""

import io
from typing import Any

from streamload.errors import StreamloadError
from streamload.storage.file import File

_FIRST_WINDOW = 1 << 16
_WINDOWS_HELD = 4
"""It holds the bytes of so many of the largest windows."""


class SeekableFile(io.RawIOBase):
    """Reads a `File` in windows, and keeps the latest. Where reads follow on, they grow up to `window` bytes.

    A reader that goes through several regions in turn, as one of HDF5's arrays does, has a window in each.
    """

    def __init__(self, file: File, window: int, growth: float = 2) -> None:
        self.name, self._file, self._window, self._growth = file.name, file, window, growth
        self._position = self.read_up_to = 0
        self._held: list[tuple[int, memoryview]] = []
        self.has_jumped = False
        """A read has begun neither at the start nor where the one before it ended."""
        self.failure: StreamloadError | None = None
        """The store's error. The code that reads may have caught it, or raised another for it."""

    @staticmethod
    def most_held(size: int, window: int) -> int:
        """How many bytes of a file of this size stay in memory."""
        return min(size, _WINDOWS_HELD * window)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(f"cannot seek to {position}, which is before the start of {self.name}")
        self._position = position
        return position

    def readall(self) -> bytes:
        out = bytearray(max(0, self._file.size - self._position))
        self.readinto(out)
        return bytes(out)

    def readinto(self, buffer: Any) -> int:
        # It always fills the buffer, so what the caller sees does not depend on the windows.
        out, start = memoryview(buffer).cast("B"), self._position
        stop = min(start + len(out), self._file.size)
        if start >= stop:
            return 0
        self.has_jumped |= start not in (0, self.read_up_to)
        while self._position < stop:
            data = self._from(self._position, stop - self._position)[: stop - self._position]
            out[self._position - start : self._position - start + len(data)] = data
            self._position += len(data)
        self.read_up_to = stop
        return stop - start

    def _from(self, start: int, wanted: int) -> memoryview:
        """Some bytes from an offset on, out of a window that is held or else out of a new one."""
        size = _FIRST_WINDOW
        for place, (offset, data) in enumerate(self._held):
            if offset <= start < offset + len(data):
                self._held.insert(0, self._held.pop(place))
                return data[start - offset :]
            if start == offset + len(data):
                size = int(self._growth * len(data))
        # Many regions share the room, or each would push out another's window before that is used up.
        regions = len({offset + len(data) for offset, data in self._held} - {offset for offset, _ in self._held})
        size = min(max(min(size, 2 * self._window // max(1, regions)), wanted, _FIRST_WINDOW), self._window)
        stop = min([start + size, *(offset for offset, _ in self._held if offset > start)])
        if self.failure:  # The store has tried all that it can.
            raise self.failure
        try:
            data = memoryview(self._file.read(start, stop)).cast("B")
        except StreamloadError as error:
            self.failure = error
            raise
        self._held.insert(0, (start, data))
        while sum(len(each) for _, each in self._held) > _WINDOWS_HELD * self._window:
            self._held.pop()
        return data
