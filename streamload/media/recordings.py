"""An open recording of any format. libsndfile reads what it can count exactly, and FFmpeg reads the rest."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import chain
from typing import Any, BinaryIO, Protocol

import numpy as np

from streamload.data.columns import Array
from streamload.media.decoder import Encoded

_BLOCK = 1 << 20
"""The most values that are decoded at once, so that a long recording is never whole at its own rate."""
_WARM_UP_SECONDS = 2
"""A lossy codec's output depends on the packets before, so decoding begins this much early."""
_UNKNOWN_LENGTH = 1 << 62
_STREAMED_SIZE = 0x7F000000
"""Programs that write to a pipe cannot go back to the header, and leave a size near 2 GiB or 4 GiB in it."""
_SHORT_CHUNK = re.compile(r"^ *(?:data|SSND) : (\d+) \(should be (\d+)\)", re.MULTILINE)
_SHORT_RF64 = re.compile(r"frame count (\d+) does not match value from 'ds64' chunk of (\d+)")
_LARGEST_OGG_PAGE = 65307
_LONGEST_VORBIS_PAGE = 255 * 2048
"""In samples. libsndfile's seek can miss inside the last page."""
_LONGEST_ENCODER_DELAY = 8192
_MP3_TAGS = 4096
"""The room for tags after the last frame of an mp3."""


class Recording(Protocol):
    """Lengths and places count samples of one channel, at the recording's own rate."""

    rate: int
    length: int | None
    """What the header says, if it can be trusted."""
    slack: int
    """By how much `length` may be too long in a whole file, since some headers count a lossy encoder's delay."""

    def count(self) -> int:
        """Its length, without decoding. `blocks` cannot follow."""

    def blocks(self, start: int, stop: int | None) -> Iterator[Array]:
        """New float32 arrays of `[time, channels]`. They end early if the file does."""


@contextmanager
def open_recording(encoded: Encoded) -> Iterator[Recording]:
    """Opens a recording by its content, and refuses one whose container shows that it was cut short."""
    import av
    import soundfile

    if not encoded.size:
        raise ValueError("the file is empty")
    with ExitStack() as stack:
        file = stack.enter_context(encoded.open())
        if _suits_libsndfile(file, encoded.size):
            file.seek(0)
            try:
                sound = stack.enter_context(_sequential_sound_file()(encoded.path or file))
            except (soundfile.LibsndfileError, TypeError, UnicodeError):
                sound = None  # FFmpeg knows more codecs, and names the fault if it does not know this one.
            if sound is not None:
                _check_chunk(sound.extra_info)
                if 0 < sound.frames < _UNKNOWN_LENGTH:
                    yield _Libsndfile(sound)
                    return
        file.seek(0)
        try:
            # A playlist must not make FFmpeg open the files or addresses that it lists.
            container = av.open(file, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore")
            yield _FFmpeg(stack.enter_context(container))
        except av.FFmpegError as error:
            raise ValueError(f"it is not audio, or is damaged or truncated: {error.strerror}") from error


def _suits_libsndfile(file: BinaryIO, size: int) -> bool:
    """Whether libsndfile may know the format, and would not have to guess the length."""
    start, head = 0, file.read(64)
    while head.startswith(b"ID3") and len(head) >= 10:
        start += 10 + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1]))
        file.seek(start)
        head = file.read(64)
    if head.startswith(b"OggS"):
        _check_last_page(file, size)
    if head.startswith(b"\xff"):
        # Only a Xing header with counts of frames and bytes tells an mp3's length. Joined files keep the first one's.
        if not (xing := re.search(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", head, re.DOTALL)):
            return False
        declared = int.from_bytes(xing[1], "big")
        if declared > size:
            raise ValueError(f"it is truncated: its header has {declared:,} bytes, and the file has {size:,}")
        return size - start <= declared + _MP3_TAGS
    return head.startswith((b"RIFF", b"RIFX", b"RF64", b"riff", b"fLaC", b"OggS", b"FORM", b"NIST", b".snd", b"caff"))


def _check_last_page(file: BinaryIO, size: int) -> None:
    """Ogg has no length in its header, but its last page is marked as such."""
    file.seek(max(0, size - 2 * _LARGEST_OGG_PAGE))
    tail = file.read()
    page = tail[max(0, tail.rfind(b"OggS\0")) :]
    if len(page) < 27 or not page[5] & 4 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
        raise ValueError("it is truncated: its last Ogg page is missing")


def _check_chunk(log: str) -> None:
    """libsndfile shortens a chunk of samples to what the file has, and says so only in its log."""
    if (found := _SHORT_CHUNK.search(log)) and int(found[2]) + 1 < int(found[1]) < _STREAMED_SIZE:
        raise ValueError(f"it is truncated: its header has {found[1]} bytes of samples, and the file has {found[2]}")
    if (found := _SHORT_RF64.search(log)) and int(found[1]) < int(found[2]):
        raise ValueError(f"it is truncated: its header has {found[2]} samples, and the file has {found[1]}")


@cache
def _sequential_sound_file() -> Any:
    """soundfile seeks after each read of a seekable file, which costs time and disturbs a lossy codec's state."""
    import soundfile

    return type("SequentialSoundFile", (soundfile.SoundFile,), {"seekable": lambda _: False})


class _Libsndfile:
    """A recording whose header has its exact length, and in which a seek finds the exact sample."""

    def __init__(self, sound: Any) -> None:
        self._sound, self.rate, self.slack = sound, int(sound.samplerate), 0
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
                yield block[max(0, start - place) :]
                place += len(block)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"it is damaged or truncated: {error.error_string}") from error


class _FFmpeg:
    """The first audio stream of a container. It is decoded from its start, since a seek would not be exact."""

    def __init__(self, container: Any) -> None:
        if not container.streams.audio or not container.streams.audio[0].codec_context:
            raise ValueError("it has no audio stream of a known codec")
        self._container, self._stream = container, container.streams.audio[0]
        stream = self._stream
        stream.codec_context.thread_count = 1
        self.rate, self.slack = int(stream.rate), _LONGEST_ENCODER_DELAY
        if not self.rate:
            raise ValueError("it is not audio, or is damaged: it has no sample rate")
        # The durations of other containers may be guesses from the bit rate, as may that of an mp4 in fragments.
        is_indexed = "mp4" in container.format.name and stream.frames and stream.duration
        self.length: int | None = round(stream.duration * stream.time_base * self.rate) if is_indexed else None

    def count(self) -> int:
        if self.length is not None:
            return self.length
        ticks = sum(packet.duration or 0 for packet in self._packets())
        return round(float(ticks * self._stream.time_base * self.rate))

    def _packets(self) -> Iterator[Any]:
        packets: Iterator[Any] = self._container.demux(self._stream)
        if self._container.format.name != "mp3":
            return packets
        # The tags of joined files come as packets, which the decoder would refuse.
        return (packet for packet in packets if not bytes(packet).startswith((b"ID3", b"TAG", b"APETAGEX")))

    def blocks(self, start: int, stop: int | None) -> Iterator[Array]:
        import av

        # This only changes the type of the samples, and joins frames so that few pass through Python.
        to_float, place = av.AudioResampler("fltp", frame_size=1 << 15), 0
        for decoded in chain(chain.from_iterable(packet.decode() for packet in self._packets()), [None]):
            if decoded is not None and decoded.sample_rate != self.rate:
                raise ValueError(f"its sample rate changes from {self.rate} to {decoded.sample_rate}")
            for frame in to_float.resample(decoded):
                if place + frame.samples > start:
                    buffers: Sequence[Any] = frame.planes  # PyAV's types do not say that they are buffers.
                    planes = np.stack([np.frombuffer(plane, np.float32, frame.samples) for plane in buffers])
                    yield planes.T[max(0, start - place) : None if stop is None else stop - place]
                place += frame.samples
                if stop is not None and place >= stop:
                    return
