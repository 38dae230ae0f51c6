"""Sound that FFmpeg decodes: that of a video, m4a, and all else that libsndfile cannot count."""

from collections.abc import Iterator
from itertools import chain, dropwhile, groupby, islice
from typing import Any

import numpy as np

from streamload.data.columns import Array
from streamload.media import framing

BLOCK = 1 << 20
"""The most values that are decoded at once, so that a long recording is never whole at its own rate."""
UNKNOWN_LENGTH = 1 << 62
_LONGEST_ENCODER_DELAY = 8192
_ROUNDING_SECONDS, _JITTER_SECONDS = 0.002, 0.1
"""By so much the time of a sound's first packets may be off, and that of a later one."""
_SEEK_SECONDS, _WARM_UP_SECONDS = 8, 0.5
"""It seeks to a part that begins so late, and decodes from a little earlier, as each packet builds on the last."""
_VORBIS_STEP, _JOINED = 128, 1 << 14


class ContainedSound:
    """The first audio stream of a container. Only in mp4 and Matroska is a seek exact, so others are read through.

    Beside a picture, its time begins with the first frame, and it is silent wherever it has no packets.
    """

    def __init__(self, container: Any) -> None:
        from av.stream import Discard, Disposition

        if not container.streams.audio or not container.streams.audio[0].codec_context:
            raise ValueError("it has no audio stream of a known codec")
        self._container, self._stream = container, container.streams.audio[0]
        stream = self._stream
        stream.codec_context.thread_count = 1
        self.rate, self.channels = int(stream.codec_context.sample_rate), int(stream.codec_context.channels)
        if not self.rate:
            raise ValueError("it is not audio, or is damaged: it has no sample rate")
        self.slack = max(_LONGEST_ENCODER_DELAY, round(_JITTER_SECONDS * self.rate))
        self._is_mp4 = container.format.name.startswith("mov")
        self._can_seek = self._is_mp4 or container.format.name.startswith("matroska,")
        for other in container.streams if self._is_mp4 else ():  # It then does not read their bytes.
            other.discard = other.discard if other is stream else Discard.all
        pictures = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
        self._follows_picture = bool(pictures) and pictures[0].start_time is not None
        first = pictures[0] if self._follows_picture else stream
        self._tick = float(stream.time_base)
        self._is_rounded = stream.time_base * self.rate > 1
        """Its times are coarser than its samples, as Matroska's milliseconds are."""
        self._origin = float((first.start_time or 0) * first.time_base)
        # The durations of other containers may be guesses from the bit rate, as may that of an mp4 in fragments.
        is_indexed = self._is_mp4 and stream.frames and stream.duration
        self.length = max(0, self._place((stream.start_time or 0) + stream.duration)) if is_indexed else None

    def _place(self, ticks: int) -> int:
        return round((ticks * self._tick - self._origin) * self.rate)

    def count(self) -> int:
        if self.length is not None:
            return self.length
        ticks, longest, last = 0, 0, None
        by_last_packet = self._follows_picture or self._is_rounded  # Rounded durations do not add up to the whole.
        seconds = (self._container.duration or 0) / 1e6 if by_last_packet and self._can_seek else 0
        for packet in self._packets_from(seconds - 1) if seconds > _SEEK_SECONDS else self._packets():
            ticks, longest = ticks + (packet.duration or 0), max(longest, packet.duration or 0)
            last = last if packet.pts is None else packet
        if last is not None and by_last_packet:
            end = self._place(last.pts + (last.duration or 0))
            # Some muxers count the encoder's padding in the last packet. Its time may have been rounded up by a tick.
            if padding := int.from_bytes(bytes(last.get_sidedata("skip_samples"))[4:8], "little"):
                end = min(end, self._place(last.pts + longest - self._is_rounded) - padding)
            return max(0, end)
        return round(ticks * self._tick * self.rate)

    def _packets_from(self, seconds: float) -> Iterator[Any]:
        """Those from one on that is due by then, or else all."""
        back = 0.0
        while True:
            # Matroska's index lists only the picture's keyframes, and a seek without a stream goes by those.
            stream = self._stream if self._is_mp4 else None
            time = max(0, self._origin + seconds - back)
            self._container.seek(int(time / stream.time_base if stream else time * 1e6), stream=stream)
            first = next(packets := self._packets())
            if not time or (first.pts is not None and self._place(first.pts) <= seconds * self.rate):
                return chain([first], packets)
            back = 2 * back + 1

    def _packets(self) -> Iterator[Any]:
        packets: Iterator[Any] = self._container.demux(self._stream)
        is_bare = self._container.format.name in ("mp3", "wav") and self._stream.codec_context.name.startswith("mp")
        return framing.mp3_frames(packets) if is_bare else packets

    def _frames(self, packets: Iterator[Any], border: int | None = None) -> Iterator[tuple[int, Any]]:
        """Each decoded frame, after its place. After a seek, `border` is the place at which an earlier one ended."""
        place = 0
        for number, frame in enumerate(chain.from_iterable(packet.decode() for packet in packets)):
            if frame.sample_rate != self.rate:
                raise ValueError(f"its sample rate changes from {self.rate} to {frame.sample_rate}")
            if not number and border is not None:
                place = self._exact_place(frame, border)
            elif self._follows_picture and frame.pts is not None:
                late = self._place(frame.pts) - place
                # Without an edit list, a muxer delays the sound by making its first packet last longer.
                if (number < 2 and abs(late) > _ROUNDING_SECONDS * self.rate) or late > _JITTER_SECONDS * self.rate:
                    place += late
            yield place, frame
            place += frame.samples

    def _exact_place(self, frame: Any, border: int) -> int:
        """Where times are rounded, a whole number of frames lies between any two places."""
        place = self._place(frame.pts)
        step = _VORBIS_STEP if self._stream.codec_context.name == "vorbis" else frame.samples
        exact: int = border + round((place - border) / step) * step
        return exact if self._is_rounded and abs(exact - place) < 2 * self._tick * self.rate else place

    def _frames_from(self, start: int) -> Iterator[tuple[int, Any]]:
        """The same, from the frame that has this place on."""
        frames, border = self._frames(self._packets()), 0
        if self._can_seek and start >= _SEEK_SECONDS * self.rate:
            for place, frame in islice(frames, 2 if self._is_rounded else 0):  # The first may have been cut short.
                border = place + frame.samples
            frames = self._frames(self._packets_from(start / self.rate - _WARM_UP_SECONDS), border)
        return dropwhile(lambda each: each[0] + each[1].samples <= start, frames)

    def _placed(self, start: int) -> Iterator[tuple[int, Any]]:
        """Frames of floats, after the place of each."""
        import av

        count = 0

        def silence_before(each: tuple[int, Any]) -> int:
            return each[0] - count

        for silence, run in groupby(self._frames_from(start), silence_before):
            # The one joins frames, so that few pass through Python, and the other only changes the samples' type.
            joined, to_float, place = av.AudioFifo(), av.AudioResampler("flt"), count + silence
            for _, decoded in chain(run, [(0, None)]):  # None flushes them.
                if decoded:
                    decoded.pts, count = None, count + decoded.samples
                    joined.write(decoded)
                if joined.samples >= (_JOINED if decoded else 1):
                    for frame in to_float.resample(joined.read()):
                        yield place, frame
                        place += frame.samples

    def blocks(self, start: int, stop: int | None) -> Iterator[Array]:
        stop = UNKNOWN_LENGTH if stop is None else stop
        for place, frame in self._placed(start):
            channels = frame.layout.nb_channels
            while (silent := min(place - start, stop - start, BLOCK // channels)) > 0:
                yield np.zeros((silent, channels), np.float32)
                start += silent
            if start < (end := min(stop, place + frame.samples)):
                yield frame.to_ndarray().reshape(-1, channels)[start - place : end - place].copy()
                start = end
            if start >= stop:
                return
