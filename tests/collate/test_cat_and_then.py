import numpy as np
import pytest
import torch

import streamload as sl
from tests.support import batches

ONES = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("values", "joined", "lengths"),
    [
        ([ONES, 2 * ONES[:1]], [[1] * 3] * 2 + [[2] * 3], [2, 1]),
        ([[ONES, ONES], [], None, [torch.zeros(1, 3)]], [[1] * 3] * 4 + [[0] * 3], [4, 0, 0, 1]),
        ([np.empty((0, 3)), ONES, np.array([])], [[1] * 3] * 2, [0, 2, 0]),
        ([[[1, 4, 4], [1, 2, 2]], [], [[1, 6, 2]]], [[1, 4, 4], [1, 2, 2], [1, 6, 2]], [2, 0, 1]),
        ([[[1], [2, 3]], [4]], [1, 2, 3, 4], [3, 1]),
        ([7, None, 8], [7, 8], [1, 0, 1]),
    ],
)
def test_cat_joins_arrays_and_lists_of_them(values, joined, lengths):
    (batch,) = sl.Loader([{"x": each} for each in values], batch_size=9, collate={"x": sl.Cat(lengths=True)})
    assert batch["x"].tolist() == joined and batch["x_lengths"].tolist() == lengths


@pytest.mark.parametrize("late", [False, True])
def test_a_batch_without_any_array_has_the_type_of_the_others(late):
    rows = [{"x": [ONES] * (i in (5, 6))} for i in range(12)]
    got = sl.Loader(
        sl.wrap(rows).map(dict, late=True) if late else rows, batch_size=4, collate={"x": sl.Cat()}, dtype=torch.float16
    )
    assert [(batch["x"].dtype, *batch["x"].shape) for batch in got] == [(torch.float16, n, 3) for n in (0, 4, 0)]


@pytest.mark.parametrize(
    ("value", "message"), [([ONES, ONES.T], r"item 1 .* shape is \(3, 2\)"), ([1e9 * ONES], "item 1 .*float16")]
)
def test_cat_names_the_row_that_does_not_fit(value, message):
    with pytest.raises(sl.FieldError, match=message):
        list(sl.Loader([{"x": [ONES, ONES]}, {"x": value}], batch_size=2, collate={"x": sl.Cat(dtype=torch.float16)}))


def noisy(seed=0, **options):
    collate = sl.Collate(then=lambda batch, rng: {"x": batch, "noise": rng.random()})
    return sl.Loader(range(40), batch_size=2, collate=collate, seed=seed, **options)


def test_then_gets_other_numbers_for_each_seed_epoch_step_and_rank_and_resumes():
    loader = noisy()
    first, second = batches(loader), batches(loader)
    others = batches(noisy(seed=1)) + batches(noisy(ranks=sl.Ranks(1, 2)))
    assert len({batch["noise"] for batch in first + second + others}) == 70
    batches(broken := noisy(workers=5, prefetch=1), 7)
    loader.load_state_dict(broken.state_dict())
    assert batches(loader) == first[7:]


def test_then_runs_before_the_device_and_the_rules_still_hold():
    def then(batch, rng):
        inputs, targets = batch
        assert inputs["x"].device.type == "cpu"
        return {**inputs, "new": torch.zeros(2), "y": targets["y"] * 2}

    rules = {"x": sl.Pad(lengths=True), "y": sl.Stack(dtype=torch.float32)}
    rows, collate = [{"x": ONES, "y": 0.5}] * 2, sl.Collate(rules, targets="y", then=then)
    (batch,) = sl.Loader(rows, batch_size=2, collate=collate, device="meta", dtype=torch.float16)
    assert {name: (each.device.type, each.dtype) for name, each in batch.items()} == {
        "x": ("meta", torch.float16),
        "x_lengths": ("cpu", torch.int64),
        "new": ("meta", torch.float16),
        "y": ("meta", torch.float32),
    }


def test_then_must_return_the_batch():
    with pytest.raises(TypeError, match=r"returned None(?s:.*)then=, on the batch that begins with item 0"):
        list(sl.Loader(range(4), batch_size=2, collate=sl.Collate(then=lambda batch, rng: None)))
