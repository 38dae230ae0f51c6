"""Turns what a rank had left of one source into ranges."""

from contextlib import aclosing
from itertools import groupby

import numpy as np

from streamload.checkpoint.migrate.chain import COST, rows_before
from streamload.checkpoint.migrate.former import Former
from streamload.checkpoint.migrate.items import IterableReader, SequenceReader
from streamload.checkpoint.migrate.parts import Found, SizedReader
from streamload.checkpoint.migrate.records import INDEX, PACKED, Address, Cursor, Named, Span, coordinate, locate
from streamload.checkpoint.migrate.shards import REMOVED, ShardReader
from streamload.checkpoint.migrate.windows import POSITION, rows_back
from streamload.data.block import PART
from streamload.data.columns import Indices
from streamload.engine.remainder import Share, merged
from streamload.errors import FieldError, ReplayError
from streamload.sources.ranges import ANY_PART, END, OFFSET, HalfUsed, Order, Range, Snapshot, as_table
from streamload.transforms.offsets import OffsetWindows
from streamload.transforms.weigh import Weigh


def _keeps_rows(transform: str) -> bool:
    """Whether a transform, by its name in an identity, gives the sampler one sample for each row."""
    plain_map = transform.startswith("map(") and "batched" not in transform and "skip" not in transform
    is_late = transform.startswith(("map(", "filter(")) and "late" in transform
    return plain_map or is_late or transform.startswith(("select(", "rename(", "mix(", "decode("))


class Converter:
    """For one source of a former loader."""

    def __init__(self, former: Former, source: int, costs: list[str] | None) -> None:
        self._former, self._source, self._costs = former, source, costs
        self._chain = former.chains[source]
        self._reader, self._cut = self._chain.reader, former.cuts[source]
        self._one_each = all(map(_keeps_rows, former.saved["sources"][source].get("transforms", ())))

    async def share(self, cursor: Cursor, taken: Named) -> Share:
        """`taken` are the rows of all sources that had left their cursors, and are not delivered."""
        reader, cut, source = self._reader, self._cut, self._source
        order = Order(reader.epoch, cut.seed[0], cut.seed[1], cut.shuffle and reader.shuffles_rows, joins_shards=False)
        share = Share(order, as_table([]), weight=cursor.weight, served=cursor.served, next_lap=cursor.next_lap)
        if not self._former.branches[source]:
            return share
        blocks = [(address, taken.table[own]) for number, address, own in taken.by_block() if number == source]
        count = len(blocks)
        blocks += [(address, Named.of(source, address, rows).table) for address, rows in cursor.pending]
        # An iterable can only go forwards.
        forwards = sorted(range(len(blocks)), key=lambda number: blocks[number][0].start)
        found = {number: await self._half_used(*blocks[number]) for number in forwards}
        half_used = [found[number][0] for number in range(len(blocks))]
        queue: list[Range] = []
        for piece in await reader.pieces(cursor.unread()) if isinstance(reader, SizedReader) else cursor.spans:
            for each in await self._unread(piece):
                if isinstance(each, HalfUsed):
                    half_used.append(each)
                elif queue and (*queue[-1][:2], queue[-1].stop) == each[:3]:
                    queue[-1] = queue[-1]._replace(stop=each.stop, size=queue[-1].size + each.size)
                elif each.start < each.stop:
                    queue.append(each)
        queue += [each for stripe in cursor.stripes for each in await self._stripe(*stripe)]
        return share._replace(
            queue=as_table(queue),
            half_used=merged(half_used),
            size=reader.size() // cursor.world_size,
            snapshot=self._snapshot([*(each.range for each in half_used), *queue]),
            served=cursor.served - sum(found[number][1] for number in range(count)) * bool(self._former.saved["stop"]),
        )

    async def _is_removed(self, at: int) -> bool:
        return isinstance(self._reader, ShardReader) and await self._reader.shard_at(at) == REMOVED

    async def _half_used(self, address: Address, table: Indices) -> tuple[HalfUsed, int]:
        """Some rows of a block, and what they cost in a mix. It reads the block only if it must."""
        chain, reader = self._chain, self._reader
        table = table[np.lexsort((table[:, PACKED], table[:, INDEX]))]
        indices, packed = table[np.append(True, np.diff(table[:, INDEX]) != 0)][:, [INDEX, PACKED]].T
        if await self._is_removed(address.start):
            return HalfUsed(Range(0), table[:0, :3]), COST * len(indices)
        found, cost = await reader.block_at(address.start), COST * len(indices)
        block = HalfUsed(found.range, np.column_stack([indices, np.zeros_like(indices), packed]))
        names_stored = self._one_each or (reader.rules > 1 and not address.regrouped)
        weighs = [number for number, each in enumerate(chain.transforms) if isinstance(each, Weigh)]
        after_mix = chain.transforms[weighs[0] :] if weighs and self._former.saved["stop"] else []
        if not names_stored or any(each.by if isinstance(each, Weigh) else not each.keeps_rows for each in after_mix):
            try:
                if not names_stored and reader.rules == 1 and self._former.changes[self._source].other_transforms:
                    raise ReplayError
                made, places = await chain.made_at(address, indices)
                (_, keys, _), known = made.samples.today, places >= 0
                keys, cost = keys[places[known]], int(made.samples.costs[places[known]].sum())
                keys[:, OFFSET] = packed[known]
                block = block if names_stored else made.samples.today._replace(keys=keys)
            except (ReplayError, FieldError):
                if self._costs is None:
                    raise
                if not names_stored:
                    self._costs.append("the data now makes other rows, so the half-used blocks come again whole.")
                    block = await self._whole(found)
        return await self._in_slices(block), cost

    async def _whole(self, found: Found) -> HalfUsed:
        if self._chain.windows:
            return (await self._chain.make(found)).samples.today
        stored = np.arange(len(np.unique((await found.load()).positions)))
        return HalfUsed(found.range, np.column_stack([stored, np.full_like(stored, ANY_PART), np.zeros_like(stored)]))

    async def _in_slices(self, block: HalfUsed) -> HalfUsed:
        """The keys of a flat file that is packed in slices."""
        (own, keys, _), cut, reader, saved = block, self._cut, self._reader, self._former.saved
        as_slices = cut.slices_as_rows or saved["shuffle"] or saved["stop"]
        if not (cut.slices and as_slices and not cut.transformed and isinstance(reader, ShardReader)):
            return block
        if not (length := await reader.sliced_length(own.shard)):
            return block
        size, length = cut.slices[0], min(length, own.stop) - own.start
        firsts, packed = keys[:, 0] * size, keys[:, OFFSET]
        if not cut.slices_as_rows:  # It was one row.
            firsts = np.arange(packed[0] // size * size, length, size)
            packed = np.maximum(0, packed[0] - firsts)
        return HalfUsed(own, np.column_stack([firsts, np.minimum(size, length - firsts), packed]))

    async def _unread(self, span: Span) -> list[Range | HalfUsed]:
        """The rows in some coordinates of one part. A block that ranks had split is read, to split it as they did."""
        if await self._is_removed(span[0]):
            return []
        async with aclosing(self._reader.find(*span, coarse=True)) as finding:
            blocks = [found async for found in finding]
        result: list[Range | HalfUsed] = []
        for inside, run in groupby(blocks, key=lambda found: span[0] <= found.start and found.stop <= span[1]):
            if not inside:
                result += [await self._split(found, span) for found in run]
            elif not self._chain.windows:
                result += [found.range for found in run]
            else:
                first, *_, last = 2 * (whole := list(run))
                start = first.range.start if first.begins else await self._border(first.start, first.range.start, False)
                stop = last.range.stop if last.ends else await self._border(last.stop, last.range.stop, True)
                result.append(first.range._replace(start=start, stop=stop, size=sum(each.range.size for each in whole)))
        return result

    async def _split(self, found: Found, span: Span) -> Range | HalfUsed:
        span, own = (max(span[0], found.start), min(span[1], found.stop)), found.range
        if isinstance(self._reader, SequenceReader) and self._one_each:
            positions = np.arange(own.start, own.stop)
        elif (made := await self._chain.make(found)).samples.regrouped:
            return made.samples.today._replace(keys=made.samples.today.keys[self._chain.own(made, found, span)])
        else:
            positions = made.samples.positions
        edges = [own.start, *positions[1:].tolist(), own.stop]
        low, high = (rows_before(at, found, len(positions)) for at in span)
        return own._replace(start=edges[low], stop=edges[high], size=own.size * (high - low) // (len(positions) or 1))

    async def _border(self, at: int, position: int, is_stop: bool) -> int:
        """Where the first window over rows begins that the blocks before a coordinate have not given."""
        chain, reader = self._chain, self._reader
        (number, windows), *others = chain.windows.items()
        ends_late = windows.partial or isinstance(windows, OffsetWindows)
        is_regular = reader.consecutive or not isinstance(reader, ShardReader)
        is_regular &= not (isinstance(reader, ShardReader) and await reader.has_offsets(at - 1))
        is_regular &= not others and all(each.keeps_rows for each in chain.transforms[:number])
        if is_regular and not windows.partial and (reader.seekable or not ends_late):
            return max(0, position - rows_back(windows))
        for number, tail in (await chain.carry_before(at)).tails.items():
            if tail.rows and (back := min(len(tail.rows), rows_back(chain.windows[number]))):
                # Inside a stored row that gave several, a few windows come twice rather than never.
                origin = tail.rows.origin[-back]
                position = min(position, int(origin[POSITION]) + bool(is_stop and origin[PART]))
        return position

    async def _stripe(self, lap: int, block: int, stride: int) -> list[Range]:
        size, windows = self._cut.block_rows, self._chain.windows.values()
        start, period = block * size, stride * size
        if stride == 1:
            return [
                Range(0, lap, await self._border(coordinate(lap, block), start, False) if windows and block else start)
            ]
        # Stripes move back to the rows in which their windows begin, and may then wrap around.
        start -= sum(map(rows_back, windows))
        stripes = (start % period, min(period, start % period + size)), (0, start % period + size - period)
        return [Range(0, lap, max(0, start), END, 0, period, low, high) for low, high in stripes if low < high]

    def _snapshot(self, left: list[Range]) -> Snapshot | None:
        """The latest that lies before all that is left."""
        if not (left and isinstance(reader := self._reader, IterableReader)):
            return None
        (lap, start), size = min((each.lap, each.start) for each in left), self._cut.block_rows
        usable = [at for at in reader.snapshots if coordinate(lap, 0) <= at <= coordinate(lap, start // size)]
        return Snapshot(lap, locate(max(usable))[1] * size, reader.snapshots[max(usable)]) if usable else None
