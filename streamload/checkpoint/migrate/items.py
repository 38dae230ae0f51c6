"""The blocks of wrapped sequences and iterables."""

import copy
import io
import zlib
from base64 import b64decode
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence, Sized
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from streamload.checkpoint.migrate.parts import Found, Loaded, Parts, Reader, SizedReader
from streamload.checkpoint.migrate.records import WHOLE, Address, Cursor, Span, coordinate, locate
from streamload.concurrency.worker_main import load_items
from streamload.data.block import LAP, REPEAT, SHARD, Block, origins, times_before
from streamload.data.columns import Indices, Objects
from streamload.sources.epochs import iterating, tell_epoch
from streamload.sources.iterable import IterableSource
from streamload.sources.own_state import StartCheck, has_state, iterate_from, only_next, stand_in
from streamload.sources.ranges import Range
from streamload.sources.sequence import SequenceSource

_IN_MEMORY = (list, tuple, range, np.ndarray, torch.Tensor)
_COMPARED_ITEMS = 1024
"""Ranks compare an iterable's first items, so these are kept as they are."""


class SequenceReader(SizedReader):
    """With `random`, a random step follows, whose seed tells a row from the times that it has come before."""

    def __init__(self, source: SequenceSource, random: bool, *settings: object) -> None:
        super().__init__(*settings)
        items, order, cut = source.items, source.order, self.cut
        self._source, self._repeats = source, random and self.rules > 1 and order is not None
        self._picked = np.arange(len(items)) if source.subsets else None
        for _, pick in source.subsets:
            self._picked = pick(np.asarray(self._picked))
        counted = order if isinstance(order, Sized) else items if self._picked is None else self._picked
        self._count, self._rows = len(counted) if cut.draws is None else cut.draws, cut.block_rows
        if isinstance(items, _IN_MEMORY) and order is None and not cut.transformed and len(items):
            self._rows = min(4096, max(1, cut.block_bytes // Objects([items[0]]).nbytes))
        self.sharded, self.grouped, self.local_numbers = (
            source.sharded,
            source.grouped,
            source.sharded and order is None,
        )
        self.consecutive = order is None and not source.subsets
        self.shuffles_rows = order is None and not cut.row_windows
        self.effort = 0 if isinstance(items, _IN_MEMORY) else 2
        self._indices: dict[int, tuple[Any, Indices | None]] = {}

    def size(self) -> int:
        return self._count

    async def _count_lanes(self) -> int:
        return self.most_lanes if self.cut.row_windows else 1

    async def _list_parts(self, lap: int) -> Parts:
        count = self._count
        rows = [*range(0, count, self._rows * 8 if self.cut.row_windows and self.cut.shuffle else count or 1), count]
        table = np.array([(0, a * WHOLE // count, b * WHOLE // count) for a, b in pairwise(rows)], np.int64)
        order = self.stratified(len(table), lap)
        return Parts(table.reshape(-1, 3)[order], np.diff(rows).astype(np.float64)[order])

    async def find(self, start: int, stop: int, *, coarse: bool = False) -> AsyncGenerator[Found, None]:
        (lap, part, low), count, size = locate(start), self._count, self._rows
        base = coordinate(lap, part)
        first = max(0, low * count // WHOLE // size * size - size)
        while first < count and (at := base + first * WHOLE // count) < stop:
            last = min(first + size, count)
            if coarse and at >= start:  # Fractions are rounded, so this stays a block short.
                last = max(last, (stop - base) * count // WHOLE // size * size - size)
            if (until := base + last * WHOLE // count) > start:
                own = Range(0, lap, first, last, last - first)
                yield Found(at, until, own, partial(self._load, own), not first, last == count, last - first == count)
            first = last

    async def _load(self, own: Range) -> Loaded:
        if own.lap not in self._indices:
            indices, repeats = await self.context.io.run(self._make_indices, own.lap), None
            if self._repeats:
                repeats = times_before(indices) if isinstance(indices, np.ndarray) else np.arange(len(indices))
            self._indices[own.lap] = indices, repeats
        keys, times = (each if each is None else each[own.start : own.stop] for each in self._indices[own.lap])
        return await self.context.io.run(_indexed, self._source.items, keys, times, self.number, own)

    def _make_indices(self, lap: int) -> Any:
        order, count = self._source.order, self._count
        if self.cut.draws is not None:  # Draws were batched in their order, so only their number matters here.
            return np.arange(count) % len(self._source.items)
        if order is None:
            places = self.rng(lap).permutation(count) if self.cut.shuffle and self.shuffles_rows else np.arange(count)
            return places if self._picked is None else self._picked[places]
        tell_epoch(order, self.epoch, lap)
        with iterating(order):
            indices = _listed(_seeded(order, None if self.sharded else int(self.rng(lap).integers(2**63))))
            indices = list(map(_listed, indices)) if self.grouped else indices
        return np.array(indices, np.int64) if set(map(type, indices)) == {int} else indices


class IterableReader(Reader):
    """Each block is a part. `landmarks` are all the addresses that are needed of it, and may have snapshots."""

    seekable = False

    def __init__(self, source: IterableSource, random: bool, landmarks: Sequence[Address], *settings: Any) -> None:
        super().__init__(*settings)
        self._source, self._repeats = source, random and self.rules > 1
        self.sharded, self.grouped = source.sharded, source.grouped
        self.local_numbers = source.sharded and source.dataset is None
        self.snapshots = {start: state for start, state, _ in landmarks if state}
        self._first_needed = min((locate(each.start)[1] for each in landmarks), default=0) * self.cut.block_rows
        self._iterator: Iterator[Any] = iter(())
        self._next: int | None = None
        self._stand_in, self._thread = ExitStack(), self.context.new_threads("iterator")

    async def start(self, rank: int, world_size: int, lap: int = 0) -> Cursor:
        rank, world_size = (0, 1) if self.sharded else (rank, world_size)
        return Cursor(rank, world_size, next_lap=lap + 1, stripes=((lap, rank, world_size),))

    async def blocks(self, cursor: Cursor) -> AsyncGenerator[tuple[Found, Span, Cursor], None]:
        while coming := cursor.next_coordinates():
            found, (lap, block, _) = await self.block_at(min(coming)), locate(min(coming))
            spans = tuple(span for span in cursor.spans if span[0] != found.start)
            stripes = tuple((own, at + step * ((own, at) == (lap, block)), step) for own, at, step in cursor.stripes)
            cursor = cursor._replace(spans=spans, stripes=stripes)
            yield found, (found.start, found.stop), cursor

    async def find(self, start: int, stop: int, *, coarse: bool = False) -> AsyncGenerator[Found, None]:
        for at in range(start - start % WHOLE, stop, WHOLE):
            (lap, block, _), size = locate(at), self.cut.block_rows
            own = Range(0, lap, block * size, (block + 1) * size)
            yield Found(at, at + WHOLE, own, partial(self._thread.run, self._load, at, own), not block, False)

    def _load(self, at: int, own: Range) -> Loaded:
        items, dataset = self._take(at, own), self._source.dataset
        places = own.start + np.arange(len(items))
        if dataset is None or not items:
            return Loaded(Block(origins(self.number, 0, places, own.lap), samples=items, nested=True), places)
        keys = list(map(_listed, items)) if self.grouped else items
        return _indexed(dataset, keys, places if self._repeats else None, self.number, own)

    def _take(self, at: int, own: Range) -> list[Any]:
        source = self._source
        if source.is_read_once and not has_state(source.items):
            return self._peek(own)
        origin = coordinate(own.lap, 0)
        best = max((start for start in self.snapshots if origin <= start <= at), default=origin)
        if self._next is None or not best <= self._next <= at:
            self._iterator, self._next = only_next(self._restart(best)), best
        passed, self._next = (at - self._next) // WHOLE * self.cut.block_rows, at + WHOLE
        with iterating(source.items):
            return list(islice(self._iterator, passed, passed + self.cut.block_rows))

    def _peek(self, own: Range) -> list[Any]:
        """Leaves all that it takes in `peeked`. An item that nothing needs again only has its place held."""
        held, is_skipped = self._source.peeked, not (self.cut.row_windows or self._source.split_by_place)
        for item in islice(only_next(iter(self._source.items)), max(0, own.stop - len(held))):
            held.append(held[-1] if is_skipped and _COMPARED_ITEMS <= len(held) < self._first_needed else item)
        return list(islice(reversed(held), max(0, len(held) - own.stop), max(0, len(held) - own.start)))[::-1]

    def _restart(self, at: int) -> Iterator[Any]:
        items: Any = self._source.items
        self._stand_in.close()
        tell_epoch(items, self.epoch, locate(at)[0])
        if has_state(items):
            items = self._stand_in.enter_context(stand_in(items))
            if at in self.snapshots:
                text, _, mark = self.snapshots[at].partition(" ")
                state = torch.load(io.BytesIO(b64decode(text)), weights_only=True)
                rest = StartCheck(items, int(mark) if mark else None).from_state(iterate_from(items, state), state)
                if locate(at)[1]:
                    return rest
                deque(rest, maxlen=0)  # At a lap's start, a snapshot is the last one of the iteration before.
        return cast(Iterator[Any], iter(items))

    async def aclose(self) -> None:
        self._iterator = iter(())
        self._stand_in.close()


def _indexed(dataset: Any, keys: Any, repeats: Indices | None, source: int, own: Range) -> Loaded:
    """The items for indices, or for lists of them, whose place in the block is then their SHARD."""
    keys = _listed(keys)
    is_grouped = isinstance(keys[0], list)
    places = np.repeat(np.arange(len(keys)), list(map(len, keys)) if is_grouped else 1)
    keys = list(chain.from_iterable(keys)) if is_grouped else keys
    origin = origins(source, 0, np.array(list(map(_row_number, keys)), np.int64), own.lap)
    origin[:, LAP] += 0 if repeats is None else REPEAT * repeats[places]
    origin[:, SHARD] = places * is_grouped
    return Loaded(Block(origin, samples=load_items(dataset, keys), nested=True), own.start + places)


def _listed(values: Any) -> list[Any]:
    return list(values.tolist() if isinstance(values, np.ndarray | torch.Tensor) else values)


def _row_number(key: Any) -> int:
    while isinstance(key, tuple) and key:
        key = key[0]
    if hasattr(key, "__index__"):
        return max(0, int(key))
    return zlib.crc32((str(key) if str(key) != object.__repr__(key) else str(getattr(key, "__dict__", ""))).encode())


def _seeded(order: Any, seed: int | None) -> Any:
    """A copy of a random torch sampler, with the generator that it had. Its own is not moved on."""
    if type(order) is BatchSampler:
        order = copy.copy(order)
        order.sampler = _seeded(order.sampler, seed)
    elif type(order) in (RandomSampler, SubsetRandomSampler, WeightedRandomSampler):
        order = copy.copy(order)
        if order.generator is not None:
            order.generator = torch.Generator().set_state(order.generator.get_state())
        elif seed is not None:
            order.generator = torch.Generator().manual_seed(seed)
    return order
