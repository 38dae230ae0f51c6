"""The default number of workers, and what `stats()` says about the GIL."""

import hashlib
import os
import sys
import time

import pytest
import torch

import streamload as sl
from streamload.concurrency import cores

V1 = {"cpu,cpuacct/cpu.cfs_quota_us": "1200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("expected", "own", "variables", "files"),
    [
        (96, 96, {}, {"cpu.max": "max 100000"}),
        (12, 96, {"LOCAL_WORLD_SIZE": "8", "WORLD_SIZE": "64"}, {}),
        (12, 12, {"LOCAL_WORLD_SIZE": "8"}, {}),  # The launcher has bound each rank to its share.
        (24, 96, {"WORLD_SIZE": "16"}, {}),  # There are four GPUs.
        (48, 96, {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, {}),
        (96, 96, {"LOCAL_WORLD_SIZE": ""}, {}),
        (7, 96, {}, {"cpu.max": "650000 100000"}),
        (5, 96, {"LOCAL_WORLD_SIZE": "2"}, {"pod/cpu.max": "1000000 100000", "pod/job/cpu.max": "2000000 100000"}),
        (2, 96, {}, {"pod/job/cpu.max": "50000 100000"}),
        (12, 96, {}, V1),
        (96, 96, {}, V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}),
    ],
)
def test_a_rank_has_its_share_of_the_mask_and_the_quota(expected, own, variables, files, tmp_path, monkeypatch):
    for name, text in {"own": "4:cpu,cpuacct:/docker/1\n3:memory:/\n0::/pod/job\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(96 if pid else own), raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert sl.Loader([1], batch_size=1).workers == expected


def spin(index):
    return index + sum(range(100_000)) % 1


def digest(index, data=bytes(2_000_000)):
    return index + hashlib.sha256(data).digest()[0] % 1


def nap(index):
    return time.sleep(0.001) or index


@pytest.mark.skipif(sys.platform != "linux" or not getattr(sys, "_is_gil_enabled", lambda: 1)(), reason="no GIL to see")
@pytest.mark.parametrize("function", [spin, digest, nap])
def test_stats_name_the_step_that_holds_the_gil_and_no_other(function):
    loader = sl.Loader(sl.wrap(range(10**6)).map(abs).map(function), batch_size=8, pool=2000, workers=4)
    deadline = time.monotonic() + 1
    for _ in loader:
        if time.monotonic() > deadline and loader.stats().gil is not None:
            break
    if function is spin:
        assert str(loader.stats()).endswith("the GIL is the limit, and map(spin) holds it most: give it processes=")
    else:
        assert loader.stats().gil_limit is None and "GIL" not in str(loader.stats())
