"""Rows are freed as they are used. In a reference cycle they would wait for the collector, which counts no bytes."""

import gc
import time
import tracemalloc

import numpy as np
import psutil
import pytest

import streamload as sl


def left_to_the_collector(loader):
    """The bytes that only a collection frees after an epoch."""
    sum(1 for _ in loader)
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        sum(1 for _ in loader)
        before = tracemalloc.get_traced_memory()[0]
        gc.collect()
        return before - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()


def written(folder, format):
    with sl.Writer(folder, format=format, shard_size="2MB") as writer:
        for index in range(200):
            writer.write({"id": index, "mel": np.random.default_rng(index).random((100 + index, 40), np.float32)})
    return sl.read(folder)


@pytest.mark.parametrize("format", ["parquet", "arrow", "tar"])
def test_no_cycle_holds_decoded_rows(tmp_path, format):
    assert left_to_the_collector(sl.Loader(written(tmp_path, format), batch_size=4, shuffle=True, pool="2MB")) < 300_000


def test_no_cycle_holds_the_rows_of_a_mix_or_beside_a_skipped_one(tmp_path):
    data = written(tmp_path, "arrow")
    skipping = data.map(lambda row: {**row, "id": 1 // (row["id"] % 9)}, on_error="skip")
    assert left_to_the_collector(sl.Loader(sl.mix([data, skipping], weights=[1, 2]), batch_size=4)) < 300_000


def test_overlapping_windows_are_made_ahead_by_their_own_size_and_not_that_of_their_source():
    sampler = sl.SequenceSampler(500, batch_size=32, along="x")
    before = psutil.Process().memory_info().rss
    with sl.Loader([{"x": np.ones((30_000, 64), np.float32)}], sampler=sampler, workers=2) as loader:
        batches = iter(loader)
        assert [next(batches)["x"].nbytes for _ in range(40)] == [4_096_000] * 40
        time.sleep(0.5)
        assert psutil.Process().memory_info().rss - before < 200_000_000


def test_padded_and_widened_batches_are_made_ahead_by_their_own_size_and_not_that_of_their_rows():
    rows = [{"tokens": np.ones(4_000 if index % 32 == 0 else 4, np.uint16)} for index in range(20_000)]
    tracemalloc.start()
    try:
        with sl.Loader(rows, batch_size=32, workers=2) as loader:
            assert [batch["tokens"].nbytes for batch in loader] == [1_024_000] * 625
        assert tracemalloc.get_traced_memory()[1] < 2 * 64_000_000
    finally:
        tracemalloc.stop()
