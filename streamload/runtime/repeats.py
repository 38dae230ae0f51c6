"""Finds batches that a rank can give a second time, where a step must be taken and it has no new one for that."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import TypeAlias

from streamload.distributed.ranks import RankInfo
from streamload.engine.planning import PlannedPool
from streamload.engine.pools import Epoch
from streamload.engine.position import Position, quantiles
from streamload.errors import RankError, StreamloadError

Opened: TypeAlias = tuple[Position, PlannedPool]
"""A pool, with the position in which it is the first open one."""


class Repeats:
    """Reads an epoch's pools again. What it finds does not depend on where the pass began, so a restore is exact."""

    def __init__(self, epochs: Callable[[int], Epoch], ranks: RankInfo) -> None:
        self._epochs, self._ranks = epochs, ranks
        self._first_pools: list[Opened] = []
        """Of an iterable: an epoch's first pools, since to iterate it anew may move it on to its next epoch."""

    def note(self, position: Position, pool: PlannedPool) -> None:
        """Is told each of the rank's own pools as it is read."""
        stream, kept = self._epochs(position.epoch).stream, self._first_pools
        if stream.traits.seekable or stream.traits.once or not stream.rules.repeats_widely:
            return
        if position.pools_made == 1 and not position.reshards:
            self._first_pools = [(position, pool)]
        elif kept and kept[0][0].epoch == position.epoch and not _fill_a_pool(kept, stream.config.pool_bytes):
            kept.append((position, pool))

    async def pools(self, number: int) -> AsyncGenerator[Opened, None]:
        """The pools of this rank's share of an epoch, and then those of the others', as far as they can be had."""
        stream, own, world_size = self._epochs(number).stream, self._ranks.rank, self._ranks.world_size
        if stream.traits.seekable:
            # Ranks with little data are often neighbours, so they look for more far away.
            others = [(own + world_size // 2 + step) % world_size for step in range(world_size)]
            for rank in dict.fromkeys([own, *([] if stream.traits.sharded else others)]):
                async with aclosing(self._pools_of(number, rank)) as pools:
                    async for opened in pools:
                        yield opened
        elif not stream.traits.once:
            if not (kept := self._first_pools) or kept[0][0].epoch != number:
                kept = []
                async with aclosing(self._pools_of(number, own)) as pools:
                    while not _fill_a_pool(kept, stream.config.pool_bytes) and (more := await anext(pools, None)):
                        kept.append(more)
                self._first_pools = kept
            for opened in kept:
                yield opened

    async def _pools_of(self, number: int, rank: int, reads_made: int = 0) -> AsyncGenerator[Opened, None]:
        async with aclosing(replace(self._epochs(number), counted=False)) as epoch:
            start = (await epoch.start(rank, self._ranks.world_size))._replace(reads_made=reads_made)
            async with aclosing(epoch.pools(start, rank, self._ranks.world_size)) as pools:
                async for opened in pools:
                    yield opened

    async def borrow(self, number: int) -> Opened:
        """For a rank without data: the first pool of the lowest rank that has some. That rank need not be asked."""
        traits, world_size = self._epochs(number).stream.traits, self._ranks.world_size
        if world_size > 1 and (traits.sharded or traits.once):
            raise RankError(f"rank {self._ranks.rank} has no batch of its own to repeat; give Ranks(uneven='exact')")
        for rank in range(world_size) if world_size > 1 else ():
            # It is read as if far into the epoch, where pools are at their largest.
            async with aclosing(self._pools_of(number, rank, reads_made=1 << 30)) as pools:
                if found := await anext(pools, None):
                    return found
        raise StreamloadError("the data gives no batch at all, so the steps cannot be filled")

    async def plans(
        self, start: Position, last: Opened | None, step: int
    ) -> AsyncGenerator[tuple[PlannedPool, list[int]], None]:
        """The plans for all steps from this one on, without end. `last` is the rank's own last pool, if it has any."""
        if not self._epochs(start.epoch).stream.rules.repeats_widely:
            position, pool = last or (start, (await self.borrow(start.epoch))[1])
            phase = position.open_pools[0].phase if position.open_pools else None
            while True:
                number = (
                    step % len(pool.plans) if phase is None else quantiles(phase, step, step + 1)[0] * len(pool.plans)
                )
                yield pool, [int(number)]
                step += 1
        at = last[0].planned_step if last else start.step
        async with aclosing(self._round_and_round(start.epoch, last)) as pools:
            async for position, pool in pools:
                whole = position.open_pools[0]._replace(undelivered=(1 << len(pool.plans)) - 1)
                if plans := whole.delivery_order(at)[max(0, step - at) :]:
                    yield pool, plans
                at += len(pool.plans)

    async def _round_and_round(self, number: int, last: Opened | None) -> AsyncGenerator[Opened, None]:
        """The last pool, which is at hand, and then every other, so that no row comes a third time before it must."""
        while True:
            found = last is not None
            if last:
                yield last
            async with aclosing(self.pools(number)) as pools:
                async for opened in pools:
                    if not last or opened[1].digest != last[1].digest:
                        found = True
                        yield opened
            if not found:
                last = await self.borrow(number)


def _fill_a_pool(pools: list[Opened], pool_bytes: int) -> bool:
    return sum(pool.nbytes for _, pool in pools) >= pool_bytes
