"""Finds out whether the GIL is what a caller waits for, and what would help."""

import sys
import time

if sys.platform == "linux":
    import resource

_SECONDS_BETWEEN_LOOKS, _NAP_SECONDS, _FEWEST_LOOKS = 0.025, 0.0005, 3
_REMEDIES = {
    "map": "give it processes=",
    "filter": "give it processes=",
    "decode(": "give decode processes=",
    "load": "give wrap processes=, or move an iterable's work into a map with processes=",
    "collate": "move the work of collate functions into a map with processes=, or use larger batches",
}


class GilWatch:
    """Samples how often another thread holds the GIL. The caller does so when it has to wait anyway."""

    def __init__(self) -> None:
        self._looks = self._held = 0
        self._next_look, self.is_suspected = 0.0, True

    def look(self) -> None:
        """A short nap makes this thread block once, and a second time if the GIL is taken when it wakes.

        Unlike the time that it takes, that does not depend on how busy the cores are. Only Linux counts it.
        """
        if sys.platform == "linux" and (now := time.perf_counter()) >= self._next_look:
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
            time.sleep(_NAP_SECONDS)
            self._held += resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before > 1
            self._looks, self._next_look = self._looks + 1, now + _SECONDS_BETWEEN_LOOKS
            self.is_suspected = self._looks < _FEWEST_LOOKS or 2 * self._held > self._looks

    @property
    def share(self) -> float | None:
        return self._held / self._looks if self._looks >= _FEWEST_LOOKS else None


def remedy(stage: str) -> str:
    """What to do about a stage that holds the GIL."""
    own = "it is the loader's own work, which larger batches, fewer columns or Arrow shards make less"
    return next((text for start, text in _REMEDIES.items() if stage.startswith(start)), own)
