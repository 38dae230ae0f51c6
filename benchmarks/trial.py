"""streamload beside a featureless loader, SPDL and DataLoader, on large corpora with two workers. Linux only.

The contenders take turns, each time in a new process, and the median counts. A speed is that of one window in a long
shuffled epoch, after one to warm up. In a third, py-spy samples the share of the time for which the process holds the
GIL. The speed over that share is the GIL limit, which no number of cores can pass. Of the four, only streamload can
resume. The job "memory" runs whole epochs, and gives their first batch and their peak above the imports.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from itertools import count
from pathlib import Path

import corpora
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import trial_loaders
from jobs import Job
from memory import megabytes

import streamload as sl

JOBS = {
    "speech-zstd": "speech/??.arrow",
    "speech-plain": "speech/??.plain.arrow",
    "tokens-arrow": "tokens/??.arrow",
    "speech-parquet": "speech/??.parquet",
    "speech-tar": "speech/??.tar",
    "tokens-parquet": "tokens/??.parquet",
}
CONTENDERS = ["streamload", "featureless", "spdl", "dataloader"]
COLUMNS = {
    "rate": ("Rows a second", ",.0f"),
    "ours": ("Ours over it", ".2f"),
    "parent": ("Cores of the main process", ".2f"),
    "gil": ("GIL held", ".0%"),
    "gil_limit": ("GIL limit", ",.0f"),
    "first": ("First batch s", ".2f"),
    "peak": ("Peak MB", ".0f"),
    "pools": ("In pools", ".1f"),
}
SAMPLES_A_SECOND = 250


def batches_of(root, job, contender, repeats):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    paths = sorted(map(str, root.glob(JOBS[job]))) * repeats
    return getattr(trial_loaders, contender)(Job.on(root, job.partition("-")[0]), paths)


def rate(batches, seconds, until=lambda: True):
    """Rows a second, over these seconds and then until the condition holds."""
    start, rows = time.perf_counter(), 0
    for batch in batches:
        rows += len(batch)
        if (spent := time.perf_counter() - start) > seconds:
            if until():
                return rows / spent
            seconds = spent + 0.02  # To ask after each batch would itself hold the GIL.
    raise RuntimeError("the batches ended early")


def gil(batches, seconds):
    with tempfile.NamedTemporaryFile("r") as stacks:
        command = f"py-spy record --gil --nonblocking -f raw -d {seconds} -r {SAMPLES_A_SECOND} -p {os.getpid()} -o"
        try:
            spy = subprocess.Popen([*command.split(), stacks.name], stdout=subprocess.DEVNULL)
        except FileNotFoundError:
            return {}
        speed = rate(batches, 0, until=lambda: spy.poll() is not None)
        share = sum(int(line.split()[-1]) for line in stacks) / (seconds * SAMPLES_A_SECOND)
    return {"gil": share, "gil_limit": speed / share} if share else {}


def speed(root, job, contender, window):
    with closing(batch for _ in count() for batch in batches_of(root, job, contender, repeats=60)) as batches:
        next(batches)
        rate(batches, window)  # A new process is slow for about a second, while it gets its memory.
        return {"rate": rate(batches, window), **gil(batches, max(1, round(window)))}


def footprint(make_batches, *arguments):
    imports, start = megabytes("VmRSS"), time.perf_counter()
    batches = iter(make_batches(*arguments))
    next(batches)
    first = time.perf_counter() - start
    for _ in batches:
        pass
    peak = megabytes("VmHWM") - imports
    return {"first": first, "peak": peak, "pools": peak * 1e6 / trial_loaders.POOL}


def integers(paths):
    return sl.Loader(sl.read(paths), batch_size=4096, shuffle=True, workers=trial_loaders.WORKERS)


def in_turns(cases, rounds, here=False):
    """For each label, the median of each figure that its function returns, in a new process unless `here`."""
    runs = {label: [] for label in cases}
    for _ in range(rounds):
        for label, call in cases.items():
            if here:
                runs[label].append(call[0](*call[1:]))
                continue
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                runs[label].append(process.submit(*call).result())
    return {
        label: {key: statistics.median(found) for key in COLUMNS if (found := [run[key] for run in own if key in run])}
        for label, own in runs.items()
    }


def warm_page_cache(root, job):
    for path in root.glob(JOBS[job]):
        path.read_bytes()


def speeds(root, job, contenders, rounds, window):
    warm_page_cache(root, job)
    able = [each for each in contenders if each != "featureless" or JOBS[job].endswith(".arrow")]
    results = in_turns({each: (speed, root, job, each, window) for each in able}, rounds)
    for contender, figures in results.items():
        if "streamload" in results:
            figures["ours"] = results["streamload"]["rate"] / figures["rate"]
        if "gil" not in figures:
            print(f"{job}, {contender}: py-spy is missing, could not attach or never saw the GIL held", file=sys.stderr)
    return results


def footprints(root, contenders, rounds):
    warm_page_cache(root, "speech-zstd")
    speech = (footprint, batches_of, root, "speech-zstd")
    with tempfile.NamedTemporaryFile(suffix=".parquet") as shard:
        pq.write_table(pa.table({"id": np.arange(trial_loaders.POOL // 8)}), shard.name)  # One pool.
        cases = {
            "spdl, speech-zstd": (*speech, "spdl", 1),
            "streamload, speech-zstd": (*speech, "streamload", 1),
            "streamload, ten times the data": (*speech, "streamload", 10),
            "streamload, rows of one integer": (footprint, integers, [shard.name] * 8),
        }
        return in_turns({label: call for label, call in cases.items() if label.split(",")[0] in contenders}, rounds)


def table(results):
    rows = [(job, label, figures) for job, own in results.items() for label, figures in own.items()]
    keys = [key for key in COLUMNS if any(key in figures for *_, figures in rows)]
    lines = [["Job", "Loader", *(COLUMNS[key][0] for key in keys)], ["---"] * (2 + len(keys))]
    for *names, figures in rows:
        lines.append([*names, *(format(figures[key], COLUMNS[key][1]) if key in figures else "" for key in keys)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) if rows else ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="a folder that has the large tokens/ and speech/; else they are built"
    )
    parser.add_argument("--jobs", nargs="+", choices=[*JOBS, "memory"], default=[*JOBS, "memory"])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--window", type=float, default=2, help="in seconds, which py-spy's window rounds")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    arguments = parser.parse_args()
    root, chosen = arguments.data or corpora.build_large(Path(__file__).parent / "data"), arguments.jobs
    for pattern in (JOBS.get(job, JOBS["speech-zstd"]) for job in chosen):
        if not any(root.glob(pattern)):
            parser.error(f"{root} has no {pattern}")
    field = arguments.contenders, arguments.rounds
    timed = {job: speeds(root, job, *field, arguments.window) for job in chosen if job in JOBS}
    sized = {"memory": footprints(root, *field)} if "memory" in chosen else {}
    print(json.dumps(timed | sized) if arguments.json else f"{table(timed)}\n{table(sized)}".strip())
