"""Reads a file of text from its start or, for a shuffle, in stretches."""

import codecs
from abc import abstractmethod
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from streamload.data.columns import Indices
from streamload.errors import ShardError
from streamload.formats.compression import may_be_compressed, named_codec
from streamload.formats.content import Content, whole_stream
from streamload.formats.lines.split import Lines
from streamload.formats.lines.stretches import Stretches, even_bounds
from streamload.formats.lines.syntax import Syntax, Where
from streamload.formats.reader import Chunk, FormatReader, ReadOptions, Rows, Shard
from streamload.storage.file import File

_LARGEST_CHUNK = 800_000
_MOST_COUNTED_FOR_A_MESSAGE = 256_000_000
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


class LineReader(FormatReader):
    """Reads UTF-8 text, compressed or not. A subclass tells the file's `Syntax` from its start."""

    decompresses = has_offsets = True

    def __init__(self, shard: Shard, file: File, sidecars: Sequence[File], options: ReadOptions) -> None:
        # Parsing takes many times the text's size, and many shards are open at once.
        options = replace(options, block_bytes=min(options.block_bytes, _LARGEST_CHUNK))
        self._name, self._options = file.name, options
        self._stretches = self._cut_up(file) if options.split_lines and not named_codec(file.name) else None
        self.units = self._stretches.units if self._stretches else [whole_stream(file, options)]

    @abstractmethod
    def _syntax(self, content: Content) -> Syntax:
        """Looks at the start of the text, and takes whatever comes before its rows."""

    def _bounds(self, syntax: Syntax, content: Content, file: File) -> list[int] | None:
        """The bounds of the stretches, or None if the file must be read from its start."""
        return even_bounds(content.taken, file.size, self._options.block_bytes) if syntax.by_lines else None

    def _begin(self, content: Content) -> Syntax:
        content.fill(4)
        if bytes(content.peek(4)).startswith(_WIDE_MARKS):
            raise ShardError(f"{self._name} is UTF-16 or UTF-32 text. Save it as UTF-8")
        if bytes(content.peek(3)) == codecs.BOM_UTF8:
            content.take(3)
        return self._syntax(content)

    def _cut_up(self, file: File) -> Stretches | None:
        """The stretches of a file that is large enough, and is not compressed."""
        if file.size < 2 * self._options.block_bytes or may_be_compressed(bytes(file.read(0, 32))):
            return None
        # A damaged file is read from its start, which gives the rows before the damage and then reports it.
        with suppress(ShardError), Content(file, self._options) as content:
            syntax = self._begin(content)
            if content.fill(1) and (bounds := self._bounds(syntax, content, file)):
                return Stretches(bounds, syntax)
        return None

    def row_at(self, offset: int, file: File) -> int | None:
        return self._stretches.row_at(offset, file) if self._stretches else None

    def chunks(self, unit: int, file: File) -> Generator[Chunk, None, None]:
        if self._stretches:
            decode = partial(self._decode_stretch, self._stretches, unit, file)
            yield Chunk(1.0, decode, offset_stop=self._stretches.bounds[unit + 1])
            return
        with Content(file, self._options) as content:
            syntax = self._begin(content)
            line, row, share = syntax.first_line, 0, 0.0
            while share < 1:
                start = content.taken
                lines, count = syntax.take(content, line)
                share, stop = content.share(), row + len(lines.starts)
                yield Chunk(share, partial(_decode, syntax, lines, start, np.arange(row, stop)), stop, content.taken)
                line, row = line + count, stop

    def _decode_stretch(self, stretches: Stretches, unit: int, file: File) -> Rows:
        start, lines, _ = stretches.lines(unit, file, 0)
        numbers = ~(start + lines.starts)
        if self._options.number_lines:
            numbers = stretches.before(unit, file)[1] + np.arange(len(numbers))

        def where(row: int) -> str:
            if start > _MOST_COUNTED_FOR_A_MESSAGE:
                return f"the line at byte {start + lines.starts[row]:,}"
            return f"line {stretches.before(unit, file)[0] + lines.numbers[row]}"

        return _decode(stretches.syntax, lines, start, numbers, where)


def _decode(syntax: Syntax, lines: Lines, start: int, numbers: Indices, where: Where | None = None) -> Rows:
    """`start` is the offset of the text. `where` names the line of a row, if the lines' own numbers do not."""
    offsets = start + lines.starts
    if not len(numbers):
        return Rows({}, numbers, offsets=offsets)
    rows = syntax.decode(lines, numbers, where or (lambda row: f"line {lines.numbers[row]}"))
    rows.offsets = offsets[np.isin(numbers, rows.numbers)] if rows.skipped else offsets
    return rows


def head_of(content: Content, size: int) -> tuple[bytes, bool]:
    """The next `size` bytes, which are not taken, and whether they are all that is left."""
    more = content.fill(size + 1)
    return bytes(content.peek(size)), not more


def refuse_carriage_returns(name: str, head: bytes) -> None:
    """Raises if the lines end as on the classic Mac, which would make the whole file one row."""
    if b"\r" in head.rstrip() and b"\n" not in head.rstrip():
        raise ShardError(f"{name} has lines that end in carriage returns alone. Save it with newlines")
