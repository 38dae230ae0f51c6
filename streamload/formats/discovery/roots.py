"""The root of what a path stands for, and the names of files below it, which stay the same when the root moves."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias
from urllib.parse import unquote

from streamload.storage.file import Entry
from streamload.storage.store import Listing
from streamload.storage.urls import Url, is_url

Files: TypeAlias = dict[str, Entry]
"""Files by their names below a root, in the order of their listing."""

# `glob.escape` puts a special character between brackets, where it stands for itself.
_ESCAPED = re.compile(r"\[[*?\[]\]")
_WILDCARD = re.compile(r"[*?]|\[.+\]")
_BRACES = re.compile(r"\{.*(,|\.\.).*\}")


def shown(path: str) -> str:
    """The path for a message, without a URL's secrets."""
    return Url.parse(path).name if is_url(path) else path


def some(names: Iterable[str], most: int = 5) -> str:
    """The first few names, for a message."""
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def is_hidden(name: str) -> bool:
    """Whether a file or one of its folders is a tool's own. Spark and its like start those with an underscore."""
    return name.startswith((".", "_")) or "/." in name or "/_" in name


def parts(name: str) -> list[str]:
    """The folders and the file in a path or URL, without HTTP's escapes."""
    if name.startswith(("http://", "https://")):
        return [unquote(part) for part in name.split("/")]
    # Two slashes are one on disk, but not in an object's key.
    return name.split("/") if "://" in name else [part for part in name.replace(os.sep, "/").split("/") if part]


@dataclass(frozen=True, slots=True)
class Root:
    """A folder that files are named from."""

    depth: int

    @classmethod
    def above(cls, name: str) -> "Root":
        """The folder up to the last slash."""
        return cls(len(parts(name + "_")) - 1)

    @classmethod
    def of(cls, path: str, listing: Listing) -> "Root":
        """The folder that was given, a pattern's fixed folder, or a named file's own folder."""
        if path.startswith("file://"):
            path = unquote(path.removeprefix("file://").removeprefix("localhost"))
        path = shown(path) if is_url(path) else os.path.expanduser(path)
        plain = _ESCAPED.sub("_", path)
        marks = [_WILDCARD.search(plain) if listing.kind == "glob" else None, _BRACES.search(plain)]
        if any(marks) and not os.path.exists(path):
            fixed = plain[: min(mark.start() for mark in marks if mark)]
            name = listing.root or listing.entries[0].name
            return cls._within(fixed, name) if is_url(name) and not name.startswith(fixed or "/") else cls.above(fixed)
        return cls.above(listing.root if listing.kind == "folder" else listing.entries[0].name)

    @classmethod
    def _within(cls, fixed: str, name: str) -> "Root":
        """Finds a pattern's fixed folder in a name to which a filesystem has added a protocol or a working folder."""
        wanted, own = [part for part in fixed.rpartition("://")[2].split("/")[:-1] if part.strip(".")], parts(name)
        starts = (at for at in range(2, len(own)) if own[at] and own[at : at + len(wanted)] == wanted)
        return cls(next(starts, 2) + len(wanted))

    @classmethod
    def shared_by(cls, entries: Iterable[Entry]) -> "Root":
        """The deepest folder that holds all the files."""
        # Not commonpath, which would rewrite a URL.
        return cls.above(os.path.commonprefix([entry.name for entry in entries]))  # noqa: RUF071

    def own_name(self, entry: Entry) -> str:
        """The name of this folder itself, which holds the entry."""
        return "".join(parts(entry.name)[self.depth - 1 : self.depth])

    def name(self, entry: Entry) -> str:
        """The entry's path below the root, with forward slashes."""
        folder, slash, base = entry.name.rpartition("/")
        if "%" in base or os.sep in base:
            return "/".join(parts(entry.name)[self.depth :])
        return _below(folder + slash, self.depth) + base


@lru_cache(maxsize=64)
def _below(folder: str, depth: int) -> str:
    return "/".join(parts(folder + "_")[depth:])[:-1]
