"""Batches of similar lengths."""

from bisect import bisect_right
from collections.abc import AsyncGenerator, Iterator, Sequence
from itertools import chain, pairwise

import numpy as np

from streamload import arguments
from streamload.data.columns import Array, Indices
from streamload.data.measure import By, check_by
from streamload.samplers.batch import LastBatch, batch_count, check_last_batch, full_batches, short_batch
from streamload.samplers.group import members
from streamload.samplers.plan import Plan
from streamload.samplers.sampler import Needs, Pool, Sampler, plans_like


def _by_length(rows: Indices, lengths: Array) -> Indices:
    keys = lengths.take(rows)
    if keys.dtype.kind == "i" and len(keys) and keys.max() < 2**16:
        keys = keys.astype(np.uint16)  # numpy sorts these by radix
    return rows.take(np.argsort(keys, kind="stable"))


class BucketSampler(Sampler):
    """Puts rows of similar length together, so that little is padded.

    Args:
        by: A field, a dotted path or a function that gives a sequence, or a number that is its length.
        batch_size: The most rows in a batch.
        max_tokens: The most that rows times the longest may be. A longer sample goes alone.
        boundaries: Rising lengths that no batch straddles. A length equal to one lies in the bucket below it.
        last_batch: What becomes of a short last batch, of each bucket, when `batch_size` is the only limit.
    """

    def __init__(
        self,
        by: By,
        *,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        boundaries: Sequence[float] | None = None,
        last_batch: LastBatch = "normal",
    ) -> None:
        self.by = check_by(by)
        self.batch_size = arguments.optional_integer("batch_size", batch_size)
        self.max_tokens = arguments.optional_integer("max_tokens", max_tokens)
        self.boundaries = [
            arguments.number("a boundary", bound, allow_zero=True)
            for bound in (() if boundaries is None else boundaries)
        ]
        self.last_batch = check_last_batch(last_batch)
        if batch_size is None and max_tokens is None:
            raise ValueError("BucketSampler needs batch_size, max_tokens or both")
        if max_tokens is not None and last_batch != "normal":
            raise ValueError("last_batch needs batches of a fixed size, which max_tokens does not give")
        if any(low >= high for low, high in pairwise(self.boundaries)):
            raise ValueError(f"boundaries must rise, not {boundaries}")

    async def plans(self, pool: Pool) -> AsyncGenerator[Plan, None]:
        for plan in await pool.run(self._plan, pool, await pool.lengths(self.by)):
            if not pool.shuffled and pool.world_size == 1:  # With sizes, the loader would interleave long and short.
                plan.size = None
            yield plan

    def _plan(self, pool: Pool, lengths: Array) -> Iterator[Plan]:
        buckets = members(np.searchsorted(self.boundaries, lengths)) if self.boundaries else [np.arange(len(lengths))]
        if self.max_tokens is None:
            return chain(*[self._by_rows(pool, rows, lengths) for rows in buckets])
        return chain(*[list(self._by_tokens(pool, rows, lengths)) for rows in buckets])

    def _by_rows(self, pool: Pool, rows: Indices, lengths: Array) -> Iterator[Plan]:
        size = self.batch_size or 1
        rest = len(rows) % size
        # The rest is the latest rows, whatever their length: else the longest would wait, or be dropped, every time.
        spare = rest if not pool.last or self.last_batch == "drop" else 0
        ordered = _by_length(
            rows[: len(rows) - spare] if pool.last else np.delete(rows, pool.latest(rows, spare)), lengths
        )
        short = []
        if pool.last and rest:
            short.append(short_batch((rows if spare else ordered)[-rest:], size, self.last_batch, rows[:size]))
            short[0].size = lengths[short[0].rows].max()
        # The plans are made as they are asked for, so that thousands of them never wait for the garbage collector.
        batches = zip(full_batches(ordered, size), lengths[ordered[size - 1 :: size]].tolist(), strict=True)
        return chain((Plan(batch, size=longest) for batch, longest in batches), short)

    def _by_tokens(self, pool: Pool, rows: Indices, lengths: Array) -> Iterator[Plan]:
        budget, ordered = self.max_tokens or 1, _by_length(rows, lengths)
        sizes = np.maximum(lengths[ordered], 1 if lengths.dtype.kind == "i" else 0).tolist()
        start = 0
        while start < len(sizes):
            most = min(self.batch_size or len(sizes), len(sizes) - start)
            fitting = bisect_right(range(1, most + 1), budget, key=lambda count: count * sizes[start + count - 1])
            stop = start + max(1, fitting)
            has_room = stop - start != self.batch_size and (stop - start + 1) * sizes[stop - 1] <= budget
            if pool.live and not pool.last and stop == len(sizes) and has_room:
                return
            yield Plan(ordered[start:stop], size=sizes[stop - 1])
            start = stop

    def count(self, rows: int) -> int | None:
        if self.batch_size is None or self.max_tokens or self.boundaries or not plans_like(self, BucketSampler):
            return None
        return batch_count(rows, self.batch_size, self.last_batch)

    def needs(self) -> Needs:
        return Needs(measures=[self.by] if plans_like(self, BucketSampler) else None)

    def least_rows(self) -> int:
        return 1 if self.max_tokens else super().least_rows()
