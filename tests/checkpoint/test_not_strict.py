"""`load_state_dict(strict=False)`: what it says, and the cases that the random chains of changes leave out."""

import pickle
import shutil
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import streamload as sl
from tests.cases import Pairs, Stateful
from tests.support import batches, ids, samples, through_json, write

EXACT = "The place in this epoch is kept exactly."
ROWS = samples(600)
ALL = list(range(600))


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "data", ROWS, shards=6)


def loader_of(data, **options):
    sizes = {} if "sampler" in options else {"batch_size": 8}
    return sl.Loader(data, **{**sizes, "shuffle": True, "pool": 12_000, **options})


def begun(data, count=20, **options):
    """The ids of the first batches, and the state after them."""
    with loader_of(data, **options) as loader:
        return ids(loader, count), through_json(loader.state_dict())


def add_shard(folder, first=600):
    rows = [{**row, "id": first + number} for number, row in enumerate(samples(100))]
    shutil.move(next(write(folder.parent / "new", rows, shards=1).iterdir()), folder / f"a-{first}.parquet")


def test_the_strict_refusal_names_the_option(folder):
    _, state = begun(folder)
    with pytest.raises(sl.StateError, match=r"batch_size was 8 and is 9.*strict=False"):
        loader_of(folder, batch_size=9).load_state_dict(state)


def test_if_nothing_differs_it_says_nothing_and_gives_the_same_batches(folder):
    _, state = begun(folder)
    strict, lenient = loader_of(folder), loader_of(shutil.copytree(folder, folder.parent / "moved"))
    assert strict.load_state_dict(state) == lenient.load_state_dict(state, strict=False) == []
    assert batches(lenient) == batches(strict)


def test_it_tells_that_data_which_was_taken_away_and_is_back_comes_again(folder):
    _, state = begun(folder)
    (smaller := loader_of(sl.read(folder).take(150))).load_state_dict(state, strict=False)
    ids(smaller, 1)
    report = loader_of(folder).load_state_dict(through_json(smaller.state_dict()), strict=False)
    assert report[-1] == "Data was taken away earlier in this epoch. Any of that which is back comes again whole."


def test_it_tells_that_the_rows_which_a_former_filter_has_rejected_stay_out(folder):
    _, state = begun(sl.read(folder).filter(lambda row: row["id"] % 2))
    assert "a filter has rejected" in loader_of(folder).load_state_dict(state, strict=False)[-2]


def test_it_names_each_difference_and_the_next_epoch_is_as_for_a_new_loader(folder):
    seen, state = begun(folder)
    add_shard(folder)
    (folder / "part-002.parquet").unlink()
    loader = loader_of(moved := shutil.copytree(folder, folder.parent / "moved"), batch_size=9)
    assert loader.load_state_dict(state, strict=False) == [
        "The sampler's batch_size was 8 and is 9.",
        "The data has gained 1 shard (moved/a-600.parquet).",
        "The data no longer has 1 shard (data/part-002.parquet).",
        "If the new shards hold rows of the old ones, as after a table's compaction, those come again.",
        EXACT,
    ]
    copied = pickle.loads(pickle.dumps(loader))
    assert sorted(rest := ids(loader)) == sorted(set(range(700)) - set(range(200, 300)) - set(seen))
    assert ids(copied) == rest
    (fresh := loader_of(moved, batch_size=9)).set_epoch(1)
    assert ids(loader) == ids(fresh)


def test_a_state_from_an_epochs_end_takes_a_new_shard(folder):
    _, state = begun(folder, None)
    add_shard(folder)
    loader = loader_of(folder)
    assert len(loader.load_state_dict(state, strict=False)) == 1
    assert (loader.epoch, sorted(ids(loader))) == (1, list(range(700)))


def test_added_shards_are_shuffled_in_and_without_a_shuffle_they_follow(folder):
    shuffled, in_order = begun(folder, 2)[1], begun(folder, 2, shuffle=False)[1]
    add_shard(folder)
    (loader := loader_of(folder)).load_state_dict(shuffled, strict=False)
    assert 0.3 < np.mean(np.flatnonzero(np.array(rest := ids(loader)) >= 600)) / len(rest) < 0.8
    (loader := loader_of(folder, shuffle=False)).load_state_dict(in_order, strict=False)
    assert ids(loader) == list(range(16, 700))


@pytest.mark.parametrize("uneven", ["fill", "drop"])
@pytest.mark.parametrize("world", [2, 3])
def test_ranks_stay_in_step(folder, uneven, world):
    seen, states = zip(*(begun(folder, 9, ranks=sl.Ranks(rank, 2, uneven=uneven)) for rank in range(2)), strict=True)
    add_shard(folder)
    (folder / "part-000.parquet").unlink()
    loaders = [loader_of(folder, batch_size=5, ranks=sl.Ranks(rank, world, uneven=uneven)) for rank in range(world)]
    with pytest.raises(sl.StateError, match="a list of every rank's state"):
        loaders[0].load_state_dict(states[0], strict=False)
    assert all(loader.load_state_dict(states, strict=False)[-1] == EXACT for loader in loaders)
    given = [[batch["id"].tolist() for batch in loader] for loader in loaders]
    assert len(set(map(len, given))) == 1
    rest, left = [i for own in given for batch in own for i in batch], set(range(100, 700)).difference(*seen)
    assert len(left) - 5 * world <= len(rest) <= len(left) + 5 * world
    assert left <= set(rest) if uneven == "fill" else len(set(rest) & left) == len(rest)


@pytest.mark.parametrize(("before", "after"), [(None, 7), (30, None), (30, 7)])
def test_steps_may_come_go_and_change(folder, before, after):
    with loader_of(folder, steps=before) as loader:
        seen = ids(loader) + ids(loader, 10) if before else ids(loader, 40)
        state = loader.state_dict()
    with loader_of(folder, steps=after, batch_size=10) as loader:
        loader.load_state_dict(state, strict=False)
        rest = [i for _ in range(6 if after else 1) for i in ids(loader)]
    assert sorted(seen + rest[:280]) == ALL


def test_ranks_in_two_epochs_each_keep_their_place(folder):
    def run(world, steps, states, batch_size):
        seen, saved = Counter(), []
        for rank in range(world):
            data = sl.read(folder).filter(lambda row: row["id"] < 350 or row["id"] % 2)
            with loader_of(data, ranks=sl.Ranks(rank, world), steps=steps, batch_size=batch_size, shuffle=False) as own:
                assert not states or own.load_state_dict(states, strict=False)[-1] == EXACT
                seen.update(ids(own))
                saved.append(own.state_dict())
        return seen, saved

    seen, states = run(2, 50, None, 5)  # The ranks have 300 and 175 rows.
    add_shard(folder)
    rows = [i for i in range(700) if i < 350 or i % 2]
    assert seen + run(1, 2 * len(rows) - seen.total(), states, 1)[0] == Counter(rows * 2)


def test_a_changed_filter_is_noticed_and_loses_nothing(folder):
    seen, state = begun(sl.read(folder).filter(lambda row: row["id"] % 2), 3)
    loader = loader_of(sl.read(folder).filter(lambda row: row["id"] % 3))
    assert loader.load_state_dict(state, strict=False)[0].startswith("A function or the data gives other rows")
    rest = ids(loader)
    assert len(set(seen + rest)) == len(seen + rest)
    assert {i for i in ALL if i % 2 and i % 3} <= {*seen, *rest}


def test_an_open_pool_is_exact_without_its_shards(folder):
    seen, state = begun(folder, pool="1MB")
    (folder / "part-005.parquet").unlink()
    loader = loader_of(folder)
    assert loader.load_state_dict(state, strict=False)[-1] == EXACT
    assert sorted(ids(loader)) == sorted(set(range(500)) - set(seen))


@pytest.mark.parametrize("sampler", [sl.BucketSampler("tokens", max_tokens=90), sl.GroupSampler("group", 5), Pairs()])
def test_the_pool_of_a_former_sampler_is_exact(folder, sampler):
    seen, state = begun(folder, sampler=sampler)
    add_shard(folder)
    loader = loader_of(folder, pool=5000)
    assert loader.load_state_dict(state, strict=False)[-1] == EXACT
    assert sorted(seen + ids(loader)) == list(range(700))


def test_other_windows_lose_no_row_on_any_rank(folder):
    def windows(size):
        return sl.read(folder).windows(size, stride=size, along="tokens", partial=True)

    seen, states = zip(*(begun(windows(4), 30, ranks=sl.Ranks(r, 3, uneven="exact")) for r in range(3)), strict=True)
    loader = loader_of(windows(7), ranks=sl.Ranks(0, 1, uneven="exact"))
    assert "half-used blocks come again" in loader.load_state_dict(states, strict=False)[-1]
    old, new = Counter(i for own in seen for i in own), Counter(ids(loader))
    assert all(
        old[row["id"]] * 4 >= len(row["tokens"]) or new[row["id"]] == -(-len(row["tokens"]) // 7) for row in ROWS
    )
    assert len(new) < 600


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_flat_token_file_is_packed_to_another_length(tmp_path, shuffle):
    def tokens(length, count, state=None):
        sampler = sl.PackSampler("tokens", length=length, batch_size=3, split=True)
        loader = loader_of(sl.read(tmp_path, format="uint16"), sampler=sampler, shuffle=shuffle, pool=8000)
        assert not state or loader.load_state_dict(state, strict=False)[-1] == EXACT
        given = [token for batch in islice(loader, count) for token in batch["tokens"].flatten().tolist() if token]
        return given, loader.state_dict()

    np.arange(1, 20_001, dtype=np.uint16).tofile(tmp_path / "1.bin")
    first, state = tokens(32, 50)
    np.arange(20_001, 25_001, dtype=np.uint16).tofile(tmp_path / "0.bin")
    second, state = tokens(50, 30, state)
    assert sorted(first + second + tokens(20, None, state)[0]) == list(range(1, 25_001))


@pytest.mark.parametrize("make", [lambda: iter(ROWS), lambda: (row for row in ROWS), Stateful, lambda: ROWS])
def test_wrapped_data_takes_another_batch_size(make):
    seen, state = begun(make())
    loader = loader_of(make(), batch_size=5)
    assert loader.load_state_dict(state, strict=False)[-1] == EXACT
    seen += ids(loader, 3)
    (again := loader_of(make(), batch_size=5)).load_state_dict(loader.state_dict())
    assert sorted(seen + ids(again)) == sorted(row["id"] for row in make())


def test_a_mix_ends_where_it_would_have_under_another_batch_size(folder):
    def data():
        return sl.mix([sl.read(folder), [{**row, "id": 600 + row["id"]} for row in ROWS[:150]]], weights=[2, 1])

    _, state = begun(data())
    (same := loader_of(data())).load_state_dict(state)
    (other := loader_of(data(), batch_size=3)).load_state_dict(state, strict=False)
    assert sorted(ids(other)) == sorted(ids(same))


def test_a_source_becomes_part_of_a_mix_and_leaves_it_again(folder):
    seen, state = begun(folder)
    extra = [{**row, "id": 600 + row["id"]} for row in ROWS]
    loader = loader_of(sl.mix({"extra": extra, "web": sl.read(folder)}, weights={"web": 1, "extra": 1}))
    assert "Source 'extra' is new." in loader.load_state_dict(state, strict=False)
    seen += (mixed := ids(loader, 20))
    assert 60 < sum(i >= 600 for i in mixed) < 100
    report = (alone := loader_of(folder)).load_state_dict(loader.state_dict(), strict=False)
    assert "The former source 'extra' is gone." in report
    assert sorted(i for i in seen + ids(alone) if i < 600) == ALL


def test_a_list_with_other_items_begins_anew():
    _, state = begun(ROWS[:500])
    loader = loader_of(ROWS)
    assert "begins the epoch anew" in loader.load_state_dict(state, strict=False)[-1]
    assert sorted(ids(loader)) == ALL


@pytest.mark.parametrize("samples", [None, 400])
def test_the_draws_that_were_left_are_made_anew(folder, samples):
    seen, state = begun(folder, sampler=sl.BalancedSampler("group", 8, samples=samples), pool="1MB")
    loader = loader_of(folder, sampler=sl.BalancedSampler("group", 5, samples=samples), pool="1MB")
    loader.load_state_dict(state, strict=False)
    assert len(seen + ids(loader)) == (samples or 600)


def test_each_ranks_own_source_keeps_its_place():
    def own(rank, **options):
        return {"data": sl.wrap(ROWS[rank::2], sharded=True), "ranks": sl.Ranks(rank, 2, uneven="exact"), **options}

    seen, states = zip(*(begun(**own(rank)) for rank in range(2)), strict=True)
    for rank in range(2):
        loader = loader_of(**own(rank, batch_size=3))
        assert loader.load_state_dict(states, strict=False)[-1] == EXACT
        assert sorted(seen[rank] + ids(loader)) == ALL[rank::2]


@pytest.mark.parametrize("eos", [0, 7])
def test_the_documents_of_a_flat_file_keep_their_place_unless_eos_changes(tmp_path, eos):
    np.save(
        path := tmp_path / "a.npy", np.array([[10 + number] * 5 + [0] for number in range(3000)], np.uint16).ravel()
    )

    def documents(loader, count=None):
        return [each for batch in islice(loader, count) for each in batch["tokens"].unique().tolist() if each]

    with loader_of(sl.read(path), sampler=sl.PackSampler("tokens", length=12, batch_size=4, eos=0)) as loader:
        seen, state = documents(loader, 50), through_json(loader.state_dict())
    loader = loader_of(sl.read(path), sampler=sl.PackSampler("tokens", length=30, batch_size=3, eos=eos, split=True))
    report = loader.load_state_dict(state, strict=False)
    assert report[-1] == EXACT if not eos else "begins the epoch anew" in " ".join(report)
    assert sorted(documents(loader) + seen * (not eos)) == list(range(10, 3010))


def test_other_files_of_the_same_names_and_sizes_are_not_taken_for_the_old_ones(tmp_path):
    def loader(name, files, first):
        (tmp_path / name).mkdir()
        for number in range(files):
            np.arange(first + 800 * number, first + 800 * (number + 1), dtype=np.uint16).tofile(
                tmp_path / name / f"{number}.bin"
            )
        return loader_of(sl.read(tmp_path / name, format="uint16").windows(8, stride=8, along="tokens"))

    with loader("web", 4, 0) as old:
        list(islice(old, 25))
        state = old.state_dict()
    new = loader("edu", 5, 9000)
    assert "begins the epoch anew" in new.load_state_dict(state, strict=False)[-1]
    assert sorted(token for batch in new for token in batch["tokens"].flatten().tolist()) == list(range(9000, 13000))


def test_a_shard_that_changes_its_source_is_said_to_come_again(folder):
    paths = sorted(folder.iterdir())
    _, state = begun(sl.mix({"a": sl.read(paths[:3]), "b": sl.read(paths[3:])}, weights={"a": 1, "b": 1}))
    report = loader_of(sl.mix({"a": sl.read(paths)}, weights={"a": 1})).load_state_dict(state, strict=False)
    assert "counts 3 shards" in report[-1]
    assert "comes again" in report[-1]


def test_it_tells_of_a_pending_skip_and_of_a_pass_that_is_over(folder):
    with loader_of(folder, steps=50) as loader:
        ids(loader, 20)
        loader.skip(3)
        state = loader.state_dict()
    report = " ".join(loader_of(folder, steps=10, batch_size=9).load_state_dict(state, strict=False))
    assert "3 batches are yet to be skipped" in report
    assert "has had 20 steps, so it is over" in report


def test_the_strict_refusal_names_the_sources(folder):
    _, state = begun(sl.mix({"a": sl.read(folder)}, weights={"a": 1}))
    with pytest.raises(sl.StateError, match=r"arguments: the sources were \['a'\] and are \['b', 'a'\]\. If"):
        loader_of(sl.mix({"b": ROWS, "a": sl.read(folder)}, weights={"a": 1, "b": 1})).load_state_dict(state)
