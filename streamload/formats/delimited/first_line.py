"""Notices a first line that is a sample, which taking it for the header would lose.

No file says whether it has a header, so this only ever refuses, and the user settles it with `csv=`.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from streamload.errors import ShardError
from streamload.formats.arrow.buffers import texts
from streamload.formats.delimited.cells import BOOLS, NULLS, Kind, is_number

_ROWS_COMPARED = 10_000
_DIGITS = re.compile(r"[0-9]+")
_YEAR = re.compile(r"(1[89]|2[01])\d\d")
_DATE = re.compile(r"[0-9]+[-/.:][0-9]+[-/.:][0-9].{0,24}")
_PATH = re.compile(r"\w+://.+|\S*[/\\]\S+\.[A-Za-z]\w{1,4}")
_SUFFIX = re.compile(r"(?<=\w)\.[A-Za-z]\w{1,4}$")
_SENTENCE = re.compile(r"""\S \S.*[.!?]["']?$|(\S+ ){4}\S""")
_USUAL_NAMES = frozenset(["id", "label", "path", "text", "sentence", "word", "comment", "review", "premise"])


def refuse_sample(name: str, first: Sequence[str], kinds: Mapping[str, Kind], arrays: Mapping[str, Any]) -> None:
    """Raises if a cell of the first line is like those below it, and no other is plainly a name.

    The columns' kinds and Arrow arrays are under the names that they have if that line is the header.
    """
    cells = dict(zip(arrays, first, strict=True))
    # pandas and R leave the first cell empty above the numbers of the rows.
    indexed = len(first) > 1 and not first[0] and next(iter(kinds.values())) is Kind.INTEGER
    if indexed or any(_is_name(cell, kinds[column], arrays[column]) for column, cell in cells.items()):
        return
    counted = list(filter(is_number, first))  # pandas names columns 0, 1, 2 by default.
    by_pandas = counted == list(map(str, range(len(counted)))) and not len(counted) == 1 < len(first)
    for column, cell in cells.items():
        if cell in NULLS:
            continue
        below = [word for each in texts(arrays[column][:_ROWS_COMPARED]) if (word := str(each).strip()) not in NULLS]
        named_by_pandas = by_pandas and is_number(cell)
        if _recurs(cell, below) or (not named_by_pandas and _is_like(cell, kinds[column], below)):
            raise ShardError(
                f"{name} seems to have no header: its first line has {cell!r:.80}, which looks like a value. "
                'Name the columns with csv={"names": [...]}. If that line does name them, say so by giving one a '
                f'type, as with csv={{"types": {{{column!r}: {(kinds[column].value or str).__name__}}}}}'
            )


def _is_name(cell: str, kind: Kind, array: Any) -> bool:
    """Whether a cell cannot be a value of its column."""
    if cell in NULLS or cell.lower() == "nan":
        return False
    if kind is Kind.TEXT:
        if cell.lower() in _USUAL_NAMES:  # as in `text,spam`, where the other name is one of its column's classes
            return cell not in texts(array[:_ROWS_COMPARED])
        return not _DIGITS.search(cell) and all(_DATE.fullmatch(str(each)) for each in texts(array[:32]))
    return kind is not Kind.EMPTY and not (cell in BOOLS if kind is Kind.BOOL else is_number(cell))


def _recurs(cell: str, below: list[str]) -> bool:
    """Whether it is one of the column's classes. A column of words may hold its own name now and then."""
    counts = Counter(below)
    count, rows = counts[cell], len(below)
    return bool(count) and (20 * count >= rows or 2 * len(counts) <= rows <= 2 * count * len(counts))


def _is_like(cell: str, kind: Kind, below: list[str]) -> bool:
    """Whether it is a number, a bool, a path, a sentence or a code like the cells below it."""
    if _YEAR.fullmatch(cell):  # A table may have a column for each year.
        return bool(below) and all(map(_YEAR.fullmatch, below[:3]))
    if kind is Kind.BOOL or (is_number(cell) and kind is not Kind.TEXT):
        return True
    if _PATH.fullmatch(cell) or ((suffix := _SUFFIX.search(cell)) and any(each.endswith(suffix[0]) for each in below)):
        return True
    if _SENTENCE.search(cell):
        return 2 * sum(bool(_SENTENCE.search(each)) for each in below) > len(below)
    if not _DIGITS.search(cell):
        return False
    equally_long = len(below) > 1 and all(len(each) == len(cell) and _DIGITS.search(each) for each in below)
    is_hash = equally_long and len(cell) >= 8 and " " not in cell
    return is_hash or _form(cell) in map(_form, below)


def _form(cell: str) -> str:
    """The cell up to the end of its first word that has a number, without the numbers' values."""
    return re.sub(r"(0[^\s|;]*).*", r"\1", _DIGITS.sub("0", cell), flags=re.DOTALL)
