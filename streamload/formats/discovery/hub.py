"""What Hugging Face's files say about a folder: a data set card, a saved `DatasetDict`, and the two caches."""

import posixpath
import re
from typing import Any, TypeAlias

import orjson

from streamload.errors import NotFoundError, StreamloadError
from streamload.formats.damage import as_damage
from streamload.formats.discovery.names import kind_of
from streamload.formats.discovery.roots import Files, is_hidden, some
from streamload.storage.file import Entry
from streamload.storage.store import Store

Declared: TypeAlias = dict[str, list[str]]
"""The names of each split's files. Those that the naming rules have yet to divide are under the key ""."""

DATASET_DICT = "dataset_dict.json"
_SNAPSHOT = re.compile(r"(?:.*/)?snapshots/[0-9a-f]{40}/")
_IN_CACHE = re.compile(r"(^|/)(snapshots|blobs|refs|trees)/")
_CACHED = re.compile(r"(?:.*/)?(?!cache-[0-9a-f]{16})[^/]+?-(\w+(?:\.\w+)*)(?:-\d{5}-of-\d{5})?\.arrow")
_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---[ \t]*\r?\n(.*?)\n---", re.S)
_GLOB_TOKEN = re.compile(r"\*\*/|\*\*|\[[^\]]+\]|.")
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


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
        state = orjson.loads(data)
        return [str(split) for split in state.get("splits", ())] if isinstance(state, dict) else []


def declared_splits(files: Files, store: Store, where: str) -> Declared | None:
    """The splits of a saved `DatasetDict`, or of the cache of `load_dataset`."""
    if DATASET_DICT in files and (splits := saved_splits(files[DATASET_DICT], store)):
        return {split: [name for name in files if name.startswith(f"{split}/")] for split in splits}
    infos = [posixpath.dirname(name) for name in files if name.endswith("dataset_info.json")]
    folders = {folder for folder in infos if posixpath.join(folder, "state.json") not in files}
    cached = {
        name: match[1] for name in files if posixpath.dirname(name) in folders and (match := _CACHED.fullmatch(name))
    }
    arrows = (name for name in files if name.endswith(".arrow") and not posixpath.basename(name).startswith("cache-"))
    if not cached or any(name not in cached for name in arrows) or any(split.isdigit() for split in cached.values()):
        return None
    if len(versions := sorted({posixpath.dirname(name) for name in cached})) > 1:
        raise StreamloadError(f"{where} has several cached data sets: {some(versions)}. Read one of these folders")
    declared: Declared = {}
    for name, split in cached.items():
        declared.setdefault(split, []).append(name)
    return declared


def card_splits(card: Entry, names: list[str], store: Store, where: str) -> Declared | None:
    """The files that a `README.md` gives to its default configuration, or None if it lists none of these names."""
    try:
        front = _FRONT_MATTER.match(store.read(card))
    except NotFoundError:  # A broken link, as in a partial download.
        return None
    if not front or not re.search(rb"^configs\s*:", front[1], re.M):
        return None
    import yaml  # It is slow to import, and most folders have no card.

    try:
        configs = yaml.safe_load(front[1])["configs"] or []
        found = {str(each.get("config_name", "default")): _config_files(each, names) for each in configs}
        defaults = [str(each.get("config_name", "default")) for each in configs if each.get("default")]
    except (yaml.YAMLError, re.error, AttributeError, KeyError, TypeError) as error:
        raise StreamloadError(
            f"the configs in {card.name} cannot be read ({error}). Mend them, or name the shards with a glob"
        ) from None
    # A download may have left out the other configurations.
    found = {config: splits for config, splits in found.items() if splits}
    for config in (*defaults, "default"):
        if config in found:
            return found[config]
    if len(found) > 1:
        examples = (f"{config} ({next(iter(splits.values()))[0]})" for config, splits in found.items())
        raise StreamloadError(
            f"the README.md of {where} has several configurations and no default: {some(examples, 20)}. "
            "Read the folder of one, or name the shards with a glob"
        )
    return next(iter(found.values()), None)


def _config_files(config: dict[str, Any], names: list[str]) -> Declared:
    given = config.get("data_files")
    if given is None:
        given = {"": "**"}
    elif isinstance(given, list) and any(isinstance(each, dict) for each in given):
        given = {each["split"]: each["path"] for each in given}
    elif not isinstance(given, dict):
        given = {"train": given}
    declared = {}
    for split, patterns in given.items():
        globs = [patterns] if isinstance(patterns, str) else patterns
        paths = (posixpath.normpath(posixpath.join(config.get("data_dir") or "", each)) for each in globs)
        if matches := list(filter(re.compile("|".join(map(_expression, paths))).fullmatch, names)):
            declared[str(split)] = matches
    return declared


def _expression(glob: str) -> str:
    return "".join(
        _WILDCARDS.get(token) or (token.replace("[!", "[^") if len(token) > 1 else re.escape(token))
        for token in _GLOB_TOKEN.findall(glob)
    )
