"""Batches drawn evenly from groups of unequal size."""

import warnings
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streamload import arguments
from streamload.data import measure
from streamload.data.block import LAP, PART, REPEAT, ROW, SHARD, Block, Describe, times_before
from streamload.data.columns import Array, Indices
from streamload.errors import FieldError
from streamload.recipe import Recipe
from streamload.samplers.batch import LastBatch, batch_count, check_last_batch, full_batches, short_batch
from streamload.samplers.group import GroupBy, check_group_by, check_ids, group_codes, group_needs
from streamload.samplers.per_group import capped, check_group_count, distinct_rows, draw_batches, held_back
from streamload.samplers.plan import Plan
from streamload.samplers.sampler import Needs, Pool, Sampler, plans_like
from streamload.sources.fingerprints import short_hash

_POOLS_BEFORE_A_WARNING = 8
_MARKS = 1 << 24
_TOLERANCE = 0.1
"""A group's share may miss what was asked by this much of it."""
_REMEDY = "Each pool of an iterable or a mix needs every group, and so does each rank's part of sharded data"


class BalancedSampler(Sampler):
    """Draws a group, then a row of it, with replacement.

    Data that is larger than a pool is read once to count its groups, unless `by` is an array of ids. An iterable or a
    mix is balanced pool by pool, with a warning if that misses the weights.

    Args:
        by: A field, a dotted path, a function of the sample, or for a wrapped sequence an array of ids by index.
        weights: Each group's weight, by key; a list is for the keys 0, 1, 2 and so on. By default all are equal.
        samples: The draws in an epoch, over all ranks. By default, as many as rows.
        last_batch: What becomes of a short last batch. `"fill"` draws more.
        per_group: Give each batch `batch_size / per_group` different groups, with so many rows of each in turn. Those
            rows differ, unless the group has fewer. No batch is short, so `"normal"` fills the last.
    """

    per_group: int | None = None

    def __init__(
        self,
        by: GroupBy,
        batch_size: int,
        *,
        weights: Mapping[Any, float] | Sequence[float] | None = None,
        samples: int | None = None,
        last_batch: LastBatch = "normal",
        per_group: int | None = None,
    ) -> None:
        self.by = check_group_by(by)
        self.batch_size = arguments.integer("batch_size", batch_size)
        self.samples = arguments.optional_integer("samples", samples)
        self.per_group = arguments.optional_integer("per_group", per_group)
        self.last_batch = "fill" if per_group and last_batch == "normal" else check_last_batch(last_batch)
        if self.batch_size % (self.per_group or 1):
            raise ValueError(f"batch_size must be a multiple of per_group, but {batch_size} is none of {per_group}")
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
            plan_pool = self._plan_per_group if self.per_group else self._plan
            plans = await pool.run(plan_pool, pool, None if pool.facts.extra else await group_codes(pool, self.by))
        for plan in plans:
            yield plan

    def groups(self, block: Block, describe: Describe) -> tuple[Indices, list[Any]]:
        """A code for each row, and the key that each code stands for."""
        if isinstance(self.by, np.ndarray):
            keys, codes = np.unique(self.by[block.origin[:, ROW]], return_inverse=True)
            return self._checked(codes, keys.tolist(), lambda row: describe(block.origin[row]))
        return self._checked(*measure.groups(block, self.by, describe), lambda row: describe(block.origin[row]))

    def shares(self, keys: list[Any]) -> Array:
        """Each of these groups' share of the draws."""
        weights = np.array([1.0 if self.weights is None else self.weights[key] for key in keys])
        if not weights.any():
            raise FieldError(f"every group that there is to draw from has the weight 0, such as {keys[0]!r}")
        return weights / weights.sum()  # type: ignore[no-any-return]

    def can_draw_ahead(self) -> bool:
        return isinstance(self.by, np.ndarray) and plans_like(self, BalancedSampler)

    def rows_together(self) -> int:
        return self.batch_size if self.per_group else 1

    def count_ahead(self, ranks: int) -> int:
        """The draws of an epoch on each of so many ranks that have their own items."""
        assert isinstance(self.by, np.ndarray)
        draws = len(self.by) if self.samples is None or not len(self.by) else -(-self.samples // ranks)
        return self.count(draws) * self.batch_size if self.per_group and self.fills() else draws

    def draw_ahead(self, draws: int, rng: np.random.Generator) -> Indices:
        """So many indices, drawn by the array of ids alone."""
        keys, codes = np.unique(np.asarray(self.by), return_inverse=True)
        codes, names = self._checked(codes, keys.tolist(), lambda row: f"item {row}")
        return self._draw(codes, self.shares(names), draws, rng) if draws else codes

    def _draw(self, codes: Indices, shares: Array, draws: int, rng: np.random.Generator) -> Indices:
        """So many rows: for each a group by its share, and then any row that has that group's code."""
        if self.per_group:
            batches, groups = -(-draws // self.batch_size), self.batch_size // self.per_group
            return draw_batches(codes, shares, batches, groups, self.per_group, rng)[:draws]
        sizes = np.bincount(codes, minlength=len(shares))
        drawn = rng.choice(len(shares), draws, p=shares)
        places = (np.cumsum(sizes) - sizes)[drawn] + rng.integers(sizes[drawn])
        rows: Indices = np.argsort(codes, kind="stable")[places]
        return rows

    def _plan_drawn(self, pool: Pool) -> list[Plan]:
        rows, again, size = np.arange(len(pool)), pool.origins(LAP) >= REPEAT, self.batch_size
        plans = [Plan(batch, repeated=int(again[batch].sum())) for batch in full_batches(rows, size)]
        if pool.last and (rest := len(rows) % size):
            plans.append(short_batch(rows[-rest:], size, self.last_batch, rows[:size]))
            plans[-1].repeated += int(again[-rest:].sum())
        return plans

    def _plan(self, pool: Pool, groups: tuple[Indices, list[Any]] | None) -> list[Plan]:
        size, draws, extra = self.batch_size, pool.draws, pool.facts.extra
        paying = own = len(pool) - (len(extra.chances) if extra else 0)
        if draws is None:
            # Each row pays for one draw. Those that pay for no whole batch wait.
            paying = draws = own if pool.last else own // size * size
        if self.last_batch != "normal":
            draws = batch_count(draws, size, self.last_batch) * size
        if not draws:
            return [Plan(np.arange(paying), drop=True)]
        if extra:
            chances = np.concatenate([np.full(paying, extra.own_share / paying), np.zeros(own - paying), extra.chances])
            rows, reached = pool.rng.choice(len(pool), draws, p=chances / chances.sum()), extra.groups
        else:
            assert groups
            present, codes = np.unique(groups[0][:paying], return_inverse=True)
            codes, keys = self._checked(codes, [groups[1][code] for code in present.tolist()], pool.describe)
            rows = self._draw(codes, shares := self.shares(keys), draws, pool.rng)
            reached = dict(zip(keys, shares.tolist(), strict=True))
        return self._batches(pool, rows, np.arange(paying), reached)

    def _plan_per_group(self, pool: Pool, found: tuple[Indices, list[Any]] | None) -> list[Plan]:
        assert self.per_group
        size, groups, facts = self.batch_size, self.batch_size // self.per_group, pool.facts
        if extra := facts.extra:
            assert extra.codes is not None
            paying, codes, reached = np.arange(len(pool) - len(extra.codes)), extra.codes, extra.groups
            rows, shares = np.arange(len(paying), len(pool)), np.bincount(codes, extra.chances)
        else:
            assert found
            codes, keys = self._checked(*found, pool.describe)
            codes = codes[rows := distinct_rows(pool)]
            weights = np.array([self.weights[key] if self.weights else 1.0 for key in keys])
            if pool.last and not facts.step:
                check_group_count(weights, groups, "the data" if pool.world_size == 1 else "this rank's data")
            held, shares = held_back(pool, rows, codes, weights, groups, self.per_group)
            paying = np.setdiff1d(np.arange(len(pool)), held)
            # Only where the pool is all the data can no other order of it come nearer to the weights.
            expected = shares if pool.last and not facts.ages.any() else capped(shares, groups)
            reached = dict(zip(keys, (expected / (expected.sum() or 1)).tolist(), strict=True))
        if pool.draws is None and not pool.last:
            paying = paying[: len(paying) // size * size]
        facts.held.append(np.setdiff1d(np.arange(len(pool)), paying))
        draws = self.count(len(paying) if pool.draws is None else pool.draws) * size
        if not draws or np.count_nonzero(shares) < groups:
            return [Plan(paying, drop=True)]
        return self._batches(pool, rows[self._draw(codes, shares, draws, pool.rng)], paying, reached)

    def _batches(self, pool: Pool, rows: Indices, paying: Indices, reached: dict[Any, float]) -> list[Plan]:
        """The plans for these draws, and one that drops the rows that have paid for them and were not drawn."""
        _check_shares(pool, self.weights, reached, len(rows))
        again, size = _drawn_before(pool, rows) if pool.facts.extra else times_before(rows) > 0, self.batch_size
        plans = [Plan(rows[i : i + size], repeated=int(again[i : i + size].sum())) for i in range(0, len(rows), size)]
        return [*plans, Plan(np.setdiff1d(paying, rows), drop=True)]

    def _checked(self, codes: Indices, keys: list[Any], describe: Callable[[int], str]) -> tuple[Indices, list[Any]]:
        for code, key in enumerate(keys if self.weights else ()):
            if key not in (self.weights or ()):
                row = describe(int(np.argmax(codes == code)))
                raise FieldError(f"weights has none for the group {key!r} of {row}; give 0 to leave it out")
        return codes, keys

    def count(self, rows: int) -> int:
        return batch_count(rows, self.batch_size, self.last_batch)


def _drawn_before(pool: Pool, rows: Indices) -> Array:
    """Whether the epoch has had each of these draws, for the stats. Among many millions of rows, some share a mark."""
    marks = pool.facts.notes.setdefault("marks", np.zeros(_MARKS, bool))
    places = (pool.origins(ROW) + pool.origins(SHARD) * 10_368_889 + pool.origins(PART) * 6_949_403)[rows] % _MARKS
    again: Array = marks[places] | (times_before(places) > 0)
    marks[places] = True
    return again


def _check_shares(pool: Pool, weights: Mapping[Any, float] | None, shares: dict[Any, float], draws: int) -> None:
    """Adds up the draws that each group can expect from pool to pool, and warns once if they miss the weights."""
    notes = pool.facts.notes
    reached, notes["pools"] = notes.setdefault("draws", Counter()), notes.get("pools", 0) + 1
    reached.update({key: share * draws for key, share in shares.items()})
    if "warned" in notes or (not pool.last and notes["pools"] % _POOLS_BEFORE_A_WARNING):
        return
    asked = weights or dict.fromkeys(reached, 1.0)
    total, whole = reached.total(), sum(asked.values())
    misses = {key: abs(reached[key] / total * whole / weight - 1) for key, weight in asked.items() if weight}
    if misses[key := max(misses, key=lambda key: (round(misses[key], 6), -reached[key]))] > _TOLERANCE:
        notes["warned"] = True
        message = f"so far, {key!r} gets {reached[key] / total:.1%} where {asked[key] / whole:.1%} was asked"
        remedy = _REMEDY if reached[key] else "No row of it was met; if there is none, give it the weight 0"
        warnings.warn(f"BalancedSampler misses its weights: {message}. {remedy}", stacklevel=1)
    elif pool.last and weights is None:
        names = sorted(map(repr, reached))
        pool.facts.compare("groups", [f"{len(names)} groups ({', '.join(names[:6])})", short_hash(names)], _judge)


def _judge(first: Any, own: Any) -> Exception:
    return UserWarning(f"draw from {first[0]} and {own[0]}, so BalancedSampler misses its weights. {_REMEDY}")
