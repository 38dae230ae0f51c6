"""Encoded recordings to float32 samples."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from streamload import arguments
from streamload.data.block import Key
from streamload.data.columns import Array
from streamload.media.decoder import Encoded, Header, Rows, require
from streamload.media.draws import Draws
from streamload.media.lhotse import manifest_around
from streamload.media.recordings import Recording, open_recording, short_recordings
from streamload.media.stretches import Stretch, TimedDecoder, is_null

_CHANNELS = ("channels",)
"""The key under which `resolve` adds to a sample's fields which of the file's channels a manifest means."""
_MOST_UPSAMPLING, _MOST_DOWNSAMPLING = 100, 4000


class Audio(TimedDecoder):
    """Decodes wav, flac, mp3, ogg, opus or m4a, whatever the file's name, to float32 with a full scale of 1.

    Args:
        rate: The sample rate to resample to. By default each recording keeps its own, and a batch must have one.
        mono: Gives `[time]`, the mean of the channels. False gives `[time, channels]`.
        channel: The one channel to take, from 0, or the field that names it. A missing or null field takes all.
        offset: The seconds to skip, or the field that has them. A missing or null field skips nothing.
        duration: The most seconds to take, or the field that has them. A missing or null field takes the rest.
        start: `"random"` takes `duration` seconds from a random place after `offset`, whole where that is possible.
            The decoders of one `decode` share that place, so a clip's sound fits its frames.
        root: The folder or URL that relative paths start from.
        max_seconds: A longer result is an error. A short part of a longer recording is fine.
    """

    probed = ("seconds",)

    def __init__(
        self,
        *,
        rate: int | None = None,
        mono: bool = True,
        channel: int | str | None = None,
        offset: float | str | None = None,
        duration: float | str | None = None,
        start: Literal["random"] | None = None,
        root: str | os.PathLike[str] | None = None,
        max_seconds: float = 86_400,
    ) -> None:
        super().__init__(root, offset, duration, start)
        require("soundfile", "soxr", "av")
        self.rate = arguments.optional_integer("rate", rate)
        self.mono = arguments.flag("mono", mono)
        self.channel = channel if isinstance(channel, str | None) else _channel("channel", channel)
        self.reads_ranges = offset is not None or duration is not None
        self.max_seconds = arguments.number("max_seconds", max_seconds)

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.channel, *super().fields) if isinstance(self.channel, str) else super().fields

    def fields_around(self, name: Key) -> tuple[str, ...]:
        return manifest_around(name).fields

    def resolve(self, name: Key, value: Any, fields: dict[Any, Any]) -> Any:
        value, fields[_CHANNELS] = manifest_around(name).resolve(value, fields, self._channels(fields), self.rate)
        return value

    def stretch(self, encoded: Encoded, fields: Mapping[Any, Any], draws: Draws) -> Stretch:
        with open_recording(encoded) as recording:
            self._check_rate(rate := recording.rate)
            length = recording.length
            if length is None and self.start:
                with open_recording(encoded) as counted:
                    length = counted.count()
            start, stop = self._span(rate, length, fields)
            room = 0 if length is None or stop is None else length - stop
            shift = min(room, round((yield room / rate) * rate))
            channels = fields.get(_CHANNELS) or self._channels(fields)
            samples = self._read(recording, start + shift, stop and stop + shift, channels, whole=bool(shift))
        if encoded.rates is not None:
            encoded.rates.add(self.rate or rate)
        yield samples

    def _read(
        self, recording: Recording, start: int, stop: int | None, channels: list[int] | None, *, whole: bool
    ) -> Array:
        """With `whole`, silence makes up for the few samples that a lossy file's header may promise and not have."""
        import soxr

        own_rate, parts, count, resampler = recording.rate, [], 0, None
        if recording.length is not None and stop is not None:
            self._check_limit((stop - start) / own_rate)
        for block in recording.blocks(start, stop):
            count += len(block)
            self._check_limit(count / own_rate)
            part = self._mixed(block, channels)
            if resampler is None and self.rate not in (None, own_rate):
                resampler = soxr.ResampleStream(own_rate, self.rate, 1 if self.mono else part.shape[1])
            parts.append(part if resampler is None else resampler.resample_chunk(part))
        lacking = 0 if stop is None else stop - start - count
        if recording.length is not None and lacking > recording.slack:
            seconds = recording.length / own_rate
            raise ValueError(f"it is truncated: its header has {seconds:g} seconds, but it ends sooner")
        if not count:
            raise ValueError("it has no samples" + f" from {start / own_rate:g} seconds on" * bool(start))
        if resampler is not None or (whole and lacking):
            rest = np.zeros((min(lacking, recording.slack) * whole, *parts[0].shape[1:]), np.float32)
            parts.append(rest if resampler is None else resampler.resample_chunk(rest, last=True))
        # A view would keep alive what was decoded before the offset.
        return parts[0] if len(parts) == 1 and not start else np.concatenate(parts)

    def decode_together(self, rows: Rows, out: Any, rates: set[int]) -> Sequence[int]:
        import soxr

        left = dict.fromkeys(range(len(rows.values)))
        # What `soxr.resample` calls, after more Python than all the rest of a recording takes.
        resample = getattr(getattr(soxr, "soxr_ext", None), "csoxr_divide_proc_float32", None)
        if not resample or self.reads_ranges:
            return list(left)
        for group in short_recordings(rows.values):
            parts = []
            for row, block, own_rate in group:
                try:
                    self._check_limit(len(block) / own_rate)
                    self._check_rate(own_rate)
                    channels = rows.fields[row].get(_CHANNELS) or self._channels(rows.fields[row])
                    if channels or block.shape[1] > 1:
                        block = self._mixed(block, channels).reshape(len(block), -1)
                except (ValueError, TypeError):  # `decode` will raise it.
                    continue
                parts.append((row, block, own_rate))
                rates.add(self.rate or own_rate)
                del left[row]
            # Python is several times as slow once native work has taken the caches, so little of it runs in between.
            made = [
                part.copy() if self.rate in (None, own) else resample(own, self.rate, part, soxr.HQ)
                for _, part, own in parts
            ]
            for (row, _, _), samples in zip(parts, made, strict=True):
                out[row] = samples[:, 0] if self.mono else samples
        return list(left)

    def _mixed(self, block: Array, channels: list[int] | None) -> Array:
        block = _take_channels(block, channels)
        return np.ascontiguousarray(_mean_of_channels(block) if self.mono else block)

    def header(self, encoded: Encoded) -> Header:
        with open_recording(encoded) as recording:
            return Header(seconds=recording.count() / recording.rate, rate=recording.rate, channels=recording.channels)

    def seconds(self, encoded: Encoded, fields: Mapping[Any, Any]) -> float:
        with open_recording(encoded) as recording:
            start, stop = self._span(recording.rate, recording.count(), fields)
        assert stop is not None
        return (stop - start) / recording.rate

    def _channels(self, fields: Mapping[Any, Any]) -> list[int] | None:
        """The channels that `channel` names. A field may have a list of them."""
        if not isinstance(self.channel, str):
            return None if self.channel is None else [self.channel]
        value: Any = fields.get(self.channel)
        if is_null(value):
            return None
        return [_channel(f"the channel in the field {self.channel!r}", each) for each in np.ravel(value).tolist()]

    def _span(self, rate: int, length: int | None, fields: Mapping[Any, Any]) -> tuple[int, int | None]:
        """The first sample that is wanted, and the one after the last if that is known."""
        offset, duration = self.span(fields)
        start = round(offset * rate)
        stop = None if duration is None else start + max(1, round(duration * rate))
        if length is None:
            return start, stop
        if not length:
            raise ValueError("it has no samples")
        if start >= length:
            raise ValueError(f"it has no samples from {offset:g} seconds on: it ends at {length / rate:g}")
        return start, length if stop is None else min(stop, length)

    def _check_rate(self, own: int) -> None:
        """A damaged header may claim any rate, and resampling from that can take all the memory."""
        if self.rate and not self.rate / _MOST_UPSAMPLING <= own <= self.rate * _MOST_DOWNSAMPLING:
            raise ValueError(f"its header has a sample rate of {own:,} Hz, too far from {self.rate:,} to resample")

    def _check_limit(self, seconds: float) -> None:
        if seconds > self.max_seconds:
            raise ValueError(f"it is longer than Audio(max_seconds={self.max_seconds:g}): at least {seconds:g} seconds")


def _channel(name: str, value: Any) -> int:
    """A column of integers with nulls comes as floats."""
    return arguments.integer(name, int(value) if isinstance(value, float) and value.is_integer() else value, minimum=0)


def _take_channels(block: Array, channels: list[int] | None) -> Array:
    if channels and max(channels) >= block.shape[1]:
        raise ValueError(f"it has no channel {max(channels)}: it has {block.shape[1]}, which count from 0")
    return block[:, channels] if channels else block


def _mean_of_channels(block: Array) -> Array:
    """Adds whole channels, since `mean` over a short last axis takes longer than decoding does."""
    if (channels := block.shape[1]) == 1:
        return block[:, 0]
    total: Array = block[:, 0] + block[:, 1]
    for channel in range(2, channels):
        total += block[:, channel]
    total /= channels
    return total
