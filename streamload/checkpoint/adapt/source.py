"""Carries the ranks' places in one source over to what that source has become."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamload.checkpoint.adapt.changes import SourceChange
from streamload.checkpoint.adapt.report import Report
from streamload.checkpoint.checkpoint import Checkpoint
from streamload.epoch.pools import Epoch
from streamload.epoch.position import BLOCK, BlockRows, Position, WaitingRows, shared_out
from streamload.sources.cursor import Address, Cursor, Span, lap_of
from streamload.sources.cut import Cut, Intake
from streamload.sources.sized import SizedReader
from streamload.sources.source import SourceReader
from streamload.transforms.documents import Documents
from streamload.transforms.map import Map
from streamload.transforms.windows import Windows

_CHECKED_BLOCKS = 4


class SourcePlace(NamedTuple):
    """What one rank has left of one source."""

    cursor: Cursor
    returned: BlockRows = ()
    pending: BlockRows = ()
    pieces: WaitingRows = WaitingRows()
    """Rows that are partly packed."""
    is_shared_anew: bool = False


def kept_cut(
    change: SourceChange, saved: Sequence[Cut], reader: SourceReader, report: Report, *, all_begun: bool
) -> Cut | None:
    """The cut under which a source goes on, or None if it begins. `reader` is as a new epoch would have it."""
    if change.old is None:
        return None
    old, own = saved[change.old], reader.cut()
    few = reader.settings.rules.few_shards
    if change.other_data:
        reason = f"it differs in its {change.other_data}"
    elif old.row_windows != own.row_windows or old.draws != own.draws:
        reason = "its rows are now read in another kind of order"
    elif reader.traits.flat and _kind_of_rows(old) != _kind_of_rows(own):
        reason = "its files are now cut into other rows"
    elif change.has_removed and not all_begun:
        reason = "it has lost shards while only some ranks had begun the epoch"
    elif change.has_removed and any(each.units is None and len(each.shards) <= few for each in old.intakes):
        reason = "it has lost shards before this state's rank had opened them"
    else:
        cut = old if change.numbers is None else old.renumbered(change.numbers)
        if not reader.traits.flat:  # Only flat files are cut by these.
            cut = replace(cut, slices=own.slices, slices_as_rows=own.slices_as_rows, document_ends=own.document_ends)
        elif old.transformed and old.slices != own.slices:
            report.add_cost(f"until the epoch ends, {change.label} lacks the few windows that would span two blocks.")
        return replace(cut, intakes=(*cut.intakes, Intake.of(change.added))) if change.added else cut
    report.add_cost(f"{change.label} begins the epoch anew, since {reason}. Its delivered samples come again.")
    return None


def _kind_of_rows(cut: Cut) -> tuple[object, ...]:
    """What decides whether a flat file comes whole, in slices, or in which documents."""
    return not cut.slices, cut.transformed, cut.document_ends and cut.document_ends.eos


class SourceAdapter:
    """For the source that has the number `source` in the new epoch, and `change.old` in the old one."""

    def __init__(
        self, checkpoint: Checkpoint, old: Epoch, new: Epoch, source: int, change: SourceChange, report: Report
    ) -> None:
        self._checkpoint, self._old, self._change, self._report = checkpoint, old, change, report
        self._source, self._chain, self._reader = source, new.stream.chains[source], new.stream.readers[source]
        self._epoch = new.context, new.number
        self._repeats = new.stream.config.data.stop in ("all", "never")

    async def starts(self, ranks: Sequence[int]) -> list[SourcePlace]:
        """Each rank's share of the whole source."""
        world_size = self._checkpoint.world_size
        return [SourcePlace(await self._reader.start(*self._epoch, rank, world_size)) for rank in ranks]

    async def places(self, old: Sequence[Position], *, other_code: bool) -> list[SourcePlace]:
        """What each of these positions, whose pools are closed, has left of the source."""
        change, places = self._change, [await self._place(position) for position in old]
        reads_again = await self._indices_are_void(places, other_code)
        if reads_again:
            self._report.add_cost(
                f"{change.label} now makes other rows of its blocks, so the half-used blocks come again whole."
            )
        if not (reads_again or change.added or change.has_removed):
            return places
        if self._reader.traits.sharded:
            return [(await self._shared_anew([place], reads_again))[0] for place in places]
        self._checkpoint.require_all_ranks()
        return await self._shared_anew(places, reads_again)

    async def _place(self, position: Position) -> SourcePlace:
        """A position's part in this source, without removed shards, and without repeats that no longer belong."""
        number, whole = self._change.old, position.cursor
        assert number is not None

        async def stays(address: Address) -> bool:
            if lap_of(address.start) and not self._repeats:
                return False
            return not self._change.has_removed or await self._reader.holds(*self._epoch, address.start)

        async def remaining(blocks: BlockRows) -> BlockRows:
            return tuple([block for block in blocks if await stays(block[0])])

        cursor = whole.sources[number]
        if not self._repeats:
            cursor = cursor._replace(
                spans=tuple(span for span in cursor.spans if not lap_of(span[0])),
                lanes=tuple(lane for lane in cursor.lanes if not lap_of(lane.at)),
                stripes=tuple(stripe for stripe in cursor.stripes if not stripe.lap),
                next_lap=1,
            )
        own = [source == number and await stays(address) for source, address in position.waiting.blocks]
        pieces = position.waiting.take(np.array(own, bool)[position.waiting.table[:, BLOCK]])
        return SourcePlace(
            cursor,
            await remaining(whole.returned[number] if whole.returned else ()),
            await remaining(whole.shares[number].pending if whole.shares else ()),
            pieces._replace(blocks=tuple((self._source, address) for _, address in pieces.blocks)),
        )

    async def _indices_are_void(self, places: Sequence[SourcePlace], other_code: bool) -> bool:
        """Whether the indices of rows in their blocks would now stand for other rows."""
        change, addresses = self._change, _addresses(places)
        if change.other_columns:  # The blocks' borders follow from the sizes of the columns.
            return True
        if not self._reader.settings.rules.indexes_stored_rows:
            return other_code or change.other_transforms
        may_regroup = any(
            isinstance(each, Windows | Documents) or (isinstance(each, Map) and each.batched and not each.filters)
            for each in self._chain.transforms
        )
        if not (may_regroup or any(address.regrouped for address in addresses)):
            return False
        # An iterable may move on when it is read, and other ranks have other rows of a sharded source.
        if not self._reader.traits.seekable or self._reader.traits.sharded:
            return other_code or change.other_transforms
        for address in addresses if other_code else addresses[:_CHECKED_BLOCKS]:
            if (await self._chain.block_at(*self._epoch, address)).address.regrouped != address.regrouped:
                return True
        return False

    async def _shared_anew(self, places: Sequence[SourcePlace], reads_again: bool) -> list[SourcePlace]:
        """Gives the ranks equal shares of what they have left and of the added shards."""
        cursors, count = [place.cursor for place in places], len(places)
        if reads_again:
            cursors = await self._with_whole_blocks(cursors, _addresses(places))
            places = [SourcePlace(cursor) for cursor in cursors]
        if self._change.added:
            assert isinstance(self._reader, SizedReader)
            added = await self._reader.latest_intake(*self._epoch)
            cursors[0] = cursors[0]._replace(spans=(*cursors[0].spans, *[added] * (added[0] < added[1])))
        cursors = await self._reader.reshard(*self._epoch, cursors, count)
        returned = shared_out((block for place in places for block in place.returned), count)
        pending = shared_out((block for place in places for block in place.pending), count)
        return [
            SourcePlace(cursors[rank], returned[rank], pending[rank], places[rank].pieces, is_shared_anew=True)
            for rank in range(count)
        ]

    async def _with_whole_blocks(self, cursors: list[Cursor], addresses: Sequence[Address]) -> list[Cursor]:
        """The cursors with the blocks at these addresses unread again, and with no span that ends inside a block."""
        old = self._old.stream.readers[self._change.old or 0]
        spans = [await old.block_span(*self._epoch, address.start) for address in addresses]
        spans += [span for cursor in cursors for span in cursor.unread_spans()]
        if not self._reader.traits.seekable:  # Each of its spans is one block, and stays so.
            earliest = min(addresses, key=lambda address: address.start, default=None)
            cursors = [each._replace(resume_at=earliest.as_snapshot) if earliest else each for each in cursors]
        else:
            ends = [at for start, stop in _united(spans) for at in (start, stop - 1)]
            spans = _united([*spans, *[await self._reader.block_span(*self._epoch, at) for at in ends]])
        bare = [cursor._replace(spans=(), lanes=()) for cursor in cursors]
        return [bare[0]._replace(spans=tuple(sorted(set(spans)))), *bare[1:]]


def _addresses(places: Sequence[SourcePlace]) -> list[Address]:
    """Those of all blocks that were read, and that have rows to come."""
    blocks = [address for place in places for address, _ in (*place.returned, *place.pending)]
    return list(dict.fromkeys([*blocks, *(address for place in places for _, address in place.pieces.blocks)]))


def _united(spans: Sequence[Span]) -> list[Span]:
    united: list[Span] = []
    for start, stop in sorted(span for span in spans if span[0] < span[1]):
        if united and start <= united[-1][1]:
            start, stop = united[-1][0], max(stop, united.pop()[1])
        united.append((start, stop))
    return united
