"""Looking at a data set, and making smaller ones of it, without a loader."""

import itertools
import time

import numpy as np
import pytest
import torch

import streamload as sl
from tests.cases import ROWS, Items, Restarting, Stateful, doubled, noisy
from tests.support import batches, ids, loader_threads, plain, write


def ids_of(samples):
    return [int(sample["id"]) for sample in samples]


@pytest.fixture(params=["parquet", "jsonl.zst", "list", "dataset", "iterable"])
def data(request, tmp_path):
    wrapped = {"list": ROWS, "dataset": Items(), "iterable": Restarting()}
    return (
        sl.wrap(wrapped[request.param]) if request.param in wrapped else sl.read(write(tmp_path, ROWS, request.param))
    )


def test_iteration_gives_every_sample_in_order_on_any_rank(data, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    changed = data.filter(lambda row: row["id"] % 3).map(lambda row: {**row, "twice": 2 * row["id"]}, late=True)
    assert plain(list(data.select("id", "episode"))) == [{"id": row["id"], "episode": row["episode"]} for row in ROWS]
    assert [row["twice"] for row in changed] == [2 * i for i in range(230) if i % 3]
    assert (data.count(), changed.count()) == (230, 153)
    next(iter(changed))
    assert not [thread for thread in loader_threads() if "dataset" not in thread.name]


def test_head_maps_only_what_it_gives(data):
    mapped = []
    seen = data.filter(lambda row: row["id"] % 2).map(lambda row: mapped.append(row["id"]) or row)
    assert ids_of(seen.head(3)) == mapped == [1, 3, 5]
    assert data.head(0) == [] and len(data.head(1000)) == 230


def test_head_agrees_with_iteration_and_the_loader(data):
    random = data.map(noisy, random=True)
    first = next(iter(sl.Loader(random, batch_size=5)))["noise"].tolist()
    assert [row["noise"] for row in random.head()] == first == [row["noise"] for row in itertools.islice(random, 5)]
    assert ids_of(data.map(doubled, batched=True).head(40)) == ids_of(data.map(doubled, batched=True))[:40]


def test_head_opens_no_later_shard(tmp_path):
    write(tmp_path, ROWS)
    (tmp_path / "part-001.parquet").write_bytes(b"damaged")
    assert ids_of(sl.read(tmp_path).head()) == [0, 1, 2, 3, 4]
    assert sl.read(tmp_path).take(20).count() == 20


@pytest.mark.parametrize("make", [lambda: iter(ROWS), Stateful])
def test_head_loses_no_item_of_an_iterator(make):
    data = sl.wrap(make())
    loader = sl.Loader(data, batch_size=4)
    assert ids_of(data.head(3)) == [0, 1, 2] and ids_of(data.head(5)) == [0, 1, 2, 3, 4]
    assert ids(loader) == list(range(230))


def test_count_goes_by_metadata_and_leaves_out_late_maps(tmp_path):
    data = sl.read(write(tmp_path, ROWS))
    assert data.map(lambda row: 1 / 0).count() == 230
    assert data.filter(lambda row: row["id"] < 9).map(lambda row: 1 / 0, late=True).count() == 9
    assert data.filter(lambda row: row["id"] < 9, late=True).count() == 9
    assert sl.mix([data, ROWS[:10]], weights=[1, 1]).count() == len(list(sl.mix([data, ROWS[:10]], weights=[1, 1])))
    for endless in (sl.wrap(iter(ROWS)), sl.mix([data], weights=[1], stop="never")):
        with pytest.raises(TypeError, match="cannot be counted"):
            endless.count()


@pytest.mark.parametrize("n", [0, 76, 100, 500])
def test_take_gives_the_first_samples_however_they_are_loaded(data, n):
    for whole in (data, data.filter(lambda row: row["id"] % 3), data.split(0.3)[0], data.windows(2, along="tokens")):
        first = ids_of(whole)[:n]
        assert ids_of(whole.take(n)) == first and whole.take(n).count() == len(first)
        shares = [
            sl.Loader(whole.take(n), batch_size=8, shuffle=True, ranks=sl.Ranks(r, 2, uneven="exact")) for r in (0, 1)
        ]
        assert sorted(ids(shares[0]) + ids(shares[1])) == first


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_take_has_a_length_and_equal_shares(tmp_path, format):
    first = sl.read(write(tmp_path, ROWS, format)).map(dict).take(100)
    assert [len(ids(sl.Loader(first, batch_size=10, ranks=sl.Ranks(rank, 2)))) for rank in (0, 1)] == [50, 50]
    state = sl.Loader(first, batch_size=10).state_dict()
    with pytest.raises(sl.StateError, match="samples taken was 100 and is 99"):
        sl.Loader(sl.read(tmp_path).map(dict).take(99), batch_size=10).load_state_dict(state)


def test_take_ends_what_has_no_end():
    assert ids(sl.Loader(sl.wrap({"id": i} for i in itertools.count()).take(5), batch_size=2)) == [0, 1, 2, 3, 4]
    endless = sl.mix([ROWS[:3], ROWS[3:5]], weights=[1, 1], stop="never")
    assert sl.Loader(endless.take(20), batch_size=3).count_batches() == 7


def test_select_and_rename(data):
    assert list(data.rename({"id": "group", "group": "id"}).select("group", "id").head(3)[2].items()) == [
        ("group", 2),
        ("id", 4),
    ]
    late = data.map(lambda row: {"meta": {"n": row["id"]}, "x": 1}, late=True).select("meta.n").rename({"meta.n": "id"})
    assert ids(sl.Loader(late, batch_size=50)) == list(range(230))
    with pytest.raises(sl.FieldError, match="'typo'"):
        data.select("typo").head()
    with pytest.raises(sl.FieldError, match="would overwrite the field 'group'"):
        data.rename({"id": "group"}).head()


def test_tuples_can_be_named_and_selected():
    pairs = sl.wrap(torch.utils.data.TensorDataset(torch.arange(4), torch.arange(4) + 10))
    assert plain(pairs.rename({0: "x", 1: "y"}).head(1)) == plain([{"x": torch.tensor(0), "y": torch.tensor(10)}])
    assert pairs.select(1).head(1) == [(10,)]


def test_select_after_read_decodes_only_its_fields(tmp_path):
    with sl.Writer(tmp_path, format="tar") as writer:
        writer.write({"id": 1, "meta": {"a": 1}})
    assert sl.read(tmp_path).split(0.001)[0].select("id").branches[0].source.options.columns == ("id",)


def test_a_renamed_token_file_is_still_read_in_slices(tmp_path):
    np.arange(4096, dtype=np.uint16).tofile(tmp_path / "train.bin")
    data = sl.read(tmp_path, format="uint16", limits=sl.Limits(sample=4000)).rename({"tokens": "input_ids"})
    loader = sl.Loader(data, sampler=sl.PackSampler("input_ids", length=64, batch_size=8, split=True), pool=8000)
    assert torch.cat([batch["input_ids"].flatten() for batch in loader]).tolist() == list(range(4096))


def test_save_runs_the_transforms_once_and_never_doubles_the_data(data, tmp_path):
    random = data.select("id").map(noisy, random=True)
    assert list(random.save(tmp_path / "_saved", format="parquet")) == list(random)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        random.save(tmp_path / "_saved")
    assert random.take(7).save(tmp_path / "_saved", overwrite=True).count() == sl.read(tmp_path / "_saved").count() == 7


def test_repr_shows_the_fields_and_never_fails(tmp_path):
    data = sl.read(write(tmp_path, ROWS)).rename({"id": "key"})
    assert "key      int 0" in repr(data) and f"tokens   int64[{len(ROWS[0]['tokens'])}]" in repr(data)
    assert "ZeroDivisionError" in repr(data.map(lambda row: 1 / 0))
    rows = iter(ROWS)
    assert repr(sl.wrap(rows)) == "Dataset(<the items of a list_iterator>)" and next(rows)["id"] == 0


def test_take_of_a_slow_format_function_has_the_same_blocks_each_time(tmp_path):
    def numbers(file):
        time.sleep(next(pauses))
        yield from ((int(line), 0) for line in file)

    pauses = itertools.cycle([0, 0.06, 0.16])
    (tmp_path / "a.own").write_text("\n".join(map(str, range(500))))
    data = sl.read(tmp_path, format=numbers).take(300)
    loader, restored = (sl.Loader(data, batch_size=10, shuffle=True, pool=4000) for _ in range(2))
    first = batches(loader, 3)
    restored.load_state_dict(loader.state_dict())
    assert sorted(i for batch in first + batches(restored) for i in batch[0][2]) == list(range(300))
