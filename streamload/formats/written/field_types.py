"""The types of the values that `Writer` is given, learnt from one sample after another."""

import datetime
import decimal
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import torch

from streamload.data.columns import BFLOAT16, Array, is_numeric
from streamload.formats.npy_arrays import native

Kind = Literal["null", "bool", "int", "long", "float", "str", "bytes", "array", "list", "dict", "json", "other"]
_EXACT_IN_A_FLOAT = 2**53
_OTHERS = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID, np.datetime64, np.timedelta64)


@dataclass(frozen=True, slots=True)
class FieldType:
    """The type of a field's values.

    Among the kinds, "long" is an int that no float holds, "json" any mix of JSON's values, and "other" a date or the
    like.
    """

    kind: Kind
    dtype: str = ""
    shape: tuple[int | None, ...] = ()
    """None for an axis that varies, as the first may always do. No axes: a numpy scalar."""
    members: tuple[tuple[str, "FieldType"], ...] = ()
    """A dict's members, or the one member of a list."""

    @property
    def member(self) -> "FieldType":
        return self.members[0][1]

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return BFLOAT16 if self.dtype == "bfloat16" else np.dtype(self.dtype)

    def contains(self, *kinds: Kind) -> bool:
        """Whether this type, or a member at any depth, is of one of these kinds."""
        return self.kind in kinds or any(member.contains(*kinds) for _, member in self.members)

    @property
    def is_json(self) -> bool:
        return not self.contains("array", "bytes", "other")

    def __str__(self) -> str:
        if self.kind == "array":
            return f"{self.dtype} with {len(self.shape)} axes" if self.shape else self.dtype
        return f"list of {self.member}" if self.kind == "list" else self.dtype or self.kind.replace("long", "int")

    def to_json(self) -> list[Any]:
        return [self.kind, self.dtype, list(self.shape), {name: member.to_json() for name, member in self.members}]

    @classmethod
    def from_json(cls, stored: list[Any]) -> Self:
        kind, dtype, shape, members = stored
        return cls(kind, dtype, tuple(shape), tuple((name, cls.from_json(each)) for name, each in members.items()))


NULL, _BOOL, _INT, _LONG = FieldType("null"), FieldType("bool"), FieldType("int"), FieldType("long")
_FLOAT, _STR, _BYTES, _JSON = FieldType("float"), FieldType("str"), FieldType("bytes"), FieldType("json")


def frozen(value: Any) -> tuple[Any, FieldType, int]:
    """A copy that later changes to the value do not reach, its type, and about how many bytes it has."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().resolve_conj()
        value = value.view(torch.uint16).numpy().view(BFLOAT16) if value.dtype == torch.bfloat16 else value.numpy()
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, _OTHERS):
        if value.dtype.kind in "mM":  # As Python's, the finest units would turn into integers.
            return frozen(list(np.asarray(value)) if value.ndim else np.asarray(value)[()])
        if not is_numeric(value.dtype) or (not value.ndim and value.dtype in (np.int64, np.float64, np.bool_)):
            return frozen(value.tolist())
        array: Array = native(np.array(value))
        return array, _array_type(array.dtype, array.ndim, array.shape[1:]), array.nbytes + 4
    if value is None or isinstance(value, bool):
        return value, NULL if value is None else _BOOL, 1
    if isinstance(value, int):
        return int(value), _integer_type(value, value), 8
    if isinstance(value, float):
        return float(value), _FLOAT, 8
    if isinstance(value, str):
        return value, _STR, 4 + len(value if value.isascii() else value.encode())
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value), _BYTES, 4 + memoryview(value).nbytes
    if isinstance(value, list | tuple):
        return _frozen_list(value)
    if isinstance(value, Mapping):
        if not all(isinstance(name, str) for name in value):
            raise TypeError("a dict's keys must be strings")
        members = {name: frozen(member) for name, member in value.items()}
        kind = FieldType("dict", members=tuple((name, member[1]) for name, member in members.items()))
        size = 1 + sum(member[2] for member in members.values())
        return {name: member[0] for name, member in members.items()}, kind if members else _JSON, size
    if isinstance(value, _OTHERS):
        return value, _other_type(value), 16
    raise TypeError(f"a {type(value).__name__} cannot be stored; give arrays, bytes, text, numbers, lists or dicts")


@lru_cache(maxsize=256)
def _array_type(dtype: np.dtype[Any], axes: int, element_shape: tuple[int, ...]) -> FieldType:
    return FieldType("array", dtype.name, (None, *element_shape) if axes else ())


def _other_type(value: Any) -> FieldType:
    try:
        pa.array([value])
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise ValueError(f"Arrow has no type for {value!r}") from error
    name = value.dtype.name if isinstance(value, np.generic) else type(value).__name__
    return FieldType("other", f"{name} with a time zone" if getattr(value, "tzinfo", None) else name)


def _integer_type(lowest: int, highest: int) -> FieldType:
    if lowest >= -_EXACT_IN_A_FLOAT and highest <= _EXACT_IN_A_FLOAT:
        return _INT
    return _LONG if lowest >= -(2**63) and highest < 2**63 else _JSON


def _list_of(member: FieldType) -> FieldType:
    return FieldType("list", members=(("", member),))


def _frozen_list(values: list[Any] | tuple[Any, ...]) -> tuple[list[Any], FieldType, int]:
    if (kinds := set(map(type, values))) in ({int}, {float}):
        member = _FLOAT if float in kinds else _integer_type(min(values), max(values))
        return list(values), _list_of(member), 4 + 8 * len(values)
    members = list(map(frozen, values))
    member = reduce(merged, (each[1] for each in members), NULL)
    return [each[0] for each in members], _list_of(member), 4 + sum(m[2] for m in members)


def _as_list(kind: FieldType) -> FieldType:
    """An array's type as that of a list of its elements."""
    if kind.kind == "list":
        return kind
    member = replace(kind, shape=(None, *kind.shape[2:]) if len(kind.shape) > 1 else ())
    if not member.shape:
        member = {"int64": _LONG, "float64": _FLOAT, "bool": _BOOL}.get(kind.dtype, member)
    return _list_of(member)


def merged(old: FieldType, new: FieldType) -> FieldType:
    """The type that holds the values of both unchanged, but for ints among floats. Raises if there is none."""
    if old is new or old == new or new.kind == "null":
        return old
    if old.kind == "null":
        return new
    if {old, new} in ({_INT, _FLOAT}, {_INT, _LONG}):
        return new if old == _INT else old
    if old.kind == new.kind == "array" and old.dtype == new.dtype and len(old.shape) == len(new.shape):
        return replace(old, shape=tuple(a if a == b else None for a, b in zip(old.shape, new.shape, strict=True)))
    if {old.kind, new.kind} == {"array", "list"} and (old.shape or new.shape):  # jagged rows among regular ones
        return merged(_as_list(old), _as_list(new))
    both_json = old.is_json and new.is_json
    if old.kind == new.kind and old.members:
        before, after = dict(old.members), dict(new.members)
        if before.keys() == after.keys() or not both_json:
            members = ((name, merged(before.get(name, NULL), after.get(name, NULL))) for name in before | after)
            return replace(old, members=tuple(members))
    if both_json:
        return _JSON
    raise TypeError(f"it is {new}, and was {old} before")
