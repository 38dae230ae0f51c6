"""Measures what each row counts for in the shares of a mix."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streamload.data import measure
from streamload.data.block import Block, Describe, places_among
from streamload.data.columns import Array, Indices
from streamload.errors import FieldError

COST_UNIT = 1024
"""The cost of one sample or token. Costs are integers, so that a restored mix makes the same choices."""


@dataclass(frozen=True)
class Weigh:
    """Stands among a source's transforms where `mix` was called, and measures the rows as they are at that point."""

    by: measure.By | None
    packed: Callable[[Block, Any, Describe], Array] | None = field(default=None, compare=False)
    """If the sampler packs the field `by`, which may cut or drop some: how much of each row reaches a batch."""

    keeps_rows, late = True, False

    def identity(self) -> str:
        """How a saved state and a data set's `repr` name it."""
        return f"mix(by={'a function' if callable(self.by) else self.by})"

    def costs(self, block: Block, describe: Describe) -> Indices:
        """Each row's cost, which is never 0."""
        amounts = np.ones(len(block)) if self.by is None else (self.packed or measure.lengths)(block, self.by, describe)
        return np.maximum(1, amounts * COST_UNIT).astype(np.int64)

    def tokens_after(self, block: Block, tokens: Array, before: Indices, describe: Describe) -> Array:
        """What rows measure after further transforms, given the tokens and the origins that they had `before`.

        A field is measured again while it is there. A function is not, since it may not take the new rows.
        """
        if self.by is not None and not callable(self.by):
            with suppress(FieldError):
                return (self.packed or measure.lengths)(block, self.by, describe)
        places = places_among(before, block.origin)
        return np.full(len(block), tokens.sum() / len(block)) if places is None else tokens[places]


def tokens_of(costs: Indices) -> Array:
    """What rows with these costs measure in the mix's `by`."""
    return np.where(costs > 1, costs / COST_UNIT, 0.0)
