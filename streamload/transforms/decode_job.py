"""Decodes some rows of one field, alike in a worker thread and in a worker process."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from streamload.data.columns import Array
from streamload.kernels import recycler
from streamload.media.decoder import Decode, Decoder, Media, Rows
from streamload.media.draws import Draws
from streamload.media.masks import Picture

BYTE = np.dtype(np.uint8)


@dataclass(slots=True)
class Results:
    """Each row's result, unless it is in `stacked`, which is the whole batch's, and what was seen on the way."""

    values: list[Any]
    stacked: Array | None
    pictures: Sequence[list[Picture] | None]
    rates: set[int] = field(default_factory=set)
    errors: dict[int, tuple[str | None, Exception]] = field(default_factory=dict)
    """For each row that has failed: its file's name, and the error."""


class Work(NamedTuple):
    """What is tried on all rows at once, what is done to each member that it leaves, and to a list's results."""

    together: Callable[[Rows, Any, set[int]], Sequence[int]] | None
    each: Decode
    join: Callable[[list[Any]], Any]
    skip: bool

    def run(self, rows: Rows, out: Array | None, stopped: Callable[[], bool] = bool) -> Results:
        """With `out`, the results go into its rows. Unless `skip`, the first error ends the work."""
        results = Results([None] * len(rows.values), out, rows.pictures)
        left: Sequence[int] = range(len(rows.values))
        target = results.values if out is None else out
        if self.together and rows.pictures[0] is None and set(map(type, rows.values)) == {Media}:
            left = self.together(rows, target, results.rates)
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
                target[row] = self.join(made) if isinstance(value, list) else made[0]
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
                Work(each.decode_together, self._open.enter_context(each.running()), each.join, self._skip)
                for each in self._decoders
            ]
        return self._works[index].run(rows, recycler.empty(shape, BYTE) if shape else None)
