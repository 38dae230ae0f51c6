"""The formats by name, and which one a file's name stands for."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

from streamload.formats import compression
from streamload.formats.arrow.file import ArrowReader
from streamload.formats.delimited.file import CsvReader, TsvReader
from streamload.formats.jsonl.file import JsonlReader
from streamload.formats.mds.file import MdsReader
from streamload.formats.parquet.file import ParquetReader
from streamload.formats.reader import FormatReader
from streamload.formats.tar.file import TarReader
from streamload.formats.text import TextReader
from streamload.formats.tokens.flat_arrays import FlatArrayReader
from streamload.formats.tokens.megatron import MegatronReader

Format: TypeAlias = str | Callable[..., Any] | None
"""A format's name, a user's function, or None where the files' names are to tell it."""

TOKEN_DTYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
READERS: dict[str, type[FormatReader]] = {
    "parquet": ParquetReader,
    "arrow": ArrowReader,
    "jsonl": JsonlReader,
    "csv": CsvReader,
    "tsv": TsvReader,
    "text": TextReader,
    "tar": TarReader,
    "megatron": MegatronReader,
    "mds": MdsReader,
    "npy": FlatArrayReader,
    "llm.c": FlatArrayReader,
    **dict.fromkeys(TOKEN_DTYPES, FlatArrayReader),
}
_WRAPPERS = frozenset([*compression.SUFFIXES, "br", "snappy"])
_SUFFIXES = {
    **dict.fromkeys(["parquet", "parq", "pq"], "parquet"),
    **dict.fromkeys(["arrow", "arrows", "feather", "ipc", "arrow_file", "stream"], "arrow"),
    **dict.fromkeys(["jsonl", "ndjson", "jsonlines", "ldjson"], "jsonl"),
    **dict.fromkeys(["tar", "tgz", "tzst", "txz", "tbz", "tbz2"], "tar"),
    **dict.fromkeys(["txt", "text"], "text"),
    **{each: each for each in ("csv", "tsv", "mds", "npy", "bin", "idx", "json")},
}
IMAGES = "jpe?g|jpe|jfif|a?png|webp|gif|bmp|tiff?|avif|hei[cf]|jxl|jp2|p[bgpn]m"
SOUNDS = "wave?|flac|mp3|og[ga]|opus|m4[ab]|aac|aif[fc]?|au|caf|wma|sph|amr|w64|mka"
_VIDEOS = "mp4|m4v|mov|mkv|webm|avi|mpe?g|m2?ts|ts|wmv|flv|ogv|3gp"
MEDIA = re.compile(rf"\.({IMAGES}|{SOUNDS}|{_VIDEOS})$", re.IGNORECASE)
FOR_MEDIA = "For images, recordings or videos, use sl.files in place of sl.read"


def kind_of(name: str) -> str | None:
    """The format that a file's name tells, or its suffix where that is not enough: "bin", "idx" or "json"."""
    rest, _, last = name.rpartition(".")
    return _kind(rest.rpartition(".")[2], last) if last in _WRAPPERS or not last.islower() else _SUFFIXES.get(last)


@lru_cache(maxsize=256)
def _kind(inner: str, last: str) -> str | None:
    inner, last = inner.lower(), last.lower()
    if last in _SUFFIXES or last not in _WRAPPERS:
        return _SUFFIXES.get(last)
    return "jsonl" if inner == "json" else _SUFFIXES.get(inner)
