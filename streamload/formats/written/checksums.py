"""Reads a shard against its record in the manifest. No byte is decoded before its checksum has matched."""

from bisect import bisect_left, bisect_right
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import accumulate

from streamload.formats.damage import as_damage, damaged
from streamload.formats.reader import Chunk, FormatReader, ReadOptions, Rows, Shard
from streamload.formats.spans import merged
from streamload.formats.written.field_types import FieldType
from streamload.formats.written.json_arrays import restored
from streamload.formats.written.manifest import Record, checksum
from streamload.storage.file import Bytes, File, Range


class _CheckedFile(File):
    """A file that widens each read to the spans that have checksums, and checks those."""

    def __init__(self, file: File, bounds: list[int], checksums: str) -> None:
        self.name, self.size, self.version = file.name, file.size, file.version
        self._file, self._bounds, self._checksums = file, bounds, checksums

    def widened(self, ranges: Sequence[Range]) -> list[Range]:
        bounds = self._bounds
        inside = ((start, min(stop, self.size)) for start, stop in ranges if start < min(stop, self.size))
        return merged((bounds[bisect_right(bounds, a) - 1], bounds[bisect_left(bounds, b)]) for a, b in inside)

    def _check(self, span: int, data: Bytes) -> None:
        if checksum(data) != self._checksums[8 * span : 8 * span + 8]:
            where = f"bytes {self._bounds[span]} to {self._bounds[span + 1]}"
            raise damaged(self.name, f"the checksum of {where} differs from the manifest's")

    def read(self, start: int, stop: int) -> Bytes:
        return self.read_many([(start, stop)])[0]

    def read_many(self, ranges: Sequence[Range]) -> list[Bytes]:
        wide, bounds = self.widened(ranges), self._bounds
        pieces = [memoryview(piece) for piece in self._file.read_many(wide)]
        for (start, stop), piece in zip(wide, pieces, strict=True):
            for span in range(bisect_left(bounds, start), bisect_left(bounds, stop)):
                self._check(span, piece[bounds[span] - start : bounds[span + 1] - start])
        starts = [start for start, _ in wide]
        found = ((bisect_right(starts, start) - 1, start, min(stop, self.size)) for start, stop in ranges)
        return [pieces[at][a - starts[at] : b - starts[at]] if a < b else b"" for at, a, b in found]

    def stream(self, start: int = 0, stop: int | None = None) -> Generator[Bytes, None, None]:
        stop = self.size if stop is None else stop
        for first, last in self.widened([(start, stop)]):
            span, held = bisect_left(self._bounds, first), bytearray()
            with closing(self._file.stream(first, last)) as pieces:
                for piece in pieces:
                    held += piece
                    while first < last and len(held) >= (size := self._bounds[span + 1] - first):
                        data = memoryview(held[:size]).toreadonly()
                        del held[:size]
                        self._check(span, data)
                        yield data[max(0, start - first) : stop - first]
                        span, first = span + 1, first + size


class CheckedReader(FormatReader):
    """Wraps a format's reader to check what it reads. `Shard.info` is that reader's class and the `Record`."""

    tag = "written stream"

    def __init__(self, shard: Shard, file: File, sidecars: Sequence[File], options: ReadOptions) -> None:
        reader: type[FormatReader] = shard.info[0]
        self._record: Record = shard.info[1]
        self._name, self._bounds = file.name, [0, *accumulate(self._record.spans)]
        if file.size != self._bounds[-1]:
            raise damaged(file.name, f"it has {file.size} bytes, and the manifest says {self._bounds[-1]}")
        self._types = {name: FieldType.from_json(kind) for name, kind in self._record.types.items()}
        checked = self._checked(file)
        self._reader = reader(replace(shard, info=self._record.batches), checked, sidecars, options)
        self.units = [unit._replace(ranges=checked.widened(unit.ranges)) for unit in self._reader.units]
        self.has_offsets = self._reader.has_offsets
        if self.indexed:
            self._check_rows(sum(unit.rows or 0 for unit in self.units))

    def _checked(self, file: File) -> _CheckedFile:
        return _CheckedFile(file, self._bounds, self._record.checksums)

    def _check_rows(self, rows: int) -> None:
        if rows != self._record.rows:
            raise damaged(self._name, f"it has {rows} rows, and the manifest says {self._record.rows}")

    def chunks(self, unit: int, file: File) -> Generator[Chunk, None, None]:
        with closing(self._reader.chunks(unit, self._checked(file))) as chunks:
            for chunk in chunks:
                is_last = chunk.end == 1 and unit == len(self.units) - 1
                yield chunk._replace(decode=partial(self._decode, chunk, is_last=is_last))

    def row_at(self, offset: int, file: File) -> int | None:
        return self._reader.row_at(offset, self._checked(file))

    def _decode(self, chunk: Chunk, *, is_last: bool) -> Rows:
        rows = chunk.decode()
        if is_last and not self.indexed and len(rows.numbers) and rows.numbers[-1] >= 0 and not rows.skipped:
            self._check_rows(int(rows.numbers[-1]) + 1)
        with as_damage(self._name, AttributeError):
            for name in self._types.keys() & rows.columns.keys():
                rows.columns[name] = restored(rows.columns[name], self._types[name])
        return rows


class CheckedIndexedReader(CheckedReader):
    """A `CheckedReader` for a format whose rows are counted when a shard is opened."""

    tag = "written"
    indexed = True
