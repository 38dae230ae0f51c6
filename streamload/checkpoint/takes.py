"""Carries shares over to a source that has gained, lost or moved the end that `Dataset.take` gives it."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace

import numpy as np

from streamload.checkpoint.identity import Identity
from streamload.concurrency.context import PassContext
from streamload.data.block import ROW
from streamload.data.columns import Indices
from streamload.data.columns import ranges as stretches
from streamload.engine.remainder import Share, merged
from streamload.formats.first_rows import FirstRowsReader
from streamload.sources.ranges import (
    ANY_PART,
    END,
    LAP,
    START,
    STOP,
    STORED,
    HalfUsed,
    Order,
    Range,
    as_ranges,
    as_table,
)
from streamload.sources.sequence import SequenceSource, ordered
from streamload.sources.shards import ShardReader, ShardSource
from streamload.sources.source import SourceReader


async def with_other_limits(
    shares: Sequence[Share],
    old: Identity,
    new: Identity,
    numbers: Indices | None,
    reader: ShardReader,
    context: PassContext,
) -> list[Share]:
    """For shards, some of which end at a row. `numbers` has today's number of each former shard."""
    assert numbers is not None
    before = {int(numbers[shard]): rows for shard, rows in old.get("row_limits", ()) if numbers[shard] >= 0}
    now, shares = {shard: rows for shard, rows in new["row_limits"] if shard in numbers}, list(shares)
    for shard in sorted({*before, *now}):
        limits = before.get(shard, END), now.get(shard, END)
        # A file of lines goes by bytes while it is read whole, and by rows while it is cut.
        rows, offsets = await _row_offsets(reader, context, shares[0].order, shard) if END in limits else (None, None)
        shares = [_moved(share, shard, limits, rows, offsets) for share in shares]
        if limits[1] > limits[0]:
            start = limits[0] if rows is None or offsets is None else _at(limits[0], rows, offsets)
            (added,) = as_ranges(await reader.whole_shards(context, [shard], 0))
            queue = np.concatenate([shares[-1].queue, as_table([added._replace(start=start)] * (start < END))])
            shares[-1] = shares[-1]._replace(queue=queue)
    return shares


async def _row_offsets(
    reader: ShardReader, context: PassContext, order: Order, number: int
) -> tuple[Indices, Indices] | tuple[None, None]:
    """The numbers and the offsets of all rows of a shard, if it goes by bytes when it is whole."""
    shard = reader.catalog.shards[number]
    while issubclass(shard.reader, FirstRowsReader):
        shard = shard.info[0]
    source = ShardSource((shard,), reader.source.store, reader.source.options)
    whole = source.reader(replace(reader.settings, shuffle=False, cast_at_once=None))
    if shard.rows is not None or not ((opened := (await whole.catalog.open(context, 0)).reader) and opened.has_offsets):
        return None, None
    rows, offsets = [], []
    async with aclosing(whole.blocks(context, order, Range(0))) as tasks:
        async for task in tasks:
            loaded = await task.loaded(context)
            rows.append(loaded.block.origin[:, ROW].copy())
            offsets.append(np.asarray(loaded.positions))
    return np.concatenate(rows), np.concatenate(offsets)


def _at(position: int, old: Indices, new: Indices) -> int:
    """The new position of the first row from an old one on."""
    place = int(np.searchsorted(old, position))
    return int(new[place]) if place < len(new) else END


def _moved(share: Share, shard: int, limits: tuple[int, int], rows: Indices | None, offsets: Indices | None) -> Share:
    """The share with one shard's ranges in its new positions, and ending where it did."""
    old, new = (rows, offsets) if limits[0] < END else (offsets, rows)

    def runs(own: Range) -> list[Range]:
        own = own._replace(stop=min(own.stop, limits[0]))
        if old is None or new is None:
            return [own] if own.start < min(own.stop, limits[1]) else []
        edges = np.flatnonzero(np.diff(own.holds(old), prepend=False, append=False)).reshape(-1, 2)
        return [
            Range(shard, own.lap, start, stop, own.size // len(edges))
            for start, stop in np.append(new, END)[edges].tolist()
        ]

    halves = []
    for half in share.half_used:
        if half.range.shard == shard:
            if not (own := runs(half.range)):
                continue
            keys = half.keys.copy()
            if old is not None and not half.regrouped:  # Stripes have become one range, with more rows.
                places = np.flatnonzero(half.range.holds(old))
                keys[:, STORED] = places[keys[:, STORED]] - places[0]
            keys = keys[own[0].start + keys[:, STORED] < limits[1]] if limits[1] < END else keys
            half = HalfUsed(own[0]._replace(stop=own[-1].stop), keys, half.regrouped)
        halves.append(half)
    queue = [each for own in as_ranges(share.unread()) for each in (runs(own) if own.shard == shard else [own])]
    return share._replace(half_used=merged(halves), lanes=(), queue=as_table(queue))


def with_other_indices(
    shares: Sequence[Share], old: Identity, source: SequenceSource, reader: SourceReader
) -> list[Share]:
    """For a sequence, whose places change with its length, or when it is no longer permuted."""
    splits = tuple(each for each in source.subsets if not each[0].startswith("take("))
    before, now = replace(source, subsets=splits).indices()[: old.get("chosen_items")], source.indices()
    former = shares[0].order
    order = former._replace(permuted=former.permuted and reader.traits.permutes)
    # Repeats are not worth carrying over.
    table = np.concatenate([each.unread() for each in shares])
    table = table[table[:, LAP] == 0]
    halves = [half for each in shares for half in each.half_used if not half.range.lap]
    table = np.concatenate([table, as_table(half.range for half in halves if half.regrouped)])
    places = stretches(table[:, START], np.minimum(table[:, STOP], len(before)) - table[:, START])
    indices = ordered(before, former, 0)
    whole = np.append(indices[places], now[len(before) :]).astype(np.int64)
    keys = [np.stack([whole, np.full_like(whole, ANY_PART), np.zeros_like(whole)], axis=1)]
    for half in halves:
        if not half.regrouped:
            keys.append(np.column_stack([indices[half.range.start + half.keys[:, STORED]], half.keys[:, STORED + 1 :]]))

    new_places = np.full(len(source.items), -1)
    new_places[ordered(now, order, 0)] = np.arange(len(now))
    left = np.concatenate(keys)
    left[:, STORED] = new_places[left[:, STORED]]
    left = left[left[:, STORED] >= 0]
    left, size, blocks = left[np.argsort(left[:, STORED], kind="stable")], reader.settings.block_rows, []
    for own in np.split(left, np.flatnonzero(np.diff(left[:, STORED] // size)) + 1) if len(left) else ():
        start, stop = own.item(0, STORED), own.item(-1, STORED) + 1
        blocks.append(HalfUsed(Range(0, 0, start, stop, len(own)), own - np.array([start, 0, 0])))
    empty = [each._replace(order=order, queue=as_table([]), lanes=(), half_used=(), next_lap=1) for each in shares]
    return [empty[0]._replace(half_used=tuple(blocks)), *empty[1:]]
