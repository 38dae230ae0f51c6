"""One pass: turns the schedule's plans into batches, in worker threads, and hands them over in order."""

import time
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from dataclasses import dataclass, field

import numpy as np

from streamload.checkpoint.state import Saved
from streamload.collate.rules import Job
from streamload.concurrency.context import Run
from streamload.concurrency.workers import Stride
from streamload.data.block import SOURCE, Block, join
from streamload.distributed.ranks import Team
from streamload.distributed.sync import Exchange
from streamload.epoch.planning import Planned, Planner
from streamload.errors import StreamloadError
from streamload.runtime.batch_queue import Handover, Ready
from streamload.runtime.schedule import Schedule, Stretch
from streamload.samplers.plan import Plan
from streamload.transfer.delivery import Delivery, Route

_JOB_BYTES, _MOST_BATCHES_A_JOB = 4_000_000, 256


@dataclass(kw_only=True)
class Pipeline:
    planner: Planner
    saved: Saved
    team: Team
    exchange: Exchange | None
    route: Route
    handover: Handover
    prefetch: int | None
    endless: bool
    _made_bytes: int = field(default=0, init=False)
    _made_batches: int = field(default=0, init=False)

    async def run(self, run: Run) -> None:
        run.rank = self.team.rank
        schedule = Schedule(self.planner, run, self.team, self.exchange, self.handover, endless=self.endless)
        # Credits bound the jobs, so the queue between these two tasks needs no bound of its own.
        with run.tasks.ahead(self._jobs(run, schedule), 1 << 30) as jobs:
            async for job in jobs:
                if ready := await job:
                    self.handover.put(ready)
                del job, ready

    async def _jobs(self, run: Run, schedule: Schedule) -> AsyncGenerator[Awaitable[Ready | None], None]:
        feed, stride = self.planner.feed, Stride(_MOST_BATCHES_A_JOB)
        async with aclosing(schedule.stretches(self.saved)) as stretches:
            while True:
                if feed.live:
                    await self.handover.room(1, 2 if self.prefetch is None else self.prefetch)
                if (stretch := await anext(stretches, None)) is None:
                    return
                done = 0
                while done < len(stretch.plans):
                    size, capacity = self._sizes(run, stretch.pool, stride)
                    plans = stretch.plans[done : done + size]
                    await self.handover.room(len(plans), capacity)
                    self.handover.issue(len(plans))
                    part = Stretch(stretch.pool, plans, stretch.position, stretch.step + done, stretch.repeats)
                    if feed.late:
                        yield run.tasks.start(self._collate_late(run, part))
                    else:
                        yield run.workers.run(self._collate, run, part, stride, urgent=True)
                    done += len(plans)
                del stretch, part

    def _sizes(self, run: Run, pool: Planned, stride: Stride) -> tuple[int, int]:
        """How many batches go in a job, and how many may be made ahead of the caller."""
        feed = self.planner.feed
        # Padding and wider types can make a batch many times larger than its rows. Up to twice is let pass, for speed.
        made_bytes = self._made_bytes / max(1, self._made_batches)
        batch_bytes = max(1.0, pool.nbytes / len(pool.plans), made_bytes / 2)
        size = 1 if feed.late or feed.live else int(max(1, min(_JOB_BYTES / batch_bytes, _MOST_BATCHES_A_JOB)))
        if self.planner.collator.runs_user_code or not self.handover.taken:
            size = min(size, stride.size if self.planner.collator.runs_user_code else 8)
        if self.prefetch is not None:
            return max(1, min(size, self.prefetch // 2)), self.prefetch
        at_once = max([run.workers.count, *(2 * step.processes for step in feed.late)])
        return size, 2 if feed.live else int(
            max(2, min(size * (at_once + 2), 2 * self.planner.pool_bytes / batch_bytes))
        )

    def _collate(self, run: Run, part: Stretch, stride: Stride) -> Ready:
        start, pool = time.perf_counter(), part.pool
        assert pool.assemble
        plans, delivery = pool.plans.select(part.plans), Delivery(self.route)
        counts, packings = plans.counts.tolist(), [packing for packing in plans.packings if packing]
        batches = pool.assemble(Job(pool.rows.block, packings, plans.all_rows(), counts, delivery, run.tally))
        if packings:  # A split sample counts where it begins.
            counts = [
                int((packing.starts == 0).sum()) if packing else count
                for packing, count in zip(plans.packings, counts, strict=True)
            ]
        repeated = counts if part.repeats else plans.repeated
        ready = Ready(batches, counts, repeated, part.position, part.step, delivery.finish())
        self._made_bytes += delivery.sent_bytes
        self._made_batches += len(plans)
        seconds = time.perf_counter() - start
        stride.record(len(plans), seconds)
        run.tally.spend("collate", seconds)
        return ready

    async def _collate_late(self, run: Run, part: Stretch) -> Ready | None:
        plans, (index,) = part.pool.plans, part.plans
        block = await self._map_late(run, part, plans.plan(index))
        repeated = len(block) if part.repeats else min(len(block), plans.repeated[index])
        if not len(block) and not self.endless and (self.team.world == 1 or self.team.uneven == "exact"):
            self.handover.issue(-1)
            return None
        # Here a batch that lost all its samples must still be a step, so the pool's next batch stands in.
        for stand_in in map(plans.plan, [*range(index + 1, len(plans)), *range(index)]) if not len(block) else ():
            if repeated := len(block := await self._map_late(run, part, stand_in, counted=False)):
                break
        if not len(block):
            raise StreamloadError("a late map or filter left no sample of a whole pool, so this step has no batch")

        def collate() -> Ready:
            with run.tally.timed("collate"):
                delivery = Delivery(self.route)
                assemble = self.planner.collator.bind(block, self.planner.feed.describe, {})
                batches = assemble(Job(block, [], np.arange(len(block)), [len(block)], delivery, run.tally))
                return Ready(batches, [len(block)], [repeated], part.position, part.step, delivery.finish())

        return await run.workers.run(collate, urgent=True)

    async def _map_late(self, run: Run, part: Stretch, plan: Plan, *, counted: bool = True) -> Block:
        whole, rows = part.pool.rows.block, np.asarray(plan.rows)
        sources, blocks = whole.origin[rows, SOURCE], []
        for source in np.unique(sources).tolist():
            block = whole.take(rows[sources == source])
            for mapper in self.planner.feed.chains[source].late:
                before = len(block)
                block, skipped = await mapper.apply(run, part.position.epoch, block)
                if counted:
                    run.tally.skip(skipped)
                    run.tally.add("filtered", before - len(block) - len(skipped) if mapper.step.filters else 0)
            blocks.append(block)
        joined = join(blocks)
        in_plan_order = len(blocks) > 1 and len(joined) == len(rows)
        return joined.take(np.argsort(np.argsort(sources, kind="stable"))) if in_plan_order else joined
