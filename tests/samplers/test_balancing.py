"""`BalancedSampler` reaches its weights, or says that it does not."""

import warnings

import numpy as np
import pytest
import torch

import streamload as sl
from tests.support import batches, through_json, write

LABELS = (np.arange(6000) < 60).astype(int)
ROWS = [{"id": i, "label": label} for i, label in enumerate(LABELS.tolist())]


class Items(torch.utils.data.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index]


class Stream:
    def __iter__(self):
        return iter(ROWS)


@pytest.fixture(autouse=True)
def no_other_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("balancing")
    stored = {format: sl.read(write(folder / format, ROWS, format, 40, 50)) for format in ("parquet", "jsonl.zst")}
    return {**stored, "list": ROWS, "dataset": Items(), "mapped": stored["parquet"].map(dict), "iterable": Stream()}


def drawn(data, by, world=1, field="label", **options):
    samples = options.pop("samples", None)
    loaders = (
        sl.Loader(
            data,
            sampler=sl.BalancedSampler(by, 4, samples=samples),
            ranks=sl.Ranks(rank, world, uneven="exact"),
            **options,
        )
        for rank in range(world)
    )
    return [torch.cat([batch[field] for batch in loader]) for loader in loaders]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", ["parquet", "jsonl.zst", "list", "dataset", "mapped", "iterable"])
def test_data_that_fits_the_pool_is_balanced_whole(kinds, kind, shuffle):
    for world in (1,) if kind == "iterable" else (1, 3):
        ranks = drawn(kinds[kind], "label", world, shuffle=shuffle)
        assert sum(map(len, ranks)) == 6000
        assert all(0.45 < labels.float().mean() < 0.55 for labels in ranks)


@pytest.mark.parametrize("samples", [None, 4001])
@pytest.mark.parametrize("world", [1, 3])
def test_ids_are_balanced_whole_with_any_pool(world, samples):
    ranks = drawn(Items(), LABELS, world, pool=2000, samples=samples)
    assert sum(map(len, ranks)) == (samples or 6000)
    assert all(0.45 < labels.float().mean() < 0.55 for labels in ranks)


def test_draws_by_ids_resume_and_count_their_repeats():
    def make():
        return sl.Loader(Items(), sampler=sl.BalancedSampler(LABELS, 8, samples=800), pool=2000)

    expected, loader = batches(whole := make()), make()
    given = batches(loader, 30)
    (restored := make()).load_state_dict(through_json(loader.state_dict()))
    assert given + batches(restored) == expected and len(whole) == 100
    assert whole.stats().repeated == 800 - len({i for batch in expected for i in batch["id"][2]})


def test_pools_that_miss_a_group_are_warned_of_with_the_shares(kinds):
    with pytest.warns(UserWarning, match=r"1 gets \d\.\d% where 50.0% was asked") as caught:
        drawn(kinds["parquet"], "label", pool=20_000)
    assert len(caught) == 1


def noisy(sample, rng):
    return {**sample, "noise": int(rng.integers(1 << 60)), "group": sample["label"]}


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(("by", "late"), [("group", False), ("label", True), (LABELS, False), (LABELS, True)])
def test_a_row_that_is_drawn_again_gets_new_augmentation(by, late, world):
    data = sl.wrap(ROWS).map(noisy, random=True, late=late)
    noise = torch.cat(drawn(data, by, world, "noise", samples=400))
    assert len(noise.unique()) == len(noise) == 400


@pytest.mark.parametrize("order", [[3, 3, 5, 3], iter([3, 3, 5, 3])])
def test_so_does_one_that_an_order_repeats(order):
    (batch,) = sl.Loader(sl.wrap(ROWS, order=order).map(noisy, random=True), batch_size=4)
    assert len(batch["noise"].unique()) == 4


def test_a_users_sampler_makes_no_more_draws_than_it_asked_for():
    class Draws(sl.Sampler):
        batch_size, samples = 8, 400

        async def plans(self, pool):
            for rows in pool.rng.integers(len(pool), size=pool.draws).reshape(-1, 8):
                yield sl.Plan(rows)

    assert sum(len(batch["id"]) for batch in sl.Loader(ROWS, sampler=Draws(), pool=20_000)) == 400


def test_weights_with_an_index_go_by_it_as_a_pandas_series_does():
    class Series:
        def items(self):
            return [(1, 3), (0, 1)]

    (batch,) = sl.Loader(ROWS, sampler=sl.BalancedSampler("label", 6000, weights=Series()))
    assert 0.72 < batch["label"].float().mean() < 0.78
