"""A loader's arguments, after they were checked."""

from dataclasses import dataclass

import torch

from streamload.arguments import byte_size
from streamload.collate.collator import Collator
from streamload.concurrency.cores import own_cores
from streamload.distributed.ranks import Ranks
from streamload.recipe import Recipe
from streamload.samplers.batch import BatchSampler, Items
from streamload.samplers.sampler import Sampler
from streamload.transfer.routes import Device

DEFAULT_POOL = "64MB"


@dataclass(frozen=True, kw_only=True)
class Config:
    """The arguments of `Loader`, which describes them. It holds nothing that runs, so it can be pickled."""

    data: Recipe
    sampler: Sampler
    collator: Collator
    shuffle: bool
    seed: int
    pool_bytes: int
    pool_given: bool = False
    device: Device
    dtype: torch.dtype | None
    pin_memory: bool
    workers: int
    workers_given: bool
    prefetch: int | None
    ranks: Ranks
    steps: int | None
    timeout: float | None
    block_bytes: int | None = None
    """In place of the size that follows from the pool's, for reading a small sample of the data."""

    @property
    def cuts_batches(self) -> bool:
        """Whether a rank that would run short of steps cuts its last batches smaller."""
        may_cut = self.ranks.uneven is None and not self.shuffle and self.steps is None
        is_normal = getattr(self.sampler, "last_batch", "normal") == "normal" and not isinstance(self.sampler, Items)
        return may_cut and is_normal and not self.sampler.needs().replacement


def default_workers() -> int:
    """A thread for each of this rank's cores, and two at least, so that one slow read does not hold up all."""
    return max(2, own_cores())


def plain_config(data: Recipe, block_rows: int) -> Config:
    """The arguments under which a data set is read without a loader: whole, in order, and with nothing cast."""
    sampler = BatchSampler(block_rows)
    return Config(
        data=data,
        sampler=sampler,
        collator=Collator(list, sampler, None, late_maps=False, batched_items=False),
        shuffle=False,
        seed=0,
        pool_bytes=byte_size("pool", DEFAULT_POOL),
        pool_given=True,
        device=None,
        dtype=None,
        pin_memory=False,
        workers=default_workers(),
        workers_given=False,
        prefetch=None,
        ranks=Ranks(0, 1),
        steps=None,
        timeout=None,
    )
