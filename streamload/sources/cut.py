"""How one epoch of a source is cut into blocks and put in order. Its coordinates have meaning only under that cut.

The cut follows from a loader's arguments and its shards. When a restore changes those, the epoch that was begun keeps
its cut to its end.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from streamload.data.columns import Indices, ranges
from streamload.formats.reader import DocumentEnds

REMOVED = -1
"""This stands for the number of a shard that is gone. Its parts keep their places in the order, and have no rows."""
DAMAGED = -1
"""This stands for the units of a shard that `on_error="skip"` passes over. It is one part."""


@dataclass(frozen=True)
class Intake:
    """The shards that have joined an epoch at one time: at its start, or at a restore. They are shuffled together."""

    runs: tuple[tuple[int, int], ...]
    """Pairs of a first number and a count. A count of 1 may go with `REMOVED`."""
    units: tuple[int, ...] | None = field(default=None, compare=False)
    """How many units each shard has, where those are the parts. The order depends on it after a shard is gone, too."""

    @classmethod
    def of(cls, shards: Iterable[int], units: tuple[int, ...] | None = None) -> Self:
        runs: list[tuple[int, int]] = []
        for shard in shards:
            if runs and runs[-1][0] != REMOVED and sum(runs[-1]) == shard:
                runs[-1] = runs[-1][0], runs[-1][1] + 1
            else:
                runs.append((shard, 1))
        return cls(tuple(runs), units)

    @property
    def shards(self) -> Indices:
        """Each shard's number in today's source."""
        firsts, counts = np.array(self.runs, np.int64).T
        return ranges(firsts, counts)


@dataclass(frozen=True, kw_only=True)
class Cut:
    """The fields are those of `ReadSettings` and `ReadOptions` that move the borders of blocks or order them."""

    order_seed: tuple[int, int]
    shuffle: bool
    block_bytes: int
    block_rows: int
    transformed: bool
    slices: tuple[int, int] | None
    slices_as_rows: bool
    document_ends: DocumentEnds | None

    # These cannot be kept against a loader's own, so a source for which they change begins anew.
    row_windows: bool
    draws: int | None
    """How many indices the sampler draws ahead, if it does."""

    # These are for shards.
    split_lines: bool = False
    scan_lines: bool = False
    intakes: tuple[Intake, ...] = ()

    def renumbered(self, numbers: Indices) -> Self:
        """The same cut, where each shard `n` has become `numbers[n]`, which may be `REMOVED`."""
        numbers = np.append(numbers, REMOVED)
        intakes = (Intake.of(numbers[each.shards].tolist(), each.units) for each in self.intakes)
        return replace(self, intakes=tuple(intakes))
