"""An iterable goes on exactly from a state, in that epoch and in the later ones, or the restore is refused."""

import random
import threading
from itertools import islice

import anyio
import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

import streamload as sl
from tests.support import ids, plain, through_json

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def hugging_face(shuffled=False):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"id": range(24)}).to_iterable_dataset(num_shards=4)
    return data.shuffle(seed=1, buffer_size=5) if shuffled else data


class Holding(IterableDataset):
    def __init__(self):
        self.data = hugging_face()

    def __iter__(self):
        yield from self.data

    def state_dict(self):
        return self.data.state_dict()

    def load_state_dict(self, state):
        self.data.load_state_dict(state)


class KeepsItsStart(IterableDataset):
    start = given = 0

    def __iter__(self):
        for number in range(self.start + 1, 25):
            self.given = number
            yield {"id": number}

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = self.given = state["given"]


class RunsOut(KeepsItsStart):
    def __iter__(self):
        while self.given < 24:
            self.given += 1
            yield {"id": self.given}


KINDS = {"plain": hugging_face, "shuffled": lambda: hugging_face(True), "holding": Holding, "own": KeepsItsStart}


def check_restores(make, set_epoch):
    """States from the middle, the last batch and the end of an epoch give its rest, and two whole epochs."""

    def begin(data, epoch):
        return set_epoch and data.set_epoch(epoch)

    (data, loader), given, states = make(), [], []
    for epoch in range(4):
        begin(data, epoch)
        given.append([])
        for batch in loader:
            given[-1] += batch["id"].tolist()
            if epoch == 1 and len(given[-1]) in (9, 24):
                states.append((len(given[-1]), loader.state_dict()))
        states += [(None, loader.state_dict())] * (epoch == 1)
    for count, state in states:
        data, loader = make()
        loader.load_state_dict(through_json(state))
        assert count is None or ids(loader) == given[1][count:]
        for epoch in (2, 3):
            begin(data, epoch)
            assert ids(loader) == given[epoch]


@pytest.mark.parametrize("workers", WORKERS, ids=str)
@pytest.mark.parametrize(
    ("kind", "set_epoch"), [*((kind, False) for kind in KINDS), ("plain", True), ("shuffled", True)]
)
@pytest.mark.sampled(3)
def test_the_epochs_after_a_restore_are_whole(kind, set_epoch, workers):
    check_restores(lambda: (data := KINDS[kind](), sl.DataLoader(data, 3, **workers)), set_epoch)


@pytest.mark.parametrize("kind", KINDS)
def test_so_are_a_loaders_and_the_datasets_own(kind):
    unbroken, loader = (sl.Loader(KINDS[kind](), batch_size=3, pool=500) for _ in range(2))
    expected = [ids(unbroken) for _ in range(3)]
    given = ids(loader, 5)
    (restored := sl.Loader(data := KINDS[kind](), batch_size=3, pool=500)).load_state_dict(loader.state_dict())
    assert given + ids(restored) == expected[0]
    assert kind in ("holding", "own") or len(list(data)) == 24
    assert [ids(restored), ids(restored)] == expected[1:]


def test_an_iterable_that_has_run_out_is_not_begun_again():
    ids(loader := sl.DataLoader(RunsOut(), 3), 8)
    (restored := sl.DataLoader(RunsOut(), 3)).load_state_dict(loader.state_dict())
    assert ids(restored) == ids(restored) == ids(restored) == []


class Made(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return self.items()


def unseeded():
    return np.random.default_rng()


def through_a_buffer():
    buffer = list(range(5000))
    for number in range(5000, 5100):
        place = random.randrange(5000)
        yield buffer[place]
        buffer[place] = number


def end_workers(iterator):
    """Torch waits for ten seconds if the garbage collector is what ends them, as it is after an exception."""
    iterator._shutdown_workers()


def train(loader, steps=None):
    """A loop that draws from the global generators between batches, as dropout does."""
    return [(plain(batch), torch.rand(1).item(), random.random()) for batch in islice(loader, steps)]


@pytest.mark.parametrize(
    ("items", "workers"),
    [
        (lambda: iter(unseeded().permutation(500).tolist()), 0),
        (lambda: iter(unseeded().permutation(500).tolist()), 2),
        (lambda: ({"place": i, "id": each} for i, each in enumerate(unseeded().permutation(500))), 0),
        (lambda: ({"x": row, "source": "web"} for row in unseeded().permutation(np.eye(99))), 0),
        (through_a_buffer, 0),
    ],
)
def test_an_iterable_that_does_not_repeat_itself_is_refused(items, workers):
    random.seed(0)
    options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}  # It holds lambdas.
    train(loader := sl.DataLoader(Made(items), 4, **options), 7)
    loader.load_state_dict(state := loader.state_dict())
    with pytest.raises(sl.StateError, match="gives other items than when the state was saved"):
        list(batches := iter(loader))
    if workers:
        end_workers(batches)
    loader.load_state_dict(state, strict=False)
    assert list(loader)


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize(
    "items",
    [
        lambda: (torch.rand(3) for _ in range(60)),
        lambda: ((i, random.randrange(4)) for i in torch.randperm(60).tolist()),
    ],
)
def test_draws_from_the_generators_that_the_loop_uses_too_are_no_fault(items, batch_size):
    torch.manual_seed(0), random.seed(0)
    batches = iter(loader := sl.DataLoader(Made(items), batch_size))
    torch.rand(1)
    train(batches, 6)
    state, rest = loader.state_dict(), train(batches)
    for done in (0, 3):  # It is saved again on the way.
        loader.load_state_dict(state)
        assert train(loader, 3) == rest[done : done + 3]
        state = loader.state_dict()


def test_nor_is_augmentation_that_no_seed_repeats():
    loader = sl.DataLoader(Made(lambda: ({"id": i, "x": unseeded().random(2)} for i in range(30))), 4)
    given = ids(loader, 5)
    loader.load_state_dict(loader.state_dict())
    assert given + ids(loader) == list(range(30))


@pytest.mark.parametrize("batch_size", [None, 2])
def test_far_into_an_epoch_few_items_are_looked_at_and_a_late_change_is_noticed(batch_size):
    class Item(dict):
        def items(self):
            looked_at.append(self["id"])
            return super().items()

    looked_at, order = [], list(range(4000))
    made = Made(lambda: (Item(id=each, x=random.random()) for each in order))
    loader = sl.DataLoader(made, batch_size, collate_fn=str)
    train(batches := iter(loader), 1500)
    assert len(looked_at) < 150
    state, rest = loader.state_dict(), train(batches, 3)
    loader.load_state_dict(state)
    assert train(loader, 3) == rest
    order[1000:] = reversed(order[1000:])
    loader.load_state_dict(state)
    with pytest.raises(sl.StateError, match="gives other items"):
        iter(loader)


class Gated:
    """Item 4 draws its noise and then waits, once."""

    def __init__(self, event):
        self.reached, self.open = event(), event()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        noise = torch.rand(1).item()
        if index == 4:
            self.reached.set()
            assert self.open.wait(20)
        return index, noise


async def cancelled_at_the_gate(loader):
    async def take():
        async for batch in loader:
            given.append(plain(batch))

    given = []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(take)
        while len(given) < 2 or not loader.dataset.reached.is_set():
            await anyio.sleep(0.002)
        await anyio.sleep(0.01)
        tasks.cancel_scope.cancel()
    return given


def test_a_state_after_a_cancelled_wait_has_the_random_state_of_the_last_batch():
    torch.manual_seed(0)
    given = anyio.run(cancelled_at_the_gate, loader := sl.DataLoader(Gated(threading.Event), 2))
    state = loader.state_dict()
    loader.dataset.open.set()
    loader.load_state_dict(state)
    given += map(plain, loader)
    torch.manual_seed(0)
    assert given == list(map(plain, loader))


@pytest.mark.parametrize("asynchronously", [False, True])
def test_the_pass_after_a_cancelled_wait_is_whole_with_persistent_workers(asynchronously):
    async def indices():
        return [batch[0].tolist() async for batch in loader]

    loader = sl.DataLoader(Gated(torch.multiprocessing.Event), 2, num_workers=2, persistent_workers=True)
    anyio.run(cancelled_at_the_gate, loader)
    threading.Timer(0.05, loader.dataset.open.set).start()
    given = anyio.run(indices) if asynchronously else [batch[0].tolist() for batch in loader]
    end_workers(loader._iterator)
    assert given == [[i, i + 1] for i in range(0, 12, 2)]


def test_a_state_that_cannot_be_exact_needs_strict_false(monkeypatch):
    class Unsaved(list):
        state_dict, load_state_dict = lambda self: {"lock": threading.Lock()}, print

    next(iter(loader := sl.DataLoader(Unsaved(range(4)))))
    with pytest.warns(UserWarning, match="state is not saved"):
        state = loader.state_dict()
    with pytest.raises(sl.StateError, match="own state was not saved"):
        loader.load_state_dict(state)
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(sl.StateError, match="on 1 ranks, which 2 cannot finish"):
        loader.load_state_dict(state)
    loader.load_state_dict(state, strict=False)
    assert len(list(loader)) == 4
