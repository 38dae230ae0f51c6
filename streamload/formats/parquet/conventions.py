"""What some writers mean by a Parquet file, beyond the columns that pyarrow decodes from it."""

import json
import struct
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from streamload.data.columns import Fixed, Objects
from streamload.formats.reader import ReadOptions, Rows

_INTERVAL = struct.Struct("<III")


def pyarrow_options(metadata: Any, options: ReadOptions) -> dict[str, Any]:
    """The options under which pyarrow gives this file's values their types."""
    # Spark's INT96 times are in microseconds, and reach past the years 1677 to 2262 that nanoseconds can hold.
    from_spark = b"org.apache.spark.sql.parquet.row.metadata" in (metadata.metadata or {})
    return {
        "arrow_extensions_enabled": options.conventions,
        "coerce_int96_timestamp_unit": "us" if from_spark else None,
    }


class Conventions:
    """Gives a file's rows pandas' named index, where only its range is stored, and DuckDB's intervals."""

    def __init__(self, metadata: Any, names: list[str], options: ReadOptions) -> None:
        self._asked = options.columns
        ranges = _range_indexes(metadata) if options.conventions else {}
        self.indexes = {name: each for name, each in ranges.items() if name not in names}
        """The fields that no column holds, by their names."""
        leaves = map(metadata.schema.column, range(metadata.num_columns) if options.conventions else ())
        self._intervals = [
            leaf.path for leaf in leaves if leaf.length == _INTERVAL.size and str(leaf.logical_type) == "Interval"
        ]

    def apply(self, decode: Callable[[], Rows]) -> Rows:
        """Decodes rows, and completes them."""
        rows = decode()
        for name in self._intervals:
            if name in rows.columns:
                rows.columns[name] = Objects([each and _interval(each) for each in rows.columns[name].tolist()])
        for name, index in self.indexes.items():
            if self._asked is None or name in self._asked:
                rows.columns[name] = Fixed(index.start + index.step * rows.numbers)
        return rows


def _range_indexes(metadata: Any) -> dict[str, range]:
    """pandas stores an index of evenly spaced integers, such as that of `set_index("id")`, as a range alone."""
    try:
        indexes = json.loads((metadata.metadata or {})[b"pandas"])["index_columns"]
        named = [each for each in indexes if isinstance(each, dict) and isinstance(each["name"], str)]
        ranges = {each["name"]: range(each["start"], each["stop"], each["step"]) for each in named}
    except (LookupError, TypeError, ValueError):
        return {}
    # A tool that filters or splits a table may pass on the note, which then describes other rows.
    return {name: each for name, each in ranges.items() if len(each) == metadata.num_rows}


def _interval(stored: bytes) -> timedelta:
    """A month counts as 30 days, as it does when DuckDB gives an interval to Python."""
    months, days, milliseconds = _INTERVAL.unpack(stored)
    return timedelta(days=30 * months + days, milliseconds=milliseconds)
