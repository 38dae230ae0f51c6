"""What `inspect` learns about a field from its values."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from streamload.data.columns import MISSING, Column, Fixed, Indices, Ragged
from streamload.errors import without_secrets

_SHOWN_ITEMS, _SHOWN_LETTERS, _SHOWN_DEPTH = 8, 120, 4
_PATH = re.compile(r"\w+://.*|[!-~]*[/\\][!-~]*|.*\w\.[A-Za-z][A-Za-z0-9]{1,6}(:\d+)?")
_VALUES_JUDGED = 256


def _array_type(dtype: np.dtype[Any], shape: tuple[object, ...], plain: bool) -> str:
    if plain:
        return "list of " * len(shape) + type(dtype.type(0).item()).__name__
    return dtype.name + (f"[{', '.join(map(str, shape))}]" if shape else "")


def _type(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return _array_type(value.dtype, ("*", *value.shape[1:]) if value.ndim else (), plain=False)
    if isinstance(value, list) and value:
        return f"list of {_type(value[0])}"
    return "null" if value is None else type(value).__name__


@dataclass
class Field:
    """The types and lengths of one field's values, collected block by block."""

    types: Counter[str] = field(default_factory=Counter)
    lengths: list[Indices] = field(default_factory=list)
    paddable: bool = False
    are_files: Counter[bool] = field(default_factory=Counter)
    """Of some values, how many hold or name a file. The length of those says nothing of what they become."""

    def add(self, column: Column) -> None:
        if isinstance(column, Fixed):
            self.types[_array_type(column.dtype, column.values.shape[1:], column.plain)] += len(column)
        elif isinstance(column, Ragged):
            self.types[_array_type(column.dtype, ("*", *column.element_shape), column.plain)] += len(column)
            self.lengths.append(column.lengths)
            self.paddable = True
        else:
            values = [value for value in column.values if value is not MISSING]
            self.types.update(map(_type, values))
            sized = [v for v in values if isinstance(v, str | bytes | list) or (isinstance(v, np.ndarray) and v.ndim)]
            self.lengths.append(np.fromiter(map(len, sized), np.int64, len(sized)))
            self.paddable |= any(isinstance(value, list | np.ndarray) for value in sized)
            self.are_files.update(_is_file(value) for value in sized[:_VALUES_JUDGED] if len(value))

    def report(self, rows: int, batch_size: int) -> dict[str, Any]:
        """The field's entry in the report, given how many rows were read in all."""
        kinds = [kind for kind, _ in self.types.most_common() if kind != "null"]
        if any(kind.startswith("list of") for kind in kinds):
            kinds = [kind for kind in kinds if kind != "list"]  # those were empty
        lengths = np.concatenate([np.zeros(0, np.int64), *self.lengths])
        described = _describe(lengths, batch_size) if len(lengths) else None
        if described and self.are_files[True] > self.are_files[False]:
            described |= {"padding": None, "padding_bucketed": None}
        return {
            "type": " or ".join(kinds[:3] + ["others"] * (len(kinds) > 3)) or "null",
            "nulls": self.types["null"],
            "missing": rows - self.types.total(),
            "lengths": described,
        }


def _is_file(value: object) -> bool:
    return isinstance(value, bytes) or (isinstance(value, str) and len(value) < 4096 and bool(_PATH.fullmatch(value)))


def _padding(lengths: Indices, batch_size: int) -> float:
    """The share of padding if rows of these lengths are batched in this order."""
    starts = np.arange(0, len(lengths), batch_size)
    elements = int(np.maximum.reduceat(lengths, starts) @ np.diff(starts, append=len(lengths)))
    return 1 - int(lengths.sum()) / elements if elements else 0.0


def _describe(lengths: Indices, batch_size: int) -> dict[str, Any]:
    """Statistics and a histogram of the lengths, with the padding that they need shuffled and sorted."""
    low, high = int(lengths.min()), int(lengths.max())
    # Lengths usually have a long tail, which even bins would squeeze into one bar.
    space = np.geomspace if high > 20 * max(low, 1) else np.linspace
    edges = sorted({low, *np.ceil(space(max(low, 1), high + 1, 11)[1:-1]).astype(int).tolist(), high + 1})
    counts = np.histogram(lengths, edges)[0].tolist()
    return {
        "min": low,
        "median": int(np.median(lengths)),
        "mean": float(lengths.mean()),
        "max": high,
        "histogram": [{"from": a, "to": b - 1, "rows": n} for (a, b), n in zip(pairwise(edges), counts, strict=True)],
        "padding": _padding(np.random.default_rng(0).permutation(lengths), batch_size),
        "padding_bucketed": _padding(np.sort(lengths), batch_size),
    }


def preview(value: Any, depth: int = 0) -> Any:
    """The start of a value, in JSON's types."""
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.ndim):
        value = value.item()
    if isinstance(value, list | tuple | np.ndarray | dict):
        shown = max(2, _SHOWN_ITEMS >> 2 * depth) if depth < _SHOWN_DEPTH else 0
        if isinstance(value, dict):
            members = {str(name): preview(member, depth + 1) for name, member in list(value.items())[: 2 * shown]}
            return members | ({"...": "..."} if len(value) > len(members) else {})
        return [preview(member, depth + 1) for member in value[:shown]] + ["..."] * (len(value) > shown)
    if isinstance(value, bytes):
        return f"<{len(value):,} bytes: {value[:12].hex(' ')}{' ...' * (len(value) > 12)}>"
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return text[:_SHOWN_LETTERS] + "..." if len(text := without_secrets(str(value))) > _SHOWN_LETTERS else text
