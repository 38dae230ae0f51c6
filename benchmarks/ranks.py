"""What many ranks cost, simulated one after another in one process."""

import argparse
import json
import os
import statistics
import tempfile
import time
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import corpora
import numpy as np
import pyarrow.parquet as pq
from jobs import Job

import streamload as sl
from streamload.storage.file import File
from streamload.storage.local import LocalFile


def bucketed(data, field="tokens", **options):
    return sl.Loader(data, sampler=sl.BucketSampler(field, batch_size=64), shuffle=True, **options)


@contextmanager
def counted_reads():
    """A list of each read's file and size."""
    reads, original = [], LocalFile.read

    def read(file, start, stop):
        data = original(file, start, stop)
        reads.append((file.name, len(data)))
        return data

    with patch.multiple(LocalFile, read=read, read_many=File.read_many):
        yield reads


def bytes_read(paths):
    with counted_reads() as reads:
        for rank in range(8):
            for _ in bucketed(sl.read(paths), ranks=sl.Ranks(rank, 8, uneven="exact")):
                pass
    return sum(size for _, size in reads) / sum(map(os.path.getsize, paths))


def resume_ratio(data, field):
    loader, states = bucketed(data, field), []
    length = sum(1 for _ in bucketed(data, field))
    for step, _ in enumerate(loader):
        if step in (length // 10, length * 9 // 10):
            states.append(loader.state_dict())

    def first_batch(state):
        start = time.perf_counter()
        with bucketed(data, field) as restored:
            restored.load_state_dict(state)
            next(iter(restored))
            return time.perf_counter() - start

    early, late = map(
        statistics.median, zip(*([first_batch(state) for state in states] for _ in range(5)), strict=True)
    )
    return f"{late / early:.2f} ({late:.2f} s over {early:.2f} s)"


def state_cost(paths):
    with bucketed(sl.read(paths)) as loader:
        times = []
        for _ in islice(loader, 5):
            start, state = time.perf_counter(), loader.state_dict()
            times.append(time.perf_counter() - start)
    return f"{len(json.dumps(state)) / 1e3:.0f} kB; {times[0] * 1e3:.0f} ms at first, then {times[-1] * 1e3:.0f} ms"


def slowest_rank(paths):
    loaders = (bucketed(sl.read(paths), ranks=sl.Ranks(rank, 8)) for rank in range(8))
    padded = np.array([[batch["tokens"].numel() for batch in loader] for loader in loaders])
    return padded.max(axis=0).sum() / padded.mean(axis=0).sum()


def many_ranks(job, folder, world=1024, shards=100_000):
    """The shards are hard links to two small ones."""
    for number in range(shards):
        path = folder / f"{number:06}.parquet"
        if number % 50_000:
            os.link(folder / f"{number // 50_000 * 50_000:06}.parquet", path)
        else:
            pq.write_table(pq.read_table(job.files("parquet")[0]).slice(number // 100, 101), path)
    start = time.perf_counter()
    data = sl.read(folder)
    listed = time.perf_counter()
    with counted_reads() as reads, bucketed(data, ranks=sl.Ranks(517, world), steps=1000) as loader:
        next(iter(loader))
        first = time.perf_counter()
    print(f"  listed in {listed - start:.2f} s, first batch {first - listed:.2f} s later, {len(dict(reads))} opened")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data")
    root = parser.parse_args().data
    corpora.build(root)
    text, speech = Job.on(root, "text"), Job.on(root, "speech")
    for name, paths in [
        ("16 Parquet shards of tokens", text.files("parquet")),
        ("16 Arrow shards of tokens", text.files("arrow")),
        ("48 Parquet shards of tokens", text.files("parquet") * 3),
        ("40 .jsonl.zst shards", (text.files("jsonl.zst") * 3)[:40]),
        # Whole shards and row groups cannot make equal shares of these.
        ("15 Parquet shards of tokens", text.files("parquet")[:15]),
        ("44 .jsonl.zst shards", (text.files("jsonl.zst") * 3)[:44]),
    ]:
        print(f"bytes read by 8 ranks over the size of {name}: {bytes_read(paths):.3f}", flush=True)
    for name, data, field in [
        ("tokens in Parquet", sl.read(text.files("parquet")), "tokens"),
        ("tokens in Parquet, ten times over", sl.read(text.files("parquet") * 10), "tokens"),
        ("speech in Parquet", sl.read(speech.files("parquet")), "mel"),
        ("tokens in .jsonl.zst, four times over", sl.read(text.files("jsonl.zst") * 4), "tokens"),
    ]:
        print(f"first batch on resuming at 90% over 10%, {name}: {resume_ratio(data, field)}", flush=True)
    print(f"the state of one rank with a full pool of tokens: {state_cost(text.files('parquet') * 10)}")
    print(f"padded tokens of the slowest of 8 ranks over the mean: {slowest_rank(text.files('parquet')):.3f}")
    with tempfile.TemporaryDirectory() as scratch:
        print("1,024 ranks and 100,000 shards:", flush=True)
        many_ranks(text, Path(scratch))
