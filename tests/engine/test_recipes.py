"""Mixes by size, with a temperature, a schedule and a cap on repeats, and the totals that a state keeps."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamload as sl
from tests.support import THOROUGH, batches, ids, through_json, write


def rows(first, count, length=4):
    return [{"id": i, "tokens": [i + 1] * (1 + i % length)} for i in range(first, first + count)]


A, B, C = rows(0, 400), rows(1000, 100, 9), rows(2000, 10)
SOURCES = {"a": A, "b": B, "c": C}


def only(name):
    return {each: float(each == name) for each in SOURCES}


def sources_of(batch):
    return {"abc"[token // 1000] for row in batch["tokens"][2] for token in row if token}


@pytest.mark.parametrize(("by", "temperature"), [(None, 1), (None, 2), ("tokens", 1), ("tokens", 0.5)])
def test_sizes_and_a_temperature_give_the_weights(tmp_path, by, temperature):
    np.save(tmp_path / "flat.npy", np.ones(77, np.uint16))
    sources = [sl.read(write(tmp_path / "a", A)), sl.wrap(B).filter(lambda row: row["id"] % 2), tmp_path / "flat.npy"]
    sizes = np.array([sum(len(row["tokens"]) for row in own) for own in (A, B[1::2])] + [77] if by else [400, 50, 8])
    if by is None:
        with pytest.raises(ValueError, match="source 2 is flat token files"):
            sl.mix(sources, weights="size")
        sources[2] = sl.read(sources[2]).windows(70, along="tokens")
    expected = sizes ** (1 / temperature)
    mixed = sl.mix(sources, weights="size", by=by, temperature=temperature)
    assert [branch.weight for branch in mixed.branches] == pytest.approx(expected / expected.sum())


SAMPLERS = [
    sl.BatchSampler(5, last_batch="drop"),
    sl.BucketSampler("tokens", max_tokens=24),
    sl.PackSampler("tokens", length=9, batch_size=2),
    sl.PackSampler("tokens", length=5, batch_size=2, split=True),
]


@settings(max_examples=60 if THOROUGH else 15)
@given(
    sampler=st.sampled_from(SAMPLERS),
    schedule=st.dictionaries(st.integers(0, 30), st.sampled_from("abc"), min_size=1, max_size=6),
    options=st.fixed_dictionaries({"shuffle": st.booleans(), "pool": st.sampled_from([2000, 10**6])}),
    stop=st.integers(1, 11),
)
def test_a_schedule_holds_from_its_exact_step_over_passes_and_restores(sampler, schedule, options, stop):
    def make():
        entries = {step: only(name) for step, name in schedule.items()}
        data = sl.mix(SOURCES, weights=only("a"), by="tokens", stop="never", schedule=entries)
        return sl.Loader(data, sampler=sampler, steps=12, **options)

    whole, broken, restored = make(), make(), make()
    expected = [batch for _ in range(3) for batch in batches(whole)]
    due = [({0: "a"} | schedule)[max(each for each in [0, *schedule] if each <= step)] for step in range(36)]
    assert list(map(sources_of, expected)) == [{name} for name in due]
    got = batches(broken) + batches(broken, stop)
    restored.load_state_dict(through_json(broken.state_dict()))
    assert got + batches(restored) + batches(restored) == expected
    assert restored.stats().sources == whole.stats().sources


@pytest.mark.parametrize("sampler", SAMPLERS[1:], ids=["bucket", "pack", "split"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_rows_that_other_weights_leave_in_a_pool_come_later_and_once(sampler, shuffle):
    schedule = {step: {"a": step % 3, "b": 1, "c": step % 2} for step in range(1, 40, 3)} | {41: "size"}
    data = sl.mix(SOURCES, weights="size", stop="all", schedule=schedule, repeats=dict.fromkeys(SOURCES, 1))
    loader = sl.Loader(data, sampler=sampler, shuffle=shuffle, pool=8000)
    count, got = loader.count_batches(), batches(loader)
    tokens = Counter(token for batch in got for row in batch["tokens"][2] for token in row if token)
    assert tokens == Counter(token for row in A + B + C for token in row["tokens"]) and len(got) == count


def test_steps_count_over_epochs_breaks_skips_and_resizes():
    def make(*ranks):
        data = sl.mix({"a": A[:40], "b": B}, weights={"a": 1, "b": 0}, schedule={19: {"a": 0, "b": 1}})
        return sl.Loader(data, batch_size=4, ranks=sl.Ranks(*ranks, uneven="exact"))

    loader = make(0, 1)
    assert len(batches(loader)) + len(batches(loader, 3)) == 13
    loader.skip(2)
    batches(loader, 1)
    for rank in range(2):
        (half := make(rank, 2)).load_state_dict(through_json(loader.state_dict()))
        assert list(map(sources_of, batches(half, 5))) == [{"a"}] * 3 + [{"b"}] * 2


@pytest.mark.parametrize(("options", "small"), [({"stop": "all"}, 48), ({"stop": "never", "repeats": {1: 2}}, 20)])
def test_a_paused_source_keeps_its_place_while_another_runs_out(options, small):
    def make():
        data = sl.mix([A, C], weights=[1, 0], schedule={5: [0, 1], 17: [1, 0]}, **options)
        return sl.Loader(data, batch_size=4, shuffle=True, pool=3000, steps=100)

    seen = ids(make())
    assert sum(i >= 2000 for i in seen) == small and len({i for i in seen if i < 2000}) == 400 - small
    ids(broken := make(), 13)
    (restored := make()).load_state_dict(broken.state_dict())
    assert ids(restored) == seen[52:]


def test_a_restore_may_add_a_schedule():
    def make(**options):
        return sl.Loader(
            sl.mix(SOURCES, weights=only("a"), stop="never", **options), batch_size=4, shuffle=True, steps=20
        )

    seen = ids(before := make(), 5)
    (after := make(schedule={3: only("c"), 4: only("a"), 7: only("b")})).load_state_dict(before.state_dict())
    rest = batches(after)
    assert list(map(sources_of, rest)) == [{"a"}] * 2 + [{"b"}] * 13
    assert not set(seen) & {i for batch in rest for i in batch["id"][2]}


def test_an_entry_for_every_step_still_gives_a_rare_source_its_share():
    schedule = {step: [1, 0.02 + step / 2000] for step in range(150)}
    seen = ids(sl.Loader(sl.mix([A, B], weights=[1, 0], stop="never", schedule=schedule), batch_size=4, steps=150))
    assert sum(i >= 1000 for i in seen) == pytest.approx(sum(4 * b / (a + b) for a, b in schedule.values()), abs=2)


def test_a_mix_inside_a_mix_keeps_its_schedule():
    inner = sl.mix([A, B], weights=[1, 0], schedule={2: [0, 1]})
    got = batches(sl.Loader(sl.mix([inner, C], weights=[1, 0], schedule={3: [0, 1]}), batch_size=4), 4)
    assert list(map(sources_of, got)) == [{"a"}, {"a"}, {"b"}, {"c"}]


class Again:
    def __iter__(self):
        return iter(B)


@pytest.mark.parametrize("kind", ["list", "jsonl", "iterable", "filtered"])
@pytest.mark.parametrize(("repeats", "stop", "worlds"), [(2.3, "all", [1]), (0.5, "never", [3, 2]), (2, "all", [2, 3])])
def test_a_source_gives_no_more_than_its_repeats_over_all_ranks(tmp_path, kind, repeats, stop, worlds):
    small = {
        "list": B,
        "jsonl": write(tmp_path, B, "jsonl"),
        "iterable": Again(),
        "filtered": sl.wrap(rows(1000, 200)).filter(lambda row: row["id"] % 2),
    }[kind]
    data = sl.mix([A, small], weights=[1, 3], stop=stop, repeats={0: 1, 1: repeats})
    seen, states = [], None
    for world in worlds:
        loaders = [
            sl.Loader(data, batch_size=4, shuffle=True, pool=3000, ranks=sl.Ranks(rank, world, uneven="exact"))
            for rank in range(world)
        ]
        for loader in loaders:
            loader.load_state_dict(states or loader.state_dict())
            seen += ids(loader, None if world == worlds[-1] else 3)
        states = [loader.state_dict() for loader in loaders]
    times = Counter(i for i in seen if i >= 1000)
    assert sorted(i for i in seen if i < 1000) == list(range(400))
    assert times.total() == round(100 * repeats) and max(times.values()) == np.ceil(repeats)
    assert sum(loader.stats().sources[1].samples for loader in loaders) == times.total()


def test_with_stop_first_the_cap_ends_the_mix():
    loader = sl.Loader(sl.mix([A, C], weights=[1, 1], repeats={1: 3.55}), batch_size=4)
    seen = ids(loader)
    assert sum(i >= 2000 for i in seen) == 35 and len(seen) in (69, 70, 71)


def test_totals_follow_their_sources_through_a_restore_that_is_not_strict():
    before = sl.Loader(sl.mix({"a": A, "b": B}, weights={"a": 1, "b": 3}), batch_size=4)
    batches(before, 5)
    after = sl.Loader(sl.mix({"c": C, "b": B}, weights={"c": 1, "b": 1}), batch_size=4)
    batches(after, 1)
    after.load_state_dict(before.state_dict(), strict=False)
    assert {name: own.samples for name, own in after.stats().sources.items()} == {"c": 0, "b": 15}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": "sizes"}, ValueError, "numbers or 'size'"),
        ({"temperature": 0}, ValueError, "temperature must be finite and above zero"),
        ({"schedule": [1]}, TypeError, "schedule must be a dict from step to weights"),
        ({"schedule": {-1: only("a")}}, ValueError, "a step of the schedule must be at least 0"),
        ({"schedule": {5: {"a": 1}}}, ValueError, r"'b' has no weight(?s:.*)entry for step 5"),
        ({"repeats": {"d": 2}}, ValueError, "repeats names 'd'"),
        ({"repeats": {"a": 0}}, ValueError, "the repeats of 'a' must be finite and above zero"),
        ({"repeats": {"c": 2}}, ValueError, "'c' can only be read once"),
        ({"weights": "size"}, TypeError, "'c' is an iterator"),
    ],
)
def test_a_wrong_recipe_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        sl.mix(SOURCES | {"c": iter(C)}, **{"weights": only("a")} | options)


@pytest.mark.parametrize(("repeats", "expected"), [(1.5, 10), (2, 20), (4.5, 45)])
def test_a_restore_may_change_the_repeats(repeats, expected):
    def make(cap):
        return sl.Loader(sl.mix([A, C], weights=[1, 1], stop="all", repeats={1: cap}), batch_size=4)

    seen = ids(before := make(3), 2)
    (after := make(repeats)).load_state_dict(before.state_dict())
    assert sum(i >= 2000 for i in seen + ids(after)) == expected
