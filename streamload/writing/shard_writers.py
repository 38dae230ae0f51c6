"""Writes one shard in each of the formats that `Writer` makes."""

import gzip
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, BinaryIO, ClassVar

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from streamload.formats.arrow.batches import BatchDecoder
from streamload.formats.arrow.messages import MAGIC, parse_footer, parse_message
from streamload.formats.parquet.footer import row_groups
from streamload.formats.reader import Limits, ReadOptions
from streamload.formats.spans import TAIL, read_footer
from streamload.formats.tar.headers import BLOCK
from streamload.formats.written.field_types import FieldType
from streamload.formats.written.json_arrays import to_json
from streamload.formats.written.manifest import Record, checksum
from streamload.storage import local
from streamload.storage.file import File, Range
from streamload.writing.arrow_arrays import record_batch

_STREAM_SPAN = 1 << 20
_LARGE_COLUMN = 1 << 14
DEFAULT = "default"
"""The compression that a writer chooses by itself."""
_LEAST_SAVING = 0.2
"""Decompressing takes about half of a loader's time, so by default it has to save this share of the bytes."""
_FEWEST_BYTES_JUDGED = 4096


class ShardWriter(ABC):
    """Writes one shard, a batch of samples at a time."""

    suffix: ClassVar[str]
    compressions: ClassVar[dict[str | None, str]]
    """What each adds to the suffix."""
    default: ClassVar[str | None] = "zstd"
    """What `DEFAULT` stands for. Arrow and Parquet use it only where it pays."""

    def __init__(self, path: str, compression: str | None) -> None:
        self.path, self._chooses = path, compression == DEFAULT
        self._compression = self.default if self._chooses else compression
        self.rows = 0

    @abstractmethod
    def write(self, samples: list[Any], types: Mapping[str, FieldType]) -> bool:
        """Writes the samples, or writes nothing and returns False if they need another schema."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _layout(self, file: File) -> tuple[list[int], dict[str, Any]]:
        """Where spans should end, so that readers fetch little more than they need, and more for the record."""

    def record(self, name: str) -> Record:
        """Reads the closed shard back for its checksums, syncs it to disk, and gives its record."""
        file = local.LocalFile(local.entry(self.path))
        cuts, details = self._layout(file)
        spans = list(pairwise(sorted({0, *cuts, file.size})))
        checksums = "".join(checksum(file.read(*span)) for span in spans)
        with open(self.path, "r+b") as written:
            os.fsync(written.fileno())
        return Record(name, self.rows, [stop - start for start, stop in spans], checksums, **details)


def _column_cuts(columns: list[Range]) -> list[int]:
    """The offsets that give each large column its own checksum, so that it is not fetched for its neighbours."""
    large = max(_LARGE_COLUMN, (columns[-1][1] - columns[0][0]) // 16)
    return [after[0] for before, after in pairwise(columns) if max(before[1] - before[0], after[1] - after[0]) > large]


def _pays(compressed: int, uncompressed: int) -> bool:
    """Whether compression saves enough to be worth decompressing."""
    # A few bytes hardly compress, and say nothing about the rows that follow them.
    return uncompressed < _FEWEST_BYTES_JUDGED or compressed <= (1 - _LEAST_SAVING) * uncompressed


class _Columnar(ShardWriter):
    """Writes a format that is made of Arrow record batches with one schema."""

    _writer: Any = None

    @abstractmethod
    def _open(self, sink: Any, schema: Any, compression: Any) -> Any: ...

    @abstractmethod
    def _choose_compression(self, trial: Any, batch: Any) -> Any:
        """The compression for a shard, from its first batch and a reader of that batch as a compressed file."""

    def _trial(self, batch: Any) -> Any:
        """A reader of the batch as a compressed file in memory."""
        sink = pa.BufferOutputStream()
        with self._open(sink, batch.schema, self._compression) as writer:
            writer.write_batch(batch)
        return pa.BufferReader(sink.getvalue())

    def write(self, samples: list[Any], types: Mapping[str, FieldType]) -> bool:
        batch = record_batch(samples, types)
        if self._writer is None:
            compression = self._choose_compression(self._trial(batch), batch) if self._chooses else self._compression
            self._schema, self._sink = batch.schema, pa.OSFile(self.path, "wb")
            self._writer = self._open(self._sink, batch.schema, compression)
        elif not batch.schema.equals(self._schema, check_metadata=True):
            return False
        self._writer.write_batch(batch)
        self.rows += len(samples)
        return True

    def close(self) -> None:
        if self._writer is not None and not self._sink.closed:
            with self._sink:
                self._writer.close()


class ArrowWriter(_Columnar):
    """Writes an Arrow IPC file, with a record batch for each batch of samples."""

    suffix = ".arrow"
    compressions: ClassVar = {"zstd": "", "lz4": "", None: ""}

    def _open(self, sink: Any, schema: Any, compression: Any) -> Any:
        return pa.ipc.new_file(sink, schema, options=pa.ipc.IpcWriteOptions(compression=compression, use_threads=False))

    def _choose_compression(self, trial: Any, batch: Any) -> str | None:
        return self._compression if _pays(trial.size(), pa.ipc.get_record_batch_size(batch)) else None

    def _layout(self, file: File) -> tuple[list[int], dict[str, Any]]:
        tail = max(0, file.size - TAIL)
        footer = parse_footer(read_footer(file, file.read(tail, file.size), 4 + len(MAGIC)), file.size)
        options = ReadOptions(limits=Limits(sample=1 << 62, nesting=1 << 16))
        decoder = BatchDecoder(file.name, footer.schema, options)
        cuts, batches = [tail], []
        for extent in footer.batches:
            batch = parse_message(file.read(extent.start, extent.body)).batch
            assert batch is not None
            arrays = reversed(decoder.arrays if decoder.fits(batch) else [])
            starts = {node.column: batch.buffers[first][0] for _, first, node in arrays if node.buffers}
            bounds = [extent.body + start for start in sorted({0, *starts.values()})]
            cuts += [extent.body, *_column_cuts(list(pairwise([*bounds, extent.stop]))), extent.stop]
            batches.append((batch.rows, decoder.needs(batch, extent.stop - extent.body)[1]))
        return cuts, {"batches": batches}


class ParquetWriter(_Columnar):
    """Writes a Parquet file, with a row group for each batch of samples."""

    suffix = ".parquet"
    compressions: ClassVar = {"zstd": "", "lz4": "", "gzip": "", "snappy": "", None: ""}

    def _open(self, sink: Any, schema: Any, compression: Any) -> Any:
        return pq.ParquetWriter(sink, schema, compression=compression or "none", use_dictionary=False)

    def _choose_compression(self, trial: Any, batch: Any) -> dict[str, str | None]:
        group = pq.read_metadata(trial).row_group(0)
        return {
            column.path_in_schema: (
                self._compression if _pays(column.total_compressed_size, column.total_uncompressed_size) else "none"
            )
            for column in map(group.column, range(group.num_columns))
        }

    def _layout(self, file: File) -> tuple[list[int], dict[str, Any]]:
        cuts = [tail := max(0, file.size - TAIL)]
        for group in row_groups(read_footer(file, file.read(tail, file.size), 8)):
            columns = [column.range for column in group.columns]
            cuts += [*_column_cuts(columns), columns[-1][1]]
        return cuts, {}


class _Sequential(ShardWriter):
    """Writes a format that is one stream of bytes, which may be compressed as a whole."""

    def __init__(self, path: str, compression: str | None) -> None:
        super().__init__(path, compression)
        self._file: BinaryIO = open(path, "wb")  # noqa: SIM115
        self._stream: Any = self._file
        if self._compression == "zstd":
            self._stream = zstandard.ZstdCompressor(write_checksum=True).stream_writer(self._file)
        elif self._compression == "gzip":
            self._stream = gzip.GzipFile("", "wb", 6, self._file, mtime=0)

    def close(self) -> None:
        if not self._file.closed:
            with self._file:
                self._stream.close()

    def _layout(self, file: File) -> tuple[list[int], dict[str, Any]]:
        return list(range(0, file.size, _STREAM_SPAN)), {}


class JsonlWriter(_Sequential):
    """Writes JSON Lines, and records the types of the fields that JSON cannot tell."""

    suffix = ".jsonl"
    compressions: ClassVar = {"zstd": ".zst", "gzip": ".gz", None: ""}

    def write(self, samples: list[Any], types: Mapping[str, FieldType]) -> bool:
        self._stream.write(b"\n".join([*map(to_json, samples), b""]))
        self._types = {name: kind.to_json() for name, kind in types.items() if kind.contains("array", "bytes")}
        self.rows += len(samples)
        return True

    def _layout(self, file: File) -> tuple[list[int], dict[str, Any]]:
        return super()._layout(file)[0], {"types": self._types}


class TarWriter(_Sequential):
    """Writes a tar. Its samples come packed already, since packing is what tells whether a sample fits a tar."""

    suffix = ".tar"
    compressions: ClassVar = {None: "", "zstd": ".zst", "gzip": ".gz"}
    default = None

    def write(self, samples: list[Any], types: Mapping[str, FieldType]) -> bool:
        self._stream.write(b"".join(samples))
        self.rows += len(samples)
        return True

    def close(self) -> None:
        try:
            if not self._file.closed:
                self._stream.write(bytes(2 * BLOCK))
        finally:
            super().close()


WRITERS: dict[str, type[ShardWriter]] = {
    "arrow": ArrowWriter,
    "parquet": ParquetWriter,
    "jsonl": JsonlWriter,
    "tar": TarWriter,
}
