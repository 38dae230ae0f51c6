"""What a sampler says: which rows of a pool make a batch."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from streamload.columns import Indices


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
