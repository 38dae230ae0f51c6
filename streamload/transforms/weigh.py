"""Measures what each row counts for in the shares of a mix."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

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
    kept: Callable[[Array], Array] | None = field(default=None, compare=False)
    """If the sampler cuts or drops long samples: how much it keeps of each length."""

    keeps_rows, late = True, False

    def identity(self) -> str:
        """How a saved state and a data set's `repr` name it."""
        return f"mix(by={'a function' if callable(self.by) else self.by})"

    def costs(self, block: Block, describe: Describe) -> Indices:
        """Each row's cost, which is never 0."""
        amounts = np.ones(len(block)) if self.by is None else measure.lengths(block, self.by, describe)
        amounts = self.kept(amounts) if self.kept else amounts
        return np.maximum(1, amounts * COST_UNIT).astype(np.int64)

    def tokens_after(self, block: Block, tokens: Array, before: Indices, describe: Describe) -> Array:
        """What rows measure after further transforms, given the tokens and the origins that they had `before`.

        A field is measured again while it is there. A function is not, since it may not take the new rows.
        """
        if self.by is not None and not callable(self.by):
            with suppress(FieldError):
                return measure.lengths(block, self.by, describe)
        places = places_among(before, block.origin)
        return np.full(len(block), tokens.sum() / len(block)) if places is None else tokens[places]


def tokens_of(costs: Indices) -> Array:
    """What rows with these costs measure in the mix's `by`."""
    return np.where(costs > 1, costs / COST_UNIT, 0.0)
