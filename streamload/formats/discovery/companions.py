"""Refuses files that look like further shards, but repeat the same samples or describe them."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NoReturn, TypeAlias

from streamload.formats.compression import named_codec
from streamload.formats.discovery.roots import Files, some
from streamload.formats.reader import Shard
from streamload.formats.tar.file import SharReader, TarReader

_Chosen: TypeAlias = dict[str, str | None]
"""The kind of each chosen file, by its name."""

_SHAR = re.compile(r"(.*/|)([^/.]+)\.\d{6}\.(tar|jsonl(\.gz)?)")
_LHOTSE_MANIFEST = re.compile(r"(.*/|)(?:[^/]*[-_.])?(recordings|supervisions|cuts)(?:[-_.][^/]*)?\.jsonl?(\.gz)?")
LIST = re.compile(r"(^|[-_./])(manifests?|index|metadata|labels|annotations|captions)([-_./]|\d)")
_ABOUT = {"meta": "data", "metadata": "data", "attributes": "documents"}
"""Folders that describe the samples in a folder beside them."""
_MEDIA = frozenset([".jpg", ".jpeg", ".png", ".webp", ".wav", ".flac", ".mp3", ".ogg", ".opus", ".mp4"])


def refuse_companions(chosen: _Chosen, files: Files, format: str | None, where: str) -> None:
    """Raises if the chosen files are not all shards of one data set. `files` are all that they were chosen from."""
    _refuse_lhotse(chosen, files, where)
    if len({name.rpartition(".")[2] for name in chosen} - {"idx"}) > 1:
        _refuse_twins(chosen, where)
        _refuse_lists_of_tars(chosen, where)
    _refuse_descriptions(chosen, files, where)
    if format is None and "text" in chosen.values():
        _refuse_captions(chosen, files, where)


def as_in_shar(parallel: Sequence[Shard]) -> Sequence[Shard]:
    """The shards that `zip` joins. Tars beside the cuts of a Shar folder are read by Lhotse's rules."""
    if not any((match := _SHAR.fullmatch(each.entry.name)) and match[2] == "cuts" for each in parallel):
        return parallel
    return [replace(each, reader=SharReader) if each.reader is TarReader else each for each in parallel]


def _zip_call(paths: Iterable[str]) -> str:
    return f"sl.zip({', '.join(f'sl.read({path!r})' for path in paths)})"


def _refuse(where: str, first: str, second: str, why: str) -> NoReturn:
    raise ValueError(f"{where} has both {first} and {second}{why}; choose with format= or with a glob")


def _refuse_twins(chosen: _Chosen, where: str) -> None:
    """Raises for one name in two formats, or packed and unpacked, which is the same data twice or its metadata."""
    seen: dict[str, str] = {}
    unpacked: dict[str, str] = {}
    for name, kind in chosen.items():
        folder, base = posixpath.split(name)
        twin = seen.setdefault(f"{folder}/{base.partition('.')[0]}", name)
        if chosen[twin] == kind or "idx" in (kind, chosen[twin]):
            twin = unpacked.setdefault(posixpath.splitext(name)[0] if named_codec(name) else name, name)
        if twin != name:
            _refuse(where, twin, name, "")


def _refuse_lists_of_tars(chosen: _Chosen, where: str) -> None:
    if tar := next((name for name, kind in chosen.items() if kind == "tar"), None):
        for name, kind in chosen.items():
            if kind != "tar" and LIST.search(name):
                _refuse(where, tar, name, ", which seems to describe its samples")


def _refuse_descriptions(chosen: _Chosen, files: Files, where: str) -> None:
    tops = {name.partition("/")[0]: name for name in chosen if "/" in name}
    for about, data in _ABOUT.items():
        if about in tops and data in tops:
            root = files[tops[data]].name.removesuffix(tops[data])
            # Dolma has a folder of attributes for each tagger, and below that the layout of the documents.
            own = tops[about].split("/")[: 1 + max(0, tops[about].count("/") - tops[data].count("/"))]
            raise ValueError(
                f"{where} has both {tops[data]} and {tops[about]}, which seems to describe its samples; "
                f"read the folder {data}, or join their rows with {_zip_call([root + data, root + '/'.join(own)])}"
            )


def _refuse_lhotse(chosen: _Chosen, files: Files, where: str) -> None:
    """Raises for Lhotse's Shar folders and manifests, where each file holds other fields of the same samples."""
    if not any("cuts" in name or "supervisions" in name for name in files):
        return
    shar = {match[1] for name in files if (match := _SHAR.fullmatch(name)) and match[2] == "cuts"}
    fields: dict[str, dict[str, str]] = defaultdict(dict)
    for name in chosen:
        match = _SHAR.fullmatch(name)
        if match := match if match and match[1] in shar else _LHOTSE_MANIFEST.fullmatch(name):
            fields[match[1]].setdefault(match[2], name)
    for folder, examples in fields.items():
        if len(examples) > 1:
            advice = f"read one kind with a glob, such as *{min(examples)}*"
            if folder in shar:
                advice += f", or join them with {_zip_call(_shar_globs(folder, files))}"
            raise ValueError(
                f"{where} has Lhotse's {some(examples.values())}, which hold different fields of the same samples; "
                f"{advice}"
            )


def _shar_globs(folder: str, files: Files) -> list[str]:
    """A glob for the cuts, for each other list and for one kind of tar, since all tars have a field `json`."""
    matches = (match for name in files if (match := _SHAR.fullmatch(name)) and match[1] == folder)
    globs = {each[2]: files[each[0]].name[: each.end(2) - each.end()] + f".*.{each[3]}" for each in matches}
    tars = sorted((name for name in globs if globs[name].endswith(".tar")), key=lambda name: name != "recording")
    return [globs[name] for name in sorted(globs, key=lambda name: name != "cuts") if name not in tars[1:]]


def _refuse_captions(chosen: _Chosen, files: Files, where: str) -> None:
    """Raises for text among images or recordings, whose lines are captions or labels, not the samples."""
    for name in files:
        stem, suffix = posixpath.splitext(name)
        if suffix.lower() in _MEDIA and f"{stem}.txt" in chosen:
            raise ValueError(
                f"{where} has {stem}.txt beside {name}, and no shards. Pack such pairs into a tar, "
                'use sl.files for the media alone, or give format="text" for the lines alone'
            )
