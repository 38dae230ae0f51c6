"""Tells other ranks how far this one has planned, through torch.distributed's store. No collective is used.

Each rank posts a numbered record for each pool, and keeps one key up to date with its `Progress`. Every call to the
store returns at once: a blocking one would stall the store's other users, and could not be cancelled.
"""

import atexit
import hashlib
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from streamload.distributed.ranks import RankInfo
from streamload.errors import RankError

_KEPT_STEPS, _KEPT_RECORDS = 4096, 64
"""A record is deleted once it is older than both of these."""
_LINGER_SECONDS = 20
_loaders: Counter[str] = Counter()
_lingering: dict[str, "RankSync"] = {}


def loader_key(identity: object) -> str:
    """A key that is the same on all ranks and differs between loaders, if all ranks use their loaders in one order."""
    digest = hashlib.blake2b(repr(identity).encode(), digest_size=8).hexdigest()
    _loaders[digest] += 1
    return f"streamload/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{digest}/{_loaders[digest]}"


class Progress(NamedTuple):
    """What a rank has posted so far."""

    records: int = 0
    planned_step: int = 0
    """It has batches up to this step."""
    finished: bool = False
    """It will plan no more."""


def pauses() -> Iterator[float]:
    """The seconds to sleep between one look at the store and the next."""
    pause = 0.001
    while True:
        yield pause
        pause = min(0.05, pause * 1.5)


class RankSync:
    """This rank's link to the others, from one checkpoint on. Its methods block briefly, on any thread.

    Args:
        key: The loader's `loader_key`.
        start: Names the checkpoint, the same on all ranks.
    """

    def __init__(self, ranks: RankInfo, key: str, start: str) -> None:
        self.ranks, self._key, self._prefix = ranks, key, f"{key}/{start}"
        self._store = dist.distributed_c10d._get_process_group_store(ranks.group)
        self._client: Any = None
        self._lock = threading.Lock()
        self._own = Progress()
        self._posted: deque[tuple[int, int]] = deque()
        """The number and the planned step of each record that is still in the store."""
        self.has_left = False

    def _call(self, method: str, *args: Any) -> Any:
        with self._lock:
            try:
                if self._client is None:  # A clone is not held up by others' waits, but older torch has none.
                    self._client = self._store.clone() if hasattr(self._store, "clone") else self._store
                return getattr(self._client, method)(*args)
            except RuntimeError as error:
                raise RankError("the process group's store is gone, so the rank that held it has ended") from error

    def post(self, record: bytes, step: int, planned_step: int) -> None:
        """Posts the record that holds for the steps from `step` to `planned_step`. The first only marks the start."""
        own, number = f"{self._prefix}/{self.ranks.rank}", self._own.records
        self._own = Progress(number + 1, planned_step if number else step)
        # A rank that needs no word from the others goes on without the store.
        with suppress(RankError):
            self._call("multi_set", [f"{own}/{number}", own], [b"%d %b" % (step, record), self._own_progress()])
            self._posted.append((number, planned_step))
            while len(self._posted) > _KEPT_RECORDS and self._posted[0][1] < step - _KEPT_STEPS:
                self._call("delete_key", f"{own}/{self._posted.popleft()[0]}")

    def finish(self) -> None:
        """Tells the others that this rank has planned all its batches."""
        self._own = self._own._replace(finished=True)
        with suppress(RankError):
            self._call("set", f"{self._prefix}/{self.ranks.rank}", self._own_progress())

    def _own_progress(self) -> bytes:
        return b"%d %d %d" % self._own

    def progress(self) -> list[Progress]:
        """The progress of every rank."""
        keys = [f"{self._prefix}/{rank}" for rank in range(self.ranks.world_size)]
        present = keys if self._call("check", keys) else [key for key in keys if self._call("check", [key])]
        values = dict(zip(present, self._call("multi_get", present) if present else (), strict=True))
        numbers = [list(map(int, values.get(key, b"0 0 0").split())) for key in keys]
        return [Progress(records, planned_step, bool(finished)) for records, planned_step, finished in numbers]

    def records_at(self, step: int, timeout: float) -> dict[int, bytes]:
        """Each other rank's record that holds after so many steps. It waits for ranks that have not planned so far."""
        found: dict[int, bytes] = {}
        deadline, others = time.monotonic() + timeout, set(range(self.ranks.world_size)) - {self.ranks.rank}
        for pause in pauses():
            progress = self.progress()
            for rank in others - found.keys():
                if progress[rank].finished or progress[rank].planned_step >= step:
                    found[rank] = self._record_at(step, rank, progress[rank].records)
            if len(found) == len(others):
                break
            if time.monotonic() > deadline:
                raise silence(sorted(others - found.keys()), step, timeout)
            time.sleep(pause)
        return found

    def _record_at(self, step: int, rank: int, records: int) -> bytes:
        for number in reversed(range(records)):
            key = f"{self._prefix}/{rank}/{number}"
            if not self._call("check", [key]):
                break
            first_step, _, record = bytes(self._call("get", key)).partition(b" ")
            if int(first_step) < step or not number:
                return record
        raise RankError(f"rank {rank} is thousands of steps ahead of this one, so their states cannot be joined")

    def leave(self) -> None:
        """Tells the others that this rank knows where the epoch ends, and so needs the store no longer."""
        self.has_left = True
        with suppress(RankError):
            self._call("set", f"{self._prefix}/{self.ranks.rank}/left", b"")
        if dist.is_initialized() and dist.get_rank() == 0 and not os.environ.get("TORCHELASTIC_USE_AGENT_STORE"):
            _lingering[self._key] = self

    def linger(self, deadline: float) -> None:
        """Waits until all ranks have left. The process that holds the store does so before it exits."""
        keys = [f"{self._prefix}/{rank}/left" for rank in range(self.ranks.world_size)]
        with suppress(RankError):
            while not self._call("check", keys) and time.monotonic() < deadline:
                time.sleep(0.02)


def silence(ranks: list[int], step: int, timeout: float) -> RankError:
    """The error for ranks that were waited for in vain."""
    return RankError(
        f"rank {', '.join(map(str, ranks[:8]))} did not reach step {step} within {timeout:g} s: "
        "it is dead or stuck, or is not running the same loader and epoch"
    )


@atexit.register
def _linger() -> None:
    deadline = time.monotonic() + _LINGER_SECONDS
    for sync in _lingering.values():
        sync.linger(deadline)
