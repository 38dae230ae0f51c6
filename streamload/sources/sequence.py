"""Anything with a length and an index as a source: lists, arrays and map-style torch datasets."""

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
from streamload.sources.cursor import WHOLE, Cursor
from streamload.sources.epochs import iterating, tell_epoch
from streamload.sources.fingerprints import items_digest
from streamload.sources.items import IN_MEMORY, ItemLoader, as_lists
from streamload.sources.order import PartOrder
from streamload.sources.sized import SizedReader
from streamload.sources.source import Access, Effort, ReadSettings, Source, Term, Traits

_BLOCKS_IN_A_PART = 8
"""With windows over rows, so many consecutive blocks are shuffled as one. Saved states depend on it."""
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
            "subsets": [name for name, _ in self.subsets],
        }


class SequenceReader(SizedReader):
    """Reads a sequence as a single shard, whose rows are the epoch's list of indices."""

    def __init__(self, source: SequenceSource, settings: ReadSettings) -> None:
        in_memory, default_order = isinstance(source.items, IN_MEMORY), source.order is None and not settings.draw
        traits = Traits(
            access=Access.RANDOM,
            effort=Effort.LOW if in_memory else Effort.HIGH,
            sharded=source.sharded,
            local_row_numbers=source.sharded and source.order is None,
            consecutive=default_order and not source.subsets,
            shuffles_rows=source.order is None and not settings.row_windows,
            blocks_at_once=2 * source.processes + 1,
        )
        super().__init__(settings, traits)
        self._source, self._loader = source, ItemLoader(source.items, source.processes, settings)
        self._indices_by_lap: PerPass[dict[tuple[int, int], tuple[Any, Indices | None]]] = PerPass()
        self._counts: PerPass[dict[tuple[int, int], int]] = PerPass()
        self._block_rows = settings.block_rows
        if in_memory and source.order is None and not settings.transformed and len(source.items):
            fitting = settings.block_bytes // Objects([source.items[0]]).nbytes
            self._block_rows = min(settings.rules.most_block_rows, max(1, fitting))

    def describe(self, shard: int, row: int) -> str:
        return f"item {row} of the wrapped {type(self._source.items).__name__}"

    def terms(self, epoch: int | None) -> dict[str, Term]:
        remedy = "If each rank has its own, give wrap(..., sharded=True). Otherwise give all ranks the same data"
        if self._source.order is not None:
            return {"the number of indices in order=": Term(self._count(), remedy)}
        items = {"the number of items": Term(len(self._source.indices()), remedy)}
        return items if self.settings.draw else items | self._shuffle_terms(epoch)

    def _useful_lanes(self) -> int:
        return self.settings.most_lanes if self.settings.row_windows else 1

    def _count(self) -> int:
        if self.settings.draws:
            return self.settings.draws()
        order = self._source.order
        return len(order if isinstance(order, Sized) else self._source.indices())

    def _count_in(self, context: PassContext, epoch: int, lap: int) -> int:
        """The count when the lap began. A list may grow meanwhile, and the next epoch has the new items."""
        counts = self._counts.get(context, dict)
        if len(counts) > _REMEMBERED_COUNTS:
            del counts[next(iter(counts))]
        return counts.setdefault((epoch, lap), self._count())

    async def _make_order(self, context: PassContext, epoch: int, lap: int) -> PartOrder:
        # One part is enough, unless windows keep the indices from being shuffled one by one.
        count, settings = self._count_in(context, epoch, lap), self.settings
        size = self._block_rows * _BLOCKS_IN_A_PART if settings.row_windows and settings.shuffle else max(1, count)
        rows = [*range(0, count, size), count] if count else [0]
        bounds = np.array([row * WHOLE // max(1, count) for row in rows], np.int64)
        order = PartOrder(np.zeros(len(rows) - 1, np.int64), bounds[:-1], bounds[1:], np.diff(rows).astype(np.float64))
        return order.shuffled(settings.rules, settings.rng(epoch, lap)) if len(order) > 1 else order

    async def _indices(self, context: PassContext, epoch: int, lap: int) -> tuple[Any, Indices | None]:
        """The lap's indices, and where it matters, a number that tells each from the times that it has come before.

        They are made once, since a user's sampler may give others each time it is iterated.
        """
        made = self._indices_by_lap.get(context, dict)
        if (epoch, lap) not in made:
            if len(made) >= _REMEMBERED_LAPS:
                del made[next(iter(made))]
            indices = await context.workers.run(self._make_indices, epoch, lap, self._count_in(context, epoch, lap))
            made[epoch, lap] = indices, await context.workers.run(self._repeats, indices)
            if context.compare and not lap and not self.traits.sharded:
                await self._compare(context, epoch, indices)
        return made[epoch, lap]

    def _make_indices(self, epoch: int, lap: int, count: int) -> Any:
        order = self._source.order
        if self.settings.draw:
            return self.settings.draw(self.settings.rng(epoch, lap))
        if order is None:
            shuffled = self.settings.shuffle and self.traits.shuffles_rows
            places = self.settings.rng(epoch, lap).permutation(count) if shuffled else np.arange(count)
            return np.asarray(self._source.indices())[places] if self._source.subsets else places
        tell_epoch(order, epoch, lap)
        if not self.traits.sharded:
            order = _seeded(order, int(self.settings.rng(epoch, lap).integers(2**63)))
        with iterating(self._source.order):
            if self._source.grouped:
                indices = as_lists(order)
            else:
                indices = order.tolist() if isinstance(order, np.ndarray | torch.Tensor) else list(order)
        if len(indices) != count:
            raise ValueError(f"order gave {len(indices)} indices, but its len() is {count}")
        return np.array(indices, np.int64) if set(map(type, indices)) == {int} else indices

    def _repeats(self, indices: Any) -> Indices | None:
        if not self.settings.draw and (self._source.order is None or not self.settings.seeds_repeats):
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
            await comparison.of_dataset(context, keys, partial(self._loader.task, context, epoch, 0, 0, keys, 0, None))

    async def _shard_blocks(
        self, context: PassContext, epoch: int, lap: int, shard: int, low: int, high: int, lanes: int
    ) -> AsyncGenerator[BlockTask, None]:
        (indices, repeats), size = await self._indices(context, epoch, lap), self._block_rows
        count, items = len(indices), len(self._source.items)
        # Fractions are rounded, so the search begins one block early.
        for first in range(max(0, low * count // WHOLE // size * size - size), count, size):
            start, stop = first * WHOLE // count, min(first + size, count) * WHOLE // count
            if start >= high:
                return
            if stop > low:
                if len(self._source.items) < (count if self.traits.consecutive else items):
                    raise StreamloadError(
                        f"the wrapped {type(self._source.items).__name__} has lost items during this pass, so its "
                        "indices stand for other samples now; change it between passes"
                    )
                own = slice(first, first + size)
                yield self._loader.task(
                    context, epoch, start, stop, indices[own], lap, None if repeats is None else repeats[own]
                )

    async def remaining_rows(self, context: PassContext, epoch: int, cursor: Cursor, *, cheaply: bool) -> int:
        return await self._count_remaining(context, epoch, cursor, [self._count_in(context, epoch, 0)])

    def close(self) -> None:
        self._loader.close()


def _seeded(order: Any, seed: int) -> Any:
    """A copy of a random torch sampler with its own generator, as ranks and restores disagree on the global one."""
    if type(order) is BatchSampler:
        order = copy.copy(order)
        order.sampler = _seeded(order.sampler, seed)
    elif type(order) in (RandomSampler, SubsetRandomSampler, WeightedRandomSampler) and order.generator is None:
        order = copy.copy(order)
        order.generator = torch.Generator().manual_seed(seed)
    return order
