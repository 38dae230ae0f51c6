"""Finds the lines in a piece of text."""

from dataclasses import dataclass

import numpy as np

from streamload.data.columns import Array, Indices
from streamload.storage.file import Bytes


@dataclass(frozen=True, slots=True)
class Lines:
    """The rows of a chunk as text. A row is a line, or several where its format lets it go on."""

    text: Array
    starts: Indices
    stops: Indices
    numbers: Indices
    """The number of each row's first line in the file, from 1 and with blank lines counted."""


def line_ends(text: Array) -> Indices:
    """Where each line stops: at its newline, or at the end of the text."""
    stops = np.flatnonzero(text == ord("\n"))
    return np.append(stops, len(text)) if len(text) and text[-1] != ord("\n") else stops


def without_blanks(lines: Lines, spaces: bytes = b" \t\r") -> Lines:
    """The lines that hold more than these spaces."""
    text, starts, stops = lines.text, lines.starts, lines.stops
    filled = stops - starts > (text[starts] == ord("\r"))
    for line in np.flatnonzero(filled & (text[starts] <= ord(" "))).tolist():
        filled[line] = bool(text[starts[line] : stops[line]].tobytes().strip(spaces))
    return Lines(text, starts[filled], stops[filled], lines.numbers[filled])


def split_lines(data: Bytes, first: int) -> Lines:
    """Every line, blank or not. The first has the number `first`."""
    text = np.frombuffer(data, np.uint8)
    stops = line_ends(text)
    return Lines(text, np.append(0, stops + 1)[:-1], stops, np.arange(first, first + len(stops)))
