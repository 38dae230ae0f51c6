"""`Dataset.split` holds the same samples out, however the data is loaded."""

import shutil

import numpy as np
import pytest

import streamload as sl
from streamload.engine import settings
from tests.cases import doubled
from tests.support import ids, samples, write

ROWS = samples(2000, longest=3)


def ids_of(data):
    return [int(sample["id"]) for sample in data]


@pytest.mark.parametrize("format", ["parquet", "jsonl", "list"])
@pytest.mark.parametrize("by", [None, "id"])
def test_the_sides_are_disjoint_complete_and_the_same_in_every_epoch(tmp_path, monkeypatch, format, by):
    # A large source of JSON Lines would go by offsets in a shuffle, and by rows without one.
    monkeypatch.setattr(settings, "_MOST_NUMBERED_BYTES", 0)
    data = sl.wrap(ROWS) if format == "list" else sl.read(write(tmp_path, ROWS, format, group=200))
    rest, part = map(ids_of, sides := data.split(0.1, by=by))
    assert sorted(rest + part) == list(range(2000)) and 160 < len(part) < 240
    for side, expected in zip(sides, (rest, part), strict=True):
        ranks = [sl.Ranks(rank, 2, uneven="exact") for rank in (0, 1)]
        loaders = [sl.Loader(side, batch_size=64, shuffle=True, seed=5, pool=40_000, ranks=each) for each in ranks]
        for _ in range(2):
            assert sorted(ids(loaders[0]) + ids(loaders[1])) == expected
    assert ids_of(data.split(0.1, by=by, seed=1)[1]) != part


def test_the_hashes_never_change(tmp_path):
    words = sl.wrap([{"id": i, "word": f"w{i}"} for i in range(40)])
    found = [
        ids_of(side[1])
        for side in (sl.read(write(tmp_path, ROWS[:40])).split(0.1), words.split(0.1), words.split(0.3, by="word"))
    ]
    assert found == [[3, 16, 34, 37], [4, 32], [3, 4, 7, 8, 9, 12, 13, 20, 26, 29, 37]]


def test_moved_and_added_shards_change_nothing(tmp_path):
    before = ids_of(sl.read(write(tmp_path / "a", ROWS)).split(0.1)[1])
    shutil.move(tmp_path / "a", tmp_path / "b")
    write(tmp_path / "b" / "0-new", [{**row, "id": 5000} for row in ROWS])
    assert [i for i in ids_of(sl.read(tmp_path / "b").split(0.1)[1]) if i != 5000] == before
    assert ids_of(sl.read(tmp_path / "b" / "part-*.parquet").split(0.1)[1]) == before


def test_a_value_has_one_side_in_every_format_and_type(tmp_path):
    stored = sl.read(write(tmp_path / "a", ROWS)), sl.read(write(tmp_path / "b", ROWS[::-1], "jsonl"))
    floats = sl.wrap([{**row, "episode": float(row["episode"])} for row in ROWS])
    parts = [sorted(ids_of(data.split(0.3, by="episode")[1])) for data in (*stored, floats)]
    episodes = {ROWS[i]["episode"] for i in parts[0]}
    assert parts[0] == parts[1] == parts[2] == [row["id"] for row in ROWS if row["episode"] in episodes]
    with pytest.raises(sl.FieldError, match="split cannot go by a object"):
        floats.split(0.3, by=lambda row: object())[0].head()


@pytest.mark.parametrize("by", [None, "id"])
def test_a_second_split_is_independent_of_the_first(by):
    rest, test = sl.wrap(ROWS).split(0.1, by=by)
    train, validation = rest.split(0.1, by=by)
    assert 140 < validation.count() < 220 and train.count() + validation.count() + test.count() == 2000


def test_the_other_side_is_neither_loaded_nor_mapped(tmp_path):
    class Watched:
        def __len__(self):
            return len(ROWS)

        def __getitem__(self, index):
            return watch(ROWS[index])

    def watch(row):
        seen.append(row["id"])
        return row

    for data in (sl.wrap(Watched()), sl.read(write(tmp_path, ROWS)).map(watch)):
        seen = []
        assert ids(sl.Loader(data.split(0.1)[1], batch_size=8)) == sorted(seen)
    assert len(sl.Loader(sl.wrap(Watched()).split(0.1)[1], batch_size=1)) == sl.wrap(ROWS).split(0.1)[1].count()


def test_a_batched_map_before_it_does_not_move_rows(tmp_path):
    rows = [{**row, "id": row["id"] % 1000} for row in ROWS[:1000]]
    part = sl.read(write(tmp_path, rows, group=500)).map(doubled, batched=True).split(0.2)[1]
    assert sorted(ids(sl.Loader(part, batch_size=9, pool=5000))) == sorted(ids_of(part))


def test_windows_over_rows_are_cut_before_it(tmp_path):
    windows = sl.read(write(tmp_path, ROWS), columns=["id"]).windows(3, stride=3)
    sides = [[row["id"].tolist() for row in side] for side in windows.split(0.5)]
    assert sorted(sides[0] + sides[1]) == [row["id"].tolist() for row in windows]


def test_flat_token_files_are_held_out_whole(tmp_path):
    for number in range(8):
        np.full(100, number, np.uint16).tofile(tmp_path / f"{number}.bin")
    rest, part = sl.read(tmp_path, format="uint16").split(0.5)
    assert sorted(int(row["tokens"][0]) for row in [*rest, *part]) == list(range(8))
    with pytest.raises(ValueError, match="a flat token file is one sample"):
        sl.read(tmp_path / "0.bin", format="uint16").split(0.1)


def test_the_hubs_data_folder_may_be_given_or_not(tmp_path):
    write(tmp_path / "data", ROWS, shards=1)
    (tmp_path / "data" / "part-000.parquet").rename(tmp_path / "data" / "train-00000-of-00001.parquet")
    parts = [ids_of(sl.read(path).split(0.1)[1]) for path in (tmp_path, tmp_path / "data" / "train-*")]
    assert parts[0] == parts[1]


def test_an_empty_side_gets_a_warning():
    with pytest.warns(UserWarning, match="this side of the split has no sample"):
        assert ids(sl.Loader(sl.wrap(ROWS).split(0.001, by="group")[1], batch_size=4)) == []
