"""Opens a source's shards when they are needed, and remembers their layout."""

import asyncio
import threading
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate

import numpy as np

from streamload.concurrency.context import PassContext, PerPass
from streamload.concurrency.workers import Workers
from streamload.data.columns import Indices
from streamload.errors import FieldError, NotFoundError, ShardError, StorageError, StreamloadError
from streamload.formats.fragments.entry import FragmentEntry, FragmentFile
from streamload.formats.function import NOT_YET, FunctionReader
from streamload.formats.reader import FormatReader, ReadOptions, Shard, Unit
from streamload.formats.selection import entry_to_read, member_paths, open_reader, selected
from streamload.formats.zipped import SkippedError, ZippedFile, skipping
from streamload.sources.ranges import END
from streamload.storage.file import File
from streamload.storage.local import LocalFile
from streamload.storage.store import Session, Store

_REMEMBERED_SHARDS = 128
"""The indexes of so many shards stay in memory."""
_OPENED_AT_ONCE = 32
_SEARCHED_BYTES = 256_000_000
_MOST_COUNTED_BYTES = 4_000_000


@dataclass(frozen=True)
class ShardIndex:
    """An opened shard: its format's reader, and the units that may hold rows, by their number in that reader."""

    reader: FormatReader | None
    units: dict[int, Unit]
    damage: str | None = None
    """Why there is no reader, for a shard that `on_error="skip"` passes over."""

    @cached_property
    def numbers(self) -> list[int]:
        return list(self.units)

    @cached_property
    def rows(self) -> int | None:
        counts = [unit.rows for unit in self.units.values()]
        return None if None in counts else sum(count or 0 for count in counts)

    @cached_property
    def bounds(self) -> list[int]:
        """The position at which each unit begins, and at last the shard's length, or `END` if that is unknown."""
        units = list(self.units.values())
        if units and (last := units[-1].offsets):
            return [0, *(unit.offsets[0] for unit in units[1:] if unit.offsets), last[1]]
        return [0, END] if self.rows is None else list(accumulate((unit.rows or 0 for unit in units), initial=0))


class Catalog:
    """A source's shards, by their number. Open files last for a pass, and what was learnt from them for longer."""

    def __init__(self, shards: Sequence[Shard], store: Store, options: ReadOptions) -> None:
        self.shards, self._store, self.options = shards, store, options
        self.members = [
            Catalog([shard.members[place].shard for shard in shards], member.store, member.options)
            for place, member in enumerate(shards[0].members if shards else ())
        ]
        """For a zip, the catalogs of the data sets that it joins. They open the files."""
        self.skippable = (SkippedError,) if self.members else (ShardError, NotFoundError) if options.skip else ()
        """The errors that are to be counted and passed over."""
        self._session: PerPass[asyncio.Task[Session]] = PerPass()
        self._opening: PerPass[asyncio.Semaphore] = PerPass()
        self._files: PerPass[dict[int, asyncio.Task[File]]] = PerPass()
        self._indexes: dict[int, ShardIndex] = {}
        self._versions: dict[int, tuple[int, str | None]] = {}
        self._rows: dict[int, int | None] = {}
        self._seen_columns: set[str] = set()
        self._searching = threading.Lock()

    def threads(self, context: PassContext, shard: int) -> Workers:
        """The threads on which blocking reads of a shard belong."""
        return context.io if self.shards[shard].entry.remote else context.workers

    async def _connect(self, context: PassContext) -> Session:
        def connect() -> asyncio.Task[Session]:
            return context.tasks.start(context.cleanup.enter_async_context(self._store.connect()))

        return await asyncio.shield(self._session.get(context, connect))

    async def file(self, context: PassContext, shard: int) -> File:
        """A shard's file. It is an error if that has changed since this catalog first opened it."""
        files = self._files.get(context, dict)
        if shard not in files:
            if len(files) > _REMEMBERED_SHARDS:
                del files[next(iter(files))]
            files[shard] = context.tasks.start(self._open_file(context, shard))
        return await asyncio.shield(files[shard])

    async def _open_file(self, context: PassContext, shard: int) -> File:
        if self.members:
            opened = await context.tasks.gather(each._open_as_member(context, shard) for each in self.members)
            return ZippedFile(*zip(*opened, strict=True))
        if isinstance(entry := self.shards[shard].entry, FragmentEntry):
            return FragmentFile(entry)
        session = await self._connect(context)
        async with self._opening.get(context, partial(asyncio.Semaphore, _OPENED_AT_ONCE)):
            file = await session.open(entry_to_read(self.shards[shard]))
        if self._versions.setdefault(shard, (file.size, file.version)) != (file.size, file.version):
            raise StorageError(f"{file.name} changed since this loader first read it; make a new loader to read it")
        listed = self.shards[shard].entry.version
        if isinstance(file, LocalFile) and listed not in (None, file.version) and file.changed_ns > context.began_ns:
            raise StorageError(f"{file.name} was changed during this pass; make a new loader to read it")
        return file

    async def _open_as_member(self, context: PassContext, shard: int) -> tuple[File, list[File]]:
        with skipping(self.options):
            return await self.file(context, shard), await self._sidecars(context, shard)

    async def _sidecars(self, context: PassContext, shard: int) -> list[File]:
        return [await (await self._connect(context)).open(entry) for entry in self.shards[shard].sidecars]

    async def open(self, context: PassContext, shard: int) -> ShardIndex:
        """Reads a shard's footer or index, if its format has one."""
        if shard in self._indexes:
            return self._indexes[shard]
        stored = self.shards[shard]
        try:
            file, sidecars = await self.file(context, shard), await self._sidecars(context, shard)
            reader = await self.threads(context, shard).run(open_reader, stored, file, sidecars, self.options)
            index = ShardIndex(reader, {number: unit for number, unit in enumerate(reader.units) if unit.rows != 0})
        except self.skippable as error:
            index = ShardIndex(None, {}, str(error))
        self._rows[shard] = index.rows
        # A function's reader is small, and may hold a count that took a whole reading.
        self._indexes[shard] = index
        if len(self._indexes) > _REMEMBERED_SHARDS and stored.reader is not FunctionReader:
            self._indexes.pop(next(iter(self._indexes)), None)
        return index

    async def open_all(self, context: PassContext) -> list[ShardIndex]:
        return await context.tasks.gather(self.open(context, shard) for shard in range(len(self.shards)))

    async def rows(self, context: PassContext, shard: int) -> int | None:
        """The rows of a shard whose format has an index. It is opened unless that was done before."""
        return self._rows[shard] if shard in self._rows else (await self.open(context, shard)).rows

    async def rows_of_zip(self, context: PassContext, shard: int) -> int | None:
        """The rows of a zipped shard, if a member has an index, or is small enough to be counted first."""
        for member in self.members:
            index, file = await member.open(context, shard), await member.file(context, shard)
            if index.rows is None and index.reader and file.size <= _MOST_COUNTED_BYTES:
                chunks = index.reader.chunks(0, file)
                with suppress(ShardError):  # Damage is reported where the shard is read.
                    return await member.threads(context, shard).run(max, (each.stop or 0 for each in chunks))
            if index.rows is not None:
                return index.rows
        return None

    def row_at(self, shard: int, offset: int) -> int | None:
        """The number of the row that begins at a byte of a local shard. It may read all of the shard before that."""
        entry, index = self.shards[shard].entry, self._indexes.get(shard)
        if entry.remote or not index or not index.reader or offset > _SEARCHED_BYTES:
            return None
        with suppress(StreamloadError):
            return index.reader.row_at(offset, LocalFile(entry))
        return None

    async def row_numbers(self, context: PassContext, shard: int, rows: Indices) -> Indices:
        """The numbers of rows of which some are known as `~offset`. It reads all of the shard before those, once."""
        if (rows >= 0).all():
            return rows
        index, file = await self.open(context, shard), await self.file(context, shard)

        def count() -> Indices:
            if not (reader := index.reader):
                raise ShardError(index.damage)
            return np.array([row if row >= 0 else reader.row_at(~row, file) for row in rows.tolist()], np.int64)

        return await self.threads(context, shard).run(count)

    async def size(self, context: PassContext, shard: int) -> int:
        """A shard's bytes, from the listing or else from the store."""
        try:
            size = self.shards[shard].entry.size
            return (await self.file(context, shard)).size if size is None else size
        except self.skippable:
            return 0

    def reader_in_thread(
        self, context: PassContext, loop: asyncio.AbstractEventLoop, shard: int
    ) -> tuple[FormatReader, File]:
        """Opens a shard that has no sidecars within this worker thread."""
        file, index = self._file_in_thread(context, loop, shard), self._indexes.get(shard)
        return (index and index.reader) or open_reader(self.shards[shard], file, (), self.options), file

    def _file_in_thread(self, context: PassContext, loop: asyncio.AbstractEventLoop, shard: int) -> File:
        if not (entry := self.shards[shard].entry).remote and not self.members:
            return FragmentFile(entry) if isinstance(entry, FragmentEntry) else LocalFile(entry)
        if context.stopped.is_set():  # The loop would never answer.
            raise StorageError(f"cannot read {entry.name}: the pass has ended")
        return asyncio.run_coroutine_threadsafe(self.file(context, shard), loop).result()

    def check_columns(self, context: PassContext, loop: asyncio.AbstractEventLoop, present: Iterable[str]) -> None:
        """Raises if a column that was asked for is neither among those present nor anywhere else.

        A format without a schema, such as JSON Lines, is read ahead to find out, so call it in a worker thread.
        """
        self._seen_columns.update(present)
        if self._seen_columns.issuperset(self.options.columns or ()):
            return
        with self._searching:
            wanted = set(self.options.columns or ())
            options = replace(self.options, columns=None, skip=True, block_bytes=1_000_000)
            chunks_left = _SEARCHED_BYTES // options.block_bytes
            for shard, stored in enumerate(self.shards):
                if wanted <= self._seen_columns or chunks_left <= 0 or context.stopped.is_set():
                    break
                try:
                    file = self._file_in_thread(context, loop, shard)
                    if not stored.reader.indexed:
                        reader = stored.reader(stored, file, (), options)
                    elif not stored.sidecars:  # A schema has the column, but only rows tell which members that has.
                        reader = open_reader(stored, file, (), replace(options, columns=self.options.columns))
                    else:
                        continue
                    chunks_left -= self._search(context, stored, reader, file, chunks_left)
                except self.skippable:
                    continue
            if missing := sorted(wanted - self._seen_columns):
                raise FieldError(
                    f"there is no column {missing[0]!r} in {self.shards[0].label}"
                    f"{' or the shards after it' if len(self.shards) > 1 else ''}"
                    f"{f' (the first {_SEARCHED_BYTES // 10**6} MB were searched)' if chunks_left <= 0 else ''}; "
                    f"the columns are {', '.join(map(repr, sorted(self._seen_columns)))}"
                )

    def _search(self, context: PassContext, stored: Shard, reader: FormatReader, file: File, most: int) -> int:
        """Notes the columns of a shard's chunks until all that are wanted were seen. Returns how many it decoded."""
        count, wanted = 0, self.options.columns or ()
        for unit in range(len(reader.units)):
            with closing(reader.chunks(unit, file)) as chunks:
                for chunk in chunks:
                    if chunk is not NOT_YET:
                        rows, count = chunk.decode(), count + 1
                        self._seen_columns.update(rows.columns, selected(stored, rows, self.options))
                        self._seen_columns.update(dict(stored.partition), member_paths(rows.columns, wanted))
                    if count >= most or self._seen_columns.issuperset(wanted) or context.stopped.is_set():
                        return count
        return count
