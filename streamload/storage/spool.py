"""Copies of objects whose server sends them only whole."""

import asyncio
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedRandom

from streamload.errors import StorageError

# The newest `_FEWEST_FILES` are kept however large they are, so as to cover the shards that are read side by side.
_FEWEST_FILES, _MOST_FILES = 32, 128
_MOST_BYTES = 8 << 30


class Spool:
    """An unnamed temporary file that is written once, in order. `write` and `read_into` block."""

    def __init__(self, name: str) -> None:
        self.size, self.users, self.complete = 0, 0, False
        self.filling = asyncio.Lock()
        self._name = name
        self._file: BufferedRandom | None = None
        self._closed = False
        self._lock = threading.Lock()

    @contextmanager
    def _at(self, offset: int) -> Iterator[BufferedRandom]:
        with self._lock:
            if self._closed:
                raise StorageError(f"cannot read {self._name}: the pass has ended")
            try:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                self._file.seek(offset)
                yield self._file
            except OSError as error:
                raise StorageError(
                    f"cannot read {self._name}: its server has no ranges, and a temporary copy failed: {error.strerror}"
                ) from None

    def write(self, offset: int, data: memoryview) -> None:
        with self._at(offset) as file:
            file.write(data)
            file.flush()
            self.size = max(self.size, offset + len(data))

    def read_into(self, offset: int, out: memoryview) -> None:
        with self._at(offset) as file:
            file.readinto(out)

    def close(self) -> None:
        with self._lock, suppress(OSError):
            self._closed = True
            if self._file:
                self._file.close()


class Spools:
    """The spools of one pass. The least recently used go first, to be downloaded again if they are needed again."""

    def __init__(self) -> None:
        self._spools: OrderedDict[object, Spool] = OrderedDict()

    @contextmanager
    def use(self, owner: object, name: str) -> Iterator[Spool]:
        """Lends the owner's spool, which is made if there is none, and is not evicted meanwhile."""
        if owner not in self._spools:
            self._trim()
            self._spools[owner] = Spool(name)
        self._spools.move_to_end(owner)
        spool = self._spools[owner]
        spool.users += 1
        try:
            yield spool
        finally:
            spool.users -= 1

    def _trim(self) -> None:
        size = sum(spool.size for spool in self._spools.values())
        for owner, spool in list(self._spools.items())[:-_FEWEST_FILES]:
            if not spool.users and (len(self._spools) >= _MOST_FILES or size > _MOST_BYTES):
                size -= spool.size
                self._spools.pop(owner).close()

    def close(self) -> None:
        while self._spools:
            self._spools.popitem()[1].close()
