"""CSV and TSV: a header, and then a sample in each row."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.csv

from streamload.data.columns import Indices
from streamload.errors import ShardError
from streamload.formats.arrow.columns import MEMORY
from streamload.formats.content import Content
from streamload.formats.damage import BadSamples, select, too_large
from streamload.formats.delimited.cells import KINDS, Kind, decimal_comma, kind_of, to_column
from streamload.formats.delimited.dialect import Quoting
from streamload.formats.delimited.header import Header, read_header, refuse_missing_header
from streamload.formats.delimited.options import CsvOptions
from streamload.formats.lines.file import LineReader, head_of, refuse_carriage_returns
from streamload.formats.lines.split import Lines
from streamload.formats.lines.syntax import Syntax, Where
from streamload.formats.reader import ReadOptions, Rows, Shard
from streamload.storage.file import Bytes, File

_HEAD = 1 << 20
"""So many bytes at a file's start settle its dialect and the kinds of its columns, whatever the size of a block."""
_LARGEST_FOR_PYARROW = 1 << 30


class CsvReader(LineReader):
    """Reads a file of comma-separated values."""

    tag = "csv"
    separator: ClassVar[bytes] = b","

    def __init__(self, shard: Shard, file: File, sidecars: Sequence[File], options: ReadOptions) -> None:
        self._given: CsvOptions = shard.info or CsvOptions()
        super().__init__(shard, file, sidecars, options)

    def _syntax(self, content: Content) -> Syntax:
        head, final = head_of(content, _HEAD)
        refuse_carriage_returns(self._name, head)
        header = read_header(self._name, head, final, self.separator, self._given)
        content.take(header.size)
        return _Table(self._name, self._options, self._given, header, head, final)

    def _bounds(self, syntax: Syntax, content: Content, file: File) -> list[int] | None:
        if syntax.by_lines or not self._options.scan_lines or file.size > self._options.rules.most_scanned_bytes:
            return super()._bounds(syntax, content, file)
        # Only what comes before a newline tells whether it is inside quotes, so the file is scanned once.
        bounds = [content.taken]
        while content.share() < 1:
            syntax.take(content, 0)
            bounds.append(content.taken)
        return bounds


class TsvReader(CsvReader):
    """Reads a file of tab-separated values, whether its writer quoted cells or not."""

    tag = "tsv"
    separator = b"\t"


class _Table(Syntax):
    """The rows below a header. `head` is the start of the file, and all of it if `final`."""

    def __init__(
        self, name: str, options: ReadOptions, given: CsvOptions, header: Header, head: bytes, final: bool
    ) -> None:
        super().__init__(name, options)
        self._dialect, self._names = header.dialect, header.names
        self.first_line = 1 + head.count(b"\n", 0, header.size)
        self.by_lines = header.dialect.quoting is Quoting.LITERAL
        self._chosen = select(name, header.names, options)
        lines, _ = self._dialect.split(head[header.size :], 0, final=final)
        cells = self._cells(lines, self._names, BadSamples(name, replace(options, skip=True)), str)
        self._kinds = {column: kind_of(each) for column, each in cells.items()}
        if not given.names:
            refuse_missing_header(name, self._kinds)
        self._kinds |= {column: KINDS[each] for column, each in given.types.items()}
        for column in self._chosen if self._dialect.separator == b";" else ():
            if self._kinds[column] is Kind.TEXT and (number := decimal_comma(cells[column])):
                raise ShardError(
                    f"{name} has numbers with a comma, such as {number!r} in the column {column!r}. "
                    "Save it with decimal points, and without separators of thousands"
                )

    def take(self, content: Content, line: int) -> tuple[Lines, int]:
        size = self.options.block_bytes
        while True:
            final = not content.fill(size + 1)
            lines, stops = self._dialect.split(content.peek(size), line, final=final)
            if len(stops) or final:
                break
            if size > int(self.options.limits.sample):
                raise ShardError(f"{self.too_large(line)}. A quote that never closes can be the cause")
            size *= 2
        kept = stops[: max(1, int(np.searchsorted(stops, self.options.block_bytes, side="right")))]
        text = np.frombuffer(content.take(kept.item(-1) + 1 if len(kept) else 0), np.uint8)
        rows = lines.starts < len(text)
        return Lines(text, lines.starts[rows], lines.stops[rows], lines.numbers[rows]), _newlines(text)

    def split(self, data: Bytes, line: int) -> tuple[Lines, int]:
        lines, _ = self._dialect.split(data, line)
        return lines, _newlines(lines.text)

    def decode(self, lines: Lines, numbers: Indices, where: Where) -> Rows:
        bad = BadSamples(self.name, self.options)
        cells = self._cells(lines, self._chosen, bad, where)
        columns = {name: to_column(each, self._kinds[name]) for name, each in cells.items()}
        return Rows(columns, np.delete(numbers, list(bad.messages)), list(bad.messages.values()))

    def _cells(self, lines: Lines, names: list[str], bad: BadSamples, where: Where) -> dict[str, Any]:
        """These columns as Arrow arrays of strings, without the rows that were reported as bad."""
        largest = min(int(self.options.limits.sample), _LARGEST_FOR_PYARROW)
        if names and len(lines.starts) and (lines.stops - lines.starts).max() <= largest:
            text = lines.text[: lines.stops[-1] + 1]
            with suppress(pa.ArrowInvalid):
                if self._dialect.is_regular(text) and (table := self._parse(text, names)).num_rows == len(lines.starts):
                    return {name: table[name].combine_chunks(MEMORY) for name in names}
        places = {name: place for place, name in enumerate(self._names)}
        chosen, rows = [places[name] for name in names], []
        for row, (start, stop) in enumerate(zip(lines.starts.tolist(), lines.stops.tolist(), strict=True)):
            try:
                rows.append(self._row(lines.text[start:stop].tobytes(), chosen))
            except ValueError as error:
                bad.report(row, where(row), error)
        return {name: pa.array([row[place] for row in rows], pa.large_string()) for place, name in enumerate(names)}

    def _parse(self, text: Any, names: list[str]) -> Any:
        return pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(text)),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=self._names),
            pyarrow.csv.ParseOptions(
                delimiter=self._dialect.separator.decode(),
                quote_char=self._dialect.quoting is Quoting.QUOTED and self._dialect.quote.decode(),
                newlines_in_values=True,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), include_columns=names),
            MEMORY,
        )

    def _row(self, row: bytes, places: list[int]) -> list[str]:
        """The slow way, which says what is wrong with a row, and minds only the cells at these places."""
        if len(row) > int(self.options.limits.sample):
            raise too_large(self.options.limits)
        if len(cells := self._dialect.cells(row)) != len(self._names):
            raise ValueError(
                f"it has {len(cells)} cells, and the header has {len(self._names)}. Each row needs a cell for each "
                f"column, and quotes around a cell that holds {self._dialect.separator.decode()!r}"
            )
        try:
            return [cells[place].decode() for place in places]
        except UnicodeDecodeError:
            raise ValueError("it is not UTF-8 text. Save the file as UTF-8") from None


def _newlines(text: Any) -> int:
    return int(np.count_nonzero(text == ord("\n")))
