"""The errors that all formats share, worded once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from streamload.data.columns import Column, Indices
from streamload.errors import FieldError, ShardError, StreamloadError
from streamload.formats.reader import Limits, ReadOptions, Rows
from streamload.storage.file import Bytes

NOT_DECODABLE: tuple[type[Exception], ...] = (
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    OSError,
    EOFError,
    RecursionError,
)
"""What parsers raise for bytes that are not what they should be."""


class LimitError(ValueError):
    """A sample is past a limit. Whoever knows the shard and the row turns this into a `ShardError`."""


def damaged(name: str, cause: object) -> ShardError:
    return ShardError(f"{name} is damaged or cut short: {cause}")


def refuse_pointer(name: str, head: Bytes) -> None:
    """Raises if the file is a Git LFS pointer in place of the data."""
    if head[:23] == b"version https://git-lfs":
        raise ShardError(f"{name} is a Git LFS pointer and holds no data; fetch it with `git lfs pull`")


def too_large(limits: Limits) -> LimitError:
    return LimitError(f"it is larger than {limits.sample:,} bytes; allow more with limits=Limits(sample=...)")


def too_deep(limits: Limits) -> LimitError:
    return LimitError(f"it is nested more than {limits.nesting} deep; allow more with limits=Limits(nesting=...)")


def check_size(name: str, what: str, size: int, limits: Limits) -> None:
    if size > int(limits.sample):
        raise ShardError(f"{name}, {what}: {too_large(limits)}")


def check_nesting(value: object, limits: Limits) -> None:
    level = [value]
    for _ in range(limits.nesting + 1):
        containers = [each for each in level if isinstance(each, list | dict)]
        if not containers:
            return
        level = [member for each in containers for member in (each.values() if isinstance(each, dict) else each)]
    raise too_deep(limits)


def select(name: str, available: Sequence[str], options: ReadOptions) -> list[str]:
    """The columns to read from a shard that has a schema."""
    if not available:  # as an empty table is often saved
        return []
    for column in options.columns or ():
        if column not in available:
            raise FieldError(f"{name} has no column {column!r}; it has {', '.join(map(repr, available))}")
    return list(dict.fromkeys(available if options.columns is None else options.columns))


class BadSamples:
    """Raises for a sample that cannot be decoded, or collects it where the user asked to skip."""

    def __init__(self, name: str, options: ReadOptions) -> None:
        self._name, self._skip = name, options.skip
        self.messages: dict[int, str] = {}
        """By the sample's place in its chunk."""

    def report(self, row: int, where: str, cause: object) -> None:
        """Raises for a bad sample, or notes it for skipping. `where` names it in the message."""
        message = f"{self._name}, {where}: {cause}"
        if not self._skip:
            raise ShardError(message) from None
        self.messages.setdefault(row, message)

    def without(self, columns: dict[str, Column], numbers: Indices) -> Rows:
        """The rows of these columns that were not reported."""
        if not self.messages:
            return Rows(columns, numbers)
        kept = np.delete(np.arange(len(numbers)), list(self.messages))
        skipped = [self.messages[row] for row in sorted(self.messages)]
        return Rows({name: column.take(kept) for name, column in columns.items()}, numbers[kept], skipped)


@contextmanager
def as_damage(name: str, *kinds: type[Exception]) -> Iterator[None]:
    """Names the shard in a parser's error. The loader's own errors, such as a store's, pass."""
    caught = NOT_DECODABLE + kinds
    try:
        yield
    except StreamloadError:
        raise
    except LimitError as error:
        raise ShardError(f"{name}: {error}") from None
    except caught as error:
        if "Integers with more than 64 bits" in str(error):
            advice = "If they are Polars' Int128, cast them to Int64 or Decimal and save the file again"
            raise ShardError(f"{name} has integers of more than 64 bits, which pyarrow cannot read. {advice}") from None
        raise damaged(name, str(error).strip() or type(error).__name__) from error
