"""Arithmetic on byte ranges, and ranges held in memory."""

from bisect import bisect_right
from collections.abc import Iterable

from streamload.storage.file import Range

# A gap of `_FREE_GAP` bytes costs about as much to read as the headers of another request and its reply.
_FREE_GAP, _WIDEST_GAP = 1 << 11, 1 << 18


def coalesce(ranges: Iterable[Range], size: int) -> list[Range]:
    """The ranges in order and within the size, joined where a gap is small beside what surrounds it."""
    joined: list[Range] = []
    for start, stop in sorted((start, min(stop, size)) for start, stop in ranges if start < min(stop, size)):
        if joined:
            low, high = joined[-1]
            if start - high <= min(_FREE_GAP + min(high - low, stop - start) // 8, _WIDEST_GAP):
                joined[-1] = (low, max(high, stop))
                continue
        joined.append((start, stop))
    return joined


def split(start: int, stop: int, size: int) -> list[Range]:
    """Equal parts of at most this size."""
    count = -(-(stop - start) // size)
    return [(start + (stop - start) * i // count, start + (stop - start) * (i + 1) // count) for i in range(count)]


class Pieces:
    """Some bytes of one object, by their offsets. It never changes, so any thread may read it."""

    def __init__(self, pieces: Iterable[tuple[int, memoryview]] = ()) -> None:
        self.pieces = sorted(pieces, key=lambda piece: (piece[0], len(piece[1])))
        self._starts = [start for start, _ in self.pieces]

    def __or__(self, other: "Pieces") -> "Pieces":
        return Pieces([*self.pieces, *other.pieces])

    def find(self, start: int, stop: int) -> memoryview | None:
        """The range without a copy, if one piece holds all of it."""
        for index in reversed(range(bisect_right(self._starts, start))):
            offset, data = self.pieces[index]
            if stop <= offset + len(data):
                return data[start - offset : stop - offset]
        return None
