"""Counts the rows of shards by their metadata, and makes a source of their first rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from streamload.concurrency.context import PassContext
from streamload.formats.first_rows import FirstRowsReader, first_rows
from streamload.sources.catalog import Catalog
from streamload.sources.shards import ShardSource

_MOST_OPENED_AT_ONCE = 256


async def stored_rows(context: PassContext, source: ShardSource, enough: float = math.inf) -> list[int] | None:
    """The rows of each shard, or of the first that have enough together. It is None if some must be read for that."""
    if source.options.skip:
        return None
    catalog = Catalog(source.shards, source.store, source.options)
    counts: list[int] = []

    async def rows_of(number: int) -> int | None:
        shard = source.shards[number]
        return await catalog.rows(context, number) if shard.rows is None and shard.reader.indexed else shard.rows

    while len(counts) < len(source.shards) and sum(counts) < enough:
        stop = min(len(source.shards), len(counts) + min(max(1, len(counts)), _MOST_OPENED_AT_ONCE))
        for count in await context.tasks.gather(map(rows_of, range(len(counts), stop))):
            if count is None:
                return None
            counts.append(count)
    return counts


async def stored_tokens(context: PassContext, source: ShardSource) -> int | None:
    """The tokens of all shards, if each is one sequence."""
    catalog = Catalog(source.shards, source.store, source.options)
    opened = await context.tasks.gather(catalog.open(context, number) for number in range(len(source.shards)))
    lengths = [getattr(each.reader, "sequence_length", None) for each in opened]
    return None if None in lengths else sum(filter(None, lengths))


@dataclass(frozen=True, eq=False, repr=False)
class FirstRowsSource(ShardSource):
    """The shards that `Dataset.take` has kept."""

    taken: int = 0

    @classmethod
    def of(cls, source: ShardSource, taken: int, stops: Sequence[int | None]) -> "FirstRowsSource":
        """`stops` has the row before which each of the first shards ends, or None for one that is read whole."""
        shards = zip(source.shards, stops, strict=False)
        kept = tuple(shard if stop is None else first_rows(shard, stop) for shard, stop in shards)
        return cls(kept, source.store, source.options, taken=taken)

    def __repr__(self) -> str:
        return f"the first {self.taken} samples of {super().__repr__()}"

    def identity(self) -> dict[str, Any]:
        limits = [
            [number, each.rows] for number, each in enumerate(self.shards) if issubclass(each.reader, FirstRowsReader)
        ]
        return {**super().identity(), "samples_taken": self.taken, "row_limits": limits}
