"""What a sampler says: which rows of a pool make a batch."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from streamload.data.columns import Indices, Ragged
from streamload.kernels.spans import concatenated


@dataclass(slots=True)
class Packing:
    """For each row of a plan: which of its steps go where in the flattened batch."""

    starts: Indices
    lengths: Indices
    slots: Indices
    unfinished: int = 0
    """If not 0, the last row goes on from this step, in the next plan or the next pool."""


@dataclass(slots=True)
class Plan:
    """One batch. Rows of the pool that are in no plan wait for the next pool.

    Args:
        rows: Positions in the pool.
        size: The batch's longest length. If every plan has one, ranks take similar sizes at each step.
        repeated: How many of the rows are repeats, for `stats()`.
        drop: Give no batch, and count the rows as dropped.
    """

    rows: Indices | Sequence[int]
    _: KW_ONLY
    size: float | None = None
    repeated: int = 0
    drop: bool = False
    packing: Packing | None = None


@dataclass(slots=True)
class PlanTable:
    """The plans of a pool that give batches, as arrays.

    A pool has thousands of plans. As objects that live as long as it does, they would make Python's garbage collector
    stop every thread several times an epoch.
    """

    rows: Indices
    """Those of all plans. Plan `i` has `counts[i]` of them from `starts[i]`."""
    starts: Indices
    counts: Indices
    sizes: list[float | None]
    repeated: list[int]
    packings: list[Packing | None]

    @classmethod
    def empty(cls) -> Self:
        nothing = np.zeros(0, np.int64)
        return cls(nothing, nothing, nothing, [], [], [])

    def __len__(self) -> int:
        return len(self.counts)

    def __add__(self, other: Self) -> Self:
        if not len(self):
            return other
        return type(self)(
            np.append(self.rows, other.rows),
            np.append(self.starts, other.starts + len(self.rows)),
            np.append(self.counts, other.counts),
            self.sizes + other.sizes,
            self.repeated + other.repeated,
            self.packings + other.packings,
        )

    def select(self, numbers: list[int]) -> Self:
        """These plans, in this order."""
        details: Any = ([values[number] for number in numbers] for values in (self.sizes, self.repeated, self.packings))
        return type(self)(self.rows, self.starts[numbers], self.counts[numbers], *details)

    def all_rows(self) -> Indices:
        """The rows of each plan in turn."""
        return concatenated(Ragged.from_spans(self.rows, self.starts, self.counts), self.rows.dtype)

    def plan(self, number: int) -> Plan:
        rows = self.rows[self.starts[number] :][: self.counts[number]]
        return Plan(rows, size=self.sizes[number], repeated=self.repeated[number], packing=self.packings[number])
