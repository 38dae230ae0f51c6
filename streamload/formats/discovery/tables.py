"""Finds the table that a file belongs to. A table's folder also holds deleted and unfinished writes."""

import importlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from streamload.errors import DeniedError, NotFoundError, StorageError, StreamloadError
from streamload.formats.discovery.partitions import is_partition
from streamload.formats.discovery.roots import Files, Root, is_hidden, parts, shown
from streamload.formats.parquet.file import ParquetReader
from streamload.formats.reader import Shard
from streamload.formats.tables.file import LiveFile, TableFileReader
from streamload.storage import local, patterns
from streamload.storage.file import Entry
from streamload.storage.store import Listing, Store
from streamload.storage.urls import Url, is_url

_MARK = re.compile(
    r"/(?:(?P<Delta>_delta_log/)|(?P<Iceberg>metadata/[^/]*\.metadata\.json(\.gz)?$)|(?P<Hudi>\.hoodie/)"
    r"|(?P<Lance>_versions/[^/]*\.manifest$)|(?P<Paimon>snapshot/snapshot-\d+$)"
    r"|(?P<DuckLake>ducklake-[^/]*-delete\.parquet$)|(?P<Spark>_temporary/\d+/))"
)
_LOGS = {
    "_delta_log/": re.compile(r"\.parquet$"),
    "metadata/": re.compile(r"\.parquet$"),
    ".hoodie/": re.compile(r"_\d+-\d+-\d+_\d+\.parquet$"),
    "snapshot/": re.compile(r"/bucket-\d+/"),
    "_temporary/": re.compile(r"^/.*/part-"),
}
"""The folders that may lie above a glob or a partition, each with the paths of files for which it is looked for."""
_ABSOLUTE = re.compile(r"/|[\w+]+:/")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}[^/]*$")


@dataclass(frozen=True, eq=False)
class _Table:
    folder: str
    """Its absolute path or URL, with a slash at the end."""
    live: dict[str, LiveFile]
    """By their names below the folder."""
    outside: dict[Entry, LiveFile]

    def name(self, entry: Entry) -> str:
        return "/".join(parts(entry.url)[len(_names(self.folder)) :])


class Tables:
    """The Delta and Iceberg tables that one call of `read` meets. Those of other tools are refused."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._tables: dict[str, _Table] = {}
        self._named: defaultdict[_Table, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
        """Those of each table's files that were given by name: the ones that are not live, and the live ones."""
        self._owner, self._probe = cache(self._find_owner), cache(self._look_for)

    def pinned(self, path: str) -> list[Listing]:
        """If the path is an Iceberg table's metadata file, the table's folder without its other versions."""
        if not (mark := _MARK.search("/" + path)) or mark.lastgroup != "Iceberg":
            return []
        [listing], own = self._store.list(path[: mark.start()] or "."), mark[0]
        entries = [each for each in listing.entries if each.name.endswith(own) or ".metadata.json" not in each.name]
        return [replace(listing, entries=entries)] if any(each.name.endswith(own) for each in entries) else []

    def named(self, shard: Shard) -> Shard:
        """A named file that is not live may be of an older version, unless the list is just all of a folder."""
        asks = shard.reader is ParquetReader and not Url.parse(shard.entry.url).is_web
        table = self._table_of(shard.entry, "", ("_delta_log/", "metadata/")) if asks else None
        if not table:
            return shard
        name, (dead, live) = table.name(shard.entry), self._named[table]
        (live if name in table.live else dead).add(name)
        if dead and len(live) == len(table.live) > 0:
            raise StreamloadError(
                f"the list has every live file of the table {_shown(table.folder)}, and also {min(dead)}, whose "
                "rows were deleted or rewritten. Give read() the table's folder"
            )
        return _shard(shard.entry, table.live[name]) if name in table.live else shard

    def split_off(self, listing: Listing, path: str) -> tuple[list[Shard] | None, Listing]:
        """The live files of the tables in or above a listing, or None without a table, and the files beside those."""
        root, listed = Root.of(path, listing), ""
        if listing.kind == "folder" and listing.entries:
            listed = _folder_above(listing.entries[0], root.name(listing.entries[0]))
        # A glob may match only some of a log, but any file of DuckLake's deletions tells enough.
        self._open_marked({root.name(each): each for each in listing.entries if listed or "ducklake-" in each.name})
        inside: defaultdict[_Table, Files] = defaultdict(dict)
        rest, shards = [], []
        for entry in listing.entries:
            if table := self._table_of(entry, listed):
                inside[table][table.name(entry)] = entry
            else:
                rest.append(entry)
        for table, files in inside.items():
            for name in sorted(table.live.keys() - files.keys()):
                if self._would_list(table.folder, name, listed, path):
                    raise NotFoundError(f"{name} is a live file of the table {_shown(table.folder)}, and is missing")
            shards += [_shard(entry, table.live[name]) for name, entry in files.items() if name in table.live]
            if listed and table.folder.startswith(listed):
                above = "".join(f"{name}/" for name in _names(table.folder)[len(_names(listed)) :])
                for entry, live in table.outside.items():
                    shards.append(replace(_shard(entry, live), name=above + parts(entry.name)[-1]))
        return shards if inside else None, replace(listing, entries=rest)

    def _would_list(self, folder: str, name: str, listed: str, path: str) -> bool:
        """Whether a file below a folder would be in the listing of the folder `listed`, or else of a glob."""
        own = [*_names(folder), *name.split("/")]
        if listed:
            return own[: len(above := _names(listed))] == above
        return patterns.matches(own, parts(self._store.entry(path).url))

    def _table_of(self, entry: Entry, listed: str, logs: Iterable[str] = _LOGS) -> _Table | None:
        """Its table. Those within the folder `listed` are known already, and the logs of others are looked for."""
        # These tools put a UUID into their files' names, which spares most remote folders the requests.
        likely = _UUID.search(entry.name) or (entry.name.endswith(".parquet") and not entry.remote)
        if not likely and not self._tables:
            return None
        own = tuple(log for log in logs if likely and _LOGS[log].search(entry.url))
        return self._owner(os.path.dirname(entry.url), entry.remote, listed, own)

    def _find_owner(self, folder: str, remote: bool, listed: str, logs: tuple[str, ...]) -> _Table | None:
        """The nearest table at or above a folder."""
        start, child = folder, ""
        while not folder.endswith((":", "/", os.sep)):
            own, name = folder + ("/" if remote else os.sep), os.path.basename(folder)
            if not (listed and own.startswith(listed)) and not (remote and is_partition(name)):
                for log in logs:
                    if log != "metadata/" or child == "data":  # Many folders that are no table have one of that name.
                        self._probe(own, log, remote)
            if own in self._tables:
                return self._tables[own]
            folder, child = os.path.dirname(folder), name
        real = os.path.realpath(start) if logs and not remote else start
        if real != start and (table := self._owner(real, False, "", logs)):
            raise StreamloadError(f"{start} is a link into the table {_shown(table.folder)}; read {real} instead")
        return None

    def _look_for(self, folder: str, log: str, remote: bool) -> None:
        if not remote and not os.path.isdir(folder + log):
            return
        files = {}
        # A web server need not list folders, and a URL may be too short to name one.
        with suppress(StorageError if Url.parse(folder).is_web else NotFoundError, DeniedError, ValueError):
            [listing] = self._store.list(folder + log)
            files = {log + Root.above(listing.root).name(entry): entry for entry in listing.entries}
        if log != "_temporary/" or not os.path.exists(folder + "_SUCCESS"):
            self._open_marked(files)

    def _open_marked(self, files: Files) -> None:
        """Opens each table whose log is among a folder's files."""
        marks: dict[tuple[str, str], str] = {}
        for name in files:
            if (match := _MARK.search("/" + name)) and not is_hidden(prefix := name[: match.start()]):
                marks.setdefault((prefix, str(match.lastgroup)), name)
        for (prefix, tool), mark in sorted(marks.items()):
            folder = _folder_above(files[mark], mark.removeprefix(prefix))
            if tool in ("Delta", "Iceberg"):
                own = {name.removeprefix(prefix): entry for name, entry in files.items() if name.startswith(prefix)}
                self._tables[folder] = self._tables.get(folder) or self._open(tool, folder, own)
            elif tool != "Spark":
                export = f"Export it to Parquet with {tool}, or give its live files by name"
                raise StreamloadError(
                    f"{_shown(folder)} is a {tool} table, as {files[mark].name} shows, and its files are not just its "
                    f"rows. {'Give wrap(lance.dataset(path))' if tool == 'Lance' else export}"
                )
            elif prefix + "_SUCCESS" not in files:
                raise StreamloadError(
                    f"{_shown(folder)} is unfinished: it has _temporary and no _SUCCESS, so the Spark job is still "
                    "running, or failed. Wait for it, or write the folder again"
                )

    def _open(self, tool: str, folder: str, files: Files) -> _Table:
        def read(name: str) -> bytes:
            if name not in files:
                raise NotFoundError(f"{name} belongs to the {tool} table {_shown(folder)}, and is missing")
            return self._store.read(files[name])

        try:
            module = importlib.import_module(f"streamload.formats.tables.{tool.lower()}")
        except ImportError as error:
            message = f"to read the {tool} table {_shown(folder)}, pip install 'streamload[{tool.lower()}]'"
            raise ImportError(message) from error
        table = _Table(folder, {}, {})
        try:
            for path, live in sorted(module.live_files(files, read).items()):
                if not _ABSOLUTE.match(path):
                    table.live[path] = live
                elif (entry := self._elsewhere(path, folder)).url.startswith(folder):
                    table.live[table.name(entry)] = live
                else:
                    table.outside[entry] = live
        except StreamloadError:
            raise
        except Exception as error:  # The libraries have many kinds of error for a log that they do not accept.
            advice = "" if isinstance(error, LookupError) else ". Export its rows to Parquet, and read that"
            raise StreamloadError(f"cannot read the {tool} table {_shown(folder)}: {error}{advice}") from error
        return table

    def _elsewhere(self, path: str, folder: str) -> Entry:
        """The file at an absolute path. A log must not lead to another host, or from a remote table to this disk."""
        entry = self._store.entry(re.sub(r"^s3[an]:", "s3:", re.sub(r"^file:/+", "/", path)))
        if entry.remote != is_url(folder) or (entry.remote and Url.parse(entry.url)[:2] != Url.parse(folder)[:2]):
            raise ValueError(f"its file {entry.name} lies in another store")
        return entry if entry.remote else local.entry(entry.url)


def _shard(entry: Entry, live: LiveFile) -> Shard:
    return Shard(entry, TableFileReader, info=live, partition=live.partition)


def _shown(folder: str) -> str:
    return shown(folder)[:-1]


def _names(folder: str) -> list[str]:
    return parts(folder + "_")[:-1]


def _folder_above(entry: Entry, name: str) -> str:
    """The folder below which an entry has this name, with a slash at the end."""
    separator = "/" if entry.remote else os.sep
    return entry.url.rsplit(separator, name.count("/") + 1)[0] + separator
