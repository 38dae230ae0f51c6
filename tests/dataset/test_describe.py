import io
import math
import tracemalloc

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
import torch

import streamload as sl
from tests.formats.shards import jsonl, parquet, saved
from tests.support import samples, write


def check(found, values, axis=None):
    values = np.asarray(values, np.float64)
    lines = values.reshape(-1) if axis is None else np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])
    assert list(found) == ["count", "mean", "std", "min", "max"] and found["count"] == len(lines)
    for name in list(found)[1:]:
        np.testing.assert_allclose(found[name], getattr(lines, name)(axis=0), rtol=1e-9, atol=1e-12, strict=False)
        assert np.shape(found[name]) == lines.shape[1:]


@pytest.mark.parametrize("format", ["parquet", "jsonl", "tar"])
def test_numbers_and_sequences_are_described_over_all_values(tmp_path, format):
    rows, suffix = samples(90), ".npy" * (format == "tar")
    found = sl.read(write(tmp_path, rows, format)).describe(f"id{suffix}", f"tokens{suffix}")
    check(found[f"id{suffix}"], range(90))
    check(found[f"tokens{suffix}"], [token for row in rows for token in row["tokens"]])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.bool])
@pytest.mark.parametrize("axis", [0, 1, -1, -3, None])
def test_arrays_are_described_for_each_index_of_the_axis(dtype, axis):
    values = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (70, 3, 5, 4))).to(dtype)
    found = sl.wrap([{"x": each} for each in values]).describe("x", axis=axis)["x"]
    check(found, values.double(), axis if axis is None or axis < 0 else axis + 1)


def test_features_of_any_length_are_described_after_maps_and_windows(tmp_path):
    rng = np.random.default_rng(0)
    mels = [rng.normal(size=(length, 6)) for length in [*rng.integers(0, 40, 50), 90_000]]
    data = sl.wrap([{"mel": each} for each in mels]).save(tmp_path / "mel")
    check(data.describe("mel")["mel"], np.concatenate(mels), -1)
    check(data.map(lambda row: {"mel": row["mel"].T}).describe(axis=0)["mel"], np.concatenate(mels), -1)
    windows = data.take(50).windows(4, along="mel")
    check(windows.describe("mel", axis=0)["mel"], [row["mel"] for row in windows], 1)


def test_decoded_images_of_any_size_give_the_statistics_of_their_channels():
    images = [np.random.default_rng(side).integers(0, 256, (side, 2 * side, 3), np.uint8) for side in range(4, 44)]
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        PIL.Image.fromarray(image).save(file, "PNG")
    data = sl.wrap([{"png": file.getvalue()} for file in files])
    decoded = data.decode({"png": sl.Image()})
    check(decoded.describe("png", axis=0)["png"], np.concatenate([each.reshape(-1, 3) for each in images]), -1)
    with pytest.raises(sl.FieldError, match=r"axis=-1 of the field 'png' varies.*size 8 and of size 10.*axis=0"):
        decoded.describe("png")
    with pytest.raises(sl.FieldError, match="3 axes, so there is no axis=3"):
        decoded.describe("png", axis=3)
    with pytest.raises(sl.FieldError, match=r"'png' has b.*decode or map it first"):
        data.describe("png")


def test_a_large_offset_costs_no_precision(tmp_path):
    values = 1e9 + np.random.default_rng(0).normal(size=20_000) / 100
    table = pa.table({"x": values, "stamp": 2**62 + np.arange(20_000)})
    found = sl.read(saved(tmp_path, "a.parquet", parquet(table, 1000))).describe()
    assert found["x"]["std"] == pytest.approx(values.std(), rel=1e-5)
    assert (found["stamp"]["min"], found["stamp"]["max"]) == (2**62, 2**62 + 19_999)


def test_nulls_and_nan_are_left_out_and_infinities_show(tmp_path):
    saved(tmp_path, "0.jsonl", jsonl([{"text": "a", "none": None}]))
    saved(tmp_path, "1.jsonl", jsonl([{"x": 1, "meta": {"y": [2, None]}}, {"x": None}, {"x": 3, "meta": {"y": [4]}}]))
    data = sl.read(tmp_path)
    check(data.describe("x")["x"], [1, 3])
    check(data.describe("meta.y")["meta.y"], [2, 4])
    assert list(everything := data.describe()) == ["none", "x"]
    assert everything["none"]["count"] == 0 and math.isnan(everything["none"]["max"])
    found = sl.wrap([np.array([[1, np.nan, -np.inf], [3, 5, 0]])] * 40).describe()[0]
    assert [found[name].tolist() for name in ("count", "mean")] == [[80, 40, 80], [2, 5, -np.inf]]


def test_describe_reads_once_in_flat_memory():
    tracemalloc.start()
    try:
        found = sl.wrap({"x": np.full((2**13, 4), row, np.float32)} for row in range(1000)).describe("x")["x"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found["count"] == 1000 * 2**13 and found["mean"].tolist() == pytest.approx([499.5] * 4)
    assert peak < 40e6


def test_what_cannot_be_described_is_refused():
    data = sl.wrap([{"text": "hello", "n": 1}])
    with pytest.raises(sl.FieldError, match="the field 'text' has 'hello'"):
        data.describe("text")
    with pytest.raises(sl.FieldError, match=r"no field 'm'.*'text', 'n'"):
        data.describe("m")
    with pytest.raises(TypeError, match="cannot be described"):
        sl.mix([data, data], weights=[1, 1], stop="never").describe("n")
