"""How well the loader shuffles and buckets, and how a mix's start grows with its sources."""

import json
import tempfile
import time
from pathlib import Path

import corpora
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import streamload as sl

SEEDS = 120


def accuracy(batches, test):
    model = torch.nn.Linear(784, 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for images, labels in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images / 255), labels.long()).backward()
        optimizer.step()
    return (model(torch.tensor(test[0]).flatten(1) / 255).argmax(1).numpy() == test[1]).mean() * 100


def shuffle_quality(folder):
    (images, labels), test = corpora.fashion("train"), corpora.fashion("t10k")
    order = np.argsort(labels, kind="stable")
    images, labels = images[order].reshape(-1, 784), labels[order]
    table = pa.table({"image": pa.FixedSizeListArray.from_arrays(images.reshape(-1), 784), "label": labels})
    pq.write_table(table, folder / "sorted.parquet", row_group_size=128)
    ours, full = [], []
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        loader = sl.Loader(folder / "sorted.parquet", batch_size=64, shuffle=True, seed=seed, pool=images.nbytes // 20)
        ours.append(accuracy(((batch["image"], batch["label"]) for batch in loader), test))
        batches = (
            (torch.tensor(images[rows]), torch.tensor(labels[rows])) for rows in torch.randperm(60_000).split(64)
        )
        full.append(accuracy(batches, test))
    return f"{np.mean(ours):.1f}% against {np.mean(full):.1f}% with a full shuffle (means of {SEEDS} seeds)"


def correlation(folder, pool):
    """Between a row's place in a 21 MB JSONL file and its place in the epoch."""
    path = folder / "sorted.jsonl"
    path.write_text("".join(json.dumps({"id": i, "text": "word " * 40}) + "\n" for i in range(94_000)))
    order = torch.cat([batch["id"] for batch in sl.Loader(path, batch_size=256, shuffle=True, pool=pool)])
    return abs(np.corrcoef(np.arange(len(order)), order)[0, 1])


def bucketing(count, **options):
    """The share of a row's batch-mates that it meets again in the next epoch, and the share of padding."""
    seconds = np.random.default_rng(0).uniform(1, 20, count)
    rows = [{"id": i, "seconds": each} for i, each in enumerate(seconds.tolist())]
    loader = sl.Loader(rows, sampler=sl.BucketSampler("seconds", **options), shuffle=True)
    first, second = ([batch["id"].numpy() for batch in loader] for _ in range(2))
    batch_of = np.empty(count, int)
    batch_of[np.concatenate(second)] = np.repeat(np.arange(len(second)), list(map(len, second)))
    together = [np.bincount(batch_of[ids]) for ids in first]
    again = sum((each * (each - 1)).sum() for each in together) / sum(len(ids) * (len(ids) - 1) for ids in first)
    padding = 1 - seconds.sum() / sum(len(ids) * seconds[ids].max() for ids in first)
    return f"{again:.0%} met again, {padding:.1%} padding"


def mix_start(folder, sources):
    """The seconds to the first batch of a mix of Parquet files, of 5,000 rows of 32 tokens each."""
    table = pa.table({"tokens": list(np.random.default_rng(0).integers(50_000, size=(5000, 32), dtype=np.int32))})
    for source in range(sources):
        pq.write_table(table, folder / f"{source}.parquet", row_group_size=500)
    start = time.perf_counter()
    data = sl.mix(
        [folder / f"{source}.parquet" for source in range(sources)], weights=np.linspace(1, 2, sources).tolist()
    )
    with sl.Loader(data, batch_size=32, shuffle=True) as loader:
        next(iter(loader))
        return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for pool in ("64MB", "2MB"):
            print(
                f"a sorted JSONL file with a pool of {pool}: correlation {correlation(scratch, pool):.3f}", flush=True
            )
        for count, options in [(20_000, {"batch_size": 20}), (20_000, {"max_tokens": 200}), (550, {"batch_size": 20})]:
            for jitter in (0, None):
                print(f"{count} durations, {options}, jitter={jitter}: {bucketing(count, **options, jitter=jitter)}")
        for sources in (25, 50, 100, 200, 400):
            print(f"the first batch of a mix of {sources} sources: {mix_start(scratch, sources):.2f} s", flush=True)
        print(f"Fashion-MNIST sorted by label, 5% in a pool: {shuffle_quality(scratch)}")
