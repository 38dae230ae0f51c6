"""Ranges of a shard's rows: the unit in which data is shuffled, shared among ranks, read and saved.

A range is in the shard's own positions, so it means the same whatever the size of a block:

- rows, where the shard is opened by an index or its rows are counted ahead, and for streams that tell no offsets;
- the offset of a row's first byte in the decompressed content, for other files of lines and tar files;
- tokens, for a flat file that is one sequence;
- places in the epoch's order of indices, for a wrapped sequence;
- items, for an iterable.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from streamload.data.columns import Array, Indices

END = 1 << 62
"""The stop of a shard's last range, so that a wrong estimate of its length can cost balance, but never a row."""


class Range(NamedTuple):
    """The rows of a shard from `start` up to `stop`. With a `period`, only those in its stripes."""

    shard: int
    lap: int = 0
    """How often a mix has started the source again."""
    start: int = 0
    stop: int = END
    size: int = 0
    """About its stored bytes, or a sequence's items. It guides shares, pools and progress, and is 0 if unknown."""
    period: int = 0
    low: int = 0
    high: int = 0
    """A position is in the stripes if, divided by `period`, it leaves at least `low` and less than `high`."""

    def holds(self, positions: Indices) -> Array:
        """Whether each position is in the range."""
        inside: Array = (positions >= self.start) & (positions < self.stop)
        if self.period:
            inside &= (positions % self.period >= self.low) & (positions % self.period < self.high)
        return inside

    def first_from(self, position: int) -> int:
        """The first position from this one on that the range holds. If there is none, it is `stop` or more."""
        position = max(position, self.start)
        if self.period and not self.low <= position % self.period < self.high:
            position += (self.low - position) % self.period
        return position

    def split(self, at: int, size: float) -> tuple[Self, Self | None]:
        """What lies before a position, which has about so much of the size, and the rest if there is any."""
        if self.first_from(at) >= self.stop:
            return self, None
        shard, lap, start, stop, whole, *stripes = self
        size, kind = min(whole, int(size)), type(self)
        return kind(shard, lap, start, at, size, *stripes), kind(shard, lap, at, stop, whole - size, *stripes)

    def between(self, low: float, high: float, length: int, grain: int = 1) -> Self:
        """The part between two shares of it, in a shard of this length. It is cut at multiples of `grain`."""
        size = int(self.size * (high - low))
        if self.period:
            first, last = (self.low + round((self.high - self.low) * share) for share in (low, high))
            return self._replace(size=size, low=first, high=last, stop=self.stop if first < last else self.start)

        def border(share: float) -> int:
            at = round((self.start + (min(self.stop, length) - self.start) * share) / grain) * grain
            return self.start if share <= 0 else self.stop if share >= 1 else min(max(at, self.start), self.stop)

        return self._replace(start=border(low), stop=border(high), size=size)


# The columns of a table of ranges.
SHARD, LAP, START, STOP, SIZE, PERIOD, LOW, HIGH = range(len(Range._fields))


def as_table(ranges: Iterable[Range]) -> Indices:
    """An array with a line for each range, since a source may have a million."""
    return np.array(list(ranges), np.int64).reshape(-1, len(Range._fields))


def as_ranges(table: Indices) -> list[Range]:
    return list(map(Range._make, table.tolist()))


def rows_in(table: Indices, rows: Indices) -> Indices | None:
    """The rows of each range, given those of each shard. It is None if some have stripes."""
    if table[:, PERIOD].any():
        return None
    counts: Indices = np.maximum(0, np.minimum(table[:, STOP], rows[table[:, SHARD]]) - table[:, START])
    return counts


class Order(NamedTuple):
    """What one epoch of a source is ordered by. A sequence's positions depend on it, so it lasts to the epoch's end."""

    epoch: int
    seed: int
    source: int
    """The source's number when the epoch began."""
    permuted: bool
    """The places of a sequence without `order=` are a permutation of its indices."""
    joins_shards: bool = True
    """Windows follow a sequence from one of a `Writer`'s shards into the next. Older states' epochs do not."""

    def rng(self, *key: int) -> np.random.Generator:
        """A lap's permutation is `rng(lap).permutation(count)`. That is part of the format of a state."""
        return np.random.default_rng([self.seed, self.source, self.epoch, *key])


class Snapshot(NamedTuple):
    """What a wrapped iterable's own `state_dict` gave before an item. It spares reading from the start."""

    lap: int
    position: int
    """At position 0, the state is the last one of the iteration before."""
    state: str


# The columns of `HalfUsed.keys`.
STORED, PART, OFFSET = range(3)
ANY_PART = -1
"""As a key's part, it stands for all the samples that the stored row gives."""
UNCHECKED = -1
"""As `HalfUsed.regrouped`, it agrees with whatever a batched map makes of the block."""


class HalfUsed(NamedTuple):
    """A block that was read, with those of its samples that are left. It is read whole again, as one block."""

    range: Range
    keys: Indices
    """A line for each sample.

    STORED counts the range's stored rows from 0, before any filter. A window over rows goes by the row that it begins
    in, or with offsets by its own row. PART is that of the sample's origin, which tells apart the samples of one
    stored row. OFFSET is how many of its elements are packed already.

    Where a flat file is packed in slices, STORED is a slice's first token within the range, and PART its length.
    """
    regrouped: int = 0
    """If a batched map has changed the number of rows: a hash of what it took and gave. STORED is 0 then."""
