"""Which of the visible files in a folder or glob are shards, told by their names."""

import posixpath
import re
from typing import TypeAlias

from streamload.formats.discovery.companions import refuse_companions
from streamload.formats.discovery.leftovers import further_shards, refuse_records
from streamload.formats.discovery.names import READERS, TOKEN_DTYPES, Format, kind_of
from streamload.formats.discovery.roots import Files
from streamload.storage.store import Store

_Kinds: TypeAlias = set[str | None]

PLAIN = frozenset(["csv", "tsv", "text"])
"""Formats that also serve for labels, logs and notes beside the real shards."""
# Suffixes that also serve for settings, statistics and weights beside the real shards.
_WEAK = frozenset(["npy", "bin", "idx", "json"])

_NOTES = r"readme|licen[cs]e|notice|copying|citation|changelog|checksums|(md5|sha\d+)sums"
_NO_DATA = re.compile(
    rf"(?i:({_NOTES}|requirements)(\.(txt|rst|html|pdf|cff|bib))?|.*\.(md|crc|md5|sha\d+|tmp|lock))$"
    r"|(README|LICEN[CS]E|NOTICE)\b"
)
_LIKE_NOTES = re.compile(rf"({_NOTES})\b", re.I)
_SETTINGS = re.compile(
    r"(config|info|meta|schema|croissant|datapackage|dataset_(infos?|dict)|(dataset-)?metadata|(\d+_)?stats"
    r"|tokenizer(_config)?|special_tokens_map)\.json"
)
_CACHE_OR_METADATA = re.compile(r"cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow|metadata\.(jsonl|csv|parquet)")


def choose(
    files: Files, store: Store, format: Format, where: str, *, strict: bool = False, asked: bool = False
) -> Files:
    """The files that are shards. `strict` leaves out those that only may be. With `asked`, none may be left out."""
    bases = {name: name.rpartition("/")[2] for name in files}
    kinds = {name: kind_of(entry.name) for name, entry in files.items()}
    settings = [name for name in files if kinds[name] == "json" and _SETTINGS.fullmatch(bases[name])]
    passed_over = {*settings, *(name for name in files if _is_note(bases[name], kinds[name], format))}
    if format is None:
        # img2dataset keeps a table of all its attempts beside each tar.
        stems = [name.removesuffix("_stats.json") for name in settings]
        passed_over |= {f"{stem}.parquet" for stem in stems if f"{stem}.tar" in files}
    candidates = {name: kind for name, kind in kinds.items() if name not in passed_over}
    present = set(candidates.values())
    preferences = [present] if callable(format) else _preferences(format)[: 1 if strict else None]
    best = next((each for each in preferences if each & present), set())
    names = [name for name, kind in candidates.items() if kind in best]
    names = [name for name in names if not _CACHE_OR_METADATA.fullmatch(bases[name])] or names
    if not callable(format):
        if len(names) < len(candidates) and not all(_CACHE_OR_METADATA.fullmatch(bases[name]) for name in names):
            taken = set(names)
            others = [name for name in candidates if not (name in taken or _CACHE_OR_METADATA.fullmatch(bases[name]))]
            taken.update(further_shards(names, others, format, where, asked=asked))
            names = [name for name in candidates if name in taken]
        refuse_companions({name: kinds[name] for name in names}, files, format, where)
    if not names and not strict:
        # What was passed over is the data where nothing else is: a folder of Markdown, or a glob for `info.json`.
        pages = [name for name in files if name.endswith(".md") and not _LIKE_NOTES.match(posixpath.basename(name))]
        names = pages if callable(format) or format == "text" else settings if format in (None, "jsonl") else []
    if format is None and not strict:
        refuse_records(names, files, store, where)
    return {name: files[name] for name in names}


def _is_note(base: str, kind: str | None, format: Format) -> bool:
    if kind is None and not callable(format) and _LIKE_NOTES.match(base):
        return True
    return kind in (None, "text") and _NO_DATA.match(base) is not None


def _preferences(format: str | None) -> list[_Kinds]:
    """Sets of kinds of file, the best first. The first set that has any file gives the shards."""
    if format is None:
        return [
            {kind for kind in READERS if kind not in _WEAK | PLAIN},
            {"npy", "bin", "idx"},
            {"json"},
            {"csv", "tsv"},
            {"text"},
        ]
    own: list[_Kinds]
    if format == "megatron":
        own = [{"bin", "idx"}]
    elif format == "llm.c" or format in TOKEN_DTYPES:
        own = [{"bin"}, {"npy"}]
    elif format in ("csv", "tsv"):
        own = [{format}, {"csv", "tsv"}]
    else:
        own = [{format}, {"json"}] if format == "jsonl" else [{format}]
    return [*own, {None, *PLAIN}, {*READERS, "bin"}]
