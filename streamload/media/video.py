"""The decoder of video: which frames are kept, and how they become pixels."""

import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from streamload import arguments
from streamload.data.columns import Array
from streamload.formats.lerobot import DepthTimes
from streamload.media.crops import RATIO, SCALE, Crop
from streamload.media.decoder import Decode, Encoded, Header, require
from streamload.media.draws import START, Draws
from streamload.media.frames import depth_codes, display_turn, has_fast_planes, rgb_planes
from streamload.media.stretches import Stretch, TimedDecoder
from streamload.media.timeline import Shown, Timeline
from streamload.media.video_file import Miscounted, VideoFile
from streamload.storage.file import File

if TYPE_CHECKING:
    from av import VideoFrame

_OPEN_FILES, _OPEN_BYTES = 64, 1 << 29
"""How many idle files a pass keeps open for one field, and about how much memory they may hold."""
_CHOSEN_BY_WINDOWS = "a camera's frames are chosen by `windows`, so Video takes no frames or stride, or times, for it"


class Video(TimedDecoder):
    """Decodes a video to uint8 RGB `[time, channels, height, width]`, upright, for `Dataset.decode`.

    A LeRobot depth camera gives one channel of float32 millimetres instead, which scaling never blends.

    Args:
        fps: Frames a second: frame `i` is the one on show at `offset + i / fps` seconds, also at a variable frame rate.
        offset: The seconds to skip, or the field that has them. A missing or null field skips nothing.
        duration: The most seconds to take, or the field that has them. A missing or null field takes the rest.
        start: `"random"` takes `duration` seconds from a random place after `offset`, whole where that is possible.
            The decoders of one `decode` share that place, so a clip's sound fits its frames.
        frames: How many frames to give; all by default. Without `fps` or `stride`, they are spread evenly from the
            first to the last. With either, a video that is too short repeats its last frame.
        stride: The step between frames. With `frames` they are a clip from a random start.
        size: As for `Image`, and so are `crop`, `resize`, `scale`, `ratio` and `flip`. A clip has one crop and flip.
        root: The folder or URL that relative paths start from.
        max_pixels: A video with larger frames is refused.
        max_seconds: A longer video, or part of one, is refused. It does not apply to a robot's cameras.
        max_bytes: A video is refused if its array would be larger.
    """

    reads_ranges = True
    probed = ("height", "width", "seconds")

    def __init__(
        self,
        *,
        fps: float | None = None,
        offset: float | str | None = None,
        duration: float | str | None = None,
        start: Literal["random"] | None = None,
        frames: int | None = None,
        stride: int | None = None,
        size: int | tuple[int, int] | None = None,
        crop: Literal["center", "random"] = "center",
        resize: int | None = None,
        scale: tuple[float, float] = SCALE,
        ratio: tuple[float, float] = RATIO,
        flip: bool = False,
        root: str | os.PathLike[str] | None = None,
        max_pixels: int = 8192 * 8192,
        max_seconds: float = 24 * 3600,
        max_bytes: int | str = "2GiB",
    ) -> None:
        require("av")
        self.fps = None if fps is None else arguments.number("fps", float(fps) if isinstance(fps, Fraction) else fps)
        self.frames = arguments.optional_integer("frames", frames)
        self.stride = arguments.optional_integer("stride", stride)
        if self.fps and self.stride:
            raise ValueError("fps and stride both set the step between frames; give one of them")
        self._most_seconds = self.frames / self.fps if self.frames and self.fps else math.inf
        super().__init__(
            root, offset, self._most_seconds if self.frames and self.fps and duration is None else duration, start
        )
        self._is_timed = any(option is not None for option in (fps, offset, duration))
        self.max_pixels = arguments.integer("max_pixels", max_pixels)
        self.max_seconds = arguments.number("max_seconds", max_seconds)
        self.max_bytes = arguments.byte_size("max_bytes", max_bytes)
        self._crop = Crop(size, crop, resize=resize, scale=scale, ratio=ratio, flip=flip)

    @property
    def random(self) -> bool:
        return super().random or self._crop.random or self.draws_its_own_start

    @property
    def draws_its_own_start(self) -> bool:
        return self.start is None and self.frames is not None and self.stride is not None

    def decode(self, encoded: Encoded, fields: Mapping[Any, Any], draws: Draws) -> Array:
        with self.running() as decode:
            return decode(encoded, fields, draws)

    @contextmanager
    def running(self) -> Iterator[Decode]:
        with closing(_OpenFiles(self.max_pixels)) as files:
            yield partial(self._decode, files)

    def header(self, encoded: Encoded) -> Header:
        with closing(VideoFile(encoded, self.max_pixels)) as file, file.store_errors():
            first = file.first_frame()  # Only a frame tells how it is turned.
            return Header(*display_turn(first).shape((first.height, first.width)), Timeline(file).end(), file.rate)

    def seconds(self, encoded: Encoded, fields: Mapping[Any, Any]) -> float:
        with closing(VideoFile(encoded, self.max_pixels)) as file, file.store_errors():
            if encoded.times is not None:
                return encoded.times.size / file.rate
            offset, duration = self._span(fields)
            whole = max(0, min(duration, (file.seconds or file.count() / file.rate) - offset))
            return min(whole, self.frames * self.stride / file.rate) if self.frames and self.stride else whole

    def _span(self, fields: Mapping[Any, Any]) -> tuple[float, float]:
        offset, duration = self.span(fields)
        return offset, min(duration or math.inf, self._most_seconds)

    def stretch(self, encoded: Encoded, fields: Mapping[Any, Any], draws: Draws) -> Stretch:
        if encoded.times is not None:
            raise ValueError(_CHOSEN_BY_WINDOWS)
        with closing(VideoFile(encoded, self.max_pixels)) as file, file.store_errors():
            timeline, (offset, duration) = Timeline(file), self._span(fields)
            self._check_seconds(min(duration, (file.seconds or 0) - offset))
            shift = yield timeline.end() - offset - duration if self.start else 0
            if self._is_timed:
                take = partial(self._part, file, offset + shift, duration, bool(shift), draws)
                try:
                    clip = take(timeline.shown(offset + shift, offset + shift + duration))
                except Miscounted:
                    clip = take(timeline.decoded())
            else:
                clip = self._whole(file, draws)
        yield clip

    def _decode(self, files: "_OpenFiles", encoded: Encoded, fields: Mapping[Any, Any], draws: Draws) -> Array:
        if encoded.times is None:
            return super().decode(encoded, fields, draws)
        if self.frames or self.stride or self._is_timed:
            raise ValueError(_CHOSEN_BY_WINDOWS)
        times = np.asarray(encoded.times, np.float64)
        if not times.size or not np.isfinite(times).all():
            raise ValueError(f"the times of a camera's frames must be finite numbers, not {times}")
        distinct, places = np.unique(times.ravel(), return_inverse=True)
        depths = encoded.times.depth.millimetres if isinstance(encoded.times, DepthTimes) else None
        with files.borrow(encoded) as file, file.store_errors():
            clip = self._convert(file, file.at(distinct.tolist()), places, draws, depths)
        return clip.reshape(times.shape + clip.shape[1:])

    def _whole(self, file: VideoFile, draws: Draws) -> Array:
        count = file.count()
        if file.seconds is None:
            self._check_seconds(count / file.rate)
        try:
            return self._take(file, file.numbered, self._chosen(count, draws), draws)
        except Miscounted:
            return self._take(file, file.numbered, self._chosen(len(file.recount()), draws), draws)

    def _part(
        self, file: VideoFile, start: float, duration: float, is_whole: bool, draws: Draws, shown: Shown
    ) -> Array:
        """The clip from `start` seconds on. If it `is_whole`, a header's end was trusted to lie after it."""
        if not is_whole:
            duration = min(duration, shown.end - shown.rounding - start)
        if duration <= 0:
            raise ValueError(f"it has no frames from {start:g} seconds on: it ends at {shown.end:g}")
        self._check_seconds(duration)
        if self.fps:
            count = max(1, math.ceil(round(duration * self.fps, 6)))
            self._check_bytes(self.frames or count, self._size(file))
            numbers = shown.at(start + np.minimum(np.arange(self.frames or count), count - 1) / self.fps)
        else:
            # The end moves back to a frame's start as the start does, so at a steady rate all clips are equally long.
            first = int(shown.at(np.array([start]))[0])
            stop = start + duration - min(start - shown.seconds[first], 1 / file.rate) - 2 * shown.rounding
            numbers = first + self._chosen(max(1, int(np.searchsorted(shown.seconds, stop)) - first), draws)
        return self._take(file, shown.frames, numbers, draws)

    def _chosen(self, count: int, draws: Draws) -> Array:
        """The numbers of those among so many frames that `frames` and `stride` ask for."""
        if not count:
            raise ValueError("it has no frames")
        if self.frames is None:
            return np.arange(0, count, self.stride or 1)
        if self.stride is None:
            return np.linspace(0, count - 1, self.frames).round().astype(np.int64)
        start = int(draws.number(START) * max(1, count - (self.frames - 1) * self.stride))
        return np.minimum(start + self.stride * np.arange(self.frames), count - 1)

    def _take(
        self, file: VideoFile, frames: Callable[[list[int]], Iterator["VideoFrame"]], numbers: Array, draws: Draws
    ) -> Array:
        self._check_bytes(len(numbers), self._size(file))
        distinct, places = np.unique(numbers, return_inverse=True)
        return self._convert(file, frames(distinct.tolist()), places, draws)

    def _size(self, file: VideoFile) -> tuple[int, int]:
        """About that of a frame of the result, by the header."""
        return self._crop.size or (self._crop.resized(file.size) if all(file.size) else file.size)

    def _check_seconds(self, seconds: float) -> None:
        if seconds > self.max_seconds:
            raise ValueError(f"it lasts {seconds:g} seconds, more than max_seconds={self.max_seconds:g}")

    def _convert(
        self,
        file: VideoFile,
        frames: Iterator["VideoFrame"],
        places: Array,
        draws: Draws,
        depths: Array | None = None,
    ) -> Array:
        """Converts each frame once. `places` says for each row of the result which of the frames it shows.

        For a depth camera, `depths` has the millimetres for each code.
        """
        rows: dict[int, list[int]] = {}
        for row, number in enumerate(places.tolist()):
            rows.setdefault(number, []).append(row)
        for number, frame in enumerate(frames):
            if number == 0:
                # A stream may change its size midway. Later frames are scaled to that of the first.
                height, width, turn = frame.height, frame.width, display_turn(frame)
                cut = self._crop.cut(turn.shape((height, width)), draws)
                size = cut.size
                channels, dtype = (3, np.dtype(np.uint8)) if depths is None else (1, depths.dtype)
                self._check_bytes(len(places), size, channels * dtype.itemsize)
                clip = np.empty((len(places), channels, *size), dtype)
            row, *repeats = rows[number]
            if depths is not None:
                # To blend depths would put points between an object and what lies behind it.
                codes = cut.nearest(turn.upright(depth_codes(frame, height, width)))
                clip[row] = depths.take(codes, mode="clip").transpose(2, 0, 1)
            elif cut.is_whole and (frame.height, frame.width) == (height, width) and has_fast_planes(frame):
                for channel, plane in enumerate(rgb_planes(frame, file.reformatter)):
                    clip[row, channel] = turn.upright(plane)
            else:
                pixels = file.reformatter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()
                clip[row] = cut.planes(turn.upright(pixels))
            if repeats:
                clip[repeats] = clip[row]
        return clip

    def _check_bytes(self, frames: int, size: tuple[int, int], pixel_bytes: int = 3) -> None:
        if (needed := frames * pixel_bytes * size[0] * size[1]) > self.max_bytes:
            raise ValueError(
                f"its {frames} frames would take {needed} bytes, more than max_bytes={self.max_bytes}: "
                "ask for fewer `frames` or a smaller `size`"
            )


class _OpenFiles:
    """The idle open files of a pass. Two threads that want one file at once each get their own."""

    def __init__(self, max_pixels: int) -> None:
        self._max_pixels, self._lock, self._closed = max_pixels, threading.Lock(), False
        self._idle: list[tuple[object, VideoFile, int]] = []
        """Each file's key, the file and about how many bytes it holds, from the least recently used on."""

    @contextmanager
    def borrow(self, encoded: Encoded) -> Iterator[VideoFile]:
        """An open file for this thread alone. After an error it is closed, since its state is unknown."""
        content = encoded.content
        key = (content.name, content.version, content.size) if isinstance(content, File) else None
        with self._lock:
            place = next((place for place, idle in enumerate(self._idle) if idle[0] == key), None)
            file = None if place is None else self._idle.pop(place)[1]
        file = file or VideoFile(encoded, self._max_pixels)
        surplus = [file]
        try:
            yield file
            with self._lock:
                if key is not None and not self._closed:
                    self._idle.append((key, surplus.pop(), file.held_bytes))
                while len(self._idle) > _OPEN_FILES or sum(idle[2] for idle in self._idle[1:]) > _OPEN_BYTES:
                    surplus.append(self._idle.pop(0)[1])
        finally:
            for each in surplus:
                each.close()

    def close(self) -> None:
        with self._lock:
            self._closed, idle, self._idle = True, self._idle, []
        for _, file, _ in idle:
            file.close()
