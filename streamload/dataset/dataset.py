"""`Dataset`, whose methods add transforms to a recipe."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from streamload import arguments
from streamload.data.block import Key
from streamload.data.measure import By, check_by
from streamload.sources.source import Source
from streamload.transforms.chain import Transform
from streamload.transforms.map import Map
from streamload.transforms.weigh import Weigh
from streamload.transforms.windows import Windows

Path: TypeAlias = str | os.PathLike[str]
OnError: TypeAlias = Literal["raise", "skip"]


@dataclass(frozen=True)
class Branch:
    """One source of a data set, with its transforms and its share of a mix."""

    source: Source
    transforms: tuple[Transform, ...] = ()
    weight: float = 1.0


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A recipe for samples, made by `read`, `wrap` or `mix`. Its methods return new recipes; a `Loader` runs one."""

    branches: tuple[Branch, ...]
    stop: str | None = None
    """When a mix ends. None if this is no mix."""

    @property
    def is_mix(self) -> bool:
        return self.stop is not None

    def __repr__(self) -> str:
        parts = (
            ".".join([f"<{branch.source!r}>", *(each.identity() for each in branch.transforms)])
            for branch in self.branches
        )
        return f"Dataset({', '.join(parts)})"

    def map(
        self,
        fn: Callable[..., Any],
        *,
        batched: bool = False,
        random: bool = False,
        processes: int = 0,
        late: bool = False,
        on_error: OnError = "raise",
        concurrency: int = 32,
    ) -> "Dataset":
        """Replaces each sample by what `fn` returns.

        Args:
            fn: A function of a sample. It may be `async`, and then runs on the loader's own asyncio loop.
            batched: `fn` takes and returns a dict of columns, and may change the number of rows.
            random: `fn` also takes a numpy `Generator`, seeded by seed, epoch, shard and stored row.
            processes: Run `fn` in so many processes, for work that holds the GIL.
            late: Run `fn` after the sampler, so that pools hold the small, encoded form. Later maps are late too.
            on_error: `"skip"` logs and counts a sample whose `fn` raises, and goes on.
            concurrency: How many calls of an `async` function may be under way.
        """
        return self.then(_map(fn, False, batched, random, processes, late, on_error, concurrency))

    def filter(
        self,
        fn: Callable[..., Any],
        *,
        batched: bool = False,
        random: bool = False,
        processes: int = 0,
        late: bool = False,
        on_error: OnError = "raise",
        concurrency: int = 32,
    ) -> "Dataset":
        """Keeps the samples for which `fn` is true. With `batched`, `fn` returns a bool for each row.

        The options are those of `map`. A late filter makes batches smaller.
        """
        return self.then(_map(fn, True, batched, random, processes, late, on_error, concurrency))

    def windows(
        self,
        size: int,
        *,
        stride: int = 1,
        dilation: int = 1,
        along: Key | Sequence[Key] | None = None,
        by: By | None = None,
        partial: bool = False,
    ) -> "Dataset":
        """Makes each window a sample: `size` steps, `dilation` apart, starting every `stride` steps.

        Args:
            along: Cut inside these fields of each sample, and repeat the others. Without it, windows run over
                consecutive stored rows, never across a shard, and every field gains a leading axis.
            by: Without `along`: a sequence ends where this changes, and strides restart.
            partial: Keep one shorter window for a sequence's uncovered end.
        """
        return self.then(checked_windows(size, stride, dilation, along, by, partial))

    def then(self, transform: Transform) -> "Dataset":
        """This data set with one more transform on each of its sources."""
        branches = (replace(each, transforms=_append(each.transforms, transform)) for each in self.branches)
        return replace(self, branches=tuple(branches))


def _append(transforms: tuple[Transform, ...], transform: Transform) -> tuple[Transform, ...]:
    if isinstance(transform, Map) and any(each.late for each in transforms):
        transform = replace(transform, late=True)
    if isinstance(transform, Windows) and any(each.late for each in transforms):
        raise ValueError("windows must come before a late map, since the sampler has to see them")
    if (
        isinstance(transform, Windows) and transforms and isinstance(transforms[-1], Weigh)
    ):  # Windows are formed before mixing.
        return *transforms[:-1], transform, transforms[-1]
    return *transforms, transform


def _map(
    fn: Any, filters: bool, batched: bool, random: bool, processes: int, late: bool, on_error: str, concurrency: int
) -> Map:
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {fn!r}")
    transform = Map(
        function=fn,
        filters=filters,
        batched=arguments.flag("batched", batched),
        random=arguments.flag("random", random),
        processes=arguments.integer("processes", processes, 0),
        concurrency=arguments.integer("concurrency", concurrency),
        late=arguments.flag("late", late),
        skip=arguments.choice("on_error", on_error, "raise", "skip") == "skip",
    )
    if transform.processes and transform.is_async:
        raise ValueError("an async function cannot run in processes; its calls overlap by concurrency=")
    return transform


def checked_windows(
    size: int, stride: int, dilation: int, along: Key | Sequence[Key] | None, by: By | None, partial: bool
) -> Windows:
    """The transform for `Dataset.windows`, after checking its arguments."""
    if along is not None and by is not None:
        raise ValueError("give along= for windows inside a sample, or by= for windows over rows, not both")
    return Windows(
        size=arguments.integer("size", size),
        stride=arguments.integer("stride", stride),
        dilation=arguments.integer("dilation", dilation),
        along=None if along is None else arguments.fields("along", along),
        by=None if by is None else check_by(by),
        partial=arguments.flag("partial", partial),
    )
