"""The contenders of trial.py. Each takes a job and its shards, and yields bucketed, padded and cast batches."""

import ctypes
import io
import math
import queue
import random
import subprocess
import tarfile
import tempfile
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from jobs import Generated, workers_share
from torch.utils.data import DataLoader

import streamload as sl

WORKERS = 2
POOL = 64_000_000


def streamload(job, paths):
    field = f"{job.field}.npy" if paths[0].endswith(".tar") else job.field
    data, sampler = sl.read(paths, columns=[field]), sl.BucketSampler(field, batch_size=job.batch_size)
    collate = {field: sl.Pad(dtype=job.dtype)}
    with sl.Loader(data, sampler=sampler, collate=collate, shuffle=True, workers=WORKERS) as loader:
        yield from (batch[field] for batch in loader)


def _shard_batches(job, path):
    if path.endswith(".tar"):
        with tarfile.open(path) as tar:
            rows = [np.load(io.BytesIO(tar.extractfile(member).read())) for member in tar]
    else:
        rows = job.rows(path)
    return map(job.pad, job.buckets(rows))


def spdl(job, paths):
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(workers_share(paths))
    builder = builder.pipe(lambda path: list(_shard_batches(job, path)), concurrency=WORKERS)
    pipeline = builder.add_sink(2).build(num_threads=WORKERS)
    with pipeline.auto_stop():
        yield from (batch for shard in pipeline for batch in shard)


def dataloader(job, paths):
    data = Generated(lambda: (batch for path in workers_share(paths) for batch in _shard_batches(job, path)))
    yield from DataLoader(data, None, num_workers=WORKERS, prefetch_factor=8, multiprocessing_context="fork")


def _compiled(name):
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("featureless.c"), f"{folder}/featureless.so"
        subprocess.run(["cc", "-O3", "-march=native", "-shared", "-fPIC", source, "-o", library], check=True)
        function = ctypes.CDLL(library)[name]
    function.argtypes = [*[ctypes.c_void_p] * 3, ctypes.c_int64, ctypes.c_void_p]
    return function


def _in_background(items, depth):
    """Endless items, made by a thread that lasts as long as the process."""
    ready = queue.Queue(depth)

    def produce():
        try:
            for item in items:
                ready.put(item)
        except Exception as error:
            ready.put(error)

    threading.Thread(target=produce, daemon=True).start()
    while not isinstance(item := ready.get(), Exception):
        yield item
    raise item


def featureless(job, paths):
    """What threads can reach on Arrow files. It draws record batches at random, so it has no epochs and no state."""
    speech, threads = job.field == "mel", ThreadPoolExecutor(WORKERS)
    element, reads_per_call, batches_per_call = ((80,), 2, 2) if speech else ((), 6, 128)
    width, pad = math.prod(element), _compiled("pad_halves" if speech else "pad_integers")
    options = pa.ipc.IpcReadOptions(use_threads=False)
    files = [pa.ipc.open_file(pa.OSFile(path), options=options) for path in set(paths)]
    record_batches = [(file, number) for file in files for number in range(file.num_record_batches)]

    def in_threads(function, items, ahead):
        running = deque()
        for item in items:
            running.append(threads.submit(function, item))
            if len(running) > ahead:
                yield running.popleft().result()

    def read(chosen):
        """The columns, which own the memory, and each row's address and length. Stored values have four bytes."""
        columns = [file.get_batch(number).column(0) for file, number in chosen]
        offsets = [column.offsets.to_numpy().astype(np.int64) for column in columns]
        starts = [c.buffers()[-1].address + 4 * width * own[:-1] for c, own in zip(columns, offsets, strict=True)]
        return columns, np.concatenate(starts), np.concatenate([np.diff(own) for own in offsets])

    def pools(blocks):
        pool, size = [], 0
        for block in blocks:
            pool.append(block)
            if (size := size + 4 * width * block[2].sum()) >= POOL:
                yield pool
                pool, size = [], 0

    def plan(pool):
        columns, starts, lengths = zip(*pool, strict=True)
        starts, lengths, rng = np.concatenate(starts), np.concatenate(lengths), np.random.default_rng()
        rows = rng.permutation(len(lengths))[len(lengths) % job.batch_size :]
        # numpy sorts 16 bits by radix.
        rows = rows[lengths[rows].astype(np.uint16).argsort(kind="stable")].reshape(-1, job.batch_size)
        rows = rows[rng.permutation(len(rows))]
        starts, lengths = starts[rows], lengths[rows]
        sizes, padded = width * lengths, np.repeat(width * lengths[:, -1:], job.batch_size, axis=1)
        shapes = [(job.batch_size, longest, *element) for longest in lengths[:, -1].tolist()]
        cuts = (slice(at, at + batches_per_call) for at in range(0, len(rows), batches_per_call))
        return [(columns, starts[cut], sizes[cut], padded[cut], shapes[cut]) for cut in cuts]

    def fill(call):
        _, starts, sizes, padded, shapes = call
        flat = torch.empty(int(padded.sum()), dtype=job.dtype)
        if pad(starts.ctypes.data, sizes.ctypes.data, padded.ctypes.data, sizes.size, flat.data_ptr()):
            raise OverflowError("a value does not fit float16")
        return flat, shapes

    blocks = in_threads(read, (random.choices(record_batches, k=reads_per_call) for _ in count()), 2 * WORKERS)
    plans = _in_background(in_threads(plan, pools(blocks), 0), 1)
    for flat, shapes in _in_background(in_threads(fill, (call for calls in plans for call in calls), WORKERS), 2):
        parts = flat.split([math.prod(shape) for shape in shapes])
        yield from [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
