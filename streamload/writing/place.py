"""The folder that is written to: on a disk, or through an fsspec filesystem."""

import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout

from streamload.errors import printable
from streamload.storage import local
from streamload.storage.file import Entry
from streamload.storage.store import Store

_MOVES_AT_ONCE = 16


def place_of(folder: str | os.PathLike[str], filesystem: Any = None) -> "Place":
    if filesystem is not None:
        return RemotePlace(os.fspath(folder), filesystem)
    if re.search(r"://|^\w\w+:/", os.fspath(folder)):  # A Path makes one slash of a URL's two.
        raise ValueError("folder must be local; to write to a store, give save an fsspec filesystem=")
    return Place(os.fspath(Path(folder).expanduser().absolute()))


class Place:
    """A local or shared folder. Names are relative to it, and what it writes or moves appears whole."""

    filesystem: Any = None
    moves_at_once = 1

    def __init__(self, root: str) -> None:
        self.root = root
        self._lock: FileLock | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return place_of, (self.root, self.filesystem)

    def __str__(self) -> str:
        return printable(self.root)

    def path(self, name: str) -> str:
        return os.path.join(self.root, name)

    def entry(self, store: Store, name: str) -> Entry:
        return local.entry(self.path(name))

    def lock(self) -> AbstractContextManager[object]:
        """Makes the folder, and keeps its other writers out for a moment."""
        self.make("")
        self._lock = self._lock or FileLock(self.path(".streamload.lock"))
        return self._lock

    @contextmanager
    def as_open_writer(self) -> Iterator[None]:
        """Unlike a writer's mark, this lock goes when the process is killed."""
        name = f".streamload.{uuid4().hex}.lock"
        try:
            with FileLock(self.path(name), thread_local=False):
                yield
        finally:
            self.remove(name)

    def open_writers(self) -> int:
        """How many there are. It removes the locks of those that were killed."""
        count = 0
        for path in Path(self.root).glob(".streamload.*.lock"):
            try:
                with FileLock(path, timeout=0):
                    pass
                path.unlink(missing_ok=True)
            except Timeout:
                count += 1
        return count

    def make(self, name: str) -> None:
        os.makedirs(self.path(name), exist_ok=True)

    def names(self, below: str = "") -> list[str]:
        try:
            return os.listdir(self.path(below))
        except FileNotFoundError:
            return []

    def exists(self, name: str) -> bool:
        return os.path.exists(self.path(name))

    def read(self, name: str) -> bytes:
        return Path(self.path(name)).read_bytes()

    def touch(self, name: str) -> None:
        Path(self.path(name)).touch()

    def write(self, name: str, content: bytes, *, by_way_of: str) -> None:
        """`by_way_of` is a hidden name that nobody else writes to meanwhile."""
        with open(self.path(by_way_of), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        self.move(by_way_of, name)

    def scratch(self, name: str) -> str:
        """The local path at which to write a file that `keep` then gives this name."""
        return self.path(name)

    def keep(self, path: str, name: str) -> None:
        """It has that name already."""

    def move(self, old: str, new: str) -> None:
        Path(self.path(old)).replace(self.path(new))

    def copy(self, old: str, new: str) -> None:
        try:
            os.link(self.path(old), self.path(new))
        except OSError:  # The file system has no hard links.
            shutil.copyfile(self.path(old), self.path(new))

    def remove(self, name: str) -> None:
        """A file or a folder, if it is there."""
        if (path := Path(self.path(name))).is_dir():
            shutil.rmtree(path, ignore_errors=True)  # A worker of a failed run may still be writing there.
        else:
            path.unlink(missing_ok=True)


class RemotePlace(Place):
    """A folder of an fsspec filesystem, which has no locks."""

    def __init__(self, folder: str, filesystem: Any) -> None:
        from streamload.storage.filesystem import Filesystem

        Store(filesystem=filesystem)  # It checks the argument.
        super().__init__(filesystem._strip_protocol(folder).rstrip("/"))
        self.filesystem = filesystem
        self.moves_at_once = 1 if Filesystem(filesystem).is_serial else _MOVES_AT_ONCE

    def path(self, name: str) -> str:
        return f"{self.root}/{name}" if name else self.root

    def entry(self, store: Store, name: str) -> Entry:
        return store.entry(self.path(name))

    def lock(self) -> AbstractContextManager[object]:
        self.make("")
        return nullcontext()

    def as_open_writer(self) -> Any:
        return nullcontext()

    def open_writers(self) -> int:
        return 0

    def make(self, name: str) -> None:
        with suppress(PermissionError):  # An object store needs no folder, and would try to make the bucket.
            self.filesystem.makedirs(self.path(name), exist_ok=True)

    def names(self, below: str = "") -> list[str]:
        self.filesystem.invalidate_cache()
        try:
            found = self.filesystem.ls(self.path(below), detail=False)
        except FileNotFoundError:
            return []
        return [posixpath.basename(each.rstrip("/")) for each in found if each.rstrip("/") != self.path(below)]

    def exists(self, name: str) -> bool:
        self.filesystem.invalidate_cache()
        try:  # Its own `exists` takes any failure for a no.
            return bool(self.filesystem.info(self.path(name)))
        except FileNotFoundError:
            return False

    def read(self, name: str) -> bytes:
        return bytes(self.filesystem.cat_file(self.path(name)))

    def touch(self, name: str) -> None:
        self.filesystem.pipe_file(self.path(name), b"")

    def write(self, name: str, content: bytes, *, by_way_of: str) -> None:
        self.filesystem.pipe_file(self.path(own := f"{by_way_of}.{uuid4().hex}"), content)
        self.move(own, name)

    def scratch(self, name: str) -> str:
        return os.path.join(tempfile.gettempdir(), f"streamload-{uuid4().hex}")

    def keep(self, path: str, name: str) -> None:
        try:
            self.filesystem.put_file(path, self.path(name))
        finally:
            os.unlink(path)

    def move(self, old: str, new: str) -> None:
        self.filesystem.mv(self.path(old), self.path(new))

    def copy(self, old: str, new: str) -> None:
        self.filesystem.cp_file(self.path(old), self.path(new))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.rm(self.path(name), recursive=True)
