"""`wrap`, which makes a data set of Python objects, or of an Arrow data set."""

import os
import sys
from collections.abc import AsyncIterable, Iterable, Sized
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset

from streamload import arguments
from streamload.dataset.dataset import Dataset
from streamload.dataset.read import read
from streamload.errors import brief
from streamload.formats.discovery.names import kind_of
from streamload.formats.reader import ReadOptions
from streamload.recipe import Branch
from streamload.sources.epochs import watch_epoch
from streamload.sources.iterable import IterableSource
from streamload.sources.live import LiveSource
from streamload.sources.sequence import SequenceSource
from streamload.sources.shards import ShardSource
from streamload.storage.store import Store


def wrap(
    source: Any,
    *,
    order: Iterable[Any] | None = None,
    batches: Iterable[Any] | None = None,
    sharded: bool | None = None,
    processes: int = 0,
) -> Dataset:
    """The items of a sequence, a torch `Dataset`, an iterable or an async iterable.

    Or the rows of a `pyarrow.dataset.Dataset`, such as Lance's or Delta's, whose fragments are read as shards.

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
        raise TypeError(f"wrap takes a sequence, a torch Dataset or an iterable of samples, not {brief(source)}")
    # Only a program that has imported the module can have such a data set.
    if isinstance(source, getattr(sys.modules.get("pyarrow.dataset"), "Dataset", ())):
        if order is not None or batches is not None or sharded or processes:
            raise ValueError(
                "an Arrow data set is read as shards, so it takes no order=, batches=, sharded= or processes="
            )
        from streamload.formats.fragments.shards import fragment_shards

        return Dataset((Branch(ShardSource(fragment_shards(source), Store(), ReadOptions())),))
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
    raise TypeError(
        f"cannot load from a {type(source).__name__}: it has no length and index, and is not iterable"
        f"{'; give its to_pyarrow_dataset()' * hasattr(source, 'to_pyarrow_dataset')}"
    )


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
