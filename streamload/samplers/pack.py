"""Rows of a fixed length, each filled with several samples."""

from collections.abc import AsyncGenerator, Sequence
from functools import partial
from typing import Literal

import numpy as np

from streamload import arguments
from streamload.data.block import SOURCE, Key
from streamload.data.columns import Array, Indices, ranges
from streamload.errors import FieldError
from streamload.recipe import Recipe
from streamload.samplers.batch import LastBatch, check_last_batch
from streamload.samplers.placing import Grid
from streamload.samplers.plan import SEGMENT_FIELDS, Packing, Plan, aligned
from streamload.samplers.sampler import Needs, Pool, Sampler, plans_like
from streamload.transforms.documents import Documents


class PackSampler(Sampler):
    """Fills `batch_size` rows of `length` with samples.

    A batch has the fields `by` and `position_ids`, each `[batch_size, length]`, and for attention kernels
    `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k` over the flattened batch. A row's padding is a
    segment of its own. Fields named `labels` and `shift_labels` are int64, with -100 on padding, and `labels` also at
    each segment's first token. `by` may name the samples' own `position_ids`. An `attention_mask` is left out.

    Args:
        by: One field, or several that are equally long in each sample.
        split: Concatenate the samples and cut the stream, so that only the last batch has padding.
        too_long: Without `split`, what becomes of a sample longer than `length`: `"raise"`, `"cut"` or `"drop"`.
        last_batch: A last batch with too few rows gets rows of padding, is dropped, or repeats earlier rows.
        eos: A document ends after this token in the first field of `by`, and each document is then a sample.
        align: Pad each segment to a multiple of this, which must divide `length`.
        max_segments: Close a batch before it has more segments than this, counting those of padding. `cu_seq_lens_*`
            then always have `max_segments + 1` entries, and `max_length_*` are always `length`.
        keep: Other fields to carry, each as one flat list with a value for each segment that is not padding.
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
        eos: int | None = None,
        align: int = 1,
        max_segments: int | None = None,
        keep: Key | Sequence[Key] = (),
    ) -> None:
        self.by = arguments.fields("by", by)
        self.length = arguments.integer("length", length)
        self.batch_size = arguments.integer("batch_size", batch_size)
        self.split = arguments.flag("split", split)
        self.too_long = arguments.choice("too_long", too_long, "raise", "cut", "drop")
        self.last_batch = check_last_batch(last_batch)
        self.eos = arguments.optional_integer("eos", eos, 0)
        self.align = arguments.integer("align", align)
        self.max_segments = arguments.optional_integer("max_segments", max_segments)
        self.keep = () if isinstance(keep, list | tuple) and not keep else arguments.fields("keep", keep)
        if self.length % self.align:
            raise ValueError(f"length must be a multiple of align, but {length} is no multiple of {align}")
        if self.max_segments is not None and self.max_segments <= self.batch_size:
            raise ValueError(
                f"max_segments counts the segments of a whole batch, padding too, so it must be above batch_size="
                f"{batch_size}, not {max_segments}"
            )
        if taken := [name for name in self.keep if name in (*self.by, "position_ids", *SEGMENT_FIELDS)]:
            raise ValueError(f"keep names {taken[0]!r}, which a packed batch has already")

    def prepare(self, data: Recipe) -> Recipe:
        return data if self.eos is None else data.then(Documents(fields=self.by, eos=self.eos))

    def least_rows(self) -> int:
        return 1 if self.split else self.batch_size

    def needs(self) -> Needs:
        measures = self.by if plans_like(self, PackSampler) else None
        return Needs(measures=measures, packs=self.by, keeps=self.keep, splits_at=self.length if self.split else None)

    def kept(self, lengths: Array) -> Array:
        """How many elements of samples of these lengths reach a batch."""
        if self.split or self.too_long == "raise":
            return lengths
        return np.where(lengths > self.length, self.length * (self.too_long == "cut"), lengths)

    async def plans(self, pool: Pool) -> AsyncGenerator[Plan, None]:
        for plan in await pool.run(self._plan, pool, await pool.lengths(*self.by)):
            yield plan

    def _plan(self, pool: Pool, lengths: Indices) -> list[Plan]:
        sizes = lengths - pool.offsets
        usable = sizes > 0
        if not self.split and (too_long := sizes > self.length).any():
            if self.too_long == "raise":
                row = int(np.argmax(too_long))
                document = "" if self.eos is None else "a document of "
                raise FieldError(
                    f"field {self.by[0]!r} of {pool.describe(row)} has {document}{lengths[row]} steps, more than "
                    f"length={self.length}; give too_long='cut' or 'drop', or split=True"
                )
            usable &= ~too_long | (self.too_long == "cut")
            sizes = np.minimum(sizes, self.length)
        rows = pool.latest_last(np.flatnonzero(usable), sizes[usable], self.length * self.batch_size)
        dropped = Plan(np.flatnonzero(~usable), drop=True)
        if not len(rows):
            return [dropped]
        spare = None if self.max_segments is None else self.max_segments - self.batch_size
        grid, padded = Grid(self.length, self.batch_size, spare), aligned(sizes[rows], self.align)
        if self.split:
            slices = np.zeros(len(pool), bool)
            if sliced := pool.facts.sliced_sources:
                slices = np.isin(pool.origins(SOURCE), sliced) & (lengths == self.length) & (pool.offsets == 0)
            segments = grid.cut_stream(padded, slices[rows])
        else:
            segments = grid.fit_whole(padded)
        rows = rows[segments.samples]
        starts, filled = pool.offsets[rows] + segments.starts, np.minimum(segments.sizes, sizes[rows] - segments.starts)
        return [*self._batches(pool, grid, pool.offsets + sizes, rows, starts, filled, segments.slots), dropped]

    def _batches(
        self, pool: Pool, grid: Grid, whole: Indices, rows: Indices, starts: Indices, lengths: Indices, slots: Indices
    ) -> list[Plan]:
        """Cuts the segments into plans. `whole` has the element at which each row of the pool is finished."""
        shape = self.batch_size, self.length
        packing = partial(Packing, self.by, shape, align=self.align, max_segments=self.max_segments)
        stops = slots + aligned(lengths, self.align)
        area, end = self.length * self.batch_size, int(stops[-1])
        # The last packed row may have room for later samples, so its batch waits unless it is exactly full.
        count = -(-end // area) if pool.last else end // area
        bounds = np.searchsorted(slots, np.arange(count + 1) * area).tolist()
        plans = []
        for index in range(count):
            part, last = slice(bounds[index], bounds[index + 1]), bounds[index + 1] - 1
            reached = int(starts[last] + lengths[last])
            unfinished = reached if reached < whole[rows[last]] else 0
            plans.append(Plan(rows[part], packing=packing(starts[part], lengths[part], slots[part] % area, unfinished)))
        missing = -end % area // self.length
        if pool.last and self.last_batch == "drop" and (missing or (self.split and end % area)):
            plans[-1].drop = True
        elif pool.last and self.last_batch == "fill" and missing:
            own = np.arange(bounds[-2], bounds[-1])
            extra, extra_slots = _repeated_lines(grid, slots, stops, own, missing)
            both = np.concatenate([own, extra])
            filled = packing(starts[both], lengths[both], np.concatenate([slots[own] % area, extra_slots]))
            plans[-1] = Plan(rows[both], repeated=int((starts[extra] == 0).sum()), packing=filled)
        return plans


def _repeated_lines(grid: Grid, slots: Indices, stops: Indices, own: Indices, missing: int) -> tuple[Indices, Indices]:
    """The segments of the first packed rows, with their slots in the last rows of the batch that has those of `own`."""
    firsts = np.flatnonzero(slots % grid.length == 0)
    again = np.arange(missing) % len(firsts)
    counts = np.diff(firsts, append=len(slots))[again]
    extra = ranges(firsts[again], counts)
    lines = np.repeat(np.arange(grid.batch_size - missing, grid.batch_size), counts)
    if grid.spare is not None:
        short = stops % grid.length != 0
        fits = np.cumsum(short[extra]) <= grid.spare - short[own].sum()
        extra, lines = extra[fits], lines[fits]
    return extra, lines * grid.length + slots[extra] % grid.length
