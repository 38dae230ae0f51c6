"""Everything remote that one pass holds. Importing this imports aiohttp, so local data never does."""

import asyncio
from functools import partial
from typing import Self

import anyio

from streamload.stats import log
from streamload.storage.cache import CacheFolder, CacheKey
from streamload.storage.client import Client, Target
from streamload.storage.download import Download
from streamload.storage.file import Entry, File
from streamload.storage.local import LocalFile
from streamload.storage.options import Options
from streamload.storage.remote import RangeLoader, ReadAhead, RemoteFile
from streamload.storage.services import Services
from streamload.storage.services.service import Service
from streamload.storage.spool import Spools
from streamload.storage.tasks import StorageTasks
from streamload.storage.urls import Url


class Connection:
    """The HTTP client, tasks, spools and cache with which one pass opens and reads remote objects."""

    def __init__(self, options: Options, services: Services, cache: CacheFolder | None = None) -> None:
        self.tasks = StorageTasks()
        self.client = Client(options, self.tasks)
        self._options, self._services, self._cache = options, services, cache
        self._spools, self._read_ahead = Spools(), ReadAhead(options.read_ahead, options.part_size)
        self._warned = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def open(self, entry: Entry) -> File:
        service = self._services.of(url := Url.parse(entry.url))
        if path := service.local_copy(url):
            return LocalFile(Entry(path, entry.name))
        [file] = await self.tasks.gather(entry.name, [partial(self._open, entry, service)])
        return file

    async def _open(self, entry: Entry, service: Service) -> File:
        url, cache = Url.parse(entry.url), self._cache
        target = Target(entry.name, service, partial(service.locate, url))
        download = Download(entry, target, self.client, self.tasks, self._spools)

        def identify() -> CacheKey | None:
            if download.version is None or download.size is None:
                return None
            return CacheKey.of(service.identity(url), download.version, download.size)

        async def is_cached() -> bool:
            key = identify()
            return cache is not None and key is not None and await self.tasks.in_thread(cache.visit, key)

        if entry.size is not None and entry.version is not None and cache is None:
            download.size, download.version = entry.size, entry.version
        # Without a probe, each of the first ranges would ask for a redirect of its own, and the Hub limits those.
        if (size := download.size) is None or service.signs_for_range:
            size = await download.probe(is_cached)
            await is_cached()
        key = identify()
        if cache and not key and size and not self._warned:
            self._warned = True
            log.warning("%s is not cached: without ETag or Last-Modified, a change would not show", entry.name)
        loader = RangeLoader(
            entry.name,
            size,
            download,
            cache=(cache, key) if cache and key else None,
            tasks=self.tasks,
            part_size=self._options.part_size,
        )
        return RemoteFile(loader, self.tasks, self._read_ahead, self._options.part_size)

    async def close(self) -> None:
        """Ends every request and frees what they held. It runs to its end even if the caller is cancelled."""
        closing = asyncio.ensure_future(self._close())
        cancelled = None
        with anyio.CancelScope(shield=True):
            while not closing.done():
                try:
                    await asyncio.shield(closing)
                except asyncio.CancelledError as error:
                    cancelled = error
        if cancelled:
            raise cancelled

    async def _close(self) -> None:
        try:
            await self.tasks.close()
        finally:
            self._spools.close()
            await self.client.close()
