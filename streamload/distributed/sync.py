"""Tells other ranks how far this one has planned, through torch.distributed's store. No collective is used.

Every call returns at once: a blocking one would stall the store's other users, and could not be cancelled.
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

from streamload.checkpoint.state import dump_position, load_position
from streamload.distributed.ranks import Team
from streamload.epoch.position import Position
from streamload.errors import RankError

_KEPT_STEPS, _KEPT_RECORDS = 4096, 64
_LINGER_SECONDS = 20
_loaders: Counter[str] = Counter()
_awaited: dict[str, "Exchange"] = {}


def loader_key(identity: object) -> str:
    """The same on all ranks, and different for two loaders of one rank, if all use their loaders in one order."""
    digest = hashlib.blake2b(repr(identity).encode(), digest_size=8).hexdigest()
    _loaders[digest] += 1
    return f"streamload/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{digest}/{_loaders[digest]}"


class Progress(NamedTuple):
    records: int = 0
    planned: int = 0
    finished: bool = False


def pauses() -> Iterator[float]:
    pause = 0.001
    while True:
        yield pause
        pause = min(0.05, pause * 1.5)


class Exchange:
    """The records of one run of steps. Its methods block briefly, and any thread may call them."""

    def __init__(self, team: Team, key: str, start: str) -> None:
        self.team, self._loader, self._prefix = team, key, f"{key}/{start}"
        self._shared = dist.distributed_c10d._get_process_group_store(team.group)
        self._client: Any = None
        self._lock = threading.Lock()
        self._own = Progress()
        self.left = False
        self._posted: deque[tuple[int, int]] = deque()

    def _call(self, method: str, *args: Any) -> Any:
        with self._lock:
            try:
                if self._client is None:  # A clone is not held up by others' waits, but older torch has none.
                    self._client = self._shared.clone() if hasattr(self._shared, "clone") else self._shared
                return getattr(self._client, method)(*args)
            except RuntimeError as error:
                raise RankError("the process group's store is gone, so the rank that held it has ended") from error

    def post(self, position: Position) -> None:
        own, number = f"{self._prefix}/{self.team.rank}", self._own.records
        self._own = Progress(number + 1, position.planned if number else position.step)
        # A rank that needs no word from the others goes on without the store.
        with suppress(RankError):
            self._call("multi_set", [f"{own}/{number}", own], [dump_position(position), self._head()])
            self._posted.append((number, position.planned))
            while len(self._posted) > _KEPT_RECORDS and self._posted[0][1] < position.step - _KEPT_STEPS:
                self._call("delete_key", f"{own}/{self._posted.popleft()[0]}")

    def finish(self) -> None:
        self._own = self._own._replace(finished=True)
        with suppress(RankError):
            self._call("set", f"{self._prefix}/{self.team.rank}", self._head())

    def _head(self) -> bytes:
        return " ".join(str(int(number)) for number in self._own).encode()

    def progress(self) -> list[Progress]:
        keys = [f"{self._prefix}/{rank}" for rank in range(self.team.world)]
        present = keys if self._call("check", keys) else [key for key in keys if self._call("check", [key])]
        heads = dict(zip(present, self._call("multi_get", present) if present else (), strict=True))
        numbers = [list(map(int, heads.get(key, b"0 0 0").split())) for key in keys]
        return [Progress(records, planned, bool(finished)) for records, planned, finished in numbers]

    def positions(self, step: int, timeout: float) -> dict[int, Position]:
        """The other ranks' positions after so many steps. Waits for ranks that have not planned so far."""
        found: dict[int, Position] = {}
        deadline, others = time.monotonic() + timeout, set(range(self.team.world)) - {self.team.rank}
        for pause in pauses():
            heads = self.progress()
            for rank in others - found.keys():
                if heads[rank].finished or heads[rank].planned >= step:
                    found[rank] = self._record(rank, heads[rank].records, step)
            if len(found) == len(others):
                break
            if time.monotonic() > deadline:
                raise self.silent(sorted(others - found.keys()), step, timeout)
            time.sleep(pause)
        return found

    def _record(self, rank: int, records: int, step: int) -> Position:
        for number in reversed(range(records)):
            key = f"{self._prefix}/{rank}/{number}"
            if not self._call("check", [key]):
                break
            position = load_position(self._call("get", key))
            if position.step < step or not number:
                return position
        raise RankError(f"rank {rank} is thousands of steps ahead of this one, so their states cannot be joined")

    def silent(self, ranks: list[int], step: int, timeout: float) -> RankError:
        return RankError(
            f"rank {', '.join(map(str, ranks[:8]))} did not reach step {step} within {timeout:g} s: "
            "it is dead or stuck, or is not running the same loader and epoch"
        )

    def leave(self) -> None:
        """This rank knows where the epoch ends. The one that holds the store waits for that at exit."""
        self.left = True
        with suppress(RankError):
            self._call("set", f"{self._prefix}/{self.team.rank}/left", b"")
        if dist.is_initialized() and dist.get_rank() == 0 and not os.environ.get("TORCHELASTIC_USE_AGENT_STORE"):
            _awaited[self._loader] = self

    def linger(self, deadline: float) -> None:
        keys = [f"{self._prefix}/{rank}/left" for rank in range(self.team.world)]
        with suppress(RankError):
            while not self._call("check", keys) and time.monotonic() < deadline:
                time.sleep(0.02)


@atexit.register
def _linger() -> None:
    deadline = time.monotonic() + _LINGER_SECONDS
    for exchange in _awaited.values():
        exchange.linger(deadline)
