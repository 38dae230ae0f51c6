"""Reads a data set without a loader: in stored order, on one rank, as samples."""

import math
from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import ExitStack, aclosing, closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data import measure
from streamload.data.block import PART, ROW, SHARD, Block, join
from streamload.engine.budget import OneBlock
from streamload.engine.config import default_workers, plain_config
from streamload.engine.feeds import new_feed
from streamload.engine.remainder import Remainder, Share
from streamload.engine.settings import USUAL_BLOCK_ROWS
from streamload.engine.setup import Setup
from streamload.engine.sharing import new_epoch, order_of
from streamload.formats.tokens.flat_arrays import TOKENS, FlatArrayReader
from streamload.recipe import Branch, Recipe
from streamload.runtime.blocking import items_of, result_of
from streamload.runtime.late.steps import map_rows
from streamload.sources.first_rows import stored_rows, stored_tokens
from streamload.sources.ranges import Range, as_table
from streamload.sources.sequence import SequenceSource
from streamload.sources.shards import ShardSource
from streamload.stats import Counters
from streamload.transforms.inline import Inline
from streamload.transforms.map import Map

_ROWS_AT_ONCE = 4096
"""So many rows become Python objects at a time."""


def blocks(data: Recipe, **options: Any) -> Generator[Block, None, None]:
    """The rows of `placed_blocks`."""
    with closing(placed_blocks(data, **options)) as found:
        yield from (block for _, block in found)


def placed_blocks(
    data: Recipe,
    *,
    only: Sequence[Range] | None = None,
    setup: Setup | None = None,
    workers: int = 0,
    counters: Counters | None = None,
    most: float = math.inf,
    epoch: int = 0,
    peek: bool = False,
    only_to_count: bool = False,
    timeout: float | None = None,
) -> Generator[tuple[Range, Block], None, None]:
    """The rows after all transforms. Unless the data is a mix, they come with the stored block that has given them.

    Args:
        only: Read these ranges of the one source.
        setup: That of `plain_config`, for a caller that keeps it over several readings.
        most: Stop after so many, and read and map nothing that they can do without.
        peek: An iterator keeps its items for a later reading.
        only_to_count: Leave out the late maps that cannot change the number of rows.
    """
    lazily = most < math.inf
    transforms = [each for branch in data.branches for each in branch.transforms]
    # What a batched map gives may depend on where its blocks end, so those must be the usual ones.
    small = lazily and not any(isinstance(each, Map) and each.batched for each in transforms)

    def rows_wanted(left: float) -> int:
        return int(min(left, USUAL_BLOCK_ROWS)) if small else USUAL_BLOCK_ROWS

    async def stage(context: PassContext) -> AsyncGenerator[tuple[Range, Block], None]:
        context.reads_ahead, wanted, setup = not lazily, most, own
        if only is None:
            (left,) = await new_epoch(setup, context, epoch, 1, [0])
        else:
            left = Remainder(epoch, (Share(order_of(setup, 0, epoch), as_table(only)),))
        async with aclosing(new_feed(setup, context, left, 0, 1, counted=True)) as feed:
            while not left.ended:
                taken = await feed.take(left, OneBlock(rows_wanted(most)))
                left, rows, done = (
                    left._replace(shares=taken.shares, ended=taken.ended),
                    join([each.block for each in taken.rows]),
                    0,
                )
                rows = rows if taken.order is None else rows.take(taken.order)
                while done < len(rows):
                    count = rows_wanted(wanted) if setup.late_steps else _ROWS_AT_ONCE
                    block = rows.take(np.arange(done, min(done + count, len(rows))))
                    done += len(block)
                    if setup.late_steps:
                        block = await map_rows(context, setup, epoch, block, counted=True, only_to_count=only_to_count)
                    yield taken.rows[0].range, block if len(block) <= wanted else block.take(np.arange(int(wanted)))
                    if (wanted := wanted - len(block)) <= 0:
                        return
                for source, reader in setup.forward.items():
                    reader.forget_before(min((each.start for each in left.ranges_of(source)), default=0))

    if not most:
        return
    with ExitStack() as stack:
        branches = (
            replace(each, source=stack.enter_context(each.source.looked_at(briefly=peek))) for each in data.branches
        )
        data = replace(data, branches=tuple(branches))
        config = plain_config(_with_late_tail(data) if lazily else data, rows_wanted(most))
        config = replace(config, workers=workers or config.workers)
        own = setup or stack.enter_context(closing(Setup(config)))
        yield from items_of(stage, config.workers, timeout, counters)


def _with_late_tail(data: Recipe) -> Recipe:
    """The same samples, but the last maps of single samples are late, so that they can be run on a few rows."""
    branches = []
    for branch in data.branches:
        transforms = list(branch.transforms)
        for number, each in reversed(list(enumerate(transforms))):
            if each.late:
                continue
            if not (isinstance(each, Map) and not each.batched) and not (isinstance(each, Inline) and each.keeps_rows):
                break
            transforms[number] = replace(each, late=True)
        branches.append(replace(branch, transforms=tuple(transforms)))
    return data if data.is_mix else replace(data, branches=tuple(branches))


def samples(data: Recipe, **options: Any) -> Generator[Any, None, None]:
    """The rows of `blocks`, one by one."""
    with closing(blocks(data, **options)) as found:
        for block in found:
            yield from block.with_own_values().to_samples()


def count(data: Recipe) -> int:
    """See `Dataset.count`."""
    data, _ = data.without_last_maps()
    source = data.branches[0].source
    if not data.is_mix and not data.branches[0].transforms:
        if isinstance(source, SequenceSource) and source.order is None:
            return len(source.indices())
        if isinstance(source, ShardSource) and (rows := rows_by_metadata(source)) is not None:
            return sum(rows)
    return sum(map(len, blocks(data, only_to_count=True)))


def tokens_by_metadata(data: Recipe, by: measure.By) -> int | None:
    """The tokens of one source, if it is flat files as they are stored."""
    source, is_as_stored = data.branches[0].source, all(each.late for each in data.branches[0].transforms)
    if not (isinstance(source, ShardSource) and is_as_stored and by == TOKENS) or source.options.skip:
        return None
    is_flat = all(shard.reader is FlatArrayReader for shard in source.shards)
    return result_of(partial(stored_tokens, source=source), default_workers()) if is_flat else None


def total_length(data: Recipe, by: measure.By) -> float:
    """See `measure.total`: that of one source before its late steps. Where it can, it decodes no other field."""
    if (tokens := tokens_by_metadata(data, by)) is not None:
        return tokens
    source, transforms = data.branches[0].source, tuple(each for each in data.branches[0].transforms if not each.late)
    if isinstance(source, ShardSource) and isinstance(by, str) and not transforms:
        source = replace(source, options=replace(source.options, columns=source.options.columns or (by,)))
    with closing(blocks(replace(data, branches=(Branch(source, transforms),)))) as found:
        return sum(measure.total(block, by, lambda origin: f"row {origin[ROW]} of {source!r}") for block in found)


def rows_by_metadata(source: ShardSource, enough: float = math.inf) -> list[int] | None:
    """See `stored_rows`."""
    return result_of(lambda context: stored_rows(context, source, enough), default_workers())


def stops_after(data: Recipe, count: int) -> list[int] | None:
    """For each shard up to that of the `count`-th sample, the stored row after the last sample that it has given.

    It is None if a stored row has given several samples, so that no cut between rows will do.
    """
    stops: dict[int, int] = {}
    with closing(blocks(data, most=count, only_to_count=True)) as found:
        for block in filter(len, found):
            if block.origin[:, PART].any():
                return None
            shards, firsts = np.unique(block.origin[::-1, SHARD], return_index=True)
            stops |= zip(shards.tolist(), (block.origin[::-1, ROW][firsts] + 1).tolist(), strict=True)
    return [stops.get(shard, 0) for shard in range(max(stops, default=0) + 1)]
