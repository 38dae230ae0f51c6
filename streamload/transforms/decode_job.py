"""Decodes some rows, alike in a worker thread and in a worker process."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from streamload.data.columns import Array
from streamload.kernels import recycler
from streamload.media.decoder import Decoder, Encoded, Media, Rows
from streamload.media.draws import Draws
from streamload.media.masks import Picture
from streamload.media.stretches import TimedDecoder, random_shift, starts_at_random
from streamload.storage.file import Entry

BYTE = np.dtype(np.uint8)
Stamps: TypeAlias = dict[str, tuple[int, int] | None]
"""The size and the time of change of local files, by their paths."""


@dataclass(slots=True)
class Results:
    """Each row's result, unless it is in `stacked`, which is the whole batch's, and what was seen on the way."""

    values: list[Any]
    stacked: Array | None
    fields: list[dict[Any, Any]]
    pictures: Sequence[list[Picture] | None]
    rates: set[int] = field(default_factory=set)
    errors: dict[int, tuple[str | None, Exception]] = field(default_factory=dict)
    """For each row that has failed: its file's name, and the error."""

    @classmethod
    def of(cls, rows: Rows, out: Array | None = None) -> "Results":
        return cls([None] * len(rows.values), out, rows.fields, rows.pictures)


class Work(NamedTuple):
    """What is tried on all rows at once, what is done to each member that it leaves, and to a list's results."""

    together: Callable[[Rows, Any, set[int]], Sequence[int]] | None
    each: Callable[[Encoded, dict[Any, Any], Draws], Any]
    join: Callable[[list[Any]], Any]
    skip: bool

    def run(self, rows: Rows, out: Array | None, stopped: Callable[[], bool] = bool) -> Results:
        """With `out`, the results go into its rows. Unless `skip`, the first error ends the work."""
        results = Results.of(rows, out)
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


class Works:
    """The work of each decoder of one `decode`. `enter` keeps what they open for as long as that lasts."""

    def __init__(
        self, decoders: Sequence[Decoder], skip: bool, enter: Callable[[AbstractContextManager[Any]], Any]
    ) -> None:
        self._works = [Work(each.decode_together, enter(each.running()), each.join, skip) for each in decoders]
        self._timed = {index: each for index, each in enumerate(decoders) if starts_at_random(each)}
        self._skip = skip

    def run(
        self, group: list[int], rows: list[Rows], out: Array | None, stopped: Callable[[], bool] = bool
    ) -> list[Results]:
        """The results of the decoders with these numbers: one, or all that share a random start."""
        if group[0] not in self._timed:
            return [self._works[group[0]].run(rows[0], out, stopped)]
        own = [(self._timed[index], each, Results.of(each)) for index, each in zip(group, rows, strict=True)]
        for row in range(len(rows[0].values)):
            if stopped() or (not self._skip and any(results.errors for _, _, results in own)):
                break
            if all(each.values[row] is not None for each in rows):
                _in_step(own, row)
        return [results for _, _, results in own]


def _in_step(fields: list[tuple[TimedDecoder, Rows, Results]], row: int) -> None:
    """Opens all of a row's files before it draws their start, so that the stretch is whole in each."""
    opened, rooms, made = [], [], dict[int, list[Array]]()
    with ExitStack() as stack:
        try:
            for number, (decoder, rows, results) in enumerate(fields):
                value, made[number] = rows.values[row], []
                for media in value if isinstance(value, list) else [value]:
                    encoded = media.encoded(None, results.rates)
                    stretch = decoder.stretch(encoded, rows.fields[row], Draws(rows.keys[row]))
                    rooms.append(next(stack.enter_context(closing(stretch))))
                    opened.append((number, media, stretch))
            shift = random_shift(Draws(rows.keys[row]), rooms)
            for number, media, stretch in opened:  # noqa: B007  # An error names the file.
                made[number].append(stretch.send(shift))
        except Exception as error:
            fields[number][2].errors[row] = media.name, error
            return
    for (decoder, rows, results), arrays in zip(fields, made.values(), strict=True):
        results.values[row] = decoder.join(arrays) if isinstance(rows.values[row], list) else arrays[0]


def local_files(rows: list[Rows]) -> list[Media]:
    """Those of the rows' values that name a file."""
    values = (value if isinstance(value, list) else [value] for each in rows for value in each.values)
    return [media for value in values for media in value if media and isinstance(media.content, Entry)]


def stamps_of(files: list[Media]) -> Stamps:
    return {each.content.url: _stamp(each.content.url) for each in files if isinstance(each.content, Entry)}


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        return (status := os.stat(path)).st_size, status.st_mtime_ns
    except (OSError, ValueError):
        return None


def load_files(files: list[Media], largest: int) -> bool:
    """Puts the files' bytes in place of their names, unless one is larger than this or cannot be read."""
    if not all(stamp and stamp[0] <= largest for stamp in stamps_of(files).values()):
        return False
    try:
        loaded = [(each, Path(each.content.url).read_bytes()) for each in files if isinstance(each.content, Entry)]
    except OSError:
        return False
    for media, content in loaded:
        media.content = content
    return True


class InProcess:
    """The function of `decode`'s workers. What its decoders keep open stays so for as long as they keep it."""

    def __init__(self, decoders: Sequence[Decoder], skip: bool, *, owns_process: bool) -> None:
        self._decoders, self._skip, self._owns_process, self._open = decoders, skip, owns_process, ExitStack()
        self._works: Works | None = None

    def __call__(
        self, group: list[int], rows: list[Rows], shape: tuple[int, ...] | None, stamps: Stamps
    ) -> list[Results] | None:
        """It gives None on a machine that has other files, or none, under the paths in `stamps`."""
        if any(_stamp(path) != stamp for path, stamp in stamps.items()):
            return None
        if not self._works:
            if self._owns_process:
                recycler.Recycler().serve_this_thread()
            self._works = Works(self._decoders, self._skip, self._open.enter_context)
        return self._works.run(group, rows, recycler.empty(shape, BYTE) if shape else None)

    def close(self) -> None:
        """For an executor of threads, which runs this very object."""
        self._works = None
        self._open.close()
