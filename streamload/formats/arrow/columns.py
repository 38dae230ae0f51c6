"""Arrow's arrays as columns. Numbers are viewed where they lie; no Python runs per row for them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pyarrow import types

from streamload.data.columns import BFLOAT16, Array, Column, Fixed, Indices, Objects, Ragged, counting
from streamload.formats import json_values
from streamload.formats.arrow.buffers import (
    is_text,
    is_view,
    number_dtype,
    numbers,
    offsets_of,
    presence,
    texts,
    without_nulls,
)
from streamload.formats.arrow.tensors import (
    RAY_FIXED_SHAPE,
    VARIABLE_SHAPE,
    extension_name,
    in_own_shapes,
    in_ray_shape,
)
from streamload.formats.damage import as_damage, check_size, too_deep
from streamload.formats.reader import Limits, Rows
from streamload.kernels.integers import spanned

MEMORY = pa.system_memory_pool()
"""The allocator that numpy uses too, so that each can reuse what the other has freed."""

HINT = b"streamload"
"""The key in a field's metadata under which `Writer` says what Arrow's types cannot: words with spaces between."""


def check_schema(fields: list[Any], limits: Limits) -> None:
    """Raises if a field's type is nested more deeply than the limit."""
    level = [field.type for field in fields]
    for _ in range(limits.nesting):
        if not (level := [kind.field(child).type for kind in level for child in range(kind.num_fields)]):
            return
    raise too_deep(limits)


def to_rows(name: str, batch: Any, first: int, limits: Limits, backing: int = 0) -> Rows:
    """Converts a record batch or table, whose first row has the number `first`, into columns.

    `backing` is the size of the allocation that its buffers share, if they do. A column that is small beside it is
    copied, so as not to keep all of it alive.
    """
    if batch.get_total_buffer_size() > int(limits.sample) and batch.nbytes > int(limits.sample):
        for row in range(batch.num_rows):
            check_size(name, f"row {first + row}", batch.slice(row, 1).nbytes, limits)
    columns = {}
    for field, array in zip(batch.schema, batch.columns, strict=True):
        column = _column(array, field, limits)
        columns[field.name] = _copied(column) if backing and 2 * column.nbytes < backing else column
    return Rows(columns, counting(first, first + batch.num_rows))


@dataclass(frozen=True, slots=True)
class NumberLayout:
    """A field whose stored numbers, if none is null, are a column just as they lie.

    Readers that cut such values out of a file themselves make the column with this, and need no Arrow array between.
    """

    dtype: np.dtype[Any]
    element_shape: tuple[int, ...]
    ragged: bool
    """A row is a list of any number of elements. Otherwise it is one element."""
    plain: bool

    @classmethod
    def of(cls, field: Any) -> Self | None:
        """The field's layout, or None unless it holds numbers or regular lists of them."""
        hints, ragged, shape = _hints(field), _is_list(field.type), []
        kind = field.type.value_type if ragged else field.type
        while types.is_fixed_size_list(kind):
            shape.append(kind.list_size)
            kind = kind.value_type
        if b"list" in hints or b"ray" in hints or 0 in shape or not (types.is_integer(kind) or types.is_floating(kind)):
            return None
        dtype = BFLOAT16 if b"bfloat16" in hints and kind.bit_width == 16 else number_dtype(kind)
        return cls(dtype, tuple(shape), ragged, b"plain" in hints)

    def column(self, data: Any, offsets: Indices | None) -> Column:
        """Makes the column from a buffer of values and, for ragged rows, their bounds in elements from 0."""
        values = np.frombuffer(data, self.dtype).reshape(-1, *self.element_shape)
        values = values if values.flags.aligned else values.copy()
        if offsets is None:
            return Fixed(values, self.plain)
        if (column := spanned(values, offsets, self.plain)) is None:
            raise ValueError("its offsets are out of order")
        return column


def mixed_rows(name: str, parts: Sequence[tuple[Any, Any]], first: int, count: int, limits: Limits) -> Rows:
    """Makes rows from pairs of a field and its values: a column, or an Arrow array that is yet to be validated."""
    columns = {field.name: values for field, values in parts}
    if sum([values.nbytes for _, values in parts]) > int(limits.sample):
        for row in range(count):
            size = sum(_row_bytes(values, row) for _, values in parts)
            check_size(name, f"row {first + row}", size, limits)
    if arrays := [(field, values) for field, values in parts if not isinstance(values, Fixed | Ragged)]:
        fields, values = zip(*arrays, strict=True)
        with as_damage(name, pa.ArrowException):
            batch = pa.RecordBatch.from_arrays(list(values), schema=pa.schema(fields))
            batch.validate(full=True)
            columns.update(to_rows(name, batch, first, limits).columns)
    return Rows(columns, counting(first, first + count))


def _row_bytes(values: Any, row: int) -> int:
    if isinstance(values, Ragged):
        return values.take(np.array([row])).spanned_bytes
    return int((values.values[row] if isinstance(values, Fixed) else values.slice(row, 1)).nbytes)


def _copied(column: Column) -> Column:
    if isinstance(column, Fixed):
        return replace(column, values=column.values.copy())
    return replace(column, chunks=[each.copy() for each in column.chunks]) if isinstance(column, Ragged) else column


def _hints(field: Any) -> list[bytes]:
    """The words that `Writer` left under `HINT`, and "tensor" or "ray" for the tensors of an extension type."""
    hints: list[bytes] = (field.metadata or {}).get(HINT, b"").split()
    if (extension := extension_name(field)) in VARIABLE_SHAPE:
        return [*hints, b"tensor"]
    return [*hints, b"ray"] if extension in RAY_FIXED_SHAPE else hints


def _numbers(array: Any, field: Any, hints: Sequence[bytes]) -> Fixed | Ragged | None:
    """Like `numeric_column`, but as the hints say."""
    if b"ray" in hints and not array.null_count:
        array = in_ray_shape(_members(_plain_layout(array))[0], len(array), field)
    column = None if b"list" in hints else numeric_column(array, bfloat16=b"bfloat16" in hints)
    return replace(column, plain=True) if column is not None and b"plain" in hints else column


def _column(array: Any, field: Any, limits: Limits) -> Column:
    if isinstance(array, pa.ChunkedArray):
        try:
            array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks(MEMORY)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            # Batches may have their own dictionaries, which hold nulls, or together more than an index can count.
            return Objects([value for chunk in array.chunks for value in _values(chunk, field, limits)])
    column = _numbers(array, field, _hints(field))
    return Objects(_values(array, field, limits)) if column is None else column


def _is_list(kind: Any) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind))


def _is_tensor(kind: Any) -> bool:
    return isinstance(kind, pa.FixedShapeTensorType)


def _plain_layout(array: Any) -> Any:
    """The same values without the wrappings that only save space or add a name."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType) and not _is_tensor(kind) and kind.extension_name != "arrow.uuid":
        return array.storage.cast(pa.bool_()) if kind.extension_name == "arrow.bool8" else _plain_layout(array.storage)
    if types.is_dictionary(kind) and not (is_text(kind.value_type) or is_view(kind.value_type)):
        return _plain_layout(array.dictionary_decode())
    if types.is_list_view(kind) or types.is_large_list_view(kind):
        offsets = np.append(0, np.cumsum(array.value_lengths().fill_null(0).to_numpy(), dtype=np.int64))
        return pa.LargeListArray.from_arrays(offsets, array.flatten(), mask=array.is_null())
    return array


def _members(array: Any) -> tuple[Any, Array]:
    """The members of a list array's rows, and each row's bounds among them."""
    if types.is_fixed_size_list(array.type):
        size = array.type.list_size
        return array.values.slice(array.offset * size, len(array) * size), np.arange(len(array) + 1) * size
    offsets = offsets_of(array)
    first = offsets.item(0)
    return array.values.slice(first, offsets.item(-1) - first), offsets - first if first else offsets


def _dense(array: Any) -> Array | None:
    """The rows as one numpy array, if they are numbers of one shape without nulls."""
    array = _plain_layout(array)
    kind = array.type
    if array.null_count:
        return None
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return numbers(array)
    if _is_tensor(kind):
        if (flat := _dense(array.storage)) is None:
            return None
        axes = [0, *(1 + axis for axis in kind.permutation or range(len(kind.shape)))]
        return np.ascontiguousarray(flat.reshape(len(array), *kind.shape).transpose(axes))
    if not (types.is_fixed_size_list(kind) or _is_list(kind)):
        return None
    if types.is_fixed_size_list(kind):
        size = kind.list_size
        members = array.values.slice(array.offset * size, len(array) * size)
    else:
        members, offsets = _members(array)
        size = len(members) // max(1, len(array))
        if (np.diff(offsets) != size).any():
            return None
    values = _dense(members)
    return None if values is None else values.reshape(len(array), size, *values.shape[1:])


def numeric_column(array: Any, *, bfloat16: bool = False) -> Fixed | Ragged | None:
    """The array as a column, or None unless it has numbers, or arrays varying in length, without nulls."""
    array = _plain_layout(array)
    if array.null_count:
        return None
    if _is_list(array.type):
        members, offsets = _members(array)
        if (elements := _dense(members)) is None:
            return None
        return Ragged.from_offsets(elements.view(BFLOAT16) if bfloat16 else elements, offsets)
    if (values := _dense(array)) is None:
        return None
    return Fixed(values.view(BFLOAT16) if bfloat16 else values)


def python_values(array: Any) -> list[Any]:
    values: list[Any]
    if is_text(array.type):
        values = texts(array)
    elif types.is_dictionary(array.type):
        words = [*python_values(array.dictionary), None]
        indices = np.where(presence(array), numbers(array.indices).astype(np.int64), -1)
        values = list(map(words.__getitem__, indices.tolist()))
    elif types.is_temporal(array.type):
        values = list(map(_moment, array))
    else:
        values = array.to_pylist()
    return values


def _moment(scalar: Any) -> Any:
    """A date, time or duration as Python's type, or as numpy's where Python's cannot hold it."""
    try:
        return scalar.as_py()
    except (ValueError, OverflowError):  # finer than a microsecond, or outside Python's years
        kind = scalar.type
        unit: Any = getattr(kind, "unit", "D" if types.is_date32(kind) else "ms")
        return (np.datetime64 if types.is_timestamp(kind) or types.is_date(kind) else np.timedelta64)(
            scalar.value, unit
        )


def _values(array: Any, field: Any, limits: Limits, inherited: tuple[bytes, ...] = ()) -> list[Any]:
    """Each row as a user's function should see it."""
    hints = (*inherited, *_hints(field))
    array = _plain_layout(array)
    kind = array.type
    if b"json" in hints:
        return [text and json_values.parse(text.encode(), limits) for text in python_values(array)]
    if array.null_count and (types.is_nested(kind) or types.is_primitive(kind) or _is_tensor(kind)):
        if array.null_count == len(array):
            return [None] * len(array)
        present = iter(_values(without_nulls(array), field, limits, inherited))
        return [next(present) if there else None for there in presence(array).tolist()]
    if (column := _numbers(array, field, hints)) is not None:
        return column.tolist()
    if b"tensor" in hints:
        return _tensors(array, field, hints)
    if types.is_struct(kind):
        members = [_values(member, child, limits) for member, child in zip(array.flatten(), kind, strict=True)]
        names = [child.name for child in kind]
        return [dict(zip(names, row, strict=True)) for _, *row in zip(range(len(array)), *members, strict=True)]
    if _is_list(kind) or types.is_fixed_size_list(kind):
        flat, offsets = _members(array)
        values = _values(flat, kind.value_field, limits, tuple(hint for hint in hints if hint not in (b"list", b"ray")))
        rows = [values[start:stop] for start, stop in pairwise(offsets.tolist())]
        return rows if b"plain" in hints or b"list" in hints else list(map(_stacked, rows))
    if types.is_map(kind):
        flat, offsets = _members(array)
        pairs = list(zip(*map(python_values, flat.flatten()), strict=True))
        return [pairs[start:stop] for start, stop in pairwise(offsets.tolist())]
    return python_values(array)


def _stacked(row: list[Any]) -> Any:
    """The list as an array if it can be one, so that a row's type does not depend on the rows beside it."""
    if not row or not all(isinstance(each, np.ndarray | np.number | int | float) for each in row):
        return row
    return np.array(row) if len({np.shape(each) for each in row}) == 1 else row


def _tensors(array: Any, field: Any, hints: tuple[bytes, ...]) -> list[Array]:
    """The rows of a variable-shape tensor column, each with its own shape."""
    data, shapes = numeric_column(array.field("data"), bfloat16=b"bfloat16" in hints), array.field("shape").to_pylist()
    if data is None:
        raise ValueError(f"a tensor in {field.name!r} holds nulls")
    rows = [row.view(f"c{2 * row.itemsize}") for row in data.tolist()] if b"complex" in hints else data.tolist()
    return in_own_shapes(rows, shapes, field)
