"""One writer's part in a folder that others may be writing too."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from streamload.errors import ShardError, StreamloadError, printable
from streamload.formats.discovery.names import kind_of
from streamload.formats.discovery.roots import is_hidden
from streamload.formats.reader import Shard
from streamload.formats.written import manifest
from streamload.formats.written.manifest import (
    MANIFEST,
    SHARD_NAME,
    STAGED,
    UNFINISHED,
    Inputs,
    Manifest,
    Record,
    owner,
)
from streamload.writing.place import Place

_SHARDS = ("arrow", "parquet", "jsonl", "tar", "mds")


def stored_manifest(place: Place) -> Manifest:
    return manifest.parse(place.path(MANIFEST), place.read(MANIFEST)) if place.exists(MANIFEST) else Manifest()


def mark_of(number: int) -> str:
    return f"{UNFINISHED}{number:03d}"


def next_writer(place: Place, overwrite: bool | None) -> tuple[int, bool]:
    """The number for one more writer, and whether it replaces others' files. It raises if the folder is taken."""
    present = place.names()
    names = [name for name in present if owner(name) >= 0]
    try:
        names += [record.name for record in stored_manifest(place).records]
    except ShardError:
        if not overwrite:
            raise
    visible = [name for name in names if not name.startswith(".")]
    visible += [name for name in present if kind_of(name) in _SHARDS and not is_hidden(name)]
    if visible and overwrite is None:
        raise FileExistsError(printable(_taken(place, visible, present)))
    return 1 + max(map(owner, names), default=-1), bool(overwrite and (names or MANIFEST in present))


class WrittenFolder:
    """One writer's claim on a folder: a number that its files carry, and a mark that stays until `finish`.

    A writer that replaces shards hides its mark and its files until it finishes, so that readers see the old data.
    With `number`, it goes on with an earlier claim that replaces nothing.
    """

    def __init__(self, place: Place, overwrite: bool | None, number: int | None = None) -> None:
        self._place, self._overwrite, self._while_open = place, overwrite, ExitStack()
        self.records: list[Record] = []
        self.inputs: Inputs | None = None
        """What the manifest is to tell of the data set that was saved."""
        with place.lock():
            self.number, self._replaces = next_writer(place, overwrite) if number is None else (number, False)
            self._mark = "." * self._replaces + mark_of(self.number)
            place.touch(self._mark)
            self._while_open.enter_context(place.as_open_writer())

    def _owned(self) -> list[str]:
        """The files that any writer has made, with the marks last."""
        names = (name for name in self._place.names() if owner(name) >= 0)
        return sorted(names, key=lambda name: (UNFINISHED in name, name))

    def _store(self, records: list[Record], ignored: list[str], inputs: dict[str, Inputs]) -> None:
        writers, kept = 1 + max([self.number, *map(owner, self._owned())]), {owner(each.name) for each in records}
        inputs = {number: each for number, each in inputs.items() if int(number) in kept}
        content = Manifest(sorted(records, key=lambda record: owner(record.name)), ignored, writers, inputs)
        self._place.write(MANIFEST, manifest.serialise(content), by_way_of=_hidden(MANIFEST))

    def _with_own(self, inputs: dict[str, Inputs]) -> dict[str, Inputs]:
        own = str(owner(self.records[0].name)) if self.records else ""
        others = {number: each for number, each in inputs.items() if number != own}
        return others | ({own: self.inputs} if own and self.inputs else {})

    @property
    def key_prefix(self) -> str:
        """What sets this writer's made-up keys apart from those of the others whose shards stay."""
        return f"{0 if self._replaces else self.number:03d}"

    def next_shard(self, suffix: str) -> tuple[str, str]:
        """The next shard's name, and the local path at which it is written."""
        name = f"part-{self.number:03d}-{len(self.records):05d}{suffix}"
        return name, self._place.scratch(_hidden(name))

    def publish(self, record: Record, path: str) -> None:
        """Keeps a finished shard's record for the manifest, and gives it its name unless it has to wait for that."""
        self._place.keep(path, _hidden(record.name))
        with self._place.lock():
            self._renew_claim()
            if not self._replaces:
                self._place.move(_hidden(record.name), record.name)
        self.records.append(record)

    def publish_staged(self, records: Sequence[Record]) -> None:
        """Publishes shards that lie elsewhere in the folder under their records' names. It can be run again."""
        digits = max(5, len(str(len(records))))  # Readers sort the names as text.
        self.records = [
            replace(each, name=f"part-{self.number:03d}-{at:0{digits}d}.{os.path.basename(each.name).split('.', 1)[1]}")
            for at, each in enumerate(records)
        ]

        def bring(staged: Record, record: Record) -> None:
            if self._replaces:  # If that is cut off, a new claim begins again from the staged files.
                return self._place.copy(staged.name, _hidden(record.name))
            try:
                return self._place.move(staged.name, record.name)
            except FileNotFoundError:
                if not self._place.exists(record.name):
                    raise

        with ThreadPoolExecutor(self._place.moves_at_once) as threads:
            list(threads.map(bring, records, self.records))

    def _renew_claim(self) -> None:
        """Raises if a later writer has removed this one's files, or has done the overwriting in its place."""
        exists = self._place.exists
        if not exists(self._mark) and (self._overwrite or not all(exists(each.name) for each in self.records)):
            raise replaced_error(self._place)
        self._place.touch(self._mark)

    def finish(self) -> None:
        """Records the shards, and takes the mark away."""
        with self._place.lock():
            self._renew_claim()
            if self._replaces:
                self._replace([name for name in self._owned() if owner(name) < self.number])
                has_only_own_files = all(owner(name) == self.number for name in self._owned())
                if self._place.open_writers() <= 1 and has_only_own_files and self.number != 0:
                    self._renumber()
            else:
                self._add()
            self._place.remove(self._mark)
            self._while_open.close()

    def abandon(self) -> None:
        """Leaves the old data as it was, or else the folder marked as unfinished, with its whole shards recorded."""
        with self._place.lock():
            self._while_open.close()
            if self._replaces:
                for name in self._owned():
                    if owner(name) == self.number and name.startswith("."):
                        self._place.remove(name)
            elif self._place.exists(self._mark):
                self.inputs = None
                self._add()

    def close(self) -> None:
        """Leaves all as it is, for a later claim to go on with."""
        self._while_open.close()

    def _add(self) -> None:
        stored = stored_manifest(self._place)
        records = [record for record in stored.records if owner(record.name) != self.number] + self.records
        ignored = [name for name in stored.ignored if owner(name) != self.number]
        self._store(records, ignored, self._with_own(stored.inputs))

    def _replace(self, old: list[str]) -> None:
        """Swaps the shards. Wherever it is cut off, the manifest tells readers to take all the old or all the new."""
        if not self.records and any(map(SHARD_NAME.fullmatch, old)):
            raise StreamloadError(f"there is no sample, so nothing was saved, and {self._place} keeps its old shards")
        stored = Manifest()
        with suppress(ShardError):  # A damaged manifest keeps readers out by itself.
            stored = stored_manifest(self._place)
            self._store(stored.records, stored.ignored + [record.name for record in self.records], stored.inputs)
        for record in self.records:
            self._place.move(_hidden(record.name), record.name)
        records = self.records + [record for record in stored.records if owner(record.name) > self.number]
        later, inputs = [name for name in stored.ignored if owner(name) > self.number], self._with_own(stored.inputs)
        self._store(records, later + list(filter(SHARD_NAME.fullmatch, old)), inputs)
        for name in old:
            self._place.remove(name)
        self._store(records, later, inputs)

    def _renumber(self) -> None:
        """Gives the shards the names of a first writing. A sample's side of a split, and a state, go by those."""
        old = [record.name for record in self.records]
        self.records = [replace(each, name="part-000-" + each.name.split("-", 2)[2]) for each in self.records]
        for name, record in zip(old, self.records, strict=True):
            self._place.copy(name, _hidden(record.name))
        self._replace(old)


def _hidden(name: str) -> str:
    return f".{name}.tmp"


def replaced_error(place: Place) -> StreamloadError:
    return StreamloadError(
        f"a later Writer with overwrite=True has replaced what this one wrote to {place}. "
        "Give overwrite=False to writers that share a folder"
    )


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


def _taken(path: Place, names: list[str], present: list[str]) -> str:
    """Why a folder with these files of other writers is refused."""
    if all(owner(name) < 0 for name in names):
        return (
            f"{path} has shards of another tool, such as {names[0]}, which would be read with the new ones. Write to "
            "another folder, or give overwrite=False to add to them"
        )
    if any(name.startswith(STAGED) for name in present):
        return (
            f"{path} is unfinished: its save is still running, or failed. Give resume=True to do the rest, or "
            "overwrite=True to write it again"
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
