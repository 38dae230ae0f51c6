"""The result of `take` where no cut in a source gives its samples."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from streamload.data.block import LAP, REPEAT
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


@dataclass(eq=False)
class FirstSamples:
    """The first samples of a data set, as an iterable."""

    data: Recipe
    count: int
    epoch: int = 0
    places: Places | None = None
    """If a split goes by each sample's place: the stored rows that every iteration must have there."""

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        place = 0
        with closing(blocks(self.data, most=self.count, epoch=self.epoch)) as found:
            for block in found:
                if self.places is not None:
                    self.places.check(block.origin, place, "the data set before take")
                    if (block.origin[:, LAP] % REPEAT).any():
                        raise StreamloadError(
                            f"split goes by each sample's place, but the first {self.count} samples hold some rows "
                            "several times, which would be on both sides. Split before take, or give split a by="
                        )
                place += len(block)
                yield from block.with_own_values().to_samples()


@dataclass(frozen=True, eq=False, repr=False)
class FirstSamplesSource(IterableSource):
    """A source of `FirstSamples`, or of an iterator over them. Unlike other iterables, it is known to end."""

    data: Recipe = field(kw_only=True)

    @property
    def countable(self) -> bool:
        return isinstance(self.items, FirstSamples) and all(each.source.countable for each in self.data.branches)

    @property
    def _stored(self) -> list[ShardSource]:
        """The sources of shards from which the samples come."""
        sources = [branch.source for branch in self.data.branches]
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
