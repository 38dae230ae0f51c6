"""What the pipeline reads of a data set: its sources, each with its transforms."""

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

    def __post_init__(self) -> None:
        for number, each in enumerate(self.transforms):
            if isinstance(each, Windows) and not each.along and each.span > 1 and self.has_holes(before=number):
                raise ValueError(
                    "a split without by= takes single rows out, so windows over rows would have holes; give it a by= "
                    "that keeps each sequence whole, such as by='episode_index'"
                )

    def has_holes(self, before: int | None = None) -> bool:
        """Whether a split without `by` has taken rows out, before the transform with this number."""
        by_place = (isinstance(each, Split) and each.by is None for each in self.transforms[:before])
        return self.source.has_holes or any(by_place)


@dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    """The part of a `Dataset` that only describes. Its methods that read data stand on the pipeline."""

    branches: tuple[Branch, ...]
    stop: str | None = None
    """When a mix ends. None if this is no mix."""
    splits: int = 0
    """How often `split` has led to it."""

    def __post_init__(self) -> None:
        names: dict[str, str] = {}
        for branch in self.branches if self.is_mix and self.splits else ():
            shards = branch.source.shards if isinstance(branch.source, ShardSource) else ()
            splits = (each for each in branch.transforms if isinstance(each, Split) and each.by is None)
            hashed = next((each.shard_names for each in splits), ())
            for shard, name in zip(shards, hashed, strict=False):
                if names.setdefault(shard.entry.url, name) != name:
                    raise ValueError(
                        f"a split without by= goes by shards' names, and this mix has {shard.entry.name} under two, so "
                        "its rows would be on both sides; read both from the same folder, or give split a by="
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

    def then(self, transform: Transform) -> Self:
        """This data set with one more transform on each of its sources."""
        branches = (replace(each, transforms=appended(each.transforms, transform)) for each in self.branches)
        return replace(self, branches=tuple(branches))

    def without_last_maps(self) -> tuple[Self, tuple[Transform, ...]]:
        """The data set before those last transforms of all its sources that map single rows, and those transforms."""
        data, later = self, list[Transform]()
        while len(lasts := [branch.transforms[-1] for branch in data.branches if branch.transforms]) == len(
            data.branches
        ):
            if (
                not lasts[0].keeps_rows
                or isinstance(lasts[0], Weigh | Windows)
                or any(each != lasts[0] for each in lasts)
            ):
                break
            later.insert(0, lasts[0])
            data = replace(
                data, branches=tuple(replace(each, transforms=each.transforms[:-1]) for each in data.branches)
            )
        return data, tuple(later)


def appended(transforms: tuple[Transform, ...], transform: Transform) -> tuple[Transform, ...]:
    if isinstance(transform, Map | Inline) and any(each.late for each in transforms):
        transform = replace(transform, late=True)
    if isinstance(transform, Windows) and any(each.late for each in transforms):
        raise ValueError("windows must come before decode or a late map, since the sampler has to see them")
    if (
        isinstance(transform, Windows) and transforms and isinstance(transforms[-1], Weigh)
    ):  # Windows are formed before mixing.
        return *transforms[:-1], transform, transforms[-1]
    last = transforms[-1] if transforms else None
    if isinstance(transform, Documents) and isinstance(last, Weigh) and last.by in (None, *transform.fields):
        return *transforms[:-1], transform, last  # A mix then weighs each document, and not each stretch of a file.
    return *transforms, transform
