"""Padding, with masks and lengths."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from streamload import arguments
from streamload.collate.fields import IGNORED_LABEL, Fields
from streamload.collate.rules import Builder, Job, Outputs, Rule, check_dtype
from streamload.data.block import Key
from streamload.data.columns import Array, Fixed, Indices, Objects, Ragged, common_dtype, is_floating
from streamload.data.dtypes import as_array, numpy_dtype
from streamload.errors import FieldError
from streamload.kernels import recycler
from streamload.kernels.spans import CastError, cast, holds
from streamload.samplers.plan import aligned
from streamload.transfer.delivery import Buffer, host_tensors
from streamload.transforms.infer_dtypes import as_arrays, infer

Sizes: TypeAlias = int | Sequence[int | None] | None
Shape: TypeAlias = tuple[int, ...]
_BOOL = np.dtype(np.bool_)


class _Unset(int):
    """The default pad value, which is 0 but can be told from one that was given."""


_UNSET = _Unset(0)


def as_ragged(name: Key, fields: Fields, *, numbers: bool = False) -> Ragged:
    """A field's arrays. With `numbers`, a single number counts as one element."""
    column = infer(fields.typed(name))
    if isinstance(column, Objects):
        values = [np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value for value in column.values]
        arrays = as_arrays(values)
        if arrays is None or len({array.shape[1:] for array in arrays}) > 1 or not all(array.ndim for array in arrays):
            fields.refuse(name, Objects(values))
        column = Ragged.from_arrays(arrays)
    if isinstance(column, Fixed) and column.values.ndim == 1:
        if not numbers:
            fields.refuse(name, column)
        column = Fixed(column.values[:, None])
    return column.ragged() if isinstance(column, Fixed) else column


class Pad(Rule):
    """Pads arrays to the longest in the batch.

    Args:
        value: What to pad with. A value that the dtype cannot hold is an error. By default it is 0, but -100 for
            integers named `labels` or `shift_labels`, which become int64 if they are unsigned.
        length: Pad or cut to this size. With several axes, sizes may be given for each.
        max_length: Cut to this size.
        multiple: Round the padded size up to a multiple of this.
        side: Where the padding goes. Cutting always keeps the start, and is counted in `Stats.truncated`.
        axes: The sample's ragged axis, or several.
        dtype: The field's dtype, which wins over the loader's.
        mask: The name of a bool field to add, true on real steps.
        lengths: Add `<field>_lengths`, or a field of this name, kept on the CPU.
    """

    def __init__(
        self,
        *,
        value: float = _UNSET,
        length: Sizes = None,
        max_length: Sizes = None,
        multiple: Sizes = 1,
        side: Literal["right", "left"] = "right",
        axes: int | Sequence[int] = 0,
        dtype: torch.dtype | None = None,
        mask: str | None = None,
        lengths: bool | str = False,
    ) -> None:
        listed = axes if isinstance(axes, Sequence) else [axes]
        self.axes = tuple(arguments.integer("axes", axis, -64) for axis in listed)
        if not self.axes or len(set(self.axes)) < len(self.axes):
            raise ValueError(f"axes must name at least one axis, and each only once, not {axes!r}")
        self._length, self._multiple = self._sizes("length", length), self._sizes("multiple", multiple)
        self._max_length = self._sizes("max_length", max_length)
        for fixed, most, factor in zip(self._length, self._max_length, self._multiple, strict=True):
            if fixed and (most or fixed % (factor or 1)):
                raise ValueError(
                    "length fixes the size, so it allows no max_length, and must be a multiple of multiple"
                )
        self._left = arguments.choice("side", side, "right", "left") == "left"
        if not isinstance(value, int | float | np.number):
            raise TypeError(f"value must be a number, not {value!r}")
        self.has_value = value is not _UNSET
        self.value: float = value if self.has_value else 0
        self.dtype = check_dtype(dtype)
        if dtype is not None and not holds(numpy_dtype(dtype), value):
            raise ValueError(f"{dtype} cannot hold the pad value {value}")
        if not isinstance(mask, str | None) or not isinstance(lengths, str | bool):
            raise TypeError(f"mask must be a name, and lengths a name or True, not {mask!r} and {lengths!r}")
        self.mask, self.lengths = mask, lengths

    def _sizes(self, name: str, given: Sizes) -> list[int | None]:
        sizes = list(given) if isinstance(given, list | tuple) else [given] * len(self.axes)
        if len(sizes) != len(self.axes):
            raise ValueError(f"{name} needs one size, or one for each of the {len(self.axes)} axes, not {given!r}")
        return [arguments.optional_integer(name, size) for size in sizes]

    @property
    def cuts(self) -> bool:
        return any(self._length) or any(self._max_length)

    def added(self, name: Key) -> list[str]:
        """The names of the mask and the lengths, where they are asked for."""
        return ([self.mask] if self.mask else []) + super().added(name)

    def filling(self, name: Key, fields: Fields, stored: np.dtype[Any], axes: int) -> tuple[np.dtype[Any], float]:
        """The field's dtype in the batch, and its pad value."""
        dtype, value = fields.dtype(name, stored, axes, self.dtype), self.value
        # Floats are no classes, and no loss passes over -100 among them.
        if not self.has_value and fields.is_labels(name) and not (is_floating(stored) and is_floating(dtype)):
            value = IGNORED_LABEL
            dtype = dtype if self.dtype or holds(dtype, value) else np.dtype(np.int64)
        if not holds(dtype, value):
            raise FieldError(
                f"field {fields.path(name)!r} is {dtype.name}, which cannot hold the pad value {value}; "
                "give Pad another value or a dtype"
            )
        return dtype, value

    def widths(self, lengths: Indices, index: int) -> Indices:
        """The sizes to which these lengths are cut and padded, along the axis `axes[index]`."""
        if fixed := self._length[index]:
            return np.full_like(lengths, fixed)
        return aligned(np.minimum(lengths, self._max_length[index] or 2**62), self._multiple[index] or 1)

    def bind(self, name: Key, fields: Fields) -> Builder:
        if self.axes == (0,) and fields.has_views(name):
            (rule := copy.copy(self)).axes = (1,)
            return rule.bind(name, fields)
        if self.axes != (0,):
            column = fields.typed(name)
            return self._bind_axes(name, fields, column.views() if isinstance(column, Ragged) else column.tolist())
        spans = as_ragged(name, fields)
        return self._bind_spans(name, fields, spans.dtype, spans.element_shape, lambda job: spans.take(job.rows))

    def _bind_spans(
        self, name: Key, fields: Fields, stored: np.dtype[Any], element_shape: Shape, select: Callable[[Job], Ragged]
    ) -> Builder:
        """The builder for rows that are ragged in their first axis alone. It pads a whole job in one copy."""
        dtype, fill = self.filling(name, fields, stored, 1 + len(element_shape))
        fields.note_shape(name, element_shape)

        def build(job: Job) -> Outputs:
            spans = select(job)
            lengths, widths = self._measure(spans.lengths[:, None], job)
            spans.lengths, row_widths = lengths[:, 0], widths[:, 0].repeat(job.counts)
            ends = row_widths.cumsum()
            slots = ends - (spans.lengths if self._left else row_widths)
            buffer = _buffer(job, (int(ends[-1]), *element_shape), dtype)
            mask = _buffer(job, (int(ends[-1]),), _BOOL) if self.mask else None
            job.copy(name, fields, spans, slots, buffer.array, fill, mask.array if mask else None)
            shapes = list(zip(job.counts, widths[:, 0].tolist(), *map(repeat, element_shape), strict=False))
            return self._outputs(name, job, buffer, shapes, mask, lengths, widths)

        return build

    def _bind_axes(self, name: Key, fields: Fields, values: list[Any]) -> Builder:
        """The builder for rows that are ragged in other axes, or in several. It pads them one by one."""
        arrays = as_arrays(list(map(_rectangular, values)) if self.axes == (0, 1) else values)
        if arrays is None or len({array.ndim for array in arrays}) > 1:
            fields.refuse(name, Objects(values), tuple(range(64)))
        ndim = arrays[0].ndim
        if not all(-ndim <= axis < ndim for axis in self.axes):
            raise fields.error(name, 0, f"its shape is {arrays[0].shape}, so Pad cannot have axes={self.axes}")
        axes = [axis % ndim for axis in self.axes]
        if len(set(axes)) < len(axes):
            raise fields.error(name, 0, f"its shape is {arrays[0].shape}, so axes={self.axes} names one axis twice")
        sizes = np.array([array.shape for array in arrays])
        if (np.delete(sizes != sizes[0], axes, axis=1)).any():
            fields.refuse(name, Objects(arrays), tuple(axes))
        dtype, fill = self.filling(name, fields, arrays[0].dtype, ndim)
        fields.note_shape(name, tuple(0 if axis in axes else size for axis, size in enumerate(arrays[0].shape))[1:])

        def build(job: Job) -> Outputs:
            lengths, widths = self._measure(sizes[job.rows][:, axes], job)
            padded = np.tile(sizes[0], (len(widths), 1))
            padded[:, axes] = widths
            shapes = [(count, *shape) for count, shape in zip(job.counts, padded.tolist(), strict=True)]
            buffer = _buffer(job, (sum(map(math.prod, shapes)),), dtype)
            buffer.array[:] = fill
            holes = _jagged(values, job, axes)
            targets = (target for batch in _views(buffer.array, shapes) for target in batch)
            for index, (row, target, kept) in enumerate(zip(job.rows.tolist(), targets, lengths.tolist(), strict=True)):
                source, place = [slice(None)] * ndim, [slice(None)] * ndim
                for axis, size in zip(axes, kept, strict=True):
                    source[axis] = slice(size)
                    place[axis] = slice(target.shape[axis] - size, None) if self._left else slice(size)
                try:
                    target[tuple(place)] = cast(arrays[row][tuple(source)], dtype)
                except CastError as error:
                    raise fields.error(name, row, str(error)) from None
                if index in holes:
                    target[tuple(place)][~holes[index][tuple(map(slice, kept))]] = fill
            mask = self._axes_mask(job, lengths, widths, holes) if self.mask else None
            return self._outputs(name, job, buffer, shapes, mask, lengths, widths)

        return build

    def _measure(self, lengths: Indices, job: Job) -> tuple[Indices, Indices]:
        """Each row's kept lengths, and each batch's padded ones, by axis."""
        if self.cuts:
            limits = [fixed or most or 2**62 for fixed, most in zip(self._length, self._max_length, strict=True)]
            job.cut |= (lengths > limits).any(axis=1)
            lengths = np.minimum(lengths, limits)
        widths = np.maximum.reduceat(lengths, job.bounds[:-1], axis=0)
        for index in range(len(self.axes)):
            widths[:, index] = self.widths(widths[:, index], index)
        job.counters.add("real elements", int((lengths if len(self.axes) == 1 else lengths.prod(axis=1)).sum()))
        job.counters.add("elements", int(widths.prod(axis=1) @ job.counts))
        return lengths, widths

    def _outputs(
        self,
        name: Key,
        job: Job,
        buffer: Buffer,
        shapes: list[Shape],
        mask: Buffer | None,
        lengths: Indices,
        widths: Indices,
    ) -> Outputs:
        """Sends the padded field, and gives it with the mask and the lengths where those are asked for."""
        outputs: Outputs = {name: _send(job, buffer, shapes)}
        if self.mask and mask:
            outputs[self.mask] = _send(job, mask, _mask_shapes(job, widths))
        if self.lengths:
            shapes = [(count,) if len(self.axes) == 1 else (count, len(self.axes)) for count in job.counts]
            outputs[self.added(name)[-1]] = host_tensors(lengths.flatten(), shapes)
        return outputs

    def _axes_mask(self, job: Job, lengths: Indices, widths: Indices, holes: dict[int, Array]) -> Buffer:
        """The mask for `_bind_axes`. `holes` has the masks of the rows whose own members differ in length."""
        shapes = _mask_shapes(job, widths)
        buffer = _buffer(job, (sum(map(math.prod, shapes)),), _BOOL)
        buffer.array[:] = False
        masks = (mask for batch in _views(buffer.array, shapes) for mask in batch)
        for index, (mask, kept) in enumerate(zip(masks, lengths.tolist(), strict=True)):
            sides = zip(kept, mask.shape, strict=True)
            place = tuple(slice(width - size, None) if self._left else slice(size) for size, width in sides)
            mask[place] = holes[index][tuple(map(slice, kept))] if index in holes else True
        return buffer


class Concat(Pad):
    """Joins fields sample by sample, then pads with the options of `Pad`. The fields stay unless set to None."""

    def __init__(self, *fields: Key, **options: Any) -> None:
        super().__init__(**options)
        self.fields = [arguments.fields("a field", field)[0] for field in fields]
        if not self.fields:
            raise ValueError("Concat needs at least one field")

    def bind(self, name: Key, fields: Fields) -> Builder:
        if self.axes != (0,):
            samples = zip(*(fields.column(field).tolist() for field in self.fields), strict=True)
            return self._bind_axes(name, fields, [np.concatenate(parts, self.axes[0]) for parts in samples])
        parts = [as_ragged(field, fields, numbers=True) for field in self.fields]
        for field, part in zip(self.fields, parts, strict=True):
            if part.element_shape != parts[0].element_shape:
                problem = f"its steps have the shape {part.element_shape}, and those of {self.fields[0]!r} have "
                raise fields.error(field, 0, f"{problem}{parts[0].element_shape}, so Concat cannot join them")
        dtype = common_dtype({part.dtype for part in parts if part.lengths.any()} or {parts[0].dtype})

        def select(job: Job) -> Ragged:
            spans = [part.take(job.rows) for part in parts]
            offsets = np.append(0, np.cumsum(sum(part.lengths for part in spans)))
            joined, slots = recycler.empty((int(offsets[-1]), *parts[0].element_shape), dtype), offsets[:-1]
            for part in spans:
                job.copy(name, fields, part, slots, joined)
                slots = slots + part.lengths
            return Ragged.from_offsets(joined, offsets)

        return self._bind_spans(name, fields, dtype, parts[0].element_shape, select)


def _buffer(job: Job, shape: Shape, dtype: np.dtype[Any]) -> Buffer:
    """Memory to pad into. Batches with time first are transposed on their way out, so theirs is only a scratch."""
    return job.delivery.buffer(shape, dtype) if job.batch_first else Buffer(recycler.empty(shape, dtype))


def _mask_shapes(job: Job, widths: Indices) -> list[Shape]:
    return [(count, *shape) for count, shape in zip(job.counts, widths.tolist(), strict=True)]


def _views(array: Array, shapes: list[Shape]) -> list[Array]:
    parts = np.split(array.reshape(-1), np.cumsum(list(map(math.prod, shapes)))[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _send(job: Job, buffer: Buffer, shapes: list[Shape]) -> Iterable[Any]:
    """Cuts the buffer into batches and sends them, with their first two axes swapped unless `batch_first`."""
    if job.batch_first:
        return job.delivery.send(buffer, shapes)
    transposed = job.delivery.buffer(buffer.array.shape, buffer.array.dtype)
    swapped = [(second, first, *rest) for first, second, *rest in shapes]
    for target, batch in zip(_views(transposed.array, swapped), _views(buffer.array, shapes), strict=True):
        target[:] = batch.swapaxes(0, 1)
    return job.delivery.send(transposed, swapped)


def _rectangular(value: Any) -> Any:
    """A list of arrays of unequal length, such as a document's sentences, as one array with zeros in its holes."""
    if not isinstance(value, list) or as_array(value) is not None or not (rows := as_arrays(value)):
        return value
    if len({row.shape[1:] if row.ndim else None for row in rows}) > 1:
        return value
    dense = np.zeros((len(rows), max(map(len, rows)), *rows[0].shape[1:]), rows[0].dtype)
    for target, row in zip(dense, rows, strict=True):
        target[: len(row)] = row
    return dense


def _jagged(values: list[Any], job: Job, axes: list[int]) -> dict[int, Array]:
    """The masks of the job's rows that `_rectangular` padded."""
    masks = {}
    for index, row in enumerate(job.rows.tolist() if axes == [0, 1] else ()):
        if isinstance(values[row], list) and as_array(values[row]) is None:
            lengths = np.array([len(member) for member in values[row]])
            masks[index] = np.arange(lengths.max()) < lengths[:, None]
    return masks
