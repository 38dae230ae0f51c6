"""`Stack(normalize=)` on the CPU, on the stand-in for CUDA, and on a real GPU."""

import numpy as np
import pytest
import torch

import streamload as sl
from streamload.transfer import routes
from tests.transfer.test_transfer import LateCuda, needs_gpu

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def images(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def loader(values, normalize=(MEAN, STD), **options):
    rows = [{"x": each} for each in values]
    return sl.Loader(rows, batch_size=4, collate={"x": sl.Stack(normalize=normalize)}, **options)


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 3, 5, 7), (3, 200, 200)])
def test_images_and_clips_are_normalized_by_channel(shape, dtype):
    values = images(10, *shape)
    expected = (values / 255 - np.reshape(MEAN, (3, 1, 1))) / np.reshape(STD, (3, 1, 1))
    found = torch.cat([batch["x"] for batch in loader(values, dtype=dtype)])
    torch.testing.assert_close(found, torch.from_numpy(expected).to(dtype or torch.float32))


def test_single_numbers_serve_any_channels_and_the_rules_dtype_wins():
    rule = sl.Stack(normalize=(0.5, torch.tensor(0.5)), dtype=torch.float16)
    rows = [{"x": np.full((channels, 2, 2), 255, np.uint8)} for channels in (1, 4)]
    batches = [batch["x"] for batch in sl.Loader(rows, batch_size=1, collate={"x": rule}, dtype=torch.bfloat16)]
    assert [(each.dtype, each.sum().item()) for each in batches] == [(torch.float16, 4), (torch.float16, 16)]


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
def test_bytes_cross_the_bus_and_late_kernels_give_the_cpus_values(monkeypatch, dtype):
    monkeypatch.setattr(routes, "Cuda", LateCuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    values = images(30, 3, 16, 16)
    for batch in loader(values, device="cuda:0", dtype=dtype):
        LateCuda.latest.launch(batch["x"])
    found, expected = LateCuda.latest.synchronize(), [batch["x"] for batch in loader(values, dtype=dtype)]
    assert torch.equal(torch.cat(found), torch.cat(expected)) and found[0].dtype == expected[0].dtype
    assert values.nbytes <= sum(host.nbytes for host in LateCuda.latest.hosts) < 1.02 * values.nbytes


@needs_gpu
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
def test_a_busy_gpu_gives_the_cpus_values(dtype):
    values, work, found = images(64, 3, 224, 224), torch.ones(4096, 4096, device="cuda"), []
    for batch in loader(values, device="cuda", dtype=dtype):
        work @ work
        found.append(batch["x"].clone())
    assert torch.equal(torch.cat(found).cpu(), torch.cat([batch["x"] for batch in loader(values, dtype=dtype)]))


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        (np.zeros((4, 3, 2, 2), np.float32), "item 0.* float32, but normalize takes uint8"),
        (images(4, 8, 8, 3), r"\(8, 8, 3\), but normalize needs \[3, height, width\]"),
        (images(4, 3, 8), r"\(3, 8\), but normalize needs"),
        (images(4, 3, 1, 8, 8), r"\(3, 1, 8, 8\), but normalize needs"),
        ([images(3, 2, 2), images(1, 2, 2)], r"item 1.*\(1, 2, 2\), but normalize needs"),
    ],
)
def test_other_values_are_an_error_that_names_the_row(values, problem):
    with pytest.raises(sl.FieldError, match=problem):
        list(loader(values))


@pytest.mark.parametrize("normalize", [True, MEAN, (MEAN, STD[:2]), (MEAN, 0), ((123, 116, 103), 58), ((), ())])
def test_a_bad_mean_or_std_is_refused_at_once(normalize):
    with pytest.raises(ValueError, match="normalize"):
        sl.Stack(normalize=normalize)
