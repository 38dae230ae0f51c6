"""Turns a video's decoded frames into pixels: upright, in RGB or as depths."""

from typing import TYPE_CHECKING

import numpy as np

from streamload.data.columns import Array
from streamload.media.crops import Turn

if TYPE_CHECKING:
    from av import VideoFrame
    from av.video.plane import VideoPlane
    from av.video.reformatter import VideoReformatter

_STEP = 16
"""FFmpeg converts to planes of RGB so many columns at a time, and may leave those that remain unwritten."""


def display_turn(frame: "VideoFrame") -> Turn:
    """By the display matrix, which shows the pixel (x, y) at (ax + cy, bx + dy)."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return Turn()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    swap = abs(b) > abs(a)
    if swap:
        a, b, c, d = c, d, a, b
    if 100 * abs(b) > abs(d) or 100 * abs(c) > abs(a):  # Half a degree is taken for rounding.
        raise ValueError(
            f"its display matrix turns it by {frame.rotation} degrees, and only right angles are applied: "
            "encode it anew with ffmpeg, which turns the pixels themselves"
        )
    return Turn(swap, -1 if d < 0 else 1, -1 if a < 0 else 1)


def has_fast_planes(frame: "VideoFrame") -> bool:
    """Whether `rgb_planes` gives the same values as a conversion to rgb24."""
    plain = frame.format.name == "yuv420p" and frame.height % 2 == 0 and not frame.interlaced_frame
    return plain and frame.width >= _STEP and frame.planes[0].line_size > 0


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
