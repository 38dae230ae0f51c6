"""What `Dataset.split` costs, and how close `count_batches(exact=False)` comes."""

import argparse
import statistics
import time
from pathlib import Path
from unittest.mock import patch

import corpora
from jobs import Job

import streamload as sl
from streamload.storage.local import LocalFile


def seconds(data):
    loader = sl.Loader(data, sampler=sl.BucketSampler("tokens", batch_size=64), collate={"id": None}, shuffle=True)
    start = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start


def splitting(root, rounds):
    for suffix in ("arrow", "parquet"):
        whole = sl.read(Job.on(root, "text", 12).files(suffix))
        sides = {"by row": whole.split(0.01)[0], "by id": whole.split(0.01, by="id")[0]}
        ratios = [[seconds(whole) / seconds(side) for side in sides.values()] for _ in range(rounds)]
        for name, own in zip(sides, zip(*ratios, strict=True), strict=True):
            print(f"tokens, {suffix}, 1% held out {name}: {statistics.median(own):.2f} of the speed for each row read")


def estimating(root):
    samplers = {
        "text": [sl.BucketSampler("tokens", max_tokens=8192), sl.PackSampler("tokens", length=2048, batch_size=8)],
        "speech": [sl.BucketSampler("mel", max_tokens=10_000)],
    }
    for corpus, suffix in [
        ("text", "arrow"),
        ("text", "parquet"),
        ("text", "jsonl.zst"),
        *(("speech", each) for each in ("arrow", "parquet")),
    ]:
        files = Job.on(root, corpus).files(suffix)
        for sampler in samplers[corpus]:
            errors, shares, exact = [], [], sl.Loader(sl.read(files), sampler=sampler, shuffle=True).count_batches()
            for seed in range(10):
                loader, read = sl.Loader(sl.read(files), sampler=sampler, shuffle=True, seed=seed), []
                with patch.object(LocalFile, "read", counted(LocalFile.read, read)):
                    estimate = loader.count_batches(exact=False)
                errors.append(estimate / exact - 1)
                shares.append(sum(read) / sum(Path(each).stat().st_size for each in files))
            print(
                f"{corpus}, {suffix}, {type(sampler).__name__}: off by {min(errors):+.1%} to {max(errors):+.1%}, "
                f"after reading up to {max(shares):.0%} of the bytes",
                flush=True,
            )


def counted(read, sizes):
    def counting(*arguments):
        sizes.append(len(data := read(*arguments)))
        return data

    return counting


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data")
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    corpora.build(given.data)
    estimating(given.data)
    splitting(given.data, given.rounds)
