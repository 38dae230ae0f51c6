"""Arrow's flat arrays, straight from their buffers.

pyarrow's own `to_numpy` imports pandas where that is installed, which would hold up the first batch.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from streamload.data.columns import Array

_STRINGS = (pa.string(), pa.large_string())
_TEXTS = (*_STRINGS, pa.binary(), pa.large_binary())


def is_text(kind: Any) -> bool:
    return kind in _TEXTS


def is_view(kind: Any) -> bool:
    """Whether the type is a view of strings or bytes, as Polars writes them."""
    return kind in (pa.string_view(), pa.binary_view())


def offset_dtype(kind: Any) -> np.dtype[Any]:
    large = types.is_large_list(kind) or types.is_large_string(kind) or types.is_large_binary(kind)
    return np.dtype(np.int64 if large else np.int32)


def number_dtype(kind: Any) -> np.dtype[Any]:
    letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
    return np.dtype(f"{letter}{kind.bit_width // 8}")


def offsets_of(array: Any) -> Array:
    """The bounds of the rows of an array of lists or texts."""
    dtype = offset_dtype(array.type)
    if not len(array):
        return np.zeros(1, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array) + 1, array.offset * dtype.itemsize)


def _bits(array: Any, buffer: int) -> Array:
    start, count = array.offset, len(array)
    packed = np.frombuffer(array.buffers()[buffer] or b"", np.uint8)[start // 8 : (start + count + 7) // 8]
    return np.unpackbits(packed, bitorder="little")[start % 8 :][:count].view(np.bool_)


def presence(array: Any) -> Array:
    """A bool for each value, which is false for a null."""
    return _bits(array, 0) if array.null_count else np.ones(len(array), np.bool_)


def without_nulls(array: Any) -> Any:
    """The values that are not null, of which there must be one."""
    try:
        return array.drop_null()
    except pa.ArrowNotImplementedError:  # pyarrow cannot filter what holds views.
        edges = np.flatnonzero(np.diff(presence(array), prepend=False, append=False))
        return pa.concat_arrays([array[start:stop] for start, stop in edges.reshape(-1, 2).tolist()])


def numbers(array: Any) -> Array:
    """The values as a numpy array, which is a view where possible. The value for a null is arbitrary."""
    if types.is_boolean(kind := array.type):
        return _bits(array, 1)
    dtype = number_dtype(kind)
    if not len(array):
        return np.zeros(0, dtype)
    values = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    values.flags.writeable = False
    return values if values.flags.aligned else values.copy()


def texts(array: Any) -> list[str | bytes | None]:
    data = memoryview(array.buffers()[2] or b"")
    rows = zip(pairwise(offsets_of(array).tolist()), presence(array).tolist(), strict=True)
    if array.type in _STRINGS:
        return [str(data[start:stop], "utf-8") if there else None for (start, stop), there in rows]
    return [data[start:stop].tobytes() if there else None for (start, stop), there in rows]
