"""Writes the parts of a save: in this process, on an executor's workers, or on ranks."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import Any

from streamload.concurrency.shipping import Shipped, outcome, submit
from streamload.distributed.meeting import Meeting
from streamload.distributed.ranks import RankInfo
from streamload.errors import RankError, StreamloadError
from streamload.formats.written.manifest import Record
from streamload.progress import progress
from streamload.saving.claim import Claim
from streamload.saving.inputs import differences
from streamload.saving.parts import PartWriter
from streamload.saving.saved import Saved
from streamload.sources.ranges import SIZE, Range
from streamload.sources.sequence import SequenceSource
from streamload.sources.shards import ShardSource
from streamload.sources.source import Source
from streamload.stats import log
from streamload.writing.staging import Part, Plan, Staging

_LABEL = "Saving"
_SECONDS_BETWEEN_WAKES = 0.5


@dataclass(frozen=True)
class Run:
    """This process's work on a save that has parts."""

    claim: Claim
    saved: Saved
    executor: Any
    workers: int
    rank: int
    world_size: int

    def single(self) -> Saved:
        if isinstance(taken := self.claim.take(), list):
            return replace(self.saved, records=taken, was_finished=True)
        staging, plan = taken
        try:
            self._write(staging, plan)
        except BaseException as error:
            with suppress(OSError):
                if staging.done():
                    error.add_note(f"The finished parts stay in {staging.place}, and resume=True does the rest.")
                elif plan.replaces and staging.is_current:
                    staging.remove()
            raise
        return replace(self.saved, records=self._publish(staging, plan))

    def without_group(self) -> Saved:
        """The rank that ends last publishes."""
        if isinstance(taken := self.claim.take(), list):
            return replace(self.saved, records=taken, was_finished=True)
        staging, plan = taken
        try:
            staging.place.touch(staging.name(f"begun-{self.rank}"))
            self._write(staging, plan)
            staging.place.touch(staging.name(f"ended-{self.rank}"))
            # A rank that has no part and comes late must still find the save, unless it would take a finished one.
            awaited = set() if self.claim.resume else {f"ended-{rank}" for rank in range(self.world_size)}
            if len(staging.done()) < len(plan.parts or ()) or not awaited <= set(staging.files()):
                return replace(self.saved, records=[] if staging.is_current else self.claim.finished())
            return replace(self.saved, records=self._publish(staging, plan)).checked()
        except (FileNotFoundError, StreamloadError):
            if staging.is_current or not (records := self.claim.finished()):
                raise
            return replace(self.saved, records=records)  # Another rank has published meanwhile.

    def in_group(self, team: RankInfo) -> Saved:
        """Rank 0 begins and publishes."""
        claim, leads = self.claim, not self.rank

        def begin() -> int | None:
            return None if not leads or isinstance(taken := claim.take(), list) else taken[0].number

        def write() -> None:
            found.extend(each for each in Staging.all_in(claim.place) if each[0].number == number)
            if not found:
                raise RankError(f"rank {self.rank} does not see what rank 0 writes to {claim.place}; share that folder")
            if names := differences(found[0][1].inputs, claim.inputs):
                raise RankError(f"ranks 0 and {self.rank} save different data. These differ: {'; '.join(names)}")
            self._write(*found[0])

        with Meeting(team, "save") as meeting:
            found: list[tuple[Staging, Plan]] = []
            if (number := meeting.after(begin)[0]) is not None:
                meeting.after(write)
                if not meeting.after(lambda: leads and bool(self._publish(*found[0])))[0]:
                    return self.saved
        return replace(self.saved, records=claim.finished())

    def _publish(self, staging: Staging, plan: Plan) -> list[Record]:
        with staging.place.lock():
            staging.check()
            return staging.publish(plan)

    def _write(self, staging: Staging, plan: Plan) -> None:
        """Writes those of this rank's parts that are not finished."""
        writer = PartWriter(self.claim.data, self.claim.layout, staging, plan.replaces)
        if plan.parts is None:
            total, measure = _measure(self.claim.data.branches[0].source)
            with progress(_LABEL, total) as advance:
                writer.all_in_one(self.saved.skips, lambda block: advance(measure(block)))
            return
        own, done = dict(list(enumerate(plan.parts))[self.rank :: self.world_size]), staging.done()
        sizes = {number: sum(each[SIZE] for each in part.ranges) for number, part in own.items()}
        rest = [(number, part) for number, part in own.items() if number not in done]
        written = sum(sizes.values()) - sum(sizes[number] for number, _ in rest)
        with progress(_LABEL, sum(sizes.values()), shown=not self.rank) as advance:
            advance(written)
            for number in self._on_executor(writer, rest) if self.workers else self._here(writer, rest):
                advance(written := written + sizes[number])

    def _here(self, writer: PartWriter, parts: list[tuple[int, Part]]) -> Iterator[int]:
        with writer.sharing_processes() as shared:
            for number, part in parts:
                self.saved.skips.messages += shared(number, part)
                yield number

    def _on_executor(self, writer: PartWriter, parts: list[tuple[int, Part]]) -> Iterator[int]:
        """Gives each part's number once it is written. After an error, the parts under way still finish."""
        shipped, waiting = Shipped(writer.for_workers(), self.workers), deque((each, False) for each in parts)
        running: dict[Future[Any], tuple[int, Part]] = {}
        ended: SimpleQueue[Future[Any]] = SimpleQueue()
        failure: Exception | None = None
        try:
            while running or (waiting and not failure):
                try:
                    while waiting and not failure and len(running) < self.workers:
                        part, insists = waiting.popleft()
                        running[future := submit(self.executor, shipped.call([part], with_function=insists))] = part
                        future.add_done_callback(ended.put)
                    part = running.pop(future := ended.get(timeout=_SECONDS_BETWEEN_WAKES))
                    if not (reply := outcome(future, "save")):
                        waiting.appendleft((part, True))
                        continue
                    self.saved.skips.skip(reply.results("save")[0])
                except Empty:
                    continue
                except Exception as error:
                    if running and not failure:
                        log.warning("the save has failed, and waits for the parts under way: %r", error)
                    failure = failure or error
                    continue
                yield part[0]
        finally:
            for future in running:
                future.cancel()
        if failure:
            raise failure


def _measure(source: Source) -> tuple[int, Callable[[Range], float]]:
    """The size of a source, and what tells how much of that is done with one more block."""
    if isinstance(source, SequenceSource):
        return len(source.indices()), lambda block: block.stop
    assert isinstance(source, ShardSource)
    seen = [0, 0]

    def measure(block: Range) -> float:
        seen[:] = block.shard, block.size + seen[1] * (seen[0] == block.shard)
        size = source.shards[block.shard].entry.size or 0
        return block.shard + (seen[1] / size if seen[1] <= size > 0 else 0)

    return len(source.shards), measure
