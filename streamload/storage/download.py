"""Gets the bytes of one version of one remote object, on the loop."""

import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from aiohttp import ClientResponse

from streamload.errors import StorageError
from streamload.storage.body import fits, pieces_of, receive_into
from streamload.storage.client import Client, Target
from streamload.storage.file import Entry
from streamload.storage.retry import TransientError
from streamload.storage.services.service import plain_etag
from streamload.storage.spool import Spool, Spools
from streamload.storage.tasks import StorageTasks

_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d+)-\d+|\*)/(\d+|\*)")
_DATED = "modified "
# Enough for a format's magic number.
_HEAD_BYTES = 64
# A larger object from a server without ranges waits for its first read: opening may only be for its size.
_SPOOLED_AT_ONCE = 32 << 20


def _status(response: ClientResponse) -> int:
    # rclone's S3 server answers a range with 200.
    return 206 if response.status == 200 and "Content-Range" in response.headers else response.status


@dataclass
class _Transfer:
    """The bytes that are still to come, and where they go. It outlives attempts, so each resumes the last."""

    position: int
    stop: int | None
    write: Callable[[int, memoryview], Awaitable[None]]
    out: memoryview | None = None
    """The memory that `write` fills, if it does."""

    def advance(self, count: int) -> None:
        self.position += count

    def headers(self) -> dict[str, str]:
        if self.stop is None:
            return {"range": f"bytes={self.position}-"} if self.position else {}
        return {"range": f"bytes={self.position}-{self.stop - 1}"}


class Download:
    """Reads one remote object, and checks each reply's size and version, since servers may ignore `If-Match`."""

    def __init__(self, entry: Entry, target: Target, client: Client, tasks: StorageTasks, spools: Spools) -> None:
        self.size: int | None = None
        self.version: str | None = None
        self.head = b""
        self.has_ranges = True
        self._entry, self._target, self._client, self._tasks, self._spools = entry, target, client, tasks, spools

    async def probe(self, is_cached: Callable[[], Awaitable[bool]]) -> int:
        """Learns the size and the version, by a GET: a URL that is signed for one refuses HEAD."""

        async def receive(response: ClientResponse) -> bool:
            offset = self._check(response)
            if _status(response) == 206 and self.size is not None:
                self.head = b"" if offset else await response.read()
                return True
            if self.size == 0:
                return True
            self.has_ranges = False
            if (self.size or 0) > _SPOOLED_AT_ONCE or await is_cached():
                return True
            if _status(response) == 200:
                with self._spools.use(self, self._target.name) as spool:
                    spool.complete = await self._receive(self._transfer_to(spool), response)
            return False

        if not await self._client.exchange(self._target, receive, lambda: {"range": f"bytes=0-{_HEAD_BYTES - 1}"}):
            with self._spools.use(self, self._target.name) as spool:
                await self._complete(spool)
        assert self.size is not None
        return self.size

    async def read_into(self, start: int, out: memoryview) -> None:
        async def write(position: int, data: memoryview) -> None:
            out[position - start : position - start + len(data)] = data

        if self.has_ranges:
            await self._run(_Transfer(start, start + len(out), write, out))
            return
        with self._spools.use(self, self._target.name) as spool:
            await self._complete(spool)
            await self._tasks.in_thread(spool.read_into, start, out)

    def _transfer_to(self, spool: Spool) -> _Transfer:
        return _Transfer(spool.size, self.size, partial(self._tasks.in_thread, spool.write))

    async def _complete(self, spool: Spool) -> None:
        """Downloads what the spool still lacks of the whole object."""
        async with spool.filling:
            if not spool.complete:
                await self._run(self._transfer_to(spool))
                spool.complete = True

    async def _run(self, transfer: _Transfer) -> None:
        """Sends requests until the transfer is complete."""
        receive, done = partial(self._receive, transfer), False
        while not done and transfer.position != transfer.stop:
            done = await self._client.exchange(self._target, receive, transfer.headers, lambda: transfer.position)

    async def _receive(self, transfer: _Transfer, response: ClientResponse) -> bool:
        """Writes one reply's body. It returns False where the server chose to send less than was asked for."""
        offset, before = self._check(response), transfer.position
        if response.status == 416:
            if transfer.stop is None and self.size in (None, transfer.position):
                self.size = transfer.position
                return True
            raise self._changed()
        if offset > transfer.position:
            raise TransientError("the server sent another range than was asked for")
        if _status(response) == 200 and transfer.stop not in (None, self.size):
            self.has_ranges = False
        if transfer.out and transfer.stop and offset == transfer.position:
            rest = transfer.out[transfer.position - transfer.stop :]
            if fits(response, rest):
                await receive_into(response, rest, transfer.advance)
                return True
        async with aclosing(pieces_of(response)) as pieces:
            async for data in pieces:
                stop = None if transfer.stop is None else transfer.stop - offset
                if wanted := memoryview(data)[transfer.position - offset : stop]:
                    await transfer.write(transfer.position, wanted)
                    transfer.advance(len(wanted))
                offset += len(data)
                if transfer.position == transfer.stop:
                    return True
        if transfer.stop is None and _status(response) == 200 and offset == transfer.position:
            self.size = offset
            return True
        if _status(response) == 206 and transfer.position > before:
            return False
        raise TransientError("the reply ended early")

    def _check(self, response: ClientResponse) -> int:
        """Raises if a reply shows that the object has changed, and gives the offset at which its body starts."""
        headers, offset, size = response.headers, 0, response.content_length
        self._entry.check_encoding(headers.get("Content-Encoding") if response.status != 416 else None)
        if _status(response) != 200:
            match = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", "").strip())
            if _status(response) == 206 and not (match and match[1]):
                raise TransientError("the server sent a range without saying which")
            offset = int(match[1]) if match and match[1] else 0
            size = int(match[2]) if match and match[2] != "*" else None
        if response.status == 416:
            # Only an empty object has no first byte.
            if self.size is None and response.request_info.headers["range"].startswith("bytes=0-"):
                size = 0
            version = None
        else:
            etag = self._target.version or plain_etag(headers.get("ETag"))
            date = _DATED + headers["Last-Modified"] if "Last-Modified" in headers else None
            version = (etag or date) if self.version is None else date if self.version.startswith(_DATED) else etag
        if len({size, self.size} - {None}) > 1 or len({version, self.version} - {None}) > 1:
            raise self._changed()
        self.size = self.size if size is None else size
        self.version = self.version or version
        return offset

    def _changed(self) -> StorageError:
        return StorageError(f"{self._target.name} changed while it was being read")
