"""Every call that the loader makes to CUDA."""

import threading
from collections.abc import Callable
from typing import Any

import torch


class Cuda:
    """One device and a side stream. Each call holds `gate`, so that holding it pauses the loader's use of CUDA."""

    def __init__(self, device: torch.device, gate: threading.RLock) -> None:
        self.device, self._gate = device, gate
        self._side: Any = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        # The current device is per thread, and pinning would make a context on device 0.
        with self._gate, torch.cuda.device(self.device):
            return torch.empty(shape, dtype=dtype, pin_memory=True, device="cpu")

    def pin_object(self, value: Any) -> Any:
        """Lets a user's batch object pin its own tensors."""
        with self._gate, torch.cuda.device(self.device):
            pinned = value.pin_memory()
        return value if pinned is None else pinned

    def copy(self, hosts: list[torch.Tensor]) -> list[torch.Tensor]:
        """Starts copies on the side stream. Torch keeps a pinned block out of use until its copy is done."""
        with self._gate, torch.cuda.device(self.device), torch.cuda.stream(self._side):
            return [host.to(self.device, non_blocking=True) for host in hosts]

    def compute(self, function: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
        """Starts a function's kernels on the side stream, after the copies that bring its tensors."""
        with self._gate, torch.cuda.device(self.device), torch.cuda.stream(self._side):
            return function(*tensors)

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
