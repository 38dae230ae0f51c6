"""The remainder: what a rank has left of an epoch. It holds no values, and does not tell how it was reached."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from streamload.data.columns import Indices
from streamload.sources import ranges
from streamload.sources.marks import Marked
from streamload.sources.ranges import HalfUsed, Order, Range, Snapshot, as_ranges, as_table

Layout: TypeAlias = tuple[tuple[str, str], ...]
"""Pairs of a field and the type that it has had in the batches, which later batches must keep."""


class Lane(NamedTuple):
    """Ranges that are read one after another, side by side with other lanes."""

    ranges: tuple[Range, ...]
    size: int
    """What they had together when the lane was opened. The lane that has most of its size left is read next."""


class Share(NamedTuple):
    """What a rank has left of one source. It is read in this order: `half_used`, `lanes`, `queue`."""

    order: Order
    queue: Indices
    """A table of ranges."""
    lanes: tuple[Lane, ...] = ()
    half_used: tuple[HalfUsed, ...] = ()
    size: int = 0
    """About the size of the rank's whole first lap, for `Loader.progress`."""
    snapshot: Snapshot | None = None
    """It lies before all that is left."""

    # These are for a mix.
    weight: float = 1.0
    served: int = 0
    """The cost of the rows that the source has given under this weight, in 1,024ths of a sample or token."""
    next_lap: int = 1
    """The first lap of which the rank has not taken its share."""

    marks: tuple[Marked, ...] = ()
    """Of an iterable: a few of the items that were read, which it must give again after a restore."""
    is_paused: bool = False
    """It has had a weight in this epoch, and has none now."""
    repeats: float | None = None
    extra: int = 0
    """The cap on a mix's laps of the source, and the samples that the rank has taken beyond the whole ones."""

    @property
    def is_empty(self) -> bool:
        return not (self.half_used or self.lanes or len(self.queue))

    @property
    def has_first_lap(self) -> bool:
        return bool((self.everything()[:, ranges.LAP] == 0).any())

    @property
    def has_reached_its_cap(self) -> bool:
        return self.is_empty and self.next_lap >= (self.repeats or math.inf)

    def unread(self) -> Indices:
        """The table of the lanes' ranges and the queue's."""
        own = [each for lane in self.lanes for each in lane.ranges]
        return np.concatenate([as_table(own), self.queue]) if own else self.queue

    def everything(self) -> Indices:
        """The table of all its ranges, the half-used ones too."""
        own = [each.range for each in self.half_used]
        return np.concatenate([as_table(own), self.unread()]) if own else self.unread()

    def size_left(self, lap: int | None = None) -> int:
        table = self.everything()
        return int(table[:, ranges.SIZE].sum(where=True if lap is None else table[:, ranges.LAP] == lap))


class Waiting(NamedTuple):
    """The samples that the sampler has left to the next pool."""

    blocks: tuple[tuple[int, HalfUsed], ...] = ()
    """Each with the number of its source."""
    order: Indices = np.zeros(0, np.int64)
    """The order in which the sampler left the blocks' samples."""
    ages: Indices = np.zeros(0, np.int64)
    """For each of the blocks' samples, how many pools it has waited."""


class Remainder(NamedTuple):
    """All that a rank has left of an epoch."""

    epoch: int
    shares: tuple[Share, ...]
    """One for each source."""
    waiting: Waiting = Waiting()
    ended: bool = False
    """No more blocks are to be read, so only the waiting samples are left. A mix may end before its sources do."""
    draws: int | None = None
    """What is left of the rank's part of a sampler's draws, if their number is set."""
    step: int = 0
    """How many batches were delivered before."""
    pools: int = 0
    blocks: int = 0
    """How many pools and blocks were read before, which size and seed the next pool."""
    layout: Layout = ()
    end_step: int | None = None
    """The step at which all ranks end, if that is known ahead."""
    cut_to: int | None = None
    """The step up to which the batches of the last pool are cut smaller, once that is known."""
    later: tuple["Remainder", ...] = ()
    """With `steps=`, after a resize: the rank's share of later epochs that some of the former ranks had begun."""

    # These are for a mix with a schedule.
    earlier: int = 0
    """The steps of the passes before step 0. A schedule counts those too."""
    until: int | None = None
    """The schedule's step at which the shares' weights end."""
    step_bytes: float = 0.0
    """What a step has taken of the last pool's budget, so that the next pool can end near `until`."""

    @property
    def steps_to_other_weights(self) -> int | None:
        return None if self.until is None else max(0, self.until - self.earlier - self.step)

    def ranges_of(self, source: int) -> list[Range]:
        """All that is left of a source, with the blocks of its waiting samples."""
        waiting = [block.range for each, block in self.waiting.blocks if each == source]
        return [*waiting, *as_ranges(self.shares[source].everything())]

    def finished(self) -> "Remainder":
        """That of a rank that has had all of this epoch."""
        shares = tuple(each._replace(queue=as_table([]), lanes=(), half_used=(), snapshot=None) for each in self.shares)
        return Remainder(self.epoch, shares, ended=True, draws=self.draws and 0, pools=1, until=self.until)

    def epochs(self) -> Iterator["Remainder"]:
        """This remainder and the later ones, each by itself."""
        yield self._replace(later=())
        yield from self.later


def merged(blocks: Iterable[HalfUsed]) -> tuple[HalfUsed, ...]:
    """The same samples with each block named once, and each sample once, from its earliest piece."""
    by_range: dict[tuple[Range, int], list[HalfUsed]] = {}
    for block in blocks:
        if len(block.keys):
            by_range.setdefault((block.range._replace(size=0), block.regrouped), []).append(block)
    return tuple(first._replace(keys=_united([first, *others])) for first, *others in by_range.values())


def _united(blocks: list[HalfUsed]) -> Indices:
    keys = np.concatenate([block.keys for block in blocks])
    if (np.diff(keys[:, ranges.STORED]) > 0).all():
        return keys
    keys = keys[np.lexsort(keys.T[::-1])]
    return keys.compress(np.append(True, np.diff(keys[:, : ranges.OFFSET], axis=0).any(axis=1)), axis=0)
