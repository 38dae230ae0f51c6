"""Cuts a JSON array into its elements without parsing them, and passes those on as lines."""

import numpy as np

from streamload.data.columns import Array, Indices
from streamload.formats.content import Content
from streamload.formats.damage import damaged
from streamload.formats.jsonl.objects import JsonLines
from streamload.formats.lines.split import Lines
from streamload.formats.lines.syntax import Where
from streamload.formats.reader import ReadOptions, Rows

_TAIL = 1 << 16
"""So many spaces may follow the array."""


class JsonArray(JsonLines):
    """The text after an array's opening bracket. A row is an element."""

    by_lines = False
    row_name = "element of the array"

    def __init__(self, name: str, options: ReadOptions, first_line: int) -> None:
        super().__init__(name, options)
        self.first_line = first_line

    def take(self, content: Content, line: int) -> tuple[Lines, int]:
        size = self.options.block_bytes
        while True:
            more = content.fill(size + 1)
            commas, end = _separators(np.frombuffer(content.peek(size), np.uint8))
            if end is not None and _ends_at(content, end):
                return _elements(content.take(len(content)), np.append(commas, end), line)
            # A byte stays behind, so that a file which is cut after a comma does not seem to have ended well.
            if len(commas := commas[commas + 1 < len(content)]):
                commas = commas[: max(1, int(np.searchsorted(commas, self.options.block_bytes)))]
                return _elements(content.take(commas.item(-1) + 1), commas, line)
            if end is not None:
                raise damaged(self.name, f"after line {line}, its brackets do not match or more follows its array")
            if not more:
                raise damaged(self.name, f"its array never closes, from the element after line {line} on")
            if size > int(self.options.limits.sample):
                raise self.too_large(line)
            size *= 2

    def decode(self, lines: Lines, numbers: Indices, where: Where) -> Rows:
        lengths = lines.stops - lines.starts
        edges = np.zeros(len(lines.text) + 1, np.int8)
        edges[lines.starts] = 1
        edges[lines.stops + 1] -= 1
        text = lines.text[np.cumsum(edges[:-1], dtype=np.int8).view(np.bool_)]
        stops = np.cumsum(lengths + 1) - 1
        # To JSON a carriage return is the same as a newline: a space outside strings, and an error inside.
        text[text == ord("\n")] = ord("\r")
        text[stops] = ord("\n")
        joined = Lines(text, stops - lengths, stops, lines.numbers)
        return super().decode(joined, numbers, lambda row: f"element {numbers[row]}, on {where(row)}")


def _ends_at(content: Content, end: int) -> bool:
    """Whether the array's closing bracket is at this place, with nothing but spaces after it."""
    return not content.fill(end + _TAIL) and bytes(content.peek(end + _TAIL)[end:]).strip() == b"]"


def _separators(text: Array) -> tuple[Indices, int | None]:
    """The commas between the array's elements, and the bracket that closes it if that is in the text."""
    quotes = text == ord('"')
    if len(slashes := np.flatnonzero(text[:-1] == ord("\\"))):
        # In a run of backslashes, every other one escapes the byte after it.
        run_starts = np.maximum.accumulate(np.where(np.diff(slashes, prepend=-2) > 1, slashes, 0))
        quotes[slashes[(slashes - run_starts) % 2 == 0] + 1] = False
    folded = text | 0x20  # Square brackets differ from braces in this bit alone.
    places = np.flatnonzero(quotes | (folded == ord("{")) | (folded == ord("}")) | (text == ord(",")))
    is_quote = quotes[places]
    places = places[~(np.logical_xor.accumulate(is_quote) | is_quote)]
    marks = folded[places]
    depths = np.cumsum((marks == ord("{")).astype(np.int8) - (marks == ord("}")))
    commas = places[(marks == ord(",")) & (depths == 0)]
    if not len(closers := places[depths < 0]):
        return commas, None
    return commas[commas < closers[0]], closers.item(0)


def _elements(data: memoryview, ends: Indices, line: int) -> tuple[Lines, int]:
    """The elements that stop at these separators, without the spaces around them, and the count of newlines."""
    text = np.frombuffer(data, np.uint8)
    filled = (text != ord(" ")) & (text != ord("\n")) & (text != ord("\r")) & (text != ord("\t"))
    filled[ends] = False
    edges = np.flatnonzero(np.diff(filled, prepend=False, append=False))
    first, last = np.searchsorted(edges, np.append(0, ends[:-1] + 1)), np.searchsorted(edges, ends, side="right") - 1
    there = first < last
    starts, newlines = edges[first[there]], np.flatnonzero(text == ord("\n"))
    return Lines(text, starts, edges[last[there]], line + np.searchsorted(newlines, starts)), len(newlines)
