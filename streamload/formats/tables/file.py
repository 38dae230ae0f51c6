"""A table's Parquet file, read under the schema that the table has now."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa

from streamload.data.columns import Fixed, Objects
from streamload.formats.arrow.columns import to_rows
from streamload.formats.damage import select
from streamload.formats.parquet.file import ParquetReader
from streamload.formats.reader import Chunk, DeclaredTypes, Rows
from streamload.storage.file import File

FIELD_ID = b"PARQUET:field_id"


@dataclass(frozen=True)
class LiveFile:
    """What a table's log says of one of its files."""

    schema: Any
    """The table's Arrow schema, without the fields of `partition`. A field that has an id is known by that."""
    partition: tuple[tuple[str, Any], ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The values of columns that the file lacks, where those are not null."""
    with_ids: Callable[[Any], Any] | None = None
    """Gives ids to the fields of a file's schema that has none."""


class TableFileReader(ParquetReader):
    """Leaves out dropped columns, renames others, and fills in added ones. `Shard.info` is a `LiveFile`."""

    def _choose(self, stored: Any, info: LiveFile) -> list[str]:
        stored = info.with_ids(stored) if info.with_ids else stored
        wanted = [info.schema.field(name) for name in select(self._name, info.schema.names, self._options)]
        pairs = _paired(stored, wanted)
        self._kept = {old.name: (old.type, new) for old, new in pairs if old}
        self._reshaped = {old.name for old, new in pairs if old and _members(old.type) != _members(new.type)}
        self._added = {new.name: pa.scalar(info.defaults.get(new.name), new.type) for old, new in pairs if not old}
        return list(self._kept)

    def types(self, file: File) -> DeclaredTypes:
        return {}  # The table keeps its files to one schema, while a stored name may have served two columns.

    def chunks(self, unit: int, file: File) -> Generator[Chunk, None, None]:
        with closing(super().chunks(unit, file)) as chunks:
            for chunk in chunks:
                yield chunk._replace(decode=partial(self._conformed, chunk.decode))

    def _conformed(self, decode: Callable[[], Rows]) -> Rows:
        rows, columns = decode(), {}
        for name, (stored, current) in self._kept.items():
            column = rows.columns[name]
            if name in self._reshaped:
                column = Objects([_reshaped(value, stored, current.type) for value in column.tolist()])
            elif isinstance(column, Fixed) and stored != current.type and pa.types.is_primitive(stored):
                column = Fixed(pa.array(column.values).cast(current.type).to_numpy(zero_copy_only=False))
            columns[current.name] = column
        added = pa.table({name: pa.repeat(value, len(rows.numbers)) for name, value in self._added.items()})
        return replace(rows, columns=columns | to_rows(self._name, added, 0, self._options.limits).columns)


def _id(member: Any) -> bytes | None:
    return (member.metadata or {}).get(FIELD_ID)


def _paired(stored: Any, current: Iterable[Any]) -> list[tuple[Any, Any]]:
    """Each of a table's fields, after the stored member that holds it, or None. Delta's names ignore case."""
    members = list(stored)[::-1]  # Of two with one key, the first counts.
    by_id, by_name = {_id(each): each for each in members}, {each.name.lower(): each for each in members}
    return [(by_id.get(_id(new)) if _id(new) else by_name.get(new.name.lower()), new) for new in current]


def _members(kind: Any) -> list[Any]:
    """The names and ids of a type's struct members, at any depth."""
    if pa.types.is_struct(kind):
        return [(member.name, _id(member), _members(member.type)) for member in kind]
    return _members(kind.item_type if pa.types.is_map(kind) else kind.value_type) if kind.num_fields else []


def _reshaped(value: Any, stored: Any, current: Any) -> Any:
    """A nested value with the members that its type has now."""
    if value is None or not current.num_fields:
        return value
    if pa.types.is_struct(current):
        pairs = _paired(stored, current)
        return {new.name: old and _reshaped(value[old.name], old.type, new.type) for old, new in pairs}
    if pa.types.is_map(current):
        return [(key, _reshaped(item, stored.item_type, current.item_type)) for key, item in value]
    if not isinstance(value, list):  # An array of numbers has no members.
        return value
    return [_reshaped(item, stored.value_type, current.value_type) for item in value]
