"""The first bytes of the next pass, held in memory between passes."""

from collections.abc import Sequence

from streamload.storage.cache import Key
from streamload.storage.file import Range
from streamload.storage.ranges import Pieces


class Kept:
    """What one pass leaves for the next."""

    def __init__(self, limit: int) -> None:
        self._room = limit
        self._pieces: dict[Key, Pieces] = {}

    def reserve(self, ranges: Sequence[Range]) -> list[Range]:
        """As much of the ranges as there is room left for."""
        fitting = []
        for start, stop in ranges:
            size = min(stop - start, self._room)
            self._room -= size
            fitting.append((start, start + size))
        return fitting

    def put(self, key: Key, pieces: Pieces) -> None:
        self._pieces[key] = self.take(key) | pieces

    def take(self, key: Key) -> Pieces:
        return self._pieces.pop(key, None) or Pieces()
