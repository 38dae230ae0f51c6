"""Rows of a fixed length, each filled with several samples."""

from bisect import bisect_right
from collections.abc import AsyncGenerator, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from streamload import arguments
from streamload.data.block import SOURCE, Key
from streamload.data.columns import Array, Indices, ranges
from streamload.errors import FieldError
from streamload.samplers.batch import LastBatch, check_last_batch
from streamload.samplers.group import members
from streamload.samplers.plan import Packing, Plan
from streamload.samplers.sampler import Needs, Pool, Sampler, plans_like


class PackSampler(Sampler):
    """Fills `batch_size` rows of `length` with samples.

    A batch has the fields `by` and `position_ids`, each `[batch_size, length]`, and for attention kernels
    `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k` over the flattened batch. A row's padding is a
    segment of its own. A field named `labels` gets -100 on padding and at each segment's first token.

    Args:
        by: One field, or several that are equally long in each sample.
        split: Concatenate the samples and cut the stream, so that only the last batch has padding.
        too_long: Without `split`, what becomes of a sample longer than `length`: `"raise"`, `"cut"` or `"drop"`.
        last_batch: A last batch with too few rows gets rows of padding, is dropped, or repeats earlier rows.
    """

    def __init__(
        self,
        by: Key | Sequence[Key],
        *,
        length: int,
        batch_size: int,
        split: bool = False,
        too_long: Literal["raise", "cut", "drop"] = "raise",
        last_batch: LastBatch = "normal",
    ) -> None:
        self.by = arguments.fields("by", by)
        self.length = arguments.integer("length", length)
        self.batch_size = arguments.integer("batch_size", batch_size)
        self.split = arguments.flag("split", split)
        self.too_long = arguments.choice("too_long", too_long, "raise", "cut", "drop")
        self.last_batch = check_last_batch(last_batch)

    def least_rows(self) -> int:
        return 1 if self.split else self.batch_size

    def needs(self) -> Needs:
        measures = self.by if plans_like(self, PackSampler) else None
        return Needs(measures=measures, packs=self.by, splits_at=self.length if self.split else None)

    async def plans(self, pool: Pool) -> AsyncGenerator[Plan, None]:
        for plan in await pool.run(self._plan, pool, await pool.lengths(*self.by)):
            yield plan

    def _plan(self, pool: Pool, lengths: Indices) -> list[Plan]:
        usable = lengths > pool.offsets
        if not self.split and (too_long := lengths > self.length).any():
            if self.too_long == "raise":
                row = int(np.argmax(too_long))
                raise FieldError(
                    f"field {self.by[0]!r} of {pool.describe(row)} has {lengths[row]} steps, more than length="
                    f"{self.length}; give too_long='cut' or 'drop', or split=True"
                )
            usable &= ~too_long | (self.too_long == "cut")
            lengths = np.minimum(lengths, self.length)
        rows = np.flatnonzero(usable)
        cut: Any = self._cut_stream if self.split else self._fit_whole
        if self.split and pool.facts.sliced_sources:
            slices = np.isin(pool.origins(SOURCE), pool.facts.sliced_sources) & (lengths == self.length)
            cut = partial(self._cut_around, (slices & (pool.offsets == 0))[rows])
        plans = self._batches(pool, lengths, *cut(rows, pool.offsets[rows], lengths[rows])) if len(rows) else []
        return [*plans, Plan(np.flatnonzero(~usable), drop=True)]

    def _cut_stream(self, rows: Indices, offsets: Indices, lengths: Indices) -> tuple[Indices, ...]:
        """Each segment's row, start in that row, length, and slot in the packed rows laid end to end."""
        stops = np.cumsum(lengths - offsets)
        starts = stops - (lengths - offsets)
        pieces = (stops - 1) // self.length - starts // self.length + 1
        owner, line = np.repeat(np.arange(len(rows)), pieces), ranges(starts // self.length, pieces)
        slots = np.maximum(starts[owner], line * self.length)
        sizes = np.minimum(stops[owner], (line + 1) * self.length) - slots
        return rows[owner], offsets[owner] + slots - starts[owner], sizes, slots

    def _cut_around(self, whole: Array, rows: Indices, offsets: Indices, lengths: Indices) -> tuple[Indices, ...]:
        """Like `_cut_stream`, but each row that is marked `whole` gets a packed row to itself, where it is due."""
        others = ~whole
        cut_rows, starts, sizes, slots = self._cut_stream(rows[others], offsets[others], lengths[others])
        cut_lines, columns = np.divmod(slots, self.length)
        # A whole row goes before the packed row that is being filled when it comes.
        due = np.cumsum(np.where(whole, 0, lengths - offsets))[whole] // self.length
        lines = np.append(due + np.arange(len(due)), cut_lines + np.searchsorted(due, cut_lines, "right"))
        # In each batch the whole rows come first, since a sample that goes on in the next batch must come last.
        is_cut = np.ones(lines.max() + 1, bool)
        is_cut[lines[: len(due)]] = False
        moved = np.argsort(np.lexsort((is_cut, np.arange(len(is_cut)) // self.batch_size)))
        slots = moved[lines] * self.length + np.append(offsets[whole], columns)
        order = np.argsort(slots)
        both = (rows[whole], cut_rows), (offsets[whole], starts), (lengths[whole], sizes)
        return *(np.append(*each)[order] for each in both), slots[order]

    def _fit_whole(self, rows: Indices, offsets: Indices, lengths: Indices) -> tuple[Indices, ...]:
        """Takes samples in order while they fit, then closes each gap with the longest later samples that do."""
        sizes: list[int] = lengths.tolist()
        queues = {sizes[group[0]]: group[::-1].tolist() for group in members(lengths)}
        available = sorted(queues)
        placed = bytearray(len(sizes))
        order, slots = [], []
        front = end = 0
        while available:
            end += self.length
            room = self.length
            while available and room >= available[0]:
                while placed[front]:
                    front += 1
                size = sizes[front] if sizes[front] <= room else available[bisect_right(available, room) - 1]
                sample = queues[size].pop()
                if not queues[size]:
                    del available[bisect_right(available, size) - 1]
                placed[sample] = 1
                order.append(sample)
                slots.append(end - room)
                room -= size
        return rows[order], offsets[order], lengths[order], np.array(slots)

    def _batches(
        self, pool: Pool, whole: Indices, rows: Indices, starts: Indices, lengths: Indices, slots: Indices
    ) -> list[Plan]:
        """Cuts the segments into plans. `whole` has the full length of each row of the pool."""
        packing = partial(Packing, self.by, (self.batch_size, self.length))
        area, end = self.length * self.batch_size, int(slots[-1] + lengths[-1])
        # The last packed row may have room for later samples, so its batch waits unless it is exactly full.
        count = -(-end // area) if pool.last else end // area
        bounds = np.searchsorted(slots, np.arange(count + 1) * area).tolist()
        plans = []
        for index in range(count):
            part, last = slice(bounds[index], bounds[index + 1]), bounds[index + 1] - 1
            reached = int(starts[last] + lengths[last])
            unfinished = reached if reached < whole[rows[last]] else 0
            plans.append(Plan(rows[part], packing=packing(starts[part], lengths[part], slots[part] % area, unfinished)))
        lines = -(-end // self.length)
        missing = -lines % self.batch_size
        if pool.last and self.last_batch == "drop" and (missing or (self.split and end % area)):
            plans[-1].drop = True
        elif pool.last and self.last_batch == "fill" and missing:
            line_bounds = np.searchsorted(slots, np.arange(lines + 1) * self.length)
            again = np.arange(missing) % lines
            counts = np.diff(line_bounds)[again]
            extra, own = ranges(line_bounds[again], counts), np.arange(bounds[-2], bounds[-1])
            extra_slots = slots[extra] % self.length + np.repeat(lines + np.arange(missing), counts) * self.length
            both = np.concatenate([own, extra])
            filled = packing(starts[both], lengths[both], np.concatenate([slots[own], extra_slots]) % area)
            plans[-1] = Plan(rows[both], repeated=int((starts[extra] == 0).sum()), packing=filled)
        return plans
