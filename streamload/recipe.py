"""What the pipeline reads of a data set: its sources, each with its transforms."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from streamload.sources.shards import ShardSource
from streamload.sources.source import Source
from streamload.transforms.documents import Documents
from streamload.transforms.inline import Inline
from streamload.transforms.kinds import Transform
from streamload.transforms.map import Map
from streamload.transforms.split import Split
from streamload.transforms.weigh import Weigh
from streamload.transforms.windows import Windows


@dataclass(frozen=True)
class Branch:
    """One source of a data set, with its transforms and its share of a mix."""

    source: Source
    transforms: tuple[Transform, ...] = ()
    weight: float = 1.0
    name: str | None = None
    """Its key in a mix. The sources of a mix inside a mix share the name that the outer one gives."""
    holes_from: int | None = None
    """If a split without `by` has taken single rows out: the number of the first transform that misses them."""
    schedule: tuple[tuple[int, float], ...] = ()
    """Pairs of a step and the weight from there on. All sources of a mix have the same steps, in rising order."""
    repeats: float | None = None
    """The most readings of it in an epoch."""

    @property
    def is_used(self) -> bool:
        """Whether it has a weight at any step."""
        return bool(self.weight or any(weight for _, weight in self.schedule))

    def __post_init__(self) -> None:
        later = () if self.holes_from is None else self.transforms[self.holes_from :]
        if any(isinstance(each, Windows) and not each.along and each.span > 1 for each in later):
            raise ValueError(
                "a split without by= takes single rows out, so windows over rows would have holes; give it a by= "
                "that keeps each sequence whole, such as by='episode_index'"
            )


@dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    """The part of a `Dataset` that only describes. Its methods that read data stand on the pipeline."""

    branches: tuple[Branch, ...]
    stop: str | None = None
    """When a mix ends. None if this is no mix."""
    splits: int = 0
    """How often `split` has led to it."""

    def __post_init__(self) -> None:
        if self.is_mix and self.splits:
            names = {pair for branch in self.branches for pair in _hashed_names(branch)}
            if len(dict(names)) < len(names):
                raise ValueError(
                    "a split without by= goes by shards' names, and this mix has a shard under two, so its rows would "
                    "be on both sides; read both from the same folder, or give split a by="
                )

    @property
    def is_mix(self) -> bool:
        return self.stop is not None

    @property
    def labels(self) -> list[str | int]:
        """What each source goes by: its name, or else its index."""
        return [index if branch.name is None else branch.name for index, branch in enumerate(self.branches)]

    @property
    def counts_tokens(self) -> bool:
        """Whether it is a mix with `by`."""
        weighs = [each for each in self.branches[0].transforms if isinstance(each, Weigh)]
        return self.is_mix and any(each.by is not None for each in weighs)

    def weights_at(self, step: int) -> tuple[list[float], int | None]:
        """The sources' weights at a step of the whole run, and the step at which others follow, if any do."""
        schedule = self.branches[0].schedule
        past = bisect_right(schedule, step, key=lambda entry: entry[0])
        weights = [each.schedule[past - 1][1] if past else each.weight for each in self.branches]
        return weights, schedule[past][0] if past < len(schedule) else None

    def then(self, transform: Transform) -> Self:
        """This data set with one more transform on each of its sources."""
        branches = (replace(each, transforms=appended(each.transforms, transform)) for each in self.branches)
        return replace(self, branches=tuple(branches))

    def without_last_maps(self) -> tuple[Self, tuple[Transform, ...]]:
        """The data set before those last transforms of all its sources that map single rows, and those transforms."""
        data, later = self, list[Transform]()
        while all(each.transforms for each in data.branches):
            last, *others = (each.transforms[-1] for each in data.branches)
            if not last.keeps_rows or isinstance(last, Weigh | Windows) or any(each != last for each in others):
                break
            later.insert(0, last)
            branches = (replace(each, transforms=each.transforms[:-1]) for each in data.branches)
            data = replace(data, branches=tuple(branches))
        return data, tuple(later)


def _hashed_names(branch: Branch) -> Iterator[tuple[str, str]]:
    """Each shard's URL, with the name that a split goes by."""
    for each in branch.transforms:
        if isinstance(each, Split) and isinstance(branch.source, ShardSource):
            yield from zip((shard.entry.url for shard in branch.source.shards), each.shard_names, strict=False)


def appended(transforms: tuple[Transform, ...], transform: Transform) -> tuple[Transform, ...]:
    if isinstance(transform, Map | Inline) and any(each.late for each in transforms):
        transform = replace(transform, late=True)
    if isinstance(transform, Windows) and any(each.late for each in transforms):
        raise ValueError("windows must come before decode or a late map, since the sampler has to see them")
    last = transforms[-1] if transforms else None
    if isinstance(transform, Windows) and isinstance(last, Weigh):  # Windows are formed before mixing.
        return *transforms[:-1], transform, last
    if isinstance(transform, Documents) and isinstance(last, Weigh) and last.by in (None, *transform.fields):
        return *transforms[:-1], transform, last  # A mix then weighs each document, and not each stretch of a file.
    return *transforms, transform
