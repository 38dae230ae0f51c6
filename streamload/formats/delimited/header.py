"""Learns a file's separator, quoting and column names from its start."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

from streamload.errors import ShardError
from streamload.formats.delimited.cells import is_number
from streamload.formats.delimited.dialect import Dialect, Quoting
from streamload.formats.delimited.options import CsvOptions
from streamload.formats.lines.split import Lines

_SEPARATORS = (b",", b"\t", b";", b"|")
_OFTEN_UNQUOTED = (b"\t", b"|")
_DECLARATION = re.compile(rb'"?sep=([^"\r\n\x80-\xff])"?\r?\n', re.IGNORECASE)
"""The line by which a file tells Excel its separator."""
_ROWS_COMPARED = 32
FOR_NO_HEADER = 'If the file has no header, name its columns with csv={"names": [...]}'


@dataclass(frozen=True)
class Header:
    """What a file has before its rows."""

    dialect: Dialect
    names: list[str]
    size: int
    """Its bytes, with all that comes before it."""
    line: bytes = b""
    """Its text, if the names are from the file."""


def read_header(name: str, head: bytes, final: bool, usual: bytes, given: CsvOptions) -> Header:
    """The header at the start of a file, which is all of it if `final`. `usual` is its format's separator."""
    declared = _DECLARATION.match(head)
    skipped = declared.end() if declared else 0
    head = head[skipped:]
    if final and not head.strip():
        return Header(Dialect(usual), [], skipped + len(head))
    quote = given.quote.encode() if isinstance(given.quote, str) else b'"'
    dialect = Dialect(usual, Quoting.LITERAL if given.quote is None else Quoting.QUOTED, quote=quote)
    told = given.separator.encode() if given.separator else declared and declared[1]
    dialect = replace(dialect, separator=told or _separator(head, final, dialect, given))
    if dialect.separator in _OFTEN_UNQUOTED and given.quote is ...:
        dialect = _quoting(dialect, head if final else head[: head.rfind(b"\n") + 1], final, headed=not given.names)
    dialect = dialect.with_escapes_of(head, final=final)
    lines, _ = dialect.split(head, 1, final=final)
    if given.names:
        if [each.encode() for each in given.names] in _first_rows(dialect, lines)[:1]:
            raise ShardError(f'{name} has a header. Leave "names" out of csv=, which is for files that have none')
        return Header(dialect, list(given.names), skipped)
    try:
        if not len(lines.starts):
            raise ValueError(f"it does not end within {len(head):,} bytes")
        line = head[lines.starts[0] : lines.stops[0]].rstrip(b"\r")
        names = [cell.decode().strip() for cell in dialect.cells(line)]
    except UnicodeDecodeError:
        raise ShardError(f"{name} is not UTF-8 text. Save it as UTF-8, or unpack it if it is a zip file") from None
    except ValueError as error:
        raise ShardError(f"{name}, its header: {error}. {FOR_NO_HEADER}") from None
    _refuse_title(name, names, _first_rows(dialect, lines)[1:])
    return Header(dialect, _distinct(names), skipped + min(len(head), lines.stops.item(0) + 1), line)


def _first_rows(dialect: Dialect, lines: Lines) -> list[list[bytes]]:
    """The cells of the first few rows that are sound."""
    rows = []
    for start, stop in zip(lines.starts[:_ROWS_COMPARED], lines.stops, strict=False):
        with suppress(ValueError):
            rows.append(dialect.cells(lines.text[start:stop].tobytes()))
    return rows


def _separator(head: bytes, final: bool, default: Dialect, given: CsvOptions) -> bytes:
    """The separator under which the most rows are as wide as the header. The usual one wins a tie."""
    usual = default.separator
    (first, _, body), scores = head.lstrip(b" \r\n").partition(b"\n"), {usual: 0}
    for separator in filter(first.__contains__, _SEPARATORS):
        quotings = [default.quoting]
        if separator == b"|" and given.quote is ... and not first.startswith(b'"'):
            quotings.append(Quoting.LITERAL)
        for quoting in quotings:
            dialect = replace(default, separator=separator, quoting=quoting)
            widths = list(map(len, _first_rows(dialect, dialect.split(head, 1, final=final)[0])))
            width = len(given.names) if given.names else widths[0] if widths else 0
            scores[separator] = max(scores.get(separator, 0), widths.count(width) if width > 1 else 0)
    if not any(scores.values()) and not given.names:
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


def _quoting(quoted: Dialect, head: bytes, final: bool, *, headed: bool) -> Dialect:
    """With tabs or bars, some writers quote cells as in CSV. Others never do, and leave a text's quotes as they are."""
    separator, lines = quoted.separator, [line for line in head.split(b"\n") if line.strip(b" \r")]
    cells, settled = quoted.quoted_texts(head, final=final)
    inside, opener = b"".join(cells), re.compile(rb'(?m)(^|%b)"' % re.escape(separator))
    stray = head.count(b'"', 0, settled) > inside.count(b'"') or (separator == b"|" and settled < len(head))
    if not lines or (opener.search(lines[0]) and (headed or not stray)):
        return quoted
    count = lines[0].count(separator)
    even = all(line.count(separator) == count for line in lines)
    literal, unknown = Dialect(separator, Quoting.LITERAL), Dialect(separator, Quoting.UNKNOWN, count + 1)
    if stray and even:
        return unknown if separator == b"|" and not opener.search(head) else literal
    joins = separator in inside or b"\n" in inside
    if joins and count and even:
        return literal
    if separator == b"|":  # Such a file is CSV unless it shows otherwise.
        return quoted
    return quoted if not stray and (joins or b'""' in head or b'\\"' in inside) else unknown


def _refuse_title(name: str, names: list[str], rows: list[list[bytes]]) -> None:
    """Raises if the first line is not the header of the rows below it."""
    widths = list(map(len, rows))
    advice = "If that line is a title or a comment, remove it: the first line must name the columns"
    advice += f'. {FOR_NO_HEADER}. If its rows are cut wrongly, give "separator" or "quote" there'
    if len(rows) > 1:
        usual = Counter(widths).most_common(1)[0][0]
        if usual != len(names) and len(names) not in widths[widths.index(usual) :]:
            raise ShardError(f"{name} has {usual} cells in its rows and {len(names)} in its first line. {advice}")
    below = next((row for row in rows if any(row)), [])
    # A spreadsheet fills the row of a title, or of headings for groups of columns, up with empty cells.
    sparse = len(names) > 1 and (not any(names[1:]) or (names[0] and 2 * names.count("") > len(names)))
    if sparse and below and all(below[1:]):
        raise ShardError(f"{name} names only {len(names) - names.count('')} of its {len(names)} columns. {advice}")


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
