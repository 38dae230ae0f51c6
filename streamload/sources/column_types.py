"""Keeps each column of a source to one type, so that speaker 100 is not a number in one shard and text in another.

A rank may meet only some of the shards. So what it meets is also compared with the first shard that has the column,
which is the same for all ranks.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from numbers import Number
from typing import TypeAlias

from streamload.concurrency.cpu_slots import waiting
from streamload.data.columns import Fixed, Objects
from streamload.errors import FieldError, NotFoundError, ShardError
from streamload.formats.delimited import CsvReader
from streamload.formats.function import NOT_YET
from streamload.formats.reader import ColumnType, DeclaredTypes, FormatReader, Rows, Shard
from streamload.formats.selection import members
from streamload.storage.file import File

_MOST_SEARCHED = 64
"""So many shards are looked at to find the first that has a column."""
Opener: TypeAlias = Callable[[int], tuple[FormatReader, File]]
"""Opens the source's shard with this number."""


class ColumnTypes:
    """The types that the columns of these shards were found to have, each with the shard in which it was first met.

    Without a schema, a field may hold anything, unless it is one of the `keys` that a split goes by.
    """

    def __init__(self, shards: Sequence[Shard] = (), keys: Sequence[str] = ()) -> None:
        self._shards, self._keys = shards, dict.fromkeys(keys)
        self._met: dict[str, dict[ColumnType, Shard]] = {}
        self._header: tuple[set[str], Shard] | None = None
        """The columns of the first CSV file that was met."""
        self._lock = threading.RLock()

    def check(self, shard: Shard, declared: DeclaredTypes, rows: Rows, opener: Opener) -> None:
        """Raises if a shard's rows do not fit the other shards. It may read, so call it in a worker thread."""
        if declared and issubclass(shard.reader, CsvReader):
            names, first = self._header = self._header or (set(declared), shard)
            if names.isdisjoint(declared):
                raise FieldError(
                    f"{first.entry.name} and {shard.entry.name} have no column in common, so one may lack its header. "
                    'Read them apart, that one with csv={"names": [...]}, and mix them'
                )
        found = found_types({**self._keys, **declared}, rows)
        if new := [(name, kind) for name, kind in found if kind not in self._met.get(name, ())]:
            with waiting(), self._lock:
                self._find_first({name: kind for name, kind in new if name not in self._met}, shard, opener)
                for name, kind in new:
                    self.add(name, kind, shard)

    def _find_first(self, wanted: dict[str, ColumnType], last: Shard, opener: Opener) -> None:
        """Adds the types that these columns have in the first shards, unless those declare the wanted ones."""
        for number, shard in enumerate(self._shards[:_MOST_SEARCHED]):
            if not wanted or shard is last:
                return
            if shard.sidecars:  # It has tokens alone.
                continue
            with suppress(ShardError, NotFoundError):  # Damage is reported where the shard is read.
                reader, file = opener(number)
                declared = {**self._keys, **reader.types(file)}
                if reader.units and any(declared.get(name, kind) != kind for name, kind in wanted.items()):
                    # Only its rows tell whether a column of another type has any values.
                    with closing(reader.chunks(0, file)) as chunks:
                        rows = next(chunk for chunk in chunks if chunk is not NOT_YET).decode()
                    for name, kind in found_types(declared, rows):
                        self.add(name, kind, shard)
                        wanted.pop(name, None)
                wanted = {name: kind for name, kind in wanted.items() if declared.get(name) != kind}

    def add(self, name: str, kind: ColumnType, shard: Shard) -> None:
        """Notes a column's type in a shard. It raises if that does not fit what was met before."""
        with self._lock:
            met = self._met.setdefault(name, {})
            if kind not in met:
                for other, where in met.items():
                    _compare(name, other, where, kind, shard)
                met[kind] = shard


def found_types(declared: DeclaredTypes, rows: Rows) -> Iterator[tuple[str, ColumnType]]:
    """The types of decoded columns. One that is all null has none, whatever its writer has called it."""
    if not len(rows.numbers):
        return
    for path, kind in declared.items():
        column = rows.columns.get(path)
        if isinstance(kind, tuple):  # Class labels may lie inside a column.
            if any(f"{path}.".startswith(f"{name}.") for name in rows.columns):
                yield path, kind
        elif kind is None:
            column = members(rows, path.partition(".")[0], path) if column is None else column
            classes = set(map(type, column.values)) if isinstance(column, Objects) else set()
            if isinstance(column, Fixed) or any(issubclass(each, Number) for each in classes):
                yield path, "numbers"
            if str in classes:
                yield path, "text"
        elif column is not None:
            all_null = isinstance(column, Objects) and all(each is None for each in column.values)
            if not all_null:
                yield path, kind


def _compare(name: str, old: ColumnType, first: Shard, new: ColumnType, second: Shard) -> None:
    """Raises if a column's types in two shards do not fit each other."""
    if isinstance(old, tuple) and isinstance(new, tuple):
        # One list may go on with more classes, since the numbers then keep their meaning.
        for label, (one, other) in enumerate(zip(old, new, strict=False)):
            if one != other:
                raise FieldError(
                    f"the ClassLabel names of {name!r} differ: {label} is {one!r} in {first.label}, and {other!r} "
                    f"in {second.label}. Read them apart, map one's labels to the other's, and mix the two. Or "
                    "leave the column out with columns="
                )
    old, new = ("numbers" if isinstance(kind, tuple) else kind for kind in (old, new))
    if old != new:
        remedy = "Save it with one type, or read the shards apart and map it to one type before you split or mix"
        if issubclass(first.reader, CsvReader) and issubclass(second.reader, CsvReader):
            remedy = f'Give it one type, as with csv={{"types": {{{name!r}: str}}}}'
        raise FieldError(
            f"the column {name!r} holds {old} in {first.label}, and {new} in "
            f"{'it too' if first is second else second.label}. {remedy}. Or leave it out with columns="
        )
