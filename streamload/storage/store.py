"""Turns names into files."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Literal

from braceexpand import braceexpand

from streamload.errors import NotFoundError
from streamload.storage import local
from streamload.storage.file import Entry, File


@dataclass(frozen=True, slots=True)
class Listing:
    """The objects that one path stands for, sorted by name, or in the order of its brace pattern."""

    entries: list[Entry]
    kind: Literal["named", "glob", "folder"]
    """A folder's listing holds everything below it, hidden files too."""
    root: str = ""
    """For a folder, the start that its entries' names share."""


class Session:
    """The connections of one pass, on one event loop."""

    async def open(self, entry: Entry) -> File:
        return local.LocalFile(entry)


class Store:
    """Where a data set's shards lie, with the options to reach them. It holds no thread or connection."""

    def __init__(self, options: Mapping[str, Any] | None = None, cache: Any = None) -> None:
        self.options, self.cache = options, cache

    def list(self, path: str) -> list[Listing]:
        """What a file, folder, glob, brace pattern or URL stands for. Blocks. Raises if nothing matches."""
        path = os.path.expanduser(path)
        listings = []
        for name in [path] if os.path.exists(path) else braceexpand(path):
            if os.path.isdir(name):
                listings.append(Listing(local.walk(name), "folder", os.path.join(name, "")))
            elif os.path.exists(name):
                listings.append(Listing([local.entry(name)], "named"))
            elif entries := local.match(name):
                listings.append(Listing(entries, "glob"))
            else:
                raise NotFoundError(f"no file matches {name}")
        return listings

    def sibling(self, entry: Entry, name: str) -> Entry:
        """The object of this name in the entry's folder, which may not exist. Reads nothing."""
        return Entry(*(os.path.join(os.path.dirname(path), name) for path in (entry.url, entry.name)))

    def read(self, entry: Entry) -> bytes:
        """A whole small object, such as a manifest. Blocks. Raises `NotFoundError` if there is none."""
        file = local.LocalFile(entry)
        return bytes(file.read(0, file.size))

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Session]:
        """Leaving ends every request, and makes reads that threads are blocked in raise."""
        yield Session()
