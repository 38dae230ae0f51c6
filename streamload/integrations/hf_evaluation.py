"""Makes a Hugging Face `Trainer`'s evaluation loop score each of a loader's rows once, and give them in order.

That loop gathers from all ranks at every step, and takes their batches to be equally many and equally large. So here a
rank that has run out takes idle steps, and what is gathered is cut to the rows that count.
"""

import warnings
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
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
        sorts: Note where the rows are stored, for `in_stored_order`. That starts a thread for each batch.
    """

    def __init__(self, loader: Loader, *, counts: bool, sorts: bool) -> None:
        self._loader, self._counts, self._sorts = loader, counts, sorts
        self._keys: list[Any] = []
        """The `Origin.order` of the samples that count, as they are gathered."""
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
            own = 0 if self.idle else batch_rows(batch)
            own_keys = self._keys_of_last_batch(own) if own and self._sorts else []
            coming = next(batches, None)
            sizes, rows, keys = zip(*from_all((batch_rows(coming), own, own_keys)), strict=True)
            self.rows, self.is_last = self.rows + sum(rows), not any(sizes)
            self._keys += chain(*keys)
            if isinstance(batch, Mapping) and "cu_seq_lens_q" in batch:  # Packed rows have no stored order.
                self._sorts = False
            yield batch.copy() if type(batch) is dict else batch  # The trainer may take the labels out.

    def _keys_of_last_batch(self, rows: int) -> list[tuple[int, ...] | None]:
        keys = [origin.order for origin in self._loader.origins()]
        return keys * rows if len(keys) == 1 else keys  # An item may be a whole batch.

    def in_stored_order(self, outputs: tuple[Any, ...], *, joined: bool) -> tuple[Any, ...]:
        """Sorts the rows of all the outputs, or of none, so that predictions stay with their labels.

        Args:
            outputs: Each is nested arrays or None. Unless `joined`, it is a list of these, with one for each step.
        """
        if not self._sorts:
            return outputs
        try:
            if None in self._keys:
                raise _NotRows("rows were packed, or a batched map changed their number after a shuffle or sampler")
            order = sorted(range(len(self._keys)), key=self._keys.__getitem__)
            if order == list(range(len(order))):
                return outputs
            if joined:
                return tuple(_sorted([outputs], order)[0])
            return tuple(each and _sorted(each, order) for each in outputs)
        except _NotRows as error:
            warnings.warn(f"the predictions are in the order of delivery, not in stored order: {error}", stacklevel=2)
            return outputs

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


class _NotRows(Exception):
    """An output's rows cannot be matched with stored samples."""


def _sorted(batches: list[Any], order: list[int]) -> list[Any]:
    """Batches of nested arrays, with as many rows each as before, and the rows of all in this order."""
    if (first := batches[0]) is None:
        return batches
    if isinstance(first, Mapping):
        values = _sorted([[batch[key] for key in first] for batch in batches], order)
        return [type(first)(dict(zip(first, each, strict=True))) for each in values]  # type: ignore[call-arg]
    if isinstance(first, list | tuple):
        if len(set(map(len, batches))) > 1:
            raise _NotRows("an output is a list whose length differs between batches")
        members = [_sorted(list(each), order) for each in zip(*batches, strict=True)]
        return [type(first)(member[step] for member in members) for step in range(len(batches))]
    sizes = [len(np.atleast_1d(batch)) for batch in batches]
    if sum(sizes) != len(order):
        raise _NotRows(f"an output has {sum(sizes)} rows for {len(order)} samples")
    if len(batches) == 1:
        return [first[order]]
    rows = [row for batch in batches for row in np.atleast_1d(batch)]
    ordered = (rows[place] for place in order)
    return [_stacked(list(islice(ordered, size))) for size in sizes]


def _stacked(rows: list[Any]) -> Any:
    """The arrays as one, with the trainer's padding at the end of each axis."""
    shape, dtype = map(max, zip(*(row.shape for row in rows), strict=True)), rows[0].dtype
    stacked = np.full((len(rows), *shape), _PADDING if dtype.kind in "if" else 0, dtype)
    for place, row in enumerate(rows):
        corner: Any = (place, *map(slice, row.shape))
        stacked[corner] = row
    return stacked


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
