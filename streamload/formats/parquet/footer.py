"""Where a Parquet file's row groups and columns lie, from the Thrift of its footer.

pyarrow shows the same, but ends the process where a column's entry is damaged.
"""

from dataclasses import dataclass
from typing import Any

from streamload.formats.parquet.thrift import Wanted, struct
from streamload.storage.file import Range

_COLUMN: Wanted = {1: {}, 4: {}, 5: {}, 6: {}, 7: {}, 9: {}, 11: {}, 16: {1: {}}}
_FILE: Wanted = {4: {1: {3: _COLUMN}, 3: {}}}


@dataclass(frozen=True, slots=True)
class ColumnChunk:
    """The footer's entry for one column of one row group."""

    range: Range
    physical_type: int
    values: int
    uncompressed: int
    """Its bytes once decompressed, but still in its encoding, such as a dictionary's."""
    text_bytes: int
    """The size of its strings once decoded, or 0 where the writer did not say."""
    codec: int


@dataclass(frozen=True, slots=True)
class RowGroup:
    """The footer's entry for one row group."""

    rows: int
    columns: list[ColumnChunk]


def row_groups(footer: bytes) -> list[RowGroup]:
    stored, _ = struct(footer, 0, _FILE)
    return [RowGroup(group[3], [_column(column[3]) for column in group[1]]) for group in stored[4]]


def _column(stored: dict[int, Any]) -> ColumnChunk:
    # Some writers give 0 for a page that does not exist.
    start = min(filter(None, (stored[9], stored.get(11))), default=0)
    return ColumnChunk(
        (start, start + stored[7]), stored[1], stored[5], stored[6], stored.get(16, {}).get(1, 0), stored[4]
    )
