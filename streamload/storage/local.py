"""Files on this machine."""

import fnmatch
import glob
import os
import stat
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from operator import attrgetter
from pathlib import Path

import numpy as np

from streamload.errors import NotFoundError, StorageError
from streamload.kernels import extension, recycler, reference
from streamload.storage.file import Bytes, Entry, File, Range

_BYTE = np.dtype(np.uint8)
_SMALL_RANGE = 1 << 14


def _failure(path: str, error: OSError) -> StorageError:
    kind = NotFoundError if isinstance(error, FileNotFoundError) else StorageError
    return kind(f"cannot read {path}: {error.strerror}")


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


def entry(path: str) -> Entry:
    try:
        status = os.stat(path)
        return Entry(os.path.abspath(path), path, status.st_size, _version(status))
    except OSError as error:
        raise _failure(path, error) from None


def _refuse_folder(error: OSError) -> None:
    """Raises for a folder that cannot be listed, unless it is a tool's or the file system's own."""
    name = os.path.basename(error.filename or "")
    if not (name.startswith((".", "_")) or name == "lost+found"):
        raise _failure(error.filename, error) from None


def _tree(folder: str, *, hidden: bool) -> Iterator[tuple[str, list[str]]]:
    """The folder and those below it, each with its files' names. It follows links."""
    for root, folders, names in os.walk(folder, onerror=_refuse_folder, followlinks=True):
        here = Path(root).resolve()
        wanted = (name for name in folders if hidden or not name.startswith("."))
        # A link to a folder above would be followed without end.
        folders[:] = [name for name in wanted if not here.is_relative_to(Path(root, name).resolve())]
        yield root, names


def walk(folder: str) -> list[Entry]:
    """Every file below the folder, sorted by path."""
    entries = []
    # With a slash, the folder that was asked for does not pass for a tool's own.
    for root, names in _tree(os.path.join(folder, ""), hidden=True):
        # Once for a folder, because working on each file's path would take longer than the system calls.
        given, absolute = os.path.join(root, ""), os.path.join(os.path.abspath(root), "")
        entries += [_found(absolute + name, given + name) for name in names]
    return sorted(entries, key=attrgetter("name"))


def _found(absolute: str, path: str) -> Entry:
    """The entry for a listed path. A broken link has no size, and is an error only if it is chosen as a shard."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return Entry(absolute, path)
    except OSError as error:
        raise _failure(path, error) from None
    return Entry(absolute, path, status.st_size, _version(status))


def match(pattern: str) -> list[Entry]:
    """The files that a glob matches, sorted by path."""
    paths = sorted(set(_matches(os.path.join(pattern, "*") if os.path.basename(pattern) == "**" else pattern)))
    return [_found(os.path.abspath(path), path) for path in paths if not os.path.isdir(path)]


def _matches(pattern: str) -> Iterator[str]:
    """Python's recursive `glob`, except that a folder that may not be read is an error, and does not pass for empty."""
    above, name = os.path.split(pattern)
    for folder in _matches(above) if glob.has_magic(above) and above != pattern else [above]:
        try:
            if not stat.S_ISDIR(os.stat(folder or ".").st_mode):
                continue
            if name == "**":
                yield from (root if folder else root[2:] for root, _ in _tree(folder or ".", hidden=False))
            elif glob.has_magic(name):
                with os.scandir(folder or ".") as found:
                    names = [each.name for each in found if name.startswith(".") or not each.name.startswith(".")]
                yield from (os.path.join(folder, each) for each in fnmatch.filter(names, name))
            else:
                os.lstat(path := os.path.join(folder, name))
                yield path
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            _refuse_folder(OSError(error.errno, error.strerror, folder or os.getcwd()))


class LocalFile(File):
    """A file on disk. It is opened for each read, so that no ending of a pass can leave it open."""

    def __init__(self, entry: Entry) -> None:
        self.name, self._path = entry.name, os.fsencode(entry.url)
        try:
            status = os.stat(self._path)
        except OSError as error:
            raise _failure(self.name, error) from None
        self.size, self.version = status.st_size, _version(status)
        self.changed_ns = status.st_ctime_ns
        self._status = [status.st_size, *divmod(status.st_mtime_ns, 10**9)]

    def read(self, start: int, stop: int) -> Bytes:
        start = min(start, stop := min(stop, self.size))
        return self._read([(start, stop)], stop - start)

    def read_many(self, ranges: Sequence[Range]) -> list[Bytes]:
        if len(ranges) == 1:
            return [self.read(*ranges[0])]
        if not ranges or not all(0 <= start <= stop <= min(start + _SMALL_RANGE, self.size) for start, stop in ranges):
            return super().read_many(ranges)
        # Small ranges, such as the metadata of all record batches, share a buffer and one wait for the GIL.
        bounds = [0, *accumulate([stop - start for start, stop in ranges])]
        data = self._read(list(ranges), bounds[-1])
        return [data[start:stop] for start, stop in pairwise(bounds)]

    def _read(self, ranges: list[Range], size: int) -> memoryview:
        out = recycler.empty((size,), _BYTE, recycler.STORED)
        read_file = getattr(extension.native, "read_file", reference.read_file)
        try:
            count, *status = read_file(self._path, ranges, out)
        except OSError as error:
            raise _failure(self.name, error) from None
        if status != self._status:
            raise StorageError(f"{self.name} changed while it was being read")
        return out.data[:count].toreadonly()
