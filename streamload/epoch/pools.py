"""Cuts a rank's stream into pools, and makes the pools of a saved position again."""

import warnings
from collections.abc import AsyncGenerator
from dataclasses import dataclass

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.epoch.closing import closed, returned
from streamload.epoch.planning import PlannedPool
from streamload.epoch.pool_size import PoolBudget
from streamload.epoch.position import BLOCK, INDEX, OpenPool, Position, StreamCursor, WaitingRows
from streamload.epoch.rows import PoolRows
from streamload.epoch.starvation import Starvation
from streamload.epoch.stream import RankStream, Read
from streamload.errors import ReplayError
from streamload.transforms.source_rows import SourceRows

_RELOADED_AT_ONCE = 8
_POOL_SEED, _PHASE_SEED = 2, 3
"""These end the seeds of an epoch's generators, to keep them apart."""


@dataclass(eq=False)
class Epoch:
    """One epoch of a stream, within one pass. Close it once pools were read from it."""

    number: int
    stream: RankStream
    context: PassContext
    counted: bool = True
    """Whether its rows enter the stats. Those that are only read to be repeated do not."""
    lenient: bool = False
    """Whether an open pool that comes out differently is planned anew. Otherwise that is an error."""

    def __post_init__(self) -> None:
        self.reached: Position | None = None
        """The position after the latest new pool."""
        self._reads: AsyncGenerator[Read, None] | None = None
        self._cursor: StreamCursor | None = None
        """Where `_reads` stands."""

    async def start(self, rank: int, world_size: int) -> Position:
        """A rank's position at the start of the epoch."""
        stream, samples = self.stream, None if self.stream.drawn_ahead else self.stream.config.sampler.samples
        if world_size > 1 and stream.balances and (rows := await stream.rows_if_small(self.context)):
            # Every rank reads all the rows, and makes its part of the draws from them.
            cursor, samples = await stream.start(self.context, self.number, 0, 1), samples or rows
        else:
            cursor = await stream.start(self.context, self.number, rank, world_size)
        draws = self.share_of_draws(None if samples is None else int(samples), rank, world_size)
        return Position(self.number, 0, cursor, draws=draws)

    def share_of_draws(self, draws: int | None, rank: int, world_size: int) -> int | None:
        """A rank's part of so many draws, in whole batches, so that only the last rank has a short one."""
        if draws is None:
            return None
        size = self.stream.config.sampler.least_rows()
        low, high = (min(draws, -(-draws // size) * each // world_size * size) for each in (rank, rank + 1))
        return high - low

    async def pools(
        self, position: Position, rank: int, world_size: int, step: int = 0, *, repeats_last: bool = False
    ) -> AsyncGenerator[tuple[Position, PlannedPool], None]:
        """Each pool that has batches to deliver, with the position in which it is the first open one.

        A costly pool whose batches all lie before `step` is passed over. With `repeats_last`, it is made after all if
        no other follows it.
        """
        passed: Position | None = None
        try:
            waiting = await self._reload(position.waiting)
            while position.open_pools:
                first, *others = position.open_pools
                if first.leftover_rows is not None and position.planned_step <= step:
                    passed = position if first.undelivered else passed
                    leftover = await self._reload(first.leftover_rows if first.leftover else WaitingRows())
                else:
                    pool = await self.replay(first)
                    if first.undelivered:
                        passed, first = None, first._replace(digest=pool.digest, ledger=pool.ledger)
                        yield position._replace(open_pools=(first, *others)), pool
                    leftover = pool.leftover
                    del pool
                if first.leftover:
                    waiting = waiting.with_waiting(leftover)
                position = position._replace(
                    step=position.planned_step, open_pools=tuple(others), waiting=waiting.waiting_addresses
                )
        except ReplayError:
            if not self.lenient:
                raise
            position, waiting = returned(closed(position), keeps_pieces=False), PoolRows.empty()
            warnings.warn(
                "a pool of the restored state came out differently, so it is planned anew, and its samples may come "
                "again",
                stacklevel=1,
            )
        starvation = Starvation("a filter has left out, or the sampler has dropped, every row")
        while (len(waiting) or not position.cursor.exhausted) and position.draws != 0:
            position, pool = await self._next_pool(position, waiting, rank, world_size, starvation)
            self.reached = position
            if len(pool.plans):
                starvation.fed()
                passed = None
                yield position, pool
            else:
                starvation.lost(pool.dropped, position.cursor)
            position, waiting = position._replace(step=position.planned_step, open_pools=()), pool.leftover
            del pool
        if passed and repeats_last:
            yield passed, await self.replay(passed.open_pools[0])

    async def _next_pool(
        self, position: Position, waiting: PoolRows, rank: int, world_size: int, starvation: Starvation
    ) -> tuple[Position, PlannedPool]:
        """Reads and plans a new pool, and gives the position in which that is open."""
        stream, context, cursor, reads = self.stream, self.context, position.cursor, []
        remaining = await stream.remaining_extent(context, self.number, cursor)
        budget = PoolBudget(stream, position, len(waiting), remaining, world_size)
        while not cursor.exhausted:
            context.rows_wanted = max(1, budget.missing_rows)
            reads.append(await self._read(cursor))
            cursor = reads[-1].cursor
            if budget.missing_rows > 0 and not any(map(len, reads[-1].rows)):
                starvation.lost(stream.readers[0].settings.block_rows, cursor)
            if budget.add(reads[-1]):
                break
        open_pool = OpenPool(
            waiting=waiting.waiting_addresses,
            cursor=position.cursor,
            reads=len(reads),
            last=cursor.exhausted,
            seed=(stream.config.seed, self.number, rank, position.reshards, position.pools_made, _POOL_SEED),
            world_size=world_size,
            layout=position.layout,
            draws=budget.draws(last=cursor.exhausted),
        )
        pool = await PlannedPool.plan(stream, context, open_pool, waiting, reads)
        context.counters.add("dropped", pool.dropped * self.counted)
        phase = float(np.random.default_rng([stream.config.seed, self.number, _PHASE_SEED]).random())
        opened = open_pool._replace(
            batches=len(pool.plans),
            undelivered=(1 << len(pool.plans)) - 1,
            phase=phase if pool.sorted_by_size else None,
            leftover=len(pool.leftover),
            leftover_rows=pool.leftover.waiting_addresses if pool.has_mapped_text and stream.traits.seekable else None,
            digest=pool.digest,
            ledger=pool.ledger,
        )
        drawn = (open_pool.draws or 0) if len(pool.rows) else 0
        position = position._replace(
            cursor=cursor,
            open_pools=(opened,),
            waiting=WaitingRows(),
            pools_made=position.pools_made + 1,
            reads_made=position.reads_made + open_pool.reads,
            layout=tuple(pool.layout.items()),
            draws=None if position.draws is None else position.draws - drawn,
        )
        return position, pool

    async def replay(self, saved: OpenPool) -> PlannedPool:
        """Reads and plans a pool again. It is an error if that gives other rows or plans than it did before."""
        waiting, cursor, reads = await self._reload(saved.waiting), saved.cursor, []
        for _ in range(saved.reads):
            reads.append(await self._read(cursor))
            cursor = reads[-1].cursor
        pool = await PlannedPool.plan(self.stream, self.context, saved, waiting, reads)
        same_counts = len(pool.plans) == saved.batches and saved.leftover in (0, len(pool.leftover))
        if not same_counts or saved.digest not in (None, pool.digest):
            raise ReplayError
        return pool

    async def _read(self, cursor: StreamCursor) -> Read:
        """The read at a cursor. Going on from the last read costs least, and is all that an iterator can do."""
        if self._reads is None or cursor != self._cursor:
            await self.aclose()
            self._reads = self.stream.reads(self.context, self.number, cursor, counted=self.counted)
        if (read := await anext(self._reads, None)) is None:
            raise ReplayError
        self._cursor = read.cursor
        return read

    async def _reload(self, waiting: WaitingRows) -> PoolRows:
        """Reads waiting rows again by their addresses."""
        if not len(waiting.table):
            return PoolRows.empty()
        if not self.stream.traits.seekable:  # Reading ahead would go on moving the one iterator meanwhile.
            await self.aclose()

        async def rows_of(number: int) -> SourceRows:
            source, address = waiting.blocks[number]
            whole = await self.stream.chains[source].block_at(self.context, self.number, address)
            indices = waiting.table[waiting.table[:, BLOCK] == number, INDEX]
            rows = whole.with_indices(indices)
            if len(rows) < len(indices) or whole.address.regrouped != address.regrouped:
                raise ReplayError
            rows.block = rows.block.compacted()
            return rows

        # The blocks are read in their order, and one at a time where a source can only go forwards.
        numbers = sorted(range(len(waiting.blocks)), key=lambda number: waiting.blocks[number][1].start)
        found = await self.context.tasks.gather(
            map(rows_of, numbers), _RELOADED_AT_ONCE if self.stream.traits.seekable else 1
        )
        blocks = [found[place] for place in np.argsort(numbers).tolist()]
        return await self.context.workers.run(PoolRows.reloaded, waiting, blocks)

    async def aclose(self) -> None:
        if self._reads:
            await self._reads.aclose()
        self._reads = self._cursor = None
