"""Stored shards as a source: the order of their parts, and how many rows they have."""

import posixpath
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.columns import Array, Indices
from streamload.errors import printable
from streamload.formats.lerobot import Robot
from streamload.formats.reader import ReadOptions, Shard, Unit
from streamload.formats.tokens.flat_arrays import FlatArrayReader
from streamload.sources.block_task import BlockTask
from streamload.sources.catalog import Catalog, ShardIndex
from streamload.sources.cursor import WHOLE, Cursor
from streamload.sources.cut import REMOVED, Cut, Intake
from streamload.sources.fingerprints import files_digest, sample_files, short_hash
from streamload.sources.lookahead import REMOTE_PARTS_AT_ONCE, horizon_for
from streamload.sources.order import PartOrder, stratified_order
from streamload.sources.shard_blocks import ShardBlocks
from streamload.sources.shard_list import pack_list
from streamload.sources.shard_parts import NEARLY_NOTHING, order_of_shards, order_of_units, units_in_a_part, with_units
from streamload.sources.sized import SizedReader
from streamload.sources.source import Access, Effort, ReadSettings, Source, Term, Traits
from streamload.storage.file import Entry
from streamload.storage.store import Store

_MOST_OPENED_FOR_LEN = 2048
_STORES_THAT_HASH = ("s3://", "hf://")
"""Their version of an object follows from its content. Elsewhere it may change when the same bytes are stored again."""


@dataclass(frozen=True, eq=False)
class ShardSource(Source):
    """The shards that `read` has found, with the store that holds them."""

    shards: tuple[Shard, ...]
    store: Store
    options: ReadOptions
    sharded: bool = False

    def __repr__(self) -> str:
        return f"{len(self.shards)} shards from {printable(self.shards[0].entry.name)}"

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
        identity["shard_list"] = self._packed_list
        if not any(entry.remote for entry in entries):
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


class ShardReader(SizedReader):
    """Reads shards. Of a few shards, each unit is a part. Of many, each shard is, and is opened when its turn comes."""

    def __init__(self, source: ShardSource, settings: ReadSettings) -> None:
        self._source, self._shards = source, source.shards
        whole, kept = Intake(((0, len(source.shards)),)), settings.kept_cut
        self._intakes = list(kept.intakes if kept else [whole])
        members = np.concatenate([each.shards for each in self._intakes])
        self._few = len(self._intakes) == 1 and len(members) <= settings.rules.few_shards and REMOVED not in members
        """All its parts are units, whose extents are known."""
        self._places = np.zeros(len(source.shards) + 1, np.int64)
        """Each shard's place among all that the epoch has had, which seeds the order of its units."""
        self._places[members] = np.arange(len(members))
        sizes = np.array([len(each.shards) for each in self._intakes])
        self._of_few = np.repeat(sizes <= settings.rules.few_shards, sizes)
        """For each of those places, whether the shard's units are parts."""
        self._remote = any(shard.entry.remote for shard in source.shards)
        traits = Traits(
            access=Access.RANDOM,
            effort=Effort.LOW if self._few and source.shards[0].reader.indexed else Effort.MEDIUM,
            consecutive=not source.options.skip,
            decodes=True,
            flat=source.shards[0].reader is FlatArrayReader,
            sliced=settings.slices_as_rows and source.shards[0].reader is FlatArrayReader,
            blocks_at_once=settings.most_lanes * 3 // 2 if self._remote else 0,
        )
        super().__init__(settings, traits)
        stored_bytes = sum(shard.entry.size or 0 for shard in source.shards)
        options = replace(
            source.options,
            block_bytes=settings.block_bytes,
            slices=settings.slices,
            document_ends=settings.document_ends,
            conventions=settings.rules.adds_partitions,
            slices_as_rows=settings.slices_as_rows,
            split_lines=settings.shuffle
            and not settings.row_windows
            and len(source.shards) <= settings.rules.most_split_shards,
            number_lines=settings.splits_by_row
            or (settings.needs_row_numbers and stored_bytes <= settings.rules.most_numbered_bytes),
            scan_lines=stored_bytes <= settings.rules.most_scanned_bytes,
        )
        if kept:
            options = replace(options, split_lines=kept.split_lines, scan_lines=kept.scan_lines)
        self._catalog = Catalog(source.shards, source.store, options)
        self._blocks = ShardBlocks(self._catalog, settings, self._remote)
        self._row_counts: dict[int, list[Any] | None] = {}
        """The results of `_count_rows`, by how many shards it was allowed to open."""
        self._measured: tuple[PartOrder, PartOrder] | None = None
        """The latest order, and the same with better extents."""
        self._units_are_blocks = False
        """Every unit of every shard is known to be a single block."""
        self._lanes = settings.most_lanes

    def describe(self, shard: int, row: int) -> str:
        number = row if row >= 0 else self._catalog.row_at(shard, ~row)
        name = printable(self._shards[shard].entry.name)
        return f"the line at byte {~row:,} of {name}" if number is None else f"row {number} of {name}"

    def is_numbered(self, rows: Indices) -> bool:
        return bool((rows >= 0).all())

    async def count_up_to(self, context: PassContext, shard: int, rows: Indices) -> Indices:
        return await self._catalog.row_numbers(context, shard, rows)

    def stored_at(self, shard: int, row: int) -> tuple[str, int, int]:
        name, spacing = self._shards[shard].entry.name, self._catalog.single_sequences.get(shard)
        return (name, row, 0) if spacing is None else (name, 0, row * spacing)

    def cut(self) -> Cut:
        options, intakes = self._catalog.options, tuple(self._intakes)
        return replace(super().cut(), split_lines=options.split_lines, scan_lines=options.scan_lines, intakes=intakes)

    def terms(self, epoch: int | None) -> dict[str, Term]:
        remedy = (
            "Give all ranks the same files: each reads its own share. If they must have other files, give Ranks(0, 1), "
            "and steps= to keep them in step"
        )
        settings, known = self.settings, self._source.outline
        terms = {
            "the number of shards": Term(len(self._shards), remedy),
            **{f"the data's {key.replace('_', ' ')}": Term(known[key], remedy) for key in ("shards", "shard_sizes")},
            # The same rows may have other bytes, as gzip stores the time.
            "the data's shard contents": Term(known["shard_contents"], remedy, fatal=False),
        }
        # Ranks that share a block cut it at a fraction. Unless the rows are counted, that needs equal blocks.
        if settings.slices or not self._shards[0].reader.indexed or not settings.keeps_rows:
            terms["the size of a block"] = Term(settings.block_bytes, "Give all ranks the same pool= and transforms")
        return terms | self._shuffle_terms(epoch)

    def _useful_lanes(self) -> int:
        return self._lanes

    def _parts_opened_early(self, context: PassContext) -> int:
        return REMOTE_PARTS_AT_ONCE if self._remote else 0 if self._units_are_blocks else context.workers.count

    def _horizon(self, context: PassContext, lanes: int) -> int:
        if not (self._remote and context.reads_ahead):
            return 0
        return horizon_for(self._source.store.options.read_ahead, self.settings.block_bytes, lanes)

    async def _make_order(self, context: PassContext, epoch: int, lap: int) -> PartOrder:
        settings, orders, opened = self.settings, [], []
        for number, intake in enumerate(self._intakes):
            shards = intake.shards[intake.shards != REMOVED].tolist()
            if len(intake.shards) <= settings.rules.few_shards:
                indexes = await context.tasks.gather(self._catalog.open(context, shard) for shard in shards)
                self._intakes[number] = with_units(intake, indexes)
                order = order_of_units(self._intakes[number], indexes, settings)
                if not self._few:  # Its extents must fit those of other intakes, in which a shard counts as 1.
                    order.extents = np.where(
                        order.shards == REMOVED, NEARLY_NOTHING, (order.highs - order.lows) / WHOLE
                    )
            else:
                order = order_of_shards(intake)
                looks = settings.shuffle and self._shards[0].reader.indexed and shards
                indexes = [await self._catalog.open(context, shards[0])] if looks else []
            rng = settings.rng(epoch, lap, number, 2) if number else settings.rng(epoch, lap)
            orders.append(order.shuffled(settings.rules, rng) if settings.shuffle else order)
            opened += indexes
        self._limit_lanes([unit for index in opened for unit in index.units.values()])
        return PartOrder.joined(orders)

    def _limit_lanes(self, units: list[Unit]) -> None:
        """Allows no more lanes than fit in memory, given what the largest unit holds while it is read."""
        held = max((unit.held for unit in units if not unit.single), default=0)
        room = max(self.settings.pool_bytes, self.settings.rules.least_bytes_for_lanes)
        self._lanes = max(1, min(self.settings.most_lanes, room // max(1, held)))
        self._units_are_blocks = bool(self._of_few.all()) and all(unit.single for unit in units)
        if self._units_are_blocks and units_in_a_part(len(units), self.settings) == 1:
            self._lanes = 1

    async def _order_for_shares(self, context: PassContext, epoch: int, lap: int) -> PartOrder:
        order = await self._order(context, epoch, lap)
        if self._few:
            return order
        if self._measured is None or self._measured[0] is not order:
            extents = await self._shard_extents(context)
            by_part = np.maximum(_by_part(extents, order), NEARLY_NOTHING) if extents else None
            self._measured = order, order if by_part is None else replace(order, extents=by_part)
        return self._measured[1]

    async def part_bytes(self, context: PassContext, epoch: int) -> Array | None:
        order = await self._order(context, epoch, 0)
        if not self._few:
            sizes = [shard.entry.size for shard in self._shards]
            return None if None in sizes else _by_part(sizes, order)
        indexes = await self._catalog.open_all(context)
        totals = [np.cumsum([0, *(unit.size for unit in index.units.values())]) for index in indexes]
        parts = zip(order.shards.tolist(), order.lows.tolist(), order.highs.tolist(), strict=True)
        ends = [np.interp((low, high), indexes[shard].bounds, totals[shard]) for shard, low, high in parts]
        return np.diff(np.reshape(ends, (-1, 2)))[:, 0]

    async def _shard_extents(self, context: PassContext) -> list[Any] | None:
        """Each shard's rows, or else its bytes, if either can be had without asking too many shards."""
        if (counts := await self._count_rows(context, self.settings.rules.most_opened_for_shares)) is not None:
            return counts
        if None not in (sizes := [shard.entry.size for shard in self._shards]):
            return sizes
        if len(sizes) > self.settings.rules.most_asked_for_size:
            return None
        return await context.tasks.gather(self._catalog.size(context, shard) for shard in range(len(sizes)))

    async def _count_rows(self, context: PassContext, most_opened: int) -> list[Any] | None:
        """Each shard's rows, if no more than so many shards must be opened to know them."""
        if most_opened not in self._row_counts:
            counts = [shard.rows for shard in self._shards]
            unknown = [shard for shard, count in enumerate(counts) if count is None]
            if len(unknown) <= most_opened and all(self._shards[shard].reader.indexed for shard in unknown):
                found = await context.tasks.gather(self._catalog.rows(context, shard) for shard in unknown)
                for shard, count in zip(unknown, found, strict=True):
                    counts[shard] = count
            self._row_counts[most_opened] = None if None in counts else counts
        return self._row_counts[most_opened]

    async def remaining_rows(self, context: PassContext, epoch: int, cursor: Cursor, *, cheaply: bool) -> int | None:
        if self._catalog.options.skip or self.settings.slices:
            return None
        most_opened = self.settings.rules.most_opened_for_shares if cheaply else _MOST_OPENED_FOR_LEN
        if (counts := await self._count_rows(context, most_opened)) is None:
            return None
        return await self._count_remaining(context, epoch, cursor, counts)

    async def _shard_blocks(
        self, context: PassContext, epoch: int, lap: int, shard: int, low: int, high: int, lanes: int
    ) -> AsyncGenerator[BlockTask, None]:
        index = ShardIndex(None, {}) if shard == REMOVED else await self._catalog.open(context, shard)
        settings, place = self.settings, int(self._places[shard])
        if settings.shuffle and not self._of_few[place] and not settings.row_windows:
            rng = settings.rng(epoch, lap, place, 1)
            index = index.reordered(stratified_order(len(index.units), settings.rules, rng).tolist())
        horizon = self._horizon(context, lanes)
        async with aclosing(self._blocks.find(context, lap, shard, index, low, high, lanes, horizon)) as tasks:
            async for task in tasks:
                yield task


def _by_part(by_shard: Sequence[Any], order: PartOrder) -> Array:
    """Each part's share of a measure of its shard, in an order whose extents count shards."""
    shares: Array = np.array([*by_shard, 0], np.float64)[order.shards] * order.extents  # The last is for REMOVED.
    return shares
