"""Streams from a slow loopback server, beside local files, WebDataset and Hugging Face streaming.

The job is that of compare.py. The server is a process of its own, which waits 30 ms before each reply and sends
20 MB/s on each connection. Every run is a new process and one whole epoch, timed from the creation of the data set.
The contenders take turns. Our median counts, and a peer's best run over its worker counts.
"""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import corpora
import zstandard
from jobs import Job, in_workers
from rich.console import Console
from rich.table import Table

import streamload as sl

SERVER = Path(__file__).parents[1] / "tests" / "storage" / "server.py"
DELAY, RATE, FAULTS, MANY_SHARDS = 0.03, 20e6, 0.2, 1000
CORPORA = ["text", "speech"]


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


def webdataset(paths, job, workers):
    import webdataset as wds

    samples = wds.WebDataset(paths, shardshuffle=len(paths)).shuffle(job.peer_pool).decode()
    return in_workers(lambda: job.batches(sample[f"{job.field}.npy"] for sample in samples), workers)


def hugging_face(paths, job, workers):
    import datasets

    samples = datasets.IterableDataset.from_parquet(paths, columns=[job.field])
    samples = samples.shuffle(seed=0, buffer_size=job.peer_pool).with_format("numpy")
    return in_workers(lambda: job.batches(sample[job.field] for sample in samples), workers)


def measure(contender, paths, corpus, *, limit=None, digest=False, **options):
    """One run, in this process."""
    if contender != "ours":
        __import__({"hugging_face": "datasets"}.get(contender, contender))
    start, first, rows, checksum = time.perf_counter(), None, 0, hashlib.sha256()
    for batch in islice(CONTENDERS[contender](paths, Job.on("", corpus), **options), limit):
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


def in_turns(*contenders):
    """The rows a second of each contender's runs."""
    turns = [[one() for one in runs] for runs in zip(*contenders, strict=True)]
    if len({result["rows"] for turn in turns for result in turn}) != 1:
        raise SystemExit(f"the contenders did not deliver the same number of rows: {turns}")
    return [[result["rate"] for result in results] for results in zip(*turns, strict=True)]


@contextmanager
def served(folder, faults=0):
    command = [sys.executable, SERVER, folder, f"--delay={DELAY}", f"--rate={RATE}", f"--faults={faults}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip()


def lay_out(data, folder):
    """Links to the Parquet shards, and plain tars: WebDataset's own format, which spares it the decompression."""
    for corpus in CORPORA:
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
        runs = (
            [partial(run, "ours", shards(folder, "speech", suffix, at), "speech")] * given.repeats
            for at in (url, folder)
        )
        remote, local = map(statistics.median, in_turns(*runs))
        yield f"speech, {suffix}: remote over local", f"{remote:,.0f} / {local:,.0f}", f"{remote / local:.0%}", "≥ 70%"


def against_peers(folder, url, given):
    for corpus in given.corpora:
        for peer, suffix in (("webdataset", "tar"), ("hugging_face", "parquet")):
            paths = shards(folder, corpus, suffix, url)
            tries = [partial(run, peer, paths, corpus, workers=count) for count in given.workers]
            own, others = in_turns([partial(run, "ours", paths, corpus)] * len(tries), tries)
            mine, (theirs, workers) = statistics.median(own), max(zip(others, given.workers, strict=True))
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
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--corpora", nargs="+", choices=CORPORA, default=CORPORA)
    parser.add_argument("--workers", nargs="+", type=int, default=[2, 4, 8], help="the peers' best of these counts")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    corpora.build(given.data)
    table = Table("", "Rows a second", "Result", "Target")
    with tempfile.TemporaryDirectory() as name, served(name) as url:
        lay_out(given.data, Path(name))
        for part in given.parts:
            for row in PARTS[part](Path(name), url, given):
                table.add_row(*row)
    Console(width=120).print(table)


if __name__ == "__main__":
    if sys.argv[1:] == ["--one"]:
        print(json.dumps(measure(**json.load(sys.stdin))))
    else:
        main()
