"""How many cores a rank may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_RANKS_ON_THIS_MACHINE = "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"


def own_cores() -> int:
    """This rank's share of the cores on which it may run, and of its container's quota."""
    own = launchers = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        own = launchers = len(os.sched_getaffinity(0))
        with suppress(OSError):  # A launcher that binds each rank to cores of its own has shared them out already.
            launchers = max(own, len(os.sched_getaffinity(os.getppid())))
    return min(own, math.ceil(min([launchers, *_quotas()])) // _local_ranks())


def _local_ranks() -> int:
    for name in _RANKS_ON_THIS_MACHINE:
        if (count := os.environ.get(name, "")).isdecimal():
            return max(1, int(count))
    # Other launchers tell only the whole, and start a rank for each GPU.
    whole = os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS", "")
    ranks = int(whole) if whole.isdecimal() else 1
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        ranks = torch.distributed.get_world_size()
    return max(1, min(ranks, torch.cuda.device_count() or ranks)) if ranks > 1 else 1


def _quotas() -> Iterator[float]:
    """The cores that each cgroup from this process's up to the root allows, in either version of cgroups."""
    lines = _words(_OWN_CGROUPS, "\n")
    for _, controllers, path in (line.split(":", 2) for line in lines if line.count(":") >= 2):
        if not controllers or "cpu" in controllers.split(","):
            own = Path(path.lstrip("/"))
            for folder in (_CGROUPS / controllers / each for each in [own, *own.parents]):
                names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
                words = [word for name in names for word in _words(folder / name)]
                if len(words) == 2 and words[0].isdecimal():
                    yield int(words[0]) / int(words[1])


def _words(file: Path, separator: str | None = None) -> list[str]:
    try:
        return file.read_text(errors="surrogateescape").split(separator)
    except OSError:
        return []
