"""Batches that each hold one group."""

from collections.abc import AsyncGenerator, Sequence
from typing import Any, TypeAlias

import numpy as np

from streamload import arguments
from streamload.data.columns import Array, Indices
from streamload.data.measure import By, check_by
from streamload.recipe import Recipe
from streamload.samplers.batch import LastBatch, check_last_batch, full_batches, short_batch
from streamload.samplers.plan import Plan
from streamload.samplers.sampler import Needs, Pool, Sampler, plans_like
from streamload.sources.sequence import SequenceSource

GroupBy: TypeAlias = By | Sequence[Any] | Array


def check_group_by(by: Any) -> By | Array:
    if isinstance(by, str) or not hasattr(by, "__len__"):
        return check_by(by)
    ids = np.asarray(by.tolist() if hasattr(by, "tolist") else by)
    if ids.ndim != 1:
        raise ValueError(f"by must have one group id for each index, not the shape {ids.shape}")
    return ids


def check_ids(by: By | Array, data: Recipe) -> None:
    """Raises unless an array of ids has one for each item of the data."""
    if isinstance(by, np.ndarray):
        source = data.branches[0].source
        if data.stop or not isinstance(source, SequenceSource):
            raise ValueError("group ids by index need a wrapped sequence; for other data, give by= a field")
        if len(by) != len(source.items):
            raise ValueError(f"by has {len(by)} group ids for {len(source.items)} items")


def group_needs(by: By | Array) -> Needs:
    """What `group_codes` measures."""
    return Needs(measures=() if isinstance(by, np.ndarray) else [by])


async def group_codes(pool: Pool, by: By | Array) -> tuple[Indices, list[Any]]:
    """Like `Pool.keys`, but also for an array of ids by index."""
    if not isinstance(by, np.ndarray):
        return await pool.keys(by)
    keys, codes = await pool.run(lambda: np.unique(by[pool.numbers()], return_inverse=True))
    return codes, keys.tolist()


def members(codes: Indices) -> list[Indices]:
    """The rows of each group that has any, in the pool's order."""
    order = np.argsort(codes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1) if len(codes) else []


class GroupSampler(Sampler):
    """Batches of `batch_size` rows from one group. A group's rest waits for later rows.

    Args:
        by: A field, a dotted path, a function of the sample, or for a wrapped sequence an array of ids by index.
        last_batch: What becomes of each group's short batch. `"fill"` cycles that batch's own rows.
    """

    def __init__(self, by: GroupBy, batch_size: int, *, last_batch: LastBatch = "normal") -> None:
        self.by = check_group_by(by)
        self.batch_size = arguments.integer("batch_size", batch_size)
        self.last_batch = check_last_batch(last_batch)

    def prepare(self, data: Recipe) -> Recipe:
        check_ids(self.by, data)
        return data

    def needs(self) -> Needs:
        return group_needs(self.by) if plans_like(self, GroupSampler) else Needs()

    async def plans(self, pool: Pool) -> AsyncGenerator[Plan, None]:
        codes, _ = await group_codes(pool, self.by)
        for plan in await pool.run(self._plan, codes, pool.last):
            yield plan

    def _plan(self, codes: Indices, last: bool) -> list[Plan]:
        full: list[Indices] = []
        short = []
        for rows in members(codes):
            full.extend(full_batches(rows, self.batch_size))
            if last and (rest := len(rows) % self.batch_size):
                short.append(rows[-rest:])
        # A batch leaves when its last row arrives, as it would from a stream.
        return [
            *map(Plan, sorted(full, key=lambda rows: int(rows[-1]))),
            *(short_batch(r, self.batch_size, self.last_batch, r) for r in sorted(short, key=lambda r: int(r[0]))),
        ]
