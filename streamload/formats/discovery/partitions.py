"""Hive partitions: the fields that folders such as `label=0/` give to the rows below them."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, TypeAlias
from urllib.parse import unquote

import pyarrow as pa

Partition: TypeAlias = tuple[tuple[str, Any], ...]

_NULL = "__HIVE_DEFAULT_PARTITION__"


def is_partition(folder: str) -> bool:
    return folder.find("=") > 0


def innermost(folders: Sequence[str]) -> tuple[str, ...]:
    """The run of partition folders at the end of a path."""
    return tuple(takewhile(is_partition, reversed(folders)))[::-1]


def typed(paths: Sequence[tuple[str, ...]]) -> list[Partition]:
    """Each shard's partition, from its folders. As in pyarrow, all get every field, and each field has one type."""
    written = {
        path: {
            unquote(key): unquote(value)
            for key, _, value in (each.partition("=") for each in path if is_partition(each))
        }
        for path in dict.fromkeys(paths)
    }
    keys = dict.fromkeys(key for fields in written.values() for key in fields)
    columns = {key: _column([fields.get(key, _NULL) for fields in written.values()]) for key in keys}
    partitions = {path: tuple((key, columns[key][row]) for key in keys) for row, path in enumerate(written)}
    return [partitions[path] for path in paths]


def _column(texts: list[str]) -> list[Any]:
    values = [None if text == _NULL else text for text in texts]
    try:
        return list(pa.array(values, pa.string()).cast(pa.int32()).to_pylist())
    except pa.ArrowInvalid:
        return values
