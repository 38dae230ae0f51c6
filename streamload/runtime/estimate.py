"""Estimates an epoch's batches by planning a sample of the data."""

from collections import Counter
from contextlib import aclosing
from dataclasses import replace

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.block import SHARD
from streamload.data.columns import Array
from streamload.data.order_rules import OrderRules
from streamload.distributed.ranks import RankInfo
from streamload.engine.config import Config
from streamload.engine.mixing import new_stream
from streamload.engine.planning import PlannedPool
from streamload.engine.position import OpenPool, StreamCursor, WaitingRows
from streamload.engine.rows import PoolRows
from streamload.engine.stream import RankStream, Read
from streamload.runtime.planning_ahead import kept_batches
from streamload.sources.cursor import Cursor

_LEAST_SHARE, _MOST_SHARE = 0.05, 0.065
"""The sample ends between these shares of the data, and if it can, at the end of a part, whose bytes are known."""
_FEWEST_ROWS, _FEWEST_BATCHES = 500, 24
_MOST_BYTES = 256_000_000
_BLOCK_BYTES = 64_000
_FEWEST_WHOLE_PARTS = 3
_PIECES = 4
_FEWEST_STEPS, _STEADY, _LARGEST_ERROR = 4, 0.9, 0.05
_FEWEST_LANES, _MOST_LANES, _BYTES_FOR_A_LANE = 3, 32, 4_000_000


class Estimator:
    """Makes one estimate. That depends on neither the rank nor the epoch, so all ranks make one schedule of it."""

    def __init__(self, config: Config, rules: OrderRules, ranks: RankInfo) -> None:
        size = _BLOCK_BYTES
        rules = replace(rules, largest_block=size, largest_mapped_block=size, largest_json_block=size)
        self._stream, self._ranks = new_stream(replace(config, shuffle=True), rules), ranks
        self._extents: list[Array | None] = []
        """For each source, the measure of its parts to which the number of batches is nearest proportional."""
        self._rows: Counter[int] = Counter()
        self._part_ends = [(0.0, 0.0)]
        """The share, and the decoded bytes or rows, that were read by the end of each whole part."""
        self._row_sizes: list[float] = []
        """The size of an average row in each block of the first shard that was read."""
        self._first_shard: int | None = None

    async def batches(self, context: PassContext) -> float | None:
        """About the batches of all ranks together, or None where the data is too small or too uneven for a guess."""
        context.reads_ahead = False
        stream, start, pool_bytes = self._stream, await self._start(context), self._stream.config.pool_bytes
        unplanned: list[Read] = []
        batches, size, planned_size, growth = 0.0, 0.0, 0.0, 1.0
        async with aclosing(stream.reads(context, 0, start, counted=False)) as reads:
            async for read in reads:
                unplanned.append(read)
                for each in read.rows:
                    self._rows[each.source] += len(each)
                    size += each.row_bytes * len(each)
                if read.cursor.exhausted or (share := await self._share_given(context, read.cursor)) is None:
                    return None
                if size - planned_size >= pool_bytes:
                    batches, unplanned, planned_size = batches + await self._plan(context, start, unplanned), [], size
                self._note(read, share, size)
                wanted = growth * (_MOST_SHARE if any(each.lanes for each in read.cursor.sources) else _LEAST_SHARE)
                if share and (size >= _MOST_BYTES or (share >= wanted and self._rows.total() >= _FEWEST_ROWS)):
                    if self._is_sorted():
                        return None
                    last = await self._plan(context, start, unplanned)
                    if (batches + last >= _FEWEST_BATCHES and self._parts_agree()) or (
                        size >= _MOST_BYTES and batches + last
                    ):
                        extra = await self._cost_of_a_pool(context, start, unplanned, last)
                        pools = max(self._ranks.world_size, (size - planned_size) / share / pool_bytes)
                        return (batches + last - extra) / share + extra * pools
                    growth = 1.5 * share / _LEAST_SHARE
        return None

    def _note(self, read: Read, share: float, size: float) -> None:
        """Keeps what tells whether a sample of a single source speaks for the rest."""
        if self._stream.config.data.is_mix:
            return
        if not read.cursor.sources[0].lanes:
            self._part_ends.append((share, self._rows.total() if self._extents[0] is None else size))
        if len(rows := read.rows[0]) and self._extents[0] is not None:
            shard = rows.block.origin.item(0, SHARD)
            self._first_shard = shard if self._first_shard is None else self._first_shard
            if shard == self._first_shard:
                self._row_sizes.append(rows.row_bytes)

    def _is_sorted(self) -> bool:
        """Whether only the starts of parts were read, and the rows there grow or shrink all the way."""
        steps = np.diff(self._row_sizes)
        steady = len(steps) >= _FEWEST_STEPS and abs(steps.sum()) > _STEADY * abs(steps).sum()
        return len(self._part_ends) == 1 and bool(steady)

    def _parts_agree(self) -> bool:
        """Whether the standard error of the whole parts' ratio of content to share is small."""
        shares, amounts = np.diff(self._part_ends, axis=0).T
        if len(shares) < 2 or not amounts.any():
            return True
        residuals = amounts - shares * amounts.sum() / shares.sum()
        error = residuals.std(ddof=1) * np.sqrt(len(shares) * max(0, 1 - shares.sum())) / amounts.sum()
        return bool(error <= _LARGEST_ERROR)

    async def _start(self, context: PassContext) -> StreamCursor:
        sizes = [await reader.part_bytes(context, 0) for reader in self._stream.readers]
        self._extents = [each if _goes_by_size(self._stream) else None for each in sizes]
        start = await self._stream.start(context, 0, 0, 1)
        return start._replace(sources=tuple(map(_with_lanes, start.sources, sizes)))

    async def _cost_of_a_pool(self, context: PassContext, start: StreamCursor, reads: list[Read], whole: int) -> float:
        """The batches that each pool adds by its short last batch and its padding, which a small sample overstates.

        It is found by planning the same rows, which gave `whole` batches, as several pools.
        """
        pieces = [
            [
                Read(
                    [rows.take(np.arange((piece + turn) % _PIECES, len(rows), _PIECES)) for rows in read.rows],
                    read.cursor,
                )
                for turn, read in enumerate(reads)
            ]
            for piece in range(_PIECES)
        ]
        return (sum([await self._plan(context, start, each) for each in pieces]) - whole) / (_PIECES - 1)

    async def _plan(self, context: PassContext, start: StreamCursor, reads: list[Read]) -> int:
        """The batches that these rows give as one pool."""
        config = self._stream.config
        open_pool = OpenPool(WaitingRows(), start, len(reads), True, (config.seed, 0, 0), 1, (), None)
        pool = await PlannedPool.plan(self._stream, context, open_pool, PoolRows.empty(), list(reads))
        plans = list(range(len(pool.plans)))
        return len(plans) if self._ranks.equal_steps else await kept_batches(context, 0, pool, plans)

    async def _share_given(self, context: PassContext, cursor: StreamCursor) -> float | None:
        """The share of the epoch that the rows so far are. A mix has read more rows than it has given."""
        sources = zip(self._stream.readers, cursor.sources, self._extents, strict=True)
        shares = [await reader.share_read(context, 0, own, extents) for reader, own, extents in sources]
        for source, progress in enumerate(cursor.shares):
            pending = sum(bits.bit_count() for _, bits in progress.pending)
            if pending and (share := shares[source]):
                shares[source] = share * self._rows[source] / (self._rows[source] + pending)
        return self._stream.share_of(shares)

    def close(self) -> None:
        self._stream.close()


def _goes_by_size(stream: RankStream) -> bool:
    """Whether the batches follow the rows' sizes, as with a budget, packing or windows, and not their number."""
    sampler = stream.config.sampler
    windows = any(getattr(each, "along", None) for chain in stream.chains for each in chain.transforms)
    return windows or bool(sampler.needs().packs) or sampler.usual_rows() != sampler.least_rows()


def _with_lanes(cursor: Cursor, part_bytes: Array | None) -> Cursor:
    """Small parts are read whole, one after another. Of large ones, the starts of several are read side by side."""
    if part_bytes is None or not len(part_bytes):
        return cursor
    sampled = min(part_bytes.sum() * _LEAST_SHARE, _MOST_BYTES)
    lanes = min(
        max(_FEWEST_LANES, int(sampled // _BYTES_FOR_A_LANE)), _MOST_LANES, max(cursor.most_lanes, _FEWEST_LANES)
    )
    return cursor._replace(
        most_lanes=1 if part_bytes.mean() * _FEWEST_WHOLE_PARTS <= sampled else lanes, end_together=False
    )
