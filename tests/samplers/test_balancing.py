"""`BalancedSampler` reaches its weights, or says that it does not."""

import warnings

import numpy as np
import pytest
import torch

import streamload as sl
from tests.support import batches, ids, through_json, write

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


def test_an_iterables_pools_that_miss_a_group_are_warned_of_with_the_shares():
    with pytest.warns(UserWarning, match=r"1 gets \d\.\d% where 50.0% was asked") as caught:
        drawn(Stream(), "label", pool=20_000)
    assert len(caught) == 1


def labelled(labels):
    return [{"id": i, "label": label} for i, label in enumerate(labels.tolist())]


def draws_of_each_row(data, rows, world=1, by="label", pool=40_000, shuffle=False, **options):
    sampler = sl.BalancedSampler(by, 50, **options)
    ranks = [sl.Ranks(rank, world, uneven="exact") for rank in range(world)]
    return [
        np.bincount(ids(sl.Loader(data, sampler=sampler, ranks=each, pool=pool, shuffle=shuffle)), minlength=rows)
        for each in ranks
    ]


@pytest.mark.parametrize(("world", "shuffle", "samples"), [(1, False, None), (3, True, None), (3, False, 9001)])
@pytest.mark.parametrize("rare", [slice(None, None, 101), slice(-100, None)], ids=["scattered", "last"])
@pytest.mark.parametrize("kind", ["parquet", "jsonl.zst", "list"])
@pytest.mark.sampled(2)
def test_a_rare_group_gets_its_half_in_data_of_many_pools(tmp_path, kind, rare, world, shuffle, samples):
    labels = np.zeros(10_100, int)
    labels[rare] = 1
    data = labelled(labels) if kind == "list" else sl.read(write(tmp_path, labelled(labels), kind, 10, 50))
    by = (lambda row: row["label"]) if shuffle else "label"
    ranks = draws_of_each_row(data, len(labels), world, by, shuffle=shuffle, samples=samples)
    counts = sum(ranks)
    assert counts.sum() == (samples or len(labels))
    assert all(0.46 < own[rare].sum() / own.sum() < 0.54 for own in ranks)
    assert 15 < counts[rare].min() <= counts[rare].max() < 100
    assert (counts[labels == 0] > 0).mean() > 0.33


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("weights", [[1, 1, 1, 1], [1, 0, 5, 2]])
def test_sorted_groups_that_are_each_larger_than_a_pool_reach_their_weights(tmp_path, weights, world):
    labels = np.repeat(np.arange(4), [12_000, 5000, 2000, 1000])
    data = sl.read(write(tmp_path, labelled(labels), "parquet", 10, 50))
    counts = sum(draws_of_each_row(data, len(labels), world, weights=weights))
    assert np.bincount(labels, counts) / len(labels) == pytest.approx(np.divide(weights, sum(weights)), abs=0.02)
    assert (counts[labels == 3] > 0).mean() > 0.9


@pytest.mark.parametrize("samples", [None, 19_500])
def test_a_thousand_sorted_groups_are_drawn_from_all_their_rows(tmp_path, samples):
    labels = np.repeat(np.arange(1000), np.linspace(35, 5, 1000).astype(int))
    data = sl.read(write(tmp_path, labelled(labels), "parquet", 10, 50))
    (counts,) = draws_of_each_row(data, len(labels), samples=samples)
    assert np.bincount(labels // 100, counts) / counts.sum() == pytest.approx(0.1, abs=0.015)
    assert (counts > 0).mean() > 0.5 and (np.bincount(labels, counts) > 0).mean() > (0.9 if samples else 0.999)


@pytest.mark.parametrize("samples", [None, 3000])
@pytest.mark.parametrize("pool", [4000, 40_000])
@pytest.mark.parametrize("kind", ["parquet", "dataset"])
@pytest.mark.sampled(2)
def test_draws_from_many_pools_are_counted_and_resume(kinds, kind, pool, samples):
    def make(rank=0, world=1):
        sampler, ranks = sl.BalancedSampler("label", 20, samples=samples), sl.Ranks(rank, world, uneven="exact")
        return sl.Loader(kinds[kind], sampler=sampler, shuffle=True, pool=pool, ranks=ranks)

    expected, loader = batches(make()), make()
    given, state = batches(loader, 70), through_json(loader.state_dict())
    (restored := make()).load_state_dict(state)
    assert given + batches(restored) == expected and len(make()) == len(expected)
    later = []
    for rank in range(2):
        (resized := make(rank, 2)).load_state_dict(state)
        later += ids(resized)
    assert len(later) == (samples or 6000) - 1400 and 0.44 < LABELS[later].mean() < 0.56


def test_a_batch_of_large_sorted_items_has_many_groups():
    rows = [{"label": label, "x": np.zeros(500)} for label in np.repeat(range(20), np.arange(20) * 5 + 30).tolist()]
    loader = sl.Loader(rows, sampler=sl.BalancedSampler("label", 32, samples=640), pool=130_000)
    assert min(len(batch["label"].unique()) for batch in loader) > 8


def test_data_that_fits_one_pool_is_read_once():
    seen = []
    drawn(sl.wrap(ROWS).filter(lambda row: not seen.append(row["id"])), "label")
    assert len(seen) == len(ROWS)


def test_the_sources_of_a_mix_are_balanced():
    data = sl.mix([ROWS[:60], ROWS[60:]], weights=[1, 20], stop="all")
    assert 0.45 < drawn(data, "label", pool=100_000)[0].float().mean() < 0.55


def noisy(sample, rng):
    return {**sample, "noise": int(rng.integers(1 << 60)), "group": sample["label"]}


@pytest.mark.parametrize(("world", "pool"), [(1, None), (2, None), (2, 100_000)])
@pytest.mark.parametrize(("by", "late"), [("group", False), ("label", True), (LABELS, False), (LABELS, True)])
def test_a_row_that_is_drawn_again_gets_new_augmentation(by, late, world, pool):
    data = sl.wrap(ROWS).map(noisy, random=True, late=late)
    noise = torch.cat(drawn(data, by, world, "noise", samples=400, pool=pool))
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
