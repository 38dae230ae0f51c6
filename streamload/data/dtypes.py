"""Torch's dtypes and tensors, and their counterparts in numpy."""

from functools import cache
from typing import Any

import numpy as np
import torch

from streamload.data.columns import BFLOAT16, Array


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return BFLOAT16 if dtype == torch.bfloat16 else torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


def as_tensor(array: Array) -> torch.Tensor:
    """A tensor on the same memory."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
