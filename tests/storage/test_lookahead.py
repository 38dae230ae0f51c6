"""What a pass over many remote shards opens early, and that this changes no batch."""

import shutil
import threading
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamload as sl

SHARDS, GROUPS = 34, 3
"""More shards than the order rules count as few, so that a lane goes through all the row groups of a shard."""


def write_shards(folder, rows_in_a_group):
    """Returns their pattern, and the byte at which each row group begins."""
    values = np.random.default_rng(0).integers(0, 1 << 62, (GROUPS * rows_in_a_group, 250))
    first = folder / "00.parquet"
    pq.write_table(pa.table({"x": list(values)}), first, row_group_size=rows_in_a_group, use_dictionary=False)
    for shard in range(1, SHARDS):
        shutil.copy(first, folder / f"{shard:02}.parquet")
    metadata = pq.read_metadata(first)
    starts = [metadata.row_group(group).column(0).data_page_offset for group in range(GROUPS)]
    return f"{{00..{SHARDS - 1}}}.parquet", starts


def loader(path, shuffle=False, on_error="raise", **storage):
    data = sl.read(path, storage=storage, on_error=on_error)
    return sl.Loader(data, batch_size=50, shuffle=shuffle, pool="1MB")


def firsts(batches):
    return [batch["x"][:, 0].tolist() for batch in batches]


def hold(server, is_held, is_awaited):
    """Keeps some requests waiting until another has come. The list tells for each whether that came in time."""
    came, outcomes = threading.Event(), []

    def rule(request):
        if is_awaited(request):
            came.set()
        elif is_held(request):
            outcomes.append(came.wait(3))

    server.rule = rule
    return outcomes


def test_a_row_group_is_asked_for_before_the_one_ahead_of_it_has_come(server):
    pattern, starts = write_shards(server.root, 100)

    def asks_for(group):
        return lambda request: request.path == "/00.parquet" and f"={starts[group]}-" in request.headers["Range"]

    outcomes = hold(server, asks_for(1), asks_for(2))
    with loader(f"{server.url}/{pattern}") as batches:
        assert len(list(islice(batches, 6))) == 6
    assert set(outcomes) == {True}


def test_short_shards_are_opened_many_at_once(server):
    pattern, _ = write_shards(server.root, 2)
    outcomes = hold(server, lambda request: request.path == "/01.parquet", lambda each: each.path == "/10.parquet")
    with loader(f"{server.url}/{pattern}") as batches:
        assert sum(map(len, firsts(batches))) == SHARDS * GROUPS * 2
    assert set(outcomes) == {True}


def test_long_shards_that_are_far_off_take_none_of_the_read_ahead(server):
    pattern, _ = write_shards(server.root, 400)
    with loader(f"{server.url}/{pattern}", read_ahead="2MB") as batches:
        next(iter(batches))
    assert {request.path for request in server.requests} <= {"/00.parquet", "/01.parquet", "/02.parquet"}


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_batches_and_a_restore_are_those_of_local_shards(server, shuffle):
    pattern, _ = write_shards(server.root, 100)
    expected = firsts(loader(f"{server.root}/{pattern}", shuffle))
    with loader(f"{server.url}/{pattern}", shuffle) as first:
        assert firsts(islice(first, 101)) == expected[:101]
        state = first.state_dict()
    with loader(f"{server.url}/{pattern}", shuffle) as second:
        second.load_state_dict(state)
        assert firsts(second) == expected[101:]


def test_damage_in_a_row_group_that_was_opened_early_costs_only_its_rows(server):
    pattern, starts = write_shards(server.root, 100)
    with open(server.root / "03.parquet", "r+b") as shard:
        shard.seek(starts[1])
        shard.write(b"\xff" * 64)
    with pytest.raises(sl.ShardError, match=r"03\.parquet"):
        list(loader(f"{server.url}/{pattern}"))
    found = firsts(loader(f"{server.url}/{pattern}", on_error="skip"))
    assert sum(map(len, found)) == (SHARDS * GROUPS - 1) * 100
    assert found == firsts(loader(f"{server.root}/{pattern}", on_error="skip"))
