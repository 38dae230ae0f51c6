"""Runs a save: in this process, on an executor's workers, or on ranks."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from queue import Empty, SimpleQueue
from typing import Any

from streamload import arguments
from streamload.concurrency.shipping import Shipped, adopt, outcome, submit
from streamload.distributed.meeting import Meeting
from streamload.distributed.ranks import RankInfo, Ranks
from streamload.errors import RankError, StreamloadError, brief
from streamload.formats.discovery.maker import ShardMaker
from streamload.formats.reader import ReadOptions
from streamload.formats.written.manifest import Record
from streamload.progress import progress
from streamload.recipe import Recipe
from streamload.runtime.samples import placed_blocks
from streamload.saving.claim import Claim
from streamload.saving.inputs import differences, inputs_of
from streamload.saving.parts import PartWriter, Skips, why_not_in_parts, write_blocks
from streamload.sources.ranges import SIZE, Range
from streamload.sources.sequence import SequenceSource
from streamload.sources.shards import ShardSource
from streamload.sources.source import Source
from streamload.stats import log
from streamload.storage.store import Store
from streamload.writing.folder import WrittenFolder
from streamload.writing.place import Place, place_of
from streamload.writing.staging import Part, Plan, Staging
from streamload.writing.writer import FolderWriter, Layout

_LABEL = "Saving"
_SECONDS_BETWEEN_WAKES = 0.5


@dataclass
class Saved:
    """What a save has made."""

    place: Place
    records: list[Record] = field(default_factory=list)
    """It is empty on a rank that has ended before the others."""
    skips: Skips = field(default_factory=lambda: Skips(logs=True))

    @property
    def source(self) -> Source:
        if not self.records:
            return _Unfinished(self.place)
        store = Store(filesystem=self.place.filesystem)
        maker = ShardMaker(store, None)  # Not `read`, which refuses the folder while another writer is adding to it.
        names = [record.name for record in self.records]
        shards = (replace(maker.shard(self.place.entry(store, name)), name=name) for name in names)
        return ShardSource(tuple(shards), store, ReadOptions())


@dataclass(frozen=True, eq=False, repr=False)
class _Unfinished(Source):
    place: Place
    sharded: bool = False

    def __repr__(self) -> str:
        return f"an unfinished save in {self.place}"

    def reader(self, settings: Any = None) -> Any:
        raise StreamloadError(
            f"other ranks were still writing to {self.place} when this one had saved its parts; call read on that "
            "folder once all have ended. With a process group, save waits for them"
        )

    def identity(self) -> dict[str, Any]:
        return self.reader()  # type: ignore[no-any-return]


def save(
    data: Recipe,
    folder: str | os.PathLike[str],
    *,
    executor: Any = None,
    ranks: Ranks | None = None,
    resume: bool = False,
    strict: bool = True,
    filesystem: Any = None,
    overwrite: bool | None = None,
    **layout_options: Any,
) -> Saved:
    """See `Dataset.save`."""
    if unknown := layout_options.keys() - set(Layout._fields[:3]):
        raise TypeError(f"save got an unexpected keyword argument {min(unknown)!r}")
    if not isinstance(ranks, Ranks | None):
        raise TypeError(f"ranks must be a Ranks, such as Ranks(), not {brief(ranks)}")
    layout, saved = Layout.of(**layout_options), Saved(place := place_of(folder, filesystem))
    overwrite = None if overwrite is None else arguments.flag("overwrite", overwrite)
    in_parts = arguments.flag("resume", resume) or executor is not None or ranks is not None
    team = (ranks or Ranks(0, 1)).team()
    rank, world_size = team.rank // team.turns, team.world_size // team.turns
    alone = (rank, world_size) if world_size > 1 and team.group is None else None
    if alone and overwrite and filesystem is not None:
        raise ValueError("with filesystem=, ranks can overwrite only in a process group; delete the old folder first")
    if why_not := why_not_in_parts(data):
        if in_parts:
            raise ValueError(f"executor=, ranks= and resume= need data that can be cut into parts, but it is {why_not}")
        return _checked(_from_start(data, layout, overwrite, saved))
    claim = Claim(
        data=data,
        place=place,
        layout=layout,
        inputs=inputs_of(data.branches[0], layout, by_rank=world_size > 1),
        overwrite=overwrite,
        resume=resume,
        strict=arguments.flag("strict", strict),
        in_parts=in_parts,
        alone=alone,
    )
    run = _Run(claim, saved, executor, 0 if executor is None else adopt(executor), rank, world_size)
    return run.without_group() if alone else _checked(run.in_group(team) if world_size > 1 else run.single())


def _checked(saved: Saved) -> Saved:
    if not saved.records:
        kept = ", and it keeps its old shards" * any(name.startswith("part-") for name in saved.place.names())
        skipped = "".join(f". All were skipped, the first as {first}" for first in saved.skips.messages[:1])
        raise StreamloadError(f"the data set has no sample, so nothing was saved in {saved.place}{kept}{skipped}")
    return saved


def _from_start(data: Recipe, layout: Layout, overwrite: bool | None, saved: Saved) -> Saved:
    """For data that cannot be resumed. Its shards appear one by one, so that a failure leaves what there is."""
    folder, found = WrittenFolder(saved.place, overwrite), placed_blocks(data, counters=saved.skips)
    with FolderWriter(folder, layout) as writer, closing(found):
        deque(write_blocks(writer, ((Range(0), block) for _, block in found)), maxlen=0)
    return replace(saved, records=folder.records)


@dataclass(frozen=True)
class _Run:
    """This process's work on a save that has parts."""

    claim: Claim
    saved: Saved
    executor: Any
    workers: int
    rank: int
    world_size: int

    def single(self) -> Saved:
        if isinstance(taken := self.claim.take(), list):
            return replace(self.saved, records=taken)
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
            return replace(self.saved, records=taken)
        staging, plan = taken
        try:
            staging.place.touch(staging.name(f"begun-{self.rank}"))
            self._write(staging, plan)
            staging.place.touch(staging.name(f"ended-{self.rank}"))
            # A rank that has no part and comes late must still find the save, unless it would take a finished one.
            awaited = set() if self.claim.resume else {f"ended-{rank}" for rank in range(self.world_size)}
            if len(staging.done()) < len(plan.parts or ()) or not awaited <= set(staging.files()):
                return replace(self.saved, records=[] if staging.is_current else self.claim.finished())
            return _checked(replace(self.saved, records=self._publish(staging, plan)))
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
