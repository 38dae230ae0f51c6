"""Refuses the uses of a robot's cameras that would lose their frames or their depths."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from streamload.data.block import Key
from streamload.errors import FieldError
from streamload.formats.lerobot import Robot
from streamload.formats.reader import Shard
from streamload.media.decoder import Decoder


def robots_of(shards: Iterable[Shard]) -> set[Robot]:
    return {shard.lerobot for shard in shards if shard.lerobot}


def check_storable(sample: Any, robots: set[Robot], way_on: str) -> None:
    """Raises if a field is a camera that is not decoded, whose two integers mean nothing to another data set."""
    if not isinstance(sample, Mapping):
        return
    for name, value in sample.items():
        if isinstance(value, np.ndarray) and any(robot.locate(value) for robot in robots):
            raise FieldError(f"the camera {name!r} only points into a video, so its frames would be lost: {way_on}")
        check_storable(value, robots, way_on)


def check_depth_images(decoders: Mapping[Key, Decoder], robots: set[Robot]) -> None:
    """Raises if depths that are stored as images would be scaled to 8 bits of grey."""
    for name, decoder in decoders.items():
        if decoder.role == "image" and any(name in each.depth_images for each in robots):
            raise ValueError(f"{name!r} is a depth camera, not a picture; Image(mode='P') gives its millimetres")
