"""`DataLoader` gives torch's batches, and goes on exactly from a state."""

import copy
import io
import pickle
import random
import sqlite3
from itertools import islice

import anyio
import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, IterableDataset, WeightedRandomSampler, get_worker_info

import streamload as sl
from tests.support import eventually, plain, through_json

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")


def noise():
    return [torch.rand(1).item(), random.random(), np.random.random()]


def worker():
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


class Noisy:
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return [index, worker()[0], *noise()]


class Stream(IterableDataset):
    """Workers have unequal shares, which are shuffled by the global generator."""

    def __iter__(self):
        own = range(100 * worker()[0], 100 * worker()[0] + 22 - 15 * worker()[0])
        return ([own[i], *noise()] for i in torch.randperm(len(own)).tolist())


class Counting(IterableDataset):
    def __init__(self):
        self.epoch = self.given = 0

    def __iter__(self):
        while self.given < 17 - 5 * worker()[0]:
            self.given += 1
            yield [self.epoch, self.given, worker()[0], *noise()]
        self.epoch, self.given = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "given": np.int64(self.given)}

    def load_state_dict(self, state):
        self.epoch, self.given = state["epoch"], int(state["given"])


class StartsAnew(Counting):
    def __iter__(self):
        for self.given in range(1, 20):
            yield self.given


class OwnNoise(Noisy):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.rng.random()


class OwnOrder:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 23

    def __iter__(self):
        return iter(self.rng.permutation(23).tolist())


CASES = {
    "shuffled": lambda: (Noisy(), {"shuffle": True}),
    "generator": lambda: (Noisy(), {"shuffle": True, "generator": torch.Generator().manual_seed(3)}),
    "weighted": lambda: (Noisy(), {"sampler": WeightedRandomSampler(range(23), 20)}),
    "own order": lambda: (Noisy(), {"sampler": OwnOrder(), "batch_size": None}),
    "own noise": lambda: (OwnNoise(), {}),
    "starts anew": lambda: (StartsAnew(), {}),
    "stream": lambda: (Stream(), {}),
    "stateful": lambda: (Counting(), {}),
}
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def make(name, workers, kind=sl.DataLoader, seed=0, **more):
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    dataset, options = CASES[name]()
    return kind(dataset, **{"batch_size": 3, **options, **workers, **more})


def epochs(loader, count=1):
    return [plain(batch) for _ in range(count) for batch in loader]


@pytest.mark.parametrize("workers", WORKERS, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_batches_and_random_states_are_torchs(name, workers):
    theirs = epochs(make(name, workers, torch.utils.data.DataLoader), 2), noise()
    assert (epochs(make(name, workers), 2), noise()) == theirs


@pytest.mark.parametrize("workers", WORKERS, ids=str)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_a_state_gives_the_batches_that_would_have_come_with_their_augmentation(name, workers):
    loader, expected, states = make(name, workers), [], []
    for epoch in range(3):
        states.append((epoch, len(expected), loader.state_dict()))
        for step, batch in enumerate(loader):
            expected.append(plain(batch))
            states += [(epoch, len(expected), loader.state_dict())] * (epoch == 1 and step in (0, 4, 6))
    for epoch, given, state in states[1:-1]:
        torch.save(state, file := io.BytesIO())
        (restored := make(name, workers, seed=99)).load_state_dict(
            through_json(torch.load(io.BytesIO(file.getvalue())))
        )
        assert epochs(restored, 3 - epoch) == expected[given:]


@pytest.mark.parametrize("every", [1, 3, 0])
def test_a_restored_loader_can_be_saved_again(every):
    def fresh():
        return make("stateful", {"num_workers": 2}, snapshot_every_n_steps=every)

    expected, given, state = epochs(fresh()), [], fresh().state_dict()
    for count in (3, 4, None):
        (loader := fresh()).load_state_dict(state)
        given += map(plain, islice(loader, count))
        state = loader.state_dict()
    assert given == expected


def test_another_ranks_state_gives_this_ranks_rest(monkeypatch):
    def on_rank(rank):
        monkeypatch.setenv("RANK", str(rank)), monkeypatch.setenv("WORLD_SIZE", "2")
        return sl.DataLoader(range(40), 3, sampler=DistributedSampler(range(40), 2, rank))

    (first := on_rank(0)).sampler.set_epoch(5)
    list(islice(first, 2))
    state = first.state_dict()
    (unbroken := on_rank(1)).sampler.set_epoch(5)
    (second := on_rank(1)).load_state_dict(state)
    assert epochs(second) == epochs(unbroken)[2:]


def test_states_that_do_not_fit_are_refused():
    next(iter(loader := make("stream", {})))
    with pytest.raises(sl.StateError, match="cannot serve num_workers=2"):
        make("stream", {"num_workers": 2}).load_state_dict(loader.state_dict())
    with pytest.raises(sl.StateError, match="batch_size was 3 and is 4"):
        make("stream", {}, batch_size=4).load_state_dict(loader.state_dict())
    with pytest.raises(sl.StateError, match="not a state from streamload's DataLoader"):
        loader.load_state_dict(sl.Loader([1]).state_dict())


def test_a_sampler_that_cannot_be_repeated_is_an_error():
    class Unseeded:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(1000).tolist())

    next(iter(loader := sl.DataLoader(range(1000), 10, sampler=Unseeded())))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(sl.StateError, match="gives other indices"):
        list(loader)


def test_a_state_cannot_name_a_function():
    from streamload.dropin import safe_pickle

    with pytest.raises(pickle.UnpicklingError, match="names"):
        safe_pickle.loads(pickle.dumps(print))


def test_without_workers_the_callers_thread_loads_and_nothing_is_read_ahead():
    connection, asked = sqlite3.connect(":memory:"), []

    class Rows:
        def __len__(self):
            return 9

        def __getitem__(self, index):
            asked.append(index)
            return connection.execute("select ? / 2.0", (index,)).fetchone()[0]

    loader = sl.DataLoader(Rows(), 2, dtype=torch.float16, device="auto")
    assert plain(next(iter(loader)).cpu()) == ("torch.float16", (2,), [0, 0.5]) and asked == [0, 1]
    assert (loader.stats().batches, loader.stats().rows, loader.stats().slowest) == (1, 2, "load")
    connection.close()


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("workers", WORKERS[:2], ids=str)
def test_async_for_gives_the_same_and_a_cancelled_wait_loses_nothing(workers, backend):
    async def take(loader):
        given, iterator = [], aiter(loader)
        while True:
            with anyio.move_on_after(0.0002):
                if (batch := await anext(iterator, None)) is None:
                    return given
                given.append(plain(batch))

    assert anyio.run(take, make("stateful", workers), backend=backend) == epochs(make("stateful", workers))


def test_async_for_goes_through_a_subclasss_own_iter():
    class Tenfold(sl.DataLoader):
        def __iter__(self):
            return (10 * batch for batch in super().__iter__())

    async def take():
        return [batch.tolist() async for batch in Tenfold(range(4), 2)]

    assert anyio.run(take) == [[0, 10], [20, 30]]


def test_break_ends_the_workers_and_the_loader_can_be_copied():
    iterator = iter(loader := make("shuffled", {"num_workers": 2}))
    next(iterator)
    processes = iterator._workers
    del iterator
    eventually(lambda: not any(process.is_alive() for process in processes))
    assert len(epochs(copy.deepcopy(loader))) == len(epochs(pickle.loads(pickle.dumps(loader)))) == 8
