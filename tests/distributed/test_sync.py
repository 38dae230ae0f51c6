"""The messages between ranks, through a store in this process."""

import pytest
import torch.distributed as dist

from streamload.distributed import link as links
from streamload.distributed.link import Link
from streamload.distributed.ranks import RankInfo
from streamload.distributed.sync import Progress, RankSync


@pytest.mark.parametrize("ahead", [1, 200])
def test_the_records_of_many_ranks_take_a_few_calls(monkeypatch, ahead):
    store, world = dist.HashStore(), 256
    monkeypatch.setattr(links, "_generation", lambda arrivals: 0)
    monkeypatch.delattr(dist.Store, "clone")  # A clone of this kind of store is a copy of it.
    syncs = [RankSync(RankInfo(rank, world, "fill", 1), Link(store, rank, world), "pass") for rank in range(world)]
    for rank, sync in enumerate(syncs):
        sync.post(b"start", 0, 0)
        for pool in range(3 + rank % ahead):
            sync.post(b"pool %d of %d" % (pool, rank), 10 * pool, 10 * pool + 10)
    calls, call = [], syncs[0]._call
    syncs[0]._call = lambda *arguments: calls.append(arguments[0]) or call(*arguments)
    assert syncs[0].records_at(dict.fromkeys(range(1, world), 20)) == {
        rank: b"pool 1 of %d" % rank for rank in range(1, world)
    }
    assert len(calls) <= (7 if ahead == 1 else 13)


def arrivals(*entries):
    return [f"{rank} {started} {now}\n" for rank, started, now in entries]


def test_all_ranks_of_one_start_find_the_same_generation():
    first = [(0, 1, 5), (1, 1, 6)]
    assert [links._generation(arrivals(*first[:count])) for count in (1, 2)] == [0, 0]
    again = [*first, (1, 20, 25), (0, 20, 26), (0, 40, 45), (1, 40, 46)]
    assert [links._generation(arrivals(*again[:count])) for count in (3, 4, 5, 6)] == [1, 1, 2, 2]
    died_early = [(0, 1, 5), (1, 20, 25), (0, 20, 26), (1, 40, 45)]
    assert [links._generation(arrivals(*died_early[:count])) for count in (2, 3, 4)] == [0, 0, 1]


def test_a_refused_pass_leaves_no_progress_for_the_next_one_on_its_channel(monkeypatch):
    store = dist.HashStore()
    monkeypatch.setattr(links, "_generation", lambda arrivals: 0)
    monkeypatch.delattr(dist.Store, "clone")
    refused, early = (RankSync(RankInfo(rank, 2, "fill", 1), Link(store, rank, 2), "pass") for rank in range(2))
    refused.post(b"pool", 0, 17)
    assert early.progress()[0].planned_step == 17
    refused.withdraw()
    refused.finish()  # Its pipeline is still running.
    assert early.progress()[0] == Progress()
