"""Counts all the data for a sampler that draws with replacement, and finds the rows that its pools lack.

An epoch's pools have each row once, so even draws from them give every row the chance that the least likely should
have. What a row should have beyond that is its excess. It gets that as an extra row of pools, whichever rank reads it.
"""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.block import LAP, Block, join, times_before
from streamload.data.columns import Array, Indices
from streamload.engine.lanes import read_share
from streamload.engine.remainder import Remainder, Share
from streamload.engine.setup import Setup
from streamload.kernels.spans import compact
from streamload.samplers.balanced import BalancedSampler
from streamload.samplers.per_group import capped, check_group_count
from streamload.samplers.sampler import ExtraRows
from streamload.sources.block_task import BlockTask
from streamload.sources.ranges import STORED, Order, Range, as_ranges, as_table
from streamload.sources.source import Effort
from streamload.transforms.source_rows import SourceRows

_PIECES_IN_A_POOL = 256
_FEWEST_BATCHES_OF_GROUPS = 4
GOLDEN_RATIO = (5**0.5 - 1) / 2
_SURELY_TOO_LARGE = 4
"""Data that would fill so many pools, by what was read of it, is not read on to be sure."""


async def rows_if_small(setup: Setup, context: PassContext) -> int | None:
    """The rows of all ranks together, if they fit one pool. It reads up to a pool to find out, once."""
    if not setup.traits.seekable or setup.traits.sharded or setup.config.data.is_mix:
        return None
    if setup.notes.get("small", [None])[0] != (terms := setup.terms(None)):  # A list may have grown.
        order = Order(0, setup.config.seed, 0, setup.config.shuffle and setup.readers[0].traits.permutes)
        share, count, nbytes, size = Share(order, await setup.readers[0].ranges(context, order, 0)), 0, 0.0, 0
        whole, most = share.size_left(), setup.config.pool_bytes
        async with aclosing(read_share(setup.chains[0], context, share)) as blocks:
            async for rows, _ in blocks:
                count, nbytes, size = count + len(rows), nbytes + rows.row_bytes * len(rows), size + rows.range.size
                if nbytes > most or nbytes * whole > _SURELY_TOO_LARGE * most * max(1, size):
                    count = 0
                    break
        setup.notes["small"] = terms, count or None
    return setup.notes["small"][1]  # type: ignore[no-any-return]


async def extra_rows(
    setup: Setup, context: PassContext, left: Remainder, rows: int, rank: int, ranks: int
) -> ExtraRows | None:
    """Those of the pool of so many rows that begins at a remainder, on one of so many ranks that share the data."""
    sampler, data = setup.config.sampler, setup.config.data
    if not isinstance(sampler, BalancedSampler) or not setup.traits.seekable or data.is_mix:
        return None
    # A list may have grown, and `order=` may give other items in each epoch.
    terms = setup.readers[0].terms(None), getattr(data.branches[0].source, "order", None) is not None and left.epoch
    if setup.notes.get("census", [None])[0] != terms:
        await (census := _Census(sampler)).count(setup, context, left.epoch)
        setup.notes["census"] = terms, census
    census = setup.notes["census"][1]
    found: ExtraRows = await (
        census.whole_groups(setup, context, left, rows, rank, ranks)
        if sampler.per_group
        else census.extra_rows(setup, context, left, rank, ranks)
    )
    block = replace(found.block, origin=found.block.origin.copy())
    block.origin[:, LAP] = 1 + left.pools  # So that random maps get other seeds than in any other pool.
    return found._replace(block=block)


class _Census:
    """The groups with the most excess are kept in memory, in up to half a pool. The others' blocks take turns."""

    def __init__(self, sampler: BalancedSampler) -> None:
        self._sampler, self._codes = sampler, dict[Any, int]()
        self._kept: tuple[int, Block, Array] | None = None

    async def count(self, setup: Setup, context: PassContext, epoch: int) -> None:
        order, ranges, tallies, most = (
            Order(epoch, setup.config.seed, 0, False),
            list[Range](),
            [],
            setup.config.pool_bytes,
        )
        # In the order of storage, so that the turns give a pool blocks from all over sorted data.
        share = Share(order, np.unique(await setup.readers[0].ranges(context, order, 0), axis=0))
        async with aclosing(read_share(setup.chains[0], context, share, width=1)) as found:
            async for rows, _ in found:
                codes, keys = await self._groups(setup, context, epoch, rows.block)
                codes = np.array([self._codes.setdefault(key, len(self._codes)) for key in keys], np.int64)[codes]
                table, numbers = _pieces(rows, most / _PIECES_IN_A_POOL if setup.traits.permutes else math.inf)
                pairs, counts = np.unique((len(ranges) + numbers) << 32 | codes, return_counts=True)
                ranges += table
                tallies.append(np.array([pairs >> 32, pairs & 0xFFFFFFFF, counts, counts * rows.row_bytes], np.int64))
        numbers, codes, counts, nbytes = np.concatenate(tallies, axis=1)
        sizes, group_bytes = np.bincount(codes, counts), np.bincount(codes, nbytes)
        self._ranges, self._shares = as_table(ranges), self._sampler.shares(list(self._codes))
        self._by_key = dict(zip(self._codes, self._shares.tolist(), strict=True))
        self._tallies = np.array([numbers, codes, counts] if self._sampler.per_group else [])
        """Each pair of a block and a group, with its rows."""
        chances, self._pools = self._shares / sizes, group_bytes.sum() / most
        # With `samples`, a pool's draws do not go by its rows, so even draws from the pools favour some.
        least, rarest = 0 if self._sampler.samples else chances.min(), np.argsort(-chances, kind="stable")
        is_kept = np.isin(np.arange(len(sizes)), rarest[np.cumsum(group_bytes[rarest]) <= most / 2])
        self._kept_excess, self._excess = (chances - least) * is_kept, (chances - least) * ~is_kept
        self._own_share, self._kept_blocks = least * sizes.sum(), np.unique(numbers[self._kept_excess[codes] > 0])
        masses = np.bincount(numbers, counts * self._excess[codes])
        self._turns = capped(masses, math.ceil(min(1, 2 * masses.sum()) * len(ranges) / self._pools))
        """The share of the pools that each block is in."""

    async def extra_rows(self, setup: Setup, context: PassContext, left: Remainder, rank: int, ranks: int) -> ExtraRows:
        epoch = left.epoch if setup.traits.effort == Effort.HIGH else 0  # A user's code may augment the rows.
        if not self._kept or self._kept[0] != epoch:
            due = dict.fromkeys(self._kept_blocks.tolist(), 1.0)
            self._kept = epoch, *await self._read(setup, context, left.epoch, due, self._kept_excess)
        # The pools of an epoch are evenly spaced, so that each block has about as many turns as it should.
        rng, pools = np.random.default_rng([setup.config.seed, left.epoch]), math.ceil(self._pools / ranks)
        phase = rng.random() + (rng.permutation(pools)[left.pools % pools] + rank / ranks) / pools
        numbers = np.flatnonzero(np.diff(np.floor(np.cumsum(np.append(phase, self._turns)))))
        due = {number: self._turns[number] for number in numbers.tolist()}
        block, chances = await self._read(setup, context, left.epoch, due, self._excess)
        return ExtraRows(join([self._kept[1], block]), np.append(self._kept[2], chances), self._own_share, self._by_key)

    async def whole_groups(
        self, setup: Setup, context: PassContext, left: Remainder, rows: int, rank: int, ranks: int
    ) -> ExtraRows:
        """For `per_group`: about so many rows to draw from, since a pool's own may have few groups, or few of each."""
        (numbers, codes, counts), per_group = self._tallies, self._sampler.per_group or 1
        check_group_count(self._shares, groups := self._sampler.batch_size // per_group)
        sizes, turn = np.bincount(codes, counts), left.pools * ranks + rank % ranks
        # Priority sampling. Groups that begin in one block share their luck, so that few blocks must be read, and it
        # goes round from pool to pool, so that all get their turn.
        luck = np.random.default_rng([setup.config.seed, left.epoch]).random(len(self._ranges))
        priorities = self._shares / (1 - (luck + turn * GOLDEN_RATIO) % 1)[numbers[np.unique(codes, True)[1]]]
        rng = np.random.default_rng([setup.config.seed, left.epoch, rank, left.pools])
        count = max(_FEWEST_BATCHES_OF_GROUPS * groups, math.ceil(len(sizes) * rows / sizes.sum()))
        order, weights = np.lexsort((rng.random(len(sizes)), -priorities)), np.zeros(len(sizes))
        weights[order[:count]] = np.maximum(self._shares[order[:count]], priorities[order[count:]].max(initial=0))
        wanted = np.maximum(per_group, np.ceil(capped(weights, groups) / groups * rows)) * (weights > 0)
        # Each group takes blocks until it has its rows, and all go by one order.
        pairs = np.lexsort((rng.permutation(len(self._ranges))[numbers], codes))
        before = np.cumsum(counts[pairs]) - counts[pairs] - (np.cumsum(sizes) - sizes)[codes[pairs]]
        blocks, taken = [], [np.zeros(0, np.int64)]
        needed = np.unique(numbers[pairs[before < wanted[codes[pairs]]]])
        async with aclosing(self._blocks(setup, context, left.epoch, rng.permutation(needed).tolist())) as found:
            async for block, own, _ in found:
                kept = rng.permutation(np.flatnonzero(own >= 0))
                kept = kept[times_before(own[kept]) < wanted[own[kept]]]
                np.subtract.at(wanted, own[kept], 1)
                blocks.append(block.take(kept).with_columns(compact))
                taken.append(own[kept])
        own = np.concatenate(taken)
        return ExtraRows(join(blocks), weights[own] / np.bincount(own)[own], 0, self._by_key, own)

    async def _read(
        self, setup: Setup, context: PassContext, epoch: int, turns: dict[int, float], excess: Array
    ) -> tuple[Block, Array]:
        """The rows of these blocks that have an excess, and the chances that give it to them in their turns."""
        blocks, chances = [], [np.zeros(0)]
        async with aclosing(self._blocks(setup, context, epoch, list(turns))) as found:
            async for block, codes, number in found:
                own = excess[codes] * (codes >= 0)
                blocks.append(block.take(np.flatnonzero(own)).with_columns(compact))
                chances.append(own[own > 0] / turns[number])
        return join(blocks), np.concatenate(chances)

    async def _blocks(
        self, setup: Setup, context: PassContext, epoch: int, numbers: list[int]
    ) -> AsyncGenerator[tuple[Block, Indices, int], None]:
        """These blocks, each with its rows' groups and its number. A group that was not counted is -1."""
        chain, order = setup.chains[0], Order(epoch, setup.config.seed, 0, False)

        async def find() -> AsyncGenerator[tuple[BlockTask, None, int], None]:
            for own, number in zip(as_ranges(self._ranges[numbers]), numbers, strict=True):
                async with aclosing(chain.find(context, order, own)) as tasks:
                    async for task in tasks:
                        yield task, None, number

        async with aclosing(chain.rows(context, epoch, find(), counted=False)) as found:
            async for rows, number in found:
                codes, keys = await self._groups(setup, context, epoch, rows.block)
                yield rows.block, np.array([self._codes.get(key, -1) for key in keys], np.int64)[codes], number

    async def _groups(self, setup: Setup, context: PassContext, epoch: int, block: Block) -> tuple[Indices, list[Any]]:
        for mapper in setup.put_off_maps if len(block) else ():
            block, _, _ = await mapper.apply(context, epoch, block)
        return await context.workers.run(self._sampler.groups, block, setup.describe)


def _pieces(rows: SourceRows, most_bytes: float) -> tuple[list[Range], Indices]:
    """A sequence's block as smaller ranges, with the number of each row's. A few blocks of items may fill a pool."""
    own = rows.range
    if rows.regrouped or rows.row_bytes * len(rows) <= most_bytes:
        return [own], np.zeros(len(rows), np.int64)
    step = math.ceil(most_bytes / rows.row_bytes)
    starts = range(own.start, own.stop, step)
    return [own._replace(start=at, stop=min(at + step, own.stop)) for at in starts], rows.keys[:, STORED] // step
