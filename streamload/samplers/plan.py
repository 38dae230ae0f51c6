"""What a sampler says: which rows of a pool make a batch."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import KW_ONLY, dataclass, replace
from itertools import repeat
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

    def __post_init__(self) -> None:
        self.fields = [self.fields] if isinstance(self.fields, str | int) else self.fields
        self.starts, self.lengths, self.slots = map(np.array, (self.starts, self.lengths, self.slots))
        self.members = None if self.members is None else np.array(self.members)

    @property
    def begins(self) -> Array:
        """Whether each segment is its sample's first."""
        return (self.starts if self.members is None else self.members) == 0  # type: ignore[no-any-return]

    def only(self, segments: Indices) -> Self:
        """Some of the segments, in a batch of the same shape. They close up within their rows, and so do the rows."""
        lengths, (_, firsts, lines) = (
            self.lengths[segments],
            np.unique(self.slots[segments] // self.shape[1], return_index=True, return_inverse=True),
        )
        before = (padded := aligned(lengths, self.align)).cumsum() - padded
        return replace(
            self,
            starts=self.starts[segments],
            lengths=lengths,
            slots=lines * self.shape[1] + before - before[firsts][lines],
            members=None if self.members is None else self.members[segments],
        )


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
    """Many plans with equally many rows. The built-in samplers spare the loader an object for each."""

    rows: Indices
    """A line for each plan."""
    sizes: list[Any] | None = None


async def one_by_one(plans: AsyncGenerator[Plan | Plans, None]) -> AsyncGenerator[Plan, None]:
    async with aclosing(plans):
        async for each in plans:
            if isinstance(each, Plan):
                yield each
            else:
                for rows, size in zip(each.rows, each.sizes or repeat(None), strict=False):
                    yield Plan(rows, size=size)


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
    packings: list[Packing | None]

    @classmethod
    def empty(cls) -> Self:
        nothing = np.zeros(0, np.int64)
        return cls(nothing, nothing, nothing, [], [], [])

    @classmethod
    def one_batch(cls, rows: Indices, packing: Packing | None = None) -> Self:
        return cls(rows, np.array([0]), np.array([len(rows)]), [None], [0], [packing])

    def __len__(self) -> int:
        return len(self.counts)

    def __add__(self, other: Self) -> Self:
        if not len(self):
            return other
        return type(self)(
            np.append(self.rows, other.rows),
            np.append(self.starts, other.starts + len(self.rows)),
            np.append(self.counts, other.counts),
            self.sizes + other.sizes,
            self.repeated + other.repeated,
            self.packings + other.packings,
        )

    def select(self, numbers: Sequence[int]) -> Self:
        """These plans, in this order."""
        numbers = list(numbers)
        details: Any = (list(map(each.__getitem__, numbers)) for each in (self.sizes, self.repeated, self.packings))
        return type(self)(self.rows, self.starts[numbers], self.counts[numbers], *details)

    def stretch(self, numbers: range) -> Self:
        """These consecutive plans."""
        own = slice(numbers.start, numbers.stop)
        return type(self)(
            self.rows, self.starts[own], self.counts[own], self.sizes[own], self.repeated[own], self.packings[own]
        )

    def units(self) -> Indices:
        """Into how many plans each could be cut: one for each row, but a group's segments stay together."""
        grouped = [each.begins.sum() for each in self.packings if each and each.members is not None]
        return np.array(grouped) if grouped else self.counts

    def cut_into(self, count: int) -> Self:
        """At least so many plans for the same rows. The last ones are cut first, and all as evenly as can be."""
        pieces, units = np.ones(len(self), np.int64), self.units()
        while (missing := count - int(pieces.sum())) > 0:
            pieces[np.flatnonzero(pieces < units)[-missing:]] += 1
        numbers = np.repeat(np.arange(len(self)), pieces)
        table, turns = self.select(numbers.tolist()), ranges(np.zeros_like(pieces), pieces)
        lows, highs = (-(-units[numbers] * each // pieces[numbers]) for each in (turns, turns + 1))
        for number, packing in enumerate(table.packings):
            if packing and packing.members is not None:
                lows[number], highs[number] = np.flatnonzero(np.append(packing.begins, True))[
                    [lows[number], highs[number]]
                ]
            table.packings[number] = packing and packing.only(np.arange(lows[number], highs[number]))
        return replace(table, starts=table.starts + lows, counts=highs - lows)

    def all_rows(self) -> Indices:
        """The rows of each plan in turn."""
        return concatenated(Ragged.from_spans(self.rows, self.starts, self.counts), self.rows.dtype)

    def rows_of(self, number: int) -> Indices:
        return self.rows[self.starts[number] :][: self.counts[number]]

    def samples(self) -> list[int]:
        """How many samples each plan has. One that is split over several batches counts where it begins."""
        counts: list[int] = self.counts.tolist()
        return [int(np.count_nonzero(each.begins)) for each in filter(None, self.packings)] or counts
