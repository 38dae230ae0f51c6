"""Makes a Hugging Face `Trainer`'s evaluation loop score each of a loader's rows once.

That loop gathers from all ranks at every step, and takes their batches to be equally many and equally large. So here a
rank that has run out takes idle steps, and what is gathered is cut to the rows that count.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import pad
from transformers.trainer_pt_utils import find_batch_size

from streamload import Loader, StreamloadError

_PADDING = -100


class Evaluation:
    """One pass over a loader, with as many steps on every rank as the longest has.

    Args:
        loader: It must have `uneven="exact"`.
        counts: This rank's rows count. Of the ranks that get the same batches, only one's do.
    """

    def __init__(self, loader: Loader, counts: bool) -> None:
        self._loader, self._counts = loader, counts
        self.idle = False
        """The current batch only keeps this rank in step."""
        self.is_last = False
        self.rows = 0
        """The rows that count, on all ranks, so far."""
        self.loss_rows: int | None = None
        """If set, the next value to be gathered is the loss of a batch of so many rows."""

    def __iter__(self) -> Iterator[Any]:
        batches, batch = iter(self._loader), None
        coming = next(batches, None)
        sizes = from_all(batch_rows(coming))
        if any(sizes) and not all(sizes):  # A rank without any batch needs one for its idle steps.
            lent = from_all(_on_cpu(coming) if sizes.index(max(sizes)) == dist.get_rank() else None)
            batch = next(each for each in lent if each is not None)
        while any(sizes):
            self.idle = coming is None or not self._counts
            batch = batch if coming is None else coming
            coming = next(batches, None)
            own = 0 if self.idle else batch_rows(batch)
            sizes, rows = zip(*from_all((batch_rows(coming), own)), strict=True)
            self.rows, self.is_last = self.rows + sum(rows), not any(sizes)
            yield batch.copy() if type(batch) is dict else batch  # The trainer may take the labels out.

    def gather(self, values: Any) -> Any:
        """The rows that count, from all ranks, padded to one shape. The values may be nested."""
        if self.loss_rows is not None:  # The trainer has repeated it for its own idea of the batch size.
            values, self.loss_rows = values[:1].repeat(self.loss_rows), None
        if isinstance(values, list | tuple):
            return type(values)(map(self.gather, values))
        if isinstance(values, dict):
            return type(values)({key: self.gather(each) for key, each in values.items()})
        if not isinstance(values, torch.Tensor) or not dist.is_initialized():
            return values
        own = values.reshape(values.shape or (1,))[: 0 if self.idle else None]
        shapes = from_all(tuple(own.shape))
        if len(set(map(len, shapes))) > 1:
            raise StreamloadError(f"the ranks' outputs have the shapes {shapes}, which cannot be joined")
        largest = [max(sizes) for sizes in zip(*shapes, strict=True)]
        if not all(largest):
            return own
        parts = [own.new_empty(largest) for _ in shapes]
        dist.all_gather(parts, _padded(own, largest).contiguous())
        return torch.cat([part[: shape[0]] for part, shape in zip(parts, shapes, strict=True)])


def _padded(tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """The tensor with the trainer's padding at the end of each axis."""
    if not tensor.numel():
        return tensor.new_full(shape, _PADDING if tensor.dtype.is_signed else 0)
    widths = [
        width for size, wanted in zip(tensor.shape[::-1], shape[::-1], strict=True) for width in (0, wanted - size)
    ]
    return pad(tensor, widths, value=_PADDING if tensor.dtype.is_signed else 0)


def from_all(value: Any) -> Any:
    """Every rank's value."""
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def batch_rows(batch: Any) -> int:
    """The rows of a batch, or 0 for None."""
    return 0 if batch is None else find_batch_size(batch) or 1


def _on_cpu(batch: Any) -> Any:
    return {key: each.cpu() if isinstance(each, torch.Tensor) else each for key, each in batch.items()}
