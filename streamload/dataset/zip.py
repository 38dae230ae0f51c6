"""`zip`, which joins data sets whose shards hold different fields of the same rows."""

import builtins
import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace

from streamload.dataset.dataset import Dataset
from streamload.errors import printable
from streamload.formats.discovery.companions import as_in_shar
from streamload.formats.reader import Member, ReadOptions, Shard
from streamload.formats.zipped import IndexedZipReader, ZipReader
from streamload.recipe import Branch
from streamload.sources.shards import ShardSource


def zip(*datasets: Dataset) -> Dataset:
    """Data sets whose shards hold different fields of the same rows, joined shard by shard and row by row.

    Unequal numbers of shards or of rows are errors, and so is a shared field with unequal values.

    Args:
        datasets: Results of `read`, without transforms. Each keeps its own format, columns, store and `on_error`.
    """
    if not datasets:
        raise TypeError("zip needs the data sets to join, as in zip(read(...), read(...))")
    sources = [_source(data, place) for place, data in enumerate(datasets)]
    for other in sources[1:]:
        _check_numbers(sources[0].shards, other.shards)
        if len(other.shards) != len(sources[0].shards):
            fewer, more = sorted([sources[0], other], key=lambda source: len(source.shards))
            raise ValueError(
                f"zip needs equally many shards in each data set, but has {fewer!r}, and {more!r}: "
                f"none is left for {printable(more.shards[len(fewer.shards)].entry.name)}"
            )
    shards = (_zipped(parallel, sources) for parallel in builtins.zip(*(each.shards for each in sources), strict=True))
    options = ReadOptions(skip=any(each.options.skip for each in sources))
    return Dataset((Branch(ShardSource(tuple(shards), sources[0].store, options)),))


def _source(data: object, place: int) -> ShardSource:
    if not isinstance(data, Dataset):
        raise TypeError(
            f"zip takes results of read, one to an argument, but argument {place} is a {type(data).__name__}"
        )
    source = data.branches[0].source
    if data.is_mix or data.branches[0].transforms or type(source) is not ShardSource or source.shards[0].members:
        raise ValueError(
            f"zip takes results of read without transforms, and argument {place} is not one; zip all the data sets "
            "in one call, and then map, filter, split, take or mix the result"
        )
    return source


def _check_numbers(ours: Sequence[Shard], theirs: Sequence[Shard]) -> None:
    """Where shards are numbered alike, a gap would pair all later ones wrongly, and their rows may be equally many."""
    one, other = ([_numbers(shard) for shard in shards] for shards in (ours, theirs))
    same = [first == second for first, second in builtins.zip(one, other, strict=False)]
    if any(same) and not all(same) and 2 * len(set(one) & set(other) - {()}) > len(same):
        first, second = (printable(shards[same.index(False)].entry.name) for shards in (ours, theirs))
        raise ValueError(f"zip would pair {first} with {second}, though other shards' numbers agree: is one missing?")


def _numbers(shard: Shard) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", posixpath.basename(shard.entry.name))))


def _zipped(shards: Sequence[Shard], sources: Sequence[ShardSource]) -> Shard:
    """One shard of parallel ones. It is named as the first, or as a robot's, whose episodes go by that name."""
    named = next((each for each in shards if each.lerobot), shards[0])
    sizes, rows = [each.entry.size for each in shards], {each.rows for each in shards}
    size = None if None in sizes else sum(filter(None, sizes))
    pairs = builtins.zip(as_in_shar(shards), sources, strict=True)
    return Shard(
        replace(named.entry, size=size, remote=any(each.entry.remote for each in shards)),
        IndexedZipReader if all(each.reader.indexed or each.rows is not None for each in shards) else ZipReader,
        rows=rows.pop() if len(rows) == 1 else None,
        checksums=named.checksums,
        name=named.name,
        lerobot=named.lerobot,
        members=tuple(Member(shard, source.store, source.options) for shard, source in pairs),
    )
