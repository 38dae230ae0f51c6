"""Gives collation its buffers, and takes the finished tensors to the device."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, repeat
from operator import methodcaller
from typing import Any

import numpy as np
import torch

from streamload.data.columns import BFLOAT16, Array
from streamload.data.dtypes import as_array, as_tensor, numpy_dtype
from streamload.errors import FieldError
from streamload.kernels import recycler
from streamload.kernels.spans import CastError, cast_into
from streamload.transfer.normalize import Normalization
from streamload.transfer.routes import Route
from streamload.transfer.structure import mapped, with_attributes_mapped


@dataclass(slots=True)
class Buffer:
    """Host memory for one field of several batches. It is never written while a batch refers to it."""

    array: Array
    pinned: torch.Tensor | None = None
    """The same memory as a flat tensor, where it is pinned."""


class Arrival:
    """What is left to do for some batches on the consumer's thread.

    Args:
        copies: Copies to a GPU that are under way. The consumer's stream must wait for them, and claim their memory.
        unmoved: Tensors and objects that are still on the CPU, by their ids. Only CUDA may be called from any thread,
            and only tensors that we know of may be made on its side stream.
    """

    def __init__(self, route: Route, copies: list[torch.Tensor], unmoved: dict[int, Any]) -> None:
        self._route, self._copies, self._unmoved = route, copies, unmoved
        self._event = route.cuda.record() if route.cuda and copies else None
        self._stream: Any = None

    def hand_over(self, batch: Any) -> Any:
        """The batch, ready on the device for the current stream. Call it on the consumer's thread."""
        if (cuda := self._route.cuda) and self._copies and (stream := cuda.current_stream()) != self._stream:
            cuda.wait(stream, self._event)
            for tensor in self._copies:
                cuda.claim(stream, tensor)
            self._stream = stream
        return mapped(batch, self._move) if self._unmoved else batch

    def _move(self, value: Any, _: str) -> Any:
        if id(value) not in self._unmoved:
            return value
        device = self._route.device
        if isinstance(value, torch.Tensor):
            lacks_float64 = device and device.type == "mps" and value.dtype == torch.float64
            return (value.float() if lacks_float64 else value).to(device)
        moved = _moved(value, device, non_blocking=self._route.cuda is not None)
        return value if moved is None else moved


def _moved(value: Any, device: torch.device | None, *, non_blocking: bool) -> Any:
    if non_blocking:
        with suppress(TypeError):  # Not every `to` takes this argument. A TypeError for another reason comes again.
            return value.to(device, non_blocking=True)
    return value.to(device)


class Delivery:
    """The buffers and copies of one job."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self.sent_bytes = 0
        self._copies: list[torch.Tensor] = []
        self._unmoved: dict[int, Any] = {}

    def buffer(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
        """Host memory to collate into, which is pinned if the route asks for that."""
        if self._route.cuda is None:
            return Buffer(recycler.empty(shape, dtype, recycler.BATCHES))
        # Torch recycles pinned memory itself, and knows when a copy still reads it.
        pinned = self._route.cuda.pinned((math.prod(shape),), as_tensor(np.empty(0, dtype)).dtype)
        array = as_array(pinned)
        assert array is not None
        return Buffer(array.reshape(shape), pinned)

    def send(self, buffer: Buffer, shapes: Sequence[tuple[int, ...]]) -> Iterable[torch.Tensor]:
        """Cuts the buffer into consecutive tensors of these shapes, and starts them on their way."""
        return self._to_device(self._cut(buffer, shapes))

    def send_normalized(
        self, images: Buffer, shapes: Sequence[tuple[int, ...]], normalization: Normalization
    ) -> Iterable[torch.Tensor]:
        """Like `send` for uint8 images, which a GPU converts itself, so that only their bytes cross the bus."""
        cuda = self._route.cuda
        if cuda is None or self._route.device is None:
            out = self.buffer(images.array.shape, numpy_dtype(normalization.dtype))
            start = 0
            for shape in shapes:
                part, images_shape = (
                    slice(start, start := start + math.prod(shape)),
                    (math.prod(shape[:-3]), *shape[-3:]),
                )
                normalization.on_host(*(each.array.reshape(-1)[part].reshape(images_shape) for each in (images, out)))
            return self.send(out, shapes)
        terms = normalization.terms()
        pinned_terms = self.buffer(terms.shape, terms.dtype)
        pinned_terms.array[:] = terms
        # Only the side stream ever uses these copies, so the consumer's need not claim them.
        device_terms, *copies = cuda.copy([*self._cut(pinned_terms, [terms.shape]), *self._cut(images, shapes)])
        tensors = [cuda.compute(normalization.on_device, each, device_terms) for each in copies]
        self._copies += tensors
        # Batches that wait are counted by the memory that they hold, which is that of the floats.
        self.sent_bytes += images.array.size * (normalization.dtype.itemsize - 1)
        return tensors

    def _cut(self, buffer: Buffer, shapes: Sequence[tuple[int, ...]]) -> Iterable[torch.Tensor]:
        self.sent_bytes += buffer.array.nbytes
        if buffer.pinned is None:
            return host_tensors(buffer.array.reshape(-1), shapes)
        sizes = list(map(math.prod, shapes))
        # Views made by torch, unlike those made through numpy, are known to its pinned allocator.
        return [part.view(shape) for part, shape in zip(torch.split(buffer.pinned, sizes), shapes, strict=True)]

    def send_array(self, values: Array, shapes: Sequence[tuple[int, ...]]) -> Iterable[torch.Tensor]:
        """Like `send`, for an array that nothing else holds."""
        if self._route.cuda is None:
            return self.send(Buffer(values), shapes)
        buffer = self.buffer(values.shape, values.dtype)
        buffer.array[:] = values
        return self.send(buffer, shapes)

    def _to_device(self, hosts: Iterable[torch.Tensor]) -> Iterable[torch.Tensor]:
        if self._route.device is None:
            return hosts
        tensors = list(hosts)
        if self._route.cuda is None:
            self._unmoved.update(zip(map(id, tensors), tensors, strict=True))
        else:
            self._copies += (tensors := self._route.cuda.copy(tensors))
        return tensors

    def _one_to_device(self, host: torch.Tensor) -> torch.Tensor:
        return next(iter(self._to_device([host])))

    def send_any(self, value: Any) -> Any:
        """A user's own result, with the tensors in it cast and moved."""
        if self._route.device is None and self._route.dtype is None and self._route.cuda is None:
            return value
        return mapped(value, self._send_part)

    def _send_part(self, value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            return self._send_tensor(value, name)
        if self._route.dtype:
            value = with_attributes_mapped(value, Delivery(Route(None, self._route.dtype, None))._send_part)
        if self._route.cuda and callable(getattr(value, "pin_memory", None)):
            value = self._route.cuda.pin_object(value)
        if self._route.device:
            self._unmoved[id(value)] = value
        return value

    def _send_tensor(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        dtype = self._route.dtype if self._route.dtype and tensor.is_floating_point() else tensor.dtype
        if tensor.device.type != "cpu":
            return tensor.to(self._route.device or tensor.device, dtype)
        if dtype == tensor.dtype and (self._route.cuda is None or tensor.is_pinned()):
            return self._one_to_device(tensor)
        # Our buffers hold dense numbers alone, so torch takes care of all else.
        if tensor.layout != torch.strided or tensor.is_nested or tensor.requires_grad or tensor.is_quantized:
            return self._one_to_device(tensor.to(dtype))
        if type(tensor) is not torch.Tensor:
            if dtype != tensor.dtype:  # This is for its error.
                Delivery(Route(None, dtype, None))._send_tensor(tensor.as_subclass(torch.Tensor), name)
            return self._one_to_device(tensor.to(dtype))
        # Channels that lie last in memory stay there.
        axes = [0, *range(2, tensor.ndim), 1]
        channels_last = tensor.ndim in (4, 5) and not tensor.is_contiguous() and tensor.permute(axes).is_contiguous()
        stored = tensor.permute(axes) if channels_last else tensor
        buffer, values = self.buffer((tensor.numel(),), numpy_dtype(dtype)), as_array(stored)
        assert values is not None
        try:
            cast_into(buffer.array, values.reshape(values.shape or 1))
        except CastError as error:
            raise FieldError(f"{name}, at index {error.index}: {error}") from None
        (host,) = self._cut(buffer, [tuple(stored.shape)])
        return self._one_to_device(host.movedim(-1, 1) if channels_last else host)

    def finish(self) -> Arrival | None:
        """What is left to do on the consumer's thread, if anything."""
        return Arrival(self._route, self._copies, self._unmoved) if self._copies or self._unmoved else None


def host_tensors(flat: Array, shapes: Sequence[tuple[int, ...]]) -> Iterator[torch.Tensor]:
    """Consecutive tensors on the array's memory. Each has a storage of its own size, so it is saved or sent alone.

    They are made as they are taken. Hundreds that wait in a queue would set off Python's full garbage collection.
    """
    stored = np.dtype(np.int16) if flat.dtype == BFLOAT16 else flat.dtype
    offsets = accumulate(map(flat.itemsize.__mul__, map(math.prod, shapes)), initial=0)
    tensors = map(torch.from_numpy, map(np.ndarray, shapes, repeat(stored), repeat(flat), offsets))  # type: ignore[arg-type]
    return map(methodcaller("view", torch.bfloat16), tensors) if flat.dtype == BFLOAT16 else tensors
