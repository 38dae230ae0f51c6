"""The kinds of fragments, which differ in where they can be entered."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds

from streamload.formats.arrow.columns import MEMORY
from streamload.formats.fragments.reader import Fragment, Scan, decoded_bytes
from streamload.formats.reader import ReadOptions
from streamload.formats.spans import rows_per_chunk

_SAMPLED_PLACES, _SAMPLED_ROWS = 4, 16


@dataclass(frozen=True, eq=False)
class FileFragment(Fragment):
    """A file that pyarrow scans. Parquet can be entered at each row group, and other formats at their start."""

    fragment: Any
    filter: Any
    status: tuple[int, int | None] | None
    """The size and time that the file had, or None for a buffer."""

    def scans(self, columns: list[str], options: ReadOptions) -> list[Scan]:
        if not isinstance(self.fragment, ds.ParquetFileFragment):
            return [Scan(self._count(self.fragment), None, partial(self._batches, self.fragment, columns))]
        scans, prefixes = [], tuple(f"{name}." for name in columns)
        for part in self.fragment.split_by_row_group(self.filter, self.schema):
            group = part.row_groups[0].metadata
            leaves = map(group.column, range(group.num_columns))
            decoded = sum(
                max(leaf.total_uncompressed_size, 8 * leaf.num_values)
                for leaf in leaves
                if f"{leaf.path_in_schema}.".startswith(prefixes)
            )
            rows = group.num_rows if self.filter is None else self._count(part)
            scans.append(Scan(rows, decoded, partial(self._batches, part, columns)))
        return scans

    def _scanner(self, part: Any, columns: list[str]) -> Any:
        # The loader has threads and reads ahead itself, within bounds that Arrow's would not keep.
        return part.scanner(
            self.schema, columns=columns, filter=self.filter, use_threads=False, batch_readahead=0, memory_pool=MEMORY
        )

    def _count(self, part: Any) -> int:
        # Under a filter `count_rows` may take a whole file for its row group, or trust statistics that ignore NaN.
        scanner = self._scanner(part, [])
        return int(scanner.count_rows()) if self.filter is None else sum(map(len, scanner.to_batches()))

    def _batches(self, part: Any, columns: list[str]) -> Any:
        return self._scanner(part, columns).to_batches()

    def has_changed(self) -> bool:
        return self.status != status_of(self.fragment)


def status_of(fragment: Any) -> tuple[int, int | None] | None:
    """See `FileFragment.status`."""
    if fragment.filesystem is None:
        return None
    info = fragment.filesystem.get_file_info(fragment.path)
    if not info.is_file:
        raise FileNotFoundError("there is no such file")
    return info.size, info.mtime_ns


@dataclass(frozen=True, eq=False)
class LanceFragment(Fragment):
    """A fragment of a Lance data set, which can be entered at any row."""

    dataset: Any
    fragment: Any
    stored_row_bytes: int

    def _scanner(self, **options: Any) -> Any:
        # The fragment's own scanner would ignore the data set's `default_scan_options`.
        return self.dataset.scanner(fragments=[self.fragment], scan_in_order=True, **options)

    def scans(self, columns: list[str], options: ReadOptions) -> list[Scan]:
        def batches(start: int, count: int) -> Any:
            return self._scanner(columns=columns, offset=start, limit=count).to_batches()

        if not (rows := self._scanner(columns=[], with_row_id=True).count_rows()):
            return []
        # Lance's metadata does not tell how large each column is.
        count = max(1, min(_SAMPLED_ROWS, options.block_bytes // _SAMPLED_PLACES // max(1, self.stored_row_bytes)))
        starts = {max(0, rows - count) * place // (_SAMPLED_PLACES - 1) for place in range(_SAMPLED_PLACES)}
        sample = pa.Table.from_batches([batch for start in sorted(starts) for batch in batches(start, count)])
        return _blocks(rows, decoded_bytes(sample) * rows // len(sample), batches, options)


@dataclass(frozen=True, eq=False)
class MemoryFragment(Fragment):
    """A table in memory."""

    table: Any

    def scans(self, columns: list[str], options: ReadOptions) -> list[Scan]:
        table = self.table.select(columns)
        return _blocks(len(table), decoded_bytes(table), lambda *span: table.slice(*span).to_batches(), options)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled slice would take along all of the buffers that it is a slice of.
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.table.schema) as writer:
            writer.write_table(self.table)
        return _unpickled, (sink.getvalue(),)


def _unpickled(stream: Any) -> MemoryFragment:
    table = pa.ipc.open_stream(stream).read_all()
    return MemoryFragment(table.schema, table)


@dataclass(frozen=True, eq=False)
class ForeignFragment(Fragment):
    """Any other library's fragment. It is read from its start, and asked for as little of the interface as will do."""

    fragment: Any
    rows: int

    def scans(self, columns: list[str], options: ReadOptions) -> list[Scan]:
        return [Scan(self.rows, None, partial(self.fragment.to_batches, columns=columns))]


def _blocks(rows: int, decoded: int, batches: Callable[[int, int], Iterable[Any]], options: ReadOptions) -> list[Scan]:
    """A scan for each block, from a function of the first row and the number of rows."""
    step = rows_per_chunk(decoded, rows, options)
    spans = ((start, min(step, rows - start)) for start in range(0, rows, step))
    return [Scan(count, decoded * count // rows, partial(batches, start, count)) for start, count in spans]
