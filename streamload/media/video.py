"""The decoder of video: which frames are kept, and how they become pixels."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from streamload import arguments
from streamload.data.columns import Array
from streamload.formats.lerobot import DepthTimes
from streamload.media.crops import Crop
from streamload.media.decoder import Decode, Decoder, Encoded, Header, require
from streamload.media.draws import START, Draws
from streamload.media.frames import depth_codes, display_turn, has_fast_planes, rgb_planes
from streamload.media.video_file import Miscounted, VideoFile
from streamload.storage.file import File

if TYPE_CHECKING:
    from av import VideoFrame

_OPEN_FILES, _OPEN_BYTES = 64, 1 << 29
"""How many idle files a pass keeps open for one field, and about how much memory they may hold."""


class Video(Decoder):
    """Decodes a video to uint8 RGB `[time, channels, height, width]`, upright, for `Dataset.decode`.

    A LeRobot depth camera gives one channel of float32 millimetres instead, which scaling never blends.

    Args:
        frames: How many frames to give; all by default. Alone, they are spread evenly from the first to the last.
        stride: The step between frames. With `frames` they are a clip from a random start, and a video that is too
            short repeats its last frame.
        size: The side of a square, or `(height, width)`.
        crop: "center" scales the short side and cuts the middle. "random" is one random resized crop for the clip.
        root: The folder or URL that relative paths start from.
        max_pixels: A video with larger frames is refused.
        max_seconds: A longer video is refused. It does not apply to a robot's cameras.
        max_bytes: A video is refused if its array would be larger.
    """

    reads_ranges = True
    probed = ("height", "width", "seconds")

    def __init__(
        self,
        *,
        frames: int | None = None,
        stride: int | None = None,
        size: int | tuple[int, int] | None = None,
        crop: str = "center",
        root: str | os.PathLike[str] | None = None,
        max_pixels: int = 8192 * 8192,
        max_seconds: float = 24 * 3600,
        max_bytes: int | str = "2GiB",
    ) -> None:
        require("av")
        super().__init__(root)
        self.frames = arguments.optional_integer("frames", frames)
        self.stride = arguments.optional_integer("stride", stride)
        self.max_pixels = arguments.integer("max_pixels", max_pixels)
        self.max_seconds = arguments.number("max_seconds", max_seconds)
        self.max_bytes = arguments.byte_size("max_bytes", max_bytes)
        self._crop = Crop(size, crop)

    @property
    def random(self) -> bool:
        return self._crop.random or (self.frames is not None and self.stride is not None)

    def decode(self, encoded: Encoded, fields: Mapping[Any, Any], draws: Draws) -> Array:
        with self.running() as decode:
            return decode(encoded, fields, draws)

    @contextmanager
    def running(self) -> Iterator[Decode]:
        with closing(_OpenFiles(self.max_pixels)) as files:
            yield partial(self._decode, files)

    def header(self, encoded: Encoded) -> Header:
        with closing(VideoFile(encoded, self.max_pixels)) as file, file.store_errors():
            seconds = file.seconds or file.count() / file.rate
            return Header(*display_turn(next(file.at([0.0]))).shape(file.size), seconds, file.rate)

    def seconds(self, encoded: Encoded, fields: Mapping[Any, Any]) -> float:
        with closing(VideoFile(encoded, self.max_pixels)) as file, file.store_errors():
            if encoded.times is not None:
                return encoded.times.size / file.rate
            whole = file.seconds or file.count() / file.rate
            return min(whole, self.frames * self.stride / file.rate) if self.frames and self.stride else whole

    def _decode(self, files: "_OpenFiles", encoded: Encoded, fields: Mapping[Any, Any], draws: Draws) -> Array:
        if encoded.times is None:
            with closing(VideoFile(encoded, self.max_pixels)) as file, file.store_errors():
                return self._clip(file, draws)
        if self.frames or self.stride:
            raise ValueError("a camera's frames are chosen by `windows`, so Video takes no frames or stride for it")
        times = np.asarray(encoded.times, np.float64)
        if not times.size or not np.isfinite(times).all():
            raise ValueError(f"the times of a camera's frames must be finite numbers, not {times}")
        distinct, places = np.unique(times.ravel(), return_inverse=True)
        depths = encoded.times.depth.millimetres if isinstance(encoded.times, DepthTimes) else None
        with files.borrow(encoded) as file, file.store_errors():
            clip = self._convert(file, file.at(distinct.tolist()), places, draws, depths)
        return clip.reshape(times.shape + clip.shape[1:])

    def _clip(self, file: VideoFile, draws: Draws) -> Array:
        self._check_seconds(file.seconds or 0)
        count = file.count()
        if file.seconds is None:
            self._check_seconds(count / file.rate)
        try:
            return self._take(file, count, draws)
        except Miscounted:
            return self._take(file, file.recount(), draws)

    def _take(self, file: VideoFile, count: int, draws: Draws) -> Array:
        """The chosen ones of `count` frames."""
        if not count:
            raise ValueError("it has no frames")
        numbers: Array
        if self.frames is None:
            numbers = np.arange(0, count, self.stride or 1)
        elif self.stride is None:
            numbers = np.linspace(0, count - 1, self.frames).round().astype(np.int64)
        else:
            start = int(draws.number(START) * max(1, count - (self.frames - 1) * self.stride))
            numbers = np.minimum(start + self.stride * np.arange(self.frames), count - 1)
        self._check_bytes(len(numbers), self._crop.size or file.size)
        distinct, places = np.unique(numbers, return_inverse=True)
        return self._convert(file, file.numbered(distinct.tolist()), places, draws)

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
