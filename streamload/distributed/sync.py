"""Tells other ranks how far this one has planned, through torch.distributed's store. No collective is used.

Each rank posts a numbered record for each pool, and keeps one key up to date with its `Progress`. However many ranks
there are, reading all of either takes a few calls.
"""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import torch.distributed as dist

from streamload.distributed.link import Link
from streamload.distributed.ranks import RankInfo
from streamload.errors import RankError

_KEPT_STEPS, _KEPT_RECORDS = 4096, 8
"""A record is deleted once it is older than both of these."""
_LISTED_STEPS = 64
"""A record lists the first steps of so many records up to itself, so that a reader can jump to the one it needs."""
_MOST_CLOSED = 16
"""Of more closed channels than this, the oldest is given up: it was one that some rank never joined."""
_LINGER_SECONDS = 20
_closed: "weakref.WeakKeyDictionary[Link, dict[str, _Leftovers]]" = weakref.WeakKeyDictionary()
_lingering: "deque[RankSync]" = deque(maxlen=4)
_tidying = threading.Lock()


class Progress(NamedTuple):
    """What a rank has posted so far."""

    records: int = 0
    planned_step: int = 0
    """It has batches up to this step."""
    finished: bool = False
    """It will plan no more."""
    total: int = -1
    """The step at which its own batches end, once it has asked for the others' or has been asked."""

    @property
    def steps(self) -> int:
        return max(self.planned_step, self.total)

    def reaches(self, step: int) -> bool:
        """Whether one of its records holds after so many steps."""
        return self.finished or (self.records > 0 and self.planned_step >= step)


class _Leftovers(NamedTuple):
    """This rank's keys in a channel that it has closed, which other ranks may still read."""

    keys: list[str]
    announced: bool = False


def pauses() -> Iterator[float]:
    """The seconds to sleep between one look at the store and the next."""
    pause = 0.001
    while True:
        yield pause
        pause = min(0.05, pause * 1.5)


class RankSync:
    """This rank's messages to and from the others, from one checkpoint on. Its methods block briefly, on any thread.

    Args:
        channel: Names the loader and the checkpoint, the same on all ranks.
    """

    def __init__(self, ranks: RankInfo, link: Link, channel: str) -> None:
        self.ranks, self.channel, self._link, self._call = ranks, channel, link, link.call
        self.holds_up_caller = False
        """The caller has taken every batch that can be planned without word from the others."""
        self._own = Progress()
        self._posted: deque[tuple[int, int, int]] = deque()
        """The number, the first step and the planned step of each record that is still in the store."""
        self._present: set[int] = set()
        """The ranks that are known to have posted."""
        self._is_closed, self._posting = False, threading.Lock()

    def post(self, record: bytes, step: int, planned_step: int, keep_from: int | None = None) -> None:
        """Posts the record that holds for the steps from `step` to `planned_step`. The first only marks the start.

        Records that end before `keep_from` may be deleted.
        """
        keep_from = step - _KEPT_STEPS if keep_from is None else keep_from
        own, number = f"{self.channel}/{self.ranks.rank}", self._own.records
        self._own = self._own._replace(records=number + 1, planned_step=planned_step, finished=False)
        # A rank that needs no word from the others goes on without the store.
        with self._posting, suppress(RankError):
            if self._is_closed:
                return
            if not number:
                _tidy(self._link, self.channel)
            self._posted.append((number, step, planned_step))
            steps = b" ".join(b"%d" % first for _, first, _ in islice(reversed(self._posted), _LISTED_STEPS))
            self._call("multi_set", [f"{own}/{number}", own], [steps + b"\n" + record, b"%d %d %d %d" % self._own])
            if not number:
                self._call("append", f"{self.channel}/present", f"{self.ranks.rank} ")
            while len(self._posted) > _KEPT_RECORDS and self._posted[0][2] < keep_from:
                self._call("delete_key", f"{own}/{self._posted.popleft()[0]}")

    def finish(self) -> None:
        """Tells the others that this rank has planned all its batches."""
        self._tell(self._own._replace(finished=True))

    def tell_total(self, step: int, *, asks: bool) -> None:
        """Tells the others at which step this rank's own batches end. With `asks`, they are to do the same."""
        self._tell(self._own._replace(total=step))
        with suppress(RankError):
            self._call("add", f"{self.channel}/asked", int(asks))

    def withdraw(self) -> None:
        """Closes, and takes back the progress. A rank that is early for the next pass would take it for that one's."""
        self.close()
        with suppress(RankError):
            self._call("set", f"{self.channel}/{self.ranks.rank}", b"%d %d %d %d" % Progress())

    def _tell(self, progress: Progress) -> None:
        with self._posting, suppress(RankError):
            self._own = progress
            if not self._is_closed:
                self._call("set", f"{self.channel}/{self.ranks.rank}", b"%d %d %d %d" % progress)

    @property
    def has_told_total(self) -> bool:
        return self._own.finished or self._own.total >= 0

    def is_asked(self) -> bool:
        with suppress(RankError):
            return bool(self._call("add", f"{self.channel}/asked", 0))
        return False

    def progress(self) -> list[Progress]:
        """The progress of every rank."""
        roll = f"{self.channel}/present"
        if len(self._present) < self.ranks.world_size and (self._present or self._call("check", [roll])):
            self._present = set(map(int, self._call("get", roll).split()))
        present, found = sorted(self._present), [Progress()] * self.ranks.world_size
        values = self._call("multi_get", [f"{self.channel}/{rank}" for rank in present]) if present else ()
        for rank, value in zip(present, values, strict=True):
            records, planned_step, finished, total = map(int, value.split())
            found[rank] = Progress(records, planned_step, bool(finished), total)
        return found

    def behind(self, steps: Mapping[int, int], timeout: float) -> list[int]:
        """Waits for these ranks to post up to these steps. It returns those that have not done so in time."""
        deadline, behind = time.monotonic() + timeout, list(steps)
        for pause in pauses():
            posted = self.progress()
            behind = [rank for rank in behind if not posted[rank].reaches(steps[rank])]
            if not behind or time.monotonic() >= deadline:
                break
            time.sleep(pause)
        return behind

    def records_at(self, wanted: Mapping[int, int]) -> dict[int, bytes]:
        """Each rank's record that holds after so many steps, or else its latest, if it has posted any."""
        posted = self.progress()
        found, numbers = {}, {rank: posted[rank].records - 1 for rank in wanted if posted[rank].records}
        while numbers:
            keys = [f"{self.channel}/{rank}/{number}" for rank, number in numbers.items()]
            if not self._call("check", keys):
                raise RankError("a rank is thousands of steps ahead of this one, so their states cannot be joined")
            for rank, value in zip(list(numbers), self._call("multi_get", keys), strict=True):
                steps, _, record = bytes(value).partition(b"\n")
                if too_late := min(numbers[rank], sum(int(first) >= wanted[rank] for first in steps.split())):
                    numbers[rank] -= too_late
                else:
                    found[rank] = record
                    del numbers[rank]
        return found

    def leave(self) -> None:
        """Tells the others that this rank knows where the epoch ends, and so needs the store no longer."""
        with suppress(RankError):
            self._call("add", f"{self.channel}/left", 1)
        if (
            self.ranks.group
            and dist.is_initialized()
            and dist.get_rank() == 0
            and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        ):
            _lingering.append(self)

    def linger(self, deadline: float) -> None:
        """Waits until all ranks have left. The process that holds the store does so before it exits."""
        with suppress(RankError):
            while (
                time.monotonic() < deadline and 0 < self._call("add", f"{self.channel}/left", 0) < self.ranks.world_size
            ):
                time.sleep(0.02)

    def close(self) -> None:
        """Posts no more. A later pass deletes this rank's keys, once all ranks have closed the channel."""
        with self._posting, _tidying:
            own, self._is_closed = f"{self.channel}/{self.ranks.rank}", True
            keys = [own, *(f"{own}/{number}" for number, _, _ in self._posted)]
            closed = _closed.setdefault(self._link, {})  # Other virtual ranks' keys may be there.
            closed[self.channel] = _Leftovers(keys + (closed[self.channel].keys if self.channel in closed else []))


def _tidy(link: Link, opened: str) -> None:
    """Deletes this rank's keys in the channels that all ranks have closed. The last rank deletes the common ones."""
    with _tidying:
        closed = _closed.setdefault(link, {})
        # A rank that has looked at a batch by itself comes to the same channel again with the others.
        if opened in closed and closed.pop(opened).announced:
            link.call("add", f"{opened}/closed", -1)
        while len(closed) > _MOST_CLOSED:
            del closed[next(iter(closed))]
        for channel, (keys, announced) in list(closed.items()):
            closed[channel] = _Leftovers(keys, announced=True)
            if link.call("add", f"{channel}/closed", int(not announced)) >= link.world_size:
                del closed[channel]
                if link.call("add", f"{channel}/tidied", 1) == link.world_size:
                    keys = [*keys, *(f"{channel}/{name}" for name in ("present", "asked", "left", "closed", "tidied"))]
                for key in keys:
                    link.call("delete_key", key)


def silence(ranks: list[int], step: int, timeout: float) -> RankError:
    """The error for ranks that were waited for in vain."""
    return RankError(
        f"rank {', '.join(map(str, ranks[:8]))} did not reach step {step} within {timeout:g} s: "
        "it is dead or stuck, or is not running the same loader and epoch. One that a rank runs alone needs Ranks(0, 1)"
    )


@atexit.register
def _linger() -> None:
    deadline = time.monotonic() + _LINGER_SECONDS
    for sync in _lingering:
        sync.linger(deadline)
