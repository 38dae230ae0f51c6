"""INT96 times, which Hive and Impala write. They have nanoseconds in any year, and no type of Arrow's has both.

pyarrow wraps those before 1677 or after 2262 around without a word, so they are taken from a second reading.
"""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa

from streamload.data.columns import Objects
from streamload.formats.arrow.buffers import numbers
from streamload.formats.reader import Rows

_LAST = 2**63 // 1000
"""The microseconds from 1970 at which 64 bits of nanoseconds end."""


def doubtful_leaves(metadata: Any, columns: Mapping[int, str], pyarrow_options: Mapping[str, Any]) -> list[int]:
    """The leaves of the columns in which INT96 is read as nanoseconds. `columns` names each leaf's column."""
    if pyarrow_options["coerce_int96_timestamp_unit"]:
        return []
    names = {name for leaf, name in columns.items() if metadata.schema.column(leaf).physical_type == "INT96"}
    return [leaf for leaf, name in columns.items() if name in names]


def with_true_times(
    decode: Callable[[int], Rows], coarse: Any, convert: Callable[[Any, int], Rows], first: int
) -> Rows:
    """Decodes rows, and takes the times that have wrapped around from `coarse`, a record batch in microseconds."""
    rows = decode(first)
    if wrapped := [place for place, array in enumerate(coarse.columns) if _may_wrap(array)]:
        for name, column in convert(coarse.select(wrapped), first).columns.items():
            rows.columns[name] = Objects(_merged(rows.columns[name].tolist(), column.tolist()))
    return rows


def _may_wrap(array: Any) -> bool:
    if pa.types.is_timestamp(array.type):
        return bool((np.abs(numbers(array.view(pa.int64()))) >= _LAST).any())
    if pa.types.is_struct(array.type):
        return any(map(_may_wrap, array.flatten()))
    return pa.types.is_nested(array.type) and _may_wrap(array.values)


def _merged(fine: Any, coarse: Any) -> Any:
    if isinstance(coarse, dict):
        return {name: _merged(fine[name], member) for name, member in coarse.items()}
    if isinstance(coarse, list | tuple):
        return type(coarse)(map(_merged, fine, coarse))
    is_time = isinstance(coarse, np.datetime64) or (isinstance(coarse, datetime) and not coarse.tzinfo)
    return coarse if is_time and abs(np.datetime64(coarse, "us").astype(np.int64)) >= _LAST else fine
