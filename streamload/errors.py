"""The errors that streamload raises about data, stores, states and ranks, and what makes any text safe to show."""

import logging
import re
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager

# A Path makes one slash of a URL's two. Azure's `container@account` is no login, and a password may hold a slash.
_LOGIN = re.compile(r"(https?:/+)[^/?\s]*@|(\w://)[^/:\s]*:(?:[^/\s]*|(?!\d*/)\S{0,256})@", re.IGNORECASE)
_QUERY = re.compile(r"(https?:/[^?\n]{1,2048}|\w://[^?\s]{1,2048}(?=\?\S*=))\?\S*[^\s'\")\],:;]", re.IGNORECASE)


def without_secrets(text: str) -> str:
    """The text without the login and the query of any URL in it."""
    return _QUERY.sub(r"\1", _LOGIN.sub(r"\1\2", text)) if ":/" in text else text


def printable(value: object) -> str:
    """The value as text for a terminal or a log: without the secrets of URLs, and with control characters escaped."""
    text = without_secrets(str(value))
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def brief(value: object, most: int = 80) -> str:
    """The start of a value's `repr`. Secrets go first, since the start of a URL may not show where its login ends."""
    return printable(repr(value)[: 1 << 14])[:most]


@contextmanager
def printable_errors() -> Iterator[None]:
    """Makes Python's own kinds of error printable too, around code whose messages quote paths or data."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if type(error) in (ValueError, TypeError):
            error.args = tuple(printable(each) if isinstance(each, str) else each for each in error.args)
        raise


def _printable_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


logging.getLogger("streamload").addFilter(_printable_record)


class StreamloadError(Exception):
    """The base of every error that is not a wrong argument or a user's own exception."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(printable(each) if isinstance(each, str) else each for each in args))


class ShardError(StreamloadError):
    """A shard is damaged, cut short or past a limit. `on_error="skip"` passes over these."""


class FieldError(StreamloadError):
    """A field is unknown, or its values do not fit the batch they are meant for."""


class StorageError(StreamloadError):
    """A store refused a request, kept failing, or changed an object while it was read."""


class NotFoundError(StorageError, FileNotFoundError):
    """No shard has this name, or none matches this pattern."""


class DeniedError(StorageError):
    """The store answered 401 or 403."""


class StateError(StreamloadError, ValueError):
    """A state cannot be taken from this loader, or does not belong to it."""


class ReplayError(StateError):
    """The pool that a saved position stands in came out differently when it was read again."""

    def __str__(self) -> str:
        return super().__str__() or (
            "the state's pool cannot be made again: the data has changed, or a function, an order= or a sampler is "
            "not repeatable, so going on would lose or repeat samples. Draw random numbers in map(random=True). If you "
            "set a sampler's epoch, set the same again. If the change is meant, load the state with strict=False. Or "
            "give up the rest of this epoch with "
            "loader.set_epoch(loader.epoch + 1)"
        )


class RankError(StreamloadError):
    """The ranks cannot be kept in step."""


class WorkerError(StreamloadError, BrokenExecutor):
    """A worker process died, or an executor is broken or shut down."""


class LoaderTimeoutError(StreamloadError, TimeoutError):
    """No batch came within the loader's `timeout`."""
