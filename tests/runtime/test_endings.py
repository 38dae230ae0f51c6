import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref

import psutil
import pytest

import streamload as sl
from tests.support import eventually, ids, loader_threads, samples, write


@pytest.fixture
def loader(tmp_path):
    made = sl.Loader(write(tmp_path, samples(2000), "jsonl.zst"), batch_size=2, shuffle=True, pool=20_000)
    ids(made, 1)
    made.close()
    before = psutil.Process().num_fds()
    yield made
    eventually(lambda: not loader_threads())
    assert psutil.Process().num_fds() <= before


def test_break_releases_everything_while_the_loader_lives(loader):
    for _ in loader:
        assert loader_threads()
        break


def test_a_whole_pass_and_close_leave_no_thread_at_once(loader):
    ids(loader)
    assert not loader_threads()
    iterator = iter(loader)
    next(iterator)
    loader.close()
    assert not loader_threads()


def test_cancelling_the_task_releases_everything(loader):
    async def train(started):
        async for _ in loader:
            started.set()
            await asyncio.sleep(10)

    async def main():
        task = asyncio.create_task(train(started := asyncio.Event()))
        await started.wait()
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(main())


def test_a_users_exception_arrives_as_itself_and_the_pass_never_looks_finished(tmp_path):
    data = sl.read(write(tmp_path, samples(90))).map(lambda row: {"x": 1 / (row["id"] - 70)})
    iterator = iter(sl.Loader(data, batch_size=2))
    with pytest.raises(ZeroDivisionError) as caught:
        list(iterator)
    assert "row 10 of" in caught.value.__notes__[0]
    assert "part-002.parquet" in caught.value.__notes__[0]
    assert not loader_threads()
    with pytest.raises(ZeroDivisionError):
        next(iterator)


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(StopIteration, RuntimeError), (SystemExit, SystemExit), (asyncio.CancelledError, RuntimeError)],
)
@pytest.mark.parametrize("awaited", [False, True])
def test_signals_raised_by_a_function_end_the_pass_with_an_error(raised, seen, awaited):
    def fail(sample):
        raise raised

    async def fail_later(sample):
        raise raised

    with pytest.raises(seen):
        list(sl.Loader(sl.wrap([1]).map(fail_later if awaited else fail), batch_size=1))


@pytest.mark.parametrize("awaited", [False, True])
def test_a_stuck_function_meets_the_timeout(awaited):
    release = threading.Event()
    loader = sl.Loader(sl.wrap([1]).map(lambda sample: release.wait()), batch_size=1, timeout=0.1)

    async def main():
        return [batch async for batch in loader]

    with pytest.raises(sl.LoaderTimeoutError, match="timeout=0"):
        asyncio.run(main()) if awaited else list(loader)
    release.set()


PROGRAM = """
import os, sys, time, streamload as sl

def stuck(sample):
    if sample >= 40:
        print("stuck", flush=True) if sample == 40 else None
        time.sleep(1000)
    return sample

kept = iter(sl.Loader(sl.wrap(range(100)).map(stuck), batch_size=2, workers=1))
next(kept)
"""


def start(code):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    filters = ["-Werror", "-Wignore:streamload's native kernel is not built"]
    return subprocess.Popen([sys.executable, *filters, "-c", code], text=True, **pipes)


def test_the_interpreter_exits_quietly_in_the_middle_of_a_pass_and_a_forked_child_gets_an_error():
    fork = """
import warnings; warnings.simplefilter("ignore", DeprecationWarning)
if not os.fork():
    try:
        next(kept)
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    process = start(PROGRAM + fork)
    output, errors = process.communicate(timeout=100)
    assert (process.returncode, errors) == (0, "")
    assert "before a fork" in output


def test_ctrl_c_is_a_plain_keyboard_interrupt():
    process = start("import signal; signal.signal(2, signal.default_int_handler)" + PROGRAM + "list(kept)")
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    _, errors = process.communicate(timeout=100)
    assert errors.count("Traceback") == 1
    assert errors.rstrip().endswith("KeyboardInterrupt")


def test_worker_processes_do_not_outlive_a_killed_parent():
    code = """
import os, re, streamload as sl
def hold_the_gil(sample):
    print(os.getpid(), flush=True)
    re.match("(a+)+b", "a" * 40)
list(sl.Loader(sl.wrap(range(2)).map(hold_the_gil, processes=1), batch_size=2))
"""
    process = start(code)
    worker = psutil.Process(int(process.stdout.readline()))
    process.kill()
    eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    process.communicate()


def test_break_ends_worker_processes_that_are_still_busy():
    data = sl.wrap(range(10)).map(lambda sample: time.sleep(1000) if sample > 1 else os.getpid(), processes=1)
    with sl.Loader(data, batch_size=2, workers=1) as loader:
        pid = next(iter(loader))[0].item()
        eventually(lambda: not psutil.pid_exists(pid))


def test_a_killed_worker_process_is_an_error():
    data = sl.wrap(range(10)).map(lambda sample: os.kill(os.getpid(), signal.SIGKILL), processes=1)
    with sl.Loader(data, batch_size=2) as loader, pytest.raises(sl.WorkerError, match="died"):
        list(loader)


def test_a_loader_goes_with_its_owner_also_after_an_error():
    class Owner:
        def __init__(self):
            self.loader = sl.Loader(range(100), batch_size=4, collate=self.collate)

        def collate(self, samples):
            return 1 / samples[0]

    def train():
        owner = Owner()
        with pytest.raises(ZeroDivisionError):
            list(owner.loader)
        return weakref.ref(owner)

    owner = train()
    eventually(lambda: gc.collect() >= 0 and owner() is None)


def test_an_error_that_is_kept_holds_no_file_descriptor(tmp_path):
    def fail(sample):
        raise ValueError("no")

    loader, kept = sl.Loader(sl.read(write(tmp_path, samples(20), "jsonl")).map(fail), batch_size=2), []
    for _ in range(3):
        with pytest.raises(Exception, match="no") as caught:
            ids(loader)
        kept.append((caught.value, psutil.Process().num_fds()))
    assert kept[-1][1] <= kept[0][1]
