"""Reads a shard up to a row, as if it ended there."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from streamload.formats.function import NOT_YET
from streamload.formats.reader import Chunk, DeclaredTypes, FormatReader, ReadOptions, Rows, Shard, Unit
from streamload.storage.file import File


def first_rows(shard: Shard, count: int) -> Shard:
    """A shard of only the first rows of another."""
    reader = IndexedFirstRowsReader if shard.reader.indexed else FirstRowsReader
    return replace(shard, reader=reader, rows=count, info=(shard, count))


class FirstRowsReader(FormatReader):
    """Wraps a format's reader. `Shard.info` is the whole shard, and the number of the row to stop before."""

    tag = "first rows of a stream"

    def __init__(self, shard: Shard, file: File, sidecars: Sequence[File], options: ReadOptions) -> None:
        whole: Shard = shard.info[0]
        self._stop: int = shard.info[1]
        self._reader = whole.reader(whole, file, sidecars, replace(options, split_lines=False, slices=None))
        units: list[Unit] = []
        self._last_start = start = 0
        """The number of the last unit's first row."""
        for unit in self._reader.units:
            if start >= self._stop:
                break
            count = self._stop - start if unit.rows is None else min(unit.rows, self._stop - start)
            units.append(unit._replace(rows=count))
            self._last_start, start = start, start + count
        self.units = units

    def types(self, file: File) -> DeclaredTypes:
        return self._reader.types(file)

    def chunks(self, unit: int, file: File) -> Generator[Chunk, None, None]:
        with closing(self._reader.chunks(unit, file)) as chunks:
            if self.units[unit].rows == self._reader.units[unit].rows:
                yield from chunks
                return
            reached = self._last_start
            for chunk in chunks:
                if chunk is NOT_YET:
                    yield chunk
                    continue
                rows = chunk.decode()  # Only that tells which rows a chunk of a stream has.
                reached = int(rows.numbers[-1]) + 1 if len(rows.numbers) else reached
                end = (
                    1.0 if chunk.end >= 1 else min(1.0, (reached - self._last_start) / (self._stop - self._last_start))
                )
                stop = chunk.stop and min(chunk.stop, self._stop)
                yield Chunk(end, partial(self._before_stop, rows), stop, chunk.offset_stop)
                if end >= 1:
                    return

    def _before_stop(self, rows: Rows) -> Rows:
        kept = (rows.numbers < self._stop).nonzero()[0]
        columns = {name: column.take(kept) for name, column in rows.columns.items()}
        offsets = None if rows.offsets is None else rows.offsets[kept]
        return replace(rows, columns=columns, numbers=rows.numbers[kept], offsets=offsets)


class IndexedFirstRowsReader(FirstRowsReader):
    """A `FirstRowsReader` for a format whose rows are counted when a shard is opened."""

    tag = "first rows"
    indexed = True
