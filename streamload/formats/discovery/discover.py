"""From the paths that a user gives to shards, without opening them."""

import glob
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from os.path import basename
from typing import Any

from streamload.arguments import choice
from streamload.errors import DeniedError, NotFoundError
from streamload.formats.compression import named_codec
from streamload.formats.discovery.indexes import INDEXES, checked, listed_shards, mds_shard, refuse_unfinished
from streamload.formats.discovery.names import READERS, TOKEN_DTYPES, kind_of
from streamload.formats.discovery.roots import Root, shown
from streamload.formats.discovery.splits import splits_by_name
from streamload.formats.reader import Shard
from streamload.formats.written import manifest
from streamload.formats.written.manifest import MANIFEST, SHARD_NAME, UNFINISHED, Record
from streamload.storage import local
from streamload.storage.file import Entry
from streamload.storage.store import Listing, Store
from streamload.storage.tasks import run_blocking

# Spark and its like start the names of their own files with an underscore.
_HIDDEN = re.compile(r"[/\\][._]")
_NO_DATA = re.compile(
    r"(readme|licen[cs]e|notice|checksums|(md5|sha\d+)sums)\b|.*\.(md|crc|md5|sha\d+|tmp|lock)$", re.I
)
# Suffixes that also serve for settings, statistics and weights beside the real shards.
_WEAK = ("npy", "bin", "idx", "json")


def discover(
    paths: Sequence[str], store: Store, format: str | Callable[..., Any] | None, split: str | None = None
) -> list[Shard]:
    """The shards that the paths stand for, in order. It does blocking I/O."""
    if format is not None and not callable(format):
        choice("format", format, *READERS)
    if not paths:
        raise NotFoundError("no path was given")
    finder, shards = _Finder(store, format), []
    for path in paths:
        for listing in finder.listings(path):
            found, root = finder.shards(listing, path), Root(path, listing)
            shards += [replace(shard, name=root.name(shard.entry)) for shard in found]
    if split is None:
        return shards
    splits = splits_by_name([shard.name for shard in shards]) or {"train": list(range(len(shards)))}
    if split not in splits:
        raise ValueError(f"{shown(paths[0])} has no split {split!r}, only {', '.join(splits)}")
    return [shards[position] for position in splits[split]]


class _Finder:
    """Picks the shards from listings and tells their formats. It remembers what it learnt of each folder."""

    def __init__(self, store: Store, format: str | Callable[..., Any] | None) -> None:
        self._store = store
        self._function, self._format = (format, None) if callable(format) else (None, format)
        self._has_indexes: dict[str, bool] = {}
        self._records: dict[str, dict[str, Record]] = {}

    def listings(self, path: str) -> list[Listing]:
        try:
            return self._store.list(path)
        except NotFoundError:
            if self._format != "megatron" or kind_of(path):
                raise
            return self._store.list(path + ".bin")  # Megatron names a data set by its prefix

    def shards(self, listing: Listing, path: str) -> list[Shard]:
        if self._function:
            from streamload.formats.function import FunctionReader

            return [Shard(entry, FunctionReader, info=self._function) for entry in _any_files(listing, path)]
        if listing.kind == "named":
            return [shard for entry in listing.entries for shard in self._named(entry)]
        listed, entries = self._listed(listing) if listing.kind == "folder" else ([], _visible_matches(listing.entries))
        chosen = self._choose(entries, path, strict=bool(listed))
        if not chosen and not listed:
            found = ", ".join(basename(entry.name) for entry in listing.entries[:5]) or "nothing"
            raise NotFoundError(
                f"no shard in {shown(path)}, which has {found}. If these are shards, give their format="
            )
        indexes = {entry.name[:-4]: entry for entry, kind in chosen if kind == "idx"}
        data = {entry.name[:-4] for entry, kind in chosen if kind == "bin"} if indexes else ()
        return listed + [
            self._shard(entry, kind, indexes if listing.kind == "folder" or indexes else None)
            for entry, kind in chosen
            if kind != "idx" or entry.name[:-4] not in data
        ]

    def _named(self, entry: Entry) -> list[Shard]:
        """The shards for a file that was given by name: itself, or those that it lists if it is an index."""
        if basename(entry.name) == MANIFEST and not entry.remote:
            for mark in local.match(glob.escape(os.path.join(os.path.dirname(entry.name), UNFINISHED)) + "*"):
                refuse_unfinished(mark)
        # A web server cannot list a folder, so its index stands for it.
        if basename(entry.name) in INDEXES and (shards := listed_shards(entry, self._store, {})):
            return shards
        return [self._shard(entry, kind_of(entry.name))]

    def _listed(self, listing: Listing) -> tuple[list[Shard], list[Entry]]:
        """The shards that a folder's indexes list, and the visible files that no index speaks for."""
        start = len(listing.root)
        hidden = [_is_hidden(entry.name[start:]) for entry in listing.entries]
        entries = [entry for entry, hide in zip(listing.entries, hidden, strict=True) if not hide]
        indexes = [
            entry
            for entry, hide in zip(listing.entries, hidden, strict=True)
            if (hide or entry.name.endswith(".json"))
            and (basename(entry.name) in INDEXES or basename(entry.name).startswith(UNFINISHED))
            and not _is_hidden(os.path.dirname(entry.name[start:]))
        ]
        present = {entry.name: entry for entry in listing.entries} if indexes else {}
        shards: dict[str, Shard] = {}
        claimed: set[str] = set()
        # Outer folders first: a merged MDS index lists what the indexes below it list.
        for index in sorted(indexes, key=lambda entry: entry.name.replace(os.sep, "/").count("/")):
            folder, name = os.path.split(index.name)
            if name.startswith(UNFINISHED):
                refuse_unfinished(index)
            if folder in claimed or not (name == MANIFEST or any(INDEXES[name] in each for each in present)):
                continue
            if (found := listed_shards(index, self._store, present)) is not None:
                shards |= {shard.entry.name: shard for shard in found}
                if name != MANIFEST:  # these folders also hold caches and unpacked copies
                    claimed |= {folder, *(os.path.dirname(shard.entry.name) for shard in found)}
        if indexes:
            entries = [e for e in entries if e.name not in shards and os.path.dirname(e.name) not in claimed]
        wanted = [shard for shard in shards.values() if self._format in (None, kind_of(shard.entry.name))]
        return wanted, entries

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

    def _choose(self, entries: list[Entry], path: str, strict: bool) -> list[tuple[Entry, str | None]]:
        """The files of a folder or glob that are shards. `strict` leaves out those that only may be."""
        known = [(entry, kind_of(entry.name)) for entry in entries]
        present = {kind for _, kind in known}
        for kinds in self._preferences()[: 1 if strict else None]:
            if kinds & present:
                chosen = [each for each in known if each[1] in kinds]
                if len({entry.name.rpartition(".")[2] for entry, _ in chosen} - {"idx"}) > 1:
                    _refuse_twins(chosen, path)
                return [each for each in chosen if each[1] or not _NO_DATA.match(basename(each[0].name))]
        return []

    def _preferences(self) -> list[set[str | None]]:
        """Sets of kinds of file, the best first. The first set that has any file gives the shards."""
        if self._format is None:
            return [{kind for kind in READERS if kind not in _WEAK}, {"npy", "bin", "idx"}, {"json"}]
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
            if not self._exists(entry):
                raise NotFoundError(f"no file matches {entry.name}")
            raise ValueError(f"the name {entry.name} does not tell its format; give format= as one of {list(READERS)}")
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


def _any_files(listing: Listing, path: str) -> list[Entry]:
    """The files for a user's own format: all that may be data."""
    if listing.kind == "named":
        return listing.entries
    if listing.kind == "glob":
        visible = _visible_matches(listing.entries)
    else:
        visible = [entry for entry in listing.entries if not _is_hidden(entry.name[len(listing.root) :])]
    if not (entries := [entry for entry in visible if not _NO_DATA.match(basename(entry.name))]):
        raise NotFoundError(f"no shard in {shown(path)}")
    return entries


def _is_hidden(path: str) -> bool:
    return path.startswith((".", "_")) or _HIDDEN.search(path) is not None


def _visible_matches(entries: list[Entry]) -> list[Entry]:
    """A glob's matches without the hidden files, unless it matches nothing else."""
    # Not commonpath, which would rewrite a URL.
    start = len(os.path.dirname(os.path.commonprefix([entry.name for entry in entries])))  # noqa: RUF071
    hidden = [_is_hidden(entry.name[start:]) for entry in entries]
    for entry in compress(entries, hidden):
        if basename(entry.name).startswith(UNFINISHED):
            refuse_unfinished(entry)
    return [entry for entry, hide in zip(entries, hidden, strict=True) if not hide] or entries


def _refuse_twins(chosen: list[tuple[Entry, str | None]], path: str) -> None:
    """Raises for one name in two formats, or packed and unpacked, which is the same data twice or its metadata."""
    seen: dict[str, tuple[Entry, str | None]] = {}
    unpacked: dict[str, Entry] = {}
    for entry, kind in chosen:
        stem = entry.name[: entry.name.find(".", len(entry.name) - len(basename(entry.name)))]
        twin, other = seen.setdefault(stem, (entry, kind))
        if other == kind or "idx" in (kind, other):
            twin = unpacked.setdefault(
                os.path.splitext(entry.name)[0] if named_codec(entry.name) else entry.name, entry
            )
        if twin is not entry:
            raise ValueError(
                f"{shown(path)} has both {basename(twin.name)} and {basename(entry.name)}; "
                "choose with format= or with a glob"
            )
