"""An open recording of any format. libsndfile reads what it can count exactly, and FFmpeg reads the rest."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, Protocol

import numpy as np

from streamload.data.columns import Array
from streamload.kernels import extension
from streamload.media import framing
from streamload.media.decoder import Encoded, Media, open_container
from streamload.media.libraries import libsndfile
from streamload.media.video_file import check_length

_BLOCK = 1 << 20
"""The most values that are decoded at once, so that a long recording is never whole at its own rate."""
_WARM_UP_SECONDS = 2
"""A lossy codec's output depends on the packets before, so decoding begins this much early."""
_UNKNOWN_LENGTH = 1 << 62
_LIBSNDFILE_STARTS = b"RIFF", b"RIFX", b"RF64", b"riff", b"fLaC", b"FORM", b"NIST", b".snd", b"caff"
_STREAMED_SIZES = range(0x7F000000, 0x80001000), range(0xFF000000, 1 << 32)
"""Programs that write to a pipe cannot go back to the header, and leave a size near 2 GiB or 4 GiB in it."""
_SHORT_CHUNK = re.compile(r"^ *(?:data|SSND) : (\d+) \(should be (\d+)\)", re.MULTILINE)
_SHORT_RF64 = re.compile(r"frame count (\d+) does not match value from 'ds64' chunk of (\d+)")
_LONGEST_VORBIS_PAGE = 255 * 2048
"""In samples. libsndfile's seek can miss inside the last page."""
_LONGEST_ENCODER_DELAY = 8192
_ROUNDING_SECONDS, _JITTER_SECONDS = 0.002, 0.1
"""By so much the time of a sound's first packet may be off, and that of a later one."""


class Recording(Protocol):
    """Lengths and places count samples of one channel, at the recording's own rate."""

    rate: int
    channels: int
    length: int | None
    """What the header says, if it can be trusted."""
    slack: int
    """By how much `length` may be too long in a whole file, since some headers count a lossy encoder's delay."""

    def count(self) -> int:
        """Its length, without decoding. `blocks` cannot follow."""

    def blocks(self, start: int, stop: int | None) -> Iterator[Array]:
        """New float32 arrays of `[time, channels]`. They end early if the file does."""


class _Scratch(threading.local):
    """Fresh memory for each recording would cost a tenth of its decoding. Only the pages that get used take any."""

    def __init__(self) -> None:
        self.values = np.empty(2 * _BLOCK, np.float32)


_scratch = _Scratch()


def short_recordings(values: Sequence[Media]) -> Iterator[list[tuple[int, Array, int]]]:
    """Decodes the short, flawless flac and wav files among them, several in one call of the kernel.

    Each is its number, `[time, channels]` and its rate. The next group overwrites the arrays.
    """
    if not (extension.available() and (library := libsndfile())):
        return
    files, done, scratch = tuple([each.for_the_kernel() for each in values]), 0, _scratch.values
    while done < len(files):
        group, end = [], 0
        for length, channels, rate, log in extension.native.decode_sounds(library, files[done:], scratch):
            block, end, done = scratch[end : end + length * channels], end + length * channels, done + 1
            if length and not (log and _shortfall(log.decode("latin-1"))):
                group.append((done - 1, block.reshape(length, channels), rate))
        yield group


@contextmanager
def open_recording(encoded: Encoded) -> Iterator[Recording]:
    """Opens a recording by its content, and refuses one whose container shows that it was cut short."""
    import av
    import soundfile

    if not encoded.size:
        raise ValueError("the file is empty")
    with ExitStack() as stack:
        file = stack.enter_context(encoded.open())
        start, head = framing.head(file)
        suits_libsndfile = head.startswith(_LIBSNDFILE_STARTS)
        if head.startswith(b"OggS"):
            framing.check_last_ogg_page(file, encoded.size)
            suits_libsndfile = framing.has_one_ogg_stream(head)
            if suits_libsndfile and len(links := framing.ogg_links(encoded, file)) > 1:
                yield _Chain([stack.enter_context(open_recording(link)) for link in links])
                return
        elif head.startswith(b"\xff") and (counted := framing.counted_mp3(encoded, file, start, head)):
            suits_libsndfile = True
            if counted is not encoded:
                encoded, file = counted, counted.open()
        if suits_libsndfile:
            file.seek(0)
            try:
                sound = stack.enter_context(_sequential_sound_file()(encoded.path or file))
            except (soundfile.LibsndfileError, TypeError, UnicodeError):
                sound = None  # FFmpeg knows more codecs, and names the fault if it does not know this one.
            if sound is not None:
                if shortfall := _shortfall(sound.extra_info):
                    raise ValueError(f"it is truncated: {shortfall}")
                is_guessed = sound.subtype.startswith("MPEG") and sound.format != "MP3"  # An mp3 inside a wav.
                if 0 < sound.frames < _UNKNOWN_LENGTH and not is_guessed:
                    yield _Libsndfile(sound, framing.ogg_channel_order(head, sound.channels))
                    return
        file.seek(0)
        if head[8:12] != b"WAVE":  # Its size may be one that was left by a pipe.
            check_length(file, encoded.size)
        try:
            # A playlist must not make FFmpeg open the files or addresses that it lists.
            container = open_container(file, options={"protocol_whitelist": "none"})
            yield _FFmpeg(stack.enter_context(container))
        except av.FFmpegError as error:
            raise ValueError(f"it is not audio, or is damaged or truncated: {error.strerror}") from error


def _shortfall(log: str) -> str | None:
    """libsndfile shortens a chunk of samples to what the file has, and says so only in its log."""
    found = _SHORT_CHUNK.search(log)
    if found and int(found[2]) + 1 < int(found[1]) and not any(int(found[1]) in each for each in _STREAMED_SIZES):
        return f"its header has {found[1]} bytes of samples, and the file has {found[2]}"
    if (found := _SHORT_RF64.search(log)) and int(found[1]) < int(found[2]):
        return f"its header has {found[2]} samples, and the file has {found[1]}"
    return None


@cache
def _sequential_sound_file() -> Any:
    """soundfile seeks after each read of a seekable file, which costs time and disturbs a lossy codec's state."""
    import soundfile

    return type("SequentialSoundFile", (soundfile.SoundFile,), {"seekable": lambda _: False})


class _Libsndfile:
    """A recording whose header has its exact length, and in which a seek finds the exact sample."""

    def __init__(self, sound: Any, order: list[int] | None) -> None:
        self._sound, self._order, self.rate, self.slack = sound, order, int(sound.samplerate), 0
        self.channels = int(sound.channels)
        self.length: int | None = sound.frames

    def count(self) -> int:
        return int(self._sound.frames)

    def blocks(self, start: int, stop: int | None) -> Iterator[Array]:
        import soundfile

        sound, stop = self._sound, self.count() if stop is None else stop
        place = max(0, start - _WARM_UP_SECONDS * self.rate) if sound.format in ("OGG", "MP3") else start
        if sound.subtype == "VORBIS":
            place = min(place, max(0, self.count() - _LONGEST_VORBIS_PAGE))
        if not soundfile.SoundFile.seekable(sound):
            place = 0
        most = _BLOCK // sound.channels
        try:
            if place:
                sound.seek(place)
            while place < stop and len(block := sound.read(min(stop - place, most), "float32", True)):
                yield block[max(0, start - place) :, self._order or slice(None)]
                place += len(block)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"it is damaged or truncated: {error.error_string}") from error


class _Chain:
    """Recordings that follow each other in one file."""

    def __init__(self, links: list[Recording]) -> None:
        self._links, self.rate, self.slack = links, links[0].rate, 0
        self.channels = links[0].channels
        if others := [link.rate for link in links if link.rate != self.rate]:
            raise ValueError(f"its sample rate changes from {self.rate} to {others[0]}")
        if any(link.length is None for link in links):
            raise ValueError("it is a chain of Ogg files, not all of which are Vorbis or Opus; convert it with ffmpeg")
        self.length: int | None = self.count()

    def count(self) -> int:
        return sum(link.count() for link in self._links)

    def blocks(self, start: int, stop: int | None) -> Iterator[Array]:
        stop = self.count() if stop is None else stop
        for link in self._links:
            length = link.count()
            if start < length and stop > 0:
                yield from link.blocks(max(0, start), min(stop, length))
            start, stop = start - length, stop - length


class _FFmpeg:
    """The first audio stream of a container. It is decoded from its start, since a seek would not be exact.

    Beside a picture, its time begins with the first frame, and it is silent wherever it has no packets.
    """

    def __init__(self, container: Any) -> None:
        from av.stream import Disposition

        if not container.streams.audio or not container.streams.audio[0].codec_context:
            raise ValueError("it has no audio stream of a known codec")
        self._container, self._stream = container, container.streams.audio[0]
        stream = self._stream
        stream.codec_context.thread_count = 1
        self.rate, self.channels = int(stream.codec_context.sample_rate), int(stream.codec_context.channels)
        if not self.rate:
            raise ValueError("it is not audio, or is damaged: it has no sample rate")
        self.slack = max(_LONGEST_ENCODER_DELAY, round(_JITTER_SECONDS * self.rate))
        pictures = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
        self._follows_picture = bool(pictures) and pictures[0].start_time is not None
        first = pictures[0] if self._follows_picture else stream
        self._origin = float((first.start_time or 0) * first.time_base)
        # The durations of other containers may be guesses from the bit rate, as may that of an mp4 in fragments.
        is_indexed = "mp4" in container.format.name and stream.frames and stream.duration
        self.length = max(0, self._place((stream.start_time or 0) + stream.duration)) if is_indexed else None

    def _place(self, ticks: int) -> int:
        return round((float(ticks * self._stream.time_base) - self._origin) * self.rate)

    def count(self) -> int:
        if self.length is not None:
            return self.length
        ticks, end, tick = 0, None, self._stream.time_base
        for packet in self._packets():
            ticks += packet.duration or 0
            end = end if packet.pts is None else packet.pts + (packet.duration or 0)
        # Durations that were rounded, as Matroska's are to milliseconds, do not add up to the whole.
        if end is not None and (self._follows_picture or tick * self.rate > 1):
            return max(0, self._place(end))
        return round(float(ticks * tick * self.rate))

    def _packets(self) -> Iterator[Any]:
        packets: Iterator[Any] = self._container.demux(self._stream)
        is_bare = self._container.format.name in ("mp3", "wav") and self._stream.codec_context.name.startswith("mp")
        return framing.mp3_frames(packets) if is_bare else packets

    def _frames(self) -> Iterator[tuple[int, Any]]:
        """Each decoded frame, after how much later it is due than the samples before it would have it."""
        count, delay = 0, 0
        for frame in chain.from_iterable(packet.decode() for packet in self._packets()):
            if frame.sample_rate != self.rate:
                raise ValueError(f"its sample rate changes from {self.rate} to {frame.sample_rate}")
            if self._follows_picture and frame.pts is not None:
                late = self._place(frame.pts) - count - delay
                starts_apart = not count and abs(late) > _ROUNDING_SECONDS * self.rate
                if starts_apart or late > _JITTER_SECONDS * self.rate:
                    delay += late
            yield delay, frame
            count += frame.samples

    def _placed(self) -> Iterator[tuple[int, Any]]:
        """Frames of floats, after the place of each."""
        import av

        count = 0
        for delay, run in groupby(self._frames(), itemgetter(0)):
            # This only changes the type of the samples, and joins frames so that few pass through Python.
            to_float = av.AudioResampler("flt", frame_size=1 << 15)
            for _, decoded in chain(run, [(delay, None)]):  # None flushes it.
                for frame in to_float.resample(decoded):
                    yield count + delay, frame
                    count += frame.samples

    def blocks(self, start: int, stop: int | None) -> Iterator[Array]:
        stop = _UNKNOWN_LENGTH if stop is None else stop
        for place, frame in self._placed():
            channels = frame.layout.nb_channels
            while (silent := min(place - start, stop - start, _BLOCK // channels)) > 0:
                yield np.zeros((silent, channels), np.float32)
                start += silent
            if start < (end := min(stop, place + frame.samples)):
                yield frame.to_ndarray().reshape(-1, channels)[start - place : end - place].copy()
                start = end
            if start >= stop:
                return
