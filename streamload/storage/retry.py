"""When a failed request is tried again, and for how long a silent server is waited for."""

import logging
import math
import random
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz

from streamload.errors import StorageError
from streamload.stats import log
from streamload.storage.options import Options

RETRIES = 30
RETRIES_BEFORE_FIRST_REPLY = 7
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_ASKED_PAUSE = 0.05, 15.0, 600.0
_FIRST_PATIENCE = 4.0
_QUIET_FAILURES, _WARN_EVERY_SECONDS = 5, 10

# Its own generator, so that faults do not move the user's.
_jitter = random.SystemRandom()


class TransientError(Exception):
    """A failure that another attempt may not meet. Its message holds no secret."""

    def __init__(self, reason: str, *, wait: float = 0.0, stalled: bool = False) -> None:
        super().__init__(reason)
        self.wait, self.stalled = wait, stalled


def asked_wait(headers: Mapping[str, str]) -> float:
    """The seconds in `Retry-After`, or in the `RateLimit` header of the Hugging Face Hub."""
    value = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(value):
            return mktime_tz(date) - time.time()
    match = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(match[1]) if match else 0.0


@dataclass
class FaultLog:
    """When the next warning about a retry is due. The requests of one client share it."""

    quiet_until: float = -math.inf


class Attempts:
    """Counts one request's consecutive failures, and decides on the wait and the timeout of its next attempt."""

    def __init__(self, name: str, options: Options, faults: FaultLog) -> None:
        self._name, self._options, self._faults = name, options, faults
        self._failures = self._stalls = 0

    def _allowed(self, has_replied: bool) -> int:
        if self._options.retries is not None:
            return self._options.retries
        # A store that never served anything is more likely misspelt than down.
        return RETRIES if has_replied else RETRIES_BEFORE_FIRST_REPLY

    @property
    def patience(self) -> float:
        """The seconds to wait for a silent server. They start low, as a silent connection is most often dead."""
        if self._failures >= self._allowed(has_replied=False):
            return self._options.timeout
        return min(self._options.timeout, _FIRST_PATIENCE * 2.0 ** min(self._stalls, 20))

    def pause_after(self, fault: TransientError, *, progressed: bool, has_replied: bool) -> float:
        """The seconds to wait before the next attempt. Raises if there is to be none."""
        self._failures = 1 if progressed else self._failures + 1
        self._stalls += fault.stalled
        if self._failures > self._allowed(has_replied or fault.wait > 0):
            attempts = "1 attempt" if self._failures == 1 else f"{self._failures} attempts"
            raise StorageError(f"cannot read {self._name}: {fault}, after {attempts}")
        backoff = min(_FIRST_PAUSE * 2.0 ** min(self._failures - 1, 20), _LONGEST_PAUSE)
        pause = min(max(fault.wait, 0), _LONGEST_ASKED_PAUSE) + backoff * _jitter.uniform(0.5, 1)
        level = logging.DEBUG
        # In an outage every request fails, and one warning speaks for all.
        if (
            self._failures > _QUIET_FAILURES or pause > _LONGEST_PAUSE
        ) and time.monotonic() >= self._faults.quiet_until:
            level, self._faults.quiet_until = logging.WARNING, time.monotonic() + _WARN_EVERY_SECONDS
        log.log(level, "reading %s: %s; trying again in %.2f s", self._name, fault, pause)
        return pause
