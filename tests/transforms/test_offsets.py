"""Windows with offsets for each field, against a plain reference."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import streamload as sl
from tests.support import write

OFFSETS = st.one_of(
    st.lists(st.integers(-9, 9), min_size=1, max_size=4),
    st.builds(
        lambda a, n, step: range(a, a + n * step, step), st.integers(-9, 5), st.integers(1, 8), st.integers(1, 3)
    ),
)


def steps(lengths):
    episodes = np.repeat(np.arange(len(lengths)), lengths).tolist()
    return [{"id": i, "episode": each, "state": [i, -i], "word": f"w{i}"} for i, each in enumerate(episodes)]


def reference(rows, fields):
    for row in rows:
        own, sample = [other["id"] for other in rows if other["episode"] == row["episode"]], dict(row)
        for name, offsets in fields.items():
            sample[name] = [rows[min(max(row["id"] + each, own[0]), own[-1])][name] for each in offsets]
            sample[f"{name}_is_pad"] = [row["id"] + each not in own for each in offsets]
        yield sample


def rows_of(loader):
    for batch in loader:
        lists = {name: each.tolist() if torch.is_tensor(each) else each for name, each in batch.items()}
        yield from (dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(1, 25), min_size=1, max_size=6),
    st.fixed_dictionaries({"state": OFFSETS, "word": OFFSETS}),
    st.sampled_from(["parquet", "jsonl.zst", "list", "iterable"]),
    st.integers(1, 3),
    st.booleans(),
)
def test_ranks_together_get_each_row_with_its_offsets(tmp_path_factory, lengths, fields, kind, ranks, shuffle):
    rows, found = steps(lengths), []
    stored = None if kind in ("list", "iterable") else write(tmp_path_factory.mktemp("steps"), rows, kind, 1, 7)
    for rank in range(ranks):
        data = sl.read(stored) if stored else sl.wrap(rows if kind == "list" else iter(rows))
        share = sl.Ranks(rank, ranks, uneven="exact")
        loader = sl.Loader(data.windows(fields, by="episode"), batch_size=4, shuffle=shuffle, ranks=share, pool=2000)
        found += (own := list(rows_of(loader)))
        if kind in ("parquet", "list"):
            single = sl.Loader(
                data.windows(fields, by="episode"), batch_size=1, shuffle=shuffle, ranks=share, pool=2000
            )
            assert (len(loader), len(single)) == (-(-len(own) // 4), len(list(single)))
    assert sorted(found, key=lambda row: row["id"]) == list(reference(rows, fields))


def test_overlapping_windows_share_memory():
    from streamload.runtime.samples import blocks

    rows = [{"x": np.full(100, i, np.float32)} for i in range(2000)]
    held = sum(block.nbytes for block in blocks(sl.wrap(rows).windows({"x": range(8)})))
    assert held < 1.6 * 2000 * 400


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"size": {"id": []}}, "empty"),
        ({"size": {"id": [-0.1, 0.0]}}, "whole numbers"),
        ({"size": {"id": 3}}, "whole numbers"),
        ({"size": {"id": [0]}, "stride": 2}, "only by="),
        ({"size": {"id": [0]}, "pad": "zeros"}, "edge"),
        ({"size": {"di": [0]}}, "no field 'di'"),
    ],
)
def test_bad_offsets_are_named(options, error):
    with pytest.raises((ValueError, TypeError, sl.StreamloadError), match=error):
        list(sl.wrap(steps([3])).windows(**options))


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("options", [{"size": 2}, {"size": 2, "along": "state"}, {"size": {"state": [0, 1]}}])
def test_batched_maps_get_whole_windows_as_arrays(options, late):
    def doubled(columns):
        assert isinstance(columns["state"], np.ndarray)
        return {"state": columns["state"] * 2}

    data = sl.wrap(steps([90])).windows(**options)
    mapped = data.map(doubled, batched=True, late=late).map(doubled, batched=True)
    assert [row["state"].tolist() for row in mapped] == [(np.array(row["state"]) * 4).tolist() for row in data]


def test_partial_windows_give_lists():
    def kinds(**options):
        data = sl.wrap(steps([9])).windows(2, **options)
        return {row["kind"] for row in data.map(lambda each: {"kind": [type(each["id"]).__name__]}, batched=True)}

    assert kinds(partial=True) == {"list"}
    assert kinds() == {"ndarray"}
