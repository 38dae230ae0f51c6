"""The HTML for a sample's fields. Whatever comes from the data goes through `text`."""

import html
import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from streamload.data.columns import Array
from streamload.errors import without_secrets
from streamload.looking import drawing
from streamload.looking.stored_media import content_of, media_kind
from streamload.looking.values import FRAME_SIDE, FRAMES, MASK_NAME, MEMBERS, SECONDS, Value

_SIDE, _NUMBERS, _LETTERS, _SOUND_VALUES = 280, 40, 1200, 500_000
SHARP = "image-rendering:pixelated"
_UNSHOWABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_VIDEO_NAME = re.compile("video|clip|frames", re.IGNORECASE)
_LABELS_NAME = re.compile("label|class|categor", re.IGNORECASE)


def text(value: object, most: int = 200) -> str:
    """The start of a value as HTML, with control characters spelt out, and without the secrets of a URL."""
    whole = without_secrets(whole) if re.match(r"\w+://", whole := str(value)) else whole
    start = _UNSHOWABLE.sub(lambda found: ascii(found[0])[1:-1], whole[:most])
    return html.escape(start) + f"… ({len(whole):,} characters)" * (len(whole) > most)


def image(frames: Array, style: str = "") -> str:
    """A small picture is enlarged by the browser, by a whole factor."""
    if not style and (factor := 136 // max(frames.shape[1:3])) > 1:
        style = f"width:{frames.shape[2] * factor}px;{SHARP}"
    return f'<img alt="" style="{style}" src="{drawing.png_url(frames)}">'


def _chip(number: int, label: str) -> str:
    color = ",".join(f"{each:.0f}" for each in drawing.COLORS[number % len(drawing.COLORS)])
    return f'<span class="sl-chip"><i style="background:rgb({color})"></i>{label}</span>'


def _numbers(values: Array) -> str:
    first = (f"{each:.5g}" if isinstance(each, float) else str(each) for each in values.flat[:_NUMBERS].tolist())
    return " ".join(first) + " …" * (values.size > _NUMBERS)


def _frames(name: str, value: Value) -> Array | None:
    """The value as `[frames, height, width, channels]`, if it can be pictures."""
    array = value.data
    if not isinstance(array, np.ndarray) or array.ndim < 2 or not array.size or value.kind == "sound":
        return None
    is_told, is_float = value.kind is not None, array.dtype.kind == "f"
    if array.ndim == 2:
        is_picture = min(array.shape) >= 8 and (not is_float or array.shape[0] == array.shape[1] <= 64)
        return array[None, :, :, None] if is_picture or is_told or MASK_NAME.search(name) else None
    if array.shape[-3] in (1, 3) or (array.shape[-3] == 4 and array.shape[-1] > 4):
        array = np.moveaxis(array, -3, -1)
    elif array.ndim == 4 and len(array) == 3 and array.shape[-1] > 4:  # Some video models take channels before time.
        array = np.moveaxis(array, 0, -1)
    elif array.shape[-1] not in (1, 3, 4):
        array = array[..., None]
    return array.reshape(-1, *array.shape[-3:]) if is_told or min(array.shape[-3:-1]) > 1 else None


def _are_boxes(name: str, array: Any) -> bool:
    if not isinstance(array, np.ndarray) or array.shape[-1:] != (4,) or array.ndim > 3:
        return False
    is_ordered = array.ndim > 1 and array.dtype.kind == "f" and (array[..., :2] <= array[..., 2:]).all()
    return "box" in name.lower() or bool(is_ordered)


class Card:
    """One sample, whose masks and boxes have found their pictures."""

    def __init__(self, sample: dict[str, Value]) -> None:
        self._sample = sample
        moved = {name: owner for owner, value in sample.items() for name in value.boxes}
        boxes = [name for name, value in sample.items() if not value.kind and _are_boxes(name, value.data)]
        found = {name: _frames(name, value) for name, value in sample.items() if name not in boxes}
        self._frames = {name: frames for name, frames in found.items() if frames is not None}
        self._masks = [name for name in self._frames if self._is_mask(name)]
        self.pictures = {
            name: frames[drawing.spread(len(frames), FRAMES), ..., :3]
            for name, frames in self._frames.items()
            if name not in self._masks
        }
        self._boxes = {name: moved.get(name) or self._picture_for(name, self.pictures) for name in boxes}

    def _is_mask(self, name: str) -> bool:
        frames, kind = self._frames[name], self._sample[name].kind
        if kind or (frames.shape[3] > 1 and frames.max() > 1):
            return kind == "mask"
        if MASK_NAME.search(name) or frames.dtype.kind == "f":
            return bool(MASK_NAME.search(name) and (frames % 1 == 0).all())
        # Bytes may as well be a grey photo. Beside a colour picture of their size, few distinct values tell a mask.
        beside = frames.shape[3] == 1 and (*frames.shape[1:3], 3) in (each.shape[1:] for each in self._frames.values())
        return frames.dtype in (bool, np.int64) or (beside and len(np.unique(frames[0])) <= 32)

    def _picture_for(self, name: str, among: Iterable[str]) -> str | None:
        """Of several pictures, `left_boxes` belong to `left_image`."""

        def fit(other: str) -> tuple[bool, float]:
            return min(self.pictures[other].shape[1:3]) >= 16, SequenceMatcher(None, name, other).ratio()

        return max(among, key=fit, default=None)

    def html(self, name: str, limits: dict[str, Array]) -> str:
        """A field's row. `limits` has the range of each channel for each field of pictures."""
        value = self._sample[name]
        data, notes = value.data, [value.note]
        if isinstance(data, np.ndarray) and data.ndim and not (value.kind and value.note):
            notes.append(str(list(data.shape)))
        if isinstance(data, np.ndarray) and data.dtype.kind == "f" and data.size > _NUMBERS and not value.note:
            odd = data.size - np.count_nonzero(np.isfinite(data))
            notes += ["{:.3g} to {:.3g}".format(*drawing.finite_range(data)), f"{odd:,} NaN or infinite" * bool(odd)]
        if name in self.pictures:
            body = self._pictures(name, self._pixels(name, limits))
        elif name in self._masks:
            body = self._mask(name, limits)
        elif self._boxes.get(name):
            body = self._legend(data)
        elif isinstance(data, np.ndarray):
            body = _array(value, notes)
        else:
            held, path = content_of(data)
            data = data if held is None else f"{path or ''} {len(held):,} bytes: {held[:24]!r}".strip()
            body = f"<p>{text(data, _LETTERS)}</p>"
        note = text(" · ".join(filter(None, notes)), 400)
        return f"<div><b>{text(name)}</b> <small>{note}</small><div>{body}</div></div>"

    def _is_clip(self, name: str) -> bool:
        kind, count = self._sample[name].kind or media_kind(name), len(self._frames[name])
        return count > 1 and kind != "image" and bool(kind == "video" or count > 4 or _VIDEO_NAME.search(name))

    def _pixels(self, name: str, limits: dict[str, Array], *, with_boxes: bool = True) -> Array:
        """A field's pictures at the size in which they are shown, with their boxes."""
        frames, count = self.pictures[name], len(self._frames[name])
        boxes = [self._sample[each].data for each, owner in self._boxes.items() if owner == name and with_boxes]
        side = FRAME_SIDE if self._is_clip(name) else _SIDE
        colored = (drawing.colored(each[None], limits[name]) for each in frames)
        pixels = np.concatenate([drawing.scaled(each, side, enlarge=bool(boxes)) for each in colored])
        for each in boxes:
            for frame, number in zip(pixels, drawing.spread(count, FRAMES), strict=True):
                own = each[number] if each.ndim == 3 and len(each) == count else each.reshape(-1, 4)
                drawing.draw_boxes(frame, own / np.tile(frames.shape[2:0:-1], 2))
        return pixels

    def _pictures(self, name: str, pixels: Array) -> str:
        if not self._is_clip(name):
            return "".join(image(each[None], "width:calc(50% - 4px)" * (len(pixels) > 1)) for each in pixels[:MEMBERS])
        strip = drawing.scaled(pixels[drawing.spread(len(pixels), 4)], 68)
        return image(pixels, "width:100%") + "".join(image(each[None], "width:calc(25% - 4px)") for each in strip)

    def _mask(self, name: str, limits: dict[str, Array]) -> str:
        planes = np.moveaxis(self._frames[name], 3, 1).reshape(-1, *self._frames[name].shape[1:3])
        height, width = planes.shape[1:]
        sizes = {each: own.shape[1:3] for each, own in self.pictures.items()}
        alike = (each for each, (h, w) in sizes.items() if abs(h * width - w * height) <= max(height, width, h, w))
        owner = self._picture_for(name, alike)
        if len(planes) > 1 and len(planes) != len(self._frames[owner] if owner else ()) and planes.max() <= 1:
            planes = np.where(planes.any(axis=0), planes.argmax(axis=0) + 1, 0)[None]  # A plane for each object.
        planes = planes[drawing.spread(len(planes), FRAMES)]
        black = np.zeros((1, height, width, 3), np.uint8)
        pixels = self._pixels(owner, limits, with_boxes=False) if owner else drawing.scaled(black, _SIDE)
        labels = drawing.nearest(planes, *pixels.shape[1:3]).astype(np.int64)[..., None]
        labels = labels if len(pixels) in (1, len(labels)) else labels[:1]
        colors = drawing.COLORS[(labels[..., 0] - 1) % len(drawing.COLORS)]
        blended = np.where(labels != 0, 0.45 * pixels + 0.55 * colors if owner else colors, pixels)
        chips = (_chip(each - 1, str(each)) for each in np.unique(labels)[:_NUMBERS].tolist() if each)
        return f"{self._pictures(owner or name, blended)}<p>{''.join(chips)}</p>"

    def _legend(self, boxes: Array) -> str:
        """Each box in its colour, with its label if a field has as many. Of several views, the first."""
        boxes = boxes[:1].reshape(-1, 4) if boxes.ndim == 3 else boxes.reshape(-1, 4)
        fields = (value.data for name, value in self._sample.items() if _LABELS_NAME.search(name))
        lists = (each.tolist() if isinstance(each, np.ndarray) and each.ndim == 1 else each for each in fields)
        labels = next((each for each in lists if isinstance(each, list) and len(each) == len(boxes)), None)
        chips = (
            _chip(number, ("" if labels is None else f"{text(labels[number])}: ") + _numbers(box.round(1)))
            for number, box in enumerate(boxes[: 2 * MEMBERS])
            if box.any()
        )
        return f"<p>{''.join(chips)}{'…' * (len(boxes) > 2 * MEMBERS)}</p>"


def _array(value: Value, notes: list[str]) -> str:
    """Sound, features over time, or just numbers."""
    array = value.data
    is_signal = array.dtype.kind == "f" or (array.dtype == np.int16 and bool(value.rate))
    if not is_signal or array.ndim not in (1, 2) or array.size <= (0 if value.kind == "sound" else _NUMBERS):
        return f"<p><code>{_numbers(array)}</code></p>"
    lines = np.atleast_2d(array)
    lines = lines.T if (np.argmax(lines.shape) if value.time_axis is None else value.time_axis) == 0 else lines
    if len(lines) > 2 and (len(lines) > MEMBERS or lines.shape[1] < 1000):
        return image(drawing.heat_map(lines), "width:100%;height:96px")
    lines = lines if len(lines) < 3 or not value.rate else lines.mean(axis=0, keepdims=True)
    shown = image(drawing.waveform(lines), "width:100%;height:56px")
    if not value.rate or value.rate > 1e6 or (value.kind != "sound" and lines.shape[1] < value.rate / 20):
        return shown
    steps = min(int(SECONDS * value.rate), _SOUND_VALUES // len(lines))
    sound = lines[:, :steps] / (32768 if array.dtype == np.int16 else 1)
    notes += [f"{value.rate:,.0f} Hz", f"the first {steps / value.rate:.0f} s play" * (steps < lines.shape[1])]
    return f'{shown}<audio controls src="{drawing.wav_url(sound, value.rate)}"></audio>'
