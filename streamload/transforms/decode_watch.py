"""Notices mistakes in a `decode` that no single row shows."""

import warnings
from collections.abc import Iterable

from streamload.data.block import Key

_ROWS_BEFORE_A_WARNING = 1024


class DecodeWatch:
    """What one pass has seen. It warns when the pass ends, or sooner once it has seen many rows.

    Args:
        unseen: The fields that decoders look at, and that no row has had. All passes share it, so it warns once.
    """

    def __init__(self, unseen: set[str]) -> None:
        self._unseen, self._present = unseen, dict[Key, None]()
        self._rows = self._failed = 0
        self._first_failure, self._reported = "", False

    def saw_fields(self, fields: Iterable[Key]) -> None:
        if self._unseen:
            self._present.update(dict.fromkeys(fields))

    def decoded(self, rows: int, failures: list[str]) -> None:
        self._rows, self._failed = self._rows + rows, self._failed + len(failures)
        self._first_failure = self._first_failure or "".join(failures[:1])
        if self._rows >= _ROWS_BEFORE_A_WARNING > self._rows - rows:
            self.warn()

    def all_skipped(self) -> str | None:
        """A message if no row could be decoded. Whoever gets one reports it, so no warning follows."""
        if not self._failed or self._failed < self._rows:
            return None
        self._reported = True
        return f"decode has skipped every sample so far. The first: {self._first_failure}"

    def warn(self) -> None:
        if not self._reported and (message := self.all_skipped()):
            warnings.warn(message, stacklevel=1)
        if self._unseen and self._rows > self._failed:
            names = " or ".join(map(repr, sorted(self._unseen)))
            self._unseen.clear()
            warnings.warn(
                f"decode looks for the field {names}, which no sample has had so far, and cuts nothing by it; "
                f"the samples have {', '.join(map(repr, self._present))}",
                stacklevel=1,
            )
