"""What audio and video share: which seconds of a file are decoded."""

import os
from abc import abstractmethod
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from streamload import arguments
from streamload.data.columns import Array
from streamload.media.decoder import Decoder, Encoded
from streamload.media.draws import SHIFT, Draws

Stretch: TypeAlias = Generator[Any, float, None]
"""Decodes in two steps, so that several files can agree on a start while they are open.

It first yields by how many seconds its start can move without cutting it short. It is sent by how many it does, and
then yields the array.
"""


class TimedDecoder(Decoder):
    """A decoder with `offset`, `duration` and `start`."""

    def __init__(
        self,
        root: str | os.PathLike[str] | None,
        offset: float | str | None,
        duration: float | str | None,
        start: str | None,
    ) -> None:
        super().__init__(root)
        self.offset = offset if isinstance(offset, str) else _seconds("offset", offset, {})
        self.duration = duration if isinstance(duration, str) else _seconds("duration", duration, {})
        if start is not None and start != "random":
            raise ValueError(f"start must be 'random' or None, not {start!r}; a fixed start is offset=")
        if start and duration is None:
            raise ValueError("start='random' needs a duration")
        self.start = start

    @property
    def draws_its_own_start(self) -> bool:
        """Whether it begins at a random place that other decoders cannot follow."""
        return False

    @property
    def random(self) -> bool:
        return self.start is not None

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(option for option in (self.offset, self.duration) if isinstance(option, str))

    def span(self, fields: Mapping[Any, Any]) -> tuple[float, float | None]:
        """A sample's offset and duration."""
        return _seconds("offset", self.offset, fields) or 0.0, _seconds("duration", self.duration, fields)

    @abstractmethod
    def stretch(self, encoded: Encoded, fields: Mapping[Any, Any], draws: Draws) -> Stretch: ...

    def decode(self, encoded: Encoded, fields: Mapping[Any, Any], draws: Draws) -> Array:
        with closing(self.stretch(encoded, fields, draws)) as stretch:
            room = next(stretch)
            array: Array = stretch.send(random_shift(draws, [room]) if self.start else 0.0)
        return array


def starts_at_random(decoder: Decoder) -> TypeGuard[TimedDecoder]:
    return isinstance(decoder, TimedDecoder) and decoder.start is not None


def random_shift(draws: Draws, rooms: Sequence[float]) -> float:
    """The seconds after their offsets at which stretches begin that have this much room."""
    return draws.number(SHIFT) * max(0.0, min(rooms, default=0.0))


def is_null(value: object) -> bool:
    """A column of numbers has NaN for null."""
    return value is None or (isinstance(value, float | np.floating) and bool(np.isnan(value)))


def _seconds(name: str, option: object, fields: Mapping[Any, Any]) -> float | None:
    """The seconds that an option gives, itself or through a field."""
    value, allow_zero = option, name == "offset"
    if isinstance(option, str):
        name, value = f"the {name} in the field {option!r}", fields.get(option)
        value = None if is_null(value) else value
    return None if value is None else arguments.number(name, value, allow_zero=allow_zero)
