"""Estimates an epoch's batches by planning a sample of the data."""

from contextlib import aclosing
from dataclasses import replace

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.distributed.ranks import RankInfo
from streamload.engine.budget import OneBlock
from streamload.engine.config import Config
from streamload.engine.feeds import Taken, new_feed
from streamload.engine.planning import PlannedPool
from streamload.engine.remainder import Lane, Remainder, Share
from streamload.engine.setup import Setup
from streamload.engine.sharing import new_epoch, share_delivered
from streamload.runtime.late.steps import kept_batches
from streamload.sources.ranges import END, SIZE, Range, as_ranges
from streamload.transforms.source_rows import SourceRows

_LEAST_SHARE = 0.06
_FEWEST_ROWS, _FEWEST_BATCHES = 500, 24
_MOST_BYTES, _BLOCK_BYTES = 256_000_000, 64_000
_FEWEST_PLACES, _BYTES_FOR_A_LANE = 3, 4_000_000
"""A sample comes from at least so many ranges, and from another for each so many of its bytes."""
_MOST_RANGES_IN_LANES = 1024
"""Each block costs time for every range in a lane, so the others stay in the queue."""
_PIECES = 4
_FEWEST_STEPS, _STEADY, _LARGEST_ERROR = 4, 0.9, 0.04


class Estimator:
    """Makes one estimate. That depends on neither the rank nor the epoch, so all ranks make one schedule of it."""

    def __init__(self, config: Config, ranks: RankInfo) -> None:
        self._setup, self._ranks = Setup(replace(config, shuffle=True, block_bytes=_BLOCK_BYTES)), ranks
        self._blocks: list[tuple[Range, int, float]] = []
        """Each block that was read, with its rows and their decoded bytes."""
        sampler = config.sampler
        windows = any(getattr(each, "along", None) for chain in self._setup.chains for each in chain.transforms)
        self._by_bytes = windows or bool(sampler.needs().packs) or sampler.usual_rows() != sampler.least_rows()
        """The batches follow the rows' sizes, and not their number."""

    async def batches(self, context: PassContext) -> float | None:
        """About the batches of all ranks together, or None where the data is too small or too uneven for a guess."""
        context.reads_ahead, setup, pool_bytes = False, self._setup, self._setup.config.pool_bytes
        (start,) = await new_epoch(setup, context, 0, 1, [0])
        shares = [await self._in_few_lanes(context, *each) for each in enumerate(start.shares)]
        left = start._replace(shares=tuple(shares))
        unplanned: list[SourceRows] = []
        batches, rows, nbytes, planned_bytes, wanted = 0.0, 0, 0.0, 0.0, _LEAST_SHARE
        async with aclosing(new_feed(setup, context, left, 0, 1, counted=False)) as feed:
            while True:
                taken = await feed.take(left, OneBlock())
                left = left._replace(shares=taken.shares, ended=taken.ended)
                if left.ended or (share := share_delivered(setup, left)) is None:
                    return None
                unplanned += taken.rows
                for each in taken.rows:
                    self._blocks.append((each.range, len(each), each.row_bytes * len(each)))
                    rows, nbytes = rows + len(each), nbytes + each.row_bytes * len(each)
                if nbytes - planned_bytes >= pool_bytes:
                    batches, unplanned, planned_bytes = (
                        batches + await self._plan(context, start, unplanned),
                        [],
                        nbytes,
                    )
                if share and (nbytes >= _MOST_BYTES or (share >= wanted and rows >= _FEWEST_ROWS)):
                    if self._is_sorted():
                        return None
                    last = await self._plan(context, start, unplanned)
                    is_enough = batches + last >= _FEWEST_BATCHES and self._error(share) <= _LARGEST_ERROR
                    if is_enough or (nbytes >= _MOST_BYTES and batches + last):
                        extra = await self._cost_of_a_pool(context, start, unplanned, last)
                        pools = max(self._ranks.world_size, (nbytes - planned_bytes) / share / pool_bytes)
                        return (batches + last - extra) / share + extra * pools
                    wanted = 1.2 * share

    async def _in_few_lanes(self, context: PassContext, source: int, share: Share) -> Share:
        """Small ranges are read whole, one after another. Of large ones, the starts of several are read side by side.

        The usual lanes would each pay for a whole row group, and the sample would have only its first rows.
        """
        reader, queue, width = self._setup.readers[source], share.queue.copy(), 1
        sizes = await reader.sizes(context, queue)
        if self._by_bytes:
            queue[:, SIZE] = sizes
        sampled = min(sizes.sum() * _LEAST_SHARE, _MOST_BYTES)
        if _FEWEST_PLACES * sizes.sum() > sampled * len(queue):
            width = min(max(_FEWEST_PLACES, int(sampled // _BYTES_FOR_A_LANE)), await reader.lanes(context))
        first = as_ranges(queue[:_MOST_RANGES_IN_LANES])
        own = [tuple(first[lane::width]) for lane in range(min(width, len(first)))]
        lanes = tuple(Lane(ranges, sum(each.size for each in ranges)) for ranges in own)
        return share._replace(lanes=lanes, queue=queue[len(first) :], size=int(queue[:, SIZE].sum()))

    def _runs(self) -> list[list[tuple[Range, int, float]]]:
        """The blocks in their stored order, with those together that follow each other."""
        runs: list[list[tuple[Range, int, float]]] = []
        for block in sorted(self._blocks) if not self._setup.config.data.is_mix else ():
            if not runs or runs[-1][-1][0][:4:3] != (block[0].shard, block[0].start):
                runs.append([])
            runs[-1].append(block)
        return runs

    def _is_sorted(self) -> bool:
        """Whether only the starts of shards were read, and the rows there grow or shrink all the way."""
        runs = self._runs()
        if not runs or any(run[0][0].start or run[-1][0].stop == END for run in runs):
            return False
        steps = np.diff([nbytes / rows for _, rows, nbytes in runs[0]])
        return len(steps) >= _FEWEST_STEPS and bool(abs(steps.sum()) > _STEADY * abs(steps).sum())

    def _error(self, share: float) -> float:
        """The relative standard error. The sample is spread evenly, so only the differences of neighbours count."""
        sums = [
            np.sum([(own.size, nbytes if self._by_bytes else rows) for own, rows, nbytes in run], 0)
            for run in self._runs()
        ]
        if len(sums) < 2:
            return 0.0
        sizes, amounts = np.transpose(sums)
        residuals = amounts - sizes * amounts.sum() / max(1, sizes.sum())
        return float(np.sqrt((np.diff(residuals) ** 2).mean() / 2 * len(sums) * (1 - share)) / amounts.sum())

    async def _cost_of_a_pool(
        self, context: PassContext, start: Remainder, rows: list[SourceRows], whole: int
    ) -> float:
        """The batches that each pool adds by its short last batch and its padding, which a small sample overstates.

        It is found by planning the same rows, which gave `whole` batches, as several pools.
        """
        pieces = (
            [each.take(np.arange((piece + turn) % _PIECES, len(each), _PIECES)) for turn, each in enumerate(rows)]
            for piece in range(_PIECES)
        )
        return (sum([await self._plan(context, start, each) for each in pieces]) - whole) / (_PIECES - 1)

    async def _plan(self, context: PassContext, start: Remainder, rows: list[SourceRows]) -> int:
        """The batches that these rows give as one pool."""
        pool = PlannedPool(self._setup, start, [], Taken(list(map(replace, rows)), None, start.shares, True), 0, 1)
        await pool.plan(context, last=True, draws=None)
        plans = range(len(pool.plans))
        return len(plans) if self._ranks.equal_steps else await kept_batches(context, pool, plans)

    def close(self) -> None:
        self._setup.close()
