"""One pass: turns the schedule's plans into batches, in worker threads, and puts them into the queue in order."""

from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from itertools import repeat

import numpy as np

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.collate.collate import Assembler
from streamload.collate.rules import Job
from streamload.concurrency.context import PassContext
from streamload.distributed.ranks import RankInfo
from streamload.engine.setup import Setup
from streamload.runtime.batch_queue import BatchQueue, Contents, ReadyBatches
from streamload.runtime.drain import note_batch
from streamload.runtime.late.stage import LateStage
from streamload.runtime.late.steps import Mapped
from streamload.runtime.origins import JobOrigins
from streamload.runtime.other_ranks import Lines, OtherRanks
from streamload.runtime.prefetch import Prefetch
from streamload.runtime.schedule import EndlessSchedule, Schedule, Scheduled
from streamload.runtime.source_counts import count_mapped, count_planned
from streamload.transfer.delivery import Delivery
from streamload.transfer.routes import Route

_UNBOUNDED = 1 << 30
_THEN = 1 << 62
"""It sets the seeds of `Collate(then=)` apart from those of pools."""


class Pipeline:
    """Makes one rank's batches from a checkpoint on. It runs on the loop thread, and never refers to the loader."""

    def __init__(
        self, setup: Setup, checkpoint: Checkpoint, ranks: RankInfo, lines: Lines, route: Route, queue: BatchQueue
    ) -> None:
        self._setup, self._checkpoint, self._ranks, self._lines = setup, checkpoint, ranks, lines
        self._route, self.queue, self._prefetch = route, queue, Prefetch(setup, ranks.turns)

    async def run(self, context: PassContext) -> None:
        """Runs to the end of the epoch, or with `steps=` until it is cancelled."""
        setup, ranks, queue, route = self._setup, self._ranks, self.queue, self._route
        context.rank, context.world_size, context.compare = ranks.rank, ranks.world_size, self._lines.compare
        context.batch_memory = lambda shape, dtype: Delivery(route).buffer(shape, dtype).array
        context.batches_ready = queue.ready
        others = OtherRanks(context, ranks, self._lines, queue, seekable=setup.traits.seekable)
        schedule = (Schedule if setup.config.steps is None else EndlessSchedule)(setup, context, ranks, others, queue)
        late = LateStage(setup, context, schedule, self._checkpoint.late_layout) if setup.late_steps else None
        has_batches = self._checkpoint.step > 0
        # The batch queue's credits bound the jobs, so nothing else has to.
        with context.tasks.prefetch(self._jobs(context, schedule, late), _UNBOUNDED) as jobs:
            async for job in jobs:
                if ready := await job:
                    if self._lines.board:
                        await others.post_totals(ready)
                    if setup.traits.live and ready.contents:
                        note_batch(setup, ready.step, ready.contents.origins)
                    queue.put(ready)
                    has_batches = True
                del job, ready
        # Where steps may differ, one rank's share of many may be a single bad file.
        if late and not has_batches and (ranks.world_size == 1 or schedule.needs_every_step):
            late.refuse_if_all_was_skipped()

    async def _jobs(
        self, context: PassContext, schedule: Schedule, late: LateStage | None
    ) -> AsyncGenerator[Awaitable[ReadyBatches | None], None]:
        """Starts a job for the next few plans whenever the queue has room for their batches."""
        prefetch, queue = self._prefetch, self.queue
        async with aclosing(schedule.steps(self._checkpoint)) as steps:
            while True:
                if prefetch.on_demand:
                    await queue.room(1, prefetch.capacity())
                if (scheduled := await anext(steps, None)) is None:
                    return
                pool, plans, step, place = scheduled
                while plans:
                    size = prefetch.job_size(pool, first=not queue.taken)
                    await queue.room(len(plans[:size]), prefetch.capacity(pool, size))
                    skipped = queue.skips_ahead
                    due = Scheduled(pool, plans[: min(size, skipped or size)], step, place)
                    queue.spend(len(due.plans))
                    if late:
                        yield context.tasks.start(self._after_late_steps(context, late, due, skipped=bool(skipped)))
                    else:
                        work = _blanks if skipped else self._collate
                        yield context.workers.run(work, context, due, None, pool.assemble, urgent=True)
                    plans, step = plans[len(due.plans) :], step + len(due.plans)
                scheduled = due = pool = None  # type: ignore[assignment]  # The pool must not outlive its jobs.

    async def _after_late_steps(
        self, context: PassContext, late: LateStage, due: Scheduled, *, skipped: bool
    ) -> ReadyBatches | None:
        """The batch of a single plan, or None if late steps have left no row of it."""
        if skipped:
            ready = _blanks(context, due, None, None) if await late.gives_a_batch(due) else None
            layout = late.layout
        elif found := await late.run(due):
            layout = late.layout
            ready = await context.workers.run(self._collate, context, due, *found, urgent=True)
        else:
            ready = None
        if ready is None:
            self.queue.refund()
        else:
            ready.late_layout = layout
        return ready

    def _collate(
        self, context: PassContext, due: Scheduled, mapped: Mapped | None, assemble: Assembler
    ) -> ReadyBatches:
        """Makes the batches for some plans, and starts them on their way to the device."""
        delivery = Delivery(self._route, context.counters.trace)
        with context.counters.timed("collate") as watch:
            ready = self._batches(context, due, mapped, assemble, delivery)
        self._prefetch.record(ready.count, delivery.sent_bytes, watch.seconds)
        return ready

    def _batches(
        self, context: PassContext, due: Scheduled, mapped: Mapped | None, assemble: Assembler, delivery: Delivery
    ) -> ReadyBatches:
        setup = self._setup
        block, plans = (mapped.block, mapped.plans()) if mapped else (due.pool.block, due.pool.plans.stretch(due.plans))
        job = Job(block, plans.segments(), plans.all_rows(), plans.counts.tolist(), delivery, context.counters)
        job.seed = setup.config.seed, due.place.before.epoch, self._ranks.rank, _THEN, due.step
        batches, samples, by_source = assemble(job), plans.samples().tolist(), None
        if setup.config.data.is_mix and mapped:
            by_source = count_mapped(mapped, repeats=due.repeats or mapped.stands_in)
        elif setup.config.data.is_mix:
            by_source = count_planned(due.pool, plans, repeats=due.repeats)
        starts = job.packing.starts if job.packing else None
        contents = Contents(
            samples=samples,
            repeated=samples if due.repeats else plans.repeated if any(plans.repeated) else None,
            truncated=np.add.reduceat(job.cut, job.bounds[:-1]).tolist() if job.cut.any() else None,
            by_source=by_source,
            # Collation has put the job's rows in the order that they have in the batches.
            origins=JobOrigins(setup, block.origin, job.rows, job.counts, job.members, starts),
        )
        return ReadyBatches(iter(batches), len(plans), due.place, due.step, contents, delivery.finish())


def _blanks(context: PassContext, due: Scheduled, *_: object) -> ReadyBatches:
    """What stands for batches that the caller skips."""
    return ReadyBatches(repeat(None), len(due.plans), due.place, due.step)
