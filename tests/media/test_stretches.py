"""Parts of recordings and videos by their seconds, compared with a plain decode from the start."""

import io
import pickle
import re
import wave
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest
import soundfile

import streamload as sl
from streamload.media import video_file
from tests.media.test_video import KINDS, decode, make, plain
from tests.storage.server import Reply, Server
from tests.support import batches, through_json

RATE = 8000


def times_of(data):
    """When each frame goes on show, exactly."""
    with av.open(io.BytesIO(data)) as file:
        stamps = sorted(frame.pts * frame.time_base for frame in file.decode(video=0))
    return [each - stamps[0] for each in stamps]


def on_show(data, fps, offset, duration):
    times, numbers = times_of(data), []
    while (step := Fraction(len(numbers)) / fps) < duration and offset + step < times[-1] + Fraction(1, 25):
        numbers.append(sum(each <= offset + step for each in times) - 1)
    return plain(data)[numbers]


@pytest.fixture(params=[0, 1 << 30], ids=["indexed", "listed"])
def both_ways(request, monkeypatch):
    monkeypatch.setattr(video_file, "_SMALL", request.param)


@pytest.mark.parametrize(("codec", "container"), KINDS)
def test_frames_by_fps_are_those_on_show(codec, container, both_ways, monkeypatch):
    monkeypatch.delattr(video_file.VideoFile, "recount")
    data = make(codec, container)
    for case in ["8 0 9", "25 0.48 0.52", "60 1.03 0.1", "3 1.3 5", "0.5 0.47 1"]:
        fps, offset, duration = map(Fraction, case.split())
        clip = decode(data, fps=float(fps), offset=float(offset), duration=float(duration))
        assert np.array_equal(clip, on_show(data, fps, offset, duration)), case
    assert np.array_equal(decode(data, fps=25), plain(data))
    assert sl.wrap([{"v": data}]).probe({"v": sl.Video(size=8, duration=1)}).head()[0] == {
        "v": data,
        "v_height": 64,
        "v_width": 96,
        "v_seconds": pytest.approx(2),
    }


@pytest.mark.parametrize(
    ("container", "options"),
    [
        ("mp4", {"uneven": True, "count": 120}),
        ("matroska", {"uneven": True, "start": 100}),
        ("mpegts", {"uneven": True}),
        ("mp4", {"start": 100}),
        ("mp4", {"start": -17}),
        ("mp4", {"flags": ("movflags", "frag_keyframe")}),
        ("matroska", {"flags": ("live", "1")}),
    ],
    ids=str,
)
def test_frames_by_fps_follow_any_timeline(container, options, both_ways):
    data = make("h264", container, **options)
    for offset in (0, Fraction("0.13"), Fraction("0.6")):
        assert np.array_equal(
            decode(data, fps=10, offset=float(offset), duration=0.7), on_show(data, 10, offset, Fraction("0.7"))
        )
    every, starts = [frame.tobytes() for frame in plain(data)], set()
    for seed in range(12):
        clip = decode(data, seed, fps=5, duration=0.8, start="random")
        numbers = [every.index(frame.tobytes()) for frame in clip]
        assert len(set(numbers)) == 4 and numbers == sorted(numbers)
        starts.add(numbers[0])
    assert len(starts) > 5


def test_a_part_without_fps_has_its_own_frames():
    data = make()
    every = plain(data)
    assert np.array_equal(decode(data, offset=0.4, duration=0.5), every[10:23])
    assert np.array_equal(decode(data, offset=0.41, duration=0.4), every[10:20])
    assert np.array_equal(decode(data, offset=1.8), every[45:])
    assert np.array_equal(decode(data, offset=1.83), every[45:])
    assert np.array_equal(decode(data, offset=0.4, duration=0.4, frames=4), every[10:20:3])
    assert np.array_equal(decode(data, duration=0.4, stride=5), every[[0, 5]])
    assert {len(decode(data, seed, duration=0.5, start="random")) for seed in range(10)} == {13}


def test_frames_with_fps_gives_so_many():
    data = make()
    assert np.array_equal(decode(data, fps=5, frames=3, offset=0.2), plain(data)[[5, 10, 15]])
    assert np.array_equal(decode(data, fps=5, frames=4, offset=1.6), plain(data)[[40, 45, 45, 45]])
    assert len({decode(data, seed, fps=5, frames=3, start="random").tobytes() for seed in range(5)}) > 2


def test_a_clip_is_resized_and_flipped_as_a_whole():
    data = make(count=4)
    kept = decode(data, resize=32, size=24)
    assert np.array_equal(kept, decode(data, resize=32)[:, :, 4:28, 12:36])
    flipped = [decode(data, seed, resize=32, size=24, flip=True) for seed in range(8)]
    assert {each.tobytes() for each in flipped} == {kept.tobytes(), kept[..., ::-1].tobytes()}
    whole = decode(data, 3, size=(64, 96), crop="random", scale=(1, 1), ratio=(1.5, 1.5))
    assert np.array_equal(whole, plain(data))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sl.Video(fps=8, stride=2), "fps and stride both"),
        (lambda: sl.Video(fps=0), "fps must be"),
        (lambda: sl.Video(start="random"), "needs a duration"),
        (lambda: sl.Audio(start=2.0, duration=1), "a fixed start is offset="),
        (lambda: decode(make(), fps=8, offset=2), "no frames from 2 seconds on: it ends at 2"),
        (lambda: decode(make(), offset=1e30), "no frames from 1e.30 seconds on"),
        (lambda: decode(make(), fps=1e9), "more than max_bytes"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def ramp(seconds):
    """Each sample tells its own place."""
    return np.arange(int(seconds * RATE), dtype=np.int32) << 8


def recording(seconds):
    soundfile.write(out := io.BytesIO(), ramp(seconds), RATE, "PCM_24", format="FLAC")
    return out.getvalue()


def place(samples):
    return round(float(samples[0]) * (1 << 23))


@cache
def film(container, codec, seconds, sound_seconds=None, rate=RATE, side=16):
    """Ten frames a second, whose pixels tell their number, with a ramp or a chirp as sound."""
    out, rng = io.BytesIO(), np.random.default_rng(0)
    count = int((sound_seconds or seconds) * rate)
    chirp = (0.5 * np.sin(2 * np.pi * (200 + 5 * (time := np.arange(count) / rate)) * time) * 2**31).astype(np.int32)
    sound = ramp(count / rate) if codec in ("flac", "alac") else chirp
    with av.open(out, "w", format=container) as file:
        picture = file.add_stream("libx264", 10, options={"qp": "0", "g": "20", "preset": "ultrafast"})
        picture.width = picture.height = side
        audio = file.add_stream(
            codec,
            rate,
            layout="mono",
            **{"format": "s32p"} if codec == "alac" else {"format": "s32"} if codec == "flac" else {},
        )
        for number in range(int(10 * max(seconds, sound_seconds or 0))):
            if number < 10 * seconds:
                pixels = rng.integers(0, 256, (side, side, 3), np.uint8)
                pixels[:8, :16] = np.repeat([number // 32 % 32 * 8, number % 32 * 8], 8)[:, None]
                file.mux(picture.encode(av.VideoFrame.from_ndarray(pixels)))
            if len(part := sound[number * rate // 10 : (number + 1) * rate // 10]):
                frame = av.AudioFrame.from_ndarray(part[None], "s32", "mono")
                frame.sample_rate, frame.pts = rate, number * rate // 10
                file.mux(audio.encode(frame))
        file.mux([*picture.encode(), *audio.encode()])
    return out.getvalue()


def number_of(frame):
    return 32 * round(frame[1, 2, 2] / 8) + round(frame[1, 2, 12] / 8)


def test_a_random_stretch_is_whole_and_lies_after_the_offset():
    rows = [{"a": recording(3), "from": 1.0}] * 60 + [{"a": recording(1.2), "from": 1.0}]
    data = sl.wrap(rows).decode({"a": sl.Audio(offset="from", duration=0.5, start="random")})
    *parts, short = [row["a"] for row in data]
    starts = list(map(place, parts))
    assert all(np.array_equal(part * 2**31, ramp(3)[at : at + 4000]) for part, at in zip(parts, starts, strict=True))
    assert 8000 <= min(starts) < 9500 and 18500 < max(starts) <= 20000
    assert np.array_equal(short * 2**31, ramp(1.2)[8000:])


@pytest.mark.parametrize(
    ("container", "codec", "sound_seconds", "processes"),
    [("mp4", "alac", 30, 1), ("matroska", "flac", 14, 0), ("matroska", "flac", 45, 0)],
)
def test_sound_and_frames_are_in_step_and_whole(container, codec, sound_seconds, processes):
    data = film(container, codec, 30, sound_seconds)
    decoders = {"sound": sl.Audio(duration=3, start="random"), "clip": sl.Video(fps=5, duration=2, start="random")}
    starts = []
    for row in sl.wrap([{"clip": data, "sound": data}] * 16).decode(decoders, processes=processes):
        starts.append(at := place(row["sound"]))
        assert (
            np.array_equal(row["sound"] * 2**31, ramp(sound_seconds)[at : at + 3 * RATE])
            and len(row["sound"]) == 3 * RATE
        )
        assert [number_of(frame) for frame in row["clip"]] == [(at + 4) // 800 + 2 * i for i in range(10)]
    assert min(starts) < 8 * RATE < max(starts)


@pytest.mark.parametrize(
    ("container", "codec"), [("mp4", "aac"), ("matroska", "aac"), ("matroska", "libopus"), ("mp4", "libmp3lame")]
)
def test_a_seek_in_lossy_sound_finds_the_exact_sample(container, codec):
    data = sl.wrap([{"a": film(container, codec, 14, rate=48_000)}])
    (whole,) = data.decode({"a": sl.Audio()})
    for offset in (9.0, 10.3217, 12.9):
        (part,) = data.decode({"a": sl.Audio(offset=offset, duration=1)})
        assert np.abs(part["a"] - whole["a"][round(offset * 48_000) :][:48_000]).max() < 0.005


def test_sound_follows_its_timestamps_in_an_mp4_without_an_edit_list():
    out, options = io.BytesIO(), {"use_editlist": "0"}
    with av.open(io.BytesIO(film("mp4", "aac", 14))) as source, av.open(out, "w", "mp4", options) as copy:
        streams = [copy.add_stream_from_template(each) for each in source.streams]
        for packet in filter(lambda each: each.size, source.demux()):
            late = 400 * (packet.stream.type == "audio" and packet.pts >= 0)
            packet.pts, packet.dts, packet.stream = packet.pts + late, packet.dts + late, streams[packet.stream_index]
            copy.mux(packet)
    data = sl.wrap([{"a": out.getvalue()}])
    (whole,), (part,) = data.decode({"a": sl.Audio()}), data.decode({"a": sl.Audio(offset=10, duration=1)})
    assert np.abs(part["a"] - whole["a"][10 * RATE : 11 * RATE]).max() < 0.005


def test_random_stretches_repeat_resume_and_differ_by_epoch():
    data = film("mp4", "alac", 30, 30)
    decoders = {"sound": sl.Audio(duration=0.01, start="random"), "clip": sl.Video(fps=5, frames=1, start="random")}

    def loader():
        rows = sl.wrap([{"clip": data, "sound": data}] * 8).decode(pickle.loads(pickle.dumps(decoders)))
        return sl.Loader(rows, batch_size=2, shuffle=True)

    whole, first, second = loader(), loader(), loader()
    expected, head = batches(whole), batches(first, 1)
    second.load_state_dict(through_json(first.state_dict()))
    assert head + batches(second) == expected != batches(whole)


def test_a_bad_file_of_a_pair_is_named_and_skipped(tmp_path):
    (tmp_path / "bad.flac").write_bytes(b"not a sound")
    rows = [{"clip": make(), "sound": each} for each in (recording(2), str(tmp_path / "bad.flac"))]
    decoders = {"clip": sl.Video(duration=1, start="random"), "sound": sl.Audio(duration=1, start="random")}
    with pytest.raises(sl.ShardError, match=r"bad\.flac, in field 'sound' of item 1"):
        list(sl.wrap(rows).decode(decoders))
    assert len(list(sl.wrap(rows).decode(decoders, on_error="skip"))) == 1


@pytest.mark.parametrize("rate", [1, 2**30])
def test_an_absurd_sample_rate_is_an_error_that_names_the_file(rate, tmp_path):
    with wave.open(str(tmp_path / "odd.wav"), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(bytes(32_000))
    with pytest.raises(sl.ShardError, match=rf"odd\.wav.*sample rate of {rate:,} Hz"):
        list(sl.files(tmp_path).decode({"path": sl.Audio(rate=16_000)}))


@pytest.fixture(scope="module")
def long_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    noise = np.random.default_rng(0).integers(-9000, 9000, 1200 * RATE, np.int16)
    for name in ("long.wav", "long.flac"):
        soundfile.write(folder / name, noise, RATE)
    (folder / "long.mp4").write_bytes(film("mp4", "aac", 240, side=48))
    with av.open(folder / "long.mp4") as source, av.open(folder / "long.mkv", "w") as copy:
        streams = [copy.add_stream_from_template(each) for each in source.streams]
        for packet in filter(lambda each: each.size, source.demux()):
            packet.stream = streams[packet.stream_index]
            copy.mux(packet)
    return folder


@pytest.mark.parametrize("name", ["long.wav", "long.flac", "long.mp4", "long.mkv"])
def test_a_stretch_of_a_remote_file_fetches_little_more(name, long_files):
    decoders = {"a": sl.Audio(offset=100, duration=4, start="random")}
    decoders |= {"v": sl.Video(fps=2, offset=100, duration=4, start="random")} if name.startswith("long.m") else {}
    with Server(long_files) as server:
        remote, local = (
            list(sl.wrap([{"a": f"{root}/{name}", "v": f"{root}/{name}"}]).decode(decoders).select(*decoders))
            for root in (server.url, long_files)
        )
    np.testing.assert_equal(remote, local)
    assert server.sent < 0.1 * (long_files / name).stat().st_size


def test_samples_of_one_remote_file_fetch_its_bytes_once(long_files):
    def sent(count):
        with Server(long_files, delay=0.01) as server:
            data = sl.wrap([{"v": f"{server.url}/long.mp4"}] * count).decode({"v": sl.Video(offset=50, duration=1)})
            assert len(list(data)) == count
        return server.sent

    assert sent(8) == sent(1)


@pytest.mark.parametrize("name", ["long.flac", "long.mp4"])
def test_a_store_that_fails_inside_a_recording_is_no_bad_file(name, long_files):
    with Server(long_files, rule=lambda _: Reply(403) if len(server.requests) > 2 else None) as server:
        data = sl.wrap([{"a": f"{server.url}/{name}"}]).decode({"a": sl.Audio(offset=200)}, on_error="skip")
        with pytest.raises(sl.StorageError, match="403"):
            list(data)


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_a_seek_keeps_what_the_first_packet_says_of_the_encoder(container, both_ways):
    out, rng = io.BytesIO(), np.random.default_rng(0)
    with av.open(out, "w", format=container) as file:
        stream = file.add_stream("libx264", 10, options={"qp": "0", "g": "10", "x264-params": "cabac=0"})
        stream.width, stream.height, stream.pix_fmt = 64, 64, "yuv444p"
        for _ in range(30):
            pixels = np.cumsum(rng.integers(0, 4, (64, 64, 3), np.uint8), axis=1, dtype=np.uint8)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode())
    old = re.sub(rb"x264 - core \d{3}", b"x264 - core 142", out.getvalue())
    assert not np.array_equal(plain(old)[20:], plain(out.getvalue())[20:])
    assert np.array_equal(decode(old, offset=2.0), plain(old)[20:])


def test_a_clip_by_stride_is_refused_beside_a_random_stretch_of_sound():
    decoders = {"clip": sl.Video(frames=4, stride=2), "sound": sl.Audio(duration=1, start="random")}
    with pytest.raises(ValueError, match="'clip' would begin at another place than 'sound'"):
        sl.wrap([]).decode(decoders)


@pytest.mark.parametrize("seconds", [3, 12])
def test_a_probed_length_leaves_out_the_padding_of_opus(seconds):
    with av.open(out := io.BytesIO(), "w", format="webm") as file:
        stream = file.add_stream("libopus", 48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 48_000 * seconds), np.int16), "s16", "mono")
        frame.sample_rate, frame.pts = 48_000, 0
        file.mux([*stream.encode(frame), *stream.encode()])
    (row,) = sl.wrap([{"a": out.getvalue()}]).probe(audio := {"a": sl.Audio()}).decode(audio)
    assert seconds - 0.002 < row["a_seconds"] <= len(row["a"]) / 48_000 == seconds
