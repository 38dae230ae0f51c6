"""Turns the bytes of images into normalized floats, with the same arithmetic on the CPU and on a GPU."""

from dataclasses import dataclass

import numpy as np
import torch

from streamload.data.columns import Array
from streamload.data.dtypes import as_tensor
from streamload.kernels.spans import cast_into

_CHUNK = 1 << 18
"""So many values are converted at a time, so that they stay in the cache from one step to the next."""


@dataclass(frozen=True)
class Normalization:
    """`(x / 255 - mean) / std` as a product and a sum, which every device rounds alike."""

    mean: Array
    std: Array
    dtype: torch.dtype

    def terms(self) -> Array:
        """The factors and the summands, as `[2, channels, 1, 1]` in the precision of the arithmetic."""
        terms = np.stack([1 / (255 * self.std), -self.mean / self.std]).reshape(2, -1, 1, 1)
        return terms.astype(np.float64 if self.dtype == torch.float64 else np.float32)

    def on_device(self, images: torch.Tensor, factors: torch.Tensor, summands: torch.Tensor) -> torch.Tensor:
        return (images * factors).add_(summands).to(self.dtype)

    def on_host(self, images: Array, out: Array) -> None:
        """Fills `out` from `[images, channels, height, width]`."""
        terms = self.terms()
        factors, summands = as_tensor(terms)
        step = max(1, _CHUNK // max(1, images[:1].size))
        scratch = None if out.dtype == terms.dtype else np.empty(images[:step].shape, terms.dtype)
        for start in range(0, len(images), step):
            part = out[start : start + step]
            wide = part if scratch is None else scratch[: len(part)]
            as_tensor(wide).copy_(as_tensor(images[start : start + step])).mul_(factors).add_(summands)
            if scratch is not None:
                cast_into(part.reshape(-1), wide.reshape(-1))
