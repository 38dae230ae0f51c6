"""JSON Lines: an object on each line."""

import codecs
import json
import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import orjson

from streamload.data.columns import MISSING, Array, Column, Indices, Objects
from streamload.errors import ShardError
from streamload.formats.compression import may_be_compressed, named_codec
from streamload.formats.content import Content, whole_stream
from streamload.formats.damage import BadSamples, check_nesting, too_large
from streamload.formats.json_values import LONG_INTEGER, parse_exactly
from streamload.formats.jsonl.columns import parse_regular
from streamload.formats.jsonl.integers import parse_integers
from streamload.formats.jsonl.lines import Lines, split_lines
from streamload.formats.jsonl.stretches import Stretches
from streamload.formats.reader import Chunk, FormatReader, ReadOptions, Rows, Shard
from streamload.storage.file import File

_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_MOST_COUNTED_FOR_A_MESSAGE = 256_000_000
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


class JsonlReader(FormatReader):
    """Reads a JSON Lines file, compressed or not, as one unit."""

    tag = "jsonl"

    def __init__(self, shard: Shard, file: File, sidecars: Sequence[File], options: ReadOptions) -> None:
        # Parsing takes many times the text's size, and many shards are open at once.
        options = replace(options, block_bytes=min(options.block_bytes, options.rules.largest_json_block))
        self._name, self._options = file.name, options
        self._stretches = self._cut_up(file) if options.split_lines and not named_codec(file.name) else None
        self.units = self._stretches.units if self._stretches else [whole_stream(file, options)]

    def _cut_up(self, file: File) -> Stretches | None:
        """The stretches of a file that is large enough, and is plain UTF-8 text."""
        if file.size < 2 * self._options.block_bytes:
            return None
        if may_be_compressed(head := bytes(file.read(0, 32))) or head.startswith(_WIDE_MARKS):
            return None
        first = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        return Stretches(file, first, self._options.block_bytes, self._options.limits)

    def row_at(self, offset: int, file: File) -> int | None:
        return self._stretches.row_at(offset, file) if self._stretches else None

    def chunks(self, unit: int, file: File) -> Generator[Chunk, None, None]:
        if self._stretches:
            yield Chunk(1.0, partial(self._decode_stretch, self._stretches, unit, file))
            return
        line, row, share = 1, 0, 0.0
        with Content(file, self._options) as content:
            content.fill(4)
            if bytes(content.peek(4)).startswith(_WIDE_MARKS):
                raise ShardError(f"{self._name} is UTF-16 or UTF-32 text, and JSON Lines are UTF-8. Save it as UTF-8")
            if bytes(content.peek(3)) == codecs.BOM_UTF8:
                content.take(3)
            while share < 1:
                lines, count = split_lines(content.take(self._whole_lines(content, line)), line)
                share = content.share()
                yield Chunk(share, partial(self._decode, lines, np.arange(row, row + len(lines.starts))))
                line, row = line + count, row + len(lines.starts)

    def _whole_lines(self, content: Content, line: int) -> int:
        """How many bytes the next chunk has."""
        size, limits = self._options.block_bytes, self._options.limits
        if not content.fill(size + 1):
            return len(content)
        stop = content.buffer.rfind(b"\n", content.start, content.start + size)
        if stop < 0 and (stop := content.buffer.find(b"\n", content.start + size)) < 0:
            if not content.fill_past(b"\n", int(limits.sample)):
                raise ShardError(f"{self._name}, line {line}: {too_large(limits)}")
            stop = content.buffer.find(b"\n", content.start + size)
        return len(content) if stop < 0 else stop + 1 - content.start

    def _decode_stretch(self, stretches: Stretches, unit: int, file: File) -> Rows:
        start, lines, _ = stretches.lines(unit, file, 0)
        numbers = ~(start + lines.starts)
        if self._options.number_lines:
            numbers = stretches.before(unit, file)[1] + np.arange(len(numbers))

        def where(row: int) -> str:
            if start > _MOST_COUNTED_FOR_A_MESSAGE:
                return f"the line at byte {start + lines.starts[row]:,}"
            return f"line {stretches.before(unit, file)[0] + lines.numbers[row]}"

        return self._decode(lines, numbers, where)

    def _decode(self, lines: Lines, numbers: Indices, where: Callable[[int], str] | None = None) -> Rows:
        """`where` names the line of a row, if the lines' own numbers do not."""
        if not len(numbers):
            return Rows({}, numbers)
        oversized = lines.stops - lines.starts > int(self._options.limits.sample)
        if not oversized.any() and (columns := self._regular(lines)):
            return Rows(columns, numbers)
        bad = BadSamples(self._name, self._options)
        return bad.without(self._columns(self._samples(lines, oversized, bad, where)), numbers)

    def _regular(self, lines: Lines) -> dict[str, Column] | None:
        """The columns from one of the parsers that take many lines at once, or None if both decline."""
        asked = self._options.columns
        if self._options.limits.nesting > 1 and (columns := parse_integers(lines.text, lines.starts, lines.stops)):
            return columns if asked is None else {name: columns[name] for name in asked if name in columns}
        return parse_regular(lines.text, lines.starts, lines.stops, self._options)

    def _samples(
        self, lines: Lines, oversized: Array, bad: BadSamples, where: Callable[[int], str] | None
    ) -> list[dict[str, Any]]:
        """Parses the lines one by one. A bad line is reported, and gives an empty sample."""
        text, limits = lines.text.data, self._options.limits
        unusual = oversized | _unusual(lines, limits.nesting)
        samples: list[dict[str, Any]] = []
        for start, stop, careful in zip(lines.starts.tolist(), lines.stops.tolist(), unusual.tolist(), strict=True):
            try:
                sample = None if careful else orjson.loads(text[start:stop])
            except orjson.JSONDecodeError:
                sample = None
            if type(sample) is not dict:
                try:
                    sample = self._sample(text[start:stop])
                except ValueError as error:
                    line = where(len(samples)) if where else f"line {lines.numbers[len(samples)]}"
                    bad.report(len(samples), line, f"{error}{_advice(text[start:stop])}")
                    sample = {}
            samples.append(sample)
        return samples

    def _sample(self, line: memoryview) -> dict[str, Any]:
        """The slow way, which says what is wrong with a line, and minds only the fields asked for."""
        limits, columns = self._options.limits, self._options.columns
        if len(line) > int(limits.sample):
            raise too_large(limits)
        sample = parse_exactly(str(line, "utf-8-sig", "surrogateescape"), limits)
        if not isinstance(sample, dict):
            raise ValueError(f"each line must be a JSON object, not {json.dumps(sample)[:40]}")
        if columns is not None:
            sample = {name: sample[name] for name in columns if name in sample}
        check_nesting(sample, limits)
        try:
            str(line, "utf-8")
        except UnicodeDecodeError as error:
            if _ESCAPED_BYTE.search(json.dumps(sample, ensure_ascii=False)):
                raise ValueError(f"it is not UTF-8 text (byte {error.start + 1})") from None
        return sample

    def _columns(self, samples: list[dict[str, Any]]) -> dict[str, Column]:
        present = dict.fromkeys(chain.from_iterable(samples))
        names = present if self._options.columns is None else filter(present.__contains__, self._options.columns)
        return {name: Objects([sample.get(name, MISSING) for sample in samples]) for name in names}


def _advice(line: memoryview) -> str:
    """A hint to add to a line's error, where the file seems to be another kind of JSON."""
    start = bytes(line[: 1 << 16]).strip()
    if start in (b"[", b"{") or start.startswith(b"[{"):
        return ". If the file is one JSON document, write an object on each line, as `jq -c '.[]'` does"
    return ". Its lines seem to end in carriage returns alone; they need newlines" if b"}\r{" in start else ""


def _unusual(lines: Lines, nesting: int) -> Array:
    """Which lines may be nested too deeply, or hold an integer that orjson would round."""
    text = lines.text
    openers = np.flatnonzero(text | 0x20 == ord("{"))  # "[" differs in this bit alone
    unusual: Array = np.diff(np.searchsorted(openers, np.append(lines.starts, len(text)))) > nesting
    digits, run = text - ord("0") < 10, 1
    while run < LONG_INTEGER:
        more = min(run, LONG_INTEGER - run)
        digits, run = digits[:-more] & digits[more:], run + more
    runs = np.flatnonzero(digits)
    before = text[runs - 1]
    runs = runs[(before != ord(".")) & (before - ord("0") >= 10)]
    unusual[np.searchsorted(lines.starts, runs, side="right") - 1] = True
    return unusual
