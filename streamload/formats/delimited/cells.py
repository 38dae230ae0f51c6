"""Turns the text of cells into values.

A column's kind is settled by the start of its file. A cell's value then depends on that kind and on its own text,
never on the cells that share its chunk. A cell that does not fit the kind is an error, but for a fraction among
integers.
"""

import math
import re
from enum import Enum
from typing import Any

import pyarrow as pa

from streamload.data.columns import Column, Fixed, Objects
from streamload.formats.arrow.buffers import numbers, texts

# A leading zero or plus sign marks a code, such as 007 or a telephone number.
_INTEGER = re.compile(r"-?(?:0|[1-9][0-9]{0,39})")
_FLOAT = re.compile(r"-?(?:(?:0|[1-9][0-9]{0,39})(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?")
_NOT_FINITE = re.compile(r"-?(?:nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_DECIMAL_COMMA = re.compile(r"-?[0-9][0-9. \u00a0\u202f]*,[0-9]+")
NULLS = frozenset(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", r"\N"])
BOOLS = {spell(str(value)): value for value in (True, False) for spell in (str, str.lower, str.upper)}
_EXACT_IN_A_FLOAT = 1 << 53


class Kind(Enum):
    """What a column holds."""

    TEXT = str
    INTEGER = int
    FLOAT = float
    BOOL = bool
    EMPTY = None
    """It has no value at the start of the file."""


class MisfitError(ValueError):
    """A cell does not fit its column's kind. The arguments are its row and its text."""


_CASTS = {
    Kind.INTEGER: (r"^-?(0|[1-9][0-9]{0,17})$", pa.int64()),
    Kind.FLOAT: (r"^(0|-?[1-9][0-9]{0,14}|-?(0|[1-9][0-9]{0,14})\.[0-9]+([eE][-+]?[0-9]{1,2})?)$", pa.float64()),
}
"""The usual spellings, which pyarrow casts to just the values that `_value` gives."""


def is_number(cell: str) -> bool:
    return _FLOAT.fullmatch(cell.strip(" ")) is not None


def _all_match(cells: Any, pattern: str) -> bool:
    import pyarrow.compute  # It is slow to import, and other formats do without it.

    return bool(numbers(pyarrow.compute.match_substring_regex(cells, pattern)).all())


def _words(cells: Any) -> set[str]:
    return {str(cell).strip(" ") for cell in texts(cells.unique())}


def kind_of(cells: Any) -> Kind:
    """The kind of a column that begins with this Arrow array of strings."""
    for kind, (pattern, _) in _CASTS.items():
        if len(cells) and _all_match(cells, pattern):
            return kind
    words = _words(cells)
    if not (values := words - NULLS):
        return Kind.TEXT if any(words) else Kind.EMPTY
    if values <= BOOLS.keys():
        return Kind.BOOL
    if all(map(_INTEGER.fullmatch, values)):
        return Kind.INTEGER
    finite = [value for value in values if not _NOT_FINITE.fullmatch(value)]
    return Kind.FLOAT if finite and all(map(_FLOAT.fullmatch, finite)) else Kind.TEXT


def decimal_comma(cells: Any) -> str | None:
    """One of the cells, if they are numbers that are written with a comma."""
    others = [word for word in _words(cells) - NULLS if not _INTEGER.fullmatch(word)]
    return min(others) if others and all(map(_DECIMAL_COMMA.fullmatch, others)) else None


def to_column(cells: Any, kind: Kind, *, given: bool) -> Column:
    """The values of an Arrow array of strings. `given`: the user has chosen the kind, so `007` may be a number."""
    if kind is Kind.TEXT:
        return Objects(texts(cells))
    if kind in _CASTS and _all_match(cells, _CASTS[kind][0]):
        return Fixed(numbers(cells.cast(_CASTS[kind][1])), plain=True)
    words = texts(cells)
    values = {}
    for word in dict.fromkeys(words):
        try:
            values[word] = (_given_value if given else _value)(str(word), kind)
        except (ValueError, KeyError):
            raise MisfitError(words.index(word), word) from None
    return Objects(list(map(values.__getitem__, words)))


def _value(cell: str, kind: Kind) -> Any:
    word = cell.strip(" ")
    if not word or (word in NULLS and kind is not Kind.EMPTY):
        return None
    if kind is Kind.BOOL:
        return BOOLS[word]
    if _INTEGER.fullmatch(word):
        return float(word) if kind is Kind.FLOAT and abs(int(word)) <= _EXACT_IN_A_FLOAT else int(word)
    if _FLOAT.fullmatch(word) and math.isfinite(float(word)):
        return float(word)
    if kind is Kind.EMPTY:
        return BOOLS.get(word, cell)
    if _NOT_FINITE.fullmatch(word):
        return float(word)
    raise ValueError(word)


def _given_value(cell: str, kind: Kind) -> Any:
    if (word := cell.strip(" ")) in NULLS:
        return None
    if kind is Kind.BOOL:
        return (BOOLS | {"0": False, "1": True})[word]
    return int(word.removesuffix(".0")) if kind is Kind.INTEGER else float(word)  # pandas writes 3.0 beside a gap.
