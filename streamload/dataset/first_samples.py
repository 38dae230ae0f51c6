"""The result of `take` where no cut in a source gives its samples."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streamload.data.block import LAP, PART, REPEAT, ROW, SOURCE, Block
from streamload.data.columns import Array
from streamload.errors import StreamloadError
from streamload.formats.reader import Shard
from streamload.recipe import Recipe
from streamload.runtime.samples import blocks
from streamload.sources.iterable import IterableSource
from streamload.sources.marks import Places
from streamload.sources.shards import ShardSource
from streamload.storage.file import Entry
from streamload.storage.store import Store
from streamload.transforms.map import Map


@dataclass(frozen=True)
class PlaceChecks:
    """For a split that goes by each sample's place: a stored row must be at one place, in every iteration."""

    stored: list[list[object]] | None
    """If a mix reads some data twice: what tells each shard of each source from the others."""
    places: Places = field(default_factory=Places)

    def checked(self, data: Recipe, found: Iterator[Block]) -> Iterator[Block]:
        batched = [
            number
            for number, branch in enumerate(data.branches)
            if any(
                isinstance(each, Map) and (each.batched or each.generates) and not each.filters
                for each in branch.transforms
            )
        ]
        readers: dict[tuple[object, int], tuple[int, int]] = {}
        place = 0
        for block in found:
            self.places.check(block.origin, place, "the data set before take")
            place += len(block)
            if block.origin[np.isin(block.origin[:, SOURCE], batched), PART].any():
                raise _leak("were made by a batched map or a generator, which may have made several of one row")
            if (block.origin[:, LAP] % REPEAT).any() or self._are_read_twice(block, readers):
                raise _leak("hold some rows several times")
            yield block

    def _are_read_twice(self, block: Block, readers: dict[tuple[object, int], tuple[int, int]]) -> bool:
        if self.stored is None:
            return False
        for source, shard, row in block.origin[:, : ROW + 1].tolist():
            reader = source, shard % len(self.stored[source])
            if readers.setdefault((self.stored[source][reader[1]], row), reader) != reader:
                return True
        return False


def _leak(cause: str) -> StreamloadError:
    return StreamloadError(
        f"split goes by each sample's place, but the samples of take {cause}, so a row could be on both sides. "
        "Split before take, or give split a by="
    )


@dataclass(eq=False)
class FirstSamples:
    """The first samples of a data set, as an iterable."""

    data: Recipe
    count: int
    epoch: int = 0
    checks: PlaceChecks | None = None

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        with closing(blocks(self.data, most=self.count, epoch=self.epoch)) as found:
            for block in self.checks.checked(self.data, found) if self.checks else found:
                yield from block.with_own_values().to_samples()


@dataclass(frozen=True, eq=False, repr=False)
class FirstSamplesSource(IterableSource):
    """A source of `FirstSamples`, or of an iterator over them. Unlike other iterables, it is known to end."""

    first: FirstSamples = field(kw_only=True)

    @property
    def countable(self) -> bool:
        return self.items is self.first and all(each.source.countable for each in self.first.data.branches)

    @property
    def _stored(self) -> list[ShardSource]:
        """The sources of shards from which the samples come."""
        sources = [branch.source for branch in self.first.data.branches]
        nested = [each for source in sources if isinstance(source, FirstSamplesSource) for each in source._stored]
        return [*(source for source in sources if isinstance(source, ShardSource)), *nested]

    @property
    def store(self) -> Store | None:
        """Media is read through the first source's store."""
        return self._stored[0].store if self._stored else None

    @property
    def shards(self) -> tuple[Shard, ...]:
        """Those of the first source, which tell the hosts that its store's secrets are for."""
        return self._stored[0].shards if self._stored else ()

    def locate_media(self, value: Array) -> tuple[Entry, Array | None] | None:
        return next(filter(None, (source.locate_media(value) for source in self._stored)), None)

    def __repr__(self) -> str:
        return f"the first {self.items.count} samples" if isinstance(self.items, FirstSamples) else "the first samples"

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "samples_taken": getattr(self.items, "count", None)}
