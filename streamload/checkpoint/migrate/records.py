"""What a state of version 1 or 2 holds.

A coordinate is one integer made of a lap, a part (a number in the lap's order of shards or units, or an iterable's
block) and a fraction of that part's shard. A block's rows are spread evenly over its coordinates.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from streamload.data.columns import Indices
from streamload.engine.remainder import Layout

WHOLE = 1 << 52
"""The fraction at a shard's end."""
GOLDEN_RATIO = (5**0.5 - 1) / 2
# The columns of `Named.table`.
BLOCK, INDEX, PACKED, AGE = range(4)
LEFTOVER = -1
"""In a ledger, the plan of a row that waits for the next pool."""

Span: TypeAlias = tuple[int, int]


def coordinate(lap: int, part: int, fraction: int = 0) -> int:
    return (lap << 32 | part) * WHOLE + fraction


def locate(at: int) -> tuple[int, int, int]:
    """The lap, part and fraction."""
    return at >> 84, (at >> 52) % (1 << 32), at % WHOLE


def members(bits: int) -> Indices:
    """The numbers in a set that has a bit for each."""
    packed = np.frombuffer(bits.to_bytes(bits.bit_length() // 8 + 1, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(packed, bitorder="little"))


class Address(NamedTuple):
    """Where a block begins."""

    start: int
    snapshot: str | None = None
    """A wrapped iterable's own state before the block."""
    regrouped: str | None = None
    """A hash of the rows' origins, where transforms have made new rows of the stored ones."""


BlockRows: TypeAlias = tuple[tuple[Address, Indices], ...]


class Named(NamedTuple):
    """Rows without their values."""

    blocks: tuple[tuple[int, Address], ...] = ()
    """Each with the number of its source."""
    table: Indices = np.empty((0, 4), np.int64)
    """For each row: its block, its index there, its elements that are packed, and the pools that it has waited."""

    @classmethod
    def of(cls, source: int, address: Address, indices: Indices) -> "Named":
        table = np.zeros((len(indices), 4), np.int64)
        table[:, INDEX] = indices
        return cls(((source, address),), table)

    @classmethod
    def joined(cls, parts: Sequence["Named"]) -> "Named":
        numbers: dict[tuple[int, Address], int] = {}
        tables = [cls().table]
        for blocks, table in parts:
            own = np.array([numbers.setdefault(block, len(numbers)) for block in blocks], np.int64)
            tables.append(np.column_stack([own[table[:, BLOCK]], table[:, INDEX:]]))
        return cls(tuple(numbers), np.concatenate(tables))

    def take(self, rows: Indices) -> "Named":
        table = self.table[rows]
        used, table[:, BLOCK] = np.unique(table[:, BLOCK], return_inverse=True)
        return Named(tuple(self.blocks[number] for number in used), table)

    def by_block(self) -> Iterator[tuple[int, Address, Indices]]:
        """Each block's source and address, with the places of its rows in the table."""
        order = np.argsort(self.table[:, BLOCK], kind="stable")
        numbers, firsts = np.unique(self.table[order, BLOCK], return_index=True)
        for number, places in zip(numbers.tolist(), np.split(order, firsts[1:]), strict=False):
            source, address = self.blocks[number]
            yield source, address, places


class Cursor(NamedTuple):
    """What a rank has yet to read of one source."""

    rank: int
    world_size: int
    spans: tuple[Span, ...] = ()
    lanes: tuple[tuple[int, int, int], ...] = ()
    """For each part that is being read: where it goes on, ends and began."""
    most_lanes: int = 1
    end_together: bool = False
    next_lap: int = 1
    stripes: tuple[tuple[int, int, int], ...] = ()
    """Of an iterable: a lap, its next block and a stride."""
    snapshot: Address | None = None
    weight: float = 1.0
    served: int = 0
    pending: BlockRows = ()
    """In a mix: blocks before the cursor, with their rows that are not yet due."""
    returned: BlockRows = ()
    """The undelivered rows of pools that a restore has closed. They come first."""

    def unread(self) -> tuple[Span, ...]:
        return *((at, stop) for at, stop, _ in self.lanes), *self.spans

    def next_coordinates(self) -> list[int]:
        return [*(at for at, _ in self.unread()), *(coordinate(lap, block) for lap, block, _ in self.stripes)]


class Unread(NamedTuple):
    """A cursor for each source."""

    cursors: tuple[Cursor, ...]
    ended: bool
    """Nothing more comes but the returned rows."""

    @property
    def exhausted(self) -> bool:
        return self.ended and not any(cursor.returned for cursor in self.cursors)


class Ledger(NamedTuple):
    """An entry for each time that a plan has a row, or a piece of one."""

    rows: Named
    plans: Indices
    """Each entry's plan. In a summary, 1 for an undelivered entry and else 0."""
    summary_of: frozenset[int] | None = None
    """If it is a summary: the plans that were undelivered when it was made."""


class OpenPool(NamedTuple):
    """A pool of so many `reads` from `unread`, behind the rows that were `waiting`."""

    waiting: Named
    unread: Unread
    reads: int
    last: bool
    seed: tuple[int, ...]
    """The loader's seed, the epoch, the rank, `reshards`, the pool's number and 2."""
    world_size: int
    draws: int | None
    batches: int = 0
    undelivered: frozenset[int] = frozenset()
    phase: float | None = None
    """If set, it orders the plans, which are sorted by size."""
    leftover: int = 0
    """How many rows it leaves to this rank."""
    borrowed: bool = False
    leftover_rows: Named | None = None
    digest: str | None = None
    ledger: Ledger | None = None


class Place(NamedTuple):
    """Where a rank stands in an epoch."""

    epoch: int
    step: int
    """The step at which the first open pool's undelivered batches begin."""
    unread: Unread
    open_pools: tuple[OpenPool, ...] = ()
    waiting: Named = Named()
    reshards: int = 0
    layout: Layout = ()
    draws: int | None = None
    end_step: int | None = None
    later: tuple["Place", ...] = ()

    def at(self, step: int) -> "Place":
        """The place once the batches before a step are delivered."""
        if not self.open_pools:
            return self._replace(step=step)
        first, *others = self.open_pools
        left = sorted(first.undelivered)
        if first.phase is not None:
            shares = (first.phase + np.arange(self.step, self.step + len(left)) * GOLDEN_RATIO) % 1
            left = list(map(left.pop, (shares * np.arange(len(left), 0, -1)).astype(np.int64).tolist()))
        first = first._replace(undelivered=frozenset(left[step - self.step :]))
        return self._replace(step=step, open_pools=(first, *others))

    def landmarks(self, source: int) -> Iterator[Address]:
        """Each address in a source that the place names, and those at which its cursors go on."""
        for unread in (self.unread, *(pool.unread for pool in self.open_pools)):
            cursor = unread.cursors[source]
            yield from map(Address, cursor.next_coordinates())
            yield from filter(None, [cursor.snapshot, *(each for each, _ in (*cursor.pending, *cursor.returned))])
        for named in (self.waiting, *(pool.waiting for pool in self.open_pools)):
            yield from (address for number, address in named.blocks if number == source)


class Cut(NamedTuple):
    """What cut one epoch of a source into blocks, and ordered them."""

    seed: Sequence[int]
    shuffle: bool
    block_bytes: int
    block_rows: int
    transformed: bool
    slices: Sequence[int] | None
    document_ends: tuple[int, bool] | None
    row_windows: bool
    slices_as_rows: bool = False
    draws: int | None = None
    """How many indices were drawn ahead."""
    split_lines: bool = False
    scan_lines: bool = False
    intakes: Sequence[tuple[Sequence[int], Sequence[int] | None]] = ()
    """For each time that shards joined the epoch: their numbers or -1, and if known each one's count of units."""


class Stored(NamedTuple):
    """A whole checkpoint. The fields that `Checkpoint` has too mean the same."""

    epoch: int
    first_epoch: int
    step: int
    world_size: int
    in_step: bool
    resharded: bool
    taken: int
    ranks: Mapping[int, tuple[int, Place | None]]
    """Each known rank's step and place. Without a place, a step of 1 means that it has finished."""
    skip: int = 0
    carried: tuple[str | None, ...] = ()
    late_layout: Layout = ()
    rules: tuple[tuple[int, int], ...] = ((0, 1),)
    """Pairs of an epoch and the version of the order rules from there on."""
    cuts: Mapping[int, tuple[Cut, ...]] = {}

    def places(self) -> list[Place]:
        return [each for _, place in self.ranks.values() if place for each in (place, *place.later)]
