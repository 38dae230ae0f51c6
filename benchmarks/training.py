"""What a training loop feels of the loader: its waiting, the GIL that they share, and the cost of taking a batch."""

import argparse
import statistics
import time
from itertools import islice
from pathlib import Path

import corpora
from jobs import Job

import streamload as sl


def loader_for(job, repeats=1, **options):
    return sl.Loader(
        sl.read(job.files("arrow") * repeats, columns=[job.field]),
        sampler=sl.BucketSampler(job.field, batch_size=job.batch_size),
        collate={job.field: sl.Pad(dtype=job.dtype)},
        shuffle=True,
        **options,
    )


def timed(batches, step):
    """The seconds in steps and the seconds between them, from the first batch on."""
    stepping, iterator = 0.0, iter(batches)
    next(iterator)
    start = time.perf_counter()
    for _ in iterator:
        before = time.perf_counter()
        step()
        stepping += time.perf_counter() - before
    return stepping, time.perf_counter() - start - stepping


def waiting_share(job):
    """The step sleeps, as it does while a GPU works, for twice the loader's own time per batch."""
    # Several pools, so that the time includes reading and not only collating.
    loader = loader_for(job, repeats=6 if job.field == "tokens" else 1)
    seconds = 2 * sum(timed(loader, lambda: None)) / len(loader)
    stepping, between = timed(loader, lambda: time.sleep(seconds))
    return between / (stepping + between)


def spin(count):
    total = 0
    for number in range(count):
        total += number * number
    return total


def slowdown(job, steps=300):
    start = time.perf_counter()
    spin(2_000_000)
    count = int(2_000_000 * 0.01 / (time.perf_counter() - start))
    preloaded = list(islice(loader_for(job), steps))
    alone = sum(timed(preloaded, lambda: spin(count)))
    return sum(timed(islice(loader_for(job), steps), lambda: spin(count))) / alone - 1


def taking(job):
    iterator, seconds = iter(loader_for(job, prefetch=1000)), []
    next(iterator)
    time.sleep(2)
    for _ in range(400):
        start = time.perf_counter()
        batch = next(iterator)
        seconds.append(time.perf_counter() - start)
        del batch
    return statistics.mean(seconds)


def packed_share(job):
    sampler = sl.PackSampler(job.field, length=2048, batch_size=8)
    loader = sl.Loader(sl.read(job.files("arrow")), sampler=sampler, shuffle=True)
    slots = sum(batch[job.field].numel() for batch in loader)
    return sum(len(row) for path in job.files("arrow") for row in job.rows(path)) / slots


def report(what, measure, job, scale, unit):
    values = sorted(measure(job) * scale for _ in range(3))
    print(f"{what}: {values[1]:.2f}{unit} ({values[0]:.2f} to {values[-1]:.2f})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data")
    root = parser.parse_args().data
    corpora.build(root)
    for corpus in ("text", "speech"):
        report(
            f"{corpus}: waiting, with a step of twice the loader's time", waiting_share, Job.on(root, corpus), 100, "%"
        )
        report(
            f"{corpus}: a Python step of 10 ms, over preloaded batches", slowdown, Job.on(root, corpus), 100, "% slower"
        )
    report("taking a ready batch", taking, Job.on(root, "text"), 1e6, " µs")
    print(f"real tokens in packed rows of 2,048: {packed_share(Job.on(root, 'text')):.2%}")
