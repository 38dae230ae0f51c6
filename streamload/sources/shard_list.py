"""The names and sizes of a source's shards, as a state lists them, and which of them a later source still has."""

import base64
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from streamload.data.columns import Indices
from streamload.sources.cut import REMOVED

Listed: TypeAlias = tuple[str, int | None]
"""A shard's path or URL, and its bytes if those are known."""


def pack_list(shards: Sequence[Listed]) -> str:
    names, sizes = zip(*shards, strict=True)
    return base64.b64encode(zlib.compress(json.dumps({"names": names, "sizes": sizes}).encode())).decode()


def unpack_list(text: str) -> list[Listed]:
    record = json.loads(zlib.decompress(base64.b64decode(text)))
    return list(zip(record["names"], record["sizes"], strict=True))


def match_shards(old: Sequence[Listed], new: Sequence[Listed]) -> Indices:
    """For each old shard, the number of the new one that it is, or `REMOVED`. One of another size is not the same.

    The data may have moved, so paths are compared by their ends: by as many folders as any two have in common.
    """
    old_paths, new_paths = ([tuple(re.split(r"[/\\]", name)) for name, _ in each] for each in (old, new))
    numbers = np.full(len(old), REMOVED)
    for depth in range(max(map(len, old_paths)), 0, -1):
        by_path: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
        for number, path in enumerate(new_paths):
            by_path[path[-depth:]].append(number)
        if not any(path[-depth:] in by_path for path in old_paths):
            continue
        for place, (path, (_, size)) in enumerate(zip(old_paths, old, strict=True)):
            alike = by_path[path[-depth:]]  # A shard may be listed several times.
            same = (number for number in alike if size is None or new[number][1] in (None, size))
            if (found := next(same, None)) is not None:
                numbers[place] = found
                alike.remove(found)
        break
    return numbers
