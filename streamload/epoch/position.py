"""Where a rank stands in an epoch, in terms that let its pools be made again.

Saved states hold these tuples by name and field order. Add fields at the end, with defaults.
"""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from streamload.data.columns import Array, Indices
from streamload.sources.source import Address, Cursor

_GOLDEN = (5**0.5 - 1) / 2
# The columns of `Waiting.table`.
BLOCK, PLACE, OFFSET, AGE = range(4)


def to_bits(numbers: Iterable[int] | Indices) -> int:
    """A set of small numbers as one integer."""
    members = np.asarray(numbers, np.int64)
    flags = np.zeros(members.max(initial=0) + 1, bool)
    flags[members] = True
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def from_bits(bits: int) -> Indices:
    packed = np.frombuffer(bits.to_bytes(bits.bit_length() // 8 + 1, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(packed, bitorder="little"))


def quantiles(phase: float, start: int, stop: int) -> Array:
    """A number from 0 to 1 for each of these steps. It is the same on all ranks, and spread evenly over any run."""
    return (phase + np.arange(start, stop) * _GOLDEN) % 1


class Head(NamedTuple):
    """Rows of a block that a mix has read but not used."""

    address: Address
    rows: int


class Track(NamedTuple):
    """A mix's place in one source."""

    weight: float
    cursor: Cursor
    heads: tuple[Head, ...] = ()
    served: int = 0


class MixCursor(NamedTuple):
    tracks: tuple[Track, ...]
    exhausted: bool = False


Place: TypeAlias = Cursor | MixCursor


class Waiting(NamedTuple):
    """Rows that one pool left to the next."""

    blocks: tuple[tuple[int, Address], ...] = ()
    """A source's number and an address in it."""
    table: Indices = np.empty((0, 4), np.int64)
    """For each row: its block among `blocks`, its place there, the steps already packed, the pools it has waited."""


class Recipe(NamedTuple):
    """Enough to make one pool and its plans again."""

    waiting: Waiting
    place: Place
    reads: int
    last: bool
    seed: tuple[int, ...]
    world: int
    layout: tuple[tuple[str, str], ...]
    draws: int | None


class Begun(NamedTuple):
    """A planned pool with batches that are this rank's to give."""

    recipe: Recipe
    plans: int
    todo: int
    """A bit for each plan."""
    phase: float | None
    """If set, the plans are sorted by size, and are given by the quantiles of this phase."""
    rest: int
    """How many rows it leaves for this rank's next pool."""
    borrowed: bool = False
    """Another rank's pool, repeated for lack of data."""

    def order(self, step: int) -> list[int]:
        """The plans in the order they are given from this step on. Any later step gives the same tail."""
        left: list[int] = from_bits(self.todo).tolist()
        if self.phase is None:
            return left
        places = quantiles(self.phase, step, step + len(left)) * np.arange(len(left), 0, -1)
        return list(map(left.pop, places.astype(np.int64).tolist()))


class Position(NamedTuple):
    epoch: int
    step: int
    """How many batches were given before the first of `begun`."""
    place: Place
    """What is unread after the begun pools."""
    begun: tuple[Begun, ...] = ()
    waiting: Waiting = Waiting()
    """Rows for the next new pool, beside those that the begun ones leave."""
    pools: int = 0
    reads: int = 0
    """How many pools were made, and how many reads they took."""
    deals: int = 0
    """How often the epoch was dealt anew, by a restore on other ranks or with other weights."""
    layout: tuple[tuple[str, str], ...] = ()
    draws: int | None = None
    """What is left of this rank's part of the sampler's `samples`."""
    end: int | None = None
    """The step at which all ranks end, if that is known ahead."""
    later: tuple["Position", ...] = ()
    """With `steps`, after a resize: this rank's share of later epochs that some ranks had begun."""

    @property
    def planned(self) -> int:
        """The step at which the first begun pool is used up."""
        return self.step + (self.begun[0].todo.bit_count() if self.begun else 0)

    def at(self, step: int) -> "Position":
        """With the batches before this step struck off."""
        if not self.begun:
            return self._replace(step=step)
        first, *others = self.begun
        first = first._replace(todo=to_bits(first.order(self.step)[step - self.step :]))
        return self._replace(step=step, begun=(first, *others))
