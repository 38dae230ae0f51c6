"""Where a Parquet file's row groups and columns lie, from the Thrift of its footer.

pyarrow shows the same, but ends the process where a column's entry is damaged.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

from streamload.storage.file import Range

_Wanted: TypeAlias = dict[int, "_Wanted"]
"""The fields to keep of a struct, by their numbers in parquet.thrift."""

_COLUMN: _Wanted = {1: {}, 5: {}, 6: {}, 7: {}, 9: {}, 11: {}, 16: {1: {}}}
_FILE: _Wanted = {4: {1: {3: _COLUMN}, 3: {}}}
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_NOTHING: _Wanted = {}


@dataclass(frozen=True, slots=True)
class ColumnChunk:
    range: Range
    physical_type: int
    values: int
    uncompressed: int
    """Still in its encoding, such as a dictionary's."""
    text_bytes: int
    """The size of its strings once decoded, or 0 where the writer did not say."""


@dataclass(frozen=True, slots=True)
class RowGroup:
    rows: int
    columns: list[ColumnChunk]


def row_groups(footer: bytes) -> list[RowGroup]:
    stored, _ = _struct(footer, 0, _FILE)
    return [RowGroup(group[3], [_column(column[3]) for column in group[1]]) for group in stored[4]]


def _column(stored: dict[int, Any]) -> ColumnChunk:
    # Some writers give 0 for a page that does not exist.
    start = min(filter(None, (stored[9], stored.get(11))), default=0)
    return ColumnChunk((start, start + stored[7]), stored[1], stored[5], stored[6], stored.get(16, {}).get(1, 0))


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        number, at = number | (byte & 0x7F) << shift, at + 1
        if byte < 0x80:
            return number, at
    raise ValueError("a number in its footer is too long")


def _struct(data: bytes, at: int, wanted: _Wanted) -> tuple[dict[int, Any], int]:
    fields, number = {}, 0
    while head := data[at]:
        if head >> 4:
            number, at = number + (head >> 4), at + 1
        else:
            number, at = _value(data, at + 1, _I16, _NOTHING)
        if (kind := head & 15) > _FALSE:  # a flag's value is in its type
            value, at = _value(data, at, kind, wanted.get(number, _NOTHING))
            if number in wanted:
                fields[number] = value
    return fields, at + 1


def _value(data: bytes, at: int, kind: int, wanted: _Wanted) -> tuple[Any, int]:
    if _I16 <= kind <= _I64:
        number, at = (data[at], at + 1) if data[at] < 0x80 else _varint(data, at)
        return number >> 1 ^ -(number & 1), at
    if kind == _STRUCT:
        return _struct(data, at, wanted)
    if kind == _BINARY:
        size, at = _varint(data, at)
        return None, at + size
    if kind in (_LIST, _SET):
        member = data[at] & 15
        count, at = _varint(data, at + 1) if data[at] >> 4 == 15 else (data[at] >> 4, at + 1)
        if count > len(data) - at:
            raise ValueError("a list in its footer is too long")
        members = []
        for _ in range(count):
            value, at = _value(data, at, member, wanted)
            members.append(value)
        return members, at
    if _TRUE <= kind <= _BYTE or kind == _DOUBLE:
        return None, at + (8 if kind == _DOUBLE else 1)
    raise ValueError("its footer holds a type that Parquet does not use")
