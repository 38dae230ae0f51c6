"""A data set's transformed rows for one rank, before they are cut into pools."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.block import ROW, SHARD, SOURCE, Block, Key
from streamload.data.columns import Array, Indices
from streamload.data.order_rules import OrderRules
from streamload.epoch.config import Config
from streamload.epoch.position import Position, StreamCursor, from_bits, shared_out
from streamload.epoch.settings import read_settings, run_transforms
from streamload.media.duration import Duration
from streamload.sources.block_task import LoadedBlock
from streamload.sources.cursor import Cursor
from streamload.sources.cut import Cut
from streamload.sources.source import Effort, SourceReader, Term, Traits
from streamload.transforms.chain import TransformChain
from streamload.transforms.map import Map
from streamload.transforms.source_rows import SourceRows
from streamload.transforms.windows import Windows

_SURELY_TOO_LARGE = 4
"""Data that would fill so many pools, by what was read of it, is not read on to be sure."""
_RETURNED_AT_ONCE = 2
"""The most returned blocks that one read takes of a source. Saved states depend on it."""


@dataclass(slots=True)
class Read:
    """One advance of a stream: a block of a single source, or the rows that are due from each source of a mix."""

    rows: list[SourceRows]
    cursor: StreamCursor
    """Where the stream goes on."""
    extent: float = 0.0
    """How much of the stream it is, in the unit of `remaining_extent`."""
    order: Indices | None = None
    """How a mix interleaves the rows."""
    repeats: int = 0
    """How many of the rows are from a source that a mix has started again."""


class RankStream:
    """Reads a data set with a single source, under one version of the order rules. `MixStream` extends it to mixes.

    `cuts` has the cut of each source whose epoch was begun with other arguments or shards, and None for the others.
    """

    def __init__(self, config: Config, rules: OrderRules, cuts: Sequence[Cut | None] = ()) -> None:
        self.config, self.rules, self.kept_cuts = config, rules, tuple(cuts)
        readers: list[SourceReader] = []

        # These two must not refer to the stream, or a cycle would keep a dropped loader's processes alive.
        def describe(origin: Indices) -> str:
            return readers[int(origin[SOURCE])].describe(int(origin[SHARD]), int(origin[ROW]))

        def cast(loaded: LoadedBlock) -> None:
            loaded.uncast_bytes = loaded.block.nbytes
            loaded.block = config.collator.cast_early(loaded.block, describe)

        self.readers, self.describe = readers, describe
        self.chains: list[TransformChain] = []
        for index, (branch, cut) in enumerate(zip_longest(config.data.branches, cuts)):
            transforms, settings = run_transforms(config, rules, index), read_settings(config, rules, index, cast)
            readers.append(branch.source.reader(settings.under(cut) if cut else settings))
            self.chains.append(TransformChain(branch.source, readers[-1], transforms, cast, describe))
        put_off = len(self.chains[0].late_mappers) - sum(each.late for each in config.data.branches[0].transforms)
        self.put_off_maps = self.chains[0].late_mappers[:put_off]
        """They run late, once for each draw, but the sampler must see the rows as they are after them."""
        self.drawn_ahead = readers[0].settings.draw is not None
        """The rows are the sampler's draws already."""
        self.late_maps = [mapper.transform for chain in self.chains for mapper in chain.late_mappers]
        early = {type(transform) for chain in self.chains for transform in chain.transforms}
        reads_headers = any(isinstance(each, Duration) for each in config.sampler.needs().measures or ())
        self.traits = Traits(
            access=max(reader.traits.access for reader in readers),
            effort=Effort.HIGH if Map in early or reads_headers else max(reader.traits.effort for reader in readers),
            sharded=any(reader.traits.sharded for reader in readers),
            sliced=any(reader.traits.sliced for reader in readers),
            shuffles_rows=Windows not in early and all(reader.traits.shuffles_rows for reader in readers),
        )
        """The traits of all its sources together, after their transforms."""
        self.needs_pool = config.sampler.needs_pool() and not self.drawn_ahead
        self.shuffles_pools = config.shuffle and (self.needs_pool or not self.traits.shuffles_rows)
        self.balances = rules.balances_whole and config.sampler.needs().replacement and not self.drawn_ahead
        """The sampler draws from each pool, so that should hold all the data if it can."""
        self.notes: dict[str, Any] = {}
        """See `Pool.notes`."""
        self._small: tuple[object, int | None] = None, None

    async def start(self, context: PassContext, epoch: int, rank: int, world_size: int) -> StreamCursor:
        """A rank's share of a whole epoch."""
        return _single_source(await self.readers[0].start(context, epoch, rank, world_size))

    async def reshard(
        self, context: PassContext, epoch: int, old: Sequence[StreamCursor], world_size: int
    ) -> list[StreamCursor]:
        """Shares out all that the old cursors have left among another number of ranks."""
        cursors = await self._reshard_sources(context, epoch, old, world_size)
        by_source = zip(*(each.returned for each in old if each.returned), strict=True)
        returned = [shared_out((block for own in blocks for block in own), world_size) for blocks in by_source]
        return [each._replace(returned=tuple(own[rank] for own in returned)) for rank, each in enumerate(cursors)]

    async def _reshard_sources(
        self, context: PassContext, epoch: int, old: Sequence[StreamCursor], world_size: int
    ) -> list[StreamCursor]:
        cursors = await self.readers[0].reshard(context, epoch, [each.sources[0] for each in old], world_size)
        return list(map(_single_source, cursors))

    async def reads(
        self, context: PassContext, epoch: int, cursor: StreamCursor, *, counted: bool
    ) -> AsyncGenerator[Read, None]:
        """The reads from a cursor on. The last one's cursor is exhausted. `counted` enters them in the stats."""
        while any(cursor.returned):
            yield (read := await self._read_returned(context, epoch, cursor))
            cursor = read.cursor
        if not cursor.ended:
            async with aclosing(self._read_sources(context, epoch, cursor, counted=counted)) as reads:
                async for read in reads:
                    yield read

    async def _read_returned(self, context: PassContext, epoch: int, cursor: StreamCursor) -> Read:
        """So many of each source's returned blocks that all sources run out together, with their rows interleaved."""
        reads = -(-max(map(len, cursor.returned)) // _RETURNED_AT_ONCE)
        counts = [round(len(blocks) / reads) for blocks in cursor.returned]
        jobs = (
            chain.rows_at(context, epoch, address, from_bits(rows))
            for chain, blocks, count in zip(self.chains, cursor.returned, counts, strict=True)
            for address, rows in blocks[:count]
        )
        found = await context.tasks.gather(jobs, context.workers.count if self.traits.seekable else 1)
        sizes = np.bincount([rows.source for rows in found], list(map(len, found))).astype(np.int64)
        due = np.concatenate([(np.arange(size) + 0.5) / max(1, size) for size in sizes])
        rest = tuple(blocks[count:] for blocks, count in zip(cursor.returned, counts, strict=True))
        return Read(found, cursor._replace(returned=rest if any(rest) else ()), order=np.argsort(due, kind="stable"))

    async def _read_sources(
        self, context: PassContext, epoch: int, cursor: StreamCursor, *, counted: bool
    ) -> AsyncGenerator[Read, None]:
        async with aclosing(self.chains[0].blocks(context, epoch, cursor.sources[0], counted=counted)) as blocks:
            async for rows, after, extent in blocks:
                yield Read([rows], _single_source(after), extent)

    def cuts(self) -> tuple[Cut, ...]:
        return tuple(reader.cut() for reader in self.readers)

    async def rows_if_small(self, context: PassContext) -> int | None:
        """The rows of all ranks together, if they fit one pool. It reads up to a pool to find out, once."""
        if not self.traits.seekable or self.traits.sharded or self.config.data.is_mix:
            return None
        if self._small[0] != (terms := self.terms(None)):  # A list may have grown.
            cursor, rows, size, extent = await self.start(context, 0, 0, 1), 0, 0.0, 0.0
            whole, most = await self.remaining_extent(context, 0, cursor) or 0, self.config.pool_bytes
            async with aclosing(self.reads(context, 0, cursor, counted=False)) as reads:
                async for read in reads:
                    (new,) = read.rows
                    rows, size, extent = rows + len(new), size + new.row_bytes * len(new), extent + read.extent
                    if size > most or size * whole > _SURELY_TOO_LARGE * most * extent:
                        rows = 0
                        break
            self._small = terms, rows or None
        return self._small[1]

    async def remaining_extent(self, context: PassContext, epoch: int, cursor: StreamCursor) -> float | None:
        """The extent of all the reads from a cursor on, if known."""
        return await self.readers[0].remaining_extent(context, epoch, cursor.sources[0])

    def share_of(self, shares: Sequence[float | None]) -> float | None:
        """How much of the epoch is over when so much of each source is read."""
        return shares[0]

    def terms(self, epoch: int | None) -> dict[str, Term]:
        """What must be equal on all ranks for their shares of an epoch to fit together. None is any epoch."""
        return {
            phrase + (f" of source {index}" if len(self.readers) > 1 else ""): term
            for index, reader in enumerate(self.readers)
            if not reader.traits.sharded and self.config.data.branches[index].weight
            for phrase, term in reader.terms(epoch).items()
        }

    async def seconds(self, context: PassContext, block: Block, field: Key) -> Array:
        """The duration of each row's recording, by the decoder that its source has for the field."""
        seconds = np.zeros(len(block))
        for source in np.unique(block.origin[:, SOURCE]).tolist():
            rows = np.flatnonzero(block.origin[:, SOURCE] == source)
            runner, decoder = self.chains[source].decoder_of(field)
            seconds[rows] = await runner.seconds(context, block.take(rows), field, decoder)
        return seconds

    def keeps_rows(self) -> bool:
        """Whether the sampler gets exactly the stored rows, so that counting those tells how many it gets."""
        return not self.config.data.is_mix and all(transform.keeps_rows for transform in self.chains[0].transforms)

    def forget_before(self, delivered: Position) -> None:
        """Lets sources that hold their blocks for a pass after `break` drop those that this position has no use for."""
        cursor = delivered.open_pools[0].cursor if delivered.open_pools else delivered.cursor
        waiting = [block for pool in delivered.open_pools for block in pool.waiting.blocks]
        waiting += delivered.waiting.blocks
        waiting += [(source, address) for source, share in enumerate(cursor.shares) for address, _ in share.pending]
        waiting += [(source, address) for source, blocks in enumerate(cursor.returned) for address, _ in blocks]
        for source, reader in enumerate(self.readers):
            needed = [address.start for each, address in waiting if each == source]
            if needed := [*needed, *cursor.sources[source].next_coordinates()]:
                reader.forget_before(min(needed))

    def close(self) -> None:
        """Ends what outlives a pass: worker processes, iterators and live sources."""
        for chain in self.chains:
            chain.close()


def _single_source(cursor: Cursor) -> StreamCursor:
    return StreamCursor((cursor,), cursor.exhausted)
