import asyncio
import os

import numpy as np
import psutil
import pytest
import torch

import streamload as sl
from tests.support import batches, eventually, ids, samples, write

ROWS = samples(200)


def test_a_function_gets_arrays_from_parquet_and_plain_values_from_json(tmp_path):
    def seen(format):
        data = sl.read(write(tmp_path / format, ROWS[:1], format, 1), columns=["id", "tokens"])
        return next(iter(sl.Loader(data.map(lambda row: {key: type(value) for key, value in row.items()}))))

    assert seen("parquet") == {"id": int, "tokens": np.ndarray}
    assert seen("jsonl") == {"id": int, "tokens": list}


def test_a_map_cannot_change_the_wrapped_rows():
    def mark(row):
        row["id"] += 1
        return row

    loader = sl.Loader(sl.wrap(ROWS).map(mark), batch_size=50)
    assert ids(loader) == ids(loader) == list(range(1, 201))


def test_batched_functions_take_and_give_columns(tmp_path):
    data = sl.read(write(tmp_path, ROWS)).filter(lambda columns: columns["id"] % 50 == 0, batched=True)
    data = data.map(lambda columns: {"id": np.repeat(columns["id"], 2) * 2}, batched=True)
    assert ids(sl.Loader(data, batch_size=3)) == [0, 0, 100, 100, 200, 200, 300, 300]


def test_randomness_follows_seed_epoch_and_row_alone():
    def noise(epoch=0, late=False, **options):
        data = sl.wrap(ROWS).map(lambda row, rng: {"id": row["id"], "x": rng.random()}, random=True, late=late)
        loader = sl.Loader(data, **{"batch_size": 9, **options})
        loader.set_epoch(epoch)
        return {i: x for batch in loader for i, x in zip(batch["id"].tolist(), batch["x"].tolist(), strict=True)}

    assert noise() == noise(shuffle=True, batch_size=4, workers=3) == noise(late=True)
    assert len({*noise().values(), *noise(epoch=1).values(), *noise(seed=1).values()}) == 600


def test_async_calls_overlap_up_to_the_limit():
    running, most = 0, 0

    async def fetch(row):
        nonlocal running, most
        running += 1
        most = max(most, running)
        await asyncio.sleep(0.05 if most < 12 else 0.001)
        running -= 1
        return row

    assert ids(sl.Loader(sl.wrap(ROWS).map(fetch, concurrency=12), batch_size=4)) == list(range(200))
    assert most == 12


@pytest.mark.parametrize("late", [False, True])
def test_skipped_samples_are_counted_and_logged(late, caplog):
    data = sl.wrap(ROWS).map(lambda row: {**row, "x": 1 / (row["id"] // 2 % 10)}, on_error="skip", late=late)
    loader = sl.Loader(data, batch_size=2)
    assert ids(loader) == [i for i in range(200) if i // 2 % 10]
    assert loader.stats().skipped == 20
    assert "item 21 of" in caplog.text


@pytest.mark.parametrize(("uneven", "times"), [(None, 1), ("fill", 2)])
def test_a_batch_that_a_late_filter_empties_still_is_a_step_on_several_ranks(uneven, times):
    data = sl.wrap(ROWS[:16]).filter(lambda row: row["id"] >= 4, late=True)
    loaders = [
        sl.Loader(data, sampler=sl.BucketSampler("id", batch_size=4), ranks=sl.Ranks(rank, 2, uneven=uneven))
        for rank in (0, 1)
    ]
    assert [len(list(loader)) for loader in loaders] == [2, 2]
    assert [sorted(ids(loader)) for loader in loaders] == [sorted([4, 5, 6, 7] * times), list(range(8, 16))]


def test_the_sampler_sees_rows_before_a_late_map():
    data = sl.wrap(ROWS).map(lambda row: {"length": len(row["tokens"])}, late=True)
    lengths = torch.cat(
        [batch["length"] for batch in sl.Loader(data, sampler=sl.BucketSampler("tokens", batch_size=8))]
    )
    assert lengths.tolist() == sorted(len(row["tokens"]) for row in ROWS)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda row: None, {}, "returned None"),
        (lambda columns: [1], {"batched": True}, "dict of columns"),
        (lambda columns: {"a": [1], "b": [1, 2]}, {"batched": True}, "different lengths"),
    ],
)
def test_a_wrong_result_is_named(function, options, message):
    with pytest.raises(sl.FieldError, match=message):
        list(sl.Loader(sl.wrap(ROWS).map(function, **options), batch_size=2))


def test_closures_in_processes_give_the_results_of_threads_and_end_with_the_loader(tmp_path):
    scale, folder = 3, write(tmp_path, ROWS, "jsonl", 1)

    def loader(processes):
        def work(row, rng):
            return {"x": np.array(row["tokens"]) * scale + rng.random(), "pid": os.getpid()}

        data = sl.read(folder).map(work, random=True, processes=processes)
        return sl.Loader(data, batch_size=8, shuffle=True, collate={"pid": lambda rows: {row["pid"] for row in rows}})

    with loader(2) as parallel:
        got = batches(parallel)
    pids = set().union(*(batch.pop("pid") for batch in got))
    assert got == [{"x": batch["x"]} for batch in batches(loader(0))]
    assert os.getpid() not in pids
    eventually(lambda: not any(map(psutil.pid_exists, pids)))


def test_an_exception_in_a_process_arrives_as_itself():
    class PickyError(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} {second}")

    def fail(row):
        raise PickyError("no", row["id"])

    with sl.Loader(sl.wrap(ROWS).map(fail, processes=1), batch_size=2) as loader, pytest.raises(PickyError) as caught:
        list(loader)
    assert str(caught.value) == "no 0"
    assert "in fail" in caught.value.__notes__[0]
    assert "item 0" in caught.value.__notes__[1]


def source(first, count, length=1):
    return [{"id": first + i, "tokens": [1] * length} for i in range(count)]


def test_a_mix_keeps_its_shares_at_every_point_and_ends_with_the_first_source():
    got = np.array(ids(sl.Loader(sl.mix([source(0, 300), source(1000, 500)], weights=[3, 1]), batch_size=7)))
    assert np.abs(np.cumsum(got < 1000) - 0.75 * np.arange(1, len(got) + 1)).max() <= 1
    assert (got[got < 1000].tolist(), got[got >= 1000].tolist()) == (list(range(300)), list(range(1000, 1100)))


def test_a_mix_by_tokens_weighs_lengths():
    data = sl.mix([source(0, 400, 1), source(1000, 400, 4)], weights=[1, 1], by="tokens").map(
        lambda row: {"id": row["id"]}
    )
    assert sum(i >= 1000 for i in ids(sl.Loader(data, batch_size=7))) == 100


def test_a_mix_repeats_short_sources_until_all_were_seen_or_for_ever():
    sources = [source(0, 10), source(1000, 95)]
    loader = sl.Loader(sl.mix(sources, weights=[1, 1], stop="all"), batch_size=5, shuffle=True)
    got = ids(loader)
    assert sorted(i for i in got if i >= 1000) == list(range(1000, 1095))
    assert loader.stats().repeated == 85
    assert len(ids(sl.Loader(sl.mix(sources, weights=[1, 1], stop="never"), batch_size=5), 200)) == 1000


@pytest.mark.parametrize("pool", [20_000, "64MB"])
def test_a_restore_may_change_the_weights_and_each_source_goes_on_from_its_place(pool):
    def loader(weights):
        data = sl.mix([source(0, 1000), source(5000, 1000)], weights=weights)
        return sl.Loader(data, batch_size=10, shuffle=True, pool=pool)

    first, second, third = loader([1, 1]), loader([1, 9]), loader([1, 9])
    before = ids(first, 20)
    second.load_state_dict(first.state_dict())
    after = ids(second, 30)
    third.load_state_dict(second.state_dict())
    after += ids(third)
    assert np.mean(np.array(after) >= 5000) == pytest.approx(0.9, abs=0.01)
    assert len(set(before + after)) == len(before + after)
    assert sorted(i for i in before + after if i >= 5000) == list(range(5000, 6000))
