"""One writer's part in a folder that others may be writing too."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from streamload.errors import ShardError, StreamloadError, printable
from streamload.formats.discovery.names import kind_of
from streamload.formats.discovery.roots import is_hidden
from streamload.formats.reader import Shard
from streamload.formats.written import manifest
from streamload.formats.written.manifest import MANIFEST, SHARD_NAME, UNFINISHED, Manifest, Record, owner

_SHARDS = ("arrow", "parquet", "jsonl", "tar", "mds")


class WrittenFolder:
    """One writer's claim on a folder: a number that its files carry, and a mark that stays until `finish`.

    A writer that replaces shards hides its mark and its files until it finishes, so that readers see the old data.
    """

    def __init__(self, path: Path, overwrite: bool | None) -> None:
        self._path = path
        self._records: list[Record] = []
        path.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(path / ".streamload.lock")
        with self._lock:
            names = self._owned()
            try:
                names += [record.name for record in self._stored().records]
            except ShardError:
                if not overwrite:
                    raise
            visible = [name for name in names if not name.startswith(".")]
            visible += [name for name in os.listdir(path) if kind_of(name) in _SHARDS and not is_hidden(name)]
            if visible and overwrite is None:
                raise FileExistsError(printable(_taken(path, visible)))
            self.number = 1 + max(map(owner, names), default=-1)
            self._overwrite = overwrite
            self._replaces = bool(overwrite and (names or (path / MANIFEST).exists()))
            mark = f"{UNFINISHED}{self.number:03d}"
            self._mark = path / (f".{mark}" if self._replaces else mark)
            self._mark.touch()
            # Unlike the mark, this goes when the process is killed.
            self._while_open = FileLock(path / f".streamload.{uuid4().hex}.lock", thread_local=False)
            self._while_open.acquire()

    def _release(self) -> None:
        self._while_open.release()
        Path(self._while_open.lock_file).unlink(missing_ok=True)

    def _is_alone(self) -> bool:
        """Whether no other writer is open. It removes the locks of those that were killed."""
        for other in set(self._path.glob(".streamload.*.lock")) - {Path(self._while_open.lock_file)}:
            try:
                with FileLock(other, timeout=0):
                    pass
            except Timeout:
                return False
            other.unlink(missing_ok=True)
        return True

    def _owned(self) -> list[str]:
        """The files that any writer has made, with the marks last."""
        names = (name for name in os.listdir(self._path) if owner(name) >= 0)
        return sorted(names, key=lambda name: (UNFINISHED in name, name))

    def _stored(self) -> Manifest:
        path = self._path / MANIFEST
        return manifest.parse(str(path), path.read_bytes()) if path.exists() else Manifest()

    def _store(self, records: list[Record], ignored: list[str]) -> None:
        hidden = self._path / f".{MANIFEST}.tmp"
        writers = 1 + max([self.number, *map(owner, self._owned())])
        with hidden.open("wb") as file:
            file.write(manifest.serialise(Manifest(sorted(records, key=lambda r: owner(r.name)), ignored, writers)))
            file.flush()
            os.fsync(file.fileno())
        hidden.replace(self._path / MANIFEST)

    def _hidden(self, name: str) -> Path:
        return self._path / f".{name}.tmp"

    @property
    def key_prefix(self) -> str:
        """What sets this writer's made-up keys apart from those of the others whose shards stay."""
        return f"{0 if self._replaces else self.number:03d}"

    def next_shard(self, suffix: str) -> tuple[str, Path]:
        """The next shard's name, and the hidden path at which it is written."""
        name = f"part-{self.number:03d}-{len(self._records):05d}{suffix}"
        return name, self._hidden(name)

    @property
    def published(self) -> list[Path]:
        return [self._path / record.name for record in self._records]

    def publish(self, record: Record) -> None:
        """Keeps a finished shard's record for the manifest, and gives it its name unless it has to wait for that."""
        with self._lock:
            self._renew_claim()
            if not self._replaces:
                self._hidden(record.name).replace(self._path / record.name)
        self._records.append(record)

    def _renew_claim(self) -> None:
        """Raises if a later writer has removed this one's files, or has done the overwriting in its place."""
        if not self._mark.exists() and (self._overwrite or not all(map(Path.exists, self.published))):
            raise StreamloadError(
                f"a later Writer with overwrite=True has replaced what this one wrote to {self._path}. "
                "Give overwrite=False to writers that share a folder"
            )
        self._mark.touch()

    def finish(self) -> None:
        """Records the shards, and takes the mark away."""
        with self._lock:
            self._renew_claim()
            if self._replaces:
                self._replace([name for name in self._owned() if owner(name) < self.number])
                has_only_own_files = all(owner(name) == self.number for name in self._owned())
                if self._is_alone() and has_only_own_files and self.number != 0:
                    self._renumber()
            else:
                self._add()
            self._mark.unlink(missing_ok=True)
            self._release()

    def abandon(self) -> None:
        """Leaves the old data as it was, or else the folder marked as unfinished, with its whole shards recorded."""
        with self._lock:
            self._release()
            if self._replaces:
                for name in self._owned():
                    if owner(name) == self.number and name.startswith("."):
                        (self._path / name).unlink()
            elif self._mark.exists():
                self._add()

    def _add(self) -> None:
        stored = self._stored()
        records = [record for record in stored.records if owner(record.name) != self.number] + self._records
        self._store(records, [name for name in stored.ignored if owner(name) != self.number])

    def _replace(self, old: list[str]) -> None:
        """Swaps the shards. Wherever it is cut off, the manifest tells readers to take all the old or all the new."""
        if not self._records and any(map(SHARD_NAME.fullmatch, old)):
            raise StreamloadError(f"there is no sample, so nothing was saved, and {self._path} keeps its old shards")
        stored = Manifest()
        with suppress(ShardError):  # A damaged manifest keeps readers out by itself.
            stored = self._stored()
            self._store(stored.records, stored.ignored + [record.name for record in self._records])
        for record in self._records:
            self._hidden(record.name).replace(self._path / record.name)
        records = self._records + [record for record in stored.records if owner(record.name) > self.number]
        later = [name for name in stored.ignored if owner(name) > self.number]
        self._store(records, later + list(filter(SHARD_NAME.fullmatch, old)))
        for name in old:
            (self._path / name).unlink(missing_ok=True)
        self._store(records, later)

    def _renumber(self) -> None:
        """Gives the shards the names of a first writing. A sample's side of a split, and a state, go by those."""
        old = [record.name for record in self._records]
        self._records = [replace(each, name="part-000-" + each.name.split("-", 2)[2]) for each in self._records]
        for name, record in zip(old, self._records, strict=True):
            try:
                os.link(self._path / name, self._hidden(record.name))
            except OSError:  # The file system has no hard links.
                shutil.copyfile(self._path / name, self._hidden(record.name))
        self._replace(old)


def check_replaceable(folder: str | os.PathLike[str], inputs: Iterable[Shard]) -> None:
    """Raises if data is to overwrite its own folder, and some samples would then be there twice."""
    target = Path(folder).expanduser().resolve()
    local = [(shard, Path(shard.entry.url).parent.resolve()) for shard in inputs if not shard.entry.remote]
    has_others = any(parent != target for _, parent in local)
    for shard, parent in local:
        entry, name = shard.entry, os.path.basename(shard.entry.url)
        if parent == target and "/" in shard.name and has_others:
            raise ValueError(
                f"{printable(folder)} lies in the folder that is read, so what was saved there before would be saved "
                "once more; write to a folder outside it"
            )
        stays = parent.is_relative_to(target) and (parent != target or owner(name) < 0)
        if stays and kind_of(name) in _SHARDS:
            raise ValueError(
                f"overwriting replaces only the shards that a Writer made in this very folder, so {printable(folder)} "
                f"would hold the samples of {printable(entry.name)} twice; write to another folder"
            )


def _taken(path: Path, names: list[str]) -> str:
    """Why a folder with these files of other writers is refused."""
    if all(owner(name) < 0 for name in names):
        return (
            f"{path} has shards of another tool, such as {names[0]}, which would be read with the new ones. Write to "
            "another folder, or give overwrite=False to add to them"
        )
    if marks := [name for name in names if name.startswith(UNFINISHED)]:
        return (
            f"{path} is unfinished: the Writer of part-{owner(marks[0]):03d}-* is still running, or failed. Give "
            "overwrite=True to write it again, or overwrite=False to each of several writers that share it"
        )
    return (
        f"{path} has shards already: read it, or give overwrite=True to replace them or overwrite=False to add to "
        "them. With several ranks, save on one"
    )
