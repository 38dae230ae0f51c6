"""How far a rank has read one source.

Every row of an epoch has a coordinate, which is one integer made of three:

- The lap counts how often a mix has started the source again. It is 0 everywhere else.
- The part is a number in the lap's order of parts. A part is a shard or a stretch of one. For a source of unknown
  length, each block is a part.
- The fraction runs from 0 to `WHOLE` across the part's shard.

A block covers a range of coordinates, and its rows are spread evenly over that range.
So ranks can share out ranges of coordinates without knowing how many rows a shard has, or how many a filter keeps.
"""

from typing import NamedTuple, TypeAlias

_FRACTION_BITS, _PART_BITS = 52, 32
WHOLE = 1 << _FRACTION_BITS
"""The fraction at a shard's end. Adding it to a coordinate moves that to the next part."""

Span: TypeAlias = tuple[int, int]
"""The coordinates from a start up to, but without, a stop."""


def coordinate(lap: int, part: int, fraction: int = 0) -> int:
    """Packs the three numbers into one, which sorts in the order of reading."""
    return ((lap << _PART_BITS | part) << _FRACTION_BITS) + fraction


def locate(at: int) -> tuple[int, int, int]:
    """The lap, part and fraction of a coordinate."""
    return at >> _FRACTION_BITS + _PART_BITS, (at >> _FRACTION_BITS) % (1 << _PART_BITS), at % WHOLE


def lap_of(at: int) -> int:
    return locate(at)[0]


def rows_before(at: int, start: int, stop: int, rows: int) -> int:
    """How many of the rows that are spread from `start` to `stop` have their middle before a coordinate."""
    return min(rows, max(0, -((stop - start - 2 * rows * (at - start)) // (2 * (stop - start)))))


class Address(NamedTuple):
    """Enough to read one block again."""

    start: int
    """The block's first coordinate."""
    snapshot: str | None = None
    """What a wrapped iterable's own `state_dict` gave just before the block, if it has one."""
    regrouped: str | None = None
    """Where windows or a batched map have made new rows of the stored ones: a hash of the new rows' origins."""

    @property
    def as_snapshot(self) -> "Address | None":
        """The address as a place at which a wrapped iterable can go on, if it is one."""
        return Address(self.start, self.snapshot) if self.snapshot else None


class Lane(NamedTuple):
    """A part that is being read in turn with others, as three coordinates."""

    at: int
    stop: int
    began: int


class Stripe(NamedTuple):
    """An endless series of blocks in one lap of a source of unknown size."""

    lap: int
    block: int
    """The number of its next block."""
    stride: int


class Cursor(NamedTuple):
    """What a rank has yet to read of one source."""

    rank: int
    world_size: int
    spans: tuple[Span, ...] = ()
    """The ranges that it has not begun."""
    next_lap: int = 1
    """The first lap that is not shared out among the ranks yet."""

    # These are for sources of known size.
    lanes: tuple[Lane, ...] = ()
    most_lanes: int = 1
    end_together: bool = False
    """The lanes began together, and the one that is furthest behind is read next. Otherwise they take turns."""

    # These are for sources of unknown size.
    stripes: tuple[Stripe, ...] = ()
    resume_at: Address | None = None
    """A block at which a wrapped iterable can go on without being read from its start."""

    @classmethod
    def of_block(cls, address: Address) -> "Cursor":
        """A cursor that has nothing to read but the block at an address."""
        return cls(0, 1, ((address.start, address.start + 1),), resume_at=address.as_snapshot)

    @property
    def exhausted(self) -> bool:
        return not (self.spans or self.lanes or self.stripes)

    def unread_spans(self) -> list[Span]:
        """What is left of the lanes, and then the spans that are not begun."""
        return [*((lane.at, lane.stop) for lane in self.lanes), *self.spans]

    def next_coordinates(self) -> list[int]:
        """Where each lane, span and stripe goes on."""
        return [*(start for start, _ in self.unread_spans()), *(coordinate(lap, at) for lap, at, _ in self.stripes)]
