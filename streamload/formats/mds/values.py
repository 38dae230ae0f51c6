"""Decodes the samples of an MDS shard, a column at a time."""

import decimal
import struct
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from streamload.data.columns import MISSING, Array, Column, Fixed, Indices, Objects, Ragged
from streamload.formats import json_values
from streamload.formats.damage import NOT_DECODABLE, BadSamples, too_large
from streamload.formats.npy_arrays import native
from streamload.formats.reader import ReadOptions, Rows
from streamload.formats.tar.fields import unpickle
from streamload.storage.file import Bytes

_DTYPES = {
    bits + code: np.dtype(f"<{kind}{bits // 8}")
    for bits in (8, 16, 32, 64)
    for code, kind in enumerate("uif")
    if (bits, kind) != (8, "f")
}
_NUMBERS = {dtype.name: dtype for dtype in _DTYPES.values()} | {"int": np.dtype("<i8")}
_FAILURES: tuple[type[Exception], ...] = (*NOT_DECODABLE, struct.error)
_PIXELS = {"I": "<i4", "F": "<f4", "I;16": "<u2"}


@dataclass(frozen=True, slots=True)
class Schema:
    """The name, encoding and size in bytes of each column. The size is None where it varies."""

    names: list[str]
    encodings: list[str]
    sizes: list[int | None]


def decode(
    name: str, schema: Schema, chosen: list[str], data: Bytes, offsets: Indices, first: int, options: ReadOptions
) -> Rows:
    """Decodes the chosen columns of the samples that lie between `offsets` in `data`.

    A sample is stored as the sizes of its variable columns, followed by the values of all columns.
    """
    view, variable = memoryview(data), [index for index, size in enumerate(schema.sizes) if size is None]
    letters, lengths = np.frombuffer(view, np.uint8), np.diff(offsets)
    if lengths.min() < 4 * len(variable):
        raise ValueError(f"sample {first + lengths.argmin()} is too short")
    sizes = np.tile(np.array([size or 0 for size in schema.sizes], np.int64), (len(lengths), 1))
    sizes[:, variable] = letters[offsets[:-1, None] + np.arange(4 * len(variable))].view("<u4")
    stops = offsets[:-1, None] + 4 * len(variable) + sizes.cumsum(axis=1)
    if (wrong := stops[:, -1] != offsets[1:]).any():
        raise ValueError(f"the columns of sample {first + wrong.argmax()} do not add up to its size")
    bad = BadSamples(name, options)
    for row in np.flatnonzero(lengths > int(options.limits.sample)).tolist():
        bad.report(row, f"sample {first + row}", too_large(options.limits))
    columns = {}
    for field in chosen:
        index = schema.names.index(field)
        encoding, starts = schema.encodings[index], stops[:, index] - sizes[:, index]
        column: Column | None = _numeric(encoding, view, starts, stops[:, index])
        if column is None:
            column, decoder = Objects([]), _decoder(encoding, options)
            for row, (start, stop) in enumerate(zip(starts.tolist(), stops[:, index].tolist(), strict=True)):
                try:
                    column.values.append(decoder(view[start:stop]))
                except _FAILURES as error:
                    bad.report(row, f"field {field!r} of sample {first + row}", error)
                    column.values.append(MISSING)
        columns[field] = column
    return bad.without(columns, np.arange(first, first + len(lengths)))


def _joined(view: memoryview, starts: Indices, stops: Indices, dtype: np.dtype[Any]) -> Array:
    parts = [view[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
    return native(np.frombuffer(b"".join(parts), dtype))


def _array_options(encoding: str) -> tuple[np.dtype[Any] | None, tuple[int, ...] | None]:
    """The dtype and the shape that an encoding such as "ndarray:int32:2,3" fixes, if it does."""
    _, dtype, shape = [*encoding.split(":"), "", ""][:3]
    return _NUMBERS[dtype] if dtype else None, tuple(map(int, shape.split(","))) if shape else None


def _numeric(encoding: str, view: memoryview, starts: Indices, stops: Indices) -> Fixed | Ragged | None:
    """All values as one column, or None unless they are numbers, or sound arrays that differ in length alone."""
    letters = np.frombuffer(view, np.uint8)
    if encoding in _NUMBERS:
        if (stops - starts != (dtype := _NUMBERS[encoding]).itemsize).any():
            raise ValueError(f"a value is not the size of {encoding}")
        return Fixed(native(letters[starts[:, None] + np.arange(dtype.itemsize)].view(dtype)[:, 0]))
    if encoding.partition(":")[0] != "ndarray":
        return None
    given, shape = _array_options(encoding)
    if given is not None and shape is not None:
        return Fixed(_joined(view, starts, stops, given).reshape(len(starts), *shape))
    if (stops - starts).min() < 3:
        return None
    if given is None:
        if (letters[starts] != (code := int(letters[starts[0]]))).any() or code not in _DTYPES:
            return None
        given, starts = _DTYPES[code], starts + 1
    axes, widths = letters[starts] >> 2, 1 << (letters[starts] & 3).astype(np.int64)
    values = starts + 1 + axes * widths
    if (axes != axes[0]).any() or not axes[0] or (values > stops).any() or widths.max() > 4:
        return None
    places = np.arange(widths.max())
    dims = (starts + 1)[:, None, None] + np.arange(axes[0])[:, None] * widths[:, None, None] + places
    shapes = (letters.take(dims, mode="clip") * (places < widths[:, None, None])) @ 256**places
    if (shapes[:, 1:] != shapes[0, 1:]).any() or (shapes.prod(axis=1) * given.itemsize != stops - values).any():
        return None
    elements = _joined(view, values, stops, given).reshape(shapes[:, 0].sum(), *shapes[0, 1:])
    return Ragged.from_offsets(elements, np.append(0, shapes[:, 0].cumsum()))


def _decoder(encoding: str, options: ReadOptions) -> Callable[[memoryview], Any]:
    """The function that decodes one value. Image files, unknown encodings and forbidden pickles stay bytes."""
    if encoding.partition(":")[0] == "ndarray":
        return lambda data: _array(data, _array_options(encoding)[0])
    decoders: dict[str, Callable[[memoryview], Any]] = {
        "str": lambda data: str(data, "utf-8"),
        "json": lambda data: json_values.parse(data, options.limits),
        "str_int": lambda data: int(bytes(data)),
        "str_float": lambda data: float(bytes(data)),
        "str_decimal": lambda data: decimal.Decimal(str(data, "utf-8")),
        "pil": _pixels,
        "list[pil]": lambda data: list(map(_pixels, _items(data[4:]))),
        **dict.fromkeys(["list[jpeg]", "list[png]"], lambda data: list(map(bytes, _items(data[4:])))),
        **dict.fromkeys(["jpeg_array", "jpegarray"], lambda data: list(map(bytes, _items(data)))),
        "pkl": unpickle if options.allow_pickle else bytes,
    }
    return decoders.get(encoding, bytes)


def _array(data: memoryview, dtype: np.dtype[Any] | None) -> Array:
    if dtype is None:
        dtype, data = _DTYPES[data[0]], data[1:]
    axes, width = data[0] >> 2, 1 << (data[0] & 3)
    shape = np.frombuffer(data, f"<u{width}", axes, 1).tolist()
    return native(np.frombuffer(data[1 + axes * width :], dtype).reshape(shape).copy())


def _items(data: memoryview) -> list[memoryview]:
    """Splits a list that is stored as a count, the items' sizes and the items."""
    (count,) = struct.unpack_from("<I", data)
    bounds = list(accumulate(np.frombuffer(data, "<u4", count, 4).tolist(), initial=4 + 4 * count))
    if bounds[-1] != len(data):
        raise ValueError("its items do not add up to its size")
    return [data[start:stop] for start, stop in pairwise(bounds)]


def _pixels(data: memoryview) -> Array:
    """What `numpy.asarray` gives for the image."""
    width, height, size = struct.unpack_from("<3I", data)
    mode = str(data[12 : 12 + size], "ascii")
    pixels = np.frombuffer(data[12 + size :], _PIXELS.get(mode, "u1"))
    if mode == "1":
        return np.unpackbits(pixels.reshape(height, -(-width // 8)), axis=1, count=width).astype(bool)
    pixels = pixels.reshape(height, width, -1)
    return native((pixels[..., 0] if pixels.shape[2] == 1 else pixels).copy())
