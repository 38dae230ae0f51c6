"""Folders that say what their shards are: those of `Writer`, of MosaicML Streaming and of Hugging Face datasets."""

import os
from collections.abc import Callable

import orjson

from streamload.errors import StreamloadError
from streamload.formats.arrow.file import ArrowReader
from streamload.formats.damage import as_damage
from streamload.formats.discovery.names import READERS, kind_of
from streamload.formats.mds import file as mds
from streamload.formats.reader import Shard
from streamload.formats.written import manifest
from streamload.formats.written.checksums import CheckedIndexedReader, CheckedReader
from streamload.formats.written.manifest import MANIFEST, UNFINISHED, Record
from streamload.storage.file import Entry
from streamload.storage.store import Store

INDEXES = {MANIFEST: "", "index.json": ".mds", "state.json": ".arrow", "dataset_dict.json": ".arrow"}
"""The names of the files that may list shards, and what the names of those shards contain."""


def checked(entry: Entry, record: Record) -> Shard:
    """A shard that is read against its record in the manifest."""
    reader = READERS[kind_of(record.name) or ""]
    checking = CheckedIndexedReader if reader.indexed else CheckedReader
    return Shard(entry, checking, record.rows, info=(reader, record), checksums=record.checksums)


def mds_shard(entry: Entry, rows: int | None = None, size: int | None = None) -> Shard:
    return Shard(entry, mds.PackedMdsReader if mds.is_packed(entry.name) else mds.MdsReader, rows, info=size)


def refuse_unfinished(mark: Entry) -> None:
    """Raises the error for a folder that still has a writer's mark."""
    folder, number = os.path.dirname(mark.name), mark.name.rpartition(UNFINISHED)[2]
    raise StreamloadError(
        f"{folder} is unfinished: the Writer of part-{number}-* is still running, or failed. Write it again with "
        f"overwrite=True, or delete {UNFINISHED}{number} to read what is there"
    )


def listed_shards(index: Entry, store: Store, present: dict[str, Entry]) -> list[Shard] | None:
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
            return [checked(find(record.name), record) for record in manifest.parse(index.name, data)]
        if kind == "index.json":
            if (listed := mds.parse_index(index.name, data)) is None:
                return None
            return [mds_shard(find(each.raw, each.packed), each.rows, each.size) for each in listed]
        return _hugging_face(folder, orjson.loads(data), find)


def _hugging_face(folder: str, state: object, find: Callable[[str], Entry]) -> list[Shard] | None:
    """The shards that a saved Hugging Face data set lists, or None if the JSON is something else."""
    if not isinstance(state, dict):
        return None
    if len(splits := state.get("splits", ())) > 1:
        raise StreamloadError(f"{folder} has the splits {', '.join(splits)}; read one, such as {folder}{splits[0]}")
    if "_data_files" not in state:
        return None
    return [Shard(find(each["filename"]), ArrowReader) for each in state["_data_files"]]
