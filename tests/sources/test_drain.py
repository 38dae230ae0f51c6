from collections import Counter

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamload as sl
from tests.support import eventually, samples

ROWS = samples(60, longest=7)


async def live(taken, rows=ROWS):
    for row in rows:
        await anyio.sleep(0.002 * (row["id"] % 5 == 0))
        taken.append(row)
        yield row


def pieces(columns):
    return {"tokens": [own[start : start + 2] for own in columns["tokens"] for start in range(0, len(own), 2)]}


PIPELINES = {
    "batches": (lambda data: data.map(lambda row: {"tokens": row["tokens"]}), sl.BatchSampler(4)),
    "groups": (lambda data: data, sl.GroupSampler("group", 3)),
    "packed": (lambda data: data, sl.PackSampler("tokens", length=8, batch_size=2)),
    "split": (lambda data: data, sl.PackSampler("tokens", length=3, batch_size=1, split=True)),
    "regrouped": (lambda data: data.map(pieces, batched=True), sl.BatchSampler(3)),
    "mixed": (
        lambda data: sl.mix([data, [{"tokens": [0]}] * 500], weights=[2, 1]).select("tokens"),
        sl.BatchSampler(4),
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
@settings(max_examples=6)
@given(
    actions=st.lists(
        st.sampled_from(["next", "next", "wait", "cancel", "drain", "drain", "break"]), min_size=6, max_size=14
    ),
    prefetch=st.sampled_from([0, 2, 5]),
    backend=st.sampled_from(["asyncio", "trio"]),
)
def test_each_item_is_delivered_or_drained_once(name, actions, prefetch, backend):
    transform, sampler = PIPELINES[name]
    got, drained = [], []

    async def main():
        async with sl.Loader(transform(sl.wrap(live([]))), sampler=sampler, prefetch=prefetch) as loader:
            iterator = aiter(loader)
            for action in [*actions, *["next"] * 200]:
                if action == "drain":
                    drained.extend(items := loader.drain())
                    assert items == [ROWS[i] for i in sorted(item["id"] for item in items)]
                elif action == "break":
                    await iterator.aclose()
                    iterator = aiter(loader)
                elif action == "wait":
                    await anyio.sleep(0.01)
                else:
                    with anyio.move_on_after(0.001 if action == "cancel" else None):
                        if (batch := await anext(iterator, None)) is None:
                            return
                        got.extend(batch["tokens"].flatten().tolist())
            raise AssertionError("the pass has not ended")

    anyio.run(main, backend=backend)
    tokens = Counter(filter(None, got)) + Counter(token for row in drained for token in row["tokens"])
    assert tokens == Counter(token for row in ROWS for token in row["tokens"])


def test_a_plain_loop_goes_on_with_new_items_which_are_taken_only_when_asked_for():
    taken = []
    with sl.Loader(sl.wrap(live(taken)).filter(lambda row: row["id"] != 1), batch_size=4, steps=5) as loader:
        assert loader.drain() == []
        iterator = iter(loader)
        assert next(iterator)["id"].tolist() == [0, 2, 3, 4]
        eventually(lambda: len(taken) == 13)
        assert loader.drain() == ROWS[5:13] and loader.drain() == [] and len(taken) == 13
        assert [i for batch in iterator for i in batch["id"].tolist()] == list(range(13, 29))


def test_a_rank_that_shares_a_source_drains_only_its_own_items():
    taken = []
    with sl.Loader(sl.wrap(live(taken), sharded=False), batch_size=2, ranks=sl.Ranks(1, 2, uneven="exact")) as loader:
        assert next(iterator := iter(loader))["id"].tolist() == [1, 3]
        eventually(lambda: len(taken) == 12)
        assert loader.drain() == ROWS[5:12:2] and next(iterator)["id"].tolist() == [13, 15]


def test_only_whole_items_of_a_live_source_can_be_drained():
    with pytest.raises(TypeError, match="is for a live source"):
        sl.Loader(ROWS, batch_size=2).drain()
    with pytest.raises(TypeError, match="windows over rows"):
        sl.Loader(sl.wrap(live([])).windows(2), batch_size=2).drain()
