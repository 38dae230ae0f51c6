"""Every promise, on every case."""

import copy
import tempfile
from collections import Counter
from functools import cache
from itertools import zip_longest
from pathlib import Path

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamload as sl
from tests import cases
from tests.support import THOROUGH, batches, contents, plain, through_json, write

FOLDER = tempfile.TemporaryDirectory()
CASES = cases.build(Path(FOLDER.name))
POOL, SMALL_POOL = 12000, 5000
EXACT = [name for name in CASES if name not in cases.INEXACT]
# The ranks' numbers of batches are known ahead in these.
COUNTED = ["parquet", "arrow", "many shards", "large row groups", "batch", "list", "dataset", "order", "batch order"]
COUNTED += ["late map", "async map", "drop last", "balanced", "balanced samples", "steps"]
COUNTED += ["balanced ids", "balanced, augmented", "split dataset", "take", "offset windows", "zip"]
COUNTED += ["per group", "per group ids"]


@pytest.fixture(scope="module", autouse=True)
def _clean_up():
    yield
    FOLDER.cleanup()


def light_tar(format):
    """Half the rows and half the fields, since the shared tar cases are by far the slowest to read."""
    rows = [{"id": row["id"], "tokens": row["tokens"]} for row in cases.ROWS[::2]]
    data = sl.read(write(Path(FOLDER.name, f"light {format}"), rows, format))
    data = data.map(lambda row: {name.removesuffix(".npy"): value for name, value in row.items()})
    return lambda: (data, {"sampler": sl.BucketSampler("tokens", batch_size=6)})


LIGHT = {f"light {format}": light_tar(format) for format in ("tar", "tar.zst")}


def make(name, shuffle=True, pool=POOL, **options):
    data, own = (CASES | LIGHT)[name]()
    return sl.Loader(data, shuffle=shuffle, pool=pool, **own, **options)


@cache
def whole(name, pool):
    return contents(batches(make(name, pool=pool)))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(2)
def test_batches_do_not_depend_on_workers_prefetch_or_the_kind_of_loop(name):
    async def awaited():
        return [plain(batch) async for batch in make(name, workers=5, prefetch=0)]

    expected = batches(make(name))
    assert len(expected) > 5
    assert batches(make(name, workers=1, prefetch=3)) == expected
    assert anyio.run(awaited) == expected


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.sampled(2)
def test_an_epoch_holds_the_same_samples_in_any_order_and_with_any_pool(name):
    unshuffled = contents(batches(make(name, shuffle=False, pool="64MB")))
    assert whole(name, POOL) == whole(name, SMALL_POOL) == unshuffled
    if "windows along" not in name and "pack" not in name:
        assert set(unshuffled.values()) == {1}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_a_chain_of_restores_gives_the_batches_that_would_have_come(name, shuffle):
    unbroken = make(name, shuffle)
    first, second = batches(unbroken), batches(unbroken)
    state, got = make(name, shuffle).state_dict(), []
    for count in [1, 0, len(first) // 3, 2, len(first) // 3, None]:
        loader = make(name, shuffle)
        loader.load_state_dict(through_json(state))
        got += batches(loader, len(first) - len(got) if count is None else count)
        state = loader.state_dict()
    assert got == first
    loader = make(name, shuffle)
    loader.load_state_dict(state)
    assert batches(loader) == []
    after_the_end = make(name, shuffle)
    after_the_end.load_state_dict(loader.state_dict())
    assert batches(after_the_end) == second


@pytest.mark.parametrize("name", ["parquet", "jsonl.zst", "group", "pack split", "episode windows", "mix"])
@pytest.mark.sampled(2)
def test_a_restore_is_exact_at_every_batch(name):
    loader, states, expected = make(name), [], []
    for batch in loader:
        expected.append(plain(batch))
        states.append(loader.state_dict())
    for given_count, state in enumerate(states, 1):
        loader.load_state_dict(state)
        assert batches(loader) == expected[given_count:]


def run_ranks(name, pool, world, states, counts, uneven="exact"):
    given_batches, new_states = [], []
    for rank in range(world):
        loader = make(name, pool=pool, ranks=sl.Ranks(rank, world, uneven=uneven))
        if states:
            loader.load_state_dict(through_json(states))
        given_batches.append(batches(loader, counts[rank % len(counts)]))
        new_states.append(loader.state_dict())
    return given_batches, new_states


@pytest.mark.parametrize("name", [name for name in EXACT if f"light {name}" not in LIGHT] + list(LIGHT))
@pytest.mark.sampled(2)
@settings(max_examples=10 if THOROUGH else 4)
@given(
    pool=st.sampled_from([POOL, SMALL_POOL]),
    stages=st.lists(st.tuples(st.integers(2, 5), st.lists(st.integers(1, 4), min_size=1)), min_size=1, max_size=3),
    last=st.integers(1, 6),
)
def test_any_chain_of_resizes_gives_each_sample_once(name, pool, stages, last):
    states, got = None, []
    for world, counts in [*stages, (last, [None])]:
        if states and all(state["epoch"] for state in states):
            break
        given_batches, new_states = run_ranks(name, pool, world, states, counts)
        same_world = states and len(states) == world
        got += [b for r, own in enumerate(given_batches) for b in own if not (same_world and states[r]["epoch"])]
        states = [states[r] if same_world and states[r]["epoch"] else each for r, each in enumerate(new_states)]
    assert contents(got) == whole(name, pool)


@pytest.mark.parametrize("name", [name for name in EXACT if f"light {name}" not in LIGHT] + list(LIGHT))
@pytest.mark.sampled(2)
def test_another_batch_size_pool_and_world_size_give_each_sample_once(name):
    before, states = run_ranks(name, POOL, 2, None, [2, 3])
    data, options = (LIGHT.get(name) or CASES[name])()
    if "batch_size" in options:
        options["batch_size"] += 3
    elif getattr(options.get("sampler"), "batch_size", None):
        options["sampler"] = copy.copy(options["sampler"])
        options["sampler"].batch_size += 3
    loader = sl.Loader(data, shuffle=True, pool=SMALL_POOL, ranks=sl.Ranks(0, 1), **options)
    assert loader.load_state_dict(through_json(states), strict=False)[-1].endswith("kept exactly.")
    assert contents([*before[0], *before[1], *batches(loader)]) == whole(name, POOL)


@pytest.mark.parametrize("name", COUNTED)
@pytest.mark.parametrize("uneven", ["fill", "drop"])
@pytest.mark.sampled(3)
def test_ranks_with_known_counts_stay_in_step_without_a_process_group(name, uneven):
    before, states = run_ranks(name, POOL, 3, None, [4], uneven)
    after, _ = run_ranks(name, POOL, 7, states, [None], uneven)
    assert len({len(own) for own in after}) == 1
    if name in EXACT:
        got, expected = contents(batch for own in before + after for batch in own), whole(name, POOL)
        assert set(got) == set(expected) if uneven == "fill" else got <= expected
    fresh, _ = run_ranks(name, POOL, 7, None, [None], uneven)
    (steps,) = {len(own) for own in fresh}
    assert {len(make(name, ranks=sl.Ranks(rank, 7, uneven=uneven))) for rank in range(7)} == {steps} != {0}


@pytest.mark.parametrize("name", [name for name in CASES if name not in COUNTED])
@pytest.mark.parametrize("uneven", ["fill", "drop"])
@pytest.mark.sampled(4)
def test_ranks_with_unknown_counts_refuse_to_start_without_a_process_group(name, uneven):
    """tests/distributed shows that they stay in step with one."""
    for rank in range(3):
        with pytest.raises(sl.RankError, match="there is no process group"):
            batches(make(name, ranks=sl.Ranks(rank, 3, uneven=uneven)), 1)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_virtual_ranks_give_the_batches_of_real_ones_in_turn_also_after_a_restore(name):
    real = [batches(make(name, ranks=sl.Ranks(rank, 3, uneven="exact"))) for rank in range(3)]
    first, rest = (make(name, ranks=sl.Ranks(virtual=3, uneven="exact")) for _ in range(2))
    got = batches(first, 4)
    rest.load_state_dict(through_json(first.state_dict()))
    assert got + batches(rest) == [batch for turn in zip_longest(*real) for batch in turn if batch]


@pytest.mark.parametrize("name", CASES)
def test_len_is_exact_or_refused(name):
    loader = make(name)
    try:
        length = len(loader)
    except TypeError:
        assert name not in ("parquet", "arrow", "many shards", "list", "dataset", "drop last", "balanced", "steps")
    else:
        assert length == len(batches(loader))


@pytest.mark.parametrize("name", ["mix", "mix all by tokens"])
@pytest.mark.parametrize("worlds", [(2, 3), (4, 1)])
def test_a_resized_mix_repeats_and_skips_nothing(name, worlds):
    before, states = run_ranks(name, POOL, worlds[0], None, [3])
    after, _ = run_ranks(name, POOL, worlds[1], states, [None])
    got = Counter(i for own in before + after for batch in own for i in batch["id"][2])
    if name == "mix":
        assert set(got.values()) == {1}
    else:
        assert set(got) == {*range(230), *range(2000, 2090), *range(4000, 4090)}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(2)
def test_after_a_skip_come_the_batches_and_origins_that_would_have_come(name):
    def rest(loader, iterator):
        return [(plain(batch), loader.origins()) for batch in iterator]

    expected = rest(loader := make(name), loader)
    (loader := make(name, prefetch=0)).skip(1)
    iterator = iter(loader)
    assert plain(next(iterator)) == expected[1][0]
    loader.skip(count := len(expected) // 2 - 1)
    assert rest(loader, iterator) == expected[2 + count :]
