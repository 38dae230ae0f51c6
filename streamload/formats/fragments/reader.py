"""Reads a fragment, whichever library gives its record batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa

from streamload.data.columns import OBJECT_BYTES
from streamload.errors import ShardError, StreamloadError
from streamload.formats.arrow.buffers import is_text, is_view
from streamload.formats.arrow.columns import check_schema, to_rows
from streamload.formats.arrow.declared import declared_types
from streamload.formats.damage import select
from streamload.formats.reader import Chunk, DeclaredTypes, FormatReader, ReadOptions, Rows, Shard, Unit
from streamload.formats.spans import is_single, rows_per_chunk
from streamload.storage.file import File


class Scan(NamedTuple):
    """Consecutive rows of a fragment, which its library can read without those before them."""

    rows: int
    decoded: int | None
    """About how many bytes they have once decoded, if that can be told without reading them all."""
    batches: Callable[[], Iterable[Any]]


@dataclass(frozen=True, eq=False)
class Fragment(ABC):
    """A part of an Arrow data set, with all that is needed to read it in another process."""

    schema: Any
    """The data set's, which may have other columns than those that are stored."""

    @abstractmethod
    def scans(self, columns: list[str], options: ReadOptions) -> list[Scan]:
        """All of its rows, in order."""

    def has_changed(self) -> bool:
        """Whether what it refers to has been replaced since the data set was wrapped."""
        return False


class FragmentReader(FormatReader):
    """Reads the `Fragment` that is its `Shard.info`. Each scan is a unit."""

    tag = "fragment"
    indexed = True

    def __init__(self, shard: Shard, file: File, sidecars: Sequence[File], options: ReadOptions) -> None:
        self._fragment: Fragment = shard.info
        self._name, self._options, schema = file.name, options, self._fragment.schema
        names = select(file.name, schema.names, options)
        self._types = declared_types(schema, set(names))
        with self._reading(file.name):
            check_schema([field for field in schema if field.name in names], options.limits)
            self._scans = [scan for scan in self._fragment.scans(names, options) if scan.rows]
        *self._firsts, total = accumulate((scan.rows for scan in self._scans), initial=0)
        self.units = [self._unit(scan, file.size * scan.rows // total) for scan in self._scans]

    def _unit(self, scan: Scan, size: int) -> Unit:
        if scan.decoded is None:
            return Unit(scan.rows, size, held=min(size, 8 * self._options.block_bytes))
        single = is_single(scan.decoded, scan.rows, self._options)
        return Unit(scan.rows, size, single=single, held=scan.decoded)

    def types(self, file: File) -> DeclaredTypes:
        return self._types

    def chunks(self, unit: int, file: File) -> Generator[Chunk, None, None]:
        scan, first, done = self._scans[unit], self._firsts[unit], 0
        single = self.units[unit].single
        tables = _whole(scan) if single else _in_blocks(scan, self._options)
        while done < scan.rows:
            start = first + done
            with self._reading(f"{self._name} from row {start} on"):
                table = next(tables, ())
                done += len(table)
                if done < scan.rows and (single or not table):
                    raise ValueError("it has fewer rows than it has counted")
                if done > scan.rows or (done == scan.rows and next(tables, None)):
                    raise ValueError("it has more rows than it has counted")
            yield Chunk(done / scan.rows, partial(self._decode, table, start), first + done)

    def _decode(self, table: Any, first: int) -> Rows:
        with _named(f"rows {first} to {first + len(table) - 1} of {self._name}"):
            table.validate(full=True)
            return to_rows(self._name, table, first, self._options.limits, table.get_total_buffer_size())

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        with _named(what):
            try:
                yield
            finally:  # A library may read a new file by the old footer, and fail in any way or not at all.
                if self._fragment.has_changed():
                    raise ShardError(f"{self._name} has changed since it was wrapped; open the data set again")


@contextmanager
def _named(what: str) -> Iterator[None]:
    """Names the rows in a library's error. Its type does not tell damage from a store's failure."""
    try:
        yield
    except (StreamloadError, MemoryError):
        raise
    except Exception as error:
        raise ShardError(f"cannot read {what}: {str(error).strip() or type(error).__name__}") from error


def decoded_bytes(batch: Any) -> int:
    """About how many bytes a record batch or table takes as columns."""

    def of(column: Any) -> int:
        if pa.types.is_dictionary(column.type):  # Arrow would count the whole dictionary, for however few rows.
            return 8 * len(column)
        try:
            size: int = column.nbytes
        except pa.ArrowTypeError:  # Older releases cannot measure views.
            size = column.get_total_buffer_size()
        return size + OBJECT_BYTES * len(column) * (is_text(column.type) or is_view(column.type))

    return sum(map(of, batch.columns))


def _whole(scan: Scan) -> Iterator[Any]:
    if batches := list(scan.batches()):
        yield pa.Table.from_batches(batches)


def _in_blocks(scan: Scan, options: ReadOptions) -> Iterator[Any]:
    """A scan's batches, cut and joined to tables of about a block each."""
    held, size = [], 0.0
    for batch in filter(len, scan.batches()):
        decoded = max(decoded_bytes(batch), len(batch) * options.least_row_bytes)
        step = rows_per_chunk(decoded, len(batch), options)
        for start in range(0, len(batch), step):
            held.append(batch.slice(start, step))
            size += decoded * len(held[-1]) / len(batch)
            if 2 * size >= options.block_bytes:
                yield pa.Table.from_batches(held)
                held, size = [], 0.0
    if held:
        yield pa.Table.from_batches(held)
