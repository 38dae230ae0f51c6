"""Decodes images: common JPEGs with simplejpeg, which is fastest and releases the GIL, and all others with Pillow."""

import io
import os
import re
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from streamload import arguments
from streamload.data.columns import Array
from streamload.media.crops import Box, Crop, resize
from streamload.media.decoder import Decoder, Encoded, require

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
"""Pillow knows more, but some of them run other programs."""
_JPEG_START = b"\xff\xd8\xff"
_JPEG_COLORS = {"RGB": "RGB", "RGBA": "RGBA", "L": "GRAY"}
_JPEG_DAMAGE = re.compile(r"premature end|bad (huffman|arithmetic) code|instead of RST", re.IGNORECASE)
"""Libjpeg's complaints that mean lost pixels. Pillow would fill those with grey."""
_OVERSAMPLING = 1.5
"""A JPEG is decoded at a smaller scale only while so many pixels are left for each of the result's, along each side."""

_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
"""For each EXIF orientation: whether to swap the axes, and then the step along the rows and along the columns."""
_UPRIGHT = (False, 1, 1)


class Image(Decoder):
    """Decodes an image to uint8 `[channels, height, width]`, upright by its EXIF orientation.

    Args:
        size: The result's side, or its `(height, width)`. By default, the image's own.
        crop: `"center"` cuts the largest middle part of the result's shape. `"random"` is a random resized crop, of
            8% to 100% of the area and a shape between 3:4 and 4:3.
        flip: Mirror half of the images from left to right, at random.
        mode: `"RGB"`, `"RGBA"`, `"L"` for grey, or `"P"` for a mask, whose stored numbers are never blended.
        root: The folder or URL that relative paths start from.
        max_pixels: A larger image is refused before it is decoded.
    """

    def __init__(
        self,
        *,
        size: int | tuple[int, int] | None = None,
        crop: Literal["center", "random"] = "center",
        flip: bool = False,
        mode: Literal["RGB", "RGBA", "L", "P"] = "RGB",
        root: str | os.PathLike[str] | None = None,
        max_pixels: int = 250_000_000,
    ) -> None:
        super().__init__(root)
        self._crop, self._flip = Crop(size, crop), arguments.flag("flip", flip)
        self._mode = arguments.choice("mode", mode, "RGB", "RGBA", "L", "P")
        self._max_pixels = arguments.integer("max_pixels", max_pixels)
        require("simplejpeg", "PIL.Image")

    @property
    def random(self) -> bool:
        return self._crop.random or self._flip

    def decode(self, encoded: Encoded, fields: Mapping[Any, Any], rng: np.random.Generator | None) -> Array:
        data = bytes(encoded.read())
        box = None
        if shape := self._common_jpeg_shape(data):
            # Parsing all the metadata costs a tenth of the decoding, so it is done only where it can matter.
            turn = _turn(_open(data)) if _may_be_turned(data) else _UPRIGHT
            height, width = shape[::-1] if turn[0] else shape
            box = self._crop.box(height, width, rng)
            pixels = self._decode_jpeg(data, shape, turn, box)
        if not shape or pixels is None:
            pixels = self._decode_any(data)
            pixels = (box or self._crop.box(pixels.shape[0], pixels.shape[1], rng)).cut(pixels)
        pixels = (_nearest if self._mode == "P" else resize)(pixels, self._crop.size)
        if self._flip and rng is not None and rng.random() < 0.5:
            pixels = pixels[:, ::-1]
        return np.require(pixels.transpose(2, 0, 1), requirements=("C", "W"))

    def _check_pixels(self, height: int, width: int) -> None:
        if height * width > self._max_pixels:
            raise ValueError(
                f"the image is {width} by {height}, which is more than {self._max_pixels:,} pixels; "
                "Image(max_pixels=) raises the limit"
            )

    def _common_jpeg_shape(self, data: bytes) -> tuple[int, int] | None:
        """The stored height and width, if this is a JPEG that simplejpeg decodes to Pillow's colours."""
        import simplejpeg

        if not data.startswith(_JPEG_START) or self._mode not in _JPEG_COLORS:
            return None
        try:
            height, width, colors, _ = simplejpeg.decode_jpeg_header(data, strict=False)
        except (ValueError, KeyError):  # A rare subsampling, or damage that Pillow will name.
            return None
        self._check_pixels(height, width)
        return None if colors in ("CMYK", "YCCK") else (height, width)

    def _decode_jpeg(self, data: bytes, shape: tuple[int, int], turn: tuple[bool, int, int], box: Box) -> Array | None:
        """The box of the upright image, at a smaller scale if it is large. None for a harmless flaw in the file."""
        import simplejpeg

        size = self._crop.size
        spare = min(box.height / size[0], box.width / size[1]) / _OVERSAMPLING if size else 1
        shrink = next((each for each in (8, 4, 2) if each <= spare and 8 * each <= min(shape)), 1)
        least = {"min_height": -(-shape[0] // shrink), "min_width": -(-shape[1] // shrink)} if shrink > 1 else {}
        try:
            pixels = simplejpeg.decode_jpeg(data, _JPEG_COLORS[self._mode], **least)
        except ValueError as error:
            if _JPEG_DAMAGE.search(str(error)):
                raise ValueError(f"the JPEG is truncated or damaged: {error}") from None
            return None
        pixels = _turned(pixels, turn)
        top, left = round(box.top / shrink), round(box.left / shrink)
        return pixels[top : round((box.top + box.height) / shrink), left : round((box.left + box.width) / shrink)]

    def _decode_any(self, data: bytes) -> Array:
        """The whole upright image, or an animation's first frame, as `[height, width, channels]`."""
        image = _open(data)
        self._check_pixels(image.height, image.width)
        image.load()  # This turns a TIFF upright and removes its orientation, so it comes first.
        turn = _turn(image)
        return _turned(np.atleast_3d(np.asarray(_converted(image, self._mode))), turn)


def _open(data: bytes) -> Any:
    """Reads the header. `PIL.Image.open` would apply the process's limit on pixels in place of ours."""
    import PIL.Image

    if not data:
        raise ValueError("the file is empty")
    PIL.Image.init()
    for name in _FORMATS:
        opener, accepts = PIL.Image.OPEN.get(name, (None, None))
        if opener and accepts and accepts(data[:16]) is True:
            try:
                return opener(io.BytesIO(data), "")
            except (SyntaxError, OSError) as error:
                raise ValueError(f"the {name} is truncated or damaged: {error}") from None
    raise ValueError(f"it is not an image in any of {', '.join(_FORMATS)}; it begins with {data[:16]!r}")


def _may_be_turned(jpeg: bytes) -> bool:
    """Whether the segments before the pixels mention an orientation."""
    end = 2
    while jpeg[end : end + 1] == b"\xff" and jpeg[end + 1 : end + 2] not in (b"\xda", b"\xff"):
        end += 2 + int.from_bytes(jpeg[end + 2 : end + 4], "big")
    head = jpeg[:end] if jpeg.startswith(b"\xff\xda", end) else jpeg
    return b"Exif\0\0" in head or b"tiff:Orientation" in head


def _turn(image: Any) -> tuple[bool, int, int]:
    try:
        return _TURNS.get(image.getexif().get(_ORIENTATION_TAG), _UPRIGHT)
    except Exception:  # Pillow raises many kinds for damaged metadata, and viewers show such an image as it is stored.
        return _UPRIGHT


def _turned(pixels: Array, turn: tuple[bool, int, int]) -> Array:
    swap, down, across = turn
    return (pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across]


def _converted(image: Any, mode: str) -> Any:
    import PIL.Image

    if mode == "P":
        if image.mode not in ("P", "L", "1"):
            raise ValueError(f"mode='P' needs a palette or 8-bit grey image, and this one is {image.mode}")
        return np.asarray(image).astype(np.uint8) if image.mode == "1" else image
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))  # Pillow would clip the values.
    elif image.mode in ("I", "F"):
        raise ValueError("the image holds signed or 32-bit numbers, which have no range to scale to uint8")
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # Pillow warns about any other way.
    return image if image.mode == mode else image.convert(mode)


def _nearest(pixels: Array, size: tuple[int, int] | None) -> Array:
    """Like `resize`, but each pixel is the one nearest to its centre."""
    for axis, side in enumerate(size or ()):
        pixels = pixels.take((2 * np.arange(side) + 1) * pixels.shape[axis] // (2 * side), axis)
    return pixels
