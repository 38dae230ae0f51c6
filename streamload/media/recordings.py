"""An open recording of any format. libsndfile reads what it can count exactly, and FFmpeg reads the rest."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any, Protocol

import numpy as np

from streamload.data.columns import Array
from streamload.kernels import extension
from streamload.media import framing
from streamload.media.contained_sound import BLOCK, UNKNOWN_LENGTH, ContainedSound
from streamload.media.decoder import Encoded, Media, is_an_mp4, open_container
from streamload.media.libraries import libsndfile

_WARM_UP_SECONDS = 2
"""A lossy codec's output depends on the packets before, so decoding begins this much early."""
_LIBSNDFILE_STARTS = b"RIFF", b"RIFX", b"RF64", b"riff", b"fLaC", b"FORM", b"NIST", b".snd", b"caff"
_STREAMED_SIZES = range(0x7F000000, 0x80001000), range(0xFF000000, 1 << 32)
"""Programs that write to a pipe cannot go back to the header, and leave a size near 2 GiB or 4 GiB in it."""
_SHORT_CHUNK = re.compile(r"^ *(?:data|SSND) : (\d+) \(should be (\d+)\)", re.MULTILINE)
_SHORT_RF64 = re.compile(r"frame count (\d+) does not match value from 'ds64' chunk of (\d+)")
_LONGEST_VORBIS_PAGE = 255 * 2048
"""In samples. libsndfile's seek can miss inside the last page."""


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
        self.values = np.empty(2 * BLOCK, np.float32)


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
                if 0 < sound.frames < UNKNOWN_LENGTH and not is_guessed:
                    yield _Libsndfile(sound, framing.ogg_channel_order(head, sound.channels))
                    return
        file.seek(0)
        if head[8:12] != b"WAVE":  # Its size may be one that was left by a pipe.
            framing.check_length(file, encoded.size)
        try:
            # Opening would decode a frame of the picture, which an mp4's header has no need of.
            only_sound: dict[str, Any] = {"codec_whitelist": _sound_codecs()} if is_an_mp4(file) else {}
            container = open_container(file, encoded.path, **only_sound)
            yield ContainedSound(stack.enter_context(container))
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
def _sound_codecs() -> str:
    import av

    names = []
    for name in av.codecs_available:
        with suppress(ValueError):  # It only encodes.
            names += [name] * (av.Codec(name).type == "audio")
    return ",".join(names)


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
        most = BLOCK // sound.channels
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
