"""Reads what the header of an image file says: its format, its size and how EXIF turns it."""

import io
import re
import struct
from typing import Any, BinaryIO

from streamload.errors import StorageError
from streamload.media.crops import Shape, Turn

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
"""Pillow knows more, but some of them run other programs."""
_ORIENTATION_TAG = 0x0112
_TURNS = {
    1: Turn(),
    2: Turn(False, 1, -1),
    3: Turn(False, -1, -1),
    4: Turn(False, -1, 1),
    5: Turn(True, 1, 1),
    6: Turn(True, 1, -1),
    7: Turn(True, -1, -1),
    8: Turn(True, -1, 1),
}
_WEBP_START = re.compile(rb"RIFF.{4}WEBPVP8( .{7}\x9d\x01\x2a.{4}|L.{4}\x2f.{9}|X\x0a\0\0\0.{10})", re.DOTALL)
"""A lossy, a lossless or an extended WebP, up to its size."""
_PNG_METADATA, _PNG_TAIL = re.compile(rb"eXIf|Raw profile type exif|XML:com\.adobe\.xmp"), 1 << 16


def upright_shape(file: BinaryIO) -> Shape:
    """An image's height and width once it is upright, from as few bytes as tell them."""
    if _WEBP_START.fullmatch(start := file.read(30)):
        return _webp_shape(file, start)
    image = open_image(file)
    shape = image.height, image.width
    if image.format == "TIFF":  # Pillow has turned its size.
        return shape
    if image.format == "PNG" and "exif" not in image.info:
        return _turned(shape, image.info | _png_metadata(file, image.tile[0].offset))
    return (stated_turn(image) or Turn()).shape(shape)


def _png_metadata(file: BinaryIO, pixels: int) -> dict[Any, Any]:
    """That which follows the pixels, which begin at this offset. Pillow would decode them all to get there."""
    import PIL.PngImagePlugin

    file.seek(max(pixels, file.seek(0, io.SEEK_END) - _PNG_TAIL))
    chunks = PIL.PngImagePlugin.PngStream(file)
    if _PNG_METADATA.search(file.read()):  # The way through all chunks would fetch most of a remote file.
        file.seek(pixels - 8)
        while len(head := file.read(8)) == 8 and head[4:] != b"IEND":
            start, size = file.tell(), int.from_bytes(head[:4], "big")
            if head[4:] in (b"eXIf", b"tEXt", b"zTXt", b"iTXt"):
                chunks.call(head[4:], start, size)
            file.seek(start + size + 4)
    return chunks.im_info


def _webp_shape(file: BinaryIO, start: bytes) -> Shape:
    """Pillow would read the whole file."""
    if start[15:16] == b" ":
        width, height = struct.unpack_from("<HH", start, 26)
        return height & 0x3FFF, width & 0x3FFF
    if start[15:16] == b"L":
        sides = int.from_bytes(start[21:25], "little")
        return (sides >> 14 & 0x3FFF) + 1, (sides & 0x3FFF) + 1
    metadata: dict[str, bytes] = {}
    while start[20] & 0b1100 and len(chunk := file.read(8)) == 8:  # These flags announce EXIF and XMP.
        name, size = struct.unpack("<4sI", chunk)
        end = file.tell() + size + size % 2
        if name in (b"EXIF", b"XMP "):
            metadata[name.decode().strip().lower()] = file.read(min(size, 1 << 24))
        file.seek(end)
    return _turned((int.from_bytes(start[27:30], "little") + 1, int.from_bytes(start[24:27], "little") + 1), metadata)


def _turned(shape: Shape, metadata: dict[str, Any]) -> Shape:
    import PIL.Image

    (blank := PIL.Image.Image()).info.update(metadata)
    return (stated_turn(blank) or Turn()).shape(shape)


def open_image(file: BinaryIO) -> Any:
    """Reads the header. `PIL.Image.open` would apply the process's limit on pixels in place of ours."""
    import PIL.Image

    file.seek(0)
    if not (start := file.read(16)):
        raise ValueError("the file is empty")
    PIL.Image.init()
    for name in _FORMATS:
        opener, accepts = PIL.Image.OPEN.get(name, (None, None))
        if opener and accepts and accepts(start) is True:
            try:
                file.seek(0)
                return opener(file, "")
            except StorageError:
                raise
            except (SyntaxError, OSError) as error:
                raise ValueError(f"the {name} is truncated or damaged: {error}") from None
            except PIL.Image.DecompressionBombError as error:
                raise ValueError(f"{error} For a {name}, PIL.Image.MAX_IMAGE_PIXELS raises that limit") from None
    raise ValueError(f"it is not an image in any of {', '.join(_FORMATS)}; it begins with {start!r}")


def jpeg_header_size(jpeg: bytes) -> int:
    """Where the first scan begins, or the first flaw before it."""
    end = 2
    while jpeg[end : end + 1] == b"\xff" and jpeg[end + 1 : end + 2] not in (b"\xda", b"\xff"):
        end += 2 + int.from_bytes(jpeg[end + 2 : end + 4], "big")
    return end


def may_be_turned(jpeg: bytes) -> bool:
    """Whether the segments before the pixels mention an orientation."""
    end = jpeg_header_size(jpeg)
    head = jpeg[:end] if jpeg.startswith(b"\xff\xda", end) else jpeg
    return b"Exif\0\0" in head or b"tiff:Orientation" in head


def stated_turn(image: Any) -> Turn | None:
    try:
        return _TURNS.get(image.getexif().get(_ORIENTATION_TAG))
    except Exception:  # Pillow raises many kinds for damaged metadata, and viewers show such an image as it is stored.
        return None
