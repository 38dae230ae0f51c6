"""Keeps each column of a source to one type, so that speaker 100 is not a number in one shard and text in another.

A rank, or one side of a split, may meet only some of the shards. So what it meets is also compared with the first
shard that has the column, which is the same for all of them.
"""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from streamload.concurrency.cpu_slots import waiting
from streamload.data.block import Block, origins
from streamload.data.columns import Column, Fixed, Objects
from streamload.errors import FieldError, NotFoundError, ShardError
from streamload.formats.delimited import CsvOptions, CsvReader
from streamload.formats.function import NOT_YET
from streamload.formats.reader import ColumnType, FormatReader, ReadOptions, Shard
from streamload.formats.selection import selected
from streamload.storage.file import File

_MOST_SEARCHED = 64
"""So many shards and chunks are looked at to find a column's first value."""
_SEARCHED_CHUNK = 1_000_000
Met: TypeAlias = dict[str, dict[ColumnType, Shard]]
"""For each column, the types that it was found to have, and where."""
Opener: TypeAlias = Callable[[int, ReadOptions | None], tuple[FormatReader, File]]
"""Opens the shard with this number, under the source's options or others."""


class ColumnTypes:
    """The types that a source's columns were found to have. `keys` are the fields that a split goes by."""

    def __init__(self, shards: Sequence[Shard], options: ReadOptions, keys: Sequence[str]) -> None:
        self._shards, self._options, self._keys = shards, options, keys
        self._met: Met = {}
        self._agreed: set[tuple[str, ColumnType]] = set()
        self._lock = threading.Lock()

    def check(self, shard: int, declared: Mapping[str, ColumnType | None], block: Block, opener: Opener) -> None:
        """Raises if a block does not fit the rest of the source. It may read, so call it in a worker thread."""
        if not (new := set(self._types(declared, block)) - self._agreed):
            return
        with waiting(), self._lock:
            if not self._agreed and isinstance(given := self._shards[shard].info, CsvOptions):
                self._check_given(given.types.keys() - declared.keys(), shard, declared, opener)
            self._find_first({name: kind for name, kind in new if name not in self._met}, shard, opener)
            for name, kind in sorted(new, key=repr):
                meet(self._met, name, kind, self._shards[shard])
            self._agreed = self._agreed | new

    def _check_given(self, lacking: set[str], shard: int, present: Iterable[str], opener: Opener) -> None:
        """Raises if `csv=` gives a type to a column that one shard lacks, and the others too."""
        for number in range(min(len(self._shards), _MOST_SEARCHED) if lacking else 0):
            with suppress(ShardError, NotFoundError):
                reader, file = opener(number, None)
                if not (lacking := lacking - reader.types(file).keys()):
                    return
        if lacking:
            raise FieldError(
                f"csv= gives a type to {min(lacking)!r}, but {self._shards[shard].entry.name} has no such column; "
                f"it has {', '.join(map(repr, present))}"
            )

    def _types(self, declared: Mapping[str, ColumnType | None], block: Block) -> Iterator[tuple[str, ColumnType]]:
        """The types of a block's columns. One that is all null has none, whatever its writer has called it."""
        yield from class_labels(declared, block)
        for name, column in (block.columns or {}).items():
            if isinstance(name, str) and name in declared:
                if (kind := declared[name]) is None:
                    yield from ((name, each) for each in _types_of(column, bool))
                elif isinstance(kind, str) and (
                    not isinstance(column, Objects) or any(value is not None for value in column.values)
                ):
                    yield name, kind
        # Without a schema, a field may hold anything. Only a key that is both 100 and "100" gives a wrong split.
        for name in self._keys:
            with suppress(FieldError):
                if name not in declared:
                    yield from ((name, each) for each in _types_of(block.column(name, str), _spells_number))

    def _find_first(self, wanted: dict[str, ColumnType], last: int, opener: Opener) -> None:
        """Notes the types that these columns have where they first appear, which is in the shard `last` or before."""
        left = _MOST_SEARCHED
        for number, shard in enumerate(self._shards[: min(last + 1, left)]):
            if not wanted or (left := left - 1) < 0:
                return
            if shard.sidecars:  # It has tokens alone.
                continue
            with suppress(ShardError, NotFoundError):  # Damage is reported where the shard is read.
                reader, file = opener(number, None)
                declared = reader.types(file) if reader.units else {}
                for name, kind in declared.items():
                    if name in wanted and isinstance(kind, tuple):
                        meet(self._met, name, kind, shard)
                    if name in wanted and (kind == wanted[name] or isinstance(kind, tuple)):
                        del wanted[name]
                # Only its rows tell whether a column of another type has any values.
                unsure = {name for name in wanted if name in declared or name in self._keys}
                with closing(self._blocks(number, unsure, opener)) as blocks:
                    while unsure and left > 0 and (block := next(blocks, None)) is not None:
                        left -= 1
                        for name, kind in sorted(self._types(declared, block), key=repr):
                            meet(self._met, name, kind, shard)
                            unsure.discard(name)
                            wanted.pop(name, None)

    def _blocks(self, shard: int, names: set[str], opener: Opener) -> Generator[Block, None, None]:
        """These columns of a shard, from its start."""
        options = replace(
            self._options, columns=tuple(sorted(names)), skip=True, block_bytes=_SEARCHED_CHUNK, split_lines=False
        )
        with suppress(FieldError):  # It lacks a key.
            reader, file = opener(shard, options)
            for unit in range(len(reader.units)):
                with closing(reader.chunks(unit, file)) as chunks:
                    for chunk in chunks:
                        if chunk is not NOT_YET:
                            rows = chunk.decode()
                            columns = selected(self._shards[shard], rows, options)
                            yield Block(origins(0, shard, rows.numbers, 0), dict(columns.items()), form=dict)


def class_labels(declared: Mapping[str, ColumnType | None], block: Block) -> Iterator[tuple[str, ColumnType]]:
    """The paths and the names of the class labels that lie in a block's columns."""
    for path, kind in declared.items():
        if isinstance(kind, tuple) and any(f"{path}.".startswith(f"{name}.") for name in block.columns or ()):
            yield path, kind


def meet(met: Met, name: str, kind: ColumnType, shard: Shard) -> None:
    """Notes a column's type in a shard. It raises if that does not fit what was met before."""
    if kind in met.setdefault(name, {}):
        return
    for other, where in met[name].items():
        first, second = where.entry.name, shard.entry.name
        if isinstance(kind, tuple) and isinstance(other, tuple):
            # One list may go on with more classes, since the numbers then keep their meaning.
            for label, (old, new) in enumerate(zip(other, kind, strict=False)):
                if old != new:
                    raise FieldError(
                        f"the ClassLabel names of {name!r} differ: {label} is {old!r} in {first}, and {new!r} in "
                        f"{second}. Read them apart, map one's labels to the other's, and mix the two. Or leave the "
                        "column out with columns="
                    )
        elif (old := _plain(other)) != (new := _plain(kind)):
            remedy = "Save it with one type, or read the shards apart and map it to one type before you split or mix"
            if issubclass(where.reader, CsvReader) and issubclass(shard.reader, CsvReader):
                remedy = f'Give it one type, as with csv={{"types": {{{name!r}: str}}}}'
            raise FieldError(
                f"the column {name!r} holds {old} in {first}, and {new} in {'it too' if where is shard else second}. "
                f"{remedy}. Or leave it out with columns="
            )
    met[name][kind] = shard


def _plain(kind: ColumnType) -> str:
    return "numbers" if isinstance(kind, tuple) else kind


def _spells_number(text: str) -> bool:
    return text.lstrip("-").replace(".", "", 1).isdigit()


def _types_of(column: Column, counts: Callable[[str], bool]) -> Iterator[str]:
    """Whether a column has numbers, and whether it has any text that `counts`."""
    kinds = set(map(type, column.values)) if isinstance(column, Objects) else set()
    if isinstance(column, Fixed) or any(issubclass(kind, int | float | np.number) for kind in kinds):
        yield "numbers"
    if str in kinds and any(isinstance(value, str) and counts(value) for value in column.tolist()):
        yield "text"
