import gzip
import io
import json
import pickle
import sqlite3
import threading
from collections import namedtuple
from contextlib import closing

import h5py
import numpy as np
import pytest

import streamload as sl
from tests.support import batches, eventually, ids, through_json

ROWS, POOL = 900, 80_000


def lines(file):
    for line in io.TextIOWrapper(file, encoding="utf-8"):
        yield json.loads(line)


def all_at_once(file):
    yield from map(json.loads, file.read().splitlines())


def as_list(file):
    return [json.loads(line) for line in file]


def hdf5(file):
    with h5py.File(file) as arrays:
        yield from ({"id": each} for start in range(0, ROWS, 50) for each in arrays["id"][start : start + 50].tolist())


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.own").write_text("".join(json.dumps({"id": i, "text": "x" * 80}) + "\n" for i in range(ROWS)))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["id"], file["unread"] = np.arange(ROWS), np.zeros(100_000)
    return tmp_path / "a.own"


@pytest.mark.parametrize("function", [lines, all_at_once, as_list, hdf5])
def test_ranks_get_fair_shares_of_one_file_however_it_is_read(path, function):
    data = sl.read(path.with_suffix(".h5") if function is hdf5 else path, format=function)
    shares = [ids(sl.Loader(data, batch_size=50, pool=POOL, ranks=sl.Ranks(n, 3, uneven="exact"))) for n in range(3)]
    assert sorted(row for share in shares for row in share) == list(range(ROWS))
    assert all(abs(len(share) - ROWS / 3) < ROWS / 10 for share in shares)


@pytest.mark.parametrize("function", [lines, all_at_once])
def test_a_loader_with_a_lambda_can_be_pickled_and_restored(path, function):
    def make():
        return sl.Loader(sl.read(path, format=lambda file: function(file)), batch_size=50, pool=POOL, shuffle=True)

    whole, first, second = batches(make()), make(), make()
    assert batches(pickle.loads(pickle.dumps(first))) == whole
    taken = batches(running := iter(first), 7)
    second.load_state_dict(through_json(first.state_dict()))
    assert taken + batches(second) == whole
    assert taken + batches(running) == whole


@pytest.mark.parametrize(("function", "runs"), [(lines, 2), (as_list, 2), (all_at_once, 3)])
def test_samples_are_counted_only_where_the_place_tells_nothing_and_only_once(path, function, runs):
    calls = []
    loader = sl.Loader(
        sl.read(path, format=lambda file: calls.append(1) or function(file)), batch_size=50, pool=1_000_000
    )
    assert ids(loader) == ids(loader) == list(range(ROWS))
    assert len(calls) == runs


def test_a_function_may_reuse_its_buffer_and_hold_what_belongs_to_a_thread(path):
    def reuse(file):
        sample = {"id": np.zeros(1, np.int64)}
        with closing(sqlite3.connect(":memory:")) as database:
            for row in range(ROWS):
                sample["id"][:] = database.execute("select ?", [row]).fetchone()
                yield sample

    found = ids(sl.Loader(sl.read(path, format=reuse), batch_size=50, pool=POOL, workers=3))
    assert found == [[row] for row in range(ROWS)]


@pytest.mark.parametrize("make", [lambda i: i, lambda i: (i, [i, 1]), lambda i: namedtuple("P", "x y")(i, {"z": i})])
def test_samples_that_are_no_dicts_give_the_batches_of_a_wrapped_list(path, make):
    samples = [make(i) for i in range(5)]
    samples = [type(samples[0])(*each) for each in samples] if hasattr(samples[0], "x") else samples
    data = sl.read(path, format=lambda file: iter(samples))
    assert batches(sl.Loader(data, batch_size=2)) == batches(sl.Loader(samples, batch_size=2))


def test_a_timeout_closes_the_generator_even_while_it_is_being_counted(path):
    began, ended = threading.Event(), threading.Event()

    def endless(file):
        try:
            began.set()
            while True:
                yield {"id": 1}
        finally:
            ended.set()

    while not began.is_set():
        with pytest.raises(sl.LoaderTimeoutError):
            next(iter(sl.Loader(sl.read(path, format=endless), pool=POOL, timeout=0.1)))
    eventually(ended.is_set)


def test_break_closes_the_generator_and_its_file(path):
    files = []

    def slow(file):
        files.append(file)
        while data := file.read(10):
            yield {"data": data * 100}

    path.write_bytes(bytes(1_000_000))
    with sl.Loader(sl.read(path, format=slow), batch_size=2, pool="4MB") as loader:
        for _ in loader:
            break
        eventually(lambda: all(file.closed for file in files))


def test_an_error_names_the_shard_and_the_row_and_skip_keeps_the_rows_before_it(path):
    path.write_text(path.read_text().replace('{"id": 700', "oops"))
    for function in (lines, all_at_once):
        with pytest.raises(sl.ShardError, match=r"a\.own, row 700: .* JSONDecodeError"):
            ids(sl.Loader(sl.read(path, format=function), batch_size=50, pool=POOL))
        loader = sl.Loader(sl.read(path, format=function, on_error="skip"), batch_size=50, pool=POOL)
        assert ids(loader) == list(range(700))
        assert loader.stats().skipped == 1


def test_a_change_of_the_file_is_an_error_even_if_the_function_swallows_it(path):
    def careless(file):
        path.write_text("changed")
        try:
            file.seek(80_000)
            yield {"id": len(file.read())}
        except Exception:
            return

    with pytest.raises(sl.StorageError, match="changed"):
        ids(sl.Loader(sl.read(path, format=careless, on_error="skip")))


def test_mistakes_in_the_function_are_named(path):
    counts = iter([ROWS, ROWS - 1])
    packed = path.with_suffix(".gz")
    packed.write_bytes(gzip.compress(path.read_bytes()))
    for data, message in [
        (sl.read(path, format=lambda file: {"id": 1}), "must yield samples"),
        (sl.read(path, format=lambda file: ({"id": i} for i in range(next(counts)))), "same samples each time"),
        (sl.read(packed, format=all_at_once), "decompress gzip itself"),
        (sl.read(path, format=lines, columns=["idd"]), "no column 'idd'.* 'id', 'text'"),
    ]:
        with pytest.raises(sl.StreamloadError, match=message):
            ids(sl.Loader(data, batch_size=50, pool=POOL))
