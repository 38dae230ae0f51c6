"""This process's connection to the store of a process group.

Every call to the store returns at once: a blocking one would stall the store's other users, and could not be cancelled.
"""

import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import Any

import torch.distributed as dist

from streamload.distributed.ranks import RankInfo
from streamload.errors import RankError

_STARTED = time.time()
_links: "weakref.WeakKeyDictionary[Any, Link]" = weakref.WeakKeyDictionary()


class Link:
    """Makes calls to a store, from any thread. Its keys are apart from those of the job's earlier starts."""

    def __init__(self, store: Any, rank: int, world_size: int) -> None:
        self.rank, self.world_size, self.pid = rank, world_size, os.getpid()
        self._client, self._store = None, store
        self.lock = threading.RLock()  # A finalizer may make a call, on a thread that holds it.
        self._opened: Counter[str] = Counter()
        self._offered: dict[str, Callable[[], None]] = {}

    def call(self, method: str, *args: Any) -> Any:
        """Calls a method of the store. It raises `RankError` if the store is gone."""
        with self.lock:
            try:
                if self._client is None:
                    self._client, self._store = self._connect(), None
                return getattr(self._client, method)(*args)
            except RuntimeError as error:
                raise RankError("the process group's store is gone, so the rank that held it has ended") from error

    def open_channel(self, name: str) -> str:
        """The next channel of this name, or the latest again if this rank has offered it and it is not used up."""
        release = self._offered.get(latest := f"{name}/{self._opened[name]}")
        if release and self.keep_channel(latest):
            release()
        else:
            self._opened[name] += 1
        return f"{name}/{self._opened[name]}"

    def leave_channel(self, channel: str, release: Callable[[], None] | None) -> None:
        """Uses a channel up, or with `release` offers it to the next pass: ranks that made no preview come there."""
        with suppress(RankError):
            if release:
                self._offered[channel] = release
            if release or self.call("check", [f"{channel}/offers"]):
                self.call("append", f"{channel}/offers", f"{1 if release else self.world_size} ")

    def keep_channel(self, channel: str) -> bool:
        """Takes back an offer. It fails once all ranks have offered at one time, which the log tells each alike."""
        with suppress(RankError):
            if self._offered.pop(channel, None):
                self.call("append", f"{channel}/offers", "-1 ")
                return max(accumulate(map(int, self.call("get", f"{channel}/offers").split()))) < self.world_size
        return False

    def _connect(self) -> Any:
        # These calls fail at once if the store is gone, where `clone` would try to reach it for minutes.
        key = f"streamload/{self.world_size}/arrivals"
        self._store.append(key, arrival := f"{self.rank} {_STARTED} {time.time()}\n")
        arrivals = bytes(self._store.get(key)).decode().splitlines(keepends=True)
        generation = _generation(arrivals[: arrivals.index(arrival) + 1])
        # A clone is not held up by others' waits, but older torch has none.
        client = self._store.clone() if hasattr(self._store, "clone") else self._store
        return dist.PrefixStore(f"streamload/{self.world_size}/{generation}", client)  # type: ignore[attr-defined]


def _generation(arrivals: list[str]) -> int:
    """A number for the start of the job to which the last of these arrivals belongs. All its ranks find the same.

    Under torchrun the store outlives a restart, and each node counts restarts by itself. So a restart shows by a rank
    that arrives a second time. But a rank that had died before it ever arrived may have taken the old number after the
    restart, as the time of its arrival tells, and then the others must take it too.
    """
    generation, arrived = 0, dict[str, float]()
    for rank, started, now in map(str.split, arrivals):
        if rank in arrived:
            arrived = {other: when for other, when in arrived.items() if when > float(started)}
            generation += not arrived
        arrived[rank] = float(now)
    return generation


def link_to(ranks: RankInfo) -> Link:
    """The one link that this process has to the store of these ranks' group."""
    link = _links.get(ranks.group)
    if link is None or link.pid != os.getpid():
        store = dist.distributed_c10d._get_process_group_store(ranks.group)
        link = _links[ranks.group] = Link(store, ranks.group.rank(), ranks.group.size())
    return link
