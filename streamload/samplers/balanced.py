"""Batches drawn evenly from groups of unequal size."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

import numpy as np

from streamload import arguments
from streamload.data.columns import Array, Indices
from streamload.dataset import Dataset
from streamload.errors import FieldError
from streamload.samplers.batch import LastBatch, batch_count, check_last_batch
from streamload.samplers.group import GroupBy, check_group_by, check_ids, group_codes, group_needs
from streamload.samplers.plan import Plan
from streamload.samplers.sampler import Needs, Pool, Sampler, plans_like


class BalancedSampler(Sampler):
    """Draws a group, then a row of it, with replacement, within each pool.

    Args:
        by: A field, a dotted path, a function of the sample, or for a wrapped sequence an array of ids by index.
        weights: Each group's weight, by key; a list is for the keys 0, 1, 2 and so on. By default all are equal.
        samples: The draws in an epoch, over all ranks. By default, as many as rows.
        last_batch: What becomes of a short last batch. `"fill"` draws more.
    """

    def __init__(
        self,
        by: GroupBy,
        batch_size: int,
        *,
        weights: Mapping[Any, float] | Sequence[float] | None = None,
        samples: int | None = None,
        last_batch: LastBatch = "normal",
    ) -> None:
        self.by = check_group_by(by)
        self.batch_size = arguments.integer("batch_size", batch_size)
        self.samples = arguments.optional_integer("samples", samples)
        self.last_batch = check_last_batch(last_batch)
        self.weights = None
        if weights is not None:
            pairs = weights.items() if isinstance(weights, Mapping) else enumerate(weights)
            self.weights = {key: arguments.number("a weight", weight, allow_zero=True) for key, weight in pairs}
            if not any(self.weights.values()):
                raise ValueError("weights needs one above zero")

    def prepare(self, data: Dataset) -> Dataset:
        check_ids(self.by, data)
        return data

    def needs(self) -> Needs:
        return group_needs(self.by) if plans_like(self, BalancedSampler) else Needs()

    async def plans(self, pool: Pool) -> AsyncGenerator[Plan, None]:
        for plan in await pool.run(self._plan, pool, *await group_codes(pool, self.by)):
            yield plan

    def _plan(self, pool: Pool, codes: Indices, keys: list[Any]) -> list[Plan]:
        size, draws = self.batch_size, pool.draws
        if draws is None:
            # Each row pays for one draw. Those that pay for no whole batch wait.
            draws = len(codes) if pool.last else len(codes) // size * size
            codes = codes[:draws]
        if self.last_batch != "normal":
            draws = batch_count(draws, size, self.last_batch) * size
        sizes = np.bincount(codes, minlength=len(keys))
        shares = self._shares(pool, codes, keys) * (sizes > 0)
        if not draws or not shares.any():
            if draws and len(codes):
                raise FieldError(f"every group in the pool from {pool.describe(0)} on has the weight 0")
            return [Plan(np.arange(len(codes)), drop=True)]
        drawn = pool.rng.choice(len(keys), draws, p=shares / shares.sum())
        places = (np.cumsum(sizes) - sizes)[drawn] + pool.rng.integers(sizes[drawn])
        rows = np.argsort(codes, kind="stable")[places]
        again = np.ones(draws, bool)
        again[np.unique(rows, return_index=True)[1]] = False
        plans = [Plan(rows[i : i + size], repeated=int(again[i : i + size].sum())) for i in range(0, draws, size)]
        return [*plans, Plan(np.setdiff1d(np.arange(len(codes)), rows), drop=True)]

    def _shares(self, pool: Pool, codes: Indices, keys: list[Any]) -> Array:
        if self.weights is None:
            return np.ones(len(keys))
        for code in np.unique(codes).tolist():
            if keys[code] not in self.weights:
                row = pool.describe(int(np.argmax(codes == code)))
                raise FieldError(f"weights has none for the group {keys[code]!r} of {row}; give 0 to leave it out")
        return np.array([self.weights.get(key, 0.0) for key in keys])

    def count(self, rows: int) -> int:
        return batch_count(rows, self.batch_size, self.last_batch)
