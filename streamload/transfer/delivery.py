"""Gives collation its buffers, and takes the finished tensors to the device."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise, repeat
from operator import methodcaller
from typing import Any

import numpy as np
import torch

from streamload.concurrency.shared_memory import Loan, owner
from streamload.data.columns import BFLOAT16, Array
from streamload.data.dtypes import as_array, as_tensor, numpy_dtype
from streamload.errors import FieldError
from streamload.kernels import recycler
from streamload.kernels.spans import CastError, cast_into
from streamload.trace import Trace
from streamload.transfer.cuda import Then
from streamload.transfer.normalize import Normalization
from streamload.transfer.routes import Route
from streamload.transfer.structure import dense_parts, field_name, mapped, with_attributes_mapped

_WORTH_A_COPY = 1 << 18
"""From this size on, starting a copy to the GPU costs less than packing a tensor with others."""


@dataclass(slots=True)
class Buffer:
    """Host memory for one field of several batches. It is never written while a batch refers to it."""

    array: Array
    pinned: torch.Tensor | None = None
    """The same memory as a flat tensor, where it is pinned."""
    is_shared: bool = False
    """A worker process will write to it again once nothing refers to it, whether or not a copy still reads it."""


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
                for part in dense_parts(tensor):
                    cuda.claim(stream, part)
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
    """The buffers and copies of one job. A field crosses the bus once for all the job's batches."""

    def __init__(self, route: Route, trace: Trace | None = None) -> None:
        self._route, self._trace = route, trace
        self.sent_bytes = 0
        self._copies: list[torch.Tensor] = []
        self._unmoved: dict[int, Any] = {}
        self._taken: dict[int, torch.Tensor] = {}
        """A user's dense tensors that are to cross the bus together, by their ids."""
        self._typed: Collection[str] = ()
        self._on_host: Collection[str] = ()

    def exempt(self, *, typed: Iterable[str | int], on_host: Iterable[str | int]) -> None:
        """Names the fields of a user's results that keep their dtype, and those that stay on the CPU."""
        self._typed, self._on_host = set(map(field_name, typed)), set(map(field_name, on_host))

    def buffer(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
        """Host memory to collate into, which is pinned if the route asks for that."""
        if self._route.cuda is None:
            return Buffer(recycler.empty(shape, dtype, recycler.BATCHES))
        # Torch recycles pinned memory itself, and knows when a copy still reads it.
        pinned = self._route.cuda.pinned((math.prod(shape),), as_tensor(np.empty(0, dtype)).dtype)
        array = as_array(pinned)
        assert array is not None
        return Buffer(array.reshape(shape), pinned)

    def adopt(self, array: Array) -> Buffer | None:
        """An array from `buffer` or from a worker process as a buffer, if it need not be copied into another."""
        memory, cuda = owner(array), self._route.cuda
        if isinstance(memory, Loan):  # A caller must not get it, since a fork would share it with later batches.
            goes_to_gpu = cuda and self._route.device and cuda.pin_shared(memory.mapping)
            return Buffer(array, as_tensor(array.reshape(-1)), is_shared=True) if goes_to_gpu else None
        if cuda is None:
            return Buffer(array)
        return Buffer(array, memory) if isinstance(memory, torch.Tensor) else None

    def send(self, buffer: Buffer, shapes: Sequence[tuple[int, ...]]) -> Iterable[torch.Tensor]:
        """Cuts the buffer into consecutive tensors of these shapes, and starts them on their way."""
        self.sent_bytes += buffer.array.nbytes
        cuda, sizes = self._route.cuda, list(map(math.prod, shapes))
        if cuda is None or buffer.pinned is None:
            hosts = host_tensors(buffer.array.reshape(-1), shapes)
            return hosts if self._route.device is None else list(map(self._to_device, hosts))
        if self._route.device is None:
            # Views made by torch, unlike those made through numpy, are known to its pinned allocator. These count
            # their changes apart, so that a change to one batch does not spoil the gradients of another.
            parts: Sequence[torch.Tensor] = buffer.pinned.unsafe_split_with_sizes(sizes)
        else:
            # Each batch gets memory of its own. As a view it would be misaligned, and keep or save all the others.
            split = partial(torch.split_with_sizes_copy, split_sizes=sizes) if len(sizes) > 1 else None
            parts = self._copied(buffer, split)  # type: ignore[arg-type]
        return map(torch.Tensor.view, parts, shapes)  # The caller makes the views, as each would let go of the GIL.

    def _copied(self, buffer: Buffer, then: Then | None) -> Sequence[torch.Tensor]:
        assert self._route.cuda and buffer.pinned is not None
        self._copies += (tensors := self._route.cuda.copy(buffer.pinned, self._trace, wait=buffer.is_shared, then=then))
        return tensors

    def send_normalized(
        self, images: Buffer, shapes: Sequence[tuple[int, ...]], normalization: Normalization
    ) -> Iterable[torch.Tensor]:
        """Like `send` for uint8 images, which a GPU converts itself, so that only their bytes cross the bus."""
        cuda, spans = self._route.cuda, pairwise(accumulate(map(math.prod, shapes), initial=0))
        if cuda is None or self._route.device is None:
            out = self.buffer(images.array.shape, numpy_dtype(normalization.dtype))
            for shape, (start, stop) in zip(shapes, spans, strict=True):
                flat = math.prod(shape[:-3]), *shape[-3:]
                normalization.on_host(*(each.array.reshape(-1)[start:stop].reshape(flat) for each in (images, out)))
            return self.send(out, shapes)
        terms = cuda.constants(normalization.terms())

        def convert(flat: torch.Tensor) -> list[torch.Tensor]:
            parts = flat.split_with_sizes(list(map(math.prod, shapes))) if len(shapes) > 1 else [flat]
            return [normalization.on_device(each, *terms) for each in map(torch.Tensor.view, parts, shapes)]

        # Batches that wait are counted by the memory that they hold, which is that of the floats.
        self.sent_bytes += images.array.size * normalization.dtype.itemsize
        return self._copied(images, convert)

    def send_array(self, values: Array, shapes: Sequence[tuple[int, ...]]) -> Iterable[torch.Tensor]:
        """Like `send`, for an array that nothing else holds."""
        if self._route.cuda is None:
            return self.send(Buffer(values), shapes)
        buffer = self.buffer(values.shape, values.dtype)
        buffer.array[:] = values
        return self.send(buffer, shapes)

    def _to_device(self, host: torch.Tensor) -> torch.Tensor:
        """Sends one tensor as it is."""
        if self._route.device and self._route.cuda:
            self._copies.append(host := self._route.cuda.copy(host, self._trace)[0])
        elif self._route.device:
            self._unmoved[id(host)] = host
        return host

    def send_any(self, value: Any) -> Any:
        """A user's own result, with the tensors in it cast and moved."""
        return self.send_taken(self.take(value))

    def take(self, value: Any) -> Any:
        """The first half of `send_any`, after which the user's code may change its tensors again."""
        if self._route.device is None and self._route.dtype is None and self._route.cuda is None:
            return value
        return mapped(value, self._take_part)

    def send_taken(self, taken: Any) -> Any:
        """The second half, for all that `take` has returned since: small tensors of one dtype share a copy."""
        hosts, self._taken, sent = self._taken, {}, dict[int, torch.Tensor]()
        for dtype in {host.dtype for host in hosts.values()}:
            alike = [host for host in hosts.values() if host.dtype == dtype]
            buffer = self.buffer((sum(host.numel() for host in alike),), numpy_dtype(dtype))
            np.concatenate([as_array(host) for host in alike], axis=None, out=buffer.array)  # type: ignore[misc]
            sent.update(zip(map(id, alike), self.send(buffer, [host.shape for host in alike]), strict=True))
        return mapped(taken, lambda value, _: sent.get(id(value), value)) if sent else taken

    def _take_part(self, value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            return value if name in self._on_host else self._take_tensor(value, name)
        if self._route.dtype:
            value = with_attributes_mapped(value, Delivery(Route(None, self._route.dtype, None))._take_part)
        if self._route.cuda and callable(getattr(value, "pin_memory", None)):
            value = self._route.cuda.pin_object(value)
        if self._route.device:
            self._unmoved[id(value)] = value
        return value

    def _take_tensor(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        is_cast = tensor.is_floating_point() and name not in self._typed
        dtype = self._route.dtype if self._route.dtype and is_cast else tensor.dtype
        if tensor.device.type != "cpu":
            return tensor.to(self._route.device or tensor.device, dtype)
        if dtype == tensor.dtype and self._route.cuda is None:
            return self._to_device(tensor)
        # Our buffers hold dense numbers alone, so torch takes care of all else.
        if tensor.layout != torch.strided or tensor.is_nested or tensor.requires_grad or tensor.is_quantized:
            return self._to_device(tensor.to(dtype))
        if dtype == tensor.dtype and tensor.is_pinned():
            return self._to_device(tensor)
        if type(tensor) is not torch.Tensor:
            if dtype != tensor.dtype:  # This is for its error.
                Delivery(Route(None, dtype, None))._take_tensor(tensor.as_subclass(torch.Tensor), name)
            return self._to_device(tensor.to(dtype))
        # Channels that lie last in memory stay there.
        axes = [0, *range(2, tensor.ndim), 1]
        channels_last = tensor.ndim in (4, 5) and not tensor.is_contiguous() and tensor.permute(axes).is_contiguous()
        values = as_array(tensor.permute(axes) if channels_last else tensor)
        assert values is not None
        shares_a_copy = self._route.cuda and self._route.device and values.nbytes < _WORTH_A_COPY and not channels_last
        shape, kind = values.shape, numpy_dtype(dtype)
        buffer = Buffer(np.empty(shape, kind)) if shares_a_copy else self.buffer(shape, kind)
        try:
            cast_into(buffer.array.reshape(-1), values.reshape(shape or 1))
        except CastError as error:
            raise FieldError(f"{name}, at index {error.index}: {error}") from None
        self.sent_bytes += 0 if shares_a_copy else buffer.array.nbytes
        host = as_tensor(buffer.array) if buffer.pinned is None else buffer.pinned.view(shape)
        if shares_a_copy:
            return self._taken.setdefault(id(host), host)
        return self._to_device(host.movedim(-1, 1) if channels_last else host)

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
