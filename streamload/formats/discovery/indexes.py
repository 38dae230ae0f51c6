"""Folders that say what their shards are: those of `Writer`, of MosaicML Streaming and of Hugging Face datasets."""

import os
from collections.abc import Callable

from streamload.errors import StreamloadError
from streamload.formats import json_values
from streamload.formats.arrow.file import ArrowReader
from streamload.formats.damage import as_damage
from streamload.formats.discovery.hub import DATASET_DICT, saved_splits
from streamload.formats.discovery.names import READERS, kind_of
from streamload.formats.discovery.roots import Files, is_hidden
from streamload.formats.mds import file as mds
from streamload.formats.reader import Shard
from streamload.formats.written import manifest
from streamload.formats.written.checksums import CheckedIndexedReader, CheckedReader
from streamload.formats.written.manifest import MANIFEST, Record
from streamload.storage.file import Entry
from streamload.storage.store import Store

INDEXES = {MANIFEST: "", "index.json": ".mds", "state.json": ".arrow"}
"""The names of the files that may list shards, and what the names of those shards contain."""


def checked(entry: Entry, record: Record) -> Shard:
    """A shard that is read against its record in the manifest."""
    reader = READERS[kind_of(record.name) or ""]
    checking = CheckedIndexedReader if reader.indexed else CheckedReader
    return Shard(entry, checking, record.rows, info=(reader, record), checksums=record.checksums)


def mds_shard(entry: Entry, listed: mds.ListedShard | None = None) -> Shard:
    reader = mds.PackedMdsReader if mds.is_packed(entry.name) else mds.MdsReader
    return Shard(entry, reader, listed.rows if listed else None, info=listed)


def named_index(entry: Entry, store: Store) -> list[Shard] | None:
    """The shards that a named file lists, if it is an index: that stands for a folder that a web server cannot list."""
    folder, name = os.path.split(entry.name)
    if name == DATASET_DICT and (splits := saved_splits(entry, store)):
        raise StreamloadError(
            f"{folder} has the splits {', '.join(splits)}; read one, such as {folder}/{splits[0]}/state.json"
        )
    return _listed_shards(entry, store, {}) if name in INDEXES else None


def split_off_indexed(files: Files, store: Store) -> tuple[list[Shard], Files]:
    """The shards that a folder's indexes list, and the visible files that no index speaks for."""
    rest = {name: entry for name, entry in files.items() if not is_hidden(name)}
    indexes = [
        entry
        for name, entry in files.items()
        if (name not in rest or name.endswith(".json"))
        and os.path.basename(name) in INDEXES
        and not is_hidden(os.path.dirname(name))
    ]
    if not indexes:
        return [], rest
    present = {entry.name: entry for entry in files.values()}
    shards: dict[str, Shard] = {}
    claimed: set[str] = set()
    # Outer folders first: a merged MDS index lists what the indexes below it list.
    for index in sorted(indexes, key=lambda entry: entry.name.replace(os.sep, "/").count("/")):
        folder, name = os.path.split(index.name)
        if folder in claimed or not (name == MANIFEST or any(INDEXES[name] in each for each in present)):
            continue
        if (found := _listed_shards(index, store, present)) is not None:
            shards |= {shard.entry.name: shard for shard in found}
            if name != MANIFEST:  # these folders also hold caches and unpacked copies
                claimed |= {folder, *(os.path.dirname(shard.entry.name) for shard in found)}
    rest = {name: e for name, e in rest.items() if e.name not in shards and os.path.dirname(e.name) not in claimed}
    return list(shards.values()), rest


def _listed_shards(index: Entry, store: Store, present: dict[str, Entry]) -> list[Shard] | None:
    """The shards that an index lists, or None if it only has an index's name. `present` is the folder's listing."""
    kind = os.path.basename(index.name)
    folder = index.name.removesuffix(kind)

    def find(*names: str | None) -> Entry:
        """The first of these that exists, or else the last, which fails when it is opened."""
        given = [name for name in names if name]
        if any(os.path.isabs(name) or ".." in name.replace("\\", "/").split("/") for name in given):
            raise ValueError("it lists a file outside its folder")
        found = (present.get(folder + name.replace("/", os.sep if not index.remote else "/")) for name in given)
        return next(filter(None, found), None) or store.sibling(index, given[-1])

    data = store.read(index)
    with as_damage(index.name):
        if kind == MANIFEST:
            return [checked(find(record.name), record) for record in manifest.parse(index.name, data).records]
        if kind == "index.json":
            if (listed := mds.parse_index(index.name, data)) is None:
                return None
            return [mds_shard(find(each.raw, each.packed), each) for each in listed]
        return _hugging_face(json_values.loads(data), find)


def _hugging_face(state: object, find: Callable[[str], Entry]) -> list[Shard] | None:
    """The shards that a saved Hugging Face data set lists, or None if the JSON is something else."""
    if not isinstance(state, dict) or "_data_files" not in state:
        return None
    return [Shard(find(each["filename"]), ArrowReader) for each in state["_data_files"]]
