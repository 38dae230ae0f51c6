"""Every call that the loader makes to CUDA."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from streamload.concurrency.shared_memory import Mapping
from streamload.data.columns import Array
from streamload.trace import Trace

Then: TypeAlias = Callable[[torch.Tensor], Sequence[torch.Tensor]]
_FOR_ALL_GPUS = 1


class Cuda:
    """One device and a side stream. Each call holds `gate`, so that holding it pauses the loader's use of CUDA."""

    def __init__(self, device: torch.device, gate: threading.RLock) -> None:
        self.device, self._gate = device, gate
        self._side: Any = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._constants: dict[object, Sequence[torch.Tensor]] = {}

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        # The current device is per thread, and pinning would make a context on device 0.
        with self._gate, torch.cuda.device(self.device):
            return torch.empty(shape, dtype=dtype, pin_memory=True, device="cpu")

    def pin_object(self, value: Any) -> Any:
        """Lets a user's batch object pin its own tensors."""
        with self._gate, torch.cuda.device(self.device):
            pinned = value.pin_memory()
        return value if pinned is None else pinned

    def pin_shared(self, mapping: Mapping) -> bool:
        """Pins memory that worker processes write to, once for all the batches that pass through it, if CUDA can."""

        def register() -> None:
            with torch.cuda.device(self.device):
                mapping.is_pinned = not int(runtime.cudaHostRegister(memory.ctypes.data, memory.size, _FOR_ALL_GPUS))

        if mapping.is_pinned is None:
            runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
            memory = mapping.memory
            with self._gate:  # A refusal stays with its thread, where torch would blame the next kernel for it.
                (thread := threading.Thread(target=register, name="streamload-pin")).start()
                thread.join()
            if mapping.is_pinned:
                weakref.finalize(mapping, self._unpin, memory, os.getpid()).atexit = False
        return bool(mapping.is_pinned)

    def _unpin(self, memory: Array, pid: int) -> None:
        if pid == os.getpid():
            with self._gate, torch.cuda.device(self.device):
                torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)  # type: ignore[no-untyped-call]

    def copy(
        self, host: torch.Tensor, trace: Trace | None = None, *, wait: bool = False, then: Then | None = None
    ) -> Sequence[torch.Tensor]:
        """Starts a copy on the side stream, and after it the kernels of `then`, whose results take its place.

        Torch keeps its own pinned blocks out of use until their copies end. Other memory needs `wait`.
        """
        with self._gate, torch.cuda.device(self.device), torch.cuda.stream(self._side):
            start = self._timed() if trace else None
            tensor = host.to(self.device, non_blocking=not wait)
            if trace:
                trace.copies.append(partial(self._timing, start, self._timed()))
            return then(tensor) if then else [tensor]

    def _timed(self) -> Any:
        return self._side.record_event(torch.cuda.Event(enable_timing=True))  # type: ignore[no-untyped-call]

    def _timing(self, start: Any, end: Any) -> tuple[float, float]:
        """The time of the first event by `time.perf_counter`, and the seconds until the second."""
        with self._gate:
            (now := self._timed()).synchronize()
            return time.perf_counter() - start.elapsed_time(now) / 1e3, start.elapsed_time(end) / 1e3

    def constants(self, values: Array) -> Sequence[torch.Tensor]:
        """The rows of a small array on the device, for the side stream. They are sent once."""
        with self._gate:
            if (key := (values.tobytes(), values.shape)) not in self._constants:
                self._constants[key] = self.copy(torch.from_numpy(values), wait=True, then=torch.unbind)
            return self._constants[key]

    def record(self) -> Any:
        """An event that fires when the copies and kernels started so far are done."""
        with self._gate:
            return self._side.record_event()

    def current_stream(self) -> Any:
        return torch.cuda.current_stream(self.device)

    def wait(self, stream: Any, event: Any) -> None:
        stream.wait_event(event)

    def claim(self, stream: Any, tensor: torch.Tensor) -> None:
        """Keeps a dropped tensor's memory from the next copy until this stream's work on it is done."""
        tensor.record_stream(stream)
