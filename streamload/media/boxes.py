"""Bounding boxes, as x1, y1, x2, y2 on pixel edges, which follow their image's crop, scale and flip."""

from typing import Any

import numpy as np

from streamload.data.columns import Array
from streamload.data.dtypes import as_array
from streamload.media.crops import Cut, Shape


def checked_boxes(name: str, value: Any) -> Array:
    """The value of the field `name` as `[n, 4]`. None and an empty list have no boxes."""
    boxes = as_array([] if value is None else value)
    if boxes is None or (boxes.shape != (0,) and boxes.shape[1:] != (4,)):
        raise ValueError(f"its boxes in {name!r} must be [n, 4] numbers, not {value!r:.80}")
    boxes = boxes.astype(np.float64).reshape(-1, 4)
    if not (sound := np.isfinite(boxes).all(1) & (boxes[:, :2] <= boxes[:, 2:]).all(1)).all():
        raise ValueError(
            f"its box {boxes[sound.argmin()].tolist()} in {name!r} is not a finite x1, y1, x2, y2 with x1 <= x2 and "
            "y1 <= y2; if it is x, y, width, height, convert it in a map before decode"
        )
    if boxes.size and np.abs(boxes).max() <= 1 and (boxes % 1).any():
        raise ValueError(
            f"its boxes in {name!r}, such as {boxes[0].tolist()}, are shares of the image and not pixels; multiply "
            "them in a map before decode, by the width and height that probe gives"
        )
    return boxes


def moved_boxes(boxes: Array, shape: Shape, cuts: list[Cut]) -> Array:
    """Where the boxes of an upright picture of this shape lie in each cut, as float32 `[cuts, n, 4]`."""
    views = np.empty((len(cuts), *boxes.shape), np.float32)
    for view, (frame, box, scaled, window, flip) in zip(views, cuts, strict=True):
        down, across = scaled[0] / box.height, scaled[1] / box.width
        factors = across * frame[1] / shape[1], down * frame[0] / shape[0]
        origin, corner = (box.left * across + window.left, box.top * down + window.top), (window.width, window.height)
        view[:] = np.minimum(np.maximum(boxes * (factors * 2) - origin * 2, 0), corner * 2)
        if flip:
            view[:, ::2] = window.width - view[:, 2::-2]
    return views
