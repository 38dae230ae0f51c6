"""Finds the device to which a pass's batches go."""

import threading
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch

from streamload.transfer.cuda import Cuda

Device: TypeAlias = torch.device | Literal["auto"] | None
"""None is the CPU."""


def check_device(device: torch.device | str | int | None) -> Device:
    """The device that a user's `device=` names."""
    if device is None:
        return None
    if device == "auto":  # To look for a GPU initialises CUDA, which a process that forks later must not do.
        return "auto"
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

    def gpu(self) -> torch.device | None:
        """The GPU that a user's functions should find current. Ask on the caller's thread."""
        if self.cuda:
            return self.cuda.device
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]


def _best_device() -> torch.device | None:
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps") if torch.backends.mps.is_available() else None


class Router:
    """Gives each pass of a loader its `Route`, and keeps one side stream for each GPU between passes."""

    def __init__(self, device: Device, dtype: torch.dtype | None, pin: bool) -> None:
        self.arguments = self._device, self._dtype, self._pin = device, dtype, pin
        self._links: dict[torch.device, Cuda] = {}
        self.gate = threading.RLock()

    def route(self) -> Route:
        """The route for a new pass. Call it on the caller's thread, whose current device is what "cuda" means."""
        device = _best_device() if self._device == "auto" else self._device
        if not (device.type == "cuda" if device else self._pin and torch.cuda.is_available()):
            return Route(device, self._dtype, None)
        gpu = torch.device(
            "cuda", torch.cuda.current_device() if device is None or device.index is None else device.index
        )
        if gpu not in self._links:
            self._links[gpu] = Cuda(gpu, self.gate)
        return Route(gpu if device else None, self._dtype, self._links[gpu])
