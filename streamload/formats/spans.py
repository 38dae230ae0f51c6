"""Ranges of bytes and rows, and how a shard is cut into them."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from streamload.data.columns import Indices
from streamload.formats.reader import ReadOptions
from streamload.storage.file import Bytes, File, Range

TAIL = 1 << 13
"""The guess at a footer's size."""


def read_tail(file: File) -> Bytes:
    """The last bytes, in which a footer should be. Every rank reads them, so a small file has a smaller guess."""
    return file.read(max(0, file.size - min(TAIL, max(TAIL // 4, file.size >> 9))), file.size)


def merged(ranges: Iterable[Range], gap: int = 0) -> list[Range]:
    """The ranges in order, with those joined that lie at most `gap` apart."""
    result: list[Range] = []
    for start, stop in sorted(each for each in ranges if each[1] > each[0]):
        if result and start <= result[-1][1] + gap:
            result[-1] = (result[-1][0], max(stop, result[-1][1]))
        else:
            result.append((start, stop))
    return result


def is_single(decoded: int, rows: int, options: ReadOptions) -> bool:
    """Whether a unit of so many decoded bytes and rows is small enough to be one chunk."""
    return rows <= 1 or max(decoded, rows * options.least_row_bytes) <= 3 * options.block_bytes


def rows_per_chunk(decoded: int, rows: int, options: ReadOptions) -> int:
    """How many rows make a chunk, if a unit of so many decoded bytes and rows is cut evenly."""
    chunks = max(1, round(max(decoded, rows * options.least_row_bytes) / options.block_bytes))
    return max(1, -(-rows // chunks))


def cut_by_size(offsets: Indices, size: int) -> list[Range]:
    """Runs of rows with about `size` bytes each, from the rows' bounds in bytes."""
    rows = len(offsets) - 1
    count = min(rows, max(1, round(int(offsets[-1] - offsets[0]) / size)))
    inner = np.searchsorted(offsets, np.linspace(offsets[0], offsets[-1], count + 1)[1:-1].astype(np.int64))
    bounds = sorted({0, *inner.tolist(), rows})
    return list(pairwise(bounds))


def read_footer(file: File, tail: Bytes, trailer: int) -> bytes:
    """The footer whose 32-bit length opens the file's last `trailer` bytes."""
    size = int.from_bytes(tail[-trailer:][:4], "little") + trailer
    if size > file.size:
        raise ValueError("its footer is longer than the file")
    if size > len(tail):
        tail = b"".join([file.read(file.size - size, file.size - len(tail)), tail])
    return bytes(tail[-size:-trailer])
