"""Learns a file's separator, quoting and column names from its start."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from streamload.errors import ShardError
from streamload.formats.delimited.cells import Kind, is_number
from streamload.formats.delimited.dialect import Dialect, Quoting
from streamload.formats.delimited.options import CsvOptions
from streamload.formats.lines.split import Lines

_SEPARATORS = (b",", b"\t", b";", b"|")
_DECLARATION = re.compile(rb'"?sep=([^"\r\n\x80-\xff])"?\r?\n', re.IGNORECASE)
"""The line by which a file tells Excel its separator."""
_ROWS_COMPARED = 32
_YEAR = re.compile(r"(1[89]|2[01])\d\d")


@dataclass(frozen=True)
class Header:
    """What a file has before its rows."""

    dialect: Dialect
    names: list[str]
    size: int
    """Its bytes, with all that comes before it."""


def read_header(name: str, head: bytes, final: bool, usual: bytes, given: CsvOptions) -> Header:
    """The header at the start of a file, which is all of it if `final`. `usual` is its format's separator."""
    declared = _DECLARATION.match(head)
    skipped = declared.end() if declared else 0
    head = head[skipped:]
    if final and not head.strip():
        return Header(Dialect(usual), [], skipped + len(head))
    dialect = Dialect(usual, Quoting.LITERAL if given.quote is None else Quoting.QUOTED)
    if isinstance(given.quote, str):
        dialect = replace(dialect, quote=given.quote.encode())
    if given.separator:
        dialect = replace(dialect, separator=given.separator.encode())
    else:
        dialect = replace(dialect, separator=declared[1] if declared else _separator(head, final, dialect))
    if dialect.separator == b"\t" and given.quote is ...:
        dialect = _tab_dialect(head if final else head[: head.rfind(b"\n") + 1], final)
    dialect = dialect.with_escapes_of(head, final=final)
    if given.names:
        return Header(dialect, list(given.names), skipped)
    lines, _ = dialect.split(head, 1, final=final)
    try:
        if not len(lines.starts):
            raise ValueError(f"it does not end within {len(head):,} bytes")
        names = [cell.decode().strip() for cell in dialect.cells(head[lines.starts[0] : lines.stops[0]])]
    except UnicodeDecodeError:
        raise ShardError(f"{name} is not UTF-8 text. Save it as UTF-8, or unpack it if it is a zip file") from None
    except ValueError as error:
        raise ShardError(f"{name}, its header: {error}") from None
    _refuse_title(name, names, _first_rows(dialect, lines)[1:])
    return Header(dialect, _distinct(names), skipped + min(len(head), lines.stops.item(0) + 1))


def _first_rows(dialect: Dialect, lines: Lines) -> list[list[bytes]]:
    """The cells of the first few rows that are sound."""
    rows = []
    for start, stop in zip(lines.starts[:_ROWS_COMPARED], lines.stops, strict=False):
        with suppress(ValueError):
            rows.append(dialect.cells(lines.text[start:stop].tobytes()))
    return rows


def _separator(head: bytes, final: bool, default: Dialect) -> bytes:
    """The separator under which the most rows are as wide as the header. The usual one wins a tie."""
    usual = default.separator
    (first, _, body), scores = head.lstrip(b" \r\n").partition(b"\n"), {usual: 0}
    for separator in filter(first.__contains__, _SEPARATORS):
        dialect = replace(default, separator=separator)
        widths = list(map(len, _first_rows(dialect, dialect.split(head, 1, final=final)[0])))
        scores[separator] = widths.count(widths[0]) if widths and widths[0] > 1 else 0
    if not any(scores.values()):
        # The first line is a title or the name of the only column. Below a title, there is a table.
        for separator in _SEPARATORS:
            dialect = replace(default, separator=separator)
            rows = _first_rows(dialect, dialect.split(body, 1, final=final)[0])
            if len(rows) > 2 and len(rows[0]) > 1 and len(set(map(len, rows))) == 1 and _is_headed(rows, first):
                return separator
    return usual if usual == b"\t" and usual in first else max(scores, key=scores.__getitem__)


def _is_headed(rows: list[list[bytes]], above: bytes) -> bool:
    """Whether these rows are a table of their own: they have a sentence above them, or a name above a number."""
    names, cells = ([cell.decode(errors="replace") for cell in row] for row in rows[:2])
    return b" " in above.strip() or (any(map(is_number, cells)) and not any(map(is_number, names)))


def _tab_dialect(head: bytes, final: bool) -> Dialect:
    """Some writers of TSV quote cells as in CSV, and others never do, and write a text's own quotes as they are."""
    quoted, lines = Dialect(b"\t"), [line for line in head.split(b"\n") if line.strip(b" \r")]
    if not lines or lines[0].startswith(b'"') or b'\t"' in lines[0]:
        return quoted
    cells, settled = quoted.quoted_texts(head, final=final)
    inside = b"".join(cells)
    stray = head.count(b'"', 0, settled) > inside.count(b'"')
    joins = b"\t" in inside or b"\n" in inside
    tabs = lines[0].count(b"\t")
    if (stray or (joins and tabs)) and all(line.count(b"\t") == tabs for line in lines):
        return Dialect(b"\t", Quoting.LITERAL)
    if not stray and (joins or b'""' in head or b'\\"' in inside):
        return quoted
    return Dialect(b"\t", Quoting.UNKNOWN, tabs + 1)


def _refuse_title(name: str, names: list[str], rows: list[list[bytes]]) -> None:
    """Raises if the first line is not the header of the rows below it."""
    widths = list(map(len, rows))
    advice = "If that line is a title or a comment, remove it: the first line must name the columns"
    if len(rows) > 1:
        usual = Counter(widths).most_common(1)[0][0]
        if usual != len(names) and len(names) not in widths[widths.index(usual) :]:
            raise ShardError(f"{name} has {usual} cells in its rows and {len(names)} in its first line. {advice}")
    below = next((row for row in rows if any(row)), [])
    # A spreadsheet fills the row of a title, or of headings for groups of columns, up with empty cells.
    sparse = len(names) > 1 and (not any(names[1:]) or (names[0] and 2 * names.count("") > len(names)))
    if sparse and below and all(below[1:]):
        raise ShardError(f"{name} names only {len(names) - names.count('')} of its {len(names)} columns. {advice}")


def refuse_missing_header(name: str, kinds: Mapping[str, Kind]) -> None:
    """Raises if each column of numbers has a number for a name, since that line is then a sample."""
    names = [each for each, kind in kinds.items() if kind in (Kind.INTEGER, Kind.FLOAT)]
    if not names or not all(map(is_number, names)) or all(map(_YEAR.fullmatch, names)):
        return
    counted = [each for each in kinds if is_number(each)]  # pandas names columns 0, 1, 2 by default.
    if counted != list(map(str, range(len(counted)))) or len(counted) == 1 < len(kinds):
        raise ShardError(
            f"{name} seems to have no header: its first line has the number {names[0]} above a column of numbers. "
            "Add a line that names the columns"
        )


def _distinct(names: list[str]) -> list[str]:
    """Names the columns that have no name, or that of an earlier one, as pandas does."""
    taken, seen = set(names), Counter[str]()
    distinct = []
    for place, name in enumerate(names):
        new = name = name or f"Unnamed: {place}"
        while seen[name] and new in taken:
            new = f"{name}.{seen[name]}"
            seen[name] += 1
        seen[name] = seen[name] or 1
        taken.add(new)
        distinct.append(new)
    return distinct
