"""`files`, which makes a data set of the paths in a folder of images, recordings or videos."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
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
from streamload.formats.discovery.classes import apart_from_classes, class_names
from streamload.formats.discovery.roots import shown, some
from streamload.formats.discovery.samples import Group, find_samples
from streamload.formats.discovery.splits import Membership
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
    single = isinstance(paths, str | bytes | os.PathLike | Mapping) or not isinstance(paths, Iterable)
    listed: list[Any] = [paths] if single else list(paths)  # type: ignore[arg-type]
    for path in listed:
        if not isinstance(path, str | os.PathLike):
            # The text of an object, such as a parsed URL, may hold a password or a signature.
            what = path if isinstance(path, int | float | None) else type(path).__name__
            raise TypeError(f"paths must be a path, a URL or a list of them, not {what}")
    if not listed:
        raise ValueError("paths is empty")
    if label is not None:
        arguments.choice("label", label, "parent", "top")
    if not isinstance(split, str | None):
        raise TypeError(f"split must be the name of one split, such as 'train', not {split!r}")
    stated = None if classes is None else _checked_classes(classes, label)
    store = Store(storage, cache, filesystem)
    with printable_errors():
        groups = find_samples(map(os.fspath, listed), store, filesystem is None, label is not None)
        told = [apart_from_classes(each.names, each.memberships(), stated, label is not None) for each in groups]
        chosen = _choose(groups, told, split, some(shown(os.fspath(path)) for path in listed))
        labels, names = _labels(groups, told, chosen, label, stated) if label else (None, ())
    items = _sorted(groups, chosen, labels)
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


def _choose(groups: list[Group], told: list[list[Membership]], split: str | None, where: str) -> list[list[bool]]:
    """For each group, which of its places are in the split."""
    pairs = [list(zip(group.names, own, strict=True)) for group, own in zip(groups, told, strict=True)]
    if split is not None:
        return splits.select(pairs, [group.root for group in groups], split, where)
    for group, own in zip(groups, pairs, strict=True):
        if not group.by_name:
            splits.refuse_several(own, group.where)
    return [[True] * len(own) for own in told]


def _labels(
    groups: list[Group],
    told: list[list[Membership]],
    chosen: list[list[bool]],
    label: str,
    stated: tuple[str, ...] | None,
) -> tuple[list[list[int]], tuple[str, ...]]:
    """The label of each place in each group, and the classes."""
    owns, found = [], set()
    for group, memberships, wanted in zip(groups, told, chosen, strict=True):
        own, every = class_names(group.names, memberships, wanted, group.empty, label, group.where, stated=bool(stated))
        # Files that lie directly in the folder that was given are of its class.
        own = own if any(own) else [group.root] * len(own)
        owns.append(own)
        found |= every.union(compress(own, wanted))
        if stated and (unknown := sorted(set(compress(own, wanted)).difference(stated))):
            raise ValueError(f"{group.where} has files in {some(unknown)}, which classes= does not list")
    numbers = {name: number for number, name in enumerate(stated or sorted(found))}
    return [[numbers.get(name, -1) for name in own] for own in owns], tuple(numbers)


def _sorted(groups: list[Group], chosen: list[list[bool]], labels: list[list[int]] | None) -> FileList:
    def for_each_file(values: Sequence[Sequence[int]], dtype: type) -> Array:
        return np.concatenate([np.array(own, dtype)[group.places] for group, own in zip(groups, values, strict=True)])

    paths = pa.concat_arrays([group.paths() for group in groups])
    order = pc.sort_indices(paths).to_numpy()
    order = order[for_each_file(chosen, bool)[order]]
    keys = np.concatenate([group.keys for group in groups])
    return FileList(paths.take(order), for_each_file(labels, np.int64)[order] if labels else None, keys[order])
