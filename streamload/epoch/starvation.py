"""Notices a pass over endless data that can never give a batch."""

import warnings

from streamload.epoch.position import StreamCursor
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

    def lost(self, rows: int, cursor: StreamCursor) -> None:
        """Raises once a mix has gone through all its data in vain. Of an iterable, that is never known, so it warns."""
        laps = [source.next_lap for source in cursor.sources]
        self._lost, self._laps = self._lost + rows, self._laps or laps
        running = [source for source, share in enumerate(cursor.shares) if share.served]
        if self._lost >= _FEWEST_LOST_ROWS and running and all(laps[i] >= self._laps[i] + 2 for i in running):
            raise StreamloadError(f"this mix repeats its sources, but can never give a batch: {self._cause}")
        if self._lost >= _ROWS_BEFORE_A_WARNING > self._lost - rows and any(each.stripes for each in cursor.sources):
            warnings.warn(f"the last {self._lost:,} items have given no batch: {self._cause}", stacklevel=1)
