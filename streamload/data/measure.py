"""Reads what `by=` names from a block: a length or a group for each row."""

import warnings
from collections.abc import Callable, Mapping, Sequence, Sized
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from streamload.data.block import Block, Describe, Key
from streamload.data.columns import MISSING, Array, Column, Fixed, Indices, Objects, Ragged
from streamload.errors import FieldError

By: TypeAlias = Key | Callable[[Any], Any]
"""A field, a dotted path into one, or a function of the sample."""
_SHAPES_LOOKED_AT, _LONG_AXIS = 16, 64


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


def _length(value: Any, axis: int) -> Any:
    """A value's length along an axis, or the number that it is. If it has neither, the value itself."""
    if getattr(value, "ndim", None) == 0:
        return value.item()
    if isinstance(value, Mapping) or not isinstance(value, Sized):
        return value
    if not axis:
        return len(value)
    shape = _shape(value)
    return shape[axis] if -len(shape) <= axis < len(shape) else value


def _shape(value: Any) -> tuple[int, ...]:
    """The shape of an array, or of nested lists by their first members."""
    if isinstance(value, list | tuple):
        return len(value), *(_shape(value[0]) if value else ())
    return (len(value),) if isinstance(value, str | bytes) else tuple(getattr(value, "shape", ()))


def lengths(block: Block, by: By, describe: Describe, axis: int = 0) -> Array:
    """Each row's length: that of a sequence along an axis, or a number that is itself a length."""
    if not len(block):
        return np.empty(0, np.int64)
    column = _values(block, by, describe)
    found = _lengths(column, block, by, describe, axis)
    if not axis and found[0] == found[-1] and (found == found[0]).all():
        _warn_of_a_longer_axis(column, by)
    return found


def _warn_of_a_longer_axis(column: Column, by: By) -> None:
    """Warns if rows that are all equally long look like `[channels, time]`, so that this length says nothing."""
    some = column.take(np.unique(np.linspace(0, len(column) - 1, _SHAPES_LOOKED_AT).astype(np.int64)))
    values = some.views() if isinstance(some, Ragged) else some.values
    shapes = sorted({_shape(value) for value in values}, reverse=True)
    if len(shapes[0]) > 1 and (len(shapes) > 1 or (shapes[0][0] <= 2 and max(shapes[0][1:]) >= _LONG_AXIS)):
        warnings.warn(
            f"{_name(by)} counts as {shapes[0][0]} long in every row, since its first axis is measured, and its shapes "
            "have a longer one. If that is the length, give BucketSampler(axis=-1), or by= a function",
            stacklevel=1,
        )


def _lengths(column: Column, block: Block, by: By, describe: Describe, axis: int) -> Array:
    if isinstance(column, Ragged) or (isinstance(column, Fixed) and column.values.ndim > 1):
        shape = (0, *column.element_shape) if isinstance(column, Ragged) else column.values.shape[1:]
        if not -len(shape) <= axis < len(shape):
            raise FieldError(
                f"{_name(by)} has no axis {axis} in {describe(block.origin[0])}, but only {len(shape)} axes"
            )
        if isinstance(column, Ragged) and not axis % len(shape):
            return column.lengths
        return np.full(len(column), shape[axis])
    values: Any = column.values if isinstance(column, Fixed) else [_length(value, axis) for value in column.values]
    if isinstance(column, Objects) and not all(issubclass(kind, Real) for kind in set(map(type, values))):
        bad = [not isinstance(value, Real) for value in values]
    else:
        found = np.asarray(values)
        found = found.astype(np.int64 if found.dtype.kind in "biu" else np.float64)
        if not np.any(bad := ~(np.isfinite(found) & (found >= 0))):
            return found
    row = int(np.argmax(bad))
    value = "missing" if values[row] is MISSING else f"{values[row]!r:.80}"
    if isinstance(values[row], Mapping):
        paths = [f"{key}" if callable(by) else f"{by}.{key}" for key in values[row]]
        value = f"a dict; measure one of its members, which are {', '.join(map(repr, paths))}"
    elif isinstance(values[row], Sized):
        value = f"of the shape {_shape(values[row])}, without an axis {axis}"
    raise FieldError(f"{_name(by)} gives no length for {describe(block.origin[row])}: it is {value}")


def aligned_lengths(block: Block, fields: Sequence[By], describe: Describe, axis: int = 0) -> Indices:
    """The lengths that the fields share, row by row."""
    first, *others = (lengths(block, field, describe, axis) for field in fields)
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
