"""`Loader.origins()` names the stored row of each delivered sample."""

import json

import numpy as np
import pytest

import streamload as sl
from tests.cases import Items, Pairs, Stateful
from tests.storage.server import Server
from tests.support import FORMATS, samples, write

ROWS = samples(240)
SAMPLERS = {
    "batch": lambda: sl.BatchSampler(7, last_batch="fill"),
    "bucket": lambda: sl.BucketSampler("tokens", max_tokens=90),
    "group": lambda: sl.GroupSampler("group", 7),
    "balanced": lambda: sl.BalancedSampler("group", batch_size=7),
    "own": Pairs,
    "pack": lambda: sl.PackSampler("tokens", length=64, batch_size=2, keep="id", last_batch="fill"),
    "split": lambda: sl.PackSampler("tokens", length=8, batch_size=3, split=True, eos=8, keep="id"),
}


def assert_named(loader, expected):
    """`expected` gives the origin of a sample's id."""
    count = 0
    for batch in loader:
        assert loader.origins() == [expected(int(each)) for each in batch["id"]]
        count += 1
    assert count > 1


def in_shards(folder, source=0):
    paths = sorted(map(str, folder.iterdir()))
    return lambda id_: (source, paths[id_ // 80], id_ % 80)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_sampler_behind_a_map_and_a_filter(tmp_path, sampler):
    folder = write(tmp_path, ROWS, shards=3)
    data = sl.read(folder).filter(lambda row: row["id"] % 5).map(dict)
    assert_named(sl.Loader(data, sampler=SAMPLERS[sampler](), shuffle=True, pool=6000), in_shards(folder))


@pytest.mark.parametrize("format", [each for each in FORMATS if not each.startswith("tar")])
@pytest.mark.parametrize("rank", [0, 1])
def test_every_format_on_two_ranks(tmp_path, format, rank):
    folder = write(tmp_path, ROWS, format, shards=3)
    loader = sl.Loader(sl.read(folder), batch_size=9, shuffle=True, pool=6000, ranks=sl.Ranks(rank, 2, uneven="exact"))
    assert_named(loader, in_shards(folder))


def test_lines_that_were_read_from_the_middle_of_a_remote_file_are_counted(tmp_path):
    rows = [{"id": number, "text": "x" * (number % 700)} for number in range(3000)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with Server(tmp_path) as server:
        for name in (str(tmp_path / "a.jsonl"), f"{server.url}/a.jsonl"):
            loader = sl.Loader(sl.read(name), batch_size=500, shuffle=True, pool=200_000)
            assert_named(loader, lambda id_, name=name: (0, name, id_))


@pytest.mark.parametrize(
    "data",
    [
        lambda: ROWS,
        Items,
        lambda: sl.wrap(Items(), order=range(200, 0, -3)),
        lambda: sl.wrap(Stateful()),
        lambda: sl.wrap(ROWS).split(0.5)[1],
        lambda: sl.wrap(ROWS).filter(lambda row: row["id"] % 3, late=True).map(dict, late=True),
        lambda: sl.wrap(ROWS).map(dict, batched=True),
    ],
)
def test_wrapped_data_has_no_shard(data):
    assert_named(sl.Loader(data(), batch_size=9, shuffle=True), lambda id_: (0, None, id_))


@pytest.mark.parametrize("late", [False, True])
def test_the_batches_of_a_batch_sampler(late):
    data = sl.wrap(ROWS, batches=[[5, 3], [9, 200, 1], [7]])
    assert_named(sl.Loader(data.map(list, late=True) if late else data), lambda id_: (0, None, id_))


def test_a_batch_that_collation_sorts():
    collate = sl.Collate({"id": sl.Stack(), "tokens": sl.Pad()}, sort_by="tokens")
    assert_named(sl.Loader(ROWS, batch_size=9, collate=collate), lambda id_: (0, None, id_))


@pytest.mark.parametrize("late", [False, True])
def test_a_mix_names_its_sources_also_after_a_restore(tmp_path, late):
    folder = write(tmp_path, ROWS, shards=3)
    others = sl.wrap([{**row, "id": 1000 + row["id"]} for row in ROWS[:50]])

    def loader():
        data = sl.mix({"web": sl.read(folder), "code": others}, weights={"web": 1, "code": 1}, stop="all")
        data = data.filter(lambda row: row["id"] % 7, late=late)
        return sl.Loader(data, batch_size=9, shuffle=True, pool=6000)

    next(iter(first := loader()))
    (second := loader()).load_state_dict(first.state_dict())
    assert_named(second, lambda id_: in_shards(folder, "web")(id_) if id_ < 1000 else ("code", None, id_ - 1000))


def test_windows_name_the_row_that_they_begin_in(tmp_path):
    folder = write(tmp_path, ROWS, shards=3)
    loader = sl.Loader(sl.read(folder).select("id").windows(4), batch_size=9, shuffle=True)
    for batch in loader:
        assert loader.origins() == list(map(in_shards(folder), batch["id"][:, 0].tolist()))
    along = sl.read(folder).select("id", "tokens").windows(2, along="tokens")
    assert_named(sl.Loader(along, batch_size=9, shuffle=True), in_shards(folder))


@pytest.mark.parametrize("options", [{"split": True}, {"eos": 0}, {"eos": 0, "split": True}, None])
def test_a_flat_token_file_is_one_row_in_which_each_sample_has_its_start(tmp_path, options):
    np.save(path := tmp_path / "a.npy", tokens := np.arange(5000, dtype=np.uint16) * (np.arange(5000) % 7 != 6))
    data = sl.read(path).windows(8, stride=5, along="tokens") if options is None else sl.read(path)
    sampler = sl.BatchSampler(9) if options is None else sl.PackSampler("tokens", length=10, batch_size=9, **options)
    for batch in (loader := sl.Loader(data, sampler=sampler, shuffle=True, pool=4000)):
        assert set(loader.origins()) == {(0, str(path), 0)}
        firsts = batch["tokens"][:, 0] if options is None else batch["tokens"][batch["position_ids"] == 0]
        found = tokens[[origin.start for origin in loader.origins()]]
        assert found[found > 0].tolist() == firsts[firsts > 0].tolist()


def test_files_are_named_by_their_paths(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.jpg").write_bytes(b"x")
    loader = sl.Loader(sl.files(tmp_path), batch_size=3, shuffle=True)
    (batch,) = loader
    assert loader.origins() == [(0, path, 0) for path in batch["path"]]


def test_before_any_batch_there_are_none():
    with pytest.raises(RuntimeError, match="has not given one yet"):
        sl.Loader(ROWS, batch_size=2).origins()
