"""The extension types in which Arrow and Ray Data store tensors."""

import json
import math
import pickletools
from typing import Any

import pyarrow as pa

from streamload.data.columns import Array

VARIABLE_SHAPE = (b"arrow.variable_shape_tensor", b"ray.data.arrow_variable_shaped_tensor")
RAY_FIXED_SHAPE = (b"ray.data.arrow_tensor", b"ray.data.arrow_tensor_v2")


def extension_name(field: Any) -> bytes | None:
    """The name of a field's extension type, whether or not this process has registered that."""
    return getattr(field.type, "extension_name", "").encode() or (field.metadata or {}).get(b"ARROW:extension:name")


def in_ray_shape(values: Any, rows: int, field: Any) -> Any:
    """The flat values of so many of Ray's tensors, as nested lists of a fixed size."""
    serialize = getattr(field.type, "__arrow_ext_serialize__", None)
    stored = serialize() if serialize else field.metadata[b"ARROW:extension:metadata"]
    shape: list[Any]
    if stored.startswith(b"\x80"):  # Some releases pickle the shape. Its numbers are read without running it.
        shape = [number for code, number, _ in pickletools.genops(stored) if code.name.startswith("BININT")]
    else:
        shape = json.loads(stored)
    if len(values) != rows * math.prod(shape):
        raise ValueError(f"the tensors in {field.name!r} do not have their shape {shape}")
    for axis in reversed(range(len(shape))):
        kind = pa.list_(values.type, shape[axis])
        values = pa.Array.from_buffers(kind, rows * math.prod(shape[:axis]), [None], children=[values])
    return values


def in_own_shapes(rows: list[Array], shapes: list[list[int]], field: Any) -> list[Array]:
    """The flat rows of a variable-shape tensor column, each in its own shape."""
    tensors, order = [], _permutation(field)
    for values, stored in zip(rows, shapes, strict=True):
        shape = [length for length in stored if length >= 0]  # Ray fills up with -1 where the numbers of axes differ.
        if math.prod(shape) != len(values):
            raise ValueError(f"a tensor in {field.name!r} has {len(values)} values for the shape {shape}")
        tensors.append(values.reshape(shape).transpose(order).copy() if order else values.reshape(shape))
    return tensors


def _permutation(field: Any) -> list[int] | None:
    # pyarrow has no class for this extension type, but writes its parameters into a serialised schema.
    stored = pa.schema([field]).serialize().to_pybytes()
    _, found, rest = stored.partition(b'"permutation":')
    return json.loads(rest[: rest.index(b"]") + 1]) if found else None
