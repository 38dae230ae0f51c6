"""Tells which rows of a pool are undelivered without making the pool again, which other data or code would forbid."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from streamload.data.columns import Array, Indices, ranges
from streamload.epoch.position import Bits, OpenPool, WaitingRows, from_bits
from streamload.epoch.rows import PoolRows
from streamload.samplers.plan import PlanTable

_LEFTOVER = -1
"""This stands for the plan of a row that waits for the next pool."""


class Entries(NamedTuple):
    """An entry for each time that a plan has a row, or a piece of one. They are sorted by row and piece."""

    rows: WaitingRows
    """Their addresses. PACKED is where the piece begins."""
    plans: Indices
    """Each one's plan. In a summary it is 1 for an undelivered entry, and else 0."""


class Ledger:
    """A pool's entries. Few ledgers are ever looked at, so the entries are only made when they are asked for.

    Args:
        size: About how many entries it has.
        summary_of: If set, it does not tell the plans apart. It only knows which entries were undelivered when these
            plans were, and so takes a bit for each entry.
    """

    def __init__(self, size: int, make: Callable[[], Entries], summary_of: Bits | None = None) -> None:
        self.size, self._make, self.summary_of = size, make, summary_of
        self.stored_rows: Any = None
        """Where the encoding keeps its form of `entries.rows`, since a state may be taken at every step."""

    @classmethod
    def of_plans(cls, rows: PoolRows, plans: PlanTable, left: Indices, packed: Indices, *, fills: bool) -> "Ledger":
        """`left` are the rows that wait, and `packed` is how much of each is packed."""
        return cls(len(rows), partial(_entries, rows.without_values(), plans, left, packed, fills))

    @cached_property
    def entries(self) -> Entries:
        return self._make()

    def is_exact_for(self, pool: OpenPool) -> bool:
        """Whether `undelivered` gives no entry that was delivered, or that is another rank's."""
        return self.summary_of in (None, pool.undelivered)

    def undelivered(self, pool: OpenPool) -> Array:
        """For each entry, whether the rank that has this open pool is yet to deliver it."""
        if self.summary_of is not None:
            return self.entries.plans.astype(bool)
        by_plan = np.zeros(pool.batches + 1, bool)
        by_plan[from_bits(pool.undelivered)], by_plan[_LEFTOVER] = True, pool.leftover > 0
        return by_plan[self.entries.plans]


def _entries(rows: PoolRows, plans: PlanTable, left: Indices, left_packed: Indices, fills: bool) -> Entries:
    # Rows that fill a batch come last in it, and another plan has them too.
    counts = plans.counts - (np.array(plans.repeated, np.int64) if fills else 0)
    own = np.append(plans.rows[ranges(plans.starts, counts)], left)
    starts = [
        np.zeros(count, np.int64) if packing is None else packing.starts[:count]
        for packing, count in zip(plans.packings, counts.tolist(), strict=True)
    ]
    packed = np.concatenate([*starts, left_packed])
    numbers = np.append(np.repeat(np.arange(len(plans)), counts), np.full(len(left), _LEFTOVER))
    order = np.lexsort((packed, own))
    return Entries(rows.addresses(own[order], packed[order]), numbers[order])
