"""Finds the files that are samples themselves, such as images and recordings."""

import glob
import os
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import xxhash

from streamload.errors import NotFoundError, StorageError
from streamload.formats.discovery import splits
from streamload.formats.discovery.names import IMAGES, MEDIA, SOUNDS
from streamload.formats.discovery.roots import Root, parts, shown
from streamload.storage.file import Entry
from streamload.storage.store import Store

_Found: TypeAlias = tuple[str, str]
"""A file's path or URL, and its name below the folder that was given. A folder's name ends in a slash."""

_SOUND = re.compile(rf"\.({SOUNDS})$", re.IGNORECASE)
_COVER = re.compile(rf"(cover|folder|albumart.*)\.({IMAGES})", re.IGNORECASE)
_NOTES = re.compile(r"(readme|licen[cs]e|metadata)(\..*)?", re.IGNORECASE)
_HIDDEN = re.compile(
    r"(^|/)(\.|(__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|lost\+found|(?i:thumbs\.db|desktop\.ini))(/|$))"
)
_DIGITS = re.compile(r"\d+")


@dataclass(slots=True, eq=False)
class Place(splits.Member):
    """The files whose names tell the same about their split and class. It has the name of one of them."""

    folders: tuple[str, ...]
    label: str = ""


class Group:
    """The samples of one folder or glob. It holds no Python object for a photo, as there may be millions."""

    def __init__(self, where: str, *, by_name: bool = False) -> None:
        self.where, self.by_name = where, by_name
        self.root = ""
        """The name of the folder that the files are named from."""
        self.places: list[Place] = []
        self.empty: list[str] = []
        """The folders that have no visible file below them."""
        self.place_numbers, self.keys = array("i"), array("Q")
        self._text, self._ends = bytearray(), array("q", [0])
        self._numbers: dict[str, int] = {}

    def add(self, found: Iterable[_Found]) -> None:
        for path, name in found:
            self._text += os.fsencode(path)
            self._ends.append(len(self._text))
            self.keys.append(xxhash.xxh3_64_intdigest(os.fsencode(name)))
            cut = name.rfind("/") + 1
            place = name[:cut] + (_DIGITS.sub("0", name[cut:]) if splits.KEYWORD.search(name, cut) else "")
            if (number := self._numbers.get(place)) is None:
                number = self._numbers[place] = len(self.places)
                self.places.append(Place(tuple(name.split("/")[:-1]), name=name))
                if not self.root:
                    self.root = "".join(parts(shown(path))[: -1 - name.count("/")][-1:])
            self.place_numbers.append(number)

    def paths(self) -> pa.Array:
        buffers = [None, pa.py_buffer(self._ends), pa.py_buffer(self._text)]
        return pa.Array.from_buffers(pa.large_binary(), len(self.keys), buffers)

    def tell_splits(self) -> None:
        """The files' own names count only where their folders tell no splits apart."""
        splits.tell(self.places, [place.name[: place.name.rfind("/") + 1] for place in self.places])
        if len(splits.split_names(self.places)) > 1:
            return
        # A photo may be called `test.jpg`. Photos tell splits if all have a keyword, or most are like `test_1.jpg`.
        bases = [place.rpartition("/")[2] for place in self._numbers]
        numbered = np.array(["0" in base.rpartition(".")[0] for base in bases])[self.place_numbers]
        if all(bases) or numbered.mean() > 0.5 or not any(MEDIA.search(place.name) for place in self.places):
            splits.tell(self.places)


def find_samples(paths: Iterable[str], store: Store, may_be_local: bool, labelled: bool) -> list[Group]:
    """A group for each folder and glob, and one for the files that are given by name."""
    groups: list[Group] = []
    named: list[Entry] = []
    for path in paths:
        group = Group(shown(path))
        if may_be_local and os.path.isdir(folder := os.path.expanduser(path)):
            group.add(_samples(_walk(os.path.abspath(folder)), group))
        else:
            for listing in store.list(path):
                root = Root.of(path, listing)
                if listing.kind == "named":
                    named += listing.entries
                elif listing.kind == "folder":
                    folders = [(url, name.rstrip("/") + "/") for url, name in _described(listing.folders, root)]
                    group.add(_samples(_visible([*folders, *_described(listing.entries, root)]), group))
                else:
                    group.add(_described(listing.entries, root))
                    if labelled and not listing.entries[0].remote:
                        group.empty += _empty_matches(path, root)
        groups.append(group)
    groups.append(Group("the list of files", by_name=True))
    groups[-1].add(_described(named, Root.shared_by(named)))
    return [group for group in groups if group.places]


def _described(entries: Iterable[Entry], root: Root) -> Iterator[_Found]:
    return ((entry.url, root.name(entry)) for entry in entries)


def _visible(found: Iterable[_Found]) -> Iterator[_Found]:
    """A listing as `_walk` gives it. A hidden file, such as `.gitkeep`, shows that its folder exists."""
    for path, name in found:
        yield (path, name[: hidden.start()] + "/") if (hidden := _HIDDEN.search(name)) else (path, name)


def _empty_matches(pattern: str, root: Root) -> Iterator[str]:
    """The empty folders in which a local glob has looked for files."""
    for folder in glob.glob(os.path.join(os.path.dirname(os.path.expanduser(pattern)), ""), recursive=True):
        own = root.name(Entry(folder, folder)).rstrip("/")
        if not _HIDDEN.search(own) and all(name.endswith("/") for _, name in _walk(folder)):
            yield own


def _walk(folder: str, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[_Found]:
    """What is visible below a local folder. Unlike a store's listing, it neither keeps it nor asks for sizes."""
    if (real := os.path.realpath(folder)) in above:  # A link to a folder above would be followed without end.
        return
    yield folder, prefix or "/"
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if _HIDDEN.match(entry.name):
                    continue
                if entry.is_dir():
                    yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
                else:
                    yield entry.path, prefix + entry.name
    except OSError as error:
        raise StorageError(f"cannot list {folder}: {error.strerror}") from None


def _samples(found: Iterable[_Found], group: Group) -> Iterator[_Found]:
    """Those of a folder's visible files that are samples. It notes the empty folders in the group."""
    others: list[_Found] = []
    covers: list[_Found] = []
    folders: set[str] = set()
    filled: set[str] = set()
    has_media = has_sounds = False
    for each in found:
        folder, _, name = each[1].rpartition("/")
        (filled if name else folders).add(folder)
        if MEDIA.search(name):
            has_media, has_sounds = True, has_sounds or bool(_SOUND.search(name))
            if _COVER.fullmatch(name):
                covers.append(each)
            else:
                yield each
        elif name and not has_media and not _NOTES.fullmatch(name):
            others.append(each)
    if not has_media and not others:
        raise NotFoundError(f"{group.where} has no files that could be samples")
    yield from others if not has_media else () if has_sounds else covers
    group.empty += _with_parents(folders) - _with_parents(filled)


def _with_parents(folders: set[str]) -> set[str]:
    found = {""}
    for folder in folders:
        while folder not in found:
            found.add(folder)
            folder = folder.rpartition("/")[0]
    return found
