"""What a row of a Lhotse manifest says about its recording, beside the file's name."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from streamload.data.block import Key

_SOURCE = re.compile(r"(?P<recording>(?P<cut>|.+\.)recording\.|.+\.|)sources\.(?P<index>\d+)\.source")
_WAY_ON = "store the cuts' sound first, with Lhotse's CutSet.save_audios"
_WAY_TO_SHAR = (
    "the sound lies in tars beside the cuts, so decode the field that is named for its format, as in "
    'sl.zip(sl.read("cuts.*.jsonl.gz"), sl.read("recording.*.tar")).decode({"flac": sl.Audio()})'
)


class Manifest:
    """The fields around a path such as `recording.sources.0.source`. A recording need not be part of a cut."""

    def __init__(self, path: re.Match[str], *, is_copy: bool = False) -> None:
        self._is_copy = is_copy
        """The decoded field has another name, and counts only if it holds the same file."""
        self._recording, self._cut, self._index = path["recording"], path["cut"], int(path["index"])
        self.fields = tuple(self._recording + name for name in ("sources", "transforms", "sampling_rate"))
        if self._cut is not None:
            self.fields += (f"{self._cut}channel", f"{self._cut}type")

    def resolve(
        self, value: Any, fields: Mapping[Key, Any], channels: list[int] | None, rate: int | None
    ) -> tuple[Any, list[int] | None]:
        """The file that has a row's channels, which need not be the named one, and their places in that file."""
        sources = fields[f"{self._recording}sources"]
        if self._is_copy and not (
            isinstance(value, str) and isinstance(sources, list) and _each(sources, "source")[:1] == [value]
        ):
            return value, channels
        if self._cut is not None:
            if (kind := fields[f"{self._cut}type"]) in ("MixedCut", "PaddingCut"):
                raise ValueError(f"it is a {kind} of Lhotse's, which is no part of one recording; {_WAY_ON}")
            if sources is None and isinstance(value, str | bytes):
                raise ValueError(f"the rest of its cut is gone; keep {self._cut}recording and {self._cut}channel")
        held = _each(sources, "channels") if isinstance(sources, list) else []
        if self._index >= len(held) or any(each is None for each in held):
            return value, channels  # It only has the name in common.
        self._check_transforms(fields, rate)
        held = [np.ravel(each).tolist() for each in held]
        if channels is None and self._cut is not None:
            if fields[f"{self._cut}channel"] is not None:
                channels = np.ravel(fields[f"{self._cut}channel"]).tolist()
            elif sum(map(len, held)) > 1:
                raise ValueError(f"its recording has several channels, and the cut's field {self._cut}channel is gone")
        index = _holder(held, channels) if channels else self._index
        if (kind := sources[index].get("type")) in ("command", "shar"):
            way_on = _WAY_ON if kind == "command" else _WAY_TO_SHAR
            raise ValueError(f"its source is of Lhotse's type {kind!r}, and no file; {way_on}")
        places = [held[index].index(each) for each in sorted(channels)] if channels else None
        return value if index == self._index else sources[index]["source"], places

    def _check_transforms(self, fields: Mapping[Key, Any], rate: int | None) -> None:
        """They change the sound, and some change what a cut's times refer to."""
        names = _each(fields[f"{self._recording}transforms"], "name")
        if names == ["Resample"]:
            if rate != (stated := fields[f"{self._recording}sampling_rate"]):
                raise ValueError(f"Lhotse resamples its recording; give Audio(rate={stated}), which does the same")
        elif names:
            raise ValueError(f"its recording has the transforms {names}, which only Lhotse can apply; {_WAY_ON}")


@lru_cache
def manifest_around(field: Key) -> Manifest:
    """A field that is not named as Lhotse names a file may still be a cut's first, after a rename or a map."""
    if path := _SOURCE.fullmatch(str(field)):
        return Manifest(path)
    first = _SOURCE.fullmatch("recording.sources.0.source")
    assert first
    return Manifest(first, is_copy=True)


def _holder(held: list[list[int]], channels: list[int]) -> int:
    """Which of a recording's files has these channels."""
    for index, own in enumerate(held):
        if set(channels) <= set(own):
            return index
    raise ValueError(
        f"it needs the channels {channels} from one file, and its recording's files have {held}; take one of those "
        f"with Audio(channel=), or {_WAY_ON}"
    )


def _each(records: Any, key: str) -> list[Any]:
    return [] if records is None else [each.get(key) if isinstance(each, Mapping) else None for each in records]
