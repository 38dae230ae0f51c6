"""Torch's dtypes and tensors, and their counterparts in numpy."""

from functools import cache
from typing import Any

import numpy as np
import torch

from streamload.data.columns import BFLOAT16, Array, is_numeric


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return BFLOAT16 if dtype == torch.bfloat16 else torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


def as_tensor(array: Array) -> torch.Tensor:
    """A tensor on the same memory."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_array(value: Any) -> Array | None:
    """A number, tensor or rectangular list of numbers as an array, and None for anything else."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided:
            return None
        if value.dtype == torch.bfloat16:
            return np.asarray(value.detach().view(torch.int16).numpy(force=True).view(BFLOAT16))
        return np.asarray(value.numpy(force=True))
    if isinstance(value, list | tuple):
        if value and isinstance(value[0], torch.Tensor):
            value = [as_array(member) for member in value]
        elif value and isinstance(value[0], str | bytes | dict):
            return None
    elif not isinstance(value, np.ndarray | np.generic | int | float | complex):
        return None
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    if not is_numeric(array.dtype):
        return None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
