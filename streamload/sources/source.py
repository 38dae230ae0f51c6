"""What the pipeline asks of every kind of source.

Each row of an epoch has a coordinate on a line: `((lap << 32 | part) << 52) + fraction`. A part is a shard or a
stretch of one, a lap is one repeat of the source in a mix, and a block covers a range of fractions, over which the
rows that it has after its transforms are spread evenly. Ranks' shares and saved positions are ranges on that line.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from streamload.concurrency.context import Run
from streamload.data.block import Block

FRACTION_BITS, PART_BITS = 52, 32
ONE = 1 << FRACTION_BITS


def coordinate(lap: int, part: int, fraction: int = 0) -> int:
    return ((lap << PART_BITS | part) << FRACTION_BITS) + fraction


def locate(x: int) -> tuple[int, int, int]:
    """The lap, part and fraction of a coordinate."""
    return x >> FRACTION_BITS + PART_BITS, (x >> FRACTION_BITS) % (1 << PART_BITS), x % ONE


def rows_before(x: int, start: int, stop: int, rows: int) -> int:
    """How many of the rows spread over `start` to `stop` have their middle before `x`."""
    return min(rows, max(0, -((stop - start - 2 * rows * (x - start)) // (2 * (stop - start)))))


class Address(NamedTuple):
    """Enough to read one block again."""

    x: int
    mark: str | None = None
    """An iterable's own state before the block."""


class Cursor(NamedTuple):
    """What a rank has yet to read of one source."""

    rank: int
    world: int
    spans: tuple[tuple[int, int], ...] = ()
    """Ranges of the line that are not begun."""
    lanes: tuple[tuple[int, int, int], ...] = ()
    """The parts being read in turn: where each goes on, ends and began."""
    width: int = 1
    """How many lanes there may be."""
    even: bool = False
    """The lanes began together, and are read at speeds that let them end together."""
    lap: int = 1
    """The first lap that is not shared out yet."""
    stripes: tuple[tuple[int, int, int], ...] = ()
    """Of an iterable, whose length is unknown: a lap, a block, and the stride to the next blocks."""
    mark: tuple[int, str] | None = None
    """An iterable's own state, and the coordinate of the block that follows it."""

    @property
    def exhausted(self) -> bool:
        return not (self.spans or self.lanes or self.stripes)


@dataclass(slots=True)
class Loaded:
    block: Block
    skipped: list[str] = field(default_factory=list)
    grouped: bool = False
    """Rows with the same SHARD are one batch sampler's batch, and become one item after the transforms."""
    nbytes: int | None = None
    """Set once the block is prepared: its size before that, so that pools do not depend on the batches' dtype."""

    def prepared(self, prepare: Callable[[Block], Block]) -> "Loaded":
        return Loaded(prepare(self.block), self.skipped, nbytes=self.block.nbytes)


@dataclass(slots=True)
class Piece:
    """A block that is found but not yet decoded."""

    start: int
    stop: int
    load: Callable[[], Loaded]
    """Blocks."""
    fetch: Callable[[], Awaitable[Callable[[], Loaded]]] | None = None
    """Where the bytes are remote or the work is another process's: gets them, and gives a `load` that need not wait."""
    instant: bool = False
    """It is decoded and prepared already, so `load` needs no thread."""
    keep: tuple[int, int] | None = None
    """The range whose rows are this rank's, if not all."""
    weight: float = 0.0
    strand: Hashable = None
    """Pieces of one strand come in stored order, so that windows can run from one into the next."""
    first: bool = False
    final: bool = False
    """It begins, or ends, its shard."""
    mark: str | None = None
    memo: dict[int, Any] | None = None
    """Lives as long as the source holds the rows, for what the transforms need to repeat their work."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What a source must know of its loader and transforms. Its blocks and their order follow from these."""

    index: int
    """Its place in a mix."""
    seed: int
    shuffle: bool
    pool: int
    block_bytes: int
    block_rows: int
    """For sources whose rows have no size until they are made."""
    lanes: int
    transformed: bool
    sequential: bool
    """Windows run over consecutive rows."""
    slices: tuple[int, int] | None
    prepare: Callable[[Block], Block]
    """Types and casts a block's columns, after its transforms."""

    def rng(self, *key: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.index, *key])


class Supply(ABC):
    """A source as one loader reads it. It may remember what it learns, from pass to pass."""

    sharded = False
    """It holds this rank's rows alone."""
    own_numbers = False
    """Other ranks have other rows under the same numbers."""
    live = False
    once = False
    """Its rows cannot be had a second time, so a pass after `break` goes on where the last one stopped."""
    seeks = True
    remote = False
    premixed = False
    """Its order is random row by row, so pools need no shuffle."""
    costly = False
    """Making a row may be slow, so the first batch should not wait for a full pool."""
    numbered = False
    """Its rows come in the order of their numbers, with none left out."""
    processes = 0

    @abstractmethod
    def describe(self, shard: int, row: int) -> str: ...

    @abstractmethod
    async def start(self, run: Run, epoch: int, rank: int, world: int, lap: int = 0) -> Cursor:
        """A rank's share of a whole lap."""

    @abstractmethod
    async def deal(self, run: Run, epoch: int, cursors: Sequence[Cursor], world: int) -> list[Cursor]:
        """Shares out what all these cursors have left."""

    @abstractmethod
    def walk(self, run: Run, epoch: int, cursor: Cursor) -> AsyncGenerator[tuple[Piece, Cursor | None], None]:
        """Each piece with the cursor after it. A piece without one is only there for windows to see."""

    @abstractmethod
    def revisit(self, run: Run, epoch: int, address: Address) -> AsyncGenerator[Piece, None]:
        """The piece at an address, after any that windows need to see first."""

    def lead_ins(self, run: Run, epoch: int, piece: Piece) -> list[AsyncGenerator[Piece, None]]:
        """Ever longer runs of the pieces before this one. The last run begins with the shard."""
        return []

    def quick(self) -> bool:
        """Its rows need no parsing, and no more shards need opening."""
        return True

    def instant(self) -> bool:
        """Walking never waits, so several pieces can be gathered into one job."""
        return False

    async def left(self, run: Run, epoch: int, cursor: Cursor) -> float | None:
        """The weight of the pieces to come, if known."""
        return None

    async def rows(self, run: Run, epoch: int, cursor: Cursor, *, cheaply: bool) -> int | None:
        """The stored rows to come, if known. Unless `cheaply`, it may open many shards to find out."""
        return None

    def release(self, x: int) -> None:  # noqa: B027
        """No block before this coordinate will be asked for again."""

    def close(self) -> None:  # noqa: B027
        """Ends whatever outlives a pass."""


class Source(ABC):
    """The immutable description of where a data set's rows come from."""

    @abstractmethod
    def supply(self, settings: Settings) -> Supply: ...

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What a saved state must agree with. A value of None is unknown, and agrees with any."""
