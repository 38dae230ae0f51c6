"""Streams from a slow loopback server, beside local files, WebDataset and Hugging Face streaming.

The job is that of compare.py. The server is nginx, which waits 30 ms before each reply and sends 20 MB/s on each
connection. Every run is a new process and one whole epoch, timed from the creation of the data set.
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
from functools import partial
from itertools import islice
from pathlib import Path

import corpora
import links
import zstandard
from jobs import Job, in_workers
from rich.console import Console
from rich.table import Table

import streamload as sl
from streamload.storage.download import Download

FAULTS, MANY_SHARDS = 0.2, 1000
CORPORA = ["text", "speech"]


def ours(paths, job, storage=None, shuffle=True):
    field = f"{job.field}.npy" if paths[0].endswith(".tar") else job.field
    loader = sl.Loader(
        sl.read(paths, columns=[field], storage=storage),
        sampler=sl.BucketSampler(field, batch_size=job.batch_size),
        collate={field: sl.Pad(dtype=job.dtype)},
        shuffle=shuffle,
    )
    with loader:
        for batch in loader:
            yield batch[field]


def through_obstore(paths, job):
    """The same, but obstore fetches the ranges. That leaves out the checks of each reply, and copies its bytes once."""
    import obstore

    base = paths[0].rpartition("/")[0]
    store = obstore.store.HTTPStore(base, client_options={"allow_http": True})

    async def read_into(download, start, out):
        name = download._entry.url.removeprefix(f"{base}/")
        out[:] = memoryview(await obstore.get_range_async(store, name, start=start, length=len(out)))

    Download.read_into = read_into
    return ours(paths, job)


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
    __import__({"hugging_face": "datasets", "ours": "aiohttp"}.get(contender, contender))
    start, cpu, first, rows, checksum = time.perf_counter(), time.process_time(), None, 0, hashlib.sha256()
    for batch in islice(CONTENDERS[contender](paths, Job.on("", corpus), **options), limit):
        first = first or time.perf_counter() - start
        rows += len(batch)
        if digest:
            checksum.update(repr(batch.shape).encode() + batch.numpy().tobytes())
    rate, cpu = rows / (time.perf_counter() - start), time.process_time() - cpu
    return {"rows": rows, "rate": rate, "cpu": cpu, "first": first, "digest": checksum.hexdigest()}


CONTENDERS = {"ours": ours, "obstore": through_obstore, "webdataset": webdataset, "hugging_face": hugging_face}


def run(contender, paths, corpus, link=None, **options):
    before = link.cpu_seconds() if link else 0
    request = json.dumps({"contender": contender, "paths": paths, "corpus": corpus, **options})
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    command = [sys.executable, __file__, "--one"]
    output = subprocess.run(command, input=request, stdout=subprocess.PIPE, text=True, env=environment, check=True)
    result = json.loads(output.stdout.splitlines()[-1]) | {"server": link.cpu_seconds() - before if link else 0}
    print(contender, corpus, paths[0], options, f"{result['rate']:,.0f} rows/s", file=sys.stderr)
    return result


def in_turns(*contenders):
    """The results of each contender's runs."""
    turns = [[one() for one in runs] for runs in zip(*contenders, strict=True)]
    if len({result["rows"] for turn in turns for result in turn}) != 1:
        raise SystemExit(f"the contenders did not deliver the same number of rows: {turns}")
    return list(zip(*turns, strict=True))


def median(results, key="rate"):
    return statistics.median(result[key] for result in results)


def lay_out(data, folder):
    """Links to the Parquet and Arrow shards, and plain tars, which spare WebDataset the decompression."""
    for corpus in CORPORA:
        (folder / corpus).mkdir()
        for path in [*(data / corpus).glob("*.parquet"), *(data / corpus).glob("*.arrow")]:
            (folder / corpus / path.name).symlink_to(path.resolve())
        for path in (data / corpus).glob("*.tar.zst"):
            with open(path, "rb") as packed, open(folder / corpus / path.stem, "wb") as plain:
                zstandard.ZstdDecompressor().copy_stream(packed, plain)


def shards(folder, corpus, suffix, base=None):
    return [f"{base or folder}/{corpus}/{path.name}" for path in sorted((folder / corpus).glob(f"*.{suffix}"))]


def the_link(folder, link, given):
    for size in (1 << 20, 32 << 20):
        wait, rate = link.probe(f"/speech/{min((folder / 'speech').glob('*.tar')).name}", size)
        yield f"one range of {size >> 20} MiB", "", f"{wait * 1e3:.0f} ms, then {rate / 1e6:.1f} MB/s", ""


def against_local(folder, link, given):
    for suffix in ("parquet", "arrow", "tar"):
        local_paths = shards(folder, "speech", suffix)
        remote, local = in_turns(
            [partial(run, "ours", shards(folder, "speech", suffix, link.url), "speech", link)] * given.repeats,
            [partial(run, "ours", local_paths, "speech")] * given.repeats,
        )
        rates, share = f"{median(remote):,.0f} / {median(local):,.0f}", median(remote) / median(local)
        yield f"speech, {suffix}: remote over local", rates, f"{share:.0%}", "≥ 75%"
        seconds = median(remote, "cpu"), median(remote, "server"), median(local, "cpu")
        yield "  CPU seconds: remote, its server, local", "", ", ".join(f"{each:.2f}" for each in seconds), ""


def transports(folder, link, given):
    for suffix in ("parquet", "tar"):
        paths = shards(folder, "speech", suffix, link.url)
        theirs, own = in_turns(*([partial(run, each, paths, "speech")] * given.repeats for each in ("obstore", "ours")))
        rates = f"{median(theirs):,.0f} / {median(own):,.0f}"
        yield f"speech, {suffix}: obstore over aiohttp", rates, f"{median(theirs) / median(own):.2f}", "1.2 to switch"


def many_shards(folder, link, given):
    """Each shard is listed three times. Of over 32, a shard is opened only when its turn comes."""
    for suffix in ("parquet", "tar"):
        for shuffle in (True, False):
            places = (shards(folder, "speech", suffix, base) * 3 for base in (link.url, None))
            runs = ([partial(run, "ours", paths, "speech", shuffle=shuffle)] * given.repeats for paths in places)
            remote, local = map(median, in_turns(*runs))
            title = f"speech, {suffix}, 48 shards {'shuffled' if shuffle else 'in order'}: remote over local"
            yield title, f"{remote:,.0f} / {local:,.0f}", f"{remote / local:.0%}", ""


def against_peers(folder, link, given):
    for corpus in given.corpora:
        for peer, suffix in (("webdataset", "tar"), ("hugging_face", "parquet")):
            paths = shards(folder, corpus, suffix, link.url)
            tries = [partial(run, peer, paths, corpus, workers=count) for count in given.workers]
            own, others = in_turns([partial(run, "ours", paths, corpus)] * len(tries), tries)
            theirs, workers = max(zip([each["rate"] for each in others], given.workers, strict=True))
            title = f"{corpus}, {suffix}: over {peer}, {workers} workers"
            yield title, f"{median(own):,.0f} / {theirs:,.0f}", f"{median(own) / theirs:.1f}x", "≥ 3x"


def first_batch(folder, link, given):
    for corpus in given.corpora:
        for suffix in ("parquet", "tar"):
            paths = shards(folder, corpus, suffix)
            for index in range(MANY_SHARDS):
                (folder / f"{corpus}-{index:04}.{suffix}").symlink_to(paths[index % len(paths)])
            pattern = [f"{link.url}/{corpus}-{{0000..{MANY_SHARDS - 1:04}}}.{suffix}"]
            seconds = statistics.median(run("ours", pattern, corpus, limit=1)["first"] for _ in range(given.repeats))
            yield f"{corpus}, {suffix}: first batch of {MANY_SHARDS:,} shards", "", f"{seconds:.2f} s", "≤ 1.5 s"


def under_faults(folder, link, given):
    """Both runs use the tests' server, since nginx cannot cut a reply."""
    with links.faulty(folder, FAULTS) as faulty, links.faulty(folder, 0) as sound:
        for corpus in given.corpora:
            for suffix in ("parquet", "tar"):
                runs = [partial(run, "ours", shards(folder, corpus, suffix, at.url), corpus) for at in (faulty, sound)]
                local = run("ours", shards(folder, corpus, suffix), corpus, digest=True)
                verdict = "identical" if runs[0](digest=True)["digest"] == local["digest"] else "DIFFERENT"
                runs.append(partial(run, "ours", shards(folder, corpus, suffix), corpus))
                some, none, here = map(median, in_turns(*([each] * given.repeats for each in runs)))
                title = f"{corpus}, {suffix}: {FAULTS:.0%} faults over none"
                yield title, f"{some:,.0f} / {none:,.0f}", f"{some / none:.0%}, {verdict}", "≥ 50%, identical"
                yield "  and over local", f"{some:,.0f} / {here:,.0f}", f"{some / here:.0%}", ""


PARTS = {
    "link": the_link,
    "local": against_local,
    "transports": transports,
    "many": many_shards,
    "peers": against_peers,
    "first": first_batch,
    "faults": under_faults,
}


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
    with tempfile.TemporaryDirectory() as name, links.nginx(name) as link:
        lay_out(given.data, Path(name))
        for part in given.parts:
            for row in PARTS[part](Path(name), link, given):
                table.add_row(*row)
    Console(width=120).print(table)


if __name__ == "__main__":
    if sys.argv[1:] == ["--one"]:
        print(json.dumps(measure(**json.load(sys.stdin))))
    else:
        main()
