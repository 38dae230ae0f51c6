"""Reads and plans a pool again, to learn which of its rows are in which batch."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple

import numpy as np
import xxhash

from streamload.checkpoint.migrate.chain import Rows, describe
from streamload.checkpoint.migrate.former import Former
from streamload.checkpoint.migrate.records import AGE, INDEX, LEFTOVER, PACKED, Ledger, Named, OpenPool
from streamload.checkpoint.migrate.stream import Read, reads
from streamload.data.block import SOURCE, Block, Key, join
from streamload.data.columns import Array, Indices
from streamload.errors import ReplayError
from streamload.kernels.spans import compact
from streamload.media.audio import Audio
from streamload.samplers.plan import Plan
from streamload.samplers.sampler import Pool, PoolFacts
from streamload.transforms.decode import Decode, DecodeRunner
from streamload.transforms.windows import Windows

_MOST_POOLS_WAITED = 8


class Held(NamedTuple):
    """Rows of a pool, with their names and sizes."""

    block: Block
    named: Named
    sizes: Array

    @classmethod
    def of(cls, former: Former, new: Sequence[Rows], waited: "Held | None" = None) -> "Held":
        blocks = [rows.block for rows in new]
        blocks = [former.collator.cast_early(each, describe) for each in blocks] if former.has_own_sampler else blocks
        waited = waited or cls(join([]), Named(), np.zeros(0))
        return cls(
            join([waited.block, *blocks]),
            Named.joined([waited.named, *(Named.of(rows.source, rows.address, rows.indices) for rows in new)]),
            np.concatenate([waited.sizes, *(np.full(len(rows.block), rows.row_bytes) for rows in new)]),
        )

    def take(self, rows: Indices) -> "Held":
        return Held(self.block.take(rows).with_columns(compact), self.named.take(rows), self.sizes[rows])


class Planned(NamedTuple):
    batches: int
    sorted_by_size: bool
    ledger: Ledger
    leftover: Held
    digest: str


def needs_pool(former: Former) -> bool:
    return not former.drawn_ahead and (former.is_balanced or former.sampler.needs_pool())


def shuffles_pools(former: Former) -> bool:
    has_windows = any(isinstance(each, Windows) for chain in former.chains for each in chain.transforms)
    shuffled = not has_windows and all(chain.reader.shuffles_rows for chain in former.chains)
    return bool(former.saved["shuffle"]) and (needs_pool(former) or not shuffled)


async def replay(former: Former, saved: OpenPool) -> Ledger:
    """It is an error if the pool has other rows or plans than it had."""
    found, places = list[Rows](), [np.zeros(0, np.int64)]
    for source, address, own in sorted(saved.waiting.by_block(), key=lambda block: block[1].start):
        made, rows = await former.chains[source].made_at(address, saved.waiting.table[own, INDEX])
        if (rows < 0).any():
            raise ReplayError
        found, places = [*found, made.rows.take(rows)], [*places, own]
    waited = Held.of(former, found).take(np.argsort(np.concatenate(places)))._replace(named=saved.waiting)
    async with aclosing(reads(former, saved.unread)) as coming:
        new = [await anext(coming, None) for _ in range(saved.reads)]
    if None in new:
        raise ReplayError
    planned = await plan(former, saved, waited, list(filter(None, new)))
    same_counts = planned.batches == saved.batches and saved.leftover in (0, len(planned.leftover.block))
    if not same_counts or not (former.is_balanced or saved.digest in (None, planned.digest)):
        raise ReplayError
    return planned.ledger


async def plan(former: Former, pool: OpenPool, waited: Held, new: list[Read]) -> Planned:
    planner, sampler = _Planner(former, pool, waited, new), former.sampler
    (block, named, sizes), left = planner.held, await planner.sample(planner.order, last=pool.last)
    if pool.last or (pool.draws and former.rules > 1):
        left = left[:0]
    due = (named.table[left, AGE] >= _MOST_POOLS_WAITED) & (not any(each.reader.sliced for each in former.chains))
    if len(left) >= max(2, sampler.least_rows()):
        due |= np.cumsum(sizes[left][::-1])[::-1] > former.saved["pool"]
    await planner.sample(left[due], last=True)
    plans, left = planner.plans, left[~due]
    if by_size := all(each.size is not None for each in plans):
        plans = [plans[number] for number in np.argsort([each.size or 0 for each in plans], kind="stable")]
    digest = xxhash.xxh3_64(_as_bytes(block.origin))
    digest.update("".join(rows.fingerprint for read in new for rows in read.rows).encode())
    digest.update(b"".join(map(_as_bytes, [[len(each.rows) for each in plans], *(each.rows for each in plans)])))
    # Rows that fill a batch come last in it, and another plan has them too.
    counts = [len(each.rows) - each.repeated * sampler.fills() for each in plans]
    entries = named.take(np.concatenate([*(each.rows[:n] for each, n in zip(plans, counts, strict=True)), left]))
    starts = [each.packing.starts[:n] if each.packing else np.zeros(n) for each, n in zip(plans, counts, strict=True)]
    entries.table[:, PACKED] = np.concatenate([*starts, named.table[left, PACKED]])
    numbers = np.append(np.repeat(np.arange(len(plans)), counts), np.full(len(left), LEFTOVER))
    leftover = planner.held.take(left)
    leftover.named.table[:, AGE] += 1
    return Planned(len(plans), by_size, Ledger(entries, numbers), leftover, digest.hexdigest())


def _as_bytes(numbers: Any) -> bytes:
    return np.ascontiguousarray(numbers, "<i8").tobytes()


class _Planner:
    def __init__(self, former: Former, pool: OpenPool, waited: Held, new: list[Read]) -> None:
        self._former, self._pool, self._rng = former, pool, np.random.default_rng(pool.seed)
        self.held = Held.of(former, [rows for read in new for rows in read.rows], waited)
        self._costly = shuffles_pools(former) and any(rows.row_text for read in new for rows in read.rows)
        self.plans: list[Plan] = []
        self.order, start = np.arange(len(self.held.block)), len(waited.block)
        if shuffles_pools(former):
            self._rng.shuffle(self.order[start:])
        for read in () if shuffles_pools(former) else new:
            if read.due is not None:
                self.order[start : start + len(read.due)] = start + np.argsort(read.due, kind="stable")
            start += sum(len(rows.block) for rows in read.rows)

    async def sample(self, order: Indices, *, last: bool) -> Indices:
        """Adds the sampler's plans for these rows, and returns the rows that it leaves."""
        if not len(order):
            return order
        former, packed, left = self._former, self.held.named.table[:, PACKED], np.ones(len(order), bool)
        facts = PoolFacts(
            describe=describe,
            costly_to_reload=self._costly,
            drawn_ahead=former.drawn_ahead,
            sliced_sources=[number for number, chain in enumerate(former.chains) if chain.reader.sliced],
            after_maps=None,
            seconds=self._seconds,
            padding=former.collator.padding if former.rules > 2 else None,
            measured=[],
            notes={},
            compare=lambda *_: None,
        )
        pool = Pool(
            former.context,
            self.held.block,
            order,
            facts,
            rng=self._rng,
            last=last,
            shuffled=former.saved["shuffle"],
            live=False,
            world_size=self._pool.world_size,
            offsets=packed[order],
            draws=self._pool.draws,
        )
        async with aclosing(self._draws(pool) if former.is_balanced else former.sampler.plans(pool)) as plans:
            async for each in plans:
                if len(rows := np.array(each.rows, np.int64)):
                    left[rows] = False
                    if not each.drop:
                        self.plans.append(
                            Plan(order[rows], size=each.size, repeated=each.repeated, packing=each.packing)
                        )
                    if not each.drop and each.packing and each.packing.unfinished:
                        left[rows[-1]], packed[order[rows[-1]]] = True, each.packing.unfinished
        return order[left]

    async def _draws(self, pool: Pool) -> AsyncGenerator[Plan, None]:
        """For `BalancedSampler`: plans of the sizes that it gave, with the rows that paid for their draws."""
        size, last_batch = self._former.sampler.least_rows(), getattr(self._former.sampler, "last_batch", "normal")
        rows = len(pool) if pool.last or pool.draws is not None else len(pool) // size * size
        draws = rows if pool.draws is None else pool.draws
        for start in range(0, draws // size * size if last_batch == "drop" else draws, size):
            yield Plan(np.arange(start, min(start + size, draws)) * rows // draws)
        yield Plan(np.arange(rows), drop=True)

    async def _seconds(self, block: Block, name: Key) -> Array:
        seconds = np.zeros(len(block))
        for number, branch in enumerate(self._former.branches):
            if branch and len(rows := np.flatnonzero(block.origin[:, SOURCE] == number)):
                decodes = [each for each in branch.transforms if isinstance(each, Decode)]
                decodes.append(Decode(decoders=((name, Audio()),), skip=False))
                decode = next(each for each in decodes if name in dict(each.decoders))
                runner, decoder = (
                    DecodeRunner(decode, branch.source, (), describe, by_rank=False),
                    dict(decode.decoders),
                )
                seconds[rows] = await runner.seconds(self._former.context, block.take(rows), name, decoder[name])
        return seconds
