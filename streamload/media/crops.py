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
from streamload.media.draws import ACROSS, DOWN, FIRST_ATTEMPT, Draws

_AREAS, _RATIOS, _ATTEMPTS = (0.08, 1.0), (3 / 4, 4 / 3), 10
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


class Crop:
    """A decoder's `size` and `crop`, checked. `size` is None or `(height, width)`."""

    def __init__(self, size: int | tuple[int, int] | None, crop: str) -> None:
        self.random = arguments.choice("crop", crop, "center", "random") == "random"
        self.size: tuple[int, int] | None = None
        if size is not None:
            sides = size if isinstance(size, tuple | list) else (size, size)
            if len(sides) != 2:
                raise ValueError(f"size must be an integer or (height, width), not {size!r}")
            self.size = arguments.integer("size", sides[0]), arguments.integer("size", sides[1])
        elif self.random:
            raise ValueError("crop='random' needs a size")

    def box(self, height: int, width: int, draws: Draws) -> Box:
        """The part to keep."""
        if self.size is None:
            return Box(0, 0, height, width)
        if not self.random:
            return _middle(height, width, self.size[1] / self.size[0])
        for place in range(FIRST_ATTEMPT, FIRST_ATTEMPT + 2 * _ATTEMPTS, 2):
            area = height * width * (_AREAS[0] + draws.number(place) * (_AREAS[1] - _AREAS[0]))
            ratio = _RATIOS[0] * (_RATIOS[1] / _RATIOS[0]) ** draws.number(place + 1)
            high, wide = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < high <= height and 0 < wide <= width:
                top, left = draws.number(DOWN) * (height - high + 1), draws.number(ACROSS) * (width - wide + 1)
                return Box(int(top), int(left), high, wide)
        return _middle(height, width, min(max(width / height, _RATIOS[0]), _RATIOS[1]))


def _middle(height: int, width: int, ratio: float) -> Box:
    """The largest box in the middle whose width over its height is `ratio`."""
    high, wide = max(1, min(height, round(width / ratio))), max(1, min(width, round(height * ratio)))
    return Box((height - high) // 2, (width - wide) // 2, high, wide)


def dense(pixels: Array) -> Array:
    """The array as torch takes it. Numpy calls one contiguous even if an axis of length 1 has been reversed."""
    return np.require(pixels, requirements=("C", "W")).reshape(-1).reshape(pixels.shape)


def planes(pixels: Array, size: Shape | None, *, flip: bool = False) -> Array:
    """Turns uint8 `[height, width, channels]` into `[channels, *size]`, with an antialiased bilinear filter."""
    if size is not None and pixels.shape[:2] != size:
        if extension.available():
            extension.native.scale(pixels, size, flip, out := np.empty((pixels.shape[2], *size), np.uint8))
            return out
        # Torch's fastest kernel wants dense pixels with the channels last. It tells that by the stride of the first
        # axis too, which numpy would leave at 0.
        tensor = torch.from_numpy(dense(pixels)).unsqueeze(0).permute(0, 3, 1, 2)
        scaled = torch.nn.functional.interpolate(tensor, size, mode="bilinear", antialias=True)
        pixels = np.transpose(scaled.numpy()[0], (1, 2, 0))
    return dense((pixels[:, ::-1] if flip else pixels).transpose(2, 0, 1))


def nearest(pixels: Array, box: Box, frame: Shape, size: Shape) -> Array:
    """Cuts and scales without blending. The box was chosen on a picture of the shape `frame`, which may be another."""
    for axis, side in enumerate(size):
        centres = 2 * side * box[axis] + (2 * np.arange(side) + 1) * box[2 + axis]
        pixels = pixels.take(centres * pixels.shape[axis] // (2 * side * frame[axis]), axis)
    return pixels
