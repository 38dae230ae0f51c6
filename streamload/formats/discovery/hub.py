"""What Hugging Face's files say about a folder: a saved `DatasetDict`, and the two caches."""

import posixpath
import re

from streamload.errors import StreamloadError
from streamload.formats import json_values
from streamload.formats.damage import as_damage
from streamload.formats.discovery.names import kind_of
from streamload.formats.discovery.roots import Files, is_hidden, some
from streamload.storage.file import Entry
from streamload.storage.store import Store

DATASET_DICT = "dataset_dict.json"
_SNAPSHOT = re.compile(r"(?:.*/)?snapshots/[0-9a-f]{40}/")
_IN_CACHE = re.compile(r"(^|/)(snapshots|blobs|refs|trees)/")
_CACHED = re.compile(r"(?:.*/)?(?!cache-[0-9a-f]{16})[^/]+?-(\w+(?:\.\w+)*)(?:-\d{5}-of-\d{5})?\.arrow")


def snapshot_folder(files: Files, where: str) -> str:
    """The folder of the repository's files where this is the Hub's download cache, and otherwise ""."""
    found = sorted({match[0] for name in files if "snapshots/" in name and (match := _SNAPSHOT.match(name))})
    if found and any(kind_of(name) and not is_hidden(name) and not _IN_CACHE.search(name) for name in files):
        return ""
    if len(found) > 1:
        raise StreamloadError(f"{where} has several downloads from the Hub: {some(found)}. Read one of these folders")
    return found[0] if found else ""


def saved_splits(index: Entry, store: Store) -> list[str]:
    """The splits that a `dataset_dict.json` lists."""
    data = store.read(index)
    with as_damage(index.name):
        state = json_values.loads(data)
        return [str(split) for split in state.get("splits", ())] if isinstance(state, dict) else []


def declared_splits(files: Files, store: Store, where: str) -> dict[str, str]:
    """The split of each file of a saved `DatasetDict`, or of the cache of `load_dataset`."""
    if DATASET_DICT in files and (splits := saved_splits(files[DATASET_DICT], store)):
        return {name: split for split in splits for name in files if name.startswith(f"{split}/")}
    infos = [posixpath.dirname(name) for name in files if name.endswith("dataset_info.json")]
    folders = {folder for folder in infos if posixpath.join(folder, "state.json") not in files}
    cached = {
        name: match[1] for name in files if posixpath.dirname(name) in folders and (match := _CACHED.fullmatch(name))
    }
    arrows = (name for name in files if name.endswith(".arrow") and not posixpath.basename(name).startswith("cache-"))
    if not cached or any(name not in cached for name in arrows) or any(split.isdigit() for split in cached.values()):
        return {}
    if len(versions := sorted({posixpath.dirname(name) for name in cached})) > 1:
        raise StreamloadError(f"{where} has several cached data sets: {some(versions)}. Read one of these folders")
    return cached
