"""Decodes a tar member by its suffix."""

import gzip
import io
import pickle
import zipfile
import zlib
from typing import Any

import msgpack
import numpy as np
import torch

from streamload.data.columns import Array
from streamload.formats import json_values
from streamload.formats.damage import NOT_DECODABLE, check_nesting, too_deep, too_large
from streamload.formats.npy_arrays import parse_array, parse_header
from streamload.formats.reader import Limits, ReadOptions
from streamload.storage.file import Bytes

TEXT = ("txt", "text", "transcript")
INTEGER = ("cls", "cls2", "class", "count", "index", "inx", "id")
JSON = ("json", "jsn")
MSGPACK = ("mp", "msg", "msgpack")
PICKLE = ("pkl", "pickle", "pyd")
TORCH = ("pth", "pt")
DECODED = (*TEXT, *INTEGER, *JSON, *MSGPACK, "npy", "npz", "gz")
FAILURES: tuple[type[Exception], ...] = (
    *NOT_DECODABLE,
    zlib.error,
    zipfile.BadZipFile,
    msgpack.UnpackException,
    NotImplementedError,
    RuntimeError,
)


def suffix_of(field: str) -> str:
    return field.rpartition(".")[2]


def decode(field: str, data: Bytes, options: ReadOptions) -> Any:
    """A member's value. It stays bytes for an unknown suffix, and for a pickle that the user did not allow."""
    suffix, limits = suffix_of(field), options.limits
    if suffix in TEXT:
        return str(data, "utf-8-sig")
    if suffix in INTEGER:
        return int(bytes(data))
    if suffix in JSON:
        return json_values.parse(data, limits)
    if suffix == "npy":
        return _array(data, options)
    if suffix == "npz":
        return _arrays(data, options)
    if suffix in MSGPACK:
        return _unpack(data, limits)
    if suffix == "gz":
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as packed:
            return decode(field[:-3], _read_within(packed, limits), options)
    if options.allow_pickle and suffix in PICKLE + TORCH:
        return unpickle(data, suffix in TORCH)
    return bytes(data)


def unpickle(data: Bytes, from_torch: bool = False) -> Any:
    try:
        return (
            torch.load(io.BytesIO(data), map_location="cpu", weights_only=False) if from_torch else pickle.loads(data)
        )
    except Exception as error:  # a pickle runs any code
        raise ValueError(f"its pickle does not load: {error!r}") from error


def _read_within(packed: io.BufferedIOBase, limits: Limits) -> bytes:
    """Reads a stream to its end, and raises once it passes the limit on a sample's size."""
    parts, size = [], 0
    while part := packed.read(1 << 18):
        parts.append(part)
        if (size := size + len(part)) > int(limits.sample):
            raise too_large(limits)
    return b"".join(parts)


def _array(data: Bytes, options: ReadOptions) -> Array:
    if options.allow_pickle and (header := parse_header(data)).dtype.hasobject:
        return np.asarray(unpickle(data[header.size :]))
    return parse_array(data).copy()


def _arrays(data: Bytes, options: ReadOptions) -> dict[str, Array]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > int(options.limits.sample):
            raise too_large(options.limits)
        arrays = {}
        for member in archive.infolist():
            with archive.open(member) as packed:
                arrays[member.filename.removesuffix(".npy")] = _array(packed.read(member.file_size), options)
        return arrays


def _unpack(data: Bytes, limits: Limits) -> Any:
    try:
        value = msgpack.unpackb(data, strict_map_key=False)
    except msgpack.StackError:
        raise too_deep(limits) from None
    check_nesting(value, limits)
    return value
