"""Turns integers in JSON text or in Python lists into int64 arrays, as tokens usually come, and works on those."""

from typing import Any

import numpy as np

from streamload.data.columns import Array, Indices, Ragged
from streamload.kernels import extension, recycler, reference
from streamload.kernels.spans import concatenated

_INT64 = np.dtype(np.int64)


def parse_integer_lines(text: Array, lines: int, literals: list[bytes], comma: bytes) -> list[Ragged] | None:
    """Parses lines in which a field of integers, with commas between them, stands between each two literals.

    It gives a column for each field, or None if the text is anything else or has an integer of over 18 digits.
    """
    counts = np.empty((lines, len(literals) - 1), _INT64)
    values = recycler.empty((len(text) // 2 + 1,), _INT64)
    kernel = extension.native if extension.available() else reference
    if not kernel.parse_integer_lines(text, literals, comma, values, counts):
        return None
    starts = np.cumsum(counts).reshape(counts.shape) - counts
    fields = (Ragged.from_spans(values, *spans) for spans in zip(starts.T, counts.T.copy(), strict=True))
    return [Ragged.from_lengths(concatenated(field, _INT64), field.lengths, plain=True) for field in fields]


def join_integer_lists(rows: list[Any], lengths: Indices) -> Indices | None:
    """The members of all the lists, or None if one is not a Python int that fits int64."""
    values = recycler.empty((int(lengths.sum()),), _INT64)
    kernel = extension.native if extension.available() else reference
    return values if kernel.copy_integer_lists(rows, values) else None


def spanned(values: Array, offsets: Array, plain: bool) -> Ragged | None:
    """The rows between int32 or int64 offsets. None unless those rise, and lie within the values."""
    starts, lengths = np.empty(rows := len(offsets) - 1, _INT64), np.empty(rows, _INT64)
    if not (extension.native or reference).find_spans(offsets, len(values), starts, lengths):
        return None
    return Ragged.from_spans(values[offsets.item(0) : offsets.item(-1)], starts, lengths, plain=plain)


def places_by_hash(numbers: Array, salt: int, limit: int, *, below: bool) -> Indices:
    """The places of the integers whose hash is below a limit, or of the others.

    The hash is SplitMix64 without its last step, which changes only the low bits. It must never change.
    """
    places = np.empty(len(numbers), _INT64)
    kernel = extension.native if extension.available() else reference
    return places[: kernel.find_hashes(np.ascontiguousarray(numbers, _INT64), salt, limit, below, places)]
