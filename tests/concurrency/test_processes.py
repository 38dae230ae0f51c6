"""Worker processes, and the shared memory through which their arrays come."""

import gc
import io
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import PIL.Image
import psutil
import pytest
import soundfile
import torch

import streamload as sl
from streamload.concurrency import messages, shared_memory
from tests.support import eventually

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the shared memory")


def shared_bytes():
    """The memory of the shared files that this process has open."""
    gc.collect()
    links = [each for each in Path("/proc/self/fd").iterdir() if "memfd:streamload" in os.path.realpath(each)]
    return sum({(status := link.stat()).st_ino: 512 * status.st_blocks for link in links}.values())


def same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)
    return True


@pytest.mark.parametrize("is_shared", [True, False])
def test_arrays_of_any_kind_come_as_from_threads_and_held_batches_stay(is_shared, monkeypatch):
    def make(index):
        large = np.arange(index, index + 30_000, dtype=np.float32).reshape(100, 300)
        return {"plain": large, "turned": large.T[::-1], "fortran": large.T, "small": large[0, :3], "none": large[:0]}

    def change(sample):
        sample["plain"] += 1
        return sample

    def loader(processes):
        data = sl.wrap(range(200)).map(make, processes=processes).map(change, processes=processes // 2, late=True)
        return sl.Loader(data, batch_size=8, shuffle=True, pool="8MB")

    if not is_shared:
        monkeypatch.setattr(shared_memory, "AVAILABLE", False)
    with loader(2) as shared, loader(0) as plain:
        assert same([*shared, *shared], [*plain, *plain])


@on_linux
def test_large_results_are_views_of_memory_that_is_used_again_and_freed(monkeypatch):
    monkeypatch.setattr(shared_memory, "messages", SimpleNamespace(spans=messages.spans))  # `read` would copy them.
    before = shared_bytes()
    data = sl.wrap(range(3200)).map(lambda index: np.full(50_000, index, np.int32), processes=2)
    with sl.Loader(data, batch_size=16, pool="8MB") as loader:
        assert sum(int(batch[:, -1].sum()) for batch in loader) == sum(range(3200))
        assert 0 < shared_bytes() - before < 200e6
    eventually(lambda: shared_bytes() <= before)


@on_linux
def test_the_few_arrays_that_a_filter_leaves_do_not_keep_all_others(monkeypatch):
    monkeypatch.setattr(shared_memory, "_LENT_BYTES", 0)
    before = shared_bytes()
    data = sl.wrap(range(3200)).map(lambda index: np.full(20_000, index, np.int32), processes=1)
    with sl.Loader(data.filter(lambda array: array[0] % 16 == 0), batch_size=16) as loader:
        assert torch.cat(list(loader))[:, -1].tolist() == list(range(0, 3200, 16))
        assert shared_bytes() - before < 64e6


def test_decoding_in_processes_gives_the_same_batches_skips_and_errors(tmp_path):
    pytest.importorskip("simplejpeg")

    def picture(index, format):
        pixels = np.random.default_rng(index).integers(0, 256, (40, 50, 3), np.uint8)
        PIL.Image.fromarray(pixels[..., 0] if format == "PNG" else pixels).save(file := io.BytesIO(), format)
        return file.getvalue()

    def loader(rows, **options):
        crop = {"size": 256, "crop": "random", "flip": True}
        decoders = {"image": sl.Image(**crop), "mask": sl.Image(mode="P", **crop), "sound": sl.Audio(rate=4000)}
        return sl.Loader(sl.wrap(rows).decode(decoders, **options), batch_size=4, collate={"half": None})

    soundfile.write(path := str(tmp_path / "a.flac"), np.linspace(-1, 1, 800), 8000)
    rows = [{"image": picture(i, "JPEG"), "mask": picture(i, "PNG"), "sound": path, "half": 0} for i in range(24)]
    rows[9]["image"] = rows[9]["image"][:-300]
    with loader(rows, processes=1, on_error="skip") as shared:
        assert same(list(shared), list(loader(rows, on_error="skip"))) and shared.stats().skipped == 1
        rows[3]["sound"] = path + "?"
        assert len(torch.cat([batch["image"] for batch in shared])) == 22
    with pytest.raises(ValueError, match="processes"):
        loader(rows, processes=-1)


def test_a_death_is_noticed_though_a_child_of_the_worker_lives_and_the_next_pass_works(tmp_path):
    def die_once(index):
        if not (marker := tmp_path / "child").exists():
            if not (child := os.fork()):
                time.sleep(100)
            marker.write_text(str(child))
            os._exit(3)
        return index

    with sl.Loader(sl.wrap(range(4)).map(die_once, processes=1), batch_size=4) as loader:
        with pytest.raises(sl.WorkerError, match=r"map\(die_once\) died, with exit code 3"):
            list(loader)
        assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3]]
    child = int((tmp_path / "child").read_text())
    eventually(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE)


def test_what_cannot_be_pickled_keeps_its_cause_and_its_place():
    def fail(index):
        if index == 1:
            raise ValueError("a bad sample", threading.Lock())
        return {"x": (each for each in [index])} if index == 2 else index

    with pytest.raises(ValueError, match=r'(?s)a bad sample.*test_processes\.py", line \d+, in fail.*on item 1'):
        list(sl.wrap([0, 1]).map(fail, processes=1))
    assert list(sl.wrap([0, 1, 3]).map(fail, processes=1, on_error="skip")) == [0, 3]
    with pytest.raises(TypeError, match=r"(?s)'generator'.*must be picklable.*of map\(fail\)"):
        list(sl.wrap([2]).map(fail, processes=1))


def test_tensors_keep_their_dtype_and_strides_and_the_default_dtype_holds():
    def make(_):
        values = torch.arange(24_000.0).view(2, 3, 40, 100) % 7
        kinds = [values.to(each) for each in (torch.bfloat16, torch.float8_e4m3fn, torch.half)]
        return [values, values.contiguous(memory_format=torch.channels_last), kinds[0].mT, kinds[0][0, 0, 0, 1], *kinds]

    torch.set_default_dtype(torch.float64)
    try:
        (shared,), (plain,) = (list(sl.wrap([0]).map(make, processes=each)) for each in (1, 0))
    finally:
        torch.set_default_dtype(torch.float32)
    assert [(each.dtype, each.stride()) for each in shared] == [(each.dtype, each.stride()) for each in plain]
    assert same([each.double() for each in shared], [each.double() for each in plain])


def test_a_spawned_ranks_own_functions_reach_its_workers(tmp_path):
    (tmp_path / "train.py").write_text("""
import multiprocessing
def double(index):
    print("in a worker")
    return 2 * index
def rank():
    import streamload as sl
    (batch,) = sl.Loader(sl.wrap([1]).map(double, processes=1), batch_size=1)
    print(batch.tolist())
if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=rank).start()
""")
    done = subprocess.run([sys.executable, tmp_path / "train.py"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("in a worker\n[2]\n", "")


def test_a_trace_has_each_thread_process_and_wait_also_after_an_error(tmp_path):
    async def later(pid):
        import asyncio

        await asyncio.sleep(0.005)
        return pid

    data = sl.wrap(range(400)).map(lambda _: os.getpid(), processes=2).map(later, concurrency=200)
    with sl.Loader(data, batch_size=50) as loader:
        with pytest.raises(KeyError), loader.trace(tmp_path / "trace.json"):
            pids = set(torch.cat(list(loader)).tolist())
            with pytest.raises(RuntimeError, match="traced already"), loader.trace(tmp_path / "other.json"):
                pass
            raise KeyError
        stats = loader.stats()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert {span["pid"] for span in spans if span["name"] == "map(<lambda>)"} == pids and len(pids) == 2
    assert {span["pid"] for span in spans if span["name"] == "starting processes"} == pids
    for name, seconds in {**stats.busy, "wait": stats.waited}.items():
        assert sum(span["dur"] for span in spans if span["name"] == name) == pytest.approx(
            seconds * 1e6, abs=len(spans)
        )
    ends = {(event["pid"], event["tid"]): 0 for event in events if event["name"] == "thread_name"}
    for span in spans:
        assert span["ts"] >= ends[span["pid"], span["tid"]]
        ends[span["pid"], span["tid"]] = span["ts"] + span["dur"]
