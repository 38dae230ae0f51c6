"""Remote objects as files: many ranges at once, from memory, the cache or the network."""

import copy
from collections import deque
from collections.abc import Generator, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from streamload.storage.cache import CacheFolder, CacheKey
from streamload.storage.file import Bytes, File, Range
from streamload.storage.ranges import Pieces, coalesce, split
from streamload.storage.tasks import Request, StorageTasks

_FIRST_WINDOW = 1 << 19
"""With 4 MB, a short epoch is up to 8% faster, but every reader that stops early wastes that much."""
_SMALLEST_PART = 1 << 17
_BYTE = np.dtype(np.uint8)


class ReadAhead:
    """The bytes that a pass's streams may ask for ahead of their readers."""

    def __init__(self, limit: int, part_size: int) -> None:
        self._limit, self._part_size = limit, part_size
        self._held: dict[object, int] = {}
        self._taken = 0
        self._window = _FIRST_WINDOW
        """What each stream would like. They share it, so that a short one starts at the speed of those before it."""

    def allowance(self, stream: object) -> int:
        """A stream's window within its share of the limit. That is at most half, to leave room for later streams."""
        held = self._held.copy()
        others = sum(held.values()) - held.get(stream, 0)
        return min(self._window, self._limit // max(2, len(held)), self._limit - others)

    def hold(self, stream: object, size: int) -> None:
        """Notes how many bytes a stream has asked for and not yet given to its reader."""
        self._held[stream] = size

    def note_taken(self, size: int, *, waited: bool) -> None:
        """Widens the window, but always in proportion to what was taken, so that a pass that stops wastes little.

        Small requests are costly, so it works up to whole parts. It grows further only if readers have to wait.
        """
        self._taken += size
        if waited or self._window < 2 * self._part_size:
            widest = _FIRST_WINDOW + 2 * self._taken // max(1, len(self._held))
            self._window = max(self._window, min(2 * self._window, widest, self._limit))

    def release(self, stream: object) -> None:
        self._held.pop(stream, None)


class Ranges(Protocol):
    """Gives ranges of one version of one object, and raises if that has changed."""

    version: str | None
    head: bytes
    """Its first bytes, if opening it has brought any."""

    async def read_into(self, start: int, out: memoryview) -> None: ...


class RangeLoader:
    """Loads ranges of one remote object from the cache or the network. It runs on the event loop."""

    def __init__(
        self,
        name: str,
        size: int,
        download: Ranges,
        *,
        cache: tuple[CacheFolder, CacheKey] | None,
        tasks: StorageTasks,
        part_size: int,
    ) -> None:
        self.name, self.size, self.version = name, size, download.version
        self.head = Pieces([(0, memoryview(download.head))])
        self._download, self._cache = download, cache
        self._tasks, self._part_size = tasks, part_size

    async def load(self, ranges: Sequence[Range]) -> Pieces:
        """Joins ranges that lie close together, and fetches them in parts, all at once."""
        pieces, parts = [], []
        for start, stop in coalesce(ranges, self.size):
            data = self._tasks.buffers.empty((stop - start,), _BYTE).data
            parts += [
                partial(self._fill, low, data[low - start : high - start])
                for low, high in split(start, stop, self._part_size)
            ]
            pieces.append((start, data.toreadonly()))
        await self._tasks.gather(self.name, parts)
        return Pieces(pieces)

    async def _fill(self, start: int, out: memoryview) -> None:
        if self._cache is None:
            await self._download.read_into(start, out)
            return
        folder, key = self._cache
        for low, high in await self._tasks.in_thread(folder.read_into, key, start, out):
            missing = out[low - start : high - start]
            await self._download.read_into(low, missing)
            await self._tasks.in_thread(folder.write, key, low, missing)


class RemoteFile(File):
    """A remote object as a `File`. A read blocks its thread while the event loop fetches the bytes."""

    def __init__(self, loader: RangeLoader, tasks: StorageTasks, read_ahead: ReadAhead, part_size: int) -> None:
        self.name, self.size, self.version = loader.name, loader.size, loader.version
        self._loader, self._tasks, self._read_ahead = loader, tasks, read_ahead
        self._part_size = part_size
        self._at_hand, self._wanted = loader.head, 1.0

    def read(self, start: int, stop: int) -> Bytes:
        return self.read_many([(start, stop)])[0]

    def read_many(self, ranges: Sequence[Range]) -> list[Bytes]:
        pieces = self._at_hand
        if missing := self._missing(ranges):
            pieces |= self._request(missing).result()
        return [pieces.find(start, min(stop, self.size)) or b"" for start, stop in ranges]

    def stream(self, start: int = 0, stop: int | None = None) -> Generator[Bytes, None, None]:
        stop = self.size if stop is None else min(stop, self.size)
        if start >= stop:
            return
        if whole := self._at_hand.find(start, stop):
            yield from (whole[offset : offset + self._part_size] for offset in range(0, len(whole), self._part_size))
            return
        ahead: deque[Request[Pieces]] = deque()
        position = asked = start
        stream, expected = object(), start + int((stop - start) * self._wanted)

        def ask_ahead() -> None:
            nonlocal asked
            allowed = self._read_ahead.allowance(stream)
            step = min(max(allowed // 2, _SMALLEST_PART), self._part_size)
            # A reader that passes its expected end earns the window back, byte for byte.
            furthest = min(stop, position + abs(expected - position))
            while asked < stop and (not ahead or (asked < furthest and asked + step - position <= allowed)):
                # The first requests are smaller, because the reader can begin only when one has come whole.
                largest = max(self._part_size // 4, _SMALLEST_PART, asked - start)
                end = min(asked + min(step, largest), stop)
                ahead.append(self._request([(asked, end)]))
                asked = end
            self._read_ahead.hold(stream, asked - position)

        try:
            while position < stop:
                ask_ahead()
                is_first = position == start
                waited = not is_first and not ahead[0].done()
                [(_, data)] = ahead[0].result().pieces
                ahead.popleft()
                position += len(data)
                self._read_ahead.note_taken(len(data), waited=waited)
                if position == stop:  # Its reader may never ask again.
                    self._read_ahead.release(stream)
                elif not is_first:  # Other lanes have their turns now. Some readers want the first piece alone.
                    ask_ahead()
                yield data
        finally:
            self._read_ahead.release(stream)
            for request in ahead:
                request.cancel()

    def wanted_up_to(self, share: float) -> File:
        part = copy.copy(self)
        part._wanted = share
        return part

    async def fetch(self, ranges: Sequence[Range]) -> File:
        fetched = copy.copy(self)
        fetched._at_hand = self._at_hand | await self._loader.load(self._missing(ranges))
        return fetched

    def _missing(self, ranges: Sequence[Range]) -> list[Range]:
        within = ((start, min(stop, self.size)) for start, stop in ranges)
        return [(start, stop) for start, stop in within if start < stop and self._at_hand.find(start, stop) is None]

    def _request(self, ranges: Sequence[Range]) -> Request[Pieces]:
        return self._tasks.submit(self.name, partial(self._loader.load, ranges))
