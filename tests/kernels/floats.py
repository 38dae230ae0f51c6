"""The floats on which a conversion to half precision is most likely to go wrong."""

import numpy as np
import torch

from streamload.data.dtypes import as_tensor
from streamload.transforms.infer_dtypes import as_array


def hard_float32(dtype):
    """Around every value of a half-precision dtype and every tie between two, without those that overflow."""
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        exact = every.astype(np.float32)
        ties = ((exact[1:].astype(np.float64) + exact[:-1]) / 2).astype(np.float32)
    near = np.concatenate([exact, ties]).view(np.uint32)[:, None] + np.array([-1, 0, 1]).astype(np.uint32)
    anywhere = np.random.default_rng(0).integers(1 << 32, size=100_000, dtype=np.uint32)
    values = np.concatenate([near.reshape(-1), anywhere]).view(np.float32)
    return values[~(np.isinf(by_torch(values, dtype).astype(np.float32)) & np.isfinite(values))]


def by_torch(values, dtype):
    return as_array(as_tensor(values.copy()).to(getattr(torch, np.dtype(dtype).name)))


def same_bits(ours, torchs):
    """Which NaN torch gives depends on the processor, so only that it is one is compared."""
    with np.errstate(invalid="ignore"):
        nan = np.isnan(torchs)
        return (np.isnan(ours) == nan).all() and ours[~nan].tobytes() == torchs[~nan].tobytes()
