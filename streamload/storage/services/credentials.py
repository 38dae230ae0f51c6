"""Credentials that stay fresh through a run of weeks."""

import importlib
import math
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from streamload.errors import StorageError
from streamload.stats import log
from streamload.storage.retry import TransientError

T = TypeVar("T")

# Well within the margin, of minutes, by which the clouds' libraries renew ahead of expiry.
_ASK_EVERY_SECONDS = 30.0


def require(module: str, extra: str) -> None:
    """Raises an ImportError that names the extra to install, unless the module can be imported."""
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"finding credentials and settings needs {module}: pip install 'streamload[{extra}]'"
        ) from error


class Credentials(Generic[T]):
    """A fixed value, or one that is asked for again now and then.

    `source` looks for credentials, and gives a function for their current value, or None if there are none. It is
    called again after a refusal, so that a login in another terminal is picked up. Both may block.
    """

    def __init__(self, value: T | None = None, source: Callable[[], Callable[[], T | None] | None] | None = None):
        self.value, self._source = value, source
        self._current: Callable[[], T | None] | None = None
        self._due_at = math.inf if source is None else -math.inf
        self._lock = threading.Lock()

    @classmethod
    def of_token(cls, token: str | Callable[[], str] | None) -> "Credentials[str]":
        return Credentials(source=lambda: token) if callable(token) else Credentials(token)

    @property
    def due(self) -> bool:
        """Whether `renew` should be called before the next request."""
        return time.monotonic() >= self._due_at

    def expire(self) -> bool:
        """Makes the next request look for credentials anew. It returns False if they are fixed."""
        if self._source is None:
            return False
        self._current, self._due_at = None, -math.inf
        return True

    def renew(self, name: str) -> None:
        """Gets the current value, which may block. After a failure, the last one serves unless it was refused."""
        with self._lock:
            if not self.due or self._source is None:
                return
            refused = self._current is None
            try:
                current = self._current or self._source()
                self._current, self.value = current, current and current()
                self._due_at = time.monotonic() + _ASK_EVERY_SECONDS if current else math.inf
                return
            except Exception as error:
                # Its message may quote a token or a key file.
                reason = f"getting credentials failed with {type(error).__name__}"
            if self.value is None:
                raise StorageError(f"cannot read {name}: {reason}; log in, or pass credentials or anonymous=True")
            if refused:
                raise TransientError(reason)
            log.warning("reading %s: %s; going on with the last ones", name, reason)
            self._due_at = time.monotonic() + _ASK_EVERY_SECONDS
