"""Finds the files that hold samples, though their format is not that of the shards beside them."""

import re
from contextlib import suppress
from typing import NoReturn

from streamload.errors import StorageError
from streamload.formats.discovery.companions import LIST
from streamload.formats.discovery.names import MEDIA, kind_of
from streamload.formats.discovery.roots import Files, some
from streamload.formats.discovery.splits import KEYWORD, SPLIT_OF
from streamload.storage.store import Store

_DIGITS = re.compile(r"\d+")
_SUFFIXES = re.compile(r"(\.[A-Za-z][A-Za-z0-9]*)+$")
_NO_SHARD = re.compile(r"\.(py|ipynb|sh|ya?ml|toml|log|out|err|pdf|html|pt|ckpt|pkl|index)$")
_LAST_WORD = re.compile(r"[-_][a-z]+$")
_RECORDS = re.compile(rb"(\xef\xbb\xbf)?\s*(\[\s*\{|\{[^\n]*\}\s*\n\s*\{)")
_LARGEST_SETTINGS, _MOST_LOOKED_AT = 16 << 20, 8


def further_shards(chosen: list[str], others: list[str], format: str | None, where: str, *, asked: bool) -> set[str]:
    """Those of the other files that are named like the chosen ones, as `part-1.json` is like `part-0.jsonl`.

    Raises for such a file that cannot be read. If all the files were `asked` for, raises for any other shard too.
    """
    others = [name for name in others if not MEDIA.search(name) and not _NO_SHARD.search(name)]
    stems = set(map(_stem, chosen)) if others else set()
    shapes = set(map(_shape, stems))
    # `0.json` and `0_meta.json` describe `0.tar`, or repeat it. Then it is not clear what `1.json` alone is.
    beside = {name for name in others if {_stem(name), _LAST_WORD.sub("", _stem(name))} & stems}
    unclear = {kind_of(name) for name in beside if _DIGITS.search(_stem(name).rpartition("/")[2])}
    alike = {name for name in others if name not in beside and _shape(_stem(name)) in shapes}
    further = {name for name in alike if _is_readable(kind_of(name), format) and kind_of(name) not in unclear}
    left = set(others) - beside - further if asked else alike - further
    if chosen and left and not format:
        _refuse(chosen[0], sorted(left), where)
    return further


def refuse_records(chosen: list[str], files: Files, store: Store, where: str) -> None:
    """Raises for a `.json` beside JSON Lines that holds records too. Its name does not tell that from settings."""
    others = [name for name in files if name.endswith(".json") and not LIST.search(name)]
    if not others or not (lines := next((name for name in chosen if kind_of(name) == "jsonl"), None)):
        return
    stems = set(map(_stem, chosen))
    for name in [name for name in others if _stem(name) not in stems][:_MOST_LOOKED_AT]:
        with suppress(StorageError):  # It is no shard by its name, so it need not be readable.
            if (files[name].size or 0) > _LARGEST_SETTINGS or _RECORDS.match(store.read(files[name])):
                _refuse(lines, [name], where)


def _is_readable(kind: str | None, format: str | None) -> bool:
    """Whether a file's name tells a format, or else does not gainsay the one that was given."""
    return kind is not None if format is None else kind is None or (kind, format) == ("json", "jsonl")


def _refuse(shard: str, others: list[str], where: str) -> NoReturn:
    raise ValueError(
        f"{where} has the shard {shard}, and also {some(others)}, which may hold samples too. "
        "Choose with format=, or name the files to read with a list or with a pattern that has their suffixes"
    )


def _stem(name: str) -> str:
    """The name without its suffixes, and with one spelling for each split. `c4.001.json.gz` keeps its number."""
    return KEYWORD.sub(lambda match: SPLIT_OF[match[0].lower()], _SUFFIXES.sub("", name))


def _shape(stem: str) -> str:
    """What shards of one series have in common. `en/data` and `de/data` are such, in folders of one depth."""
    return "/" * stem.count("/") + _DIGITS.sub("0", KEYWORD.sub("*", stem.rpartition("/")[2]))
