import tracemalloc
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import streamload as sl
from streamload.kernels import extension
from streamload.kernels.recycler import Recycler

pytestmark = pytest.mark.skipif(not extension.available(), reason="only the native kernel recycles")
BYTE = np.dtype(np.uint8)
ROWS = [{"x": np.full((300 + index % 50, 64), index, np.float32)} for index in range(1200)]


def address(array):
    return array.__array_interface__["data"][0]


def test_a_buffer_is_lent_again_only_when_its_last_view_is_gone():
    recycler = Recycler()
    array = recycler.empty((100_000,), BYTE)
    first, view = address(array), torch.from_numpy(array[10:].reshape(-1, 10))[3]
    del array
    assert address(other := recycler.empty((100_000,), BYTE)) != first
    del view
    assert address(recycler.empty((90_000,), BYTE)) == first != address(other)


def test_a_loan_outlives_its_recycler_and_keeps_no_other_buffer_alive():
    tracemalloc.start()
    try:
        recycler = Recycler()
        kept, *others = (recycler.empty((1_000_000,), BYTE) for _ in range(5))
        kept[:] = 7
        del others[:2], recycler
        del others
        assert tracemalloc.get_traced_memory()[0] < 1_500_000
        assert (kept == 7).all()
    finally:
        tracemalloc.stop()


def test_idle_buffers_of_sizes_that_are_no_longer_needed_are_freed():
    recycler = Recycler()
    tracemalloc.start()
    try:
        for size in range(100_000, 4_000_000, 100_000):
            recycler.empty((size,), BYTE)
        assert tracemalloc.get_traced_memory()[0] < 6_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "hold", [lambda x: x, lambda x: x[1:, ::2], lambda x: x.numpy()[0], lambda x: torch.from_dlpack(x).detach()]
)
def test_a_held_batch_or_view_stays_valid_while_the_others_are_recycled(hold):
    loader = sl.Loader(ROWS, batch_size=8, dtype=torch.float16, pool="4MB", prefetch=2)
    held, addresses = [], []
    for index, batch in enumerate(loader):
        addresses.append(batch["x"].data_ptr())
        if index % 10 == 0:
            held.append((view := hold(batch["x"]), np.asarray(view).copy()))
    list(loader)
    assert len(set(addresses)) < len(addresses) / 2
    assert all(np.array_equal(np.asarray(view), copy) for view, copy in held)


def test_a_finished_pass_keeps_no_buffers():
    loader = sl.Loader(ROWS, batch_size=8, dtype=torch.float16)
    tracemalloc.start()
    try:
        assert sum(1 for _ in loader) == 150
        assert tracemalloc.get_traced_memory()[0] < 2_000_000
    finally:
        tracemalloc.stop()


def test_threads_that_lend_and_return_at_once_never_share_a_buffer():
    def work(number):
        for turn in range(3000):
            (array := recycler.empty((70_000 + turn % 5 * 30_000,), BYTE))[::4096] = number
            passed.append(array)  # Another thread ends its loan.
            if (array[::4096] != number).any():
                return False
        return True

    recycler, passed = Recycler(), deque(maxlen=3)
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(4)))
