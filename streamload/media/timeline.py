"""When a video's frames are on show, from as few of its packets as tell that."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from streamload.data.columns import Array
from streamload.media.video_file import VideoFile

if TYPE_CHECKING:
    from av import VideoFrame

_MOST_REORDERED = 16
"""No more frames than these are stored before one that is shown earlier."""


class Shown(NamedTuple):
    """Consecutive frames of a video. Times are seconds from its start."""

    seconds: Array
    """When each goes on show."""
    end: float
    """When the video ends, or infinity if more frames follow."""
    rounding: float
    """By how much the container may have moved a time."""
    frames: Callable[[list[int]], Iterator["VideoFrame"]]
    """Decodes those with these ascending, distinct numbers."""

    def at(self, times: Array) -> Array:
        """The number of the one on show at each time."""
        numbers: Array = np.maximum(0, np.searchsorted(self.seconds, times + self.rounding, "right") - 1)
        return numbers


class Timeline:
    """Finds the frames of an open video by their times."""

    def __init__(self, file: VideoFile) -> None:
        self._file, self._rounding = file, min(file.tick, 1e-3) / 2 + 1e-9

    def end(self) -> float:
        """How long the picture lasts. Most headers have only the longest stream's duration, or a guess."""
        file = self._file
        if file.has_index and file.seconds:
            return file.seconds
        return self.shown(file.seconds or 0, math.inf).end

    def shown(self, start: float, stop: float) -> Shown:
        """At least the frames that are on show from `start` to `stop`. Their decoding may raise `Miscounted`."""
        file = self._file
        if not file.is_timed:  # Times rise in the order of storage, and so do those of the frames that come out.
            packets = [(each.dts, each.duration) for each in file.packets() if each.size]
            return self._counted([tick for tick, _ in packets], packets[-1][1] if packets else None)
        first, last = (file.start + (each + self._rounding) / file.tick for each in (start, stop))
        durations, later, keyframe = dict[int, int | None](), 0, None
        for packet in file.packets(min(first, 2**62)):
            if not packet.size:
                continue
            if packet.pts is None or packet.pts in durations:
                return self.decoded()
            keyframe = packet.pts if keyframe is None else keyframe
            if packet.pts >= keyframe and not packet.is_discard:  # Earlier ones refer to frames before it.
                durations[packet.pts] = packet.duration
            later += packet.pts > last
            if later > _MOST_REORDERED or (later and file.format == "mov" and (packet.dts or 0) > last):
                break
        if not (ticks := sorted(durations)):
            return self.decoded()
        seconds = (np.array(ticks) - file.start) * file.tick
        end = math.inf if later else self._end(seconds, durations[ticks[-1]])
        return Shown(seconds, end, self._rounding, lambda numbers: file.nearest([ticks[each] for each in numbers], 0))

    def decoded(self) -> Shown:
        """All frames, by decoding them, for a file whose packets do not match those."""
        return self._counted(self._file.recount(), None)

    def _counted(self, ticks: list[int | None], last_duration: int | None) -> Shown:
        """All frames, to be found by counting from the start."""
        file = self._file
        if not ticks:
            raise ValueError("it has no frames")
        if None in ticks or len(set(ticks)) < len(ticks):
            seconds, last_duration = np.arange(len(ticks)) / file.rate, None
        else:
            rising = np.sort(np.array(ticks))
            seconds = (rising - (file.start if file.is_timed else rising[0])) * file.tick
        return Shown(seconds, self._end(seconds, last_duration), self._rounding, file.numbered)

    def _end(self, seconds: Array, last_duration: int | None) -> float:
        return float(seconds[-1]) + (last_duration * self._file.tick if last_duration else 1 / self._file.rate)
