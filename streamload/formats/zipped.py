"""Reads parallel shards as one, joined row by row. Rows are paired by their numbers, so a skipped one shifts none."""

import asyncio
import math
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np

from streamload.data.block import Block, origins
from streamload.data.columns import MISSING, Column, Indices, Objects
from streamload.errors import FieldError, NotFoundError, ShardError, brief
from streamload.formats.function import NOT_YET, FormedRows
from streamload.formats.reader import Chunk, DeclaredTypes, FormatReader, Member, ReadOptions, Rows, Shard, Unit
from streamload.formats.selection import open_reader, selected
from streamload.formats.tar.file import SharReader
from streamload.storage.file import Bytes, File, Range

_BEFORE_THE_END = math.nextafter(1.0, 0.0)
_READ_TWICE = 0.25
"""Where the members' units have other borders, about this share of the bytes may be read for both sides of one."""
_MOST_FETCHED_BLOCKS = 8


class SkippedError(ShardError):
    """Damage in a member that has `on_error="skip"`. No other error of a zip is passed over."""


@contextmanager
def skipping(options: ReadOptions) -> Iterator[None]:
    """Marks a member's damage as one to pass over, if that member's options say so."""
    try:
        yield
    except (ShardError, NotFoundError) as error:
        if not options.skip:
            raise
        raise SkippedError(str(error)) from error


class ZippedFile(File):
    """The files of a zip's members, with the sidecars of each. Its ranges lie in those files, laid end to end."""

    def __init__(self, files: Sequence[File], sidecars: Sequence[Sequence[File]]) -> None:
        self.files, self.sidecars = files, sidecars
        *self.starts, self.size = accumulate((file.size for file in files), initial=0)
        self.name, self.version = files[0].name, None

    def read(self, start: int, stop: int) -> Bytes:
        raise TypeError("a zip is read through the files of its members")

    async def fetch(self, ranges: Sequence[Range]) -> File:
        fetches = (
            file.fetch([(start - at, stop - at) for start, stop in ranges if at <= start < at + file.size])
            for file, at in zip(self.files, self.starts, strict=True)
        )
        return ZippedFile(await asyncio.gather(*fetches), self.sidecars)


@dataclass
class _Piece:
    """A member's chunk. The zip's chunks end wherever any member's do, so several may share its decoded rows."""

    name: str
    start: int
    stop: int
    shares: tuple[float, float]
    """The shares of the member's shard that lie before its start and its stop."""
    decode: Callable[[], Rows]
    _rows: Rows | None = None
    _decoding: threading.Lock = field(default_factory=threading.Lock)

    @property
    def is_last(self) -> bool:
        return self.shares[1] >= 1

    def rows(self) -> Rows:
        with self._decoding:
            self._rows = self._rows or self.decode()
            return self._rows


class _OpenMember:
    """One of the parallel shards, with its format's reader."""

    def __init__(self, member: Member, file: File, sidecars: Sequence[File], options: ReadOptions) -> None:
        self.shard, self.name = member.shard, file.name
        self.options = replace(member.options, block_bytes=options.block_bytes, least_row_bytes=options.least_row_bytes)
        with skipping(self.options):
            self.reader = open_reader(self.shard, file, sidecars, self.options)
        self.units = self.reader.units
        counts = [self.shard.rows if unit.rows is None else unit.rows for unit in self.units]
        self.is_counted = None not in counts
        self.bounds = [0, *accumulate(count or 0 for count in counts)]
        """The first row of each unit, and at last the number of rows if it `is_counted`."""

    def between(self, start: int, stop: int | None) -> range:
        """The numbers of the units that hold these rows."""
        if stop is None:
            return range(len(self.units))
        return range(bisect_right(self.bounds, start) - 1, bisect_right(self.bounds, stop - 1))

    def pieces(self, units: range, file: File) -> Generator[_Piece | None, None, None]:
        """The chunks of these units, with None in place of `NOT_YET`."""
        start, share = self.bounds[units.start], 0.0
        if not units:
            yield _Piece(self.name, 0, 0, (0.0, 1.0), NOT_YET.decode)
        for unit in units:
            with skipping(self.options), closing(self._chunks(unit, file)) as chunks:
                for chunk in chunks:
                    if chunk is NOT_YET:
                        yield None
                        continue
                    stop, end = cast("int", chunk.stop), (unit + chunk.end) / len(self.units)
                    yield _Piece(self.name, start, stop, (share, end), partial(self._decode, chunk))
                    start, share = stop, end

    def _chunks(self, unit: int, file: File) -> Generator[Chunk, None, None]:
        if self.units[unit].single:
            yield Chunk(1.0, partial(self.reader.read_single, unit, file), self.bounds[unit + 1])
        else:
            yield from self.reader.chunks(unit, file)

    def _decode(self, chunk: Chunk) -> Rows:
        with skipping(self.options):
            if isinstance(rows := chunk.decode(), FormedRows):
                raise FieldError(f"zip joins fields by their names, but the samples of {self.name} are no dicts")
            return replace(rows, columns=selected(self.shard, rows, self.options))


class ZipReader(FormatReader):
    """Reads a shard's `members`, from a `ZippedFile`. It is one unit unless the rows of all members are counted."""

    tag = "zip of streams"
    has_schema = False

    def __init__(self, shard: Shard, file: File, sidecars: Sequence[File], options: ReadOptions) -> None:
        assert isinstance(file, ZippedFile)
        opened = zip(shard.members, file.files, file.sidecars, strict=True)
        self._members = [_OpenMember(*each, options) for each in opened]
        self._is_shar = any(each.shard.reader is SharReader for each in shard.members)
        _check_counts([(each.bounds[-1], each.name, True) for each in self._members if each.is_counted])
        self._counts_agree = is_counted = all(each.is_counted for each in self._members)
        self._spans: Sequence[tuple[int, int | None]] = [*pairwise(self._borders(file))] if is_counted else [(0, None)]
        self.units = [self._unit(start, stop, file, options) for start, stop in self._spans]

    def _borders(self, file: File) -> list[int]:
        """The rows at which units begin: wherever a member's does, unless it costs the others too much."""
        borders, rows = [0], self._members[0].bounds[-1]
        for row in sorted({row for each in self._members for row in each.bounds if 0 < row < rows}):
            places = ((each, bisect_right(each.bounds, row) - 1) for each in self._members)
            cut = sum(each.units[unit].size for each, unit in places if each.bounds[unit] < row)
            if cut <= _READ_TWICE * file.size * (row - borders[-1]) / rows:
                borders.append(row)
        return [*borders, rows] if rows else []

    def _unit(self, start: int, stop: int | None, file: ZippedFile, options: ReadOptions) -> Unit:
        own = [[each.units[unit] for unit in each.between(start, stop)] for each in self._members]
        placed = zip(own, file.starts, strict=True)
        ranges = [(at + low, at + high) for units, at in placed for unit in units for low, high in unit.ranges]
        if (fetched := sum(high - low for low, high in ranges)) > _MOST_FETCHED_BLOCKS * options.block_bytes:
            ranges, fetched = [], 0
        held = fetched + sum(max((unit.held for unit in units), default=0) + options.block_bytes for units in own)
        if stop is None:
            return Unit(None, file.size, ranges, held=held)
        single = all(len(units) == 1 and units[0].single for units in own)
        return Unit(stop - start, file.size * (stop - start) // self._members[0].bounds[-1], ranges, single, held)

    def types(self, file: File) -> DeclaredTypes:
        opened = zip(self._members, cast("ZippedFile", file).files, strict=True)
        return {name: kind for each, own in opened for name, kind in each.reader.types(own).items()}

    def chunks(self, unit: int, file: File) -> Generator[Chunk, None, None]:
        first, last = self._spans[unit]
        with ExitStack() as stack:
            opened = zip(self._members, cast("ZippedFile", file).files, strict=True)
            streams = [stack.enter_context(closing(m.pieces(m.between(first, last), own))) for m, own in opened]
            current = [_Piece("", 0, 0, (0.0, 0.0), NOT_YET.decode)] * len(streams)
            start, end = first, 0.0
            while end < 1:
                for place, stream in enumerate(streams):
                    while current[place].stop <= start and not current[place].is_last:
                        if piece := next(stream):
                            current[place] = piece
                        else:
                            yield NOT_YET
                _check_counts([(each.stop, each.name, each.is_last) for each in current])
                stop = min(each.stop for each in current)
                if last is not None:
                    stop = min(stop, last)
                    end = (stop - first) / (last - first)
                else:
                    shares = [np.interp(stop, (each.start, each.stop), each.shares) for each in current]
                    end = min(float(np.mean(shares)), _BEFORE_THE_END)
                    end = 1.0 if all(each.is_last for each in current) else end
                yield Chunk(end, partial(self._decode, list(current), start, stop, file), stop)
                start = stop

    def _decode(self, pieces: Sequence[_Piece], start: int, stop: int, file: File) -> Rows:
        # Damage may have made one line of two, or two of one. Only the counts tell, so they must not wait for the end.
        if not self._counts_agree and any(each.rows().skipped for each in pieces):
            with suppress(SkippedError):
                deque(self.chunks(0, file), maxlen=0)
            self._counts_agree = True
        return _joined(pieces, start, stop, self._is_shar)


class IndexedZipReader(ZipReader):
    """A `ZipReader` whose members' rows are all counted without reading them."""

    tag = "zip"
    indexed = True


def _check_counts(reached: Sequence[tuple[int, str, bool]]) -> None:
    """Raises if a member has ended before another. For each: its rows so far, its name, and whether that is all."""
    for rows, name, has_ended in reached:
        if has_ended and (longest := max(reached))[0] > rows:
            raise ShardError(
                f"zip needs equally many rows in parallel shards, but {name} has {rows}, and {longest[1]} has "
                f"{longest[0]}{'' if longest[2] else ' or more'}: row {rows} has no partner"
            )


def _joined(pieces: Sequence[_Piece], start: int, stop: int, is_shar: bool) -> Rows:
    """The rows from `start` to `stop` that no member has skipped, with the fields of all."""
    decoded, skipped = [each.rows() for each in pieces], dict[int, str]()
    for piece, rows in zip(pieces, decoded, strict=True):
        if rows.skipped:
            lost = np.setdiff1d(np.arange(piece.start, piece.stop), rows.numbers).tolist()
            skipped = dict(zip(lost, rows.skipped, strict=True)) | skipped
    numbers = np.setdiff1d(np.arange(start, stop), [*skipped]) if skipped else np.arange(start, stop)
    columns, holders = dict[str, Column](), dict[str, str]()
    for piece, rows in zip(pieces, decoded, strict=True):
        for name, column in _at(rows, numbers).items():
            if name in columns:
                column = _shared(name, numbers, (holders[name], columns[name]), (piece.name, column))
            columns[name], holders[name] = column, holders.get(name, piece.name)
    if is_shar and {"id", "__key__"} <= columns.keys():
        for row, cut, key in zip(numbers.tolist(), columns["id"].tolist(), columns["__key__"].tolist(), strict=True):
            if str(cut) != key:
                raise ShardError(
                    f"zip needs a Shar folder's files to be in step, but row {row} is the cut {brief(cut)} in "
                    f"{holders['id']}, and {brief(key)} in {holders['__key__']}"
                )
    return Rows(columns, numbers, [skipped[row] for row in sorted(skipped) if start <= row < stop])


def _at(rows: Rows, numbers: Indices) -> dict[str, Column]:
    """The columns of some of the rows."""
    if len(numbers) == len(rows.numbers):
        return rows.columns
    block = Block(origins(0, 0, rows.numbers, 0), cast("Any", rows.columns))
    return cast("dict[str, Column]", block.take(rows.numbers.searchsorted(numbers)).trimmed().columns)


def _shared(name: str, numbers: Indices, first: tuple[str, Column], second: tuple[str, Column]) -> Column:
    """A field that two members have, each given after its file's name. A row may lack it in one of them."""
    ours, theirs = first[1].tolist(), second[1].tolist()
    with suppress(ValueError):  # Arrays cannot be compared like this.
        if ours == theirs:
            return first[1]
    for row, one, other in zip(numbers.tolist(), ours, theirs, strict=True):
        if one is not MISSING and other is not MISSING and not _same(one, other):
            raise ShardError(
                f"zip needs a shared field to be equal, but in row {row} {name!r} is {brief(one)} in {first[0]}, and "
                f"{brief(other)} in {second[0]}. If it means two things, leave one out with columns="
                + f", or name there the members that you need, as in '{name}.member'"
                * isinstance(one, Mapping)
            )
    if any(one is MISSING for one in ours):
        return Objects([other if one is MISSING else one for one, other in zip(ours, theirs, strict=True)])
    return first[1]


def _same(one: Any, other: Any) -> bool:
    """Whether two values are equal, whichever format has made lists or arrays of them. NaN counts as null."""
    one, other = (each.tolist() if isinstance(each, np.ndarray) else each for each in (one, other))
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return bool(one == other) or all(each is None or each != each for each in (one, other))
