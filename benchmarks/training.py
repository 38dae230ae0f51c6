"""What a training loop feels of the loader: its waiting, the GIL that they share, and the cost of taking a batch."""

import argparse
import statistics
import sys
import time
from functools import partial
from itertools import chain, islice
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
    """From the first batch on: the seconds in all, those between steps, and the CPU seconds of the steps."""
    stepping, computing, iterator = 0.0, 0.0, iter(batches)
    next(iterator)
    start = time.perf_counter()
    for _ in iterator:
        before, used = time.perf_counter(), time.thread_time()
        step()
        computing += time.thread_time() - used
        stepping += time.perf_counter() - before
    seconds = time.perf_counter() - start
    return seconds, seconds - stepping, computing


def waiting(job):
    """The step sleeps, as it does while a GPU works, for twice the loader's own time per batch."""
    # Several pools, so that the time includes reading and not only collating.
    loader = loader_for(job, repeats=6 if job.field == "tokens" else 1)
    step = 2 * timed(loader, lambda: None)[0] / len(loader)
    batches = iter(loader)
    first, before = next(batches), loader.stats().waited
    seconds, between, _ = timed(chain([first], batches), lambda: time.sleep(step))
    blocked = loader.stats().waited - before
    return blocked / seconds, between / seconds, step


def spin(count):
    total = 0
    for number in range(count):
        total += number * number
    return total


def slowdown(job, switch_interval):
    """Wall time over the steps' own CPU time, which holds still where a shared machine's speed drifts."""
    sys.setswitchinterval(switch_interval)
    start = time.thread_time()
    spin(2_000_000)
    step = partial(spin, int(2_000_000 * 0.01 / (time.thread_time() - start)))
    # With a smaller pool, the small token corpus is still being read while the steps run.
    pool = "16MB" if job.field == "tokens" else "64MB"
    runs = [timed(islice(loader_for(job, pool=pool), 1000), step) for _ in range(3)]
    steps = statistics.median((seconds - between) / computing for seconds, between, computing in runs)
    loop = statistics.median(seconds / computing for seconds, _, computing in runs)
    return f"the steps take {steps:.3f} of their CPU time, and {loop:.3f} with the time between them"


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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data")
    root = parser.parse_args().data
    corpora.build(root)
    usual = sys.getswitchinterval()
    for corpus in ("text", "speech"):
        job = Job.on(root, corpus)
        blocked, between, step = sorted(waiting(job) for _ in range(3))[1]
        print(f"{corpus}: {blocked:.2%} waiting, {between:.1%} between steps of {step * 1e3:.2f} ms", flush=True)
        for interval in (0.0002, usual):
            print(
                f"{corpus}, a Python step of 10 ms, switch interval {interval:g} s: {slowdown(job, interval)}",
                flush=True,
            )
    print(f"taking a ready batch: {taking(Job.on(root, 'text')) * 1e6:.1f} µs")
    print(f"real tokens in packed rows of 2,048: {packed_share(Job.on(root, 'text')):.2%}")
