"""Reads what `by=` names from a block: a length or a group for each row."""

from collections.abc import Callable, Sequence, Sized
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from streamload.data.block import Block, Describe, Key
from streamload.data.columns import MISSING, Array, Column, Fixed, Indices, Objects, Ragged
from streamload.errors import FieldError

By: TypeAlias = Key | Callable[[Any], Any]
"""A field, a dotted path into one, or a function of the sample."""


def check_by(by: object) -> By:
    if callable(by) or (isinstance(by, str | int) and not isinstance(by, bool)):
        return by
    raise TypeError(f"by must be a field, a dotted path or a function of the sample, not {by!r}")


def _values(block: Block, by: By, describe: Describe) -> Column:
    if not callable(by):
        return block.column(by, describe)
    values = []
    for index, sample in enumerate(block.to_samples()):
        try:
            values.append(by(sample))
        except Exception as error:
            error.add_note(f"in the function given as by=, on {describe(block.origin[index])}")
            raise
    return Objects(values)


def _length(value: Any) -> Any:
    if getattr(value, "ndim", None) == 0:
        return value.item()
    return len(value) if isinstance(value, Sized) else value


def lengths(block: Block, by: By, describe: Describe) -> Array:
    """Each row's length: that of its sequence, or the value itself where that is a number."""
    if not len(block):
        return np.empty(0, np.int64)
    column = _values(block, by, describe)
    if isinstance(column, Ragged):
        return column.lengths
    if isinstance(column, Fixed) and column.values.ndim > 1:
        return np.full(len(column), column.values.shape[1])
    values: Any = column.values if isinstance(column, Fixed) else [_length(value) for value in column.values]
    if isinstance(column, Objects) and not all(issubclass(kind, Real) for kind in set(map(type, values))):
        bad = [not isinstance(value, Real) for value in values]
    else:
        found = np.asarray(values)
        found = found.astype(np.int64 if found.dtype.kind in "biu" else np.float64)
        if not np.any(bad := ~(np.isfinite(found) & (found >= 0))):
            return found
    row = int(np.argmax(bad))
    value = "missing" if values[row] is MISSING else repr(values[row])
    raise FieldError(f"{_name(by)} gives no length for {describe(block.origin[row])}: it is {value}")


def aligned_lengths(block: Block, fields: Sequence[By], describe: Describe) -> Indices:
    """The lengths that the fields share, row by row."""
    first, *others = (lengths(block, field, describe) for field in fields)
    for field, other in zip(fields[1:], others, strict=True):
        if (other != first).any():
            row = int(np.argmax(other != first))
            raise FieldError(
                f"fields {fields[0]!r} and {field!r} must be equally long, "
                f"but have {first[row]} and {other[row]} steps in {describe(block.origin[row])}"
            )
    return first


def _hashable(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return tuple((key, _hashable(member)) for key, member in sorted(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return value if value == value else None  # Each NaN would be a group of its own.


def groups(block: Block, by: By, describe: Describe) -> tuple[Indices, list[Any]]:
    """A code for each row, and the key that each code stands for."""
    if not len(block):
        return np.empty(0, np.int64), []
    column = _values(block, by, describe)
    if isinstance(column, Fixed) and column.values.ndim == 1:
        keys, codes = np.unique(column.values, return_inverse=True)
        return codes, keys.tolist()
    values = column.tolist()
    if not set(map(type, values)) <= {str, int, bytes}:
        values = [_hashable(value) for value in values]
    known: dict[Any, int] = {}
    codes = np.array([known.setdefault(value, len(known)) for value in values], np.int64)
    if MISSING in known:
        raise FieldError(f"{_name(by)} is missing in {describe(block.origin[values.index(MISSING)])}")
    return codes, list(known)


def _name(by: By) -> str:
    return "the function given as by=" if callable(by) else f"field {by!r}"
