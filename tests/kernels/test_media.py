"""The kernels for pictures and sound give what the plain path gives, and leave all that is unusual to it."""

import io
import os
import warnings

import numpy as np
import PIL.Image
import pytest
import soundfile

from streamload.kernels import extension, reference
from streamload.media.audio import Audio
from streamload.media.crops import Box, Cut
from streamload.media.decoder import Encoded, Media, Rows
from streamload.media.draws import Draws
from streamload.media.image import Image
from streamload.storage.file import Entry
from tests.support import needs_kernel

pytestmark = needs_kernel
BOXES = [[0, 0, 1, 1], [5, 20.5, 60, 400]]


def together(decoder, files, fields):
    """The results by row, of those files that the kernel has taken."""
    count = len(files)
    out = np.empty((count, *decoder.shape), np.uint8) if decoder.shape else [None] * count
    rows = Rows(list(map(Media, files)), fields, list(range(count)), [None] * count)
    left = decoder.decode_together(rows, out, set())
    return {row: out[row] for row in range(count) if row not in left}


def check_taken(decoder, files, taken=None):
    fields = [{"boxes": BOXES} for _ in files]
    found = together(decoder, files, fields)
    assert taken is None or list(found) == list(taken)
    for row, made in found.items():
        plain = decoder.decode(Media(files[row]).encoded(), own := {"boxes": BOXES}, Draws(row))
        np.testing.assert_array_equal(made, plain, strict=True)
        np.testing.assert_array_equal(fields[row]["boxes"], own["boxes"], strict=True)
    assert all(each["boxes"] is BOXES for row, each in enumerate(fields) if row not in found)
    return found


def jpeg(height=60, width=80, mode="RGB", **options):
    noise = np.random.default_rng(0).integers(0, 256, (height // 3 + 1, width // 3 + 1, 3), np.uint8)
    PIL.Image.fromarray(noise).resize((width, height)).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def damaged(data, count):
    """Copies that are cut, have a hole, or have a wrong byte."""
    rng = np.random.default_rng(0)
    for number, at in enumerate(rng.integers(2, len(data), count).tolist()):
        yield data[:at] + [b"", data[-2:], data[at + 40 :], rng.bytes(1) + data[at + 1 :]][number % 4]


def test_scaling_gives_torchs_levels_for_any_size_and_strides(monkeypatch):
    rng, cases = np.random.default_rng(0), []
    for number in range(150):
        height, width, *size = np.exp(rng.uniform(0, 5.5, 4)).astype(int).tolist()
        pixels = rng.integers(0, 256, (height, width, (1, 3, 4)[number % 3]), np.uint8)
        pixels = [pixels, pixels[::-1], pixels.swapaxes(0, 1)[:, ::-1], pixels[:, ::2]][number % 4]
        first, last = np.sort(rng.integers(size, size=(2, 2)), axis=0)
        window = Box(*first.tolist(), *(last + 1 - first).tolist()) if number % 7 < 3 else Box(0, 0, *size)
        cases.append((pixels, Cut(pixels.shape[:2], Box(0, 0, *pixels.shape[:2]), tuple(size), window, number % 5 < 2)))
    found = [cut.planes(pixels) for pixels, cut in cases]
    monkeypatch.setattr(extension, "native", None)
    for made, (pixels, cut) in zip(found, cases, strict=True):
        np.testing.assert_array_equal(made, cut.planes(pixels))


@pytest.mark.parametrize(
    "options",
    [
        {"size": 24, "crop": "random", "flip": True},
        {"size": (9, 70), "mode": "RGBA"},
        {"size": (100, 33), "crop": "random"},
        {
            "size": 24,
            "crop": "random",
            "flip": True,
            "views": 3,
            "boxes": "boxes",
            "scale": (0.01, 0.5),
            "ratio": (1, 3),
        },
        {"size": (33, 20), "resize": 40, "boxes": "boxes"},
        {"size": 17, "resize": 64, "crop": "random", "flip": True, "views": 2},
        {"resize": 30, "flip": True, "boxes": "boxes"},
        {"flip": True, "views": 1},
    ],
)
def test_the_crop_of_a_common_jpeg_has_the_plain_paths_pixels(options):
    pytest.importorskip("simplejpeg")
    kinds = [{"subsampling": each} for each in range(3)]
    kinds += [{"progressive": True}, {"mode": "L"}, {"keep_rgb": True}, {"restart_marker_blocks": 3}]
    shapes = [(1, 1), (2, 17), (33, 7), (65, 64), (131, 200), (531, 777)]
    files = [
        *[jpeg(*shape, **kind) for shape in shapes for kind in kinds] * 3,
        *[jpeg(1100, 1301)] * 6,
    ]
    check_taken(Image(**options), files, range(len(files)))


def test_unusual_images_are_left_to_the_plain_path(tmp_path):
    pytest.importorskip("simplejpeg")

    def turned(orientation):
        (exif := PIL.Image.Exif())[0x0112] = orientation
        return jpeg(exif=exif)

    def stored(name, data):
        (tmp_path / name).write_bytes(data)
        return Entry(str(tmp_path / name), name)

    os.mkfifo(tmp_path / "pipe")
    common = [jpeg(), turned(1), jpeg(mode="L"), stored("é.jpg", jpeg()), memoryview(jpeg())]
    unusual = [turned(6), jpeg(xmp=b'tiff:Orientation="6"'), jpeg(mode="CMYK"), jpeg(90, 90), b"", b"GIF89a"]
    unusual += [stored("empty", b""), *(Entry(str(tmp_path / name), name) for name in ("gone", "pipe", "", "a\0"))]
    check_taken(Image(size=16, max_pixels=8000), common + unusual, range(len(common)))
    check_taken(Image(resize=16, boxes="boxes", max_pixels=8000), common + unusual, range(len(common)))
    check_taken(Image(size=16, mode="L"), common, [2])
    check_taken(Image(size=(16, 30), resize=16), common, [])
    check_taken(Image(size=16, resize=100, max_pixels=8000), common, [])


def test_headers_are_those_of_the_plain_path(tmp_path):
    pytest.importorskip("simplejpeg")

    def turned(orientation, endian="<", **options):
        (exif := PIL.Image.Exif()).update({0x010F: "a camera's maker", 0x0112: orientation})
        exif.endian = endian
        return jpeg(exif=exif, **options)

    def taken(files):
        rows, out = Rows(list(map(Media, files)), [], [], []), [None] * len(files)
        left = Image().headers_together(rows, out, set())
        return {row: shape for row, shape in enumerate(out) if row not in left}

    common = [turned(each, endian) for each in range(1, 9) for endian in "<>"]
    common += [jpeg(progressive=True), jpeg(mode="CMYK"), turned(6, icc_profile=bytes(300_000))]
    unusual = [turned(9), jpeg(xmp=b'tiff:Orientation="6"'), jpeg()[:200], b"", b"GIF89a"]
    for number, data in enumerate(common + unusual):
        (tmp_path / str(number)).write_bytes(data)
    os.mkfifo(tmp_path / "pipe")
    names = [*map(str, range(len(common + unusual))), "gone", "pipe", ""]
    expected = {row: Image().header(Encoded(data))[:2] for row, data in enumerate(common)}
    assert taken(common + unusual) == taken([Entry(str(tmp_path / name), name) for name in names]) == expected

    data = turned(6)
    flawed = [data[:at] + bytes([value]) + data[at + 1 :] for at in range(2, 90) for value in (0, 1, 7, 255)]
    with warnings.catch_warnings(action="ignore"):  # Pillow's, about the EXIF.
        for row, shape in taken(flawed).items():
            assert shape == Image().header(Encoded(flawed[row]))[:2]


@pytest.mark.parametrize("options", [{}, {"progressive": True}])
def test_damage_is_noticed_whatever_the_crop(options):
    pytest.importorskip("simplejpeg")
    files = list(damaged(jpeg(**options), 300))
    assert 0 < len(check_taken(Image(size=8, crop="random"), files)) < 100


def sound(seconds=0.3, rate=22_050, channels=1, format="FLAC", subtype="PCM_16"):
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, (int(seconds * rate), channels))
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


@pytest.mark.parametrize(
    "options", [{}, {"rate": 16_000}, {"rate": 8000, "mono": False}, {"channel": 0, "rate": 48_000}]
)
def test_short_lossless_recordings_have_the_plain_paths_samples(options, tmp_path):
    (tmp_path / "a").write_bytes(sound())
    common = [sound(), sound(rate=16_000, channels=2), sound(1e-4), Entry(str(tmp_path / "a"), "a")]
    common += [sound(channels=3, format="WAV", subtype=each) for each in ("PCM_U8", "PCM_24", "FLOAT")]
    unusual = [
        sound(format="OGG", subtype="VORBIS"),
        sound(format="WAV")[:-100],
        sound()[:-100],
        sound(0),
        sound(2),
        b"",
    ]
    check_taken(Audio(max_seconds=1, **options), common + unusual, range(len(common)))


def test_recordings_that_do_not_fit_together_take_turns():
    def silence(count):
        soundfile.write(file := io.BytesIO(), np.full(count, 0.25), 8000, format="FLAC")
        return file.getvalue()

    check_taken(Audio(), [silence(each) for each in (1_500_000, 1_000_000, 2_200_000, 5)], [0, 1, 3])


@pytest.mark.parametrize("format", ["FLAC", "WAV"])
def test_a_damaged_recording_is_never_taken_for_another(format):
    assert len(check_taken(Audio(), list(damaged(sound(0.02, format=format), 200)))) < 100
    assert len(Audio().decode(Encoded(sound(0.02, format=format)), {}, Draws(0))) == 441


def test_members_are_copied_only_from_within_the_data():
    data, starts, sizes = np.arange(200_000).astype(np.uint8), np.array([5, 0, 9, 7]), np.array([1, 0, 150_000, 3])
    assert extension.native.copy_members(data, starts, sizes) == reference.copy_members(data, starts, sizes)
    for start, size in ((-1, 1), (199_999, 2), (1, -1)):
        with pytest.raises(ValueError, match="outside the data"):
            extension.native.copy_members(data, np.array([start]), np.array([size]))
