"""A block between the source that finds it and the end of its transforms."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.block import Block, join
from streamload.data.columns import Indices
from streamload.sources.dataset_thread import DatasetThread
from streamload.sources.ranges import Range


@dataclass(slots=True)
class LoadedBlock:
    """A block on its way through the transforms. A source gives the first few fields, and transforms note the rest."""

    block: Block
    positions: Indices | None = None
    """The position of each stored row. Only windows over rows of a range with stripes need them."""
    skipped: list[str] = field(default_factory=list)
    """A message for each sample, or damaged stretch, that `on_error="skip"` passed over."""
    fingerprint: str = ""
    """A sample of its stored values, by which a restore can tell that the data has changed."""
    grouped: bool = False
    """SHARD is the position of a torch batch sampler's batch. Each becomes one item after the transforms."""
    keys: Indices | None = None
    """The keys of its rows, for a source whose rows have no fixed borders. See `HalfUsed.keys`."""
    row_bytes: float = 0.0
    """The size of such a row, which must not depend on how many of them are left."""

    stored_numbers: Indices | None = None
    """The ROW of each row that it had before its first transform."""
    regrouped: int = 0
    """See `HalfUsed.regrouped`."""
    filtered: int = 0
    mapped_text: int = 0
    """The most bytes of text that one map has taken of it, if those are counted."""
    mix_costs: Indices | None = None
    """What each row counts for in the shares of a mix."""
    weighed: Indices | None = None
    """The origins of the rows that those costs are for."""
    splits: list[tuple[Indices, Indices]] = field(default_factory=list)
    """For windows over rows: the origins of the rows that each split has seen, and the places of those it kept."""
    overlaps: Any = None
    """After windows that overlap: where they lie, for a split."""
    uncast_bytes: int | None = None
    """Set when it is typed and cast: its size before that, so that pools do not depend on the batches' dtype."""

    @classmethod
    def empty(cls, damage: str | None = None) -> "LoadedBlock":
        return cls(join([]), np.zeros(0, np.int64), [damage] if damage else [])


def joined(parts: Sequence[LoadedBlock]) -> LoadedBlock:
    """One block of several that a source has given."""
    parts = [each for each in parts if len(each.block)] or parts
    positions = [each.positions for each in parts if each.positions is not None]
    whole = LoadedBlock(join([each.block for each in parts]), np.concatenate(positions) if positions else None)
    whole.fingerprint, whole.grouped = parts[-1].fingerprint, parts[-1].grouped
    if sizes := [each.uncast_bytes for each in parts if each.uncast_bytes is not None]:
        whole.uncast_bytes = sum(sizes) if len(sizes) == len(parts) else None
    return whole


Load: TypeAlias = Callable[[], LoadedBlock]
"""Reads and decodes a block. It does blocking work, so it is run in a worker thread."""


@dataclass(slots=True)
class BlockTask:
    """A block that a source has found, and how to get its rows."""

    range: Range
    rest: Range | None
    """What is left, after this block, of the range that was asked for. `Range.split` gives both."""
    load: Load | LoadedBlock
    """A `LoadedBlock` where the source had to decode the block in order to find its end."""
    fetch: Callable[[], Awaitable[Load | LoadedBlock]] | None = None
    """If set, it is awaited for a remote block's bytes or the work of a process, and its result replaces `load`."""
    thread: DatasetThread | None = None
    """If set, `load` must run on it."""
    nbytes: int = 0
    """About its stored size, so that one job does not take too much memory."""

    async def loaded(self, context: PassContext) -> LoadedBlock:
        """Loads the block in a job of its own."""
        load = await self.fetch() if self.fetch else self.load
        if isinstance(load, LoadedBlock):
            return load
        return await (self.thread.run(context, load) if self.thread else context.workers.run(load))
