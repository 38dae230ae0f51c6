"""The `.npy` encoding of one array, and of many small ones at once."""

import ast
import math
import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from streamload.data.columns import BFLOAT16, Array, Fixed, Indices, Ragged, is_numeric
from streamload.kernels import recycler
from streamload.kernels.spans import copy_spans
from streamload.storage.file import Bytes

MAGIC = b"\x93NUMPY"
_USUAL_HEADER = 128
_WORTH_A_VIEW = 1 << 19
"""Smaller arrays are copied into one, so that casting and padding need no call for each."""
_LONGEST_HEADER = 10_000
_SIMPLE = re.compile(rb"\{'descr': '([<>|=]\w+)', 'fortran_order': (False|True), 'shape': \(([\d, ]*)\), \} *\n")


@dataclass(frozen=True, slots=True)
class Header:
    """What a `.npy` header tells about its array. `size` is the header's own length in bytes."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool
    size: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def header_size(data: Bytes) -> int:
    """The length of a `.npy` header, from its first twelve bytes."""
    if data[:6] != MAGIC or len(data) < 12 or data[6] not in (1, 2, 3):
        raise ValueError("it does not start as a .npy array does")
    start = 10 if data[6] == 1 else 12
    if (size := start + int.from_bytes(data[8:start], "little")) > _LONGEST_HEADER:
        raise ValueError("its .npy header is too long")
    return size


def parse_header(data: Bytes) -> Header:
    if len(data) < (size := header_size(data)):
        raise ValueError("it ends inside its .npy header")
    return _parse_header(bytes(data[:size]))


@lru_cache(maxsize=256)
def _parse_header(header: bytes) -> Header:
    descr: Any
    text = header[10 if header[6] == 1 else 12 :]
    try:
        if simple := _SIMPLE.fullmatch(text):
            descr, fortran = simple[1].decode(), simple[2] == b"True"
            shape = tuple(map(int, simple[3].replace(b",", b" ").split()))
        elif b"\\" not in text and not re.search(rb"\d[a-z]\w*\s*[,)]", text):  # these would make Python warn
            fields = ast.literal_eval(text.decode())
            descr, fortran, shape = fields["descr"], bool(fields["fortran_order"]), tuple(fields["shape"])
        else:
            raise ValueError
        # numpy saves bfloat16 as two opaque bytes that have a byte order, which no other type does.
        dtype = BFLOAT16 if descr == "<V2" else np.lib.format.descr_to_dtype(descr)
        if not all(type(length) is int and length >= 0 for length in shape):
            raise ValueError
    except (ValueError, TypeError, LookupError, SyntaxError, RecursionError, MemoryError, Warning):
        raise ValueError("its .npy header cannot be read") from None
    return Header(dtype, shape, fortran, len(header))


@lru_cache(maxsize=4096)
def _usual_layout(start: bytes) -> tuple[tuple[Any, ...], int, int]:
    """From an array's first bytes: all of its header but its length, that length, and its size with the header."""
    header = parse_header(start)
    layout = header.dtype, header.shape[1:] if header.shape else None, header.fortran, header.size
    return layout, header.shape[0] if header.shape else 1, header.size + header.nbytes


def native(array: Array) -> Array:
    """The array in C order, aligned and in this machine's byte order. It is copied only if it must be."""
    return np.require(array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="), ["C", "A"])


def parse_array(data: Bytes) -> Array:
    """Decodes one `.npy` array, as a view of `data` where possible."""
    header = parse_header(data)
    if header.dtype.hasobject:
        raise ValueError("it is an array of pickled objects; read with allow_pickle=True if you trust it")
    if len(data) != header.size + header.nbytes:
        raise ValueError(f"it has {len(data) - header.size} bytes of values, and its header says {header.nbytes}")
    return native(np.ndarray(header.shape, header.dtype, data, header.size, order="F" if header.fortran else "C"))


def parse_arrays(data: Array, starts: Indices, sizes: Indices) -> Fixed | Ragged | None:
    """Arrays that start at multiples of 16 in `data`. None unless they are numbers alike in all but their length."""
    if min(stored := sizes.tolist()) < _USUAL_HEADER:
        return None
    heads = np.ndarray(len(data) - _USUAL_HEADER + 1, f"V{_USUAL_HEADER}", data, strides=(1,))[starts].tolist()
    try:
        layouts, counts, claimed = zip(*map(_usual_layout, heads), strict=True)
    except ValueError:
        return None
    dtype, inner, fortran, header = layouts[0]
    if layouts.count(layouts[0]) < len(layouts) or list(claimed) != stored:
        return None
    width, item = math.prod(inner or ()), dtype.itemsize
    if fortran or header % 16 or not (is_numeric(dtype) and dtype.isnative and 0 < width <= len(data)):
        return None
    numbers, places = np.frombuffer(data, dtype, len(data) // item), (starts + header) // item
    if inner is None:
        return Fixed(numbers[places])
    lengths, firsts = np.array([counts, (0, *accumulate(counts[:-1]))])
    if (total := sum(stored)) < _WORTH_A_VIEW * len(stored):
        values = recycler.empty((sum(counts), *inner), dtype)
        copy_spans(Ragged.from_spans(numbers, places, lengths * width), firsts * width, values.reshape(-1))
        return Ragged.from_spans(values, firsts, lengths)
    spans = zip(places.tolist(), counts, strict=True)
    arrays = [numbers[place : place + length * width].reshape(length, *inner) for place, length in spans]
    # A view keeps all of `data` alive, which is only fair where the arrays are most of it.
    return Ragged.from_arrays(arrays if 4 * total > 3 * len(data) else [array.copy() for array in arrays])
