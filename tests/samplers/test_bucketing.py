"""Bucketed batches change from epoch to epoch, and their budget measures what it should."""

import numpy as np
import pytest

import streamload as sl

DURATIONS = np.random.default_rng(0).permutation(np.linspace(1, 20, 20_000))


def rows_of(durations):
    return [{"id": i, "seconds": seconds} for i, seconds in enumerate(durations.tolist())]


def epochs(sampler, durations=DURATIONS, shuffle=True):
    loader = sl.Loader(rows_of(durations), sampler=sampler, shuffle=shuffle)
    return [[batch["id"].numpy() for batch in loader] for _ in range(2)]


def met_again(first, second):
    """The share of a row's batch-mates that it has in both epochs."""
    where = np.empty(sum(map(len, second)), int)
    for number, rows in enumerate(second):
        where[rows] = number
    pairs = [np.bincount(where[rows]) for rows in first]
    return sum((each * (each - 1)).sum() for each in pairs) / sum(len(rows) * (len(rows) - 1) for rows in first)


def padding(batches, durations=DURATIONS):
    return 1 - durations.sum() / sum(len(rows) * durations[rows].max() for rows in batches)


@pytest.mark.parametrize("limit", [{"batch_size": 20}, {"batch_size": 64}, {"max_tokens": 200}])
def test_a_row_meets_other_rows_in_each_epoch_and_little_is_padded(limit):
    first, second = epochs(sl.BucketSampler("seconds", **limit))
    assert sorted(np.concatenate(first)) == list(range(20_000))
    assert met_again(first, second) < 0.2
    assert padding(first) < (0.04 if "max_tokens" in limit else 0.03)


@pytest.mark.parametrize("jitter", [None, 50])
def test_budgets_and_boundaries_hold(jitter):
    first, _ = epochs(sl.BucketSampler("seconds", max_tokens=90, batch_size=30, boundaries=[5, 11], jitter=jitter))
    assert all(len(rows) <= 30 and len(rows) * DURATIONS[rows].max() <= 90 for rows in first)
    assert all(len(set(np.searchsorted([5, 11], DURATIONS[rows]))) == 1 for rows in first)


def test_a_small_pool_gets_less_jitter():
    few = DURATIONS[:550]
    strict, jittered = (epochs(sl.BucketSampler("seconds", batch_size=20, jitter=j), few) for j in (0, None))
    assert padding(jittered[0], few) < padding(strict[0], few) + 0.02
    assert met_again(*jittered) < 1


def test_there_is_none_with_jitter_0_without_shuffling_or_in_a_subclass_that_does_not_ask():
    class Own(sl.BucketSampler):
        pass

    few = DURATIONS[:4000]
    assert met_again(*epochs(sl.BucketSampler("seconds", batch_size=20, jitter=0), few)) == 1
    assert met_again(*epochs(sl.BucketSampler("seconds", batch_size=20, jitter=4), few, shuffle=False)) == 1
    assert met_again(*epochs(Own("seconds", batch_size=20), few)) == 1
    assert met_again(*epochs(Own("seconds", batch_size=20, jitter=4), few)) < 0.25


def test_a_dict_has_no_length():
    rows = [{"audio": {"array": np.zeros(9), "sampling_rate": 8000}}] * 4
    for by in ("audio", lambda row: row["audio"]):
        with pytest.raises(
            sl.FieldError, match=r"it is a dict; measure one of its members, which are '(audio\.)?array'"
        ):
            list(sl.Loader(rows, sampler=sl.BucketSampler(by, max_tokens=20)))
    assert len(list(sl.Loader(rows, sampler=sl.BucketSampler("audio.array", max_tokens=20)))) == 2


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [([(1, 400)] * 6, 3), ([(1, n) for n in (400, 400, 300, 300, 100, 100)], 3), ([(80, 400), (80, 800)] * 3, 5)],
)
@pytest.mark.parametrize("form", [np.zeros, lambda shape: np.zeros(shape).tolist()])
def test_a_first_axis_that_is_not_the_length_is_refused_and_axis_mends_it(shapes, expected, form):
    def count(**options):
        sampler = sl.BucketSampler("x", max_tokens=800, **options)
        return len(list(sl.Loader([{"x": form(shape)} for shape in shapes], sampler=sampler, collate=list)))

    with pytest.raises(sl.FieldError, match=r"every row counts as \d+ long.*axis=-1"):
        count()
    assert count(axis=-1) == count(axis=1) == expected
    with pytest.raises(sl.FieldError, match="axis 2"):
        count(axis=2)
