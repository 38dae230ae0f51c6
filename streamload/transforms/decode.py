"""`Dataset.decode`: a late step that turns encoded media into arrays."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from streamload.concurrency.context import PassContext, PerPass
from streamload.concurrency.cpu_slots import CpuSlots
from streamload.data.block import SOURCE, Block, Describe, Key
from streamload.data.columns import MISSING, Array, Objects
from streamload.errors import FieldError, NotFoundError, ShardError, StorageError
from streamload.media.audio import Audio
from streamload.media.decoder import Decoder
from streamload.media.image import Image
from streamload.media.lhotse import Cut, Manifest
from streamload.sources.source import Source
from streamload.transforms.decode_batch import DecodeBatch
from streamload.transforms.decode_watch import DecodeWatch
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

    def images(self, *, masks: bool) -> list[Image]:
        return [each for _, each in self.decoders if isinstance(each, Image) and each.is_mask == masks]

    def identity(self) -> str:
        """How a saved state and a data set's `repr` name it."""
        fields = [f"{name}={type(decoder).__name__}" for name, decoder in self.decoders]
        return f"decode({', '.join([*fields, *['skip'] * self.skip])})"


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
        self._watches: PerPass[DecodeWatch] = PerPass()
        self.unseen = {name for _, decoder in transform.decoders for name in decoder.fields}
        """The fields that its decoders name, and that no row has had yet."""

    def watch(self, context: PassContext) -> DecodeWatch:
        """What this pass has seen of the rows."""

        def start() -> DecodeWatch:
            context.cleanup.callback((watch := DecodeWatch()).warn)
            return watch

        return self._watches.get(context, start)

    def notice_fields(self, block: Block) -> list[Key]:
        """Takes those that these rows have out of `unseen`. It returns all their fields."""
        block = block.by_field(self._describe)
        for name, values in self._columns(block, list(self.unseen)).items():
            if any(value is not MISSING for value in values):
                self.unseen.discard(name)
        for manifest in filter(None, (Manifest.around(name) for name, _ in self.transform.decoders)):
            if all(map(manifest.is_mixed, self._fields(block, manifest.fields))):
                self.unseen.clear()  # Decoding them will name the real cause.
        return list(block.columns or ())

    async def apply(
        self, context: PassContext, epoch: int, block: Block, batch: DecodeBatch | None = None
    ) -> tuple[Block, list[str], int]:
        """The decoded rows, and a message for each row that was skipped."""
        if not len(block):
            return block, [], 0
        block, decoders, shared = block.by_field(self._describe), self.transform.decoders, batch or DecodeBatch()
        running = self._running.get(
            context, lambda: [context.cleanup.enter_context(each.running()) for _, each in decoders]
        )
        is_paired, rank = self.mask_seed is not None, context.rank if self._by_rank else 0
        if is_paired and block.origin[0, SOURCE] in shared.lost and _is_random(self, True) != _is_random(self, False):
            raise FieldError(
                "a batched map changes the number of samples between the decode of an image and that of its mask, so "
                "they cannot get the same crop; give both to one decode"
            )

        def decode_field(index: int, media: Media, fields: Any, row: int) -> Array:
            (name, decoder), origin, rng = decoders[index], block.origin[row], None
            if decoder.random:
                # Each field of a sample gets the same numbers, so that an image and its mask get the same crop.
                seed = self.mask_seed if self.mask_seed and _is_mask(decoder) else self.seed
                rng = np.random.default_rng([*seed, epoch, rank, *origin.tolist()])
            if isinstance(decoder, Audio):
                return shared.audio(name, decoder, media.encoded(), fields, origin)
            if isinstance(decoder, Image) and is_paired:
                return shared.image(decoder, media.encoded(), rng, origin)
            return running[index](media.encoded(), fields, rng)

        columns, failures = dict(block.columns or {}), dict[int, str]()
        columns |= {block.key(name): Objects([]) for name, _ in decoders}  # New fields keep this order.
        for masks in (False, True):  # A mask follows its image.
            own = [(index, *each) for index, each in enumerate(decoders) if _is_mask(each[1]) == masks]
            results = await context.tasks.gather(
                self._each_row(
                    context, block, name, decoder, partial(decode_field, index), decoder.join, decoder.reads_ranges
                )
                for index, name, decoder in own
            )
            for (_, name, _), values in zip(own, results, strict=True):
                columns[block.key(name)] = Objects(values, block.nested)
                failures |= {row: str(value) for row, value in enumerate(values) if isinstance(value, ShardError)}
        self.watch(context).decoded(len(block), [*failures.values()])
        block = replace(block, columns=columns)
        return (
            block.take(np.delete(np.arange(len(block)), list(failures))) if failures else block,
            [*failures.values()],
            0,
        )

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
        block, manifest = block.by_field(self._describe), Manifest.around(name) if isinstance(decoder, Audio) else None
        fields = self._fields(block, [*decoder.fields, *(manifest.fields if manifest else ())])
        is_mixed = manifest and any(map(manifest.is_mixed, fields))  # Then it may be that no row has the field.
        values = (is_mixed and self._columns(block, [name])[name]) or block.column(name, self._describe).tolist()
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
                    media, made = None, []
                    try:
                        for media in found[row] if not context.stopped.is_set() else ():
                            made.append(work(media, fields[row], row))
                        results[row] = combine(made) if isinstance(values[row], list) else made[0]
                    except Exception as error:
                        fail(row, media, error)

        for row, value in enumerate(values):
            try:
                if manifest and isinstance(decoder, Audio):
                    value, fields[row][Cut] = manifest.resolve(value, fields[row], decoder.channels(fields[row]))
                if isinstance(value, np.ndarray) and not value.size and value.dtype != np.uint8:
                    value = values[row] = []
                if value is MISSING:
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


def pair_masks(runners: list[DecodeRunner]) -> None:
    """Gives the masks of each `decode` the seed of their image. Other images keep their own, as two views need."""
    if not any(each.transform.images(masks=True) for each in runners):
        return
    leaders = [each for each in runners if _is_random(each, False)]
    for runner in runners:
        if len(leaders) > 1 and runner not in leaders and _is_random(runner, True):
            raise FieldError(
                "several decodes crop images at random, so a mask in a decode of its own cannot tell which to follow; "
                "give it to the decode of its image"
            )
        first = next(iter(leaders or (each for each in runners if _is_random(each, True))), runner)
        runner.mask_seed = (runner if runner in leaders else first).seed


def _is_random(runner: DecodeRunner, masks: bool) -> bool:
    return any(each.random for each in runner.transform.images(masks=masks))


def _is_mask(decoder: Decoder) -> bool:
    return isinstance(decoder, Image) and decoder.is_mask
