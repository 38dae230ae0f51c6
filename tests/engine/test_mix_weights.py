"""A mix keeps its weights on any ranks and with any sources."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import streamload as sl
from tests.support import batches, ids, through_json, write


def rows(start, count):
    return [{"id": i} for i in range(start, start + count)]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("scarce", ["filtered", "tiny", "tiny iterable"])
def test_a_source_that_most_ranks_have_no_row_of_gets_its_weight(tmp_path, scarce, shuffle):
    class Three:
        def __iter__(self):
            return iter(rows(0, 3))

    filtered = sl.read(write(tmp_path, rows(0, 400), shards=8, group=50)).filter(lambda row: row["id"] < 100)
    first = {"filtered": filtered, "tiny": rows(0, 3), "tiny iterable": Three()}[scarce]
    data, seen = sl.mix([first, rows(1000, 1600)], weights=[1, 1], stop="all"), set()
    for rank in range(8):
        got = np.array(ids(sl.Loader(data, batch_size=10, shuffle=shuffle, ranks=sl.Ranks(rank, 8, uneven="exact"))))
        assert 0.48 < (got < 1000).mean() < 0.52
        seen.update(got.tolist())
    assert seen == {*range(100 if scarce == "filtered" else 3), *range(1000, 2600)}


def test_a_rank_that_reads_a_whole_lap_resumes_and_can_be_resized():
    def make(rank, world, states=None):
        data = sl.mix([rows(0, 2), rows(1000, 600)], weights=[1, 1], stop="all")
        loader = sl.Loader(data, batch_size=5, shuffle=True, pool=4000, ranks=sl.Ranks(rank, world, uneven="exact"))
        if states:
            loader.load_state_dict(through_json(states))
        return loader

    loaders = [make(rank, 6) for rank in range(6)]
    got, states = [ids(loader, 7) for loader in loaders], [loader.state_dict() for loader in loaders]
    assert all(got[rank] + ids(make(rank, 6, states)) == ids(make(rank, 6)) for rank in range(6))
    everything = [i for own in (*got, *(ids(make(rank, 4, states)) for rank in range(4))) for i in own]
    assert set(everything) == {0, 1, *range(1000, 1600)}


@pytest.mark.parametrize("empty", [[], sl.wrap(rows(0, 9)).filter(lambda row: False)])
@pytest.mark.parametrize("ranks", [sl.Ranks(0, 1), sl.Ranks(1, 2, uneven="exact")])
def test_an_empty_source_is_named(empty, ranks):
    with pytest.raises(sl.StreamloadError, match=r"source 1 of the mix, .* gives no sample, so the mix ends at once"):
        list(sl.Loader(sl.mix([rows(0, 20), empty], weights=[1, 1]), batch_size=2, ranks=ranks))
    with pytest.warns(UserWarning, match="gives no sample, so the mix misses its weights"):
        assert ids(sl.Loader(sl.mix([rows(0, 20), empty], weights=[1, 1], stop="all"), batch_size=2, ranks=ranks))


@pytest.mark.parametrize("stop", ["first", "all"])
def test_many_sources_keep_their_order_and_resume(stop):
    sources = [rows(1000 * source, 100 + source) for source in range(40)]
    weights = np.random.default_rng(0).uniform(1, 2, 40)

    def make():
        return sl.Loader(sl.mix(sources, weights=list(weights), stop=stop), batch_size=16, pool=30_000)

    got = np.array(ids(make()))
    for count in (1000, 2500):
        assert np.abs(np.bincount(got[:count] // 1000) - weights / weights.sum() * count).max() < 1.5
    if stop == "all":
        assert set(got) == {row["id"] for source in sources for row in source}
    first = ids(loader := make(), 70)
    (restored := make()).load_state_dict(loader.state_dict())
    assert first + ids(restored) == got.tolist()


@pytest.fixture
def flat(tmp_path):
    for number, (start, stop) in enumerate([(1, 60_011), (60_011, 100_001)]):
        np.save(tmp_path / f"{number}.npy", np.arange(start, stop, dtype=np.int32))
    return sl.read(tmp_path)


PACK = sl.PackSampler("tokens", length=32, batch_size=8, split=True)


@pytest.mark.parametrize("pool", ["64MB", 20_000])
def test_a_flat_token_file_is_shuffled_in_whole_packed_rows(flat, pool):
    lines = torch.cat([batch["tokens"] for batch in sl.Loader(flat, sampler=PACK, shuffle=True, pool=pool)]).numpy()
    assert np.array_equal(np.sort(lines[lines > 0]), np.arange(1, 100_001))
    assert (lines[:-8] > 0).all()
    assert (np.diff(lines) == 1).all(axis=1).sum() >= 100_000 // 32 - 2
    assert abs(np.corrcoef(np.arange(len(lines)), lines[:, 0])[0, 1]) < 0.1
    assert (np.diff(lines[:, 0]) == 32).mean() < 0.05


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("pool", ["64MB", 50_000])
def test_a_flat_token_file_keeps_its_share_of_packed_batches(flat, pool, shuffle):
    lengths = np.random.default_rng(0).integers(1, 90, 1500)
    documents = [
        {"tokens": -np.arange(end - n + 1, end + 1, dtype=np.int32)}
        for n, end in zip(lengths, lengths.cumsum(), strict=True)
    ]

    def make():
        return sl.Loader(
            sl.mix([flat, documents], weights=[1, 1], by="tokens"), sampler=PACK, shuffle=shuffle, pool=pool
        )

    tokens = np.array([batch["tokens"].numpy() for batch in make()])
    assert np.array_equal(np.sort(-tokens[tokens < 0]), np.arange(1, lengths.sum() + 1))
    assert len(np.unique(tokens[tokens > 0])) == (tokens > 0).sum()
    shares = (tokens[: len(tokens) // 20 * 20] > 0).reshape(-1, 20 * 256).mean(axis=1)
    assert shares.min() > 0.3 and shares.max() < 0.7
    first = batches(loader := make(), 100)
    (restored := make()).load_state_dict(loader.state_dict())
    assert first + batches(restored) == batches(make())


@settings(max_examples=25)
@given(
    sizes=st.lists(st.tuples(st.integers(1, 120), st.integers(1, 120), st.integers(1, 4)), min_size=2, max_size=11),
    world=st.integers(1, 9),
    shuffle=st.booleans(),
    pool=st.sampled_from([3000, 50_000]),
)
def test_any_mix_keeps_its_weights_on_any_rank(sizes, world, shuffle, pool):
    sources = [
        sl.wrap(rows(1000 * source, count)).filter(lambda row, kept=kept: row["id"] % 1000 < kept)
        for source, (count, kept, _) in enumerate(sizes)
    ]
    weights = np.array([weight for *_, weight in sizes])
    data = sl.mix(sources, weights=weights.tolist(), stop="never")
    with sl.Loader(
        data, batch_size=10, shuffle=shuffle, pool=pool, steps=40, ranks=sl.Ranks(world // 2, world)
    ) as loader:
        shares = np.bincount(np.array(ids(loader)) // 1000, minlength=len(sizes)) / 400
    assert np.abs(shares - weights / weights.sum()).max() < (0.08 if shuffle else 0.01)
