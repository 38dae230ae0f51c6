"""Datasets, samplers and iterables as people write them give the right rows through `wrap`."""

import gc
import multiprocessing
import os
import sqlite3
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, Subset, TensorDataset

import streamload as sl
from tests.support import ids, through_json


class OneFile:
    def __init__(self, path, count):
        path.write_bytes(np.arange(count).tobytes())
        self.file, self.count, self.threads = path.open("rb"), count, set()

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.threads.add(threading.current_thread())
        self.file.seek(8 * index)
        time.sleep(0)
        return {"id": index, "read": int.from_bytes(self.file.read(8), "little")}


def test_one_thread_indexes_a_dataset_for_all_its_loaders_and_epochs(tmp_path):
    dataset = OneFile(tmp_path / "numbers", 2000)
    train, validation = (sl.Loader(Subset(dataset, range(first, 2000, 2)), batch_size=8) for first in (0, 1))
    mapped = sl.Loader(sl.wrap(dataset).map(dict), batch_size=16)
    for _ in range(2):
        assert all(
            torch.equal(b["id"], b["read"]) for each in zip(train, validation, mapped, strict=True) for b in each
        )
    assert len(dataset.threads) == 1
    dataset.file.close()


@pytest.mark.filterwarnings("ignore:unclosed database")
def test_a_connection_that_is_opened_on_first_use_serves_every_epoch():
    class Rows:
        connection = None

        def __len__(self):
            return 20

        def __getitem__(self, index):
            self.connection = self.connection or sqlite3.connect(":memory:")
            return {"id": self.connection.execute("select ?", (index,)).fetchone()[0]}

    loader = sl.Loader(Rows(), batch_size=4)
    assert ids(loader) == ids(loader) == list(range(20))
    del loader
    gc.collect()


def test_workers_index_side_by_side_if_they_are_given():
    meeting = threading.Barrier(2, timeout=10)

    class Meeting:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            meeting.wait()
            return {"id": index}

    assert ids(sl.Loader(Meeting(), batch_size=1, workers=2)) == [0, 1]


def test_processes_see_what_was_changed_between_epochs():
    class Staged:
        epoch = 0

        def __len__(self):
            return 40

        def __getitem__(self, index):
            return {"id": self.epoch}

    with sl.Loader(sl.wrap(dataset := Staged(), processes=2), batch_size=2) as loader:
        for dataset.epoch in (0, 1, 1, 5):
            assert ids(loader) == [dataset.epoch] * 40


class Shifted:
    """A sampler that keeps its epoch under a name of its own."""

    def __init__(self):
        self.shift = 0

    def set_epoch(self, epoch):
        self.shift = epoch

    def __len__(self):
        return 1

    def __iter__(self):
        return iter([self.shift])


ROWS = [{"id": i} for i in range(30)]


@pytest.mark.parametrize("passes_before", [0, 2])
def test_a_samplers_epoch_is_left_alone_once_the_user_has_set_it(passes_before):
    loader = sl.Loader(sl.wrap(ROWS, order=(sampler := Shifted())), batch_size=1)
    assert [ids(loader) for _ in range(passes_before)] == [[0], [1]][:passes_before]
    sampler.set_epoch(7)
    assert ids(loader) == ids(loader) == [7]


def test_also_before_it_is_wrapped_and_inside_a_batch_sampler():
    (sampler := DistributedSampler(ROWS, 1, 0)).set_epoch(7)
    expected = list(sampler)
    loader = sl.Loader(sl.wrap(ROWS, batches=BatchSampler(sampler, 4, False)))
    assert ids(loader) == ids(loader) == expected


def test_what_an_earlier_loader_has_set_is_not_taken_for_the_users():
    sampler = DistributedSampler(ROWS, 1, 0)
    first = sl.Loader(sl.wrap(ROWS, order=sampler), batch_size=4)
    expected = [ids(first) for _ in range(3)]
    second = sl.Loader(sl.wrap(ROWS, order=sampler), batch_size=4)
    assert [ids(second) for _ in range(3)] == expected


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize("kind", [tuple, np.array, torch.tensor, list, iter])
def test_batches_may_be_of_any_type(kind, form):
    dataset = TensorDataset(torch.arange(12).reshape(4, 3))
    given = sl.Loader(sl.wrap(dataset, batches=form([kind([0, 1]), kind([3])])))
    assert [batch[0].tolist() for batch in given] == [[[0, 1, 2], [3, 4, 5]], [[9, 10, 11]]]


def test_batches_and_single_indices_are_not_taken_for_each_other():
    dataset = TensorDataset(torch.arange(12).reshape(4, 3))
    with pytest.raises(TypeError, match=r"wrap\(batches=\)"):
        list(sl.Loader(sl.wrap(dataset, order=[(0, 1)])))
    with pytest.raises(TypeError, match="single indices go in order="):
        list(sl.Loader(sl.wrap(dataset, batches=[0, 1])))
    with pytest.raises(ValueError, match="makes the batches"):
        sl.Loader(sl.wrap(dataset, batches=[[0]]), batch_size=2)


class ResetsAtTheEnd:
    """It shuffles by an epoch that it counts itself."""

    def __init__(self):
        self.epoch = self.i = 0

    def rest(self):
        for number in np.random.default_rng(self.epoch).permutation(500)[self.i :].tolist():
            self.i += 1
            yield {"id": number}

    def __iter__(self):
        yield from self.rest()
        self.epoch, self.i = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "i": self.i}

    def load_state_dict(self, state):
        self.epoch, self.i, self.resumed = state["epoch"], state["i"], True


class ResetsAtTheStart(ResetsAtTheEnd):
    def __iter__(self):
        self.i = self.i if vars(self).pop("resumed", False) else 0
        yield from self.rest()
        self.epoch += 1


class MakesItsState:
    def __iter__(self):
        self.state = {"i": 0}
        return self

    def __next__(self):
        if self.state["i"] == 500:
            raise StopIteration
        self.state["i"] += 1
        return {"id": self.state["i"]}

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state.update(state)


class IgnoresItsState(ResetsAtTheEnd):
    def __iter__(self):
        self.i = 0
        yield from self.rest()
        self.epoch += 1


class ItsOwnIterator(ResetsAtTheEnd):
    def __iter__(self):
        return self

    def __next__(self):
        if self.i == 500:
            self.epoch, self.i = self.epoch + 1, 0
            raise StopIteration
        self.i += 1
        return {"id": 1000 * self.epoch + self.i}


class BufferShuffledExamplesIterable:
    """It has the name, and the flaw, of the part of a Hugging Face dataset that shuffles."""

    __module__ = "datasets.iterable_dataset"


class LosesItsBuffer(ResetsAtTheEnd):
    def __init__(self):
        super().__init__()
        self._ex_iterable = BufferShuffledExamplesIterable()

    def __iter__(self):
        yield from self.rest()
        self.i = 0

    def state_dict(self):
        return {"epoch": 0, "i": self.i + 50}


@pytest.mark.parametrize("steps", [0, 3, 30])
@pytest.mark.parametrize(
    "kind", [ResetsAtTheEnd, ResetsAtTheStart, MakesItsState, IgnoresItsState, ItsOwnIterator, LosesItsBuffer]
)
def test_an_iterable_with_a_state_resumes_exactly_in_its_second_epoch(kind, steps):
    def make():
        return sl.Loader(kind(), batch_size=10, shuffle=True, pool=20_000)

    unbroken, loader = make(), make()
    expected = [ids(unbroken) for _ in range(3)]
    assert ids(loader) == expected[0]
    given = ids(loader, steps)
    (restored := make()).load_state_dict(through_json(loader.state_dict()))
    assert [given + ids(restored), ids(restored)] == expected[1:]


@pytest.mark.parametrize("batch_size", [None, 8])
@pytest.mark.parametrize("reused", ["array", "dict"])
def test_a_source_that_fills_one_object_again_is_an_error(reused, batch_size):
    array, sample = np.zeros(3), {}

    class Items:
        def __len__(self):
            return 20

        def __getitem__(self, index):
            array[:] = sample["id"] = range(20)[index]
            return {"x": array} if reused == "array" else sample

    for source in (Items(), (Items()[i] for i in range(20))):
        with pytest.raises(sl.StreamloadError, match="has changed an item that it gave before"):
            list(sl.Loader(source, batch_size=batch_size))


def test_an_iterator_that_resets_itself_serves_every_epoch():
    class Resets:
        __iter__, __next__ = MakesItsState.__iter__, MakesItsState.__next__

    loader = sl.Loader(Resets(), batch_size=7)
    assert ids(loader) == ids(loader) == list(range(1, 501))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_a_thread_of_its_own():
    loader = sl.Loader(Subset(ROWS, range(30)), batch_size=4, timeout=20)
    expected = ids(loader)
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(ids(loader) != expected))
    child.start()
    child.join()
    assert child.exitcode == 0
