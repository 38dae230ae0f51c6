"""Cuts rows into documents after each end-of-sequence token. They are spans of the rows' own arrays."""

from dataclasses import dataclass, replace

import numpy as np

from streamload.data import measure
from streamload.data.block import Block, Describe, Key, cut_origins
from streamload.data.columns import Column, Fixed, Indices, Objects, Ragged, ranges
from streamload.data.dtypes import as_array
from streamload.errors import FieldError
from streamload.kernels.spans import concatenated
from streamload.transforms.infer_dtypes import infer
from streamload.transforms.inline import Inline


@dataclass(frozen=True, kw_only=True)
class Documents(Inline):
    """What `PackSampler(eos=)` adds to a data set's transforms.

    The token is looked for in the first of `fields`, and all of them are cut alike. Each document gets its row's value
    of any other field. A row's end ends a document too.
    """

    fields: tuple[Key, ...]
    eos: int

    keeps_rows = False

    def identity(self) -> str:
        return f"documents({', '.join(map(repr, self.fields))}, eos={self.eos})"

    def apply(self, block: Block, describe: Describe) -> Block:
        block = block.by_field(describe)
        fields = {block.key(name): _with_spans(infer(block.column(name, describe))) for name in self.fields}
        block = replace(block, columns={**(block.columns or {}), **fields})
        lengths = measure.aligned_lengths(block, self.fields, describe)
        row_stops = lengths.cumsum()
        row_starts = row_stops - lengths
        ends = self._ends(fields[block.key(self.fields[0])], block, describe)
        owners = np.searchsorted(row_stops, ends)
        inside = ends < row_stops[owners]
        if not inside.any():
            return replace(block, origin=cut_origins(block.origin, np.arange(len(block)), 0 * lengths))
        counts = 1 + np.bincount(owners[inside], minlength=len(block))
        rows, numbers = np.repeat(np.arange(len(block)), counts), ranges(np.zeros_like(counts), counts)
        starts = row_starts[rows]
        starts[numbers > 0] = ends[inside]
        spans = starts - row_starts[rows], np.diff(starts, append=row_stops[-1])
        columns = {
            key: _cut(column.take(rows), *spans) if key in fields else _with_spans(column).take(rows)
            for key, column in (block.columns or {}).items()
        }
        # A document's PART ends in the element of its row at which it begins.
        return replace(block, origin=cut_origins(block.origin, rows, spans[0]), columns=columns)

    def _ends(self, column: Column, block: Block, describe: Describe) -> Indices:
        """The place after each `eos`, in the rows laid end to end."""
        if isinstance(column, Ragged) and not column.element_shape:
            return np.flatnonzero(concatenated(column, column.dtype) == self.eos) + 1
        found = []
        for row, value in enumerate(column.tolist()):
            tokens = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else as_array(value)
            if tokens is None or tokens.ndim != 1:
                raise FieldError(
                    f"eos= needs one sequence of token ids in field {self.fields[0]!r}, "
                    f"but {describe(block.origin[row])} has {value!r:.60}"
                )
            found.append(tokens == self.eos)
        return np.flatnonzero(np.concatenate(found)) + 1


def _with_spans(column: Column) -> Column:
    """A column whose rows can be cut, or taken many times, without a copy."""
    return column.ragged() if isinstance(column, Fixed) and column.values.ndim > 1 else column


def _cut(column: Column, starts: Indices, sizes: Indices) -> Column:
    if isinstance(column, Ragged):
        return replace(column, starts=column.starts + starts * column.stride, lengths=sizes, fixed=False, windows=False)
    spans = zip(column.tolist(), starts.tolist(), sizes.tolist(), strict=True)
    return Objects([value[start : start + size] for value, start, size in spans])
