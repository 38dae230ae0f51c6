"""Rows keep their neighbours and their numbers, however they are stored and read."""

import numpy as np
import pytest

import streamload as sl
from streamload.engine import settings
from tests.support import ids, samples, write

LENGTHS = [3, 40, 1, 95, 12, 7, 60, 2, 31]
STEPS = [{"id": i, "episode": episode} for i, episode in enumerate(np.repeat(range(9), LENGTHS).tolist())]
WINDOWS = {
    "every": {"size": 4},
    "strided": {"size": 5, "stride": 3},
    "apart": {"size": 3, "stride": 7, "dilation": 2, "partial": True},
    "longer than a shard": {"size": 50, "stride": 4},
    "offsets": {"size": {"id": [-40, -1, 0, 3]}},
}


@pytest.mark.parametrize("windows", WINDOWS)
@pytest.mark.parametrize("format", ["arrow", "parquet", "jsonl", "tar"])
@pytest.mark.sampled(2)
def test_windows_run_across_a_writers_shards(tmp_path, format, windows):
    def as_lists(rows):
        return sorted([int(each) for each in row["id"]] for row in rows)

    with sl.Writer(tmp_path, format=format, shard_size=30_000 if format == "tar" else 400) as writer:
        for step in STEPS:
            writer.write(step)
    assert len(writer.shards) > 5
    stored = sl.read(tmp_path).rename({"episode.json": "episode"}) if format == "tar" else sl.read(tmp_path)
    whole, cut = (data.windows(by="episode", **WINDOWS[windows]) for data in (sl.wrap(STEPS), stored))
    assert as_lists(cut) == as_lists(whole)
    for world, shuffle in [(1, True), (3, False), (4, True)]:
        shares = [sl.Ranks(rank, world, uneven="exact") for rank in range(world)]
        loaders = [sl.Loader(cut, batch_size=5, shuffle=shuffle, ranks=each, collate=list) for each in shares]
        assert as_lists(row for loader in loaders for batch in loader for row in batch) == as_lists(whole)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("series", [2, 5, 100])
@pytest.mark.parametrize("options", [{"size": 3}, {"size": 3, "partial": True}, {"size": {"id": [-1, 0]}}])
def test_interleaved_series_are_an_error(tmp_path, options, series, stored):
    rows = [{"id": i, "series": i % series} for i in range(600)]
    data = sl.read(write(tmp_path, rows)) if stored else sl.wrap(rows)
    with pytest.raises(sl.FieldError, match=r"by='series' leaves a value and comes back to it.*Sort the rows"):
        list(sl.Loader(data.windows(by="series", **options), batch_size=4))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("labels", [1000, 2])
@pytest.mark.parametrize("short", [1, 2])
def test_short_episodes_are_no_error(short, labels, shuffle):
    """With two labels, such as the side that is to move, each comes back, but its rows still make a sequence."""
    episodes = np.repeat(np.arange(101) % labels, [short if labels > 2 else 2] * 100 + [5]).tolist()
    data = sl.wrap([{"id": i, "episode": each} for i, each in enumerate(episodes)]).windows(3, by="episode")
    assert len(ids(sl.Loader(data, batch_size=4, shuffle=shuffle))) == 3


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("stored", [False, True])
def test_origins_have_no_row_after_a_batched_map_that_drops_rows(tmp_path, stored, late):
    data = sl.read(write(tmp_path, samples(200))) if stored else sl.wrap(samples(200))
    data = data.select("id").map(lambda rows: {"id": rows["id"][1:]}, batched=True, late=late)
    loader = sl.Loader(data, batch_size=8)
    assert {origin.row for _ in loader for origin in loader.origins()} == {None}


@pytest.mark.parametrize("late", [False, True])
def test_a_random_map_draws_alike_on_any_ranks_where_lines_are_not_numbered(tmp_path, monkeypatch, late):
    def drawn(world):
        shares = [sl.Ranks(rank, world, uneven="exact") for rank in range(world)]
        loaders = [sl.Loader(data, batch_size=8, shuffle=True, pool=9000, ranks=each) for each in shares]
        return sorted(tuple(pair) for loader in loaders for batch in loader for pair in batch["pair"].tolist())

    monkeypatch.setattr(settings, "_MOST_NUMBERED_BYTES", 0)
    data = sl.read(write(tmp_path, samples(600), "jsonl"))
    data = data.map(lambda row, rng: {"pair": [row["id"], int(rng.integers(1 << 60))]}, random=True, late=late)
    numbers, draws = zip(*(pairs := drawn(1)), strict=True)
    assert numbers == tuple(range(600))
    assert len(set(draws)) == 600
    assert drawn(3) == pairs
