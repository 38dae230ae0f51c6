"""Decodes a source's pieces and runs their transforms, several at a time, and gives them back in order."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from streamload.concurrency.context import Run
from streamload.concurrency.workers import Stride
from streamload.data import measure
from streamload.data.block import SHARD, Block, Describe, join
from streamload.data.columns import Indices, counting
from streamload.sources.source import Address, Cursor, Loaded, Piece, Settings, Supply, rows_before
from streamload.transforms.map import Map, Mapper
from streamload.transforms.windows import Context, Windows

COST_UNIT = 1024
"""The cost of one sample or token in a mix. Costs are integers, so that a restored mix makes the same choices."""


@dataclass(frozen=True)
class Weigh:
    """Marks the place among the transforms where a mix measures its shares."""

    by: measure.By | None

    keeps_rows, late = True, False

    def identity(self) -> str:
        return f"mix(by={'a function' if callable(self.by) else self.by})"


Step: TypeAlias = Map | Windows | Weigh


@dataclass(slots=True)
class Portion:
    """Rows of one transformed block, and how to find them again."""

    block: Block
    source: int
    address: Address
    rows: Indices
    """Their places in the whole block."""
    row_bytes: float
    costs: Indices | None = None

    def take(self, rows: Indices) -> "Portion":
        costs = None if self.costs is None else self.costs[rows]
        return replace(self, block=self.block.take(rows).trimmed(), rows=self.rows[rows], costs=costs)


@dataclass(slots=True)
class _Work:
    loaded: Loaded
    filtered: int = 0
    costs: Indices | None = None


@dataclass(slots=True)
class _Link:
    """Hands the windows' contexts from one piece to the next, by the step's number."""

    stop: int
    contexts: dict[int, asyncio.Future[Context]] = field(default_factory=dict)


class Chain:
    def __init__(self, supply: Supply, steps: Sequence[Step], settings: Settings, describe: Describe) -> None:
        self.supply, self._settings, self._describe = supply, settings, describe
        late = [step for step in steps if step.late]
        self.steps = [step for step in steps if not step.late]
        mappers = {
            number: Mapper(step, (settings.seed, number), describe, settings.block_rows, by_rank=supply.own_numbers)
            for number, step in enumerate([*self.steps, *late])
            if isinstance(step, Map)
        }
        self._mappers = {number: mapper for number, mapper in mappers.items() if not mapper.step.late}
        self.late = [mapper for mapper in mappers.values() if mapper.step.late]
        self._row_windows = [n for n, step in enumerate(self.steps) if isinstance(step, Windows) and not step.along]

    def _depth(self, run: Run) -> int:
        if self.supply.live:
            return 0
        maps = [mapper.step for mapper in self._mappers.values()]
        processes = max([self.supply.processes, *(step.processes for step in maps)])
        awaited = max((step.concurrency for step in maps if step.is_async), default=0)
        if self.supply.costly or self.supply.premixed:
            awaited //= self._settings.block_rows
        elif not any(step.batched for step in maps):
            awaited = 0
        fetched = self._settings.lanes * 3 // 2 if self.supply.remote else 0
        return max(run.workers.count + 1, 2 * processes + 1, awaited + 1, fetched)

    async def portions(
        self, run: Run, epoch: int, cursor: Cursor
    ) -> AsyncGenerator[tuple[Portion, Cursor, float], None]:
        """Each block's rows for this rank, the cursor after it, and its weight."""
        with run.tasks.ahead(self._jobs(run, epoch, cursor), self._depth(run)) as jobs:
            async for job, walked in jobs:
                for portion, (piece, after) in zip(await job, walked, strict=True):
                    if after is not None:
                        yield portion, after, piece.weight

    async def _jobs(
        self, run: Run, epoch: int, cursor: Cursor
    ) -> AsyncGenerator[tuple[Awaitable[list[Portion]], list[tuple[Piece, Cursor | None]]], None]:
        stride = Stride(64 if self.supply.instant() and self.supply.costly else 1)
        group: list[tuple[Piece, Cursor | None]] = []
        async with aclosing(self.supply.walk(run, epoch, cursor)) as walk:
            async for piece, after in walk:
                group.append((piece, after))
                if self.steps or piece.fetch:
                    yield self._start(run, epoch, piece, counted=after is not None), group
                elif piece.instant:
                    yield self._at_once(run, piece), group
                elif len(group) >= stride.size:
                    yield run.workers.run(self._plain, run, [piece for piece, _ in group], stride), group
                else:
                    continue
                group = []
        if group:
            yield run.workers.run(self._plain, run, [piece for piece, _ in group], stride), group

    async def revisit(self, run: Run, epoch: int, address: Address) -> Portion:
        """The whole block at an address."""
        async with aclosing(self.supply.revisit(run, epoch, address)) as pieces:
            async for piece in pieces:
                (portion,) = await self._start(run, epoch, piece, counted=False)
        return portion

    def _at_once(self, run: Run, piece: Piece) -> asyncio.Future[list[Portion]]:
        done: asyncio.Future[list[Portion]] = asyncio.Future()
        done.set_result([self._finish(run, piece, _Work(piece.load()), counted=True)])
        return done

    def _plain(self, run: Run, pieces: list[Piece], stride: Stride) -> list[Portion]:
        start = time.perf_counter()
        portions = [self._finish(run, piece, _Work(piece.load()), counted=True) for piece in pieces]
        stride.record(len(pieces), time.perf_counter() - start)
        return portions

    def _start(self, run: Run, epoch: int, piece: Piece, *, counted: bool) -> asyncio.Task[list[Portion]]:
        links: dict[Hashable, _Link] = run.shared.setdefault((self, "links"), {})
        before, after = links.pop(piece.strand, None), self._link(piece)
        if self._row_windows and not piece.final:
            links[piece.strand] = after
            if len(links) > 64:
                del links[next(iter(links))]

        async def work() -> list[Portion]:
            link = before if before and before.stop == piece.start else await self._lead_in(run, epoch, piece)
            done = await self._transform(run, epoch, piece, link, after, len(self.steps))
            return [await run.workers.run(partial(self._finish, run, piece, done, counted=counted))]

        return run.tasks.start(work())

    def _link(self, piece: Piece, known: dict[int, Context] | None = None) -> _Link:
        link = _Link(piece.stop, {number: asyncio.Future() for number in self._row_windows})
        for number, context in (known or {}).items():
            link.contexts[number].set_result(context)
        return link

    async def _lead_in(self, run: Run, epoch: int, piece: Piece) -> _Link:
        """Finds the windows' contexts for a piece whose neighbour was not just read."""
        fresh = dict.fromkeys(self._row_windows, Context())
        link = self._link(piece, fresh | (piece.memo or {}))
        if not self._row_windows or piece.first or piece.memo:
            return link
        lead_ins = self.supply.lead_ins(run, epoch, piece)
        for pieces in lead_ins if len(self._row_windows) == 1 else lead_ins[-1:]:
            link = self._link(piece, dict.fromkeys(self._row_windows, Context(sure=False)))
            async with aclosing(pieces):
                async for earlier in pieces:
                    before, link = link, self._link(earlier)
                    await self._transform(run, epoch, earlier, before, link, self._row_windows[-1] + 1)
            if all(context.result().sure for context in link.contexts.values()):
                break
        return link

    async def _transform(self, run: Run, epoch: int, piece: Piece, before: _Link, after: _Link, steps: int) -> _Work:
        work = _Work(await run.workers.run(await piece.fetch() if piece.fetch else piece.load))
        loaded = work.loaded
        for number, step in enumerate(self.steps[:steps]):
            block = loaded.block
            if isinstance(step, Map):
                loaded.block, skipped = await self._mappers[number].apply(run, epoch, block)
                loaded.skipped = [*loaded.skipped, *skipped]
                work.filtered += len(block) - len(loaded.block) - len(skipped) if step.filters else 0
            elif isinstance(step, Weigh):
                work.costs = await run.workers.run(self._costs, step, block)
            elif step.along:
                loaded.block = await run.workers.run(_timed, run, step.inside, block, self._describe)
            else:
                context = Context() if piece.first else await asyncio.shield(before.contexts[number])
                if piece.memo is not None:
                    piece.memo[number] = context
                numbered = self.supply.numbered and all(each.keeps_rows for each in self.steps[:number])
                over_rows = partial(step.over_rows, final=piece.final, numbered=numbered)
                loaded.block, context = await run.workers.run(_timed, run, over_rows, block, context, self._describe)
                after.contexts[number].set_result(context)
        return work

    def _costs(self, step: Weigh, block: Block) -> Indices:
        amounts = np.ones(len(block)) if step.by is None else measure.lengths(block, step.by, self._describe)
        return np.maximum(1, amounts * COST_UNIT).astype(np.int64)

    def _finish(self, run: Run, piece: Piece, work: _Work, *, counted: bool) -> Portion:
        loaded = replace(work.loaded, block=_regroup(work.loaded.block)) if work.loaded.grouped else work.loaded
        if loaded.nbytes is None:
            loaded = loaded.prepared(self._settings.prepare)
        block, count, costs = loaded.block, len(loaded.block), work.costs
        if costs is not None and len(costs) != count:  # A filter after the mix: the rows left bear the whole cost.
            costs = np.full(count, max(1, int(costs.sum()) // max(1, count)))
        address, row_bytes = Address(piece.start, piece.mark), (loaded.nbytes or 0) / max(1, count)
        portion = Portion(block, self._settings.index, address, counting(0, count), row_bytes, costs)
        if piece.keep:
            low, high = (rows_before(x, piece.start, piece.stop, count) for x in piece.keep)
            portion = portion.take(np.arange(low, high))
        if counted:
            run.tally.add("bytes", round(row_bytes * len(portion.rows)))
            if not piece.keep or piece.keep[0] == piece.start:  # Of the ranks that share a block, one reports it.
                run.tally.skip(work.loaded.skipped)
                run.tally.add("filtered", work.filtered)
        return portion

    def close(self) -> None:
        for mapper in [*self._mappers.values(), *self.late]:
            mapper.close()


def _timed(run: Run, function: Callable[..., Any], *args: Any) -> Any:
    with run.tally.timed("windows"):
        return function(*args)


def _regroup(block: Block) -> Block:
    if not len(block):
        return join([])
    firsts = np.flatnonzero(np.diff(block.origin[:, SHARD], prepend=-1))
    samples = block.to_samples()
    groups = [samples[start:stop] for start, stop in zip(firsts, [*firsts[1:], len(block)], strict=True)]
    return Block(block.origin[firsts], samples=groups, nested=True)
