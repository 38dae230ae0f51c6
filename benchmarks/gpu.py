"""Large batches from memory to the GPU, beside a bare pinned copy and beside DataLoader, from 1 to 16 workers.

Rates are bytes that reach the device. Each loader also runs under a step that keeps the GPU busy for twice as long as
a bare copy takes: if copies overlap with compute, an epoch takes no longer than its steps.
The clock starts at the first batch, so keep --batches far above the 32 that 16 workers may have made by then.
"""

import argparse
import statistics
import sys
import time

import torch
from torch.utils.data import DataLoader

import streamload as sl


def seconds(batches, step, device):
    """The median of three epochs after one to warm up, each from its first batch on."""
    times = []
    for _ in range(4):
        iterator = iter(batches())
        next(iterator)
        finish(device)
        start = time.perf_counter()
        for batch in iterator:
            step(batch)
        finish(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def finish(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def main(device, count, batch_size):
    clips = [torch.randn(16, 3, 112, 112).half() for _ in range(4 * batch_size)]
    data, pin = [clips[index % len(clips)] for index in range(count * batch_size)], device.type == "cuda"
    host = torch.stack(clips[:batch_size])
    host = host.pin_memory() if pin else host
    moved = host.nbytes * (count - 1)
    bare = seconds(lambda: (host.to(device, non_blocking=True, copy=True) for _ in range(count)), id, device)
    weights = torch.ones(2048, 2048, device=device, dtype=torch.float16) if pin else torch.ones(256, 256)
    products = max(1, round(2 * bare / seconds(lambda: range(count), lambda _: weights @ weights, device)))

    def step(batch):
        for _ in range(products):
            weights @ weights
        batch.view(-1)[:1].clone()

    ready = host.to(device)
    steps = seconds(lambda: [ready] * count, step, device)
    print(f"bare pinned copy: {moved / bare / 1e9:.1f} GB/s, batches of {host.nbytes / 1e6:.0f} MB, on {device}")
    for workers in (1, 2, 4, 8, 16):
        ours = sl.Loader(data, batch_size=batch_size, device=device, workers=workers, prefetch=2 * workers)
        theirs = DataLoader(data, batch_size, num_workers=workers, pin_memory=pin, persistent_workers=True)
        for name, batches in [
            ("streamload", lambda ours=ours: ours),
            ("DataLoader", lambda theirs=theirs: (batch.to(device, non_blocking=True) for batch in theirs)),
        ]:
            alone, busy = seconds(batches, id, device), seconds(batches, step, device)
            print(
                f"{workers:2} workers, {name}: {moved / alone / 1e9:5.1f} GB/s, {bare / alone:4.0%} of the bare copy; "
                f"with compute, {busy / steps:.2f} times the steps alone",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda", help="cpu only checks that the script runs")
    parser.add_argument("--batches", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=32)
    arguments = parser.parse_args()
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        print("There is no GPU, so the GPU benchmark was not run.")
        sys.exit()
    main(arguments.device, arguments.batches, arguments.batch_size)
