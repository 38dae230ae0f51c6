"""Casts between dtypes, and refuses those that would change a value beyond rounding."""

from functools import cache
from typing import Any

import numpy as np
import torch

from streamload.columns import BFLOAT16, Array, is_floating

_INFINITY_BITS = {np.dtype(np.float16): 0x7C00, BFLOAT16: 0x7F80}


class CastError(Exception):
    """`index` is the place, along the first axis, of a value that does not fit."""

    def __init__(self, index: int, value: Any, dtype: np.dtype[Any]) -> None:
        super().__init__(f"the value {value} overflows {dtype.name}")
        self.index = index


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return BFLOAT16 if dtype == torch.bfloat16 else torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


def as_tensor(array: Array) -> torch.Tensor:
    """A tensor on the same memory."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class _Readable:
    """Presents a read-only array as a writable one, which torch insists on even to read it."""

    def __init__(self, array: Array) -> None:
        self.array, self.__array_interface__ = array, array.__array_interface__
        self.__array_interface__["data"] = self.__array_interface__["data"][0], False


def cast_into(out: Array, values: Array) -> None:
    if out.dtype in _INFINITY_BITS and is_floating(values.dtype) and values.flags.aligned and values.size:
        # Torch narrows floats several times faster than numpy.
        as_tensor(out).copy_(as_tensor(np.asarray(_Readable(np.ascontiguousarray(values))).view(values.dtype)))
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            np.copyto(out, values, casting="unsafe")
    if not out.size or np.can_cast(values.dtype, out.dtype):
        return
    if out.dtype in _INFINITY_BITS:
        bits = _INFINITY_BITS[out.dtype]
        if out.view(np.int16).max() < bits and out.view(np.uint16).max() < bits | 0x8000:
            return
    if is_floating(out.dtype) or out.dtype.kind == "c":
        wrong = np.isinf(out) & np.isfinite(values)
    else:
        wrong = out != (np.trunc(values) if is_floating(values.dtype) else values)
    if wrong.any():
        place = np.unravel_index(np.argmax(wrong), wrong.shape)
        raise CastError(int(place[0]) if place else 0, values[place], out.dtype)


def cast(values: Array, dtype: np.dtype[Any]) -> Array:
    if values.dtype == dtype:
        return values
    out = np.empty(values.shape, dtype)
    cast_into(out, values)
    return out


def holds(dtype: np.dtype[Any], value: float) -> bool:
    """Whether a pad value keeps its meaning in this dtype."""
    given = np.array([value])
    try:
        return given.dtype != object and (is_floating(cast(given, dtype).dtype) or bool(cast(given, dtype) == given))
    except CastError:
        return False
