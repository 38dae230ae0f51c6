"""Carries a value between the loader and a worker process, with its arrays beside the pickle and not inside it.

Worker processes get this module by value, so that they start without importing torch. It must import nothing of ours.
"""

import copy
import io
import os
import pickle
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from types import CodeType, SimpleNamespace
from typing import Any, TypeAlias

import cloudpickle
import numpy as np

Place: TypeAlias = tuple[int, int]
"""The descriptor of a file in memory, and where a call's part of it begins."""
Envelope: TypeAlias = bytes | list[int]
"""A pickle itself, or the sizes of a pickle and of its arrays, which lie at the call's place."""

_SMALL_ARRAY, _SMALL_MESSAGE = 1 << 14, 1 << 15
"""Below these, a system call costs more than the copy that it spares."""
_ALIGNMENT, _LARGEST_TRANSFER = 64, 1 << 30


def _bare_error(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names of functions, which tracebacks need and cloudpickle drops."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:
            make, parts = self.dispatch_table[CodeType](value)
            # This text is what cloudpickle puts in the file name's place.
            return make, tuple(value.co_filename if type(p) is str and p == "<dynamic-code>" else p for p in parts)
        return super().reducer_override(value)


def pickled(function: Any) -> bytes:
    _CodePickler(file := io.BytesIO()).dump(function)
    return file.getvalue()


def _reduce_tensor(torch: Any, tensor: Any) -> Any:
    """As an array, since torch's own pickling is slow, and sends the whole storage of a view."""
    if not tensor.is_contiguous():  # Axes keep their order in memory, as channels that lie last.
        axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        return torch.permute, (tensor.permute(axes).contiguous(), tuple(np.argsort(axes).tolist()))
    if tensor.is_floating_point() and tensor.itemsize <= 2:  # numpy lacks most of these types.
        return torch.Tensor.view, (tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8), tensor.dtype)
    return torch.from_numpy, (tensor.numpy(),)


class _Pickler(_CodePickler):
    """Takes special care of arrays, tensors and exceptions."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:  # numpy hands over the memory of contiguous arrays alone.
            return NotImplemented if value.flags.forc else np.ascontiguousarray(value).__reduce_ex__(5)
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor and value.layout == torch.strided and not value.requires_grad:
            with suppress(TypeError, RuntimeError):
                return _reduce_tensor(torch, value)
        if isinstance(value, BaseException) and value.__traceback__:
            value.add_note("In a worker process:\n" + "".join(traceback.format_tb(value.__traceback__)).rstrip())
            try:
                pickled((value.args, vars(value)))
            except Exception:
                return _bare_error, (type(value), (str(value),)), {"__notes__": value.__notes__}
            try:
                copy.copy(value)
            except Exception:  # Its constructor takes other arguments than it stores.
                return _bare_error, (type(value), value.args), vars(value)
        return super().reducer_override(value)


def spans(sizes: list[int]) -> Iterator[tuple[int, int]]:
    """Where each part of a message starts and stops."""
    starts = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    return ((start, start + size) for size, start in zip(sizes, starts, strict=False))


def write(value: Any, place: Place | None) -> Envelope:
    """Puts a large value at the place, if there is one. Unlike a store to a mapping, a write fails without a crash."""
    pieces: list[Any] = []
    arrays: list[memoryview] = []

    def is_inside(buffer: pickle.PickleBuffer) -> bool:
        if place is None or buffer.raw().nbytes < _SMALL_ARRAY:
            return True
        arrays.append(buffer.raw())
        return False

    _Pickler(SimpleNamespace(write=pieces.append), protocol=5, buffer_callback=is_inside).dump(value)
    pieces = [pickle.PickleBuffer(piece).raw() for piece in pieces]
    sizes = [sum(map(len, pieces)), *map(len, arrays)]
    if place is None or (not arrays and sizes[0] < _SMALL_MESSAGE):
        return b"".join(pieces)
    for parts, (start, _) in zip([pieces, *([array] for array in arrays)], spans(sizes), strict=True):
        for part in parts:
            while part:
                count = os.pwrite(place[0], part[:_LARGEST_TRANSFER], place[1] + start)
                part, start = part[count:], start + count
    return sizes


def read(envelope: Envelope, place: Place | None) -> Any:
    """The value, with arrays in memory of their own."""
    if isinstance(envelope, bytes):
        return pickle.loads(envelope)
    assert place
    parts = [np.empty(size, np.uint8) for size in envelope]
    for part, (start, _) in zip(parts, spans(envelope), strict=True):
        for done in range(0, len(part), _LARGEST_TRANSFER):
            os.preadv(place[0], [part[done : done + _LARGEST_TRANSFER].data], place[1] + start + done)
    return pickle.loads(parts[0].data, buffers=parts[1:])
