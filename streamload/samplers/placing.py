"""Where samples go in packed batches. It works on their sizes alone.

A line is one row of a packed batch, and lines are numbered through all the batches of a pool.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from streamload.data.columns import Array, Indices, Ragged
from streamload.kernels import extension, reference
from streamload.samplers.group import members

_TRIED = sorted({int(1.3**power) for power in range(48)})
"""These of the totals that the rest of a batch has room for are tried, from the largest down, before it is padded."""


class TooLargeError(Exception):
    """A group does not fit an empty batch."""

    def __init__(self, group: int) -> None:
        self.group = group


class Segments(NamedTuple):
    """Pieces of samples, in the order of their slots."""

    samples: Indices
    starts: Indices
    """Where each begins in its sample."""
    sizes: Indices
    slots: Indices
    """Where each begins in the lines laid end to end."""


@dataclass(frozen=True)
class Grid:
    """Batches of `batch_size` lines of `length`."""

    length: int
    batch_size: int
    spare: int | None
    """How many segments of a batch may stop short of their line's end, if that is limited.

    Every line ends with one segment, of a sample or of padding, so a batch has `batch_size` segments and these.
    """

    def fit_whole(self, lengths: Indices) -> Segments:
        """Takes samples in order while they fit, then closes each gap with the longest later samples that do."""
        lengths, (order, slots) = np.ascontiguousarray(lengths, np.int64), np.empty((2, len(lengths)), np.int64)
        spare = len(lengths) if self.spare is None else self.spare
        (extension.native or reference).fit_whole(lengths, self.length, self.batch_size, spare, order, slots)
        return Segments(order, np.zeros(len(order), np.int64), lengths.take(order), slots)

    def fit_groups(self, groups: Ragged) -> tuple[Indices, Indices]:
        """Like `fit_whole`, for groups of sizes that follow each other within a batch, if need be over several lines.

        It gives the order of the groups, and the slots of their members in that order.
        """
        sizes, totals = [each.tolist() for each in groups.views()], groups.sums()
        queues = {int(totals[alike[0]]): alike[::-1].tolist() for alike in members(totals)}
        total_of, available, placed = totals.tolist(), sorted(queues), bytearray(len(sizes))
        order, slots = list[int](), list[int]()
        area, front, at, spare = self.length * self.batch_size, 0, 0, 0.0
        while available:
            while placed[front]:
                front += 1
            if is_empty := not at % area:
                spare = math.inf if self.spare is None else self.spare
            room, in_batch = self.length - at % self.length, bisect_right(available, area - at % area)
            in_line = 0 if is_empty or total_of[front] <= room else bisect_right(available, room)
            others = (
                () if is_empty else (available[in_batch - each] for each in _TRIED[: bisect_right(_TRIED, in_batch)])
            )
            for total in chain(available[max(0, in_line - 1) : in_line], [total_of[front]], others):
                if found := self._slots_from(at, sizes[queues[total][-1]], spare):
                    break
            else:
                if is_empty:
                    raise TooLargeError(front)
                at += -at % area
                continue
            order.append(group := queues[total].pop())
            if not queues[total]:
                del available[bisect_right(available, total) - 1]
            own, at, spare = found
            placed[group], slots[len(slots) :] = 1, own
        return np.array(order), np.array(slots)

    def _slots_from(self, at: int, sizes: list[int], spare: float) -> tuple[list[int], int, float] | None:
        """The slots of sizes in turn, their end, and what is then spare. None if the batch has no room for them."""
        area, slots = self.length * self.batch_size, []
        end = at - at % area + area
        for size in sizes:
            slots.append(at := at if at % self.length + size <= self.length else at + -at % self.length)
            spare -= bool((at := at + size) % self.length)
        return (slots, at, spare) if at <= end and spare >= 0 else None

    def cut_stream(self, lengths: Indices, whole: Array) -> Segments:
        """Lays the samples end to end and cuts them into lines. One that is marked `whole` is a line by itself.

        A whole sample goes before the line that is being filled when it comes. In each batch the whole ones then come
        first, since a sample that goes on in the next batch must come last.
        """
        uncut = np.flatnonzero(whole)
        cut = np.flatnonzero(~whole) if len(uncut) else slice(None)
        reached = np.cumsum(np.where(whole, 0, lengths) if len(uncut) else lengths)
        stops, total = reached[cut], int(reached[-1])
        starts = stops - lengths[cut]
        if self.spare is None:
            borders, lines, whole_lines = self._full_lines(total, reached[uncut])
        else:
            borders, lines, whole_lines = self._limited_lines(starts, stops, total, reached[uncut], self.spare)
        # Lines are far fewer than samples, so the work is done for each line where it can be.
        holders = np.searchsorted(stops, borders, "right")
        inside = starts[holders] < borders
        places, samples = holders[inside] + 1, np.arange(len(lengths))[cut]
        begins, offsets = np.insert(starts, places, borders[inside]), np.zeros(len(starts) + len(places), np.int64)
        firsts = holders + inside.cumsum()
        offsets[firsts] = borders - starts[holders]
        slots = begins + np.repeat(lines * self.length - borders, np.diff(firsts, append=len(begins)))
        segments = Segments(
            np.insert(samples, places, samples[places - 1]), offsets, np.diff(begins, append=total), slots
        )
        if not len(uncut):
            return segments
        others = Segments(uncut, np.zeros_like(uncut), lengths[uncut], whole_lines * self.length)
        order = np.argsort(np.append(others.slots, slots))
        return Segments(*(np.append(*each)[order] for each in zip(others, segments, strict=True)))

    def _full_lines(self, total: int, due: Indices) -> tuple[Indices, Indices, Indices]:
        """Where the stream's lines begin in it, their numbers, and those of the whole samples that come at `due`."""
        borders, due = np.arange(0, total, self.length), due // self.length
        is_cut = np.ones(len(borders) + len(due), bool)
        is_cut[due + np.arange(len(due))] = False
        moved = np.argsort(np.lexsort((is_cut, np.arange(len(is_cut)) // self.batch_size)))
        return borders, moved[is_cut], moved[~is_cut]

    def _limited_lines(
        self, starts: Indices, stops: Indices, total: int, due: Indices, spare: int
    ) -> tuple[Indices, Indices, Indices]:
        """Like `_full_lines`, but a batch ends before the segment that would be one too many."""
        length, batch_size = self.length, self.batch_size
        borders: list[int] = []
        lines: list[int] = []
        whole_lines: list[int] = []
        start = first_line = 0
        while start < total or len(whole_lines) < len(due):
            coming = due[len(whole_lines) :][:batch_size]
            wholes = int((np.maximum(0, coming - start) // length + np.arange(len(coming)) < batch_size).sum())
            stop = min(total, start + (batch_size - wholes) * length)
            low, high = stops.searchsorted((start, stop), "right")
            short = low + np.flatnonzero((stops[low:high] - start) % length)
            if len(short) > spare:
                sample = short[spare]
                stop = int(max(starts[sample], stops[sample] - (stops[sample] - start) % length))
            own = range(start, stop, length)
            borders += own
            whole_lines += range(first_line, first_line + wholes)
            lines += range(first_line + wholes, first_line + wholes + len(own))
            start, first_line = stop, first_line + batch_size
        return np.array(borders, np.int64), np.array(lines, np.int64), np.array(whole_lines, np.int64)
