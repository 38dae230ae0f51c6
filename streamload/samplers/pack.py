"""Rows of a fixed length, each filled with several samples."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from streamload import arguments
from streamload.data import measure
from streamload.data.block import SOURCE, Block, Describe, Key
from streamload.data.columns import Array, Indices, Ragged, ranges
from streamload.errors import FieldError
from streamload.recipe import Recipe
from streamload.samplers.batch import LastBatch, check_last_batch
from streamload.samplers.placing import Grid, Segments, TooLargeError
from streamload.samplers.plan import SEGMENT_FIELDS, Packing, Plan, Plans, aligned, one_by_one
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
        keep: Other fields to carry, with a value for each segment that is not padding. They may be made by `decode` or
            late maps. Each is one flat list, unless `collate` gives it a rule such as `Cat`.
        groups: Each field of `by` is a list of sequences, such as a DPO pair. Each is a segment, and those of one
            sample follow each other in one batch. `too_long` applies to each, and `"drop"` drops the whole group.
        segment_ids: Add `segment_ids`, which count 1, 2, 3 along each row and are 0 on all padding.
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
        groups: bool = False,
        segment_ids: bool = False,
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
        self.groups, self.segment_ids = arguments.flag("groups", groups), arguments.flag("segment_ids", segment_ids)
        if groups and (split or eos is not None):
            raise ValueError("groups=True keeps each sequence of a sample whole, so it allows neither split nor eos")
        if segment_ids and "segment_ids" in (*self.by, *self.keep):
            raise ValueError("segment_ids=True makes the field 'segment_ids' itself; rename the samples' own")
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
        return 1 if self.split or self.groups else self.batch_size

    def needs(self) -> Needs:
        measures = self.by if plans_like(self, PackSampler) else None
        return Needs(measures=measures, packs=self.by, keeps=self.keep, splits_at=self.length if self.split else None)

    def packed_lengths(self, block: Block, by: Key, describe: Describe) -> Array:
        """How many elements of each row reach a batch."""
        if self.groups:
            groups = measure.group_lengths(block, [by], describe)
            is_dropped = (self.too_long == "drop") & (groups.sums(groups.chunks[0] > self.length) > 0)
            return np.where(is_dropped, 0, groups.sums(np.minimum(groups.chunks[0], self.length)))
        lengths = measure.lengths(block, by, describe)
        if self.split or self.too_long == "raise":
            return lengths
        return np.where(lengths > self.length, self.length * (self.too_long == "cut"), lengths)

    def plans(self, pool: Pool) -> AsyncGenerator[Plan, None]:
        return one_by_one(self._plans(pool))

    def _in_bulk(self, pool: Pool) -> AsyncGenerator[Plan | Plans, None]:
        return self._plans(pool) if plans_like(self, PackSampler) else self.plans(pool)

    async def _plans(self, pool: Pool) -> AsyncGenerator[Plan | Plans, None]:
        if self.groups:
            plans = await pool.run(self._plan_groups, pool, await pool._group_lengths(self.by))
        else:
            plans = await pool.run(self._plan, pool, await pool.lengths(*self.by))
        for plan in plans:
            yield plan

    def _grid(self, lines: int) -> Grid:
        return Grid(self.length, lines, None if self.max_segments is None else self.max_segments - self.batch_size)

    def _usable(self, pool: Pool, sizes: Indices, longest: Indices) -> tuple[Indices, Plan]:
        """The rows to pack, in their order, and the plan that drops the others. A row's `longest` must fit a line."""
        usable = sizes > 0
        if not self.split and (too_long := longest > self.length).any():
            if self.too_long == "raise":
                row = int(np.argmax(too_long))
                kind = "a sequence of " if self.groups else "" if self.eos is None else "a document of "
                others = "" if self.groups else ", or split=True" + ", or eos= to cut it into documents" * (not kind)
                raise FieldError(
                    f"field {self.by[0]!r} of {pool.describe(row)} has {kind}{longest[row]} steps, more than "
                    f"length={self.length}; give too_long='cut' or 'drop'{others}"
                )
            usable &= ~too_long | (self.too_long == "cut")
        rows = pool.latest_last(np.flatnonzero(usable), sizes[usable], self.length * self.batch_size)
        return rows, Plan(np.flatnonzero(~usable), drop=True)

    def _plan(self, pool: Pool, lengths: Indices) -> list[Plan | Plans]:
        left = lengths - pool.offsets
        sizes = left if self.split else np.minimum(left, self.length)
        rows, dropped = self._usable(pool, sizes, left)
        if not len(rows):
            return [dropped]
        grid, padded = self._grid(self.batch_size), aligned(sizes[rows], self.align)
        if self.split:
            slices = np.zeros(len(pool), bool)
            if sliced := pool.facts.sliced_sources:
                slices = np.isin(pool.origins(SOURCE), sliced) & (lengths == self.length) & (pool.offsets == 0)
            segments = grid.cut_stream(padded, slices[rows])
        else:
            segments = grid.fit_whole(padded)
        rows = rows[segments.samples]
        ends = (offsets := pool.offsets[rows]) + sizes[rows]
        starts = offsets + segments.starts
        placed = Segments(rows, starts, np.minimum(segments.sizes, ends - starts), segments.slots)
        return [*self._batches(pool, placed, ends, None), dropped]

    def _plan_groups(self, pool: Pool, groups: Ragged) -> list[Plan | Plans]:
        (lengths,), owners = groups.chunks, np.repeat(np.arange(len(pool)), groups.lengths)
        own, longest = lengths[ranges(groups.starts, groups.lengths)], np.zeros(len(pool), np.int64)
        if not own.all():  # It would have no segment, and the others would be taken for their neighbours.
            raise FieldError(f"field {self.by[0]!r} of {pool.describe(owners[own.argmin()])} has an empty sequence")
        np.maximum.at(longest, owners, own)
        rows, dropped = self._usable(pool, groups.sums(lengths := np.minimum(lengths, self.length)), longest)
        if not len(rows):
            return [dropped]
        padded = groups.with_chunks([aligned(lengths, self.align)])
        try:
            order, slots = self._grid(self.batch_size).fit_groups(padded.take(rows))
        except TooLargeError as error:
            row = rows[error.group]
            limit = "" if self.max_segments is None else f" and max_segments={self.max_segments}"
            raise FieldError(
                f"the group of {pool.describe(row)} has sequences of {padded.views()[row].tolist()} steps, which can "
                f"never fit one batch in this order, with batch_size={self.batch_size}, length={self.length}{limit}; "
                "make the batches larger, or filter such groups out"
            ) from None
        counts = groups.lengths[rows := rows[order]]
        members, sizes = ranges(0 * counts, counts), lengths[ranges(groups.starts[rows], counts)]
        return [*self._batches(pool, Segments(rows.repeat(counts), 0 * sizes, sizes, slots), sizes, members), dropped]

    def _batches(self, pool: Pool, placed: Segments, ends: Indices, members: Indices | None) -> list[Plan | Plans]:
        """Cuts the segments into plans. `ends` has the element at which the sequence of each is finished."""
        (rows, starts, lengths, slots), area = placed, self.length * self.batch_size
        options: Any = {"align": self.align, "max_segments": self.max_segments, "segment_ids": self.segment_ids}
        packing = Packing(self.by, (self.batch_size, self.length), starts, lengths, slots, members=members, **options)
        end = int(slots[-1] + aligned(lengths[-1], self.align))
        missing = -end % area // self.length * pool.last
        drops = self.last_batch == "drop" and bool(missing or (pool.last and self.split and end % area))
        fills = self.last_batch == "fill" and bool(missing)
        # The last packed row may have room for later samples, so its batch waits unless it is exactly full.
        count = -(-end // area) if pool.last and not (drops or fills) else end // area
        bounds = np.searchsorted(slots, (borders := np.arange(count + 1) * area))
        counts, lasts, own = np.diff(bounds), bounds[1:] - 1, np.arange(bounds[-1], len(rows))
        packing.slots -= np.repeat(borders, [*counts.tolist(), len(own)])
        unfinished = np.where((reached := starts[lasts] + lengths[lasts]) < ends[lasts], reached, 0)
        full = Plans(rows[: bounds[-1]], None, counts, packing.take(slice(bounds[-1])), unfinished)
        if not fills:
            return [full, Plan(np.unique(rows[own]), drop=True)] if drops else [full]
        grid, padded = self._grid(missing), aligned(lengths, self.align)
        if grid.spare is not None:
            grid = replace(grid, spare=grid.spare - int(np.count_nonzero((slots[own] + padded[own]) % self.length)))
        extra, extra_slots = _repeated_lines(grid, slots, padded, members)
        last = packing.take(both := np.concatenate([own, extra]))
        last.slots[len(own) :] = area - missing * self.length + extra_slots
        return [full, Plan(rows[both], repeated=int(packing.begins[extra].sum()), packing=last)]


def _repeated_lines(grid: Grid, slots: Indices, sizes: Indices, members: Indices | None) -> tuple[Indices, Indices]:
    """The segments of the first packed rows, as many as a grid's batch takes, with their slots in it."""
    firsts = np.flatnonzero(slots % grid.length == 0)
    again = np.arange(grid.batch_size) % len(firsts)
    counts = np.diff(firsts, append=len(slots))[again]
    extra, lines = ranges(firsts[again], counts), np.repeat(np.arange(grid.batch_size), counts)
    count = len(extra)
    if grid.spare is not None:
        count = int((np.cumsum((slots[extra] + sizes[extra]) % grid.length != 0) <= grid.spare).sum())
    while count and members is not None and members[(extra[count - 1] + 1) % len(members)]:  # A group would be cut.
        count -= 1
    return extra[:count], (lines * grid.length + slots[extra] % grid.length)[:count]
