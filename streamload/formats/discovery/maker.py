"""Makes a shard of each chosen file: its reader, and the files and records that go with it."""

import glob
import os
from os.path import basename

from streamload.errors import DeniedError, NotFoundError
from streamload.formats.discovery.indexes import checked, mds_shard, named_index, refuse_unfinished
from streamload.formats.discovery.names import FOR_MEDIA, MEDIA, READERS, TOKEN_DTYPES, Format, kind_of
from streamload.formats.function import FunctionReader
from streamload.formats.reader import Shard
from streamload.formats.written import manifest
from streamload.formats.written.manifest import MANIFEST, SHARD_NAME, UNFINISHED, Record
from streamload.storage import local
from streamload.storage.file import Entry
from streamload.storage.store import Store
from streamload.storage.tasks import run_blocking
from streamload.storage.urls import Url


class ShardMaker:
    """Tells the files' formats. It remembers what it learnt of each folder."""

    def __init__(self, store: Store, format: Format) -> None:
        self._store = store
        self._function = format if callable(format) else None
        self._format = None if callable(format) else format
        self._has_indexes: dict[str, bool] = {}
        self._records: dict[str, dict[str, Record]] = {}

    def chosen(self, entries: list[Entry], *, whole_folder: bool) -> list[Shard]:
        """The shards for files of a folder or glob. A Megatron `.bin` and its `.idx` make one."""
        if self._function:
            return [self._shard(entry, None) for entry in entries]
        known = [(entry, kind_of(entry.name)) for entry in entries]
        indexes = {entry.name[:-4]: entry for entry, kind in known if kind == "idx"}
        data = {entry.name[:-4] for entry, kind in known if kind == "bin"} if indexes else ()
        return [
            self._shard(entry, kind, indexes if whole_folder or indexes else None)
            for entry, kind in known
            if kind != "idx" or entry.name[:-4] not in data
        ]

    def named(self, entry: Entry) -> list[Shard]:
        """The shards for a file that was given by name: itself, or those that it lists if it is an index."""
        if basename(entry.name) == MANIFEST and not entry.remote:
            for mark in local.match(glob.escape(os.path.join(os.path.dirname(entry.name), UNFINISHED)) + "*"):
                refuse_unfinished(mark)
        if not self._function and (shards := named_index(entry, self._store)):
            return shards
        return [self._shard(entry, kind_of(entry.name))]

    def _record(self, entry: Entry) -> Record | None:
        """The manifest's record of a shard that was given by name or by a glob, if `Writer` made it."""
        if not SHARD_NAME.fullmatch(basename(entry.name)):
            return None
        if (folder := os.path.dirname(entry.name)) not in self._records:
            index = self._store.sibling(entry, MANIFEST)
            try:
                data = self._store.read(index)
            except (NotFoundError, DeniedError):  # the shards may have been copied, or signed for, without it
                self._records[folder] = {}
            else:
                self._records[folder] = {record.name: record for record in manifest.parse(index.name, data)}
        return self._records[folder].get(basename(entry.name))

    def _shard(self, entry: Entry, kind: str | None, indexes: dict[str, Entry] | None = None) -> Shard:
        if self._function:
            return Shard(entry, FunctionReader, info=self._function)
        format = self._format or {"json": "jsonl", "idx": "megatron"}.get(kind or "", kind)
        if format == "bin":
            format = "megatron" if self._has_index(entry, indexes) else "llm.c"
        if format is None:
            if not self._exists(entry):
                raise NotFoundError(f"no file matches {entry.name}")
            if MEDIA.search(entry.name):
                raise ValueError(f"{entry.name} is no shard. {FOR_MEDIA}")
            is_web = entry.remote and Url.parse(entry.name).is_web
            raise ValueError(
                f"the name {entry.name} does not tell its format; give format= as a function, or one of {list(READERS)}"
                + (". If it is a folder, end its URL with /" if is_web else "")
            )
        if format == "mds":
            return mds_shard(entry)
        if format == kind and "part-" in entry.name and (record := self._record(entry)):
            return checked(entry, record)
        if format != "megatron":
            return Shard(entry, READERS[format], info=format if format in TOKEN_DTYPES else None)
        if kind == "idx":
            return Shard(self._partner(entry, ".bin"), READERS[format], sidecars=(entry,))
        index = (indexes or {}).get(entry.name[:-4]) or self._partner(entry, ".idx")
        return Shard(entry, READERS[format], sidecars=(index,))

    def _partner(self, entry: Entry, suffix: str) -> Entry:
        """The file beside this one that has the same stem and this suffix."""
        return self._store.sibling(entry, os.path.splitext(basename(entry.name))[0] + suffix)

    def _has_index(self, entry: Entry, indexes: dict[str, Entry] | None) -> bool:
        """Whether a Megatron `.idx` lies beside a `.bin`."""
        if indexes is not None:
            return entry.name[:-4] in indexes
        folder = os.path.dirname(entry.name)  # one request for a folder, not for each shard
        if folder not in self._has_indexes:
            self._has_indexes[folder] = self._exists(self._partner(entry, ".idx"))
        return self._has_indexes[folder]

    def _exists(self, entry: Entry) -> bool:
        if not entry.remote:
            return os.path.exists(entry.url)

        async def probe() -> None:
            async with self._store.connect() as session:
                await session.open(entry)

        try:
            run_blocking(probe)
        except (NotFoundError, DeniedError):
            return False
        return True
