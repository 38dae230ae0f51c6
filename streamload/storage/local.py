"""Files on this machine."""

import glob
import os

from streamload.errors import NotFoundError, StorageError
from streamload.storage.file import Bytes, Entry, File


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


def _failure(path: str, error: OSError) -> StorageError:
    kind = NotFoundError if isinstance(error, FileNotFoundError) else StorageError
    return kind(f"cannot read {path}: {error.strerror}")


def entry(path: str) -> Entry:
    try:
        return Entry(os.path.abspath(path), path, os.stat(path).st_size)
    except OSError as error:
        raise _failure(path, error) from None


def walk(folder: str) -> list[Entry]:
    paths = (os.path.join(root, name) for root, _, names in os.walk(folder, followlinks=True) for name in names)
    return [entry(path) for path in sorted(paths)]


def match(pattern: str) -> list[Entry]:
    return [entry(path) for path in sorted(glob.glob(pattern, recursive=True)) if not os.path.isdir(path)]


class LocalFile(File):
    """Opens the file for each read, so that no ending of a pass can leave it open."""

    def __init__(self, entry: Entry) -> None:
        self.name, self._path = entry.name, entry.url
        try:
            status = os.stat(self._path)
        except OSError as error:
            raise _failure(self.name, error) from None
        self.size, self.version = status.st_size, _version(status)

    def read(self, start: int, stop: int) -> Bytes:
        try:
            with open(self._path, "rb", buffering=4096) as file:
                if _version(os.fstat(file.fileno())) != self.version:
                    raise StorageError(f"{self.name} changed while it was being read")
                file.seek(start)
                return file.read(max(0, min(stop, self.size) - start))
        except OSError as error:
            raise _failure(self.name, error) from None
