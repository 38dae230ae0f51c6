"""WebDataset's tar archives: neighbouring files with one name and different suffixes are a sample."""

from collections.abc import Generator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from streamload.data.columns import MISSING, Array, Column, Fixed, Indices, Objects, counting
from streamload.errors import ShardError
from streamload.formats.content import Content, sized_records, whole_stream
from streamload.formats.damage import BadSamples, as_damage, check_size, too_large
from streamload.formats.npy_arrays import parse_arrays
from streamload.formats.reader import Chunk, FormatReader, ReadOptions, Rows, Shard
from streamload.formats.tar import fields as tar_fields
from streamload.formats.tar.headers import BLOCK, Walk
from streamload.formats.tar.samples import Samples, SeenKeys
from streamload.kernels import extension, reference
from streamload.storage.file import File

KEY = "__key__"
_PASSED_OVER = 1 << 26
"""Room for the headers, folders and hidden files among one sample's members."""


class TarReader(FormatReader):
    """Reads a tar archive, compressed or not, as one unit."""

    tag = "tar"
    decompresses = has_offsets = True
    has_schema = False
    dots_in_keys = False

    def __init__(self, shard: Shard, file: File, sidecars: Sequence[File], options: ReadOptions) -> None:
        self._name, self._options = file.name, options
        self.units = [whole_stream(file, options)]

    def chunks(self, unit: int, file: File) -> Generator[Chunk, None, None]:
        seen, first, share = SeenKeys(), 0, 0.0
        with sized_records(file, self._options) as content, as_damage(self._name):
            while share < 1:
                start = content.taken
                data, samples = self._cut(content)
                if (key := seen.add(samples)) is not None:
                    raise ShardError(
                        f"{self._name}: the files of the sample {key!r} lie apart, and must be next to each other. "
                        "Repack it with `tar --sort=name`"
                    )
                share, stop = content.share(), first + len(samples.keys)
                yield Chunk(share, partial(self._decode, data, samples, first, start), stop, content.taken)
                first = stop

    def _cut(self, content: Content) -> tuple[Array, Samples]:
        """Takes whole samples. The last one seen is left, since more of its members may follow."""
        walk, reach = Walk(content.taken), self._options.block_bytes
        while True:
            if not content.fill(max(reach, walk.position) + BLOCK) and len(content) < walk.position + BLOCK:
                raise EOFError("it ends without tar's closing blocks")
            ready = len(content)
            size = walk.advance(content.peek(ready), min(max(reach, walk.position + 1), ready - BLOCK + 1))
            samples = Samples(walk.members, self.dots_in_keys)
            if size is None:
                data = np.frombuffer(content.take(walk.position), np.uint8)
                _finish(content)
                return data, samples
            if len(samples.keys) > 1:
                # Headers that give a long name come before their member, so the cut is after the previous one.
                return _take_blocks(content, samples.drop_last()), samples
            what = f"sample {samples.keys[0]!r}" if samples.keys else "a member"
            largest = max(size, *samples.sizes(), walk.position - _PASSED_OVER)
            check_size(self._name, what, largest, self._options.limits)
            if not samples.keys and len(walk.members) > 1:  # nothing but files that are passed over
                return _take_blocks(content, sum(walk.members[-2][2:])), samples
            reach = walk.position + max(self._options.block_bytes // 4, BLOCK * walk.headers)

    def _decode(self, data: Array, samples: Samples, first: int, start: int) -> Rows:
        """`start` is the offset of `data`. A sample's offset is that of its first member's own header."""
        count, asked, limits = len(samples.keys), self._options.columns, self._options.limits
        bad = BadSamples(self._name, self._options)
        for row, size in enumerate(samples.sizes() if len(data) > int(limits.sample) else ()):
            if size > int(limits.sample):
                bad.report(row, f"sample {samples.keys[row]!r}", too_large(limits))
        columns: dict[str, Column] = {}
        for name in [KEY, *samples.fields] if asked is None else asked:
            if name == KEY and count:
                columns[name] = Objects(samples.keys)
            elif own := samples.fields.get(name):
                columns[name] = self._column(name, data, samples, own, bad)
        rows = bad.without(columns, counting(first, first + count))
        offsets = np.array(samples.starts, np.int64) + (start - BLOCK)
        rows.offsets = offsets[rows.numbers - first] if rows.skipped else offsets
        return rows

    def _column(self, name: str, data: Array, samples: Samples, own: list[int], bad: BadSamples) -> Column:
        """Decodes one field. `own` is its entry in `Samples.fields`."""
        rows, (starts, sizes) = own[::3], np.array([own[1::3], own[2::3]])
        repeated = [a for a, b in pairwise(rows) if a == b] if len(set(rows)) < len(rows) else []
        for row in repeated:
            bad.report(row, f"sample {samples.keys[row]!r}", f"it has two files for the field {name!r}")
        suffix, complete = tar_fields.suffix_of(name), len(rows) == len(samples.keys) and not repeated
        if complete and suffix == "npy" and (column := parse_arrays(data, starts, sizes)) is not None:
            return column
        if complete and suffix in tar_fields.INTEGER and (column := _integers(data, starts, sizes)) is not None:
            return column
        if complete and suffix not in tar_fields.DECODED and not self._options.allow_pickle:
            return Objects((extension.native or reference).copy_members(data, starts, sizes))
        view, spans = data.data, zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
        values: list[Any] = [MISSING] * len(samples.keys)
        for row, (start, stop) in zip(rows, spans, strict=True):
            try:
                values[row] = tar_fields.decode(name, view[start:stop], self._options)
            except tar_fields.FAILURES as error:
                bad.report(row, f"member {samples.keys[row] + '.' + name!r}", error)
        return Objects(values)


class SharReader(TarReader):
    """Reads a tar of Lhotse's, whose keys are cuts' ids such as `a_sp0.9`. So a field's name is the last suffix."""

    dots_in_keys = True


def _take_blocks(content: Content, size: int) -> Array:
    """Takes so many bytes, and the padding that fills their last tar block."""
    return np.frombuffer(content.take((size + BLOCK - 1) // BLOCK * BLOCK), np.uint8)


def _integers(data: Array, starts: Indices, sizes: Indices) -> Fixed | None:
    """Parses all members as integers at once, or gives None unless each is a few digits and nothing else."""
    if sizes.min() < 1 or sizes.max() > 18:
        return None
    places = np.arange(sizes.max())
    digits = (data[(starts + sizes - 1)[:, None] - places] - np.uint8(ord("0"))) * (places < sizes[:, None])
    return Fixed(digits @ 10**places, plain=True) if digits.max() < 10 else None


def _finish(content: Content) -> None:
    """Reads on from where the headers stopped, and raises unless that is two or more blocks of zeros alone."""
    end = content.taken
    while content.fill(1):
        if np.frombuffer(content.take(len(content)), np.uint8).any():
            if not end:
                raise ValueError("it does not start as a tar archive does")
            raise ValueError(
                f"there is no tar header at byte {end}, but more data follows. "
                "If archives were joined with `cat`, join them with `tar --concatenate`"
            )
    if content.taken - end < 2 * BLOCK:
        raise EOFError("it ends without tar's closing blocks")
