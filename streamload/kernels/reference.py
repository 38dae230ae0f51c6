"""The kernels in numpy and plain Python. For Parquet's pages, pyarrow plays this part.

They run where the extension is not built or has no loop for a rare cast, and the tests compare the extension with them.
"""

import os
import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from streamload.data.columns import BFLOAT16, Array, Indices, Ragged, is_floating, ranges
from streamload.data.dtypes import as_tensor

_INFINITY_BITS = {np.dtype(np.float16): 0x7C00, BFLOAT16: 0x7F80}
_INTEGER = rb"-?(?:0|[1-9]\d{0,17}+)"
NO_SIZE, WRONG_CHECKSUM = -1, -2
"""What `tar_headers` gives in place of a size."""


class CastError(Exception):
    """A value does not fit its new dtype. `index` is the number of its span, or its place along the first axis."""

    def __init__(self, index: int, value: Any, dtype: np.dtype[Any]) -> None:
        super().__init__(f"the value {value} overflows {dtype.name}")
        self.index = index


def copy_spans(spans: Ragged, slots: Indices, out: Array, fill: float | None, mask: Array | None) -> None:
    """See `spans.copy_spans`."""
    ends = slots + spans.lengths
    views = spans.views() if ((spans.chunk >= 0) & (spans.chunk < len(spans.chunks))).all() else []
    inside = list(map(len, views)) == spans.lengths.tolist() and (spans.starts[spans.lengths > 0] >= 0).all()
    if not inside or (np.append(slots, len(out)) < np.append(0, ends)).any():
        raise ValueError("a span lies outside its buffer, or overlaps the one before it")
    try:
        values = cast(np.concatenate([spans.chunks[0][:0], *views]), out.dtype)
    except CastError as error:
        error.index = int(np.searchsorted(np.cumsum(spans.lengths), error.index, side="right"))
        raise
    places = ranges(slots, spans.lengths)
    if fill is not None:
        out[:] = fill
    out[places] = values
    if mask is not None:
        mask[:] = False
        mask[places] = True


def cast(values: Array, dtype: np.dtype[Any]) -> Array:
    """The values in another dtype. It is a `CastError` if that changes one by more than rounding."""
    if values.dtype == dtype:
        return values
    out = np.empty(values.shape, dtype)
    if dtype in _INFINITY_BITS and is_floating(values.dtype) and values.itemsize <= 8:
        # Torch's rounding is the one to match, and numpy's differs from it for float64.
        as_tensor(out).copy_(as_tensor(np.require(values, requirements=["C", "A", "W"])))
        bits = _INFINITY_BITS[dtype]
        if out.view(np.int16).max(initial=0) < bits and out.view(np.uint16).max(initial=0) < bits | 0x8000:
            return out
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            np.copyto(out, values, casting="unsafe")
    with np.errstate(invalid="ignore"):
        if is_floating(dtype) or dtype.kind == "c":
            wrong = np.isinf(out) & np.isfinite(values)
        else:
            wrong = out != (np.trunc(values) if is_floating(values.dtype) else values)
    if wrong.any():
        place = np.unravel_index(np.argmax(wrong), wrong.shape)
        raise CastError(int(place[0]) if place else 0, values[place], dtype)
    return out


def parse_integer_lines(text: Array, literals: list[bytes], comma: bytes, values: Indices, counts: Indices) -> bool:
    """See `_native.parse_integer_lines`."""
    field = rb"(%b(?:%b%b)*)" % (_INTEGER, re.escape(comma), _INTEGER)
    pattern = re.compile(field.join(map(re.escape, literals)))
    matches = [pattern.fullmatch(line) for line in text.tobytes().split(b"\n")]
    if len(matches) != len(counts) or not all(matches):
        return False
    fields = [each for match in matches if match for each in match.groups()]
    counts.flat[:] = [each.count(b",") + 1 for each in fields]
    values[: counts.sum()] = np.fromstring(b",".join(fields), np.int64, sep=",")
    return True


def copy_integer_lists(rows: list[Any], out: Indices) -> bool:
    """See `_native.copy_integer_lists`."""
    members = list(chain.from_iterable(rows))
    if not set(map(type, members)) <= {int}:
        return False
    try:
        out[:] = members
    except OverflowError:
        return False
    return True


def read_file(path: bytes, ranges: Sequence[tuple[int, int]], out: Array) -> tuple[int, int, int, int]:
    """See `_native.read_file`."""
    count = 0
    with open(path, "rb") as file:
        for start, stop in ranges:
            file.seek(start)
            count += file.readinto(out.data[count : count + stop - start])
        status = os.fstat(file.fileno())
    return count, status.st_size, *divmod(status.st_mtime_ns, 10**9)


def tar_headers(data: memoryview, position: int, stop: int) -> list[tuple[int, str, int, int]]:
    """See `_native.tar_headers`."""
    found, size = [], 0
    while size >= 0 and position < min(stop, len(data) - 511):
        header = data[position : position + 512].tobytes()
        name, digits = header[:100].partition(b"\0")[0], header[124:136].partition(b"\0")[0].strip()
        if header[345] and not header[262] and header[257] == ord("u"):  # GNU tar keeps other things there.
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        if header[124] == 0x80:
            size = min(int.from_bytes(header[125:136], "big"), 1 << 62)
        else:
            size = int(digits, 8) if digits and not digits.strip(b"01234567") else NO_SIZE
        claimed = int(re.sub(rb"[^0-7]", b"", header[148:156]) or b"0", 8)
        if size >= 0 and claimed != sum(header) - sum(header[148:156]) + 8 * ord(" "):
            size = WRONG_CHECKSUM
        found.append((header[156], name.decode(errors="surrogateescape"), position + 512, size))
        position += (size + 1023) & -512
    return found


def group_tar_members(members: list[Any]) -> tuple[list[str], list[int], list[int], dict[str, list[int]]]:
    """See `_native.group_tar_members`."""
    keys, starts, shapes, fields = list[str](), [], [], dict[str, list[int]]()
    for _, name, start, size in members:
        dot = name.find(".", base := name.rfind("/") + 1)
        if dot > base and not (name.startswith("__") and name.partition("/")[0].endswith("__")):
            if keys[-1:] != [name[:dot]]:
                keys.append(name[:dot])
                starts.append(start)
                shapes.append(0)
            fields.setdefault(field := name[dot + 1 :].lower(), []).extend((len(keys) - 1, start, size))
            shapes[-1] += hash(field) & 0xFFFFFFFF
    return keys, starts, shapes, fields


def find_spans(offsets: Array, most: int, starts: Indices, lengths: Indices) -> bool:
    """See `_native.find_spans`."""
    bounds = offsets.astype(np.int64)
    starts[:], lengths[:] = bounds[:-1] - bounds[0], np.diff(bounds)
    return bool(bounds.min() >= 0 and bounds.max() <= most and (lengths >= 0).all())


def find_hashes(numbers: Array, salt: int, limit: int, below: bool, out: Array) -> int:
    hashes = numbers.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(salt)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        hashes = (hashes ^ hashes >> np.uint64(shift)) * np.uint64(factor)
    places = np.flatnonzero((hashes < np.uint64(limit)) == below)
    out[: len(places)] = places
    return len(places)


def fit_whole(lengths: Indices, length: int, lines: int, spare: int, order: Indices, slots: Indices) -> None:
    sizes: list[int] = lengths.tolist()
    queues: dict[int, list[int]] = {}
    for sample in reversed(range(len(sizes))):
        queues.setdefault(sizes[sample], []).append(sample)
    available, placed = sorted(queues), dict[int, int]()
    area, front, end, left = length * lines, 0, 0, 0
    while available:
        left, end, room = left if end % area else spare, end + length, length
        while available and room >= available[0]:
            while front in placed:
                front += 1
            size = sizes[front] if sizes[front] <= room else available[bisect_right(available, room) - 1]
            if size < room and (left := left - 1) < 0:
                end += -end % area
                break
            placed[queues[size].pop()] = end - room
            if not queues[size]:
                del available[bisect_right(available, size) - 1]
            room -= size
    order[:], slots[:] = list(placed), list(placed.values())


def describe_segments(
    slots: Indices,
    lengths: Indices,
    counts: Indices,
    shape: tuple[int, int],
    align: int,
    positions: Indices,
    ids: Indices | None,
    totals: Array,
    longest: Indices,
) -> int:
    area, total = shape[0] * shape[1], shape[0] * shape[1] * len(counts)
    slots = slots + np.arange(0, total, area).repeat(counts)
    borders = np.unique(np.concatenate([slots, slots - (-lengths // align) * align, np.arange(0, total + 1, shape[1])]))
    sizes, bounds = np.diff(borders), np.searchsorted(borders, np.arange(0, total + 1, area))
    positions[:], counts[:], longest[:] = (
        ranges(0 * sizes, sizes),
        np.diff(bounds) + 1,
        np.maximum.reduceat(sizes, bounds[:-1]),
    )
    totals[: counts.sum()] = borders[ranges(bounds[:-1], counts)] - borders[bounds[:-1]].repeat(counts)
    if ids is not None:
        lines, ids[:] = slots // shape[1], 0
        ids[ranges(slots, lengths)] = (np.arange(len(slots)) - np.searchsorted(lines, lines) + 1).repeat(lengths)
    return int(counts.sum())


def copy_members(data: Array, starts: Indices, sizes: Indices) -> list[bytes]:
    return [data[start : start + size].tobytes() for start, size in zip(starts.tolist(), sizes.tolist(), strict=True)]
