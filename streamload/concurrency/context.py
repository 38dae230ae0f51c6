"""The threads, tasks and counts of one pass."""

import threading
from collections.abc import Hashable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from streamload.concurrency.loop_bridge import CallerLoop
from streamload.concurrency.workers import Tasks, Workers
from streamload.stats import Tally


@dataclass(kw_only=True)
class Run:
    """What the stages of one pass share. It belongs to that pass's loop."""

    workers: Workers
    io: Workers
    """For calls that wait more than they work."""
    tasks: Tasks
    tally: Tally
    stack: AsyncExitStack
    stopped: threading.Event
    caller: CallerLoop | None
    shared: dict[Hashable, Any] = field(default_factory=dict)
    extra_workers: list[Workers] = field(default_factory=list)
    rank: int = 0
    wanted: int = 1
    """How many more rows a live source must give before there can be a batch."""

    def thread(self, owner: Hashable, name: str) -> Workers:
        """One thread for all of an owner's calls."""
        if (owner, name) not in self.shared:
            self.extra_workers.append(Workers(1, name))
            self.shared[owner, name] = self.extra_workers[-1]
        return self.shared[owner, name]  # type: ignore[no-any-return]
