"""What each hand-written fast path gains: the job of compare.py with the path on and off, each in a new process.

A path earns its place by a fifth more speed, or by a bound on memory. Linux only.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import contenders
import corpora
import many_cores
import numpy as np
from jobs import Job
from memory import megabytes

import streamload as sl

SWITCHES = {
    "Parquet pages": ("streamload.formats.parquet.lists.ListColumn.suits", False),
    "JSON integers": ("streamload.formats.jsonl.objects.parse_integers", None),
    "Arrow slices": ("streamload.formats.arrow.batches.BatchDecoder.reads_in_slices", False),
    "JPEG crops": ("streamload.media.image.libjpeg", None),
    "Short recordings": ("streamload.media.recordings.libsndfile", None),
}
"""The function that chooses each path, and the answer that turns the path off."""
CASES = [
    ("Parquet pages", "text", "parquet", 12),
    ("Parquet pages", "speech", "parquet", 2),
    ("JSON integers", "text", "jsonl.zst", 6),
    ("Arrow slices", "speech", "arrow", 2),
    ("Arrow slices", "speech", "feather", 5),
    ("JPEG crops", "large", "photos", 100),
    ("Short recordings", "large", "flac", 150),
]
"""The path, the corpus, its format and how often it is listed; or a job of many_cores.py and its number of batches."""
GIANT_ROW = 200_000_000


def epoch(batches):
    imports, start = megabytes("VmRSS"), time.perf_counter()
    rows = sum(map(len, batches))
    return {"rows": rows, "seconds": time.perf_counter() - start, "memory": megabytes("VmHWM") - imports}


def with_switch(root, path, corpus, suffix, repeats, on):
    target, answer = SWITCHES[path]
    with nullcontext() if on else patch(target, lambda *_: answer):
        if corpus == "large":
            return epoch(islice(many_cores.streamload(Path(root, corpus), suffix, 2), repeats))
        return epoch(contenders.streamload(Job.on(root, corpus, repeats), None, suffix))


def giant_rows(folder):
    return epoch(batch["x"] for batch in sl.Loader(folder, batch_size=1))


def in_new_process(function, *arguments):
    request = json.dumps([function.__name__, *arguments])
    return json.loads(subprocess.check_output([sys.executable, __file__, "--one", request]))


def median(runs):
    return [
        statistics.median(figures)
        for figures in zip(*((r["rows"] / r["seconds"], r["memory"]) for r in runs), strict=True)
    ]


def on_and_off(root, rounds):
    for case in CASES:
        runs = [[in_new_process(with_switch, str(root), *case, on) for on in (True, False)] for _ in range(rounds)]
        (on, on_memory), (off, off_memory) = map(median, zip(*runs, strict=True))
        print(
            f"{', '.join(case[:3])}: {on:,.0f} rows a second and {on_memory:.0f} MB; "
            f"off, {off:,.0f} and {off_memory:.0f} MB; {on / off:.2f} times as fast",
            flush=True,
        )


def giant_rows_by_format():
    """Three rows of 200 MB each, as uncompressed videos are."""
    for format in ("arrow", "parquet"):
        with tempfile.TemporaryDirectory() as folder:
            with sl.Writer(folder, format=format) as writer:
                for seed in range(3):
                    writer.write({"x": np.random.default_rng(seed).integers(256, size=GIANT_ROW, dtype=np.uint8)})
            run = in_new_process(giant_rows, folder)
        print(f"three giant rows, {format}: {run['seconds']:.1f} s and {run['memory']:.0f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one:
        print(json.dumps(globals()[given.one[0]](*given.one[1:])))
    else:
        many_cores.build(corpora.build_large(given.data))
        on_and_off(given.data, given.rounds)
        giant_rows_by_format()
