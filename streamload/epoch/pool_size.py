"""Decides when a pool is full, and which rows may wait no longer. Every size here is one of the order rules."""

import math

import numpy as np

from streamload.data.columns import Array, Indices
from streamload.epoch.position import Position
from streamload.epoch.rows import PoolRows
from streamload.epoch.stream import RankStream, Read
from streamload.sources.source import Effort


class PoolBudget:
    """Counts the reads of one pool until it is full.

    Args:
        position: Where the pool begins.
        waiting: How many rows it takes over from earlier pools.
        remaining: The extent of all that the stream has left, if that is known.
    """

    def __init__(
        self, stream: RankStream, position: Position, waiting: int, remaining: float | None, world_size: int
    ) -> None:
        self._stream, self._rules, self._sampler = stream, stream.rules, stream.config.sampler
        self._position, self._waiting, self._remaining = position, waiting, remaining
        self._least_rows = self._sampler.least_rows()
        self._reads, self._new_rows, self._bytes, self._extent = 0, 0, 0.0, 0.0
        self._most_bytes: float = stream.config.pool_bytes
        self._text, self._most_text = 0.0, self._rules.most_mapped_text or math.inf
        self._most_reads = math.inf
        traits = stream.traits
        if traits.live:
            self._most_reads = 1
        elif traits.effort == Effort.HIGH and not stream.shuffles_pools and not stream.needs_pool:
            # A large pool would only delay the batches. Pools grow slowly, so that the caller never runs dry.
            self._most_bytes = max(1, self._most_bytes // self._rules.small_pool_divisor)
            self._most_reads = min(
                position.reads_made // self._rules.small_pool_divisor, self._rules.most_reads_in_order
            )
            if not all(each.keeps_rows for each in stream.late_maps):
                self._most_reads = max(self._most_reads, self._rules.fewest_reads_for_stand_ins)
        elif stream.balances and not traits.sharded and position.cursor.sources[0].world_size < world_size:
            self._most_bytes = math.inf  # All the data was found to fit, and this rank has all of it to read.

    @property
    def missing_rows(self) -> int:
        """How many more rows it takes to make one batch."""
        return self._least_rows - self._waiting - self._new_rows

    def add(self, read: Read) -> bool:
        """Counts a read, and tells whether the pool is full with it."""
        self._reads += 1
        self._extent += read.extent
        self._new_rows += sum(map(len, read.rows))
        self._bytes += sum([rows.row_bytes * len(rows) for rows in read.rows])
        self._text += sum([rows.row_text * len(rows) for rows in read.rows])
        if self._remaining is None and (read.repeats or not self._stream.balances):
            most = self._rules.most_reads_of_repeats if read.repeats else self._rules.most_reads
            self._most_reads = min(self._most_reads, most)
        full = self._bytes >= self._most_bytes or self._text >= self._most_text or self._reads >= self._most_reads
        if not full and self._remaining and self._extent:
            share = self._extent / self._remaining
            full = self._is_enough_to_begin(share) or self._is_an_equal_share(share)
        return full and self.missing_rows <= 0

    def _is_enough_to_begin(self, share: float) -> bool:
        """Small first pools bring the first batch early. They double, so each lasts while the next one fills."""
        rules, effort, growth = self._rules, self._stream.traits.effort, 1 << min(self._position.pools_made, 32)
        first_bytes = rules.first_costly_pool_bytes if effort == Effort.HIGH else rules.first_pool_bytes
        many_reads_to_come = self._reads / share > rules.strata * rules.first_pool_reads
        slow = effort != Effort.LOW and many_reads_to_come and self._reads >= rules.first_pool_reads * growth
        if not (slow or self._bytes >= first_bytes * growth) or share >= rules.largest_early_share:
            return False
        if self._stream.balances:  # Small pools would hold few of the groups.
            return False
        # Data that fits one pool is kept whole if it is read quickly, if that serves the order, or if the last batch is
        # filled from its start.
        serves_order = rules.keeps_small_data_whole and (self._stream.shuffles_pools or self._stream.needs_pool)
        whole = effort == Effort.LOW or (effort == Effort.MEDIUM and serves_order) or self._sampler.fills()
        return self._bytes / share > self._most_bytes or not whole

    def _is_an_equal_share(self, share: float) -> bool:
        """A small last pool would be badly shuffled and bucketed, so what is left is cut into pools of equal size."""
        pools_left = max(self._bytes / share / self._most_bytes, self._text / share / self._most_text)
        return pools_left > 1 and share * math.ceil(pools_left) >= 1

    def draws(self, *, last: bool) -> int | None:
        """The full pool's part of `Sampler.samples`, in whole batches unless it is the last."""
        left = self._position.draws
        if left is None or last:
            return left
        wanted = left * (self._extent / self._remaining) if self._remaining else self._new_rows
        return min(left, round(wanted / self._least_rows) * self._least_rows)


def overdue(stream: RankStream, pool: PoolRows, rows: Indices) -> Array:
    """Which of the rows that the sampler has left, oldest first, must go into batches now."""
    due = np.zeros(len(rows), bool)
    # A live source's pools are a few rows each, so their number says nothing. A flat file's rest must wait for another.
    if not stream.traits.live and not stream.traits.sliced:
        due = pool.ages(rows) >= stream.rules.most_pools_waited
    if len(rows) >= max(2, stream.config.sampler.least_rows()):
        due |= np.cumsum(pool.row_bytes(rows)[::-1])[::-1] > stream.config.pool_bytes
    return due
