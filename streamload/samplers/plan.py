"""What a sampler says: which rows of a pool make a batch."""

import copy
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import accumulate, pairwise, repeat, starmap
from typing import Any, NamedTuple, Self

import numpy as np

from streamload.data.block import Key
from streamload.data.columns import Array, Indices, Ragged, ranges
from streamload.kernels.spans import concatenated

SEGMENT_FIELDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
"""The fields by which a packed batch tells attention kernels of its segments."""


def aligned(lengths: Indices, align: int) -> Indices:
    """The lengths, rounded up to a multiple of `align`."""
    return lengths if align == 1 else -(-lengths // align) * align


@dataclass(slots=True)
class Packing:
    """Makes a plan's batch a packed one, like those of `PackSampler`. Each row of the plan gives one segment.

    Args:
        fields: The fields to pack, which are equally long in each sample.
        shape: The rows of the batch, and the length of each.
        starts: For each segment, the element of its sample at which it begins.
        lengths: For each segment, how many elements it has.
        slots: For each segment, where it begins in the batch's rows laid end to end. They must rise.
        unfinished: If not 0, the last segment's sample goes on from this element. Unless a later plan has that
            sample, it waits for the next pool.
        align: Each segment is followed by padding up to a multiple of this, which counts as part of it.
        max_segments: If set, `cu_seq_lens_q` and `cu_seq_lens_k` are filled up to so many segments with empty ones.
        members: If the fields are lists of sequences: for each segment, which of its sample's it is. A sample's
            segments must follow each other, from its first.
        segment_ids: Add the field `segment_ids`.
    """

    fields: Sequence[Key]
    shape: tuple[int, int]
    starts: Indices
    lengths: Indices
    slots: Indices
    unfinished: int = 0
    _: KW_ONLY
    align: int = 1
    max_segments: int | None = None
    members: Indices | None = None
    segment_ids: bool = False
    _is_whole: bool = field(default=False, init=False, repr=False)
    """Each segment begins its sample. Knowing that spares each job several calls, and so waits for the GIL."""

    _samples_before: Indices | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        self.fields = [self.fields] if isinstance(self.fields, str | int) else self.fields
        self.starts, self.lengths, self.slots = map(np.array, (self.starts, self.lengths, self.slots))
        self.members = None if self.members is None else np.array(self.members)
        self._is_whole = self.members is None and not self.starts.any()

    @property
    def begins(self) -> Array:
        """Whether each segment is its sample's first."""
        return (self.starts if self.members is None else self.members) == 0  # type: ignore[no-any-return]

    @property
    def samples_before(self) -> Indices:
        """How many samples begin before each segment, and in all. It is worked out once for a pool's jobs."""
        if self._samples_before is None:
            self._samples_before = np.append(0, self.begins.cumsum())
        return self._samples_before

    @property
    def form(self) -> tuple[Any, ...]:
        """What the packings of one pool must have in common."""
        return *self.fields, *self.shape, self.align, self.max_segments, self.segment_ids, self.members is None

    def take(self, segments: Indices | slice) -> Self:
        """A copy with these of its segments."""
        own = copy.copy(self)
        own._samples_before = None
        own.starts, own.lengths, own.slots = self.starts[segments], self.lengths[segments], self.slots[segments]
        own.members = None if self.members is None else self.members[segments]
        return own


def joined(packings: Sequence[Packing]) -> Packing:
    """One with the segments of all, which have the same form."""
    if len(packings) == 1:
        return packings[0]
    names = ["starts", "lengths", "slots", *["members"] * (packings[0].members is not None)]
    arrays: Any = {name: np.concatenate([getattr(each, name) for each in packings]) for name in names}
    return replace(packings[0], **arrays)


@dataclass(slots=True)
class Plan:
    """One batch. Rows of the pool that are in no plan wait for the next pool.

    Args:
        rows: Positions in the pool.
        size: The batch's longest length. If every plan has one, the loader chooses their order, so that ranks take
            similar sizes at each step.
        repeated: How many of the rows are repeats, for `stats()`.
        drop: Give no batch, and count the rows as dropped.
        packing: A `Packing`, to lay the rows end to end in place of padding each.
    """

    rows: Indices | Sequence[int]
    _: KW_ONLY
    size: float | None = None
    repeated: int = 0
    drop: bool = False
    packing: Packing | None = None


class Plans(NamedTuple):
    """Many plans. The built-in samplers spare the loader an object for each."""

    rows: Indices
    """A line for each plan, or with `counts` those of all plans in turn."""
    sizes: list[Any] | None = None
    counts: Indices | None = None
    packing: Packing | None = None
    """The segments of all the plans."""
    unfinished: Indices | None = None
    """With a packing: each plan's `Packing.unfinished`."""

    def each(self) -> Iterator[Plan]:
        if self.counts is None:
            yield from (
                Plan(rows, size=size) for rows, size in zip(self.rows, self.sizes or repeat(None), strict=False)
            )
            return
        assert self.packing and self.unfinished is not None
        bounds = pairwise(accumulate(self.counts.tolist(), initial=0))
        for own, left in zip(starmap(slice, bounds), self.unfinished.tolist(), strict=True):
            yield Plan(self.rows[own], packing=replace(self.packing.take(own), unfinished=left))


async def one_by_one(plans: AsyncGenerator[Plan | Plans, None]) -> AsyncGenerator[Plan, None]:
    async with aclosing(plans):
        async for found in plans:
            for plan in [found] if isinstance(found, Plan) else found.each():
                yield plan


@dataclass(slots=True)
class PlanTable:
    """The plans of a pool that give batches, as arrays.

    A pool has thousands of plans. As objects that live as long as it does, they would make Python's garbage collector
    stop every thread several times an epoch.
    """

    rows: Indices
    """The rows of all plans. Plan `i` has `counts[i]` of them, from `starts[i]` on."""
    starts: Indices
    counts: Indices
    sizes: list[float | None]
    repeated: list[int]
    packing: Packing | None = None
    """It has a segment for each of `rows`."""

    @classmethod
    def empty(cls) -> Self:
        nothing = np.zeros(0, np.int64)
        return cls(nothing, nothing, nothing, [], [])

    @classmethod
    def one_batch(cls, rows: Indices, packing: Packing | None = None) -> Self:
        return cls(rows, np.array([0]), np.array([len(rows)]), [None], [0], packing)

    def __len__(self) -> int:
        return len(self.counts)

    def __add__(self, other: Self) -> Self:
        if not (len(self) and len(other)):
            return self if len(self) else other
        return type(self)(
            np.append(self.rows, other.rows),
            np.append(self.starts, other.starts + len(self.rows)),
            np.append(self.counts, other.counts),
            self.sizes + other.sizes,
            self.repeated + other.repeated,
            self.packing and other.packing and joined([self.packing, other.packing]),
        )

    def select(self, numbers: Sequence[int]) -> Self:
        """These plans, in this order."""
        numbers = list(numbers)
        sizes, repeated = list(map(self.sizes.__getitem__, numbers)), list(map(self.repeated.__getitem__, numbers))
        return type(self)(self.rows, self.starts[numbers], self.counts[numbers], sizes, repeated, self.packing)

    def stretch(self, numbers: range) -> Self:
        """These consecutive plans."""
        own = slice(numbers.start, numbers.stop)
        return type(self)(
            self.rows, self.starts[own], self.counts[own], self.sizes[own], self.repeated[own], self.packing
        )

    def units(self) -> Indices:
        """Into how many plans each could be cut: one for each row, but a group's segments stay together."""
        return self.samples() if self.packing and self.packing.members is not None else self.counts

    def cut_into(self, count: int) -> Self:
        """At least so many plans for the same rows. The last ones are cut first, and all as evenly as can be."""
        pieces, units = np.ones(len(self), np.int64), self.units()
        while (missing := count - int(pieces.sum())) > 0:
            pieces[np.flatnonzero(pieces < units)[-missing:]] += 1
        numbers = np.repeat(np.arange(len(self)), pieces)
        table, turns = self.select(numbers.tolist()), ranges(np.zeros_like(pieces), pieces)
        lows, highs = (-(-units[numbers] * each // pieces[numbers]) for each in (turns, turns + 1))
        if self.packing and self.packing.members is not None:
            groups = np.flatnonzero(np.append(self.packing.begins, True))
            lows, highs = (groups[groups.searchsorted(table.starts) + each] - table.starts for each in (lows, highs))
        return replace(table, starts=table.starts + lows, counts=highs - lows).closed_up()

    def closed_up(self) -> Self:
        """The same plans without gaps, where some segments of their packed batches are gone."""
        if not (packing := self.segments()):
            return self
        length, padded = packing.shape[1], aligned(packing.lengths, packing.align)
        firsts, before = self.counts.cumsum() - self.counts, padded.cumsum() - padded
        is_new_line = np.diff(packing.slots // length, prepend=-1) != 0
        is_new_line[firsts] = True
        lines = is_new_line.cumsum() - 1
        packing.slots = (lines - lines[firsts].repeat(self.counts)) * length + before - before[is_new_line][lines]
        return replace(self, rows=self.all_rows(), starts=firsts, packing=packing)

    def _places(self) -> slice | None:
        """The stretch of `rows` that these plans have, if they follow each other there."""
        stops = self.starts + self.counts
        return slice(self.starts[0], stops[-1]) if len(self) and (stops[:-1] == self.starts[1:]).all() else None

    def all_rows(self) -> Indices:
        """The rows of each plan in turn."""
        if places := self._places():
            return self.rows[places]
        return concatenated(Ragged.from_spans(self.rows, self.starts, self.counts), self.rows.dtype)

    def segments(self) -> Packing | None:
        """Those of `all_rows`, if the plans are packed."""
        return self.packing.take(self._places() or ranges(self.starts, self.counts)) if self.packing else None

    def rows_of(self, number: int) -> Indices:
        return self.rows[self.starts[number] :][: self.counts[number]]

    def samples(self) -> Indices:
        """How many samples each plan has. One that is split over several batches counts where it begins."""
        if not self.packing or self.packing._is_whole:
            return self.counts
        before = self.packing.samples_before
        return before[self.starts + self.counts] - before[self.starts]  # type: ignore[no-any-return]
