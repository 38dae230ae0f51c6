"""`Dataset.decode`: a late step that turns encoded media into arrays."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from streamload.concurrency.context import PassContext, PerPass
from streamload.concurrency.cpu_slots import CpuSlots
from streamload.data.block import Block, Describe, Key
from streamload.data.columns import MISSING, Array, Objects
from streamload.errors import FieldError, NotFoundError, ShardError, StorageError
from streamload.media.decoder import Decoder
from streamload.media.masks import Picture
from streamload.sources.source import Source
from streamload.transforms.media_files import Media, MediaFiles

_FETCHED_AT_ONCE = 64
_ROWS_IN_A_JOB, _FEWEST_ROWS_IN_A_JOB = 256, 4


@dataclass(frozen=True, kw_only=True)
class Decode:
    """`Dataset.decode` among a data set's transforms."""

    decoders: tuple[tuple[Key, Decoder], ...]
    skip: bool
    late: ClassVar[bool] = True
    processes: ClassVar[int] = 0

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
        self._running: PerPass[list[Callable[..., Array]]] = PerPass()
        self._cpu_slots: PerPass[CpuSlots] = PerPass()
        self._seen: PerPass[Seen] = PerPass()
        self.unseen = {name for _, decoder in transform.decoders for name in decoder.fields}
        """The fields that its decoders name, and that no row has had yet."""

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
        running = self._running.get(
            context, lambda: [context.cleanup.enter_context(each.running()) for _, each in decoders]
        )
        rank = context.rank if self._by_rank else 0
        rates = [batch.rates[self, name, decoder] for name, decoder in decoders]

        def decode_field(index: int, media: Media, fields: Any, row: int) -> Array:
            decoder, origin, rng = decoders[index][1], block.origin[row], None
            if decoder.random:
                # Each field of a sample gets the same numbers, so that an image and its mask get the same crop.
                seed = self.mask_seed if self.mask_seed and decoder.role == "mask" else self.seed
                rng = np.random.default_rng([*seed, epoch, rank, *origin.astype(np.uint64).tolist()])
            pictures = batch.pictures.setdefault(origin.tobytes(), []) if self.mask_seed else None
            return running[index](media.encoded(pictures, rates[index]), fields, rng)

        columns, failures = dict(block.columns or {}), dict[int, str]()
        columns |= {block.key(name): Objects([]) for name, _ in decoders}  # New fields keep this order.
        for masks in (False, True):  # A mask follows its image.
            own = [(index, *each) for index, each in enumerate(decoders) if (each[1].role == "mask") == masks]
            results = await context.tasks.gather(
                self._each_row(
                    context, block, name, decoder, partial(decode_field, index), decoder.join, decoder.reads_ranges
                )
                for index, name, decoder in own
            )
            for (_, name, _), values in zip(own, results, strict=True):
                columns[block.key(name)] = Objects(values, block.nested)
                failures |= {row: str(value) for row, value in enumerate(values) if isinstance(value, ShardError)}
        messages, seen = list(failures.values()), self.seen(context)
        seen.decoded += len(block) - len(messages)
        seen.skipped += len(messages)
        block = replace(block, columns=columns)
        if messages:
            seen.first_failure = seen.first_failure or messages[0]
            block = block.take(np.delete(np.arange(len(block)), list(failures)))
        return block, messages, 0

    async def seconds(self, context: PassContext, block: Block, name: Key, decoder: Decoder) -> Array:
        """Each row's duration in a field. It is 0 for a row that will be skipped."""

        def measure(media: Media, fields: Any, _: int) -> float:
            return decoder.seconds(media.encoded(), fields)

        pieces = (
            block.take(np.arange(at, min(at + _ROWS_IN_A_JOB, len(block))))
            for at in range(0, len(block), _ROWS_IN_A_JOB)
        )
        jobs = (self._each_row(context, piece, name, decoder, measure, sum, True) for piece in pieces)
        found = await context.tasks.gather(jobs, context.workers.count + 1)
        return np.array([0.0 if isinstance(value, ShardError) else value for values in found for value in values])

    async def _each_row(
        self,
        context: PassContext,
        block: Block,
        name: Key,
        decoder: Decoder,
        work: Callable[[Media, Any, int], Any],
        combine: Callable[[list[Any]], Any],
        ranges: bool,
    ) -> list[Any]:
        """What `work` gives for each row's value, or the error of a row that is to be skipped.

        A value that is a list, as windows give, has several encoded members, whose results `combine` joins.
        """
        block = block.by_field(self._describe)
        values = self._columns(block, [name])[name]
        fields = self._fields(block, [*decoder.fields, *decoder.fields_around(name)])
        results: list[Any] = [None] * len(block)
        found: dict[int, list[Media]] = {}

        def fail(row: int, media: Media | None, error: Exception) -> None:
            results[row] = self._failure(block, row, name, media, error)
            found.pop(row, None)

        async def open_remote(row: int, media: Media) -> None:
            try:
                await self._files.open(context, media, whole=not ranges)
            except (StorageError, ValueError) as error:
                fail(row, media, error)

        def run(rows: list[int]) -> None:
            with context.counters.timed(f"decode({name})"):
                for row in rows:
                    if context.stopped.is_set():
                        return
                    media, made = None, []
                    try:
                        for media in found[row]:
                            made.append(work(media, fields[row], row))
                        results[row] = combine(made) if isinstance(values[row], list) else made[0]
                    except Exception as error:
                        fail(row, media, error)

        for row, value in enumerate(values):
            try:
                value = decoder.resolve(name, value, fields[row])
                if isinstance(value, np.ndarray) and not value.size and value.dtype != np.uint8:
                    value = values[row] = []
                if value is MISSING:
                    block.column(name, self._describe)  # It raises if no row has the field, which is no bad file.
                    raise ValueError(f"it is missing; the sample has {self._fields_of(block, row)}")
                found[row] = [
                    self._files.find(each, decoder) for each in (value if isinstance(value, list) else [value])
                ]
            except ValueError as error:
                fail(row, None, error)
        remote = [(row, media) for row, members in found.items() for media in members if media.is_remote]
        await context.tasks.gather((open_remote(*each) for each in remote), _FETCHED_AT_ONCE)
        if remote and ranges:  # These wait for the network between their calls, so each gets a thread.
            slots = self._cpu_slots.get(context, lambda: CpuSlots(context.workers.count))
            jobs = [context.io.run(slots.taken()(run), [row]) for row in found]
        else:  # All workers share a batch, so that none idles while a pass's first and last are decoded.
            pieces = np.array_split(
                list(found), max(1, min(context.workers.count, len(found) // _FEWEST_ROWS_IN_A_JOB))
            )
            jobs = [context.workers.run(run, rows.tolist(), urgent=True) for rows in pieces]
        if errors := list(filter(None, await asyncio.gather(*jobs, return_exceptions=True))):
            raise errors[0]
        if any(isinstance(result, list) and result for result in results):  # Then no list's members make one array.
            pairs = zip(values, results, strict=True)
            return [
                list(made) if isinstance(own, list) and isinstance(made, np.ndarray) else made for own, made in pairs
            ]
        return results

    def _columns(self, block: Block, names: list[Any]) -> dict[Any, list[Any]]:
        columns = {name: [MISSING] * len(block) for name in names}
        for name in names:
            with suppress(FieldError):
                columns[name] = block.column(name, self._describe).tolist()
        return columns

    def _fields(self, block: Block, names: list[str]) -> list[dict[Any, Any]]:
        """For each row, the other fields that a decoder looks at. Those that it lacks are None."""
        columns = self._columns(block, names).items()
        return [
            {name: None if values[row] is MISSING else values[row] for name, values in columns}
            for row in range(len(block))
        ]

    def _fields_of(self, block: Block, row: int) -> str:
        columns = block.take(np.array([row])).by_field(self._describe).columns or {}
        return ", ".join(repr(key) for key, column in columns.items() if column.tolist()[0] is not MISSING) or "none"

    def _failure(self, block: Block, row: int, name: Key, media: Media | None, error: Exception) -> ShardError:
        """Raises the error for a row, or returns it if the row is to be skipped."""
        where = f"field {name!r} of {self._describe(block.origin[row])}"
        hint = "; relative paths lie below the decoder's root=" if isinstance(error, NotFoundError) else ""
        # A store that fails now may answer later, so to skip its files would make the epoch depend on luck.
        if isinstance(error, StorageError | MemoryError) and not (
            self.transform.skip and isinstance(error, NotFoundError)
        ):
            error.add_note(f"in {where}{hint}")
            raise error
        file = f"{media.name}, in " if media and media.name else ""
        failure = ShardError(f"cannot decode {file}{where}: {error}{hint}")
        if not self.transform.skip:
            raise failure from error
        return failure

    def close(self) -> None:
        """Its files belong to a pass, so it holds nothing."""
