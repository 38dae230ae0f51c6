"""Images as people save them, against what Pillow makes of them."""

import io
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch

import streamload as sl
from streamload.media.crops import Crop
from streamload.media.decoder import Encoded
from streamload.media.image import Image


def picture(width=96, height=64):
    coarse = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    return PIL.Image.fromarray(coarse).resize((width, height), PIL.Image.BICUBIC)


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def decoded(data, seed=0, **options):
    pixels = Image(**options).decode(Encoded(data), {}, np.random.default_rng(seed))
    assert pixels.dtype == np.uint8 and pixels.flags.c_contiguous and pixels.flags.writeable
    return pixels.transpose(1, 2, 0)


def distance(pixels, image):
    expected = np.atleast_3d(np.asarray(image))
    assert pixels.shape == expected.shape
    return np.abs(pixels.astype(int) - expected).mean()


def reopened(data):
    return PIL.Image.open(io.BytesIO(data))


KINDS = [
    *[("JPEG", mode, {}) for mode in ("RGB", "L", "CMYK")],
    *[("JPEG", "RGB", options) for options in ({"progressive": True}, {"subsampling": 0}, {"keep_rgb": True})],
    *[("PNG", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")],
    ("PNG", "P", {"transparency": bytes(range(200))}),
    *[(format, "RGB", {}) for format in ("WEBP", "GIF", "BMP", "TIFF", "PPM")],
    ("TIFF", "CMYK", {"compression": "tiff_lzw"}),
]


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
@pytest.mark.parametrize(("format", "stored", "options"), KINDS)
def test_each_kind_of_file_gives_pillows_pixels(format, stored, options, mode):
    data = saved(picture().convert(stored), format, **options)
    assert distance(decoded(data, mode=mode), reopened(data).convert("RGBA").convert(mode)) < 0.5


def test_a_ycck_jpeg_gives_pillows_pixels():
    import simplejpeg

    data = simplejpeg.encode_jpeg(np.asarray(picture().convert("CMYK")), colorspace="CMYK")
    assert simplejpeg.decode_jpeg_header(data)[2] == "YCCK"
    assert distance(decoded(data), reopened(data).convert("RGB")) == 0


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bits_are_scaled_and_not_clipped(format):
    grey = np.asarray(picture().convert("L"))
    assert distance(decoded(saved(PIL.Image.fromarray(grey * np.uint16(257)), format), mode="L"), grey) == 0


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_an_image_is_upright(format, orientation):
    if format == "TIFF" and orientation in (0, 9):
        orientation = 1
    (exif := PIL.Image.Exif())[0x0112] = orientation
    data = saved(picture(), format, exif=exif)
    upright = PIL.ImageOps.exif_transpose(reopened(data))
    assert upright.size == ((64, 96) if 5 <= orientation <= 8 else (96, 64))
    assert distance(decoded(data), upright) < 0.1
    options = {"size": (24, 32), "crop": "random", "flip": True}
    assert distance(decoded(data, **options), decoded(saved(upright, "BMP"), **options)) < 2


def test_harmless_flaws_of_a_jpeg_change_nothing():
    data = saved(picture(), "JPEG")
    flawed = [data + b"more", data.replace(b"\xff\xda", b"\0\0\xff\xda"), saved(picture(), "JPEG", exif=b"Exif\0\0bad")]
    for each in flawed:
        assert distance(decoded(each, size=48, crop="random"), decoded(data, size=48, crop="random")) == 0


@pytest.mark.parametrize("stored", [(96, 64), (64, 96), (20, 14), (403, 301), (1601, 1203)])
@pytest.mark.parametrize("size", [(32, 32), (24, 48)])
def test_a_center_crop_is_close_to_pillows(stored, size):
    data = saved(picture(*stored), "JPEG", quality=95)
    assert distance(decoded(data, size=size), PIL.ImageOps.fit(reopened(data), size[::-1], PIL.Image.BILINEAR)) < 4


def test_fine_stripes_are_averaged():
    stripes = PIL.Image.fromarray(np.tile(np.array([0, 255], np.uint8), (330, 165)))
    assert np.abs(decoded(saved(stripes, "PNG"), size=30).astype(int) - 128).max() < 8


def test_random_boxes_cover_the_usual_range_and_fit_any_image():
    rng, crop = np.random.default_rng(0), Crop(8, "random")
    top, left, height, width = np.array([crop.box(400, 400, rng) for _ in range(1000)]).T
    assert top.min() == left.min() == 0 and (top + height).max() == (left + width).max() == 400
    assert 0.078 < (height * width).min() / 400**2 < 0.09 and (height * width).max() / 400**2 > 0.95
    assert 0.74 < (width / height).min() < 0.76 and 1.32 < (width / height).max() < 1.35
    assert crop.box(1, 1, rng) == (0, 0, 1, 1) and crop.box(3, 1000, rng) == (0, 498, 3, 4)


def test_an_image_and_its_mask_get_the_same_crop_and_the_masks_numbers_are_not_blended():
    inside = np.asarray(picture(400, 300).convert("L")) > 128
    mask = PIL.Image.fromarray(inside * np.uint8(7))
    mask.putpalette(bytes(range(255, -1, -1)) * 3)
    row = {"image": saved(PIL.Image.fromarray(inside * np.uint8(255)), "JPEG"), "mask": saved(mask, "PNG")}
    options = {"size": 48, "crop": "random", "flip": True}
    data = sl.wrap([row] * 16).decode({"image": Image(mode="L", **options), "mask": Image(mode="P", **options)})
    (batch,), (again,) = (list(sl.Loader(data, batch_size=16)) for _ in range(2))
    assert batch["mask"].unique().tolist() == [0, 7] and len(batch["mask"].unique(dim=0)) == 16
    assert ((batch["image"] > 127) == (batch["mask"] == 7)).float().mean() > 0.98
    assert torch.equal(batch["image"], again["image"])


def test_about_half_are_flipped():
    data, pixels = saved(picture(), "BMP"), np.asarray(picture())
    results = [decoded(data, seed, flip=True) for seed in range(60)]
    flipped, kept = (sum(np.array_equal(each, way) for each in results) for way in (pixels[:, ::-1], pixels))
    assert flipped + kept == 60 and 20 < flipped < 40


@pytest.mark.parametrize(("format", "stored", "options"), KINDS)
def test_a_truncated_file_is_an_error(format, stored, options):
    data = saved(picture().convert(stored), format, **options)
    for length in (0, 1, 20, len(data) // 2):
        with pytest.raises(sl.ShardError, match="cannot decode field 'image' of item 0"):
            list(sl.wrap([{"image": data[:length]}]).decode({"image": Image()}))


def test_errors_give_the_cause():
    jpeg = saved(picture(), "JPEG")
    floats = saved(PIL.Image.new("F", (2, 2)), "TIFF")
    for data, cause in [(b"", "empty"), (b"<html>", "<html>"), (jpeg[:-300] + jpeg[-2:], "trunc"), (floats, "32-bit")]:
        with pytest.raises(ValueError, match=cause):
            decoded(data)


def test_too_many_pixels_are_refused_from_the_header():
    png, jpeg = saved(picture(), "PNG"), saved(picture(), "JPEG")
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + png[24:29]
    large_png = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    large_jpeg = jpeg.replace(struct.pack(">HH", 64, 96), struct.pack(">HH", 60_000, 60_000), 1)
    for data, options in [(large_png, {}), (large_jpeg, {}), (jpeg, {"max_pixels": 96 * 64 - 1})]:
        with pytest.raises(ValueError, match="max_pixels="):
            decoded(data, **options)


def test_pillows_own_limit_does_not_apply(monkeypatch):
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 10)
    assert decoded(saved(picture(), "PNG"), max_pixels=96 * 64).shape == (64, 96, 3)


@pytest.mark.parametrize(
    "options",
    [
        {"size": 0},
        {"size": (1, 2, 3)},
        {"size": 2.5},
        {"crop": "random"},
        {"crop": "top"},
        {"mode": "BGR"},
        {"flip": 1},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Image(**options)
