"""From the paths that a user gives to shards, without opening them."""

import os
import re
from collections.abc import Sequence

from streamload.arguments import choice
from streamload.errors import NotFoundError
from streamload.formats.names import READERS, TOKEN_DTYPES, kind_of
from streamload.formats.reader import Shard
from streamload.storage.file import Entry
from streamload.storage.store import Listing, Store

_HIDDEN = re.compile(r"(?:^|[/\\])[._]")
_NO_DATA = re.compile(
    r"(readme|licen[cs]e|notice|checksums|(md5|sha\d+)sums)\b|.*\.(md|crc|md5|sha\d+|tmp|lock)$", re.I
)
# Suffixes that also serve for settings, statistics and weights beside the real shards.
_WEAK = ("npy", "bin", "idx", "json")


def discover(paths: Sequence[str], store: Store, format: str | None) -> list[Shard]:
    """The shards that the paths stand for, in order. Blocks."""
    if format is not None:
        choice("format", format, *READERS)
    finder, shards = _Finder(store, format), []
    for path in paths:
        for listing in finder.listings(path):
            shards += finder.shards(listing, path)
    if not paths:
        raise NotFoundError("no path was given")
    return shards


def _base(name: str) -> str:
    return os.path.basename(name)


class _Finder:
    def __init__(self, store: Store, format: str | None) -> None:
        self._store, self._format = store, format
        self._has_indexes: dict[str, bool] = {}

    def listings(self, path: str) -> list[Listing]:
        try:
            return self._store.list(path)
        except NotFoundError:
            if self._format != "megatron" or kind_of(path):
                raise
            return self._store.list(path + ".bin")  # Megatron names a data set by its prefix

    def shards(self, listing: Listing, path: str) -> list[Shard]:
        if listing.kind == "named":
            return [self._shard(entry, kind_of(entry.name)) for entry in listing.entries]
        chosen = self._choose(_visible(listing), path)
        if not chosen:
            found = ", ".join(_base(entry.name) for entry in listing.entries[:5]) or "nothing"
            raise NotFoundError(f"no shard in {path}, which has {found}. If these are shards, give their format=")
        indexes = {entry.name[:-4]: entry for entry, kind in chosen if kind == "idx"}
        data = {entry.name[:-4] for entry, kind in chosen if kind == "bin"} if indexes else ()
        return [
            self._shard(entry, kind, indexes if listing.kind == "folder" or indexes else None)
            for entry, kind in chosen
            if kind != "idx" or entry.name[:-4] not in data
        ]

    def _choose(self, entries: list[Entry], path: str) -> list[tuple[Entry, str | None]]:
        """The files of a folder or glob that are shards."""
        known = [(entry, kind_of(entry.name)) for entry in entries]
        present = {kind for _, kind in known}
        for kinds in self._preferences():
            if kinds & present:
                chosen = [(entry, kind) for entry, kind in known if kind in kinds]
                if len(kinds & present - {"idx"}) > 1:
                    _refuse_twins(chosen, path)
                return [(entry, kind) for entry, kind in chosen if kind or not _NO_DATA.match(_base(entry.name))]
        return []

    def _preferences(self) -> list[set[str | None]]:
        """Sets of kinds. The first that has any file gives the shards."""
        if self._format is None:
            return [set(READERS) - set(_WEAK), {"npy", "bin", "idx"}, {"json"}]
        own: list[set[str | None]]
        if self._format == "megatron":
            own = [{"bin", "idx"}]
        elif self._format == "llm.c" or self._format in TOKEN_DTYPES:
            own = [{"bin"}, {"npy"}]
        else:
            own = [{self._format}, {"json"}] if self._format == "jsonl" else [{self._format}]
        return [*own, {None}, {*READERS, "bin"}]

    def _shard(self, entry: Entry, kind: str | None, indexes: dict[str, Entry] | None = None) -> Shard:
        format = self._format or {"json": "jsonl", "idx": "megatron"}.get(kind or "", kind)
        if format == "bin":
            format = "megatron" if self._has_index(entry, indexes) else "llm.c"
        if format is None:
            raise ValueError(f"the name {entry.name} does not tell its format; give format= as one of {list(READERS)}")
        if format != "megatron":
            return Shard(entry, READERS[format], info=format if format in TOKEN_DTYPES else None)
        if kind == "idx":
            return Shard(self._partner(entry, ".bin"), READERS[format], sidecars=(entry,))
        index = (indexes or {}).get(entry.name[:-4]) or self._partner(entry, ".idx")
        return Shard(entry, READERS[format], sidecars=(index,))

    def _partner(self, entry: Entry, suffix: str) -> Entry:
        return self._store.sibling(entry, os.path.splitext(_base(entry.name))[0] + suffix)

    def _has_index(self, entry: Entry, indexes: dict[str, Entry] | None) -> bool:
        if indexes is not None:
            return entry.name[:-4] in indexes
        folder = os.path.dirname(entry.name)  # one request for a folder, not for each shard
        if folder not in self._has_indexes:
            try:
                self._has_indexes[folder] = bool(self._store.list(self._partner(entry, ".idx").url))
            except NotFoundError:
                self._has_indexes[folder] = False
        return self._has_indexes[folder]


def _visible(listing: Listing) -> list[Entry]:
    """Without hidden files and those of Spark and the like, which start with an underscore."""
    if listing.kind == "folder":
        return [entry for entry in listing.entries if not _HIDDEN.search(entry.name[len(listing.root) :])]
    return [entry for entry in listing.entries if not _base(entry.name).startswith((".", "_"))] or listing.entries


def _refuse_twins(chosen: list[tuple[Entry, str | None]], path: str) -> None:
    """One name in two formats is the same data twice, or data and its metadata."""
    seen: dict[str, tuple[Entry, str | None]] = {}
    for entry, kind in chosen:
        stem = entry.name[: entry.name.find(".", len(entry.name) - len(_base(entry.name)))]
        twin, other = seen.setdefault(stem, (entry, kind))
        if other != kind and "idx" not in (kind, other):
            raise ValueError(
                f"{path} has both {_base(twin.name)} and {_base(entry.name)}; choose with format= or with a glob"
            )
