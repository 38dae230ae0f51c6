"""Runs the cases of test_ray.py, one after the other on one cluster, and prints the name of each that has passed."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import wait
from pathlib import Path

import pytest

import streamload as sl
from tests.integrations import ray_cluster
from tests.saving.jobs import job, taken
from tests.support import batches, eventually, plain, samples, write

ray = ray_cluster.isolated_ray()
from streamload.integrations.ray import RayExecutor  # noqa: E402

ROOT = Path(sys.argv[1])


def loader(**where):
    def slow(row, rng):
        time.sleep(0.002)
        return {**row, "noise": rng.random()}

    data = sl.wrap(samples(1500)).map(slow, random=True, **where)
    return sl.Loader(data, batch_size=50, shuffle=True, prefetch=1, pool="20kB")


def places(executor):
    """The node of each worker, by its process."""

    def place():
        time.sleep(0.1)
        return os.getpid(), ray.get_runtime_context().get_node_id()

    found = {}

    def has_both():
        found.update(future.result() for future in [executor.submit(place) for _ in range(4)])
        return len(found) == 2

    eventually(has_both, 60)
    return found


def it_starts_no_cluster():
    with pytest.raises(RuntimeError, match="starts no cluster"):
        RayExecutor(2)
    assert not ray.is_initialized()


def it_is_an_executor(executor, **_):
    assert len(set(places(executor).values())) == 2
    assert list(executor.map(lambda a, b: a * b, [2, 3], [5, 7])) == [10, 21]
    with pytest.raises(ZeroDivisionError) as caught:
        executor.submit(lambda: 1 / 0).result()
    assert type(caught.value) is ZeroDivisionError
    with pytest.raises(KeyError, match="item 3 of"):
        list(sl.wrap([{"a": 1}] * 3 + [{}]).map(lambda row: row["a"], executor=executor))


def a_killed_worker_is_replaced(executor, expected, **_):
    before, found = places(executor), iter(own := loader(executor=executor))
    first = [plain(next(found)) for _ in range(3)]
    os.kill(killed := min(before), signal.SIGKILL)
    assert first + list(map(plain, found)) == expected
    assert killed not in places(executor)
    own.close()


def a_killed_driver_resumes(executor, cluster, **_):
    executor.shutdown()
    data = job(sl.read(write(ROOT / "in", samples(400), shards=8)), ROOT)
    (ROOT / "hold").write_text("310")
    with subprocess.Popen([sys.executable, __file__, ROOT, cluster.address]) as driver:
        eventually(lambda: (ROOT / "held").exists() or driver.poll(), 90)
        driver.kill()
    (ROOT / "hold").unlink()
    assert taken(ROOT)[0]
    with RayExecutor(2) as own:
        saved = data.save(ROOT / "out", executor=own, resume=True)
    rest, pids = taken(ROOT)
    assert 0 < len(rest) <= 150
    assert os.getpid() not in pids
    assert list(map(plain, saved)) == list(map(plain, data))


def a_worker_without_a_place_is_an_error(**_):
    with (
        RayExecutor(1, timeout=1, num_gpus=1) as own,
        pytest.raises(sl.WorkerError, match="no worker has found a place"),
    ):
        own.submit(int).result()


def a_call_that_kills_its_workers_is_an_error(**_):
    with RayExecutor(1) as own:
        deadly, sound = own.submit(os._exit, 1), own.submit(int, "5")
        assert "have died in the same call" in str(deadly.exception())
        assert sound.result() == 5


def a_killed_node_leaves_its_calls_to_the_others(cluster, expected, **_):
    with RayExecutor(2) as own:
        places(own)
        first = [plain(next(found := iter(loader(executor=own))))]
        cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
        assert first + list(map(plain, found)) == expected


def a_cluster_that_is_gone_is_an_error(cluster, **_):
    own = RayExecutor(1)
    own.submit(int).result()
    running = own.submit(time.sleep, 1000)
    cluster.head_node.kill_gcs_server()
    cluster.head_node.kill_raylet()
    assert wait([running], 55).done
    assert isinstance(running.exception(), sl.WorkerError)
    with pytest.raises(sl.WorkerError, match="Ray"):
        list(loader(executor=own))
    own.shutdown()


CASES = [
    it_is_an_executor,
    a_killed_worker_is_replaced,
    a_killed_driver_resumes,
    a_worker_without_a_place_is_an_error,
    a_call_that_kills_its_workers_is_an_error,
    a_killed_node_leaves_its_calls_to_the_others,
    a_cluster_that_is_gone_is_an_error,
]

if sys.argv[2:]:
    ray_cluster.join(sys.argv[2])
    job(sl.read(ROOT / "in"), ROOT).save(ROOT / "out", executor=RayExecutor(2))
else:
    it_starts_no_cluster()
    with ray_cluster.two_nodes() as cluster:
        ray_cluster.join(cluster.address)
        given = {"executor": RayExecutor(2), "cluster": cluster, "expected": batches(loader())}
        for case in CASES:
            began = time.monotonic()
            case(**given)
            print(json.dumps([case.__name__, round(time.monotonic() - began)]), flush=True)
        os._exit(0)
