"""Brace patterns, and globs and folders in remote stores, by the rules of local ones."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Literal
from urllib.parse import unquote

from braceexpand import braceexpand

from streamload.errors import printable
from streamload.storage.file import Entry, Listing
from streamload.storage.services.service import Get, ListedObject, Service
from streamload.storage.urls import Url

_WILDCARD = re.compile(r"[*?]|\[.+\]")
_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9_]*$")
_MOST_NAMES = 1_000_000
_BRACES = r"\{(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?\n?\}|[{,}]"


def expand(pattern: str, *, escape: bool) -> list[str]:
    """The names that a brace pattern stands for. With `escape`, a backslash makes the next character plain."""
    if "{" in pattern and _count(pattern, escape) > _MOST_NAMES:
        raise ValueError(
            f"{printable(pattern)} stands for more than {_MOST_NAMES:,} names, the limit for a brace pattern; "
            "give a folder, a glob or a list of smaller patterns"
        )
    try:
        return list(braceexpand(pattern, escape=escape))
    except ValueError:
        return [pattern]


def _count(pattern: str, escape: bool) -> int:
    """How many names there would be. braceexpand holds them all in memory before it gives the first."""
    levels = [[0, 1]]  # For each open brace, the names of its finished alternatives and of the current one.
    for token in re.finditer((r"\\.|" if escape else "") + _BRACES, pattern):
        if token[1]:
            first, last = (ord(end) if end.isalpha() else int(end) for end in token.group(1, 2))
            levels[-1][1] *= abs(last - first) // (int(token[3] or 1) or 1) + 1
        elif token[0] == "{":
            levels.append([0, 1])
        elif token[0] == "," and len(levels) > 1:
            levels[-1] = [sum(levels[-1]), 1]
        elif token[0] == "}" and len(levels) > 1:
            closed = levels.pop()
            levels[-1][1] *= sum(closed)
    return max(map(sum, levels))


def kind_of(url: Url, service: Service) -> Literal["named", "glob", "folder", "either"]:
    """What a URL stands for, told without a request. A key without an extension may be an object or a folder."""
    if url.is_web:
        if url.query:
            return "named"
        return "glob" if "*" in url.path else "folder" if url.path[-1:] in ("", "/") else "named"
    if _WILDCARD.search(url.path):
        return "glob"
    if url.path[-1:] in ("", "/") or folder_of(url) == service.root_of(url):
        return "folder"
    return "named" if _EXTENSION.search(url.path) else "either"


def folder_of(url: Url) -> Url:
    return url.at(url.path.rstrip("/") + "/" if url.path else "")


async def walk(folder: Url, service: Service, get: Get) -> Listing:
    found = await service.list(get, folder, recursive=True)
    marks = (folder.at(item.path) for item in found if item.path.endswith("/"))
    folders = [Entry(str(mark), mark.name, remote=True) for mark in marks]
    return Listing(_entries(folder, found), "folder", folder.name, folders)


async def match(pattern: Url, service: Service, get: Get) -> list[Entry]:
    wildcard = _WILDCARD.search(pattern.path)
    assert wildcard
    prefix, rest = pattern.path[: wildcard.start()], pattern.path[wildcard.start() :]
    found = await service.list(get, pattern.at(prefix), recursive="/" in rest or "**" in rest)
    spell = unquote if pattern.is_web else str
    parts = spell(pattern.path).split("/")
    if exact := [item for item in found if item.path == pattern.path]:
        return _entries(pattern, exact)
    return _entries(pattern, [item for item in found if matches(spell(item.path).split("/"), parts)])


def hides(pattern: str, path: str) -> bool:
    """Whether a path that another library's glob has matched is one that ours passes over, for a leading dot."""
    return "/." in f"/{path}" and not matches(path.strip("/").split("/"), pattern.strip("/").split("/"))


def matches(names: Sequence[str], parts: Sequence[str]) -> bool:
    """Whether a path's names match a glob's parts. As on disk, a wildcard does not match a leading dot."""
    if not names or not parts:
        return not names and not parts
    hidden = names[0].startswith(".")
    if parts[0] == "**":
        if len(parts) > 1 and matches(names, parts[1:]):
            return True
        return not hidden and ((len(names) == len(parts) == 1) or matches(names[1:], parts))
    if hidden and not parts[0].startswith("."):
        return False
    return fnmatchcase(names[0], parts[0]) and matches(names[1:], parts[1:])


def _entries(url: Url, found: Sequence[ListedObject]) -> list[Entry]:
    """The listed objects as sorted entries, without the keys that end in a slash, which only mark folders."""
    ordered = sorted(found, key=lambda item: unquote(item.path) if url.is_web else item.path)
    return [
        Entry(str(url.at(item.path)), url.at(item.path).name, item.size, item.version, remote=True)
        for item in ordered
        if not item.path.endswith("/")
    ]
