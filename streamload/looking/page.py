"""The page that `show` makes."""

import os
from collections.abc import AsyncIterable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from streamload.data.columns import Array
from streamload.dataset.dataset import Dataset
from streamload.dataset.outline import summary
from streamload.dataset.wrap import as_dataset
from streamload.loader import Loader
from streamload.looking import drawing
from streamload.looking.batches import Fill, take_apart
from streamload.looking.cards import SHARP, Card, image, text
from streamload.looking.datasets import first_samples
from streamload.looking.stored_media import connected, leaves
from streamload.looking.values import FIELDS, SAMPLES, Value, with_media
from streamload.storage.store import Store

_BYTES = 4_000_000
"""Once the samples take so much, no other is begun."""
_POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"
# Every rule is scoped, and greys are translucent, so that it sits in a light or a dark notebook and leaves that alone.
_STYLE = """
.streamload{font:13px/1.45 system-ui,sans-serif;text-align:left;overflow-wrap:anywhere}
.streamload h3{font-size:17px;margin:0 0 6px}
.streamload p{margin:0;white-space:pre-wrap;max-height:16em;overflow:auto}
.streamload small{font-size:12px;opacity:.7}
.streamload code{font:12px ui-monospace,monospace;background:none;white-space:inherit}
.streamload img{display:inline-block;max-width:100%;margin:2px 2px 2px 0;border-radius:4px;vertical-align:top}
.streamload audio{width:100%;height:32px}
.streamload .sl-fill{margin-top:10px}
.streamload .sl-cards{display:grid;grid-template-columns:repeat(auto-fill,minmax(270px,1fr));gap:10px;margin-top:12px}
.streamload .sl-card{display:grid;gap:6px;align-content:start;padding:10px;border:1px solid #8884;border-radius:8px}
.streamload .sl-chip{display:inline-block;margin-right:12px}
.streamload .sl-chip i{display:inline-block;width:9px;height:9px;margin-right:4px;border-radius:2px}
"""


@dataclass(frozen=True, repr=False)
class Page:
    """What `show` gives without a path."""

    title: str
    body: str

    def __repr__(self) -> str:
        return f"<{self.title}: a notebook displays this, and show(data, 'page.html') writes it>"

    def _repr_html_(self) -> str:
        # Without the last two classes, a notebook would typeset text between dollar signs.
        return (
            f'<style>{_STYLE}</style><div class="streamload tex2jax_ignore mathjax_ignore">'
            f"<h3>{self.title}</h3>{self.body}</div>"
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        head = f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        head += f'<meta name="viewport" content="width=device-width"><title>{self.title}</title>'
        whole = f"<!DOCTYPE html>\n<html><head>{head}</head><body>{self._repr_html_()}</body></html>\n"
        Path(path).write_text(whole, encoding="utf-8")


def page_of(data: Any) -> Page:
    if isinstance(data, Loader | torch.utils.data.DataLoader | Iterator | AsyncIterable):
        raise TypeError(
            f"show takes a batch or a data set, since to take from a {type(data).__name__} would move its place; "
            "give it next(iter(loader))"
        )
    is_samples = isinstance(data, list) and all(isinstance(each, Mapping | tuple) for each in data)
    if (
        is_samples
        or isinstance(data, Dataset)
        or not (isinstance(data, Mapping | list | tuple | np.ndarray | torch.Tensor) or is_dataclass(data))
    ):
        return dataset_page(as_dataset(data))
    # One sample, as a torch `Dataset` gives it, would pass for a batch of three grey pictures.
    values = [value for _, value in leaves(data, 1)]
    shapes = [tuple(value.shape) for value in values if isinstance(value, np.ndarray | torch.Tensor)]
    has_image = any(len(shape) == 3 and shape[0] == 3 and min(shape[1:]) > 8 for shape in shapes)
    if has_image and max(map(len, shapes)) == 3 and any(isinstance(value, int | str) for value in values):
        return dataset_page(as_dataset([data]))
    return _batch_page(data)


def dataset_page(data: Dataset, root: str | None = None) -> Page:
    samples = first_samples(data, SAMPLES, root)
    cards = _cards({f"Sample {number}": sample for number, sample in enumerate(samples)})
    return Page(f"The first {len(cards)} samples" if len(cards) != 1 else "The first sample", _grid(cards))


def _batch_page(data: Any) -> Page:
    batch = take_apart(data)
    with connected(Store()) as opener:
        rows = {f"Row {number}": with_media(each, opener, None) for number, each in enumerate(batch.samples)}
    cards = _cards(rows)
    title = f"A batch of {batch.size:,}" + f", of which the first {len(cards)} are shown" * (len(cards) < batch.size)
    fields = (
        f'<span class="sl-chip"><b>{text(name)}</b> <small>{text(summary(value))}</small></span>'
        for name, value in list(batch.fields.items())[:FIELDS]
    )
    cards += _cards({"The whole batch": batch.shared}) if batch.shared else []
    return Page(title, "".join([*fields, *map(_fill, batch.fills[:4]), _grid(cards)]))


def _grid(cards: list[str]) -> str:
    return f'<div class="sl-cards">{"".join(cards)}</div>'


def _cards(samples: dict[str, dict[str, Value]]) -> list[str]:
    for name in set[str]().union(*samples.values()):
        own = [each for each in samples.values() if name in each and getattr(each[name].data, "ndim", 0) == 2]
        if (varies := np.ptp([each[name].data.shape for each in own] or [(0, 0)], axis=0) > 0).sum() == 1:
            for each in own:
                each[name] = replace(each[name], time_axis=int(varies.argmax()))
    with np.errstate(all="ignore"):
        cards, made, size = {title: Card(sample) for title, sample in samples.items()}, list[str](), 0
        limits: dict[str, Array] = {}  # One range for all samples, so that a dark picture stays dark.
        for name, frames in (each for card in cards.values() for each in card.pictures.items()):
            ranges = np.broadcast_to(drawing.finite_range(frames, (0, 1, 2)), (2, 3))
            low, high = limits.get(name, ranges)
            limits[name] = np.array([np.minimum(low, ranges[0]), np.maximum(high, ranges[1])])
        for title, card in cards.items():
            rows = []
            for name in samples[title]:
                rows.append(card.html(name, limits) if size < 2 * _BYTES else f"<b>{text(name)} …</b>")
                size += len(rows[-1])
            made.append(f'<div class="sl-card"><small>{title}</small>{"".join(rows)}</div>')
            if size > _BYTES:
                break
    return made


def _fill(fill: Fill) -> str:
    """A line of pixels for each row, grey on padding, in which packed samples differ in colour."""
    rows, steps = fill.segments.shape
    share = np.count_nonzero(fill.segments) / max(1, fill.segments.size)
    shown = drawing.nearest(fill.segments, min(rows, 128), min(steps, 1024))
    order = np.cumsum(np.diff(shown, axis=1, prepend=0) * (shown != 0) != 0, axis=1) - 1
    inks = drawing.INKS[order % len(drawing.INKS) * (fill.segments.dtype != bool)]
    pixels = np.where(shown[..., None] != 0, inks, drawing.PADDING)
    thickness = max(1, min(16, 192 // len(pixels)))
    pixels = pixels.repeat(thickness, axis=0)
    pixels[thickness - 1 :: thickness] = 255 if thickness > 3 else pixels[thickness - 1 :: thickness]
    note = f"{rows:,} rows of {steps:,} steps" + ", judged by the pad values" * fill.is_guessed
    heading = f"<b>{text(fill.name)}</b> {share:.1%} full, {1 - share:.1%} padding <small>{note}</small>"
    return f'<div class="sl-fill">{heading}{image(pixels[None], f"width:100%;height:{len(pixels)}px;{SHARP}")}</div>'
