"""The fields of a packed batch."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from streamload.collate.collate import Rules, bind_field
from streamload.collate.fields import IGNORED_LABEL, LIST, Fields
from streamload.collate.pad import Pad, as_ragged
from streamload.collate.rules import Builder, Job, List, Outputs
from streamload.data import measure
from streamload.data.block import Key
from streamload.data.columns import MISSING, Array, Indices, Objects, Ragged, counting, ranges
from streamload.errors import FieldError
from streamload.kernels import extension, reference
from streamload.kernels.spans import cast_into, concatenated
from streamload.samplers.pack import PackSampler
from streamload.samplers.plan import Packing
from streamload.samplers.sampler import Sampler, plans_like
from streamload.transfer.delivery import Buffer

_MASK, _POSITIONS = "attention_mask", "position_ids"
_LARGEST_GROUP, _LONG_SEQUENCE = 16, 64
_INT64 = np.dtype(np.int64)


def bind_packed(model: Packing, sampler: Sampler, rules: Rules, fields: Fields) -> Builder:
    """The builder of batches with packings like this one. A rule may set a packed field's pad value and dtype."""
    names, is_grouped = model.fields, model.members is not None
    own = sampler if isinstance(sampler, PackSampler) else None
    eos, cuts = own.eos if own else None, own and own.too_long == "cut" and not own.split
    is_ours = plans_like(sampler, PackSampler)
    if rules.get(_MASK, True):
        problem = "is not all ones, so padding would be packed as tokens; tokenise without it"
        _check_unpacked(_MASK, fields, problem, is_grouped)
    if rules.get(_POSITIONS, True) and _POSITIONS not in names:
        _check_unpacked(
            _POSITIONS, fields, "is not 0, 1, 2 and so on, as the batch's would be; name it in by", is_grouped
        )
    columns, firsts = dict[Key, Ragged](), None
    for name in names:
        if name != _MASK:  # Given any mask, transformers lets the samples of a row see each other.
            rows, firsts = _sequences(name, fields) if is_grouped else (fields, None)
            try:
                columns[name] = as_ragged(name, rows)
            except FieldError as error:
                if not is_grouped:
                    error.add_note("if each sample has several sequences, give PackSampler(groups=True)")
                raise
            if own and not is_grouped and fields.path(name) not in fields.layout:
                _refuse_groups(name, columns[name], fields)
    pads = {name: rule if isinstance(rule := rules.get(name), Pad) else Pad() for name in columns}
    fillings: dict[Key, tuple[np.dtype[Any], float]] = {}
    for name, column in columns.items():
        pad, is_labels = pads[name], fields.is_labels(name)
        # `cross_entropy` takes no other integers.
        widens = (is_labels or name == _POSITIONS) and column.dtype.kind in "biu"
        stored = np.dtype(np.int64) if widens else column.dtype
        dtype, value = pad.filling(name, fields, stored, 1 + len(column.element_shape))
        fillings[name] = dtype, IGNORED_LABEL if is_labels and not pad.has_value else value
    kept = [_bind_kept(name, rules, fields) for name in sampler.needs().keeps]

    def build(job: Job) -> Outputs:
        packing = job.packing or model
        (_, length), shapes, lengths = packing.shape, [packing.shape] * len(job.counts), packing.lengths
        total = len(shapes) * (area := math.prod(packing.shape))
        slots = packing.slots + np.arange(0, total, area).repeat(job.counts)
        job.counters.add("real elements", int(lengths.sum()))
        job.counters.add("elements", total)
        positions, described = _describe(job, packing)
        outputs: Outputs = {}
        at_eos, sequences, samples = slots[:0], job.rows, counting(0, len(slots))
        if firsts is not None and packing.members is not None:
            sequences, samples = firsts[job.rows] + packing.members, samples - packing.members
        for name, column in columns.items():
            spans, (dtype, fill) = column.take(sequences), fillings[name]
            if not is_ours and (beyond := packing.starts + lengths > spans.lengths).any():
                raise fields.error(name, job.rows[np.argmax(beyond)], "its segment in the Packing runs past its end")
            if cuts:
                job.cut[samples[lengths < spans.lengths]] = 1
            spans.lengths = lengths
            if not packing._is_whole:
                spans.starts += packing.starts if spans.stride == 1 else packing.starts * spans.stride
            buffer = job.delivery.buffer((total, *spans.element_shape), dtype)
            job.copy(name, fields, spans, slots, buffer.array, fill)
            if eos is not None and name == names[0]:
                at_eos = (lasts := slots + lengths - 1)[buffer.array[lasts] == eos]
            if name == _POSITIONS and not spans.element_shape:
                if not pads[name].has_value:  # Padding counts up, as it does without them.
                    cast_into(buffer.array, positions.array)
                    job.copy(name, fields, spans, slots, buffer.array)
                _check_apart(buffer.array, slots, length, job, fields)
            elif fields.is_labels(name):  # Nothing is predicted from another document.
                buffer.array[at_eos if str(name).endswith("shift_labels") else slots] = IGNORED_LABEL
            outputs[name] = job.delivery.send(buffer, [(*packing.shape, *spans.element_shape)] * len(shapes))
        if _POSITIONS not in outputs:
            outputs[_POSITIONS] = job.delivery.send(positions, shapes)
        outputs.update(described)
        for builder in kept:
            outputs.update(builder(job))
        return outputs

    return build


def _describe(job: Job, packing: Packing) -> tuple[Buffer, Outputs]:
    """The positions within the segments, and the other fields that tell a model where those lie."""
    (lines, length), count, delivery = packing.shape, len(job.counts), job.delivery
    positions = delivery.buffer((count * lines * length,), _INT64)
    ids = delivery.buffer(positions.array.shape, _INT64) if packing.segment_ids else None
    entries, longest = np.array(job.counts, _INT64), np.empty(count, _INT64)
    totals = np.empty(2 * len(job.rows) + count * (lines + 1), np.int32)
    slots, lengths = (np.ascontiguousarray(each, _INT64) for each in (packing.slots, packing.lengths))
    used = (extension.native or reference).describe_segments(
        slots, lengths, entries, packing.shape, packing.align, positions.array, ids and ids.array, totals, longest
    )
    totals = totals[:used]
    if (most := packing.max_segments) is not None:
        if entries.max() > most + 1:
            raise ValueError(f"a Packing has more than its max_segments={most} segments, counting those of padding")
        # `torch.compile` specialises on a Python int, and kernels only need a bound.
        totals, own = np.full(count * (most + 1), lines * length, np.int32), totals
        totals[ranges(np.arange(0, len(totals), most + 1), entries)] = own
        entries[:], longest[:] = most + 1, length
    shapes = list(zip(entries.tolist()))
    outputs: Outputs = {"segment_ids": delivery.send(ids, [packing.shape] * count)} if ids else {}
    outputs["cu_seq_lens_q"] = delivery.send_array(totals.copy(), shapes)
    outputs["cu_seq_lens_k"] = delivery.send_array(totals, shapes)
    outputs["max_length_q"] = outputs["max_length_k"] = longest.tolist()
    return positions, outputs


def _sequences(name: Key, fields: Fields) -> tuple[Fields, Indices]:
    """A field of groups with a row for each sequence, and the first of those rows for each group."""
    members, counts = measure.sequences(fields.column(name), fields.block, name, fields.describe)
    origin = fields.block.origin.repeat(counts, axis=0)
    return fields.with_column(name, Objects(members), origin), counts.cumsum() - counts


def _refuse_groups(name: Key, column: Ragged, fields: Fields) -> None:
    """Equally long sequences look like `[time, features]`, but those are not always two or a few steps of integers."""
    if column.dtype.kind in "iu" and len(column.element_shape) == 1 and len(column) > 1:
        count, (width,) = column.lengths[0], column.element_shape
        if (count == 2 or (count <= _LARGEST_GROUP and width >= _LONG_SEQUENCE)) and (column.lengths == count).all():
            problem = (
                f"it has {count} sequences of {width} integers, as every sample has; give PackSampler(groups=True)"
            )
            raise fields.error(name, 0, problem)


def _check_unpacked(name: str, fields: Fields, problem: str, is_grouped: bool) -> None:
    """Raises if a sample's own mask or positions say anything that the packed batch would not."""
    if (column := (fields.block.columns or {}).get(name)) is None:
        return
    if isinstance(column, Objects):  # In a mix, some samples may lack the field.
        column = Objects([[] if value is None or value is MISSING else value for value in column.values])
    fields = replace(fields.with_column(name, column), layout={}, empty=set())
    fields = _sequences(name, fields)[0] if is_grouped else fields
    if not len(fields.block):
        return
    spans = as_ragged(name, fields)
    values = concatenated(spans, spans.dtype).T
    if (odd := np.nonzero(values != (1 if name == _MASK else ranges(0 * spans.lengths, spans.lengths)))[-1]).size:
        row = int(np.searchsorted(spans.lengths.cumsum(), odd.min(), "right"))
        raise fields.error(name, row, f"it {problem}, or leave it out with select")


def _check_apart(positions: Array, slots: Indices, length: int, job: Job, fields: Fields) -> None:
    """Raises if samples' own positions run on from one segment into the next."""
    if (joined := (positions[slots] == positions[slots - 1] + 1) & (slots % length > 0)).any():
        raise fields.error(
            _POSITIONS,
            job.rows[np.argmax(joined)],
            "it counts on from the segment before it, so a model would let the two see each other; "
            "begin each at 0, or leave the field out of by",
        )


def _bind_kept(name: Key, rules: Rules, fields: Fields) -> Builder:
    """Binds a field by its rule, or else as a list. In a mix, a later pool may have only samples that lack it."""
    if builder := name in rules and bind_field(name, rules, fields):
        return builder
    column, fields.layout[fields.path(name)] = fields.optional(name), LIST
    return List.of_column(name, column)
