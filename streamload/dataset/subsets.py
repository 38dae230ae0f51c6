"""`split` and `take`. Each chooses its rows as early as it can, so that the others are not loaded or mapped."""

import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from streamload.data.columns import Array, Indices
from streamload.formats.reader import Shard
from streamload.formats.tokens.flat_arrays import FlatArrayReader
from streamload.recipe import Branch, Recipe
from streamload.runtime.samples import rows_by_metadata, samples, stops_after
from streamload.sources.files import FileSource
from streamload.sources.first_rows import FirstRowsSource
from streamload.sources.iterable import IterableSource
from streamload.sources.sequence import SequenceSource
from streamload.sources.shards import ShardSource
from streamload.storage.file import Entry
from streamload.storage.store import Store
from streamload.transforms.decode import Decode
from streamload.transforms.kinds import is_random
from streamload.transforms.map import Map
from streamload.transforms.split import Split
from streamload.transforms.weigh import Weigh
from streamload.transforms.windows import Windows

R = TypeVar("R", bound=Recipe)
_DATA_FOLDER = re.compile(r"^data/(?=[^/]*-\d+-of-\d+[^/]*$)")


def split_branch(branch: Branch, split: Split) -> Branch:
    """One side of a source."""
    source, transforms = branch.source, branch.transforms
    if split.by is not None:
        place = len(transforms)
        while place and (transforms[place - 1].late or isinstance(transforms[place - 1], Weigh)):
            place -= 1
        return replace(branch, transforms=(*transforms[:place], split, *transforms[place:]))

    # Windows over rows need all the rows. Before any other transform, a row's side is the same as after it.
    over_rows = [number for number, each in enumerate(transforms) if isinstance(each, Windows) and not each.along]
    place = max(over_rows, default=-1) + 1
    if any(isinstance(each, Map) and each.batched and not each.filters for each in transforms[:place]):
        raise ValueError("after a batched map and windows, a sample has no stored row to go by; give split a by=")
    if isinstance(source, SequenceSource) and source.order is None and not place:
        keys = source.items.keys if isinstance(source, FileSource) else None
        subset = split.identity(), partial(_on_one_side, split, keys)
        return replace(branch, source=replace(source, subsets=(*source.subsets, subset)))
    if isinstance(source, IterableSource) and source.dataset is None and _may_reorder(source.items):
        message = f"split goes by the place of {source!r}, which has set_epoch; if that changes their order, give by="
        warnings.warn(message, stacklevel=3)
    if isinstance(source, ShardSource):
        if not place and _has_a_sample_in_each_file(source):
            return replace(branch, source=_split_files(source, split))
        split = replace(split, shard_names=tuple(map(_hashed_name, source.shards)))
    return replace(branch, transforms=(*transforms[:place], split, *transforms[place:]))


def _hashed_name(shard: Shard) -> str:
    """The Hub's numbered names lose their `data/`, since people give that folder as often as the one above it."""
    return _DATA_FOLDER.sub("", shard.name)


def _on_one_side(split: Split, keys: Array | None, indices: Indices) -> Indices:
    """Files go by their names' `keys`, so that each keeps its side when others are added."""
    return indices[split.places(indices if keys is None else keys[indices])]


def _may_reorder(items: Any) -> bool:
    return hasattr(items, "set_epoch") and not isinstance(items, FirstSamples)


def _has_a_sample_in_each_file(source: ShardSource) -> bool:
    """Whether the shards are flat token files, which must still be read in slices after a split."""
    flat = all(shard.reader is FlatArrayReader for shard in source.shards)
    return flat and set(rows_by_metadata(source) or ()) == {1}


def _split_files(source: ShardSource, split: Split) -> ShardSource:
    shards = tuple(shard for shard in source.shards if len(split.places(np.zeros(1, np.int64), _hashed_name(shard))))
    if not shards:
        raise ValueError(
            f"a flat token file is one sample, and this split leaves one side none of the {source!r}; "
            "hold out whole files, or split the result of .windows(...).save(folder)"
        )
    return replace(source, shards=shards)


def first_samples(data: R, count: int) -> R:
    """See `Dataset.take`."""
    chosen, later = data.without_last_maps()
    source, transforms = chosen.branches[0].source, chosen.branches[0].transforms
    # A cut in the source keeps the shuffle, the ranks' shares and the length. It needs the same rows in every epoch.
    steady = not any(
        isinstance(each, Windows) or (is_random(each) and not isinstance(each, Decode)) for each in transforms
    )
    if steady and not data.is_mix:
        if isinstance(source, ShardSource) and (stops := _stops(chosen, source, count)) is not None:
            return replace(data, branches=(replace(data.branches[0], source=FirstRowsSource.of(source, count, stops)),))
        if (
            isinstance(source, SequenceSource)
            and source.order is None
            and (stop := _index_after(chosen, source, count)) is not None
        ):
            first = replace(source, subsets=(*source.subsets, (f"take({count})", partial(_below, stop))))
            return replace(data, branches=(replace(data.branches[0], source=first),))
    sources = [branch.source for branch in data.branches]
    items = FirstSamples(chosen, count)
    once = any(each.is_read_once for each in sources)
    source = FirstSamplesSource(iter(items) if once else items, any(each.sharded for each in sources))
    return replace(data, branches=(Branch(source, later),), stop=None)


def _stops(data: Recipe, source: ShardSource, count: int) -> Sequence[int | None] | None:
    """See `FirstRowsSource.of`."""
    if data.branches[0].transforms or (rows := rows_by_metadata(source, count or 1)) is None:
        return stops_after(data, count)
    ends = np.cumsum(rows)
    last = min(int(np.searchsorted(ends, count)), len(rows) - 1)
    return [*[None] * last, None if ends[last] <= count else int(count - ends[last] + rows[last])]


def _index_after(data: Recipe, source: SequenceSource, count: int) -> int | None:
    """The index before which a sequence gives so many samples."""
    if data.branches[0].transforms:
        stops = stops_after(data, count)
        return None if stops is None else stops[0]
    indices = source.indices()
    return int(indices[count]) if count < len(indices) else len(source.items) + count - len(indices)


def _below(stop: int, indices: Indices) -> Indices:
    return indices[indices < stop]


class FirstSamples:
    """The first samples of a data set as an iterable, for where no cut in its source gives them."""

    def __init__(self, data: Recipe, count: int) -> None:
        self.data, self.count, self.epoch = data, count, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        return samples(self.data, most=self.count, epoch=self.epoch)


class FirstSamplesSource(IterableSource):
    """A source of `FirstSamples`, which unlike other iterables is known to end."""

    @property
    def countable(self) -> bool:
        return isinstance(self.items, FirstSamples) and all(each.source.countable for each in self.items.data.branches)

    @property
    def _stored(self) -> list[ShardSource]:
        """The sources of shards from which the samples come."""
        branches = self.items.data.branches if isinstance(self.items, FirstSamples) else ()
        sources = [branch.source for branch in branches]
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
