"""A block between the source that finds it and the end of its transforms."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from streamload.data.block import Block
from streamload.data.columns import Indices
from streamload.sources.cursor import Span
from streamload.sources.dataset_thread import DatasetThread


@dataclass(slots=True)
class LoadedBlock:
    """A block on its way through the transforms, with what was noted about it."""

    block: Block
    skipped: list[str] = field(default_factory=list)
    """A message for each sample, or damaged stretch, that `on_error="skip"` passed over."""
    fingerprint: str = ""
    """A sample of its stored values, by which a restore can tell that the data has changed."""
    grouped: bool = False
    """Rows with the same SHARD are one batch of a torch batch sampler, and become one item after the transforms."""
    filtered: int = 0
    mapped_text: int = 0
    """The most bytes of text that one map has taken of it, if those are counted."""
    mix_costs: Indices | None = None
    """What each row counts for in the shares of a mix."""
    weighed: Indices | None = None
    """The origins of the rows that those costs are for."""
    stored_rows: int | None = None
    """How many rows it had before windows over rows."""
    stored_numbers: Indices | None = None
    """The ROW of each row that it had before its first transform."""
    splits: list[tuple[Indices, Indices]] = field(default_factory=list)
    """For windows over rows: the origins of the rows that each split has seen, and the places of those it kept."""
    regrouped: bool = False
    """Windows, documents or a batched map have made new rows of the stored ones."""
    uncast_bytes: int | None = None
    """Set when it is typed and cast: its size before that, so that pools do not depend on the batches' dtype."""


Load: TypeAlias = Callable[[], LoadedBlock]
"""Reads and decodes a block. It does blocking work, so it is run in a worker thread."""


@dataclass(slots=True)
class BlockTask:
    """A block that a source has found: its range of coordinates, and how to get its rows."""

    start: int
    stop: int
    load: Load | LoadedBlock
    """A `LoadedBlock` where the source had to decode the block in order to find its end."""
    fetch: Callable[[], Awaitable[Load]] | None = None
    """If set, it is awaited for a remote block's bytes or the work of a process, and its result replaces `load`."""
    thread: DatasetThread | None = None
    """If set, `load` must run on it."""
    own_span: Span | None = None
    """The coordinates whose rows are this rank's, where it shares the block with another."""
    is_all: bool = False
    """The source has no other block."""
    extent: float = 0.0
    """This rank's share of the block, in the unit of `SourceReader.remaining_extent`."""
    snapshot: str | None = None
    """See `Address.snapshot`."""

    # The rest is for windows that run over consecutive rows, and so from one block into the next.
    run: Hashable = None
    """Blocks with the same value come in their stored order."""
    begins_shard: bool = False
    """Windows carry nothing into this block."""
    ends_shard: bool = False
    blocks_before: "Callable[[], list[AsyncGenerator[BlockTask, None]]]" = list
    """Gives ever longer runs of the blocks that lie just before this one. The last run begins with the shard."""
    window_carries: dict[int, Any] | None = None
    """Where a source that cannot go back lets the windows keep what they carried into this block."""
