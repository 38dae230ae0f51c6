"""Rules that make one field of a batch, and the simple ones among them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
import torch

from streamload.collate.fields import Fields
from streamload.data.block import Block, Key
from streamload.data.columns import MISSING, Array, Column, Fixed, Indices, Objects, Ragged
from streamload.data.copies import own_copies
from streamload.data.dtypes import numpy_dtype
from streamload.kernels.spans import CastError, copy_spans
from streamload.samplers.plan import Packing
from streamload.stats import Counters
from streamload.transfer.delivery import Buffer, Delivery
from streamload.transfer.normalize import Normalization
from streamload.transforms.infer_dtypes import infer

_TO_NORMALIZE = (
    "normalize needs equal shapes, so give the decoder size= and for a video frames=, "
    "or use Pad() and normalize the batch yourself"
)


@dataclass
class Job:
    """Several batches of one pool. They are built together, since small batches cost more in calls than in bytes."""

    block: Block
    packing: Packing | None
    """In packed batches, a segment for each of `rows`."""
    rows: Indices
    counts: list[int]
    delivery: Delivery
    counters: Counters
    batch_first: bool = True
    seed: tuple[int, ...] = (0,)
    """That of the first batch. Its last number is the step."""
    members: dict[int, Indices] = field(default_factory=dict)
    """For each batch that was made from a row that is a list of samples: their origins, in the batch's order."""
    cut: Array = field(init=False)
    """For each row, how many samples it has of which a field was cut short. Only a list of samples has several."""
    bounds: list[int] = field(init=False)
    """Where each batch starts in `rows`, followed by where the last one ends."""

    def __post_init__(self) -> None:
        self.cut = np.frombuffer(bytearray(8 * len(self.rows)), np.int64)  # np.zeros would let go of the GIL.
        self.bounds = list(accumulate(self.counts, initial=0))

    def of_nested(self, block: Block) -> "Job":
        """The same job for the members of a field."""
        job = replace(self, block=block)
        job.cut = self.cut
        return job

    def split(self, values: list[Any]) -> list[list[Any]]:
        """Cuts a list with a value for each row into a list for each batch."""
        return [values[start:stop] for start, stop in pairwise(self.bounds)]

    @cached_property
    def samples(self) -> list[list[Any]]:
        return self.split(self.block.take(self.rows).with_own_values().to_samples())

    def copy(
        self,
        name: Key,
        fields: Fields,
        spans: Ragged,
        slots: Indices,
        out: Array,
        fill: float | None = None,
        mask: Array | None = None,
        rows: Indices | None = None,
    ) -> None:
        """Runs `copy_spans` with a span for each of these rows, or else of the job's. An error names the row."""
        try:
            copy_spans(spans, slots, out, fill, mask)
        except CastError as error:
            raise fields.error(name, (self.rows if rows is None else rows)[error.index], str(error)) from None


Outputs: TypeAlias = dict[Key, Iterable[Any]]
Builder: TypeAlias = Callable[[Job], Outputs]
"""Gives each batch's value, for the rule's own field and for any that it adds."""


class Rule(ABC):
    """How one field of the samples becomes a field of the batch."""

    dtype: torch.dtype | None = None
    lengths: bool | str = False
    """Whether it adds a field of lengths, which stay on the CPU. That is the last of `added`."""

    def added(self, name: Key) -> list[str]:
        """The names of the fields that it adds beside its own."""
        return [f"{name}_lengths" if self.lengths is True else self.lengths] if self.lengths else []

    @abstractmethod
    def bind(self, name: Key, fields: Fields) -> Builder:
        """Checks the pool's values, once for all its batches."""


def check_floating(dtype: torch.dtype | None) -> torch.dtype | None:
    """Checks a loader's `dtype=`."""
    if check_dtype(dtype) is not None and not (dtype and dtype.is_floating_point):
        raise ValueError(f"dtype is for floating fields, so it cannot be {dtype}; a rule's own dtype can")
    return dtype


def check_dtype(dtype: torch.dtype | None) -> torch.dtype | None:
    if dtype is None:
        return None
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch dtype such as torch.float16, not {dtype!r}")
    try:
        numpy_dtype(dtype)
    except TypeError:
        raise ValueError(f"batches cannot be made in {dtype}") from None
    return dtype


class Stack(Rule):
    """Stacks numbers, or arrays of one shape.

    Args:
        dtype: It wins over the loader's.
        normalize: `(mean, std)`, each a number or one for each channel. uint8 images `[channels, height, width]`, or
            views or clips of them, become `(x / 255 - mean) / std`, by default in float32. A GPU converts them itself.
    """

    def __init__(
        self,
        *,
        dtype: torch.dtype | None = None,
        normalize: tuple[float | Sequence[float], float | Sequence[float]] | None = None,
    ) -> None:
        self.dtype = check_dtype(dtype)
        self._moments = None if normalize is None else _checked_moments(normalize)
        if self._moments and dtype and not dtype.is_floating_point:
            raise ValueError(f"normalize gives floats, so dtype cannot be {dtype}")

    def bind(self, name: Key, fields: Fields) -> Builder:
        column = infer(fields.column(name))
        remedy = _TO_NORMALIZE if self._moments else "Stack() needs equal shapes, and Pad() does not"
        if isinstance(column, Objects):
            fields.refuse(name, column, ragged_axes=(), remedy=_TO_NORMALIZE if self._moments else None)
        axes = column.values.ndim - 1 if isinstance(column, Fixed) else 1 + len(column.element_shape)
        normalization = self._normalization(name, fields, column)
        dtype = fields.dtype(name, column.dtype, axes, normalization.dtype if normalization else self.dtype)
        values = np.ascontiguousarray(column.values) if isinstance(column, Fixed) else None

        stored = column.dtype if normalization else dtype
        spare = values if isinstance(column, Fixed) and column.is_spare and column.dtype == stored else None

        def send(job: Job, buffer: Buffer, shapes: list[tuple[int, ...]]) -> Outputs:
            if normalization:
                return {name: job.delivery.send_normalized(buffer, shapes, normalization)}
            return {name: job.delivery.send(buffer, shapes)}

        def build(job: Job) -> Outputs:
            is_whole = spare is not None and job.rows.tolist() == list(range(len(spare)))
            if spare is not None and is_whole and (buffer := job.delivery.adopt(spare)):
                return send(job, buffer, [spare.shape])
            if values is not None:  # Each row is one element of the column's array.
                spans = Ragged.from_spans(values, job.rows, np.ones_like(job.rows))
                shapes = [(count, *spans.element_shape) for count in job.counts]
            else:
                assert isinstance(column, Ragged)
                spans = column.take(job.rows)
                shapes = _stacked_shapes(name, fields, spans, job, remedy)
            ends = np.cumsum(spans.lengths)
            buffer = job.delivery.buffer((int(ends[-1]), *spans.element_shape), stored)
            job.copy(name, fields, spans, ends - spans.lengths, buffer.array)
            return send(job, buffer, shapes)

        return build

    def _normalization(self, name: Key, fields: Fields, column: Fixed | Ragged) -> Normalization | None:
        """Checks that the values are images with the right channels, if they are to be normalized."""
        if self._moments is None:
            return None
        mean, std = self._moments
        if column.dtype != np.uint8:
            raise fields.error(name, 0, f"it is {column.dtype}, but normalize takes uint8 values from 0 to 255")
        row = 0
        if isinstance(column, Fixed):
            shape = column.values.shape[1:]
        else:  # An image's channels are its length, which may differ from row to row.
            row = int(np.argmax(column.lengths != mean.size)) if len(column.element_shape) == 2 else 0
            shape = (int(column.lengths[row]), *column.element_shape)
        if len(shape) < 3 or (mean.ndim and shape[-3] != mean.size):
            wanted = f"{mean.size if mean.ndim else 'channels'}, height, width"
            raise fields.error(name, row, f"its shape is {shape}, but normalize needs [{wanted}] or [time, {wanted}]")
        return Normalization(mean, std, self.dtype or fields.floats or torch.float32)


def _checked_moments(normalize: Any) -> tuple[Array, Array]:
    """The mean and the standard deviation in one shape, which has no axis if they are for any number of channels."""
    problem = f"normalize must be (mean, std), each a number or one for each channel, not {normalize!r}"
    try:
        mean, std = (np.array(each.tolist() if hasattr(each, "tolist") else each, np.float64) for each in normalize)
    except (TypeError, ValueError):
        raise ValueError(problem) from None
    if max(mean.ndim, std.ndim) > 1 or not mean.size * std.size or (mean.ndim and std.ndim and mean.size != std.size):
        raise ValueError(problem)
    mean, std = np.broadcast_arrays(mean, std)
    if not (np.isfinite([mean, std]).all() and (std > 0).all()):
        raise ValueError(f"normalize needs a finite mean and a std above zero, not {normalize!r}")
    if (mean > 1).any():
        raise ValueError(f"normalize's mean is for values from 0 to 1, so divide {normalize!r} by 255")
    return mean, std


def _stacked_shapes(name: Key, fields: Fields, spans: Ragged, job: Job, remedy: str) -> list[tuple[int, ...]]:
    """The shape of each batch. It is an error if the rows of one differ in length."""
    firsts, element_shape = np.repeat(job.bounds[:-1], job.counts), spans.element_shape
    if (differs := spans.lengths != spans.lengths[firsts]).any():
        row = int(np.argmax(differs))
        raise fields.error(
            name,
            job.rows[row],
            f"its shape is {(int(spans.lengths[row]), *element_shape)}, but that of "
            f"{fields.describe(fields.block.origin[job.rows[firsts[row]]])} is "
            f"{(int(spans.lengths[firsts[row]]), *element_shape)}; {remedy}",
        )
    return [(*shape, *element_shape) for shape in zip(job.counts, spans.lengths[job.bounds[:-1]].tolist(), strict=True)]


class List(Rule):
    """Gives the values as a plain list, with None where a sample lacks the field."""

    def bind(self, name: Key, fields: Fields) -> Builder:
        return self.of_column(name, fields.column(name))

    @staticmethod
    def of_column(name: Key, column: Column) -> Builder:
        def build(job: Job) -> Outputs:
            values = column.take(job.rows).tolist()
            values = own_copies(values) if isinstance(column, Objects) else values
            return {name: job.split([None if value is MISSING else value for value in values])}

        return build


class Function(Rule):
    """A user's function from the list of samples to the field."""

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self._function = function

    def bind(self, name: Key, fields: Fields) -> Builder:
        def build(job: Job) -> Outputs:
            what = f"the collate rule for {fields.path(name)!r}"
            named = call_on_batches(lambda samples: {name: self._function(samples)}, what, job, fields)
            return {name: [each[name] for each in named]}

        return build


def call_on_batches(function: Callable[[list[Any]], Any], what: str, job: Job, fields: Fields) -> list[Any]:
    """Calls a user's function on each batch's samples and sends the results. `what` names it in errors."""
    results = []
    job.delivery.exempt(typed=fields.boxes, on_host=())
    for samples, first in zip(job.samples, job.bounds, strict=False):
        try:
            results.append(job.delivery.take(function(list(samples))))
        except Exception as error:
            row = fields.describe(job.block.origin[job.rows[first]])
            error.add_note(f"in {what}, on the batch that begins with {row}")
            raise
    return list(job.delivery.send_taken(results))
