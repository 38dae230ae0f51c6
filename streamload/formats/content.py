"""A stream's decompressed content, from which a format cuts whole records."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Self

from streamload.formats.compression import bursts, may_be_compressed, named_codec, plain_bursts
from streamload.formats.damage import refuse_pointer
from streamload.formats.reader import ReadOptions, Unit
from streamload.kernels.spans import joined_bytes
from streamload.storage.file import Bytes, File
from streamload.storage.local import LocalFile

_BEFORE_THE_END = math.nextafter(1.0, 0.0)
_NOTHING = memoryview(b"")
_SMALLEST_READ = 1 << 16


def whole_stream(file: File, options: ReadOptions) -> Unit:
    """The single unit of a shard that can only be read from its start."""
    usual_window = 1 << 21
    return Unit(None, file.size, held=options.block_bytes + min(usual_window, 8 * file.size))


class Content:
    """A buffer over a file's decompressed bytes. Its length is that of the bytes which are ready and not taken."""

    def __init__(self, file: File, options: ReadOptions) -> None:
        self._ready = _NOTHING
        self.taken = 0
        self._file, self._options, self._bursts = file, options, bursts(file, options)
        self._marks: deque[tuple[int, float]] = deque([(0, 0.0)])
        self._share = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bursts.close()

    def __len__(self) -> int:
        return len(self._ready)

    def fill(self, size: int) -> bool:
        """Makes `size` bytes ready. False if fewer are left, and then the stream has ended well."""
        parts, have = [], len(self._ready)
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
        return self._ready[:size]

    def take(self, size: int) -> memoryview:
        data, self._ready = self._ready[:size], self._ready[size:] or _NOTHING  # An empty view would keep the memory.
        self.taken += len(data)
        return data

    def jump(self, size: int) -> None:
        """Passes over bytes without fetching them. Only for a file that is not compressed."""
        self._bursts.close()
        self._ready, self.taken = _NOTHING, self.taken + size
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
            self._ready = joined_bytes([self._ready, *parts])


class _LocalContent(Content):
    """Of a plain file on disk, reading the bytes that were left once more costs less than joining pieces to them."""

    def __init__(self, file: File, options: ReadOptions) -> None:
        super().__init__(file, options)
        self._marks.append((file.size, file.size))

    def fill(self, size: int) -> bool:
        if len(self._ready) < min(size, self._file.size - self.taken):
            self._ready = memoryview(self._file.read(self.taken, self.taken + max(size, _SMALLEST_READ)))
        return len(self._ready) >= size


def sized_records(file: File, options: ReadOptions) -> Content:
    """The content for a format that knows how many bytes it wants, and so neither jumps nor calls `fill_past`."""
    if isinstance(file, LocalFile) and not named_codec(file.name):
        refuse_pointer(file.name, head := bytes(file.read(0, 32)))
        if not may_be_compressed(head):
            return _LocalContent(file, options)
    return Content(file, options)
