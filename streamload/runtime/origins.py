"""Tells where the samples of a delivered batch are stored. Nothing is worked out until somebody asks."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.block import ROW, SHARD, SOURCE
from streamload.data.columns import Indices
from streamload.engine.stream import RankStream
from streamload.errors import without_secrets
from streamload.runtime.blocking import result_of
from streamload.samplers.plan import Packing


class _Place(NamedTuple):
    source: str | int
    shard: str | None
    row: int


class Origin(_Place):
    """Where one sample is stored. See `Loader.origins`."""

    start = 0
    """The element of its row at which a packed segment, or a window along a field, begins."""


@dataclass(slots=True)
class JobOrigins:
    """What a job knew of its rows' origins. It refers to none of their values, so it keeps no pool in memory."""

    stream: RankStream
    origin: Indices
    """The `Block.origin` of the block that the rows were taken from."""
    rows: Indices
    counts: list[int]
    members: dict[int, Indices]
    """See `Job.members`."""
    packings: list[Packing]

    def of_batch(self, index: int) -> list[Origin]:
        """The origins of the samples of one of the job's batches, in their order there."""
        rows = self.rows[sum(self.counts[:index]) :][: self.counts[index]]
        origin = self.members[index].copy() if index in self.members else self.origin[rows]
        readers, config = self.stream.readers, self.stream.config
        shards = [
            (source, shard, (origin[:, SOURCE] == source) & (origin[:, SHARD] == shard))
            for source, shard in np.unique(origin[:, :ROW], axis=0).tolist()
        ]
        if uncounted := [each for each in shards if not readers[each[0]].is_numbered(origin[each[2], ROW])]:
            result_of(partial(self._count_rows, origin, uncounted), config.workers)
        labels, chains, found = config.data.labels, self.stream.chains, []
        packed = self.packings[index].starts.tolist() if self.packings else [0] * len(origin)
        for (source, shard, row, part, _), start in zip(origin.tolist(), packed, strict=True):
            path, stored_row, first = readers[source].stored_at(shard, row)
            found.append(own := Origin(labels[source], path and without_secrets(path), stored_row))
            own.start = first + chains[source].start_of(part) + start
        return found

    async def _count_rows(self, origin: Indices, shards: list[tuple[int, int, Indices]], context: PassContext) -> None:
        async def count(source: int, shard: int, own: Indices) -> None:
            origin[own, ROW] = await self.stream.readers[source].count_up_to(context, shard, origin[own, ROW])

        await context.tasks.gather(count(*each) for each in shards)
