"""Turns an image or a clip's frames upright, chooses the part that is kept, and scales it.

`kernels/native/crops.c` chooses the same parts of common JPEGs.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from streamload import arguments
from streamload.data.columns import Array
from streamload.kernels import extension
from streamload.media.draws import ACROSS, DOWN, FIRST_ATTEMPT, FLIP, Draws

SCALE, RATIO, _ATTEMPTS = (0.08, 1.0), (3 / 4, 4 / 3), 10
"""The usual random resized crop: its share of the area, and its width over its height."""
_OVERSAMPLING, _FEWEST_PIXELS = 1.5, 128
"""A JPEG is decoded at a smaller scale only while each side keeps so many pixels for each of the result's, and so many
in all, since the crop then moves to the nearest whole one."""

Shape: TypeAlias = tuple[int, int]


class Turn(NamedTuple):
    """One of the eight ways to turn and mirror a picture: its axes may swap, and each may then run backwards."""

    swap: bool = False
    down: int = 1
    across: int = 1

    def shape(self, stored: Shape) -> Shape:
        return stored[::-1] if self.swap else stored

    def upright(self, pixels: Array) -> Array:
        """A view of a `[height, width, ...]` array."""
        return (pixels.swapaxes(0, 1) if self.swap else pixels)[:: self.down, :: self.across]


class Box(NamedTuple):
    """A rectangle of pixels."""

    top: int
    left: int
    height: int
    width: int

    def cut(self, pixels: Array) -> Array:
        """A view of this part of a `[height, width, ...]` array."""
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]

    def shrink(self, size: Shape) -> int:
        """How many times smaller a JPEG may be decoded, if this part of it is scaled to `size`."""
        spare = min(own / max(_OVERSAMPLING * side, _FEWEST_PIXELS) for own, side in zip(self[2:], size, strict=True))
        return next((each for each in (8, 4, 2) if each <= spare), 1)

    def scaled(self, down: float, across: float) -> "Box":
        """The same part of the picture at another size."""
        top, left = round(self.top * down), round(self.left * across)
        bottom, right = round((self.top + self.height) * down), round((self.left + self.width) * across)
        return Box(
            min(top, max(0, bottom - 1)), min(left, max(0, right - 1)), max(1, bottom - top), max(1, right - left)
        )


class Cut(NamedTuple):
    """What is made of an upright picture of the shape `frame`: `box` is scaled to `scaled`, and `window` is kept."""

    frame: Shape
    box: Box
    scaled: Shape
    window: Box
    flip: bool

    @property
    def size(self) -> Shape:
        """The result's height and width."""
        return self.window[2:]

    @property
    def is_whole(self) -> bool:
        """Whether it changes nothing."""
        return self.frame == self.box[2:] == self.scaled == self.size and not self.flip

    def planes(self, pixels: Array) -> Array:
        """Turns uint8 `[height, width, channels]` into `[channels, *size]`, with an antialiased bilinear filter."""
        return self.planes_of_box(self.box.cut(pixels))

    def planes_of_box(self, pixels: Array) -> Array:
        """The same from the box's pixels alone, at any scale."""
        if pixels.shape[:2] != self.scaled:
            if extension.available():
                out = np.empty((pixels.shape[2], *self.size), np.uint8)
                extension.native.scale(pixels, self.scaled, self.window, self.flip, out)
                return out
            # Torch's fastest kernel wants dense pixels with the channels last. It tells that by the stride of the
            # first axis too, which numpy would leave at 0.
            tensor = torch.from_numpy(dense(pixels)).unsqueeze(0).permute(0, 3, 1, 2)
            scaled = torch.nn.functional.interpolate(tensor, self.scaled, mode="bilinear", antialias=True)
            pixels = np.transpose(scaled.numpy()[0], (1, 2, 0))
        pixels = self.window.cut(pixels)
        return dense((pixels[:, ::-1] if self.flip else pixels).transpose(2, 0, 1))

    def nearest(self, pixels: Array) -> Array:
        """Gives `[*size, channels]` without blending, from the picture at any scale."""
        for axis, side in enumerate(self.scaled):
            if pixels.shape[axis] == self.frame[axis] == self.box[2 + axis] == side == self.size[axis]:
                continue
            kept = self.window[axis] + np.arange(self.size[axis])
            centres = 2 * side * self.box[axis] + (2 * kept + 1) * self.box[2 + axis]
            pixels = pixels.take(centres * pixels.shape[axis] // (2 * side * self.frame[axis]), axis)
        return pixels[:, ::-1] if self.flip else pixels


class Crop:
    """A decoder's options for its geometry, checked. `size` is None or `(height, width)`."""

    def __init__(
        self,
        size: int | tuple[int, int] | None,
        crop: str,
        *,
        resize: int | None = None,
        scale: tuple[float, float] = SCALE,
        ratio: tuple[float, float] = RATIO,
        flip: bool = False,
    ) -> None:
        self.anywhere = arguments.choice("crop", crop, "center", "random") == "random"
        self.flip, self.resize = arguments.flag("flip", flip), arguments.optional_integer("resize", resize)
        self.scale, self.ratio = _bounds("scale", scale, allow_zero=True), _bounds("ratio", ratio)
        self.random = self.anywhere or self.flip
        self.size: Shape | None = None
        if size is not None:
            sides = size if isinstance(size, tuple | list) else (size, size)
            if len(sides) != 2:
                raise ValueError(f"size must be an integer or (height, width), not {size!r}")
            self.size = arguments.integer("size", sides[0]), arguments.integer("size", sides[1])
        elif self.anywhere:
            raise ValueError("crop='random' needs a size")
        if self.resize and self.size and self.resize < min(self.size):
            raise ValueError(f"resize={resize} leaves too few pixels to cut size={size} from")
        if not 0 < self.scale[1] <= 1:
            raise ValueError(f"scale is a share of the area, so it must end above 0 and at 1 or less, not {scale}")
        if (self.scale, self.ratio) != (SCALE, RATIO) and (self.resize or not self.anywhere):
            raise ValueError("scale and ratio belong to a random resized crop, which is crop='random' without resize")

    def cut(self, frame: Shape, draws: Draws) -> Cut:
        """What to make of an upright picture of this height and width."""
        box, flip = Box(0, 0, *frame), self.flip and draws.number(FLIP) < 0.5
        scaled = self.resized(frame) if self.resize else self.size or frame
        window = Box(0, 0, *scaled)
        if self.size and self.resize:
            window = self._window(scaled, self.size, draws)
        elif self.size:
            box = self._random_box(*frame, draws) if self.anywhere else _middle(*frame, self.size[1] / self.size[0])
        return Cut(frame, box, scaled, window, flip)

    def resized(self, frame: Shape) -> Shape:
        """The shape whose short side is `resize`. The long one is rounded down, as in torchvision."""
        side, short = self.resize or min(frame), min(frame)
        return frame[0] * side // short, frame[1] * side // short

    def _window(self, scaled: Shape, size: Shape, draws: Draws) -> Box:
        down, across = scaled[0] - size[0], scaled[1] - size[1]
        if min(down, across) < 0:
            raise ValueError(
                f"resize={self.resize} makes it {scaled[0]} high and {scaled[1]} wide, too small for size={size}"
            )
        return _anywhere(scaled, size, draws) if self.anywhere else Box(round(down / 2), round(across / 2), *size)

    def _random_box(self, height: int, width: int, draws: Draws) -> Box:
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for place in range(FIRST_ATTEMPT, FIRST_ATTEMPT + 2 * _ATTEMPTS, 2):
            area = height * width * (least + draws.number(place) * (most - least))
            ratio = narrowest * (widest / narrowest) ** draws.number(place + 1)
            high, wide = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < high <= height and 0 < wide <= width:
                return _anywhere((height, width), (high, wide), draws)
        return _middle(height, width, min(max(width / height, narrowest), widest))


def _bounds(name: str, value: object, *, allow_zero: bool = False) -> tuple[float, float]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be (lowest, highest), not {value!r}")
    lowest, highest = (arguments.number(name, each, allow_zero=allow_zero) for each in value)
    if lowest > highest:
        raise ValueError(f"{name} must be (lowest, highest), not {value!r}")
    return lowest, highest


def _anywhere(frame: Shape, size: Shape, draws: Draws) -> Box:
    top, left = draws.number(DOWN) * (frame[0] - size[0] + 1), draws.number(ACROSS) * (frame[1] - size[1] + 1)
    return Box(int(top), int(left), *size)


def _middle(height: int, width: int, ratio: float) -> Box:
    """The largest box in the middle whose width over its height is `ratio`."""
    high, wide = max(1, min(height, round(width / ratio))), max(1, min(width, round(height * ratio)))
    return Box((height - high) // 2, (width - wide) // 2, high, wide)


def dense(pixels: Array) -> Array:
    """The array as torch takes it. Numpy calls one contiguous even if an axis of length 1 has been reversed."""
    return np.require(pixels, requirements=("C", "W")).reshape(-1).reshape(pixels.shape)
