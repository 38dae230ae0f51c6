"""An open video: how many frames it has, when each is shown, and the cheapest way to exactly the frames wanted."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, dropwhile
from typing import TYPE_CHECKING, Any

from streamload.media.decoder import Encoded, check_store, is_an_mp4, open_container
from streamload.media.framing import check_length

if TYPE_CHECKING:
    from av import Packet, VideoFrame

_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif"
"""Playlists, lists of files and the like are left out."""
_TIMED = ("mov", "matroska", "mpegts", "flv")
"""The containers in which each packet of video has the time of its frame."""
_REORDERED = 32
"""No frame is stored further than this from its place in the order of showing."""
_AVC_444 = b"\x01\xf4"
"""How an mp4's record of an H.264 stream begins, for the profile High 4:4:4."""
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
        self._encoder: dict[str, str] = {}
        self._open()
        self._note_old_x264()

    def _note_old_x264(self) -> None:
        """FFmpeg makes up for a fault in the 4:4:4 of x264 before 2017, but only the first packet names the encoder."""
        codec = self.stream.codec_context
        if codec.name != "h264" or not ("4:4:4" in (codec.profile or "") or (codec.extradata or b"")[:2] == _AVC_444):
            return
        with ExitStack() as on_error, self.store_errors():
            on_error.callback(self.close)
            self._at_start = False
            if build := re.search(rb"x264 - core (\d{1,4})", bytes(next(self._container.demux(self.stream)))):
                self._encoder = {"x264_build": build[1].decode()}
                codec.options |= self._encoder
            on_error.pop_all()

    def _open(self, *, by_index: bool = True) -> None:
        """FFmpeg decodes some frames to learn about a stream, which an mp4's index can spare."""
        import av

        self._file = self._encoded.open()
        check_length(self._file, self._encoded.size)
        by_index = by_index and self._encoded.size > _SMALL and is_an_mp4(self._file)
        # Decoders count their padding as pixels, so theirs is only a second line of defence.
        limit = min(2 * self._max_pixels + (1 << 20), (1 << 31) - 1)
        options = {"format_whitelist": _FORMATS} | ({"codec_whitelist": "none"} if by_index else {})
        with self.store_errors():
            try:
                self._container = open_container(self._file, self._encoded.path, max_pixels=limit, **options)
            except (av.FFmpegError, OSError) as error:
                raise ValueError("it is damaged, or is not a video in a container such as mp4, mkv or avi") from error
        try:
            self._choose_stream()
        except BaseException:
            self.close()
            raise
        self.stream.codec_context.options = {"max_pixels": str(limit)} | self._encoder
        self.stream.codec_context.thread_count = 1
        self._at_start = True
        if by_index and not self.has_index:
            self.close()
            self._open(by_index=False)

    def _choose_stream(self) -> None:
        from av.stream import Disposition

        streams = [each for each in self._container.streams.video if not each.disposition & Disposition.attached_pic]
        if not streams:
            raise ValueError("it has no video stream")
        self.stream = stream = streams[0]
        if stream.codec_context is None or not stream.time_base:
            raise ValueError("PyAV has no decoder for its video stream")
        self._check_pixels(stream.codec_context.width, stream.codec_context.height)
        self.format = self._container.format.name.split(",")[0]
        self.tick, self.start = float(stream.time_base), stream.start_time or 0
        self.rate = float(stream.average_rate or stream.guessed_rate or 25)
        index = stream.index_entries
        if self.format == "mov" and len(index) and index[-1].pos + index[-1].size > self._encoded.size:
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
        if self.stream.duration:
            return self.stream.duration * self.tick
        if not self._container.duration:
            return None
        # Matroska's duration is the time at which it ends.
        return self._container.duration / 1e6 - (self.start * self.tick if self.format == "matroska" else 0)

    @property
    def size(self) -> tuple[int, int]:
        """The height and width in the header, before any rotation."""
        return self.stream.codec_context.height, self.stream.codec_context.width

    @property
    def held_bytes(self) -> int:
        """A guess at its memory: a few frames, the index, and the bytes last read."""
        height, width = self.size
        return 8 * height * width + 40 * len(self.stream.index_entries) + min(self._encoded.size, 1 << 22)

    @property
    def is_timed(self) -> bool:
        """Whether each packet has the time of its frame."""
        return self.format in _TIMED

    @property
    def has_index(self) -> bool:
        """Whether it is large, and its header lists all its frames. That of a file in fragments may not."""
        stream, index = self.stream, self.stream.index_entries
        if self.format == "mov" and self._encoded.size > _SMALL and stream.frames and len(index) and stream.duration:
            return bool(index[0].is_keyframe and (stream.duration - index[-1].timestamp) * self.tick < 1)
        return False

    def count(self) -> int:
        """The number of frames, by the index or by the packets. The count in a header is often wrong."""
        self._indexed = self.has_index
        if self._indexed:
            self._shown = [place for place, entry in enumerate(self.stream.index_entries) if not entry.is_discard]
            return len(self._shown)
        self._rewind()
        stream, stamps, packets = self.stream, [], 0
        for packet in self._container.demux(stream):
            if packet.size and not packet.is_discard:
                packets += 1
                if packet.pts is not None:
                    stamps.append(packet.pts)
            if packet.is_keyframe and packet.pts is not None:
                self._keyframes.append(packet.pts)
        self._keyframes.sort()
        # VP8 has packets that show nothing, and frames before the first keyframe may not decode.
        timed = self.is_timed and stream.codec_context.name != "vp8" and len(set(stamps)) == packets
        if timed and stamps and self._keyframes and self._keyframes[0] <= min(stamps):
            self._stamps = sorted(stamps)
        return packets

    def recount(self) -> list[int | None]:
        """Each frame's tick, by decoding them all. From now on frames are found by counting from the start."""
        self._stamps, self._indexed = None, False
        self._rewind()
        return [frame.pts for frame in self._container.decode(self.stream)]

    def first_frame(self) -> "VideoFrame":
        self._rewind()
        if (frame := next(self._container.decode(self.stream), None)) is None:
            raise ValueError("it has no frames")
        return self._checked(frame)

    def numbered(self, numbers: Sequence[int]) -> Iterator["VideoFrame"]:
        """The frames with these ascending, distinct numbers."""
        if self._indexed:
            yield from self.nearest(self._look_up(numbers), 0)
        elif self._stamps is not None:
            yield from self.nearest([self._stamps[number] for number in numbers], 0)
        else:
            self._rewind()
            wanted = set(numbers)
            for number, frame in enumerate(map(self._checked, self._container.decode(self.stream))):
                if number in wanted:
                    yield frame
                if number == numbers[-1]:
                    return
            raise Miscounted("it has fewer frames than packets")

    def at(self, times: Sequence[float]) -> Iterator["VideoFrame"]:
        """The frames nearest these ascending seconds, which count from the first frame."""
        reach = 0.5 / self.rate + 1e-3  # Matroska rounds times to milliseconds.
        return self.nearest([self.start + time / self.tick for time in times], reach / self.tick)

    def _look_up(self, numbers: Sequence[int]) -> list[int]:
        """When these frames are shown. The index has only the order of storage, so the packets around them are read."""
        index, shown = self.stream.index_entries, self._shown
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
            for packet in self._container.demux(self.stream):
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

    def nearest(self, targets: Sequence[float], reach: float) -> Iterator["VideoFrame"]:
        """For each of these ascending ticks the nearest frame, which must be within `reach`."""
        slack = reach / 10  # A frame this close is taken without a look at the next.
        frames: Iterator[VideoFrame] = iter(())
        before = after = None
        for place, target in enumerate(targets):
            if after is None or _stamp(after) < self._keyframe_before(target + slack):
                frames, after = self._decode_from(target + slack, targets[place:], reach)
                before = None
            while after is not None and _stamp(after) < target - slack:
                before, after = after, next(frames, None)
            near = [frame for frame in (before, after) if frame is not None and abs(_stamp(frame) - target) <= reach]
            if not near:
                raise Miscounted(f"it has no frame at {(target - self.start) * self.tick:.4f} seconds")
            yield min(near, key=lambda frame: abs(_stamp(frame) - target))

    def _keyframe_before(self, tick: float) -> float:
        if self._keyframes:
            return self._keyframes[max(0, bisect_right(self._keyframes, tick) - 1)]
        index = self.stream.index_entries
        # An mp4's index has the times of decoding, which lie a few frames before those of showing.
        delay = max(0, self.start - index[0].timestamp) if len(index) else 0
        place = index.search_timestamp(int(tick - delay))
        return index[place].timestamp if place >= 0 else -float("inf")

    def _decode_from(
        self, tick: float, targets: Sequence[float], reach: float
    ) -> tuple[Iterator["VideoFrame"], "VideoFrame | None"]:
        """The later frames, and the first, from a keyframe at or before `tick`, or else from the start."""
        for packets in self._ways_to(tick):
            frames = self._decode(packets, targets, reach)
            if (first := next(frames, None)) is not None and _stamp(first) <= tick:
                break
        return frames, first

    def packets(self, tick: float | None = None) -> Iterator["Packet[Any]"]:
        """Those from a keyframe at or before `tick` on, or else from the first keyframe."""
        if tick is not None:
            return next(self._ways_to(tick))
        self._rewind()
        return self._from_keyframe()

    def _ways_to(self, tick: float) -> Iterator[Iterator["Packet[Any]"]]:
        """The packets from ever earlier keyframes before `tick` on, and at last from the first keyframe."""
        # A seek may land too late: containers seek by the order of storage, and MPEG-TS knows nothing of keyframes.
        position, step = self._keyframe_before(tick) if self._keyframes else tick, 0.25 / self.tick
        while True:
            self._seek(int(position))
            first = next(packets := self._from_keyframe(), None)
            if first is not None and first.size and (first.pts is None or first.pts <= tick):
                yield chain([first], packets)
            if position < self.start:
                break
            position, step = position - step, 2 * step
        yield self.packets()

    def _from_keyframe(self) -> Iterator["Packet[Any]"]:
        return dropwhile(lambda packet: packet.size and not packet.is_keyframe, self._container.demux(self.stream))

    def _decode(
        self, packets: Iterator["Packet[Any]"], targets: Sequence[float], reach: float
    ) -> Iterator["VideoFrame"]:
        """Their frames. Unwanted ones may be left out."""
        codec = self.stream.codec_context
        # Only in H.264 is a frame that is marked as no reference sure to be none. HEVC's upper layers may use it.
        can_skip, awaited = codec.name == "h264", set[float | None](targets)
        for packet in packets:
            if (stamp := packet.pts) is not None and can_skip:
                wanted = bisect_left(targets, stamp - reach) < bisect_right(targets, stamp + reach)
                codec.skip_frame = "DEFAULT" if wanted else "NONREF"
            yield from map(self._checked, codec.decode(packet))
            awaited.discard(stamp)
            if not awaited:  # The decoder would hold the last frames back until it had decoded some more.
                yield from map(self._checked, codec.decode(None))
                return

    def _seek(self, tick: int) -> None:
        import av

        try:
            self._container.seek(tick, stream=self.stream)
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
