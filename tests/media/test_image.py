"""Images as people save them, against what Pillow makes of them."""

import io
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps
import pytest
import torch

import streamload as sl
from streamload.media.crops import Crop
from streamload.media.decoder import Encoded
from streamload.media.draws import Draws
from streamload.media.image import Image


def picture(width=96, height=64):
    coarse = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    return PIL.Image.fromarray(coarse).resize((width, height), PIL.Image.BICUBIC)


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def decoded(data, seed=0, **options):
    pixels = Image(**options).decode(Encoded(data), {}, Draws(seed))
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
    crop = Crop(8, "random")
    top, left, height, width = np.array([crop.cut((400, 400), Draws(key)).box for key in range(1000)]).T
    assert top.min() == left.min() == 0 and (top + height).max() == (left + width).max() == 400
    assert 0.078 < (height * width).min() / 400**2 < 0.09 and (height * width).max() / 400**2 > 0.95
    assert 0.74 < (width / height).min() < 0.76 and 1.32 < (width / height).max() < 1.35
    assert crop.cut((1, 1), Draws(0)).box == (0, 0, 1, 1) and crop.cut((3, 1000), Draws(0)).box == (0, 498, 3, 4)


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


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize(("format", "stored", "options"), KINDS)
def test_a_truncated_file_is_an_error(format, stored, options, lenient, monkeypatch):
    monkeypatch.setattr(PIL.ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    data = saved(picture().convert(stored), format, **options)
    cuts = [data[:length] for length in (0, 1, 20, len(data) // 2)]
    if format == "JPEG":  # With its end marker, also behind a harmless flaw.
        cuts += [end := data[: len(data) * 2 // 3] + data[-2:], end.replace(b"\xff\xda", b"\0\0\xff\xda", 1)]
    if format == "PNG":
        cuts += [data[:-100] + data[-12:], data[:-100] + bytes(100)]
    for cut in cuts:
        with pytest.raises(sl.ShardError, match="cannot decode field 'image' of item 0"):
            list(sl.wrap([{"image": cut}]).decode({"image": Image()}))


def turned(orientation):
    (exif := PIL.Image.Exif())[0x0112] = orientation
    return exif


def test_any_size_turn_and_crop_of_a_jpeg_gives_pillows_pixels():
    rng = np.random.default_rng(0)
    shapes = [(2, 1), (1, 2), (1, 1), (3, 17), (33, 7), (2001, 9), (65, 64), (531, 777)]
    for seed in range(240):
        stored, mode = ["RGB", "RGB", "L"][rng.integers(3)], ["RGB", "L", "RGBA"][rng.integers(3)]
        options = {"subsampling": seed % 3, "exif": turned(1 + seed // 8 % 8), "quality": 95}
        data = saved(picture(*shapes[seed % 8]).convert(stored), "JPEG", **options)
        size = [None, (1, 1), (5, 1), (1, 2), (8, 8), (24, 48)][rng.integers(6)]
        crop = "random" if size and rng.integers(2) else "center"
        upright = PIL.ImageOps.exif_transpose(reopened(data)).convert(mode)
        top, left, height, width = Crop(size, crop).cut(upright.size[::-1], Draws(seed)).box
        expected = upright.crop((left, top, left + width, top + height))
        expected = expected.resize(size[::-1], PIL.Image.BILINEAR) if size else expected
        pixels = torch.from_numpy(decoded(data, seed, size=size, crop=crop, mode=mode)).numpy()
        assert np.abs(pixels.astype(int) - np.atleast_3d(expected)).max() <= (5 if size else 0)


RANDOM = {"size": 32, "crop": "random", "flip": True}


def pair(orientation=1, mask_size=(120, 80), drawn_upright=False, **mask_options):
    """An image of 120 by 80 stored pixels that is white where its mask is 1."""

    def inside(size):
        return PIL.Image.fromarray(np.uint8(np.asarray(picture(*size).convert("L")) > 128))

    image, mask = saved(inside((120, 80)).point([0] + [255] * 255), "JPEG", exif=turned(orientation)), inside(mask_size)
    if drawn_upright:
        mask = PIL.ImageOps.exif_transpose(reopened(saved(mask, "PNG", exif=turned(orientation))))
    return sl.wrap([{"image": image, "mask": saved(mask, "PNG", **mask_options)}] * 12)


def in_steps(data, steps, options):
    decoders = {"image": Image(mode="L", **options), "mask": Image(mode="P", **options)}
    for names in steps:
        data = data.decode({name: decoders[name] for name in names.split()}).map(dict)
    return next(iter(sl.Loader(data, batch_size=12)))


@pytest.mark.parametrize("options", [RANDOM, {"size": 32}])
@pytest.mark.parametrize("steps", [["mask image"], ["image", "mask"], ["mask", "image"]])
def test_a_mask_stays_on_its_image(steps, options):
    pairs = [pair(), pair(mask_size=(61, 41)), pair(mask_size=(240, 160)), pair(6, drawn_upright=True)]
    pairs += [pair(3, exif=turned(3)), pair(3, drawn_upright=True, exif=turned(1))]
    if steps[0] != "mask":
        pairs += [pair(6), pair(5, (60, 40)), pair(8, exif=turned(1))]
    for data in pairs:
        batch = in_steps(data, steps, options)
        assert ((batch["image"] > 127) == (batch["mask"] == 1)).float().mean((1, 2, 3)).min() > 0.9
        assert len(batch["mask"].unique(dim=0)) == (12 if options is RANDOM else 1)


def test_a_mask_that_cannot_be_placed_is_refused():
    for data, steps, cause in [
        (pair(3), ["image mask"], "drawn before or after.*EXIF orientation"),
        (pair(mask_size=(80, 80)), ["image", "mask"], "80 by 80 and its image is 120 by 80"),
        (pair(6), ["mask", "image"], "give both to one decode"),
    ]:
        with pytest.raises(sl.ShardError, match=cause):
            in_steps(data, steps, RANDOM)
    first = pair().map(lambda row: row | {"view": row["image"]}).decode({"image": Image(**RANDOM)})
    views = first.decode({"view": Image(**RANDOM)})
    assert not any(np.array_equal(row["image"], row["view"]) for row in views)
    halved = first.map(lambda batch: {name: column[1::2] for name, column in batch.items()}, batched=True)
    for data in (views, halved):
        with pytest.raises(sl.FieldError, match=r"give (it|both) to (the|one) decode"):
            list(data.decode({"mask": Image(mode="P", **RANDOM)}))


def test_a_masks_numbers_come_unchanged():
    numbers = np.array([[0, 1, 255], [256, 999, 1000]])
    files = [saved(PIL.Image.fromarray(numbers.astype(np.uint16)), format) for format in ("PNG", "TIFF", "PPM")]
    files += [saved(PIL.Image.fromarray(numbers.astype(kind)), "TIFF") for kind in (">u2", "i4")]
    for data in [*files, b"P5 3 2 1000\n" + numbers.astype(">u2").tobytes()]:
        (batch,) = sl.Loader(sl.wrap([{"mask": data}]).decode({"mask": Image(mode="P", size=(4, 6))}), batch_size=1)
        assert batch["mask"][0, 0, ::2, ::2].tolist() == numbers.tolist()


def test_a_list_of_images_may_be_empty_or_of_several_sizes():
    large, small = saved(picture(), "PNG"), saved(picture(8, 4), "PNG")
    data = sl.wrap([{"images": each} for each in ([], [large, small], [small])])
    (batch,) = sl.Loader(data.decode({"images": Image()}), batch_size=3)
    assert [[each.shape for each in row] for row in batch["images"]] == [[], [(3, 64, 96), (3, 4, 8)], [(3, 4, 8)]]
    assert [row["images"].shape for row in data.decode({"images": Image(size=5)})] == [(n, 3, 5, 5) for n in (0, 2, 1)]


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
    tiffs = [saved(picture(), "TIFF", compression=each, exif=turned(3)) for each in ("raw", "tiff_lzw")]
    for data in [saved(picture(), "PNG"), *tiffs]:
        assert decoded(data, max_pixels=96 * 64).shape == (64, 96, 3)
    assert PIL.Image.MAX_IMAGE_PIXELS == 10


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
