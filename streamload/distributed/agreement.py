"""Lets the ranks of one pass compare what must be equal, without any waiting for another.

The first rank to reach a topic leaves its value in the store. Each later one judges its own against that, and leaves a
verdict if they differ. Until all have been there, the earlier ranks look for a verdict between their batches.
"""

import json
import time
import warnings
from contextlib import suppress
from typing import Any

from streamload.concurrency.context import Judge
from streamload.distributed.link import Link
from streamload.errors import RankError

# One number in the store counts three things for a topic, so that one call reads or changes them all.
_ARRIVED, _LEFT, _DISSENTED = 1, 1 << 20, 1 << 40
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


class Agreement:
    """The comparisons of one pass. A store that is gone is no error here: nothing is compared then.

    Args:
        key: Names the pass, the same on all ranks.
    """

    def __init__(self, link: Link, key: str) -> None:
        self._link, self._key = link, key
        self._compared: set[str] = set()
        self.unsettled: list[str] = []
        """The keys of the topics that some rank has yet to reach."""
        self._next_look, self._pause = 0.0, _SHORTEST_PAUSE

    def compare(self, topic: str, value: Any, judge: Judge) -> Any:
        """Raises or warns as `judge` says, on any thread. Returns the first rank's value. A topic counts once."""
        key, link, value = f"{self._key}/{topic}", self._link, json.loads(json.dumps(value))
        if key in self._compared:
            return value
        self._compared.add(key)
        try:
            first_rank, first = json.loads(link.call("compare_set", key, "", json.dumps([link.rank, value])))
            if verdict := None if first == value else judge(first, value):
                verdict = type(verdict)(f"ranks {first_rank} and {link.rank} {verdict}")
                link.call("set", f"{key}/verdict", json.dumps([isinstance(verdict, RankError), str(verdict)]))
            counts = link.call("add", f"{key}/counts", _ARRIVED + _DISSENTED * bool(verdict))
        except RankError:
            return value
        if verdict or (counts % _LEFT >= link.world_size and counts < _DISSENTED):
            self._leave(key)
        else:
            self.unsettled.append(key)
        _deliver(verdict)
        return first

    def look(self, *, now: bool = False) -> None:
        """Raises or warns if a later rank has left a verdict. Unless `now`, it asks the store only now and then."""
        if not now and time.monotonic() < self._next_look:
            return
        self._next_look, self._pause = time.monotonic() + self._pause, min(_LONGEST_PAUSE, self._pause * 1.5)
        for key in list(self.unsettled):
            verdict: Exception | None = None
            with suppress(RankError):
                counts = self._link.call("add", f"{key}/counts", 0)
                if counts >= _DISSENTED:
                    fatal, message = json.loads(self._link.call("get", f"{key}/verdict"))
                    verdict = (RankError if fatal else UserWarning)(message)
                elif counts % _LEFT < self._link.world_size:
                    continue
            self.unsettled.remove(key)
            self._leave(key)
            _deliver(verdict)

    def close(self) -> None:
        """Stops looking for verdicts."""
        while self.unsettled:
            self._leave(self.unsettled.pop())

    def _leave(self, key: str) -> None:
        """The last rank to leave a topic deletes its keys."""
        with suppress(RankError):
            if self._link.call("add", f"{key}/counts", _LEFT) % _DISSENTED // _LEFT == self._link.world_size:
                for each in (key, f"{key}/counts", f"{key}/verdict"):
                    self._link.call("delete_key", each)


def _deliver(verdict: Exception | None) -> None:
    if isinstance(verdict, Warning):
        warnings.warn(verdict, stacklevel=1)
    elif verdict:
        raise verdict
