"""Stored shards as a source: the order of their ranges, and how many rows they have."""

import posixpath
import re
from bisect import bisect_left, bisect_right
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from operator import attrgetter
from typing import Any

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.block import least_row_bytes
from streamload.data.columns import Array, Indices
from streamload.errors import printable
from streamload.formats.compression import named_codec
from streamload.formats.delimited.file import MOST_SCANNED_BYTES
from streamload.formats.lerobot import Robot
from streamload.formats.reader import ReadOptions, Shard
from streamload.formats.tokens.flat_arrays import FlatArrayReader
from streamload.sources import ranges
from streamload.sources.block_task import BlockTask, LoadedBlock
from streamload.sources.catalog import Catalog, ShardIndex
from streamload.sources.fingerprints import files_digest, sample_files, short_hash
from streamload.sources.flat_tokens import FlatTokens, block_tokens
from streamload.sources.order import PLACES, spread_order
from streamload.sources.ranges import END, HalfUsed, Order, Range, as_ranges, as_table, rows_in
from streamload.sources.shard_blocks import ShardBlocks
from streamload.sources.shard_list import pack_list
from streamload.sources.shares import uncut_share
from streamload.sources.source import Effort, ReadSettings, Source, SourceReader, Term, Traits
from streamload.storage.file import Entry
from streamload.storage.store import Store

_STORES_THAT_HASH = ("s3://", "hf://")
"""Their version of an object follows from its content. Elsewhere it may change when the same bytes are stored again."""
_FEW_SHARDS, _RANGES_OF_FEW_SHARDS = 32, 1024
"""A shuffle opens so few shards at the start, and cuts them into about so many ranges."""
_RANGES_OF_A_LANE = 4
_MOST_OPENED_FOR_SHARES, _MOST_OPENED_FOR_LEN, _MOST_ASKED_FOR_SIZE = 128, 2048, 1024
_NOMINAL_SIZE = 1 << 40
_FULL_SOURCES = 4
"""The lanes of all sources of a mix may hold as much as those of so many that are read alone."""
_LEAST_BYTES_FOR_LANES = 32_000_000
"""Open lanes may hold a pool's worth of memory, or this much where the pool is smaller."""
_FOUND_AHEAD = 16
_PERIODS_IN_A_STREAM, _ROWS_IN_A_PERIOD = 16, 64
_MOST_UNCUT = 32
"""With more ranges than this for each rank, the one that two ranks both read costs little."""
_SLACK_OF_STREAMS = 0.01
"""By so much the ranks' bytes may differ, so that no stream is read twice. Bytes tell rows hardly better than that."""
_WRITTEN = re.compile(r"(.*part-\d+-)(\d+)(\..*)")


@dataclass(frozen=True, eq=False)
class ShardSource(Source):
    """The shards that `read` has found, with the store that holds them."""

    shards: tuple[Shard, ...]
    store: Store
    options: ReadOptions
    sharded: bool = False

    def __repr__(self) -> str:
        return f"{len(self.shards)} shards from {printable(self.shards[0].label)}"

    def reader(self, settings: ReadSettings) -> "ShardReader":
        return ShardReader(self, settings)

    @cached_property
    def robots(self) -> list[Robot]:
        """The LeRobot folders among its shards."""
        return list(dict.fromkeys(shard.lerobot for shard in self.shards if shard.lerobot))

    def locate_media(self, value: Array) -> tuple[Entry, Array | None] | None:
        return next(filter(None, (robot.locate(value) for robot in self.robots)), None)

    def identity(self) -> dict[str, Any]:
        entries = [shard.entry for shard in self.shards]
        checksums = [shard.checksums for shard in self.shards]
        identity = {**self.outline, "shard_checksums": short_hash(checksums) if all(checksums) else None}
        identity |= {"shard_list": self._packed_list, "samples_taken": "all", "row_limits": []}
        if members := self.shards[0].members:
            identity["zipped_data_sets"] = len(members)
            for number, (_, store, options) in enumerate(members):
                own = ShardSource(
                    tuple(shard.members[number].shard for shard in self.shards), store, options
                ).identity()
                compared = (key for key in own if key.startswith(("shard", "format")) and key != "shard_list")
                identity |= {f"{key}_in_member_{number}": own[key] for key in compared}
                identity["columns"] = [*identity["columns"], own["columns"]]
        elif not any(entry.remote for entry in entries):
            identity |= {
                "shard_contents": files_digest([entries[0], entries[-1]]),
                "shard_bytes": sample_files(entries),
            }
        elif all(entry.url.startswith(_STORES_THAT_HASH) and entry.version for entry in entries):
            # A copy in another place may have other versions, so these are only compared with those of the same place.
            place = short_hash([entry.name for entry in entries])
            identity[f"shard_versions_at_{place}"] = short_hash([entry.version for entry in entries])
        return identity

    @cached_property
    def _packed_list(self) -> str:
        return pack_list([shard.entry for shard in self.shards])

    @cached_property
    def outline(self) -> dict[str, Any]:
        """The part of the identity that takes next to no reading."""
        # Folders are left out, so that data may move, or be read from a URL, between a save and its restore.
        entries = [shard.entry for shard in self.shards]
        names, sizes = [posixpath.basename(entry.name) for entry in entries], [entry.size for entry in entries]
        local = not any(entry.remote for entry in entries)
        return {
            "kind": "shards",
            "shards": f"{len(names)}, {names[0]} to {names[-1]} ({short_hash(names)})",
            "shard_sizes": None if None in sizes else f"{sum(size or 0 for size in sizes)} bytes ({short_hash(sizes)})",
            "shard_contents": files_digest([entries[0], entries[-1]]) if local else None,
            "format": self.shards[0].reader.tag,
            "columns": sorted(self.options.columns or ["all"]),
        }


class ShardReader(SourceReader):
    """Reads shards. Each is opened when its turn comes, unless there are few to shuffle."""

    def __init__(self, source: ShardSource, settings: ReadSettings) -> None:
        self.source, self._shards, slicing = source, source.shards, settings.slicing
        self._few, self._remote = len(source.shards) <= _FEW_SHARDS, any(each.entry.remote for each in source.shards)
        self._streams = not any(each.reader.indexed for each in source.shards)
        self._slicing = slicing if any(each.reader is FlatArrayReader for each in source.shards) else None
        ahead = source.store.options.read_ahead // 2 // settings.block_bytes if self._remote else 0
        traits = Traits(
            effort=Effort.LOW if self._few and source.shards[0].reader.indexed else Effort.MEDIUM,
            consecutive=not source.options.skip,
            decodes=True,
            sliced=bool(self._slicing and self._slicing.as_rows),
            blocks_at_once=settings.lanes * 3 // 2 if self._remote else 0,
            finds_ahead=max(_FOUND_AHEAD, ahead) + settings.lanes * self._remote,
        )
        super().__init__(settings, traits)
        stored_bytes = sum(shard.entry.size or 0 for shard in source.shards)
        options = replace(
            source.options,
            block_bytes=settings.block_bytes,
            least_row_bytes=least_row_bytes(settings.pool_bytes),
            slices=slicing and (slicing.multiple, slicing.overlap),
            document_ends=slicing and slicing.ends,
            split_lines=settings.shuffle and self._few and not settings.window_rows,
            number_lines=stored_bytes <= settings.numbered_bytes,
            scan_lines=stored_bytes <= MOST_SCANNED_BYTES,
        )
        self.catalog = Catalog(source.shards, source.store, options)
        self._blocks = ShardBlocks(self.catalog, settings, source.store.options.read_ahead)
        self._row_counts: dict[int, Indices | None] = {}
        """By how many shards could be opened for them."""

    async def ranges(self, context: PassContext, order: Order, lap: int) -> Indices:
        table = await self.whole_shards(context, range(len(self._shards)), lap)
        if not self.settings.shuffle:
            return table
        if self._few:
            indexes, rng = await self.catalog.open_all(context), order.rng(lap, 1)
            counts = np.array([len(self._borders(index)) or 1 for index in indexes])
            # Windows read a little before and after each range, so there it should have several blocks.
            most = max(PLACES * 2, counts.sum() // 8) if self.settings.window_rows else counts.sum()
            total = min(most, max(_RANGES_OF_FEW_SHARDS, PLACES * context.world_size))
            wanted = np.ceil(counts * (total / max(1, counts.sum()))).astype(int).tolist()
            pieces = map(self._pieces, as_ranges(table), indexes, wanted, [rng] * len(table))
            table = as_table(piece for own in pieces for piece in own)
        return table[spread_order(len(table), order.rng(lap))]

    async def whole_shards(self, context: PassContext, numbers: Sequence[int], lap: int) -> Indices:
        """The table with a range for each of these shards.

        Many shards count as equally large, since not every store lists sizes, and all must give the same batches.
        """
        table = np.repeat(as_table([Range(0, lap, size=_NOMINAL_SIZE)]), len(numbers), axis=0)
        table[:, ranges.SHARD] = numbers
        if self._few and (context.reads_ahead or self.settings.shuffle):
            table[:, ranges.SIZE] = await context.tasks.gather(self.catalog.size(context, each) for each in numbers)
        return table

    async def sizes(self, context: PassContext, table: Indices) -> Indices:
        sizes, stored = table[:, ranges.SIZE], [shard.entry.size for shard in self._shards]
        if None in stored and len(stored) > _MOST_ASKED_FOR_SIZE:
            return sizes
        if None in stored:
            stored = list(await context.tasks.gather(self.catalog.size(context, each) for each in range(len(stored))))
        whole = np.array(stored, np.int64)[table[:, ranges.SHARD]]
        sizes = np.where(sizes > whole, sizes / _NOMINAL_SIZE * whole, sizes).astype(np.int64)
        opened = await self.catalog.open_all(context) if self._few and self.settings.shuffle else []
        for shard, index in enumerate(opened):
            # Row groups of equally many rows may differ much in size.
            if len(index.units) > 1 and index.bounds[-1] != END and not self._flat(index):
                own = table[:, ranges.SHARD] == shard
                before = np.cumsum([0, *(unit.size for unit in index.units.values())])
                starts, stops = np.interp(table[own][:, [ranges.START, ranges.STOP]].T, index.bounds, before)
                sizes[own] = stops - starts
        return sizes

    def _flat(self, index: ShardIndex) -> FlatArrayReader | None:
        """The reader of a flat token file that is read in slices."""
        reader = index.reader
        return reader if self._slicing and isinstance(reader, FlatArrayReader) and reader.sequence_length else None

    def _length(self, index: ShardIndex) -> int:
        return (flat.sequence_length or 0) if (flat := self._flat(index)) else index.bounds[-1]

    def _borders(self, index: ShardIndex) -> Sequence[int]:
        """The positions at which a shard can be entered without reading what lies before."""
        if self._slicing and (flat := self._flat(index)):
            step = block_tokens(flat, self._slicing, self.settings.block_bytes)
            return range(0, max(1, self._length(index) - step + 1), step)
        return index.bounds[:-1]

    def _pieces(self, whole: Range, index: ShardIndex, count: int, rng: np.random.Generator) -> list[Range]:
        """A range as at most so many, of about equal size, with borders that differ from epoch to epoch."""
        borders, length = self._borders(index), min(whole.stop, self._length(index))
        inner = borders[bisect_right(borders, whole.start) : bisect_left(borders, whole.stop)]
        if len(inner) >= count:
            places = (np.arange(count - 1) + rng.random(count - 1)) * (len(inner) / max(1, count - 1))
            inner = [inner[place] for place in dict.fromkeys(places.astype(int).tolist())]
        if not inner or whole.period:
            return [whole]
        rate = whole.size / (length - whole.start)
        return [
            Range(whole.shard, whole.lap, start, stop, int(rate * (min(stop, length) - start)))
            for start, stop in pairwise([whole.start, *inner, whole.stop])
        ]

    async def scattered(self, context: PassContext, order: Order, whole: Range) -> list[Range]:
        if self.settings.window_rows or not self._shards[whole.shard].reader.indexed:
            return [whole]
        index = await self.catalog.open(context, whole.shard)
        borders = self._borders(index)
        if bisect_right(borders, whole.start) == bisect_left(borders, whole.stop):
            return [whole]
        pieces = self._pieces(whole, index, _RANGES_OF_A_LANE, rng := order.rng(whole.lap, whole.shard, whole.start))
        return [pieces[place] for place in rng.permutation(len(pieces)).tolist()]

    async def finds_at_once(self, context: PassContext, whole: Range) -> bool:
        if self._slicing or not self._shards[whole.shard].reader.indexed:
            return False
        return all(map(attrgetter("single"), (await self.catalog.open(context, whole.shard)).units.values()))

    async def lanes(self, context: PassContext) -> int:
        """No more than fit in memory, given what the largest unit holds while it is read."""
        looked_at = range(len(self._shards) if self._few else self._shards[0].reader.indexed)
        indexes = await context.tasks.gather(self.catalog.open(context, shard) for shard in looked_at)
        held = max((unit.held for index in indexes for unit in index.units.values() if not unit.single), default=1)
        room = max(self.settings.pool_bytes, _LEAST_BYTES_FOR_LANES) // max(1, self.settings.sources // _FULL_SOURCES)
        return max(1, min(self.settings.lanes, room // max(1, held)))

    async def rows(self, context: PassContext, order: Order, *, cheaply: bool) -> Indices | None:
        most = _MOST_OPENED_FOR_SHARES if cheaply else _MOST_OPENED_FOR_LEN
        if most not in self._row_counts:
            counts = [shard.rows for shard in self._shards]
            unknown = [shard for shard, count in enumerate(counts) if count is None]
            if len(unknown) <= most and all(self._shards[shard].reader.indexed for shard in unknown):
                found = await context.tasks.gather(self.catalog.rows(context, shard) for shard in unknown)
                for shard, count in zip(unknown, found, strict=True):
                    counts[shard] = count
            self._row_counts[most] = None if None in counts or self._slicing else np.array(counts, np.int64)
        return self._row_counts[most]

    async def share(self, context: PassContext, order: Order, table: Indices, rank: int, world_size: int) -> Indices:
        """Both ranks read the unit in which a range is cut, so a shuffle cuts none if the shares are equal without."""
        own = None
        # A state lacks a rank's part of a later lap, so that must stay what it was in the release that saved it.
        if self.settings.shuffle and 1 <= len(table) / world_size <= _MOST_UNCUT and not table[:, ranges.LAP].any():
            rows = await self.rows(context, order, cheaply=True)
            if rows is not None and (counts := rows_in(table, rows)) is not None:
                own = uncut_share(table[counts > 0], counts[counts > 0], rank, world_size, 0)
            elif self._streams and (table[:, [ranges.START, ranges.STOP, ranges.PERIOD]] == (0, END, 0)).all():
                own = uncut_share(table, await self.sizes(context, table), rank, world_size, _SLACK_OF_STREAMS)
        return await super().share(context, order, table, rank, world_size) if own is None else own

    async def cut(self, context: PassContext, whole: Range, low: float, high: float) -> Range:
        shard, index = self._shards[whole.shard], await self.catalog.open(context, whole.shard)
        length = self._length(index) if shard.rows is None or self._flat(index) else shard.rows
        if length == END and whole.stop == END and not whole.period and index.reader:
            size = (await self.catalog.file(context, whole.shard)).size
            if index.reader.has_offsets and not named_codec(shard.entry.name):
                length = size
            elif rows := await self.catalog.rows_of_zip(context, whole.shard):
                length = rows
            else:
                period = size // _PERIODS_IN_A_STREAM if index.reader.has_offsets else 0
                period = max(period, _ROWS_IN_A_PERIOD, 4 * context.world_size)
                whole = whole._replace(period=period, high=period)
        return whole.between(low, high, length, self._slicing.multiple if self._slicing and self._flat(index) else 1)

    async def _tokens(self, context: PassContext, shard: int, index: ShardIndex) -> FlatTokens | None:
        if self._slicing and (flat := self._flat(index)):
            return FlatTokens(await self._blocks.open(context, shard, flat), flat, self._slicing)
        return None

    async def blocks(self, context: PassContext, order: Order, whole: Range) -> AsyncGenerator[BlockTask, None]:
        index = await self.catalog.open(context, whole.shard)
        if not index.units:
            yield BlockTask(whole, None, LoadedBlock.empty(None if whole.first_from(0) else index.damage))
        elif tokens := await self._tokens(context, whole.shard, index):
            for task in tokens.blocks(whole):
                yield task
        else:
            async with aclosing(self._blocks.find(context, index, whole)) as tasks:
                async for task in tasks:
                    yield task

    async def reread(self, context: PassContext, order: Order, block: HalfUsed) -> BlockTask:
        tokens = await self._tokens(context, block.range.shard, await self.catalog.open(context, block.range.shard))
        return tokens.reread(block) if tokens else await super().reread(context, order, block)

    def neighbour(self, shard: int, step: int) -> int | None:
        """Only a `Writer` tells that it has cut its rows into shards wherever one was full."""
        if not 0 <= shard + step < len(self._shards):
            return None
        pair = self._shards[shard], self._shards[shard + step]
        own, other = (_WRITTEN.fullmatch(each.entry.name) if each.checksums else None for each in pair)
        follows = own and other and own[1] == other[1] and int(own[2]) + step == int(other[2])
        return shard + step if follows else None

    def describe(self, shard: int, row: int) -> str:
        number = row if row >= 0 else self.catalog.row_at(shard, ~row)
        name = printable(self._shards[shard].label)
        return f"the line at byte {~row:,} of {name}" if number is None else f"row {number} of {name}"

    async def stored_at(self, context: PassContext, shard: int, rows: Indices) -> list[tuple[str | None, int, int]]:
        name = self._shards[shard].entry.name
        if self._slicing and self._flat(await self.catalog.open(context, shard)):
            return [(name, 0, token) for token in rows.tolist()]
        return [(name, row, 0) for row in (await self.catalog.row_numbers(context, shard, rows)).tolist()]

    def terms(self, epoch: int | None) -> dict[str, Term]:
        remedy = (
            "Give all ranks the same files: each reads its own share. If they must have other files, give Ranks(0, 1), "
            "and steps= to keep them in step"
        )
        known = self.source.outline
        return {
            "the number of shards": Term(len(self._shards), remedy),
            **{f"the data's {key.replace('_', ' ')}": Term(known[key], remedy) for key in ("shards", "shard_sizes")},
            # The same rows may have other bytes, as gzip stores the time.
            "the data's shard contents": Term(known["shard_contents"], remedy, fatal=False),
            **super().terms(epoch),
        }
