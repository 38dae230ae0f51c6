"""`stats().sources` counts what the caller has received of each source of a mix."""

from itertools import islice

import pytest

import streamload as sl
from tests.support import write

SOURCES = {
    "web": [{"id": i, "tokens": [1] * (1 + i % 9)} for i in range(300)],
    "code": [{"id": i, "tokens": [2] * (3 + i % 5)} for i in range(1000, 1040)],
}
STEPS = {
    "none": lambda data: data,
    "filter": lambda data: data.filter(lambda row: row["id"] % 3),
    "cut": lambda data: data.map(lambda row: {**row, "tokens": row["tokens"][:4]}),
    "late filter": lambda data: data.filter(lambda row: row["id"] % 3, late=True),
    "late cut": lambda data: data.map(lambda row: {**row, "tokens": row["tokens"][:4]}, late=True),
}


def mixed(tmp_path, **options):
    sources = {"web": sl.read(write(tmp_path, SOURCES["web"], shards=2)), "code": SOURCES["code"]}
    return sl.mix(sources, weights={"web": 2, "code": 1}, stop="all", **options)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("taken", [5, None])
def test_the_counts_are_those_of_the_batches(tmp_path, step, taken):
    data = STEPS[step](mixed(tmp_path, by="tokens"))
    loader = sl.Loader(data, sampler=sl.BucketSampler("tokens", batch_size=8), shuffle=True, pool=4000)
    batches = list(islice(loader, taken))
    for token, (name, counts) in enumerate(loader.stats().sources.items(), 1):
        ids = [each for batch in batches for each in batch["id"].tolist() if (each >= 1000) == (name == "code")]
        assert (counts.samples, counts.tokens) == (len(ids), sum((each["tokens"] == token).sum() for each in batches))
        assert taken or counts.repeated == len(ids) - len(set(ids))
    assert taken or counts.repeated


@pytest.mark.parametrize("split", [False, True])
def test_packed_tokens_count_where_they_lie(tmp_path, split):
    sampler = sl.PackSampler("tokens", length=6, batch_size=2, split=split, too_long="cut")
    loader, tokens = sl.Loader(mixed(tmp_path, by="tokens"), sampler=sampler, shuffle=True, pool=4000), 0
    for batch in loader:
        tokens += (batch["tokens"] == 1).sum()
        assert loader.stats().sources["web"].tokens == tokens
    assert loader.stats().sources["web"].samples == 300


def test_a_function_is_measured_once(tmp_path):
    data = mixed(tmp_path, by=lambda row: len(row["tokens"])).filter(lambda row: row["id"] % 2).select("id")
    list(loader := sl.Loader(data, batch_size=8))
    assert loader.stats().sources["web"].tokens == sum(len(row["tokens"]) for row in SOURCES["web"][1::2])


def test_without_names_or_by_there_are_indices_and_no_tokens():
    list(loader := sl.Loader(sl.mix([range(4), range(2)], weights=[1, 1], stop="all"), batch_size=2))
    sources = loader.stats().sources
    assert {key: (each.samples, each.repeated, each.tokens) for key, each in sources.items()} == {
        0: (4, 0, None),
        1: (4, 2, None),
    }
    assert "source  samples  repeated" in str(loader.stats())
    assert sl.Loader(range(4)).stats().sources == {}
