"""A restore that would give other rows than the saved run had left is an error."""

import random

import pytest
import torch

import streamload as sl
from tests.support import ids, samples, through_json, write

ROWS = samples(200)
CHANGED = r"cannot be made again.*set_epoch"


def restored(saving, restoring, steps=3):
    given = ids(saving, steps)
    restoring.load_state_dict(through_json(saving.state_dict()))
    return given, restoring


def test_a_filter_that_keeps_as_many_but_other_rows_is_noticed():
    def make(rest):
        return sl.Loader(sl.wrap(ROWS).filter(lambda row: row["id"] % 2 == rest), sampler=sl.GroupSampler("episode", 1))

    with pytest.raises(sl.StateError, match=CHANGED):
        list(restored(make(0), make(1))[1])


def test_an_order_that_is_not_repeatable_is_noticed_and_the_remedy_works():
    def make(seed):
        return sl.Loader(sl.wrap(ROWS, order=random.Random(seed).sample(range(200), 200)), batch_size=8)

    _, loader = restored(make(0), make(1))
    with pytest.raises(sl.StateError, match=CHANGED):
        list(loader)
    loader.set_epoch(loader.epoch + 1)
    assert sorted(ids(loader)) == list(range(200))


class Augmented(torch.utils.data.Dataset):
    """Its values, and with `crops` its lengths too, differ from one object to the next."""

    def __init__(self, seed, crops):
        self.seed, self.crops = seed, crops

    def __len__(self):
        return 200

    def __getitem__(self, index):
        rng = random.Random(self.seed * 1000 + index)
        return {"id": index, "x": [rng.random()] * (rng.randint(1, 20) if self.crops else 1 + index % 20)}


def bucketed(data, **options):
    return sl.Loader(data, sampler=sl.BucketSampler("x", batch_size=8), shuffle=True, **options)


def test_augmentation_that_is_not_repeatable_is_an_error_only_where_it_changes_the_batches():
    given, loader = restored(bucketed(Augmented(0, crops=False)), bucketed(Augmented(1, crops=False)))
    assert sorted(given + ids(loader)) == list(range(200))
    with pytest.raises(sl.StateError, match=CHANGED):
        list(restored(bucketed(Augmented(0, crops=True)), bucketed(Augmented(1, crops=True)))[1])


@pytest.mark.parametrize("format", ["arrow", "jsonl", "tar"])
def test_a_rewritten_shard_of_the_same_size_is_noticed_by_the_digest_too(tmp_path, format, monkeypatch):
    monkeypatch.setattr("streamload.sources.shards.sample_files", lambda entries: None)  # As for remote shards.

    def make():
        return sl.Loader(sl.read(tmp_path), batch_size=8, shuffle=True)

    write(tmp_path, [{"id": 100 + i} for i in range(90)], format)
    saving = make()
    next(iter(saving))
    state = saving.state_dict()
    write(tmp_path, [{"id": 100 + i + 500 * (30 <= i < 60)} for i in range(90)], format)
    (loader := make()).load_state_dict(state)
    with pytest.raises(sl.StateError, match=CHANGED):
        list(loader)


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_another_dtype_or_collation_is_no_change_of_the_rows(tmp_path, format):
    write(tmp_path, [{"id": i, "x": [i / 7, 1][: 1 + i % 2]} for i in range(200)], format)
    other = bucketed(tmp_path, collate={"x": sl.List()})
    given, loader = restored(bucketed(tmp_path, dtype=torch.float16), other)
    assert sorted(given + ids(loader)) == list(range(200))


def test_the_errors_remedy_works_with_steps():
    def make(modulus):
        return sl.Loader(sl.wrap(range(400)).filter(lambda number: number % modulus), batch_size=8, steps=20)

    next(iter(first := make(5)))
    (second := make(7)).load_state_dict(first.state_dict())
    with pytest.raises(sl.StateError, match="set_epoch"):
        list(second)
    second.set_epoch(second.epoch + 1)
    assert len(list(second)) == 20
