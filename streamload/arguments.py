"""Checks of the arguments that users pass, made at construction."""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def integer(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return int(value)


def optional_integer(name: str, value: object, minimum: int = 1) -> int | None:
    return None if value is None else integer(name, value, minimum)


def number(name: str, value: object, *, allow_zero: bool = False) -> float:
    """Checks that the value is a finite number above zero, or zero too with `allow_zero`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    result = float(value)
    if not math.isfinite(result) or result < 0 or (result == 0 and not allow_zero):
        raise ValueError(f"{name} must be finite and {'not negative' if allow_zero else 'above zero'}, not {value}")
    return result


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def choice(name: str, value: object, *options: str) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return value


def byte_size(name: str, value: object) -> int:
    """Bytes from an integer, or from a string such as "512MB" or "1.5 GiB"."""
    if not isinstance(value, str):
        return integer(name, value)
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmgt]i?)?b?\s*", value.lower())
    if not match:
        raise ValueError(f"{name} must be a number of bytes or a size such as '512MB', not {value!r}")
    return integer(name, round(float(match[1]) * _UNITS[match[2] or ""]))


def fields(name: str, value: str | int | Sequence[str | int]) -> tuple[str | int, ...]:
    """Checks one field's name or a list of them, and gives them as a tuple."""
    names = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(each, str | int) and not isinstance(each, bool) for each in names):
        raise TypeError(f"{name} must be a field or a list of fields, not {value!r}")
    if not names or len(set(names)) < len(names):
        raise ValueError(f"{name} must name at least one field, and each only once, not {value!r}")
    return names


def paths(value: Any) -> list[str]:
    """A path or a URL, or several, as a list."""
    single = isinstance(value, str | bytes | os.PathLike | Mapping) or not isinstance(value, Iterable)
    listed = [value] if single else list(value)
    for path in listed:
        if not isinstance(path, str | os.PathLike):
            # The text of an object, such as a parsed URL, may hold a password or a signature.
            what = path if isinstance(path, int | float | None) else type(path).__name__
            raise TypeError(f"paths must be a path, a URL or a list of them, not {what}")
    if not listed:
        raise ValueError("paths is empty")
    return [os.fspath(path) for path in listed]
