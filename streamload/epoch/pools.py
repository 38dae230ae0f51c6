"""Cuts a rank's rows into pools, and makes the pools of a saved position again."""

import math
from collections.abc import AsyncGenerator

import numpy as np

from streamload.concurrency.context import Run
from streamload.epoch.planning import Planned, Planner
from streamload.epoch.position import BLOCK, PLACE, Begun, Place, Position, Recipe, Waiting
from streamload.epoch.rows import Carry
from streamload.epoch.stream import Read
from streamload.errors import StateError
from streamload.transforms.chain import Portion

_FIRST_POOL, _FIRST_READS = 8_000_000, 16
# Where the end is unknown and may never come, tiny rows would take minutes to fill a pool.
_MOST_READS, _MOST_READS_OF_REPEATS = 1024, 32
_MOST_SMALL_READS = 64
_CHANGED = "the state's pool cannot be made again: the data has changed, or a function or sampler is not repeatable"


class Pools:
    """The pools of one epoch. Close it when done."""

    def __init__(self, planner: Planner, run: Run, epoch: int) -> None:
        self._planner, self._feed, self._run, self._epoch = planner, planner.feed, run, epoch
        self._reads: AsyncGenerator[Read, None] | None = None
        self._place: Place | None = None

    async def aclose(self) -> None:
        if self._reads:
            await self._reads.aclose()
        self._reads = self._place = None

    async def _read(self, place: Place) -> Read:
        """The read at a place. Going on from the last read costs least, and is all that an iterator can do."""
        if self._reads is None or place != self._place:
            await self.aclose()
            self._reads = self._feed.reads(self._run, self._epoch, place)
        read = await anext(self._reads, None)
        if read is None:
            raise StateError(_CHANGED)
        self._place = read.place
        return read

    async def recall(self, waiting: Waiting) -> Carry:
        if not len(waiting.table):
            return Carry.empty()

        async def part(number: int) -> Portion:
            source, address = waiting.blocks[number]
            whole = await self._feed.chains[source].revisit(self._run, self._epoch, address)
            places = waiting.table[waiting.table[:, BLOCK] == number, PLACE]
            if places.max() >= len(whole.rows):
                raise StateError(_CHANGED)
            portion = whole.take(places)
            portion.block = portion.block.compacted()
            return portion

        # In the order of the line, and one at a time where a source can only be read forwards.
        numbers = sorted(range(len(waiting.blocks)), key=lambda number: waiting.blocks[number][1].x)
        width = 8 if all(supply.seeks for supply in self._feed.supplies) else 1
        parts = dict(zip(numbers, await self._run.tasks.gather(map(part, numbers), width), strict=True))
        return await self._run.workers.run(Carry.found, waiting, [parts[number] for number in sorted(parts)])

    async def replay(self, begun: Begun) -> Planned:
        recipe = begun.recipe
        carry, place, reads = await self.recall(recipe.waiting), recipe.place, []
        for _ in range(recipe.reads):
            reads.append(await self._read(place))
            place = reads[-1].place
        planned = await self._planner.plan(self._run, recipe, carry, reads)
        if len(planned.plans) != begun.plans:
            raise StateError(_CHANGED)
        return planned

    async def after(self, position: Position, rank: int, world: int) -> AsyncGenerator[tuple[Position, Planned], None]:
        """Each pool that has batches to give, with the position in which it is the first begun one."""
        carry = await self.recall(position.waiting)
        while position.begun:
            begun = position.begun[0]
            planned = await self.replay(begun)
            if begun.todo:
                yield position, planned
            if begun.rest:
                carry += planned.rest
            position = position._replace(step=position.planned, begun=position.begun[1:], waiting=carry.waiting)
            del planned
        phase = _phase(self._planner.seed, self._epoch)
        while (len(carry) or not position.place.exhausted) and position.draws != 0:
            left = await self._feed.left(self._run, self._epoch, position.place)
            reads, share = await self._fill(position, carry, left)
            place = reads[-1].place if reads else position.place
            draws = self._draws(position.draws, share, reads, place)
            seed = (self._planner.seed, self._epoch, rank, position.deals, position.pools, 2)
            recipe = Recipe(
                carry.waiting, position.place, len(reads), place.exhausted, seed, world, position.layout, draws
            )
            planned = await self._planner.plan(self._run, recipe, carry, reads)
            self._run.tally.add("dropped", planned.dropped)
            carry, count = planned.rest, len(planned.plans)
            position = position._replace(
                place=place,
                begun=(Begun(recipe, count, (1 << count) - 1, phase if planned.by_size else None, len(carry)),),
                waiting=Waiting(),
                pools=position.pools + 1,
                reads=position.reads + recipe.reads,
                layout=tuple(planned.layout.items()),
                draws=None if position.draws is None else position.draws - ((draws or 0) if len(planned.rows) else 0),
            )
            if count:
                yield position, planned
            position = position._replace(step=position.planned, begun=())
            del planned

    async def _fill(self, position: Position, carry: Carry, left: float | None) -> tuple[list[Read], float | None]:
        """Reads one pool. Also gives its share of all that was left, where that is known."""
        planner, place, least = self._planner, position.place, self._planner.sampler.least_rows()
        small = self._feed.live or (self._feed.costly and not planner.permutes and not planner.sampler.needs_pool())
        # Small pools grow slowly: the consumer must not run dry while a much larger one fills.
        most_reads = (
            1 if self._feed.live else max(1, min(position.reads // 8, _MOST_SMALL_READS)) if small else math.inf
        )
        limit = planner.pool_bytes // 8 if small else planner.pool_bytes
        reads: list[Read] = []
        rows, size, weight = len(carry), 0.0, 0.0
        while not place.exhausted:
            self._run.wanted = max(1, least - rows)
            read = await self._read(place)
            reads.append(read)
            place, weight = read.place, weight + read.weight
            rows += sum([len(portion.rows) for portion in read.portions])
            size += sum([portion.row_bytes * len(portion.rows) for portion in read.portions])
            if left is None:
                most_reads = min(most_reads, _MOST_READS_OF_REPEATS if read.repeats else _MOST_READS)
            full = size >= limit or len(reads) >= most_reads
            if left is not None and weight:
                full |= self._is_enough(position.pools, size, len(reads), weight / left, limit)
            if full and rows >= least:
                break
        return reads, weight / left if left else None

    def _is_enough(self, pools: int, size: float, reads: int, share: float, limit: int) -> bool:
        """Whether a pool should end below its limit, when it holds this share of what was left."""
        coming, growth = size / share, 1 << min(pools, 32)
        # Small first pools bring the first batch early. They double, so each lasts while the next one fills.
        large = size >= (_FIRST_POOL // 4 if self._feed.costly else _FIRST_POOL) * growth
        slow = reads >= _FIRST_READS * growth and reads / share > 16 * _FIRST_READS and not self._feed.quick()
        # A sampler that fills its last batch needs the epoch's start.
        if (
            (large or slow)
            and share < 2 / 3
            and (coming > limit or not (self._planner.sampler.fills() or self._feed.quick()))
        ):
            return True
        # A small last pool would harm the model, so the rest are equal.
        return coming > limit and share * math.ceil(coming / limit) >= 1

    def _draws(self, draws: int | None, share: float | None, reads: list[Read], place: Place) -> int | None:
        if draws is None or place.exhausted:
            return draws
        size = self._planner.sampler.least_rows()
        rows = sum(len(portion.rows) for read in reads for portion in read.portions)
        return min(draws, round((rows if share is None else draws * share) / size) * size)


def _phase(seed: int, epoch: int) -> float:
    return float(np.random.default_rng([seed, epoch, 3]).random())
