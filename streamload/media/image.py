"""Decodes images: crops of common JPEGs in the kernel, other JPEGs with simplejpeg, and all else with Pillow."""

import io
import math
import os
import re
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from streamload import arguments
from streamload.data.columns import Array
from streamload.kernels import extension
from streamload.media.boxes import checked_boxes, moved_boxes
from streamload.media.crops import RATIO, SCALE, Box, Crop, Cut, Shape, Turn, dense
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
        crop: `"center"` cuts the largest middle part of the result's shape. `"random"` is a random resized crop.
        resize: Scale the short side to this first. `crop` then cuts `size` pixels without scaling, from the middle
            or a random place.
        scale: The least and the greatest share of the area that a random resized crop keeps.
        ratio: The range of its width over its height.
        flip: Mirror half of the images from left to right, at random.
        views: So many independent random crops and flips from one decoding, on a leading axis.
        boxes: A field of `[n, 4]` boxes, as x1, y1, x2, y2 in the upright image's pixels. They follow the crop, scale
            and flip, and are clipped but never removed. They become float32, and gain the axis of `views`.
        mode: `"RGB"`, `"RGBA"`, `"L"` for grey, or `"P"` for a mask, which needs its image's options above, and gets
            the same crop and turn. Its numbers are never blended or scaled: 16 bits give uint16, and 32 int32.
        root: The folder or URL that relative paths start from.
        max_pixels: A larger image is refused before it is decoded.
    """

    probed = "height", "width"

    def __init__(
        self,
        *,
        size: int | tuple[int, int] | None = None,
        crop: Literal["center", "random"] = "center",
        resize: int | None = None,
        scale: tuple[float, float] = SCALE,
        ratio: tuple[float, float] = RATIO,
        flip: bool = False,
        views: int | None = None,
        boxes: str | None = None,
        mode: Literal["RGB", "RGBA", "L", "P"] = "RGB",
        root: str | os.PathLike[str] | None = None,
        max_pixels: int = 250_000_000,
    ) -> None:
        super().__init__(root)
        self._crop = own = Crop(size, crop, resize=resize, scale=scale, ratio=ratio, flip=flip)
        self._views = arguments.optional_integer("views", views)
        if not isinstance(boxes, str | None):
            raise TypeError(f"boxes must be the name of a field, not {boxes!r}")
        self.changes = () if boxes is None else (boxes,)
        self._mode = arguments.choice("mode", mode, "RGB", "RGBA", "L", "P")
        self.role = "mask" if mode == "P" else "image"
        # Only after `resize` does the part that is kept depend on how many pixels the result has.
        window = own.resize and (own.size and (own.resize, own.size))
        self.choices = own.anywhere, own.flip, own.scale, own.ratio, self._views, bool(own.resize), window
        self._max_pixels = arguments.integer("max_pixels", max_pixels)
        self.shape = self._shape(own.size) if own.size and self.role == "image" else None
        require("simplejpeg", "PIL.Image")

    @property
    def random(self) -> bool:
        return self._crop.random

    @property
    def fields(self) -> tuple[str, ...]:
        return self.changes

    def decode(self, encoded: Encoded, fields: Any, draws: Draws) -> Array:
        data, stored = bytes(encoded.read()), None
        if shape := self._common_jpeg_shape(data):  # It is decoded once the crops tell at which scale.
            # Parsing all the metadata costs a tenth of the decoding, so it is done only where it can matter.
            stated = stated_turn(open_image(io.BytesIO(data))) if may_be_turned(data) else None
        else:
            stored, stated = self._decode_any(data)
            shape = stored.shape[:2]
        turn = stated or Turn()
        frame = turn.shape(shape)
        if encoded.pictures is not None:
            is_cropped = bool(self._crop.size or self._crop.resize)
            turn, frame = place(Picture(shape, stated, is_cropped, self.role == "mask"), encoded.pictures)
        cuts = self._cuts(frame, draws.key)
        if self._crop.resize:
            self._check_pixels(*cuts[0].scaled, "after resize= ")
        self._move_boxes(fields, cuts, turn.shape(shape))
        if self.role == "mask" and stored is not None:
            views = [dense(cut.nearest(turn.upright(stored)).transpose(2, 0, 1)) for cut in cuts]
        else:
            boxes, size = [_as_stored(cut.box, frame, turn, shape) for cut in cuts], turn.shape(cuts[0].scaled)
            parts = self._decode_jpeg(data, boxes, size) if stored is None else [box.cut(stored) for box in boxes]
            views = [cut.planes_of_box(turn.upright(part)) for cut, part in zip(cuts, parts, strict=True)]
        return np.stack(views) if self._views else views[0]

    def decode_together(self, rows: Rows, out: Any, rates: set[int]) -> Sequence[int]:
        if not (extension.available() and self.role == "image" and (library := libjpeg())):
            return range(len(rows.values))
        crop, files = self._crop, tuple([each.for_the_kernel() for each in rows.values])
        shapes = extension.native.jpeg_shapes(files) if self.changes or isinstance(out, list) else []
        if isinstance(out, list):
            out[:] = map(self._room, shapes)
        options = self._views or 1, len(self._mode), min(self._max_pixels, 1 << 32), crop.scale, crop.ratio
        framing = crop.size or (0, 0), crop.resize or 0, *options, crop.anywhere, crop.flip
        left = set(extension.native.decode_jpegs(library, files, np.array(rows.keys, np.uint64), framing, tuple(out)))
        for row, shape in enumerate(shapes if self.changes else ()):
            if shape is None or row in left:
                left.add(row)
                continue
            try:
                self._move_boxes(rows.fields[row], self._cuts(shape, rows.keys[row]), shape)
            except ValueError:
                left.add(row)
        return sorted(left)

    def header(self, encoded: Encoded) -> Header:
        with encoded.open() as file:
            return Header(*upright_shape(file))

    def headers_together(self, rows: Rows, out: list[Any], rates: set[int]) -> Sequence[int]:
        if extension.available():
            out[:] = extension.native.jpeg_shapes(tuple([each.for_the_kernel() for each in rows.values]))
        return [row for row, shape in enumerate(out) if shape is None]

    def join(self, members: list[Array]) -> Array | list[Array]:
        if members or not self._crop.size:
            return super().join(members)
        return np.empty((0, *self._shape(self._crop.size)), np.uint8)

    def _shape(self, size: Shape) -> tuple[int, ...]:
        return *([self._views] if self._views else []), len(self._mode), *size

    def _room(self, shape: Shape | None) -> Array | None:
        """An array for the result of a picture of this shape, unless that will be refused."""
        size = shape and (self._crop.size or self._crop.resized(shape))
        return np.empty(self._shape(size), np.uint8) if size and math.prod(size) <= self._max_pixels else None

    def _cuts(self, frame: Shape, key: int) -> list[Cut]:
        return [self._crop.cut(frame, Draws(key + view)) for view in range(self._views or 1)]

    def _move_boxes(self, fields: Any, cuts: list[Cut], shape: Shape) -> None:
        for name in self.changes:
            views = moved_boxes(checked_boxes(name, fields[name]), shape, cuts)
            fields[name] = views if self._views else views[0]

    def _check_pixels(self, height: int, width: int, when: str = "") -> None:
        if height * width > self._max_pixels:
            raise ValueError(
                f"{when}the image is {width} by {height}, which is more than {self._max_pixels:,} pixels; "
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

    def _decode_jpeg(self, data: bytes, boxes: list[Box], size: Shape) -> list[Array]:
        """Boxes of the stored pixels, at a smaller scale if all are much larger than `size`."""
        import PIL.Image
        import simplejpeg

        height, width, stored, _ = simplejpeg.decode_jpeg_header(data, strict=False)
        # `resize` serves evaluation, whose figures are compared with those from torchvision's pixels.
        shrink = 1 if self._crop.resize else min(box.shrink(size) for box in boxes)
        least = {"min_height": -(-height // shrink), "min_width": -(-width // shrink)} if shrink > 1 else {}
        # Libjpeg's grey is not Pillow's where colours are strong.
        colors = self._mode if self._mode != "L" else "GRAY" if stored == "Gray" else "RGB"
        if (pixels := _strict_jpeg(data, colors, **least)) is None:
            whole, _ = self._decode_any(data)
            return [box.cut(whole) for box in boxes]
        parts = [box.scaled(1 / shrink, 1 / shrink).cut(pixels) for box in boxes]
        if self._mode == "L" and colors == "RGB":
            return [np.atleast_3d(np.asarray(PIL.Image.fromarray(part).convert("L"))) for part in parts]
        return parts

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
