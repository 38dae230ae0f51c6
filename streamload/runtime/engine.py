"""What a loader keeps from pass to pass: its setup, its checkpoint, and the pipeline that is running."""

import math
import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from operator import itemgetter
from typing import Any

from streamload.checkpoint import state
from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.identity import Identity, identify
from streamload.checkpoint.restore import check_restorable
from streamload.concurrency.loop_bridge import CallerLoop
from streamload.distributed.ranks import RankInfo, Ranks
from streamload.engine.config import Config
from streamload.engine.remainder import Remainder
from streamload.engine.setup import Setup
from streamload.errors import ReplayError, StateError
from streamload.runtime.batch_queue import BatchQueue
from streamload.runtime.counting import Lengths
from streamload.runtime.drain import check_can_drain, drain
from streamload.runtime.loop_thread import LoopThread
from streamload.runtime.origins import JobOrigins
from streamload.runtime.peers import Peers
from streamload.runtime.pipeline import Pipeline
from streamload.runtime.progress import DataProgress
from streamload.runtime.states import for_ranks, joint_checkpoint, loaded_checkpoint
from streamload.runtime.totals import Totals
from streamload.runtime.turns import Turns, run_in_turns
from streamload.stats import Counters, Stats
from streamload.transfer.routes import Router


class PipelineStatus(Enum):
    """The status of an engine's pipeline. Beginning a pass leads to RUNNING, and a new checkpoint to IDLE."""

    IDLE = auto()
    """None was started from the current checkpoint."""
    RUNNING = auto()
    """It serves the current pass. With `steps=` it also serves the next."""
    STOPPED = auto()
    """It was told to end, by `break`, an error or `close`. Its queue still tells how far the caller got."""
    DRAINED = auto()
    """It was stopped for `drain`. The pass goes on with another, once a batch is asked for."""


class Engine:
    """Starts and stops a loader's pipelines, and knows where the caller stands. Only the caller's thread uses it."""

    def __init__(self, config: Config, start: Checkpoint) -> None:
        self.config, self.pid = config, os.getpid()
        self.counters, self.totals = Counters(), Totals(config.data, start.given)
        self.router = Router(config.device, config.dtype, config.pin_memory)
        self._setup = Setup(config)
        self._further_setups: list[Setup] = []
        """One for each virtual rank after the first."""

        self.pass_number, self.steps_in_pass = start.epoch, start.taken
        """The number of the pass, and with `steps=` how many of its batches were delivered."""
        self.steps_of_a_pass, self._counted_in = math.inf, start.turns
        """With `steps=`, its batches; and for how many virtual ranks those and the skips are counted."""
        self.pass_has_batches = False
        """The caller has had a batch of this pass, so the next `for` begins a new one."""
        self.to_skip = start.skip
        """How many of the next batches are to be passed over, in this pass or later ones."""
        self.last_batch: tuple[JobOrigins, int] | None = None
        """The origins of the job whose batch the caller received last, and that batch's index in it."""
        self.ticket = 0
        """It changes with each pass and checkpoint. An iterator that holds an older one is no longer valid."""

        # These belong to the latest pipeline.
        self.status, self.turns = PipelineStatus.IDLE, Turns(start)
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
            self._go_to(self._later(self.turns.start))
        elif self.pass_has_batches:
            self._next_pass(finished=False)
        if (
            self.status is not PipelineStatus.RUNNING
            or self.turns.queue.error is not None
            or all(queue.ended for queue in self.turns.queues)
            or self._caller is not (caller and caller.token)
        ):
            self.start_pipeline(caller)
        self.counters.start_pass()

    def start_pipeline(self, caller: CallerLoop | None) -> None:
        """Stops the latest pipeline, and starts one from where the caller stands."""
        self._count_in(ranks := self.config.ranks.team())
        start, setups = self.checkpoint(), self._setups(ranks)
        self._stop()
        check_restorable(start, ranks, self._setup)
        if ranks.turns > 1 and not start.suits(ranks):  # A state needs the places of those that have had no batch yet.
            start = for_ranks(start, self._setup, ranks)
        for setup in setups if start.restored and start.carried else ():
            for source, reader in setup.forward.items():
                reader.carry(start.carried[source])
        self.peers.join(self._setup, start, ranks, in_step=self._in_step)
        turns = Turns(start, ranks, list(map(BatchQueue, self.totals.counters(ranks.turns))))
        turns.skip(self.to_skip)
        route, lines = self.router.route(), self.peers.lines(self._setup, ranks, self.totals.own(ranks))
        pipelines = [
            Pipeline(setup, start, own, line, route, queue)
            for setup, own, line, queue in zip(setups, ranks.each(), lines, turns.queues, strict=True)
        ]
        self.thread = LoopThread(
            pipelines[0].run if ranks.turns == 1 else partial(run_in_turns, pipelines),
            turns.end,
            workers=self.config.workers,
            counters=self.counters,
            caller=caller,
            after=self.thread,
            gpu=route.gpu(),
        )
        self._stop_when_collected()
        self._stop_when_collected = weakref.finalize(self, self.thread.stop)
        self.turns, self._ranks, self._caller = turns, ranks, caller and caller.token
        self.status, self.steps_of_a_pass = PipelineStatus.RUNNING, (self.config.steps or math.inf) * ranks.turns

    def _setups(self, ranks: RankInfo) -> list[Setup]:
        while len(self._further_setups) < ranks.turns - 1:
            self._further_setups.append(self._setup.for_another_virtual_rank())
        return [self._setup, *(each.with_ranks(self.config.ranks) for each in self._further_setups[: ranks.turns - 1])]

    def _count_in(self, ranks: RankInfo) -> None:
        """Makes the counts of batches stand for as many rounds as before, with these ranks' turns in a round."""
        before, self._counted_in = self._counted_in, ranks.turns
        self.steps_in_pass, self.to_skip = (each * ranks.turns // before for each in (self.steps_in_pass, self.to_skip))
        if before != ranks.turns:
            self.steps_in_pass -= self.steps_in_pass % ranks.turns

    def count_step(self) -> None:
        """Notes that the caller has received or skipped a batch."""
        self.pass_has_batches = True
        self.steps_in_pass += self.config.steps is not None
        if self._counted_in > 1:
            self.turns.pass_on()

    def skip(self, count: int) -> None:
        """See `Loader.skip`."""
        if not self._is_running:
            self._count_in(self.config.ranks.team())
        self.to_skip += count
        self.turns.skip(self.to_skip)

    def drain(self) -> list[Any]:
        """See `Loader.drain`."""
        check_can_drain(self._setup)
        goes_on = self.status in (PipelineStatus.RUNNING, PipelineStatus.DRAINED)
        self._stop()
        if self.thread:
            self.thread.join()
        # The open pool would not come out the same without those items.
        self.turns = Turns(self.checkpoint().closed())
        self.status = PipelineStatus.DRAINED if goes_on else self.status
        return drain(self._setup, self.turns.start, self.config.ranks.team())

    def end_pass(self) -> None:
        """Notes that the caller has had every batch of the pass."""
        self.counters.end_pass()
        self._has_ended, self._steps_of_last_pass = True, max(self.turns.steps().values())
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
            can_go_on = not isinstance(self.turns.queue.error, ReplayError)
            self._set_pass(epoch, goes_on=self._setup.traits.once or (is_next and can_go_on))
        elif self.pass_has_batches and self.config.steps is None and not self._setup.traits.once:
            self._named_again_at = self.turns.taken

    @property
    def _begins_again(self) -> bool:
        """Whether the next `for` repeats this pass. Not so if it went on after `set_epoch`, as it does in trainers."""
        return self._named_again_at == self.turns.taken

    def _set_pass(self, epoch: int, *, goes_on: bool) -> None:
        """Numbers the next pass, which goes on where this one stands, or else begins that epoch of the data."""
        if goes_on:
            self.pass_number, self.steps_in_pass, self.pass_has_batches = epoch, 0, False
        else:
            # One rank's state serves all, so it cannot hold what a source of each rank's own carries.
            shared = self._ranks is None or self._ranks.world_size == 1 or not self._setup.traits.sharded
            carried = tuple(getattr(reader, "carried", None) for reader in self._setup.readers) if shared else ()
            self._go_to(replace(self._later(Checkpoint.start_of(epoch)), carried=carried if any(carried) else ()))

    def _later(self, start: Checkpoint) -> Checkpoint:
        """A checkpoint for the next pass, from which a mix's schedule goes on with the steps that were taken so far."""
        return replace(start, earlier=self.turns.earlier(start, in_step=self._in_step))

    def _go_to(self, start: Checkpoint) -> None:
        """Ends the pass, and makes the next one begin at a checkpoint."""
        self._stop()
        self.ticket += 1
        self.peers.part()
        if self.turns.ranks:
            self.totals.leave_epoch(list(self.turns.steps().values()), finished=self._has_ended)
        self.status, self.turns = PipelineStatus.IDLE, Turns(start)
        self._known_identity = self._named_again_at = None
        self._unbegun = {}
        self.pass_number, self.steps_in_pass, self.pass_has_batches = start.epoch, start.taken, False

    def checkpoint(self, before_last: bool = False) -> Checkpoint:
        """Where this rank stands, by what the caller has received."""
        before_last, start = before_last and self.pass_has_batches, self.turns.start
        own = self.turns.checkpoint(in_step=self._in_step, before_last=before_last)
        if own and start.has_other_weights(self.config.data):
            own = replace(own, changed=True)
        own, taken = own or start, max(0, self.steps_in_pass - (before_last and self.turns.taken > 0))
        turns = own.turns if own.ahead else self._counted_in
        taken, skip = (each * turns // self._counted_in for each in (taken, self.to_skip))
        return replace(own, epoch=self.pass_number, taken=taken, skip=skip, turns=turns)

    def with_totals(self, own: Checkpoint, *, before_last: bool = False, ask: bool = False) -> Checkpoint:
        """The checkpoint with what a mix's sources have given. With `ask`, other ranks' totals are fetched."""
        known = {}
        if ask and self.peers.boards:
            known = self.totals.of_others(self.peers.boards[0], own if self.peers.syncs else None)
        turn = self.turns.last if before_last and self.pass_has_batches else None
        return replace(own, given=self.totals.of_all(self._ranks, known, without_last_of=turn))

    def stats(self) -> Stats:
        return replace(self.counters.stats(), by_source=self.totals.by_source(self.config.ranks))

    def state_dict(self, before_last: bool) -> dict[str, Any]:
        """The place of all ranks, as far as it is known here, as a state. It may wait for the other ranks."""
        if self._setup.traits.live:
            raise StateError("a live source cannot be repeated, so its loader has no state")
        joint = joint_checkpoint(self.checkpoint(before_last), self._setup, self.peers, self._unbegun)
        self._unbegun = dict(joint.unbegun)
        return state.dump(self.with_totals(joint, before_last=before_last, ask=True), self._identity)

    def load_state_dict(self, given: Any, *, strict: bool) -> list[str]:
        """Makes a state's checkpoint the start of the next pass. Returns what differed, and what that cost."""
        if self._setup.traits.live:
            raise StateError("a live source cannot be repeated, so its loader takes no state")
        start, report = loaded_checkpoint(given, self._setup, strict=strict)
        self._go_to(start)
        self.peers.part(boards=True)
        self._has_ended, self.to_skip, self._counted_in = False, start.skip, start.turns
        self.totals, self._ranks = Totals(self.config.data, start.given), None
        return report

    def length(self) -> int | None:
        """The batches of the whole running pass on this rank, or else of the next, if known without reading rows."""
        if self.config.steps is not None:
            return self.config.steps * self.config.ranks.team().turns
        return self._lengths.of(self._running_or_next().epoch, self.config.ranks.team(), running=self._is_running)

    @property
    def _is_running(self) -> bool:
        return self.status is PipelineStatus.RUNNING

    def _running_or_next(self) -> Checkpoint:
        """The start of the running pass, or else of the next."""
        if self.pass_has_batches and not self._is_running and not self._begins_again:
            return self._later(Checkpoint.start_of(self.pass_number + 1))
        return replace(self.turns.start, epoch=self.pass_number)

    def count_batches(self, *, exact: bool) -> int:
        """See `Loader.count_batches`."""
        ranks = self.config.ranks.team()
        if self.config.steps is not None:
            return self.config.steps * ranks.turns
        return self._lengths.planned(self._running_or_next(), ranks, running=self._is_running, exact=exact)

    def progress(self) -> float:
        """See `Loader.progress`."""
        if self._has_ended:
            return 1.0
        if self.config.steps is not None:
            return min(1.0, self.steps_in_pass / self.config.steps / self._counted_in)
        start, ranks, places = (
            self.turns.start,
            self.config.ranks.team(),
            [each.delivered for each in self.turns.queues],
        )
        place, step = max(filter(None, places), key=itemgetter(1), default=(None, start.step))
        if not step:
            return 0.0
        if length := self._lengths.known(start, ranks, running=self._is_running):
            return min(1.0, (sum(self.turns.steps().values()) if place else step * ranks.turns) / length)
        if (share := self._progress.at(self._setup, start, place, step)) is not None:
            return share
        return min(1.0, step / self._steps_of_last_pass) if self._steps_of_last_pass else 0.0

    def _stop(self) -> None:
        """Tells the pipeline to end, without waiting for that."""
        if self.thread and self.status in (PipelineStatus.RUNNING, PipelineStatus.DRAINED):
            self.status = PipelineStatus.STOPPED
            self.thread.stop()
        for queue in self.turns.queues:
            queue.ready.clear()

    def release(self) -> None:
        """Tells everything to end, and never waits for a thread of the loader. A finalizer may call it."""
        if self.pid == os.getpid():
            self._stop()
            for setup in (self._setup, *self._further_setups):
                setup.close()

    def close(self) -> None:
        """Ends everything, and waits for the threads."""
        self.counters.end_pass()
        self._stop()
        if self.thread:
            self.thread.join()
        self.release()
