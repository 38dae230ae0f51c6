"""Ranks that disagree are caught, and ranks that may differ go on."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.distributed.launch import ENVIRONMENT, free_port, results

pytestmark = [pytest.mark.timeout(300), pytest.mark.xdist_group("habits")]
ALL, KEPT = set(range(1000)), {i for i in range(1000) if i % 7}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return results("job_habits.py", 2, tmp_path_factory.mktemp("habits"))


ERRORS = {
    "seed": "differ in the seed",
    "seed, shards": "differ in the seed",
    "seed, exact": "differ in the seed",
    "seed, steps": "differ in the seed",
    "shuffle": "the same shuffle=",
    "a look": "Call loader.set_epoch(epoch) on all ranks",
    "rows": "differ in the number of items",
    "files": "Give all ranks the same files",
    "batch size": "steps. Give all ranks the same data, transforms, sampler and batch size",
    "steps": "the same steps=",
    "restored on one": "Load the same state on every rank",
    "own order": "sharded=True",
    "own order, no length": "sharded=True",
    "unseeded order": "seed them equally",
    "own subset": "the wrapped Subset",
    "own length": "items from the wrapped Again",
    "rows, filter, drop": "differ in the number of items",
    "seed, filter, drop": "differ in the seed",
    "seed, endless": "differ in the seed",
    **dict.fromkeys(["own iterable", "own generator", "own tensors", "own list", "own dataset"], "sharded=True"),
    **dict.fromkeys(["own dataset, augmented", "own dataset, processes", "own list, numbered alike"], "sharded=True"),
}
WARNINGS = {
    "augmented, no ids": "by augmentation alone",
    "own draws": "other indices in order=",
    "own draws, no length": "other indices in order=",
    "weighted": "other indices in order=",
    "balanced": "differ in the seed",
}
HARMLESS = {
    **dict.fromkeys(["plain", "seed, no shuffle", "seed, sharded", "preview", "augmented", "own groups", "pool"], ALL),
    **dict.fromkeys(["seed, filter", "a look, no shuffle", "a look, set_epoch", "preview alike"], KEPT),
    **dict.fromkeys(["augmented dataset", "seeded by rank", "preview, other seed", "preview, other iterable"], ALL),
    "preview, other batches": KEPT,
    "lopsided": set(range(460, 1000)),
    "short share": ALL,
}


@pytest.mark.parametrize("name", ERRORS)
def test_a_difference_that_loses_rows_or_steps_is_an_error_on_both_ranks(two, name):
    assert ERRORS[name] in two[0][name]["error"]
    assert two[0][name]["error"] == two[1][name]["error"]


@pytest.mark.parametrize("name", WARNINGS)
def test_a_difference_that_may_be_harmless_is_a_warning(two, name):
    assert [rank[name]["error"] for rank in two] == [None, None]
    assert two[0][name]["steps"] == two[1][name]["steps"] > 0
    assert any(WARNINGS[name] in message for rank in two for message in rank[name]["warnings"])


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_difference_loses_no_row_and_fill_gives_none_a_third_time(two, name):
    assert [(rank[name]["error"], rank[name]["warnings"]) for rank in two] == [(None, [])] * 2
    counts = Counter(i for rank in two for i in rank[name]["ids"])
    assert set(counts) == HARMLESS[name]
    assert max(counts.values()) <= 2


def test_ranks_whose_shares_have_other_groups_reach_the_weights_together(two):
    assert [(rank["other groups"]["error"], rank["other groups"]["warnings"]) for rank in two] == [(None, [])] * 2
    counts = Counter(i // 250 for rank in two for i in rank["other groups"]["ids"])
    assert len(counts) == 4 and min(counts.values()) > 200


def test_random_differences_are_named_or_lose_nothing(two):
    outcomes = Counter()
    for first, second in zip(two[0]["random"], two[1]["random"], strict=True):
        named = any(rank["error"] or rank["warnings"] for rank in (first, second))
        outcomes[named] += 1
        assert not named or first["case"]["difference"], first
        if not named:
            assert set(first["ids"] + second["ids"]) == set(first["expected"]), first["case"]
            assert first["steps"] == second["steps"] or first["case"]["uneven"] == "exact", first["case"]
    assert min(outcomes[True], outcomes[False]) > 10


@pytest.mark.parametrize("name", ["plain", "exact", "steps", "after a look by all", "async"])
def test_a_whole_pass_that_no_peer_joins_is_an_error(two, name):
    assert "rank 1 has not begun this pass within 0.2 s" in two[0]["alone"][name]
    assert "Ranks(0, 1)" in two[0]["alone"][name]


def test_the_wait_for_peers_ends_with_a_cancellation_or_ctrl_c(two):
    assert two[0]["alone"]["cancelled"] == two[0]["alone"]["interrupted"] == 50


def test_an_iterable_that_numbers_its_own_items_alike_is_an_error(two):
    assert any("sharded=True" in (rank["own iterable, numbered alike"]["error"] or "") for rank in two)


def test_training_and_validation_with_new_loaders_in_each_epoch_lose_nothing(two):
    for first, second in zip(two[0]["training"], two[1]["training"], strict=True):
        assert set(first + second) == KEPT


def test_a_peer_that_has_joined_may_be_slow_or_break_off(two):
    assert [rank["joined"] for rank in two] == [[50, 50], [50, 3]]


def test_the_stores_keys_do_not_pile_up(two):
    assert max(two[0]["keys"][8:]) <= max(two[0]["keys"][2:6]) + 4


def test_drop_does_not_map_the_rest_of_a_share(two):
    assert [rank["drop"][0] for rank in two] == [10, 10]
    assert two[1]["drop"][1] < 2000


@pytest.mark.parametrize(
    "fails_at", [3, pytest.param(-1, marks=pytest.mark.thorough)], ids=["in a pass", "before its first pass"]
)
def test_two_torchrun_agents_go_on_after_one_has_restarted(tmp_path, fails_at):
    options = [
        "--nnodes=2",
        "--max-restarts=1",
        "--monitor-interval=0.1",
        "--local-addr=127.0.0.1",
        "--rdzv-backend=c10d",
    ]
    options += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-conf=last_call_timeout=1"]
    script = Path(__file__).with_name("job_restart.py")
    command = [sys.executable, "-m", "torch.distributed.run", *options, str(script), str(tmp_path), str(fails_at)]
    agents = [subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    try:
        errors = [agent.communicate(timeout=120)[1] for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0, 0], "\n".join(each[-3000:] for each in errors)
    ranks = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2)]
    assert {rank["restarts"] for rank in ranks} == {"0", "1"}
    assert ranks[0]["steps"] == ranks[1]["steps"]
    assert {i for rank in ranks for i in rank["ids"]} == {i for i in range(350) if i % 3}
