"""Tells where the samples of a delivered batch are stored. Nothing is worked out until somebody asks."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.block import ROW, SHARD, SOURCE
from streamload.data.columns import Indices
from streamload.epoch.stream import RankStream
from streamload.runtime.blocking import result_of


class Origin(NamedTuple):
    """Where one sample is stored. See `Loader.origins`."""

    source: str | int
    shard: str | None
    row: int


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

    def of_batch(self, index: int) -> list[Origin]:
        """The origins of the samples of one of the job's batches, in their order there."""
        rows = self.rows[sum(self.counts[:index]) :][: self.counts[index]]
        origin = (self.members[index] if index in self.members else self.origin[rows])[:, [SOURCE, SHARD, ROW]]
        readers, config = self.stream.readers, self.stream.config
        shards = [
            (source, shard, (origin[:, SOURCE] == source) & (origin[:, SHARD] == shard))
            for source, shard in np.unique(origin[:, :ROW], axis=0).tolist()
        ]
        if uncounted := [each for each in shards if not readers[each[0]].is_numbered(origin[each[2], ROW])]:
            result_of(partial(self._count_rows, origin, uncounted), config.workers)
        labels = config.data.labels
        return [
            Origin(labels[source], *readers[source].stored_at(shard, row)) for source, shard, row in origin.tolist()
        ]

    async def _count_rows(self, origin: Indices, shards: list[tuple[int, int, Indices]], context: PassContext) -> None:
        async def count(source: int, shard: int, own: Indices) -> None:
            origin[own, ROW] = await self.stream.readers[source].count_up_to(context, shard, origin[own, ROW])

        await context.tasks.gather(count(*each) for each in shards)
