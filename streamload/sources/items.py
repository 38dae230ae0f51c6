"""Loads the items of a map-style dataset by their indices."""

import zlib
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.concurrency.processes import Processes
from streamload.concurrency.worker_main import load_items
from streamload.data.block import LAP, REPEAT, SHARD, Block, origins
from streamload.data.columns import Indices
from streamload.sources.source import BlockTask, Load, LoadedBlock, ReadSettings

_EPOCHS_BETWEEN_LAPS = 10_007
"""A mix's repeats of a source are told to it as epochs that no run is likely to reach. States depend on it."""
_MOST_EPOCHS = 1 << 31
"""Epochs become seeds, and numpy takes none that is much larger."""


class ItemLoader:
    """Turns indices into blocks, in a worker thread or in the source's own processes."""

    def __init__(self, items: Any, processes: int, settings: ReadSettings) -> None:
        self._items, self._source_index = items, settings.index
        self._processes = Processes(processes, partial(load_items, items)) if processes else None

    def task(
        self, context: PassContext, start: int, stop: int, indices: Any, lap: int, repeats: Indices | int = 0
    ) -> BlockTask:
        """The task for an array or list of indices, or for a list of a batch sampler's lists.

        `repeats` tells each index, or each list, apart from the times that it has come before.
        """
        keys = indices.tolist() if isinstance(indices, np.ndarray) else indices
        group_sizes = [len(group) for group in keys] if keys and isinstance(keys[0], list) else None
        if group_sizes:
            keys = list(chain.from_iterable(keys))

        def as_block(samples: "list[Any]") -> LoadedBlock:
            rows = indices if isinstance(indices, np.ndarray) else np.array(list(map(_row_number, keys)), np.int64)
            origin = origins(self._source_index, 0, rows, lap)
            origin[:, LAP] += REPEAT * (
                np.repeat(repeats, group_sizes) if group_sizes and np.ndim(repeats) else repeats
            )
            if group_sizes:
                origin[:, SHARD] = np.repeat(np.arange(len(group_sizes)), group_sizes)
            return LoadedBlock(Block(origin, samples=samples, nested=True), grouped=bool(group_sizes))

        def load() -> LoadedBlock:
            with context.counters.timed("load"):
                return as_block(load_items(self._items, keys, context.stopped.is_set))

        async def fetch() -> Load:
            assert self._processes
            return partial(as_block, await self._processes.call(context, "load", keys))

        return BlockTask(start, stop, load, fetch if self._processes else None)

    def close(self) -> None:
        if self._processes:
            self._processes.close()


def _row_number(key: Any) -> int:
    """A number that stands for an index of any type, in messages and in the seeds of random maps."""
    while isinstance(key, tuple) and key:
        key = key[0]
    if hasattr(key, "__index__"):
        return max(0, int(key))
    # Python's default text for an object holds its address, which would differ after a restore.
    text = str(key) if str(key) != object.__repr__(key) else str(getattr(key, "__dict__", ""))
    return zlib.crc32(text.encode())


def tell_epoch(source: Any, epoch: int, lap: int) -> None:
    """Calls `set_epoch` on a sampler or dataset, or on the sampler inside a batch sampler."""
    for candidate in (source, getattr(source, "sampler", None)):
        if callable(set_epoch := getattr(candidate, "set_epoch", None)):
            set_epoch(epoch + lap * _EPOCHS_BETWEEN_LAPS % _MOST_EPOCHS)
            return
