"""The contract between the pipeline and every kind of source."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.columns import Array, Indices
from streamload.data.order_rules import OrderRules
from streamload.formats.reader import DocumentEnds
from streamload.sources.block_task import BlockTask, LoadedBlock
from streamload.sources.cursor import WHOLE, Cursor, Span
from streamload.sources.cut import Cut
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
    """What the pipeline has to know about a source."""

    access: Access
    effort: Effort
    sharded: bool = False
    """It holds this rank's rows alone."""
    local_row_numbers: bool = False
    """Other ranks have other rows under the same numbers."""
    consecutive: bool = False
    """A block's rows have consecutive numbers, with none left out."""
    shuffles_rows: bool = False
    """With `shuffle=True` it gives single rows in a random order, so its pools need no shuffle."""
    decodes: bool = False
    """It makes its values anew each time that they are read, so nobody else holds them."""
    flat: bool = False
    """Its shards are flat arrays, which `ReadSettings.slices` cuts into rows."""
    sliced: bool = False
    """Its rows are slices of one long sequence, which the sampler must not cut again."""
    blocks_at_once: int = 0
    """How many blocks must be loading at once to keep its processes or connections busy."""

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


@dataclass(frozen=True, kw_only=True)
class ReadSettings:
    """What a source must know about its loader and its transforms. Its blocks and their order follow from these."""

    index: int
    """The source's number in its mix."""
    seed: int
    """It seeds random maps."""
    order_seed: tuple[int, int]
    """It seeds the order. It is `seed` and `index`, as they were when the epoch began."""
    shuffle: bool
    rules: OrderRules
    pool_bytes: int
    block_bytes: int
    block_rows: int
    """The rows in a block, for sources whose rows have no size until they are made."""
    counts_text: bool
    """The text that its maps take is counted, as it limits the pools."""
    parallel_items: bool
    """Several threads may index a wrapped dataset at once."""
    most_lanes: int
    """How many parts may be read in turn."""
    transformed: bool
    """A map, a filter or windows come before the sampler."""
    keeps_rows: bool
    """Those give exactly one row for each stored one."""
    lag: int
    """If so, a row's sample comes this many rows after it, for windows that look ahead, or at the end of its shard."""
    row_windows: bool
    """Windows run over consecutive rows, so these must stay in their stored order."""
    with_replacement: bool
    """The sampler draws rows with replacement."""
    seeds_repeats: bool
    """A random map follows, which must be able to tell a row from the times that it has come before."""
    needs_row_numbers: bool
    """A random map or a user's sampler goes by the rows' numbers."""
    splits_by_row: bool
    """`Dataset.split` goes by the rows' numbers, so nothing may stand in for those, whatever they cost."""
    split_keys: tuple[str, ...]
    """The stored fields that `Dataset.split` goes by."""
    name_in_mix: Callable[[str], str | None] | None
    """In a mix: the name under which a stored field joins those of the other sources, if it does so as it is."""
    draw: Callable[[np.random.Generator], Indices] | None
    """If set, it gives the indices of an epoch of a sequence, which the sampler has drawn ahead."""
    draws: Callable[[], int] | None
    """How many indices `draw` gives."""
    slices_as_rows: bool
    """See `ReadOptions.slices_as_rows`."""
    slices: tuple[int, int] | None
    """See `ReadOptions.slices`."""
    document_ends: DocumentEnds | None
    """See `ReadOptions.document_ends`."""
    cast_at_once: Callable[[LoadedBlock], None] | None
    """Set where the cast is all that follows decoding. A source that decodes ahead calls it while the block is hot."""
    kept_cut: Cut | None = None
    """The cut of an epoch that was begun with other arguments or shards."""

    def under(self, cut: Cut) -> "ReadSettings":
        """These settings for an epoch that was begun under a cut."""
        kept = ["order_seed", "shuffle", "block_bytes", "block_rows", "transformed"]
        kept += ["slices", "slices_as_rows", "document_ends"]
        return replace(self, kept_cut=cut, **{name: getattr(cut, name) for name in kept})

    def rng(self, *key: int) -> np.random.Generator:
        """A generator that depends on the loader's seed, the source and the key alone."""
        return np.random.default_rng([*self.order_seed, *key])


class Term(NamedTuple):
    """A value that must be equal on all ranks, or their shares of a source would not fit together."""

    value: str | int | None
    remedy: str
    fatal: bool = True


class SourceReader(ABC):
    """A source as one loader reads it. It lives from pass to pass, and may remember what it learns."""

    def __init__(self, settings: ReadSettings, traits: Traits) -> None:
        self.settings, self.traits = settings, traits
        self.carried: str | None = None
        """What the source itself takes from one epoch into the next, which a state at an epoch's end must hold."""

    @abstractmethod
    def describe(self, shard: int, row: int) -> str:
        """Names a row in an error message."""

    def is_numbered(self, rows: Indices) -> bool:
        """Whether `stored_at` can take these numbers as they are. If not, `count_up_to` gives those that it can."""
        return True

    async def count_up_to(self, context: PassContext, shard: int, rows: Indices) -> Indices:
        """The true numbers of rows that are known by something else. It may read the shard up to them."""
        return rows

    def stored_at(self, shard: int, row: int) -> tuple[str | None, int, int]:
        """The path or URL of a row's shard, if any, its stored row there, and the element at which it begins."""
        return None, row, 0

    @abstractmethod
    async def start(self, context: PassContext, epoch: int, rank: int, world_size: int, lap: int = 0) -> Cursor:
        """A rank's share of a whole lap."""

    @abstractmethod
    async def reshard(self, context: PassContext, epoch: int, old: Sequence[Cursor], world_size: int) -> list[Cursor]:
        """Shares out all that the old cursors have left among another number of ranks."""

    @abstractmethod
    def blocks(
        self, context: PassContext, epoch: int, cursor: Cursor
    ) -> AsyncGenerator[tuple[BlockTask, Cursor | None], None]:
        """The cursor's blocks, each with the cursor after it. A block without one is only there for windows to see."""

    def cut(self) -> Cut:
        """All that its coordinates depend on, beside the data and the order rules."""
        settings = self.settings
        return Cut(
            order_seed=settings.order_seed,
            shuffle=settings.shuffle,
            block_bytes=settings.block_bytes,
            block_rows=settings.block_rows,
            transformed=settings.transformed,
            slices=settings.slices,
            slices_as_rows=settings.slices_as_rows,
            document_ends=settings.document_ends,
            row_windows=settings.row_windows,
            draws=settings.draws() if settings.draws else None,
        )

    async def holds(self, context: PassContext, epoch: int, at: int) -> bool:
        """False if the coordinate lies in a shard that was removed during the epoch."""
        return True

    async def block_span(self, context: PassContext, epoch: int, at: int) -> Span:
        """The coordinates of the block that a coordinate lies in."""
        return at - at % WHOLE, at - at % WHOLE + WHOLE

    async def remaining_extent(self, context: PassContext, epoch: int, cursor: Cursor) -> float | None:
        """How much a cursor has left, in rows, bytes or shards, whichever is known. None if none is."""
        return None

    async def part_bytes(self, context: PassContext, epoch: int) -> Array | None:
        """The stored bytes of each part of the first lap, in the order of reading, if they are known."""
        return None

    async def share_read(
        self, context: PassContext, epoch: int, cursor: Cursor, extents: Array | None = None
    ) -> float | None:
        """About how much of its rank's share of the first lap lies before a cursor, from 0 to 1. None if unknown.

        `extents` may give another measure for each part.
        """
        return None

    async def remaining_rows(self, context: PassContext, epoch: int, cursor: Cursor, *, cheaply: bool) -> int | None:
        """The stored rows that a cursor has left, if known. Unless `cheaply`, it may open many shards to find out."""
        return None

    def terms(self, epoch: int | None) -> dict[str, Term]:
        """What the ranks' shares of an epoch depend on, by the words that name it in an error."""
        return {}

    def _shuffle_terms(self, epoch: int | None) -> dict[str, Term]:
        """The terms of a source whose parts or rows the loader shuffles before it shares them out."""
        settings, fatal = self.settings, not self.settings.with_replacement
        terms = {"shuffle": Term(str(settings.shuffle), "Give all ranks the same shuffle=", fatal)}
        if settings.shuffle:
            terms["the seed"] = Term(settings.seed, "Give all ranks the same seed: each takes its own share", fatal)
            terms["the epoch"] = Term(epoch, _SAME_EPOCH, fatal)
        return terms

    def carry(self, carried: str | None) -> None:  # noqa: B027
        """Sets `carried`, from a state."""

    async def finish(self, context: PassContext, epoch: int) -> None:  # noqa: B027
        """Tells a source that this rank's epoch has ended before its share has."""

    def forget_before(self, at: int) -> None:  # noqa: B027
        """Tells a source that holds blocks for a later pass that none before this coordinate is needed again."""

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

    @abstractmethod
    def reader(self, settings: ReadSettings) -> SourceReader:
        """A reader for one loader."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What a saved state must agree with, as JSON. The keys and the "kind" are part of the state's format."""
