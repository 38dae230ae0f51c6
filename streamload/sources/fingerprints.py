"""Cheap samples of a source's content, by which a restore can tell that the data has changed.

States hold the results, so what these functions give for the same data must never change.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash

from streamload.data.block import Block
from streamload.data.columns import Ragged
from streamload.errors import StreamloadError
from streamload.formats.fragments.entry import FragmentEntry
from streamload.storage.file import Entry
from streamload.storage.local import LocalFile

_MOST_FIELDS = 8
_MOST_SAMPLED_FILES, _SAMPLED_BYTES, _SAMPLED_PLACES = 256, 32_000_000, 4
_REAL = "?bBhHiIlLqQefd"


def short_hash(values: Sequence[object]) -> str:
    """A short hash of plain values."""
    return hashlib.blake2b(repr(values).encode(), digest_size=6).hexdigest()


def _files(entries: Sequence[Entry]) -> Iterator[LocalFile]:
    return (LocalFile(entry) for entry in entries if not isinstance(entry, FragmentEntry) or entry.is_file)


def _stamps(entries: Sequence[Entry]) -> list[str]:
    """A fragment's rows depend on more than a file's bytes, if it is a file at all."""
    return [entry.stamp for entry in entries if isinstance(entry, FragmentEntry)]


def files_digest(entries: Sequence[Entry]) -> str | None:
    """A hash of a few bytes from eight places in each local file. It is None if one cannot be read."""
    with suppress(StreamloadError):
        spots = [(file, file.size * eighth // 8) for file in _files(entries) for eighth in range(8)]
        return short_hash([*(bytes(file.read(spot, spot + 128)) for file, spot in spots), *_stamps(entries)])
    return None


def sample_files(entries: Sequence[Entry]) -> str | None:
    """A hash of local files: of all their bytes if they are small, and else of stretches that include both ends.

    It is None if one cannot be read.
    """
    chosen, found = entries[:: -(-len(entries) // _MOST_SAMPLED_FILES)], xxhash.xxh3_64()
    length = _SAMPLED_BYTES // len(chosen) // _SAMPLED_PLACES
    found.update("".join(_stamps(entries)).encode())
    with suppress(StreamloadError):
        for file in _files(chosen):
            for start in {
                max(0, file.size - length) * place // (_SAMPLED_PLACES - 1): 0 for place in range(_SAMPLED_PLACES)
            }:
                found.update(file.read(start, start + length))
        return found.hexdigest()
    return None


def items_digest(items: Any) -> str:
    """A hash of the integers, text and shapes in four items of a sequence."""

    def outline(value: Any) -> Any:
        if isinstance(value, dict):
            return [(key, outline(member)) for key, member in value.items()]
        if isinstance(value, list | tuple):
            return len(value), [outline(member) for member in value[:8]]
        if isinstance(value, np.ndarray | torch.Tensor):
            return tuple(value.shape)
        return value[:64] if isinstance(value, str | bytes) else value if isinstance(value, int) else None

    return short_hash([outline(items[len(items) * quarter // 4]) for quarter in range(4)])


def block_fingerprint(block: Block) -> str:
    """The ends of the values in a decoded block's last row. It does not depend on the kind of column they are in."""
    columns, ends = block.columns or {}, []
    for name in sorted(columns, key=str)[:_MOST_FIELDS] if len(block.origin) else ():
        if not isinstance(column := columns[name], Ragged):
            ends.append(_end_of(column.values[-1]))
            continue
        chunk, length = column.chunks[column.chunk.item(-1)], column.lengths.item(-1)
        row = chunk[column.starts.item(-1) :: column.stride][:length]
        ends.append([*row.shape, float(row.item(-1))] if row.size and row.dtype.char in _REAL else _end_of(row))
    return ascii(ends)


def _end_of(value: Any) -> list[Any]:
    """A value's length along each axis, and its last number or the end of its text."""
    lengths = []
    while (isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim)) and len(value):
        lengths.append(len(value))
        value = value[-1]
    if isinstance(value, str | bytes):
        return [*lengths, len(value), value[-32:]]
    if isinstance(value, int | float | np.integer | np.floating | np.bool_):
        with suppress(OverflowError):
            return [*lengths, float(value)]
    return lengths
