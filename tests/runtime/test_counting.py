"""`count_batches` and `progress`, where `len` is unknown."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamload as sl
from streamload.storage.local import LocalFile
from tests.cases import ROWS, Restarting
from tests.support import batches, write

SAMPLERS = {
    "budget": sl.BucketSampler("tokens", max_tokens=70),
    "pack": sl.PackSampler("tokens", length=32, batch_size=2),
    "group": sl.GroupSampler("group", 6),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return sl.read(write(tmp_path_factory.mktemp("data"), ROWS, "jsonl.zst"))


def make(data, sampler="budget", **options):
    return sl.Loader(data, sampler=SAMPLERS[sampler], shuffle=True, pool=8000, **options)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("mixed", [False, True])
def test_the_count_is_exact_and_leaves_the_place_alone(data, sampler, mixed):
    data = sl.mix([data, ROWS[:50]], weights=[2, 1], stop="all") if mixed else data
    loader, twin = make(data, sampler), make(data, sampler)
    for _ in range(2):
        expected, running = batches(twin), iter(loader)
        first = batches(running, 3)
        assert loader.count_batches() == loader.count_batches(exact=False) == len(expected)
        assert first + batches(running) == expected
    assert loader.stats().rows == twin.stats().rows and loader.stats().bytes == twin.stats().bytes


def test_the_count_is_remembered_and_runs_only_late_steps_that_can_drop_a_batch(data):
    calls = []
    late = data.map(lambda row: calls.append(1) or row).filter(lambda row: row["id"] % 9 == 0, late=True)
    loader = make(late.map(lambda row: 1 / 0))
    assert loader.count_batches() == loader.count_batches() and len(calls) == 230
    assert loader.count_batches() == len(batches(make(late))) < len(batches(make(data)))


@pytest.mark.parametrize(("uneven", "pick"), [("fill", max), ("drop", min)])
def test_equal_steps_are_counted_over_all_ranks(data, uneven, pick):
    own = [len(batches(make(data, ranks=sl.Ranks(rank, 3, uneven="exact")))) for rank in range(3)]
    assert [make(data, ranks=sl.Ranks(rank, 3, uneven="exact")).count_batches() for rank in range(3)] == own
    assert make(data, ranks=sl.Ranks(1, 3, uneven=uneven)).count_batches() == pick(own)


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_restored_pass_counts_the_batches_before_its_state(data, world_size):
    loader = make(data, ranks=sl.Ranks(0, 1, uneven="exact"))
    batches(loader, 20)
    restored = make(data, ranks=sl.Ranks(0, world_size, uneven="exact"))
    restored.load_state_dict(loader.state_dict())
    assert 0.25 < restored.progress < 0.75
    assert restored.count_batches() == 20 + len(batches(restored))


@pytest.mark.parametrize("data", [iter(ROWS), Restarting(), sl.mix([ROWS], weights=[1], stop="never")], ids=range(3))
def test_what_may_never_end_cannot_be_counted(data):
    with pytest.raises(TypeError, match="cannot be counted"):
        sl.Loader(data, batch_size=4).count_batches()
    assert sl.Loader(data, batch_size=4, steps=9).count_batches() == 9


@pytest.mark.parametrize("mixed", [False, True])
def test_an_estimate_is_close_and_reads_a_tenth(tmp_path, mixed):
    rng, rows = np.random.default_rng(0), []
    for shard in range(12):
        offsets = np.cumsum(rng.integers(1, 100 + 10 * shard, 10_001)).astype(np.int32)
        tokens = pa.ListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int16))
        pq.write_table(pa.table({"tokens": tokens}), tmp_path / f"{shard:02}.parquet", row_group_size=1000)
    data = sl.read(tmp_path).filter(lambda columns: [rows.append(1) is None for _ in columns["tokens"]], batched=True)
    data = sl.mix([data, ROWS], weights=[9, 1], stop="all") if mixed else data
    loader = sl.Loader(data, sampler=sl.BucketSampler("tokens", max_tokens=4000), collate={"id": None}, shuffle=True)
    estimate = loader.count_batches(exact=False)
    assert len(rows) < 12_000
    assert estimate == pytest.approx(loader.count_batches(), rel=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_an_estimate_from_row_groups_of_unequal_size_is_close_and_reads_few_of_them(tmp_path, monkeypatch, seed):
    rng, sizes, read = np.random.default_rng(0), [], LocalFile.read
    for shard in range(8):
        lengths = rng.integers(1, rng.integers(40, 400, 8).repeat(1000))
        offsets = np.append(0, lengths.cumsum()).astype(np.int32)
        tokens = pa.ListArray.from_arrays(offsets, rng.integers(0, 50_000, offsets[-1], np.int32))
        pq.write_table(
            pa.table({"t": tokens}), tmp_path / f"{shard}.parquet", row_group_size=1000, use_dictionary=False
        )
    loader = sl.Loader(tmp_path, sampler=sl.BucketSampler("t", max_tokens=4000), shuffle=True, seed=seed)
    monkeypatch.setattr(LocalFile, "read", lambda *given: sizes.append(len(data := read(*given))) or data)
    estimate = loader.count_batches(exact=False)
    assert 0 < sum(sizes) < 0.13 * sum(path.stat().st_size for path in tmp_path.iterdir())
    assert estimate == pytest.approx(loader.count_batches(), rel=0.05)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_progress_rises_to_one_and_stays_there(data, sampler):
    loader = make(data, sampler)
    assert loader.progress == 0
    for _ in range(2):
        shares = [loader.progress for _ in loader]
        assert shares == sorted(shares) and shares[-1] == loader.progress == 1
        assert shares == pytest.approx(np.arange(1, len(shares) + 1) / len(shares), abs=0.2)


def test_progress_is_exact_where_the_length_is_known():
    for loader in (sl.Loader(ROWS[:8], batch_size=2), sl.Loader(Restarting(), batch_size=2, steps=4)):
        assert [[loader.progress for _ in loader] for _ in range(2)] == [[0.25, 0.5, 0.75, 1]] * 2


def test_progress_of_an_iterable_goes_by_its_last_pass():
    loader = sl.Loader(Restarting(), batch_size=115)
    assert [[loader.progress for _ in loader] for _ in range(2)] == [[0, 0], [0.5, 1]]


@pytest.mark.parametrize(("direction", "group"), [(1, 30_000), (-1, 30_000), (1, 250)])
def test_data_that_is_sorted_by_length_does_not_mislead_the_estimate(tmp_path, direction, group):
    lengths = np.sort(np.random.default_rng(0).lognormal(4, 1, 30_000).clip(1, 2000).astype(np.int32))[::direction]
    tokens = pa.ListArray.from_arrays(
        np.append(0, lengths.cumsum()).astype(np.int32), np.zeros(lengths.sum(), np.int32)
    )
    pq.write_table(pa.table({"tokens": tokens}), tmp_path / "a.parquet", row_group_size=group)
    loader = sl.Loader(tmp_path, sampler=sl.BucketSampler("tokens", max_tokens=4000), shuffle=True)
    assert loader.count_batches(exact=False) == pytest.approx(loader.count_batches(), rel=0.1)
