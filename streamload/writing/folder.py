"""One writer's part in a folder that others may be writing too."""

import os
import re
from pathlib import Path

from filelock import FileLock

from streamload.errors import ShardError
from streamload.formats.written import manifest
from streamload.formats.written.manifest import MANIFEST, SHARD_NAME, UNFINISHED, Record

_OWNED = re.compile(rf"\.?{SHARD_NAME.pattern}(?:\.tmp)?|{re.escape(UNFINISHED)}(\d+)")


def _owner(name: str) -> int | None:
    """The number of the writer that made a file."""
    return int(match[1] or match[2]) if (match := _OWNED.fullmatch(name)) else None


def has_shards(folder: str | os.PathLike[str]) -> bool:
    """Whether a writer has left shards, or its mark, in a folder."""
    return any(_owner(path.name) is not None for path in Path(folder).expanduser().glob("*"))


class WrittenFolder:
    """One writer's claim on a folder: a number that its files carry, and a mark that stays until `finish`."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self._path, self._overwrite = path, overwrite
        self._records: list[Record] = []
        path.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(path / ".streamload.lock")
        with self._lock:
            names = [*os.listdir(path), *([] if overwrite else (record.name for record in self._recorded()))]
            self.number = 1 + max((owner for owner in map(_owner, names) if owner is not None), default=-1)
            self._mark = path / f"{UNFINISHED}{self.number:03d}"
            self._mark.touch()

    def _recorded(self) -> list[Record]:
        path = self._path / MANIFEST
        return manifest.parse(str(path), path.read_bytes()) if path.exists() else []

    def next_shard(self, suffix: str) -> tuple[str, Path]:
        """The next shard's name, and the hidden path at which it is written."""
        name = f"part-{self.number:03d}-{len(self._records):05d}{suffix}"
        return name, self._path / f".{name}.tmp"

    @property
    def published(self) -> list[Path]:
        return [self._path / record.name for record in self._records]

    def publish(self, hidden: Path, record: Record) -> None:
        """Gives a finished shard its name, and keeps its record for the manifest."""
        hidden.replace(self._path / record.name)
        self._records.append(record)

    def finish(self, complete: bool) -> None:
        """Records the shards that were published. Earlier data is replaced only once the new is complete."""
        replacing = complete and self._overwrite
        with self._lock:
            try:
                records = self._recorded()
            except ShardError:
                if not replacing:
                    raise
                records = []
            kept = [record for record in records if not (replacing and self._is_earlier(record.name))]
            hidden = self._path / f".{MANIFEST}.tmp"
            with hidden.open("wb") as file:
                file.write(manifest.serialise(sorted(kept + self._records, key=lambda each: _owner(each.name) or 0)))
                file.flush()
                os.fsync(file.fileno())
            hidden.replace(self._path / MANIFEST)
            for name in filter(self._is_earlier, os.listdir(self._path)) if replacing else ():
                (self._path / name).unlink()
            if complete:
                self._mark.unlink(missing_ok=True)

    def _is_earlier(self, name: str) -> bool:
        return (owner := _owner(name)) is not None and owner < self.number
