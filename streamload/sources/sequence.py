"""Anything with a length and an index as a source: lists, arrays and map-style torch datasets."""

import copy
import hashlib
import zlib
from collections.abc import AsyncGenerator, Callable, Iterable, Sized
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from streamload.concurrency.context import Run
from streamload.concurrency.processes import Processes
from streamload.concurrency.worker_main import load_items
from streamload.data.block import SHARD, Block, origins
from streamload.data.columns import Objects
from streamload.sources.order import Line, spread
from streamload.sources.sized import LinedSupply
from streamload.sources.source import ONE, Cursor, Loaded, Piece, Settings, Source, rows_before

_IN_MEMORY = (list, tuple, range, np.ndarray, torch.Tensor)


@dataclass(frozen=True, eq=False)
class Indexed(Source):
    items: Any
    order: Iterable[Any] | None
    sharded: bool
    processes: int

    def __repr__(self) -> str:
        return f"{len(self.items)} items of a {type(self.items).__name__}"

    def supply(self, settings: Settings) -> "IndexedSupply":
        return IndexedSupply(self, settings)

    def identity(self) -> dict[str, Any]:
        return {
            "items": None if self.sharded else len(self.items),
            "item contents": None if self.sharded else _sample_digest(self.items),
            "order": type(self.order).__name__,
            "sharded": self.sharded,
        }


def _sample_digest(items: Any) -> str | None:
    """Of a few items' numbers and text, where looking at them runs none of the user's code."""
    if not isinstance(items, _IN_MEMORY) or not len(items):
        return None

    def outline(value: Any) -> Any:
        if isinstance(value, dict):
            return [(key, outline(member)) for key, member in value.items()]
        if isinstance(value, list | tuple):
            return len(value), [outline(member) for member in value[:8]]
        if isinstance(value, np.ndarray | torch.Tensor):
            return tuple(value.shape)
        return value[:64] if isinstance(value, str | bytes) else value if isinstance(value, int) else None

    outlines = [outline(items[len(items) * quarter // 4]) for quarter in range(4)]
    return hashlib.blake2b(repr(outlines).encode(), digest_size=6).hexdigest()


class Loading:
    """Turns indices into blocks, in a thread or in the source's processes."""

    def __init__(self, items: Any, processes: int, settings: Settings) -> None:
        self._items, self._index = items, settings.index
        self._processes = Processes(processes, partial(load_items, items)) if processes else None

    def piece(self, run: Run, start: int, stop: int, indices: Any, lap: int) -> Piece:
        keys = indices.tolist() if isinstance(indices, np.ndarray) else indices
        sizes = [len(group) for group in keys] if keys and isinstance(keys[0], list) else None
        if sizes:
            keys = list(chain.from_iterable(keys))

        def block(samples: "list[Any]") -> Loaded:
            numbers = indices if isinstance(indices, np.ndarray) else np.array([_number(key) for key in keys], np.int64)
            origin = origins(self._index, 0, numbers, lap)
            if sizes:
                origin[:, SHARD] = np.repeat(np.arange(len(sizes)), sizes)
            return Loaded(Block(origin, samples=samples, nested=True), grouped=bool(sizes))

        def load() -> Loaded:
            with run.tally.timed("load"):
                return block(load_items(self._items, keys, run.stopped.is_set))

        async def fetch() -> "Callable[[], Loaded]":
            assert self._processes
            return partial(block, await self._processes.call(run, "load", keys))

        return Piece(start, stop, load, fetch if self._processes else None)

    def close(self) -> None:
        if self._processes:
            self._processes.close()


def _number(key: Any) -> int:
    while isinstance(key, tuple) and key:
        key = key[0]
    return max(0, int(key)) if hasattr(key, "__index__") else zlib.crc32(str(key).encode())


class IndexedSupply(LinedSupply):
    def __init__(self, source: Indexed, settings: Settings) -> None:
        super().__init__(settings)
        self._source, self._loading = source, Loading(source.items, source.processes, settings)
        self.sharded, self.processes = source.sharded, source.processes
        self.premixed = source.order is None and not settings.sequential
        self.numbered = source.order is None
        self.own_numbers = source.sharded and source.order is None
        self.costly = not isinstance(source.items, _IN_MEMORY)
        self._block_rows = settings.block_rows
        if not self.costly and not settings.transformed and source.order is None and len(source.items):
            self._block_rows = min(4096, max(1, settings.block_bytes // Objects([source.items[0]]).nbytes))

    def describe(self, shard: int, row: int) -> str:
        return f"item {row} of the wrapped {type(self._source.items).__name__}"

    def instant(self) -> bool:
        return True

    def most_lanes(self) -> int:
        return self.settings.lanes if self.settings.sequential else 1

    def _count(self) -> int:
        order = self._source.order
        return len(order if isinstance(order, Sized) else self._source.items)

    async def line(self, run: Run, epoch: int, lap: int) -> Line:
        # A sequence may grow between epochs, and its line costs nothing to make.
        if (self, epoch, lap) not in run.shared:
            run.shared.pop((self, epoch, lap - 4), None)
            run.shared[self, epoch, lap] = await self.lay_out(run, epoch, lap)
        return run.shared[self, epoch, lap]  # type: ignore[no-any-return]

    async def lay_out(self, run: Run, epoch: int, lap: int) -> Line:
        count = self._count()
        step = self._block_rows * 8 if self.settings.sequential and self.settings.shuffle else max(1, count)
        rows = [*range(0, count, step), count] if count else [0]
        bounds = np.array([row * ONE // max(1, count) for row in rows], np.int64)
        line = Line(np.zeros(len(rows) - 1, np.int64), bounds[:-1], bounds[1:], np.diff(rows).astype(np.float64))
        return line.reordered(spread(len(line), self.settings.rng(epoch, lap))) if len(line) > 1 else line

    async def _indices(self, run: Run, epoch: int, lap: int) -> Any:
        """The lap's order, made once: a user's sampler may give another each time it is iterated."""
        made = run.shared.setdefault((self, "orders"), {})
        if (epoch, lap) not in made:
            if len(made) > 3:
                del made[next(iter(made))]
            made[epoch, lap] = await run.workers.run(self._order, epoch, lap)
        return made[epoch, lap]

    def _order(self, epoch: int, lap: int) -> Any:
        order, count = self._source.order, self._count()
        if order is None:
            shuffled = self.settings.shuffle and self.premixed
            return self.settings.rng(epoch, lap).permutation(count) if shuffled else np.arange(count)
        tell_epoch(order, epoch, lap)
        if not self.sharded:
            order = _seeded(order, int(self.settings.rng(epoch, lap).integers(2**63)))
        indices = order.tolist() if isinstance(order, np.ndarray | torch.Tensor) else list(order)
        if len(indices) != count:
            raise ValueError(f"order gave {len(indices)} indices, but its len() is {count}")
        return np.array(indices, np.int64) if set(map(type, indices)) == {int} else indices

    async def pieces(
        self, run: Run, epoch: int, lap: int, shard: int, low: int, high: int
    ) -> AsyncGenerator[Piece, None]:
        indices, size = await self._indices(run, epoch, lap), self._block_rows
        count = len(indices)
        for first in range(max(0, low * count // ONE // size * size - size), count, size):
            start, stop = first * ONE // count, min(first + size, count) * ONE // count
            if start >= high:
                return
            if stop > low:
                yield self._loading.piece(run, start, stop, indices[first : first + size], lap)

    async def rows(self, run: Run, epoch: int, cursor: Cursor, *, cheaply: bool) -> int:
        count = self._count()
        parts = self.parts(run, epoch, cursor)
        return sum([rows_before(high, 0, ONE, count) - rows_before(low, 0, ONE, count) async for _, low, high in parts])

    def close(self) -> None:
        self._loading.close()


def _seeded(order: Any, seed: int) -> Any:
    """Torch's random samplers draw from its global generator by default, on which ranks and restores do not agree."""
    if type(order) is BatchSampler:
        order = copy.copy(order)
        order.sampler = _seeded(order.sampler, seed)
    elif type(order) in (RandomSampler, SubsetRandomSampler, WeightedRandomSampler) and order.generator is None:
        order = copy.copy(order)
        order.generator = torch.Generator().manual_seed(seed)
    return order


def tell_epoch(source: Any, epoch: int, lap: int) -> None:
    """Calls `set_epoch` on a sampler or dataset, or on the sampler inside a batch sampler."""
    for candidate in (source, getattr(source, "sampler", None)):
        if callable(set_epoch := getattr(candidate, "set_epoch", None)):
            set_epoch(epoch + lap * 10_007)
            return
