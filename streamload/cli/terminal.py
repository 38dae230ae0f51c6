"""Everything that the commands print. Text from a shard never reaches the terminal as markup or control codes."""

import json
import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from streamload.errors import FieldError, NotFoundError, StreamloadError, printable
from streamload.stats import log

FAILED, MISTAKEN, INTERRUPTED = 1, 2, 130


def say(line: object = "", *, err: bool = False) -> None:
    click.echo(printable(line), err=err)


def print_json(report: dict[str, Any]) -> None:
    click.echo(json.dumps(report, indent=2, allow_nan=False))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, right: Sequence[int] = ()) -> None:
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(Text(printable(heading)), justify="right" if index in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console().print(table)


def counted(count: int, noun: str) -> str:
    """A number with its noun, such as "1 row" or "1,024 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class _Warnings(logging.Handler):
    """Prints the package's log records on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), err=True)


def _with_flags(message: str) -> str:
    """A message's advice on the arguments of `read`, in the words of the command line."""
    message = re.sub(r'(?<= )split=(?:"(\w+)"|(?=[ ,.]|$))', lambda found: f"--split {found[1] or ''}".strip(), message)
    message = re.sub(r"\b(resume|overwrite)=True", r"--\1", message).replace("overwrite=False", "--append")
    if " csv=" in message:
        message += " (here --csv, as in names=a,b or types=a:str or quote=null)"
    return message


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    """Turns what can go wrong in a command into a line and an exit code."""
    handler = _Warnings(logging.WARNING)
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}", err=True)
            yield
    except KeyboardInterrupt:
        say("Interrupted", err=True)
        raise SystemExit(INTERRUPTED) from None
    except BrokenPipeError:  # click ends quietly on this
        raise
    except (StreamloadError, ValueError, TypeError, OSError, ImportError) as error:
        say(f"Error: {_with_flags(str(error))}", err=True)
        if as_json:
            print_json({"error": printable(error)})
        mistaken = isinstance(error, NotFoundError | FieldError | ValueError | TypeError)
        raise SystemExit(MISTAKEN if mistaken else FAILED) from None
    finally:
        log.removeHandler(handler)
