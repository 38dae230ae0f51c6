"""Without `shuffle`, ranks take equal steps and give each sample once, by cutting their last batches smaller."""

import tempfile
from functools import cache
from pathlib import Path

import pytest

import streamload as sl
from tests.distributed.cut_cases import build
from tests.distributed.launch import results
from tests.support import THOROUGH, batches, contents, ids, samples, through_json, write

with tempfile.TemporaryDirectory() as scratch:
    NAMES = list(build(Path(scratch)))
ON_TWO = NAMES if THOROUGH else ["lopsided", "iterable", "sharded generator"]
RUNS = [(3, name) for name in NAMES] + [(2, name) for name in ON_TWO]
pytestmark = [pytest.mark.timeout(400), pytest.mark.xdist_group("cut batches")]


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    @cache
    def job(world):
        return results("job_cut_batches.py", world, tmp_path_factory.mktemp("ranks"), *ON_TWO * (world == 2))

    return lambda world, name: [rank[name] for rank in job(world)]


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    cases = build(tmp_path_factory.mktemp("alone"))
    return lambda name, **more: sl.Loader(cases[name]()[0], **cases[name]()[1], **more)


def together(ranks):
    return contents(through_json([batch for own in ranks for batch in own]))


@pytest.mark.parametrize(("world", "name"), RUNS)
def test_steps_are_equal_and_each_sample_comes_once(ran, make, world, name):
    ranks, everything = ran(world, name), together([batches(make(name))])
    (steps,) = {len(rank["whole"]) for rank in ranks}
    assert {rank["count"] for rank in ranks} == {
        None if "generator" in name or "sharded" in name or "iterable" in name else steps
    }
    if name.startswith("short"):
        assert set(together(rank["whole"] for rank in ranks)) == set(everything)
        for rank in ranks:
            own = together([rank["whole"]]).total() - rank["repeated"]
            assert not rank["repeated"] or own < steps
    else:
        assert together(rank["whole"] for rank in ranks) == everything


@pytest.mark.parametrize(("world", "name"), [*RUNS, (3, "fill")])
def test_a_preview_another_run_and_a_restore_give_the_same_batches(ran, world, name):
    for rank in ran(world, name):
        assert rank["again"] == rank["whole"]
        assert rank["preview"] == rank["whole"][: len(rank["preview"])]
        for step, rest in rank["rests"].items():
            assert rest == rank["whole"][int(step) :], step


@pytest.mark.parametrize("name", [name for name in [*NAMES, "fill"] if "sharded" not in name])
def test_one_ranks_state_of_any_step_serves_another_world_size(ran, make, name):
    ranks, name, uneven = ran(3, name), name.replace("fill", "lopsided"), "fill" if name == "fill" else None
    everything = together([batches(make(name))])
    for step, state in enumerate(ranks[0]["states"], 1):
        (alone := make(name, ranks=sl.Ranks(uneven=uneven))).load_state_dict(state)
        given = together(rank["whole"][:step] for rank in ranks) & everything
        assert given + together([batches(alone)]) == everything, step
        if pair := [rank["on two"][str(step)] for rank in ranks if str(step) in rank["on two"]]:
            assert len(pair[0]["whole"]) == len(pair[1]["whole"])
            rest = together(rank["whole"] for rank in pair)
            assert set(given + rest) == set(everything)
            assert (given + rest).total() - sum(rank["repeated"] for rank in pair) == everything.total()


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(("count", "world", "size"), [(21, 2, 10), (61, 3, 10), (25, 4, 2), (5, 2, 1), (2, 3, 4)])
def test_known_counts_need_no_process_group(tmp_path, count, world, size, stored):
    data = sl.read(write(tmp_path, samples(count), shards=2, group=3)) if stored else samples(count)
    steps, given = -(-count // (world * size)), []
    for rank in range(world):
        loader, restored = (sl.Loader(data, batch_size=size, pool=1000, ranks=sl.Ranks(rank, world)) for _ in range(2))
        whole, states = zip(*((batch["id"].tolist(), loader.state_dict()) for batch in loader), strict=True)
        assert len(whole) == len(loader) == loader.count_batches() == steps
        for step, state in enumerate(states, 1):
            restored.load_state_dict(state)
            assert [batch["id"].tolist() for batch in restored] == list(whole[step:])
        given += ids(loader)
    assert set(given) == set(range(count))
    assert len(given) == max(count, steps * world)


def in_a_gap(row):
    return row["id"] < 9 or 30 <= row["id"] < 50 or row["id"] >= 110


def outside_gaps(row):
    yield from [row] * (not in_a_gap(row))


@pytest.mark.parametrize(("kind", "pool"), [("filter", None), ("skip", 2000), ("generator", 2000)])
def test_batches_that_late_steps_empty_bring_no_repeats(kind, pool):
    data = {
        "filter": lambda rows: rows.filter(lambda row: not in_a_gap(row), late=True),
        "skip": lambda rows: rows.map(lambda row: [row][in_a_gap(row)], late=True, on_error="skip"),
        "generator": lambda rows: rows.map(outside_gaps, late=True),
    }[kind](sl.wrap(samples(120)))
    given, left_out, middles, before = [], 0, [], []
    for rank in range(2):
        loader, restored = (sl.Loader(data, batch_size=4, pool=pool, ranks=sl.Ranks(rank, 2)) for _ in range(2))
        whole, states = zip(*((batch["id"].tolist(), loader.state_dict()) for batch in loader), strict=True)
        left_out += loader.stats().filtered + loader.stats().skipped
        assert len(whole) == loader.count_batches() == 15
        for step in (1, 7, 13):
            restored.load_state_dict(states[step - 1])
            assert [batch["id"].tolist() for batch in restored] == list(whole[step:])
        given += [each for batch in whole for each in batch]
        before += [each for batch in whole[:7] for each in batch]
        middles.append(states[6])
    assert given == [row["id"] for row in data] and left_out == 39 * (kind != "generator")
    (alone := sl.Loader(data, batch_size=4, pool=pool)).load_state_dict(middles)
    assert sorted(before + ids(alone)) == given
