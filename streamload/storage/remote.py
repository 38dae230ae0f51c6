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
_SMALLEST_PART = 1 << 17


class ReadAhead:
    """The bytes that a pass's streams may ask for ahead of their readers."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held: dict[object, int] = {}
        self._finished_bytes = 0
        self.first_window = _FIRST_WINDOW

    def allowance(self, stream: object) -> int:
        """A stream's share of the limit. It is at most half, so a paused stream leaves room for later ones."""
        held = self._held.copy()
        others = sum(held.values()) - held.get(stream, 0)
        return min(self._limit // max(2, len(held)), self._limit - others)

    def hold(self, stream: object, size: int) -> None:
        """Notes how many bytes a stream has asked for and not yet given to its reader."""
        self._held[stream] = size

    def finished(self, size: int, window: int) -> None:
        """Lets later streams start with this one's window, if that is small beside all that was read."""
        self._finished_bytes += size
        self.first_window = min(window, _FIRST_WINDOW + self._finished_bytes // 16)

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
            # Unlike a bytearray, this is not cleared first, and takes no memory until it is written.
            data = np.empty(stop - start, np.uint8).data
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
        self._at_hand = loader.head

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
        window = first_window = self._read_ahead.first_window
        stream = object()
        try:
            while position < stop:
                allowed = min(window, self._read_ahead.allowance(stream))
                step = min(max(allowed // 2, _SMALLEST_PART), self._part_size)
                while asked < stop and (not ahead or asked + step - position <= allowed):
                    ahead.append(self._request([(asked, min(asked + step, stop))]))
                    asked = min(asked + step, stop)
                self._read_ahead.hold(stream, asked - position)
                # Small requests are costly, so every reader works up to whole parts. Only one that has to wait gets
                # more, and always in proportion to what it has taken.
                if window < 2 * self._part_size or not ahead[0].done():
                    window = min(2 * window, first_window + 2 * (position - start))
                [(_, data)] = ahead[0].result().pieces
                ahead.popleft()
                position += len(data)
                yield data
            self._read_ahead.finished(stop - start, window)
        finally:
            self._read_ahead.release(stream)
            for request in ahead:
                request.cancel()

    async def fetch(self, ranges: Sequence[Range]) -> File:
        fetched = copy.copy(self)
        fetched._at_hand = self._at_hand | await self._loader.load(self._missing(ranges))
        return fetched

    def _missing(self, ranges: Sequence[Range]) -> list[Range]:
        within = ((start, min(stop, self.size)) for start, stop in ranges)
        return [(start, stop) for start, stop in within if start < stop and self._at_hand.find(start, stop) is None]

    def _request(self, ranges: Sequence[Range]) -> Request[Pieces]:
        return self._tasks.submit(self.name, partial(self._loader.load, ranges))
