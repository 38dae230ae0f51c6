"""Joins the samples' arrays without padding, as vision-language models take the patches of their images."""

from typing import Any

import numpy as np
import torch

from streamload.collate.fields import Fields, widened
from streamload.collate.pad import as_ragged
from streamload.collate.rules import Builder, Job, Outputs, Rule, check_dtype
from streamload.data.block import Key
from streamload.data.columns import MISSING, Indices, Objects, Ragged, ranges
from streamload.data.dtypes import as_array, numpy_dtype
from streamload.transfer.delivery import host_tensors


class Cat(Rule):
    """Joins all samples' arrays, or their lists of arrays, along the first axis. A sample may have none.

    Nested lists of numbers are one array, so `[[1, 4, 4], [1, 2, 2]]` gives two rows, as `image_grid_thw` needs.
    A batch without any has an empty tensor, with the field's dtype and other axes once some array has shown them.

    Args:
        lengths: Add `<field>_lengths`, or a field of this name: each sample's part of that axis, kept on the CPU.
        dtype: The field's dtype, which wins over the loader's.
    """

    def __init__(self, *, lengths: bool | str = False, dtype: torch.dtype | None = None) -> None:
        if not isinstance(lengths, str | bool):
            raise TypeError(f"lengths must be a name or True, not {lengths!r}")
        self.lengths, self.dtype = lengths, check_dtype(dtype)

    def bind(self, name: Key, fields: Fields) -> Builder:
        if fields.has_views(name):
            fields = fields.with_column(name, Objects([each.swapaxes(0, 1) for each in fields.column(name).tolist()]))
        parts, counts = _parts(name, fields)
        firsts, shape = counts.cumsum() - counts, parts.element_shape
        if fields.path(name) in fields.empty:  # Later batches must not be held to the type of nothing.
            dtype = numpy_dtype(self.dtype) if self.dtype else widened(parts.dtype, fields.floats_of(name))
        else:
            dtype = fields.dtype(name, parts.dtype, 1 + len(shape), self.dtype)
            fields.note_shape(name, shape)

        def build(job: Job) -> Outputs:
            own = counts[job.rows]
            spans = parts.take(ranges(firsts[job.rows], own))
            slots = np.append(0, spans.lengths.cumsum())
            borders = slots[np.append(0, own.cumsum())]
            buffer = job.delivery.buffer((int(slots[-1]), *shape), dtype)
            job.copy(name, fields, spans, slots[:-1], buffer.array, rows=job.rows.repeat(own))
            outputs = {
                name: job.delivery.send(buffer, [(size, *shape) for size in np.diff(borders[job.bounds]).tolist()])
            }
            for added in self.added(name):
                outputs[added] = host_tensors(np.diff(borders), [(count,) for count in job.counts])
            return outputs

        return build


def _parts(name: Key, fields: Fields) -> tuple[Ragged, Indices]:
    """All arrays of a field, and how many each row has."""
    if not isinstance(column := fields.optional(name), Objects):
        return as_ragged(name, fields, numbers=True), np.ones(len(column), np.int64)
    found = list(map(_members, column.values))
    filled = [[each for each in own if not hasattr(each, "__len__") or len(each)] for own in found]
    counts = np.fromiter(map(len, filled), np.int64, len(filled))
    if counts.any():
        members = Objects([each for own in filled for each in own])
        origin = fields.block.origin.repeat(counts, axis=0)
        return as_ragged(name, fields.with_column(name, members, origin), numbers=True), counts
    if isinstance(typed := fields.with_column(name, Objects([[]]), fields.block.origin[:1]).typed(name), Ragged):
        return typed, counts
    arrays = (as_array(each) for own in found for each in own if hasattr(each, "shape"))
    return Ragged.from_arrays([next((each for each in arrays if each is not None), np.empty(0, np.float32))]), counts


def _members(value: Any) -> list[Any]:
    """A sample's arrays. Nested lists of numbers are one, unless they are jagged."""
    if value is None or value is MISSING:
        return []
    if isinstance(value, list | tuple) and value and (getattr(value[0], "ndim", 0) > 0 or as_array(value) is None):
        return list(value)
    return [value[None] if getattr(value, "ndim", None) == 0 else value]
