"""A loader's arguments, after they were checked."""

from dataclasses import dataclass

import torch

from streamload.collate.collator import Collator
from streamload.dataset.dataset import Dataset
from streamload.distributed.ranks import Ranks
from streamload.samplers.sampler import Sampler
from streamload.transfer.routes import Device


@dataclass(frozen=True, kw_only=True)
class Config:
    """The arguments of `Loader`, which describes them. It holds nothing that runs, so it can be pickled."""

    data: Dataset
    sampler: Sampler
    collator: Collator
    shuffle: bool
    seed: int
    pool_bytes: int
    device: Device
    dtype: torch.dtype | None
    pin_memory: bool
    workers: int
    workers_given: bool
    prefetch: int | None
    ranks: Ranks
    steps: int | None
    timeout: float | None
