"""The fields of a packed batch."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from streamload.collate.fields import LIST, Fields
from streamload.collate.pad import Pad, as_ragged
from streamload.collate.rules import Builder, Job, List
from streamload.data.block import Key
from streamload.data.columns import Indices, Ragged
from streamload.errors import FieldError
from streamload.kernels.spans import copy_spans
from streamload.samplers.plan import aligned

IGNORED_LABEL = -100


def bind_packed(names: Sequence[Key], keep: Sequence[Key], rules: dict[Key, Pad], fields: Fields) -> Builder:
    """The builder of packed batches of the fields `names`. A rule may set a field's pad value and dtype."""
    columns = {name: as_ragged(name, fields) for name in names}
    pads = {name: rules.get(name) or Pad() for name in columns}
    if "labels" in pads and not pads["labels"].has_value:
        pads["labels"] = Pad(value=IGNORED_LABEL, dtype=pads["labels"].dtype)
    dtypes = {}
    for name, column in columns.items():
        # `cross_entropy` takes no other integers.
        stored = np.dtype(np.int64) if name == "labels" and column.dtype.kind in "biu" else column.dtype
        dtypes[name] = pads[name].padded_dtype(name, fields, stored, 1 + len(column.element_shape))
    kept = [_bind_kept(name, fields) for name in keep]

    def build(job: Job) -> dict[Key, list[Any]]:
        packings = job.packings
        rows, length = shape = packings[0].shape
        area, positions = rows * length, np.arange(length, dtype=np.int64)
        starts = np.concatenate([packing.starts for packing in packings])
        lengths = np.concatenate([packing.lengths for packing in packings])
        slots = np.concatenate([packing.slots + index * area for index, packing in enumerate(packings)])
        count, total = len(packings), len(packings) * area
        padded = aligned(lengths, packings[0].align)
        _check_segments(job, starts, lengths, padded, slots, area, length)
        job.counters.add("real elements", int(lengths.sum()))
        job.counters.add("elements", total)
        outputs: dict[Key, list[Any]] = {}
        for name, column in columns.items():
            spans = column.take(job.rows)
            if (beyond := starts + lengths > spans.lengths).any():
                raise fields.error(name, job.rows[np.argmax(beyond)], "its segment in the Packing runs past its end")
            spans = replace(spans, starts=spans.starts + starts * spans.stride, lengths=lengths)
            buffer = job.delivery.buffer((total, *spans.element_shape), dtypes[name])
            job.copy(name, fields, spans, slots, buffer.array, pads[name].value)
            if name == "labels":
                buffer.array[slots] = IGNORED_LABEL
            outputs[name] = job.delivery.send(buffer, [(*shape, *spans.element_shape)] * count)
        borders = np.unique(np.concatenate([slots, slots + padded, np.arange(0, total + 1, length)]))
        sizes = np.diff(borders)
        buffer = job.delivery.buffer((total,), positions.dtype)
        copy_spans(Ragged.from_spans(positions, np.zeros_like(sizes), sizes), borders[:-1], buffer.array)
        outputs["position_ids"] = job.delivery.send(buffer, [shape] * count)
        firsts = np.searchsorted(borders, np.arange(count + 1) * area).tolist()
        totals = [borders[first : last + 1] - borders[first] for first, last in pairwise(firsts)]
        longest = np.maximum.reduceat(sizes, firsts[:-1]).tolist()
        if (most := packings[0].max_segments) is not None:
            if max(map(len, totals)) > most + 1:
                raise ValueError(f"a Packing has more than its max_segments={most} segments, counting those of padding")
            # `torch.compile` specialises on a Python int, and kernels only need a bound.
            totals, longest = (
                [np.append(each, np.full(most + 1 - len(each), area)) for each in totals],
                [length] * count,
            )
        for side in "qk":
            flat = np.concatenate(totals).astype(np.int32)
            outputs[f"cu_seq_lens_{side}"] = job.delivery.send_array(flat, [each.shape for each in totals])
        outputs["max_length_q"] = outputs["max_length_k"] = longest
        for builder in kept:
            outputs.update(builder(job))
        return outputs

    return build


def _bind_kept(name: Key, fields: Fields) -> Builder:
    """Binds a field as a list. In a mix, a later pool may have only samples that lack it."""
    try:
        builder = List().bind(name, fields)
    except FieldError:
        if fields.path(name) not in fields.layout:
            raise
        return lambda job: {name: [[None] * count for count in job.counts]}
    fields.layout[fields.path(name)] = LIST
    return builder


def _check_segments(
    job: Job, starts: Indices, lengths: Indices, padded: Indices, slots: Indices, area: int, length: int
) -> None:
    """Raises unless the segments of a user's packings lie in order, each inside one row of its own batch."""
    if not len(starts) == len(lengths) == len(slots) == len(job.rows):
        raise ValueError("a Packing needs one start, one length and one slot for each row of its plan")
    stops, batches = slots + padded, np.repeat(np.arange(len(job.counts)), job.counts)
    outside = (np.minimum(starts, lengths) < 0) | (slots // area != batches) | (slots % length + padded > length)
    if outside.any() or (stops[:-1] > slots[1:]).any():
        raise ValueError("the segments of a Packing must follow each other, and each must lie inside one row")
