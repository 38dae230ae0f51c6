"""A block: some rows, as columns or as the samples that a user's code gave, and where each came from."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import Any, Self, TypeAlias

import numpy as np
import xxhash

from streamload.data.columns import MISSING, Column, Indices, Objects, Ragged, concatenate
from streamload.data.copies import own_copies
from streamload.errors import FieldError

Key: TypeAlias = str | int
Describe: TypeAlias = Callable[[Indices], str]
"""Names the row that one line of `Block.origin` stands for."""

# The columns of `Block.origin`. PART numbers the rows that a map or a window makes from one stored row, and
# LAP the readings of a source within a mix.
SOURCE, SHARD, ROW, PART, LAP = range(5)
PARTS = 1 << 31
"""When rows are cut up again, their PART is multiplied by this before their new number is added."""
REGROUPED = 1 << 30
"""This is added to the PART of rows that a batched map has made, since their ROW is only that of its first input."""
YIELDED = 1 << 29
"""This is added to the number of each value that a generator yields, so that the first is not taken for its row."""
HASHED = 1 << 62
"""A PART has room for two numbers. After a third cut it is this plus a hash, which only tells the rows apart."""
REPEAT = 1 << 32
"""This is added to a row's LAP for each time that it has come before, so that random maps get another seed."""
LEAST_ROW_BYTES = 192
"""About what it takes to shuffle, plan and name a row, however small its values are."""
_FEW_ROWS = 16_384
_ORIGIN = struct.Struct("5q").pack


def least_row_bytes(pool_bytes: int) -> int:
    """What a row counts for at least. In a small pool that would save little memory, and only narrow the shuffle."""
    return min(LEAST_ROW_BYTES, pool_bytes // _FEW_ROWS)


def times_before(rows: Indices) -> Indices:
    """For each entry, how many earlier ones are equal to it."""
    order, counts = np.argsort(rows, kind="stable"), np.empty(len(rows), np.int64)
    counts[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    return counts


def places_of(among: Indices, lines: Indices) -> Indices:
    """For each line of a table, the place of the first that is equal to it in another table, or -1."""
    both = np.concatenate([among, lines])
    both = both[:, (both != both[:1]).any(axis=0) | (np.arange(both.shape[1]) == 0)]
    whole = both[:, 0] if both.shape[1] == 1 else np.ascontiguousarray(both).view(f"V{8 * both.shape[1]}").ravel()
    _, firsts, numbers = np.unique(whole, return_index=True, return_inverse=True)
    places: Indices = firsts[numbers[len(among) :]]
    return np.where(places < len(among), places, -1)


def places_among(before: Indices, after: Indices) -> Indices | None:
    """For each of the origins `after`, its place among those `before`. None if one of them is not there."""
    places = places_of(before, after)
    return places if (places >= 0).all() else None


def origins(source: int, shard: int, rows: Indices, lap: int) -> Indices:
    """The `Block.origin` of these rows of one shard."""
    # numpy would let go of the GIL to repeat the line, and getting that back takes longer than the work.
    origin = np.ndarray((len(rows), 5), np.int64, bytearray(_ORIGIN(source, shard, 0, 0, lap)) * len(rows))
    origin[:, ROW] = rows
    return origin


def cut_origins(origin: Indices, rows: Indices, numbers: Indices) -> Indices:
    """The origins of pieces of these rows, each of which has a number within its row."""
    origin = origin[rows]
    full = np.flatnonzero(origin[:, PART] >= PARTS)
    pairs = np.column_stack([origin[full, PART], numbers[full]]).astype("<i8")
    origin[:, PART] = origin[:, PART] % PARTS * PARTS + numbers
    origin[full, PART] = [HASHED + xxhash.xxh3_64_intdigest(pair.data) % HASHED for pair in pairs]
    return origin


def before_yield(part: Any) -> Any:
    """The PART of the row that a generator was given, for one that it has yielded. Any other stays as it is."""
    return np.where((part < HASHED) & (part % PARTS // YIELDED == 1), part // PARTS, part)


@dataclass(slots=True)
class Block:
    """Decoded rows, held either as `columns` or as `samples`. `origin` tells where each came from."""

    origin: Indices
    columns: dict[Key, Column] | None = None
    samples: list[Any] | None = None
    form: type | None = dict
    """What holds a sample's fields: dict, tuple or a named tuple. None for a bare value, which is field 0."""
    nested: bool = False
    """Dicts inside the samples are structure, as in a torch `Dataset`, and not stored JSON."""

    def __len__(self) -> int:
        return len(self.origin)

    @property
    def nbytes(self) -> int:
        parts = self.columns.values() if self.columns is not None else [Objects(self.samples or [])]
        return self.origin.nbytes + sum([part.nbytes for part in parts])

    @property
    def spanned_bytes(self) -> int:
        """About how many bytes the rows take once copied out, which counts overlapping windows in full."""
        ragged = [column for column in (self.columns or {}).values() if isinstance(column, Ragged)]
        return self.nbytes + sum(column.spanned_bytes - column.nbytes for column in ragged)

    def take(self, rows: Indices) -> Self:
        if self.columns is not None:
            columns = {key: column.take(rows) for key, column in self.columns.items()}
            return replace(self, origin=self.origin.take(rows, axis=0), columns=columns)
        return replace(
            self, origin=self.origin.take(rows, axis=0), samples=Objects(self.to_samples()).take(rows).values
        )

    def trimmed(self) -> Self:
        """The same rows, without the stretches of shared arrays that lie outside them. It copies nothing."""
        return self.with_columns(_trim)

    def with_own_values(self) -> Self:
        """With copies of its Python values, for a user's code. Typed columns give copies of their rows anyway."""
        if self.columns is None:
            return replace(self, samples=own_copies(self.to_samples()))
        return self.with_columns(_own_values)

    def with_columns(self, change: Callable[[Column], Column]) -> Self:
        """With each of its columns changed, if it has any."""
        if self.columns is None:
            return self
        return replace(self, columns={key: change(column) for key, column in self.columns.items()})

    def to_samples(self) -> list[Any]:
        if self.columns is None:
            return self.samples or []
        lists = [column.tolist() for column in self.columns.values()]
        if self.form is None:
            return lists[0]
        rows = zip(*lists, strict=True) if lists else repeat((), len(self))
        if self.form is not dict:
            return list(rows) if self.form is tuple else [self.form(*row) for row in rows]
        keys = list(self.columns)
        if any(isinstance(column, Objects) for column in self.columns.values()):
            return [{key: value for key, value in zip(keys, row, strict=True) if value is not MISSING} for row in rows]
        return [dict(zip(keys, row, strict=True)) for row in rows]

    def by_field(self, describe: Describe) -> "Block":
        """The same rows as columns."""
        if self.columns is not None:
            return self
        samples = self.to_samples()
        forms = {kind: _form(kind) for kind in set(map(type, samples))}
        form = forms[type(samples[0])] if samples else dict
        keys: list[Key] = [0]
        if form is not None and form is not dict:
            keys = list(range(len(samples[0])))
        if len(set(forms.values())) > 1 or (form is tuple and len(set(map(len, samples))) > 1):
            row = next(i for i, each in enumerate(samples) if _outline(each) != _outline(samples[0]))
            raise FieldError(
                f"{describe(self.origin[row])} is {_outline(samples[row])}, "
                f"but {describe(self.origin[0])} is {_outline(samples[0])}"
            )
        if form is dict:
            keys = list(dict.fromkeys(chain.from_iterable(samples)))
            lists = [[sample.get(key, MISSING) for sample in samples] for key in keys]
        else:
            lists = [samples] if form is None else [[sample[key] for sample in samples] for key in keys]
        columns: dict[Key, Column] = {k: Objects(values, self.nested) for k, values in zip(keys, lists, strict=True)}
        return Block(self.origin, columns, form=form, nested=self.nested)

    def key(self, name: Key) -> Key:
        """The column that a field's name means: a named tuple's names stand for positions."""
        names = getattr(self.form, "_fields", ())
        return names.index(name) if name in names else name

    def column(self, name: Key, describe: Describe) -> Column:
        """The values of a field, or of a dotted path into one."""
        block = self.by_field(describe)
        columns, key = block.columns or {}, block.key(name)
        if key in columns:
            return columns[key]
        for outer, column in columns.items():
            if isinstance(name, str) and name.startswith(f"{outer}.") and isinstance(column, Objects):
                values = column.values
                for part in name.removeprefix(f"{outer}.").split("."):
                    values = [_member(value, part) for value in values]
                if any(value is not MISSING for value in values):
                    return Objects(values, column.nested)
        where = f"{describe(self.origin[0])} has" if len(self) else "the samples have"
        raise FieldError(f"there is no field {name!r}: {where} {', '.join(map(repr, columns)) or 'none'}")


def _form(kind: type) -> type | None:
    if issubclass(kind, Mapping):
        return dict
    if issubclass(kind, tuple):
        return kind if hasattr(kind, "_fields") else tuple
    return None


def _outline(sample: Any) -> str:
    """Describes a sample's form for an error, such as "a tuple of 3"."""
    form = _form(type(sample))
    return "a bare value" if form is None else f"a tuple of {len(sample)}" if form is tuple else f"a {form.__name__}"


def _member(value: Any, name: str) -> Any:
    if isinstance(value, Mapping):
        return value.get(name, MISSING)
    if isinstance(value, list | tuple) and name.isdigit():
        return value[int(name)] if int(name) < len(value) else MISSING
    return getattr(value, name, MISSING)


def _own_values(column: Column) -> Column:
    return replace(column, values=own_copies(column.values)) if isinstance(column, Objects) else column


def _trim(column: Column) -> Column:
    if not isinstance(column, Ragged) or not len(column):
        return column
    if len(column.chunks) > 1:
        used, chunk = np.unique(column.chunk, return_inverse=True)
        return replace(column, chunks=[column.chunks[index] for index in used], chunk=chunk)
    start, stop = column.starts.min(), (column.starts + column.lengths * column.stride).max()
    return replace(column, chunks=[column.chunks[0][start:stop]], starts=column.starts - start)


def join(blocks: Sequence[Block]) -> Block:
    """The rows of all the blocks, in order."""
    blocks = [block for block in blocks if len(block)]
    if len(blocks) < 2:
        return blocks[0] if blocks else Block(np.empty((0, 5), np.int64), {})
    origin = np.concatenate([block.origin for block in blocks])
    nested = any(block.nested for block in blocks)
    tables = [block.columns for block in blocks if block.columns is not None]
    form = blocks[0].form
    if (
        len(tables) < len(blocks)
        or any(block.form is not form for block in blocks)
        or (form is tuple and len(set(map(len, tables))) > 1)
    ):
        return Block(origin, samples=[sample for block in blocks for sample in block.to_samples()], nested=nested)
    columns = {
        key: concatenate(
            [
                table[key] if key in table else Objects([MISSING] * len(block))
                for table, block in zip(tables, blocks, strict=True)
            ]
        )
        for key in dict.fromkeys(chain.from_iterable(tables))
    }
    return Block(origin, columns, form=form, nested=nested)
