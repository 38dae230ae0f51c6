"""The folders of `Writer`: whether they are finished, and what their manifests say about a file."""

import glob
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from os.path import basename, dirname

from streamload.errors import DeniedError, NotFoundError, StreamloadError
from streamload.formats.discovery.roots import Root, is_hidden
from streamload.formats.written import manifest
from streamload.formats.written.manifest import MANIFEST, SHARD_NAME, UNFINISHED, Manifest, Record
from streamload.storage import local, patterns
from streamload.storage.file import Entry
from streamload.storage.store import Listing, Store

_MOST_WRITERS = 1024
"""So many marks are asked for at most, since another tool may give a file a name with any number."""


class WrittenFolders:
    """Those that one call of `read` meets. Each manifest is read once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._manifests: dict[str, tuple[Manifest, dict[str, Record]]] = {}
        self._named: Counter[str] = Counter()

    def refuse_unfinished(self, path: str, listings: Sequence[Listing]) -> None:
        """Raises if the path leads into a folder that still has a writer's mark."""
        marks = [mark for listing in listings for mark in self._marks(path, listing)]
        if any(_is_written(entry) for listing in listings if listing.kind == "glob" for entry in listing.entries):
            # The glob may not match the marks, and a folder that it looks into may have no shard yet.
            for folder in dict.fromkeys(map(dirname, patterns.expand(path, escape=False))):
                with suppress(NotFoundError, DeniedError):
                    marks += self._store.list(os.path.join(folder, f"{UNFINISHED}*"))[0].entries
        if marks:
            folder, number = dirname(marks[0].name) or ".", marks[0].name.rpartition(UNFINISHED)[2]
            raise StreamloadError(
                f"{folder} is unfinished: the Writer of part-{number}-* is still running, or failed. Finish a save "
                f"with resume=True, or write all of it again with overwrite=True. If the folder shows shards, you "
                f"may delete {UNFINISHED}{number} to accept that samples are missing"
            )

    def record(self, entry: Entry) -> Record | None:
        """The manifest's record of a file, if `Writer` made it."""
        return self._manifest(entry)[1].get(basename(entry.name)) if _is_written(entry) else None

    def is_left_over(self, entry: Entry) -> bool:
        """Whether a file is one that an overwrite had yet to delete or to list when it was cut off."""
        return _is_written(entry) and basename(entry.name) in self._manifest(entry)[0].ignored

    def _marks(self, path: str, listing: Listing) -> Sequence[Entry]:
        if listing.kind != "named":
            names = {Root.of(path, listing).name(each): each for each in listing.entries if UNFINISHED in each.name}
            visible = (name for name in names if not is_hidden(dirname(name)))
            return [names[name] for name in visible if basename(name).startswith(UNFINISHED)]
        [entry] = listing.entries
        folder, name = os.path.split(entry.name)
        self._named[folder] += _is_written(entry)
        # One shard is whole by itself, but several, from braces or in a list, stand for their folder.
        if name != MANIFEST and not (_is_written(entry) and self._named[folder] == 2):
            return []
        if not entry.remote:
            return local.match(glob.escape(os.path.join(folder, UNFINISHED)) + "*")
        # Not every store can list. A writer that began after the manifest was written has taken the next number.
        stored, records = self._manifest(entry)
        last = max(stored.writers, 1 + max(map(manifest.owner, [name, *records])))
        numbers = range(max(0, last - _MOST_WRITERS), last + 1)
        return self._store.empty_files([self._store.sibling(entry, f"{UNFINISHED}{n:03d}") for n in numbers])

    def _manifest(self, entry: Entry) -> tuple[Manifest, dict[str, Record]]:
        """The manifest in a file's folder, or an empty one, and its records by name."""
        if (folder := dirname(entry.name)) not in self._manifests:
            index, found = self._store.sibling(entry, MANIFEST), Manifest()
            with suppress(NotFoundError, DeniedError):  # the shards may have been copied, or signed for, without it
                found = manifest.parse(index.name, self._store.read(index))
            self._manifests[folder] = found, {record.name: record for record in found.records}
        return self._manifests[folder]


def _is_written(entry: Entry) -> bool:
    """Whether a file is named as `Writer` names its shards."""
    return "part-" in entry.name and SHARD_NAME.fullmatch(basename(entry.name)) is not None
