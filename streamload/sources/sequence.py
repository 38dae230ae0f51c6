"""Anything with a length and an index as a source: lists, arrays and map-style torch datasets."""

import asyncio
import copy
from collections.abc import AsyncGenerator, Callable, Iterable, Sized
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from streamload.concurrency.context import PassContext, PerPass
from streamload.data.block import times_before
from streamload.data.columns import Indices, Objects
from streamload.errors import StreamloadError
from streamload.sources.block_task import BlockTask
from streamload.sources.comparisons import COMPARED_ITEMS, ItemComparison, compare_indices
from streamload.sources.epochs import iterating, tell_epoch
from streamload.sources.fingerprints import items_digest
from streamload.sources.items import IN_MEMORY, ItemLoader, as_lists
from streamload.sources.order import spread_order
from streamload.sources.ranges import Order, Range, as_table
from streamload.sources.source import Effort, ReadSettings, Source, SourceReader, Term, Traits

_BLOCKS_IN_A_RANGE = 8
"""With windows over rows, so many consecutive blocks are shuffled as one."""
_MOST_BLOCK_ROWS = 4096
_COMPARED_PARTS = 4
_REMEMBERED_LAPS, _REMEMBERED_COUNTS = 4, 64


@dataclass(frozen=True, eq=False)
class SequenceSource(Source):
    """A wrapped sequence or map-style dataset, with the user's order of indices if there is one."""

    items: Any
    order: Iterable[Any] | None
    sharded: bool
    processes: int
    grouped: bool = False
    """Each item of the order is a batch's indices."""
    subsets: tuple[tuple[str, Callable[[Indices], Indices]], ...] = ()
    """What `split` and `take` have chosen: a name for each, and a function that picks among the indices."""
    _picked: dict[int, Indices] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"{len(self.indices())} items of a {type(self.items).__name__}"

    def indices(self) -> Indices | range:
        """Those of the items that are to be loaded. Choosing them here spares loading the others."""
        if not self.subsets:
            return range(len(self.items))
        if (picked := self._picked.get(count := len(self.items))) is None:
            picked = np.arange(count)
            for _, pick in self.subsets:
                picked = pick(picked)
            self._picked.clear()
            self._picked[count] = picked
        return picked

    def reader(self, settings: ReadSettings) -> "SequenceReader":
        return SequenceReader(self, settings)

    def identity(self) -> dict[str, Any]:
        shared_and_plain = not self.sharded and isinstance(self.items, IN_MEMORY) and len(self.items)
        return {
            "kind": "sequence",
            "items": None if self.sharded else len(self.items),
            "item_contents": items_digest(self.items) if shared_and_plain else None,
            "order": type(self.order).__name__,
            "sharded": self.sharded,
            **self._subsets(),
        }

    def _subsets(self) -> dict[str, Any]:
        count = None if self.sharded else len(self.indices())
        return {"subsets": [name for name, _ in self.subsets], "chosen_items": count}


class SequenceReader(SourceReader):
    """Reads a sequence as a single shard, whose positions are the places in the lap's list of indices."""

    def __init__(self, source: SequenceSource, settings: ReadSettings) -> None:
        in_memory, default_order = isinstance(source.items, IN_MEMORY), source.order is None and not settings.draws
        traits = Traits(
            effort=Effort.LOW if in_memory else Effort.HIGH,
            sharded=source.sharded,
            local_row_numbers=source.sharded and source.order is None,
            consecutive=default_order and not source.subsets,
            permutes=source.order is None and not settings.window_rows,
            blocks_at_once=2 * source.processes + 1,
        )
        super().__init__(settings, traits)
        self._source, self._loader = source, ItemLoader(source.items, source.processes, settings)
        self._indices_by_lap: PerPass[dict[tuple[Order, int], asyncio.Task[tuple[Any, Indices | None]]]] = PerPass()
        self._counts: PerPass[dict[tuple[int, int], int]] = PerPass()
        self._block_rows = settings.block_rows
        if in_memory and source.order is None and not settings.transformed and len(source.items):
            fitting = settings.block_bytes // Objects([source.items[0]]).nbytes
            self._block_rows = max(1, min(_MOST_BLOCK_ROWS, fitting) // settings.rows_together) * settings.rows_together

    async def ranges(self, context: PassContext, order: Order, lap: int) -> Indices:
        # One range is enough, unless windows keep the indices from being shuffled one by one.
        count, settings = self._count_in(context, order.epoch, lap), self.settings
        size = self._block_rows * _BLOCKS_IN_A_RANGE if settings.window_rows and settings.shuffle else max(1, count)
        starts = range(0, count, size)
        table = as_table(Range(0, lap, at, min(at + size, count), min(size, count - at)) for at in starts)
        return table[spread_order(len(table), order.rng(lap, 1))]

    async def blocks(self, context: PassContext, order: Order, whole: Range) -> AsyncGenerator[BlockTask, None]:
        (indices, repeats), items = await self._indices(context, order, whole.lap), self._source.items
        least = len(indices) if self.traits.consecutive else len(items)
        rest: Range | None = whole._replace(stop=min(whole.stop, len(indices)))
        while rest:
            if len(items) < least:
                raise StreamloadError(
                    f"the wrapped {type(items).__name__} has lost items during this pass, so its indices stand for "
                    "other samples now; change it between passes"
                )
            own, rest = rest.split(rest.start + self._block_rows, self._block_rows)
            places = slice(own.start, own.stop)
            times = None if repeats is None else repeats[places]
            yield self._loader.task(context, order.epoch, own, rest, indices[places], times)

    def describe(self, shard: int, row: int) -> str:
        return f"item {row} of the wrapped {type(self._source.items).__name__}"

    async def rows(self, context: PassContext, order: Order, *, cheaply: bool) -> Indices:
        return np.array([max(self._count_in(context, order.epoch, 0), self._count(context.world_size))])

    async def lanes(self, context: PassContext) -> int:
        return self.settings.lanes if self.settings.window_rows else 1

    def terms(self, epoch: int | None) -> dict[str, Term]:
        remedy = "If each rank has its own, give wrap(..., sharded=True). Otherwise give all ranks the same data"
        if self._source.order is not None:
            return {"the number of indices in order=": Term(self._count(1), remedy)}
        items = {"the number of items": Term(len(self._source.indices()), remedy)}
        return items if self.settings.draws else items | super().terms(epoch)

    def _count(self, world_size: int) -> int:
        if self.settings.draws:
            return self.settings.draws.count_ahead(world_size if self.traits.sharded else 1)
        order = self._source.order
        return len(order if isinstance(order, Sized) else self._source.indices())

    def _count_in(self, context: PassContext, epoch: int, lap: int) -> int:
        """The count when the lap began. A list may grow meanwhile, and the next epoch has the new items."""
        counts = self._counts.get(context, dict)
        if len(counts) > _REMEMBERED_COUNTS:
            del counts[next(iter(counts))]
        return counts.setdefault((epoch, lap), self._count(context.world_size))

    async def _indices(self, context: PassContext, order: Order, lap: int) -> tuple[Any, Indices | None]:
        """The lap's indices, and where it matters, a number that tells each from the times that it has come before.

        They are made once, since a user's sampler may give others each time it is iterated.
        """

        async def make() -> tuple[Any, Indices | None]:
            count = self._count_in(context, order.epoch, lap)
            indices = await context.workers.run(self._make_indices, order, lap, count)
            if context.compare and not lap and not self.traits.sharded:
                await self._compare(context, order.epoch, indices)
            return indices, await context.workers.run(self._repeats, indices)

        made = self._indices_by_lap.get(context, dict)
        if (order, lap) not in made:
            if len(made) >= _REMEMBERED_LAPS:
                del made[next(iter(made))]
            made[order, lap] = context.tasks.start(make())
        return await asyncio.shield(made[order, lap])

    def _make_indices(self, order: Order, lap: int, count: int) -> Any:
        if self.settings.draws:
            return self.settings.draws.draw_ahead(count, order.rng(lap))
        if (sampler := self._source.order) is None:
            return ordered(self._source.indices()[:count], order, lap)
        tell_epoch(sampler, order.epoch, lap)
        if not self.traits.sharded:
            sampler = _seeded(sampler, int(order.rng(lap).integers(2**63)))
        with iterating(self._source.order):
            if self._source.grouped:
                indices = as_lists(sampler)
            else:
                indices = sampler.tolist() if isinstance(sampler, np.ndarray | torch.Tensor) else list(sampler)
        if len(indices) != count:
            raise ValueError(f"order gave {len(indices)} indices, but its len() is {count}")
        return np.array(indices, np.int64) if set(map(type, indices)) == {int} else indices

    def _repeats(self, indices: Any) -> Indices | None:
        if not self.settings.draws and (self._source.order is None or not self.settings.random):
            return None
        return times_before(indices) if isinstance(indices, np.ndarray) else np.arange(len(indices))

    async def _compare(self, context: PassContext, epoch: int, indices: Any) -> None:
        """Checks with the other ranks that the same indices are shared out, and stand for the same items."""
        items, order, index = self._source.items, self._source.order, self.settings.index
        compare = partial(context.workers.run, compare_indices, context)
        if order is not None:
            await compare(f"order-{index}", epoch, "order=", indices, len(items), order)
        for number, part in enumerate(
            items.datasets[:_COMPARED_PARTS] if isinstance(items, ConcatDataset) else [items]
        ):
            if isinstance(part, Subset):
                size = len(part.dataset) if isinstance(part.dataset, Sized) else None
                await compare(f"subset-{index}-{number}", epoch, "the wrapped Subset", part.indices, size, part.indices)
        stored = isinstance(items, IN_MEMORY)
        known = range(len(items)) if stored else self._source.indices() if order is None else indices
        places = sorted(
            {(len(known) - 1) * each // (COMPARED_ITEMS - 1) for each in range(COMPARED_ITEMS)} if len(known) else ()
        )
        keys = [known[each].item() if isinstance(known, np.ndarray) else known[each] for each in places]
        keys = [key[0] if isinstance(key, list) else key for key in keys]
        comparison = ItemComparison(context, f"items-{index}", epoch, f"the wrapped {type(items).__name__}")
        if keys and stored:
            await context.workers.run(comparison.of_list, [items[key] for key in keys])
        elif keys:
            await comparison.of_dataset(
                context, keys, partial(self._loader.task, context, epoch, Range(0), None, keys, None)
            )

    def close(self) -> None:
        self._loader.close()


def ordered(indices: Indices | range, order: Order, lap: int) -> Indices:
    """The index at each place of a lap, for a sequence without `order=`."""
    places = order.rng(lap).permutation(len(indices)) if order.permuted else np.arange(len(indices))
    return places if isinstance(indices, range) else indices[places]


def _seeded(order: Any, seed: int) -> Any:
    """A copy of a random torch sampler with its own generator, as ranks and restores disagree on the global one."""
    if type(order) is BatchSampler:
        order = copy.copy(order)
        order.sampler = _seeded(order.sampler, seed)
    elif type(order) in (RandomSampler, SubsetRandomSampler, WeightedRandomSampler) and order.generator is None:
        order = copy.copy(order)
        order.generator = torch.Generator().manual_seed(seed)
    return order
