"""Loads the items of a map-style dataset by their indices."""

import zlib
from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from streamload.concurrency.context import PassContext
from streamload.concurrency.processes import Processes
from streamload.concurrency.worker_main import load_items
from streamload.data.block import LAP, REPEAT, SHARD, Block, origins
from streamload.data.columns import Indices, counting
from streamload.sources.block_task import BlockTask, Load, LoadedBlock
from streamload.sources.dataset_thread import DatasetThread
from streamload.sources.ranges import Range
from streamload.sources.reuse import ReuseCheck
from streamload.sources.source import ReadSettings

IN_MEMORY = (list, tuple, range, np.ndarray, torch.Tensor)
"""Indexing these runs none of the user's code."""


class ItemLoader:
    """Turns indices into blocks, on the dataset's own thread, in worker threads, or in the source's own processes."""

    def __init__(self, items: Any, processes: int, settings: ReadSettings) -> None:
        self._items, self._source_index = items, settings.index
        self._processes = Processes(processes, partial(load_items, items)) if processes else None
        self._has_own_thread = not (processes or settings.parallel_items or isinstance(items, IN_MEMORY))
        self._thread: DatasetThread | None = None
        self._refuses_tuples = _is_tensor_dataset(items)
        self._reuse = ReuseCheck(f"the wrapped {type(items).__name__}")

    def task(
        self, context: PassContext, epoch: int, own: Range, rest: Range | None, indices: Any, repeats: Indices | None
    ) -> BlockTask:
        """The task for an array or list of indices, or for a list of a batch sampler's lists.

        `repeats` tells each index, or each list, apart from the times that it has come before.
        """
        keys = indices.tolist() if isinstance(indices, np.ndarray) else indices
        if self._refuses_tuples and keys and isinstance(keys[0], tuple):
            raise TypeError(f"order= gave a TensorDataset the tuple {keys[0]!r:.40}; for batches, give wrap(batches=)")
        if self._has_own_thread and self._thread is None:
            self._thread = DatasetThread.of(self._items)
        group_sizes = [len(group) for group in keys] if keys and isinstance(keys[0], list) else None
        if group_sizes:
            keys = list(chain.from_iterable(keys))

        def as_block(samples: "list[Any]") -> LoadedBlock:
            rows = indices if isinstance(indices, np.ndarray) else np.array(list(map(_row_number, keys)), np.int64)
            origin = origins(self._source_index, 0, rows, own.lap)
            if repeats is not None:
                origin[:, LAP] += REPEAT * (np.repeat(repeats, group_sizes) if group_sizes else repeats)
            if group_sizes:
                origin[:, SHARD] = np.repeat(own.start + np.arange(len(group_sizes)), group_sizes)
            positions = origin[:, SHARD] if group_sizes else counting(own.start, own.start + len(rows))
            return LoadedBlock(Block(origin, samples=samples, nested=True), positions, grouped=bool(group_sizes))

        def load() -> LoadedBlock:
            with context.counters.timed("load"):
                return as_block(
                    load_items(
                        self._items, keys, context.stopped.is_set, self._reuse.next_check() if self._thread else None
                    )
                )

        async def fetch() -> Load:
            assert self._processes
            return partial(as_block, await self._processes.call(context, epoch, "load", keys))

        return BlockTask(own, rest, load, fetch if self._processes else None, thread=self._thread)

    def close(self) -> None:
        self._thread = None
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


def as_lists(batches: Iterable[Any]) -> list[list[Any]]:
    """What a batch sampler has given, as lists of indices."""
    lists = []
    for batch in batches:
        if isinstance(batch, str) or not isinstance(batch, Iterable) or getattr(batch, "ndim", 1) == 0:
            raise TypeError(f"batches= must give each batch's indices, not {batch!r}; single indices go in order=")
        lists.append(batch.tolist() if isinstance(batch, np.ndarray | torch.Tensor) else list(batch))
        if not lists[-1]:
            raise ValueError("batches= gave a batch without any index")
    return lists


def _is_tensor_dataset(dataset: Any) -> bool:
    return _is_tensor_dataset(dataset.dataset) if isinstance(dataset, Subset) else isinstance(dataset, TensorDataset)
