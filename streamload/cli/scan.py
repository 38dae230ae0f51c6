"""Reads shards one by one on the calling thread, for the commands that report on each."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamload.cli.source import ReadArguments
from streamload.data.columns import MISSING, Objects
from streamload.dataset.dataset import OnError
from streamload.dataset.read import read
from streamload.errors import FieldError
from streamload.formats.reader import Chunk, FormatReader, ReadOptions, Rows, Shard, Unit
from streamload.formats.selection import entry_to_read, open_reader, selected
from streamload.formats.tokens.flat_arrays import FlatArrayReader
from streamload.looking.stored_media import Opener, connected
from streamload.sources.column_types import ColumnTypes
from streamload.sources.files import FileSource
from streamload.sources.shards import ShardSource
from streamload.storage.file import File


class MediaFile(FormatReader):
    """An image, a recording or a video as a shard, whose one row is its path."""

    tag, has_schema = "media", False

    def __init__(self, shard: Shard, file: File, sidecars: Sequence[File], options: ReadOptions) -> None:
        self.units, self._path = [Unit(1, file.size)], shard.entry.url

    def chunks(self, unit: int, file: File) -> Generator[Chunk, None, None]:
        yield Chunk(1.0, lambda: Rows({"path": Objects([self._path])}, np.zeros(1, np.int64)))


@dataclass(frozen=True, slots=True)
class OpenShard:
    """A shard's reader, with the file that it reads."""

    reader: FormatReader
    file: File
    stored: Shard

    @property
    def sequence_length(self) -> int | None:
        """The number of elements if the shard is one long sequence, and None otherwise."""
        return self.reader.sequence_length if isinstance(self.reader, FlatArrayReader) else None

    @property
    def rows(self) -> int | None:
        if self.sequence_length:
            return 1
        counts = [unit.rows for unit in self.reader.units]
        return None if None in counts else sum(count or 0 for count in counts)


class Scan:
    """Opens and decodes shards with blocking calls."""

    def __init__(self, source: ShardSource, opener: Opener):
        self.shards, self.store, self.options = source.shards, source.store, source.options
        self.opener, self.file = opener, opener.file
        self._seen: dict[str, None] = {}
        self._types = ColumnTypes(self.shards)

    def open(self, shard: Shard) -> OpenShard:
        file = self.file(entry_to_read(shard))
        return OpenShard(open_reader(shard, file, list(map(self.file, shard.sidecars)), self.options), file, shard)

    def _reader(self, number: int) -> tuple[FormatReader, File]:
        opened = self.open(self.shards[number])
        return opened.reader, opened.file

    def blocks(self, shard: OpenShard) -> Generator[tuple[Rows, float], None, None]:
        """Decoded rows, each time with the share of the shard that is done."""
        units = shard.reader.units
        total, done = sum(unit.size for unit in units), 0
        for number, unit in enumerate(units):
            with closing(shard.reader.chunks(number, shard.file)) as chunks:
                for chunk in chunks:
                    rows = chunk.decode()
                    rows.columns = selected(shard.stored, rows, self.options)
                    self._seen.update(dict.fromkeys(rows.columns))
                    if len(rows.numbers):
                        self._types.check(shard.stored, shard.reader.types(shard.file), rows, self._reader)
                    yield rows, (done + chunk.end * unit.size) / total if total else 1.0
            done += unit.size

    def check_columns(self) -> None:
        """Raises if no row so far had a column that was asked for. Formats without a schema cannot tell earlier."""
        if missing := [name for name in self.options.columns or () if name not in self._seen]:
            raise FieldError(f"no row has the column {missing[0]!r}; `streamload inspect` without --columns lists them")


def samples(rows: Rows) -> list[dict[str, Any]]:
    columns = [column.tolist() for column in rows.columns.values()]
    return [
        {name: value for name, value in zip(rows.columns, values, strict=True) if value is not MISSING}
        for _, *values in zip(rows.numbers, *columns, strict=True)
    ]


@contextmanager
def scanning(
    source: ReadArguments, *, skip: bool = False, slices: bool = False, media: bool = False, root: str | None = None
) -> Iterator[Scan]:
    """Finds the shards and connects to their store.

    With `slices`, one long sequence comes as several rows. With `media`, files of media may stand for shards.
    """
    on_error: OnError = "skip" if skip else "raise"
    stored = (source.dataset(on_error) if media else read(**vars(source), on_error=on_error)).branches[0].source
    if isinstance(stored, FileSource):
        shards = tuple(Shard(stored.store.entry(each["path"]), MediaFile, rows=1) for each in stored.items)
        stored = ShardSource(shards, stored.store, ReadOptions(columns=source.columns))
    assert isinstance(stored, ShardSource)
    stored = replace(stored, options=replace(stored.options, slices=(1, 0) if slices else None))
    with connected(stored.store, root) as opener:
        yield Scan(stored, opener)
