"""Finds the place of a rank that a state lacks, by cutting and planning its pools from the epoch's start."""

import math
from contextlib import aclosing

import numpy as np

from streamload.checkpoint.migrate.former import Former
from streamload.checkpoint.migrate.parts import STRATA, SizedReader
from streamload.checkpoint.migrate.pools import Held, needs_pool, plan, shuffles_pools
from streamload.checkpoint.migrate.records import OpenPool, Place, Stored, Unread
from streamload.checkpoint.migrate.stream import Read, reads
from streamload.media.duration import Duration
from streamload.transforms.map import Map

_FIRST_READS = 16


async def start_of(former: Former, stored: Stored, rank: int) -> Place:
    """A rank's place at the epoch's start. A known rank's tells the weights, and whether all draw from all the data."""
    known, world_size = stored.places()[0].unread.cursors, stored.world_size
    draws = None if former.drawn_ahead else former.sampler.samples
    from_all = former.balances and not former.sharded and known[0].world_size < world_size
    cursors = [
        (await chain.reader.start(*((0, 1) if from_all else (rank, world_size))))._replace(weight=cursor.weight)
        for chain, cursor in zip(former.chains, known, strict=True)
    ]
    unread = Unread(tuple(cursors), not (former.saved["stop"] or cursors[0].next_coordinates()))
    if from_all and not draws:
        draws = sum([len(rows.block) async for read in reads(former, unread) for rows in read.rows])
    if draws is not None:
        size = former.sampler.least_rows()
        low, high = (min(draws, -(-draws // size) * each // world_size * size) for each in (rank, rank + 1))
        draws = int(high - low)
    return Place(former.epoch, 0, unread, draws=draws)


async def count_up_to(former: Former, place: Place, rank: int, world_size: int, step: int) -> Place:
    """The place at a step, from the one at the start. If the epoch ends earlier, the place at its end."""
    waited, pools_made, reads_made, seed = Held.of(former, []), 0, 0, former.saved["seed"]
    async with aclosing(reads(former, place.unread)) as coming:
        while place.step < step and (len(waited.block) or not place.unread.exhausted) and place.draws != 0:
            former.forget()
            budget, new, after = _Budget(former, place, len(waited.block), pools_made, reads_made), [], place.unread
            await budget.begin(world_size)
            while not after.exhausted:
                new.append(await anext(coming))
                after = new[-1].after
                if await budget.is_full_with(new[-1]):
                    break
            draws = place.draws if after.exhausted else budget.draws()
            pool_seed = seed, former.epoch, rank, 0, pools_made, 2
            pool = OpenPool(waited.named, place.unread, len(new), after.exhausted, pool_seed, world_size, draws)
            has_rows = len(waited.block) or any(len(rows.block) for read in new for rows in read.rows)
            batches, by_size, ledger, waited, _ = await plan(former, pool, waited, new)
            place = place._replace(unread=after, draws=place.draws and place.draws - (draws or 0) * bool(has_rows))
            if place.step + batches > step:
                phase = float(np.random.default_rng([seed, former.epoch, 3]).random()) if by_size else None
                pool = pool._replace(batches=batches, undelivered=frozenset(range(batches)), phase=phase, ledger=ledger)
                return place._replace(open_pools=(pool._replace(leftover=len(waited.block)),)).at(step)
            place, pools_made, reads_made = (
                place._replace(step=place.step + batches),
                pools_made + 1,
                reads_made + len(new),
            )
    return place._replace(waiting=waited.named)


class _Budget:
    """Counts the reads of one pool until it is full."""

    def __init__(self, former: Former, place: Place, waiting: int, pools_made: int, reads_made: int) -> None:
        self._former, self._place, self._waiting, self._growth = former, place, waiting, 1 << min(pools_made, 32)
        self._reads, self._rows, self._bytes, self._text, self._extent = 0, 0, 0.0, 0.0, 0.0
        self._most_bytes, self._most_text = float(former.saved["pool"]), 4_000_000 if former.rules > 1 else math.inf
        self._most_reads = math.inf
        self._remaining: float | None = None
        early = [each for chain in former.chains for each in chain.transforms]
        is_costly = any(isinstance(each, Map | Duration) for each in (*early, *(former.sampler.needs().measures or ())))
        self._effort = 2 if is_costly else max(chain.reader.effort for chain in former.chains)
        self._serves_order = shuffles_pools(former) or needs_pool(former)
        if self._effort == 2 and not self._serves_order:
            late = [each for branch in former.branches if branch for each in branch.transforms if each.late]
            fewest = 16 if former.rules > 1 and not all(each.keeps_rows for each in late) else 0
            self._most_bytes, self._most_reads = max(1, self._most_bytes // 8), max(fewest, min(reads_made // 8, 64))

    async def begin(self, world_size: int) -> None:
        former, cursor = self._former, self._place.unread.cursors[0]
        if former.balances and not former.sharded and cursor.world_size < world_size:
            self._most_bytes = math.inf
        if isinstance(reader := former.chains[0].reader, SizedReader) and not former.saved["stop"]:
            self._remaining = await reader.extent(cursor.unread())

    async def is_full_with(self, read: Read) -> bool:
        former = self._former
        self._reads += 1
        self._rows += sum(len(rows.block) for rows in read.rows)
        self._bytes += sum([rows.row_bytes * len(rows.block) for rows in read.rows])
        self._text += sum([rows.row_text * len(rows.block) for rows in read.rows])
        if self._remaining is None and (read.repeats or not former.balances):
            self._most_reads = min(self._most_reads, 32 if read.repeats else 1024)
        elif isinstance(reader := former.chains[0].reader, SizedReader):
            self._extent += await reader.extent(read.spans)
        full = self._bytes >= self._most_bytes or self._text >= self._most_text or self._reads >= self._most_reads
        if not full and self._remaining and self._extent:
            share = self._extent / self._remaining
            pools_left = max(self._bytes / share / self._most_bytes, self._text / share / self._most_text)
            full = self._is_enough_to_begin(share) or (pools_left > 1 and share * math.ceil(pools_left) >= 1)
        return full and self._waiting + self._rows >= former.sampler.least_rows()

    def _is_enough_to_begin(self, share: float) -> bool:
        former, effort = self._former, self._effort
        slow = effort and self._reads / share > STRATA * _FIRST_READS and self._reads >= _FIRST_READS * self._growth
        large = self._bytes >= (2_000_000 if effort == 2 else 8_000_000) * self._growth
        whole = not effort or (effort == 1 and former.rules > 1 and self._serves_order) or former.sampler.fills()
        is_early = (slow or large) and share < 2 / 3 and not former.balances
        return bool(is_early and (self._bytes / share > self._most_bytes or not whole))

    def draws(self) -> int | None:
        if (left := self._place.draws) is None:
            return None
        wanted, size = (
            left * (self._extent / self._remaining) if self._remaining else self._rows,
            self._former.sampler.least_rows(),
        )
        return min(left, round(wanted / size) * size)
