"""`split` and `take`. Each chooses its rows as early as it can, so that the others are not loaded or mapped."""

import re
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch.utils.data import BatchSampler, SequentialSampler

from streamload.data.block import PART, ROW, join
from streamload.data.columns import Array, Indices
from streamload.dataset.first_samples import FirstSamples, FirstSamplesSource, PlaceChecks
from streamload.formats.reader import Shard
from streamload.formats.tokens.flat_arrays import FlatArrayReader
from streamload.recipe import Branch, Recipe
from streamload.runtime.samples import blocks, rows_by_metadata, stops_after
from streamload.sources.epochs import watch_epoch
from streamload.sources.files import FileSource
from streamload.sources.first_rows import FirstRowsSource
from streamload.sources.iterable import IterableSource
from streamload.sources.live import LiveSource
from streamload.sources.sequence import SequenceSource
from streamload.sources.shards import ShardSource
from streamload.sources.source import Source
from streamload.transforms.decode import Decode
from streamload.transforms.kinds import Transform, is_early_map, is_random
from streamload.transforms.map import Map
from streamload.transforms.split import Split
from streamload.transforms.weigh import Weigh
from streamload.transforms.windows import Windows

R = TypeVar("R", bound=Recipe)
_PROBED_ROWS = 64
_DATA_FOLDER = re.compile(r"^data/(?=[^/]*-\d+-of-\d+[^/]*$)")


def split_branch(branch: Branch, split: Split) -> Branch:
    """One side of a source."""
    return _split_by_place(branch, split) if split.by is None else _split_by_key(branch, split)


def _after_windows(transforms: Sequence[Transform]) -> int:
    """The place after the last windows over rows, or 0."""
    places = [number + 1 for number, each in enumerate(transforms) if isinstance(each, Windows) and not each.along]
    return max(places, default=0)


def _split_by_key(branch: Branch, split: Split) -> Branch:
    transforms, place = branch.transforms, len(branch.transforms)
    while place and (transforms[place - 1].late or isinstance(transforms[place - 1], Weigh)):
        place -= 1
    split = replace(split, partial_of=_partial_of(branch.source, transforms))
    if not split.is_part:  # One side's check serves both.
        _refuse_random_keys(branch.source, transforms[:place], split)
        _check_taken_windows(branch.source, transforms[:place], split)
    return replace(branch, transforms=(*transforms[:place], split, *transforms[place:]))


def _partial_of(source: Source, transforms: Sequence[Transform]) -> int | None:
    """See `Split.partial_of`."""
    if after := _after_windows(transforms):
        windows = cast("Windows", transforms[after - 1])
        return windows.size if windows.partial else None
    taken = source.first.data.branches if isinstance(source, FirstSamplesSource) else ()
    return next(filter(None, (_partial_of(each.source, each.transforms) for each in taken)), None)


def _check_taken_windows(source: Source, transforms: Sequence[Transform], split: Split) -> None:
    """The samples of a `take` no longer tell which of them overlap, so a split that keeps all reads them once."""
    if not isinstance(source, FirstSamplesSource):
        return
    for branch in source.first.data.branches:
        steps = [each for each in (*branch.transforms, *transforms) if not isinstance(each, Weigh)]
        if _overlap(branch.transforms) and not any(each.late for each in steps):
            checked = _split_by_key(Branch(branch.source, tuple(steps)), replace(split, fraction=0.0))
            deque(blocks(Recipe((checked,)), most=source.first.count, peek=True), maxlen=0)


def _overlap(transforms: Sequence[Transform]) -> bool:
    return any(isinstance(each, Windows) and each.overlaps for each in transforms)


def _refuse_random_keys(source: Source, transforms: Sequence[Transform], split: Split) -> None:
    """After a random map, it compares the keys of the first rows in two epochs."""
    is_stored = isinstance(source, ShardSource | SequenceSource) and not _has_order(source)
    if not is_stored or not any(is_early_map(each) and each.random for each in transforms):
        return
    data = Recipe((Branch(source, tuple(each for each in transforms if not isinstance(each, Weigh))),))
    keys: dict[tuple[int, ...], int] = {}
    for epoch in (0, 1):
        rows = join(list(blocks(data, most=_PROBED_ROWS, epoch=epoch)))
        if not len(rows) or rows.origin[:, PART].any():  # Rows that a map has made cannot be found again.
            return
        found = split.hashed_keys(rows, lambda origin: f"row {origin[ROW]}").tolist()
        if any(keys.setdefault(tuple(row), key) != key for row, key in zip(rows.origin.tolist(), found, strict=True)):
            raise ValueError(
                "a random map gives split's by= other values in each epoch, so the same rows would be on both sides; "
                "split before that map"
            )


def _split_by_place(branch: Branch, split: Split) -> Branch:
    # Windows over rows need all the rows. Before any other transform, a row's side is the same as after it.
    source, transforms, place = branch.source, branch.transforms, _after_windows(branch.transforms)
    if any(isinstance(each, Map) and each.batched and not each.filters for each in transforms[:place]):
        raise ValueError("after a batched map and windows, a sample has no stored row to go by; give split a by=")
    if place:
        _refuse_shifting_rows(source, transforms[:place])
    if isinstance(source, SequenceSource) and source.order is None and not place:
        keys = source.items.keys if isinstance(source, FileSource) else None
        subset = split.identity(), partial(_on_one_side, split, keys)
        return replace(branch, source=replace(source, subsets=(*source.subsets, subset)), holes_from=0)
    if isinstance(source, ShardSource):
        if not place and _has_a_sample_in_each_file(source):
            return replace(branch, source=_split_files(source, split))
        split = replace(split, shard_names=tuple(map(_hashed_name, source.shards)))
    split = replace(split, is_wrapped=isinstance(source, SequenceSource))
    transforms = (*transforms[:place], split, *transforms[place:])
    return replace(branch, source=_keeping_places(source), transforms=transforms, holes_from=place)


def _leak(cause: str, other_way: str = "") -> ValueError:
    return ValueError(
        f"{cause}, so a split without by= could put the same rows on both sides. Give by= a field or function whose "
        f"values must stay together, such as an id or an episode{other_way}"
    )


def _refuse_shifting_rows(source: Source, transforms: Sequence[Transform]) -> None:
    """For samples that go by their place, or their first row: each row must be in one, and always in the same."""
    if _overlap(transforms):
        raise _leak("these windows overlap", ", and split before windows")
    if any(isinstance(each, Map) and each.random and each.filters for each in transforms):
        raise _leak("a random filter keeps other rows in each epoch", ", or filter after the split")
    if _has_order(source) and not _is_fixed(getattr(source, "order", None)):
        raise _leak("order= may repeat rows or move them", ", or split before take and windows")


def _has_order(source: Source) -> bool:
    """Whether it is a dataset that was wrapped with `order=` or `batches=`."""
    if isinstance(source, IterableSource):
        return source.dataset is not None
    return isinstance(source, SequenceSource) and source.order is not None


def _is_fixed(order: Any) -> bool:
    """Whether an order has the same indices in every epoch, and each only once."""
    if type(order) is BatchSampler:
        return _is_fixed(order.sampler)
    if type(order) in (range, SequentialSampler):
        return True
    if not isinstance(order, list | tuple | np.ndarray | torch.Tensor):
        return False
    indices = np.hstack([np.empty(0), *order]) if isinstance(order, list | tuple) else np.ravel(order)
    return len(np.unique(indices)) == len(indices)


def _keeping_places(source: Source) -> Source:
    """A source whose items have no number but their place, made to check that they keep it."""
    if isinstance(source, LiveSource) and not isinstance(source.items, AsyncIterator):
        raise _leak("an async iterable's items have other numbers in each pass")
    if not isinstance(source, IterableSource) or _has_order(source):
        return source
    if isinstance(source, FirstSamplesSource):
        return _checking_places(source)
    if watch_epoch(source.items):
        raise _leak(f"{source!r} may have another order after each set_epoch")
    return replace(source, split_by_place=not source.is_read_once)


def _checking_places(source: FirstSamplesSource) -> Source:
    data = source.first.data
    for branch in data.branches:
        _refuse_shifting_rows(branch.source, branch.transforms)
    stored = [_stored_as(branch.source) for branch in data.branches]
    twice = len(set().union(*stored)) < sum(map(len, stored))
    if twice and any(_after_windows(branch.transforms) for branch in data.branches):
        raise _leak("the mix before take has windows of data that it reads twice", ", or split before take")
    checks = PlaceChecks(stored if twice else None)
    if source.is_read_once:  # Its one iterator serves both sides.
        source.first.checks = checks
        return source
    branches = tuple(replace(each, source=_keeping_places(each.source)) for each in data.branches)
    first = replace(source.first, data=replace(data, branches=branches), checks=checks)
    return replace(source, items=first, first=first)


def _stored_as(source: Any) -> list[object]:
    """What tells a source's data from that of others."""
    return [shard.entry.url for shard in source.shards] if isinstance(source, ShardSource) else [id(source.items)]


def _hashed_name(shard: Shard) -> str:
    """The Hub's numbered names lose their `data/`, since people give that folder as often as the one above it."""
    return _DATA_FOLDER.sub("", shard.name)


def _on_one_side(split: Split, keys: Array | None, indices: Indices) -> Indices:
    """Files go by their names' `keys`, so that each keeps its side when others are added."""
    return indices[split.places(indices if keys is None else keys[indices])]


def _has_a_sample_in_each_file(source: ShardSource) -> bool:
    """Whether the shards are flat token files, which must still be read in slices after a split."""
    flat = all(shard.reader is FlatArrayReader for shard in source.shards)
    return flat and set(rows_by_metadata(source) or ()) == {1}


def _split_files(source: ShardSource, split: Split) -> ShardSource:
    shards = tuple(shard for shard in source.shards if len(split.places(np.zeros(1, np.int64), _hashed_name(shard))))
    if not shards:
        raise ValueError(
            f"a flat token file is one sample, and this split leaves one side none of the {source!r}; "
            "hold out whole files, or save windows that do not overlap, and split those"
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
    source = FirstSamplesSource(iter(items) if once else items, any(each.sharded for each in sources), first=items)
    has_holes = any(each.holes_from is not None for each in data.branches)
    return replace(data, branches=(Branch(source, later, holes_from=0 if has_holes else None),), stop=None)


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
