"""What JSON has no type for, as `Writer` spells it, and back again by the types that the manifest recorded."""

import base64
import json
from typing import Any

import numpy as np

from streamload.data.columns import BFLOAT16, MISSING, Column, Fixed, Objects, Ragged, is_numeric
from streamload.formats.written.field_types import FieldType


def _spelled(value: Any) -> Any:
    """A value that JSON has no type for, as lists or text."""
    if isinstance(value, np.ndarray | np.generic) and is_numeric(value.dtype):
        value = np.asarray(value)
        if value.dtype.kind == "c":
            return np.stack([value.real, value.imag], -1).tolist()
        return (value.astype(np.float32) if value.dtype == BFLOAT16 else value).tolist()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_spelled)


def to_json(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()


def restored(column: Column, kind: FieldType) -> Column:
    """A column that was parsed from JSON, with the arrays and bytes that `Writer` was given."""
    if kind.kind == "array" and (dtype := kind.numpy_dtype).kind != "c":
        if isinstance(column, Fixed):
            return Fixed(column.values.astype(dtype))
        if isinstance(column, Ragged) and len(column.element_shape) == len(kind.shape) - 1:
            chunks = [chunk.astype(dtype) for chunk in column.chunks]
            return Ragged(chunks, column.chunk, column.starts, column.lengths)
    return Objects([_restored(value, kind) for value in column.tolist()])


def _restored(value: Any, kind: FieldType) -> Any:
    if value is None or value is MISSING or kind.is_json:
        return value
    if kind.kind == "array":
        dtype = kind.numpy_dtype
        if dtype.kind == "c" and np.size(value):
            return np.array(value, f"f{dtype.itemsize // 2}").view(dtype)[..., 0][()]
        array = np.array(value, dtype)
        # Empty lists do not show the axes inside them.
        return array.reshape((*array.shape, *(size or 0 for size in kind.shape[array.ndim :])))[()]
    if kind.kind == "list":
        return [_restored(member, kind.member) for member in value]
    if kind.kind == "dict":
        members = dict(kind.members)
        return {name: _restored(member, members[name]) for name, member in value.items()}
    return base64.b64decode(value) if kind.kind == "bytes" else value
