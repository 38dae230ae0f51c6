"""Encoded recordings to float32 samples."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from streamload import arguments
from streamload.data.columns import Array
from streamload.media.decoder import Decode, Decoder, Encoded, require
from streamload.media.recordings import Recording, open_recording


class Audio(Decoder):
    """Decodes wav, flac, mp3, ogg, opus or m4a, whatever the file's name, to float32 with a full scale of 1.

    Args:
        rate: The sample rate to resample to. By default each recording keeps its own, with a warning if they differ.
        mono: Gives `[time]`, the mean of the channels. False gives `[time, channels]`.
        offset: The seconds to skip, or the field that has them. A missing or null field skips nothing.
        duration: The most seconds to take, or the field that has them. A missing or null field takes the rest.
        root: The folder or URL that relative paths start from.
        max_seconds: A longer result is an error. A short part of a longer recording is fine.
    """

    def __init__(
        self,
        *,
        rate: int | None = None,
        mono: bool = True,
        offset: float | str | None = None,
        duration: float | str | None = None,
        root: str | os.PathLike[str] | None = None,
        max_seconds: float = 86_400,
    ) -> None:
        super().__init__(root)
        require("soundfile", "soxr", "av")
        self.rate = arguments.optional_integer("rate", rate)
        self.mono = arguments.flag("mono", mono)
        self.offset = offset if isinstance(offset, str) else _seconds("offset", offset, {})
        self.duration = duration if isinstance(duration, str) else _seconds("duration", duration, {})
        self.max_seconds = arguments.number("max_seconds", max_seconds)

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(option for option in (self.offset, self.duration) if isinstance(option, str))

    def decode(self, encoded: Encoded, fields: Mapping[Any, Any], rng: np.random.Generator | None) -> Array:
        return self._decode(encoded, fields)[0]

    @contextmanager
    def running(self) -> Iterator[Decode]:
        rates: dict[int, None] = {}

        def decode(encoded: Encoded, fields: Mapping[Any, Any], rng: np.random.Generator | None) -> Array:
            samples, rate = self._decode(encoded, fields)
            if self.rate is None and len(rates) < 2 and rate not in rates:
                rates[rate] = None
                if len(rates) > 1:
                    low, *_, high = sorted(rates)
                    warnings.warn(
                        f"the recordings differ in sample rate, as {low} and {high} Hz, which a batch does not show; "
                        "Audio(rate=) resamples them to one",
                        stacklevel=1,
                    )
            return samples

        yield decode

    def _decode(self, encoded: Encoded, fields: Mapping[Any, Any]) -> tuple[Array, int]:
        """The samples, and the recording's own rate."""
        import soxr

        with open_recording(encoded) as recording:
            rate, (start, stop) = recording.rate, self._span(recording, recording.length, fields)
            if recording.length is not None and stop is not None:
                self._check_limit((stop - start) / rate)
            parts, count, resampler = [], 0, None
            for block in recording.blocks(start, stop):
                count += len(block)
                self._check_limit(count / rate)
                part = np.ascontiguousarray(_mean_of_channels(block) if self.mono else block)
                if resampler is None and self.rate not in (None, rate):
                    resampler = soxr.ResampleStream(rate, self.rate, 1 if self.mono else block.shape[1])
                parts.append(part if resampler is None else resampler.resample_chunk(part))
        if recording.length is not None and stop is not None and start + count < stop - recording.slack:
            raise ValueError(f"it is truncated: its header has {recording.length / rate:g} seconds, but it ends sooner")
        if not count:
            raise ValueError(f"it has no samples from {start / rate:g} seconds on" if start else "it has no samples")
        if resampler is not None:
            parts.append(resampler.resample_chunk(parts[0][:0], last=True))
        # A view would keep alive what was decoded before the offset.
        return parts[0] if len(parts) == 1 and not start else np.concatenate(parts), rate

    def seconds(self, encoded: Encoded, fields: Mapping[Any, Any]) -> float:
        with open_recording(encoded) as recording:
            start, stop = self._span(recording, recording.count(), fields)
        assert stop is not None
        return (stop - start) / recording.rate

    def _span(self, recording: Recording, length: int | None, fields: Mapping[Any, Any]) -> tuple[int, int | None]:
        """The first sample that is wanted, and the one after the last if that is known."""
        offset, duration = _seconds("offset", self.offset, fields), _seconds("duration", self.duration, fields)
        start = round((offset or 0) * recording.rate)
        stop = None if duration is None else start + max(1, round(duration * recording.rate))
        if length is None:
            return start, stop
        if not length:
            raise ValueError("it has no samples")
        if start >= length:
            raise ValueError(f"it has no samples from {offset:g} seconds on: it ends at {length / recording.rate:g}")
        return start, length if stop is None else min(stop, length)

    def _check_limit(self, seconds: float) -> None:
        if seconds > self.max_seconds:
            raise ValueError(f"it is longer than Audio(max_seconds={self.max_seconds:g}): at least {seconds:g} seconds")


def _seconds(name: str, option: object, fields: Mapping[Any, Any]) -> float | None:
    """The seconds that an option gives, itself or through a field. A column of numbers has NaN for null."""
    value, allow_zero = option, name == "offset"
    if isinstance(option, str):
        name, value = f"the {name} in the field {option!r}", fields.get(option)
        if isinstance(value, float | np.floating) and np.isnan(value):
            return None
    return None if value is None else arguments.number(name, value, allow_zero=allow_zero)


def _mean_of_channels(block: Array) -> Array:
    """Adds whole channels, since `mean` over a short last axis takes longer than decoding does."""
    if (channels := block.shape[1]) == 1:
        return block[:, 0]
    total: Array = block[:, 0] + block[:, 1]
    for channel in range(2, channels):
        total += block[:, channel]
    total /= channels
    return total
