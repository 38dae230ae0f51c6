"""Arrays as pixels, and pixels and sound as `data:` URLs. It needs no library of the media extra."""

import base64
import colorsys
import io
import struct
import wave
import zlib

import numpy as np
import torch

from streamload.data.columns import Array

COLORS = np.array([colorsys.hsv_to_rgb((0.97 + 0.618 * n) % 1, 0.8, 0.95) for n in range(256)]) * 255
"""For numbers that name something. Neighbours lie far apart in hue."""
INKS = np.array([(52, 120, 214), (126, 184, 242), (36, 166, 160)])
PADDING, _NOT_FINITE = (222, 226, 232), (255, 0, 255)
_HEAT = np.array([(8, 8, 40), (70, 30, 130), (190, 55, 100), (250, 145, 50), (255, 250, 190)])


def _url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def png_url(frames: Array) -> str:
    """A PNG of `[frames, height, width, 3]` pixels. Several frames make an animation."""
    count, height, width, _ = frames.shape
    chunks = [b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0)]
    chunks += [b"acTL" + struct.pack(">2I", count, 0)] * (count > 1)
    for number, frame in enumerate(frames.astype(np.uint8)):
        # Each line is stored as its difference from the line above, which is PNG's filter 2.
        lines = np.diff(frame.reshape(height, -1), axis=0, prepend=np.uint8(0))
        data = zlib.compress(np.insert(lines, 0, 2, axis=1).tobytes())
        control = struct.pack(">5I2H2B", max(0, 2 * number - 1), width, height, 0, 0, 1, 6, 0, 0)
        chunks += [b"fcTL" + control] * (count > 1)
        chunks.append(b"fdAT" + struct.pack(">I", 2 * number) + data if number else b"IDAT" + data)
    framed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in [*chunks, b"IEND"]
    )
    return _url("image/png", b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def wav_url(sound: Array, rate: float) -> str:
    """A wav file of `[channels, time]`. Sound beyond the full scale of 1 is turned down, and not clipped."""
    sound = np.nan_to_num(sound, posinf=0, neginf=0)
    with wave.open(out := io.BytesIO(), "wb") as file:
        file.setparams((len(sound), 2, round(rate), 0, "NONE", ""))
        file.writeframes((sound.T * (32767 / max(1, np.abs(sound).max()))).round().astype(np.int16).tobytes())
    return _url("audio/wav", out.getvalue())


def spread(count: int, most: int) -> Array:
    """At most so many indices, evenly from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def finite_range(values: Array, axis: tuple[int, ...] | None = None) -> Array:
    finite, values = np.isfinite(values), values if values.dtype.kind == "f" else values.astype(np.float32)
    return np.array(
        [values.min(axis, where=finite, initial=np.inf), values.max(axis, where=finite, initial=-np.inf)], float
    )


def stretched(values: Array, low: Array, high: Array) -> Array:
    """From 0 to 1. Values without a range are taken as they are."""
    has_range = high > low
    shares: Array = (values - np.where(has_range, low, 0)) / np.where(has_range, high - low, 1)
    return np.nan_to_num(shares).clip(0, 1)


def colored(frames: Array, limits: Array) -> Array:
    """RGB for `[frames, height, width, channels]`, whose channels have these least and greatest values."""
    if frames.dtype == np.uint8:
        return np.broadcast_to(frames, (*frames.shape[:3], 3))
    # Normalising gives each channel a slightly different range. Larger differences are the pictures' own colours.
    if (limits[1] - limits[0]).min() < 0.8 * (limits[1].max() - limits[0].min()):
        limits = np.array([limits[0].min(), limits[1].max()])
    is_finite = np.isfinite(frames).all(axis=3, keepdims=True)
    return np.where(is_finite, (stretched(frames, *limits) * 255).round(), _NOT_FINITE)


def scaled(frames: Array, side: int, *, enlarge: bool = False) -> Array:
    """Floats of RGB frames, whose longer side is at most this."""
    factor = side / max(frames.shape[1:3])
    size = [max(1, round(each * (factor if enlarge else min(1, factor)))) for each in frames.shape[1:3]]
    planes = (torch.from_numpy(np.array(frame, np.float32)).permute(2, 0, 1) for frame in frames)
    return np.stack(
        [torch.nn.functional.adaptive_avg_pool2d(each, (size[0], size[1])).permute(1, 2, 0).numpy() for each in planes]
    ).round()


def nearest(values: Array, height: int, width: int) -> Array:
    """The last two axes at another size, without blending."""
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int)
        for old, new in zip(values.shape[-2:], (height, width), strict=True)
    )
    return values[..., rows[:, None], columns]


def draw_boxes(frame: Array, boxes: Array) -> None:
    """Outlines boxes that are given as shares of the frame's width and height."""
    height, width, _ = frame.shape
    for number, box in enumerate(boxes):
        if np.isfinite(box).all() and (box[:2] < box[2:]).all() and (box[:2] < 1).all() and (box[2:] > 0).all():
            left, top, right, bottom = (box.clip(0, 1) * (width, height, width, height)).round().astype(int)
            part = frame[min(top, height - 1) : max(bottom, top + 1), min(left, width - 1) : max(right, left + 1)]
            part[:3] = part[-3:] = part[:, :3] = part[:, -3:] = COLORS[number % len(COLORS)]


def heat_map(values: Array) -> Array:
    """One frame for `[features, time]`, with the first feature at the bottom as in a spectrogram."""
    shown = nearest(values, min(len(values), 128), min(values.shape[1], 400))[::-1]
    levels, stops = stretched(shown, *finite_range(values)), np.linspace(0, 1, len(_HEAT))
    pixels = np.stack([np.interp(levels, stops, channel) for channel in _HEAT.T], axis=-1)
    return np.where(np.isfinite(shown)[..., None], pixels, _NOT_FINITE)[None]


def waveform(sound: Array, height: int = 48) -> Array:
    """One frame for `[channels, time]`, with a band for each channel."""
    starts = np.unique(np.linspace(0, sound.shape[1] - 1, 281).astype(int)[:-1])
    low, high = finite_range(sound)
    tops, bottoms = (
        1 - stretched(each.reduceat(sound, starts, axis=1), low.clip(max=0), high.clip(min=0))
        for each in (np.maximum, np.minimum)
    )
    lines = np.arange(height)[:, None]
    is_inked = (lines >= (tops[:, None] * (height - 1)).round()) & (lines <= (bottoms[:, None] * (height - 1)).round())
    pixels = np.where(is_inked[..., None], INKS[0], (241, 243, 246))
    pixels[:, :, ~np.logical_and.reduceat(np.isfinite(sound).all(axis=0), starts)] = _NOT_FINITE
    return pixels.reshape(1, -1, len(starts), 3)
