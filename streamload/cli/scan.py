"""Reads shards one by one on the calling thread, for the commands that report on each."""

import asyncio
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from streamload.cli.source import ReadArguments
from streamload.data.columns import MISSING
from streamload.dataset.read import read
from streamload.errors import FieldError
from streamload.formats.reader import FormatReader, Rows, Shard
from streamload.formats.selection import entry_to_read, open_reader, selected
from streamload.formats.tokens.flat_arrays import FlatArrayReader
from streamload.sources.column_types import ColumnTypes
from streamload.sources.shards import ShardSource
from streamload.storage.file import Entry, File
from streamload.storage.store import Session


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
    """Opens and decodes shards with blocking calls, while an event loop on another thread serves the store."""

    def __init__(self, source: ShardSource, session: Session, loop: asyncio.AbstractEventLoop):
        self.shards, self.store, self.options = source.shards, source.store, source.options
        self._session, self._loop = session, loop
        self._seen: dict[str, None] = {}
        self._types = ColumnTypes(self.shards)

    def file(self, entry: Entry) -> File:
        return asyncio.run_coroutine_threadsafe(self._session.open(entry), self._loop).result()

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
def scanning(source: ReadArguments, *, skip: bool = False, slices: bool = False) -> Iterator[Scan]:
    """Finds the shards and connects to their store. With `slices`, one long sequence comes as several rows."""
    stored = read(**vars(source), on_error="skip" if skip else "raise").branches[0].source
    assert isinstance(stored, ShardSource)
    stored = replace(stored, options=replace(stored.options, slices=(1, 0) if slices else None))
    started: Future[tuple[Session, asyncio.AbstractEventLoop]] = Future()
    finished: Future[None] = Future()

    async def serve() -> None:
        async with stored.store.connect() as session:
            started.set_result((session, asyncio.get_running_loop()))
            await asyncio.wrap_future(finished)

    thread = threading.Thread(target=lambda: asyncio.run(serve()), name="streamload-scan", daemon=True)
    thread.start()
    try:
        yield Scan(stored, *started.result())
    finally:
        finished.set_result(None)
        thread.join(5)
