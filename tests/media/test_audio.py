"""Recordings as people save them, against the libraries' own whole decodes."""

import gzip
import io
import json
from fractions import Fraction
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
    "mp3 in wav": ("wav", "libmp3lame", {}),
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
    if kind in ("bare mp3", "mp3 in wav"):  # Nothing in it tells the encoder's delay.
        whole = whole[1105 : 1105 + SECONDS * rate]
    elif kind == "mp3":  # In its header, the encoder of PyAV 19 owns up to only a part of its delay.
        whole = whole[soundfile.info(io.BytesIO(data)).frames - SECONDS * rate :]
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


def encoded(container, codec, samples, layout, sound_at=0.0, picture_at=None, hole=(0, 0)):
    """A file at 48 kHz, with a picture if that has a start. The packets in the `hole` are left out."""
    with av.open(file := io.BytesIO(), "w", container) as out:
        sound, packets = out.add_stream(codec, 48000, layout=layout), []
        if picture_at is not None:
            video = out.add_stream("libvpx" if container in ("webm", "ogg") else "libx264", 10, width=16, height=16)
            for number in range(15):
                picture = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), "rgb24")
                picture.pts, picture.time_base = number + round(10 * picture_at), Fraction(1, 10)
                packets += video.encode(picture)
            packets += video.encode(None)
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts, frame.time_base = 48000, round(sound_at * 48000), Fraction(1, 48000)
        own = [*sound.encode(frame), *sound.encode(None)]
        packets += [each for each in own if not hole[0] <= each.pts * each.time_base < hole[1]]
        out.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()


def seconds(data, **options):
    return Audio(**options).seconds(Encoded(data), {})


@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp4", "aac"), ("matroska", "aac"), ("webm", "libopus"), ("mpegts", "aac"), ("ogg", "libopus")],
)
def test_sound_keeps_its_time_beside_a_picture(container, codec):
    samples = signal(48000, 1)[:48000] * (np.arange(48000)[:, None] >= 36000)
    for sound_at, picture_at, hole in [(0.5, 0, (0, 0)), (0, 0.3, (0, 0)), (0, 0, (0.2, 0.5)), (0.5, None, (0, 0))]:
        if picture_at is None and container == "ogg":
            continue
        data = encoded(container, codec, samples, "mono", sound_at, picture_at, hole)
        whole, shift = decode(data), 0 if picture_at is None else sound_at - picture_at
        near = 0.025 if picture_at is None else 0.003  # Without a picture, nothing may tell the encoder's delay.
        assert np.argmax(np.abs(whole) > 0.1) / 48000 == pytest.approx(0.75 + shift, abs=near)
        assert seconds(data) == pytest.approx(len(whole) / 48000, abs=0.003) == pytest.approx(1 + shift, abs=0.03)
        assert np.array_equal(decode(data, offset=0.25, duration=0.4), whole[12000:31200])


def test_a_truncated_webm_is_an_error():
    data = encoded("webm", "libopus", signal(48000, 1)[:48000], "mono")
    with pytest.raises(ValueError, match="truncated"):
        decode(data[: len(data) // 2])


@pytest.mark.parametrize("layout", ["mono", "3.0", "quad", "5.0", "5.1", "6.1", "7.1"])
def test_channels_and_values_are_ffmpegs(layout):
    samples = signal(48000, channels := av.AudioLayout(layout).nb_channels)[:4801]
    soundfile.write(vorbis := io.BytesIO(), samples, 48000, "VORBIS", format="OGG")
    kinds = [("ogg", "libopus"), ("flac", "flac"), ("ipod", "aac"), ("aiff", "pcm_s24be"), ("matroska", "pcm_u8")]
    kinds += [("caf", "alac")] * (layout == "5.1") + [("wav", "pcm_f64le")]
    for data in [vorbis.getvalue(), *(encoded(*kind, samples, layout) for kind in kinds)]:
        with av.open(io.BytesIO(data)) as container:
            to_float = av.AudioResampler("flt")
            frames = [frame for each in container.decode(audio=0) for frame in to_float.resample(each)]
        expected = np.concatenate([frame.to_ndarray().reshape(-1, channels) for frame in frames])[:4000]
        np.testing.assert_allclose(decode(data, mono=False)[:4000], expected, atol=2e-3)


def test_one_channel_is_taken_by_its_number_or_a_field():
    data = recording("extensible")[0]
    whole, rows = decode(data, mono=False), [{"a": data, "c": 4}, {"a": data, "c": None}]
    assert np.array_equal(decode(data, channel=0, mono=False), whole[:, :1])
    one, mean = (sample["a"] for sample in sl.wrap(rows).decode({"a": Audio(channel="c")}))
    assert np.array_equal(one, whole[:, 4]) and np.array_equal(mean, decode(data))
    with pytest.raises(ValueError, match="no channel 6: it has 6"):
        decode(data, channel=6)
    with pytest.raises(ValueError, match="channel must be at least 0"):
        Audio(channel=-1)


@pytest.mark.parametrize("kind", ["vorbis", "opus"])
def test_a_chained_ogg_file_is_all_its_parts(kind, tmp_path):
    data, rate, channels = recording(kind)
    soundfile.write(short := io.BytesIO(), signal(rate, channels)[:rate] / 2, rate, kind.upper(), format="OGG")
    parts = [data, data, short.getvalue(), data]
    (tmp_path / "a.ogg").write_bytes(chain := b"".join(parts))
    whole = np.concatenate([decode(part) for part in parts])
    assert np.array_equal(decode(chain), whole) and seconds(chain) == 16
    spans = [(4, 2), (5, 1), (9.5, 2), (12, None), (15, 9)]
    rows = [{"a": tmp_path / "a.ogg", "from": offset, "for": duration} for offset, duration in spans]
    for sample in sl.wrap(rows).decode({"a": Audio(offset="from", duration="for")}):
        expected = whole[round(sample["from"] * rate) :][: sample["for"] and sample["for"] * rate]
        np.testing.assert_allclose(sample["a"], expected, atol=1e-4)
    soundfile.write(slower := io.BytesIO(), np.zeros(800), 8000, kind.upper(), format="OGG")
    for damaged, cause in [(data + slower.getvalue(), "rate changes"), (data[:-900] + data, "truncated")]:
        with pytest.raises(ValueError, match=cause):
            decode(damaged)


@pytest.mark.parametrize("kind", ["mp3", "bare mp3"])
def test_padding_and_tags_after_an_mp3_change_nothing(kind):
    data, tag = recording(kind)[0], b"TAG" + b"a" * 125
    art, whole = b"APETAGEX" + np.random.default_rng(0).bytes(100_000), decode(data)
    for tail in (bytes(100), bytes(20_000), tag, bytes(9000) + tag, art + tag):
        assert np.array_equal(decode(data + tail), whole) and seconds(data + tail) == seconds(data)
        assert len(decode(data + tail + data)) >= 2 * SECONDS * 16000


FILE = "recording.sources.0.source"


@pytest.fixture
def cut(tmp_path):
    """Reads one cut of Lhotse's, of a recording whose channels 0 and 1 are in one file, and 2 in another."""
    soundfile.write(tmp_path / "a.wav", signal(8000, 3)[:, :2], 8000, "FLOAT")
    soundfile.write(tmp_path / "b.wav", signal(8000, 3)[:, 2], 8000, "FLOAT")

    def read(transforms=(), rate=8000, source="file", audio_rate=None, **changes):
        files = {"a.wav": [0, 1], "b.wav": [2]}
        sources = [{"type": source, "channels": own, "source": str(tmp_path / name)} for name, own in files.items()]
        recording = {"sources": sources, "sampling_rate": rate}
        recording |= {"transforms": [{"name": name, "kwargs": {"factor": factor}} for name, factor in transforms]}
        row = {"start": 1.5, "duration": 2.0, "channel": 1, "recording": recording, "type": "MonoCut"} | changes
        row = {name: value for name, value in row.items() if value is not None}
        (tmp_path / "cuts.jsonl.gz").write_bytes(gzip.compress(json.dumps(row).encode()))
        audio = sl.Audio(offset="start", duration="duration", rate=audio_rate)
        return sl.read(tmp_path / "cuts.jsonl.gz").decode({FILE: audio})

    return read


@pytest.mark.parametrize("channel", [0, 1, 2, [0, 1]])
@pytest.mark.parametrize("resampled", [None, 22050])
def test_a_cut_of_lhotses_has_its_channel_and_rate(cut, channel, resampled):
    rate = resampled or 8000
    data = cut([("Resample", None)] if resampled else [], rate, audio_rate=resampled, channel=channel)
    (batch,) = sl.Loader(data, sampler=sl.BucketSampler(sl.duration(FILE), max_tokens=2.001))
    time = 1.5 + np.arange(2 * rate)[:, None] / rate
    expected = 0.4 * np.sin(2 * np.pi * time * (100 + 30 * time + 50 * np.ravel(channel))).mean(1)
    np.testing.assert_allclose(batch[FILE][0, 200:-200], expected[200:-200], atol=1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"transforms": [(name, 1.1)]}, f"{name}.*save_audios") for name in ("Speed", "Volume", "Tempo")),
        ({"transforms": [("Resample", None)], "rate": 16000}, r"Audio\(rate=16000\)"),
        ({"source": "command"}, "'command'.*save_audios"),
        ({"channel": [1, 2]}, r"channels \[1, 2\] from one file.*channel="),
        ({"channel": 3}, r"channels \[3\] from one file"),
        ({"channel": None}, "channel is gone"),
        ({"type": "MixedCut", "recording": None, "start": None}, "MixedCut.*save_audios"),
    ],
)
def test_a_cut_that_only_lhotse_can_read_is_refused(cut, options, cause):
    with pytest.raises(sl.ShardError, match=cause):
        list(cut(**options))


def test_a_cuts_file_has_the_cuts_channel_under_another_name_too(cut, tmp_path):
    (expected,) = cut()
    data = sl.read(tmp_path / "cuts.jsonl.gz").rename({FILE: "audio"})
    (renamed,) = data.decode({"audio": sl.Audio(offset="start", duration="duration")})
    assert np.array_equal(renamed["audio"], expected[FILE])


def test_a_budget_may_be_a_float():
    rows = [{"seconds": 0.25}] * 6
    loader = sl.Loader(rows, sampler=sl.BucketSampler("seconds", max_tokens=0.75))
    assert [len(batch["seconds"]) for batch in loader] == [3, 3]
    assert repr(sl.BucketSampler("tokens", max_tokens=np.int64(8)).identity()["max_tokens"]) == "8"
