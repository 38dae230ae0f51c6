import re
import subprocess
import sys
import warnings
from collections import namedtuple

import numpy as np
import pyarrow as pa
import pytest
import torch

import streamload as sl
from tests.formats.shards import jsonl, parquet, saved, tar
from tests.looking.pages import Parsed, encoded, photo, shown, tone
from tests.media.test_video import make, plain
from tests.storage.server import Server

PHOTOS = np.stack([photo(seed=seed) for seed in range(5)])
IMAGES = torch.from_numpy(PHOTOS).permute(0, 3, 1, 2)
LABELS = torch.arange(100, 105)


def first(data, **options):
    with sl.Loader(data, **options) as loader:
        return next(iter(loader))


@pytest.mark.parametrize(
    "batch",
    [
        IMAGES,
        PHOTOS,
        {"image": IMAGES, "label": LABELS},
        (IMAGES, LABELS),
        [IMAGES, LABELS],
        ({"inner": {"image": IMAGES}}, {"label": LABELS}),
        namedtuple("Batch", "image label")(IMAGES, LABELS),
        (tuple(IMAGES), tuple({"label": each} for each in LABELS)),
        {"image": list(IMAGES)},
        list(IMAGES),
        [{"image": each} for each in IMAGES],
        [(each, 1) for each in IMAGES],
        torch.utils.data.TensorDataset(IMAGES, LABELS),
        {"png": list(map(encoded, PHOTOS))},
    ],
    ids=lambda batch: type(batch).__name__,
)
def test_any_form_of_batch_shows_its_pixels(batch):
    np.testing.assert_array_equal(shown(batch).pictures, PHOTOS)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_normalized_pictures_get_their_colors_back(dtype):
    rule = sl.Stack(normalize=([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    photos = np.concatenate([PHOTOS, PHOTOS[:1] // 4])
    rows = [{"image": each.transpose(2, 0, 1)} for each in photos]
    batch = first(rows, batch_size=6, collate={"image": rule}, dtype=dtype)
    assert np.abs(np.array(shown(batch).pictures, int) - photos).max() <= 1
    red = torch.tensor([2.2, -2.0, -1.8]).reshape(1, 3, 1, 1).expand(1, 3, 8, 8).to(dtype).requires_grad_()
    assert (abs(shown(red).pictures[0] - [255, 0, 0]) < 16).all()


def test_nan_and_infinities_are_marked_and_change_nothing_else():
    images = IMAGES / 255
    images[0, 0, 0, :2] = torch.tensor([torch.nan, torch.inf])
    page = shown({"image": images, "wave": torch.full((5, 900), torch.nan), "mel": torch.full((5, 90, 9), -torch.inf)})
    assert page.pictures[0][0, :2].tolist() == [[255, 0, 255]] * 2 and "2 NaN or infinite" in page.text
    np.testing.assert_array_equal(page.pictures[0][1:], PHOTOS[0, 1:])


def test_views_lie_side_by_side_with_their_own_boxes():
    boxes = torch.tensor([[[[0, 0, 14, 14], [0, 0, 0, 0]], [[14, 14, 28, 28], [0, 0, 0, 0]]]]).float()
    page = shown({"image": torch.zeros(1, 2, 3, 28, 28, dtype=torch.uint8), "boxes": boxes, "labels": [["cat", "-"]]})
    drawn = [np.argwhere(each.any(axis=2)) for each in page.pictures]
    assert [[*each.min(axis=0), *each.max(axis=0)] for each in drawn] == [[0, 0, 139, 139], [140, 140, 279, 279]]
    assert "cat: 0 0 14 14" in page.text and not page.clips


@pytest.mark.parametrize("rule", [sl.Cat(lengths=True), sl.Pad(lengths=True)])
@pytest.mark.parametrize("counts", [(1, 2, 3, 1), (2, 0, 1, 1), (3, 0, 0, 0), (2, 0, 1), (2,)])
def test_each_picture_gets_its_own_boxes_whatever_their_number(rule, counts):
    boxes = [[[row + 1, box + 1, 30, 20] for box in range(count)] for row, count in enumerate(counts)]
    data = sl.wrap([{"image": encoded(PHOTOS[0]), "boxes": each} for each in boxes])
    page = shown(first(data.decode({"image": sl.Image(boxes="boxes")}), batch_size=4, collate={"boxes": rule}))
    assert re.findall(r"(\d) (\d) 30 20", page.text) == [(str(x), str(y)) for own in boxes for x, y, _, _ in own]
    assert isinstance(rule, sl.Pad) or "padding" not in page.text


def test_boxes_go_on_the_picture_that_their_decoder_names():
    dark = encoded(np.zeros((40, 60, 3), np.uint8))
    data = sl.wrap([{"a": dark, "b": dark, "a2": [[1, 2, 30, 20]]}])
    page = shown(data.decode({"a": sl.Image(), "b": sl.Image(boxes="a2")}).rename({"b": "c"}))
    assert [each.any() for each in page.pictures] == [False, True]


@pytest.mark.parametrize("form", ["numbers", "planes", "encoded"])
def test_a_mask_tints_its_picture(form):
    mask = np.zeros((40, 60), np.uint8)
    mask[:10], mask[30:] = 1, 2
    value = {"numbers": mask.astype(np.int64), "planes": np.stack([mask == 1, mask == 2]), "encoded": encoded(mask)}
    picture, tinted = shown(sl.wrap([{"png": encoded(PHOTOS[0]), "mask": value[form]}])).pictures
    np.testing.assert_array_equal((picture != tinted).any(axis=2), mask > 0)


def test_a_clip_moves_whether_it_is_decoded_or_not():
    data, frames = sl.wrap([{"film": make(count=12)}]), plain(make(count=12)).transpose(0, 2, 3, 1)
    for each in (data, decoded := data.decode({"film": sl.Video()}), first(decoded, batch_size=1)):
        assert np.abs(shown(each).clips[0].astype(int) - frames).mean() < 2


def test_sound_plays_at_the_rate_that_the_data_set_tells(tmp_path):
    rows = [{"wav": tone(8000)}, {"wav": b"bad"}, {"wav": tone(22_050)}]
    data = sl.read(saved(tmp_path, "a.parquet", parquet(pa.Table.from_pylist(rows))))
    own, resampled = (data.decode({"wav": sl.Audio(rate=rate)}, on_error="skip") for rate in (None, 16_000))
    assert "cannot be decoded" in shown(data).text
    for each, rates in [
        (data, [8000, 22_050]),
        (own.rename({"wav": "speech"}).select("speech"), [8000, 22_050]),
        (resampled.map(lambda row: {"wav": row["wav"] * 0.9}).take(2), [16_000] * 2),
    ]:
        with warnings.catch_warnings(action="ignore"):  # Two rates draw one.
            assert [rate for _, rate in shown(each).sounds] == rates
    np.testing.assert_allclose(shown(data).sounds[0][0], 0.5 * np.sin(np.arange(4000) / 9), atol=1e-3)


def test_each_source_of_a_mix_or_a_zip_tells_its_own_rate(tmp_path):
    sounds = sl.read(saved(tmp_path, "a.parquet", parquet(pa.table({"wav": [tone(9000)] * 20}))))
    mixed = sl.mix([sounds, sounds.decode({"wav": sl.Audio(rate=16_000)})], weights=[1, 1])
    assert {rate for _, rate in shown(mixed).sounds} == {9000, 16_000}
    zipped = sl.zip(sl.read(saved(tmp_path, "b.parquet", parquet(pa.table({"n": range(20)})))), sounds)
    assert [rate for _, rate in shown(zipped.decode({"wav": sl.Audio()})).sounds] == [9000] * 16


def test_a_batch_has_waveforms_and_plays_only_with_a_field_for_the_rate():
    batch = {"audio": torch.randn(2, 4000)}
    assert (len(shown(batch).pictures), shown(batch).sounds) == (2, [])
    assert [rate for _, rate in shown(batch | {"sampling_rate": torch.tensor([8000, 9000])}).sounds] == [8000, 9000]


def test_a_spectrogram_has_time_across_and_low_bands_below():
    mel = torch.zeros(1, 200, 40)
    mel[0, :100, 0] = 1
    for each in (mel, mel.transpose(1, 2)):
        (picture,) = shown({"mel": each + 1}).pictures
        assert np.argwhere(picture.sum(axis=2) > 600).tolist() == [[39, step] for step in range(100)]


def test_time_is_the_axis_that_varies_however_short_it_is():
    assert [each.shape[:2] for each in shown([{"mel": np.ones((n, 80))} for n in (30, 90)]).pictures] == [
        (80, 30),
        (80, 90),
    ]


def test_one_sample_is_not_taken_for_a_batch_of_its_channels():
    np.testing.assert_array_equal(shown((IMAGES[0], 7)).pictures, PHOTOS[:1])


@pytest.mark.parametrize(
    "collate",
    [
        None,
        {"tokens": sl.Pad(mask="valid")},
        {"tokens": sl.Pad(lengths=True, side="left", value=9)},
        {"tokens": sl.Pad(lengths="lengths", mask="attention_mask")},
        sl.Collate({"tokens": sl.Pad(lengths=True, mask="mask")}, batch_first=False),
    ],
)
def test_the_map_tells_how_full_a_padded_batch_is(collate):
    page = shown(first([{"tokens": np.arange(1, 1 + n)} for n in (8, 3, 1)], batch_size=3, collate=collate))
    assert "A batch of 3" in page.text and page.text.count("% full") == 1 and "50.0% full" in page.text
    assert (page.pictures[0][::16, :, 0] < 200).sum(axis=1).tolist() == [8, 3, 1]
    assert ("tokens [3]1 2 3" in page.text) == bool(collate)


@pytest.mark.parametrize("options", [{}, {"segment_ids": True, "keep": "id"}, {"max_segments": 9}])
def test_the_map_tells_packed_samples_apart(options):
    rows = [{"id": n, "tokens": [n] * n} for n in (5, 3, 6)]
    batch = first(rows, sampler=sl.PackSampler("tokens", length=8, batch_size=2, **options))
    page = shown(batch)
    assert "87.5% full" in page.text
    borders = np.diff(page.pictures[0][::16], axis=1).any(axis=2)
    np.testing.assert_array_equal(borders, batch["position_ids"][:, 1:] == 0)


def test_samples_that_lie_end_to_end_are_taken_apart():
    rows = [{"x": np.arange(n), "id": n} for n in (3, 2)]
    assert re.search("0 1 2.*0 1", shown(first(rows, batch_size=2, collate={"x": sl.Cat(lengths=True)})).text)


def test_labels_have_their_classes_unless_a_map_has_changed_them(tmp_path):
    for name in ("cat", "dog"):
        saved(tmp_path, f"pets/{name}/a.png", encoded(PHOTOS[0]))
    pets = sl.files(tmp_path / "pets", label="parent").decode({"path": sl.Image()})
    assert re.findall(r"y (\w+?)(\d)", shown(pets.rename({"label": "y"})).text) == [("cat", "0"), ("dog", "1")]
    assert "cat" not in shown(pets.map(lambda row: row | {"label": 1 - row["label"]})).text
    note = {"huggingface": '{"info": {"features": {"y": {"_type": "ClassLabel", "names": ["no", "yes"]}}}}'}
    assert "y yes1" in shown(saved(tmp_path, "a.parquet", parquet(pa.table({"y": [1]}, metadata=note)))).text


def test_paths_are_followed_beside_their_shard_but_not_to_other_hosts(tmp_path):
    saved(tmp_path, "images/a.png", encoded(PHOTOS[0]))
    with Server(tmp_path) as server:
        rows = [{"path": "images/a.png", "url": f"{server.url}/images/a.png", "lost": "b.png"}]
        assert len(shown(sl.read(saved(tmp_path, "a.jsonl", jsonl(rows)))).pictures) == 1
        assert not server.requests
        assert len(shown(sl.read(f"{server.url}/a.jsonl")).pictures) == 2
        assert len(shown(sl.files(f"{server.url}/images/a.png")).pictures) == 1


def test_text_and_names_stay_text(tmp_path):
    text = "</p><script>alert(1)</script><img src=x> &amp; \"' $x$ ü"
    name = "<marquee onstart='x'>"
    members = [(f"{name}.{name}", b"x"), (f"{name}.txt", text.encode()), (f"{name}.{name}.jpg", b"<iframe>")]
    for data in (sl.read(saved(tmp_path, "a.tar", tar(members))), {name: [text, "\ud800\u202e"], "x": [[text], {}]}):
        assert sl.show(data, tmp_path / "page.html") is None
        page = Parsed((tmp_path / "page.html").read_text("utf-8"))
        assert text in page.text and name in page.text and not page.tags & {"script", "img", "marquee", "iframe"}


def test_a_notebook_gets_only_scoped_styles():
    page = shown({"text": ["a"]})
    rules = re.search("<style>(.*)</style>", page.html, re.DOTALL)[1].strip().split("}")[:-1]
    assert all(rule.strip().startswith(".streamload") for rule in rules) and not page.tags & {"html", "body", "meta"}


def test_the_page_of_a_huge_batch_is_small():
    noise = torch.from_numpy(photo(600, 600)).permute(2, 0, 1)
    page = shown({"views": noise.expand(4096, 2, -1, -1, -1), "text": ["word " * 100_000] * 4096})
    assert len(page.html) < 5e6 and "A batch of 4,096, of which the first" in page.text


@pytest.mark.parametrize("batch", [{}, [], (), {"x": torch.zeros(0, 3)}, torch.tensor(1.0), {"x": [None], "n": 3}])
def test_a_batch_with_next_to_nothing_is_a_page(batch):
    assert "h3" in shown(batch).tags


def test_looking_moves_neither_a_generator_nor_a_loader():
    data = sl.wrap({"wav": tone()} for _ in range(40)).decode({"wav": sl.Audio()})
    assert len(shown(data).sounds) == 16
    with pytest.raises(TypeError, match=r"would move its place; give it next\(iter\(loader\)\)"):
        sl.show(loader := sl.Loader(data, batch_size=8))
    assert len(list(loader)) == 5


def test_arrays_and_text_need_no_media_library(tmp_path):
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['PIL', 'av', 'soundfile', 'simplejpeg', 'soxr']))\n"
        "import numpy, streamload as sl; assert 'streamload.looking.page' not in sys.modules\n"
        "print(sl.show({'text': ['hi'], 'x': numpy.ones((1, 3, 8, 8)), 'jpg': [b'x']})._repr_html_())"
    )
    page = Parsed(subprocess.check_output([sys.executable, "-c", code], text=True))
    assert len(page.pictures) == 1 and "streamload[media]" in page.text
