"""Finds batches that a rank can give a second time, where a step must be taken and it has no new one for that."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from streamload.concurrency.context import PassContext
from streamload.distributed.ranks import RankInfo
from streamload.engine.planning import PlannedPool
from streamload.engine.setup import Setup
from streamload.engine.sharing import new_epoch
from streamload.errors import RankError, StreamloadError
from streamload.runtime.late.planner import LatePlanner

_HEAD_START = 0.25
"""Seconds. Ranks that are there tell their steps at far less cost, and the result is the same."""


class Repeats:
    """Reads an epoch's pools again. What it finds does not depend on where the pass began, so a restore is exact."""

    def __init__(self, setup: Setup, context: PassContext, ranks: RankInfo) -> None:
        self._setup, self._context, self._ranks = setup, context, ranks
        self.earlier = 0
        """See `Remainder.earlier`."""
        self._first: list[PlannedPool] = []
        """Of an iterable: an epoch's first pools, since to iterate it anew may move it on to its next epoch."""
        self._last: PlannedPool | None = None
        """Of an iterable: the latest pool."""

    def note(self, pool: PlannedPool) -> None:
        """Is told each of the rank's own pools as it is planned."""
        traits, first = self._setup.traits, self._first
        self._last = None if traits.seekable else pool
        if traits.seekable or traits.once:
            return
        if not pool.before.pools:
            self._first = [pool]
        elif first and first[0].before.epoch == pool.before.epoch and not self._fill_a_pool(first):
            first.append(pool)

    def _fill_a_pool(self, pools: list[PlannedPool]) -> bool:
        return sum(pool.nbytes for pool in pools) >= self._setup.config.pool_bytes

    async def pools(self, epoch: int, step: int) -> AsyncGenerator[PlannedPool, None]:
        """The pools of this rank's share of an epoch, and then those of the others', as far as they can be had.

        A mix has the weights that it would have if they began at this step.
        """
        traits, own, world_size = self._setup.traits, self._ranks.rank, self._ranks.world_size
        if traits.seekable:
            # Ranks with little data are often neighbours, so they look for more far away.
            others = [(own + world_size // 2 + step) % world_size for step in range(world_size)]
            for rank in dict.fromkeys([own, *([] if traits.sharded else others)]):
                async with aclosing(self._pools_of(epoch, rank, step)) as pools:
                    async for pool in pools:
                        yield pool
        elif not traits.once:
            if not self._first or self._first[0].before.epoch != epoch:
                first: list[PlannedPool] = []
                async with aclosing(self._pools_of(epoch, own)) as pools:
                    while not self._fill_a_pool(first) and (more := await anext(pools, None)):
                        first.append(more)
                self._first = first
            for pool in self._first:
                yield pool

    async def _pools_of(
        self, epoch: int, rank: int, step: int = 0, blocks: int = 0
    ) -> AsyncGenerator[PlannedPool, None]:
        (start,) = await new_epoch(self._setup, self._context, epoch, self._ranks.world_size, [rank])
        planner = LatePlanner(self._setup, self._context, rank, self._ranks.world_size)
        async with aclosing(planner.pools(start._replace(blocks=blocks, earlier=self.earlier + step))) as pools:
            async for pool in pools:
                yield pool

    async def last_step(self, epoch: int, most: int) -> int:
        """See `Planner.last_step`. It plans the other ranks' shares, so they need not be asked."""
        end = 0
        await asyncio.sleep(_HEAD_START)
        for rank in range(self._ranks.world_size):
            async with aclosing(self._pools_of(epoch, rank)) as pools:
                async for pool in pools:
                    if (end := max(end, pool.open.after.step)) >= most:
                        return most
        return end

    async def borrow(self, epoch: int, step: int) -> PlannedPool:
        """For a rank without data: the first pool of the lowest rank that has some. That rank need not be asked."""
        traits, world_size = self._setup.traits, self._ranks.world_size
        if world_size > 1 and (traits.sharded or traits.once):
            raise RankError(f"rank {self._ranks.rank} has no batch of its own to repeat; give Ranks(uneven='exact')")
        for rank in range(world_size) if world_size > 1 else ():
            # It is read as if far into the epoch, where pools are at their largest.
            async with aclosing(self._pools_of(epoch, rank, step, blocks=1 << 30)) as pools:
                if found := await anext(pools, None):
                    return found
        late = " after its late steps" * self._setup.sifts_batches
        raise StreamloadError(f"the data gives no batch at all{late}, so the steps cannot be filled")

    async def plans(self, epoch: int, end: int, step: int) -> AsyncGenerator[tuple[PlannedPool, range], None]:
        """The plans for all steps from this one on, for a rank whose own have reached `end`.

        No row comes a third time before it must.
        """
        last = self._last
        while True:
            start = end
            async with aclosing(self._one_round(epoch, end, last)) as pools:
                async for pool in pools:
                    if plans := range(max(0, step - end), len(pool.plans)):
                        yield pool, plans
                    end += len(pool.plans)
            if end == start:
                last = await self.borrow(epoch, end)

    async def _one_round(self, epoch: int, step: int, last: PlannedPool | None) -> AsyncGenerator[PlannedPool, None]:
        if last:
            yield last
        async with aclosing(self.pools(epoch, step)) as pools:
            async for pool in pools:
                if not last or pool.before.step != last.before.step:
                    yield pool
