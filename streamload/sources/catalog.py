"""Opens a data set's shards when they are needed, and remembers their layout."""

import asyncio
import threading
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from streamload.concurrency.context import Run
from streamload.concurrency.workers import Workers
from streamload.errors import FieldError, NotFoundError, ShardError, StorageError
from streamload.formats.reader import FormatReader, ReadOptions, Shard, Unit
from streamload.storage.file import File
from streamload.storage.store import Session, Store

REMEMBERED = 128
"""Up to this many shards, their indexes stay in memory."""
_SEARCHED_BYTES = 256_000_000


@dataclass(frozen=True, slots=True)
class Opened:
    reader: FormatReader | None
    units: dict[int, Unit]
    """Those that may hold rows, by their number in the reader."""
    damage: str | None = None

    @property
    def rows(self) -> int | None:
        counts = [unit.rows for unit in self.units.values()]
        return None if None in counts else sum(count or 0 for count in counts)


class Catalog:
    def __init__(self, shards: Sequence[Shard], store: Store, options: ReadOptions) -> None:
        self.shards, self._store, self.options = shards, store, options
        self.skippable = (ShardError, NotFoundError) if options.skip else ()
        self._opened: dict[int, Opened] = {}
        self._versions: dict[int, tuple[int, str | None]] = {}
        self._rows: dict[int, int | None] = {}
        self._seen_fields: set[str] = set()
        self._search = threading.Lock()

    def threads(self, run: Run, shard: int) -> Workers:
        return run.io if self.shards[shard].entry.remote else run.workers

    async def _session(self, run: Run) -> Session:
        async with run.shared.setdefault((self, "connecting"), asyncio.Lock()):
            if (self, "session") not in run.shared:
                run.shared[self, "session"] = await run.stack.enter_async_context(self._store.connect())
        return run.shared[self, "session"]  # type: ignore[no-any-return]

    async def file(self, run: Run, shard: int) -> File:
        files: dict[int, asyncio.Task[File]] = run.shared.setdefault((self, "files"), {})
        if shard not in files:
            if len(files) > REMEMBERED:
                del files[next(iter(files))]
            files[shard] = run.tasks.start(self._open_file(run, shard))
        return await asyncio.shield(files[shard])

    async def _open_file(self, run: Run, shard: int) -> File:
        session = await self._session(run)
        async with run.shared.setdefault((self, "opening"), asyncio.Semaphore(32)):
            file = await session.open(self.shards[shard].entry)
        if self._versions.setdefault(shard, (file.size, file.version)) != (file.size, file.version):
            raise StorageError(f"{file.name} changed since this loader first read it; make a new loader to read it")
        return file

    async def open(self, run: Run, shard: int) -> Opened:
        if shard in self._opened:
            return self._opened[shard]
        stored = self.shards[shard]
        try:
            file, session = await self.file(run, shard), await self._session(run)
            sidecars = [await session.open(entry) for entry in stored.sidecars]
            reader = await self.threads(run, shard).run(stored.reader, stored, file, sidecars, self.options)
            opened = Opened(reader, {number: unit for number, unit in enumerate(reader.units) if unit.rows != 0})
        except self.skippable as error:
            opened = Opened(None, {}, str(error))
        self._rows[shard] = opened.rows
        if len(self.shards) <= REMEMBERED:
            self._opened[shard] = opened
        return opened

    async def open_all(self, run: Run) -> list[Opened]:
        return await run.tasks.gather(self.open(run, shard) for shard in range(len(self.shards)))

    async def rows(self, run: Run, shard: int) -> int | None:
        if self.shards[shard].rows is not None or not self.shards[shard].reader.indexed:
            return self.shards[shard].rows
        return self._rows[shard] if shard in self._rows else (await self.open(run, shard)).rows

    async def size(self, run: Run, shard: int) -> int:
        try:
            size = self.shards[shard].entry.size
            return (await self.file(run, shard)).size if size is None else size
        except self.skippable:
            return 0

    def require(self, run: Run, loop: asyncio.AbstractEventLoop, present: Iterable[str]) -> None:
        """Raises if a column that was asked for is nowhere. Without a schema, that takes a look ahead. Blocks."""
        self._seen_fields.update(present)
        if self._seen_fields.issuperset(self.options.columns or ()):
            return
        with self._search:
            wanted = set(self.options.columns or ())
            options = replace(self.options, columns=None, skip=True, block_bytes=1_000_000)
            chunks_left = _SEARCHED_BYTES // options.block_bytes
            for shard, stored in enumerate(self.shards):
                if wanted <= self._seen_fields or chunks_left <= 0 or run.stopped.is_set():
                    break
                try:
                    file = asyncio.run_coroutine_threadsafe(self.file(run, shard), loop).result()
                    if not stored.reader.indexed:
                        reader = stored.reader(stored, file, (), options)
                        chunks_left -= self._note_fields(run, reader, file, wanted, chunks_left)
                except self.skippable:
                    continue
            if missing := sorted(wanted - self._seen_fields):
                raise FieldError(
                    f"there is no column {missing[0]!r} in {self.shards[0].entry.name}"
                    f"{' or the shards after it' if len(self.shards) > 1 else ''}"
                    f"{f' (the first {_SEARCHED_BYTES // 10**6} MB were searched)' if chunks_left <= 0 else ''}; "
                    f"the columns are {', '.join(map(repr, sorted(self._seen_fields)))}"
                )

    def _note_fields(self, run: Run, reader: FormatReader, file: File, wanted: set[str], most: int) -> int:
        count = 0
        for unit in range(len(reader.units)):
            with closing(reader.chunks(unit, file)) as chunks:
                for chunk in chunks:
                    self._seen_fields.update(chunk.decode().columns)
                    count += 1
                    if count >= most or wanted <= self._seen_fields or run.stopped.is_set():
                        return count
        return count
