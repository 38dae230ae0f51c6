"""`Dataset.decode`: a late step that turns encoded media into arrays."""

import asyncio
import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np

from streamload.concurrency.context import PassContext, PerPass
from streamload.concurrency.executor_calls import other_processes
from streamload.data.block import Block, Describe, Key
from streamload.data.columns import MISSING, Array, Fixed, Objects
from streamload.errors import ShardError
from streamload.media import draws
from streamload.media.decoder import Decoder, Media
from streamload.media.masks import Picture
from streamload.media.stretches import TimedDecoder, starts_at_random
from streamload.sources.source import Source
from streamload.transforms.decode_job import BYTE, InProcess, Results, Work, Works, load_files, local_files, stamps_of
from streamload.transforms.media_jobs import Found, MediaJobs

_LARGEST_FETCHED_WHOLE = 1 << 19
"""For a smaller file, the round trips for its ranges would take longer than all its bytes."""
_LARGEST_SENT = 1 << 25
"""An executor's workers cannot read ranges through this process, so they get files of up to this size whole."""


@dataclass(frozen=True, kw_only=True)
class Decode:
    """`Dataset.decode` among a data set's transforms."""

    decoders: tuple[tuple[Key, Decoder], ...]
    skip: bool
    processes: int = 0
    """With an executor, the number of its workers."""
    executor: Executor | None = None
    late: ClassVar[bool] = True

    def __post_init__(self) -> None:
        apart = [name for name, each in self.decoders if isinstance(each, TimedDecoder) and each.draws_its_own_start]
        if apart and (in_step := [name for name, each in self.decoders if starts_at_random(each)]):
            raise ValueError(
                f"with frames and stride, {apart[0]!r} would begin at another place than {in_step[0]!r}; to keep them "
                "in step, give it fps and start='random' in place of stride. Else decode them in separate calls"
            )

    @property
    def keeps_rows(self) -> bool:
        return not self.skip

    @property
    def random(self) -> bool:
        return any(decoder.random for _, decoder in self.decoders)

    def has(self, role: str, *, random: bool = False) -> bool:
        """Whether it decodes an `"image"` or a `"mask"`. With `random`, only one with random choices counts."""
        return any(each.role == role and (each.random or not random) for _, each in self.decoders)

    def holders(self, block: Block) -> Iterator[tuple[Key, list[str]]]:
        """For each dotted path that a decoder changes, the field that has its old value, and the way into that."""
        for name in (name for _, decoder in self.decoders for name in decoder.changes):
            for outer, column in (block.columns or {}).items():
                if name.startswith(f"{outer}.") and isinstance(column, Objects):
                    yield outer, name.removeprefix(f"{outer}.").split(".")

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
        decoders = [decoder for _, decoder in transform.decoders]
        self._jobs = MediaJobs(source, decoders, describe, skip=transform.skip)
        self._works: PerPass[Works] = PerPass()
        self._in_process = InProcess(decoders, transform.skip, owns_process=transform.executor is None)
        self._processes = other_processes(transform.processes, transform.executor, self._in_process)
        self._sends_files = False
        """A worker of the executor has failed to find a local file, so those go along as bytes."""
        self._seen: PerPass[Seen] = PerPass()
        self.optional = self._jobs.optional
        self.unseen: set[Key] = {name for decoder in decoders for name in decoder.fields}
        """The fields that its decoders name, and that no row has had yet."""
        in_step = [index for index, each in enumerate(decoders) if starts_at_random(each)]
        groups = [[index] for index in range(len(decoders)) if index not in in_step] + [in_step] * bool(in_step)
        self._rounds = [[each for each in groups if (decoders[each[0]].role == "mask") == last] for last in (0, 1)]
        """The numbers of the decoders that share their jobs. Masks come in a second round, after their images."""

    def allow_none(self) -> None:
        """For batches that can hold any number of files for a sample."""
        self.optional |= {name for name, _ in self.transform.decoders}
        self.unseen |= self.optional

    def seen(self, context: PassContext) -> Seen:
        return self._seen.get(context, Seen)

    def present(self, block: Block, names: Iterable[Any]) -> set[Any]:
        """Those of these fields that any of the rows has."""
        columns = self._jobs.columns(block.by_field(self._describe), list(names))
        return {name for name, values in columns.items() if any(value is not MISSING for value in values)}

    async def apply(
        self, context: PassContext, epoch: int, block: Block, batch: DecodeBatch | None = None
    ) -> tuple[Block, list[str], int]:
        """The decoded rows, and a message for each row that was skipped."""
        if not len(block):
            return block, [], 0
        block, batch = block.by_field(self._describe), batch or DecodeBatch()
        columns, failures = dict(block.columns or {}), dict[int, ShardError]()
        columns |= {block.key(name): Objects([]) for name, _ in self.transform.decoders}  # New fields keep this order.
        for groups in self._rounds:
            for made, failed in await context.tasks.gather(
                self._group(context, epoch, block, g, batch) for g in groups
            ):
                columns |= made
                failures |= dict(sorted(failed.items()))
        for outer, path in self.transform.holders(block):  # Unmoved boxes would look as good as the moved ones.
            columns[outer] = Objects([_less(each, path) for each in columns[outer].tolist()], block.nested)
        seen = self.seen(context)
        seen.decoded += len(block) - len(failures)
        seen.skipped += len(failures)
        seen.first_failure = seen.first_failure or str(next(iter(failures.values()), ""))
        return without(replace(block, columns=columns), failures)

    async def _group(
        self, context: PassContext, epoch: int, block: Block, group: list[int], batch: DecodeBatch
    ) -> tuple[dict[Key, Objects], dict[int, ShardError]]:
        """The columns that some decoders make, and the errors of the rows that are to be skipped."""
        own = [self.transform.decoders[index] for index in group]
        found = [await self._find(context, epoch, block, name, decoder, batch) for name, decoder in own]
        parts = await self._decode(context, epoch, group, found)
        columns, failures = dict[Key, Objects](), dict[int, ShardError]()
        for (name, decoder), files, results in zip(own, found, map(list, zip(*parts, strict=True)), strict=True):
            batch.rates[self, name, decoder].update(*(part.rates for part in results))
            values, stacked = self._jobs.gathered(block, files, results), results[0].stacked
            if stacked is None and list in map(type, files.rows.values):
                values = _lists_alike(files.rows.values, values)
            # A function's dict is no stored JSON, so its members are collated.
            columns[block.key(name)] = column = Objects(values if stacked is None else list(stacked), nested=True)
            column.stacked = None if stacked is None else Fixed(stacked, is_spare=True)
            for other in decoder.changes:
                changed = [fields[other] for part in results for fields in part.fields]
                columns[block.key(other)] = Objects(changed, block.nested)
            failures |= files.failures
        return columns, failures

    async def _find(
        self, context: PassContext, epoch: int, block: Block, name: Key, decoder: Decoder, batch: DecodeBatch
    ) -> Found:
        """A field's files, with the keys of their random numbers and the pictures that they must fit."""
        largest = _LARGEST_SENT if self.transform.executor else _LARGEST_FETCHED_WHOLE
        whole_up_to = largest if decoder.reads_ranges else math.inf
        found = await self._jobs.find(context, block, name, decoder, whole_up_to=whole_up_to)
        rows = found.rows
        if decoder.random:  # Each field of a sample gets the same numbers, so that an image and its mask agree.
            seed = self.mask_seed if self.mask_seed and decoder.role == "mask" else self.seed
            rows = rows._replace(keys=draws.keys([*seed, epoch, context.rank if self._by_rank else 0], block.origin))
        if self.mask_seed:
            rows = rows._replace(pictures=[batch.pictures.setdefault(each.tobytes(), []) for each in block.origin])
        return found._replace(rows=rows)

    async def _decode(
        self, context: PassContext, epoch: int, group: list[int], found: list[Found]
    ) -> list[list[Results]]:
        """For consecutive parts of the rows, the results of each decoder."""
        decoders, first = [decoder for _, decoder in self.transform.decoders], found[0].rows
        label, fetches = f"decode({', '.join(str(each.name) for each in found)})", any(each.fetches for each in found)
        shape = decoders[group[0]].shape
        shape = (len(first.values), *shape) if shape and set(map(type, first.values)) == {Media} else None
        # An open remote file belongs to this process's connections.
        if not fetches and (results := await self._elsewhere(context, epoch, label, group, found, shape)):
            for own, theirs in zip(first.pictures, results[0].pictures, strict=True):
                if own is not None:
                    own += [each for each in theirs or () if each not in own]
            return [results]
        works = self._works.get(context, lambda: Works(decoders, self.transform.skip, context.cleanup.enter_context))
        allocating, whole = threading.Lock(), cache(lambda: context.batch_memory(shape, BYTE) if shape else None)

        def run(part: slice) -> list[Results]:
            with allocating:
                out = whole()
            rows = [each.rows.part(part) for each in found]
            results = works.run(group, rows, None if out is None else out[part], context.stopped.is_set)
            results[0].stacked = out
            return results

        return await self._jobs.run(context, label, run, len(first.values), fetches=fetches)

    async def _elsewhere(
        self, context: PassContext, epoch: int, label: str, group: list[int], found: list[Found], shape: Any
    ) -> list[Results] | None:
        """The results from another process. None if there is none, or it can neither find the files nor get them."""
        if not self._processes:
            return None
        rows = [each.rows for each in found]
        call = partial(self._processes.call, context, epoch, label, group, rows, shape, rows=len(rows[0].values))
        local = local_files(rows) if self.transform.executor else []
        if not (local and self._sends_files):
            if results := await call(await context.io.run(stamps_of, local) if local else {}):
                return results  # type: ignore[no-any-return]
            self._sends_files = True
        # A file that cannot be read here gets its error from the usual path.
        return await call({}) if await context.io.run(load_files, local, _LARGEST_SENT) else None

    async def seconds(self, context: PassContext, block: Block, name: Key, decoder: Decoder) -> Array:
        """Each row's duration in a field. It is 0 for a row that will be skipped."""
        work = Work(None, lambda encoded, fields, _: decoder.seconds(encoded, fields), sum, self.transform.skip)
        values, _ = await self._jobs.headers(context, block, name, decoder, work)
        return np.array([value or 0.0 for value in values])

    def close(self) -> None:
        if self._processes:
            self._processes.close()
            self._in_process.close()


def _less(value: Any, path: list[str]) -> Any:
    """A copy of nested dicts and lists without the member at this path."""
    if isinstance(value, list):
        return [
            _less(each, path[1:]) if str(at) == path[0] else each for at, each in enumerate(value) if [str(at)] != path
        ]
    if isinstance(value, Mapping):
        return {key: _less(each, path[1:]) if key == path[0] else each for key, each in value.items() if [key] != path}
    return value


def _lists_alike(files: list[Any], values: list[Any]) -> list[Any]:
    """Where one row's list of files has given a list of arrays, no row's gives one array."""
    if not any(isinstance(each, list) and each for each in values):
        return values
    return [
        list(made) if isinstance(own, list) and made is not None else made
        for own, made in zip(files, values, strict=True)
    ]


def without(block: Block, failures: dict[int, ShardError]) -> tuple[Block, list[str], int]:
    """What a transform's runner returns: the rows that are left, a message for each other, and none as filtered."""
    kept = block.take(np.delete(np.arange(len(block)), list(failures))) if failures else block
    return kept, list(map(str, failures.values())), 0
