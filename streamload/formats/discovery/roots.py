"""The root of what a path stands for, and the names of files below it, which stay the same when the root moves."""

import os
import re
from urllib.parse import unquote

from streamload.storage.file import Entry
from streamload.storage.store import Listing
from streamload.storage.urls import Url, is_url

# `glob.escape` puts a special character between brackets, where it stands for itself.
_ESCAPED = re.compile(r"\[[*?\[]\]")
_WILDCARD = re.compile(r"[*?]|\[.+\]")
_BRACES = re.compile(r"\{.*(,|\.\.).*\}")


def shown(path: str) -> str:
    """The path for a message, without a URL's secrets."""
    return Url.parse(path).name if is_url(path) else path


def parts(name: str) -> list[str]:
    """The folders and the file in a path or URL, without HTTP's escapes."""
    found = [part for part in name.replace(os.sep, "/").split("/") if part]
    return [unquote(part) for part in found] if name.startswith(("http://", "https://")) else found


class Root:
    """The folder that was given, a pattern's fixed folder, or a named file's own folder."""

    def __init__(self, path: str, listing: Listing) -> None:
        if path.startswith("file://"):
            path = unquote(path.removeprefix("file://").removeprefix("localhost"))
        path = shown(path) if is_url(path) else os.path.expanduser(path)
        plain = _ESCAPED.sub("_", path)
        marks = [_WILDCARD.search(plain) if listing.kind == "glob" else None, _BRACES.search(plain)]
        if any(marks) and not os.path.exists(path):
            fixed = plain[: min(mark.start() for mark in marks if mark)]
            self._depth = len(parts(fixed + "_")) - 1
        elif listing.kind == "folder":
            self._depth = len(parts(listing.root))
        else:
            self._depth = len(parts(listing.entries[0].name)) - 1

    def name(self, entry: Entry) -> str:
        """The entry's path below the root, with forward slashes."""
        return "/".join(parts(entry.name)[self._depth :])
