"""Which rank this is, and how ranks with unequal data stay in step."""

import os
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from streamload import arguments


@dataclass(frozen=True)
class RankInfo:
    """What `Ranks` comes to at the start of a pass. With virtual ranks, `rank` and `world_size` count those."""

    rank: int
    world_size: int
    uneven: str
    timeout: float
    group: Any = None
    """The process group whose members serve exactly these ranks, if there is one."""
    turns: int = 1
    """How many ranks this process serves in turn, from `rank` on."""

    @property
    def served(self) -> range:
        """The numbers of the ranks that this process serves."""
        return range(self.rank, self.rank + self.turns)

    def each(self) -> list["RankInfo"]:
        """One for each rank that this process serves."""
        return [replace(self, rank=rank) for rank in self.served]

    @property
    def equal_steps(self) -> bool:
        """Whether there are several ranks that must all take the same number of steps in an epoch."""
        return self.world_size > 1 and self.uneven != "exact"


class Ranks:
    """How the data is shared among the processes of a job. `Ranks(0, 1)` reads everything.

    Args:
        rank: With `world_size`, overrides what torch.distributed, or else torchrun's environment, tells.
        group: The data-parallel group of a tensor- or pipeline-parallel job, or that dimension of its `DeviceMesh`.
            Peers with the same rank in their groups get the same batches.
        uneven: `"fill"` repeats batches after a rank's own, and `"drop"` drops some, to make the steps equal.
            `"exact"` gives each sample once, in unequal steps. The default is `"fill"`, but without `shuffle` a rank
            that would run short first cuts its last batches smaller, so that evaluation has each sample once.
        timeout: The seconds that a caller may wait for word from another rank before that counts as dead.
        virtual: Share the data among so many virtual ranks, which the world size must divide. Each rank serves its
            part of them, a batch of each in turn, so every round of `virtual` batches is the same on any world size.
    """

    def __init__(
        self,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        group: Any = None,
        uneven: Literal["fill", "drop", "exact"] | None = None,
        timeout: float = 300.0,
        virtual: int | None = None,
    ) -> None:
        self.rank = arguments.optional_integer("rank", rank, 0)
        self.world_size = arguments.optional_integer("world_size", world_size)
        self.uneven = uneven and arguments.choice("uneven", uneven, "fill", "drop", "exact")
        self.timeout = arguments.number("timeout", timeout)
        self.virtual = arguments.optional_integer("virtual", virtual)
        if isinstance(group, DeviceMesh):
            if group.ndim != 1:
                raise ValueError(
                    f"group must be the data-parallel dimension of the mesh, such as mesh['dp'], but this one has "
                    f"{group.mesh_dim_names or group.ndim}"
                )
            group = group.get_group()
        self.group = group
        if (rank is None) != (world_size is None):
            raise ValueError("give both rank and world_size, or neither")
        if rank is not None and world_size is not None and rank >= world_size:
            raise ValueError(f"rank must be below world_size={world_size}, not {rank}")
        if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(f"group must be a process group that this process is in, or a DeviceMesh, not {group!r}")
        self._turns(self.world_size or 1)

    def _turns(self, world_size: int) -> int:
        if self.virtual and self.virtual % world_size:
            raise ValueError(f"the world size must divide virtual={self.virtual}, but it is {world_size}")
        return (self.virtual or world_size) // world_size

    def team(self) -> RankInfo:
        """The ranks as they are now. Each pass asks anew, since a loader is often built before the process group."""
        group = self.group or (dist.group.WORLD if dist.is_available() and dist.is_initialized() else None)
        if group is not None:
            found = group.rank(), group.size()
        elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            found = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        else:
            found = 0, 1
        rank, size = found if self.rank is None or self.world_size is None else (self.rank, self.world_size)
        turns, group = self._turns(size), group if size == found[1] > 1 else None
        return RankInfo(rank * turns, size * turns, self.uneven or "fill", self.timeout, group, turns)
