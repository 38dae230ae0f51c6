"""Shares out data among ranks: a whole epoch, or all that other ranks have left. Data changes hands nowhere else."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import xxhash

from streamload.concurrency.context import PassContext
from streamload.data.columns import Indices
from streamload.engine.census import rows_if_small
from streamload.engine.remainder import Remainder, Share, merged
from streamload.engine.setup import Setup
from streamload.errors import RankError
from streamload.sources import ranges
from streamload.sources.ranges import HalfUsed, Order, as_table, rows_in
from streamload.sources.source import SourceReader


def order_of(setup: Setup, source: int, epoch: int) -> Order:
    return Order(epoch, setup.config.seed, source, setup.config.shuffle and setup.readers[source].traits.permutes)


def equal_part(total: Any, rank: int, world_size: int) -> Any:
    """A rank's part of a count. It never falls as the count rises, and the parts add up to the count."""
    return (total + world_size - 1 - rank) // world_size


async def lap_share(
    reader: SourceReader, context: PassContext, order: Order, lap: int, rank: int, world_size: int
) -> Indices:
    """A rank's part of one lap of a source. It gets another part of each."""
    return await _part(reader, context, order, await reader.ranges(context, order, lap), rank + lap, world_size)


async def _part(
    reader: SourceReader, context: PassContext, order: Order, table: Indices, rank: int, world_size: int
) -> Indices:
    if reader.traits.sharded or (world_size == 1 and reader.traits.seekable) or not len(table):
        return table
    if (unit := reader.settings.rows_together) == 1:
        return await reader.share(context, order, table, rank % world_size, world_size)
    units = np.ones(table.shape[1], np.int64)
    units[[ranges.START, ranges.STOP, ranges.SIZE]] = unit
    return await reader.share(context, order, -(-table // units), rank % world_size, world_size) * units


async def new_epoch(
    setup: Setup, context: PassContext, epoch: int, world_size: int, ranks: Iterable[int]
) -> list[Remainder]:
    """What each of these ranks has at the start of an epoch."""
    orders = [order_of(setup, source, epoch) for source in range(len(setup.readers))]
    tables = await context.tasks.gather(
        each.ranges(context, order, 0) for each, order in zip(setup.readers, orders, strict=True)
    )
    if context.compare and setup.config.shuffle and not setup.balances:
        shared = [table for table, each in zip(tables, setup.readers, strict=True) if not each.traits.sharded]
        borders = xxhash.xxh32_hexdigest(b"".join(np.sort(table[:, ranges.START]).tobytes() for table in shared))
        await context.io.run(context.compare, "ranges", epoch, borders, _judge_ranges)
    samples = None if setup.drawn_ahead else setup.config.sampler.samples
    # Every rank reads all the rows if they are few, and makes its part of the draws from them.
    few_rows = await rows_if_small(setup, context) if world_size > 1 and setup.balances else None

    async def share(rank: int, source: int) -> Share:
        reader, order, table = setup.readers[source], orders[source], tables[source]
        own = table if few_rows else await _part(reader, context, order, table, rank, world_size)
        branch, size = setup.config.data.branches[source], int(own[:, ranges.SIZE].sum())
        return Share(order, own, size=size, weight=branch.weight, repeats=branch.repeats)

    return [
        Remainder(
            epoch,
            tuple(await context.tasks.gather(map(partial(share, rank), range(len(tables))))),
            draws=share_of_draws(setup, samples or few_rows, rank, world_size),
            until=setup.config.data.weights_at(0)[1],
        )
        for rank in ranks
    ]


def _judge_ranges(first: str, own: str) -> Exception:
    return RankError(
        "cut the data into other ranges, so they would lose samples. Give all the same pool= and transforms"
    )


def share_of_draws(setup: Setup, draws: int | None, rank: int, world_size: int) -> int | None:
    """A rank's part of so many draws, in whole batches, so that only the last rank has a short one."""
    if draws is None:
        return None
    size, draws = setup.config.sampler.least_rows(), int(draws)
    low, high = (min(draws, -(-draws // size) * each // world_size * size) for each in (rank, rank + 1))
    return high - low


async def share_out(
    setup: Setup, context: PassContext, old: Sequence[Remainder], world_size: int, ranks: Iterable[int]
) -> list[Remainder]:
    """These ranks' equal parts of what all former ranks have left of one epoch. No samples may be waiting."""
    draws = None if old[0].draws is None else sum(each.draws or 0 for each in old)
    common = Remainder(
        old[0].epoch,
        (),
        ended=all(each.ended for each in old),
        step=max(each.step for each in old),
        pools=max(1, *(each.pools for each in old)),
        layout=max((each.layout for each in old), key=len),
        until=old[0].until,
    )
    if draws is not None and await rows_if_small(setup, context):
        (whole,) = await new_epoch(setup, context, common.epoch, 1, [0])
        common = common._replace(shares=whole.shares, ended=False)
        return [common._replace(draws=share_of_draws(setup, draws, rank, world_size)) for rank in ranks]
    ranks = list(ranks)
    wanted = ranks if draws is None else range(world_size)
    by_source = [
        await share_source(reader, context, [each.shares[source] for each in old], world_size, wanted)
        for source, reader in enumerate(setup.readers)
    ]
    new = [common._replace(shares=shares) for shares in zip(*by_source, strict=True)]
    if draws is None:
        return new
    fed = [rank for rank, left in enumerate(new) if not all(each.is_empty for each in left.shares)] or [0]
    own_draws = {rank: share_of_draws(setup, draws, number, len(fed)) for number, rank in enumerate(fed)}
    return [new[rank]._replace(draws=own_draws.get(rank, 0)) for rank in ranks]


async def share_source(
    reader: SourceReader, context: PassContext, old: Sequence[Share], world_size: int, ranks: Iterable[int]
) -> list[Share]:
    """The same for one source."""
    whole = await _together(reader, context, old)
    common = whole._replace(size=whole.size // world_size, served=whole.served // world_size)
    return [
        common._replace(
            queue=await _part(reader, context, whole.order, whole.queue, rank, world_size),
            half_used=_part_of_halves(whole.half_used, rank, world_size, reader.settings.rows_together),
            extra=equal_part(whole.extra, rank, world_size),
        )
        for rank in ranks
    ]


async def _together(reader: SourceReader, context: PassContext, old: Sequence[Share]) -> Share:
    """All that the ranks have left of a source, as one share."""
    next_lap, tables = max(each.next_lap for each in old), [each.unread() for each in old]
    for rank, each in enumerate(old):  # A rank also leaves its part of the laps that only others have begun.
        tables += [
            await lap_share(reader, context, each.order, lap, rank, len(old)) for lap in range(each.next_lap, next_lap)
        ]
    queue, snapshots = np.concatenate([as_table([]), *tables]), [each.snapshot for each in old if not each.is_empty]
    return old[0]._replace(
        queue=queue[np.argsort(queue[:, ranges.LAP], kind="stable")],
        lanes=(),
        half_used=tuple(
            sorted(merged(half for each in old for half in each.half_used), key=lambda half: half.range.lap)
        ),
        size=sum(each.size for each in old),
        snapshot=None if None in snapshots else min(filter(None, snapshots), default=None),
        marks=max((each.marks for each in old), key=len),
        served=sum(each.served for each in old),
        next_lap=next_lap,
        extra=sum(each.extra for each in old),
    )


def _part_of_halves(blocks: Sequence[HalfUsed], rank: int, world_size: int, unit: int) -> tuple[HalfUsed, ...]:
    """An equal number of the samples for each rank, in whole units, from as few blocks as can be."""
    total, before, own = sum(len(each.keys) for each in blocks), 0, []
    # The first ranks get the odd rows of the unread ranges, so the last get these.
    low, high = (min(total, -(-total // unit) * each // world_size * unit) for each in (rank, rank + 1))
    for block in blocks:
        count = len(block.keys)
        start, stop = max(0, low - before), min(count, high - before)
        if block.regrouped:  # If its map changes, all of it comes again, so only one rank may have it.
            start, stop = (0, count) if low <= before + count // 2 < high else (0, 0)
        if start < stop:
            part = block.range._replace(size=block.range.size * (stop - start) // count)
            own.append(block._replace(range=part, keys=block.keys[start:stop]))
        before += count
    return tuple(own)


async def rows_left(setup: Setup, context: PassContext, left: Remainder, *, cheaply: bool) -> int | None:
    """How many samples a remainder has, if that is known without reading. Unless `cheaply`, it may open many shards."""
    share = left.shares[0]
    if not setup.keeps_rows:
        return None
    rows = await setup.readers[0].rows(context, share.order, cheaply=cheaply)
    if rows is None or (counts := rows_in(share.unread(), rows)) is None:
        return None
    return int(counts.sum()) + sum(len(half.keys) for half in share.half_used) + len(left.waiting.order)


async def steps_left(setup: Setup, context: PassContext, left: Remainder, *, cheaply: bool) -> int | None:
    """How many batches a remainder gives, if that is known without reading."""
    if (count := setup.config.sampler.count)(0) is None or not setup.traits.seekable:
        return None
    rows = 0 if left.draws == 0 else await rows_left(setup, context, left, cheaply=cheaply)
    if left.draws:  # Without rows, a rank cannot make its draws.
        return count(left.draws) if rows else None
    return None if rows is None else count(rows)


async def common_end(
    setup: Setup, context: PassContext, everyone: Sequence[Remainder], uneven: str, *, cheaply: bool
) -> int | None:
    """The step at which all ranks end under "fill" or "drop", if that is known without reading."""
    # Ranks that can ask each other need take no step for a batch that is emptied.
    if (setup.traits.sharded and context.world_size > 1) or (cheaply and setup.sifts_batches):
        return None
    ends = []
    for left in everyone:
        if (steps := await steps_left(setup, context, left, cheaply=cheaply)) is None:
            return None
        ends.append(left.step + steps)
    return min(ends) if uneven == "drop" else max(ends)


def may_be_counted(setup: Setup) -> bool:
    """Whether the number of batches can follow from the number of stored rows."""
    return setup.traits.seekable and setup.keeps_rows and setup.config.sampler.count(0) is not None


def share_delivered(setup: Setup, left: Remainder) -> float | None:
    """About how much of its epoch lies before a remainder, by the size of the data. None if that is unknown."""
    data, shares = setup.config.data, []
    for source, (share, branch) in enumerate(zip(left.shares, data.branches, strict=True)):
        if share.size and share.weight:
            laps = (branch.repeats or 1) if data.stop == "first" else min(1, branch.repeats or 1)
            lap = None if laps > 1 else 0
            waiting = [half.range for each, half in left.waiting.blocks if each == source]
            size = share.size_left(lap) + sum(each.size for each in waiting if lap in (None, each.lap))
            shares.append(min(1, max(0, (share.next_lap if laps > 1 else 1) - size / share.size) / laps))
    if not shares or data.stop == "never":
        return None
    if left.ended and not left.waiting.blocks:
        return 1.0
    return max(shares) if data.stop == "first" else min(shares)
