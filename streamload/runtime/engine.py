"""What a loader keeps from pass to pass: its streams, its checkpoint, and the pipeline that is running."""

import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

from streamload.checkpoint import encoding, state
from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.identity import Identity, identify
from streamload.checkpoint.restore import check_restorable
from streamload.concurrency.context import PassContext
from streamload.concurrency.loop_bridge import CallerLoop
from streamload.data import order_rules
from streamload.distributed.ranks import RankInfo
from streamload.distributed.sync import RankSync, loader_key
from streamload.epoch.config import Config
from streamload.epoch.length import count_batches, count_steps, may_be_counted
from streamload.epoch.mixing import MixStream
from streamload.epoch.pools import Epoch
from streamload.epoch.stream import RankStream
from streamload.errors import LoaderTimeoutError, ReplayError, StateError
from streamload.runtime.batch_queue import BatchQueue
from streamload.runtime.loop_thread import LoopThread
from streamload.runtime.pipeline import Pipeline
from streamload.stats import Counters
from streamload.transfer.delivery import Router


class PipelineStatus(Enum):
    """The status of an engine's pipeline. Beginning a pass leads to RUNNING, and a new checkpoint to IDLE."""

    IDLE = auto()
    """None was started from the current checkpoint."""
    RUNNING = auto()
    """It serves the current pass. With `steps=` it also serves the next."""
    STOPPED = auto()
    """It was told to end, by `break`, an error or `close`. Its queue still tells how far the caller got."""


class Engine:
    """Starts and stops a loader's pipelines, and knows where the caller stands. Only the caller's thread uses it."""

    def __init__(self, config: Config, start: Checkpoint) -> None:
        self.config, self.pid, self.counters = config, os.getpid(), Counters()
        self.router = Router(config.device, config.dtype, config.pin_memory)
        self._streams: dict[int, RankStream] = {}
        """By the version of their order rules. There is more than one only after a restore from an older release."""
        self._stream = self._stream_under(order_rules.newest_version())
        self._in_step = config.ranks.uneven != "exact" or config.steps is not None
        """All ranks take the same number of steps in a pass."""

        self.pass_number, self.steps_in_pass = start.epoch, start.taken
        """The number of the pass, and with `steps=` how many of its batches were delivered."""
        self.pass_has_batches = False
        """The caller has had a batch of this pass, so the next `for` begins a new one."""
        self.ticket = 0
        """It changes with each pass and checkpoint. An iterator that holds an older one is no longer valid."""

        self.status, self._start = PipelineStatus.IDLE, start
        # These belong to the latest pipeline.
        self.queue = BatchQueue()
        self.thread: LoopThread | None = None
        self._ranks: RankInfo | None = None
        self._caller: object = None
        self._sync: RankSync | None = None
        self._stop_when_collected: Callable[[], object] = lambda: None

        self._synced_epochs = 0
        """How often the ranks found an epoch's end together. It keeps apart the records of two runs of one epoch."""
        for reader in self._stream.readers:
            if reader.traits.live:  # Its task on the caller's loop would else outlive an engine that is in a cycle.
                weakref.finalize(self, reader.close)

    def _stream_under(self, version: int) -> RankStream:
        if version not in self._streams:
            kind = MixStream if self.config.data.is_mix else RankStream
            self._streams[version] = kind(self.config, order_rules.VERSIONS[version])
        return self._streams[version]

    @cached_property
    def _identity(self) -> Identity:
        return identify(self.config)

    @cached_property
    def _sync_key(self) -> str:
        return loader_key({**self._identity, "sources": None})  # Ranks may each have their own sources.

    def begin_pass(self, caller: CallerLoop | None) -> None:
        """Leaves a pass that was broken off, and starts a pipeline unless the running one can go on."""
        self.ticket += 1
        if self.pass_has_batches:
            self._next_pass(finished=False)
        if (
            self.status is not PipelineStatus.RUNNING
            or self.queue.ended
            or self._caller is not (caller and caller.token)
        ):
            self._start_pipeline(caller)
        self.counters.start_pass()

    def _start_pipeline(self, caller: CallerLoop | None) -> None:
        """Stops the latest pipeline, and starts one from where the caller stands."""
        start, ranks, queue = self.checkpoint(), self.config.ranks.team(), BatchQueue()
        self._stop()
        check_restorable(start, ranks, self._stream)
        if ranks.group is None or not self._in_step:
            self._sync = None
        elif self._sync is None or self._sync.ranks != ranks:
            name = f"{start.epoch}-{start.step}-{start.world_size}-{self._synced_epochs}"
            self._sync = RankSync(ranks, self._sync_key, name)
        streams = {version: self._stream_under(version) for _, version in start.rules}
        route = self.router.route()
        pipeline = Pipeline(lambda epoch: streams[start.rules_of(epoch)], start, ranks, self._sync, route, queue)
        self.thread = LoopThread(
            pipeline.run,
            queue.end,
            workers=self.config.workers,
            counters=self.counters,
            caller=caller,
            after=self.thread,
        )
        self._stop_when_collected()
        self._stop_when_collected = weakref.finalize(self, self.thread.stop)
        self._start, self.queue, self._ranks, self._caller = start, queue, ranks, caller and caller.token
        self.status = PipelineStatus.RUNNING

    def end_pass(self) -> None:
        """Notes that the caller has had every batch of the pass."""
        self.counters.end_pass()
        self._synced_epochs += bool(self._sync and self._sync.has_left)
        self._next_pass(finished=True)

    def leave_pass(self, ticket: int) -> None:
        """Notes that the caller has left a pass before its end."""
        if ticket == self.ticket:
            self.counters.end_pass()
            self._stop()

    def _next_pass(self, *, finished: bool) -> None:
        goes_on = self.config.steps is not None or (self._stream.traits.once and not finished)
        self._set_pass(self.pass_number + 1, goes_on=goes_on)

    def set_epoch(self, epoch: int) -> None:
        """See `Loader.set_epoch`. With `steps=`, naming the very next pass goes on as that pass would."""
        if epoch != self.pass_number:
            is_next = self.config.steps is not None and epoch == self.pass_number + 1 and self.steps_in_pass > 0
            can_go_on = not isinstance(self.queue.error, ReplayError)
            self._set_pass(epoch, goes_on=self._stream.traits.once or (is_next and can_go_on))

    def _set_pass(self, epoch: int, *, goes_on: bool) -> None:
        """Numbers the next pass, which goes on where this one stands, or else begins that epoch of the data."""
        if goes_on:
            self.pass_number, self.steps_in_pass, self.pass_has_batches = epoch, 0, False
        elif self._stream.traits.once:  # Only the stream that has read it knows how far it is used up.
            self._go_to(replace(Checkpoint.start_of(epoch), rules=self._start.rules))
        else:
            self._go_to(Checkpoint.start_of(epoch))

    def _go_to(self, start: Checkpoint) -> None:
        """Ends the pass, and makes the next one begin at a checkpoint."""
        self._stop()
        self.ticket += 1
        self.status, self._start, self.queue, self._sync = PipelineStatus.IDLE, start, BatchQueue(), None
        self.pass_number, self.steps_in_pass, self.pass_has_batches = start.epoch, start.taken, False

    def checkpoint(self, before_last: bool = False) -> Checkpoint:
        """Where this rank stands, by what the caller has received."""
        queue, ranks, start = (
            self.queue,
            self._ranks,
            replace(self._start, epoch=self.pass_number, taken=self.steps_in_pass),
        )
        # A source that is read once has moved even if no batch came, so there the pipeline's position counts at once.
        if not ranks or not queue.delivered or not (queue.taken or self._stream.traits.once):
            return start
        position, step = queue.delivered
        if before_last and self.pass_has_batches:
            start = replace(start, taken=max(0, self.steps_in_pass - 1))
            if queue.taken == 1 or not queue.delivered_before:
                return start
            position, step = queue.delivered_before
        return replace(
            start,
            step=step,
            world_size=ranks.world_size,
            in_step=self._in_step,
            resharded=start.resharded or position.reshards > 0 or start.world_size not in (0, ranks.world_size),
            ranks={ranks.rank: (step, position)},
        )

    def state_dict(self, before_last: bool) -> dict[str, Any]:
        """This rank's checkpoint as a state, with the other ranks' positions if they have posted them."""
        if self._stream.traits.live:
            raise StateError("a live source cannot be repeated, so its loader has no state")
        own, sync = self.checkpoint(before_last), self._sync
        if sync and own.world_size == sync.ranks.world_size > len(own.ranks) and own.step:
            records = sync.records_at(own.step, self.config.timeout or sync.ranks.timeout)
            others = {rank: (own.step, encoding.load_position(encoding.unpack(each))) for rank, each in records.items()}
            own = replace(own, ranks={**others, **own.ranks})
        return state.dump(own, self._identity)

    def load_state_dict(self, given: Any) -> None:
        """Makes a state's checkpoint the start of the next pass."""
        if self._stream.traits.live:
            raise StateError("a live source cannot be repeated, so its loader takes no state")
        start, ranks = state.load(given, self._identity), self.config.ranks.team()
        if ranks.world_size > 1 or self.config.ranks.rank is not None:  # Else the process group may be yet to come.
            check_restorable(start, ranks, self._stream)
        self._go_to(start)

    def length(self) -> int | None:
        """The batches of a whole pass on this rank, if that is known without reading the rows."""
        if self.config.steps is not None:
            return self.config.steps
        if not may_be_counted(self._stream) or not all(each.keeps_rows for each in self._stream.late_maps):
            return None
        ranks, number = self.config.ranks.team(), self.pass_number + self.pass_has_batches
        stream = self._stream if self.pass_has_batches else self._stream_under(self._start.rules_of(number))
        counts: list[int | None] = []
        errors: list[BaseException | None] = []

        async def count(context: PassContext) -> None:
            epoch = Epoch(number, stream, context)
            if ranks.uneven == "exact":
                counts.append(
                    await count_batches(epoch, await epoch.start(ranks.rank, ranks.world_size), cheaply=False)
                )
            else:
                counts.append(await count_steps(epoch, ranks, cheaply=False))

        thread = LoopThread(count, errors.append, workers=self.config.workers, counters=self.counters)
        try:
            if not thread.wait(self.config.timeout):
                raise LoaderTimeoutError(f"the batches were not counted within timeout={self.config.timeout:g} s")
        finally:
            thread.stop()
        if errors[0] is not None:
            raise errors[0]
        return counts[0]

    def _stop(self) -> None:
        """Tells the pipeline to end, without waiting for that."""
        if self.thread and self.status is PipelineStatus.RUNNING:
            self.status = PipelineStatus.STOPPED
            self.thread.stop()
        self.queue.ready.clear()

    def release(self) -> None:
        """Tells everything to end, and never waits for a thread of the loader. A finalizer may call it."""
        if self.pid == os.getpid():
            self._stop()
            for stream in self._streams.values():
                stream.close()

    def close(self) -> None:
        """Ends everything, and waits for the threads."""
        self.counters.end_pass()
        self._stop()
        if self.thread:
            self.thread.join()
        self.release()
