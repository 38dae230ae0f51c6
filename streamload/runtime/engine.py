"""What a loader keeps from pass to pass: its setup, its checkpoint, and the pipeline that is running."""

import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from typing import Any

from streamload.checkpoint import state
from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.identity import Identity, identify
from streamload.checkpoint.restore import check_restorable, has_other_weights
from streamload.concurrency.loop_bridge import CallerLoop
from streamload.distributed.ranks import RankInfo, Ranks
from streamload.engine.config import Config
from streamload.engine.remainder import Remainder
from streamload.engine.setup import Setup
from streamload.errors import ReplayError, StateError
from streamload.runtime.batch_queue import BatchQueue
from streamload.runtime.counting import Lengths
from streamload.runtime.loop_thread import LoopThread
from streamload.runtime.origins import JobOrigins
from streamload.runtime.peers import Peers
from streamload.runtime.pipeline import Pipeline
from streamload.runtime.progress import DataProgress
from streamload.runtime.states import joint_checkpoint, loaded_checkpoint
from streamload.stats import Counters
from streamload.transfer.routes import Router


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
        self.config, self.pid, data = config, os.getpid(), config.data
        self.counters = Counters(data.labels if data.is_mix else (), tokens=data.counts_tokens)
        self.router = Router(config.device, config.dtype, config.pin_memory)
        self._setup = Setup(config)

        self.pass_number, self.steps_in_pass = start.epoch, start.taken
        """The number of the pass, and with `steps=` how many of its batches were delivered."""
        self.pass_has_batches = False
        """The caller has had a batch of this pass, so the next `for` begins a new one."""
        self.to_skip = start.skip
        """How many of the next batches are to be passed over, in this pass or later ones."""
        self.last_batch: tuple[JobOrigins, int] | None = None
        """The origins of the job whose batch the caller received last, and that batch's index in it."""
        self.ticket = 0
        """It changes with each pass and checkpoint. An iterator that holds an older one is no longer valid."""

        self.status, self._start = PipelineStatus.IDLE, start
        # These belong to the latest pipeline.
        self.queue = BatchQueue()
        self.thread: LoopThread | None = None
        self._ranks: RankInfo | None = None
        self._caller: object = None
        self._stop_when_collected: Callable[[], object] = lambda: None

        self.peers = Peers()
        weakref.finalize(self, self.peers.drop)
        self._lengths = Lengths(self._setup)
        self._progress = DataProgress()
        self._unbegun: dict[tuple[int, int], Remainder] = {}
        """Those of the latest state, since the next is likely to need the same."""
        self._has_ended = False
        """The caller has had all of a pass, and has begun no other."""
        self._steps_of_last_pass = 0
        self._known_identity: Identity | None = None
        self._named_again_at: int | None = None
        """How many batches the caller had taken when `set_epoch` named the pass that was under way."""
        for reader in self._setup.readers:
            if reader.traits.live:  # Its task on the caller's loop would else outlive an engine that is in a cycle.
                weakref.finalize(self, reader.close)

    @property
    def _in_step(self) -> bool:
        """Whether all ranks take the same number of steps in a pass."""
        return self.config.ranks.uneven != "exact" or self.config.steps is not None

    def set_ranks(self, ranks: Ranks) -> None:
        """See `Loader.ranks`."""
        if vars(ranks) != vars(self.config.ranks):
            self._stop()
            self._setup = self._setup.with_ranks(ranks)
            self.config, self._known_identity, self._lengths = self._setup.config, None, Lengths(self._setup)

    @property
    def _identity(self) -> Identity:
        """It is found anew for each checkpoint from which a pass begins, since a list may have grown."""
        self._known_identity = self._known_identity or identify(self.config)
        return self._known_identity

    def begin_pass(self, caller: CallerLoop | None) -> None:
        """Leaves a pass that was broken off, and starts a pipeline unless the running one can go on."""
        self.ticket += 1
        self._has_ended = False
        if self._begins_again:
            self._go_to(self._start)
        elif self.pass_has_batches:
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
        check_restorable(start, ranks, self._setup)
        for source, reader in self._setup.forward.items() if start.restored and start.carried else ():
            reader.carry(start.carried[source])
        self.peers.join(self._setup, start, ranks, in_step=self._in_step)
        route, queue.skip_until = self.router.route(), self.to_skip
        pipeline = Pipeline(self._setup, start, ranks, self.peers, route, queue)
        self.thread = LoopThread(
            pipeline.run,
            queue.end,
            workers=self.config.workers,
            counters=self.counters,
            caller=caller,
            after=self.thread,
            gpu=route.gpu(),
        )
        self._stop_when_collected()
        self._stop_when_collected = weakref.finalize(self, self.thread.stop)
        self._start, self.queue, self._ranks, self._caller = start, queue, ranks, caller and caller.token
        self.status = PipelineStatus.RUNNING

    def count_step(self) -> None:
        """Notes that the caller has received or skipped a batch."""
        self.pass_has_batches = True
        self.steps_in_pass += self.config.steps is not None

    def skip(self, count: int) -> None:
        """See `Loader.skip`."""
        self.to_skip += count
        self.queue.skip_until = self.queue.taken + self.to_skip

    def end_pass(self) -> None:
        """Notes that the caller has had every batch of the pass."""
        self.counters.end_pass()
        self._has_ended, self._steps_of_last_pass = True, self.queue.delivered[1] if self.queue.delivered else 0
        self._next_pass(finished=True)

    def leave_pass(self, ticket: int) -> None:
        """Notes that the caller has left a pass before its end."""
        if ticket == self.ticket:
            self.counters.end_pass()
            self._stop()

    def _next_pass(self, *, finished: bool) -> None:
        goes_on = self.config.steps is not None or (self._setup.traits.once and not finished)
        self._set_pass(self.pass_number + 1, goes_on=goes_on)

    def set_epoch(self, epoch: int) -> None:
        """See `Loader.set_epoch`. With `steps=`, naming the very next pass goes on as that pass would."""
        if epoch != self.pass_number:
            is_next = self.config.steps is not None and epoch == self.pass_number + 1 and self.steps_in_pass > 0
            can_go_on = not isinstance(self.queue.error, ReplayError)
            self._set_pass(epoch, goes_on=self._setup.traits.once or (is_next and can_go_on))
        elif self.pass_has_batches and self.config.steps is None and not self._setup.traits.once:
            self._named_again_at = self.queue.taken

    @property
    def _begins_again(self) -> bool:
        """Whether the next `for` repeats this pass. Not so if it went on after `set_epoch`, as it does in trainers."""
        return self._named_again_at == self.queue.taken

    def _set_pass(self, epoch: int, *, goes_on: bool) -> None:
        """Numbers the next pass, which goes on where this one stands, or else begins that epoch of the data."""
        if goes_on:
            self.pass_number, self.steps_in_pass, self.pass_has_batches = epoch, 0, False
        else:
            # One rank's state serves all, so it cannot hold what a source of each rank's own carries.
            shared = self._ranks is None or self._ranks.world_size == 1 or not self._setup.traits.sharded
            carried = tuple(getattr(reader, "carried", None) for reader in self._setup.readers) if shared else ()
            self._go_to(replace(Checkpoint.start_of(epoch), carried=carried if any(carried) else ()))

    def _go_to(self, start: Checkpoint) -> None:
        """Ends the pass, and makes the next one begin at a checkpoint."""
        self._stop()
        self.ticket += 1
        self.peers.part()
        self.status, self._start, self.queue = PipelineStatus.IDLE, start, BatchQueue()
        self._known_identity = self._named_again_at = None
        self._unbegun = {}
        self.pass_number, self.steps_in_pass, self.pass_has_batches = start.epoch, start.taken, False

    def checkpoint(self, before_last: bool = False) -> Checkpoint:
        """Where this rank stands, by what the caller has received."""
        queue, ranks = self.queue, self._ranks
        start = replace(self._start, epoch=self.pass_number, taken=self.steps_in_pass, skip=self.to_skip)
        if not ranks or not queue.delivered:
            return start
        place, step = queue.delivered
        if before_last and self.pass_has_batches:
            start = replace(start, taken=max(0, self.steps_in_pass - 1))
            if not queue.delivered_before:
                return start
            place, step = queue.delivered_before
        is_reweighted = any(each and has_other_weights(each.rest, self._setup) for each in start.ranks.values())
        return replace(
            start,
            step=step,
            world_size=ranks.world_size,
            in_step=self._in_step,
            changed=start.changed or is_reweighted or start.world_size not in (0, ranks.world_size),
            ranks={ranks.rank: place.position(step)},
            unbegun=start.unbegun if start.world_size == ranks.world_size else {},
            late_layout=tuple((queue.late_layout or {}).items()) or start.late_layout,
        )

    def state_dict(self, before_last: bool) -> dict[str, Any]:
        """The place of all ranks, as far as it is known here, as a state. It may wait for the other ranks."""
        if self._setup.traits.live:
            raise StateError("a live source cannot be repeated, so its loader has no state")
        joint = joint_checkpoint(self.checkpoint(before_last), self._setup, self.peers, self._unbegun)
        self._unbegun = dict(joint.unbegun)
        return state.dump(joint, self._identity)

    def load_state_dict(self, given: Any, *, strict: bool) -> list[str]:
        """Makes a state's checkpoint the start of the next pass. Returns what differed, and what that cost."""
        if self._setup.traits.live:
            raise StateError("a live source cannot be repeated, so its loader takes no state")
        start, report = loaded_checkpoint(given, self._setup, strict=strict)
        self._go_to(start)
        self._has_ended, self.to_skip = False, start.skip
        return report

    def length(self) -> int | None:
        """The batches of the whole running pass on this rank, or else of the next, if known without reading rows."""
        if self.config.steps is not None:
            return self.config.steps
        return self._lengths.of(self._running_or_next().epoch, self.config.ranks.team(), running=self._is_running)

    @property
    def _is_running(self) -> bool:
        return self.status is PipelineStatus.RUNNING

    def _running_or_next(self) -> Checkpoint:
        """The start of the running pass, or else of the next."""
        if self.pass_has_batches and not self._is_running and not self._begins_again:
            return Checkpoint.start_of(self.pass_number + 1)
        return replace(self._start, epoch=self.pass_number)

    def count_batches(self, *, exact: bool) -> int:
        """See `Loader.count_batches`."""
        if self.config.steps is not None:
            return self.config.steps
        ranks = self.config.ranks.team()
        return self._lengths.planned(self._running_or_next(), ranks, running=self._is_running, exact=exact)

    def progress(self) -> float:
        """See `Loader.progress`."""
        if self._has_ended or self.config.steps is not None:
            return 1.0 if self._has_ended else min(1.0, self.steps_in_pass / (self.config.steps or 1))
        start, (place, step) = self._start, self.queue.delivered or (None, self._start.step)
        if not step:
            return 0.0
        if length := self._lengths.known(start, self.config.ranks.team(), running=self._is_running):
            return min(1.0, step / length)
        if (share := self._progress.at(self._setup, start, place, step)) is not None:
            return share
        return min(1.0, step / self._steps_of_last_pass) if self._steps_of_last_pass else 0.0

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
            self._setup.close()

    def close(self) -> None:
        """Ends everything, and waits for the threads."""
        self.counters.end_pass()
        self._stop()
        if self.thread:
            self.thread.join()
        self.release()
