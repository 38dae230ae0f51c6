"""Gives collation its buffers, and takes the finished tensors to the device."""

import copy
import dataclasses
import math
import threading
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from streamload.data.columns import BFLOAT16, Array
from streamload.data.dtypes import as_array, as_tensor, numpy_dtype
from streamload.errors import FieldError
from streamload.kernels import recycler
from streamload.kernels.spans import CastError, cast_into
from streamload.transfer.cuda import Cuda


def check_device(device: torch.device | str | int | None) -> torch.device | None:
    """The device that a user's `device=` names, or None for the CPU."""
    if device is None:
        return None
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if isinstance(device, bool) or not isinstance(device, torch.device | str | int):
        raise TypeError(f"device must be a torch device or 'auto', not {device!r}")
    try:
        found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        raise ValueError(f"device must be a torch device or 'auto', not {device!r}") from None
    if found.type == "cuda" and (found.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"there is no CUDA device {found}; device='auto' takes the CPU where there is no GPU")
    return None if found.type == "cpu" else found


@dataclass(frozen=True)
class Route:
    """Where a pass's batches go."""

    device: torch.device | None
    dtype: torch.dtype | None
    cuda: Cuda | None
    """Set where buffers are pinned."""


class Router:
    """Gives each pass of a loader its `Route`, and keeps one side stream for each GPU between passes."""

    def __init__(self, device: torch.device | None, dtype: torch.dtype | None, pin: bool) -> None:
        self._device, self._dtype, self._pin = device, dtype, pin
        self._links: dict[torch.device, Cuda] = {}
        self.gate = threading.RLock()

    def route(self) -> Route:
        """The route for a new pass. Call it on the caller's thread, whose current device is what "cuda" means."""
        device = self._device
        if not (device.type == "cuda" if device else self._pin and torch.cuda.is_available()):
            return Route(device, self._dtype, None)
        gpu = torch.device(
            "cuda", torch.cuda.current_device() if device is None or device.index is None else device.index
        )
        if gpu not in self._links:
            self._links[gpu] = Cuda(gpu, self.gate)
        return Route(gpu if device else None, self._dtype, self._links[gpu])


@dataclass(slots=True)
class Buffer:
    """Host memory for one field of several batches. It is never written while a batch refers to it."""

    array: Array
    pinned: torch.Tensor | None = None
    """The same memory as a flat tensor, where it is pinned."""


class Arrival:
    """Copies that are under way. The consumer's stream must wait for them, and claim their memory."""

    def __init__(self, cuda: Cuda, tensors: list[torch.Tensor]) -> None:
        self._cuda, self._tensors, self._event = cuda, tensors, cuda.record()
        self._stream: Any = None

    def hand_over(self) -> None:
        """Makes the current stream wait for the copies and claim their memory. Call it on the consumer's thread."""
        stream = self._cuda.current_stream()
        if self._stream is None or stream != self._stream:
            self._cuda.wait(stream, self._event)
            for tensor in self._tensors:
                self._cuda.claim(stream, tensor)
            self._stream = stream


class Delivery:
    """The buffers and copies of one job."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self.sent_bytes = 0
        self._copies: list[torch.Tensor] = []

    def buffer(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
        """Host memory to collate into, which is pinned if the route asks for that."""
        if self._route.cuda is None:
            return Buffer(recycler.empty(shape, dtype))
        # Torch recycles pinned memory itself, and knows when a copy still reads it.
        pinned = self._route.cuda.pinned((math.prod(shape),), as_tensor(np.empty(0, dtype)).dtype)
        array = as_array(pinned)
        assert array is not None
        return Buffer(array.reshape(shape), pinned)

    def send(self, buffer: Buffer, shapes: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
        """Cuts the buffer into consecutive tensors of these shapes, and starts them on their way."""
        self.sent_bytes += buffer.array.nbytes
        if buffer.pinned is None:
            return self._to_device(host_tensors(buffer.array.reshape(-1), shapes))
        sizes = list(map(math.prod, shapes))
        # Views made by torch, unlike those made through numpy, are known to its pinned allocator.
        return self._to_device(
            [part.view(shape) for part, shape in zip(torch.split(buffer.pinned, sizes), shapes, strict=True)]
        )

    def send_array(self, values: Array, shapes: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
        """Like `send`, for an array that nothing else holds."""
        if self._route.cuda is None:
            return self.send(Buffer(values), shapes)
        buffer = self.buffer(values.shape, values.dtype)
        buffer.array[:] = values
        return self.send(buffer, shapes)

    def _to_device(self, hosts: list[torch.Tensor]) -> list[torch.Tensor]:
        device, cuda = self._route.device, self._route.cuda
        if device is None:
            return hosts
        if cuda is None:
            return [host.to(device) for host in hosts]
        tensors = cuda.copy(hosts)
        self._copies += tensors
        return tensors

    def send_any(self, value: Any, name: str = "the batch") -> Any:
        """A user's own result, with the tensors in it cast and moved."""
        if self._route.device is None and self._route.dtype is None and self._route.cuda is None:
            return value
        if isinstance(value, torch.Tensor):
            return self._send_tensor(value, name)
        if isinstance(value, PackedSequence):  # Its batch sizes belong on the CPU.
            data, sizes, *indices = value
            return PackedSequence(self.send_any(data, name), sizes, *self.send_any(indices, name))
        if isinstance(value, Mapping):
            members = {key: self.send_any(member, f"field {key!r}") for key, member in value.items()}
            if not isinstance(value, MutableMapping):
                return members
            value = copy.copy(value)
            value.update(members)
        elif isinstance(value, list | tuple):
            items = [self.send_any(member, name) for member in value]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = copy.copy(value)
            for field in dataclasses.fields(value):
                object.__setattr__(
                    value, field.name, self.send_any(getattr(value, field.name), f"field {field.name!r}")
                )
        return value

    def _send_tensor(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        dtype = self._route.dtype if self._route.dtype and tensor.is_floating_point() else tensor.dtype
        if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.requires_grad:
            return tensor.to(self._route.device or tensor.device, dtype)
        if dtype == tensor.dtype and (self._route.cuda is None or tensor.is_pinned()):
            return self._to_device([tensor])[0]
        buffer, values = self.buffer((tensor.numel(),), numpy_dtype(dtype)), as_array(tensor)
        assert values is not None
        try:
            cast_into(buffer.array, values.reshape(values.shape or 1))
        except CastError as error:
            raise FieldError(f"{name}, at index {error.index}: {error}") from None
        return self.send(buffer, [tuple(tensor.shape)])[0]

    def finish(self) -> Arrival | None:
        """What the consumer must wait for, or None if no copy to a GPU was started."""
        return Arrival(self._route.cuda, self._copies) if self._route.cuda and self._copies else None


def host_tensors(flat: Array, shapes: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
    """Consecutive tensors on the array's memory. Each has a storage of its own size, so it is saved or sent alone."""
    stored, size = np.dtype(np.int16) if flat.dtype == BFLOAT16 else flat.dtype, flat.itemsize
    offsets = accumulate([size * math.prod(shape) for shape in shapes], initial=0)
    parts = zip(shapes, offsets, strict=False)
    tensors = [torch.from_numpy(np.ndarray(shape, stored, flat, offset)) for shape, offset in parts]
    return [tensor.view(torch.bfloat16) for tensor in tensors] if flat.dtype == BFLOAT16 else tensors
