"""A pool's fields as collation sees them, with types that stay the same from pool to pool."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch

from streamload.data.block import Block, Describe, Key
from streamload.data.columns import BFLOAT16, MISSING, Column, Indices, Objects, Ragged, is_floating
from streamload.data.dtypes import as_array, numpy_dtype
from streamload.errors import FieldError
from streamload.transforms.infer_dtypes import is_shapeless, is_untyped

Layout: TypeAlias = dict[str, str]
"""What each field became in the epoch's earlier pools: a dtype and number of axes, `NESTED`, or a kind of list."""
LIST, PLAIN_LIST, NESTED = "list", "plain list", "nested"
IGNORED_LABEL = -100
"""The class that torch's losses pass over."""
NAME = "?"
"""In a layout's keys, this comes before the name of a field that the batches have."""
_SHAPE = "[]"


def is_name(key: str) -> bool:
    """Whether a key of a layout only says that the batches have a field."""
    return key.startswith(NAME) or f".{NAME}" in key


def is_about(key: str, path: str) -> bool:
    """Whether a key of a layout gives the type or the shape of this field."""
    return key.removesuffix(_SHAPE) == path


def widened(stored: np.dtype[Any], floats: torch.dtype | None) -> np.dtype[Any]:
    """The dtype in the batch, for a rule that sets none. Torch can hardly compute with uint16 and uint32."""
    if floats is not None and is_floating(stored):
        return numpy_dtype(floats)
    return np.dtype(np.int64) if stored in (np.uint16, np.uint32) else stored


@dataclass(frozen=True)
class Fields:
    """The fields of a pool at one level of nesting, with what it takes to choose dtypes and word errors."""

    block: Block
    describe: Describe
    layout: Layout
    floats: torch.dtype | None
    late: bool
    """The block is one batch after late steps, and no whole pool."""
    empty: set[str]
    """It gets the fields that have only empty values, and no type from earlier batches."""
    prefix: str = ""
    in_phases: bool = False
    """The source that has a field may have given none of the rows so far."""
    boxes: frozenset[str] = frozenset()
    """The fields that `Image(boxes=)` makes. The loader's `dtype` leaves them, since bfloat16 is off by pixels."""

    def column(self, name: Key) -> Column:
        return self.block.column(name, self.describe)

    def optional(self, name: Key) -> Column:
        """The column of a field that only some samples need have. It is an error if none so far had it."""
        try:
            return self.column(name)
        except FieldError:
            if self.path(name) not in self.layout:
                self.empty.add(self.path(name))
                if not self.in_phases:
                    raise
        return Objects([MISSING] * len(self.block))

    def with_column(self, name: Key, column: Column, origin: Indices | None = None) -> "Fields":
        """The same for one field with other values, which with `origin` are of other rows."""
        origin = self.block.origin if origin is None else origin
        return replace(self, block=replace(self.block, origin=origin, columns={self.block.key(name): column}))

    def path(self, name: Key) -> str:
        return f"{self.prefix}{name}"

    def is_labels(self, name: Key) -> bool:
        """Whether the field has a name under which models take their targets."""
        names = dict(enumerate(getattr(self.block.form, "_fields", ())))
        return str(names.get(name, name)).rpartition(".")[2] in ("labels", "shift_labels")  # type: ignore[arg-type]

    def floats_of(self, name: Key) -> torch.dtype | None:
        """The loader's `dtype`, if it applies to this field."""
        return None if name in self.boxes else self.floats

    def has_views(self, name: Key) -> bool:
        """Whether the field has boxes as `[views, n, 4]`, so that its second axis is the ragged one."""
        return name in self.boxes and all(getattr(each, "ndim", 0) == 3 for each in self.optional(name).tolist())

    def typed(self, name: Key) -> Column:
        """A field's column. If all its values are empty, they get the dtype and the axes that it had before."""
        column, path = self.column(name), self.path(name)
        if not isinstance(column, Objects) or not column.values or not all(map(is_shapeless, column.values)):
            return column
        if path not in self.layout:
            self.empty.add(path)
        kind, _, axes = self.layout.get(path, "").partition("/")
        shape = [int(size) for size in self.layout.get(path + _SHAPE, "").split()]
        if axes != str(1 + len(shape)):
            return column
        nothing = np.empty((0, *shape), BFLOAT16 if kind == BFLOAT16.name else np.dtype(kind))
        return Ragged.from_lengths(nothing, np.zeros(len(column), np.int64))

    def note_shape(self, name: Key, element_shape: tuple[int, ...]) -> None:
        """Keeps the shape of a padded field's elements, for batches in which it has none."""
        if element_shape:
            self.layout.setdefault(self.path(name) + _SHAPE, " ".join(map(str, element_shape)))

    def error(self, name: Key, row: int, problem: str) -> FieldError:
        return FieldError(f"field {self.path(name)!r} of {self.describe(self.block.origin[row])}: {problem}")

    def dtype(self, name: Key, stored: np.dtype[Any], axes: int, given: torch.dtype | None) -> np.dtype[Any]:
        """The field's dtype in every batch of the epoch."""
        floats = self.floats_of(name)
        dtype = widened(stored, floats) if given is None else numpy_dtype(given)
        kind, _, earlier_axes = self.layout.setdefault(self.path(name), f"{dtype.name}/{axes}").partition("/")
        if not earlier_axes:  # The rule has changed since the state was saved.
            return dtype
        if int(earlier_axes) != axes:
            raise self.error(
                name, len(self.block) - 1, f"it has {axes} axes, but had {earlier_axes} in earlier batches"
            )
        earlier = BFLOAT16 if kind == BFLOAT16.name else np.dtype(kind)
        if given is not None:
            return dtype
        if floats is not None and is_floating(earlier):
            return numpy_dtype(floats)
        if is_floating(dtype) and not is_floating(earlier):
            rows = enumerate(map(as_array, self.column(name).tolist()))
            row = next((row for row, array in rows if array is not None and (array % 1).any()), len(self.block) - 1)
            raise self.error(
                name,
                row,
                f"it has floats, but earlier batches gave it as {kind}; "
                "give it a rule with a floating dtype, such as Stack(dtype=torch.float32)",
            )
        return earlier

    def refuse(
        self, name: Key, column: Column, ragged_axes: tuple[int, ...] = (0,), remedy: str | None = None
    ) -> NoReturn:
        """Raises the error that says which row keeps these values from being one tensor."""
        values = column.tolist()
        first = next((row for row, value in enumerate(values) if not is_untyped(value)), 0)
        model = as_array(values[first])
        for row, value in enumerate(values):
            if (array := as_array(value)) is None:
                raise self.error(name, row, f"{_why_no_array(value)}; List() takes any values")
            if model is not None and not (is_untyped(value) and model.ndim):
                shapes = [
                    [n for axis, n in enumerate(each.shape) if axis not in ragged_axes] for each in (array, model)
                ]
                if array.ndim != model.ndim or shapes[0] != shapes[1]:
                    other = self.describe(self.block.origin[first])
                    raise self.error(
                        name,
                        row,
                        f"its shape is {array.shape}, but that of {other} is {model.shape}; "
                        + (remedy or "Pad(axes=...) pads the axes that differ, and List() takes any values"),
                    )
        raise self.error(name, first, "it is a single number, which cannot be padded; use Stack()")


def _why_no_array(value: Any) -> str:
    if value is MISSING:
        return "it is missing"
    if index := _first_null(value):
        return (
            f"it has a null at {index}, which is how pandas saves NaN; "
            "a map that calls np.array(value, np.float32) turns nulls into NaN"
        )
    if isinstance(value, list) and value and all(getattr(as_array(member), "ndim", 0) for member in value):
        return "its members differ in length; Pad(axes=(0, 1)) pads both axes"
    return f"it is {value!r:.60}, not a number or an array of numbers"


def _first_null(value: Any) -> list[int]:
    """The index, along each axis, of the first None inside nested lists. It is empty if there is none."""
    for index, member in enumerate(value if isinstance(value, list) else ()):
        if member is None or _first_null(member):
            return [index, *_first_null(member)]
    return []


def is_list(column: Objects) -> bool:
    """Whether values that make no tensor were never meant to, as opposed to numbers with a faulty row among them."""
    kinds = {_kind(value) for value in {type(value): value for value in column.values}.values()}
    return "null" in kinds or kinds == {"number"} or not kinds & {"number", "array"}


def has_inner_null(column: Objects) -> bool:
    """Whether some row is a list with a null in it, at any depth."""
    return any(map(_first_null, column.values))


def plain(value: Any) -> Any:
    """A value with its arrays as lists and its numbers as Python's, as JSON gives it."""
    if isinstance(value, list):
        return list(map(plain, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _kind(value: Any) -> str:
    if value is None or value is MISSING:
        return "null"
    if isinstance(value, int | float | np.number | np.bool_):
        return "number"
    return "array" if isinstance(value, np.ndarray | torch.Tensor) and as_array(value) is not None else "other"


def is_structure(column: Column) -> bool:
    """Whether the values are dicts or tuples to collate member by member, as torch's default does."""
    if not isinstance(column, Objects) or not column.values:
        return False
    kinds = set(map(type, column.values))
    if not all(issubclass(kind, dict) for kind in kinds):
        return (
            column.nested
            and len(kinds) == 1
            and isinstance(column.values[0], tuple)
            and len(set(map(len, column.values))) == 1
        )
    return column.nested or any(isinstance(member, torch.Tensor) for member in column.values[0].values())
