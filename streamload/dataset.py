"""Data sets: immutable recipes that say where rows come from and what is done to them."""

import os
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset

from streamload import arguments
from streamload.data.block import Key
from streamload.data.measure import By, check_by
from streamload.formats.discovery.discover import discover
from streamload.formats.discovery.names import kind_of
from streamload.formats.reader import Limits, ReadOptions
from streamload.sources.epochs import watch_epoch
from streamload.sources.iterable import IterableSource
from streamload.sources.live import LiveSource
from streamload.sources.sequence import SequenceSource
from streamload.sources.shards import ShardSource
from streamload.sources.source import Source
from streamload.storage.cache import Cache
from streamload.storage.store import Store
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


def read(
    paths: Path | Iterable[Path],
    *,
    format: str | None = None,
    columns: Sequence[str] | None = None,
    cache: Cache | Path | None = None,
    storage: Mapping[str, Any] | None = None,
    on_error: OnError = "raise",
    allow_pickle: bool = False,
    limits: Limits | None = None,
) -> Dataset:
    """The rows of stored shards.

    Args:
        paths: A file, folder, glob, brace pattern or URL, or a list of them.
        format: The shards' format, where their names do not tell it.
        columns: The fields to decode. By default, all.
        cache: A `Cache`, or a folder, that keeps remote shards on disk.
        storage: The endpoint, credentials, headers and retries of a remote store.
        on_error: `"skip"` logs and counts damaged samples and shards, and goes on.
        allow_pickle: Load pickled fields, which can run any code.
        limits: Bounds on a sample's size and nesting, and on a decompressor's window.
    """
    listed = [paths] if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable) else list(paths)
    for path in listed:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"paths must be a path, a URL or a list of them, not {path!r:.80}")
    if not listed:
        raise ValueError("paths is empty")
    names = None if columns is None else arguments.fields("columns", columns)
    if not all(isinstance(name, str) for name in names or ()):
        raise TypeError(f"columns must be a list of names, not {columns!r}")
    if not isinstance(limits, Limits | None):
        raise TypeError(f"limits must be a Limits, not {limits!r}")
    options = ReadOptions(
        columns=tuple(map(str, names)) if names else None,
        skip=arguments.choice("on_error", on_error, "raise", "skip") == "skip",
        allow_pickle=arguments.flag("allow_pickle", allow_pickle),
        limits=limits or Limits(),
    )
    store = Store(storage, cache)
    shards = discover([os.fspath(path) for path in listed], store, format)
    return Dataset((Branch(ShardSource(tuple(shards), store, options)),))


def wrap(
    source: Any,
    *,
    order: Iterable[Any] | None = None,
    batches: Iterable[Any] | None = None,
    sharded: bool | None = None,
    processes: int = 0,
) -> Dataset:
    """The items of a sequence, a torch `Dataset`, an iterable or an async iterable.

    Args:
        source: A map-style dataset is indexed on one thread, unless `processes` or the loader's `workers` is given.
        order: The indices to load, such as a torch `Sampler`, iterated once an epoch. A list among them is a batch,
            and a tuple is one key.
        batches: A batch sampler. Each item that it gives is one batch's indices, whatever its type.
        sharded: The source holds this rank's items alone. The default for async iterables and `DistributedSampler`.
        processes: Index the dataset in so many processes, for a `__getitem__` that holds the GIL.
    """
    processes = arguments.integer("processes", processes, 0)
    if isinstance(source, Dataset | str | bytes | os.PathLike) or type(source) is dict:
        raise TypeError(f"wrap takes a sequence, a torch Dataset or an iterable of samples, not {source!r:.80}")
    if order is not None and batches is not None:
        raise ValueError("give order= or batches=, not both")
    grouped, order = batches is not None, order if batches is None else batches
    watch_epoch(source if order is None else order)
    if order is not None and (not isinstance(order, Iterable) or isinstance(order, str)):
        raise TypeError(
            f"{'batches' if grouped else 'order'} must be a torch Sampler or another iterable of indices, not {order!r}"
        )
    if sharded is None:
        distributed = any(isinstance(each, DistributedSampler) for each in (order, getattr(order, "sampler", None)))
        sharded = distributed or (isinstance(source, AsyncIterable) and not isinstance(source, Iterable))
    arguments.flag("sharded", sharded)
    indexed = hasattr(source, "__getitem__") and not isinstance(source, IterableDataset)
    if indexed and order is not None and not (_has_length(order) and isinstance(source, Sized)):
        return Dataset((Branch(IterableSource(order, sharded, source, processes, grouped)),))
    if indexed and isinstance(source, Sized):
        return Dataset((Branch(SequenceSource(source, order, sharded, processes, grouped)),))
    if order is not None or processes:
        raise ValueError(f"order= and processes= need a source that can be indexed, not a {type(source).__name__}")
    if isinstance(source, Iterable):
        return Dataset((Branch(IterableSource(source, sharded)),))
    if isinstance(source, AsyncIterable):
        return Dataset((Branch(LiveSource(source, sharded)),))
    raise TypeError(f"cannot load from a {type(source).__name__}: it has no length and index, and is not iterable")


def _has_length(order: Any) -> bool:
    """Whether `len` works. Torch's `BatchSampler` has the method even around a sampler without one."""
    return isinstance(order, Sized) and (type(order) is not BatchSampler or isinstance(order.sampler, Sized))


def as_dataset(data: Any) -> Dataset:
    """Strings and paths go to `read`, anything else to `wrap`."""
    if isinstance(data, Dataset):
        return data
    several = isinstance(data, list | tuple) and data and all(map(_is_path, data))
    return read(data) if several or isinstance(data, str | os.PathLike) else wrap(data)


def _is_path(item: Any) -> bool:
    # A list of strings may as well be text, or names of images for a map to load.
    return isinstance(item, str | os.PathLike) and kind_of(os.fspath(item)) in ("parquet", "arrow", "jsonl", "tar")


def mix(
    datasets: Sequence[Any],
    *,
    weights: Sequence[float],
    by: By | None = None,
    stop: Literal["first", "all", "never"] = "first",
) -> Dataset:
    """Interleaves data sets in set shares. A restore may change the weights.

    Args:
        datasets: Data sets, or anything that a `Loader` takes as data.
        weights: Each one's share of the samples. A weight of 0 leaves one out.
        by: Make the weights shares of this field's tokens.
        stop: `"first"` ends with the first to run out. `"all"` repeats the shorter ones until each was seen
            whole. `"never"` repeats them all.
    """
    if not isinstance(datasets, list | tuple):
        raise TypeError(f"datasets must be a list of data sets, not {datasets!r:.80}")
    shares = [arguments.number("a weight", weight, allow_zero=True) for weight in weights]
    if len(shares) != len(datasets) or not any(shares):
        raise ValueError(f"give a weight for each of the {len(datasets)} data sets, and one above zero, not {shares}")
    arguments.choice("stop", stop, "first", "all", "never")
    weigh = Weigh(None if by is None else check_by(by))
    branches = []
    for dataset, share in zip(map(as_dataset, datasets), shares, strict=True):
        if dataset.stop not in (None, stop) or (dataset.stop and weigh not in dataset.branches[0].transforms):
            raise ValueError("a mix inside a mix must have the same by= and stop=")
        for branch in dataset.branches:
            transforms = branch.transforms if dataset.stop else (*branch.transforms, weigh)
            branches.append(Branch(branch.source, transforms, branch.weight * share / sum(shares)))
    return Dataset(tuple(branches), stop)
