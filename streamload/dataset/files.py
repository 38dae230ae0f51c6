"""`files`, which makes a data set of the paths in a folder of images, recordings or videos."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from streamload import arguments
from streamload.data.columns import Array
from streamload.dataset.dataset import Dataset, Path
from streamload.errors import printable_errors
from streamload.formats.discovery import splits
from streamload.formats.discovery.classes import find_classes, forget_splits_that_are_classes
from streamload.formats.discovery.roots import shown, some
from streamload.formats.discovery.samples import Group, Place, find_samples
from streamload.recipe import Branch
from streamload.sources.files import FileList, FileSource
from streamload.storage.cache import Cache
from streamload.storage.store import Store


@dataclass(frozen=True, eq=False, repr=False)
class Files(Dataset):
    """The data set that `files` gives."""

    classes: tuple[str, ...] = ()
    """The folder's name for each label."""


def files(
    paths: Path | Iterable[Path],
    *,
    label: Literal["parent", "top"] | None = None,
    split: str | None = None,
    classes: Sequence[str] | None = None,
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
            `classes` has those names. A split's folder, such as `train/`, is no class.
        split: One split of a folder, such as `"train"`, by the names of its folders and files. A folder that has
            several needs it, and `"all"` reads them together.
        classes: The class names, in the order of their indices. By default every class folder counts, an empty one
            too, and those of all splits. A file in a folder that is not among the given classes is an error.
        cache: A `Cache`, or a folder, that keeps remote files on disk.
        storage: The endpoint, credentials, headers and retries of a remote store.
        filesystem: An fsspec filesystem that holds the paths, for a store that is not built in.
    """
    listed = arguments.paths(paths)
    if label is not None:
        arguments.choice("label", label, "parent", "top")
    if not isinstance(split, str | None):
        raise TypeError(f"split must be the name of one split, such as 'train', not {split!r}")
    stated = () if classes is None else _checked_classes(classes, label)
    store = Store(storage, cache, filesystem)
    with printable_errors():
        groups = find_samples(listed, store, filesystem is None, label is not None)
        for group in groups:
            group.tell_splits()
            if label:
                forget_splits_that_are_classes(group.places, stated)
            if split is None and not group.by_name:
                splits.refuse_several(group.places, group.where)
        if split is not None:
            where = some(map(shown, listed))
            splits.select([(group.root, group.places) for group in groups], split, where)
        names = _classes(groups, label, stated) if label else ()
    items = _sorted(groups, names)
    store.require_copies(os.fsdecode(path.as_py()) for path in items.paths)
    digest = xxhash.xxh3_64_hexdigest(items.keys.tobytes() + (b"" if items.labels is None else items.labels.tobytes()))
    return Files((Branch(FileSource(items, None, False, 0, store=store, digest=digest)),), classes=names)


def _checked_classes(classes: Iterable[str], label: str | None) -> tuple[str, ...]:
    # A set has another order in each process.
    names = () if isinstance(classes, str | set | frozenset) or not isinstance(classes, Iterable) else tuple(classes)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"classes must be a list of folders' names, not {classes!r:.80}")
    if len(set(names)) < len(names):
        raise ValueError(f"classes has {max(names, key=names.count)!r} more than once")
    if label is None:
        raise ValueError("classes needs label='parent' or label='top'")
    return names


def _classes(groups: list[Group], label: str, stated: tuple[str, ...]) -> tuple[str, ...]:
    found: set[str] = set()
    for group in groups:
        found |= find_classes(group, label, stated)
        if stated and (unknown := {place.label for place in group.places if place.chosen}.difference(stated)):
            raise ValueError(f"{group.where} has files in {some(sorted(unknown))}, which classes= does not list")
    return stated or tuple(sorted(found))


def _sorted(groups: list[Group], classes: tuple[str, ...]) -> FileList:
    def for_each_file(value: Callable[[Place], int], dtype: type) -> Array:
        return np.concatenate([np.fromiter(map(value, each.places), dtype)[each.place_numbers] for each in groups])

    paths = pa.concat_arrays([group.paths() for group in groups])
    order = pc.sort_indices(paths).to_numpy()
    order = order[for_each_file(lambda place: place.chosen, bool)[order]]
    numbers = {name: number for number, name in enumerate(classes)}
    labels = for_each_file(lambda place: numbers.get(place.label, -1), np.int64)[order] if classes else None
    return FileList(paths.take(order), labels, np.concatenate([group.keys for group in groups])[order])
