"""`read`, which makes a data set of stored shards."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from streamload import arguments
from streamload.dataset.dataset import Dataset, OnError, Path
from streamload.errors import printable
from streamload.formats.delimited import CsvOptions, CsvReader
from streamload.formats.discovery.discover import discover
from streamload.formats.function import FormatFunction, PortableFunction
from streamload.formats.reader import Limits, ReadOptions
from streamload.recipe import Branch
from streamload.sources.shards import ShardSource
from streamload.storage.cache import Cache
from streamload.storage.store import Store


def read(
    paths: Path | Iterable[Path],
    *,
    format: str | FormatFunction | None = None,
    split: str | None = None,
    columns: Sequence[str] | None = None,
    csv: Mapping[str, Any] | None = None,
    cache: Cache | Path | None = None,
    storage: Mapping[str, Any] | None = None,
    filesystem: Any = None,
    on_error: OnError = "raise",
    allow_pickle: bool = False,
    limits: Limits | None = None,
) -> Dataset:
    """The rows of stored shards.

    Args:
        paths: A file, folder, glob, brace pattern or URL, or a list of them.
        format: The shards' format, where their names do not tell it. Or a function that takes an open, seekable
            binary file and yields its samples, the same ones each time.
        split: One split of a folder, such as `"train"`, by the names of its files and folders. A folder that has
            several needs it, and `"all"` reads them together.
        columns: The fields to decode. By default, all. A dotted path such as `"meta.url"` gives that member under
            that name. The fields of partition folders, such as `label=0/`, count as columns.
        csv: For CSV and TSV, any of `"names"`, the columns of files that have no header; `"separator"`; `"quote"`,
            a character, or None where quotes are text; and `"types"`, such as `{"id": str}`.
        cache: A `Cache`, or a folder, that keeps remote shards on disk.
        storage: The endpoint, credentials, headers and retries of a remote store.
        filesystem: An fsspec filesystem that holds the paths, for a store that is not built in.
        on_error: `"skip"` logs and counts damaged samples and shards, and goes on.
        allow_pickle: Load pickled fields, which can run any code.
        limits: Bounds on a sample's size and nesting, and on a decompressor's window.
    """
    if isinstance(paths, Mapping):
        raise TypeError("paths cannot be a dict; call read once for each split, or give a folder and split=")
    listed = arguments.paths(paths)
    names = None if columns is None else arguments.fields("columns", columns)
    if not all(isinstance(name, str) for name in names or ()):
        raise TypeError(f"columns must be a list of names, not {columns!r}")
    if not isinstance(limits, Limits | None):
        raise TypeError(f"limits must be a Limits, not {limits!r}")
    if not isinstance(split, str | None):
        raise TypeError(f"split must be the name of one split, such as 'train', not {split!r}")
    if split == "":
        raise ValueError("split is empty; give a name such as 'train', or 'all' for all the splits")
    options = ReadOptions(
        columns=tuple(map(str, names)) if names else None,
        skip=arguments.choice("on_error", on_error, "raise", "skip") == "skip",
        allow_pickle=arguments.flag("allow_pickle", allow_pickle),
        limits=limits or Limits(),
    )
    if csv is not None:
        CsvOptions().updated(csv)  # A wrong argument is told before any store is asked.
    store = Store(storage, cache, filesystem)
    format = PortableFunction(format) if callable(format) else format
    shards = discover(listed, store, format, split)
    store.require_copies(entry.url for shard in shards for entry in (shard.entry, *shard.sidecars))
    if csv:
        if not any(issubclass(shard.reader, CsvReader) for shard in shards):
            raise ValueError(
                f'csv= is given, but {printable(shards[0].entry.name)} is not read as CSV or TSV; add format="csv"'
            )
        shards = [
            replace(shard, info=(shard.info or CsvOptions()).updated(csv))
            if issubclass(shard.reader, CsvReader)
            else shard
            for shard in shards
        ]
    return Dataset((Branch(ShardSource(tuple(shards), store, options)),))
