"""What a user or a data set's card says about its CSV and TSV files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from types import EllipsisType
from typing import Any, Self


@dataclass(frozen=True)
class CsvOptions:
    """The `Shard.info` of a CSV or TSV file. Whatever it leaves open, the start of the file settles."""

    names: Sequence[str] | None = None
    """The columns of a file that has no header."""
    separator: str | None = None
    quote: str | EllipsisType | None = ...
    """With None, quotes are text like any other."""
    types: Mapping[str, type] = field(default_factory=dict, hash=False)
    """`str`, `int`, `float` or `bool`, by column."""

    def __post_init__(self) -> None:
        if (names := self.names) is not None:
            if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
                raise TypeError(f"csv's names must be a list of strings, not {names!r}")
            if not names or len(set(names)) < len(names):
                raise ValueError(f"csv's names must name every column, and each only once, not {names!r}")
            object.__setattr__(self, "names", tuple(names))
        if self.separator is not None:
            _check_character("separator", self.separator)
        if self.quote not in (None, ...):
            _check_character("quote", self.quote)
        if self.separator is not None and self.separator == ('"' if self.quote is ... else self.quote):
            raise ValueError(f"csv's separator and quote must differ, but both are {self.separator!r}")
        if not isinstance(self.types, Mapping) or not all(
            isinstance(name, str) and kind in (str, int, float, bool) for name, kind in self.types.items()
        ):
            raise TypeError(f"csv's types must map column names to str, int, float or bool, not {self.types!r}")
        object.__setattr__(self, "types", dict(self.types))

    def updated(self, given: Mapping[str, Any]) -> Self:
        """These options with `read`'s `csv=` laid over them."""
        keys = [each.name for each in fields(self)]
        if not isinstance(given, Mapping) or given.keys() - keys:
            raise TypeError(f"csv must be a dict with any of the keys {', '.join(map(repr, keys))}, not {given!r}")
        new = replace(self, **given)
        return replace(new, types={**self.types, **new.types})


def _check_character(key: str, value: object) -> None:
    if not isinstance(value, str) or len(value) != 1 or not value.isascii() or value in "\0\r\n\\":
        raise ValueError(f"csv's {key} must be one ASCII character, and no newline or backslash, not {value!r}")
