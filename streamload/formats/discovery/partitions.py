"""Hive partitions: the fields that folders such as `label=0/` give to the rows below them."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, TypeAlias
from urllib.parse import unquote

Partition: TypeAlias = tuple[tuple[str, Any], ...]

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?[0-9]{1,32}")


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
    written = {text for text in values if text is not None}
    numbers = {text: int(text) for text in written if _INTEGER.fullmatch(text) and -(2**31) <= int(text) < 2**31}
    # `month=01` is a number, but `code=007` beside `code=7` is another code.
    if len(set(numbers.values())) < len(written):
        return values
    return [None if text is None else numbers[text] for text in values]
