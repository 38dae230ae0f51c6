"""A user's code may change what it gets in place, and nothing else changes."""

import dataclasses
import io
import threading
from collections import OrderedDict, UserDict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils.data import TensorDataset

import streamload as sl
from tests.support import write

Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object


class Plain:
    def __init__(self, x):
        self.x, self.lock = x, threading.Lock()


class CopiesItself(Plain):
    def __deepcopy__(self, memo):
        return CopiesItself(self.x.__deepcopy__(memo))


class Attributes(dict):
    def __init__(self, **members):
        super().__init__(members)
        self.__dict__ = self


class Delegating:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


HOLDERS = {
    "delegating": (lambda x: Delegating(Plain(x)), lambda sample: sample.x),
    "bare": (lambda x: x, lambda sample: sample),
    "dict": (lambda x: {"x": x}, lambda sample: sample["x"]),
    "nested": (lambda x: {"a": [{"b": (0, x)}]}, lambda sample: sample["a"][0]["b"][1]),
    "deque": (lambda x: OrderedDict(a=deque([x])), lambda sample: sample["a"][0]),
    "user dict": (lambda x: UserDict(x=x), lambda sample: sample["x"]),
    "attributes": (lambda x: Attributes(x=x), lambda sample: sample.x),
    "named tuple": (lambda x: Pair(x, 0), lambda sample: sample.x),
    "dataclass": (Frozen, lambda sample: sample.x),
    "objects": (lambda x: SimpleNamespace(a=Plain(x)), lambda sample: sample.a.x),
    "own copy": (CopiesItself, lambda sample: sample.x),
}


def doubled(x):
    x *= 2
    return x


@pytest.mark.parametrize("ones", [np.ones, torch.ones])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_map_does_not_change_the_wrapped_samples(holder, ones):
    (hold, find), table = HOLDERS[holder], ones((4, 2))
    data = sl.wrap([hold(row) for row in table]).map(lambda sample: doubled(find(sample)))
    rows = [*data, *data]
    assert [row.tolist() for row in rows] == [[2, 2]] * 8 and (table == 1).all()
    assert ones is np.ones or rows[0].untyped_storage().nbytes() == 8


def double(sample):
    doubled(sample[0])
    return sample


async def double_later(sample):
    return double(sample)


def double_columns(columns):
    return {0: [doubled(each) for each in columns[0]]}


def firsts(batches):
    return [float(row[0]) for batch in batches for row in batch[0]]


USES = {
    "map": lambda data: firsts(sl.Loader(data.map(double), batch_size=2)),
    "late": lambda data: firsts(sl.Loader(data.map(double, late=True), batch_size=2)),
    "async": lambda data: firsts(sl.Loader(data.map(double_later), batch_size=2)),
    "batched": lambda data: firsts(sl.Loader(data.map(double_columns, batched=True), batch_size=2)),
    "filter": lambda data: [2 * each for each in firsts(sl.Loader(data.filter(double), batch_size=2))],
    "collate": lambda data: firsts(sl.Loader(data, batch_size=2, collate=lambda rows: [[double(r)[0] for r in rows]])),
    "batches": lambda data: firsts(map(double, sl.Loader(data, batch_size=2))),
    "items as batches": lambda data: [float(double(item)[0][0]) for item in sl.Loader(data)],
    "iteration": lambda data: [float(double(sample)[0][0]) for sample in data],
    "head": lambda data: [float(double(sample)[0][0]) for sample in data.head(4)],
}


class Keeping:
    def __init__(self, table):
        self.rows = [(row,) for row in table]

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("use", USES)
def test_no_use_changes_a_source_or_a_row_that_comes_again(use):
    table = torch.ones(4, 2)
    sources = TensorDataset(table), Keeping(table.numpy()), [(table[0],)] * 4
    for data in (*map(sl.wrap, sources), sl.wrap(sources[0], order=[1, 1, 1, 1])):
        assert USES[use](data) == [2] * 4 and (table == 1).all()


def test_what_an_earlier_map_has_looked_up_is_not_changed(tmp_path):
    table = np.ones(2)
    data = sl.read(write(tmp_path, [{"id": i} for i in range(6)])).map(lambda row: (table,)).map(double)
    assert firsts(sl.Loader(data, batch_size=4)) == [2] * 6


def test_a_filter_does_not_change_stored_rows(tmp_path):
    data = sl.read(write(tmp_path, rows := [{"words": ["a", "b"]}] * 6, "jsonl"))
    assert list(data.filter(lambda row: row["words"].pop())) == rows


def test_overlapping_windows_do_not_change_each_other():
    rows = [(np.ones((2, 1 + i % 2)),) for i in range(5)]
    data = sl.wrap(rows).windows(3).map(lambda window: [doubled(each).max() for each in window[0]])
    assert list(data) == [[2, 2, 2]] * 3


def test_a_read_only_array_may_be_changed_unless_it_is_large():
    small, large = np.broadcast_to(1.0, 2), np.broadcast_to(1.0, 10**7)
    assert sl.wrap([(small, large)]).map(lambda row: (doubled(row[0]).sum(), row[1] is large)).head() == [(4, True)]


def test_images_and_records_are_copied():
    PIL.Image.new("L", (8, 8)).save(file := io.BytesIO(), "PNG")
    image, records = PIL.Image.open(file), np.ones(1, [("x", int)])

    def change(sample):
        sample[0].thumbnail((4, 4))
        sample[1]["x"] *= 2
        return sample[0].size, sample[0].format, sample[1]["x"]

    assert sl.wrap([(image, records[0])]).map(change).head() == [((4, 4), "PNG", 2)]
    assert image.size == (8, 8) and records["x"] == 1


def test_tools_in_a_sample_are_shared():
    tools = io.BytesIO(), torch.nn.Linear(1, 1), TensorDataset(torch.ones(1)), object(), iter([1])
    (sample,) = sl.wrap([tools]).map(tuple)
    assert all(each is tool for each, tool in zip(sample, tools, strict=True))


def test_a_loop_may_change_the_values_that_a_batch_lists():
    rows = [{"x": np.ones((2, 1 + i)), "box": Plain(np.ones(1))} for i in range(4)]
    for batch in sl.Loader(rows, batch_size=2, collate={"x": sl.List()}):
        doubled(batch["x"][0]), doubled(batch["box"][0].x)
    assert all(row["x"].max() == row["box"].x == 1 for row in rows)


def test_what_a_sample_only_refers_to_is_shared_and_stays_equal_to_itself():
    corpus, speakers = Plain(np.ones((40, 2))), [Plain("ann"), Plain("bob")]
    items = [SimpleNamespace(corpus=corpus, speaker=speakers[i == 7], own=np.ones(1)) for i in range(40)]
    data = sl.wrap(items).filter(lambda item: item.speaker == speakers[1])
    assert list(data.map(lambda item: (item.corpus is corpus, doubled(item.own).item()))) == [(True, 2)]
    assert items[7].own == 1
