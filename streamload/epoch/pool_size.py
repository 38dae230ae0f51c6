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

    def __init__(self, stream: RankStream, position: Position, waiting: int, remaining: float | None) -> None:
        self._stream, self._rules, self._sampler = stream, stream.rules, stream.config.sampler
        self._position, self._waiting, self._remaining = position, waiting, remaining
        self._least_rows = self._sampler.least_rows()
        self._reads, self._new_rows, self._bytes, self._extent = 0, 0, 0.0, 0.0
        self._most_bytes, self._most_reads = stream.config.pool_bytes, math.inf
        traits = stream.traits
        if traits.live:
            self._most_reads = 1
        elif traits.effort == Effort.HIGH and not stream.shuffles_pools and not self._sampler.needs_pool():
            # A large pool would only delay the batches. Pools grow slowly, so that the caller never runs dry.
            self._most_bytes = max(1, self._most_bytes // self._rules.small_pool_divisor)
            self._most_reads = min(
                position.reads_made // self._rules.small_pool_divisor, self._rules.most_reads_in_order
            )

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
        if self._remaining is None:
            most = self._rules.most_reads_of_repeats if read.repeats else self._rules.most_reads
            self._most_reads = min(self._most_reads, most)
        full = self._bytes >= self._most_bytes or self._reads >= self._most_reads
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
        # Data that fits one pool is kept whole if it is read quickly, or if the last batch is filled from its start.
        return self._bytes / share > self._most_bytes or not (effort == Effort.LOW or self._sampler.fills())

    def _is_an_equal_share(self, share: float) -> bool:
        """A small last pool would be badly shuffled and bucketed, so what is left is cut into pools of equal size."""
        bytes_left = self._bytes / share
        return bytes_left > self._most_bytes and share * math.ceil(bytes_left / self._most_bytes) >= 1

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
    if not stream.traits.live:  # Its pools are a few rows each, so their number says nothing.
        due = pool.ages(rows) >= stream.rules.most_pools_waited
    if len(rows) >= max(2, stream.config.sampler.least_rows()):
        due |= np.cumsum(pool.row_bytes(rows)[::-1])[::-1] > stream.config.pool_bytes
    return due
