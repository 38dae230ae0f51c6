"""The result of `take` where no cut in a source gives its samples."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from streamload.data.block import LAP, REPEAT, Block
from streamload.data.columns import Array
from streamload.errors import StreamloadError
from streamload.formats.reader import Shard
from streamload.recipe import Recipe
from streamload.runtime.samples import blocks
from streamload.sources.iterable import IterableSource
from streamload.sources.marks import Places
from streamload.sources.sequence import SequenceSource
from streamload.sources.shards import ShardSource
from streamload.sources.source import Source
from streamload.storage.file import Entry
from streamload.storage.store import Store


@dataclass(eq=False)
class FirstSamples:
    """The first samples of a data set, as an iterable."""

    data: Recipe
    count: int
    epoch: int = 0
    split_by_place: bool = False
    """If so, it is an error if a stored row comes twice, or at another place than in another iteration."""
    places: Places = field(default_factory=Places)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        with closing(blocks(self.data, most=self.count, epoch=self.epoch)) as found:
            for block in self._checked(found) if self.split_by_place else found:
                yield from block.with_own_values().to_samples()

    def _checked(self, found: Iterator[Block]) -> Iterator[Block]:
        sources = [branch.source for branch in self.data.branches]
        stored = list(map(_stored_as, sources))
        # Only in these cases can a row come twice in one lap, so only then are all rows remembered.
        twice = len(set(chain(*stored))) < sum(map(len, stored)) or any(order_of(each) is not None for each in sources)
        seen, place = set[object](), 0
        for block in found:
            self.places.check(block.origin, place, "the data set before take")
            place += len(block)
            for source, shard, row, part, _ in block.origin.tolist() if twice else ():
                seen.add((stored[source][shard % len(stored[source])], row, part))
            if (block.origin[:, LAP] % REPEAT).any() or (twice and len(seen) < place):
                raise StreamloadError(
                    f"split goes by each sample's place, but the first {self.count} samples hold some rows several "
                    "times, which would be on both sides. Split before take, or give split a by="
                )
            yield block


def order_of(source: Source) -> Any:
    """The `order=` or `batches=` of a wrapped dataset, if it has one."""
    if isinstance(source, IterableSource):
        return None if source.dataset is None else source.items
    return source.order if isinstance(source, SequenceSource) else None


def _stored_as(source: Any) -> list[object]:
    """What tells each of a source's shards from those of other sources."""
    if isinstance(source, ShardSource):
        return [shard.entry.url for shard in source.shards]
    return [id(source.items if getattr(source, "dataset", None) is None else source.dataset)]


@dataclass(frozen=True, eq=False, repr=False)
class FirstSamplesSource(IterableSource):
    """A source of `FirstSamples`, or of an iterator over them. Unlike other iterables, it is known to end."""

    data: Recipe = field(kw_only=True)

    @property
    def countable(self) -> bool:
        return isinstance(self.items, FirstSamples) and all(each.source.countable for each in self.data.branches)

    @property
    def has_holes(self) -> bool:
        return any(each.has_holes() for each in self.data.branches)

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
