"""Virtual ranks without a process group. `test_process_groups.py` has them with one."""

import random
from collections import Counter
from itertools import islice

import pytest
import torch

import streamload as sl
from tests.support import batches, ids, samples, through_json

ROWS = samples(203)


def pretraining(rank=0, world=1, **options):
    other = [{"id": 1000 + i, "tokens": [1001 + i] * 7} for i in range(40)]
    data = sl.mix({"a": ROWS, "b": other}, weights="size", by="tokens", stop="all", schedule={4: {"a": 1, "b": 3}})
    collate = sl.Collate(then=lambda batch, rng: {**batch, "noise": rng.random()})
    sampler, ranks = sl.PackSampler("tokens", length=16, batch_size=2, split=True), sl.Ranks(rank, world, virtual=4)
    return sl.Loader(data, sampler=sampler, collate=collate, shuffle=True, pool=4000, steps=10, ranks=ranks, **options)


def rounds(iterators, count):
    return [batch for _ in range(count) for own in iterators for batch in batches(own, 4 // len(iterators))]


def test_a_run_that_moves_between_world_sizes_has_the_batches_and_totals_of_one_that_stays():
    stays = pretraining()
    expected, got, states = [batch for _ in range(3) for batch in batches(stays)], [], None
    assert len({batch["noise"] for batch in expected}) == len(expected) == 3 * len(stays) == 120
    for world, counts in [(4, [3]), (1, [4]), (2, [3, 9]), (4, [1, 2]), (1, [8])]:
        loaders = [pretraining(rank, world) for rank in range(world)]
        for loader in loaders if states else ():
            loader.load_state_dict(through_json(states))
        for number, count in enumerate(counts):
            got += rounds(iterators := list(map(iter, loaders)), count)
            assert number + 1 == len(counts) or not any(each.has_next() for each in iterators)
        states = [loader.state_dict() for loader in loaders]
    assert got == expected and loaders[0].stats().sources == stays.stats().sources


def test_a_restore_is_exact_after_every_batch_and_before_the_last():
    loader, expected, states = pretraining(), [], []
    for batch in islice(iterator := iter(loader), 11):
        expected += batches([batch])
        states.append((loader.state_dict(before_last=True), loader.state_dict(), loader.stats().sources))
    expected += batches(iterator)
    for count, (before, state, totals) in enumerate(states):
        loader.load_state_dict(state)
        assert loader.stats().sources == totals and batches(loader) == expected[count + 1 :]
        loader.load_state_dict(before)
        assert (not count or loader.stats().sources == states[count - 1][2]) and batches(loader) == expected[count:]


def test_a_skip_covers_all_virtual_ranks_and_keeps_its_rounds_on_another_world_size():
    expected, loader = batches(pretraining()), pretraining(prefetch=0)
    batches(iterator := iter(loader), 1)
    loader.skip(6)
    assert batches(iterator, 1) == expected[7:8]
    loader.skip(8)
    halves = [pretraining(rank, 2) for rank in range(2)]
    for half in halves:
        half.load_state_dict(loader.state_dict())
    assert rounds(list(map(iter, halves)), 6) == expected[16:]


@pytest.mark.parametrize("uneven", [None, "fill", "drop", "exact"])
@pytest.mark.parametrize("sampler", [sl.BatchSampler(8), sl.BucketSampler("tokens", max_tokens=60)], ids=type)
def test_uneven_and_the_length_cover_all_virtual_ranks(sampler, uneven):
    data = sl.wrap(ROWS) if isinstance(sampler, sl.BatchSampler) else sl.wrap(ROWS).filter(lambda row: row["id"] > 29)
    loader, everything = sl.Loader(data, sampler=sampler, ranks=sl.Ranks(virtual=5, uneven=uneven)), data.count()
    count, got = loader.count_batches(), batches(loader)
    seen = Counter(i for batch in got for i in batch["id"][2])
    assert len(got) == count and (uneven == "exact" or not count % 5)
    assert len(seen) == everything or uneven == "drop"
    assert seen.total() == len(seen) or uneven == "fill"


def test_a_state_of_real_ranks_goes_on_with_virtual_ones_and_back():
    def make(**ranks):
        return sl.Loader(ROWS, batch_size=4, shuffle=True, ranks=sl.Ranks(uneven="exact", **ranks))

    real = [make(rank=rank, world_size=3) for rank in range(3)]
    seen = [i for loader in real for i in ids(loader, 2)]
    (virtual := make(virtual=4)).load_state_dict([loader.state_dict() for loader in real])
    seen += ids(virtual, 2)
    (last := make()).load_state_dict(virtual.state_dict())
    assert sorted(seen + ids(last)) == list(range(len(ROWS)))


def test_all_virtual_ranks_get_one_order_from_a_sampler_with_its_own_generator():
    order = torch.utils.data.RandomSampler(ROWS, generator=torch.Generator().manual_seed(1))
    loader = sl.Loader(sl.wrap(ROWS, order=order), batch_size=4, ranks=sl.Ranks(virtual=4, uneven="exact"))
    assert sorted(ids(loader)) == list(range(len(ROWS)))


class Unseeded:
    def __iter__(self):
        return iter(random.sample(ROWS, len(ROWS)))


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (Unseeded, sl.RankError, "two virtual ranks"),
        (lambda: iter(ROWS), ValueError, "can be read only once"),
        (lambda: sl.wrap(ROWS, sharded=True), ValueError, "data that all ranks share"),
        (lambda: sl.wrap(ROWS).map(lambda row: 1 / (row["id"] - 150)), ZeroDivisionError, "division"),
    ],
)
def test_what_virtual_ranks_cannot_read_is_an_error(data, error, message):
    with pytest.raises(error, match=message):
        list(sl.Loader(data(), batch_size=4, ranks=sl.Ranks(virtual=4)))


def test_the_world_size_must_divide_the_virtual_ranks(monkeypatch):
    with pytest.raises(ValueError, match="must divide virtual=8, but it is 3"):
        sl.Ranks(0, 3, virtual=8)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "16")
    with pytest.raises(ValueError, match="must divide virtual=8, but it is 16"):
        list(sl.Loader(ROWS, batch_size=4, ranks=sl.Ranks(virtual=8)))
