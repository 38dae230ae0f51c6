"""A restore behind a map of text maps little of it again. The sizes are scaled down by a hundred."""

import json
from contextlib import aclosing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamload as sl
from streamload.data.block import Block, origins
from streamload.data.text_size import text_bytes
from streamload.engine import budget, settings
from streamload.engine.planner import Planner

ROWS, MOST_TEXT = 500, 40_000
POOL_ROWS = MOST_TEXT // 300
"""A row counts for about 300 bytes."""
SAMPLERS = {
    "batch": sl.BatchSampler(40),
    "bucket": sl.BucketSampler("tokens", batch_size=40),
    "pack": sl.PackSampler("tokens", length=256, batch_size=6),
    "split": sl.PackSampler("tokens", length=256, batch_size=6, split=True),
}


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(budget, "_MOST_MAPPED_TEXT", MOST_TEXT)
    monkeypatch.setattr(budget, "_FIRST_COSTLY_POOL_BYTES", 20_000)
    monkeypatch.setattr(settings, "_LARGEST_MAPPED_BLOCK", 2500)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("text"), np.random.default_rng(0).integers(30, 70, ROWS).tolist()
    rows = [{"id": number, "text": "word " * count} for number, count in enumerate(words)]
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet", row_group_size=8)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def tokenized(path, seen, batched=True):
    def one(row):
        seen.append(row["id"])
        return {"tokens": np.full(len(row["text"]) // 5, row["id"])}

    def many(rows):
        return {"tokens": [one({"id": id_, "text": text})["tokens"] for id_, text in zip(*rows.values(), strict=True)]}

    return sl.read(path).map(many, batched=True) if batched else sl.read(path).map(one)


def run(loader):
    """Each batch's tokens, and the state after it."""
    with loader:
        return tuple(zip(*((batch["tokens"].tolist(), loader.state_dict()) for batch in loader), strict=True))


@pytest.fixture
def at_first_pool(monkeypatch):
    """Gives how long a list was when a pass first had a pool to deliver from. What is read ahead later is left out."""
    seen, counts, pools = [], [], Planner.pools

    async def noting(self, left):
        async with aclosing(pools(self, left)) as planned:
            async for pool in planned:
                counts.append(len(seen))
                yield pool

    monkeypatch.setattr(Planner, "pools", noting)
    return seen, counts


@pytest.mark.parametrize(
    ("kind", "batched", "sampler"),
    [("parquet", True, name) for name in SAMPLERS] + [("jsonl", False, "batch"), ("mix", True, "split")],
)
def test_a_restore_at_any_step_maps_about_one_small_pool(folder, at_first_pool, kind, batched, sampler):
    seen, counts = at_first_pool

    def loader():
        if kind == "mix":
            data = sl.mix([tokenized(path, seen) for path in sorted(folder.iterdir())], weights=[3, 1], stop="first")
        else:
            data = tokenized(folder / f"rows.{kind}", seen, batched)
        return sl.Loader(data, sampler=SAMPLERS[sampler], shuffle=True, workers=1)

    batches, states = run(loader())
    for state, following in zip(states, batches[1:], strict=False):
        with loader() as restored:
            restored.load_state_dict(state)
            seen.clear()
            counts.clear()
            assert next(iter(restored))["tokens"].tolist() == following
            assert counts[0] < 2 * POOL_ROWS


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_token_comes_once(folder, sampler):
    data = tokenized(folder / "rows.parquet", [])
    batches, _ = run(sl.Loader(data, sampler=SAMPLERS[sampler], shuffle=True))
    lengths = [len(text) // 5 for text in pq.read_table(folder / "rows.parquet")["text"].to_pylist()]
    assert np.bincount(np.concatenate(batches, axis=None))[1:].tolist() == lengths[1:]  # Padding is 0.


def pool_sizes(data, **options):
    sizes = []

    class Noting(sl.BatchSampler):
        async def plans(self, pool):
            sizes.append(len(pool))
            async for plan in super().plans(pool):
                yield plan

    list(sl.Loader(data, sampler=Noting(1), shuffle=True, collate=len, **options))
    return sizes


def test_only_a_default_pool_behind_a_map_of_text_is_limited(folder):
    data = sl.read(folder / "rows.parquet")
    assert max(pool_sizes(data.map(dict))) < 1.1 * POOL_ROWS
    assert max(pool_sizes(data.map(dict), pool="64MB")) > 1.4 * POOL_ROWS
    assert max(pool_sizes(data.filter(bool))) > 1.4 * POOL_ROWS
    assert max(pool_sizes(data.map(dict, late=True))) == ROWS
    numbers = sl.wrap([{"name": f"clips/{number:0100}.wav", "x": np.zeros(40)} for number in range(ROWS)]).map(dict)
    assert pool_sizes(numbers) == pool_sizes(numbers, pool="64MB")


def test_draws_with_replacement_keep_their_pool(folder):
    data = sl.read(folder / "rows.parquet").map(lambda row: {"tokens": [row["id"]], "label": row["id"] % 3})
    sampler = sl.BalancedSampler("label", batch_size=50)
    default, given = (run(sl.Loader(data, sampler=sampler, shuffle=True, pool=pool))[0] for pool in (None, "64MB"))
    assert default == given


def test_a_given_pool_differs_from_the_default_only_behind_a_map(folder):
    plain = sl.read(folder / "rows.parquet")
    sl.Loader(plain, batch_size=2, pool="64MB").load_state_dict(sl.Loader(plain, batch_size=2).state_dict())
    state = sl.Loader(plain.map(dict), batch_size=2).state_dict()
    with pytest.raises(sl.StateError, match="the pool's size was the default and is given"):
        sl.Loader(plain.map(dict), batch_size=2, pool="64MB").load_state_dict(state)


def test_a_rank_that_fills_steps_repeats_the_same_batches_after_a_restore(folder):
    def loader(rank):
        data = sl.read(folder / "rows.parquet").take(301).map(lambda row: {"tokens": [row["id"]]})
        return sl.Loader(data, batch_size=50, shuffle=True, ranks=sl.Ranks(rank, 2))

    repeated = 0
    for rank in range(2):
        batches, states = run(loader(rank))
        repeated += len(np.concatenate(batches)) - len(np.unique(np.concatenate(batches)))
        for step, state in enumerate(states[:-1], 1):
            (restored := loader(rank)).load_state_dict(state)
            assert run(restored)[0] == batches[step:]
    assert repeated


def test_steps_go_on_into_the_next_epoch_after_a_restore(folder):
    def loader():
        return sl.Loader(tokenized(folder / "rows.parquet", []), batch_size=100, shuffle=True, steps=9)

    batches, states = run(loader())
    for step, state in enumerate(states[:-1], 1):
        (restored := loader()).load_state_dict(state)
        assert run(restored)[0] == batches[step:]


@pytest.mark.parametrize(
    ("sample", "size"),
    [
        ({"text": "two words"}, 48 + 9),
        ({"text": "日本語"}, 48 + 9),
        ({"text": b"two words"}, 48 + 9),
        ({"messages": [{"role": "user", "content": "two words"}] * 3}, 3 * (48 + 9)),
        (("two words", 1), 48 + 9),
        ({"path": "images/0001.jpg", "tokens": [1, 2], "none": None, "empty": []}, 0),
        ({"image": b"\xff\xd8\xff\xe0\0\x10JFIF" * 100}, 0),
    ],
)
def test_what_counts_as_text(sample, size):
    assert text_bytes(Block(origins(0, 0, np.arange(100), 0), samples=[sample] * 100)) == 100 * size
