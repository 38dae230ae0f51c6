import json
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

import streamload as sl
from tests import cases
from tests.distributed.launch import results
from tests.support import batches, contents, through_json

with tempfile.TemporaryDirectory() as scratch:
    NAMES = list(cases.build(Path(scratch)))
RESIZED = ["filter", "token budget", "jsonl.zst", "parquet", "pack split", "episode windows", "skipping map", "group"]
RESIZED += ["stateful iterable", "many streams", "skipped damage", "balanced", "mix", "steps"]
VIRTUAL = ["token budget", "scheduled mix"]
EXACT = [name for name in NAMES if name not in cases.INEXACT]
pytestmark = [pytest.mark.timeout(400), pytest.mark.xdist_group("process groups")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def three(folder):
    return results("job_cases.py", 3, folder, "first")


@pytest.fixture(scope="module")
def four(folder, three):
    (folder / "states.json").write_text(json.dumps({name: three[0][f"{name}/fill"]["state"] for name in RESIZED}))
    (folder / "virtual.json").write_text(
        json.dumps({name: three[0][f"virtual {name}"]["states"][1] for name in VIRTUAL})
    )
    return results("job_cases.py", 4, folder, "resized")


@pytest.fixture(scope="module")
def everything(folder):
    made = cases.build(folder / "alone")
    return cache(lambda name: contents(through_json(batches(sl.Loader(made[name]()[0], **made[name]()[1])))))


def without_repeats(ranks):
    """Filling repeats whole batches."""
    return list({json.dumps(batch): batch for own in ranks for batch in own}.values())


@pytest.mark.parametrize("name", [f"{name}/{uneven}" for name in NAMES for uneven in ("fill", "drop")])
def test_ranks_take_equal_steps_and_rank_0s_state_restores_them_all(three, name):
    assert len({len(rank[name]["whole"]) for rank in three}) == 1
    for rank in three:
        assert rank[name]["whole"]
        assert rank[name]["rest"] == rank[name]["whole"][3:]


@pytest.mark.parametrize("name", EXACT)
def test_filling_loses_no_sample(three, everything, name):
    assert contents(without_repeats(rank[f"{name}/fill"]["whole"] for rank in three)) == everything(name)


@pytest.mark.parametrize("name", EXACT)
def test_dropping_repeats_no_sample(three, everything, name):
    assert contents(batch for rank in three for batch in rank[f"{name}/drop"]["whole"]) <= everything(name)


@pytest.mark.parametrize("name", ["filter", "token budget", "jsonl.zst", "parquet"])
def test_stats_count_what_equal_steps_drop_and_repeat(three, everything, name):
    total = everything(name).total()
    fill, drop = ([rank[f"{name}/{uneven}"]["stats"] for rank in three] for uneven in ("fill", "drop"))
    assert sum(stats["rows"] - stats["repeated"] for stats in fill) == total
    accounted = sum(stats["rows"] + stats["dropped"] for stats in drop)
    assert accounted <= total if name in ("filter", "jsonl.zst") else accounted == total


@pytest.mark.parametrize("name", RESIZED)
def test_rank_0s_state_gives_the_rest_of_the_epoch_on_more_ranks(three, four, everything, name):
    assert len({rank[name]["steps"] for rank in four}) == 1
    if name in EXACT:
        given = [rank[f"{name}/fill"]["whole"][:3] for rank in three] + [rank[name]["new"] for rank in four]
        assert contents(batch for own in given for batch in own) == everything(name)


def test_a_loader_built_before_the_process_group_finds_it(three):
    assert all(rank["early"] == rank["token budget/fill"]["whole"] for rank in three)


def test_the_state_survives_a_distributed_checkpoint(three):
    assert all(rank["checkpoint"]["rest"] == rank["checkpoint"]["whole"][3:] != [] for rank in three)


def test_ranks_without_data_repeat_another_ranks_batches(three):
    ids = [Counter(i for batch in rank["lopsided"]["fill"] for i in batch["id"][2]) for rank in three]
    assert ids[0] == ids[1] == ids[2] == Counter(range(100, 130))


def test_an_epoch_that_drop_empties_is_an_error_on_every_rank(three):
    assert all("without a batch" in rank["lopsided"]["drop"] for rank in three)


def test_a_silent_peer_is_an_error_that_names_it(three):
    assert "rank 1, 2 did not reach step 1 within 0.5 s" in three[0]["silent"]


def test_peers_in_other_groups_get_the_same_batches(four, everything):
    assert four[0]["groups"] == four[1]["groups"] != four[2]["groups"] == four[3]["groups"]
    assert contents(without_repeats([four[0]["groups"], four[2]["groups"]])) == everything("filter")


def test_a_device_mesh_serves_as_the_group(four):
    assert [rank["mesh"] for rank in four] == [rank["groups"] for rank in four]


def in_rounds(ranks, name):
    """All ranks' batches, in the order of their virtual ranks."""
    own, turns = [rank[f"virtual {name}"]["batches"] for rank in ranks], 12 // len(ranks)
    return [batch for start in range(0, len(own[0]), turns) for each in own for batch in each[start : start + turns]]


@pytest.mark.parametrize("name", VIRTUAL)
def test_virtual_ranks_give_the_same_rounds_and_totals_on_any_world_size(three, four, folder, name):
    data, options = cases.build(folder / "one")[name]()

    def alone(state=None):
        loader = sl.Loader(data, shuffle=True, pool=12000, ranks=sl.Ranks(virtual=12), **options)
        return (state and loader.load_state_dict(state)) or loader

    expected, (inside, between, at_the_end) = (
        through_json(batches(whole := alone())),
        three[0][f"virtual {name}"]["states"],
    )
    assert in_rounds(three, name) == expected and in_rounds(four, name) == expected[24:] != []
    assert through_json(batches(alone(between))) == expected[24:]
    if name == "token budget":  # Inside a round, it is a resize.
        assert set(contents(expected[0:12:4] + batches(alone(inside)))) == set(contents(expected))
    totals = whole.stats().by_source
    assert alone(at_the_end).stats().by_source == totals
    for ranks in (three, four):
        for source, own in totals.items():
            assert {
                key: sum(rank[f"virtual {name}"]["sources"][str(source)][key] for rank in ranks) for key in own
            } == own
