"""What a row of a Lhotse manifest says about its recording, beside the file's name."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from streamload.data.block import Key

_SOURCE = re.compile(r"((?:(.+\.)?recording\.|.+\.)?)sources\.(\d+)\.source")
_WAY_ON = "store the cuts' sound first, with Lhotse's CutSet.save_audios"


class Cut(NamedTuple):
    """How a file's samples become a cut's. At a `speed` of 1.1, a second of the cut takes 1.1 of the file."""

    channels: list[int] | None = None
    """Places among the file's channels. None is all."""
    speed: float = 1
    gain: float = 1
    rate: int | None = None


class Manifest:
    """The fields around a path such as `recording.sources.0.source`."""

    def __init__(self, found: re.Match[str]) -> None:
        self._recording, self._index = found[1], int(found[3])
        self._cut = (found[2] or "") if found[1] == f"{found[2] or ''}recording." else None
        self.fields = [self._recording + name for name in ("sources", "transforms", "sampling_rate")]
        self.fields += [] if self._cut is None else [self._cut + name for name in ("channel", "type")]

    @classmethod
    def around(cls, field: Key) -> "Manifest | None":
        """None if the field is not named as Lhotse names a file."""
        return cls(found) if (found := _SOURCE.fullmatch(str(field))) else None

    def is_mixed(self, fields: Mapping[Key, Any]) -> bool:
        """Whether a row is a cut without a recording of its own."""
        return self._cut is not None and fields[f"{self._cut}type"] in ("MixedCut", "PaddingCut")

    def resolve(self, value: Any, fields: Mapping[Key, Any], channels: list[int] | None) -> tuple[Any, Cut | None]:
        """The file that has a row's channels, which need not be the named one, and what to make of its samples."""
        sources, transforms, rate, channel, kind = [*(fields[name] for name in self.fields), None, None][:5]
        if self.is_mixed(fields):
            raise ValueError(f"it is a {kind} of Lhotse's, which is no part of one recording; {_WAY_ON}")
        if sources is None and self._cut is not None and isinstance(value, str | bytes):
            raise ValueError(f"the rest of its cut is gone; keep {self._cut}recording and {self._cut}channel")
        if not isinstance(sources, list) or not all(_get(each, "channels") is not None for each in sources):
            return value, None
        held = [np.ravel(each["channels"]).tolist() for each in sources]
        if channels is None and channel is not None:
            channels = np.ravel(channel).tolist()
        if channels is None and self._cut is not None and sum(map(len, held)) > 1:
            raise ValueError(f"its recording has several channels, and the cut's field {self._cut}channel is gone")
        holders = [index for index, own in enumerate(held) if set(own) & set(channels)] if channels else [self._index]
        if absent := set(channels or ()).difference(*held):
            raise ValueError(f"its recording has no channel {min(absent)}")
        if len(holders) > 1:
            raise ValueError(f"its channels lie in {len(holders)} files; take one with Audio(channel=), or {_WAY_ON}")
        if holders[0] >= len(sources):
            return value, None
        if _get(source := sources[holders[0]], "type") in ("command", "shar"):
            raise ValueError(f"its source is of Lhotse's type {source['type']!r}, and no file; {_WAY_ON}")
        places = [place for place, each in enumerate(held[holders[0]]) if each in channels] if channels else None
        value = value if holders == [self._index] else source["source"]
        return value, _transformed(Cut(places, rate=rate and int(rate)), transforms)


def _transformed(cut: Cut, transforms: Any) -> Cut:
    names = []
    for each in () if transforms is None else transforms:
        names.append(name := _get(each, "name"))
        if name == "Speed":
            cut = cut._replace(speed=cut.speed * each["kwargs"]["factor"])
        elif name == "Volume":
            cut = cut._replace(gain=cut.gain * each["kwargs"]["factor"])
        elif name != "Resample" or names.count(name) > 1:  # By way of a lower rate, it would be a filter.
            raise ValueError(f"its recording has the transforms {names}, which only Lhotse can apply; {_WAY_ON}")
    return cut


def _get(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, Mapping) else None
