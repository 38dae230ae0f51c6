"""Recordings as people save them, against the libraries' own whole decodes."""

import io
from functools import cache

import av
import numpy as np
import pytest
import soundfile
import soxr

import streamload as sl
from streamload.media.audio import Audio
from streamload.media.decoder import Encoded

SECONDS = 5
LIBSNDFILE = {
    **{kind: ("WAV", kind, 8000, 1) for kind in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "ULAW")},
    "extensible": ("WAVEX", "PCM_24", 8000, 6),
    "rf64": ("RF64", "PCM_16", 8000, 1),
    "flac": ("FLAC", "PCM_16", 22050, 2),
    "vorbis": ("OGG", "VORBIS", 16000, 2),
    "opus": ("OGG", "OPUS", 16000, 1),
}
FFMPEG = {
    "mp3": ("mp3", "libmp3lame", {}),
    "bare mp3": ("mp3", "libmp3lame", {"write_xing": "0"}),
    "m4a": ("ipod", "aac", {}),
}
STREAMED = {"streamed 0": b"\0" * 4, "streamed -1": b"\xff" * 4}
KINDS = [*LIBSNDFILE, *FFMPEG, *STREAMED]


def signal(rate, channels):
    time = np.arange(SECONDS * rate)[:, None] / rate
    return (0.4 * np.sin(2 * np.pi * time * (100 + 30 * time + 50 * np.arange(channels)))).astype(np.float32)


@cache
def recording(kind):
    """A file's bytes, its rate and its channels."""
    file = io.BytesIO()
    if kind in STREAMED:
        data, size = recording("PCM_16")[0], STREAMED[kind]
        return data[:4] + size + data[8:40] + size + data[44:], 8000, 1
    if kind in LIBSNDFILE:
        container, subtype, rate, channels = LIBSNDFILE[kind]
        soundfile.write(file, signal(rate, channels), rate, subtype, format=container)
        return file.getvalue(), rate, channels
    container, codec, options = FFMPEG[kind]
    with av.open(file, "w", container, options=options) as out:
        stream = out.add_stream(codec, 16000, {"abr": "1"} if codec != "aac" else {}, layout="stereo", bit_rate=64000)
        frame = av.AudioFrame.from_ndarray(signal(16000, 2).T.copy(), "fltp", "stereo")
        frame.sample_rate, frame.pts = 16000, 0
        out.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue(), 16000, 2


def decode(data, fields=None, **options):
    return Audio(**options).decode(Encoded(data), fields or {}, None)


@pytest.mark.parametrize("kind", KINDS)
def test_a_recording_gives_its_samples_and_its_duration(kind):
    data, rate, channels = recording(kind)
    whole = decode(data, mono=False)
    assert whole.dtype == np.float32
    assert Audio().seconds(Encoded(data), {}) == len(whole) / rate
    if kind == "bare mp3":  # Nothing in it tells the encoder's delay.
        whole = whole[1105 : 1105 + SECONDS * rate]
    assert whole.shape == (SECONDS * rate, channels)
    assert np.abs(whole - signal(rate, channels)).mean() < 0.03


@pytest.mark.parametrize("kind", ["extensible", "flac", "m4a"])
def test_channels_are_averaged_and_resampled(kind):
    data, rate, _ = recording(kind)
    whole = decode(data, mono=False)
    np.testing.assert_allclose(decode(data, rate=12000), soxr.resample(whole.mean(1), rate, 12000), atol=1e-5)
    np.testing.assert_allclose(decode(data, rate=12000, mono=False), soxr.resample(whole, rate, 12000), atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_part_is_a_slice_of_the_whole(kind):
    data, rate, _ = recording(kind)
    whole, audio = decode(data), Audio(offset="from", duration="for")
    for offset, duration in [(0, 1), (0.503, 0.25), (3.21, None), (4.9, 3), (None, float("nan"))]:
        fields, start = {"from": offset, "for": duration}, round((offset or 0) * rate)
        expected = whole[start:][: round(duration * rate) if offset is not None and duration else None]
        np.testing.assert_allclose(audio.decode(Encoded(data), fields, None), expected, atol=1e-4)
        assert audio.seconds(Encoded(data), fields) == len(expected) / rate
    with pytest.raises(ValueError, match="no samples from 9 seconds on"):
        decode(data, offset=9)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("bare mp3", *STREAMED)])
def test_a_truncated_file_is_an_error(kind):
    data = recording(kind)[0]
    for size in (len(data) // 2, len(data) - 200):
        with pytest.raises(ValueError, match="truncated"):
            decode(data[:size])


def test_joined_mp3_files_are_decoded_to_the_end():
    assert len(decode(recording("mp3")[0] * 2)) >= 2 * SECONDS * 16000


@pytest.mark.parametrize(
    ("data", "message"), [(b"", "is empty"), (b"<html>Not found</html>", "not audio"), (b"ID3", "not audio")]
)
def test_what_is_not_audio_is_an_error(data, message):
    with pytest.raises(ValueError, match=message):
        decode(data)


@pytest.mark.parametrize("kind", ["flac", "m4a", "bare mp3"])
def test_the_limit_is_on_the_seconds_that_are_taken(kind):
    data, rate, _ = recording(kind)
    with pytest.raises(ValueError, match=r"max_seconds=2\)"):
        decode(data, max_seconds=2)
    assert len(decode(data, max_seconds=2, offset=1, duration=2)) == 2 * rate


def test_bad_seconds_name_their_field():
    with pytest.raises(ValueError, match="the offset in the field 'start' must be finite and not negative"):
        decode(recording("flac")[0], {"start": -1.0}, offset="start")


def test_a_budget_may_be_a_float():
    rows = [{"seconds": 0.25}] * 6
    loader = sl.Loader(rows, sampler=sl.BucketSampler("seconds", max_tokens=0.75))
    assert [len(batch["seconds"]) for batch in loader] == [3, 3]
    assert repr(sl.BucketSampler("tokens", max_tokens=np.int64(8)).identity()["max_tokens"]) == "8"
