"""Makes a shard of each chosen file: its reader, and the files and records that go with it."""

import os
from os.path import basename, dirname

from streamload.errors import DeniedError, NotFoundError, StreamloadError, printable
from streamload.formats.discovery.indexes import checked, mds_shard, named_index
from streamload.formats.discovery.names import FOR_MEDIA, MEDIA, READERS, TOKEN_DTYPES, Format, kind_of
from streamload.formats.discovery.written import WrittenFolders
from streamload.formats.function import FunctionReader
from streamload.formats.reader import Shard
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
        self.written = WrittenFolders(store)

    def chosen(self, entries: list[Entry], *, whole_folder: bool) -> list[Shard]:
        """The shards for files of a folder or glob. A Megatron `.bin` and its `.idx` make one."""
        entries = [entry for entry in entries if not self.written.is_left_over(entry)]
        if self._function:
            return [self.shard(entry) for entry in entries]
        known = [(entry, kind_of(entry.name)) for entry in entries]
        indexes = {entry.name[:-4]: entry for entry, kind in known if kind == "idx"}
        data = {entry.name[:-4] for entry, kind in known if kind == "bin"} if indexes else ()
        return [
            self.shard(entry, indexes if whole_folder or indexes else None)
            for entry, kind in known
            if kind != "idx" or entry.name[:-4] not in data
        ]

    def named(self, entry: Entry) -> list[Shard]:
        """The shards for a file that was given by name: itself, or those that it lists if it is an index."""
        if self.written.is_left_over(entry):
            raise StreamloadError(f"{entry.name} is left over from an overwrite that was cut off; read its folder")
        if not self._function and (shards := named_index(entry, self._store)):
            return shards
        return [self.shard(entry)]

    def shard(self, entry: Entry, indexes: dict[str, Entry] | None = None) -> Shard:
        """The shard that one file is, whatever else its folder holds."""
        if self._function:
            return Shard(entry, FunctionReader, info=self._function)
        kind = kind_of(entry.name)
        format = self._format or {"json": "jsonl", "idx": "megatron"}.get(kind or "", kind)
        if format == "bin":
            format = "megatron" if self._has_index(entry, indexes) else "llm.c"
        if format is None:
            if not self._exists(entry):
                raise NotFoundError(f"no file matches {entry.name}")
            if MEDIA.search(entry.name):
                raise ValueError(f"{printable(entry.name)} is no shard. {FOR_MEDIA}")
            is_web = entry.remote and Url.parse(entry.name).is_web
            raise ValueError(
                f"the name {printable(entry.name)} does not tell its format; give format= as a function, or one of "
                + str(list(READERS))
                + (". If it is a folder, end its URL with /" if is_web else "")
            )
        if format == "mds":
            return mds_shard(entry)
        if format == kind and (record := self.written.record(entry)):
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
        folder = dirname(entry.name)  # one request for a folder, not for each shard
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
