"""Streams from a slow loopback server, beside local files, WebDataset and Hugging Face streaming.

    python benchmarks/remote.py --data FOLDER

FOLDER holds text/ and speech/, each with Parquet shards and the same rows as .tar.zst shards. The job is to shuffle,
bucket by length, pad and cast. The server is a process of its own, which waits 30 ms before each reply and sends
20 MB/s on each connection. Every run is a new process and one whole epoch, timed from the creation of the data set;
the contenders take turns, and the median counts.
"""

import argparse
import hashlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
import zstandard
from rich.console import Console
from rich.table import Table
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset

import streamload as sl

SERVER = Path(__file__).parents[1] / "tests" / "storage" / "server.py"
DELAY, RATE, FAULTS, MANY_SHARDS = 0.03, 20e6, 0.2, 1000


class Job(NamedTuple):
    field: str
    batch_size: int
    dtype: torch.dtype
    peer_pool: int


JOBS = {"text": Job("tokens", 64, torch.int64, 4096), "speech": Job("mel", 32, torch.float16, 512)}


def ours(paths, job, storage=None):
    field = f"{job.field}.npy" if paths[0].endswith(".tar") else job.field
    loader = sl.Loader(
        sl.read(paths, columns=[field], storage=storage),
        sampler=sl.BucketSampler(field, batch_size=job.batch_size),
        collate={field: sl.Pad(dtype=job.dtype)},
        shuffle=True,
    )
    with loader:
        for batch in loader:
            yield batch[field]


class Bucketed(IterableDataset):
    """Does for a peer's shuffled samples what the sampler and `Pad` do."""

    def __init__(self, samples, field, job):
        self.samples, self.field, self.job = samples, field, job

    def __iter__(self):
        rows, size = (torch.as_tensor(sample[self.field]) for sample in self.samples), self.job.batch_size
        while pool := sorted(islice(rows, self.job.peer_pool), key=len):
            for start in random.sample(starts := range(0, len(pool), size), len(starts)):
                yield pad_sequence(pool[start : start + size], batch_first=True).to(self.job.dtype)


def webdataset(paths, job, workers):
    import webdataset as wds

    samples = wds.WebDataset(paths, shardshuffle=len(paths)).shuffle(job.peer_pool).decode()
    return DataLoader(Bucketed(samples, f"{job.field}.npy", job), batch_size=None, num_workers=workers)


def hugging_face(paths, job, workers):
    import datasets

    samples = datasets.IterableDataset.from_parquet(paths, columns=[job.field])
    samples = samples.shuffle(seed=0, buffer_size=job.peer_pool).with_format("numpy")
    return DataLoader(Bucketed(samples, job.field, job), batch_size=None, num_workers=workers)


def measure(contender, paths, corpus, *, limit=None, digest=False, **options):
    """One run, in this process."""
    if contender != "ours":
        __import__({"hugging_face": "datasets"}.get(contender, contender))
    start, first, rows, checksum = time.perf_counter(), None, 0, hashlib.sha256()
    for batch in islice(CONTENDERS[contender](paths, JOBS[corpus], **options), limit):
        first = first or time.perf_counter() - start
        rows += len(batch)
        if digest:
            checksum.update(repr(batch.shape).encode() + batch.numpy().tobytes())
    return {"rows": rows, "rate": rows / (time.perf_counter() - start), "first": first, "digest": checksum.hexdigest()}


CONTENDERS = {"ours": ours, "webdataset": webdataset, "hugging_face": hugging_face}


def run(contender, paths, corpus, **options):
    request = json.dumps({"contender": contender, "paths": paths, "corpus": corpus, **options})
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    command = [sys.executable, __file__, "--one"]
    output = subprocess.run(command, input=request, stdout=subprocess.PIPE, text=True, env=environment, check=True)
    result = json.loads(output.stdout.splitlines()[-1])
    print(contender, corpus, paths[0], options, f"{result['rate']:,.0f} rows/s", file=sys.stderr)
    return result


def in_turns(runs, repeats):
    """Each run's median rows a second."""
    results = [{name: one() for name, one in runs.items()} for _ in range(repeats)]
    if len({result["rows"] for turn in results for result in turn.values()}) != 1:
        raise SystemExit(f"the contenders did not deliver the same number of rows: {results}")
    return {name: statistics.median(turn[name]["rate"] for turn in results) for name in runs}


@contextmanager
def served(folder, faults=0):
    command = [sys.executable, SERVER, folder, f"--delay={DELAY}", f"--rate={RATE}", f"--faults={faults}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip()


def lay_out(data, corpora, folder):
    """Links to the Parquet shards, and plain tars: WebDataset's own format, which spares it the decompression."""
    for corpus in corpora:
        (folder / corpus).mkdir()
        for path in (data / corpus).glob("*.parquet"):
            (folder / corpus / path.name).symlink_to(path.resolve())
        for path in (data / corpus).glob("*.tar.zst"):
            with open(path, "rb") as packed, open(folder / corpus / path.stem, "wb") as plain:
                zstandard.ZstdDecompressor().copy_stream(packed, plain)


def shards(folder, corpus, suffix, base=None):
    return [f"{base or folder}/{corpus}/{path.name}" for path in sorted((folder / corpus).glob(f"*.{suffix}"))]


def against_local(folder, url, given):
    for suffix in ("parquet", "tar"):
        places = {"remote": url, "local": folder}
        runs = {
            name: partial(run, "ours", shards(folder, "speech", suffix, at), "speech") for name, at in places.items()
        }
        remote, local = in_turns(runs, given.repeats).values()
        yield f"speech, {suffix}: remote over local", f"{remote:,.0f} / {local:,.0f}", f"{remote / local:.0%}", "≥ 70%"


def against_peers(folder, url, given):
    for corpus in given.corpora:
        for peer, suffix in (("webdataset", "tar"), ("hugging_face", "parquet")):
            paths = shards(folder, corpus, suffix, url)
            workers = max(given.workers, key=lambda count: run(peer, paths, corpus, workers=count)["rate"])
            runs = {
                "ours": partial(run, "ours", paths, corpus),
                peer: partial(run, peer, paths, corpus, workers=workers),
            }
            mine, theirs = in_turns(runs, given.repeats).values()
            title = f"{corpus}, {suffix}: over {peer}, {workers} workers"
            yield title, f"{mine:,.0f} / {theirs:,.0f}", f"{mine / theirs:.1f}x", "≥ 5x"


def first_batch(folder, url, given):
    for corpus in given.corpora:
        for suffix in ("parquet", "tar"):
            paths = shards(folder, corpus, suffix)
            for index in range(MANY_SHARDS):
                (folder / f"{corpus}-{index:04}.{suffix}").symlink_to(paths[index % len(paths)])
            pattern = [f"{url}/{corpus}-{{0000..{MANY_SHARDS - 1:04}}}.{suffix}"]
            seconds = statistics.median(run("ours", pattern, corpus, limit=1)["first"] for _ in range(given.repeats))
            yield f"{corpus}, {suffix}: first batch of {MANY_SHARDS:,} shards", "", f"{seconds:.2f} s", "≤ 1.5 s"


def under_faults(folder, url, given):
    with served(folder, FAULTS) as faulty:
        for corpus in given.corpora:
            for suffix in ("parquet", "tar"):
                local = run("ours", shards(folder, corpus, suffix), corpus, digest=True)
                paths = shards(folder, corpus, suffix, faulty)
                remote = run("ours", paths, corpus, digest=True, storage={"timeout": 0.5})
                verdict = "identical" if remote["digest"] == local["digest"] else "DIFFERENT"
                yield f"{corpus}, {suffix}: {FAULTS:.0%} faults", f"{remote['rate']:,.0f}", verdict, "identical"


PARTS = {"local": against_local, "peers": against_peers, "first": first_batch, "faults": under_faults}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--corpora", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--workers", nargs="+", type=int, default=[2, 4, 8, 16], help="the peers' best of these counts")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    corpora = {*given.corpora, *(["speech"] if "local" in given.parts else [])}
    for corpus in corpora:
        if not (shards(given.data, corpus, "parquet") and shards(given.data, corpus, "tar.zst")):
            parser.error(f"{given.data / corpus} needs .parquet and .tar.zst shards")
    table = Table("", "Rows a second", "Result", "Target")
    with tempfile.TemporaryDirectory() as name, served(name) as url:
        lay_out(given.data, corpora, Path(name))
        for part in given.parts:
            for row in PARTS[part](Path(name), url, given):
                table.add_row(*row)
    Console(width=120).print(table)


if __name__ == "__main__":
    if sys.argv[1:] == ["--one"]:
        print(json.dumps(measure(**json.load(sys.stdin))))
    else:
        main()
