"""The transfer protocol against a stand-in whose work runs as late as CUDA allows, and against a real GPU."""

import io
import json
import threading
import warnings
import weakref

import numpy as np
import PIL.Image
import pytest
import torch

import streamload as sl
from streamload.collate.rules import Job
from streamload.transfer import routes
from streamload.transfer.cuda import Cuda

ROWS = [{"x": torch.full((1 + i % 5, 3), float(i))} for i in range(60)]
RULES = {"x": sl.Pad(value=-1, mask="mask", lengths=True)}


class LateCuda:
    """Copies run only once the consumer's stream waits for them, and its kernels only at `synchronize`."""

    def __init__(self, device, gate):
        self.lock, self.copies, self.done, self.kernels = threading.RLock(), [], 0, []
        self.claimed, self.pinned_bytes, self.threads = set(), set(), set()
        self.sources, self.mappings, self.hosts = {}, set(), []
        self.device, LateCuda.latest = device, self

    def pinned(self, shape, dtype):
        tensor = torch.empty(shape, dtype=dtype)
        self.pinned_bytes.add(tensor.untyped_storage().data_ptr())
        return tensor

    def _later(self, shaped, source):
        """A tensor that gets its values from `source` once the consumer waits for it."""
        memory = torch.zeros_like(shaped)
        self.sources[memory.data_ptr()] = source
        weakref.finalize(tensor := memory.view_as(memory), self._free, memory)
        with self.lock:
            self.copies.append((memory, source))
        return tensor

    def copy(self, host, trace=None, wait=False, then=None):
        assert host.is_contiguous()
        assert host.untyped_storage().data_ptr() in self.pinned_bytes or wait
        self.hosts.append(host := host.clone() if wait else host)
        if not then:
            return [self._later(host, host)]
        return [self._later(each, lambda at=at: then(host)[at]) for at, each in enumerate(then(host))]

    def pin_shared(self, mapping):
        self.mappings.add(mapping)
        return True

    def constants(self, values):
        return torch.from_numpy(values)

    def launch(self, tensor):
        """A kernel of the consumer's, which reads the tensor's memory without keeping it."""
        self.kernels.append(tensor.data)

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
                memory.copy_(host() if callable(host) else host)
            self.done = max(self.done, event)

    def claim(self, stream, tensor):
        self.claimed.add(tensor.data_ptr())

    def synchronize(self):
        return [memory.clone() for memory in self.kernels]


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(routes, "Cuda", LateCuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


def kernels_see_the_right_values(collate=RULES):
    options = {"batch_size": 4, "collate": collate, "dtype": torch.float16}
    for batch in sl.Loader(ROWS, device="cuda:0", **options):
        assert "x_lengths" not in batch or batch["x_lengths"].data_ptr() not in LateCuda.latest.sources
        LateCuda.latest.launch(batch["x"])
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


class Subclass(torch.Tensor):
    pass


class MovesItself:
    def __init__(self, x):
        self.x, self.calls = x, []

    def pin_memory(self):
        self.calls = [*self.calls, "pinned"]
        return self

    def to(self, device, non_blocking=False):
        self.calls = [*self.calls, (str(device), non_blocking, threading.current_thread())]
        return self


class OnlyPins:
    def __init__(self, x):
        self.x = x

    def pin_memory(self):
        return self


def unusual(_):
    images = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    return images, torch.ones(2).as_subclass(Subclass), MovesItself(torch.ones(2)), OnlyPins(torch.ones(2))


@pytest.mark.parametrize("kind", ["Loader", "DataLoader"])
def test_objects_subclasses_and_channels_last_reach_the_gpu_as_they_are(stand_in, monkeypatch, kind):
    sent, place = [], torch.Tensor.data_ptr
    monkeypatch.setattr(LateCuda, "copy", lambda _, host, *__, **___: sent.append(host) or [host])
    monkeypatch.setattr(LateCuda, "pin_object", lambda _, value: value.pin_memory(), raising=False)
    collate = {"collate" if kind == "Loader" else "collate_fn": unusual}
    ((images, sub, moving, pinning),) = getattr(sl, kind)(
        [0], batch_size=1, device="cuda:0", dtype=torch.half, **collate
    )
    assert images.shape == (2, 3, 4, 5) and images.is_contiguous(memory_format=torch.channels_last)
    assert type(sub) is Subclass and list(map(place, sent)) == list(map(place, (images, sub, pinning.x)))
    assert moving.calls == ["pinned", ("cuda:0", True, threading.current_thread())]
    assert {each.dtype for each in (images, sub, moving.x, pinning.x)} == {torch.half}


def test_an_object_whose_to_takes_only_a_device_is_moved(stand_in):
    class Plain:
        def to(self, device):
            return str(device)

    assert list(sl.Loader([0], batch_size=1, device="cuda:0", collate=lambda _: Plain())) == ["cuda:0"]


def test_a_dataloaders_late_copies_give_the_right_values(stand_in):
    options = {"batch_size": 4, "collate_fn": padded_by_hand, "dtype": torch.float16}
    for batch in sl.DataLoader(ROWS, device="cuda:0", **options):
        LateCuda.latest.launch(batch["x"])
    assert all(map(torch.equal, LateCuda.latest.synchronize(), (b["x"] for b in sl.DataLoader(ROWS, **options))))


def test_auto_looks_for_a_device_only_in_a_pass_and_a_mac_gets_float32_on_the_callers_thread(monkeypatch):
    looks, moves = [], set()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: looks.append(1))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    loader = sl.Loader([{"x": [0.5] * n} for n in (1, 2)], batch_size=2, collate=RULES, device="auto")
    assert not looks
    monkeypatch.setattr(
        torch.Tensor, "to", lambda x, to: moves.add((to.type, x.dtype, threading.current_thread())) or x
    )
    list(loader)
    assert moves == {("mps", dtype, threading.current_thread()) for dtype in (torch.float32, torch.bool)}


def test_a_users_function_finds_the_callers_gpu_current(monkeypatch):
    current = threading.local()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(current, "index", 0))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(current, "index", torch.device(device).index))
    torch.cuda.set_device("cuda:3")

    class Items:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return [torch.cuda.current_device()]

    data = sl.wrap(Items()).map(lambda found: [*found, torch.cuda.current_device()])
    assert [batch.tolist() for batch in sl.Loader(data, batch_size=4)] == [[[3, 3]] * 4]


@pytest.mark.parametrize(("collate", "fields"), [(RULES, 2), (padded_by_hand, 1)])
def test_a_field_crosses_the_bus_once_for_a_job(stand_in, monkeypatch, collate, fields):
    copies, events, copy, record = [], [], LateCuda.copy, LateCuda.record
    monkeypatch.setattr(LateCuda, "copy", lambda *given, **named: copies.append(1) or copy(*given, **named))
    monkeypatch.setattr(LateCuda, "record", lambda self: events.append(1) or record(self))
    assert len(list(sl.Loader(ROWS * 10, batch_size=2, collate=collate, device="cuda:0"))) == 300
    assert len(copies) == fields * len(events) and len(events) < 150


def layouts(_):
    dense = torch.eye(4)
    with warnings.catch_warnings(action="ignore"):
        nested = [torch.nested.nested_tensor([dense, dense[:2]], layout=each) for each in (torch.jagged, torch.strided)]
        return [dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc(), dense.to_sparse_bsr((2, 2)), *nested]


def test_the_indices_and_values_of_sparse_tensors_are_claimed(stand_in, monkeypatch):
    monkeypatch.setattr(LateCuda, "copy", lambda _, host, *__: [host])
    ((coo, csr, *_),) = sl.Loader([0], batch_size=1, device="cuda:0", collate=layouts)
    parts = coo.indices(), coo.values(), csr.crow_indices(), csr.col_indices(), csr.values()
    assert {part.data_ptr() for part in parts} < LateCuda.latest.claimed


@needs_gpu
def test_sparse_and_nested_tensors_reach_a_gpu():
    (batch,) = sl.Loader([0], batch_size=1, device="cuda", collate=layouts)
    assert [each.values().sum().item() for each in batch] == [4, 4, 4, 4, 6, 6] and all(each.is_cuda for each in batch)


@needs_gpu
@pytest.mark.parametrize("collate", [RULES, padded_by_hand])
def test_each_batch_on_a_gpu_has_aligned_memory_of_its_own(collate):
    found = [batch["x"] for batch in sl.Loader(ROWS * 10, batch_size=3, collate=collate, device="cuda")]
    assert all(each.untyped_storage().nbytes() == each.nbytes and each.data_ptr() % 256 == 0 for each in found)
    expected = sl.Loader(ROWS * 10, batch_size=3, collate=collate)
    assert all(torch.equal(one.cpu(), other["x"]) for one, other in zip(found, expected, strict=True))


def photos(processes, **options):
    pytest.importorskip("simplejpeg")
    noise = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    PIL.Image.fromarray(noise).save(file := io.BytesIO(), "JPEG")
    image = sl.Image(size=224, crop="random")
    return sl.Loader(sl.wrap([{"x": file.getvalue()}] * 240).decode({"x": image}, processes=processes), **options)


@pytest.mark.parametrize("processes", [0, 1])
def test_decoded_images_go_to_the_gpu_from_where_they_were_written(stand_in, monkeypatch, processes):
    expected = [batch["x"] for batch in photos(0, batch_size=4)]
    monkeypatch.delattr(Job, "copy")
    with photos(processes, batch_size=4, device="cuda:0") as loader:
        for batch in loader:
            LateCuda.latest.launch(batch["x"])
    assert torch.equal(torch.cat(LateCuda.latest.synchronize()), torch.cat(expected))
    assert processes <= len(LateCuda.latest.mappings) <= 10 * processes


@needs_gpu
@pytest.mark.parametrize("processes", [0, 2])
@pytest.mark.parametrize("rule", [sl.Stack(), sl.Stack(normalize=(0.5, 0.25), dtype=torch.float16)])
def test_a_busy_gpu_gets_the_decoded_images_and_the_trace_has_their_copies(processes, rule, tmp_path, monkeypatch):
    pinned, pin = [], Cuda.pin_shared
    monkeypatch.setattr(Cuda, "pin_shared", lambda *given: pinned.append(pin(*given)) or pinned[-1])
    work, found, options = torch.ones(4096, 4096, device="cuda"), [], {"batch_size": 8, "collate": {"x": rule}}
    with photos(processes, device="cuda", **options) as loader, loader.trace(tmp_path / "trace"):
        for batch in loader:
            work @ work
            found.append(batch["x"].clone())
    assert torch.equal(torch.cat(found).cpu(), torch.cat([batch["x"] for batch in photos(0, **options)]))
    assert pinned == [True] * 30 * bool(processes)
    spans = [each for each in json.loads((tmp_path / "trace").read_text())["traceEvents"] if each["ph"] == "X"]
    copies = [each["ts"] for each in spans if each["name"] == "copy"]
    assert len(copies) == 30 and spans[0]["ts"] < min(copies) < max(copies) < spans[0]["ts"] + 100e6
