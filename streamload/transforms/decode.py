"""`Dataset.decode`: a late step that turns encoded media into arrays."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, ClassVar

import numpy as np

from streamload.concurrency.context import PassContext, PerPass
from streamload.concurrency.cpu_slots import CpuSlots
from streamload.concurrency.processes import Processes
from streamload.concurrency.workers import JobSize
from streamload.data.block import Block, Describe, Key
from streamload.data.columns import MISSING, Array, Fixed, Objects
from streamload.errors import FieldError, NotFoundError, ShardError, StorageError
from streamload.media import draws
from streamload.media.decoder import Decoder, Media, Rows
from streamload.media.masks import Picture
from streamload.sources.source import Source
from streamload.storage.file import Entry
from streamload.transforms.decode_job import BYTE, InProcess, Results, Work
from streamload.transforms.media_files import MediaFiles

_FETCHED_AT_ONCE = 64
_ROWS_IN_A_JOB = 256


@dataclass(frozen=True, kw_only=True)
class Decode:
    """`Dataset.decode` among a data set's transforms."""

    decoders: tuple[tuple[Key, Decoder], ...]
    skip: bool
    processes: int = 0
    late: ClassVar[bool] = True

    @property
    def keeps_rows(self) -> bool:
        return not self.skip

    @property
    def random(self) -> bool:
        return any(decoder.random for _, decoder in self.decoders)

    def has(self, role: str, *, random: bool = False) -> bool:
        """Whether it decodes an `"image"` or a `"mask"`. With `random`, only one with random choices counts."""
        return any(each.role == role and (each.random or not random) for _, each in self.decoders)

    def identity(self) -> str:
        """How a saved state and a data set's `repr` name it."""
        fields = [f"{name}={type(decoder).__name__}" for name, decoder in self.decoders]
        return f"decode({', '.join([*fields, *['skip'] * self.skip])})"


@dataclass
class Seen:
    """What one pass has seen of a `decode`, for the checks that no single row can make."""

    decoded: int = 0
    skipped: int = 0
    first_failure: str = ""
    rates: dict[Key, set[int]] = field(default_factory=dict)
    searching: asyncio.Lock = field(default_factory=asyncio.Lock)


class DecodeBatch:
    """What the decoders note about one source's rows of a batch, over all its `decode` steps."""

    def __init__(self) -> None:
        self.pictures: dict[bytes, list[Picture]] = {}
        """By the origin of their row."""
        self.rates: dict[tuple[DecodeRunner, Key, Decoder], set[int]] = defaultdict(set)


class DecodeRunner:
    """A `Decode` as one loader runs it on one source. `seed` and `by_rank` are as for a `Mapper`."""

    def __init__(
        self, transform: Decode, source: Source, seed: Sequence[int], describe: Describe, *, by_rank: bool
    ) -> None:
        self.transform, self.seed, self._describe, self._by_rank = transform, seed, describe, by_rank
        self.mask_seed: Sequence[int] | None = None
        """The seed of its masks. It is None if the data set decodes none."""
        self._files = MediaFiles(source, [decoder.root for _, decoder in transform.decoders if decoder.root])
        self._works: PerPass[list[Work]] = PerPass()
        decoders = [decoder for _, decoder in transform.decoders]
        self._processes = (
            Processes(count, InProcess(decoders, transform.skip)) if (count := transform.processes) else None
        )
        self._job_sizes: dict[Key, JobSize] = {name: JobSize(_ROWS_IN_A_JOB) for name, _ in transform.decoders}
        self._cpu_slots: PerPass[CpuSlots] = PerPass()
        self._seen: PerPass[Seen] = PerPass()
        self.optional: set[Key] = set()
        """The decoded fields that a sample may lack or have as None, which then counts as an empty list."""
        self.unseen: set[Key] = {name for _, decoder in transform.decoders for name in decoder.fields}
        """The fields that its decoders name, and that no row has had yet."""

    def allow_none(self) -> None:
        """For batches that can hold any number of files for a sample."""
        self.optional = {name for name, _ in self.transform.decoders}
        self.unseen |= self.optional

    def seen(self, context: PassContext) -> Seen:
        return self._seen.get(context, Seen)

    def present(self, block: Block, names: Iterable[Any]) -> set[Any]:
        """Those of these fields that any of the rows has."""
        columns = self._columns(block.by_field(self._describe), list(names))
        return {name for name, values in columns.items() if any(value is not MISSING for value in values)}

    async def apply(
        self, context: PassContext, epoch: int, block: Block, batch: DecodeBatch | None = None
    ) -> tuple[Block, list[str], int]:
        """The decoded rows, and a message for each row that was skipped."""
        if not len(block):
            return block, [], 0
        block, decoders, batch = block.by_field(self._describe), self.transform.decoders, batch or DecodeBatch()
        columns, failures = dict(block.columns or {}), dict[int, ShardError]()
        columns |= {block.key(name): Objects([]) for name, _ in decoders}  # New fields keep this order.
        for masks in (False, True):  # A mask follows its image.
            own = [index for index, (_, decoder) in enumerate(decoders) if (decoder.role == "mask") == masks]
            results = await context.tasks.gather(self._field(context, epoch, block, index, batch) for index in own)
            for index, (column, failed) in zip(own, results, strict=True):
                columns[block.key(decoders[index][0])] = column
                failures |= dict(sorted(failed.items()))
        messages, seen = list(map(str, failures.values())), self.seen(context)
        seen.decoded += len(block) - len(messages)
        seen.skipped += len(messages)
        block = replace(block, columns=columns)
        if messages:
            seen.first_failure = seen.first_failure or messages[0]
            block = block.take(np.delete(np.arange(len(block)), list(failures)))
        return block, messages, 0

    async def _field(
        self, context: PassContext, epoch: int, block: Block, index: int, batch: DecodeBatch
    ) -> tuple[Objects, dict[int, ShardError]]:
        """One field's decoded values, and the errors of the rows that are to be skipped."""
        name, decoder = self.transform.decoders[index]
        rows, failures, fetches = await self._find(context, block, name, decoder, ranges=decoder.reads_ranges)
        if decoder.random:  # Each field of a sample gets the same numbers, so that an image and its mask agree.
            seed = self.mask_seed if self.mask_seed and decoder.role == "mask" else self.seed
            rows = rows._replace(keys=draws.keys([*seed, epoch, context.rank if self._by_rank else 0], block.origin))
        if self.mask_seed:
            rows = rows._replace(pictures=[batch.pictures.setdefault(each.tobytes(), []) for each in block.origin])
        kinds = set(map(type, rows.values))
        shape = (len(block), *decoder.shape) if decoder.shape and kinds == {Media} else None
        if self._processes and not fetches:  # An open remote file belongs to this process's connections.
            parts = [await self._processes.call(context, epoch, f"decode({name})", index, rows, shape)]
            for own, theirs in zip(rows.pictures, parts[0].pictures, strict=True):
                if own is not None:
                    own += [each for each in theirs if each not in own]
        else:
            parts = await self._in_threads(context, name, self._work(context, index), rows, shape, fetches)
        stacked = parts[0].stacked
        batch.rates[self, name, decoder].update(*(part.rates for part in parts))
        values = self._gathered(block, name, parts, failures)
        if list in kinds and any(isinstance(each, list) and each for each in values):  # Then no list is one array.
            pairs = zip(rows.values, values, strict=True)
            values = [list(made) if isinstance(own, list) and made is not None else made for own, made in pairs]
        column = Objects(values if stacked is None else list(stacked), block.nested)
        column.stacked = None if stacked is None else Fixed(stacked, is_spare=True)
        return column, failures

    def _work(self, context: PassContext, index: int) -> Work:
        def start() -> list[Work]:
            enter, skip = context.cleanup.enter_context, self.transform.skip
            return [
                Work(each.decode_together, enter(each.running()), each.join, skip)
                for _, each in self.transform.decoders
            ]

        return self._works.get(context, start)[index]

    async def seconds(self, context: PassContext, block: Block, name: Key, decoder: Decoder) -> Array:
        """Each row's duration in a field. It is 0 for a row that will be skipped."""
        work = Work(None, lambda encoded, fields, _: decoder.seconds(encoded, fields), sum, self.transform.skip)  # type: ignore[arg-type, return-value]

        async def measure(piece: Block) -> list[Any]:
            rows, failures, fetches = await self._find(context, piece, name, decoder, ranges=True)
            return self._gathered(
                piece, name, await self._in_threads(context, name, work, rows, None, fetches), failures
            )

        pieces = np.split(np.arange(len(block)), range(_ROWS_IN_A_JOB, len(block), _ROWS_IN_A_JOB))
        jobs = (measure(block.take(rows).by_field(self._describe)) for rows in pieces if len(rows))
        found = await context.tasks.gather(jobs, context.workers.count + 1)
        return np.array([value or 0.0 for values in found for value in values])

    async def _find(
        self, context: PassContext, block: Block, name: Key, decoder: Decoder, *, ranges: bool
    ) -> tuple[Rows, dict[int, ShardError], bool]:
        """Finds what each row's value holds or names. Remote files are opened, and unless `ranges` downloaded.

        It also gives the errors of the rows to skip, and whether decoding will have to fetch ranges.
        """
        fields = self._fields(block, [*decoder.fields, *decoder.fields_around(name)])
        rows, values = (
            Rows([None] * len(block), fields, [0] * len(block), [None] * len(block)),
            self._columns(block, [name])[name],
        )
        if not fields[0] and set(map(type, values)) == {bytes}:
            return rows._replace(values=list(map(Media, values))), {}, False
        failures, remote = dict[int, ShardError](), list[tuple[int, Media]]()

        def find(row: int, value: Any) -> Media:
            if type((media := self._files.find(value, decoder)).content) is Entry and media.content.remote:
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
                    block.column(name, self._describe)  # It raises if no row has the field, which is no bad file.
                    raise ValueError(f"it is missing; the sample has {self._fields_of(block, row)}")
                rows.values[row] = [find(row, each) for each in value] if isinstance(value, list) else find(row, value)
            except ValueError as error:
                failures[row] = self._failure(block, row, name, None, error)

        async def open_remote(row: int, media: Media) -> None:
            try:
                await self._files.open(context, media, whole=not ranges)
            except (StorageError, ValueError) as error:
                rows.values[row], failures[row] = None, self._failure(block, row, name, media.name, error)

        await context.tasks.gather((open_remote(*each) for each in remote), _FETCHED_AT_ONCE)
        return rows, failures, ranges and bool(remote)

    async def _in_threads(
        self, context: PassContext, name: Key, work: Work, rows: Rows, shape: tuple[int, ...] | None, fetches: bool
    ) -> list[Results]:
        """The results of consecutive parts of the rows."""
        count, job_size = len(rows.values), self._job_sizes.setdefault(name, JobSize(_ROWS_IN_A_JOB))
        allocating, whole = threading.Lock(), cache(lambda: context.batch_memory(shape, BYTE) if shape else None)

        def run(start: int) -> Results:
            with allocating:
                out, part = whole(), slice(start, start + size)
            with context.counters.timed(f"decode({name})") as watch:
                results = work.run(rows.part(part), None if out is None else out[part], context.stopped.is_set)
            job_size.record(len(results.values), watch.seconds)
            results.stacked = out
            return results

        if fetches:  # These wait for the network between their calls, so each gets a thread.
            size, slots = 1, self._cpu_slots.get(context, lambda: CpuSlots(context.workers.count))
            return await asyncio.gather(*[context.io.run(slots.taken()(run), row) for row in range(count)])
        # The workers share a batch that the caller waits for. But each job takes the GIL from the training loop a few
        # times, so there are half as many for each batch that is ready.
        size = -(-count // max(1, min(context.workers.count >> len(context.batches_ready), count // job_size.size)))
        # They are not urgent, since collating the batch before, which makes room for the next, must not wait for them.
        return await asyncio.gather(*[context.workers.run(run, start) for start in range(0, count, size)])

    def _gathered(self, block: Block, name: Key, parts: list[Results], failures: dict[int, ShardError]) -> list[Any]:
        """The parts' values. It raises their first error, or adds them all to `failures`."""
        values: list[Any] = []
        for part in parts:
            for row, (file, error) in part.errors.items():
                failures[len(values) + row] = self._failure(block, len(values) + row, name, file, error)
            values += part.values
        return values

    def _columns(self, block: Block, names: list[Any]) -> dict[Any, list[Any]]:
        columns = {name: [MISSING] * len(block) for name in names}
        for name in names:
            with suppress(FieldError):
                columns[name] = block.column(name, self._describe).tolist()
        return columns

    def _fields(self, block: Block, names: list[str]) -> list[dict[Any, Any]]:
        """For each row, the other fields that a decoder looks at. Those that it lacks are None."""
        if not (columns := self._columns(block, names).items()):
            return [{} for _ in range(len(block))]
        return [
            {name: None if values[row] is MISSING else values[row] for name, values in columns}
            for row in range(len(block))
        ]

    def _fields_of(self, block: Block, row: int) -> str:
        columns = block.take(np.array([row])).by_field(self._describe).columns or {}
        return ", ".join(repr(key) for key, column in columns.items() if column.tolist()[0] is not MISSING) or "none"

    def _failure(self, block: Block, row: int, name: Key, file: str | None, error: Exception) -> ShardError:
        """Raises the error for a row, or returns it if the row is to be skipped."""
        where = f"field {name!r} of {self._describe(block.origin[row])}"
        hint = "; relative paths lie below the decoder's root=" if isinstance(error, NotFoundError) else ""
        # A store that fails now may answer later, so to skip its files would make the epoch depend on luck.
        if isinstance(error, StorageError | MemoryError) and not (
            self.transform.skip and isinstance(error, NotFoundError)
        ):
            error.add_note(f"in {where}{hint}")
            raise error
        failure = ShardError(f"cannot decode {f'{file}, in ' if file else ''}{where}: {error}{hint}")
        if not self.transform.skip:
            raise failure from error
        return failure

    def close(self) -> None:
        if self._processes:
            self._processes.close()
