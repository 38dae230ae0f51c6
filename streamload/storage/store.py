"""Turns names into files."""

import asyncio
import copy
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from streamload.errors import DeniedError, NotFoundError
from streamload.storage import local, patterns
from streamload.storage.cache import Cache, CacheFolder, object_key
from streamload.storage.file import Entry, File
from streamload.storage.file import Listing as Listing
from streamload.storage.options import Options
from streamload.storage.services import Services
from streamload.storage.tasks import run_blocking
from streamload.storage.urls import Url, is_url

if TYPE_CHECKING:
    from streamload.storage.connection import Connection
    from streamload.storage.filesystem import Filesystem, FilesystemConnection

_FILESYSTEM_OPTIONS = ("connections", "part_size", "read_ahead")


class Session:
    """The connections of one pass, on one event loop."""

    def __init__(self, connect: Callable[[], "Connection | FilesystemConnection"], listed_lately: bool) -> None:
        self._connect, self._listed_lately = connect, listed_lately
        self.connection: Connection | FilesystemConnection | None = None

    async def open(self, entry: Entry) -> File:
        if not entry.remote:
            return local.LocalFile(entry)
        self.connection = self.connection or self._connect()
        entry = entry if self._listed_lately else replace(entry, size=None, version=None)
        return await self.connection.open(entry)


class Store:
    """Where a data set's shards lie, with the options to reach them. It holds no thread or connection."""

    def __init__(
        self,
        options: Mapping[str, Any] | None = None,
        cache: Cache | str | os.PathLike[str] | None = None,
        filesystem: Any = None,
    ) -> None:
        self.options = Options.parse(options)
        self.cache = cache if cache is None or isinstance(cache, Cache) else Cache(cache)
        self._services = Services(self.options)
        self._filesystem = None if filesystem is None else _checked_filesystem(filesystem, self.options)
        self._created = time.time()
        self._listed: set[str] = set()
        self._listed_lately = True

    def __repr__(self) -> str:
        return f"Store({self.options}, {self.cache})"

    def list(self, path: str) -> list[Listing]:
        """What a file, folder, glob, brace pattern or URL stands for. It blocks, and raises if nothing matches.

        The path must come from the program, since its host gets the credentials. For one that data names, use `entry`.
        """
        if self._filesystem:
            names = patterns.expand(path, escape=False)
            self._services.trust(Url.parse(name) for name in names if is_url(name))
            found = [self._filesystem.find(name) for name in names]
            self._remember([entry for listing in found for entry in listing.entries])
            return found
        if path.startswith("file://"):
            path = unquote(path.removeprefix("file://").removeprefix("localhost"))
        if path.startswith("pipe:") or ("::" in path and path.count("://") > 1):
            raise ValueError("WebDataset's pipe: and :: are not read; give the URLs themselves, in a list")
        if is_url(path):
            return [*self._list_remote([Url.parse(url) for url in patterns.expand(path, escape=False)])]
        path = os.path.expanduser(path)
        listings = []
        for name in [path] if os.path.exists(path) else patterns.expand(path, escape=os.sep == "/"):
            if os.path.isdir(name):
                listings.append(Listing(local.walk(name), "folder", os.path.join(name, "")))
            elif os.path.exists(name):
                listings.append(Listing([local.entry(name)], "named"))
            elif entries := local.match(name):
                listings.append(Listing(entries, "glob"))
            else:
                raise NotFoundError(f"no file matches {name}")
        return listings

    def entry(self, path: str) -> Entry:
        """The object that a path or a URL names, taken literally. It may not exist. Reads nothing."""
        if self._filesystem:
            return self._filesystem.entry(path)
        if path.startswith("file://"):
            path = unquote(path.removeprefix("file://").removeprefix("localhost"))
        return _named(Url.parse(path)) if is_url(path) else Entry(os.path.abspath(os.path.expanduser(path)), path)

    def with_roots(self, roots: Sequence[str]) -> "Store":
        """This store, with more paths that the program has named. Its credentials go to their hosts too."""
        other = copy.copy(self)
        other._services = copy.copy(self._services)
        other._services.trust(Url.parse(root) for root in roots if is_url(root))
        return other

    def reaches(self, entry: Entry) -> bool:
        """False for a web server that only data has named, where a filesystem would send it its own credentials."""
        url = Url.parse(entry.url)
        return not (self._filesystem and url.is_web) or self._services.is_named(url)

    def sibling(self, entry: Entry, name: str) -> Entry:
        """The object of this name in the entry's folder, which may not exist. Reads nothing."""
        if not entry.remote:
            return Entry(
                os.path.join(os.path.dirname(entry.url), name), os.path.join(os.path.dirname(entry.name), name)
            )
        if self._filesystem:
            sibling = self._filesystem.entry(entry.url[: entry.url.rfind("/") + 1] + name)
        else:
            url = Url.parse(entry.url)
            # The name may come from a manifest, as it is, or from another entry's name, escaped already.
            name = quote(name, "/%=,+@") if url.is_web else name
            sibling = _named(url.at(url.path[: url.path.rfind("/") + 1] + name))
        self._remember([sibling])
        return sibling

    def read(self, entry: Entry) -> bytes:
        """Reads a whole small object, such as a manifest. It blocks, and raises `NotFoundError` if there is none."""
        if not entry.remote:
            file = local.LocalFile(entry)
            return bytes(file.read(0, file.size))
        if self._filesystem:
            return self._filesystem.read(entry)
        url = Url.parse(entry.url)
        service = self._services.of(url)
        if path := service.local_copy(url):
            return self.read(Entry(path, entry.name))

        async def read() -> bytes:
            async with self._connection() as connection:
                return (await connection.client.get(entry.name, service, partial(service.locate, url))).body

        return run_blocking(read)

    def require_copies(self, urls: Iterable[str]) -> None:
        """Raises if a store that must not be asked lacks a local copy of one of these, before a pass gets that far."""
        if self._services.any_is_offline():
            for url in map(Url.parse, filter(is_url, urls)):
                self._services.of(url).local_copy(url)

    def empty_files(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        """Those of some remote objects that exist and are empty, unlike a server's page for any name. It blocks."""

        async def is_empty(session: Session, entry: Entry) -> bool:
            with suppress(NotFoundError, DeniedError):
                return not (await session.open(entry)).size
            return False

        async def probe() -> Sequence[bool]:
            async with copy.copy(self).connect() as session:  # A copy, as this is no pass that outdates a listing.
                return await asyncio.gather(*(is_empty(session, entry) for entry in entries))

        return [*compress(entries, run_blocking(probe))]

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Session]:
        """Opens a session. Leaving it ends every request, and makes the reads that threads are blocked in raise."""

        def connect() -> "Connection | FilesystemConnection":
            cache = CacheFolder(self.cache, self._listed, self._created) if self.cache else None
            return self._filesystem.connect(self.options, cache) if self._filesystem else self._connection(cache)

        # Later passes ask again, so that a new loader reads a replaced object as it would a replaced file.
        session, self._listed_lately = Session(connect, self._listed_lately), False
        try:
            yield session
        finally:
            if session.connection:
                await session.connection.close()

    def _connection(self, cache: CacheFolder | None = None) -> "Connection":
        from streamload.storage.connection import Connection

        return Connection(self.options, self._services, cache)

    def _list_remote(self, urls: Sequence[Url]) -> Sequence[Listing]:
        async def list_all() -> Sequence[Listing]:
            async with self._connection() as connection:
                return await connection.tasks.gather(
                    urls[0].name, [partial(self._find, connection, url) for url in urls]
                )

        self._services.trust(urls)
        # Making the services here raises what is wrong with a URL or an extra before anything is sent.
        kinds = {patterns.kind_of(url, self._services.of(url)) for url in urls}
        listings = [Listing([_named(url)], "named") for url in urls] if kinds == {"named"} else run_blocking(list_all)
        self._remember([entry for listing in listings for entry in listing.entries])
        return listings

    async def _find(self, connection: "Connection", url: Url) -> Listing:
        service = self._services.of(url)
        get, kind = partial(connection.client.get, url.name, service), patterns.kind_of(url, service)
        if kind == "glob":
            if entries := await patterns.match(url, service, get):
                return Listing(entries, "glob")
        elif kind != "named":
            folder = patterns.folder_of(url)
            # The right to read an object does not bring the right to list.
            with suppress(*((NotFoundError, DeniedError) if kind == "either" else ())):
                if (listing := await patterns.walk(folder, service, get)).entries:
                    return listing
        if kind in ("named", "either"):
            return Listing([_named(url)], "named")
        raise NotFoundError("; ".join(filter(None, [f"no file matches {url.name}", service.offline])))

    def _remember(self, entries: Sequence[Entry]) -> None:
        """Notes the data set's own objects, which a full cache does not evict for one another."""
        if self.cache and self._filesystem:
            self._listed.update(map(object_key, map(self._filesystem.identity, entries)))
        elif self.cache:
            urls = (Url.parse(entry.url) for entry in entries)
            self._listed.update(object_key(self._services.of(url).identity(url)) for url in urls)


def _checked_filesystem(filesystem: Any, options: Options) -> "Filesystem":
    if isinstance(filesystem, type) or not hasattr(filesystem, "cat_file"):
        raise TypeError(
            f"filesystem must be an fsspec filesystem, as fsspec.filesystem() gives, not {filesystem!r:.80}"
        )
    if options != Options(**{name: getattr(options, name) for name in _FILESYSTEM_OPTIONS}):
        raise ValueError(
            f"with filesystem=, storage takes only {', '.join(_FILESYSTEM_OPTIONS)}; give the rest to the filesystem"
        )
    from streamload.storage.filesystem import Filesystem

    return Filesystem(filesystem)


def _named(url: Url) -> Entry:
    return Entry(str(url), url.name, remote=True)
