"""Cuts an uncompressed file of text into stretches that can be read in any order.

A line belongs to the stretch in which its first byte lies. Its number is known only by counting the lines before it.
"""

import threading
from bisect import bisect_right
from itertools import pairwise

from streamload.concurrency.cpu_slots import waiting
from streamload.errors import ShardError
from streamload.formats.damage import too_large
from streamload.formats.lines.split import Lines
from streamload.formats.lines.syntax import Syntax
from streamload.formats.reader import Unit
from streamload.storage.file import Bytes, File

_MOST_STRETCHES = 1 << 17
_MOST_OVERHANG = 1 << 14
"""So many bytes past a stretch are read with it, in the hope that its last line ends there."""
_SMALLEST_EXTRA_READ = 1 << 15
"""The least that is fetched to finish a longer line. The next stretch fetches those bytes again."""


def even_bounds(first: int, stop: int, size: int) -> list[int]:
    """The bounds of stretches of about `size` bytes, for rows that lie from `first` to `stop`."""
    size = max(size, stop // _MOST_STRETCHES)
    return [*range(first, max(first + 1, stop - size // 2), size), stop]


class Stretches:
    """The stretches of one file. Where a row may have several lines, each bound must be the start of a row."""

    def __init__(self, bounds: list[int], syntax: Syntax) -> None:
        self.bounds, self.syntax, self._limits = bounds, syntax, syntax.options.limits
        overhang = min(_MOST_OVERHANG, (bounds[1] - bounds[0]) // 8)
        self.units = [
            Unit(
                None,
                stop - start,
                [(max(bounds[0], start - 1), min(bounds[-1], stop + overhang))],
                single=True,
                offsets=(start if start > bounds[0] else 0, stop),
            )
            for start, stop in pairwise(bounds)
        ]
        self._counted = [(syntax.first_line, 0)]
        """The number of the first line and of the first row of each stretch, as far as they were counted."""
        self._counting = threading.Lock()

    def read(self, unit: int, file: File) -> tuple[int, Bytes]:
        """Where the stretch's first line begins, and the text of its lines."""
        (low, high), stop = self.units[unit].ranges[0], self.bounds[unit + 1]
        text = bytes(file.read(low, high))
        first = text.find(b"\n", 0, stop - 1 - low) + 1 if unit else 0
        if unit and not first:  # The whole stretch lies inside one line.
            return stop, b""
        while (last := text.find(b"\n", stop - 1 - low)) < 0 and low + len(text) < file.size:
            if (beyond := low + len(text) - stop) > int(self._limits.sample):
                raise ShardError(f"{file.name}, the line around byte {stop:,}: {too_large(self._limits)}")
            text += file.read(low + len(text), low + len(text) + max(2 * beyond, _SMALLEST_EXTRA_READ))
        return low + first, memoryview(text)[first : len(text) if last < 0 else last + 1]

    def lines(self, unit: int, file: File, first_line: int) -> tuple[int, Lines, int]:
        """Where the stretch's first line begins, its rows, and the count of its lines."""
        start, text = self.read(unit, file)
        return start, *self.syntax.split(text, first_line)

    def before(self, unit: int, file: File) -> tuple[int, int]:
        """The numbers of a stretch's first line and first row. It reads all of the file before it, once."""
        with waiting(), self._counting:
            while len(self._counted) <= unit:
                line, row = self._counted[-1]
                _, lines, count = self.lines(len(self._counted) - 1, file, line)
                self._counted.append((line + count, row + len(lines.starts)))
        return self._counted[unit]

    def row_at(self, offset: int, file: File) -> int:
        """The number of the row that begins at this byte."""
        unit = bisect_right(self.bounds, offset) - 1
        start, lines, _ = self.lines(unit, file, 0)
        return self.before(unit, file)[1] + int((start + lines.starts < offset).sum())
