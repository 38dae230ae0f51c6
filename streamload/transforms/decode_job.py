"""Decodes some rows of one field, alike in a worker thread and in a worker process."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from streamload.data.columns import Array
from streamload.kernels import recycler
from streamload.media.decoder import Decode, Decoder, Media
from streamload.media.draws import Draws
from streamload.media.masks import Picture

BYTE = np.dtype(np.uint8)


class Rows(NamedTuple):
    """What is known of each row. A value that is a list, as windows give, has several encoded members."""

    values: list[Any]
    """A `Media` or a list of them, or None for a row that has failed already."""
    fields: list[dict[Any, Any]]
    keys: list[int]
    pictures: Sequence[list[Picture] | None]

    def part(self, rows: slice) -> "Rows":
        return Rows(self.values[rows], self.fields[rows], self.keys[rows], self.pictures[rows])


@dataclass(slots=True)
class Results:
    """Each row's result, unless `stacked` has them all, and what was seen on the way."""

    values: list[Any]
    stacked: Array | None
    pictures: Sequence[list[Picture] | None]
    rates: set[int] = field(default_factory=set)
    errors: dict[int, tuple[str | None, Exception]] = field(default_factory=dict)
    """For each row that has failed: its file's name, and the error."""


class Work(NamedTuple):
    """What is done to each member, and to the results of a list's members."""

    decoder: Decoder
    each: Decode
    join: Callable[[list[Any]], Any]
    skip: bool

    def run(self, rows: Rows, out: Array | None, stopped: Callable[[], bool] = bool) -> Results:
        """With `out`, the results go into its rows. Unless `skip`, the first error ends the work."""
        results = Results([None] * len(rows.values), out, rows.pictures)
        left: Sequence[int] = range(len(rows.values))
        if out is not None and rows.pictures[0] is None:
            left = self.decoder.decode_together(rows.values, rows.keys, out)
        for row in left:
            if stopped() or (results.errors and not self.skip):
                break
            if (value := rows.values[row]) is None:
                continue
            made, draws = [], Draws(rows.keys[row])
            media: Media | None = None
            try:
                for media in value if isinstance(value, list) else [value]:
                    made.append(self.each(media.encoded(rows.pictures[row], results.rates), rows.fields[row], draws))
                (results.values if out is None else out)[row] = self.join(made) if isinstance(value, list) else made[0]
            except Exception as error:
                results.errors[row] = media.name if media else None, error
        return results


class InProcess:
    """The function of `decode`'s worker processes. What its decoders keep open stays so until the process ends."""

    def __init__(self, decoders: Sequence[Decoder], skip: bool) -> None:
        self._decoders, self._skip, self._works, self._open = decoders, skip, list[Work](), ExitStack()

    def __call__(self, index: int, rows: Rows, shape: tuple[int, ...] | None) -> Results:
        if not self._works:
            recycler.Recycler().serve_this_thread()
            self._works = [
                Work(each, self._open.enter_context(each.running()), each.join, self._skip) for each in self._decoders
            ]
        return self._works[index].run(rows, recycler.empty(shape, BYTE) if shape else None)
