"""Measures what each row counts for in the shares of a mix."""

from dataclasses import dataclass

import numpy as np

from streamload.data import measure
from streamload.data.block import Block, Describe
from streamload.data.columns import Indices

_COST_UNIT = 1024
"""The cost of one sample or token. Costs are integers, so that a restored mix makes the same choices."""


@dataclass(frozen=True)
class Weigh:
    """Stands among a source's transforms where `mix` was called, and measures the rows as they are at that point."""

    by: measure.By | None

    keeps_rows, late = True, False

    def identity(self) -> str:
        """How a saved state and a data set's `repr` name it."""
        return f"mix(by={'a function' if callable(self.by) else self.by})"

    def costs(self, block: Block, describe: Describe) -> Indices:
        """Each row's cost, which is never 0."""
        amounts = np.ones(len(block)) if self.by is None else measure.lengths(block, self.by, describe)
        return np.maximum(1, amounts * _COST_UNIT).astype(np.int64)
