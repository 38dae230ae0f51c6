"""Decodes JSON objects, one on each line."""

import json
import re
from itertools import chain
from typing import Any

import numpy as np

from streamload.data.columns import MISSING, Array, Column, Indices, Objects
from streamload.formats.damage import BadSamples, check_nesting, too_large
from streamload.formats.json_values import loads, parse_exactly
from streamload.formats.jsonl.columns import parse_regular
from streamload.formats.jsonl.integers import parse_integers
from streamload.formats.lines.split import Lines
from streamload.formats.lines.syntax import Syntax, Where
from streamload.formats.reader import Rows

_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


class JsonLines(Syntax):
    """Each line that is not blank is an object."""

    row_name = "line"

    def decode(self, lines: Lines, numbers: Indices, where: Where) -> Rows:
        oversized = lines.stops - lines.starts > int(self.options.limits.sample)
        if not oversized.any() and (columns := self._regular(lines)):
            return Rows(columns, numbers)
        bad = BadSamples(self.name, self.options)
        return bad.without(self._columns(self._samples(lines, oversized, bad, where)), numbers)

    def _regular(self, lines: Lines) -> dict[str, Column] | None:
        """The columns from one of the parsers that take many lines at once, or None if both decline."""
        asked = self.options.columns
        if self.options.limits.nesting > 1 and (columns := parse_integers(lines.text, lines.starts, lines.stops)):
            return columns if asked is None else {name: columns[name] for name in asked if name in columns}
        return parse_regular(lines.text, lines.starts, lines.stops, self.options)

    def _samples(self, lines: Lines, oversized: Array, bad: BadSamples, where: Where) -> list[dict[str, Any]]:
        """Parses the lines one by one. A bad line is reported, and gives an empty sample."""
        text, limits = lines.text.data, self.options.limits
        unusual = oversized | _unusual(lines, limits.nesting)
        samples: list[dict[str, Any]] = []
        for start, stop, careful in zip(lines.starts.tolist(), lines.stops.tolist(), unusual.tolist(), strict=True):
            try:
                sample = None if careful else loads(text[start:stop])
            except ValueError:
                sample = None
            if type(sample) is not dict:
                try:
                    sample = self._sample(text[start:stop])
                except ValueError as error:
                    bad.report(len(samples), where(len(samples)), f"{error}{_advice(text[start:stop])}")
                    sample = {}
            samples.append(sample)
        return samples

    def _sample(self, line: memoryview) -> dict[str, Any]:
        """The slow way, which says what is wrong with a line, and minds only the fields asked for."""
        limits, columns = self.options.limits, self.options.columns
        if len(line) > int(limits.sample):
            raise too_large(limits)
        sample = parse_exactly(str(line, "utf-8-sig", "surrogateescape"), limits)
        if not isinstance(sample, dict):
            raise ValueError(f"each {self.row_name} must be a JSON object, not {json.dumps(sample)[:40]}")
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
        names = present if self.options.columns is None else filter(present.__contains__, self.options.columns)
        return {name: Objects([sample.get(name, MISSING) for sample in samples]) for name in names}


def _advice(line: memoryview) -> str:
    """A hint to add to a line's error, where the file seems to be another kind of JSON."""
    start = bytes(line[: 1 << 16]).strip()
    if start.startswith(b"[{"):
        return ". If each line is an array, write an object on each line, as `jq -c '.[]'` does"
    return ". Its lines seem to end in carriage returns alone; they need newlines" if b"}\r{" in start else ""


def _unusual(lines: Lines, nesting: int) -> Array:
    """Which lines may be nested too deeply."""
    text = lines.text
    openers = np.flatnonzero(text | 0x20 == ord("{"))  # "[" differs in this bit alone
    unusual: Array = np.diff(np.searchsorted(openers, np.append(lines.starts, len(text)))) > nesting
    return unusual
