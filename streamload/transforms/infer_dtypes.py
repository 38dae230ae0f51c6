"""Finds the numbers and arrays among Python values."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from streamload.data.columns import LONG_ROW, Array, Column, Fixed, Objects, Ragged, common_dtype
from streamload.data.dtypes import as_array
from streamload.kernels.integers import join_integer_lists

_NUMBERS = {int, float, bool}
_SHAPE, _DTYPE = attrgetter("shape"), attrgetter("dtype")


def is_untyped(value: Any) -> bool:
    """An empty list, which fits arrays of any dtype and shape."""
    return isinstance(value, list | tuple) and not value


def is_shapeless(value: Any) -> bool:
    """An empty list, or the array that one gives, as `np.array(boxes)` does for an image without any."""
    return is_untyped(value) or getattr(value, "shape", None) == (0,)


def as_arrays(values: Sequence[Any]) -> list[Array] | None:
    """The values as arrays of one dtype, or None if one of them is no array."""
    alike = set(map(type, values)) == {np.ndarray} and len(set(map(attrgetter("dtype", "ndim"), values))) == 1
    if alike and as_array(values[0]) is values[0]:  # Nothing to convert in one, so nothing in any.
        return list(values)
    if any(map(is_shapeless, values)) and any(np.ndim(value) > 1 for value in values if hasattr(value, "ndim")):
        values = [[] if is_shapeless(value) else value for value in values]
    arrays = []
    for value in values:
        if (array := as_array(value)) is None:
            return None
        arrays.append(array)
    typed = [array for array, value in zip(arrays, values, strict=True) if array.size or not is_untyped(value)]
    dtypes = {array.dtype for array in typed}
    if len(typed) == len(arrays) and len(dtypes) == 1:
        return arrays
    dtype = common_dtype(dtypes) if dtypes else np.dtype(np.int64)
    empty = np.empty((0, *(typed[0].shape[1:] if typed else ())), dtype)
    return [empty if is_untyped(v) else array.astype(dtype) for array, v in zip(arrays, values, strict=True)]


def infer(column: Column) -> Column:
    """`Fixed` for numbers, `Ragged` for arrays that differ in their first axis alone, else the column itself."""
    if not isinstance(column, Objects) or not column.values:
        return column
    if column.stacked is not None:
        return column.stacked
    values = column.values
    kinds = set(map(type, values))
    if kinds <= _NUMBERS:
        numbers = _numbers(values, kinds)
        return column if numbers is None else Fixed(numbers, plain=True)
    if kinds == {list}:
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        if not lengths.any():
            return column
        if (numbers := join_integer_lists(values, lengths)) is None:
            flat = list(chain.from_iterable(values))
            if (inner := set(map(type, flat))) <= _NUMBERS and (numbers := _numbers(flat, inner)) is None:
                return column
        if numbers is not None:
            return Ragged.from_lengths(numbers, lengths, plain=True)
    if kinds == {torch.Tensor} and (joined := _small_tensors(values)):
        return joined
    if (column.nested and any(issubclass(kind, tuple) for kind in kinds)) or (arrays := as_arrays(values)) is None:
        return column
    shapes = {array.shape[1:] if array.ndim else None for array in arrays}
    if len(shapes) > 1:
        return column
    return Fixed(np.array(arrays)) if None in shapes else Ragged.from_arrays(arrays, plain=kinds == {list})


def _small_tensors(values: list[torch.Tensor]) -> Column | None:
    """Joins them in one call, where each would cost more to convert than to copy. None if they are not alike."""
    with suppress(RuntimeError):  # Nested and sparse tensors, or those of several devices, go one by one.
        shapes = list(map(_SHAPE, values))
        if values[0].nbytes >= LONG_ROW or len(set(map(_DTYPE, values))) > 1 or len(set(map(len, shapes))) > 1:
            return None
        if (joined := as_array(torch.cat(values) if shapes[0] else torch.stack(values))) is not None:
            joined = np.ascontiguousarray(joined)
            return Ragged.from_lengths(joined, np.array([each[0] for each in shapes])) if shapes[0] else Fixed(joined)
    return None


def _numbers(values: list[Any], kinds: set[type]) -> Array | None:
    dtype = np.float64 if float in kinds else np.int64 if int in kinds else np.bool_
    with suppress(OverflowError):  # An integer beyond int64 stays as it was written.
        return np.fromiter(values, dtype, len(values))
    return None
