"""Where a rank stands in an epoch, in terms that let its pools be made again.

A `Position` holds a `StreamCursor` for all that is unread, and an `OpenPool` for each pool that is read but not yet
delivered whole. None of them holds rows. `checkpoint/encoding.py` says how they are stored.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from streamload.data.columns import Array, Indices
from streamload.sources.cursor import Address, Cursor

if TYPE_CHECKING:
    from streamload.epoch.ledger import Ledger

_GOLDEN_RATIO = (5**0.5 - 1) / 2
# These are the columns of `WaitingRows.table`.
BLOCK, INDEX, PACKED, AGE = range(4)

Bits: TypeAlias = int
"""A set of small numbers, with one bit for each."""
BlockRows: TypeAlias = tuple[tuple[Address, Bits], ...]
"""Blocks of one source, each with the indices of some of its rows."""


def to_bits(numbers: Iterable[int] | Indices) -> Bits:
    members = np.asarray(numbers, np.int64)
    flags = np.zeros(members.max(initial=0) + 1, bool)
    flags[members] = True
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def from_bits(bits: Bits) -> Indices:
    packed = np.frombuffer(bits.to_bytes(bits.bit_length() // 8 + 1, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(packed, bitorder="little"))


def merged(blocks: Iterable[tuple[Address, Bits]]) -> BlockRows:
    """The same rows with each block named once, in the order of reading."""
    rows: dict[Address, Bits] = {}
    for address, bits in blocks:
        rows[address] = rows.get(address, 0) | bits
    return tuple(sorted(rows.items(), key=lambda block: block[0].start))


def shared_out(blocks: Iterable[tuple[Address, Bits]], world_size: int) -> list[BlockRows]:
    """Gives each rank an equal number of the rows, in as few blocks as can be."""
    blocks = merged(blocks)
    total, before = sum(bits.bit_count() for _, bits in blocks), 0
    shares: list[list[tuple[Address, Bits]]] = [[] for _ in range(world_size)]
    for address, bits in blocks:
        rows = from_bits(bits)
        owners = (before + np.arange(len(rows))) * world_size // total
        for rank in np.unique(owners).tolist():
            shares[rank].append((address, to_bits(rows[owners == rank])))
        before += len(rows)
    return [tuple(share) for share in shares]


def quantiles(phase: float, start: int, stop: int) -> Array:
    """A number from 0 to 1 for each of these steps. It is the same on all ranks, and spread evenly over any stretch."""
    return (phase + np.arange(start, stop) * _GOLDEN_RATIO) % 1


class MixProgress(NamedTuple):
    """What a mix knows of one of its sources, beside that source's cursor."""

    weight: float
    served: int = 0
    """The cost of all the rows that the source has given, in 1,024ths of a sample or token."""
    pending: BlockRows = ()
    """Blocks that lie before the cursor, with those of their rows that are still to come."""


class StreamCursor(NamedTuple):
    """What a rank has yet to read of a data set: a cursor for each source, and in a mix a share for each."""

    sources: tuple[Cursor, ...]
    ended: bool
    """Nothing more comes from the sources' cursors."""
    shares: tuple[MixProgress, ...] = ()
    returned: tuple[BlockRows, ...] = ()
    """If there are any, for each source: the undelivered rows of pools that a restore has closed. They come first."""

    @property
    def exhausted(self) -> bool:
        return self.ended and not any(self.returned)


class WaitingRows(NamedTuple):
    """The addresses of rows that one pool has left to the next."""

    blocks: tuple[tuple[int, Address], ...] = ()
    """Each has a source's number and an address in that source."""
    table: Indices = np.empty((0, 4), np.int64)
    """For each row: its block's number in `blocks`, its index there, its elements packed, and its pools waited."""

    def followed_by(self, other: "WaitingRows") -> "WaitingRows":
        shifted = other.table.copy()
        shifted[:, BLOCK] += len(self.blocks)
        return WaitingRows(self.blocks + other.blocks, np.concatenate([self.table, shifted]))

    def take(self, rows: Array) -> "WaitingRows":
        """Some of the rows, with no more blocks than those need."""
        table = self.table[rows]
        used, table[:, BLOCK] = np.unique(table[:, BLOCK], return_inverse=True)
        return WaitingRows(tuple(self.blocks[number] for number in used), table)

    def names(self) -> list[tuple[int, Address, int]]:
        """Each row's source, address and index. It makes Python objects, so it is for few rows."""
        return [(*self.blocks[block], index) for block, index in self.table[:, [BLOCK, INDEX]].tolist()]


class OpenPool(NamedTuple):
    """Enough to make a pool and its plans again, and which of its batches this rank has yet to deliver."""

    waiting: WaitingRows
    """The rows that it took over from earlier pools."""
    cursor: StreamCursor
    """Where its new rows begin."""
    reads: int
    last: bool
    seed: tuple[int, ...]
    world_size: int
    layout: tuple[tuple[str, str], ...]
    """The types that its fields had in earlier pools."""
    draws: int | None
    """Its part of `Sampler.samples`."""

    # The rest is known once it is planned.
    batches: int = 0
    undelivered: Bits = 0
    phase: float | None = None
    """If set, the plans are sorted by size, and are delivered by the `quantiles` of this phase."""
    leftover: int = 0
    """How many rows it leaves to this rank's next pool."""
    leftover_rows: WaitingRows | None = None
    """Their addresses, if the pool is costly to make again. It then need not be, once its batches are delivered."""
    borrowed: bool = False
    """It is another rank's pool, which this one repeats for lack of data."""
    digest: str | None = None
    """A hash of its rows and plans, which a replay must match. States of version 1 have none."""
    ledger: "Ledger | None" = None
    """Which rows are in which plan, for a restore that cannot make the pool again. A state may lack it."""

    @property
    def reshards(self) -> int:
        """`Position.reshards`, when the pool was read."""
        return self.seed[3]

    def delivery_order(self, step: int) -> list[int]:
        """The undelivered plans in the order that they come from this step on. A later step gives the same tail."""
        left: list[int] = from_bits(self.undelivered).tolist()
        if self.phase is None:
            return left
        picks = quantiles(self.phase, step, step + len(left)) * np.arange(len(left), 0, -1)
        return list(map(left.pop, picks.astype(np.int64).tolist()))


class Position(NamedTuple):
    """All that a rank has left of an epoch."""

    epoch: int
    step: int
    """How many batches were delivered before the first open pool's undelivered ones."""
    cursor: StreamCursor
    """What is unread after the open pools."""
    open_pools: tuple[OpenPool, ...] = ()
    """There is more than one only after resharding."""
    waiting: WaitingRows = WaitingRows()
    """Rows for the next new pool, beside those that the open ones leave."""
    pools_made: int = 0
    reads_made: int = 0
    reshards: int = 0
    """How often the epoch was shared out anew, by a restore on other ranks, or with other weights or arguments."""
    layout: tuple[tuple[str, str], ...] = ()
    """The types that the fields have had so far."""
    draws: int | None = None
    """What is left of this rank's part of `Sampler.samples`."""
    end_step: int | None = None
    """The step at which all ranks end, if that is known ahead."""
    later_epochs: tuple["Position", ...] = ()
    """With `steps=`, after resharding: this rank's share of later epochs that some old ranks had begun."""

    @property
    def planned_step(self) -> int:
        """The step at which the first open pool is used up."""
        return self.step + (self.open_pools[0].undelivered.bit_count() if self.open_pools else 0)

    @property
    def rows_before_cursor(self) -> int:
        """How many rows were read from the sources, and are yet to be planned."""
        returned = sum(rows.bit_count() for blocks in self.cursor.returned for _, rows in blocks)
        return returned + len(self.waiting.table) + sum(pool.leftover for pool in self.open_pools)

    def at(self, step: int) -> "Position":
        """This position once the batches before a step are delivered."""
        if not self.open_pools:
            return self._replace(step=step)
        first, *others = self.open_pools
        first = first._replace(undelivered=to_bits(first.delivery_order(self.step)[step - self.step :]))
        return self._replace(step=step, open_pools=(first, *others))
