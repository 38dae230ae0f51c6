"""Lists the fragments of an Arrow data set as shards, each with what tells it from other data."""

import os
import pickle
import posixpath
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import takewhile
from typing import Any

import pyarrow.dataset as ds
import xxhash
from pyarrow.fs import LocalFileSystem

from streamload.errors import NotFoundError, StorageError
from streamload.formats.fragments.entry import FragmentEntry
from streamload.formats.fragments.kinds import FileFragment, ForeignFragment, LanceFragment, MemoryFragment, status_of
from streamload.formats.fragments.reader import Fragment, FragmentReader, decoded_bytes
from streamload.formats.reader import Shard
from streamload.storage.urls import Url, is_url

_ASKED_AT_ONCE = 32
_ROW_BY_ROW = re.compile(
    r"filter|prefilter|columns|with_row_.*|blob_handling|late_materialization|use_.*|scan_.*|.*(_size|_bytes|readahead)"
)
"""Lance's scan options that mean the same for any part of the rows, unlike a limit, an order or a search."""


def fragment_shards(dataset: Any) -> tuple[Shard, ...]:
    """The shards that hold the rows of `dataset.to_table()`, in that order. There is at least one."""
    is_lance = isinstance(dataset, getattr(sys.modules.get("lance"), "LanceDataset", ()))
    shards = tuple(_lance_shards(dataset) if is_lance else _arrow_shards(dataset))
    return shards or (_in_memory(dataset.schema.empty_table(), 0),)


def _shard(fragment: Fragment, name: str, size: int, rows: int | None, *stamped: object, folder: str = "") -> Shard:
    """`name` is that below the folder. The `stamped` values tell its rows from others of that name and size."""
    path = posixpath.join(folder, name)
    stamp = xxhash.xxh3_64_hexdigest(ascii([fragment.schema.names, *stamped]).encode())
    is_file = isinstance(fragment, FileFragment) and isinstance(fragment.fragment.filesystem, LocalFileSystem)
    entry = FragmentEntry(
        os.path.abspath(path) if is_file else f"{path}#{stamp}", path, size, stamp=stamp, is_file=is_file
    )
    return Shard(entry, FragmentReader, rows, info=fragment, name=name)


def _exactly(value: Any) -> object:
    """An expression's `str` leaves out most of a long list of values."""
    return pickle.dumps(value, 4) if isinstance(value, ds.Expression) else value


def _arrow_shards(dataset: Any) -> Iterator[Shard]:
    if type(dataset).get_fragments is not ds.Dataset.get_fragments:
        condition, fragments = None, dataset.get_fragments()
    elif any(kind.__module__.startswith("pyarrow.") for kind in type(dataset).__mro__ if ds.Dataset in kind.__bases__):
        # `get_fragments` refuses a filtered data set, and nothing public tells the filter.
        condition = dataset._scan_options.get("filter")
        fragments = dataset._get_fragments(condition)
    else:  # The inherited method would crash the process.
        raise TypeError(f"cannot load from a {type(dataset).__name__}: it does not implement get_fragments")
    schema, pairs = dataset.schema, [_unfiltered(each, condition) for each in fragments]
    files = [fragment for fragment, _ in pairs if isinstance(fragment, ds.FileFragment)]
    with ThreadPoolExecutor(_ASKED_AT_ONCE) as threads:
        statuses = iter(list(threads.map(_status, files)))
    folder = _folder(getattr(dataset, "files", None) or [each.path for each in files])
    for number, (fragment, own) in enumerate(pairs):
        if isinstance(fragment, ds.FileFragment):
            file = FileFragment(schema, fragment, own, status := next(statuses))
            if status:
                yield _shard(file, fragment.path.removeprefix(folder), status[0], None, _exactly(own), folder=folder)
            else:
                digest = xxhash.xxh3_64_hexdigest(fragment.buffer)
                yield _shard(file, f"fragment {number}", fragment.buffer.size, None, _exactly(own), digest)
        elif type(fragment) is ds.Fragment:
            yield _in_memory(fragment.to_table(schema, filter=own, use_threads=False), number)
        else:
            rows = fragment.count_rows()
            yield _shard(ForeignFragment(schema, fragment, rows), f"fragment {number}", rows, rows)


def _folder(paths: list[str]) -> str:
    """The folder above all files and partitions. `split` goes by the names below it, so more data must not move it."""
    shared = posixpath.commonprefix(paths).split("/")[:-1]
    return "".join(f"{name}/" for name in takewhile(lambda name: "=" not in name, shared))


def _unfiltered(fragment: Any, condition: Any) -> tuple[Any, Any]:
    """A fragment and all that filters it. Those of a union's filtered children have filters of their own."""
    while type(fragment) is getattr(ds, "FilteredFragment", None):
        own = fragment.filter_expression
        fragment, condition = fragment.fragment, own if condition is None else condition & own
    return fragment, condition


def _status(fragment: Any) -> tuple[int, int | None] | None:
    try:
        return status_of(fragment)
    except OSError as error:
        kind = NotFoundError if isinstance(error, FileNotFoundError) else StorageError
        raise kind(f"cannot read {fragment.path}: {error}") from error


def _in_memory(table: Any, number: int) -> Shard:
    rows, values = len(table), []
    for column in table.columns if rows else ():
        with suppress(ValueError, OverflowError):  # Python cannot hold every time.
            values += [column[row].as_py() for row in (0, rows // 2, rows - 1)]
    return _shard(MemoryFragment(table.schema, table), f"fragment {number}", decoded_bytes(table), rows, rows, values)


def _lance_shards(dataset: Any) -> Iterator[Shard]:
    defaults = {key: value for key, value in (dataset._default_scan_options or {}).items() if value is not None}
    if across := [key for key in defaults if not _ROW_BY_ROW.fullmatch(key)]:
        raise ValueError(
            f"cannot read a Lance data set fragment by fragment with {across[0]!r} in its default_scan_options; "
            "leave that out, or wrap pyarrow.dataset.dataset(data.to_table())"
        )
    schema, condition = dataset.schema, defaults.get("filter")
    folder = Url.parse(dataset.uri).name if is_url(dataset.uri) else dataset.uri
    for fragment in dataset.get_fragments():
        metadata, rows = fragment.metadata, fragment.count_rows()
        row_bytes = sum(file.file_size_bytes or 0 for file in metadata.files) // max(1, fragment.physical_rows)
        # Lance never rewrites a file, so versions that agree in these have the same rows in this fragment.
        deletions = metadata.deletion_file and metadata.deletion_file.path(fragment.fragment_id)
        version = [file.path for file in metadata.files], deletions, len(getattr(metadata, "overlays", ()))
        yield _shard(
            LanceFragment(schema, dataset, fragment, row_bytes),
            f"fragment {fragment.fragment_id}",
            rows * max(1, row_bytes),
            rows if condition is None else None,
            version,
            _exactly(condition),
            folder=folder,
        )
