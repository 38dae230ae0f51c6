"""`files`, which makes a data set of the paths in a folder of images, recordings or videos."""

import os
import re
import warnings
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from streamload import arguments
from streamload.dataset.dataset import Dataset, Path
from streamload.errors import NotFoundError, StorageError
from streamload.formats.discovery.names import IMAGES, MEDIA, SOUNDS
from streamload.formats.discovery.roots import Root, parts, shown, some
from streamload.recipe import Branch
from streamload.sources.files import FileList, FileSource
from streamload.storage.cache import Cache
from streamload.storage.file import Entry
from streamload.storage.store import Store

_Found: TypeAlias = tuple[str, str, str]
"""A file's path or URL, its name below the folder that was given, and the name of its own folder."""

_SOUND = re.compile(rf"\.({SOUNDS})$", re.IGNORECASE)
_COVER = re.compile(rf"(cover|folder|albumart.*)\.({IMAGES})", re.IGNORECASE)
_NOTES = re.compile(r"(readme|licen[cs]e|metadata)(\..*)?|thumbs\.db|desktop\.ini", re.IGNORECASE)
_HIDDEN = re.compile(r"(^|/)(\.|(__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|lost\+found)(/|$))")


@dataclass(frozen=True, eq=False, repr=False)
class Files(Dataset):
    """The data set that `files` gives."""

    classes: tuple[str, ...] = ()
    """The folder's name for each label."""


def files(
    paths: Path | Iterable[Path],
    *,
    label: Literal["parent", "top"] | None = None,
    cache: Cache | Path | None = None,
    storage: Mapping[str, Any] | None = None,
    filesystem: Any = None,
) -> Files:
    """A sample for each file, as `{"path": str}`, sorted by path. `Dataset.decode` reads the files.

    Args:
        paths: A file, folder, glob, brace pattern or URL, or a list of them. A folder gives the images, recordings and
            videos at any depth below it, or if it has none, its other files. Hidden files and READMEs are left out.
        label: `"parent"` adds `label`, the index of the file's folder among the sorted names of the files' folders.
            `"top"` goes by the first folder below the one given, as torchvision's `ImageFolder` does. The result's
            `classes` has those names.
        cache: A `Cache`, or a folder, that keeps remote files on disk.
        storage: The endpoint, credentials, headers and retries of a remote store.
        filesystem: An fsspec filesystem that holds the paths, for a store that is not built in.
    """
    single = isinstance(paths, str | bytes | os.PathLike | Mapping) or not isinstance(paths, Iterable)
    listed: list[Any] = [paths] if single else list(paths)  # type: ignore[arg-type]
    for path in listed:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"paths must be a path, a URL or a list of them, not {path!r:.80}")
    if not listed:
        raise ValueError("paths is empty")
    labelled = label is not None and bool(arguments.choice("label", label, "parent", "top"))
    store = Store(storage, cache, filesystem)
    items, classes = _sorted(_find(map(os.fspath, listed), store, labelled, filesystem is None), label)
    digest = xxhash.xxh3_64_hexdigest(items.keys.tobytes() + (b"" if items.labels is None else items.labels.tobytes()))
    return Files((Branch(FileSource(items, None, False, 0, store=store, digest=digest)),), classes=classes)


def _sorted(found: Iterable[_Found], label: str | None) -> tuple[FileList, tuple[str, ...]]:
    """The files in order, and their classes."""
    text, ends, keys, folders = bytearray(), array("q", [0]), array("Q"), array("i")
    numbers: dict[str, int] = {}
    nested = None
    for path, name, folder in found:
        text += os.fsencode(path)
        ends.append(len(text))
        keys.append(xxhash.xxh3_64_intdigest(os.fsencode(name)))
        if label:
            if name.count("/") > 1:
                nested, folder = min(nested or name, name), name.partition("/")[0] if label == "top" else folder
            folders.append(numbers.setdefault(folder, len(numbers)))
    if nested and label == "parent":
        top, *_, own = nested.split("/")[:-1]
        warnings.warn(
            f"label='parent' puts {nested} into the class {own!r}. For {top!r}, as ImageFolder has it, give "
            "label='top'; to keep this, list the folders that hold the classes' folders",
            stacklevel=3,
        )
    paths = pa.Array.from_buffers(pa.large_binary(), len(keys), [None, pa.py_buffer(ends), pa.py_buffer(text)])
    order, classes = pc.sort_indices(paths).to_numpy(), tuple(sorted(numbers))
    labels = np.argsort([numbers[name] for name in classes])[np.asarray(folders)[order]] if label else None
    return FileList(paths.take(order), labels, np.asarray(keys)[order]), classes


def _find(paths: Iterable[str], store: Store, labelled: bool, may_be_local: bool) -> Iterator[_Found]:
    named: list[Entry] = []
    for path in paths:
        if may_be_local and os.path.isdir(folder := os.path.expanduser(path)):
            yield from _samples(_walk(os.path.abspath(folder)), path, labelled)
            continue
        for listing in store.list(path):
            if listing.kind == "named":
                named += listing.entries
            elif listing.kind == "glob":
                yield from _described(listing.entries, Root.of(path, listing))
            else:
                found = _described(listing.entries, Root.of(path, listing))
                yield from _samples((each for each in found if not _HIDDEN.search(each[1])), path, labelled)
    yield from _described(named, Root.shared_by(named))


def _described(entries: Iterable[Entry], root: Root) -> Iterator[_Found]:
    for entry in entries:
        yield entry.url, root.name(entry), "".join(parts(entry.name if entry.remote else entry.url)[-2:-1])


def _walk(folder: str, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[_Found]:
    """The visible files below a local folder. Unlike a store's listing, it neither keeps them nor asks for sizes."""
    if (real := os.path.realpath(folder)) in above:  # A link to a folder above would be followed without end.
        return
    own_name = os.path.basename(folder)
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if _HIDDEN.match(entry.name):
                    continue
                if entry.is_dir():
                    yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
                else:
                    yield entry.path, prefix + entry.name, own_name
    except OSError as error:
        raise StorageError(f"cannot list {folder}: {error.strerror}") from None


def _samples(found: Iterable[_Found], path: str, labelled: bool) -> Iterator[_Found]:
    """Those of a folder's visible files that are samples."""
    others: list[_Found] = []
    covers: list[_Found] = []
    loose: list[_Found] = []
    has_media = has_sounds = has_classes = False

    def choose() -> Iterator[_Found]:
        nonlocal has_media, has_sounds
        for each in found:
            name = each[1].rpartition("/")[2]
            if MEDIA.search(name):
                has_media, has_sounds = True, has_sounds or bool(_SOUND.search(name))
                if _COVER.fullmatch(name):
                    covers.append(each)
                else:
                    yield each
            elif not has_media and not _NOTES.fullmatch(name):
                others.append(each)
        if not has_media and not others:
            raise NotFoundError(f"{shown(path)} has no files that could be samples")
        yield from others if not has_media else () if has_sounds else covers

    for each in choose():
        if labelled and "/" not in each[1]:
            loose.append(each)
        else:
            has_classes = True
            yield each
    if not has_classes:
        yield from loose
    elif loose:  # As a class of their own, they would shift the labels of the others.
        names = some(sorted(name for _, name, _ in loose))
        warnings.warn(f"{shown(path)} has files in no class's folder, which are left out: {names}", stacklevel=5)
