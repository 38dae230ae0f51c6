"""Packs a sample as the members of a WebDataset tar."""

import gzip
import io
import tarfile
import zipfile
from collections.abc import Iterator
from typing import Any

import msgpack
import numpy as np

from streamload.formats.tar import fields as tar_fields
from streamload.formats.tar.headers import BLOCK
from streamload.formats.written.field_types import FieldType, frozen
from streamload.formats.written.json_arrays import to_json


def check_key(key: object) -> str:
    if not isinstance(key, str) or not (base := key.rpartition("/")[2]) or "." in base or "\0" in key:
        raise ValueError(f"a tar's key is a name without a dot, not {key!r}")
    if (folder := key.partition("/")[0]) != key and folder.startswith("__") and folder.endswith("__"):
        raise ValueError(f"readers pass over what lies in {folder!r}")
    return key


def pack(key: str, field: str, value: Any) -> Iterator[tuple[str, bytes]]:
    """Members with their headers, each with its field's name in the tar, which has a suffix for its type."""
    if not field or "/" in field or "\0" in field:
        raise ValueError("a tar's field needs a name, without a slash")
    value, kind, _ = frozen(value)
    if kind.kind != "array" and kind.contains("array") and not _is_npz(kind):
        for name, member in value.items() if isinstance(value, dict) else enumerate(value):
            if member is not None:
                yield from pack(key, f"{field}.{name}", member)
        return
    field, data = _encoded(field, value, kind)
    header = tarfile.TarInfo(f"{key}.{field}")
    header.size = len(data)
    yield field.lower(), b"".join([header.tobuf(tarfile.PAX_FORMAT), data, bytes(-len(data) % BLOCK)])


def _is_npz(kind: FieldType) -> bool:
    return kind.kind == "dict" and all(member.kind == "array" for _, member in kind.members)


def _encoded(field: str, value: Any, kind: FieldType) -> tuple[str, bytes]:
    """A value's bytes, with the field's name under a suffix that makes readers decode them to that value."""
    suffix = tar_fields.suffix_of(field.lower())
    if suffix == "gz" and "." in field:
        inner, data = _encoded(field[:-3], value, kind)
        return inner + ".gz", gzip.compress(data, mtime=0)

    def named(*suffixes: str) -> str:
        return field if suffix in suffixes else f"{field}.{suffixes[0]}"

    if kind.kind == "bytes":
        # Under a suffix that readers decode, the bytes would come back as something else, or fail.
        return (f"{field}.bin" if suffix in tar_fields.DECODED else field), value
    if kind.kind == "array":
        np.save(buffer := io.BytesIO(), value)
        return named("npy"), buffer.getvalue()
    if _is_npz(kind):
        return named("npz"), _zipped(value)
    if kind.contains("bytes") or suffix in tar_fields.MSGPACK:
        return named(*tar_fields.MSGPACK), msgpack.packb(value, default=str)
    if kind.kind == "str" and suffix not in tar_fields.JSON and not value.startswith("\ufeff"):
        return named(*tar_fields.TEXT), value.encode()
    if kind.kind in ("int", "long") and suffix in tar_fields.INTEGER:
        return field, b"%d" % value
    return named(*tar_fields.JSON), to_json(value)


def _zipped(arrays: dict[str, Any]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array)
    return buffer.getvalue()
