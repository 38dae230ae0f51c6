"""Batches drawn evenly from groups of unequal size."""

import warnings
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streamload import arguments
from streamload.data.block import LAP, REPEAT, times_before
from streamload.data.columns import Array, Indices
from streamload.errors import FieldError
from streamload.recipe import Recipe
from streamload.samplers.batch import LastBatch, batch_count, check_last_batch, full_batches, short_batch
from streamload.samplers.group import GroupBy, check_group_by, check_ids, group_codes, group_needs
from streamload.samplers.plan import Plan
from streamload.samplers.sampler import Needs, Pool, Sampler, plans_like
from streamload.sources.fingerprints import short_hash

_POOLS_BEFORE_A_WARNING = 8
_TOLERANCE = 0.1
"""A group's share may miss what was asked by this much of it."""
_REMEDY = "Each pool needs every group: shuffle, give a larger pool=, or give by= a wrapped sequence's ids"


class BalancedSampler(Sampler):
    """Draws a group, then a row of it, with replacement.

    It draws from all the data if `by` is an array of ids, or if the data fits one pool. Otherwise it draws from each
    pool, and warns if that misses the weights.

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
        if weights is not None:  # A pandas Series is no Mapping, but its index holds the keys too.
            pairs = weights.items() if hasattr(weights, "items") else enumerate(weights)
            self.weights = {key: arguments.number("a weight", weight, allow_zero=True) for key, weight in pairs}
            if not any(self.weights.values()):
                raise ValueError("weights needs one above zero")

    def prepare(self, data: Recipe) -> Recipe:
        check_ids(self.by, data)
        return data

    def needs(self) -> Needs:
        return replace(group_needs(self.by), replacement=True) if plans_like(self, BalancedSampler) else Needs()

    async def plans(self, pool: Pool) -> AsyncGenerator[Plan, None]:
        if pool.facts.drawn_ahead:
            plans = self._plan_drawn(pool)
        else:
            plans = await pool.run(self._plan, pool, *await group_codes(pool, self.by))
        for plan in plans:
            yield plan

    def can_draw_ahead(self) -> bool:
        return isinstance(self.by, np.ndarray) and plans_like(self, BalancedSampler)

    def count_ahead(self, ranks: int) -> int:
        """The draws of an epoch on each of so many ranks that have their own items."""
        assert isinstance(self.by, np.ndarray)
        return len(self.by) if self.samples is None or not len(self.by) else -(-self.samples // ranks)

    def draw_ahead(self, draws: int, rng: np.random.Generator) -> Indices:
        """So many indices, drawn by the array of ids alone."""
        keys, codes = np.unique(np.asarray(self.by), return_inverse=True)
        if not (shares := self._shares(codes, keys.tolist(), lambda row: f"item {row}")).any() and draws:
            raise FieldError("every group has the weight 0")
        return _draw(codes, shares, draws, rng) if draws else codes

    def _plan_drawn(self, pool: Pool) -> list[Plan]:
        rows, again, size = np.arange(len(pool)), pool.origins(LAP) >= REPEAT, self.batch_size
        plans = [Plan(batch, repeated=int(again[batch].sum())) for batch in full_batches(rows, size)]
        if pool.last and (rest := len(rows) % size):
            plans.append(short_batch(rows[-rest:], size, self.last_batch, rows[:size]))
            plans[-1].repeated += int(again[-rest:].sum())
        return plans

    def _plan(self, pool: Pool, codes: Indices, keys: list[Any]) -> list[Plan]:
        size, draws = self.batch_size, pool.draws
        if draws is None:
            # Each row pays for one draw. Those that pay for no whole batch wait.
            draws = len(codes) if pool.last else len(codes) // size * size
            codes = codes[:draws]
        if self.last_batch != "normal":
            draws = batch_count(draws, size, self.last_batch) * size
        sizes = np.bincount(codes, minlength=len(keys))
        shares = self._shares(codes, keys, pool.describe) * (sizes > 0)
        if not draws or not shares.any():
            if draws and len(codes):
                raise FieldError(f"every group in the pool from {pool.describe(0)} on has the weight 0")
            return [Plan(np.arange(len(codes)), drop=True)]
        pool.facts.notes.setdefault("shares", _ReachedShares(self.weights)).add(
            pool, keys, shares / shares.sum() * draws
        )
        rows = _draw(codes, shares, draws, pool.rng)
        again = times_before(rows) > 0
        plans = [Plan(rows[i : i + size], repeated=int(again[i : i + size].sum())) for i in range(0, draws, size)]
        return [*plans, Plan(np.setdiff1d(np.arange(len(codes)), rows), drop=True)]

    def _shares(self, codes: Indices, keys: list[Any], describe: Callable[[int], str]) -> Array:
        if self.weights is None:
            return np.ones(len(keys))
        for code in np.unique(codes).tolist():
            if keys[code] not in self.weights:
                row = describe(int(np.argmax(codes == code)))
                raise FieldError(f"weights has none for the group {keys[code]!r} of {row}; give 0 to leave it out")
        return np.array([self.weights.get(key, 0.0) for key in keys])

    def count(self, rows: int) -> int:
        return batch_count(rows, self.batch_size, self.last_batch)


def _draw(codes: Indices, shares: Array, draws: int, rng: np.random.Generator) -> Indices:
    """So many rows: for each a group by its share, and then any row that has that group's code."""
    sizes = np.bincount(codes, minlength=len(shares))
    drawn = rng.choice(len(shares), draws, p=shares / shares.sum())
    places = (np.cumsum(sizes) - sizes)[drawn] + rng.integers(sizes[drawn])
    rows: Indices = np.argsort(codes, kind="stable")[places]
    return rows


class _ReachedShares:
    """Adds up the draws that each group can expect from pool to pool, and warns once if they miss the weights."""

    def __init__(self, weights: Mapping[Any, float] | None) -> None:
        self._weights, self._pools, self._warned = weights, 0, False
        self._draws: defaultdict[Any, float] = defaultdict(float)

    def add(self, pool: Pool, keys: list[Any], draws: Array) -> None:
        if self._warned:
            return
        self._pools += 1
        for key, count in zip(keys, draws.tolist(), strict=True):
            self._draws[key] += count
        if pool.last or not self._pools % _POOLS_BEFORE_A_WARNING:
            self._check()
        if pool.last and not self._warned and self._weights is None:
            names = sorted(map(repr, self._draws))
            pool.facts.compare("groups", [f"{len(names)} groups ({', '.join(names[:6])})", short_hash(names)], _judge)

    def _reached(self) -> dict[Any, float]:
        total = sum(self._draws.values())
        return {key: self._draws.get(key, 0) / total for key in self._weights or self._draws}

    def _check(self) -> None:
        weights, reached = self._weights or dict.fromkeys(self._draws, 1.0), self._reached()
        total = sum(weights.values())
        misses = {key: abs(reached[key] * total / weight - 1) for key, weight in weights.items() if weight}
        if max(misses.values()) > _TOLERANCE:
            self._warned = True
            worst = sorted(misses, key=lambda key: (-misses[key], reached[key]))[:4]
            shares = (f"{key!r} gets {reached[key]:.1%} where {weights[key] / total:.1%} was asked" for key in worst)
            message = f"BalancedSampler misses its weights: so far, {'; '.join(shares)}"
            if absent := [key for key in worst if not reached[key]]:
                message += f". No row of the group {absent[0]!r} was met; if there is none, give it the weight 0"
            warnings.warn(f"{message}. {_REMEDY}", stacklevel=1)


def _judge(first: Any, own: Any) -> Exception:
    return UserWarning(f"draw from {first[0]} and {own[0]}, so BalancedSampler misses its weights. {_REMEDY}")
