"""Habits that could give wrong rows or no end, and what becomes of them."""

import itertools
import json
import threading
from collections import Counter

import numpy as np
import pytest

import streamload as sl
from tests.support import batches, ids, samples, write


def append_eos(sample):
    sample["tokens"].append(0)
    sample["meta"]["seen"].append(1)
    return {"length": len(sample["tokens"]), "seen": len(sample["meta"]["seen"])}


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("kind", ["list", "jsonl"])
def test_a_function_never_sees_its_own_edits(tmp_path, kind, late):
    rows = [{"id": i, "tokens": [1, 2], "meta": {"seen": []}} for i in range(5)]
    data = sl.wrap(rows) if kind == "list" else sl.read(write(tmp_path, rows, "jsonl", shards=1))
    loader = sl.Loader(data.map(append_eos, late=late), sampler=sl.BatchSampler(4, last_batch="fill"))
    for batch in [*loader, *loader]:
        assert batch["length"].tolist() == [3] * 4 and batch["seen"].tolist() == [1] * 4
    collate = sl.Loader(
        data, sampler=sl.BalancedSampler("id", 20, samples=40), collate=lambda own: list(map(append_eos, own))
    )
    assert [sample for batch in collate for sample in batch] == [{"length": 3, "seen": 1}] * 40
    assert rows[0] == {"id": 0, "tokens": [1, 2], "meta": {"seen": []}}


def test_windows_do_not_share_the_fields_that_they_repeat(tmp_path):
    data = sl.read(write(tmp_path, [{"tokens": [1, 2, 3, 4], "meta": {"seen": []}}], "jsonl", shards=1))
    (batch,) = sl.Loader(data.windows(2, along="tokens").map(append_eos), batch_size=8)
    assert batch["seen"].tolist() == [1, 1, 1]


def test_a_sample_that_holds_itself_is_copied_with_its_arrays():
    array, sample = np.zeros(3), {"list": []}
    sample["list"] += [sample, array]
    data = sl.wrap([sample], order=[0]).map(lambda own: (own["list"][0] is own, own["list"][1] is array, own is sample))
    assert list(sl.Loader(data)) == [(True, False, False)]


@pytest.mark.parametrize("writer", ["Writer", "by hand"])
def test_a_state_is_refused_once_any_shard_was_rewritten_at_the_same_size(tmp_path, writer):
    def make(name, changed):
        rows = [{"id": 1000 + i + 500 * (i == changed)} for i in range(300)]
        if writer == "by hand":
            write(tmp_path / name, rows, "jsonl", shards=5)
        else:
            with sl.Writer(tmp_path / name, format="jsonl", compression=None, shard_size=800) as out:
                for row in rows:
                    out.write(row)
        return sl.Loader(tmp_path / name, batch_size=10, pool=1000)

    batches(loader := make("old", None), 1)
    make("same", None).load_state_dict(loader.state_dict())
    with pytest.raises(sl.StateError, match="shard checksums" if writer == "Writer" else "shard bytes"):
        make("new", 171).load_state_dict(loader.state_dict())


def test_a_shard_that_is_rewritten_before_a_running_pass_reaches_it_is_an_error(tmp_path):
    write(tmp_path, [{"id": 1000 + i} for i in range(3000)], "jsonl", shards=100)
    next(running := iter(sl.Loader(tmp_path, batch_size=10, pool=1000, prefetch=1)))
    (tmp_path / "part-090.jsonl").write_text("".join(json.dumps({"id": 9000 + i}) + "\n" for i in range(30)))
    with pytest.raises(sl.StorageError, match=r"part-090\.jsonl was changed during this pass"):
        list(running)


def test_a_list_may_grow_during_a_pass_but_not_shrink():
    rows = [{"id": i} for i in range(3000)]
    loader = sl.Loader(rows, batch_size=10, pool=2000, prefetch=1)
    first = ids(running := iter(loader), 1)
    rows += [{"id": 3000 + i} for i in range(500)]
    assert first + ids(running) == list(range(3000))
    ids(running := iter(loader), 1)
    sl.Loader(rows, batch_size=10, pool=2000).load_state_dict(loader.state_dict())
    del rows[:5]
    with pytest.raises(sl.StreamloadError, match="has lost items during this pass"):
        list(running)


class Items:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {"id": range(40)[index]}


class Stream:
    def __iter__(self):
        return ({"id": i} for i in range(40))


@pytest.mark.parametrize("pool", ["64MB", 1])
@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("source", [Items(), Stream(), [{"id": i} for i in range(40)]], ids=type)
def test_a_bad_sample_does_not_end_a_run_with_steps(source, world, pool):
    data = sl.wrap(source).map(lambda row: {**row, "x": 1 / (row["id"] % 13 != 3)}, late=True, on_error="skip")

    def make():
        return sl.Loader(data, batch_size=1, steps=90, pool=pool, ranks=sl.Ranks(world - 1, world))

    given = ids(make())
    assert len(given) == 90 and not {3, 16, 29} & set(given)
    first = ids(loader := make(), 10)
    (restored := make()).load_state_dict(loader.state_dict())
    assert first + ids(restored) == given


NEVER = sl.mix([samples(300), samples(200)], weights=[1, 1], stop="never")


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (NEVER.filter(lambda row: False), {"batch_size": 50}, "no source of the mix gives a sample"),
        (NEVER.filter(lambda row: False, late=True), {"batch_size": 50}, "can never give a batch: a late map"),
        (
            NEVER.map(lambda row: {"tokens": [1] * 9}),
            {"sampler": sl.PackSampler("tokens", length=8, batch_size=2, too_long="drop")},
            "can never give a batch",
        ),
        (sl.wrap(samples(30)).filter(lambda row: False), {"batch_size": 2, "steps": 5}, "no batch at all"),
        (sl.wrap(samples(30)).filter(lambda row: False, late=True), {"batch_size": 2, "steps": 5}, "leaves no sample"),
        (samples(3), {"sampler": sl.BatchSampler(4, last_batch="drop"), "steps": 5}, "no batch at all"),
    ],
)
@pytest.mark.filterwarnings("ignore:source . of the mix")
def test_a_pipeline_that_can_never_give_a_batch_says_so(data, options, message):
    with pytest.raises(sl.StreamloadError, match=message):
        next(iter(sl.Loader(data, pool=100_000, timeout=30, **options)))


def test_an_endless_iterable_that_gives_no_batch_is_warned_of():
    data = sl.wrap(itertools.count()).filter(lambda number: number > 150_000)
    with pytest.warns(UserWarning, match="items have given no batch"):
        next(iter(sl.Loader(data, batch_size=1000)))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("sampler", [sl.BatchSampler(4), sl.BucketSampler("tokens", max_tokens=40)])
@pytest.mark.parametrize("pool", [1, 7])
def test_the_smallest_pools_work_with_a_map(tmp_path, pool, sampler, shuffle):
    for data in (sl.wrap(samples(30)), sl.read(write(tmp_path, samples(30), "jsonl"))):
        assert sorted(ids(sl.Loader(data.map(dict), sampler=sampler, pool=pool, shuffle=shuffle))) == list(range(30))


def test_len_is_that_of_the_running_pass_and_starts_no_thread_each_time(monkeypatch):
    loader = sl.Loader(samples(100), batch_size=10)
    assert len(loader) == 10
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", None)
        assert [len(loader) for _ in range(3)] == [10] * 3
    loader = sl.Loader(rows := samples(100), batch_size=10)
    assert len(loader) == 10
    for _ in loader:
        rows.append(rows[0])
        assert len(loader) == 10
    assert len(loader) == 11


def test_set_epoch_after_a_look_at_a_batch_begins_that_epoch_again():
    def make():
        return sl.Loader(samples(100), batch_size=10, shuffle=True)

    next(iter(loader := make()))
    loader.set_epoch(0)
    assert ids(loader) == ids(make())


@pytest.mark.parametrize("kind", ["dataset", "parquet"])
def test_drop_stops_at_once_and_counts_from_metadata(tmp_path, kind):
    rows, calls = samples(2003), Counter()
    data = sl.wrap(rows) if kind == "dataset" else sl.read(write(tmp_path, rows))
    data = data.map(lambda row: calls.update([row["id"]]) or row)
    loaders = [sl.Loader(data, batch_size=7, pool=9000, ranks=sl.Ranks(rank, 4, uneven="drop")) for rank in range(4)]
    assert sum(len(ids(loader)) + loader.stats().dropped for loader in loaders) == 2003
