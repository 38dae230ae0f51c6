"""Parquet. A row group is a unit; a large one is decoded page by page."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from streamload.data.columns import OBJECT_BYTES
from streamload.errors import ShardError
from streamload.formats.arrow.columns import MEMORY, check_schema, mixed_rows, to_rows
from streamload.formats.arrow.declared import declared_types
from streamload.formats.damage import as_damage, check_size, damaged, refuse_pointer, select
from streamload.formats.parquet.conventions import Conventions, pyarrow_options
from streamload.formats.parquet.footer import ColumnChunk, RowGroup, row_groups
from streamload.formats.parquet.input import ParquetInput
from streamload.formats.parquet.int96 import doubtful_leaves, with_true_times
from streamload.formats.parquet.lists import ListColumn, UnusualError
from streamload.formats.reader import Chunk, DeclaredTypes, FormatReader, ReadOptions, Rows, Shard, Unit
from streamload.formats.spans import is_single, merged, read_footer, read_tail, rows_per_chunk
from streamload.storage.file import File, Range

_MAGIC = b"PAR1"
_WIDTHS = dict(enumerate([1, 4, 8, 8, 4, 8]))
"""By physical type: boolean, int32, int64, int96, float and double."""
_PAGE = 1 << 20
_Batch: TypeAlias = tuple[int, Callable[[int], Rows]]
"""How many rows it has, and a function that decodes them, given the number of the first."""


@dataclass(frozen=True, slots=True)
class _SelectedGroup:
    """A row group with the columns that were asked for, the number of its first row and its decoded bytes."""

    index: int
    first: int
    rows: int
    decoded: int
    columns: dict[int, ColumnChunk]
    """The column chunks that were asked for, by the index of their leaf in the schema."""


class ParquetReader(FormatReader):
    """Reads a Parquet file with pyarrow, and its lists of numbers with the native kernel where it can."""

    tag = "parquet"
    indexed = True

    def __init__(self, shard: Shard, file: File, sidecars: Sequence[File], options: ReadOptions) -> None:
        self._name, self._options, self._remote = file.name, options, shard.entry.remote
        tail = read_tail(file)
        refuse_pointer(file.name, tail)
        if tail[-4:] == b"PARE":
            raise ShardError(f"{file.name} is encrypted Parquet, which cannot be read")
        if file.size < 12 or tail[-4:] != _MAGIC:
            raise damaged(file.name, "it does not end with Parquet's footer")
        with as_damage(file.name, pa.ArrowException, AttributeError):
            stored, footer = read_footer(file, tail, 8), pq.ParquetReader(MEMORY)
            footer.open(pa.BufferReader(b"".join([_MAGIC, stored, tail[-8:]])))
            self._metadata = footer.metadata
            self._pyarrow_options = pyarrow_options(self._metadata, options)
            footer.open(pa.BufferReader(b""), metadata=self._metadata, **self._pyarrow_options)
            schema = footer.schema_arrow
            self._conventions = Conventions(self._metadata, schema.names, options)
            self._names = self._choose(schema, shard.info)
            check_schema([field for field in schema if field.name in self._names], options.limits)
            paths = footer.column_paths
            self._leaves = [leaf for name in self._names for leaf, path in enumerate(paths) if path[0] == name]
            self._fields = [(name, field) for name in self._names for field in schema if field.name == name]
            self._leaf_names = {leaf: paths[leaf][0] for leaf in self._leaves}
            self._types = declared_types(schema, set(self._names))
            self._int96 = doubtful_leaves(self._metadata, self._leaf_names, self._pyarrow_options)
            self._index(file, row_groups(stored), len(paths))
            self._lists = self._list_columns()

    def _choose(self, stored: Any, info: Any) -> list[str]:
        """The columns of the file's schema that are to be decoded."""
        chosen = select(self._name, [*stored.names, *self._conventions.indexes], self._options)
        return [name for name in chosen if name not in self._conventions.indexes]

    def _list_columns(self) -> dict[int, ListColumn]:
        """The columns that the native kernel may decode, by the index of their leaf."""
        if len(self._names) < len(self._fields):  # Several columns have one name.
            return {}
        fields = dict(self._fields)
        found = {
            leaf: ListColumn.of(fields[name], self._metadata.schema.column(leaf))
            for leaf, name in self._leaf_names.items()
        }
        return {leaf: lists for leaf, lists in found.items() if lists}

    def _index(self, file: File, groups: list[RowGroup], leaves: int) -> None:
        """Checks the row groups, and makes a unit of each that has rows."""
        units, first = [], 0
        self._groups: list[_SelectedGroup] = []
        for index, group in enumerate(groups):
            rows, columns = group.rows, group.columns
            if rows < 0 or len(columns) != leaves:
                raise ValueError(f"row group {index} does not fit the schema")
            if not rows:
                continue
            ranges = merged(columns[leaf].range for leaf in self._leaves)
            if any(start < 0 or stop > file.size for start, stop in ranges):
                raise ValueError(f"row group {index} lies outside the file")
            decoded = sum(self._decoded(columns[leaf], leaf) for leaf in self._leaves)
            check_size(file.name, f"a row of row group {index}", decoded // rows, self._options.limits)
            stored, size = sum(stop - start for start, stop in ranges), sum(c.range[1] - c.range[0] for c in columns)
            if is_single(decoded, rows, self._options):
                units.append(Unit(rows, size, ranges, single=True))
            else:
                pages = sum(min(2 * _PAGE, columns[leaf].uncompressed) for leaf in self._leaves)
                # The levels of a chunk's values take as much room as the values.
                held = pages + min(stored, self._options.block_bytes) + 2 * self._options.block_bytes
                units.append(Unit(rows, size, ranges if stored <= 2 * _PAGE else (), held=held))
            self._groups.append(
                _SelectedGroup(index, first, rows, decoded, {leaf: columns[leaf] for leaf in self._leaves})
            )
            first += rows
        if first != self._metadata.num_rows:
            raise ValueError(f"its row groups have {first} rows, and its footer says {self._metadata.num_rows}")
        self.units = units

    def _decoded(self, column: ColumnChunk, leaf: int) -> int:
        """Estimates a column chunk's bytes once decoded."""
        width: int = _WIDTHS.get(column.physical_type) or self._metadata.schema.column(leaf).length
        if width > 0:
            return column.values * width
        return max(column.uncompressed, column.text_bytes) + column.values * OBJECT_BYTES

    def types(self, file: File) -> DeclaredTypes:
        return self._types

    def chunks(self, unit: int, file: File) -> Generator[Chunk, None, None]:
        group = self._groups[unit]
        if self.units[unit].single or not self._leaves:
            yield Chunk(
                1.0, partial(self._decode_whole, group, file, self.units[unit].ranges), group.first + group.rows
            )
            return
        buffer_size = max(1 << 16, min(_PAGE, self._options.block_bytes // len(self._leaves)))
        step, done = rows_per_chunk(group.decoded, group.rows, self._options), 0
        ranges, streamed = self.units[unit].ranges, []
        if self._remote and not ranges:
            spans = [column.range for column in group.columns.values()]
            ranges = [(start, stop) for start, stop in spans if stop - start <= buffer_size]
            streamed = [(start, stop) for start, stop in spans if stop - start > buffer_size]
        with self._open(file, ranges, streamed) as source:
            batches = self._batches(source, buffer_size, group, step)
            for count, decode in self._with_true_times(batches, source, buffer_size, group, step):
                first, done = group.first + done, done + count
                if done > group.rows:
                    break
                if count:
                    yield Chunk(
                        done / group.rows, partial(self._conventions.apply, partial(decode, first)), first + count
                    )
            _check_rows(group, done)

    def _decode_whole(self, group: _SelectedGroup, file: File, ranges: Sequence[Range]) -> Rows:
        with self._open(file, ranges, ()) as source:
            found = next(self._native_batches(source, 0, group, group.rows), None)
            if found is None:
                reader = self._reader(source, 0)
                table = reader.read_row_group(group.index, column_indices=self._leaves, use_threads=False)
                found = table.num_rows, partial(self._convert, table)
            _check_rows(group, found[0])
            found = next(self._with_true_times(iter([found]), source, 0, group, group.rows))
        return self._conventions.apply(partial(found[1], group.first))

    def _batches(self, source: ParquetInput, buffer_size: int, group: _SelectedGroup, step: int) -> Iterator[_Batch]:
        """A row group in batches of `step` rows. pyarrow takes over where the native kernel gives up."""
        done = 0
        for batch in self._native_batches(source, buffer_size, group, step):
            yield batch
            done += 1
        if done * step < group.rows:
            for rows in islice(self._arrow_batches(source, buffer_size, group, step, self._leaves), done, None):
                yield rows.num_rows, partial(self._convert, rows)

    def _with_true_times(
        self, batches: Iterator[_Batch], source: ParquetInput, buffer_size: int, group: _SelectedGroup, step: int
    ) -> Iterator[_Batch]:
        """The same batches, with their INT96 columns read once more, in microseconds."""
        if not self._int96:
            return batches
        again = self._arrow_batches(source, buffer_size, group, step, self._int96, coerce_int96_timestamp_unit="us")
        return (
            (count, partial(with_true_times, decode, coarse, self._convert))
            for (count, decode), coarse in zip(batches, again, strict=True)
        )

    def _native_batches(
        self, source: ParquetInput, buffer_size: int, group: _SelectedGroup, step: int
    ) -> Iterator[_Batch]:
        """The batches from the start of a row group, for as long as the native kernel can decode its lists."""
        native = {leaf: lists for leaf, lists in self._lists.items() if lists.suits(group.columns[leaf])}
        if not native:
            return
        own = {
            self._leaf_names[leaf]: lists.arrays(source.read_at, group.columns[leaf], group.rows, step)
            for leaf, lists in native.items()
        }
        rest = [leaf for leaf in self._leaves if leaf not in native]
        others = self._arrow_batches(source, buffer_size, group, step, rest) if rest else iter(())
        for start in range(0, group.rows, step):
            count, batch = min(step, group.rows - start), next(others, None)
            if rest and (batch is None or batch.num_rows != count):
                return
            try:
                parts = [(field, next(own[name]) if name in own else batch[name]) for name, field in self._fields]  # type: ignore[index]
            except UnusualError:
                return
            yield count, partial(mixed_rows, self._name, parts, count=count, limits=self._options.limits)

    def _arrow_batches(
        self,
        source: ParquetInput,
        buffer_size: int,
        group: _SelectedGroup,
        step: int,
        leaves: list[int],
        **options: Any,
    ) -> Iterator[Any]:
        reader = self._reader(source, buffer_size, **options)
        yield from reader.iter_batches(step, [group.index], column_indices=leaves, use_threads=False)

    def _convert(self, batch: Any, first: int) -> Rows:
        with as_damage(self._name, pa.ArrowException):
            batch.validate(full=True)
            return to_rows(self._name, batch, first, self._options.limits)

    def _reader(self, source: ParquetInput, buffer_size: int, **options: Any) -> Any:
        reader = pq.ParquetReader(MEMORY)
        reader.open(
            pa.PythonFile(source, mode="r"),
            metadata=self._metadata,
            buffer_size=buffer_size,
            pre_buffer=False,
            page_checksum_verification=True,
            **(self._pyarrow_options | options),
        )
        return reader

    @contextmanager
    def _open(self, file: File, ranges: Sequence[Range], streamed: Sequence[Range]) -> Iterator[ParquetInput]:
        """Opens the file for pyarrow. A store's error is raised as itself, however pyarrow wrapped it."""
        source = ParquetInput(file, ranges, streamed)
        try:
            with as_damage(self._name, pa.ArrowException):
                yield source
        except ShardError as error:
            raise source.error or error from error.__cause__
        finally:
            source.close()


def _check_rows(group: _SelectedGroup, found: int) -> None:
    if found != group.rows:
        raise ValueError(f"row group {group.index} has {found} rows, and the footer says {group.rows}")
