"""Finds the rows and the cells of delimited text, whose quotes may hold separators and newlines."""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Self

import numpy as np

from streamload.data.columns import Array, Indices
from streamload.formats.lines.split import Lines, line_ends, without_blanks
from streamload.storage.file import Bytes


class Quoting(Enum):
    """What a quote at the start of a cell means."""

    QUOTED = auto()
    """It opens a quoted cell, as in all CSV."""
    LITERAL = auto()
    """It is text like any other, as in Common Voice's TSV."""
    UNKNOWN = auto()
    """The start of the file did not tell. It is text, unless the row makes sense only with a quoted cell."""


@dataclass(frozen=True)
class Dialect:
    """The separator and the quoting of one file."""

    separator: bytes
    quoting: Quoting = Quoting.QUOTED
    width: int = 0
    """The cells in a row, which only `Quoting.UNKNOWN` needs."""
    escapes: bool = False
    """In a quoted cell, a backslash escapes a quote or a backslash. Otherwise it does so only where it must."""
    quote: bytes = b'"'

    def _pattern(self, pattern: bytes) -> re.Pattern[bytes]:
        return re.compile(pattern.replace(b'"', re.escape(self.quote)), re.DOTALL)

    @cached_property
    def _doubled(self) -> re.Pattern[bytes]:
        return self._pattern(rb'"(?:[^"]++|"")*+"')

    @cached_property
    def _escaped(self) -> re.Pattern[bytes]:
        """Spark puts a backslash before a quote, where other writers double it."""
        return self._pattern(rb'"(?:[^"\\]++|\\.)*+"')

    def with_escapes_of(self, head: bytes, *, final: bool) -> Self:
        """The same dialect, with `escapes` if the start of the file needs them and doubles no quote."""
        if b"\\" + self.quote not in head:
            return self
        cells = self.quoted_texts(head, final=final)[0]
        escapes = all(map(self._escaped.fullmatch, cells)) and not all(map(self._doubled.fullmatch, cells))
        return replace(self, escapes=escapes)

    def quoted_texts(self, data: bytes, *, final: bool) -> tuple[list[bytes], int]:
        """The quoted cells with their quotes, and how many bytes are settled whatever follows."""
        bounds, settled = self._quoted_cells(np.frombuffer(data, np.uint8), final=final, at_once=False)
        return [data[start:stop] for start, stop in bounds.reshape(-1, 2).tolist()], settled

    @cached_property
    def _opener(self) -> re.Pattern[bytes]:
        return self._pattern(rb'"(?<![^\n%b]")' % re.escape(self.separator))

    def split(self, data: Bytes, line: int, *, final: bool = True) -> tuple[Lines, Indices]:
        """The rows that are not blank, and where each line stops.

        Unless the text is `final`, the rows that later bytes could still change are left out.
        """
        text = np.frombuffer(data, np.uint8)
        ends = line_ends(text)
        bounds, settled = self._quoted_cells(text, final=final)
        closing = np.flatnonzero((np.searchsorted(bounds, ends, side="right") % 2 == 0) & (final | (ends < settled)))
        stops = ends[closing]
        rows = Lines(text, np.append(0, stops + 1)[:-1], stops, line + np.append(0, closing + 1)[:-1])
        return without_blanks(rows, b" \t\r".replace(self.separator, b"")), stops

    def is_regular(self, text: Array) -> bool:
        """Whether each quote in these whole rows means what pyarrow takes it for."""
        if self.quoting is Quoting.LITERAL:
            return True
        quotes = np.flatnonzero(text == ord(self.quote))
        return not len(quotes) or (len(quotes) % 2 == 0 and self._alternate(text, quotes))

    def _alternate(self, text: Array, quotes: Indices) -> bool:
        """Whether the quotes open and close cells in turn. A doubled one counts as closing and opening again."""
        if self.quoting is not Quoting.QUOTED or (self.escapes and (text == ord("\\")).any()):
            return False
        before = text[np.maximum(quotes[::2] - 1, 0)]
        after = text[np.minimum(quotes[1::2] + 1, len(text) - 1)]
        edges = b"\n" + self.quote + self.separator
        return not (before.tobytes().translate(None, edges) or after.tobytes().translate(None, edges + b"\r"))

    def _quoted_cells(self, text: Array, *, final: bool, at_once: bool = True) -> tuple[Indices, int]:
        """The starts and stops of the quoted cells in turn, and how many bytes are settled whatever follows.

        `at_once` is much faster, but may give a cell in pieces, and the last one without its stop.
        """
        quotes = np.flatnonzero(text == ord(self.quote))
        if self.quoting is Quoting.LITERAL or not len(quotes):
            return quotes[:0], len(text)
        if at_once and not (final and len(quotes) % 2) and self._alternate(text, quotes):
            quotes[1::2] += 1
            return quotes, len(text)
        data, position = text.tobytes(), 0
        bounds: list[int] = []
        while opener := self._opener.search(data, position):
            start = opener.start()
            if (plain := self._plain_until(data, start, final)) is None:
                return np.array(bounds, np.int64), start
            if plain:
                position = plain
            elif (stop := self._quoted_until(data, start, final)) is None:
                return np.array(bounds, np.int64), start
            elif stop:
                bounds += start, (position := stop)
            else:  # A quote that does not close costs its own line, and no more.
                position = data.find(b"\n", start) + 1 or len(data)
        return np.array(bounds, np.int64), len(data)

    def _plain_until(self, data: bytes, quote: int, final: bool) -> int | None:
        """The end of the quote's line if it and the next are whole rows without quoting, or else 0. None: read on."""
        if self.quoting is not Quoting.UNKNOWN:
            return 0
        start, middle = data.rfind(b"\n", 0, quote) + 1, data.find(b"\n", quote) + 1
        if not (middle and (stop := data.find(b"\n", middle) + 1)):
            if not final:
                return None
            stop = len(data)
        counts = {data.count(self.separator, start, middle), data.count(self.separator, middle, stop)}
        return middle if counts == {self.width - 1} else 0

    def _quoted_until(self, data: bytes, start: int, final: bool) -> int | None:
        """The end of the quoted cell that starts here, or 0 if it does not close well. None: read on."""
        for pattern in (self._escaped,) if self.escapes else (self._doubled, self._escaped):
            cell = pattern.match(data, start)
            if not final and (cell is None or cell.end() == len(data)):
                return None
            if cell and data[cell.end() : cell.end() + 1] in (b"", b"\r", b"\n", self.separator):
                return cell.end()
        return 0

    def cells(self, row: bytes) -> list[bytes]:
        """The cells of one row. It raises `ValueError` for a quote that does not close."""
        row = row.rstrip(b"\r")
        cells = row.split(self.separator)
        if self.quoting is Quoting.LITERAL or self.quote not in row:
            return cells
        if self.quoting is Quoting.UNKNOWN and len(cells) == self.width and b"\n" not in row:
            return [self._unquoted(cell) if b'""' in cell and self._doubled.fullmatch(cell) else cell for cell in cells]
        cells, start = [], 0
        while start <= len(row):
            if row.startswith(self.quote, start):
                stop = self._quoted_until(row, start, True)
                if not stop or row.startswith(b"\r", stop):
                    raise ValueError(
                        f"the quote that opens cell {len(cells) + 1} does not close at the cell's end. "
                        'If quotes are text in this file, give csv={"quote": None}'
                    )
                cells.append(self._unquoted(row[start:stop]))
            else:
                stop = found if (found := row.find(self.separator, start)) >= 0 else len(row)
                cells.append(row[start:stop])
            start = stop + 1
        return cells

    def _unquoted(self, cell: bytes) -> bytes:
        if not self.escapes and self._doubled.fullmatch(cell):
            return cell[1:-1].replace(2 * self.quote, self.quote)
        return self._pattern(rb'\\(["\\])').sub(rb"\1", cell[1:-1])
