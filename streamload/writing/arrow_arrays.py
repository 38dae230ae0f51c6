"""Samples as Arrow arrays, in layouts that `formats/arrow/columns.py` reads back unchanged."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from streamload.data.columns import BFLOAT16, Array
from streamload.formats.arrow.columns import HINT
from streamload.formats.written.field_types import FieldType
from streamload.formats.written.json_arrays import to_json

_TYPES = {
    "null": pa.null(),
    "bool": pa.bool_(),
    "int": pa.int64(),
    "long": pa.int64(),
    "float": pa.float64(),
    "str": pa.string(),
    "bytes": pa.binary(),
}


def record_batch(samples: list[dict[str, Any]], types: Mapping[str, FieldType]) -> Any:
    """The samples as one Arrow record batch, with a null for each field that a sample lacks."""
    fields, arrays = zip(*_members(samples, types), strict=True)
    return pa.RecordBatch.from_arrays(list(arrays), schema=pa.schema(fields))


def _members(rows: list[Any], types: Mapping[str, FieldType]) -> list[tuple[Any, Any]]:
    return [_field(name, [row.get(name) if row else None for row in rows], kind) for name, kind in types.items()]


def _field(name: str, values: list[Any], kind: FieldType) -> tuple[Any, Any]:
    """The Arrow field and array for one field's values."""
    nulls = pa.array([value is None for value in values], pa.bool_())
    hints: list[str] = []
    if kind.kind == "array":
        array, hints = _arrays(values, kind, nulls)
    elif kind.kind == "dict":
        fields, arrays = zip(*_members(values, dict(kind.members)), strict=True)
        array = pa.StructArray.from_arrays(arrays, fields=fields, mask=nulls)
    elif kind.kind == "list":
        member, flat = _field("item", list(chain.from_iterable(row for row in values if row is not None)), kind.member)
        array = pa.ListArray.from_arrays(_offsets(values), flat, pa.list_(member), mask=nulls)
        hints = ["list" if kind.contains("array", "json") else "plain"]
    elif kind.kind == "json":
        texts = [None if value is None else to_json(value).decode() for value in values]
        array, hints = pa.array(texts, pa.string()), ["json"]
    else:
        array = pa.array(values, _TYPES.get(kind.kind))
    return pa.field(name, array.type, metadata={HINT: " ".join(hints)} if hints else None), array


def _offsets(rows: list[Any]) -> Any:
    return pa.array(np.cumsum([0, *(0 if row is None else len(row) for row in rows)]), pa.int32())


def _arrays(values: list[Array | None], kind: FieldType, nulls: Any) -> tuple[Any, list[str]]:
    """Numpy arrays as one Arrow array, with the hints that a reader needs to restore them."""
    dtype = kind.numpy_dtype
    hints = ["bfloat16"] if dtype == BFLOAT16 else ["complex"] if dtype.kind == "c" else []
    stored = np.dtype("u2" if dtype == BFLOAT16 else f"f{dtype.itemsize // 2}" if hints else dtype)
    flat = [np.zeros(0, stored) if value is None else value.reshape(-1).view(stored) for value in values]
    if not kind.shape and dtype.kind != "c":
        numbers = np.concatenate([np.zeros(0, stored), *(each if len(each) else np.zeros(1, stored) for each in flat)])
        return pa.array(numbers, mask=nulls.to_numpy(zero_copy_only=False)), hints
    members = pa.array(np.concatenate([np.zeros(0, stored), *flat]))
    if all(kind.shape[1:]) and dtype.kind != "c":
        for size in reversed(kind.shape[1:]):
            members = pa.FixedSizeListArray.from_arrays(members, size)
        return pa.ListArray.from_arrays(_offsets(values), members, mask=nulls), hints
    shapes = pa.array([() if value is None else value.shape for value in values], pa.list_(pa.int32()))
    data = pa.ListArray.from_arrays(_offsets(flat), members)
    return pa.StructArray.from_arrays([data, shapes], ["data", "shape"], mask=nulls), [*hints, "tensor"]
