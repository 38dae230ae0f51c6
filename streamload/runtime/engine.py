"""What a loader keeps between passes: its sources, its place, and the pipeline that is running."""

import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from streamload.checkpoint import state
from streamload.checkpoint.restore import Beginning, check_restorable
from streamload.checkpoint.state import Saved
from streamload.collate.collator import Collator
from streamload.concurrency.context import Run
from streamload.concurrency.loop_bridge import CallerLoop
from streamload.dataset import Dataset
from streamload.distributed.ranks import Ranks, Team
from streamload.distributed.sync import Exchange, loader_key
from streamload.epoch.mixing import MixFeed
from streamload.epoch.planning import Planner
from streamload.epoch.stream import Feed
from streamload.errors import LoaderTimeoutError, StateError
from streamload.runtime.batch_queue import Handover
from streamload.runtime.loop_thread import LoopThread
from streamload.runtime.pipeline import Pipeline
from streamload.samplers.sampler import Sampler
from streamload.stats import Tally
from streamload.transfer.delivery import Router


@dataclass(frozen=True, kw_only=True)
class Config:
    data: Dataset
    sampler: Sampler
    collator: Collator
    shuffle: bool
    seed: int
    pool: int
    device: torch.device | None
    dtype: torch.dtype | None
    pin_memory: bool
    workers: int
    prefetch: int | None
    ranks: Ranks
    steps: int | None
    timeout: float | None


@dataclass
class Active:
    """A started pipeline. It may have ended, and then still tells the place that the caller reached."""

    thread: LoopThread
    handover: Handover
    team: Team
    caller: CallerLoop | None
    stopped: bool = False


class Engine:
    """Used from the caller's thread alone."""

    def __init__(self, config: Config, saved: Saved) -> None:
        self.config, self.pid, self.tally = config, os.getpid(), Tally()
        self.router = Router(config.device, config.dtype, config.pin_memory)
        options: dict[str, Any] = {"seed": config.seed, "shuffle": config.shuffle}
        kind = MixFeed if config.data.stop else Feed
        self.feed = kind(config.data, config.sampler, config.collator.prepare, pool=config.pool, **options)
        self._planner = Planner(self.feed, config.sampler, config.collator, pool_bytes=config.pool, **options)
        self.epoch, self.taken = saved.epoch, saved.taken
        """The pass's number, and with `steps` how many of its batches were given."""
        self.used = False
        """A batch was given since this pass was set up, so the next pass is a new one."""
        self.passes = 0
        self._saved = saved
        self._active: Active | None = None
        self._thread: LoopThread | None = None
        self._exchange: Exchange | None = None
        self._in_step = config.ranks.uneven != "exact" or config.steps is not None
        self._joint_ends = 0
        """Passes whose end the ranks found together. It keeps apart the records of two runs of one epoch."""
        self._stop_when_collected: Callable[[], object] = lambda: None
        for supply in self.feed.supplies:
            if supply.live:
                weakref.finalize(self, supply.close)

    @cached_property
    def _identity(self) -> dict[str, Any]:
        config, branches = self.config, self.config.data.branches
        identity = {
            "seed": config.seed,
            "shuffle": config.shuffle,
            "pool": config.pool,
            "steps": "not set" if config.steps is None else "set",
            "uneven": config.ranks.uneven,
            "sampler": type(config.sampler).__name__,
            **{f"the sampler's {name}": value for name, value in config.sampler.identity().items()},
            "the mix's stop": config.data.stop or "not set",
            "the data": [type(branch.source).__name__ for branch in branches],
        }
        for index, branch in enumerate(branches):
            described = {**branch.source.identity(), "transforms": [step.identity() for step in branch.steps]}
            suffix = f" of source {index}" if len(branches) > 1 else ""
            identity.update({f"the data's {name}{suffix}": value for name, value in described.items()})
        return identity

    @cached_property
    def _key(self) -> str:
        shared = {name: value for name, value in self._identity.items() if not name.startswith("the data's")}
        return loader_key(shared)

    def begin_pass(self, caller: CallerLoop | None) -> Active:
        self.passes += 1
        if self.used:
            self._next_pass(finished=False)
        active, team = self._active, self.config.ranks.team()
        if not active or active.stopped or active.handover.ended or _token(active.caller) is not _token(caller):
            active = self._start(team, caller)
        self.tally.start_pass()
        return active

    def _start(self, team: Team, caller: CallerLoop | None) -> Active:
        saved = self.place()
        self.stop()
        check_restorable(saved, team, self._planner)
        if team.group is None or not self._in_step:
            self._exchange = None
        elif self._exchange is None or self._exchange.team != team:
            self._exchange = Exchange(team, self._key, f"{saved.epoch}-{saved.step}-{saved.world}-{self._joint_ends}")
        handover = Handover()
        pipeline = Pipeline(
            planner=self._planner,
            saved=saved,
            team=team,
            exchange=self._exchange,
            route=self.router.route(),
            handover=handover,
            prefetch=self.config.prefetch,
            endless=self.config.steps is not None,
        )
        self._thread = LoopThread(
            pipeline.run, handover.end, workers=self.config.workers, tally=self.tally, caller=caller, after=self._thread
        )
        self._stop_when_collected()
        self._stop_when_collected = weakref.finalize(self, self._thread.stop)
        self._saved, self._active = saved, Active(self._thread, handover, team, caller)
        return self._active

    def end_pass(self) -> None:
        """The caller has had every batch of the pass."""
        self.tally.end_pass()
        self._joint_ends += bool(self._exchange and self._exchange.left)
        self._next_pass(finished=True)

    def _next_pass(self, *, finished: bool) -> None:
        if self.config.steps is not None or (self.feed.once and not finished):
            self.epoch, self.taken, self.used = self.epoch + 1, 0, False
        else:
            self.go_to(Saved(self.epoch + 1, self.epoch + 1))

    def set_epoch(self, epoch: int) -> None:
        if epoch == self.epoch:
            return
        if self.feed.once or (self.config.steps is not None and epoch == self.epoch + 1 and self.taken):
            self.epoch, self.taken, self.used = epoch, 0, False
        else:
            self.go_to(Saved(epoch, epoch))

    def go_to(self, saved: Saved) -> None:
        self.stop()
        self.passes += 1
        self._saved, self._active, self._exchange = saved, None, None
        self.epoch, self.taken, self.used = saved.epoch, saved.taken, False

    def place(self, before_last: bool = False) -> Saved:
        """Where this rank stands, by what the caller has received."""
        active, saved = self._active, replace(self._saved, epoch=self.epoch, taken=self.taken)
        if not active or not active.handover.place or not (active.handover.taken or self.feed.once):
            return saved
        position, step = active.handover.place
        if before_last and self.used:
            saved = replace(saved, taken=max(0, self.taken - 1))
            if active.handover.taken == 1 or not active.handover.earlier:
                return saved
            position, step = active.handover.earlier
        return replace(
            saved,
            step=step,
            world=active.team.world,
            in_step=self._in_step,
            dealt=saved.dealt or bool(position.deals) or saved.world not in (0, active.team.world),
            ranks={active.team.rank: (step, position)},
        )

    def state_dict(self, before_last: bool) -> dict[str, Any]:
        if self.feed.live:
            raise StateError("a live source cannot be repeated, so its loader has no state")
        saved, exchange = self.place(before_last), self._exchange
        if exchange and saved.world == exchange.team.world > len(saved.ranks) and saved.step:
            others = exchange.positions(saved.step, self.config.timeout or exchange.team.timeout)
            saved = replace(saved, ranks={**{rank: (saved.step, each) for rank, each in others.items()}, **saved.ranks})
        return state.dump(saved, self._identity)

    def load_state_dict(self, given: Any) -> None:
        if self.feed.live:
            raise StateError("a live source cannot be repeated, so its loader takes no state")
        saved, team = state.load(given, self._identity), self.config.ranks.team()
        if team.world > 1 or self.config.ranks.rank is not None:  # Else the process group may be yet to come.
            check_restorable(saved, team, self._planner)
        self.go_to(saved)

    def length(self) -> int | None:
        if self.config.steps is not None:
            return self.config.steps
        team, feed = self.config.ranks.team(), self.feed
        if not all(supply.seeks for supply in feed.supplies) or not all(step.keeps_rows for step in feed.late):
            return None
        if self.config.sampler.count(0) is None or not all(step.keeps_rows for step in feed.chains[0].steps):
            return None
        return None if self.config.data.stop else self._count(team)

    def _count(self, team: Team) -> int | None:
        outcome: list[Any] = []

        async def count(run: Run) -> None:
            beginning = Beginning(self._planner, run, team, equal_epochs=True)
            if team.uneven == "exact":
                own = await beginning.fresh(epoch, team.rank, team.world)
                outcome.append(await beginning.batches(own, cheaply=False))
            else:
                outcome.append(await beginning.steps(epoch, None, cheaply=False))

        epoch = self.epoch + self.used
        thread = LoopThread(count, outcome.append, workers=self.config.workers, tally=self.tally)
        try:
            if not thread.wait(self.config.timeout):
                raise LoaderTimeoutError(f"the batches were not counted within timeout={self.config.timeout:g} s")
        finally:
            thread.stop()
        if outcome[-1] is not None:
            raise outcome[-1]
        return outcome[0]  # type: ignore[no-any-return]

    def stop(self) -> None:
        """Signals the pipeline to end."""
        if self._active:
            self._active.stopped = True
            self._active.thread.stop()
            self._active.handover.ready.clear()

    def leave_pass(self, number: int) -> None:
        """The caller has left a pass before its end."""
        if number == self.passes:
            self.tally.end_pass()
            self.stop()

    def release(self) -> None:
        """Signals all to end, and never waits for a thread of the loader."""
        if self.pid == os.getpid():
            self.stop()
            self.feed.close()

    def close(self) -> None:
        self.tally.end_pass()
        self.stop()
        if self._thread:
            self._thread.join()
        self.release()


def _token(caller: CallerLoop | None) -> object:
    return caller and caller.token
