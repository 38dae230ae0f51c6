"""An open video: how many frames it has, when each is shown, and the cheapest way to exactly the frames wanted."""

import io
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

from streamload.media.decoder import Encoded, check_store, open_container

if TYPE_CHECKING:
    from av import VideoFrame

# Playlists, lists of files and the like are left out, and so is every protocol, so a video can open nothing else.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif", "protocol_whitelist": "none"}
_TIMED = ("mov", "matroska", "mpegts", "flv")
"""The containers in which each packet of video has the time of its frame."""
_REORDERED = 32
"""No frame is stored further than this from its place in the order of showing."""
_SMALL = 1 << 18
"""All the packets of a file up to this size are listed, even if it has an index."""


class Miscounted(ValueError):
    """The decoder did not give a frame for each packet."""


class VideoFile:
    """The main video stream of a file. One thread uses it at a time, and no result depends on an earlier call."""

    def __init__(self, encoded: Encoded, max_pixels: int) -> None:
        from av.video.reformatter import VideoReformatter

        self._encoded, self._max_pixels = encoded, max_pixels
        self._stamps: list[int] | None = None
        """When each frame is shown, in ticks and in order, if the packets were listed and can be trusted."""
        self._keyframes: list[int] = []
        self._indexed = False
        self._shown: list[int] = []
        """The places in the index of the frames that no edit list hides."""
        self.reformatter = VideoReformatter()
        """It is kept with the file, because setting one up costs as much as converting a frame."""
        self._open()

    def _open(self) -> None:
        import av

        self._file = self._encoded.open()
        check_length(self._file, self._encoded.size)
        # Opening decodes a frame. Decoders count their padding as pixels, so theirs is only a second line of defence.
        limit = {"max_pixels": str(min(2 * self._max_pixels + (1 << 20), (1 << 31) - 1))}
        with self.store_errors():
            try:
                self._container = open_container(self._file, options=limit, container_options=_OPTIONS)
            except (av.FFmpegError, OSError) as error:
                raise ValueError("it is damaged, or is not a video in a container such as mp4, mkv or avi") from error
        try:
            self._choose_stream()
        except BaseException:
            self.close()
            raise
        self._stream.codec_context.options = limit
        self._stream.codec_context.thread_count = 1
        self._at_start = True

    def _choose_stream(self) -> None:
        from av.stream import Disposition

        streams = [each for each in self._container.streams.video if not each.disposition & Disposition.attached_pic]
        if not streams:
            raise ValueError("it has no video stream")
        self._stream = stream = streams[0]
        if stream.codec_context is None or not stream.time_base:
            raise ValueError("PyAV has no decoder for its video stream")
        self._check_pixels(stream.codec_context.width, stream.codec_context.height)
        self._format = self._container.format.name.split(",")[0]
        self._tick, self._start = float(stream.time_base), stream.start_time or 0
        self.rate = float(stream.average_rate or stream.guessed_rate or 25)
        index = stream.index_entries
        if self._format == "mov" and len(index) and index[-1].pos + index[-1].size > self._encoded.size:
            raise ValueError("it is truncated: its index lists frames past its end")

    def _check_pixels(self, width: int, height: int) -> None:
        if width * height > self._max_pixels:
            raise ValueError(f"its frames have {width} x {height} pixels, more than max_pixels={self._max_pixels}")

    def close(self) -> None:
        self._container.close()
        self._file.close()

    @contextmanager
    def store_errors(self) -> Iterator[None]:
        """Raises the store's error, which FFmpeg may have taken for damage or for the end of the file."""
        try:
            yield
        finally:
            check_store(self._file)

    @property
    def seconds(self) -> float | None:
        """The duration in the header, which a recording that was never finished lacks."""
        if self._stream.duration:
            return self._stream.duration * self._tick
        if not self._container.duration:
            return None
        # Matroska's duration is the time at which it ends.
        return self._container.duration / 1e6 - (self._start * self._tick if self._format == "matroska" else 0)

    @property
    def size(self) -> tuple[int, int]:
        """The height and width in the header, before any rotation."""
        return self._stream.codec_context.height, self._stream.codec_context.width

    @property
    def held_bytes(self) -> int:
        """A guess at its memory: a few frames, the index, and the bytes last read."""
        height, width = self.size
        return 8 * height * width + 40 * len(self._stream.index_entries) + min(self._encoded.size, 1 << 22)

    def count(self) -> int:
        """The number of frames, by the index or by the packets. The count in a header is often wrong."""
        stream, index = self._stream, self._stream.index_entries
        # Of a file in fragments, the index may have only the first.
        if self._format == "mov" and self._encoded.size > _SMALL and stream.frames and len(index) and stream.duration:
            self._indexed = index[0].is_keyframe and (stream.duration - index[-1].timestamp) * self._tick < 1
        if self._indexed:
            self._shown = [place for place, entry in enumerate(index) if not entry.is_discard]
            return len(self._shown)
        self._rewind()
        stamps, packets = [], 0
        for packet in self._container.demux(stream):
            if packet.size and not packet.is_discard:
                packets += 1
                if packet.pts is not None:
                    stamps.append(packet.pts)
            if packet.is_keyframe and packet.pts is not None:
                self._keyframes.append(packet.pts)
        self._keyframes.sort()
        # VP8 has packets that show nothing, and frames before the first keyframe may not decode.
        timed = self._format in _TIMED and stream.codec_context.name != "vp8" and len(set(stamps)) == packets
        if timed and stamps and self._keyframes and self._keyframes[0] <= min(stamps):
            self._stamps = sorted(stamps)
        return packets

    def recount(self) -> int:
        """The number of frames, by decoding them all. From now on frames are found by counting from the start."""
        self._stamps, self._indexed = None, False
        self._rewind()
        return sum(1 for _ in self._container.decode(self._stream))

    def numbered(self, numbers: Sequence[int]) -> Iterator["VideoFrame"]:
        """The frames with these ascending, distinct numbers. `count` or `recount` comes first."""
        if self._indexed:
            yield from self._nearest(self._look_up(numbers), 0)
        elif self._stamps is not None:
            yield from self._nearest([self._stamps[number] for number in numbers], 0)
        else:
            self._rewind()
            wanted = set(numbers)
            for number, frame in enumerate(map(self._checked, self._container.decode(self._stream))):
                if number in wanted:
                    yield frame
                if number == numbers[-1]:
                    return
            raise Miscounted("it has fewer frames than packets")

    def at(self, times: Sequence[float]) -> Iterator["VideoFrame"]:
        """The frames nearest these ascending seconds, which count from the first frame."""
        reach = 0.5 / self.rate + 1e-3  # Matroska rounds times to milliseconds.
        return self._nearest([self._start + time / self._tick for time in times], reach / self._tick)

    def _look_up(self, numbers: Sequence[int]) -> list[int]:
        """When these frames are shown. The index has only the order of storage, so the packets around them are read."""
        index, shown = self._stream.index_entries, self._shown
        runs: list[tuple[int, int, list[int]]] = []
        for number in numbers:
            first, last = shown[max(0, number - _REORDERED)], shown[min(number + _REORDERED, len(shown) - 1)]
            while not (runs and first <= runs[-1][1]) and not index[first].is_keyframe:
                first -= 1
            if runs and first <= runs[-1][1]:
                runs[-1][2].append(number)
                runs[-1] = runs[-1][0], last, runs[-1][2]
            else:
                runs.append((first, last, [number]))
        found = []
        for first, last, run in runs:
            start, stop, stamps = index[first].timestamp, index[last].timestamp, []
            self._seek(start)
            for packet in self._container.demux(self._stream):
                if packet.dts is None or packet.pts is None or packet.dts > stop:
                    break
                if packet.dts >= start and not packet.is_discard:
                    stamps.append(packet.pts)
            before = bisect_left(shown, first)
            if not len(stamps) == len(set(stamps)) == bisect_right(shown, last) - before:
                raise Miscounted("its packets do not agree with its index")
            stamps.sort()
            found += [stamps[number - before] for number in run]
        return found

    def _nearest(self, targets: Sequence[float], reach: float) -> Iterator["VideoFrame"]:
        """For each of these ascending ticks the nearest frame, which must be within `reach`."""
        slack = reach / 10  # A frame this close is taken without a look at the next.
        frames: Iterator[VideoFrame] = iter(())
        before = after = None
        for target in targets:
            if after is None or _stamp(after) < self._keyframe_before(target + slack):
                frames, after = self._decode_from(target + slack, targets, reach)
                before = None
            while after is not None and _stamp(after) < target - slack:
                before, after = after, next(frames, None)
            near = [frame for frame in (before, after) if frame is not None and abs(_stamp(frame) - target) <= reach]
            if not near:
                raise Miscounted(f"it has no frame at {(target - self._start) * self._tick:.4f} seconds")
            yield min(near, key=lambda frame: abs(_stamp(frame) - target))

    def _keyframe_before(self, tick: float) -> float:
        if self._keyframes:
            return self._keyframes[max(0, bisect_right(self._keyframes, tick) - 1)]
        index = self._stream.index_entries
        place = index.search_timestamp(int(tick))
        return index[place].timestamp if place >= 0 else -float("inf")

    def _decode_from(
        self, tick: float, targets: Sequence[float], reach: float
    ) -> tuple[Iterator["VideoFrame"], "VideoFrame | None"]:
        """The later frames, and the first, from a keyframe at or before `tick`, or else from the start."""
        # A seek may land too late: containers seek by the order of storage, and MPEG-TS knows nothing of keyframes.
        position, step = self._keyframe_before(tick) if self._keyframes else tick, 0.25 / self._tick
        while True:
            self._seek(int(position))
            frames = self._decode(targets, reach, tick)
            if (first := next(frames, None)) is not None and _stamp(first) <= tick:
                return frames, first
            if position < self._start:
                break
            position, step = position - step, 2 * step
        self._rewind()
        frames = self._decode(targets, reach, float("inf"))
        return frames, next(frames, None)

    def _decode(self, targets: Sequence[float], reach: float, latest: float) -> Iterator["VideoFrame"]:
        """Frames from the next keyframe on, unless that is shown after `latest`. Unwanted ones may be left out."""
        codec, started = self._stream.codec_context, False
        # Only in H.264 is a frame that is marked as no reference sure to be none. HEVC's upper layers may use it.
        can_skip = codec.name == "h264"
        for packet in self._container.demux(self._stream):
            stamp = packet.pts
            if not started and packet.size:
                if not packet.is_keyframe:
                    continue
                if stamp is not None and stamp > latest:
                    return
                started = True
            if can_skip and stamp is not None:
                wanted = bisect_left(targets, stamp - reach) < bisect_right(targets, stamp + reach)
                codec.skip_frame = "DEFAULT" if wanted else "NONREF"
            yield from map(self._checked, codec.decode(packet))

    def _seek(self, tick: int) -> None:
        import av

        try:
            self._container.seek(tick, stream=self._stream)
            self._at_start = False
        except av.FFmpegError:  # Some containers cannot seek to before their first keyframe.
            self._rewind()

    def _rewind(self) -> None:
        """Goes to the first packet, to read on from there. Only opening the file anew does so in every container."""
        if not self._at_start:
            with self.store_errors():
                self.close()
            self._open()
        self._at_start = False

    def _checked(self, frame: "VideoFrame") -> "VideoFrame":
        """Frames that are not kept are checked too, because later ones are predicted from them."""
        self._check_pixels(frame.width, frame.height)
        if frame.is_corrupt:
            raise ValueError("it is damaged: a frame decodes only in part")
        return frame


def _stamp(frame: "VideoFrame") -> int:
    if frame.pts is None:
        raise Miscounted("its frames have no times")
    return frame.pts


def check_length(file: BinaryIO, size: int) -> None:
    """Looks for a cut in Matroska, AVI and MPEG-TS, as FFmpeg takes that for the end."""
    head, stated = file.read(1024), 0
    # The packets of MPEG-TS begin with a G. Blu-ray and camcorders put four bytes before each, and DVB sixteen after.
    for before, step in ((0, 188), (4, 192), (0, 204)):
        if head[before::step].startswith(b"GGGG") and size % step:
            raise ValueError(f"it is truncated: it ends inside a packet, after {size % step} of {step} bytes")
    file.seek(0, io.SEEK_SET)
    if head.startswith(b"RIFF") and head[4:8] != b"\xff" * 4:
        stated = int.from_bytes(head[4:8], "little") + 8
    elif head.startswith(b"\x1a\x45\xdf\xa3") and 4 < (at := head.find(b"\x18\x53\x80\x67", 0, 128) + 4) < len(head):
        # The segment's length has as many bytes as its first has leading zeros, plus one. All ones mean unknown.
        width = 9 - head[at].bit_length()
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(head[at : at + width], "big") & unknown
        stated = 0 if length == unknown else at + width + length
    if stated > size:
        raise ValueError(f"it is truncated: it has {size} of {stated} bytes")
