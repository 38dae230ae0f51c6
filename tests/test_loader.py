import asyncio
import io
import pickle

import anyio
import pytest
import torch
import uvloop

import streamload as sl
from streamload.storage.store import Session
from tests.support import batches, ids, samples, write

ROWS = samples(100)


def shuffled(data=ROWS, **options):
    return sl.Loader(data, **{"batch_size": 8, "shuffle": True, **options})


def test_each_pass_is_a_new_epoch_and_set_epoch_repeats_one():
    loader = shuffled()
    first, second = ids(loader), ids(loader)
    assert first != second
    assert loader.epoch == 2
    loader.set_epoch(0)
    assert ids(loader) == first != ids(shuffled(seed=1))


def test_after_break_the_state_is_the_place_left_and_the_next_pass_is_new():
    expected = shuffled()
    first, second = ids(expected), ids(expected)
    loader, restored = shuffled(), shuffled()
    ids(loader, 3)
    assert loader.epoch == 0
    restored.load_state_dict(loader.state_dict())
    assert ids(loader) == second
    iter(restored)
    restored.set_epoch(0)
    assert ids(restored) == first[24:]


def test_steps_run_through_epochs_and_go_on_from_pass_to_pass():
    plain = shuffled()
    expected = batches(plain) + batches(plain) + batches(plain)
    with shuffled(steps=10) as loader, shuffled(steps=10) as restored:
        assert batches(loader) + batches(loader, 4) == expected[:14]
        restored.load_state_dict(loader.state_dict())
        assert batches(loader) == expected[14:24]
        assert (batches(restored), batches(restored)) == (expected[14:20], expected[20:30])


def test_steps_need_no_process_group_even_for_a_rank_without_data():
    data = sl.wrap(ROWS).filter(lambda row: row["id"] < 10)
    with sl.Loader(data, batch_size=5, steps=5, ranks=sl.Ranks(1, 2)) as loader:
        assert ids(loader) == [*range(10), *range(10), *range(5)]
    with pytest.raises(sl.RankError, match=r"steps=.*exact"):
        ids(sl.Loader(data, batch_size=5, ranks=sl.Ranks(1, 2)))


def test_without_a_process_group_one_state_serves_the_same_ranks_but_a_resize_needs_all():
    first, second = (shuffled(ranks=sl.Ranks(rank, 2)) for rank in range(2))
    expected = ids(shuffled(ranks=sl.Ranks(1, 2)))
    ids(first, 2)
    second.load_state_dict(first.state_dict())
    assert ids(second) == expected[16:]
    with pytest.raises(sl.StateError, match="list of every rank's state"):
        shuffled(ranks=sl.Ranks(0, 3)).load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed was 0 and is 1"),
        ({"batch_size": 9}, "batch_size was 8 and is 9"),
        ({"shuffle": False}, "shuffle was True"),
        ({"pool": 1000}, "pool was"),
        ({"batch_size": None, "sampler": sl.GroupSampler("group", 8)}, "sampler was BatchSampler"),
        ({"data": ROWS[1:]}, "items was 100 and is 99"),
        ({"data": ROWS[::-1]}, "item contents"),
        ({"data": sl.wrap(ROWS).map(dict)}, "transforms"),
    ],
)
def test_a_state_from_other_arguments_is_refused_with_the_difference(change, named):
    with pytest.raises(sl.StateError, match=named):
        shuffled(**change).load_state_dict(shuffled().state_dict())


def test_a_state_follows_moved_shards_but_not_changed_ones(tmp_path):
    loader = shuffled(write(tmp_path / "a", ROWS))
    expected = ids(shuffled(tmp_path / "a"))
    ids(loader, 2)
    moved = shuffled(write(tmp_path / "b", ROWS))
    moved.load_state_dict(loader.state_dict())
    assert ids(moved) == expected[16:]
    for other in (write(tmp_path / "c", ROWS, shards=4), write(tmp_path / "d", ROWS[::-1])):
        with pytest.raises(sl.StateError, match="shard"):
            shuffled(other).load_state_dict(loader.state_dict())


def test_a_state_has_fixed_keys_and_survives_a_safe_load():
    loader, file = shuffled(), io.BytesIO()
    fresh = loader.state_dict()
    ids(loader, 2)
    torch.save(loader.state_dict(), file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == loader.state_dict() != fresh
    assert loader.state_dict().keys() == fresh.keys()


def test_a_loader_can_be_pickled_for_a_spawned_trainer():
    loader = shuffled()
    ids(loader)
    assert ids(pickle.loads(pickle.dumps(loader))) == ids(loader)


async def awaited_ids(loader):
    return [i async for batch in loader for i in batch["id"].tolist()]


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run, lambda main: anyio.run(lambda: main, backend="trio")])
def test_async_for_and_for_work_on_every_loop(run):
    async def main():
        return await awaited_ids(shuffled()), ids(shuffled())

    assert run(main()) == (ids(shuffled()),) * 2


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_cancelled_wait_loses_no_batch(backend):
    async def slow(sample):
        await asyncio.sleep(0.002)
        return sample

    async def main():
        got, cancelled = [], 0
        iterator = aiter(sl.Loader(sl.wrap(ROWS).map(slow, concurrency=1), batch_size=4))
        while len(got) < 100:
            with anyio.move_on_after(0.001) as scope:
                got += (await anext(iterator))["id"].tolist()
            cancelled += scope.cancelled_caught
        return got, cancelled

    got, cancelled = anyio.run(main, backend=backend)
    assert got == list(range(100))
    assert cancelled


def test_several_loaders_run_at_once():
    async def main():
        return await asyncio.gather(*(awaited_ids(shuffled(seed=seed)) for seed in range(4)))

    assert asyncio.run(main()) == [ids(shuffled(seed=seed)) for seed in range(4)]


def test_a_second_pass_ends_the_first_with_an_error():
    loader = shuffled()
    first = iter(loader)
    next(first)
    assert len(ids(loader)) == 100
    with pytest.raises(RuntimeError, match="another pass"):
        next(first)


def test_stats_count_rows_and_name_the_slowest_stage():
    def slow(sample):
        sum(range(100_000))
        return sample

    loader = sl.Loader(sl.wrap(ROWS).filter(lambda row: row["id"] % 2).map(slow), batch_size=8)
    ids(loader)
    stats = loader.stats()
    assert (stats.batches, stats.rows, stats.filtered, stats.slowest) == (7, 50, 50, "map(slow)")
    assert 0 < stats.waiting <= 1
    assert 0 < stats.padding < 1
    assert "slowest stage: map(slow)" in str(stats).splitlines()


def test_no_matching_file_is_an_error(tmp_path):
    with pytest.raises(sl.NotFoundError, match="nothing-"):
        sl.read(tmp_path / "nothing-*.parquet")


@pytest.mark.parametrize("format", ["parquet", "arrow", "jsonl.zst", "tar"])
def test_an_unknown_column_is_an_error_that_lists_the_known(tmp_path, format):
    with pytest.raises(sl.FieldError, match=r"tokns.*tokens"):
        ids(shuffled(sl.read(write(tmp_path, ROWS, format), columns=["tokns"])))


def test_a_column_that_only_a_later_shard_has_is_no_error(tmp_path):
    rows = [{"id": 0}, {"id": 1, "late": "here"}]
    (batch,) = sl.Loader(sl.read(write(tmp_path, rows, "jsonl", 2), columns=["late"]), batch_size=2)
    assert batch == {"late": [None, "here"]}


def test_of_many_shards_a_rank_opens_few(tmp_path, monkeypatch):
    loader = shuffled(write(tmp_path, samples(3000), shards=300), ranks=sl.Ranks(3, 30, uneven="exact"))
    opened, original = set(), Session.open
    monkeypatch.setattr(Session, "open", lambda session, entry: opened.add(entry.name) or original(session, entry))
    assert 90 < len(ids(loader)) < 110
    assert len(opened) < 15


def test_has_next_takes_no_batch_and_ends_the_pass_after_the_last():
    iterator = iter(loader := sl.Loader(ROWS, batch_size=50))
    assert iterator.has_next() and loader.stats().batches == 0
    assert [(len(batch["id"]), iterator.has_next(), loader.epoch) for batch in iterator] == [
        (50, True, 0),
        (50, False, 1),
    ]
