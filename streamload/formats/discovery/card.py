"""The `configs` of a Hugging Face data set card: which files each split has, and how they are read."""

import fnmatch
import glob
import posixpath
import re
from dataclasses import dataclass
from typing import Any, TypeAlias

from streamload.errors import NotFoundError, StreamloadError
from streamload.formats.delimited import CsvOptions
from streamload.formats.discovery.names import Format, kind_of
from streamload.formats.discovery.roots import Files, is_hidden, some
from streamload.formats.discovery.selection import choose
from streamload.formats.discovery.splits import ALL
from streamload.storage.patterns import matches
from streamload.storage.store import Store

_Picked: TypeAlias = dict[str, dict[str, str]]
"""For each shard, its splits, and the pattern by which it is in each."""

_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---[ \t]*\r?\n(.*?)\n---", re.S)
_TOOLS_FOLDER = re.compile(r"(?:^|/)__[^/]*(?=/)")

_KNOWN = (
    *("config_name", "default", "data_dir", "data_files", "names", "column_names", "sep", "delimiter", "quotechar"),
    # These leave the rows as they are.
    *("description", "version", "citation", "homepage", "license", "language", "pretty_name", "drop_labels"),
    *("chunksize", "batch_size", "block_size", "use_threads", "memory_map", "low_memory", "engine", "verbose"),
)
_HONOURED: dict[str, tuple[Any, ...]] = {
    "encoding": ("utf-8", "utf8", "UTF-8", "utf-8-sig"),
    "quoting": (0, 1, 3),  # csv.QUOTE_MINIMAL, QUOTE_ALL and QUOTE_NONE
    "sample_by": ("line",),
    "keep_linebreaks": (False,),
    "drop_metadata": (False,),
    "on_bad_lines": ("error",),
}
"""Keys that are understood with these values only."""


@dataclass(frozen=True)
class Config:
    """One configuration of a card."""

    data_dir: str
    """It is empty, or ends in a slash."""
    files: dict[tuple[str, str], list[str]]
    """The files that match each split's patterns. The split is "" where the names below `data_dir` are to tell it."""
    csv: CsvOptions | None

    def pick(self, files: Files, store: Store, format: Format, wanted: str | None, where: str) -> _Picked:
        """The shards among the files. Raises if one is missing from the `wanted` split."""
        picked: _Picked = {}
        for (split, pattern), names in self.files.items():
            shards = {name: files[name] for name in names}
            if glob.has_magic(pattern):
                # Unlike a folder, a card's pattern takes in `_a.parquet`, but no tool's own files.
                tools = (None,) if kind_of(pattern) else (None, "json")
                visible = [name for name in names if not is_hidden(name) or (split and kind_of(name) not in tools)]
                shards = choose({name: files[name] for name in visible}, store, format, where, asked=bool(split))
            if not shards and (not split or wanted in (None, ALL, split)):
                raise (StreamloadError if names else NotFoundError)(
                    f"the card of {where} names {pattern}"
                    + (f" for the split {split}" if split else "")
                    + (f", which gives {some(names)} and no shard" if names else ", which is missing")
                    + ". Fetch or unpack the shards, choose other ones with split= or a glob, or give their format="
                )
            for name in shards:
                picked.setdefault(name, {})[split] = pattern
        if not picked:
            declared = some(dict.fromkeys(split for split, _ in self.files))
            raise NotFoundError(f"{where} has none of the shards that its card names for the splits {declared}")
        return picked


def default_config(files: Files, store: Store, where: str) -> Config | None:
    """The configuration that `load_dataset` would read from a folder, or None if it has no card with any."""
    # As in `datasets`, this file goes before the README.
    name = ".huggingface.yaml" if ".huggingface.yaml" in files else "README.md"
    try:
        text = store.read(files[name]) if name in files else b""
    except NotFoundError:  # A broken link, as in a partial download.
        return None
    if name == "README.md":
        text = front[1] if (front := _FRONT_MATTER.match(text)) else b""
    if not re.search(rb"""^["']?configs["']?\s*:""", text, re.M):
        return None
    import yaml  # It is slow to import, and most folders have no card.

    try:
        configs = {str(each.get("config_name", "default")): each for each in yaml.safe_load(text)["configs"] or []}
        if not configs:
            return None
        config = configs[_default(configs, files, f"the {name} of {where}")]
        folder = posixpath.normpath(config.get("data_dir") or "") + "/"
        return Config(folder.removeprefix("./"), _matches(config, files), _csv_options(config))
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise StreamloadError(
            f"the configs in {files[name].name} cannot be read: {' '.join(str(error).split())}. "
            "Mend them, or name the shards with a glob, which reads them without the card"
        ) from None


def _default(configs: dict[str, Any], files: Files, card: str) -> str:
    marked = [name for name, each in configs.items() if each.get("default")] or list({"default"} & configs.keys())
    if len(marked) == 1:
        return marked[0]
    # A download may have left out the other configurations.
    examples = {name: next(filter(None, _matches(configs[name], files).values()), None) for name in marked or configs}
    present = {name: found[0] for name, found in examples.items() if found}
    if len(present) > 1:
        raise StreamloadError(
            f"{card} has several configurations and {'several defaults' if marked else 'no default'}: "
            f"{some((f'{name} ({example})' for name, example in present.items()), 20)}. "
            "Read the folder of one, or name the shards with a glob"
        )
    return next(iter(present or examples))


def _matches(config: dict[str, Any], files: Files) -> dict[tuple[str, str], list[str]]:
    given = config.get("data_files")
    if given is None:
        pairs = [("", "**")]
    elif isinstance(given, list) and any(isinstance(each, dict) for each in given):
        pairs = [(each["split"], each["path"]) for each in given]
    else:
        pairs = list(given.items()) if isinstance(given, dict) else [("train", given)]
    found = {}
    for split, patterns in pairs:
        for each in [patterns] if isinstance(patterns, str) else patterns:
            pattern = posixpath.normpath(posixpath.join(config.get("data_dir") or "", each))
            found[str(split), pattern] = _matching(pattern, files)
    return found


def _matching(pattern: str, files: Files) -> list[str]:
    """As in `datasets`, a folder such as `__MACOSX` counts only if the pattern names it so."""
    parts, tools = pattern.split("/"), len(_TOOLS_FOLDER.findall(pattern))
    if any("**" in part and part != "**" for part in parts):
        raise ValueError(f"in {pattern}, ** must stand alone between slashes")
    likely = fnmatch.filter(files, pattern.replace("**/", "*"))  # It is quick, but its `*` matches a slash too.
    return [name for name in likely if matches(name.split("/"), parts) and len(_TOOLS_FOLDER.findall(name)) == tools]


def _csv_options(config: dict[str, Any]) -> CsvOptions | None:
    """Raises for any key that may change the rows and is not understood."""
    names = config.get("column_names") or config.get("names")
    honoured = {**_HONOURED, "header": ("infer", None if names else 0)}
    for key, value in config.items():
        if key not in _KNOWN and value not in honoured.get(key, (None,)):
            raise ValueError(f"the key {key} may change the rows, and is not understood")
    separator = config.get("delimiter") or config.get("sep")
    # pandas takes a longer separator for a regular expression, so an unquoted \t is a tab.
    separator = "\t" if separator == r"\t" else separator
    options = CsvOptions(names, separator, None if config.get("quoting") == 3 else config.get("quotechar") or ...)
    return None if options == CsvOptions() else options
