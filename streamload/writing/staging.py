"""The hidden folder in which an unfinished `save` keeps its plan and its finished parts.

Shards there have names of their own, and a part's record comes after them. So a worker that is killed, or that runs on
beside the one that has replaced it, harms nothing.
"""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar
from uuid import uuid4

import msgspec

from streamload.errors import StreamloadError
from streamload.formats.written.manifest import STAGED, Inputs, Record, owner
from streamload.writing.folder import WrittenFolder, mark_of, replaced_error
from streamload.writing.place import Place

T = TypeVar("T")
_PLAN, _VERSION = "plan.json", 1
_FINISHED = re.compile(r"(\d+)\.json")


@dataclass(frozen=True)
class Part:
    """Some consecutive ranges of the data, each as shard, lap, start, stop, size, period, low and high."""

    ranges: list[Sequence[int]]
    written: int = 0
    """So many of its samples are in the part before it."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a save is to do. Its parts are stored, so that a later release may cut the data otherwise."""

    inputs: Inputs
    replaces: bool
    parts: list[Part] | None
    """None while one process writes all the data in one go."""
    run: str
    """Workers of another run, which was killed or replaced, stop when they no longer find a file of this name."""
    ranks: int = 0
    """The world size, if ranks without a process group have begun it."""
    version: int = _VERSION


@dataclass(frozen=True)
class Finished:
    """A part that is written. Its records' names are paths in the saved folder."""

    records: list[Record] = field(default_factory=list)
    ends_in: Part | None = None
    """For a save in one go: the block that has its last sample, unless that is the last of all."""


class Staging(NamedTuple):
    """The hidden folder of the writer with this number, as one run uses it."""

    place: Place
    number: int
    run: str = ""

    @classmethod
    def all_in(cls, place: Place) -> "list[tuple[Staging, Plan]]":
        """The unfinished saves in a folder, the latest first."""
        found = []
        for number in sorted((owner(name) for name in place.names() if name.startswith(STAGED)), reverse=True):
            with suppress(FileNotFoundError):
                plan = cls(place, number)._read(_PLAN, Plan)
                if plan.version != _VERSION:
                    raise StreamloadError(f"a later release has begun the save in {place}; upgrade streamload")
                found.append((cls(place, number, plan.run), plan))
        return found

    @property
    def folder(self) -> str:
        return f"{STAGED}{self.number:03d}"

    def name(self, file: str) -> str:
        return f"{self.folder}/{file}"

    def _read(self, file: str, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(self.place.read(self.name(file)), type=kind)
        except msgspec.MsgspecError as error:
            raise StreamloadError(f"{self.place.path(self.name(file))} is damaged; delete it: {error}") from None

    def _write(self, file: str, content: object) -> None:
        self.place.write(self.name(file), msgspec.json.encode(content), by_way_of=self.name(f".{uuid4().hex}"))

    def begin(self, plan: Plan) -> "Staging":
        """Stores a plan, in place of any earlier one. The mark comes last, so no folder has it without the plan."""
        self.place.make(self.folder)
        if self.run:
            self.place.remove(self.name(self.run))
        self.place.touch(self.name(plan.run))
        self._write(_PLAN, plan)
        if not plan.replaces:
            self.place.touch(mark_of(self.number))
        return self._replace(run=plan.run)

    @property
    def is_current(self) -> bool:
        return self.place.exists(self.name(self.run))

    def check(self) -> None:
        if not self.is_current:
            raise replaced_error(self.place)

    def files(self) -> list[str]:
        return self.place.names(self.folder)

    def done(self) -> set[int]:
        """The numbers of the finished parts."""
        return {int(match[1]) for match in map(_FINISHED.fullmatch, self.files()) if match}

    def finished(self, number: int) -> Finished:
        return self._read(f"{number}.json", Finished)

    def commit(self, number: int, records: Sequence[Record], ends_in: Part | None = None) -> None:
        self.check()
        if not self.place.exists(self.name(f"{number}.json")):
            self._write(f"{number}.json", Finished(list(records), ends_in))

    def publish(self, plan: Plan) -> list[Record]:
        """Gives all parts' shards their names in the folder, and writes the manifest. It can be run again."""
        with ThreadPoolExecutor(self.place.moves_at_once) as threads:
            parts = threads.map(self.finished, range(len(self.done() if plan.parts is None else plan.parts)))
            records = [record for part in parts for record in part.records]
        if not records:
            self.discard()
            return []
        claim = (True, None) if plan.replaces else (False, self.number)
        with closing(folder := WrittenFolder(self.place, *claim)):
            folder.inputs = plan.inputs
            folder.publish_staged(records)
            folder.finish()
        self.remove()
        return folder.records

    def remove(self) -> None:
        for name in (self.name(_PLAN), self.folder):  # Without its plan, the rest is only litter.
            self.place.remove(name)

    def discard(self) -> None:
        """Leaves the folder as it was before."""
        self.place.remove(mark_of(self.number))
        self.remove()


class StagedShards:
    """A writer's `Folder` for one attempt at a part, or with None at all of them."""

    def __init__(self, staging: Staging, part: int | None, *, replaces: bool) -> None:
        self._staging, self._attempt, self._is_part = staging, uuid4().hex, part is not None
        self.key_prefix = f"{0 if replaces else staging.number:03d}" + ("" if part is None else f"-{part:05d}")
        self.records: list[Record] = []
        if not staging.is_current:
            raise StreamloadError(
                f"this process does not find the unfinished save in {staging.place}. Unless another save has taken its "
                "place, not all workers share that folder; choose one on a shared disk or in a store"
            )

    def next_shard(self, suffix: str) -> tuple[str, str]:
        self._staging.check()
        name = self._staging.name(f"{self._attempt}-{len(self.records)}{suffix}")
        return name, self._staging.place.scratch(name)

    def publish(self, record: Record, path: str) -> None:
        self._staging.place.keep(path, record.name)
        self.records.append(record)

    def finish(self) -> None:
        """`Staging.commit` does that."""

    def abandon(self) -> None:
        for record in self.records if self._is_part else ():
            self._staging.place.remove(record.name)
