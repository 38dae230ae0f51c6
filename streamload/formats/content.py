"""A stream's decompressed content, from which a format cuts whole records."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Self

from streamload.formats.compression import bursts, plain_bursts
from streamload.formats.reader import ReadOptions, Unit
from streamload.kernels.spans import joined_bytes
from streamload.storage.file import Bytes, File

_BEFORE_THE_END = math.nextafter(1.0, 0.0)


def whole_stream(file: File, options: ReadOptions) -> Unit:
    """The single unit of a shard that can only be read from its start."""
    usual_window = 1 << 21
    return Unit(None, file.size, held=options.block_bytes + min(usual_window, 8 * file.size))


class Content:
    """A buffer over a file's decompressed bytes. `buffer[start:]` is ready and not yet taken."""

    def __init__(self, file: File, options: ReadOptions) -> None:
        self.buffer, self.start = b"", 0
        self.taken = 0
        self._file, self._options, self._bursts = file, options, bursts(file, options)
        self._marks: deque[tuple[int, float]] = deque([(0, 0.0)])
        self._share = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bursts.close()

    def __len__(self) -> int:
        return len(self.buffer) - self.start

    def fill(self, size: int) -> bool:
        """Makes `size` bytes ready. False if fewer are left, and then the stream has ended well."""
        parts, have = [], len(self)
        while have < size and (data := self._next()) is not None:
            parts.append(data)
            have += len(data)
        self._append(parts)
        return have >= size

    def fill_past(self, byte: bytes, limit: int) -> bool:
        """Reads on until `byte` comes or the stream ends. False, with the bytes lost, if `limit` is passed first."""
        parts, have = [], len(self)
        while (data := self._next()) is not None:
            parts.append(data := bytes(data))
            if byte in data:
                break
            if (have := have + len(data)) > limit:
                return False
        self._append(parts)
        return True

    def peek(self, size: int) -> memoryview:
        return memoryview(self.buffer)[self.start : self.start + size]

    def take(self, size: int) -> memoryview:
        data = self.peek(size)
        self.start += len(data)
        self.taken += len(data)
        return data

    def jump(self, size: int) -> None:
        """Passes over bytes without fetching them. Only for a file that is not compressed."""
        self._bursts.close()
        self.buffer, self.start, self.taken = b"", 0, self.taken + size
        if self.taken > self._file.size:
            raise EOFError("it ends inside a record")
        self._bursts = plain_bursts(self._file, self.taken, self._options)
        self._marks = deque([(self.taken, self.taken)])

    def share(self) -> float:
        """The share of the stored bytes behind what was taken: more at each call, and 1.0 once nothing is left."""
        if not self.fill(1):
            return 1.0
        marks = self._marks
        while marks[1][0] <= self.taken:
            marks.popleft()
        (start, stored_start), (stop, stored_stop) = marks[0], marks[1]
        stored = stored_start + (stored_stop - stored_start) * (self.taken - start) / (stop - start)
        self._share = min(max(stored / self._file.size, math.nextafter(self._share, 1.0)), _BEFORE_THE_END)
        return self._share

    def _next(self) -> Bytes | None:
        for data, stored in self._bursts:
            if data:
                self._marks.append((self._marks[-1][0] + len(data), stored))
                return data
        return None

    def _append(self, parts: Sequence[Bytes]) -> None:
        if parts:
            self.buffer, self.start = joined_bytes([self.peek(len(self)), *parts]), 0
