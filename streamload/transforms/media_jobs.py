"""Runs a decoder's work on the files of a block's rows, for `decode`, `probe` and `duration`."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from streamload.concurrency.context import PassContext, PerPass
from streamload.concurrency.cpu_slots import CpuSlots
from streamload.concurrency.workers import JobSize
from streamload.data.block import Block, Describe, Key
from streamload.data.columns import MISSING
from streamload.errors import FieldError, NotFoundError, ShardError, StorageError
from streamload.media.decoder import Decoder, Media, Rows
from streamload.sources.source import Source
from streamload.storage.file import Entry
from streamload.storage.held import HeldFile
from streamload.transforms.decode_job import Results, Work
from streamload.transforms.media_files import MediaFiles

T = TypeVar("T")
_FETCHED_AT_ONCE = 64
_ROWS_IN_A_JOB = 256


class Found(NamedTuple):
    """One field's files, ready to be read."""

    name: Key
    rows: Rows
    failures: dict[int, ShardError]
    """The errors of the rows to skip."""
    fetches: bool
    """Reading will wait for the network."""


class MediaJobs:
    """Finds one source's files, shares their work among threads, and names their errors."""

    def __init__(self, source: Source, decoders: Iterable[Decoder], describe: Describe, *, skip: bool) -> None:
        self.files = MediaFiles(source, [decoder.root for decoder in decoders if decoder.root])
        self.describe, self.skip = describe, skip
        self.optional: set[Key] = set()
        """The fields that a sample may lack or have as None, which then counts as an empty list."""
        self._job_sizes: dict[str, JobSize] = {}
        self._cpu_slots: PerPass[CpuSlots] = PerPass()

    async def headers(
        self, context: PassContext, block: Block, name: Key, decoder: Decoder, work: Work
    ) -> tuple[list[Any], dict[int, ShardError]]:
        """What this work reads of each row's file, and the errors of the rows to skip."""

        async def read(start: int) -> list[Any]:
            piece = block.take(np.arange(start, min(start + _ROWS_IN_A_JOB, len(block)))).by_field(self.describe)
            found = await self.find(context, piece, name, decoder, whole_up_to=0)

            def run(part: slice) -> Results:
                return work.run(found.rows.part(part), None, context.stopped.is_set)

            parts = await self.run(context, f"probe({name})", run, len(piece), fetches=found.fetches, shared=False)
            values = self.gathered(piece, found, parts)
            failures.update({start + row: error for row, error in found.failures.items()})
            return values

        failures: dict[int, ShardError] = {}
        pieces = await context.tasks.gather(map(read, range(0, len(block), _ROWS_IN_A_JOB)), context.workers.count + 1)
        return [value for piece in pieces for value in piece], failures

    async def find(
        self, context: PassContext, block: Block, name: Key, decoder: Decoder, *, whole_up_to: float
    ) -> Found:
        """Finds what each row's value holds or names. Remote files are opened, and downloaded up to this size."""
        fields = self._fields(block, [*decoder.fields, *decoder.fields_around(name)])
        rows, values = (
            Rows([None] * len(block), fields, [0] * len(block), [None] * len(block)),
            self.columns(block, [name])[name],
        )
        if not fields[0] and set(map(type, values)) == {bytes}:
            return Found(name, rows._replace(values=list(map(Media, values))), {}, False)
        failures, remote = dict[int, ShardError](), list[tuple[int, Media]]()

        def find(row: int, value: Any) -> Media:
            if type((media := self.files.find(value, decoder)).content) is Entry and media.content.remote:
                remote.append((row, media))
            return media

        for row, value in enumerate(values):
            try:
                value = decoder.resolve(name, value, fields[row])
                if (value is None or value is MISSING) and name in self.optional:
                    value = []
                if isinstance(value, np.ndarray) and not value.size and value.dtype != np.uint8:
                    value = []
                if value is MISSING:
                    block.column(name, self.describe)  # It raises if no row has the field, which is no bad file.
                    raise ValueError(f"it is missing; the sample has {self._fields_of(block, row)}")
                rows.values[row] = [find(row, each) for each in value] if isinstance(value, list) else find(row, value)
                if decoder.changes and isinstance(value, list):
                    raise ValueError(f"it is a list of files, and {decoder.changes[0]!r} can follow only one")
            except ValueError as error:
                rows.values[row] = None
                failures[row] = self.failure(block, row, name, None, error)

        async def open_remote(row: int, media: Media) -> None:
            try:
                await self.files.open(context, media, whole_up_to)
            except (StorageError, ValueError) as error:
                rows.values[row], failures[row] = None, self.failure(block, row, name, media.name, error)

        await context.tasks.gather((open_remote(*each) for each in remote), _FETCHED_AT_ONCE)
        return Found(name, rows, failures, any(isinstance(media.content, HeldFile) for _, media in remote))

    async def run(
        self,
        context: PassContext,
        label: str,
        job: Callable[[slice], T],
        count: int,
        *,
        fetches: bool,
        shared: bool = True,
    ) -> list[T]:
        """A job's results for consecutive parts of so many rows. Unless `shared`, one thread has all local files."""
        job_size = self._job_sizes.setdefault(label, JobSize(_ROWS_IN_A_JOB))

        def run(start: int) -> T:
            with context.counters.timed(label) as watch:
                results = job(slice(start, start + size))
            job_size.record(min(size, count - start), watch.seconds)
            return results

        if fetches:  # These wait for the network between their calls, so each gets a thread.
            size, slots = 1, self._cpu_slots.get(context, lambda: CpuSlots(context.workers.count))
            return await asyncio.gather(*[context.io.run(slots.taken()(run), row) for row in range(count)])
        # The workers share a batch that the caller waits for. But each job takes the GIL from the training loop a few
        # times, so there are half as many for each batch that is ready.
        jobs = min(context.workers.count >> len(context.batches_ready), count // job_size.size) if shared else 1
        size = -(-count // max(1, jobs))
        # They are not urgent, since collating the batch before, which makes room for the next, must not wait for them.
        return await asyncio.gather(*[context.workers.run(run, start) for start in range(0, count, size)])

    def gathered(self, block: Block, found: Found, parts: list[Results]) -> list[Any]:
        """The parts' values. It raises their first error, or adds them all to the field's failures."""
        values: list[Any] = []
        for part in parts:
            for row, (file, error) in part.errors.items():
                found.failures[len(values) + row] = self.failure(block, len(values) + row, found.name, file, error)
            values += part.values
        return values

    def columns(self, block: Block, names: list[Any]) -> dict[Any, list[Any]]:
        columns = {name: [MISSING] * len(block) for name in names}
        for name in names:
            with suppress(FieldError):
                columns[name] = block.column(name, self.describe).tolist()
        return columns

    def _fields(self, block: Block, names: list[str]) -> list[dict[Any, Any]]:
        """For each row, the other fields that a decoder looks at. Those that it lacks are None."""
        if not (columns := self.columns(block, names).items()):
            return [{} for _ in range(len(block))]
        return [
            {name: None if values[row] is MISSING else values[row] for name, values in columns}
            for row in range(len(block))
        ]

    def _fields_of(self, block: Block, row: int) -> str:
        columns = block.take(np.array([row])).by_field(self.describe).columns or {}
        return ", ".join(repr(key) for key, column in columns.items() if column.tolist()[0] is not MISSING) or "none"

    def failure(self, block: Block, row: int, name: Key, file: str | None, error: Exception) -> ShardError:
        """Raises the error for a row, or returns it if the row is to be skipped."""
        where = f"field {name!r} of {self.describe(block.origin[row])}"
        hint = "; relative paths lie below the decoder's root=" if isinstance(error, NotFoundError) else ""
        # A store that fails now may answer later, so to skip its files would make the epoch depend on luck.
        if isinstance(error, StorageError | MemoryError) and not (self.skip and isinstance(error, NotFoundError)):
            error.add_note(f"in {f'{file}, in ' if file and not isinstance(error, StorageError) else ''}{where}{hint}")
            raise error
        failure = ShardError(f"cannot decode {f'{file}, in ' if file else ''}{where}: {error}{hint}")
        if not self.skip:
            raise failure from error
        return failure
