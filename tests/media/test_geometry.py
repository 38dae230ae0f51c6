"""`resize`, `scale`, `ratio`, `views` and `boxes`, against Pillow and against marks drawn on the images."""

import numpy as np
import PIL.Image
import PIL.ImageOps
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import streamload as sl
from tests.media.test_image import RANDOM, decoded, in_steps, pair, picture, reopened, saved, turned

GEOMETRIES = [
    {},
    {"flip": True},
    {"size": (40, 64)},
    {"resize": 50, "flip": True},
    {"resize": 60, "size": 48},
    {"resize": 60, "size": (48, 56), "crop": "random", "flip": True, "views": 2},
    {"size": 48, "crop": "random", "scale": (0.3, 0.6), "ratio": (0.5, 2), "flip": True, "views": 3},
]


def first_batch(rows, decoder, **options):
    return next(iter(sl.Loader(sl.wrap(rows).decode({"image": decoder}), batch_size=len(rows), **options)))


@pytest.mark.parametrize(("format", "orientation"), [("JPEG", 1), ("JPEG", 7), ("PNG", 1)])
@pytest.mark.parametrize("stored", [(500, 375), (333, 500), (100, 63), (1000, 800)])
def test_resize_and_size_give_the_usual_evaluation_crop(stored, format, orientation):
    data = saved(picture(*stored).effect_spread(9), format, exif=turned(orientation), compress_level=1)
    upright = PIL.ImageOps.exif_transpose(reopened(data))
    width, height = (int(256 * side / min(stored)) for side in upright.size)
    resized = upright.resize((width, height), PIL.Image.BILINEAR)
    left, top = round((width - 224) / 2), round((height - 224) / 2)
    for size, expected in [(None, resized), (224, resized.crop((left, top, left + 224, top + 224)))]:
        (pixels,) = first_batch([{"image": data}], sl.Image(resize=256, size=size))["image"]
        assert np.abs(pixels.permute(1, 2, 0).int().numpy() - np.asarray(expected)).max() <= 1


def test_a_random_crop_after_resize_is_any_window_and_is_not_scaled():
    data = saved(picture(), "JPEG")
    windows = torch.from_numpy(decoded(data, resize=16)).unfold(0, 14, 1).unfold(1, 14, 1).flatten(0, 1)
    crops = first_batch([{"image": data}] * 300, sl.Image(resize=16, size=14, crop="random"))["image"]
    assert len(windows) == 3 * 11 and torch.equal(crops.unique(dim=0), windows.unique(dim=0))


def test_scale_and_ratio_bound_the_crop():
    rows = [{"image": saved(picture(400, 400), "JPEG"), "boxes": [[199, 199, 201, 201]]}] * 200
    decoder = sl.Image(size=100, crop="random", scale=(0.4, 0.5), ratio=(1.2, 1.5), boxes="boxes")
    boxes = first_batch(rows, decoder)["boxes"][:, 0]
    width, height = (200 / (boxes[:, 2:] - boxes[:, :2])).T
    areas, ratios = width * height / 400**2, width / height
    assert 0.395 < areas.min() < 0.41 and 0.49 < areas.max() < 0.505
    assert 1.19 < ratios.min() < 1.22 and 1.48 < ratios.max() < 1.51


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_views_are_independent_repeat_and_can_be_normalized(format):
    rows, decoder = [{"image": saved(picture(), format)}] * 64, sl.Image(views=2, **RANDOM)
    views = first_batch(rows, decoder)["image"]
    assert views.shape == (64, 2, 3, 32, 32) and len(views.flatten(0, 1).unique(dim=0)) == 128
    assert torch.equal(views[:, 0], first_batch(rows, sl.Image(**RANDOM))["image"])
    mean = torch.tensor([0.4, 0.5, 0.6])
    normalized = first_batch(rows, decoder, collate={"image": sl.Stack(normalize=(mean, 0.25))})["image"]
    torch.testing.assert_close(normalized, (views / 255 - mean[:, None, None]) / 0.25)
    flips = first_batch(rows, sl.Image(flip=True, views=2))["image"]
    assert 20 < (flips[:, 0] == flips[:, 1]).flatten(1).all(1).sum() < 44


@pytest.mark.parametrize(("format", "orientation"), [("JPEG", 1), ("JPEG", 6), ("PNG", 3)])
@pytest.mark.parametrize("options", GEOMETRIES)
def test_a_box_stays_on_what_it_marks(options, format, orientation):
    (upright := PIL.Image.new("L", (150, 100))).paste(255, box := (20, 30, 70, 90))
    stored = upright.rotate({1: 0, 6: 90, 3: 180}[orientation], expand=True)
    rows = [{"image": saved(stored, format, exif=turned(orientation), quality=100), "boxes": [box, (-9, -9, -5, -5)]}]
    batch = first_batch(rows * 8, sl.Image(boxes="boxes", mode="L", **options))
    height, width = batch["image"].shape[-2:]
    assert batch["boxes"].dtype == torch.float32 and batch["boxes"].shape == (*batch["image"].shape[:-3], 2, 4)
    for image, (own, outside) in zip(batch["image"].flatten(0, -3), batch["boxes"].flatten(0, -3), strict=True):
        x, y = torch.arange(width), torch.arange(height)[:, None]
        covered = ((own[2] - x).clamp(0, 1) - (own[0] - x).clamp(0, 1)) * (
            (own[3] - y).clamp(0, 1) - (own[1] - y).clamp(0, 1)
        )
        assert (image / 255 - covered).abs().max() < 0.3
        assert 0 <= own[0] <= own[2] <= width and 0 <= own[1] <= own[3] <= height
        assert outside.tolist() in ([0, 0, 0, 0], [width, 0, width, 0])


@pytest.mark.parametrize("options", GEOMETRIES[1:])
@pytest.mark.parametrize("steps", [["image mask"], ["mask", "image"]])
def test_a_mask_follows_its_image_under_each_option(options, steps):
    pairs = [pair(), pair(6, drawn_upright=True)] if options.get("size") != (48, 56) else [pair()]
    for data in pairs + [pair(mask_size=(61, 41))] * (len(options) > 1):
        batch = in_steps(data, steps, options)
        assert batch["image"].shape == batch["mask"].shape
        assert ((batch["image"] > 127) == (batch["mask"] == 1)).float().mean((-1, -2)).min() > 0.9


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ({"views": 2}, {}),
        ({"scale": (0.5, 1)}, {}),
        ({}, {"ratio": (1, 1)}),
        ({"resize": 40}, {}),
        ({"resize": 40}, {"resize": 50}),
        ({"resize": 40}, {"resize": 40, "size": 16}),
        ({"resize": 40, "size": None, "crop": "center"}, {"crop": "center"}),
    ],
)
def test_options_that_would_part_a_mask_from_its_image_are_refused(image, mask):
    with pytest.raises(sl.FieldError, match="unlike its image"):
        list(pair().decode({"image": sl.Image(**RANDOM | image), "mask": sl.Image(mode="P", **RANDOM | mask)}))


BOX = [1001.25, 3, 1999.5, 17]
"""Neither float16 nor bfloat16 holds it."""
WIDE = saved(PIL.Image.new("L", (2000, 20)), "JPEG")


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("views", [None, 2])
@pytest.mark.parametrize("rule", [None, sl.Pad(lengths=True), sl.Cat(lengths=True), sl.List()])
def test_boxes_collate_exactly_even_if_samples_have_none(rule, views, dtype):
    values = [[], None, np.empty((0, 4)), [BOX] * 2, [], np.array([BOX]), torch.tensor([BOX]), [np.array(BOX)], [BOX]]
    data = sl.wrap([{"image": WIDE, "boxes": each, "weight": 0.5} for each in values + values[:3]])
    data = data.decode({"image": sl.Image(boxes="boxes", views=views)})
    batches = sl.Loader(data, batch_size=3, dtype=dtype, collate={"boxes": rule} if rule else None)
    axis = (views,) if views else ()
    for batch, counts in zip(batches, [[0, 0, 0], [2, 0, 1], [1, 1, 1], [0, 0, 0]], strict=True):
        boxes = batch["boxes"]
        assert batch["weight"].dtype == (dtype or torch.float64)
        if isinstance(rule, sl.List):
            assert [each.shape for each in boxes] == [(*axis, count, 4) for count in counts]
            boxes = torch.from_numpy(np.concatenate(boxes, -2))
        else:
            assert boxes.shape == ((sum(counts), *axis, 4) if isinstance(rule, sl.Cat) else (3, *axis, max(counts), 4))
            assert not rule or batch["boxes_lengths"].tolist() == counts
        assert boxes.dtype == torch.float32
        assert [each for each in boxes.reshape(-1, 4).tolist() if any(each)] == [BOX] * sum(counts) * (views or 1)


def test_boxes_stay_exact_through_files_processes_and_a_users_collation(tmp_path):
    with sl.Writer(tmp_path) as writer:
        for count in (1, 2):
            writer.write({"image": WIDE, "at": np.array([BOX] * count, np.float32)})

    def joined(samples):
        return torch.cat([torch.as_tensor(each["boxes"]) for each in samples])

    for processes, collate in [
        (1, {"boxes": sl.Cat()}),
        (0, sl.Collate({"boxes": sl.Cat()}, then=lambda batch, _: batch)),
        (0, {"boxes": joined}),
        (0, lambda samples: {"boxes": joined(samples)}),
    ]:
        data = sl.read(tmp_path).decode({"image": sl.Image(boxes="at")}, processes=processes).rename({"at": "boxes"})
        (batch,) = sl.Loader(data, batch_size=2, dtype=torch.bfloat16, collate=collate)
        assert batch["boxes"].tolist() == [BOX] * 3
    (batch,) = sl.Loader(data, batch_size=2, collate={"boxes": sl.Pad(dtype=torch.float16)})
    assert batch["boxes"].dtype == torch.float16


@pytest.mark.parametrize("stored", [False, True])
def test_boxes_in_a_member_leave_no_unmoved_copy_behind(stored, tmp_path):
    rows = [{"image": WIDE, "objects": {"bbox": [[0, 0, 2000, 20]], "label": [row]}} for row in range(2)]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet")
    data = (sl.read(path) if stored else sl.wrap(rows)).decode({"image": sl.Image(resize=10, boxes="objects.bbox")})
    assert [list(each["objects"]) for each in data] == [["label"]] * 2
    (batch,) = sl.Loader(data, batch_size=2)
    assert batch["objects.bbox"].tolist() == [[[0, 0, 1000, 10]]] * 2 and "bbox" not in str(batch["objects"])
    assert rows[0]["objects"]["bbox"] == [[0, 0, 2000, 20]]


@pytest.mark.parametrize(
    "boxes",
    [BOX, [BOX[:3]], [BOX, BOX[:3]], "box", [[]], [[5, 5, 2, 9]], [[0, 0, np.nan, 1]], [[0.1, 0.2, 0.5, 1]]],
)
def test_malformed_boxes_are_an_error_or_are_skipped(boxes):
    data = sl.wrap([{"image": WIDE, "boxes": each} for each in ([BOX], boxes)])
    with pytest.raises(sl.ShardError, match=r"field 'image' of item 1.*: its box.* in 'boxes'"):
        list(data.decode({"image": sl.Image(boxes="boxes")}))
    kept = data.decode({"image": sl.Image(boxes="boxes")}, on_error="skip")
    assert [batch["boxes"].tolist() for batch in sl.Loader(kept, batch_size=2)] == [[[BOX]]]


def test_an_image_that_resize_makes_too_small_or_too_large_is_an_error():
    for options, cause in [
        ({"size": (20, 10), "resize": 10}, "10 high and 1000 wide, too small"),
        ({"resize": 2000}, "after resize=.*max_pixels"),
    ]:
        with pytest.raises(sl.ShardError, match=cause):
            first_batch([{"image": WIDE}], sl.Image(**options))


@pytest.mark.parametrize(
    "options",
    [
        {"resize": 0},
        {"resize": 31},
        {"scale": 0.5},
        {"scale": (0.5, 0.2)},
        {"scale": (0.5, 2)},
        {"scale": (0.5, 1), "crop": "center"},
        {"ratio": (0, 1)},
        {"ratio": (1, 2), "resize": 40},
        {"views": 0},
        {"boxes": ["boxes"]},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        sl.Image(**RANDOM | options)
