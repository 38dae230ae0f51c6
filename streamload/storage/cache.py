"""A disk cache of the byte ranges that were read from remote objects.

    <folder>/streamload-v1/<object>/<version>-<start>-<stop>-<crc32>

A range appears by a rename and is checked when read, so readers take no lock. Writers share one lock and a ledger
of the bytes in use, which is raised before a write: a killed process can only leave it too high.
"""

import hashlib
import logging
import os
import re
import shutil
import threading
import time
import zlib
from bisect import bisect_right
from collections.abc import Collection
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import NamedTuple

from streamload.arguments import byte_size
from streamload.stats import log
from streamload.storage.file import Range

_LAYOUT = "streamload-v1"
_OBJECT = re.compile(r"[0-9a-f]{32}")
_EXTENT = re.compile(r"[0-9a-f]{16}-(\d+)-(\d+)-[0-9a-f]{8}")
_DISK_BLOCK = 4096
_IDLE_SECONDS = 3600
_REST_SECONDS = 60


@dataclass(frozen=True)
class Cache:
    """Keeps what is read from remote shards on a local disk. The ranks of a machine may share one.

    Args:
        folder: Made if absent. Files of others in it are neither counted nor deleted.
        limit: The most it holds, in bytes or as a size such as `"200GB"`. Without one it grows until the disk is
            nearly full.
    """

    folder: str | os.PathLike[str]
    _: KW_ONLY
    limit: int | str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike):
            raise TypeError(f"cache must be a folder or a Cache, not {self.folder!r}")
        folder = os.fspath(self.folder)
        if not folder or "://" in folder:
            raise ValueError("a cache needs the path of a local folder")
        folder = os.path.abspath(os.path.expanduser(folder))
        if os.path.isfile(folder):
            raise ValueError(f"a cache needs a folder, but {folder} is a file")
        object.__setattr__(self, "folder", folder)
        if self.limit is not None:
            object.__setattr__(self, "limit", byte_size("limit", self.limit))


def object_key(identity: str) -> str:
    """The name of an object's folder in the cache."""
    return hashlib.sha256(identity.encode()).hexdigest()[:32]


class CacheKey(NamedTuple):
    """Names one version of one object in the cache: its folder, and the start of its files' names."""

    folder: str
    version: str

    @classmethod
    def of(cls, identity: str, version: str, size: int) -> "CacheKey":
        return cls(object_key(identity), object_key(f"{version} {size}")[:16])


def _extents(folder: Path, version: str = "") -> list[tuple[int, int, str]]:
    """The start, stop and file name of each cached range in an object's folder, in order."""
    try:
        matches = map(_EXTENT.fullmatch, os.listdir(folder))
    except OSError:
        return []
    return sorted(
        (int(match[1]), int(match[2]), match[0]) for match in matches if match and match[0].startswith(version)
    )


def _extent_name(key: CacheKey, start: int, data: memoryview) -> str:
    return f"{key.version}-{start}-{start + len(data)}-{zlib.crc32(data):08x}"


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK


class CacheFolder:
    """One pass's use of a cache. Its methods block, and no trouble with the disk makes them raise.

    An epoch reads everything once, so evicting the least recently used would evict each range just before its next
    use. A full cache therefore keeps what it has of `wanted`, the data set's own objects, and whatever was in use
    lately and after `since`.
    """

    def __init__(self, cache: Cache, wanted: Collection[str], since: float) -> None:
        from filelock import FileLock

        self._root = Path(cache.folder, _LAYOUT)
        self._limit = None if cache.limit is None else int(cache.limit)
        self._wanted, self._since = wanted, since
        self._threads, self._processes = threading.Lock(), FileLock(self._root / "lock")
        self._known: dict[CacheKey, list[tuple[int, int, str]]] = {}
        self._written: set[CacheKey] = set()
        self._victims: list[Path] | None = None
        self._resting_until = 0.0
        self._warned = False

    def visit(self, key: CacheKey) -> bool:
        """Marks a version as in use, and tells whether any of it is here."""
        try:
            os.utime(self._root / key.folder)
        except OSError:
            return False
        return bool(_extents(self._root / key.folder, key.version))

    def read_into(self, key: CacheKey, start: int, out: memoryview) -> list[Range]:
        """Copies what the cache has, and returns the ranges that it lacks."""
        gaps = self._copy(key, start, out) if key in self._known else [(start, start + len(out))]
        if not gaps:
            return gaps
        self._known[key] = _extents(self._root / key.folder, key.version)
        if len(self._known) > 256:
            self._known = {key: self._known.get(key, [])}
        return [gap for low, high in gaps for gap in self._copy(key, low, out[low - start : high - start])]

    def _copy(self, key: CacheKey, start: int, out: memoryview) -> list[Range]:
        """Copies from the ranges that were last seen on disk, and returns the gaps between them."""
        position, stop, gaps = start, start + len(out), []
        extents = self._known.get(key, [])
        for low, high, name in extents[: bisect_right(extents, (stop,))]:
            if high <= position or position == stop:
                continue
            first, last = max(low, position), min(high, stop)
            if self._load(self._root / key.folder / name, high - low, first - low, out[first - start : last - start]):
                if first > position:
                    gaps.append((position, first))
                position = last
        return [*gaps, (position, stop)] if position < stop else gaps

    def _load(self, path: Path, size: int, offset: int, out: memoryview) -> bool:
        """Fills `out` from one file. It returns False if that is gone or damaged, and deletes a damaged one."""
        whole = out if size == len(out) else memoryview(bytearray(size))
        try:
            with open(path, "rb") as file:
                if file.readinto(whole) != size or zlib.crc32(whole) != int(path.name[-8:], 16):
                    log.warning("dropping a damaged file of the cache, %s", path)
                    path.unlink()
                    return False
        except OSError:
            return False
        if whole is not out:
            out[:] = whole[offset : offset + len(out)]
        return True

    def write(self, key: CacheKey, start: int, data: memoryview) -> None:
        """Stores as much of the data as there is room for."""
        if time.monotonic() < self._resting_until:
            return
        name = _extent_name(key, start, data)
        with self._threads:
            if time.monotonic() < self._resting_until:
                return
            try:
                self._root.mkdir(parents=True, exist_ok=True)
                with self._processes.acquire(timeout=2, poll_interval=0.002):
                    self._store(key, start, data, name)
            except OSError as error:
                self._resting_until = time.monotonic() + _REST_SECONDS
                log.log(
                    logging.DEBUG if self._warned else logging.WARNING,
                    "cannot write to the cache in %s, reading on without: %s",
                    self._root.parent,
                    error,
                )
                self._warned = True

    def _store(self, key: CacheKey, start: int, data: memoryview, name: str) -> None:
        """Writes one range, cut to the room that can be made. The caller holds both locks."""
        folder, incoming = self._root / key.folder, self._root / "incoming"
        if (folder / name).exists():
            return
        used = self._read_ledger()
        if key not in self._written:
            self._written.add(key)
            used -= self._evict(folder, spare=key.version)
        limit = self._limit or used + self._spare_disk()
        if used + _on_disk(len(data)) > limit:
            used = self._make_room(used, limit, _on_disk(len(data)))
        room = (limit - used) // _DISK_BLOCK * _DISK_BLOCK
        if room < len(data):
            data = data[: max(room, 0)]
            name = _extent_name(key, start, data)
            self._victims, self._resting_until = None, time.monotonic() + _REST_SECONDS
        self._write_ledger(used + _on_disk(len(data)))
        if not data:
            return
        try:
            incoming.write_bytes(data)
            folder.mkdir(exist_ok=True)
            incoming.replace(folder / name)
        except OSError:
            incoming.unlink(missing_ok=True)
            self._write_ledger(used)
            raise

    def _make_room(self, used: int, limit: int, needed: int) -> int:
        """Evicts objects until `needed` bytes fit or no more may go, and returns the bytes in use."""
        if self._victims is None:
            used = self._count()
            self._victims = sorted(self._folders(), key=lambda folder: (self._is_stale(folder), -_last_use(folder)))
        # Past the limit, which another run may have set higher, nothing is spared.
        while self._victims and (used > limit or (used + needed > limit and self._is_stale(self._victims[-1]))):
            used -= self._evict(self._victims.pop())
        return used

    def _is_stale(self, folder: Path) -> bool:
        cutoff = max(self._since, time.time() - _IDLE_SECONDS)
        return folder.name not in self._wanted and _last_use(folder) < cutoff

    def _evict(self, folder: Path, spare: str | None = None) -> int:
        """Deletes an object's ranges, except those of the version `spare`, and returns the bytes freed."""
        freed = 0
        for start, stop, name in _extents(folder):
            if spare and name.startswith(spare):
                continue
            with suppress(OSError):
                (folder / name).unlink()
                freed += _on_disk(stop - start)
        with suppress(OSError):
            folder.rmdir()
        return freed

    def _folders(self) -> list[Path]:
        return [self._root / name for name in os.listdir(self._root) if _OBJECT.fullmatch(name)]

    def _count(self) -> int:
        return sum(_on_disk(stop - start) for folder in self._folders() for start, stop, _ in _extents(folder))

    def _spare_disk(self) -> int:
        disk = shutil.disk_usage(self._root)
        return max(0, disk.free - min(disk.total // 20, 5 * 10**9))

    def _read_ledger(self) -> int:
        try:
            return int((self._root / "ledger").read_bytes())
        except (FileNotFoundError, ValueError):
            return self._count()

    def _write_ledger(self, used: int) -> None:
        # In place and of one width, so that it needs no new block on a full disk.
        with open(os.open(self._root / "ledger", os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(b"%020d" % max(used, 0))


def _last_use(folder: Path) -> float:
    try:
        return folder.stat().st_mtime
    except OSError:
        return 0.0
