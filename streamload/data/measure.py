"""Reads what `by=` names from a block: a length or a group for each row."""

import math
import re
from collections.abc import Callable, Mapping, Sequence, Set, Sized
from itertools import chain
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from streamload.data.block import Block, Describe, Key
from streamload.data.columns import MISSING, Array, Column, Fixed, Indices, Objects, Ragged
from streamload.data.dtypes import as_array
from streamload.errors import FieldError

By: TypeAlias = Key | Callable[[Any], Any]
"""A field, a dotted path into one, or a function of the sample."""
_LOOKED_AT, _LONG_AXIS, _LONGEST_RECORD = 16, 64, 3
_MOST_SPECIAL_TOKENS = 64
_ENOUGH_ROWS = 4
"""Fewer may well be equally long by chance."""
_ID = re.compile(r"(?=.*[\d_])[!-~]{1,200}")
_FILE_NAME = re.compile(
    r".{1,1000}\.(wav|flac|mp3|ogg|opus|m4a|aac|sph|jpe?g|png|webp|tiff?|bmp|gif|mp4|mkv|webm|avi|mov|"
    r"np[yz]|pth?|pkl|h5|safetensors|bin|ark|nii|dcm|txt|json)(\.gz)?([?#:]\S*)?",
    re.IGNORECASE,
)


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
    shape = shape_of(value)
    return shape[axis] if -len(shape) <= axis < len(shape) else value


def shape_of(value: Any) -> tuple[int, ...]:
    """The shape of an array, or of nested lists by their first members."""
    if isinstance(value, list | tuple):
        return len(value), *(shape_of(value[0]) if value else ())
    return (len(value),) if isinstance(value, str | bytes) else tuple(getattr(value, "shape", ()))


def lengths(block: Block, by: By, describe: Describe, axis: int = 0) -> Array:
    """Each row's length: that of a sequence along an axis, or a number that is itself a length."""
    if not len(block):
        return np.empty(0, np.int64)
    column = _values(block, by, describe)
    found = column_lengths(column, block, by, describe, axis)
    constant = found[0] == found[-1] and bool((found == found[0]).all())
    if (constant or isinstance(column, Objects)) and (doubt := _doubt(column, block, by, axis, constant=constant)):
        raise FieldError(f"{_name(by)} gives no length for {describe(block.origin[0])}: {doubt}")
    return found


def _doubt(column: Column, block: Block, by: By, axis: int, *, constant: bool) -> str | None:
    """Why the values cannot have been meant as sequences to measure, going by a few of them."""
    some = column.take(np.arange(0, len(column), -(-len(column) // _LOOKED_AT)))
    values = some.views() if isinstance(some, Ragged) else some.values
    first, always = values[0], constant and len(column) >= _ENOUGH_ROWS
    if all(isinstance(value, str) and _FILE_NAME.fullmatch(value) for value in values):
        return (
            f"{first!r:.80} is a file's name, whose letters say nothing of its content; measure a stored length, or "
            "decode the field and give a sampler sl.duration(field)"
        )
    shapes, numbers = set(map(shape_of, values)), as_array(first)
    shape = max(shapes)
    hides_length = len(shape) > 1 and (len(shapes) > 1 or (shape[axis] <= 2 and max(shape) >= _LONG_AXIS))
    if always and hides_length and numbers is not None:
        return (
            f"along axis {axis}, every row counts as {shape[axis]} long, though one has the shape {shape}; give "
            "BucketSampler the axis that is the length, such as axis=-1, or give by= a function that returns the "
            "number. If each row is a list of sequences, give PackSampler groups=True"
        )
    if not callable(by):
        return None
    if numbers is not None and len(shape) > 1 and len(set(map(len, shapes))) == 1 and not axis:
        others = {size for each in shapes for size in each[1:]}
        if len({each[1:] for each in shapes}) > 1 and max(others) > shape[0]:
            return f"it has shapes such as {shape}, of which a longer axis than the first varies; return one number"
    # Such as `(seconds, letters)`. A short sequence that the sample itself has may well be its tokens.
    is_record = isinstance(first, tuple)
    if shape_of(first) and not isinstance(first, str | bytes) and 0 < len(first) <= _LONGEST_RECORD:
        has_fractions = numbers is not None and numbers.ndim == 1 and numbers.dtype.kind == "f"
        is_record |= has_fractions or (always and not isinstance(first[0], str))
    is_record = is_record and constant and not _holds(block.take(np.arange(1)).to_samples()[0], first)
    if is_record or isinstance(first, bool | np.bool_ | Set):
        return f"it is {first!r:.80}; return one number, such as the seconds or the len() of a sequence"
    return None


def _holds(sample: Any, value: Any) -> bool:
    """Whether a value is equal to the sample, or to one of its members at any depth."""
    if type(sample) is type(value) and np.array_equal(sample, value):
        return True
    members = sample.values() if isinstance(sample, Mapping) else sample if isinstance(sample, tuple) else ()
    return any(_holds(member, value) for member in members)


def column_lengths(column: Column, block: Block, by: By, describe: Describe, axis: int) -> Array:
    """Like `lengths`, for the values of `by`, and without asking whether they were meant to be measured."""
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
        value = f"of the shape {shape_of(values[row])}, without an axis {axis}"
    raise FieldError(f"{_name(by)} gives no length for {describe(block.origin[row])}: it is {value}")


def check_text_stays(before: Block, after: Block, by: Key, describe: Describe) -> None:
    """Raises if a field that was measured as text is something else, of another length, in the same rows `after`."""
    present = after.by_field(describe).columns or {}
    for name in {after.key(by), str(by).partition(".")[0]} & present.keys():
        pairs = zip(before.column(by, describe).tolist(), present[name].tolist(), strict=True)
        for row, (old, new) in enumerate(pairs):
            stays = new is None or new is MISSING or isinstance(new, str | bytes)
            holds_it = name != after.key(by) and isinstance(new, Mapping)
            if isinstance(old, str | bytes) and not stays and not holds_it and len(old) not in shape_of(new):
                raise FieldError(
                    f"field {by!r} of {describe(before.origin[row])} was measured by its {len(old)} letters or bytes, "
                    "and then a late map replaced it; measure a stored length, run the map without late=True, or give "
                    "by= a function that estimates the length"
                )
    _check_is_no_id(before, present, by, describe)


def _check_is_no_id(before: Block, after: Mapping[Key, Column], by: Key, describe: Describe) -> None:
    """Raises if the measured texts look like ids, and late steps have made more of them than a tokeniser would."""
    texts = before.column(by, describe).tolist()
    if len(texts) < 2 or not all(isinstance(text, str) and " " not in text for text in texts):
        return
    if 2 * sum(bool(_ID.fullmatch(text)) for text in texts) <= len(texts):
        return
    stored = before.by_field(describe).columns or {}
    for name, column in after.items():
        values = column.tolist()
        shapes, numbers = list(map(shape_of, values)), as_array(values[0])
        if numbers is None or (name in stored and shapes == list(map(shape_of, stored[name].tolist()))):
            continue
        longest = max(max(shape, default=0) for shape in shapes)
        padded_tokens = len(set(shapes)) == 1 and numbers.dtype.kind != "f"
        if longest > max(map(len, texts)) + _MOST_SPECIAL_TOKENS and not padded_tokens:
            raise FieldError(
                f"field {by!r} of {describe(before.origin[0])} was measured by the letters of {texts[0]!r}, but late "
                f"steps made {name!r} up to {longest} long; measure a stored length, run the map without late=True, "
                "or give by= a function that estimates the length"
            )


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


def sequences(column: Column, block: Block, by: Key, describe: Describe) -> tuple[list[Any], Indices]:
    """The members of a field that is a list of sequences in each row, and how many each row has."""
    groups = column.views() if isinstance(column, Ragged) else column.tolist()
    for row, group in enumerate(groups):
        if not _is_sequence(group) or not all(map(_is_sequence, group)):
            value = "missing" if group is MISSING else f"{group!r:.60}"
            raise FieldError(
                f"with groups=True, field {by!r} must be a list of sequences, but in {describe(block.origin[row])} it "
                f"is {value}"
            )
    return list(chain.from_iterable(groups)), np.fromiter(map(len, groups), np.int64, len(groups))


def total(block: Block, by: By, describe: Describe) -> float:
    """The sum of the rows' lengths, where a list of sequences is as long as those together.

    For frames of one width, that is in proportion to their number.
    """
    if not len(block):
        return 0
    column = _values(block, by, describe)
    if isinstance(column, Objects) and any(len(shape_of(value)) > 1 for value in column.values):
        return sum(len(member) if _is_sequence(member) else 1 for value in column.values for member in value)
    if isinstance(column, Objects) or (isinstance(column, Fixed) and column.values.ndim == 1):
        return float(lengths(block, by, describe).sum())
    spans = column.ragged() if isinstance(column, Fixed) else column
    return int(spans.lengths.sum()) * math.prod(spans.element_shape[:1])


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | bytes) or getattr(value, "ndim", 0) > 0


def group_lengths(block: Block, fields: Sequence[Key], describe: Describe) -> Ragged:
    """For each row, the lengths of its sequences, which the fields must share."""
    found = []
    for field in fields:
        members, counts = sequences(
            block.column(field, describe) if len(block) else Objects([]), block, field, describe
        )
        found.append(Ragged.from_lengths(np.fromiter(map(len, members), np.int64, len(members)), counts))
        first, own = found[0], found[-1]
        if not (np.array_equal(first.lengths, counts) and np.array_equal(first.chunks[0], own.chunks[0])):
            pairs = enumerate(zip(first.views(), own.views(), strict=True))
            row, ours, theirs = next((row, *pair) for row, pair in pairs if not np.array_equal(*pair))
            raise FieldError(
                f"fields {fields[0]!r} and {field!r} must be equally long, but have sequences of {ours.tolist()} and "
                f"{theirs.tolist()} steps in {describe(block.origin[row])}"
            )
    return found[0]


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
