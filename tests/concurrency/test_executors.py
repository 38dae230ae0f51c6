import multiprocessing
import os
import pickle
import shutil
import threading
import time
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import streamload as sl
from tests.support import batches, eventually, ids, plain, samples, through_json, write


@pytest.fixture
def shards(tmp_path):
    return sl.read(write(tmp_path / "in", samples(600), group=100))


class Watched(Executor):
    """Notes what each call would send, and how many are under way."""

    def __init__(self, inner):
        self.inner, self.max_workers = inner, 2
        self.sizes, self.open, self.most = [], set(), 0

    def submit(self, fn):
        self.sizes.append(len(sent := pickle.dumps(fn)))
        self.open.add(future := self.inner.submit(eval, "__import__('pickle').loads(sent)()", {"sent": sent}))
        self.most = max(self.most, len(self.open))
        future.add_done_callback(self.open.discard)
        return future


def job(data, **where):
    data = data.map(lambda row, rng: {**row, "noise": rng.random()}, random=True, **where)
    data = data.filter(lambda columns: columns["id"] % 7 != 0, batched=True, **where)
    data = data.map(lambda row, rng: {**row, "late": rng.random()}, random=True, late=True, **where)
    return sl.Loader(data, batch_size=16, shuffle=True, seed=3)


@pytest.mark.parametrize("kind", ["shards", "list"])
def test_batches_and_states_are_those_without_an_executor(process_pool, shards, kind):
    data = shards if kind == "shards" else sl.wrap(samples(600))
    expected = batches(job(data))
    with ThreadPoolExecutor(3) as threads:
        assert batches(job(data, executor=threads)) == expected
    first, alone = job(data, executor=process_pool), job(data)
    assert batches(first, 9) == batches(alone, 9) == expected[:9]
    assert first.state_dict() == alone.state_dict()
    for resumed in (job(data), job(data, executor=process_pool)):
        resumed.load_state_dict(through_json(first.state_dict()))
        assert batches(resumed) == expected[9:]
    assert process_pool.submit(int, "7").result() == 7


def test_a_generator_runs_on_it(process_pool, shards):
    def twice(row):
        yield from (row, row)

    assert [row["id"] for row in shards.map(twice, executor=process_pool)] == np.repeat(range(600), 2).tolist()


def test_a_large_function_is_loaded_once_and_seldom_sent(process_pool):
    class Model:
        def __init__(self):
            self.weights = np.random.default_rng(0).bytes(1_000_000)

        def __setstate__(self, state):
            vars(self).update(state, loaded=time.time_ns())

        def __call__(self, row):
            time.sleep(0.001)
            return {**row, "pid": os.getpid(), "loaded": self.loaded}

    watched = Watched(process_pool)
    loader = sl.Loader(sl.wrap(samples(1000)).map(Model(), executor=watched), batch_size=50)
    loads = {
        pair for _ in range(2) for b in loader for pair in zip(*(b[k].tolist() for k in ("pid", "loaded")), strict=True)
    }
    assert len(loads) == len(dict(loads)) <= 2
    assert os.getpid() not in dict(loads)
    assert sum(size > 1_000_000 for size in watched.sizes) < len(watched.sizes) / 2
    assert watched.most <= 4


def test_cheap_calls_share_their_trips(process_pool):
    watched = Watched(process_pool)
    assert sum(1 for _ in sl.wrap(range(32 * 300)).map(lambda item: -item, executor=watched)) == 32 * 300
    assert len(watched.sizes) < 200


def test_a_users_error_arrives_as_itself_with_its_row(process_pool, shards):
    class Odd(Exception):
        def __init__(self, row, why):
            super().__init__(f"{row} is {why}")

    def fails(row):
        if row["id"] == 250:
            raise Odd(row["id"], "odd")
        return row

    with pytest.raises(Odd, match=r"(?s)250 is odd.*in fails.*row 50 of .*part-001"):
        list(shards.map(fails, executor=process_pool))
    loader = sl.Loader(shards.map(fails, executor=process_pool, on_error="skip"), batch_size=50)
    assert ids(loader) == [*range(250), *range(251, 600)]
    assert loader.stats().skipped == 1


def test_what_cannot_be_pickled_is_an_error_but_runs_on_threads(process_pool, shards):
    lock = threading.Lock()
    with pytest.raises(TypeError, match="With executor=, the function"):
        list(shards.map(lambda row: lock and row, executor=process_pool, on_error="skip"))
    with pytest.raises(TypeError, match="results must be picklable"):
        list(shards.map(lambda row: threading.Lock(), executor=process_pool, on_error="skip"))
    with ThreadPoolExecutor(1) as threads:
        assert len(list(shards.map(lambda row: lock and row, executor=threads))) == 600


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_broken_executor_is_an_error_also_with_skip(shards):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process_pool:
        data = shards.map(lambda row: os._exit(1), executor=process_pool, on_error="skip")
        assert multiprocessing.active_children(), "it must fork before the pass has threads"
        for _ in range(2):
            with pytest.raises(sl.WorkerError, match=r"broken|takes no calls") as caught:
                list(data)
            assert isinstance(caught.value, BrokenExecutor)
    with ThreadPoolExecutor(1) as threads:
        data = shards.filter(bool, executor=threads, on_error="skip")
    with pytest.raises(sl.WorkerError, match="after shutdown"):
        list(data)


class Never(Executor):
    def __init__(self, cancels=False):
        self.futures, self.cancels = [], cancels

    def submit(self, fn):
        self.futures.append(future := Future())
        return future if not self.cancels or future.cancel() else None


def test_a_cancelled_call_is_an_error_and_an_ended_pass_cancels_its_calls(shards):
    with pytest.raises(sl.WorkerError, match="cancelled a call"):
        list(shards.map(dict, executor=Never(cancels=True)))
    never = Never()
    with pytest.raises(sl.LoaderTimeoutError), sl.Loader(shards.map(dict, executor=never), timeout=0.3) as loader:
        next(iter(loader))
    eventually(lambda: never.futures and all(future.cancelled() for future in never.futures))


def test_wrong_arguments(process_pool, shards):
    async def fetch(row):
        return row

    with pytest.raises(TypeError, match=r"must be a concurrent\.futures\.Executor"):
        shards.map(dict, executor=ProcessPoolExecutor)
    with pytest.raises(ValueError, match="not both"):
        shards.decode({"x": sl.Image()}, executor=process_pool, processes=2)
    with pytest.raises(ValueError, match="async function"):
        shards.map(fetch, executor=process_pool)


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number in range(12):
        Image.fromarray(np.random.default_rng(number).integers(0, 255, (40, 50, 3), np.uint8)).save(
            folder / f"{number}.png"
        )
    (folder / "5.png").write_bytes(b"no picture")
    return folder


def decoded(folder, **where):
    image = sl.Image(size=16, crop="random", flip=True)
    return sl.Loader(sl.files(folder).decode({"path": image}, on_error="skip", **where), batch_size=4, shuffle=True)


def test_decoding_gives_the_same(process_pool, photos):
    expected = batches(decoded(photos))
    assert sum(len(batch["path"][2]) for batch in expected) == 11
    with ThreadPoolExecutor(2) as threads:
        assert batches(decoded(photos, executor=process_pool)) == batches(decoded(photos, executor=threads)) == expected


@pytest.mark.parametrize("theirs", ["none", "others"])
def test_a_worker_that_lacks_the_local_files_gets_their_bytes(photos, tmp_path, theirs):
    other = tmp_path / "others"
    if theirs == "others":
        shutil.copytree(photos, other)
        for path in other.iterdir():
            Image.new("RGB", (40, 50)).save(path)

    class OtherMachine(Executor):
        def submit(self, fn):
            future = Future()
            future.set_result(pickle.loads(pickle.dumps(fn).replace(bytes(photos), bytes(other)))())
            return future

    assert list(map(plain, decoded(photos, executor=OtherMachine()))) == batches(decoded(photos))
