"""Decides when a pool is full. No state depends on these sizes, but `PLANNER` must rise when one changes."""

import math

from streamload.data.block import least_row_bytes
from streamload.engine.remainder import Remainder
from streamload.engine.setup import Setup
from streamload.sources.source import Effort
from streamload.transforms.source_rows import SourceRows

_FIRST_POOL_BYTES, _FIRST_COSTLY_POOL_BYTES, _FIRST_POOL_BLOCKS = 16_000_000, 2_000_000, 16
"""An epoch's first pool is small, so that the first batch comes early. Later ones double."""
_EARLY_POOLS, _MANY_BLOCKS = 16, 256
_LARGEST_EARLY_SHARE = 2 / 3
"""A pool ends early only while it holds less than this share of all that is left."""
_MOST_BLOCKS, _MOST_BLOCKS_OF_REPEATS = 1024, 32
"""Where the end is unknown, tiny rows would take minutes to fill a pool. The second holds once a mix repeats."""
_SMALL_POOL_DIVISOR, _MOST_BLOCKS_IN_ORDER, _FEWEST_BLOCKS_FOR_STAND_INS = 8, 64, 16
_MANY_SOURCES, _FIRST_BLOCKS_OF_MANY = 32, 64
"""So many sources have such small blocks that a whole pool of them takes seconds."""
_MARGIN_OF_A_STRETCH = 1.01
"""A pool that should last until a mix has other weights has so much more, as one that fell short would need another."""
_MOST_STRETCHED = 1.1
"""Such a pool may be so much larger than others, to spare one."""
_MOST_MAPPED_TEXT = 4_000_000
"""Without `pool=`, the bytes of text that maps may take for one pool, since a restore tokenises that again."""
_MOST_ROWS_OF_A_JOB = 8_000_000
"""The default pools of all ranks have no more together, since a state has a bit for each."""


def shuffles_pools(setup: Setup, left: Remainder) -> bool:
    """Whether a pool's rows are shuffled. Those of permuted sequences are in a random order already."""
    is_random = setup.traits.permutes and all(share.order.permuted for share in left.shares)
    return setup.config.shuffle and (setup.needs_pool or not is_random)


class PoolBudget:
    """Counts the blocks of the pool that begins at a remainder, until it is full. Waiting rows do not count."""

    def __init__(self, setup: Setup, left: Remainder, world_size: int) -> None:
        config, traits = setup.config, setup.traits
        self._setup, self._left, self._least_rows = setup, left, config.sampler.least_rows()
        self._size_left = 0 if config.data.is_mix else left.shares[0].size_left()
        self.blocks = self._rows = self._size = 0
        self._bytes = self._text = 0.0
        self._most_bytes: float = config.pool_bytes
        self._most_blocks = math.inf
        self._least_row_bytes = 0.0 if setup.balances else least_row_bytes(config.pool_bytes)
        if not config.pool_given:
            self._least_row_bytes = max(self._least_row_bytes, config.pool_bytes * world_size / _MOST_ROWS_OF_A_JOB)
        self._is_early = left.pools < _EARLY_POOLS
        self._serves_order = setup.needs_pool or shuffles_pools(setup, left)
        if traits.live:
            self._most_blocks = 1
        elif traits.effort == Effort.HIGH and not self._serves_order:
            # A large pool would only delay the batches. Pools grow slowly, so that the caller never runs dry.
            self._most_bytes = max(1, self._most_bytes // _SMALL_POOL_DIVISOR)
            self._most_blocks = min(left.blocks // _SMALL_POOL_DIVISOR, _MOST_BLOCKS_IN_ORDER)
            if not all(each.keeps_rows for each in setup.late_steps):  # Another batch must be at hand to stand in.
                self._most_blocks = max(self._most_blocks, _FEWEST_BLOCKS_FOR_STAND_INS)
        if self._is_early and len(left.shares) > _MANY_SOURCES and not setup.balances:
            self._most_blocks = min(self._most_blocks, _FIRST_BLOCKS_OF_MANY << left.pools)
        if wanted := (left.steps_to_other_weights or 0) * left.step_bytes * _MARGIN_OF_A_STRETCH:
            least = self._most_bytes / _SMALL_POOL_DIVISOR * self._serves_order
            self._most_bytes = max(least, wanted / math.ceil(wanted / self._most_bytes / _MOST_STRETCHED))

    def take_all(self) -> None:
        """For data that was found to fit one pool."""
        self._most_bytes, self._least_row_bytes = math.inf, 0

    @property
    def missing_rows(self) -> int:
        """How many more rows it takes to make one batch."""
        return self._least_rows - len(self._left.waiting.order) - self._rows

    def bytes_of(self, rows: SourceRows) -> float:
        return max(rows.row_bytes, self._least_row_bytes) * len(rows)

    def add(self, rows: SourceRows) -> bool:
        """Counts a block, and tells whether the pool is full with it."""
        count, repeats = len(rows.block.origin), rows.range.lap > 0
        self.blocks += 1
        self._rows += count
        self._size += rows.range.size
        self._bytes += self.bytes_of(rows)
        self._text += rows.row_text * count
        if not self._size_left and (repeats or not self._setup.balances):
            self._most_blocks = min(self._most_blocks, _MOST_BLOCKS_OF_REPEATS if repeats else _MOST_BLOCKS)
        full = self._bytes >= self._most_bytes or self._text >= _MOST_MAPPED_TEXT or self.blocks >= self._most_blocks
        if not full and 0 < self._size < self._size_left:
            share = self._size / self._size_left
            full = (self._is_early and self._is_enough_to_begin(share)) or self._is_an_equal_share(share)
        return full and self.missing_rows <= 0

    def _is_enough_to_begin(self, share: float) -> bool:
        """Small first pools bring the first batch early. They double, so each lasts while the next one fills."""
        effort, growth = self._setup.traits.effort, 1 << self._left.pools
        first_bytes = _FIRST_COSTLY_POOL_BYTES if effort == Effort.HIGH else _FIRST_POOL_BYTES
        slow = (
            effort != Effort.LOW and self.blocks / share > _MANY_BLOCKS and self.blocks >= _FIRST_POOL_BLOCKS * growth
        )
        # Small pools would hold few of the groups that a sampler balances.
        if not (slow or self._bytes >= first_bytes * growth) or share >= _LARGEST_EARLY_SHARE or self._setup.balances:
            return False
        # Data that fits one pool is kept whole if it is read quickly, if that serves the order, or if the last batch is
        # filled from its start.
        whole = (
            effort == Effort.LOW
            or (effort == Effort.MEDIUM and self._serves_order)
            or self._setup.config.sampler.fills()
        )
        return self._bytes / share > self._most_bytes or not whole

    def _is_an_equal_share(self, share: float) -> bool:
        """A small last pool would be badly shuffled and bucketed, so what is left is cut into pools of equal size."""
        pools_left = max(self._bytes / share / self._most_bytes, self._text / share / _MOST_MAPPED_TEXT)
        return pools_left > 1 and share * math.ceil(pools_left) >= 1

    def draws(self, *, last: bool) -> int | None:
        """The full pool's part of `Sampler.samples`, in whole batches unless it is the last."""
        left = self._left.draws
        if left is None or last:
            return left
        wanted = left * (self._size / self._size_left) if self._size_left else self._rows
        return min(left, round(wanted / self._least_rows) * self._least_rows)


class OneBlock(PoolBudget):
    """For reading without a sampler. A live source takes so many rows for each block."""

    def __init__(self, rows: int = 1) -> None:
        self._rows = rows

    @property
    def missing_rows(self) -> int:
        return self._rows

    def add(self, rows: SourceRows) -> bool:
        return True
