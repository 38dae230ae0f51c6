"""Notices mistakes in a `decode` that no single batch shows."""

import asyncio
import warnings
from collections import defaultdict
from collections.abc import Iterable

from streamload.data.block import Key


class DecodeWatch:
    """What one pass has seen."""

    def __init__(self) -> None:
        self.rows = self._failed = 0
        self._first_failure, self._reported = "", False
        self._rates: dict[Key, set[int]] = defaultdict(set)
        self.searches: dict[str, asyncio.Task[None]] = {}
        """The searches of the source that all batches wait for, by what they look for."""

    def decoded(self, rows: int, failures: list[str]) -> None:
        self.rows, self._failed = self.rows + rows, self._failed + len(failures)
        self._first_failure = self._first_failure or "".join(failures[:1])

    def saw_rates(self, name: Key, rates: Iterable[int]) -> None:
        if len(seen := self._rates[name]) < 2:
            seen.update(rates)
            if len(seen) > 1:
                warnings.warn(
                    f"the recordings differ in sample rate, as {min(seen)} and {max(seen)} Hz, which their samples do "
                    "not show; Audio(rate=) resamples them to one",
                    stacklevel=1,
                )

    @property
    def skipped_all(self) -> bool:
        return 0 < self._failed == self.rows

    def report(self) -> str:
        """The message for `skipped_all`. Whoever gets it reports it, so no warning follows."""
        self._reported = True
        return f"decode has skipped every sample so far. The first: {self._first_failure}"

    def warn(self) -> None:
        """For the end of a pass over a short iterable, of which this rank or this mix may have had one bad file."""
        if self.skipped_all and not self._reported:
            warnings.warn(self.report(), stacklevel=1)
