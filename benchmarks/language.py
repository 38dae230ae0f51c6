"""Packing beside bucketing, Grain and TRL, and the cost of virtual ranks, a schedule, sources and images. Linux only.

All take the large token corpus to int64, shuffled, on two workers. The cases of a job take turns, each time in a new
process, and the median counts. The peers get the rows in memory, and TRL's time is that of packing alone.
"""

import argparse
import multiprocessing
import statistics
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import corpora
import numpy as np
import pyarrow as pa
import torch
from jobs import Job
from memory import megabytes

import streamload as sl

RATE = "Samples a second"
LENGTH, ROWS, WORKERS = 2048, 4, 2
ROWS_OF_A_BUCKET = 96
"""Its batches then have about as many tokens as the packed ones."""
STEPS_OF_A_POOL = 1700
"""About so many packed batches come from a default pool."""
WINDOW, LONG_WINDOW = 3, 9
"""Seconds. Virtual ranks all change pools at about the same step, so theirs must span several pools of each."""


def shards(root, repeats=60):
    return sorted(map(str, root.glob("tokens/??.arrow"))) * repeats


def loader(data, kind="pack", **options):
    sampler = {
        "bucket": sl.BucketSampler("tokens", batch_size=ROWS_OF_A_BUCKET),
        "pack": sl.PackSampler("tokens", length=LENGTH, batch_size=ROWS),
        "split": sl.PackSampler("tokens", length=LENGTH, batch_size=ROWS, split=True),
    }[kind]
    collate = {"tokens": sl.Pad(dtype=torch.int64)}
    return sl.Loader(data, sampler=sampler, collate=collate, shuffle=True, workers=WORKERS, **options)


def rate(batches, window=WINDOW):
    """The samples a second of one window, after one to warm up."""
    with batches:
        stream = iter(batches)
        for _ in range(2):
            start, before = time.perf_counter(), batches.stats().rows
            while (spent := time.perf_counter() - start) < window:
                next(stream)
        stats = batches.stats()
    return {
        RATE: (stats.rows - before) / spent,
        "Padding %": 100 * stats.padding,
        "Peak MB": megabytes("VmHWM"),
    }


def ours(root, kind):
    return rate(loader(sl.read(shards(root)), kind))


def without_the_kernel(root):
    """Only packing's own loops fall back to numpy and Python."""
    from streamload.collate import packed
    from streamload.samplers import placing

    packed.extension = placing.extension = SimpleNamespace(native=None)
    return ours(root, "pack")


def in_memory(root):
    return [Job.on(root, "tokens").column(path) for path in shards(root, 1)[:16]]


def with_grain(root, processes):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    job = Job.on(root, "tokens")
    rows = [row.astype(np.int64) for column in in_memory(root) for chunk in column.chunks for row in job.split(chunk)]
    data = grain.MapDataset.source(rows).shuffle(0).repeat().map(lambda row: {"tokens": row})
    data = data.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    data = grain.experimental.FirstFitPackIterDataset(data, length_struct={"tokens": LENGTH}, num_packing_bins=64)
    stream = iter(data.batch(ROWS).mp_prefetch(grain.MultiprocessingOptions(processes)))
    next(stream)
    for _ in range(2):
        start, segments = time.perf_counter(), []
        while (spent := time.perf_counter() - start) < WINDOW:
            segments.append(next(stream)["tokens_segment_ids"])
    segments = np.concatenate(segments)
    return {RATE: segments.max(axis=1).sum() / spent, "Padding %": 100 * (segments == 0).mean()}


def with_trl(root, strategy, processes):
    import datasets
    from trl import pack_dataset

    datasets.disable_progress_bars()
    chunks = [chunk for column in in_memory(root) for chunk in column.chunks]
    data = datasets.Dataset(pa.table({"input_ids": pa.chunked_array(chunks)}), fingerprint="tokens")
    start = time.perf_counter()
    packed = pack_dataset(data, LENGTH, strategy, {"num_proc": processes or None})
    spent, tokens = time.perf_counter() - start, sum(len(chunk.flatten()) for chunk in chunks)
    return {RATE: len(data) / spent, "Padding %": 100 - 100 * tokens / (LENGTH * len(packed))}


def virtual(root, ranks):
    return rate(loader(sl.read(shards(root)), ranks=sl.Ranks(virtual=ranks)), LONG_WINDOW)


def scheduled(root, apart):
    sources = {name: sl.read(shards(root)[number::3]) for number, name in enumerate("abc")}
    entries = {apart * number: {"a": 1 + number % 3, "b": 2, "c": 1} for number in range(1, 5000)} if apart else None
    return rate(loader(sl.mix(sources, weights={"a": 1, "b": 2, "c": 1}, by="tokens", stop="never", schedule=entries)))


def many_sources(root, count):
    paths, start = shards(root), time.perf_counter()
    sources = {f"source {number}": sl.read(paths[2 * number : 2 * number + 2]) for number in range(count)}
    weights = {name: 1 / (1 + number) for number, name in enumerate(sources)}
    with loader(sl.mix(sources, weights=weights, by="tokens", stop="never")) as batches:
        next(iter(batches))
        first = time.perf_counter() - start
    return {"First batch s": first, **rate(batches)}


def write_chats(root, folder):
    """The photos, none to three in a sample, each with the tokens that stand for it."""
    with sl.Writer(folder, format="arrow") as writer, tarfile.open(root / "photos" / "00.tar") as tar:
        photos = (tar.extractfile(each).read() for each in tar if each.name.endswith(".jpg"))
        for number, images in enumerate(zip(*[photos] * 3, strict=False)):
            writer.write({"tokens": np.arange(40 + 196 * (number % 4)), "images": list(images[: number % 4])})


def with_images(folder, repeats):
    imports, start = megabytes("VmRSS"), time.perf_counter()
    data = sl.read(sorted(map(str, Path(folder).glob("*.arrow"))) * repeats)
    data = data.decode({"images": sl.Image(size=224)})
    sampler = sl.PackSampler("tokens", length=LENGTH, batch_size=ROWS, keep="images")
    with sl.Loader(data, sampler=sampler, collate={"images": sl.Cat()}, shuffle=True, workers=WORKERS) as batches:
        images = sum(len(batch["images"]) for batch in batches)
    rate, peak = images / (time.perf_counter() - start), megabytes("VmHWM") - imports
    return {"Images": images, "Images a second": rate, "Peak MB above the imports": peak}


def cases(root, chats):
    return {
        "packing": {
            "bucketing": (ours, root, "bucket"),
            "packing whole samples": (ours, root, "pack"),
            "packing with split=True": (ours, root, "split"),
            "packing without its native loops": (without_the_kernel, root),
        },
        "peers": {
            "packing whole samples": (ours, root, "pack"),
            **{f"Grain's first fit, {each} processes": (with_grain, root, each) for each in (0, 2)},
            **{
                f"TRL's {way}, {each} processes": (with_trl, root, way, each)
                for way in ("bfd", "wrapped")
                for each in (0, 2)
            },
        },
        "virtual": {
            "one rank": (virtual, root, None),
            "eight virtual ranks": (virtual, root, 8),
        },
        "schedule": {
            "fixed weights": (scheduled, root, None),
            "entries a pool apart": (scheduled, root, STEPS_OF_A_POOL),
            "entries a tenth of a pool apart": (scheduled, root, STEPS_OF_A_POOL // 10),
        },
        "sources": {f"{count} sources": (many_sources, root, count) for count in (4, 400)},
        "images": {f"{repeats} times": (with_images, chats, repeats) for repeats in (50, 500)},
    }


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="a folder that has the large tokens/ and photos/; else they are built"
    )
    parser.add_argument("--jobs", nargs="+", choices=(names := list(cases(None, None))), default=names)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    root = options.data or corpora.build_large(Path(__file__).parent / "data")
    with tempfile.TemporaryDirectory() as chats:
        if "images" in options.jobs:
            write_chats(root, chats)
        for own in map(cases(root, chats).get, options.jobs):
            runs = [{label: in_new_process(*call) for label, call in own.items()} for _ in range(options.rounds)]
            for run in runs:  # The machine drifts, so each speed is held against the first of its own round.
                first = next(iter(run.values())).get(RATE)
                for figures in run.values() if first else ():
                    figures["Of the first"] = figures[RATE] / first
            for label, figures in runs[0].items():
                medians = (f"{key}: {statistics.median(run[label][key] for run in runs):,.2f}" for key in figures)
                print(f"{label:36}", *medians, sep="   ", flush=True)


if __name__ == "__main__":
    main()
