"""Finds the lines in a piece of text."""

from dataclasses import dataclass

import numpy as np

from streamload.data.columns import Array, Indices


@dataclass(frozen=True, slots=True)
class Lines:
    """The lines of a chunk that are not blank."""

    text: Array
    starts: Indices
    stops: Indices
    numbers: Indices
    """The line numbers in the file, from 1 and with blank lines counted."""


def split_lines(data: memoryview, first: int) -> tuple[Lines, int]:
    """The lines that are not blank, and the count of all."""
    text = np.frombuffer(data, np.uint8)
    stops = np.flatnonzero(text == ord("\n"))
    if len(text) and text[-1] != ord("\n"):
        stops = np.append(stops, len(text))
    starts = np.append(0, stops + 1)[:-1]
    filled = stops - starts > (text[starts] == ord("\r"))
    for line in np.flatnonzero(filled & (text[starts] <= ord(" "))).tolist():
        filled[line] = bool(bytes(data[starts[line] : stops[line]]).strip(b" \t\r"))
    kept = np.flatnonzero(filled)
    return Lines(text, starts[kept], stops[kept], first + kept), len(stops)
