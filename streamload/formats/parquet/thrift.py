"""Reads chosen fields of Thrift's compact encoding, in which Parquet keeps its footer and page headers."""

from typing import Any, TypeAlias

Wanted: TypeAlias = dict[int, "Wanted"]
"""The fields to keep of a struct, by their numbers in parquet.thrift."""

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_NOTHING: Wanted = {}


def varint(data: bytes, at: int) -> tuple[int, int]:
    """The unsigned integer that starts at `at`, and the offset after it."""
    number = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        number, at = number | (byte & 0x7F) << shift, at + 1
        if byte < 0x80:
            return number, at
    raise ValueError("a number in its metadata is too long")


def struct(data: bytes, at: int, wanted: Wanted) -> tuple[dict[int, Any], int]:
    """The wanted fields of the struct that starts at `at`, by their numbers, and the offset after it."""
    fields: dict[int, Any] = {}
    number = 0
    while head := data[at]:
        if head >> 4:
            number, at = number + (head >> 4), at + 1
        else:
            number, at = _value(data, at + 1, _I16, _NOTHING)
        if _I16 <= (kind := head & 15) <= _I64:  # Most fields are small integers, which are not worth a call.
            value, at = (data[at], at + 1) if data[at] < 0x80 else varint(data, at)
            value = value >> 1 ^ -(value & 1)
        elif kind > _FALSE:
            value, at = _value(data, at, kind, wanted.get(number, _NOTHING))
        else:  # a flag's value is in its type
            value = kind == _TRUE
        if number in wanted:
            fields[number] = value
    return fields, at + 1


def _value(data: bytes, at: int, kind: int, wanted: Wanted) -> tuple[Any, int]:
    if _I16 <= kind <= _I64:
        number, at = (data[at], at + 1) if data[at] < 0x80 else varint(data, at)
        return number >> 1 ^ -(number & 1), at
    if kind == _STRUCT:
        return struct(data, at, wanted)
    if kind == _BINARY:
        size, at = varint(data, at)
        return None, at + size
    if kind in (_LIST, _SET):
        member = data[at] & 15
        count, at = varint(data, at + 1) if data[at] >> 4 == 15 else (data[at] >> 4, at + 1)
        if count > len(data) - at:
            raise ValueError("a list in its metadata is too long")
        members = []
        for _ in range(count):
            value, at = _value(data, at, member, wanted)
            members.append(value)
        return members, at
    if _TRUE <= kind <= _BYTE or kind == _DOUBLE:
        return None, at + (8 if kind == _DOUBLE else 1)
    raise ValueError("its metadata holds a type that Parquet does not use")
