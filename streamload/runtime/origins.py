"""Tells where the samples of a delivered batch are stored. Nothing is worked out until somebody asks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.block import HASHED, ROW, SHARD, SOURCE
from streamload.data.columns import Indices
from streamload.engine.setup import Setup
from streamload.errors import without_secrets
from streamload.runtime.blocking import result_of
from streamload.transforms.map import Map


class _Place(NamedTuple):
    source: str | int
    shard: str | None
    row: int | None


class Origin(_Place):
    """Where one sample is stored. See `Loader.origins`."""

    start: int | None = 0
    """The element of its row at which a packed segment, or a window along a field, begins."""
    order: tuple[int, ...] | None = None
    """Sorts samples by source, and then as they are stored. It is None for a packed segment, for a row that windows and
    generators have cut three times, and where a batched map has changed the number of rows that were out of order."""


@dataclass(slots=True)
class JobOrigins:
    """What a job knew of its rows' origins. It refers to none of their values, so it keeps no pool in memory."""

    setup: Setup
    origin: Indices
    """The `Block.origin` of the block that the rows were taken from."""
    rows: Indices
    counts: list[int]
    members: dict[int, Indices]
    """See `Job.members`."""
    starts: Indices | None
    """In packed batches, the element of its sample at which each segment begins."""

    def of_batch(self, index: int) -> list[Origin]:
        """The origins of the samples of one of the job's batches, in their order there."""
        rows = self.rows[part_of_job := slice(sum(self.counts[:index]), sum(self.counts[: index + 1]))]
        origin = self.members[index].copy() if index in self.members else self.origin[rows]
        config, packed = (
            self.setup.config,
            [0] * len(origin) if self.starts is None else self.starts[part_of_job].tolist(),
        )
        stored, found = result_of(partial(self._stored_at, origin), config.workers), []
        for line, (path, row, first), start in zip(origin.tolist(), stored, packed, strict=True):
            source, shard, position, part, _ = line
            begins = None if part >= HASHED else self.setup.chains[source].start_of(part)
            has_row = begins is not None or (part >= HASHED and not _regroups(config.data.branches[source].transforms))
            found.append(
                own := Origin(config.data.labels[source], path and without_secrets(path), row if has_row else None)
            )
            own.start = None if begins is None else first + begins + start
            # Positions also tell apart the files of `files()`, but are negative for lines that are known by their byte.
            if self.starts is None and part < HASHED and (begins is not None or self._maps_in_order(source)):
                own.order = source, shard, row if position < 0 else position, part
        return found

    def _maps_in_order(self, source: int) -> bool:
        """Whether batched maps get consecutive rows. What they regroup is known only by the first of those."""
        permuted = self.setup.config.shuffle and self.setup.readers[source].traits.permutes
        return not permuted and not _regroups(self.setup.late_steps)

    async def _stored_at(self, origin: Indices, context: PassContext) -> list[tuple[str | None, int, int]]:
        found: dict[int, tuple[str | None, int, int]] = {}

        async def find(source: int, shard: int) -> None:
            own = np.flatnonzero((origin[:, SOURCE] == source) & (origin[:, SHARD] == shard))
            places = await self.setup.readers[source].stored_at(context, shard, origin[own, ROW])
            found.update(zip(own.tolist(), places, strict=True))

        await context.tasks.gather(find(*each) for each in np.unique(origin[:, :ROW], axis=0).tolist())
        return [found[place] for place in range(len(origin))]


def _regroups(transforms: Sequence[object]) -> bool:
    return any(isinstance(each, Map) and each.batched for each in transforms)
