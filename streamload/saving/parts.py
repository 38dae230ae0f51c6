"""Cuts a data set into the parts of a save, and writes one."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

from streamload.concurrency.context import PassContext
from streamload.data.block import Block
from streamload.engine.config import plain_config
from streamload.engine.settings import USUAL_BLOCK_ROWS
from streamload.engine.setup import Setup
from streamload.errors import FieldError
from streamload.formats.tokens.flat_arrays import FlatArrayReader
from streamload.recipe import Recipe
from streamload.runtime.blocking import result_of
from streamload.runtime.samples import placed_blocks
from streamload.sources.ranges import END, Range
from streamload.sources.sequence import SequenceSource
from streamload.sources.shards import ShardReader, ShardSource
from streamload.stats import Counters
from streamload.transforms.decode import Decode
from streamload.transforms.map import Map
from streamload.writing.staging import Part, StagedShards, Staging
from streamload.writing.writer import FolderWriter, Layout

_PARTS = 256
"""A shard with more than this share of the data is cut, and shards with under a quarter of it are joined."""
_SMALLEST_CUT = 4_000_000
_USUAL_COMPRESSION = 4
_MOST_ASKED_FOR_SIZE = 1024


def why_not_in_parts(data: Recipe) -> str | None:
    """What the data is, if it can only be read from its start."""
    source = data.branches[0].source
    if data.is_mix:
        return "a mix; save each of its sources by itself, and mix the results"
    if isinstance(source, ShardSource):
        return None
    if not isinstance(source, SequenceSource):
        return f"an iterable ({source!r}); save it as it is first, and then transform the saved shards"
    if source.order is not None or source.sharded:
        return "wrapped with order= or sharded=; leave those out"
    return None


def cut_into_parts(data: Recipe, shard_size: int, shard: int = 0, start: int = 0) -> list[Part]:
    """All that lies from a position on. Cuts fall between blocks, so batched maps get what one process gives them."""
    source = data.branches[0].source
    with closing(Setup(config := plain_config(data, USUAL_BLOCK_ROWS))) as setup:
        if isinstance(source, SequenceSource):
            # No item's size is known, so the parts grow in number as they do in size.
            count, block = len(source.indices()), setup.readers[0].settings.block_rows
            step = block * max(1, math.isqrt(count // block))
            return [Part([_rows(at, min(at + step, count))]) for at in range(start, count, step)]
        reader = setup.readers[0]
        assert isinstance(reader, ShardReader)
        return result_of(partial(_parts_of_shards, reader, shard_size, shard, start), config.workers)


def _rows(start: int, stop: int) -> Range:
    return Range(0, 0, start, stop, stop - start)


async def _parts_of_shards(
    reader: ShardReader, shard_size: int, first: int, start: int, context: PassContext
) -> list[Part]:
    shards = reader.source.shards
    known = [shard.entry.size for shard in shards]
    if 0 < known.count(None) <= _MOST_ASKED_FOR_SIZE:
        known = list(await context.tasks.gather(reader.catalog.size(context, each) for each in range(len(shards))))
    sizes = [shard_size if size is None else size for size in known]
    share = sum(sizes) / _PARTS
    piece, joined = max(share, min(_SMALLEST_CUT, shard_size)), min(share / 4, shard_size / _USUAL_COMPRESSION)

    async def pieces(number: int) -> list[Range]:
        cuts, size, kind = [(start if number == first else 0, 0)], sizes[number], shards[number].reader
        if size >= 2 * piece and kind.indexed and not issubclass(kind, FlatArrayReader):
            index, passed = await reader.catalog.open(context, number), 0
            for border, unit in zip(index.bounds[1:-1], index.units.values(), strict=False):
                if (passed := passed + unit.size) - cuts[-1][1] >= piece and border > cuts[-1][0]:
                    cuts.append((border, passed))
        spans = pairwise([*cuts, (END, size)])
        return [Range(number, 0, low, high, max(1, more - less)) for (low, less), (high, more) in spans if low < high]

    parts, room = list[Part](), 0.0
    for own in await context.tasks.gather(map(pieces, range(first, len(shards)))):
        for each in own:
            if each.size > room:
                parts.append(Part([]))
                room = joined
            parts[-1].ranges.append(each)
            room -= each.size
    return parts


class Skips(Counters):
    """Keeps what `on_error="skip"` has passed over. A worker leaves it to the driver to log that."""

    def __init__(self, *, logs: bool) -> None:
        super().__init__()
        self.messages: list[str] = []
        self._logs = logs

    def skip(self, messages: list[str]) -> None:
        self.messages += messages
        if self._logs:
            super().skip(messages)


def write_blocks(
    writer: FolderWriter, found: Iterable[tuple[Range, Block]], written: int = 0
) -> Iterator[tuple[Range, int]]:
    """Writes all but the first `written` samples. After each block it gives its range, and the rows before it."""
    shard = None
    for own, block in found:
        before, samples = writer.rows, block.with_own_values().to_samples()
        shard = own.shard if shard is None else shard
        for sample in samples[written:]:
            try:
                writer.write(sample)
            except FieldError:
                if shard == own.shard:
                    raise
                shard = own.shard  # Shards may differ in the width of a column, and each keeps its own.
                writer.next_shard()
                writer.write(sample)
        written = max(0, written - len(samples))
        yield own, before


@dataclass(frozen=True)
class PartWriter:
    """Writes any part of one save. Each of an executor's workers gets it once."""

    data: Recipe
    layout: Layout
    staging: Staging
    replaces: bool
    in_worker: bool = False
    setup: Setup | None = None

    def for_workers(self) -> "PartWriter":
        """A worker has one core, and runs the functions itself."""
        branch = self.data.branches[0]
        transforms = tuple(
            replace(each, processes=0, executor=None) if isinstance(each, Map | Decode) else each
            for each in branch.transforms
        )
        source = replace(branch.source, processes=0) if isinstance(branch.source, SequenceSource) else branch.source
        return replace(self, data=Recipe((replace(branch, source=source, transforms=transforms),)), in_worker=True)

    @contextmanager
    def sharing_processes(self) -> Iterator["PartWriter"]:
        """The same, but what `processes=` starts serves all its parts."""
        with closing(Setup(plain_config(self.data, USUAL_BLOCK_ROWS))) as setup:
            yield replace(self, setup=setup)

    def __call__(self, number: int, part: Part) -> list[str]:
        """It gives the messages of the rows that were skipped."""
        skips = Skips(logs=not self.in_worker)
        shards, only = StagedShards(self.staging, number, replaces=self.replaces), [Range(*r) for r in part.ranges]
        found = placed_blocks(self.data, only=only, workers=int(self.in_worker), counters=skips, setup=self.setup)
        with closing(found), FolderWriter(shards, self.layout) as writer:
            deque(write_blocks(writer, found, part.written), maxlen=0)
        self.staging.commit(number, shards.records)
        return skips.messages

    def all_in_one(self, skips: Skips, advance: Callable[[Range], None]) -> None:
        """Writes full shards, without a break between parts. Each that is finished becomes a part by itself."""
        shards = StagedShards(self.staging, None, replaces=self.replaces)
        found = placed_blocks(self.data, counters=skips)
        starts: deque[tuple[Range, int]] = deque()
        parts = kept = rows = 0

        def commit(records: Sequence[Any], *, is_last: bool) -> None:
            nonlocal parts, kept, rows
            rows += sum(record.rows for record in records)
            while len(starts) > 1 and starts[1][1] < rows:
                starts.popleft()
            self.staging.commit(parts, records, None if is_last else Part([starts[0][0]], rows - starts[0][1]))
            parts, kept = parts + 1, kept + len(records)

        with closing(found), FolderWriter(shards, self.layout) as writer:
            for own, before in write_blocks(writer, found):
                if not starts or starts[-1][0] != own:
                    starts.append((own, before))
                if len(shards.records) > kept:
                    commit(shards.records[kept:], is_last=False)
                advance(own)
        commit(shards.records[kept:], is_last=True)
