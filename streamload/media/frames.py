"""Turns a video's decoded frames into pixels: upright, in RGB or as depths."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from streamload.data.columns import Array

if TYPE_CHECKING:
    from av import VideoFrame
    from av.video.plane import VideoPlane
    from av.video.reformatter import VideoReformatter

_STEP = 16
"""FFmpeg converts to planes of RGB so many columns at a time, and may leave those that remain unwritten."""


class Orientation(NamedTuple):
    """One of the eight ways to turn and mirror a frame: its axes may swap, and each may then run backwards."""

    swapped: bool = False
    down: int = 1
    across: int = 1

    @classmethod
    def of(cls, frame: "VideoFrame") -> "Orientation":
        """By the display matrix, which shows the pixel (x, y) at (ax + cy, bx + dy)."""
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return cls()
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        swapped = abs(b) > abs(a)
        if swapped:
            a, b, c, d = c, d, a, b
        if 100 * abs(b) > abs(d) or 100 * abs(c) > abs(a):  # Half a degree is taken for rounding.
            raise ValueError(
                f"its display matrix turns it by {frame.rotation} degrees, and only right angles are applied: "
                "encode it anew with ffmpeg, which turns the pixels themselves"
            )
        return cls(swapped, -1 if d < 0 else 1, -1 if a < 0 else 1)

    def upright(self, pixels: Array) -> Array:
        """A view of a `[height, width, ...]` array."""
        return (pixels.swapaxes(0, 1) if self.swapped else pixels)[:: self.down, :: self.across]


def has_fast_planes(frame: "VideoFrame") -> bool:
    """Whether `rgb_planes` gives the same values as a conversion to rgb24."""
    plain = frame.format.name == "yuv420p" and frame.height % 2 == 0 and not frame.interlaced_frame
    return plain and frame.planes[0].line_size > 0


def rgb_planes(frame: "VideoFrame", reformatter: "VideoReformatter") -> list[Array]:
    """Red, green and blue, three times as fast as by way of rows of RGB."""
    width = frame.width
    if width % _STEP:
        wider = type(frame)(width + -width % _STEP, frame.height, frame.format.name)
        wider.colorspace, wider.color_range = frame.colorspace, frame.color_range
        for plane, target in zip(frame.planes, wider.planes, strict=True):
            _rows(target, plane.width)[:] = _rows(plane, plane.width)
        frame = wider
    green, blue, red = reformatter.reformat(frame, format="gbrp", threads=1).planes
    return [_rows(plane, width) for plane in (red, green, blue)]


def _rows(plane: "VideoPlane", width: int) -> Array:
    return np.asarray(plane).reshape(plane.height, -1)[:, :width]


def depth_codes(frame: "VideoFrame", height: int, width: int) -> Array:
    """The `[height, width, 1]` codes of a depth camera."""
    if (frame.format.name, frame.height, frame.width) != ("gray12le", height, width):
        raise ValueError(
            f"its camera is marked as a depth map, whose frames are gray12le and of one size, but one is "
            f"{frame.format.name} of {frame.width} x {frame.height}: to get RGB, set is_depth_map to false in "
            "meta/info.json"
        )
    return frame.to_ndarray()[..., None]


def nearest(pixels: Array, size: tuple[int, int]) -> Array:
    """Scales `[height, width, ...]` by taking the pixel that is nearest to each new one's centre."""
    for axis, side in enumerate(size):
        if side != pixels.shape[axis]:
            pixels = pixels.take((2 * np.arange(side) + 1) * pixels.shape[axis] // (2 * side), axis)
    return pixels
