"""Batches of a fixed size, in the pool's order."""

from collections.abc import AsyncGenerator
from typing import Literal, TypeAlias

import numpy as np

from streamload import arguments
from streamload.data.columns import Indices
from streamload.samplers.plan import Plan, Plans, one_by_one
from streamload.samplers.sampler import Needs, Pool, Sampler, plans_like

LastBatch: TypeAlias = Literal["normal", "drop", "fill"]


def check_last_batch(last_batch: object) -> str:
    return arguments.choice("last_batch", last_batch, "normal", "drop", "fill")


def short_batch(rows: Indices, batch_size: int, last_batch: str, fillers: Indices) -> Plan:
    """The plan for rows too few for a batch, when no more will come."""
    missing = batch_size - len(rows)
    if last_batch == "fill":
        return Plan(np.concatenate([rows, np.resize(fillers, missing)]), repeated=missing)
    return Plan(rows, drop=last_batch == "drop")


def full_batches(rows: Indices, batch_size: int) -> Indices:
    """The rows with a line for each batch, without a short one at the end."""
    return rows[: len(rows) // batch_size * batch_size].reshape(-1, batch_size)


def batch_count(rows: int, batch_size: int, last_batch: str) -> int:
    return rows // batch_size if last_batch == "drop" else -(-rows // batch_size)


class BatchSampler(Sampler):
    """Batches of `batch_size` rows.

    Args:
        last_batch: What becomes of a short last batch. `"normal"` gives it as it is, `"drop"` drops it, and
            `"fill"` completes it with rows from the start of the last pool.
    """

    def __init__(self, batch_size: int, *, last_batch: LastBatch = "normal") -> None:
        self.batch_size = arguments.integer("batch_size", batch_size)
        self.last_batch = check_last_batch(last_batch)

    def plans(self, pool: Pool) -> AsyncGenerator[Plan, None]:
        return one_by_one(self._plans(pool))

    def _in_bulk(self, pool: Pool) -> AsyncGenerator[Plan | Plans, None]:
        return self._plans(pool) if plans_like(self, BatchSampler) else self.plans(pool)

    async def _plans(self, pool: Pool) -> AsyncGenerator[Plan | Plans, None]:
        rows = pool.latest_last(np.arange(len(pool)), 1, len(pool) % self.batch_size)
        yield Plans(full_batches(rows, self.batch_size))
        if pool.last and (rest := len(rows) % self.batch_size):
            yield short_batch(rows[-rest:], self.batch_size, self.last_batch, rows[: self.batch_size])

    def count(self, rows: int) -> int | None:
        return batch_count(rows, self.batch_size, self.last_batch) if plans_like(self, BatchSampler) else None

    def needs_pool(self) -> bool:
        return self.fills() or not plans_like(self, BatchSampler)

    def needs(self) -> Needs:
        return Needs(measures=() if plans_like(self, BatchSampler) else None)


class Items(BatchSampler):
    """The sampler of a loader without a batch size, for which each item is a batch already."""

    def __init__(self) -> None:
        super().__init__(1)
