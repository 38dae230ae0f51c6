"""CSV and TSV: a header, and then a sample in each row."""

import codecs
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.csv

from streamload.data.columns import Indices
from streamload.errors import FieldError, ShardError
from streamload.formats.arrow.columns import MEMORY
from streamload.formats.content import Content
from streamload.formats.damage import BadSamples, select, too_large
from streamload.formats.delimited.cells import Kind, MisfitError, decimal_comma, kind_of, to_column
from streamload.formats.delimited.dialect import Quoting
from streamload.formats.delimited.first_line import refuse_sample
from streamload.formats.delimited.header import FOR_NO_HEADER, Header, read_header
from streamload.formats.delimited.options import CsvOptions
from streamload.formats.lines.file import LineReader, head_of, refuse_carriage_returns
from streamload.formats.lines.split import Lines
from streamload.formats.lines.syntax import Syntax, Where
from streamload.formats.reader import ColumnType, DeclaredTypes, ReadOptions, Rows, Shard
from streamload.storage.file import Bytes, File

MOST_SCANNED_BYTES = 1_000_000_000
_HEAD = 1 << 20
"""So many bytes at a file's start settle its dialect and the kinds of its columns, whatever the size of a block."""
_LARGEST_FOR_PYARROW = 1 << 30
_TYPES: dict[Kind, ColumnType | None] = {Kind.TEXT: "text", Kind.EMPTY: None}


class CsvReader(LineReader):
    """Reads a file of comma-separated values."""

    tag = "csv"
    separator: ClassVar[bytes] = b","

    def __init__(self, shard: Shard, file: File, sidecars: Sequence[File], options: ReadOptions) -> None:
        self._given: CsvOptions = shard.info or CsvOptions()
        self._types: DeclaredTypes | None = None
        super().__init__(shard, file, sidecars, options)

    def types(self, file: File) -> DeclaredTypes:
        if self._types is None:
            with Content(file, self._options) as content:
                self._begin(content)
        return self._types or {}

    def _syntax(self, content: Content) -> Syntax:
        head, final = head_of(content, _HEAD)
        refuse_carriage_returns(self._name, head)
        header = read_header(self._name, head, final, self.separator, self._given)
        content.take(header.size)
        table = _Table(self._name, self._options, self._given, header, head, final)
        self._types = {name: _TYPES.get(kind, "numbers") for name, kind in table.kinds.items()}
        return table

    def _bounds(self, syntax: Syntax, content: Content, file: File) -> list[int] | None:
        if syntax.by_lines or not self._options.scan_lines or file.size > MOST_SCANNED_BYTES:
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
        self._given, self._header = given.types, header.line if len(header.names) > 1 else b""
        self.first_line = 1 + head.count(b"\n", 0, header.size)
        self.by_lines = header.dialect.quoting is Quoting.LITERAL
        lines, _ = self._dialect.split(head[header.size :], 0, final=final)
        cells = self._cells(lines, self._names, BadSamples(name, replace(options, skip=True)), str)
        self.kinds = {
            column: Kind(given.types[column]) if column in given.types else kind_of(each)
            for column, each in cells.items()
        }
        if header.names and (unknown := given.types.keys() - cells.keys()):
            raise FieldError(
                f"csv= gives a type to {min(unknown)!r}, but {name} has no such column; it has "
                f"{', '.join(map(repr, cells))}. Read files with other columns apart, and mix them"
            )
        # Whoever asks for a column by its name has said that the line is the header.
        if header.line and not given.types and cells.keys().isdisjoint(options.columns or ()):
            first = [cell.decode().strip() for cell in self._dialect.cells(header.line)]
            refuse_sample(name, first, self.kinds, cells)
        self._chosen = select(name, header.names, options)
        if self._dialect.separator == b";":
            self._refuse_decimal_commas(cells)

    def _refuse_decimal_commas(self, cells: Mapping[str, Any]) -> None:
        for column in self._chosen:
            guessed_text = self.kinds[column] is Kind.TEXT and column not in self._given
            if guessed_text and (number := decimal_comma(cells[column])):
                raise ShardError(
                    f"{self.name} has numbers with a comma, such as {number!r} in the column {column!r}. "
                    "Save it with decimal points, and without separators of thousands, or keep them as text with "
                    f'csv={{"types": {{{column!r}: str}}}}'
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
        kept, columns = np.delete(np.arange(len(numbers)), list(bad.messages)), {}
        for name, each in cells.items():
            try:
                columns[name] = to_column(each, self.kinds[name], given=name in self._given)
            except MisfitError as error:
                # It is no damage to skip: the earlier cells may be the ones that were misread.
                row, cell = error.args
                raise FieldError(
                    f"{self.name}, {where(kept[row])}: {cell!r:.80} does not fit the column {name!r}, which "
                    f"{'is to hold' if name in self._given else 'begins with'} {self.kinds[name].value.__name__}s. "
                    f'Give it a type that all its cells fit, as with csv={{"types": {{{name!r}: str}}}}'
                ) from None
        return Rows(columns, numbers[kept], list(bad.messages.values()))

    def _cells(self, lines: Lines, names: list[str], bad: BadSamples, where: Where) -> dict[str, Any]:
        """These columns as Arrow arrays of strings, without the rows that were reported as bad."""
        largest = min(int(self.options.limits.sample), _LARGEST_FOR_PYARROW)
        if names and len(lines.starts) and (lines.stops - lines.starts).max() <= largest:
            text = lines.text[: lines.stops[-1] + 1]
            plain = self._dialect.is_regular(text) and not (self._header and self._header in text.tobytes())
            with suppress(pa.ArrowInvalid):
                if plain and (table := self._parse(text, names)).num_rows == len(lines.starts):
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
        if row.removeprefix(codecs.BOM_UTF8).rstrip(b"\r") == self._header != b"":
            raise ValueError(f'it repeats the header. Remove it, or pass over it with on_error="skip". {FOR_NO_HEADER}')
        if len(cells := self._dialect.cells(row)) != len(self._names):
            raise ValueError(
                f"it has {len(cells)} cells, and there are {len(self._names)} columns. Each row needs a cell for each, "
                f"and quotes around a cell that holds {self._dialect.separator.decode()!r}. "
                'If it is cut wrongly, give "separator" or "quote" in csv='
            )
        try:
            return [cells[place].decode() for place in places]
        except UnicodeDecodeError:
            raise ValueError("it is not UTF-8 text. Save the file as UTF-8") from None


def _newlines(text: Any) -> int:
    return int(np.count_nonzero(text == ord("\n")))
