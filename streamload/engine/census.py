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
from streamload.data.block import LAP, Block, join
from streamload.data.columns import Array, Indices
from streamload.engine.lanes import read_share
from streamload.engine.remainder import Remainder, Share
from streamload.engine.setup import Setup
from streamload.kernels.spans import compact
from streamload.samplers.balanced import BalancedSampler
from streamload.samplers.sampler import ExtraRows
from streamload.sources.block_task import BlockTask
from streamload.sources.ranges import STORED, Order, Range, as_ranges, as_table
from streamload.sources.source import Effort
from streamload.transforms.source_rows import SourceRows

_PIECES_IN_A_POOL = 256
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


async def extra_rows(setup: Setup, context: PassContext, left: Remainder, rank: int, ranks: int) -> ExtraRows | None:
    """Those of the pool that begins at a remainder, on one of so many ranks that share the data."""
    sampler, data = setup.config.sampler, setup.config.data
    if not isinstance(sampler, BalancedSampler) or not setup.traits.seekable or data.is_mix:
        return None
    # A list may have grown, and `order=` may give other items in each epoch.
    terms = setup.readers[0].terms(None), getattr(data.branches[0].source, "order", None) is not None and left.epoch
    if setup.notes.get("census", [None])[0] != terms:
        await (census := _Census(sampler)).count(setup, context, left.epoch)
        setup.notes["census"] = terms, census
    return await setup.notes["census"][1].extra_rows(setup, context, left, rank, ranks)  # type: ignore[no-any-return]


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
        chances, self._pools = self._shares / sizes, group_bytes.sum() / most
        # With `samples`, a pool's draws do not go by its rows, so even draws from the pools favour some.
        least, rarest = 0 if self._sampler.samples else chances.min(), np.argsort(-chances, kind="stable")
        is_kept = np.isin(np.arange(len(sizes)), rarest[np.cumsum(group_bytes[rarest]) <= most / 2])
        self._kept_excess, self._excess = (chances - least) * is_kept, (chances - least) * ~is_kept
        self._own_share, self._kept_blocks = least * sizes.sum(), np.unique(numbers[self._kept_excess[codes] > 0])
        masses = np.bincount(numbers, counts * self._excess[codes])
        self._turns = _capped(masses, math.ceil(min(1, 2 * masses.sum()) * len(ranges) / self._pools))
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
        block, shares = join([self._kept[1], block]), dict(zip(self._codes, self._shares.tolist(), strict=True))
        block = replace(block, origin=block.origin.copy())
        block.origin[:, LAP] = 1 + left.pools  # So that random maps get other seeds than in any other pool.
        return ExtraRows(block, np.append(self._kept[2], chances), self._own_share, shares)

    async def _read(
        self, setup: Setup, context: PassContext, epoch: int, turns: dict[int, float], excess: Array
    ) -> tuple[Block, Array]:
        """The rows of these blocks that have an excess, and the chances that give it to them in their turns."""
        chain, order, blocks, chances = setup.chains[0], Order(epoch, setup.config.seed, 0, False), [], [np.zeros(0)]

        async def find() -> AsyncGenerator[tuple[BlockTask, None, float], None]:
            for own, share in zip(as_ranges(self._ranges[list(turns)]), turns.values(), strict=True):
                async with aclosing(chain.find(context, order, own)) as tasks:
                    async for task in tasks:
                        yield task, None, share

        async with aclosing(chain.rows(context, epoch, find(), counted=False)) as found:
            async for rows, share in found:
                codes, keys = await self._groups(setup, context, epoch, rows.block)
                own = np.array([excess[self._codes[key]] if key in self._codes else 0 for key in keys])[codes]
                blocks.append(rows.block.take(np.flatnonzero(own)).with_columns(compact))
                chances.append(own[own > 0] / share)
        return join(blocks), np.concatenate(chances)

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


def _capped(masses: Array, total: int) -> Array:
    """Numbers with this total, in proportion to the masses as far as none exceeds 1."""
    tails = np.cumsum(np.sort(masses[masses > 0]))[::-1][:total]
    return np.minimum(1, masses * ((total - np.arange(len(tails))) / tails).max(initial=0))  # type: ignore[no-any-return]
