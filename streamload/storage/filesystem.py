"""An fsspec filesystem as a store. Only this imports fsspec, and only `filesystem=` imports this."""

import asyncio
import glob
import posixpath
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
from fsspec import AbstractFileSystem
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.asyn import get_loop, sync
from fsspec.implementations.arrow import ArrowFSWrapper

from streamload.concurrency.workers import Workers
from streamload.errors import DeniedError, NotFoundError, StorageError, StreamloadError, printable
from streamload.stats import log
from streamload.storage import patterns
from streamload.storage.cache import CacheFolder, CacheKey
from streamload.storage.file import Entry, File, Listing
from streamload.storage.options import Options
from streamload.storage.remote import RangeLoader, ReadAhead, RemoteFile
from streamload.storage.tasks import StorageTasks
from streamload.storage.urls import Url, is_url

# Filesystems have no common name for a version. These are in lower case, and the better come first.
_VERSION_KEYS = (
    *("etag", "generation", "md5hash", "blob_id", "sha", "crc"),
    *("mtime", "lastmodified", "last_modified", "last-modified", "updated", "modify", "created"),
)
_NOT_FOR_THREADS = {"memory", "ftp", "sftp", "blockcache", "filecache", "simplecache"}
"""Like archives, these share one connection, file object or local copy among calls, so they get one at a time."""
_MOST_THREADS, _MOST_OPEN_MEMBERS, _CLOSE_SECONDS = 16, 64, 1.0
_locks: "weakref.WeakKeyDictionary[Any, threading.Lock]" = weakref.WeakKeyDictionary()


class Filesystem:
    """Blocking calls to a filesystem, with this package's entries and errors. `Entry.url` is a path of its own."""

    def __init__(self, fs: Any) -> None:
        self._fs = inner = fs
        while isinstance(vars(inner).get("fs"), AbstractFileSystem):
            inner = inner.fs
        self._inner, self.is_archive = inner, isinstance(inner, AbstractArchiveFileSystem)
        self.is_serial = self.is_archive or not _NOT_FOR_THREADS.isdisjoint(_protocols(fs) + _protocols(inner))
        self._settings = _settings(fs)

    def __reduce__(self) -> tuple[type["Filesystem"], tuple[Any]]:
        return Filesystem, (self._fs,)

    def turn(self) -> AbstractContextManager[object]:
        """Makes the calls of all loaders take turns, where the filesystem needs that."""
        return _locks.setdefault(self._inner, threading.Lock()) if self.is_serial else nullcontext()

    def _call(self, method: str, path: str, **keywords: Any) -> Any:
        with self.turn(), _errors(self._name(path)):
            if getattr(self._fs, "asynchronous", False) and self._fs.async_impl:
                # Its connections belong to one loop, and every pass has another, so fsspec's own runs it.
                return sync(get_loop(), getattr(self._fs, f"_{method}"), path, **keywords)
            return getattr(self._fs, method)(path, **keywords)

    def _name(self, path: str) -> str:
        if is_url(path):
            return Url.parse(path).name if Url.parse(path).is_web else path
        return f"{_protocols(self._fs)[0]}://{path}"

    def entry(self, path: str, size: int | None = None) -> Entry:
        return Entry(path, self._name(path), size, remote=True)

    def identity(self, entry: Entry) -> str:
        """Names an object in a cache, which keeps only a hash of this."""
        return f"{self._settings} {entry.url}"

    def find(self, given: str) -> Listing:
        """What a file, a folder or a glob stands for."""
        path = self._fs._strip_protocol(given)
        if is_url(given) and (scheme := Url.parse(given).scheme) not in _protocols(self._fs) + _protocols(self._inner):
            raise ValueError(f"the filesystem, a {type(self._fs).__name__}, does not read {scheme}:// URLs")
        self._fs.invalidate_cache()
        info: dict[str, Any] | None = {"type": "directory"} if not path.strip("/") else None
        with suppress(NotFoundError, *([StorageError] if glob.has_magic(path) else [])):
            info = info or self._call("info", path)
        if info and info["type"] != "directory" and not (is_url(path) and path.endswith("/")):
            return Listing([self.entry(path, info.get("size"))], "named")
        if info:
            self._check_readable(f"{glob.escape(path.rstrip('/'))}/**/*")
            found, root = self._call("find", path, withdirs=True, detail=True), self._name(path)
            below = (name for name in found if name.strip("/") != path.strip("/"))
            folders = [self.entry(name) for name in below if found[name].get("type") == "directory"]
            return Listing(self._entries(found), "folder", root if root.endswith("/") else root + "/", folders)
        if glob.has_magic(path):
            self._check_readable(path)
            found = self._entries(self._call("glob", path, detail=True))
            if entries := [entry for entry in found if not patterns.hides(path, entry.url)]:
                return Listing(entries, "glob")
        raise NotFoundError(f"no file matches {self._name(path)}")

    def _check_readable(self, pattern: str) -> None:
        """Lists each folder that a glob looks into, as fsspec's own walk takes one that it cannot read for empty."""
        if type(self._inner).find is not AbstractFileSystem.find or self._inner.async_impl or self.is_archive:
            return
        if pattern.endswith("**"):
            pattern += "/*"
        while glob.has_magic(pattern := posixpath.dirname(pattern)):
            for path, info in self._call("glob", pattern, detail=True).items():
                is_tools = posixpath.basename(path).startswith(("_", "lost+found")) or patterns.hides(pattern, path)
                if info.get("type") == "directory" and not is_tools:
                    self._call("ls", path)

    def _entries(self, found: Mapping[str, Mapping[str, Any]]) -> list[Entry]:
        files = (path for path in sorted(found) if found[path].get("type") != "directory" and not path.endswith("/"))
        # A link is listed with its own size.
        return [self.entry(path, None if found[path].get("islink") else found[path].get("size")) for path in files]

    def status(self, entry: Entry) -> tuple[int, str | None]:
        """An object's size, and its version if the filesystem tells one, as they are now."""
        self._fs.invalidate_cache(entry.url)
        info = {key.lower(): value for key, value in self._call("info", entry.url).items()}
        entry.check_encoding(info.get("contentencoding"))
        if info.get("size") is None:
            raise StorageError(f"cannot read {entry.name}: the filesystem does not tell its size")
        return int(info["size"]), next((f"{key} {info[key]}" for key in _VERSION_KEYS if info.get(key)), None)

    def read(self, entry: Entry, start: int | None = None, stop: int | None = None) -> bytes:
        keywords: dict[str, Any] = {}
        if isinstance(self._inner, ArrowFSWrapper):
            keywords["seekable"] = True  # For a range from 0, it would open a stream and then try to seek in it.
        elif type(self._fs).cat_file is AbstractFileSystem.cat_file and not (self._fs.async_impl or self.is_serial):
            keywords["cache_type"] = "none"  # It opens a file, which would read megabytes ahead of each range.
        return bytes(self._call("cat_file", entry.url, start=start, end=stop, **keywords))

    def open(self, entry: Entry) -> Any:
        return self._call("open", entry.url)

    def connect(self, options: Options, cache: CacheFolder | None) -> "FilesystemConnection":
        return FilesystemConnection(self, options, cache)


def _protocols(fs: Any) -> tuple[str, ...]:
    return (fs.protocol,) if isinstance(fs.protocol, str) else tuple(fs.protocol)


def _settings(value: Any) -> str:
    """What a filesystem was made with, which tells it from another that has the same paths."""
    if not isinstance(value, AbstractFileSystem):
        return repr(value)
    options = [f"{name}={_settings(each)}" for name, each in sorted(value.storage_options.items())]
    return f"{type(value).__qualname__}({', '.join([*map(_settings, value.storage_args), *options])})"


@contextmanager
def _errors(name: str) -> Iterator[None]:
    try:
        yield
    except StreamloadError:
        raise
    except FileNotFoundError:
        raise NotFoundError(f"cannot read {name}: the filesystem does not find it") from None
    except Exception as error:
        kind = DeniedError if isinstance(error, PermissionError) else StorageError
        if name.startswith(("http://", "https://")):  # These errors hold whole URLs, with their secrets.
            raise kind(f"cannot read {name}: {type(error).__name__} {getattr(error, 'status', '')}".strip()) from None
        cause = error if printable(error) == str(error) else None
        raise kind(f"cannot read {name}: {type(error).__name__}: {error}") from cause


@dataclass
class _Object:
    """One version of one object, as a `RangeLoader` needs it."""

    connection: "FilesystemConnection"
    entry: Entry
    size: int
    version: str | None
    head: bytes = b""

    async def read_into(self, start: int, out: memoryview) -> None:
        out[:] = await self.connection.threads.run(self.connection.read, self, start, start + len(out))


class FilesystemConnection:
    """The threads, tasks and cache with which one pass opens and reads a filesystem's objects."""

    def __init__(self, filesystem: Filesystem, options: Options, cache: CacheFolder | None) -> None:
        self._filesystem, self._part_size, self._cache = filesystem, options.part_size, cache
        self._tasks, self._read_ahead = StorageTasks(), ReadAhead(options.read_ahead, options.part_size)
        self.threads = Workers(1 if filesystem.is_serial else min(options.connections, _MOST_THREADS), "filesystem")
        self._members: dict[str, Any] = {}
        self._warned = False

    async def open(self, entry: Entry) -> File:
        [file] = await self._tasks.gather(entry.name, [partial(self._open, entry)])
        return file

    async def _open(self, entry: Entry) -> File:
        size, version = await self.threads.run(self._filesystem.status, entry)
        cache = None
        if self._cache and version:
            cache = self._cache, CacheKey.of(self._filesystem.identity(entry), version, size)
            await self._tasks.in_thread(self._cache.visit, cache[1])
        elif self._cache and not self._warned:
            self._warned = True
            log.warning("%s is not cached: its filesystem tells no version, so a change would not show", entry.name)
        stored = _Object(self, entry, size, version)
        loader = RangeLoader(entry.name, size, stored, cache=cache, tasks=self._tasks, part_size=self._part_size)
        return RemoteFile(loader, self._tasks, self._read_ahead, self._part_size)

    def read(self, stored: _Object, start: int, stop: int) -> bytes:
        """Reads a range, and then checks that the object is still the same: a range comes without a version."""
        entry, filesystem = stored.entry, self._filesystem
        data = self._read_member(entry, start, stop) if filesystem.is_archive else filesystem.read(entry, start, stop)
        if filesystem.status(entry) != (stored.size, stored.version):
            raise StorageError(f"{entry.name} changed while it was being read")
        if len(data) != stop - start:
            raise StorageError(
                f"cannot read {entry.name}: the filesystem gave {len(data):,} bytes for a range of {stop - start:,}"
            )
        return data

    def _read_member(self, entry: Entry, start: int, stop: int) -> bytes:
        """Reads from a file that stays open, as an archive would decompress it from its start for every range."""
        member = self._members[entry.url] = self._members.pop(entry.url, None) or self._filesystem.open(entry)
        with self._filesystem.turn(), _errors(entry.name):
            if len(self._members) > _MOST_OPEN_MEMBERS:
                self._members.pop(next(iter(self._members))).close()
            member.seek(start)
            return bytes(member.read(stop - start))

    async def close(self) -> None:
        """Ends every request. A thread that is stuck in the filesystem is left behind."""
        try:
            with anyio.CancelScope(shield=True):
                await asyncio.shield(self._tasks.close())
        finally:
            self.threads.stop()
            self.threads.join(time.monotonic() + _CLOSE_SECONDS)
            while self._members:
                self._members.popitem()[1].close()
