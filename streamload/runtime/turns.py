"""The ranks that one process serves: usually one, or several virtual ones, whose batches come in turn."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.concurrency.context import Judge, PassContext
from streamload.distributed.ranks import RankInfo
from streamload.errors import RankError
from streamload.runtime.batch_queue import BatchQueue
from streamload.runtime.pipeline import Pipeline

_MOST_TOPICS = 64


class Turns:
    """A queue for each of those ranks, from a checkpoint on. Without `ranks`, no pipeline was started from it."""

    def __init__(self, start: Checkpoint, ranks: RankInfo | None = None, queues: Sequence[BatchQueue] = ()) -> None:
        self.start, self.ranks, self.queues = start, ranks, list(queues) or [BatchQueue()]
        self._own = ranks.served if ranks else range(1)
        self.turn = self.last = len(start.ahead & set(self._own)) if ranks and start.suits(ranks) else 0
        self.queue = self.queues[self.turn]
        """That of the rank whose batch is next."""

    def pass_on(self) -> None:
        """Notes that the caller has taken a batch."""
        self.last, self.turn = self.turn, (self.turn + 1) % len(self.queues)
        self.queue = self.queues[self.turn]

    def pass_over(self) -> bool:
        """Leaves out the turn of a rank that has ended, unless all have."""
        if self.queue.error is not None or self.have_ended:
            return False
        self.turn = (self.turn + 1) % len(self.queues)
        self.queue = self.queues[self.turn]
        return True

    @property
    def have_ended(self) -> bool:
        return all(queue.ended and not queue.ready for queue in self.queues)

    @property
    def taken(self) -> int:
        return sum(queue.taken for queue in self.queues)

    def skip(self, count: int) -> None:
        """Tells each queue how many of its batches are among the next so many."""
        for number, queue in enumerate(self.queues[self.turn :] + self.queues[: self.turn]):
            queue.skip_until = queue.taken + len(range(number, count, len(self.queues)))

    def end(self, error: BaseException | None) -> None:
        for queue in self.queues:
            queue.end(error)

    def steps(self) -> dict[int, int]:
        """The step that each rank has reached."""
        pairs = zip(self._own, self.queues, strict=True)
        return {rank: queue.delivered[1] if queue.delivered else self.start.step_of(rank) for rank, queue in pairs}

    def earlier(self, start: Checkpoint, *, in_step: bool) -> dict[int, int]:
        """The `Checkpoint.earlier` with which a mix's schedule goes on from here, in a pass that begins at `start`."""
        now = self.start
        steps = self.steps() if self.ranks else {rank: now.step_of(rank) for rank in now.ranks}
        earlier = {rank: now.earlier_of(rank) + step - start.step_of(rank) for rank, step in steps.items()}
        return {0: min(earlier.values())} if in_step and earlier else {**now.earlier, **earlier}

    def checkpoint(self, *, in_step: bool, before_last: bool) -> Checkpoint | None:
        """Where the caller stands, or stood one batch earlier. It is None if that is still the start."""
        start, turn, places = self.start, self.turn, [queue.delivered for queue in self.queues]
        if before_last:
            turn, places[self.last] = self.last, self.queues[self.last].delivered_before
        if not self.ranks or not any(places):
            return None
        # A rank that has had no batch yet is where it began.
        positions = {rank: start.ranks.get(rank) for rank in self._own if rank in start.ranks or not start.world_size}
        steps = [place[1] if place else start.step_of(rank) for rank, place in zip(self._own, places, strict=True)]
        positions |= {rank: own[0].position(own[1]) for rank, own in zip(self._own, places, strict=True) if own}
        known = range(self.ranks.world_size) if in_step and turn else self._own
        return replace(
            start,
            step=min(steps) if in_step else max(steps),
            world_size=self.ranks.world_size,
            in_step=in_step,
            changed=start.changed or not start.suits(self.ranks),
            ranks=positions,
            turns=len(self.queues),
            ahead=frozenset(rank for rank in known if rank % len(self.queues) < turn),
            unbegun=start.unbegun if start.suits(self.ranks) else {},
            late_layout=tuple((self.queues[self.last].late_layout or {}).items()) or start.late_layout,
        )


async def run_in_turns(pipelines: Sequence[Pipeline], context: PassContext) -> None:
    """Runs the pipelines of several virtual ranks on the same threads, until all have ended or one has failed."""

    async def run(pipeline: Pipeline) -> None:
        await pipeline.run(replace(context))
        pipeline.queue.end(None)

    tasks = [context.tasks.start(run(each)) for each in pipelines]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
    for task in filter(asyncio.Task.done, tasks):
        task.result()


def among_own(compare: Callable[[str, int, Any, Judge], None] | None) -> Callable[[str, int, Any, Judge], None]:
    """A `PassContext.compare` that also holds this process's virtual ranks against each other."""
    seen: dict[tuple[str, int], tuple[Any]] = {}

    def compare_all(topic: str, epoch: int, value: Any, judge: Judge) -> None:
        first = seen.setdefault((topic, epoch), own := (json.loads(json.dumps(value)),))
        if first is own and compare:
            compare(topic, epoch, value, judge)
        elif first != own and isinstance(verdict := judge(*first, *own), RankError):
            raise RankError(
                f"two virtual ranks {verdict}. Each has its own copy of an iterable, which sees no later change"
            )
        for old in list(seen)[:-_MOST_TOPICS]:
            seen.pop(old, None)

    return compare_all
