"""What a mix gives of a small source, and how it counts that."""

import numpy as np
import pytest

import streamload as sl
from tests.support import samples, write

SAMPLERS = {
    "batch": sl.BatchSampler(8),
    "bucket": sl.BucketSampler("tokens", batch_size=8),
    "pack": sl.PackSampler("tokens", length=32, batch_size=2, keep="id"),
}


@pytest.mark.parametrize("pool", [None, 20_000])
@pytest.mark.parametrize("stop", ["all", "never"])
@pytest.mark.parametrize("kind", ["list", "parquet", "text"])
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.sampled(3)
def test_a_shuffled_mix_gives_a_small_source_once_before_it_repeats_it(tmp_path, sampler, kind, stop, pool):
    small, large = samples(60), [{**row, "id": 1000 + row["id"]} for row in samples(700)]
    if kind == "text":
        small = sl.wrap([{**row, "text": "some words"} for row in small]).map(lambda row: samples(60)[row["id"]])
    data = sl.mix([sl.read(write(tmp_path, small)) if kind == "parquet" else small, large], weights=[1, 2], stop=stop)
    seen, repeats = set(), 0
    steps = 100 if stop == "never" else None
    with sl.Loader(data, sampler=SAMPLERS[sampler], shuffle=True, pool=pool, steps=steps) as loader:
        for batch in loader:
            own = [int(each) for each in batch["id"] if each < 1000]
            repeats += len(own) - len(set(own) - seen)
            seen.update(own)
            assert not repeats or len(seen) == 60
            assert loader.stats().sources[0].repeated == repeats
    assert repeats


def test_token_weights_count_only_what_is_left_after_a_cut():
    long, short = ([{"tokens": [token] * length}] * count for token, length, count in [(1, 160, 400), (2, 8, 800)])
    sampler = sl.PackSampler("tokens", length=16, batch_size=4, too_long="cut")
    loader = sl.Loader(sl.mix([long, short], weights=[1, 1], by="tokens"), sampler=sampler, shuffle=True)
    _, first, second = np.bincount(np.concatenate([batch["tokens"].flatten() for batch in loader]))
    assert 0.98 < first / second < 1.02
    assert [each.tokens for each in loader.stats().sources.values()] == [first, second]
