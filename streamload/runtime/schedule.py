"""Decides which plan a rank gives at each step, so that all ranks end together."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from streamload.checkpoint.restore import Beginning
from streamload.checkpoint.state import Saved
from streamload.concurrency.context import Run
from streamload.distributed.ranks import Team
from streamload.distributed.sync import Exchange, Progress, pauses
from streamload.epoch.planning import Planned, Planner
from streamload.epoch.pools import Pools
from streamload.epoch.position import Position, quantiles
from streamload.errors import RankError, StreamloadError
from streamload.sources.source import coordinate


@dataclass(slots=True)
class Stretch:
    """Batches of one pool, for consecutive steps."""

    pool: Planned
    plans: list[int]
    position: Position
    step: int
    repeats: bool = False


class Consumer(Protocol):
    waiting_since: float | None
    place: tuple[Position, int] | None
    """The position and step after the last batch that the caller received."""


class Schedule:
    """With `endless`, for `steps=`, each rank runs through its epochs at its own pace, and none waits for another."""

    def __init__(
        self, planner: Planner, run: Run, team: Team, exchange: Exchange | None, consumer: Consumer, *, endless: bool
    ) -> None:
        self._planner, self._feed, self._run, self._team = planner, planner.feed, run, team
        self._exchange, self._consumer, self._endless = exchange, consumer, endless
        self._uneven = "exact" if endless or team.world == 1 else team.uneven
        self._beginning = Beginning(planner, run, team, equal_epochs=not endless)
        self._last: tuple[Position, Planned] | None = None

    async def _tell(self, method: Callable[..., Any], *args: Any) -> Any:
        return await self._run.thread(self, "ranks").run(method, *args)

    async def stretches(self, saved: Saved) -> AsyncGenerator[Stretch, None]:
        start, step = await self._beginning.position(saved)
        self._consumer.place = start, step
        if self._uneven != "exact" and start.end is None and self._exchange is None:
            raise RankError(
                "with this data and sampler, ranks can only stay in step by telling each other their counts, and "
                "there is no process group; initialise torch.distributed, or give steps=, or Ranks(uneven='exact')"
            )
        if self._exchange:
            await self._tell(self._exchange.post, start)
        dropped, fresh, ended = self._run.tally.count("dropped"), step == 0, False
        with self._run.tasks.ahead(self._pools(start), 0 if self._feed.live else 1) as pools:
            async for position, pool in pools:
                plans = position.begun[0].order(position.step)[max(0, step - position.step) :]
                if self._uneven == "fill":
                    self._last = position, pool
                while plans and not ended:
                    count = min(len(plans), await self._allowed(start, step) - step)
                    ended = count <= 0
                    if not ended:
                        yield Stretch(pool, plans[: int(count)], position, step, position.begun[0].borrowed)
                        step, plans = step + int(count), plans[int(count) :]
                # Reading on after the end is only to count what is dropped.
                self._run.tally.add("dropped", int(pool.plans.counts[plans].sum()))
                if ended and (self._feed.once or self._feed.sharded or self._feed.data.stop):
                    break
                del pool
        if self._uneven == "fill":
            async with aclosing(self._fillers(start, step)) as fillers:
                async for stretch in fillers:
                    yield stretch
                    step += len(stretch.plans)
        if self._exchange and self._uneven != "exact" and start.end is None:
            await self._tell(self._exchange.leave)
        if step or not fresh or (self._team.world > 1 and self._uneven == "exact"):
            return
        if self._run.tally.count("dropped") > dropped or (self._uneven == "drop" and await self._has_rows(start)):
            raise StreamloadError(
                "'drop' leaves this epoch without a batch, as there are too few samples for the batch size and "
                "the number of ranks; use 'fill' or smaller batches"
            )

    async def _has_rows(self, start: Position) -> bool:
        if self._exchange and start.end is None:
            for pause in pauses():
                heads: list[Progress] = await self._tell(self._exchange.progress)
                if any(head.planned for head in heads) or all(head.finished for head in heads):
                    return any(head.planned for head in heads)
                await self._wait([rank for rank, head in enumerate(heads) if not head.finished], 1, pause)
        return not (await self._feed.start(self._run, start.epoch, 0, 1)).exhausted

    async def _pools(self, position: Position) -> AsyncGenerator[tuple[Position, Planned], None]:
        rank, world = self._team.rank, self._team.world
        while True:
            end = position.step
            async with (
                aclosing(Pools(self._planner, self._run, position.epoch)) as pools,
                aclosing(pools.after(position, rank, world)) as own,
            ):
                async for reached, pool in own:
                    end = await self._announce(reached)
                    yield reached, pool
                    del pool
            if not self._endless:
                break
            if end == position.step and not position.deals and not position.begun:
                theirs, pool = await self._borrow(position.epoch)
                reached = position._replace(begun=(theirs.begun[0]._replace(rest=0, borrowed=True),))
                end = await self._announce(reached)
                yield reached, pool
            if position.later:
                position = position.later[0]._replace(step=end, later=position.later[1:])
            else:
                position = (await self._beginning.fresh(position.epoch + 1, rank, world))._replace(step=end)
        if self._exchange:
            await self._tell(self._exchange.finish)

    async def _announce(self, position: Position) -> int:
        if self._feed.once and self._consumer.place:
            self._release(self._consumer.place[0])
        if self._exchange:
            await self._tell(self._exchange.post, position)
        return position.planned

    def _release(self, position: Position) -> None:
        """Lets sources that hold their rows for a pass after `break` forget those that were delivered."""
        recipes = [begun.recipe for begun in position.begun]
        waiting = [*position.waiting.blocks, *(block for recipe in recipes for block in recipe.waiting.blocks)]
        for source, (cursor, needed) in enumerate(self._feed.cursors(recipes[0].place if recipes else position.place)):
            needed += [address.x for each, address in waiting if each == source]
            needed += [*(span[0] for span in cursor.spans), *(coordinate(lap, b) for lap, b, _ in cursor.stripes)]
            if needed:
                self._feed.supplies[source].release(min(needed))

    async def _borrow(self, epoch: int) -> tuple[Position, Planned]:
        """The first pool of the lowest rank that has data, which can be made without waiting for that rank."""
        if self._team.world > 1 and (self._feed.sharded or self._feed.once):
            raise RankError(f"rank {self._team.rank} has no batch of its own to repeat; give Ranks(uneven='exact')")
        for rank in range(self._team.world) if self._team.world > 1 else ():
            # As if far into the epoch, where pools are at their largest.
            position = (await self._beginning.fresh(epoch, rank, self._team.world))._replace(reads=1 << 30)
            async with (
                aclosing(Pools(self._planner, self._run, epoch)) as pools,
                aclosing(pools.after(position, rank, self._team.world)) as theirs,
            ):
                if found := await anext(theirs, None):
                    return found
        raise StreamloadError("the data gives no batch at all, so the steps cannot be filled")

    async def _allowed(self, start: Position, step: int) -> float:
        """A step up to which this rank may give its own batches. It is `step` only at the end."""
        if self._uneven != "drop":
            return math.inf
        if start.end is not None:
            return start.end
        assert self._exchange
        for pause in pauses():
            heads: list[Progress] = await self._tell(self._exchange.progress)
            behind = [rank for rank, head in enumerate(heads) if head.planned <= step]
            if not behind or any(heads[rank].finished for rank in behind):
                break
            await self._wait(behind, step + 1, pause)
        return max(step, min(head.planned for head in heads))

    async def _needed(self, start: Position, step: int) -> int:
        """A step up to which some rank has batches. It is `step` or less only at the end."""
        if start.end is not None:
            return start.end
        assert self._exchange
        for pause in pauses():
            heads: list[Progress] = await self._tell(self._exchange.progress)
            busy = [rank for rank, head in enumerate(heads) if not head.finished]
            if not busy or any(head.planned > step for head in heads):
                break
            await self._wait(busy, step + 1, pause)
        return max(head.planned for head in heads)

    async def _wait(self, ranks: list[int], step: int, pause: float) -> None:
        # Only the caller's own waiting counts: a rank that is busy saving a checkpoint is not dead.
        since = self._consumer.waiting_since
        if self._exchange and since is not None and time.perf_counter() - since > self._team.timeout:
            raise self._exchange.silent(ranks, step, self._team.timeout)
        await asyncio.sleep(pause)

    async def _fillers(self, start: Position, step: int) -> AsyncGenerator[Stretch, None]:
        while (end := await self._needed(start, step)) > step:
            if self._last is None:
                self._last = start, (await self._borrow(start.epoch))[1]
            position, pool = self._last
            count, phase = len(pool.plans), position.begun[0].phase if position.begun else None
            plans = np.arange(step, end) % count if phase is None else quantiles(phase, step, end) * count
            yield Stretch(pool, plans.astype(np.int64).tolist(), position, step, repeats=True)
            step = end
