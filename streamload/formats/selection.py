"""The fields that a shard's rows get: its stored columns, members of those, its partition, and a robot's cameras."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache

import numpy as np

from streamload.data.block import Block, origins
from streamload.data.columns import MISSING, Column, Fixed, Objects
from streamload.errors import FieldError, ShardError
from streamload.formats.arrow.file import ArrowReader
from streamload.formats.compression import named_codec
from streamload.formats.first_rows import FirstRowsReader
from streamload.formats.reader import FormatReader, ReadOptions, Rows, Shard
from streamload.formats.written.checksums import CheckedReader
from streamload.storage.file import Bytes, Entry, File

_ROWS_LOOKED_AT, _DEEPEST_LISTED = 16, 3


def entry_to_read(shard: Shard) -> Entry:
    """A shard's entry, which tells the store whether a compressed file is expected."""
    while issubclass(shard.reader, FirstRowsReader):
        shard = shard.info[0]
    return replace(shard.entry, decompressed=shard.reader.decompresses or bool(named_codec(shard.entry.name)))


def open_reader(shard: Shard, file: File, sidecars: Sequence[File], options: ReadOptions) -> FormatReader:
    """Opens a shard for the stored columns from which `selected` makes those that were asked for."""
    partition = dict(shard.partition)
    if shard.lerobot and options.columns:
        options = replace(options, columns=shard.lerobot.stored_for(options.columns))
    if not any("." in name or name in partition for name in options.columns or ()):
        return shard.reader(shard, file, sidecars, options)
    wanted = options.columns or ()
    stored = tuple(dict.fromkeys(each for name in wanted for each in (name, *_outer_names(name))))
    reader = shard.info[0] if issubclass(shard.reader, CheckedReader) else shard.reader
    if reader.has_schema:
        file = _Remembering(file)
        probing = replace(options, block_bytes=1 << 14, split_lines=False)

        @cache
        def accepts(*names: str) -> bool:
            return _accepts(shard, file, sidecars, replace(probing, columns=names))

        def stored_for(name: str) -> list[str]:
            if "." not in name and name not in partition:
                return [name]
            found = next((each for each in (name, *_outer_names(name)) if accepts(each)), None)
            # A name that the shard lacks is kept, for the format's own error, which lists its columns.
            return [found] if found else [] if name in partition else [name]

        if not accepts(*stored):
            stored = tuple(dict.fromkeys(each for name in wanted for each in stored_for(name)))
    # pyarrow takes an empty choice of an Arrow file's fields for all of them.
    columns = None if reader is ArrowReader and not stored else stored
    return shard.reader(shard, file, sidecars, replace(options, columns=columns))


def _accepts(shard: Shard, file: File, sidecars: Sequence[File], options: ReadOptions) -> bool:
    """Whether a shard may have these columns. A schema tells on opening, or at the start of a stream."""
    try:
        reader = shard.reader(shard, file, sidecars, options)
        if reader.units and reader.units[0].rows is None:
            with closing(reader.chunks(0, file)) as chunks:
                next(chunks, None)
    except FieldError:
        return False
    except ShardError:
        pass  # The damage is reported where the shard is read.
    return True


class _Remembering(File):
    """A file that fetches each range once, so that opening a shard several times costs no more requests."""

    def __init__(self, file: File) -> None:
        self.name, self.size, self.version = file.name, file.size, file.version
        self._read = cache(file.read)

    def read(self, start: int, stop: int) -> Bytes:
        return self._read(start, stop)


def _outer_names(name: str) -> list[str]:
    """The columns that a dotted path may lead into, the longest name first."""
    return [name[:place] for place in range(len(name) - 1, 0, -1) if name[place] == "."]


def selected(shard: Shard, rows: Rows, options: ReadOptions) -> dict[str, Column]:
    """The columns of decoded rows as they were asked for. One that none of the rows has is left out."""
    partition, count = dict(shard.partition), len(rows.numbers)
    if shard.lerobot and not shard.members:
        rows = replace(rows, columns={**rows.columns, **shard.lerobot.fields(rows.columns, shard.entry.name)})
    added = partition if options.conventions else {}
    columns = {}
    for name in options.columns or [*rows.columns, *(name for name in added if name not in rows.columns)]:
        column = rows.columns.get(name)
        for outer in _outer_names(name) if options.columns else ():
            if outer in rows.columns and _has_gaps(column):
                column = _filled(column, members(rows, outer, name))
        if name in (partition if options.columns else added) and _has_gaps(column):
            column = _filled(column, _constant(partition[name], count))
        if column is not None:
            columns[name] = column
    return columns


def _has_gaps(column: Column | None) -> bool:
    return column is None or (isinstance(column, Objects) and any(value is MISSING for value in column.values))


def _filled(column: Column | None, other: Column | None) -> Column | None:
    """A column with another's values in the rows that lack its own."""
    if column is None or other is None:
        return other if column is None else column
    pairs = zip(column.tolist(), other.tolist(), strict=True)
    return Objects([second if first is MISSING else first for first, second in pairs])


def members(rows: Rows, outer: str, path: str) -> Column | None:
    """The values of a dotted path into one column, or None if no row has it."""
    if (column := rows.columns.get(outer)) is None:
        return None
    if not isinstance(column, Objects) and column.plain:  # JSON lists are arrays in some chunks, and lists in others.
        column = Objects(column.tolist())
    with suppress(FieldError):
        return Block(origins(0, 0, rows.numbers, 0), {outer: column}).column(path, str)
    return None


def _constant(value: object, count: int) -> Column:
    if isinstance(value, int | float | np.number | np.bool_) and not np.asarray(value).dtype.hasobject:
        return Fixed(np.full(count, value))
    return Objects([value] * count)


def member_paths(columns: Mapping[str, Column], wanted: Sequence[str]) -> Iterator[str]:
    """For an error, the dotted paths that a few rows have, in the columns that the wanted names lead into."""

    def paths(name: str, value: object, depth: int) -> Iterator[str]:
        for key, member in value.items() if isinstance(value, Mapping) and depth else ():
            yield f"{name}.{key}"
            yield from paths(f"{name}.{key}", member, depth - 1)

    for outer in {outer for name in wanted for outer in _outer_names(name)} & columns.keys():
        if isinstance(column := columns[outer], Objects):
            for value in column.values[:_ROWS_LOOKED_AT]:
                yield from paths(outer, value, _DEEPEST_LISTED)
