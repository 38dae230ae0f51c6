"""The contract between the engine and every kind of source."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.columns import Array, Indices
from streamload.formats.reader import DocumentEnds
from streamload.sources.block_task import BlockTask, Load, LoadedBlock, joined
from streamload.sources.ranges import SIZE, HalfUsed, Order, Range, rows_in
from streamload.sources.shares import equal_share
from streamload.storage.file import Entry

_SAME_EPOCH = (
    "Every pass begins a new epoch, also one that only looks at a batch. Call loader.set_epoch(epoch) on all ranks "
    "before each pass, or look through a loader of its own, and load the same state on every rank"
)


class Access(IntEnum):
    """How freely a source's blocks can be reached. Each member is more limited than the one before."""

    RANDOM = 0
    """Any block can be read at any time, as in shards and sequences."""
    FROM_START = 1
    """To go back, it is iterated anew."""
    ONCE = 2
    """It cannot go back, like a generator. A pass after `break` goes on where the last one stopped."""
    LIVE = 3
    """Its items also come at their own pace. It is read only as far as batches are wanted, and has no saved state."""


class Effort(IntEnum):
    """What it takes to make a source's rows, which decides how much the first batch may wait for."""

    LOW = 0
    """The rows need no parsing, and no more shards need opening, so a whole pool is read in a moment."""
    MEDIUM = 1
    """The rows must be parsed, or shards opened."""
    HIGH = 2
    """A user's code makes the rows, which may take any time."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What the engine has to know about a source. The defaults suit stored rows that can be read in any order."""

    access: Access = Access.RANDOM
    effort: Effort = Effort.MEDIUM
    sharded: bool = False
    """It holds this rank's rows alone."""
    local_row_numbers: bool = False
    """Other ranks have other rows under the same numbers."""
    consecutive: bool = False
    """A block's rows have consecutive numbers, with none left out."""
    permutes: bool = False
    """With `Order.permuted`, it gives single rows in a random order, so its pools need no shuffle."""
    decodes: bool = False
    """It makes its values anew each time that they are read, so nobody else holds them."""
    sliced: bool = False
    """Its rows are slices of one long sequence, which the sampler must not cut again."""
    blocks_at_once: int = 0
    """How many blocks must be loading at once to keep its processes or connections busy."""
    finds_ahead: int = 0
    """If finding a block takes reading: how many blocks all its lanes together may find before they are asked for."""

    @property
    def seekable(self) -> bool:
        return self.access == Access.RANDOM

    @property
    def once(self) -> bool:
        """Whether its rows cannot be had a second time."""
        return self.access >= Access.ONCE

    @property
    def live(self) -> bool:
        return self.access == Access.LIVE


class Slicing(NamedTuple):
    """How a flat file that is one long sequence may be cut into rows."""

    multiple: int
    """The rows begin at multiples of this."""
    overlap: int = 0
    """Each row runs so many tokens into the next, for windows."""
    as_rows: bool = False
    """A block has many rows of `multiple` tokens. Otherwise it has one."""
    ends: DocumentEnds | None = None


class Draws(Protocol):
    """A sampler that draws all of an epoch's indices before any item is loaded."""

    def rows_together(self) -> int: ...

    def count_ahead(self, ranks: int) -> int: ...

    def draw_ahead(self, draws: int, rng: np.random.Generator) -> Indices: ...


@dataclass(frozen=True, kw_only=True)
class ReadSettings:
    """What a source may want to know about its loader and its transforms. No state depends on the sizes."""

    index: int
    """The source's number in its mix."""
    sources: int
    """The number of sources in that mix."""
    seed: int
    shuffle: bool
    pool_bytes: int
    block_bytes: int
    """The decoded bytes that a block should have."""
    block_rows: int
    """The rows in a block, for sources whose rows have no size until they are made."""
    lanes: int
    """How many ranges are worth reading side by side for the shuffle."""
    parallel_items: bool
    """Several threads may index a wrapped dataset at once."""
    transformed: bool
    """A map, a filter or windows come before the sampler."""
    window_rows: int
    """If windows run over consecutive rows, which must then stay in their order: how many rows they span."""
    with_replacement: bool
    """The sampler draws rows with replacement."""
    random: bool
    """A random map follows, which must be able to tell a row from the times that it has come before."""
    numbered_bytes: float
    """Up to this size, files of lines are counted so that their rows have numbers, for seeds, samplers or a split."""
    split_keys: tuple[str, ...]
    """The stored fields that `Dataset.split` goes by."""
    name_in_mix: Callable[[str], str | None] | None
    """In a mix: the name under which a stored field joins those of the other sources, if it does so as it is."""
    draws: Draws | None
    slicing: Slicing | None
    cast_at_once: Callable[[LoadedBlock], None] | None
    """Set where the cast is all that follows decoding. A source that decodes ahead calls it while the block is hot."""

    @property
    def rows_together(self) -> int:
        """Blocks and the ranks' shares are cut only at multiples of this."""
        return self.draws.rows_together() if self.draws else 1


class Term(NamedTuple):
    """A value that must be equal on all ranks, or their shares of a source would not fit together."""

    value: str | int | None
    remedy: str
    fatal: bool = True


class SourceReader(ABC):
    """A source as one loader reads it. It lives from pass to pass, and may remember what it learns.

    A new source writes the first three methods, and `rows` if it can count. The engine does the rest: shuffling,
    ranks, mixing, resuming and reading ahead.
    """

    def __init__(self, settings: ReadSettings, traits: Traits) -> None:
        self.settings, self.traits = settings, traits

    @abstractmethod
    async def ranges(self, context: PassContext, order: Order, lap: int) -> Indices:
        """The table of a whole lap's ranges, in the order of reading. It must be the same on all ranks."""

    @abstractmethod
    def blocks(self, context: PassContext, order: Order, whole: Range) -> AsyncGenerator[BlockTask, None]:
        """At least one block, which together have the range's rows. Any `BlockTask.rest` must give the same again.

        The range may be any, also one that runs past its shard's end or lies beyond it.
        """

    @abstractmethod
    def describe(self, shard: int, row: int) -> str:
        """Names a row in an error message."""

    async def rows(self, context: PassContext, order: Order, *, cheaply: bool) -> Indices | None:
        """Each shard's rows, if those are its positions from 0 on. Unless `cheaply`, it may open many shards."""
        return None

    async def cut(self, context: PassContext, whole: Range, low: float, high: float) -> Range:
        """The part of a range that lies between two shares of it, from 0 to 1."""
        return whole.between(low, high, whole.stop)

    async def share(self, context: PassContext, order: Order, table: Indices, rank: int, world_size: int) -> Indices:
        """One rank's part of some ranges."""
        rows = await self.rows(context, order, cheaply=True)
        counts = None if rows is None else rows_in(table, rows)
        amounts = np.maximum(1.0, await self.sizes(context, table)) * world_size if counts is None else counts
        return await equal_share(table, amounts, rank, world_size, partial(self.cut, context))

    async def sizes(self, context: PassContext, table: Indices) -> Indices:
        """The ranges' sizes, as well as they can be had, for sharing and for estimates."""
        return table[:, SIZE]

    async def lanes(self, context: PassContext) -> int:
        """How many ranges to read side by side in a shuffle."""
        return self.settings.lanes

    async def scattered(self, context: PassContext, order: Order, whole: Range) -> list[Range]:
        """In a shuffle: the range as a few, in a random order, so that its lane need not begin at its start."""
        return [whole]

    async def finds_at_once(self, context: PassContext, whole: Range) -> bool:
        """Whether a range's blocks are found without reading, so that `Traits.finds_ahead` would gain nothing."""
        return False

    async def reread(self, context: PassContext, order: Order, block: HalfUsed) -> BlockTask:
        """All of a half-used block's range as one block, whatever size blocks have now."""
        async with aclosing(self.blocks(context, order, block.range)) as found:
            tasks = [task async for task in found]

        async def fetch() -> Load:
            return partial(joined, [await task.loaded(context) for task in tasks])

        return tasks[0] if len(tasks) == 1 else BlockTask(block.range, None, LoadedBlock.empty, fetch)

    def neighbour(self, shard: int, step: int) -> int | None:
        """The shard before (-1) or after (1) this one, if a sequence of rows may run from the one into the other."""
        return None

    async def stored_at(self, context: PassContext, shard: int, rows: Indices) -> list[tuple[str | None, int, int]]:
        """For each row: the path or URL of its shard, if any, its stored row, and the element at which it begins."""
        return [(None, row, 0) for row in rows.tolist()]

    def terms(self, epoch: int | None) -> dict[str, Term]:
        """What the ranks' shares of an epoch depend on, by the words that name it in an error."""
        settings, fatal = self.settings, not self.settings.with_replacement
        terms = {"shuffle": Term(str(settings.shuffle), "Give all ranks the same shuffle=", fatal)}
        if settings.shuffle:
            terms["the seed"] = Term(settings.seed, "Give all ranks the same seed: each takes its own share", fatal)
            terms["the epoch"] = Term(epoch, _SAME_EPOCH, fatal)
        return terms

    def close(self) -> None:  # noqa: B027
        """Ends whatever outlives a pass, such as worker processes."""


class Source(ABC):
    """The immutable description of where a data set's rows come from."""

    sharded: bool
    """It holds this rank's rows alone."""

    @property
    def is_read_once(self) -> bool:
        """Whether reading uses its items up."""
        return False

    @property
    def countable(self) -> bool:
        """Whether it is known to end, and can be read beside a pass without disturbing that."""
        return not self.is_read_once

    def locate_media(self, value: Array) -> tuple[Entry, Array | None] | None:
        """For numbers that stand for frames of a video: its file, and the frames' seconds in it."""
        return None

    @contextmanager
    def looked_at(self, *, briefly: bool) -> Iterator["Source"]:
        """The source for a reading that leaves no trace. Unless `briefly`, an iterator may be used up by it."""
        yield self

    def copied(self) -> "Source":
        """For one that can only go forwards: the same items, to be read beside these."""
        raise ValueError(f"each virtual rank must read all of {self!r}, but those can be read only once")

    @abstractmethod
    def reader(self, settings: ReadSettings) -> SourceReader:
        """A reader for one loader."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What a saved state must agree with, as JSON. The keys and the "kind" are part of the state's format."""
