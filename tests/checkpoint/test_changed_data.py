"""Changes of the data set under `strict=False`, and resizes, after which each sample still comes once."""

from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamload as sl
from tests.distributed.launch import results
from tests.support import ids, samples, through_json, write

EXACT = "The place in this epoch is kept exactly."
ROWS = samples(600)


def run(data, world, count, states=None, *, strict=False, field="id", **options):
    """What all ranks get of a field in so many batches each, their states, and what the restore has said."""
    got, saved, report = [], [], []
    for rank in range(world):
        ranks = sl.Ranks(rank, world, uneven="exact")
        with sl.Loader(data, **{"batch_size": 8, "shuffle": True, "pool": 12_000, **options}, ranks=ranks) as loader:
            report = loader.load_state_dict(states, strict=strict) if states else []
            got += [each for batch in islice(loader, count) for each in batch[field].tolist()]
            saved.append(through_json(loader.state_dict()))
    return got, saved, report


@pytest.mark.parametrize(("before", "after"), [(None, 330), (330, None), (250, 470)])
@pytest.mark.parametrize(("world", "shuffle"), [(1, False), (1, True), (3, True)])
@pytest.mark.parametrize("format", ["parquet", "jsonl", "jsonl.zst", "list"])
@pytest.mark.sampled(2)
def test_take_is_added_removed_or_moved(tmp_path, format, world, shuffle, before, after):
    whole = sl.wrap(ROWS) if format == "list" else sl.read(write(tmp_path, ROWS, format))
    old, new = (whole.take(count) if count else whole for count in (before, after))
    seen, states, _ = run(old, world, 28 // world, shuffle=shuffle)
    rest, _, report = run(new, world, None, states, shuffle=shuffle)
    assert sorted(rest) == sorted(set(range(after or 600)) - set(seen))
    assert report[-1] == EXACT


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("offsets", [[0, 9, 30], [-30, 0], [0], None])
@pytest.mark.parametrize("format", ["parquet", "jsonl.zst", "list"])
@pytest.mark.sampled(2)
def test_the_offsets_of_windows_change(tmp_path, format, offsets, shuffle):
    data = sl.wrap(ROWS) if format == "list" else sl.read(write(tmp_path, ROWS, format))
    seen, states, _ = run(data.windows({"group": [-1, 0, 2]}, by="episode"), 2, 11, shuffle=shuffle)
    new = data.windows({"group": offsets}, by="episode") if offsets else data
    rest, _, report = run(new, 2, None, states, shuffle=shuffle)
    assert sorted(seen + rest) == list(range(600))
    assert report[-1] == EXACT


def test_a_filter_is_added_to_many_rows_on_two_ranks(tmp_path):
    pq.write_table(pa.table({"id": np.arange(300_000)}), tmp_path / "rows.parquet", row_group_size=20_000)
    seen, (first, second), reports = zip(*results("job_added_filter.py", 2, tmp_path), strict=True)
    assert sorted(first + second) == sorted({i for i in range(300_000) if i % 3}.difference(*seen))
    assert reports[0][-1] == reports[1][-1] == EXACT


@pytest.mark.parametrize("pool", [None, 100_000])
def test_a_flat_token_file_has_longer_contexts_once_the_length_grows(tmp_path, pool):
    def lines(length, count, states=None):
        sampler = sl.PackSampler("tokens", length=length, batch_size=4, split=True)
        return run(sl.read(tmp_path), 1, count, states, field="tokens", batch_size=None, sampler=sampler, pool=pool)

    np.save(tmp_path / "tokens.npy", np.arange(1, 400_001, dtype=np.int32))
    seen, states, _ = lines(64, 5)
    tokens = np.array(lines(512, None, states)[0])
    assert np.array_equal(np.sort(np.append(seen, tokens[tokens > 0])), np.arange(1, 400_001))
    assert (np.diff(tokens) == 1).all(axis=1).mean() > 0.9


@pytest.mark.parametrize("world", [2, 3])
def test_states_fit_together_after_a_resize_where_one_rank_took_no_batch(tmp_path, world):
    data = sl.read(write(tmp_path, ROWS))
    seen, states, _ = run(data, 2, 5)
    loaders = [
        sl.Loader(data, batch_size=8, shuffle=True, pool=12_000, ranks=sl.Ranks(rank, 3, uneven="exact"))
        for rank in range(3)
    ]
    for loader, count in zip(loaders, [4, 0, 2], strict=True):
        loader.load_state_dict(states)
        seen += ids(loader, count) if count else []
    rest, *_ = run(data, world, None, [loader.state_dict() for loader in loaders], strict=True)
    assert Counter(seen + rest) == Counter(range(600))
