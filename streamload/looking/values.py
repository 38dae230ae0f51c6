"""A sample as `show` holds it: flat fields of plain values, with what is known beyond them."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from streamload.data.columns import BFLOAT16
from streamload.data.dtypes import as_array
from streamload.looking.stored_media import Opener, Track, content_of, leaves, media_kind, tracks
from streamload.media.audio import Audio
from streamload.media.decoder import Encoded
from streamload.media.draws import Draws
from streamload.media.image import Image
from streamload.media.video import Video
from streamload.storage.file import Entry

SAMPLES, FIELDS, MEMBERS = 16, 64, 8
"""The most that a page shows of a batch, of a sample and of a list."""
FRAMES, FRAME_SIDE, SECONDS = 12, 160, 30
MASK_NAME = re.compile(r"mask|seg|annot", re.IGNORECASE)
_RATE_NAME = re.compile(r"(.*[._])?(sampl(e|ing)_?rate|sr)|rate")


@dataclass(frozen=True)
class Value:
    """One field of one sample. Numbers of any type are a numpy array."""

    data: Any
    kind: str | None = None
    """"image", "mask", "video" or "sound", where a decoder or a file tells it."""
    rate: float | None = None
    boxes: tuple[str, ...] = ()
    """The field whose boxes its decoder has moved."""
    time_axis: int | None = None
    """Of an array with two axes, the one whose size differs between samples."""
    note: str = ""
    """A label's class, a file's name and size, or why it cannot be shown."""


def plain(value: Any) -> Any:
    """Numbers as an array on the host, of a dtype that numpy computes with. Anything else stays as it is."""
    if isinstance(value, torch.Tensor):
        if value.is_meta:
            return value
        value = value.detach().to_dense()
        value = value.float() if value.is_floating_point() and value.itemsize < 4 else value
    elif isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        value = list(map(plain, value))
    elif hasattr(value, "getbands"):  # a Pillow image
        value = np.asarray(value if value.mode in ("P", "L", "1", "I", "I;16", "F") else value.convert("RGB"))
    if (array := as_array(value)) is None:
        return value.tolist() if isinstance(value, np.ndarray) else value
    array = np.abs(array) if array.dtype.kind == "c" else array
    return array.astype(np.float32) if array.dtype in (BFLOAT16, np.float16) else array


def dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path)) or "0"


def flat(sample: Any) -> dict[str, Value]:
    return {dotted(path): Value(plain(value)) for path, value in islice(leaves(sample, MEMBERS), FIELDS)}


def with_media(sample: dict[str, Value], opener: Opener, shard: Entry | None) -> dict[str, Value]:
    """A sample whose encoded media are decoded, and whose sound has the rate that another field states."""
    stated = (each.data for name, each in sample.items() if _RATE_NAME.fullmatch(name))
    rate = next((float(each) for each in stated if isinstance(each, np.ndarray) and not each.ndim and each > 999), None)
    made: dict[str, Value] = {}
    for name, value in sample.items():
        made[name] = replace(value, rate=value.rate or rate) if value.kind != "sound" else value
        held, path = content_of(value.data)
        try:
            content = opener.find(path, shard) if held is None and path else held
            if content is not None and (kind := media_kind(path or name, content)):
                for number, track in enumerate(tracks(kind, Encoded(content))):
                    shown = _decoded(track, bool(MASK_NAME.search(name)))
                    note = f"{path}: {shown.note}" if path and not number else shown.note
                    made[f"{name} (sound)" if number else name] = replace(shown, note=note)
        except Exception as error:  # A decoder may raise any, and a bad file is just what one looks for.
            made[name] = replace(made[name], note=f"cannot be decoded: {error}")
    return made


def _decoded(track: Track, is_mask: bool) -> Value:
    height, width, seconds, rate, _ = track.header()
    given = track.encoded, dict[str, Any](), Draws(0)
    if track.kind == "sound":
        return Value(Audio(duration=SECONDS, mono=False).decode(*given), "sound", rate, note=f"{seconds:.2f} s")
    assert height and width
    if track.kind == "video":
        size = max(1, round(height * (scale := min(1, FRAME_SIDE / max(height, width))))), max(1, round(width * scale))
        note = f"{width} x {height}, {seconds:.2f} s at {rate:.4g} fps"
        return Value(Video(frames=FRAMES, size=size).decode(*given), "video", note=note)
    if is_mask:
        with suppress(ValueError):  # It may be stored in colours.
            return Value(Image(mode="P").decode(*given), "mask", note=f"{width} x {height}")
    return Value(Image().decode(*given), "image", note=f"{width} x {height}")
