"""One pass: turns the schedule's plans into batches, in worker threads, and puts them into the queue in order."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace

import numpy as np

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.collate.collate import Assembler
from streamload.collate.rules import Job
from streamload.concurrency.context import PassContext
from streamload.data.columns import Array
from streamload.distributed.ranks import RankInfo
from streamload.engine.pools import Epoch
from streamload.engine.starvation import Starvation
from streamload.engine.stream import RankStream
from streamload.runtime.batch_queue import BatchQueue, Contents, ReadyBatches
from streamload.runtime.decode_checks import refuse_if_all_was_skipped
from streamload.runtime.endless import EndlessSchedule
from streamload.runtime.late_layout import LateLayout
from streamload.runtime.late_maps import Mapped, gives_a_batch, map_late
from streamload.runtime.origins import JobOrigins
from streamload.runtime.peers import Peers
from streamload.runtime.prefetch import Prefetch
from streamload.runtime.schedule import Schedule, Scheduled
from streamload.runtime.source_counts import count_mapped, count_planned
from streamload.transfer.delivery import Delivery
from streamload.transfer.routes import Route

_UNBOUNDED = 1 << 30


class Pipeline:
    """Makes one rank's batches from a checkpoint on. It runs on the loop thread, and never refers to the loader.

    Args:
        streams: Gives the stream for an epoch of the data, which is under that epoch's order rules.
    """

    def __init__(
        self,
        streams: Callable[[int], RankStream],
        checkpoint: Checkpoint,
        ranks: RankInfo,
        peers: Peers,
        route: Route,
        queue: BatchQueue,
    ) -> None:
        self._streams, self._checkpoint, self._ranks = streams, checkpoint, ranks
        self._sync, self._compare = peers.sync, peers.comparer()
        self._route, self._queue = route, queue
        self._stream = streams(checkpoint.first_epoch)
        """Any of the streams will do for what does not depend on the order rules."""
        self._prefetch, self._late = Prefetch(self._stream), LateLayout(checkpoint.late_layout)
        self._starvation = Starvation("a late map or filter has left out every row")

    async def run(self, context: PassContext) -> None:
        """Runs to the end of the epoch, or with `steps=` until it is cancelled."""
        context.rank, context.world_size, context.compare = self._ranks.rank, self._ranks.world_size, self._compare

        def epochs(number: int) -> Epoch:
            return Epoch(number, self._streams(number), context, lenient=self._checkpoint.lenient)

        kind = Schedule if self._stream.config.steps is None else EndlessSchedule
        schedule = kind(epochs, context, self._ranks, self._sync, self._queue)
        has_batches = self._checkpoint.step > 0
        # The batch queue's credits bound the jobs, so nothing else has to.
        with context.tasks.prefetch(self._jobs(context, schedule), _UNBOUNDED) as jobs:
            async for job in jobs:
                if ready := await job:
                    self._queue.put(ready)
                    has_batches = True
                del job, ready
        if not has_batches and self._ranks.world_size == 1:  # One rank's share of many may be a single bad file.
            refuse_if_all_was_skipped(context, self._stream)

    async def _jobs(
        self, context: PassContext, schedule: Schedule
    ) -> AsyncGenerator[Awaitable[ReadyBatches | None], None]:
        """Starts a job for the next few plans whenever the queue has room for their batches."""
        prefetch, queue = self._prefetch, self._queue
        async with aclosing(schedule.steps(self._checkpoint, prefetch.pools_ahead)) as steps:
            while True:
                if prefetch.on_demand:
                    await queue.room(1, prefetch.capacity())
                if (scheduled := await anext(steps, None)) is None:
                    return
                done = 0
                while done < len(scheduled.plans):
                    size = prefetch.job_size(scheduled.pool, first=not queue.taken)
                    due = replace(scheduled, plans=scheduled.plans[done : done + size], step=scheduled.step + done)
                    await queue.room(len(due.plans), prefetch.capacity(due.pool, size))
                    if skipped := queue.skips_ahead:
                        due = replace(due, plans=due.plans[:skipped])
                    queue.spend(len(due.plans))
                    yield context.tasks.start((self._pass_over if skipped else self._make)(context, schedule, due))
                    done += len(due.plans)
                del scheduled, due  # They hold the pool.

    async def _make(self, context: PassContext, schedule: Schedule, due: Scheduled) -> ReadyBatches | None:
        """The batches for some plans, or None if late maps have left no row of them."""
        assemble, mapped = due.pool.assemble, None
        if due.pool.stream.late_maps:
            with self._late.turn() as turn_before:
                mapped = await map_late(context, due.pool.stream, schedule, due)
                if turn_before:
                    await turn_before.wait()
                assemble = await self._late.bind(context, due, mapped) if mapped else None
        if assemble is None:
            self._lose(due)
            return None
        self._starvation.fed()
        layout = self._late.layout
        ready = await context.workers.run(self._collate, context, due, mapped, assemble, urgent=True)
        ready.late_layout = layout
        return ready

    async def _pass_over(self, context: PassContext, schedule: Schedule, due: Scheduled) -> ReadyBatches | None:
        """Like `_make`, but with blanks for batches, since the caller skips them."""
        if due.pool.stream.late_maps:
            with self._late.turn() as turn_before:
                gives_one = await gives_a_batch(context, schedule, due)
                if turn_before:
                    await turn_before.wait()
            if not gives_one:
                self._lose(due)
                return None
        self._starvation.fed()
        return ReadyBatches([None] * len(due.plans), due.position, due.step, late_layout=self._late.layout)

    def _lose(self, due: Scheduled) -> None:
        """Notes that late maps have left no row of a plan."""
        self._starvation.lost(len(due.pool.plans.rows_of(due.plans[0])), due.position.cursor)
        self._queue.refund()

    def _collate(
        self, context: PassContext, due: Scheduled, mapped: Mapped | None, assemble: Assembler
    ) -> ReadyBatches:
        """Makes the batches for some plans, and starts them on their way to the device."""
        start, delivery, stream = time.perf_counter(), Delivery(self._route), due.pool.stream
        block = mapped.block if mapped else due.pool.rows.block
        plans = mapped.plans() if mapped else due.pool.plans.select(due.plans)
        packings = [packing for packing in plans.packings if packing]
        job = Job(block, packings, plans.all_rows(), plans.counts.tolist(), delivery, context.counters)
        batches, samples = assemble(job), plans.samples()
        contents = Contents(
            samples=samples,
            repeated=samples if due.repeats else plans.repeated,
            truncated=np.add.reduceat(job.cut, job.bounds[:-1]).tolist(),
            by_source=_count_sources(due, mapped) if stream.config.data.is_mix else None,
            # Collation has put the job's rows in the order that they have in the batches.
            origins=JobOrigins(stream, block.origin, job.rows, job.counts, job.members, packings),
        )
        ready = ReadyBatches(batches, due.position, due.step, contents, delivery.finish())
        seconds = time.perf_counter() - start
        self._prefetch.record(len(plans), delivery.sent_bytes, seconds)
        context.counters.spend("collate", seconds)
        return ready


def _count_sources(due: Scheduled, mapped: Mapped | None) -> Array:
    if mapped:
        return count_mapped(mapped.pool, mapped.number, mapped.block, repeats=due.repeats or mapped.stands_in)
    return count_planned(due.pool, due.plans, repeats=due.repeats)
