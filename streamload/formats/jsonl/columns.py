"""Parses regular JSON lines straight into columns with pyarrow, and declines whatever it could get wrong."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from streamload.data.columns import Array, Column, Indices, Objects
from streamload.formats import json_values
from streamload.formats.arrow.buffers import numbers
from streamload.formats.arrow.columns import MEMORY, numeric_column, python_values
from streamload.formats.reader import ReadOptions

_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_PROBES = 16
_DEEPEST = 4
_LARGEST = 1 << 30


def parse_regular(text: Array, starts: Indices, stops: Indices, options: ReadOptions) -> dict[str, Column] | None:
    """The columns, if each line is one object with the same fields, of the same types, and without nulls."""
    closers = stops - 1 - (text[stops - 1] == ord("\r"))
    # Braces at both ends keep an object from spanning lines, so equal counts mean one object a line.
    if len(text) > _LARGEST or (text[starts] != ord("{")).any() or (text[closers] != ord("}")).any():
        return None
    step = max(1, len(starts) // _PROBES)
    try:
        probes = [
            json_values.loads(text[start:stop].data) for start, stop in zip(starts[::step], stops[::step], strict=True)
        ]
        if (schema := _schema(probes, options)) is None:
            return None
        table = pyarrow.json.read_json(
            pa.BufferReader(pa.py_buffer(text)),
            read_options=pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
            parse_options=pyarrow.json.ParseOptions(
                explicit_schema=schema, unexpected_field_behavior="error" if options.columns is None else "ignore"
            ),
            memory_pool=MEMORY,
        )
        table.validate(full=True)
    except (ValueError, pa.ArrowException):
        return None
    if table.num_rows != len(starts):
        return None
    columns = {}
    for name, chunks in zip(table.column_names, table.columns, strict=True):
        if chunks.num_chunks != 1 or (column := _column(chunks.chunk(0))) is None:
            return None
        columns[name] = column
    return columns


def _schema(probes: Sequence[dict[str, Any]], options: ReadOptions) -> Any:
    """The Arrow schema that a few parsed lines share, or None if they have no simple one."""
    fields = {}
    for name in probes[0] if options.columns is None else options.columns:
        kind = _type([probe.get(name) for probe in probes], min(_DEEPEST, options.limits.nesting - 1))
        if kind is None:
            return None
        fields[name] = kind
    return pa.schema(fields) if fields else None


def _type(values: list[Any], depth: int) -> Any:
    kinds = set(map(type, values))
    if kinds == {list} and depth:
        member = _type([member for value in values for member in value[:4]], depth - 1)
        return None if member is None else pa.list_(member)
    return _SCALARS.get(kinds.pop()) if len(kinds) == 1 else None


def _column(array: Any) -> Column | None:
    """The array as a column, or None where pyarrow's values might differ from Python's."""
    leaves = array
    while not leaves.null_count and pa.types.is_list(leaves.type):
        leaves = leaves.values
    if leaves.null_count:  # a null and a missing key look alike
        return None
    if pa.types.is_floating(leaves.type):
        values = numbers(leaves)
        # A whole number may have been written as an integer, and pyarrow has more spellings of NaN than Python.
        if not (np.isfinite(values).all() and (np.floor(values) != values).all()):
            return None
    column = numeric_column(array)
    return Objects(python_values(array)) if column is None else replace(column, plain=True)
