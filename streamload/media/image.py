"""Decodes images: crops of common JPEGs in the kernel, other JPEGs with simplejpeg, and all else with Pillow."""

import io
import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from streamload import arguments
from streamload.data.columns import Array
from streamload.kernels import extension
from streamload.media.crops import Box, Crop, Shape, Turn, dense
from streamload.media.decoder import Decoder, Encoded, Header, Rows, require
from streamload.media.draws import Draws
from streamload.media.image_headers import jpeg_header_size, may_be_turned, open_image, stated_turn, upright_shape
from streamload.media.libraries import libjpeg
from streamload.media.masks import Picture, place

_JPEG_START = b"\xff\xd8\xff"
_JPEG_DAMAGE = re.compile(r"premature end|bad (huffman|arithmetic) code|instead of RST", re.IGNORECASE)
"""Libjpeg's complaints that mean lost pixels. Pillow would fill those with grey."""


class Image(Decoder):
    """Decodes an image to uint8 `[channels, height, width]`, upright by its EXIF orientation.

    Args:
        size: The result's side, or its `(height, width)`. By default, the image's own.
        crop: `"center"` cuts the largest middle part of the result's shape. `"random"` is a random resized crop, of
            8% to 100% of the area and a shape between 3:4 and 4:3.
        flip: Mirror half of the images from left to right, at random.
        mode: `"RGB"`, `"RGBA"`, `"L"` for grey, or `"P"` for a mask, which needs its image's `crop` and `flip`,
            and gets the same crop and turn. Its numbers are never blended or scaled: 16 bits give uint16, and 32 int32.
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
        self._crop = Crop(size, crop, flip=flip)
        self._mode = arguments.choice("mode", mode, "RGB", "RGBA", "L", "P")
        self.role = "mask" if mode == "P" else "image"
        self.choices = self._crop.anywhere, self._crop.flip
        self._max_pixels = arguments.integer("max_pixels", max_pixels)
        self.shape = (len(mode), *self._crop.size) if self._crop.size and self.role == "image" else None
        require("simplejpeg", "PIL.Image")

    @property
    def random(self) -> bool:
        return self._crop.random

    def decode(self, encoded: Encoded, fields: Mapping[Any, Any], draws: Draws) -> Array:
        data, size, stored = bytes(encoded.read()), self._crop.size, None
        if shape := self._common_jpeg_shape(data):  # It is decoded once the crop tells at which scale.
            # Parsing all the metadata costs a tenth of the decoding, so it is done only where it can matter.
            stated = stated_turn(open_image(io.BytesIO(data))) if may_be_turned(data) else None
        else:
            stored, stated = self._decode_any(data)
            shape = stored.shape[:2]
        turn = stated or Turn()
        frame = turn.shape(shape)
        if encoded.pictures is not None:
            turn, frame = place(Picture(shape, stated, size is not None, self.role == "mask"), encoded.pictures)
        cut = self._crop.cut(frame, draws)
        if self.role == "mask" and stored is not None:
            return dense(cut.nearest(turn.upright(stored)).transpose(2, 0, 1))
        box = _as_stored(cut.box, frame, turn, shape)
        part = self._decode_jpeg(data, box, turn) if stored is None else box.cut(stored)
        return cut.planes_of_box(turn.upright(part))

    def decode_together(self, rows: Rows, out: Any, rates: set[int]) -> Sequence[int]:
        if not (extension.available() and self.shape and isinstance(out, np.ndarray) and (library := libjpeg())):
            return range(len(rows.values))
        files, most = tuple([each.for_the_kernel() for each in rows.values]), min(self._max_pixels, 1 << 32)
        return extension.native.decode_jpegs(
            library, files, np.array(rows.keys, np.uint64), self.shape, self._crop.anywhere, self._crop.flip, most, out
        )

    def header(self, encoded: Encoded) -> Header:
        with encoded.open() as file:
            height, width = upright_shape(file)
        return Header(height=height, width=width)

    def join(self, members: list[Array]) -> Array | list[Array]:
        if members or not self._crop.size:
            return super().join(members)
        return np.empty((0, len(self._mode), *self._crop.size), np.uint8)

    def _check_pixels(self, height: int, width: int) -> None:
        if height * width > self._max_pixels:
            raise ValueError(
                f"the image is {width} by {height}, which is more than {self._max_pixels:,} pixels; "
                "Image(max_pixels=) raises the limit"
            )

    def _common_jpeg_shape(self, data: bytes) -> Shape | None:
        """The stored height and width, if this is a JPEG that simplejpeg decodes to Pillow's colours."""
        import simplejpeg

        if not data.startswith(_JPEG_START) or self.role == "mask":
            return None
        try:
            height, width, colors, _ = simplejpeg.decode_jpeg_header(data, strict=False)
        except (ValueError, KeyError):  # A rare subsampling, or damage that Pillow will name.
            return None
        self._check_pixels(height, width)
        return None if colors in ("CMYK", "YCCK") else (height, width)

    def _decode_jpeg(self, data: bytes, box: Box, turn: Turn) -> Array:
        """A box of the stored pixels, at a smaller scale if it is large."""
        import PIL.Image
        import simplejpeg

        height, width, stored, _ = simplejpeg.decode_jpeg_header(data, strict=False)
        shrink = box.shrink(turn.shape(self._crop.size)) if self._crop.size else 1
        least = {"min_height": -(-height // shrink), "min_width": -(-width // shrink)} if shrink > 1 else {}
        # Libjpeg's grey is not Pillow's where colours are strong.
        colors = self._mode if self._mode != "L" else "GRAY" if stored == "Gray" else "RGB"
        if (pixels := _strict_jpeg(data, colors, **least)) is None:
            return box.cut(self._decode_any(data)[0])
        pixels = box.scaled(1 / shrink, 1 / shrink).cut(pixels)
        if self._mode == "L" and colors == "RGB":
            return np.atleast_3d(np.asarray(PIL.Image.fromarray(pixels).convert("L")))
        return pixels

    def _decode_any(self, data: bytes) -> tuple[Array, Turn | None]:
        """The whole image, or an animation's first frame, as stored `[height, width, channels]`, and its turn."""
        import PIL.Image

        image = open_image(io.BytesIO(data))
        self._check_pixels(image.height, image.width)
        # The header of a PGM has the number that Pillow stretches to its full range.
        top = image.tile[0].args[-1] if image.format == "PPM" and image.tile[0].codec_name != "raw" else None
        applied = stated_turn(image) if image.format == "TIFF" else None  # Pillow turns a TIFF as it loads it.
        if image.format == "TIFF":
            # Pillow would apply the process's limit on pixels as it makes room for them.
            image.im = PIL.Image.new(image.mode, (applied or Turn()).shape(image.size), None).im
        _load_whole(image, data)
        pixels = np.atleast_3d(_numbers(image, top) if self.role == "mask" else _converted(image, self._mode))
        if applied:
            return Turn(applied.swap).upright(pixels[:: applied.down, :: applied.across]), applied
        return pixels, stated_turn(image)


def _strict_jpeg(data: bytes, colors: str, **least: int) -> Array | None:
    """The pixels. None for a rare kind of JPEG, or if libjpeg's first complaint is about a harmless flaw."""
    import simplejpeg

    try:
        pixels: Array = simplejpeg.decode_jpeg(data, colors, **least)
    except ValueError as error:
        if _JPEG_DAMAGE.search(str(error)):
            raise ValueError(f"the JPEG is truncated or damaged: {error}") from None
        return None
    return pixels


def _load_whole(image: Any, data: bytes) -> None:
    """Decodes it, and refuses a cut file even where a program has set Pillow's `LOAD_TRUNCATED_IMAGES`."""
    import PIL.ImageFile

    if image.format not in ("PNG", "WEBP", "AVIF"):  # The libraries for the last two notice a cut themselves.
        image.load_read = partial(_read_more, image.fp)
    if image.format == "PNG" and (PIL.ImageFile.LOAD_TRUNCATED_IMAGES or data[-8:-4] != b"IEND"):
        open_image(io.BytesIO(data)).verify()  # Only its checksums tell the pixels from what has filled up a cut file.
    image.load()
    colors = "CMYK" if image.mode == "CMYK" else "GRAY"
    if image.format == "JPEG" and _strict_jpeg(data, colors, min_height=1, min_width=1) is None:
        # Pillow takes any JPEG with an end marker for whole. If it is, more bytes before the marker change no pixel.
        end = data.find(b"\xff\xd9", data.find(b"\xff\xda", jpeg_header_size(data)))
        if open_image(io.BytesIO(data[:end] + b"\x5a\xc3\x96" * 64 + data[end:])).tobytes() != image.tobytes():
            raise ValueError("the JPEG is truncated or damaged: it ends before its last pixels")


def _read_more(file: io.BytesIO, size: int) -> bytes:
    if not (found := file.read(size)):
        raise ValueError("the image is truncated")
    return found


def _as_stored(box: Box, frame: Shape, turn: Turn, stored: Shape) -> Box:
    """Where a box, which was chosen on an upright picture of the shape `frame`, lies among the stored pixels."""
    height, width = turn.shape(stored)
    if frame != (height, width):
        box = box.scaled(height / frame[0], width / frame[1])
    top = box.top if turn.down > 0 else height - box.top - box.height
    left = box.left if turn.across > 0 else width - box.left - box.width
    return Box(*turn.shape((top, left)), *turn.shape((box.height, box.width)))


def _numbers(mask: Any, top: object) -> Array:
    """A mask's stored numbers."""
    if mask.mode not in ("P", "L", "1", "I") and not mask.mode.startswith("I;16"):
        raise ValueError(f"mode='P' needs a palette or a grey image of integers, and this one is {mask.mode}")
    numbers = np.asarray(mask)
    dtype = np.dtype(np.uint8 if mask.mode == "1" else numbers.dtype).newbyteorder("=")
    dtype = np.dtype(np.uint16) if (mask.format, mask.mode) == ("PPM", "I") else dtype
    if isinstance(top, int) and mask.mode != "1":
        numbers = np.rint(numbers * (top / np.iinfo(dtype).max))
    return numbers.astype(dtype, copy=False)


def _converted(image: Any, mode: str) -> Array:
    import PIL.Image

    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))  # Pillow would clip the values.
    elif image.mode in ("I", "F"):
        raise ValueError("the image holds signed or 32-bit numbers, which have no range to scale to uint8")
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # Pillow warns about any other way.
    return np.asarray(image if image.mode == mode else image.convert(mode))
