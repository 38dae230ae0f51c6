"""`Dataset.describe`: the mean, spread and range of numeric fields, from one reading."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from streamload.data.block import ROW, SHARD, Key
from streamload.data.columns import BFLOAT16, MISSING, Array, Column, Fixed, Indices, Objects, Ragged
from streamload.data.dtypes import as_array
from streamload.errors import FieldError, brief
from streamload.kernels.spans import concatenated
from streamload.recipe import Branch, Recipe
from streamload.runtime.samples import blocks
from streamload.sources.shards import ShardSource
from streamload.transforms.infer_dtypes import infer

_AT_ONCE = 1 << 18
"""So many values are widened to float64 at a time."""
_MOST_BYTES_SEARCHED = 1 << 28
"""A field that so much data lacks is taken for a mistake, so that a wrong name does not cost a whole reading."""


class _NotNumbers(FieldError):
    """A field holds text, bytes or the like."""


class _Moments:
    """One field's statistics so far. Means and squared distances from them are merged, as sums of squares cancel."""

    def __init__(self, name: Key, axis: int | None) -> None:
        self._name, self._axis = name, axis
        self._shape: tuple[int, ...] | None = None
        self._count = self._mean = self._squares = self._least = self._most = np.zeros(1, np.int64)

    def add(self, column: Column) -> None:
        for stack in self._stacks(column):
            if stack.dtype.kind == "c":
                raise _NotNumbers(f"describe needs real numbers, but the field {self._name!r} is {stack.dtype}")
            if stack.size:
                lines = self._lines(stack)
                step = max(1, _AT_ONCE // len(lines))
                for start in range(0, lines.shape[1], step):
                    self._merge(lines[:, start : start + step])

    def _stacks(self, column: Column) -> Iterator[Array]:
        """The values as arrays of rows. Rows that differ in length are joined where that changes no statistic."""
        if isinstance(column, Objects) and column.stacked is None:
            column = Objects([value for value in column.values if value is not None and value is not MISSING])
        if isinstance(column := infer(column), Fixed):
            yield column.values
        elif isinstance(column, Ragged):
            by_step = column.element_shape and self._axis in (0, -1 - len(column.element_shape))
            step = _AT_ONCE * len(column) // max(1, column.spanned_bytes)
            if step < 2 or (by_step and np.ptp(column.lengths)):
                yield from (view[None] for view in column.views())
                return
            for start in range(0, len(column), step):  # Overlapping windows grow when they are copied out.
                part = column.take(np.arange(start, min(start + step, len(column))))
                yield part.stacked() if by_step else concatenated(part, part.dtype)[None]
        else:
            for value in column.values:
                if (array := as_array(_with_nan(value))) is None:
                    raise _NotNumbers(
                        f"describe needs numbers or arrays, but the field {self._name!r} has {brief(value, 40)}; "
                        "decode or map it first"
                    )
                yield array[None]

    def _lines(self, stack: Array) -> Array:
        """A line of values for each statistic."""
        axis, own = self._axis if stack.ndim > 2 else None, stack.shape[1:]
        if axis is not None and not -len(own) <= axis < len(own):
            raise FieldError(f"the field {self._name!r} has arrays of {len(own)} axes, so there is no axis={axis}")
        shape = () if axis is None else (own[axis],)
        if self._shape not in (None, shape):
            sizes = " and ".join(f"of size {each[0]}" if each else "absent" for each in (self._shape, shape))
            raise FieldError(
                f"axis={self._axis} of the field {self._name!r} varies between samples: it is {sizes}. Give an axis "
                "of one size, such as axis=0 for the channels of images, or None for all values together"
            )
        self._shape = shape
        return stack.reshape(1, -1) if axis is None else np.moveaxis(stack, axis % len(own) + 1, 0).reshape(*shape, -1)

    def _merge(self, lines: Array) -> None:
        values = lines.astype(np.float64, order="C")
        ordered = values if lines.dtype in (BFLOAT16, np.float16) else lines  # Large integers keep their digits.
        least, most, is_first = np.fmin.reduce(ordered, 1), np.fmax.reduce(ordered, 1), not self._count.any()
        self._least = least if is_first else np.fmin(self._least, least)
        self._most = most if is_first else np.fmax(self._most, most)
        absent = np.isnan(values)
        count = values.shape[1] - np.count_nonzero(absent, axis=1) if absent.any() else values.shape[1]
        values[absent] = 0
        mean = values.sum(axis=1) / np.maximum(count, 1)
        values -= mean[:, None]
        values[absent] = 0
        share, distance = count / np.maximum(self._count + count, 1), mean - self._mean
        self._squares = self._squares + np.square(values, out=values).sum(1) + self._count * share * distance * distance
        self._count, self._mean = self._count + count, self._mean + share * distance

    def result(self) -> dict[str, Any]:
        count = self._count
        least, most = (each.astype(np.promote_types(each.dtype, np.int64)) for each in (self._least, self._most))
        mean = np.where(np.isinf(least) | np.isinf(most), least + most, self._mean)
        found = {"mean": mean, "std": np.sqrt(self._squares / count), "min": least, "max": most}
        if not count.all():
            found = {name: np.where(count, values, np.nan) for name, values in found.items()}
        found = {name: values if self._shape else values.item() for name, values in found.items()}
        return {"count": count if np.ptp(count) else int(count[0]), **found}


def _with_nan(value: Any) -> Any:
    return [_with_nan(each) for each in value] if isinstance(value, list) else np.nan if value is None else value


def describe(data: Recipe, fields: Sequence[Key], axis: int | None) -> dict[Key, dict[str, Any]]:
    """See `Dataset.describe`."""
    source, names = data.branches[0].source, tuple(name for name in fields if isinstance(name, str))
    is_as_stored = not data.is_mix and not data.branches[0].transforms
    if is_as_stored and isinstance(source, ShardSource) and names and not source.options.columns:
        data = Recipe((Branch(replace(source, options=replace(source.options, columns=names))),))
    found: dict[Key, _Moments | None] = {}
    lacking: dict[Key, FieldError] = {}
    searched = 0
    with closing(blocks(data)) as reading, np.errstate(all="ignore"):
        for block in (each.by_field(_place) for each in reading if len(each)):
            for name in fields or getattr(block.form, "_fields", None) or block.columns or ():
                try:
                    column = block.column(name, _place)
                except FieldError as error:
                    lacking.setdefault(name, error)
                    continue
                try:
                    if moments := found.setdefault(name, _Moments(name, axis)):
                        moments.add(column)
                except _NotNumbers as error:
                    if fields:
                        raise FieldError(*error.args) from None
                    found[name] = None
            if lacking.keys() - found.keys() and (searched := searched + block.nbytes) > _MOST_BYTES_SEARCHED:
                break
        if unknown := [error for name, error in lacking.items() if name not in found]:
            raise unknown[0]
        described = {name: found.get(name, _Moments(name, axis)) for name in fields or found}
        return {name: moments.result() for name, moments in described.items() if moments}


def _place(origin: Indices) -> str:
    return f"row {origin[ROW]} of shard {origin[SHARD]}"
