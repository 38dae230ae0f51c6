"""Notices a pass over endless data that can never give a batch."""

import warnings

from streamload.engine.remainder import Remainder
from streamload.errors import StreamloadError

_FEWEST_LOST_ROWS = 10_000
"""A random filter may be unlucky with a few rows, so this many must be lost in a row."""
_ROWS_BEFORE_A_WARNING = 100_000


class Starvation:
    """Counts the rows that are lost since the last batch. `cause` says what loses them."""

    def __init__(self, cause: str) -> None:
        self._cause = cause
        self._lost = 0
        self._laps: list[int] | None = None

    def fed(self) -> None:
        """Notes a batch."""
        self._lost, self._laps = 0, None

    def lost(self, rows: int, left: Remainder) -> None:
        """Raises once a mix has gone through all its data in vain. Of an iterable, that is never known, so it warns."""
        laps = [share.next_lap for share in left.shares]
        self._lost, self._laps = self._lost + rows, self._laps or laps
        running = [source for source, share in enumerate(left.shares) if share.served]
        if self._lost >= _FEWEST_LOST_ROWS and running and all(laps[i] >= self._laps[i] + 2 for i in running):
            raise StreamloadError(f"this mix repeats its sources, but can never give a batch: {self._cause}")
        if self._lost >= _ROWS_BEFORE_A_WARNING > self._lost - rows and not all(each.size for each in left.shares):
            warnings.warn(f"the last {self._lost:,} items have given no batch: {self._cause}", stacklevel=1)
