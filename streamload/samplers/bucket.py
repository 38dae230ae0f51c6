"""Batches of similar lengths."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from numbers import Integral
from typing import Any

import numpy as np

from streamload import arguments
from streamload.data.columns import Array, Indices, counting
from streamload.data.measure import By, check_by
from streamload.samplers.batch import LastBatch, batch_count, check_last_batch, full_batches, short_batch
from streamload.samplers.group import members
from streamload.samplers.plan import Plan, Plans, one_by_one
from streamload.samplers.sampler import Needs, Pool, Sampler, plans_like

_MOST_AXES = 64
_JITTER, _BATCHES_FOR_EACH_JITTER = 4, 64
"""The default, and a pool gets no more than one batch's worth of it for so many of its batches."""
_LEAST_JITTER = 0.25
"""Less would hardly change the batches, and a single row that changes its batch can pad all the others."""
_LARGEST_RADIX_KEY = 2**16 - 1
"""numpy sorts 16-bit numbers by radix, which is several times as fast."""


def _by_length(rows: Indices, lengths: Array) -> Indices:
    keys = lengths.take(rows)
    if keys.dtype.kind == "i" and len(keys) and keys.max() <= _LARGEST_RADIX_KEY:
        keys = keys.astype(np.uint16)
    return rows.take(np.argsort(keys, kind="stable"))


def _fitting(sizes: Array, budget: float, guess: int) -> tuple[int, float]:
    """How many of the first rows fit the budget together, but at least one, and the longest of those."""
    while True:
        longest = np.maximum.accumulate(sizes[:guess])
        count = max(1, int((longest * counting(1, len(longest) + 1)).searchsorted(budget, "right")))
        if count < guess or guess >= len(sizes):
            return count, longest.item(count - 1)
        guess *= 4


def _check_budget(max_tokens: object) -> float | None:
    """An integer stays one, since states record it."""
    if max_tokens is None or isinstance(max_tokens, Integral):
        return arguments.optional_integer("max_tokens", max_tokens)
    return arguments.number("max_tokens", max_tokens)


class BucketSampler(Sampler):
    """Puts rows of similar length together, so that little is padded.

    Args:
        by: A field, a dotted path or a function that gives a sequence, or a number that is its length.
        batch_size: The most rows in a batch.
        max_tokens: The most that rows times the longest may be, in the unit of `by`, such as seconds. Where `by` is a
            field, what `Pad` and `Concat` add to it counts too. A longer sample goes alone.
        boundaries: Rising lengths that no batch straddles. A length equal to one lies in the bucket below it.
        last_batch: What becomes of a short last batch, of each bucket, when `batch_size` is the only limit.
        jitter: With `shuffle=True`, how many batches' worth of places a row may move in the sorted order, so that it
            meets other rows in each epoch. 0 sorts strictly. The default is 4, less in small pools, and 0 in a
            subclass.
        axis: The axis that is the length, such as -1 for `[channels, time]`. By default it is the one that the
            field's `Pad` names, and else or before a late map the first.
    """

    _jitter: float | None = None
    _axis: int | None = None

    def __init__(
        self,
        by: By,
        *,
        batch_size: int | None = None,
        max_tokens: float | None = None,
        boundaries: Sequence[float] | None = None,
        last_batch: LastBatch = "normal",
        jitter: float | None = None,
        axis: int | None = None,
    ) -> None:
        self.by = check_by(by)
        self.batch_size = arguments.optional_integer("batch_size", batch_size)
        self.max_tokens = _check_budget(max_tokens)
        self.boundaries = [
            arguments.number("a boundary", bound, allow_zero=True)
            for bound in (() if boundaries is None else boundaries)
        ]
        self.last_batch = check_last_batch(last_batch)
        # These are private, since a subclass may have attributes of its own by these names.
        self._jitter = None if jitter is None else arguments.number("jitter", jitter, allow_zero=True)
        self._axis = arguments.optional_integer("axis", axis, -_MOST_AXES)
        if batch_size is None and max_tokens is None:
            raise ValueError("BucketSampler needs batch_size, max_tokens or both")
        if max_tokens is not None and last_batch != "normal":
            raise ValueError("last_batch needs batches of a fixed size, which max_tokens does not give")
        if any(low >= high for low, high in pairwise(self.boundaries)):
            raise ValueError(f"boundaries must rise, not {boundaries}")

    def plans(self, pool: Pool) -> AsyncGenerator[Plan, None]:
        return one_by_one(self._plans(pool))

    def _in_bulk(self, pool: Pool) -> AsyncGenerator[Plan | Plans, None]:
        return self._plans(pool) if plans_like(self, BucketSampler) else self.plans(pool)

    async def _plans(self, pool: Pool) -> AsyncGenerator[Plan | Plans, None]:
        axis, padding = self._axis, pool.facts.padding
        if axis is None:
            axis = padding.axis(self.by) if padding and not callable(self.by) else 0
        lengths = await pool.lengths(self.by, axis=axis)
        widths = await pool._padded(self.by, self._axis, lengths) if self.max_tokens else lengths
        for plan in await pool.run(self._plan, pool, lengths, widths):
            if pool.shuffled or pool.world_size > 1:
                yield plan
            else:  # With sizes, the loader would interleave long and short.
                yield Plans(plan.rows) if isinstance(plan, Plans) else replace(plan, size=None)

    def _plan(self, pool: Pool, lengths: Array, widths: Array) -> Iterator[Plan | Plans]:
        buckets = members(np.searchsorted(self.boundaries, lengths)) if self.boundaries else [np.arange(len(lengths))]
        if self.max_tokens is None:
            return chain(*[self._by_rows(pool, rows, lengths) for rows in buckets])
        return chain(*[list(self._by_tokens(pool, rows, lengths, widths)) for rows in buckets])

    def _by_rows(self, pool: Pool, rows: Indices, lengths: Array) -> list[Plan | Plans]:
        size = self.batch_size or 1
        rest = len(rows) % size
        # The rest is the latest rows, whatever their length: else the longest would wait, or be dropped, every time.
        spare = rest if not pool.last or self.last_batch == "drop" else 0
        kept = rows[: len(rows) - spare] if pool.last else np.delete(rows, pool.latest(rows, spare))
        ordered = _by_length(kept, lengths)
        if self._may_jitter(pool):
            ordered = self._jittered(pool, ordered, np.arange(len(ordered)) / size)
        short = []
        if pool.last and rest:
            short.append(short_batch((rows if spare else ordered)[-rest:], size, self.last_batch, rows[:size]))
            short[0].size = lengths[short[0].rows].max()
        batches = full_batches(ordered, size)
        return [Plans(batches, lengths.take(batches).max(axis=1).tolist()), *short]

    def _by_tokens(self, pool: Pool, rows: Indices, lengths: Array, widths: Array) -> Iterator[Plan]:
        budget, ordered = self.max_tokens or 1, _by_length(rows, lengths)
        sizes = np.maximum(widths[ordered], 1 if lengths.dtype.kind == "i" else 0)
        if self._may_jitter(pool) and len(ordered):
            # A row takes the share of a batch that it would among rows of its own length.
            shares = np.clip(sizes / budget, 1 / (self.batch_size or len(sizes)), 1)
            moved = self._jittered(pool, np.arange(len(ordered)), np.cumsum(shares))
            ordered, sizes = ordered[moved], sizes[moved]
        start, count = 0, 1
        while start < len(sizes):
            # Lengths rise, so a batch rarely has more rows than the one before it.
            count, longest = _fitting(sizes[start : start + (self.batch_size or len(sizes))], budget, 2 * count)
            has_room = count != self.batch_size and (count + 1) * longest <= budget
            if pool.live and not pool.last and start + count == len(sizes) and has_room:
                return
            yield Plan(ordered[start : start + count], size=longest)
            start += count

    def _may_jitter(self, pool: Pool) -> bool:
        asked = type(self) is BucketSampler if self._jitter is None else self._jitter > 0
        return asked and pool.shuffled

    def _jittered(self, pool: Pool, ordered: Indices, places: Array) -> Indices:
        """The sorted rows after each has moved a little. `places` has the number of batches before each."""
        if not len(ordered):
            return ordered
        batches = float(places[-1])
        jitter = self._jitter or min(_JITTER, batches / _BATCHES_FOR_EACH_JITTER)
        if jitter < _LEAST_JITTER and not self._jitter:
            return ordered
        keys = places + pool.rng.random(len(places)) * jitter
        if (scale := _LARGEST_RADIX_KEY / (batches + jitter + 1)) >= 4:  # Quarters of a batch are fine enough.
            keys = (keys * scale).astype(np.uint16)
        return ordered.take(np.argsort(keys, kind="stable"))

    def count(self, rows: int) -> int | None:
        if self.batch_size is None or self.max_tokens or self.boundaries or not plans_like(self, BucketSampler):
            return None
        return batch_count(rows, self.batch_size, self.last_batch)

    def needs(self) -> Needs:
        return Needs(measures=[self.by] if plans_like(self, BucketSampler) else None)

    def identity(self) -> dict[str, Any]:
        return {
            "jitter": "the default" if self._jitter is None else self._jitter,
            "axis": self._axis or 0,
            **super().identity(),
        }

    def least_rows(self) -> int:
        return 1 if self.max_tokens else super().least_rows()
