"""Video's frames are compared with those of a plain decode from the start."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest
import torch

import streamload as sl
from streamload.errors import StreamloadError
from streamload.media import video, video_file
from streamload.media.decoder import Encoded
from streamload.media.draws import START, Draws
from streamload.media.video import Video
from streamload.storage.file import File

CODECS = {
    "h264": ("libx264", {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}),
    "hevc": ("libx265", {"preset": "ultrafast", "x265-params": "keyint=12:bframes=3:log-level=none:pools=none"}),
    "vp9": ("libvpx-vp9", {"g": "12", "cpu-used": "8"}),
    "av1": ("libsvtav1", {"g": "12", "preset": "12", "svtav1-params": "lp=1"}),
    "mpeg4": ("mpeg4", {"g": "12", "bf": "2"}),
    "raw": ("libx264", {"g": "2", "qp": "0", "preset": "ultrafast"}),
}
KINDS = [
    *[("h264", container) for container in ("mp4", "mov", "matroska", "mpegts", "avi")],
    *[("hevc", "mp4"), ("hevc", "matroska"), ("vp9", "webm"), ("vp9", "mp4"), ("av1", "mp4"), ("av1", "webm")],
    ("mpeg4", "avi"),
]


@cache
def make(codec="h264", container="mp4", count=50, *, start=0, uneven=False, matrix=None, flags=None):
    """A drifting texture of 64 x 96 pixels at 25 frames a second."""
    out, rng = io.BytesIO(), np.random.default_rng(0)
    texture = rng.integers(0, 256, (16, 24 + count, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    stamps = start + np.cumsum([0, *(rng.integers(1, 5, count) if uneven else [1] * count)])
    with av.open(out, "w", format=container, options=dict([flags]) if flags else {}) as file:
        stream = file.add_stream(CODECS[codec][0], 25, options=CODECS[codec][1], width=96, height=64)
        if matrix:
            a, b, c, d = (round(each * 65536) for each in matrix)
            stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(texture[:, number : number + 96].copy())
            frame.pts, frame.time_base = int(stamps[number]), Fraction(1, 25)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return out.getvalue()


def plain(data):
    with av.open(io.BytesIO(data)) as file:
        return np.stack([frame.to_ndarray(format="rgb24").transpose(2, 0, 1) for frame in file.decode(video=0)])


def decode(data, seed=0, times=None, **options):
    return Video(**options).decode(Encoded(data, times=times), {}, Draws(seed))


class Stored(File):
    """Counts the bytes that are read, and fails once they pass a limit."""

    def __init__(self, data, name="clip.mp4", version="1", limit=float("inf")):
        self.data, self.name, self.version, self.size, self.limit, self.given = data, name, version, len(data), limit, 0

    def read(self, start, stop):
        self.given += stop - start
        if self.given > self.limit:
            raise StreamloadError("the store is down")
        return self.data[start:stop]


@pytest.fixture(params=["listed", "indexed"])
def both_ways(request, monkeypatch):
    monkeypatch.setattr(video_file, "_SMALL", 0 if request.param == "indexed" else 1 << 30)


def check_exact(data):
    every = plain(data)
    assert np.array_equal(decode(data), every)
    assert np.array_equal(decode(data, stride=7), every[::7])
    assert np.array_equal(decode(data, frames=4), every[np.linspace(0, len(every) - 1, 4).round().astype(int)])
    for seed in range(4):
        start = int(Draws(seed).number(START) * (len(every) - 6))
        assert np.array_equal(decode(data, seed, frames=3, stride=3), every[start : start + 7 : 3])


@pytest.mark.parametrize(("codec", "container"), KINDS)
def test_frames_are_exact_without_counting_them_all(codec, container, both_ways, monkeypatch):
    monkeypatch.delattr(video_file.VideoFile, "recount")
    check_exact(make(codec, container))


@pytest.mark.parametrize(
    ("container", "options"),
    [
        ("mp4", {"uneven": True, "count": 120}),
        ("matroska", {"uneven": True, "start": 100}),
        ("mp4", {"start": 100}),
        ("mp4", {"start": -17}),  # An edit list hides the first frames.
        ("mp4", {"flags": ("movflags", "frag_keyframe")}),
        ("matroska", {"flags": ("live", "1")}),
    ],
    ids=str,
)
def test_frames_are_exact_whatever_the_timeline(container, options, both_ways, monkeypatch):
    monkeypatch.delattr(video_file.VideoFile, "recount")
    check_exact(make("h264", container, **options))


def test_a_broadcast_that_begins_between_keyframes_gives_the_frames_that_decode():
    data = make("h264", "mpegts")
    data = data[len(data) // 188 // 3 * 188 :]
    every = plain(data)
    assert np.array_equal(decode(data), every)
    assert np.array_equal(decode(data, frames=2), every[[0, -1]])


def test_a_short_video_repeats_frames():
    data = make(count=3)
    assert np.array_equal(decode(data, frames=4, stride=2), plain(data)[[0, 2, 2, 2]])
    assert np.array_equal(decode(data, frames=6), plain(data)[[0, 0, 1, 1, 2, 2]])


def noise(codec, pixel_format, height, width, *, colours=(2, 0), options=None):
    """Two frames of random pixels. `colours` are FFmpeg's numbers for the matrix and the range."""
    out, rng = io.BytesIO(), np.random.default_rng(0)
    with av.open(out, "w", format="matroska") as file:
        stream = file.add_stream(codec, 25, options=options, width=width, height=height, pix_fmt=pixel_format)
        stream.codec_context.colorspace, stream.codec_context.color_range = colours
        for pixels in rng.integers(0, 256, (2, height, width, 3), np.uint8):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode())
    return out.getvalue()


def loaded(data, **options):
    return next(iter(sl.wrap([{"mp4": data}]).decode({"mp4": sl.Video(**options)})))["mp4"]


def scaled(clip, size):
    return torch.nn.functional.interpolate(torch.tensor(clip.copy()), size, mode="bilinear", antialias=True).numpy()


def test_every_column_is_right_at_any_width():
    for width in [*range(2, 50, 2), 360, 854, 1080, 1366]:
        data = noise("libx264", "yuv420p", 6, width)
        assert np.array_equal(decode(data), plain(data)), width
    data = noise("libx264", "yuv420p", 480, 854, options={"preset": "ultrafast"})
    assert np.array_equal(loaded(data), plain(data))


@pytest.mark.parametrize(
    "pixel_format", ["yuv420p", "yuv422p", "yuv444p", "yuv420p10le", "yuva420p", "gray", "gray12le", "bgr0"]
)
def test_pixels_are_ffmpegs_at_any_size_and_in_any_colours(pixel_format):
    rng = np.random.default_rng(0)
    for height, width in [(1, 1), (2, 1), (2, 17), (3, 32), (8, 23), (10, 40), *rng.integers(4, 70, (4, 2)).tolist()]:
        for colours in [(2, 0), (1, 1), (1, 2), (6, 2), (9, 1)]:
            data = noise("ffv1", pixel_format, height, width, colours=colours, options={"level": "1"})
            every = plain(data)
            assert np.array_equal(decode(data), every), (height, width, colours)
        side = min(height, width)
        top, left = (height - side) // 2, (width - side) // 2
        middle = every[..., top : top + side, left : left + side]
        for size in (side, 7, 80):
            assert np.abs(decode(data, size=size).astype(int) - scaled(middle, size)).max() <= 1


def test_interlaced_frames_are_ffmpegs():
    data = noise("libx264", "yuv420p", 36, 54, options={"x264-params": "interlaced=1"})
    assert np.array_equal(decode(data), plain(data))


@pytest.mark.parametrize(
    ("matrix", "turns", "mirrored"),
    [
        ((1, 0, 0, 1), 0, False),
        ((0, -1, 1, 0), 1, False),
        ((-1, 0, 0, -1), 2, False),
        ((0, 1, -1, 0), 3, False),
        ((-1, 0, 0, 1), 0, True),
        ((0, -1, -1, 0), 1, True),
        ((1, 0, 0, -1), 2, True),
        ((0, 1, 1, 0), 3, True),
        ((0.001, 2, -2, 0.001), 3, False),
    ],
)
def test_a_turned_or_mirrored_video_is_upright(matrix, turns, mirrored):
    data = make(count=3, matrix=matrix)
    shown = np.rot90(plain(data), turns, (2, 3))[..., :: -1 if mirrored else 1]
    assert np.array_equal(loaded(data), shown)
    assert np.array_equal(decode(data, times=np.array(0.04)), shown[1])
    assert np.array_equal(decode(data, size=64), shown[..., 16:80, :] if turns % 2 else shown[..., 16:80])
    stored_upright = io.BytesIO()
    with av.open(stored_upright, "w", format="matroska") as file:
        stream = file.add_stream("ffv1", 25, width=shown.shape[3], height=shown.shape[2], pix_fmt="bgr0")
        file.mux([*stream.encode(av.VideoFrame.from_ndarray(shown[0].transpose(1, 2, 0).copy())), *stream.encode()])
    options = {"frames": 1, "size": (20, 24), "crop": "random"}
    assert np.array_equal(decode(data, **options), decode(stored_upright.getvalue(), **options))


def test_a_video_that_is_turned_by_another_angle_is_refused():
    with pytest.raises(sl.ShardError, match="turns it by 30 degrees, and only right angles"):
        loaded(make(count=3, matrix=(0.866, -0.5, 0.5, 0.866)))


@pytest.mark.parametrize(("matrix", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114)])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("codec", ["libx264", "libvpx-vp9"])
def test_colours_follow_the_matrix_and_the_range(codec, matrix, red, blue, full):
    colour, out = np.array([200, 40, 90]), io.BytesIO()
    luma = colour @ [red, 1 - red - blue, blue]
    yuv = np.array([luma, (colour[2] - luma) / (2 - 2 * blue), (colour[0] - luma) / (2 - 2 * red)])
    yuv = np.add(yuv, [0, 128, 128]) if full else yuv * [219, 224, 224] / 255 + [16, 128, 128]
    planes = np.repeat(yuv.round().astype(np.uint8), [1024, 256, 256]).reshape(48, 32)
    with av.open(out, "w", format="matroska") as file:
        stream = file.add_stream(codec, 25, options={"crf": "1"}, width=32, height=32)
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, 1 + full
        file.mux([*stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")), *stream.encode()])
    for size in (None, 16):
        assert np.abs(decode(out.getvalue(), size=size)[0, :, 8, 8] - colour).max() <= 3


def test_a_clip_has_one_crop():
    data = make("raw", count=4)
    assert np.array_equal(decode(data, size=64), plain(data)[..., 16:80])
    clips = [decode(make(count=1), seed, frames=2, size=(20, 24), crop="random") for seed in (0, 0, 1)]
    assert clips[0].shape == (2, 3, 20, 24)
    assert np.array_equal(clips[0], clips[1])
    assert not np.array_equal(clips[0], clips[2])


@pytest.mark.parametrize(("codec", "container"), [kind for kind in KINDS if kind[1] != "avi"])
def test_a_camera_gives_the_nearest_frames_whatever_came_before(codec, container):
    data, rng = make(codec, container), np.random.default_rng(0)
    every, file = plain(data), Stored(data)
    with Video().running() as run:
        for numbers in [49, 0, [49, 49, 0], 12, [10, 11, 12, 13], *rng.integers(0, 50, (10, 2))]:
            for error in (0, -0.015, 0.015):
                times = np.asarray(np.divide(numbers, 25) + error, np.float32)
                assert np.array_equal(run(Encoded(file, times=times), {}, Draws(0)), every[numbers])
        with pytest.raises(ValueError, match=r"no frame at 2\.0000 seconds"):
            run(Encoded(file, times=np.array(2.0)), {}, Draws(0))
    with pytest.raises(ValueError, match="no frames or stride"):
        decode(data, times=np.zeros(1), frames=2)


def test_cameras_stay_open_within_a_bound_until_the_pass_ends(monkeypatch):
    opened, every = [], plain(make())

    class Watched(video_file.VideoFile):
        def __init__(self, *args):
            super().__init__(*args)
            opened.append(self)

    def frame(name, number):
        return run(Encoded(Stored(make(), name), times=np.array(number / 25)), {}, Draws(0))

    monkeypatch.setattr(video, "VideoFile", Watched)
    monkeypatch.setattr(video, "_OPEN_FILES", 3)
    with Video().running() as run, ThreadPoolExecutor(4) as pool:
        assert np.array_equal([frame("a", number) for number in (30, 2)], every[[30, 2]])
        assert len(opened) == 1
        newer = Encoded(Stored(make("vp9"), "a", version="2"), times=np.array(0.0))
        assert np.array_equal(run(newer, {}, Draws(0)), plain(make("vp9"))[0])
        assert np.array_equal(list(pool.map(frame, "abcde" * 10, range(50))), every)
        assert sum(not each._file.closed for each in opened) == 3
    frame("a", 0)
    assert all(each._file.closed for each in opened)


def test_only_ranges_of_a_long_file_are_read_and_the_stores_error_is_kept():
    data = make("raw", count=500)
    file = Stored(data)
    assert np.array_equal(decode(file, frames=2, stride=1), decode(data, frames=2, stride=1))
    assert file.given < len(data) / 2
    whole = Stored(data)
    with pytest.raises(ValueError, match="fewer `frames`"):
        decode(whole, max_bytes="1MB")
    assert whole.given < len(data) / 4
    for limit in (0, 70_000, file.given - 1):
        with pytest.raises(StreamloadError, match="the store is down"):
            decode(Stored(data, limit=limit), frames=2, stride=1)


@pytest.mark.parametrize("container", ["mp4", "matroska", "avi"])
def test_a_truncated_file_is_an_error(container):
    data = make("h264", container)
    with pytest.raises(ValueError, match=r"truncated|damaged"):
        decode(data[: len(data) * 2 // 3], frames=1)


def test_a_broadcast_that_ends_inside_a_packet_is_an_error():
    for flags in (None, ("mpegts_m2ts_mode", "1")):
        data = make("hevc", "mpegts", 5, flags=flags)
        assert len(decode(data)) == 5
        with pytest.raises(ValueError, match="truncated: it ends inside a packet"):
            decode(data[:-1000])


def test_a_truncated_file_with_its_index_first_is_an_error(tmp_path):
    path = tmp_path / "clip.mp4"
    with av.open(io.BytesIO(make())) as source, av.open(path, "w", options={"movflags": "faststart"}) as file:
        stream = file.add_stream_from_template(source.streams[0])
        for packet in list(source.demux())[:-1]:
            packet.stream = stream
            file.mux(packet)
    with pytest.raises(ValueError, match="truncated"):
        decode(path.read_bytes()[:-500], frames=1)


def test_damage_in_a_frame_that_is_not_kept_is_an_error():
    data = bytearray(make())
    with av.open(io.BytesIO(data)) as file:
        keyframe = next(file.demux())
    middle = keyframe.pos + keyframe.size * 3 // 4
    data[middle : middle + 200] = b"\xff" * 200
    with pytest.raises(ValueError, match=r"damaged|Invalid data"):
        decode(bytes(data), times=np.array(0.2))


def test_other_files_are_refused_and_lists_are_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.ts").write_bytes(make("h264", "mpegts"))
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\na.ts\n#EXT-X-ENDLIST\n"
    for data in (b"", b"some text", b"ffconcat version 1.0\nfile a.ts\n", Stored(playlist, "list.m3u8")):
        with pytest.raises(ValueError, match="not a video"):
            decode(data)
    out = io.BytesIO()
    with av.open(out, "w", format="mp4") as file:
        stream, frame = file.add_stream("aac", 8000), av.AudioFrame.from_ndarray(np.zeros((2, 2048), "f4"), "fltp")
        frame.sample_rate = 8000
        file.mux([*stream.encode(frame), *stream.encode()])
    with pytest.raises(ValueError, match="no video stream"):
        decode(out.getvalue())


@pytest.mark.parametrize(("name", "enough"), [("max_pixels", 6144), ("max_seconds", 2), ("max_bytes", 50 * 3 * 6144)])
def test_a_limit_is_named(name, enough):
    assert len(decode(make(), **{name: enough})) == 50
    with pytest.raises(ValueError, match=name):
        decode(make(), **{name: enough - 1})


@pytest.mark.parametrize(
    "options", [{}, {"container": "matroska", "start": 100}, {"container": "matroska", "flags": ("live", "1")}], ids=str
)
def test_seconds(options):
    encoded = Encoded(make(**options))
    assert pickle.loads(pickle.dumps(Video())).seconds(encoded, {}) == pytest.approx(2)
    assert Video(frames=5, stride=2).seconds(encoded, {}) == pytest.approx(0.4)
