"""The one HTTP client behind every remote store: redirects, statuses and retries.

No error of aiohttp's leaves this file, not even as a cause, because their messages hold whole URLs.
"""

import asyncio
import os
import re
import ssl
import time
import urllib.request
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache
from string import punctuation
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urljoin

import aiohttp
from yarl import URL

from streamload.errors import StorageError
from streamload.storage.http_errors import classify, is_transient, refusal
from streamload.storage.options import Options
from streamload.storage.retry import Attempts, FaultLog, TransientError
from streamload.storage.services.service import Reply, Service
from streamload.storage.stragglers import StraggledError, Stragglers
from streamload.storage.tasks import StorageTasks

T = TypeVar("T")

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_MOST_RECOVERIES = 2
_MOST_STRAGGLES = 3
"""After so many, the store is taken to be slow for this range, and only the timeout of seconds is left."""
_MOST_SHORTCUT_FAULTS = 3
"""After so many failures in a row, the store is asked for another redirect. The Hub limits those."""
_FAULTS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


@dataclass(repr=False)
class Target:
    """The object or listing that requests are sent for, with what earlier replies told about it."""

    name: str
    service: Service
    locate: Callable[[], str]
    shortcut: URL | None = None
    """Where the last redirects led. It is asked directly until it refuses."""
    version: str | None = None
    """The version that the store told in a redirect. It wins over the ETag of the host that serves the bytes."""
    decoded: bool = False
    """Replies are read whole, so their `Content-Encoding` can be undone."""


class _Attempt(NamedTuple):
    target: Target
    headers: Mapping[str, str]
    patience: float
    """The seconds for which the server may be silent."""
    may_recover: bool
    """A refusal may lead to another attempt, with new credentials or in another region."""


class _AskAgainError(Exception):
    """Asks for another attempt at once. As that attempt will differ, this does not count as a failure."""


class _Connector(aiohttp.TCPConnector):
    """Ends its connections at once: a polite TLS shutdown would wait for the server, and outlive the loop."""

    def __init__(self) -> None:
        super().__init__(limit=0)
        self._transports: dict[asyncio.Transport, Any] = {}

    async def connect(self, *arguments: Any, **keywords: Any) -> aiohttp.connector.Connection:
        connection = await super().connect(*arguments, **keywords)
        if connection.transport and connection.transport not in self._transports:
            self._transports = {old: plug for old, plug in self._transports.items() if plug and plug.fileno() >= 0}
            self._transports[connection.transport] = connection.transport.get_extra_info("socket")
        return connection

    def abort(self) -> None:
        for transport in self._transports:
            transport.abort()


class Client:
    """Sends GET requests over a pool of connections, follows redirects, and retries what may pass later."""

    def __init__(self, options: Options, tasks: StorageTasks) -> None:
        self._options, self._tasks = options, tasks
        self._slots = asyncio.Semaphore(options.connections)
        self._connector, self._faults, self._stragglers = _Connector(), FaultLog(), Stragglers()
        self._http = aiohttp.ClientSession(
            connector=self._connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            # Small, so that aiohttp stops reading a body early and leaves the rest to `receive_into`.
            read_bufsize=1 << 14,
            max_field_size=1 << 16,
            max_line_size=1 << 16,
            headers={"user-agent": "streamload", "accept-encoding": "identity"},
        )
        self._proxies: dict[tuple[object, ...], str | None] = {}

    async def close(self) -> None:
        self._stragglers.close()
        self._connector.abort()
        await self._http.close()
        await asyncio.sleep(0)

    async def get(self, name: str, service: Service, locate: Callable[[], str]) -> Reply:
        """Reads a whole small reply, such as a page of a listing or a manifest."""

        async def read(response: aiohttp.ClientResponse) -> Reply:
            following = response.links.get("next")
            return Reply(await response.read(), response.content_type, str(following["url"]) if following else None)

        return await self.exchange(Target(name, service, locate, decoded=True), read)

    async def exchange(
        self,
        target: Target,
        receive: Callable[[aiohttp.ClientResponse], Awaitable[T]],
        headers: Callable[[], Mapping[str, str]] = dict,
        progress: Callable[[], int] = int,
    ) -> T:
        """Sends a GET until `receive` has taken a reply to its end. Any progress resets the count of failures."""
        attempts = Attempts(target.name, self._options, self._faults)
        recoveries = faults = straggles = 0
        while True:
            before = progress()
            try:
                async with self._slots:
                    attempt = _Attempt(target, headers(), attempts.patience, may_recover=recoveries < _MOST_RECOVERIES)
                    return await self._try(attempt, receive, progress, watched=straggles < _MOST_STRAGGLES)
            except StraggledError:
                straggles += 1
                continue
            except StorageError:
                raise
            except _AskAgainError:
                recoveries += 1
                continue
            except TransientError as error:
                fault: Exception = error
            except _FAULTS as error:
                fault = classify(target.name, error, attempts.patience)
            if not isinstance(fault, TransientError):
                raise fault
            recoveries, faults = 0, 0 if progress() > before else faults + 1
            if faults > _MOST_SHORTCUT_FAULTS:
                target.shortcut = None
            await asyncio.sleep(
                attempts.pause_after(fault, progressed=progress() > before, has_replied=target.service.has_replied)
            )

    async def _try(
        self,
        attempt: _Attempt,
        receive: Callable[[aiohttp.ClientResponse], Awaitable[T]],
        progress: Callable[[], int],
        *,
        watched: bool,
    ) -> T:
        target, response = attempt.target, None
        if target.service.credentials.due:
            await self._tasks.in_thread(target.service.credentials.renew, target.name)

        def received() -> object:
            if response and "Content-Range" not in response.headers:  # It would have to begin again.
                return time.perf_counter()
            return response and (response.content.total_bytes, progress())

        # Only ranges are watched, since they go on from where they were. A listing may take long to begin.
        async with self._stragglers.watching(received) if watched and "range" in attempt.headers else nullcontext():
            start = time.perf_counter()
            response = await self._send(attempt)
            self._stragglers.note_wait(time.perf_counter() - start)
            try:
                return await receive(response)
            finally:
                _finish(response)

    async def _send(self, attempt: _Attempt) -> aiohttp.ClientResponse:
        """Gets a reply's head, through any redirects. Credentials go only to the store's own host."""
        target, headers, patience, may_recover = attempt
        service, shortcut = target.service, target.shortcut
        home = _parse(target.name, target.locate())
        url, withholds = shortcut or home, service.signs_for_range and not shortcut
        for hop in range(_MOST_REDIRECTS):
            at_home = _origin(url) == _origin(home)
            sent = dict(headers)
            withheld = sent.pop("range", None) if at_home and withholds else None
            if at_home:
                sent |= service.headers
                service.authorize(url, sent)
            response = await self._http.get(
                url,
                headers=sent,
                allow_redirects=False,
                auto_decompress=target.decoded,
                proxy=self._proxy(url),
                ssl=self._tls_context(url, service),
                timeout=aiohttp.ClientTimeout(sock_connect=patience, sock_read=patience),
            )
            if at_home:
                target.version = service.observe(response.headers) or target.version
            if withheld and response.status == 200:  # The store serves this file itself.
                _finish(response)
                withholds = False
                continue
            if response.status in (200, 206) or (response.status == 416 and headers):
                service.has_replied = True
                target.shortcut = url if hop else shortcut
                return response
            code, body = await _explanation(response)
            if at_home and may_recover and service.recover(response.status, response.headers, code, body):
                raise _AskAgainError
            if response.status in _REDIRECTS and "Location" in response.headers:
                url = _parse(target.name, response.headers["Location"], base=url)
            elif shortcut and not is_transient(response.status, code):
                target.shortcut = None
                raise _AskAgainError
            else:
                raise refusal(target.name, service, response, code)
        raise StorageError(f"cannot read {target.name}: more than {_MOST_REDIRECTS} redirects")

    def _proxy(self, url: URL) -> str | None:
        # aiohttp's own `trust_env` would look at the environment and .netrc in a thread for every request.
        if _origin(url) not in self._proxies:
            proxy = None if urllib.request.proxy_bypass(url.authority) else urllib.request.getproxies().get(url.scheme)
            self._proxies[_origin(url)] = proxy if not proxy or "://" in proxy else f"http://{proxy}"
        return self._proxies[_origin(url)]

    def _tls_context(self, url: URL, service: Service) -> ssl.SSLContext | bool:
        if url.scheme != "https":
            return True
        paths = (self._options.ca_file, service.ca_file, *map(os.environ.get, ("REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE")))
        return _trusting(frozenset(filter(None, paths)))


@lru_cache(maxsize=8)
def _trusting(paths: frozenset[str]) -> ssl.SSLContext:
    """A TLS context that trusts these authorities beside the system's. It is cached, as loading takes 0.1 s."""
    context = ssl.create_default_context()
    for path in paths:
        try:
            context.load_verify_locations(**{"capath" if os.path.isdir(path) else "cafile": path})
        except OSError as error:
            raise StorageError(f"cannot load certificates from {path}: {error}") from None
    return context


def _finish(response: aiohttp.ClientResponse) -> None:
    """Closes a reply, and aborts its connection if the body was not read to its end."""
    # A reply that arrived whole has given its connection back already.
    if response.connection and response.connection.transport:
        response.connection.transport.abort()
    response.close()


def _origin(url: URL) -> tuple[object, ...]:
    return url.scheme, url.raw_host, url.port


def _parse(name: str, text: str, base: URL | None = None) -> URL:
    """Parses a URL, and escapes only what a request line cannot hold, since a signature covers the spelling."""
    with suppress(ValueError):
        text = quote(text, safe=punctuation, errors="surrogateescape")
        url = URL(text if base is None or "://" in text[:8] else urljoin(str(base), text), encoded=True)
        if url.scheme in ("http", "https") and url.raw_host and url.port:
            return url.with_user(None)
    raise StorageError(f"cannot read {name}: {'it redirects to' if base else 'it has'} no valid HTTP address")


async def _explanation(response: aiohttp.ClientResponse) -> tuple[str, bytes]:
    """The store's own word for a refusal, and the start of its body, which may repeat secrets and is never shown."""
    try:
        text = await response.content.readexactly(4096)
    except asyncio.IncompleteReadError as short:
        text = short.partial
    except _FAULTS:
        text = b""
    finally:
        _finish(response)
    match = re.search(rb"<Code>([A-Za-z.]{1,60})</Code>", text)
    code = match[1].decode() if match else response.headers.get("X-Error-Code", "")
    return code if re.fullmatch(r"[A-Za-z.]{1,60}", code) else "", text
