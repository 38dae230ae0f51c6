"""`BalancedSampler(per_group=)` gives different groups with different rows of each, however it runs."""

from collections import Counter

import numpy as np
import pytest
import torch

import streamload as sl
from tests.support import batches, through_json, write

pytestmark = pytest.mark.filterwarnings("ignore:BalancedSampler misses its weights")
LAYOUTS = {
    "few sorted": np.arange(603) // 101,
    "many sorted": np.arange(603) // 9,
    "few mixed": np.arange(603) % 7,
    "many mixed": np.random.default_rng(0).permutation(603) // 9,
}
POOL = 4000


def rows_of(labels):
    return [{"id": i, "label": label} for i, label in enumerate(np.asarray(labels).tolist())]


class Items(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Stream:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def maker(kind, labels, folder, pool=POOL, **sampling):
    rows = rows_of(labels)
    data = {
        "shards": lambda: sl.read(write(folder, rows, shards=4, group=10)),
        "iterable": lambda: Stream(rows),
        "mix": lambda: sl.mix([rows[:300], rows[300:]], weights=[1, 1], stop="all"),
        "dataset ids": lambda: Items(rows),
    }.get(kind, lambda: rows)()
    sampler = sl.BalancedSampler(labels if "ids" in kind else "label", 12, per_group=3, **sampling)
    return lambda **options: sl.Loader(data, sampler=sampler, pool=None if kind == "one pool" else pool, **options)


def checked(loaded, labels, distinct=True):
    """The runs of rows of one group."""
    runs, sizes = [], Counter(labels.tolist())
    for batch in loaded:
        own = np.reshape(batch["id"][2], (4, 3))
        assert len(set(labels[own[:, 0]])) == 4 and (labels[own] == labels[own[:, :1]]).all()
        assert not distinct or all(len(set(run)) == min(3, sizes[labels[run[0]]]) for run in own)
        runs += own.tolist()
    return np.array(runs)


KINDS = ["one pool", "list ids", "dataset ids", "list", "shards", "iterable", "mix"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(3)
def test_each_batch_has_different_groups_with_different_rows(tmp_path, kind, layout):
    labels, is_stream = LAYOUTS[layout], kind in ("iterable", "mix")
    loader = maker(kind, labels, tmp_path)(shuffle=layout != "few sorted" and kind != "mix")
    runs = checked(batches(loader), labels, distinct=not (is_stream and layout == "many mixed"))
    assert len(set(labels[runs[:, 0]])) >= 0.8 * len(set(labels))
    assert len(np.unique(runs)) > 100
    if not is_stream:
        assert len(runs) == 4 * len(loader) == 4 * 51


@pytest.mark.parametrize("samples", [None, 500])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(3)
def test_it_resumes_exactly_and_on_other_ranks(tmp_path, kind, samples):
    labels = LAYOUTS["many sorted"]
    make, states, count = maker(kind, labels, tmp_path, samples=samples), [], 0
    for rank in range(2):
        whole, first, rest = (make(shuffle=True, ranks=sl.Ranks(rank, 2, uneven="exact")) for _ in range(3))
        given = batches(first, 7 + rank)
        states.append(through_json(first.state_dict()))
        rest.load_state_dict(states[-1])
        assert given + batches(rest) == batches(whole)
        count += len(checked(given, labels, kind not in ("iterable", "mix")))
    for rank in range(3):
        (loader := make(shuffle=True, ranks=sl.Ranks(rank, 3, uneven="exact"))).load_state_dict(states)
        count += len(checked(batches(loader), labels, kind not in ("iterable", "mix")))
    assert 0 <= count - (samples or 603) / 3 < 4 * 3 or (kind in ("iterable", "mix") and count > 120)


@pytest.mark.parametrize("kind", ["one pool", "list ids", "shards", "iterable"])
@pytest.mark.parametrize(("last_batch", "count"), [("normal", 9), ("fill", 9), ("drop", 8)])
def test_no_batch_is_short(tmp_path, kind, last_batch, count):
    loader = maker(kind, labels := LAYOUTS["few sorted"], tmp_path, samples=100, last_batch=last_batch)()
    assert len(checked(batches(loader), labels)) == 4 * count
    assert kind == "iterable" or len(loader) == count


@pytest.mark.parametrize("kind", ["one pool", "list ids", "shards", "iterable"])
def test_a_small_group_repeats_its_rows(tmp_path, kind):
    labels = np.append([7, 8, 8], np.arange(300) % 3)
    runs = checked(batches(maker(kind, labels, tmp_path)()), labels)
    assert {7, 8} <= set(labels[runs[:, 0]])


@pytest.mark.parametrize("kind", ["one pool", "list ids", "shards"])
def test_groups_come_by_their_weights_but_once_in_a_batch(tmp_path, kind):
    labels, weights = np.arange(1200) // 30, [1000, 0] + [3] * 19 + [1] * 19
    runs = checked(batches(maker(kind, labels, tmp_path, weights=weights, samples=6000)()), labels)
    counts = np.bincount(labels[runs[:, 0]])
    assert counts[:2].tolist() == [500, 0]
    assert 2.4 < counts[2:21].sum() / counts[21:].sum() < 3.7


@pytest.mark.parametrize("kind", KINDS)
def test_too_few_groups_are_an_error(tmp_path, kind):
    with pytest.raises(sl.FieldError, match="asks for 4 different groups in a batch, but the data has only 3"):
        batches(maker(kind, np.arange(600) // 200, tmp_path)())


def test_the_batch_size_must_be_a_multiple():
    with pytest.raises(ValueError, match="batch_size must be a multiple of per_group, but 10 is none of 4"):
        sl.BalancedSampler("label", 10, per_group=4)


def test_a_state_from_before_the_option_restores_and_other_sizes_draw_anew():
    labels = LAYOUTS["many sorted"]

    def make(size, **options):
        return sl.Loader(rows_of(labels), sampler=sl.BalancedSampler(labels, size, **options))

    batches(first := make(12), 3)
    state = first.state_dict()
    assert '"per_group": "None", ' in state["loader"]
    state["loader"] = state["loader"].replace('"per_group": "None", ', "")
    (rest := make(12)).load_state_dict(state)
    assert batches(rest) == batches(make(12))[3:]
    batches(other := make(10, per_group=2), 3)
    (changed := make(12, per_group=3)).load_state_dict(other.state_dict(), strict=False)
    assert len(checked(batches(changed), labels))
