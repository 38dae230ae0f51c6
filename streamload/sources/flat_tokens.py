"""Cuts a flat token file, which is one long sequence, into blocks and rows. Its positions are tokens."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from streamload.data.block import ROW, Block
from streamload.data.columns import Column, Indices, Ragged
from streamload.formats.reader import Rows
from streamload.formats.tokens.flat_arrays import FlatArrayReader
from streamload.sources.block_task import BlockTask, Load, LoadedBlock
from streamload.sources.ranges import END, PART, STORED, HalfUsed, Range
from streamload.sources.shard_blocks import OpenShard
from streamload.sources.source import Slicing
from streamload.storage.file import File


def block_tokens(reader: FlatArrayReader, slicing: Slicing, block_bytes: int) -> int:
    """How many tokens a block has."""
    return max(1, block_bytes // reader.entry_bytes // slicing.multiple) * slicing.multiple


class FlatTokens:
    """One opened file."""

    def __init__(self, shard: OpenShard, reader: FlatArrayReader, slicing: Slicing) -> None:
        self._shard, self._reader, self._slicing, self._length = shard, reader, slicing, reader.sequence_length or 0

    def blocks(self, whole: Range) -> Iterator[BlockTask]:
        step = block_tokens(self._reader, self._slicing, self._shard.source.settings.block_bytes)
        rest: Range | None = whole
        while rest:
            stop = (rest.start // step + 1) * step
            size = rest.size * (stop - rest.start) / max(1, min(rest.stop, self._length) - rest.start)
            own, rest = rest.split(END if stop + step > self._length else stop, size)
            keys = None
            if self._slicing.as_rows:
                keys = slice_keys(np.array([0]), np.array([min(own.stop, self._length) - own.start]), self._slicing)
            yield self._task(own, rest, keys)

    def reread(self, block: HalfUsed) -> BlockTask:
        """Slices are read by their keys, so they stay the same whatever length is packed now."""
        has_slices = not self._shard.source.settings.transformed and block.keys[:, PART].min() > 0
        return self._task(block.range, None, block.keys * np.array([1, 1, 0]) if has_slices else None)

    def _border(self, at: int) -> int:
        """Where the first window begins that a range from here on has. The last whole window's range has the rest."""
        multiple, overlap, *_ = self._slicing
        if not self._shard.source.settings.transformed or not at:
            return min(at, self._length)
        at = -(-at // multiple) * multiple
        return at if at + multiple + overlap <= self._length else self._length

    def _task(self, own: Range, rest: Range | None, keys: Indices | None) -> BlockTask:
        start, stop = self._border(own.start), self._border(own.stop)
        if start >= stop:
            return BlockTask(own, rest, LoadedBlock.empty())
        stop, shard = min(self._length, stop + self._slicing.overlap), self._shard

        def read(file: File) -> Rows:
            first, fields = self._reader.tokens(file, start, stop)
            columns: dict[str, Column] = {
                name: Ragged.from_offsets(values, np.array([0, len(values)])) for name, values in fields.items()
            }
            return Rows(columns, np.full(1 if fields else 0, first))

        def load(file: File) -> LoadedBlock:
            # It is decoded whole, so that its fingerprint does not depend on which slices are left.
            loaded = shard.decode(Range(own.shard, own.lap), 0, END, partial(read, file))
            if keys is not None and len(loaded.block):
                loaded.block, loaded.keys = _sliced(loaded.block, keys), keys
                loaded.row_bytes = self._slicing.multiple * self._reader.entry_bytes
            return loaded

        async def fetch() -> Load:
            return partial(load, await shard.file.fetch(self._reader.bytes_for(start, stop)))

        remote, nbytes = shard.source.catalog.shards[own.shard].entry.remote, (stop - start) * self._reader.entry_bytes
        return BlockTask(own, rest, partial(load, shard.file), fetch if remote else None, nbytes=nbytes)


def _sliced(whole: Block, keys: Indices) -> Block:
    """The slices of a block's only row."""
    block = whole.take(np.zeros(len(keys), np.int64))
    block.origin[:, ROW] += keys[:, STORED]
    columns = (block.columns or {}).items()
    return replace(
        block,
        columns={
            name: replace(each, starts=keys[:, STORED].copy(), lengths=keys[:, PART].copy())
            if isinstance(each, Ragged)
            else each
            for name, each in columns
        },
    )


def slice_keys(starts: Indices, stops: Indices, slicing: Slicing) -> Indices:
    """The keys of the slices into which these stretches of a block are cut."""
    counts = -(-np.maximum(0, stops - starts) // slicing.multiple)
    firsts = np.repeat(starts - (counts.cumsum() - counts) * slicing.multiple, counts)
    firsts += np.arange(len(firsts)) * slicing.multiple
    lengths = np.minimum(slicing.multiple, np.repeat(stops, counts) - firsts)
    return np.stack([firsts, lengths, np.zeros_like(firsts)], axis=1)
