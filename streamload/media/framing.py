"""Finds where the content is in files that may be cut short or joined, or have tags and padding around them."""

import io
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice, pairwise
from typing import Any, BinaryIO

from streamload.media.decoder import Encoded, open_container
from streamload.storage.file import File

_LARGEST_OGG_PAGE = 65307
_FIRST_OGG_PAGE = b"OggS\0\x02" + bytes(8)
_SEARCHED_AT_ONCE = 1 << 20
_OGG_CHANNELS = {
    3: [0, 2, 1],
    5: [0, 2, 1, 3, 4],
    6: [0, 2, 1, 5, 3, 4],
    7: [0, 2, 1, 6, 5, 3, 4],
    8: [0, 2, 1, 7, 5, 6, 3, 4],
}
"""Where Vorbis and Opus store each of wav's channels. libsndfile gives them as they are stored."""
_XING = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL)
_ID3V1, _LARGEST_MP3_FRAME = 128, 2881
_MP3_FILLERS = b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN", bytes(4)


def head(file: BinaryIO) -> tuple[int, bytes]:
    """Where a file's ID3 tags end, and the next bytes."""
    start, found = 0, file.read(512)
    while found.startswith(b"ID3") and len(found) >= 10:
        start += 10 + sum(byte << 7 * place for place, byte in enumerate(found[9:5:-1]))
        file.seek(start)
        found = file.read(512)
    return start, found


def check_last_ogg_page(file: BinaryIO, size: int) -> None:
    """Ogg has no length in its header, but its last page is marked as such."""
    file.seek(max(0, size - 2 * _LARGEST_OGG_PAGE))
    tail = file.read()
    page = tail[max(0, tail.rfind(b"OggS\0")) :]
    if len(page) < 27 or not page[5] & 4 or len(page) < _page_size(page):
        raise ValueError("it is truncated: its last Ogg page is missing")


def ogg_links(encoded: Encoded, file: BinaryIO) -> list[Encoded]:
    """The parts of a chained Ogg file of one stream, each a file of its own. libsndfile would end after the first."""
    content = encoded.content
    starts = _known_starts(content.name, content.version, content.size) if isinstance(content, File) else []
    if not starts:
        found = []
        for base in range(0, encoded.size, _SEARCHED_AT_ONCE):  # Serial numbers may repeat, so they do not show it.
            file.seek(base)
            piece = file.read(_SEARCHED_AT_ONCE + len(_FIRST_OGG_PAGE) - 1)
            found += [base + page.start() for page in re.finditer(_FIRST_OGG_PAGE, piece)]
        starts[:] = found
    if len(starts) < 2:
        return [encoded]
    data = encoded.read()
    return [Encoded(data[start:stop]) for start, stop in pairwise([*starts, len(data)])]


@lru_cache(1024)
def _known_starts(*file: object) -> list[int]:
    """A list in which to keep a file's links, so that it is not searched again for each part that is cut from it."""
    return []


def _page_size(page: bytes) -> int:
    segments = sum(page[26:27])
    return 27 + segments + sum(page[27 : 27 + segments])


def has_one_ogg_stream(head: bytes) -> bool:
    """Whether no other stream, such as a picture, begins after the first."""
    return not head.startswith(_FIRST_OGG_PAGE, _page_size(head))


def ogg_channel_order(head: bytes, channels: int) -> list[int] | None:
    """How to put the channels into wav's order. Opus has speakers only in its mapping family 1."""
    is_surround = head.startswith(b"\x01vorbis", 28) or (head.startswith(b"OpusHead", 28) and head[46] == 1)
    return _OGG_CHANNELS.get(channels) if is_surround else None


def counted_mp3(encoded: Encoded, file: BinaryIO, start: int, head: bytes) -> Encoded | None:
    """An mp3 without most of what follows its frames, if its Xing header counts them all.

    Nothing else tells an mp3's length. Joined files keep the first one's header.
    """
    import av

    if not (xing := _XING.search(head, 0, 64)):
        return None
    if (declared := int.from_bytes(xing[1], "big")) > encoded.size:
        raise ValueError(f"it is truncated: its header has {declared:,} bytes, and the file has {encoded.size:,}")
    if encoded.size <= start + declared + _ID3V1:
        return encoded
    file.seek(start + declared)
    try:
        with open_container(io.BytesIO(file.read()), format="mp3") as rest:
            if next(islice(mp3_frames(rest.demux(audio=0)), 2, None), None):
                return None
    except av.FFmpegError:
        pass  # It has found no frames.
    file.seek(0)
    return Encoded(file.read(start + declared + _LARGEST_MP3_FRAME))  # Some encoders do not count the header's frame.


def mp3_frames(packets: Iterator[Any]) -> Iterator[Any]:
    """The packets without tags, padding and all after the last frame. Damage stays, for the decoder to refuse."""
    held: list[Any] = []
    for packet in packets:
        if not held and _is_frame(packet):
            yield packet
            continue
        held.append(packet)
        if len(held) > 2 and all(map(_is_frame, held[-2:])):  # A picture in a tag may look like a single frame.
            # FFmpeg puts each frame into one packet with the bytes before it, and its decoder passes over zeros.
            is_filler = bytes(held[0]).startswith(_MP3_FILLERS) and bytes(held[0]).lstrip(b"\0")[:2] < b"\xff\xe0"
            yield from held[-2:] if is_filler else held
            held = []


def _is_frame(packet: Any) -> bool:
    return b"\xff\xe0" <= bytes(packet)[:2] < b"\xff\xff"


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
