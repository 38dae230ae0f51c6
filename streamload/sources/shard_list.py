"""The names and sizes of a source's shards, as a state lists them, and which of them a later source still has."""

import base64
import heapq
import json
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamload.data.columns import Indices
from streamload.sources.fingerprints import files_digest
from streamload.storage.file import Entry

REMOVED = -1
"""This stands for the number of a shard that is gone."""
_PROBED_SHARDS = 32


class Listed(NamedTuple):
    """One shard in a state's list."""

    name: str
    """Its path or URL."""
    size: int | None
    probe: str | None
    """For some local shards, a hash of a few bytes."""


def pack_list(entries: Sequence[Entry]) -> str:
    # The choice goes by the names, so that a longer or shorter list has mostly the same ones.
    local = [number for number, entry in enumerate(entries) if not entry.remote]
    chosen = heapq.nsmallest(
        _PROBED_SHARDS, local, lambda number: zlib.crc32(os.fsencode(os.path.basename(entries[number].name)))
    )
    record = {
        "names": [entry.name for entry in entries],
        "sizes": [entry.size for entry in entries],
        "probes": {number: files_digest([entries[number]]) for number in chosen},
    }
    return base64.b64encode(zlib.compress(json.dumps(record).encode())).decode()


def unpack_list(text: str) -> list[Listed]:
    record = json.loads(zlib.decompress(base64.b64decode(text)))
    probes = (record["probes"].get(str(number)) for number in range(len(record["names"])))
    return list(map(Listed, record["names"], record["sizes"], probes))


def has_other_contents(old: Sequence[Listed], new: Sequence[Listed], numbers: Indices) -> bool:
    """Whether a shard that `match_shards` has found again is seen to hold other bytes."""
    pairs = ((shard.probe, new[number].probe) for shard, number in zip(old, numbers, strict=True) if number != REMOVED)
    return any(None not in pair and pair[0] != pair[1] for pair in pairs)


def match_shards(old: Sequence[Listed], new: Sequence[Listed]) -> Indices:
    """For each old shard, the number of the new one that it is, or `REMOVED`. One of another size is not the same.

    The data may have moved, so paths are compared by their ends: by as many folders as any two have in common.
    """
    old_paths, new_paths = ([tuple(re.split(r"[/\\]", shard.name)) for shard in each] for each in (old, new))
    numbers = np.full(len(old), REMOVED)
    for depth in range(max(map(len, old_paths)), 0, -1):
        by_path: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
        for number, path in enumerate(new_paths):
            by_path[path[-depth:]].append(number)
        if not any(path[-depth:] in by_path for path in old_paths):
            continue
        for place, (path, (_, size, _)) in enumerate(zip(old_paths, old, strict=True)):
            alike = by_path[path[-depth:]]  # A shard may be listed several times.
            same = (number for number in alike if size is None or new[number].size in (None, size))
            if (found := next(same, None)) is not None:
                numbers[place] = found
                alike.remove(found)
        break
    return numbers
