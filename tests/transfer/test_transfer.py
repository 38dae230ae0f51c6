"""The transfer protocol against a stand-in whose work runs as late as CUDA allows, and against a real GPU."""

import threading
import weakref

import pytest
import torch

import streamload as sl
from streamload.transfer import delivery

ROWS = [{"x": torch.full((1 + i % 5, 3), float(i))} for i in range(60)]
RULES = {"x": sl.Pad(value=-1, mask="mask", lengths=True)}


class LateCuda:
    """Copies run only once the consumer's stream waits for them, and its kernels only at `synchronize`."""

    def __init__(self, device, gate):
        self.lock, self.copies, self.done, self.kernels = threading.RLock(), [], 0, []
        self.claimed, self.pinned_bytes, self.threads = set(), set(), set()
        LateCuda.latest = self

    def pinned(self, shape, dtype):
        tensor = torch.empty(shape, dtype=dtype)
        self.pinned_bytes.add(tensor.untyped_storage().data_ptr())
        return tensor

    def copy(self, hosts):
        tensors = []
        for host in hosts:
            assert host.is_contiguous()
            assert host.untyped_storage().data_ptr() in self.pinned_bytes
            memory = torch.zeros_like(host)
            tensors.append(memory.view_as(memory))
            tensors[-1].memory = memory
            weakref.finalize(tensors[-1], self._free, memory)
            with self.lock:
                self.copies.append((memory, host))
        return tensors

    def _free(self, memory):
        if memory.data_ptr() not in self.claimed:
            memory.zero_()  # The next copy takes it at once.

    def record(self):
        return len(self.copies)

    def current_stream(self):
        self.threads.add(threading.current_thread())
        return "consumer"

    def wait(self, stream, event):
        with self.lock:
            for memory, host in self.copies[self.done : event]:
                memory.copy_(host)
            self.done = max(self.done, event)

    def claim(self, stream, tensor):
        self.claimed.add(tensor.data_ptr())

    def synchronize(self):
        return [memory.clone() for memory in self.kernels]


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(delivery, "Cuda", LateCuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


def kernels_see_the_right_values(collate=RULES):
    options = {"batch_size": 4, "collate": collate, "dtype": torch.float16}
    for batch in sl.Loader(ROWS, device="cuda:0", **options):
        assert not hasattr(batch.get("x_lengths"), "memory")
        LateCuda.latest.kernels.append(batch["x"].memory)
    expected = [batch["x"] for batch in sl.Loader(ROWS, **options)]
    assert LateCuda.latest.threads == {threading.current_thread()}
    return all(map(torch.equal, LateCuda.latest.synchronize(), expected))


def padded_by_hand(samples):
    return {"x": torch.nn.utils.rnn.pad_sequence([sample["x"] for sample in samples]).transpose(0, 1)}


@pytest.mark.parametrize("collate", [RULES, sl.Collate(RULES, batch_first=False), padded_by_hand])
def test_late_copies_and_late_kernels_give_the_right_values(stand_in, collate):
    assert kernels_see_the_right_values(collate)


@pytest.mark.parametrize("step", ["wait", "claim"])
def test_the_stand_in_notices_a_step_that_is_left_out(stand_in, monkeypatch, step):
    monkeypatch.setattr(LateCuda, step, lambda *_: None)
    assert not kernels_see_the_right_values()


def test_lengths_stay_on_the_cpu_when_the_rest_moves():
    (batch,) = sl.Loader(ROWS, batch_size=60, collate=RULES, device="meta")
    assert {name: tensor.device.type for name, tensor in batch.items()} == {
        "x": "meta",
        "mask": "meta",
        "x_lengths": "cpu",
    }


def test_the_loader_leaves_torchs_thread_count_alone():
    before, seen = torch.get_num_threads(), []
    list(sl.Loader(ROWS, batch_size=4, dtype=torch.float16))
    thread = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert seen == [before] == [torch.get_num_threads()]


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_busy_gpu_on_a_stream_of_its_own_gets_the_right_values(dtype):
    rows = [{"x": torch.full((2000 + i, 256), float(i))} for i in range(128)]
    work, sums = torch.ones(4096, 4096, device="cuda"), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in sl.Loader(rows, batch_size=8, collate=RULES, device="cuda", dtype=dtype):
            work @ work
            sums.append(batch["x"].double().sum())
    torch.cuda.synchronize()
    expected = sl.Loader(rows, batch_size=8, collate=RULES, dtype=dtype)
    assert [each.item() for each in sums] == [batch["x"].double().sum().item() for batch in expected]


@needs_gpu
def test_pin_memory_gives_pinned_host_tensors():
    assert all(batch["x"].is_pinned() for batch in sl.Loader(ROWS, batch_size=4, pin_memory=True))


@needs_gpu
def test_a_cuda_graph_can_be_captured_while_the_loader_is_paused():
    loader, graph, value = sl.Loader(ROWS, batch_size=1, device="cuda"), torch.cuda.CUDAGraph(), torch.zeros(1).cuda()
    for index, _ in enumerate(loader):
        if index == 0:
            with loader.paused(), torch.cuda.graph(graph):
                value += 1
        graph.replay()
    assert value.item() == 60
