"""Tokenises and saves, and runs a Python map, on a Ray cluster of two nodes with one core each.

The cluster is that of the tests, in a network namespace of its own. Every tokenizer has one thread. All contenders run
once untimed, which starts their workers and loads their functions; then they take turns, and the median counts. Ray
Data's workers keep their tokenizer as ours do, and the better of two batch sizes counts. Both write Parquet with zstd.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import corpora
import pyarrow.dataset
from rich.console import Console
from rich.table import Table
from tokenizing import tokenize, tokenize_table

import streamload as sl
from streamload.concurrency import executor_calls
from tests.integrations import ray_cluster

WORKERS, MAPPED_ROWS = 2, 8000


def ours(paths, vocabulary, executor, out):
    data = sl.read(paths).map(partial(tokenize, vocabulary), batched=True)
    data.save(out, executor=executor, format="parquet", compression="zstd")


def on_one_core(run, out):
    """The threads that it starts inherit this one's core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        run(out)
    finally:
        os.sched_setaffinity(0, cores)


def ray_data(paths, vocabulary, batch_size, out):
    import ray.data

    ray.data.DataContext.get_current().enable_progress_bars = False
    data = ray.data.read_parquet(paths).map_batches(
        partial(tokenize_table, vocabulary), batch_format="pyarrow", batch_size=batch_size
    )
    data.write_parquet(str(out), compression="zstd")


def timed(run):
    """Its seconds, and this process's share of one core meanwhile."""
    start, cpu = time.perf_counter(), time.process_time()
    run()
    return (seconds := time.perf_counter() - start), (time.process_time() - cpu) / seconds


def medians(runs):
    return [statistics.median(each) for each in zip(*runs, strict=True)]


def saving(folder, rounds):
    from streamload.integrations.ray import RayExecutor

    paths, vocabulary = sorted(map(str, folder.glob("*.parquet"))), str(folder / "tokenizer.json")
    results, contents = {}, set()

    def measure(name, run):
        results.setdefault(name, []).append(timed(partial(run, out := folder / "out")))
        tokens = pyarrow.dataset.dataset(out).to_table()["tokens"]
        contents.add((len(tokens), sum(int(chunk.flatten().to_numpy().sum()) for chunk in tokens.chunks)))
        shutil.rmtree(out)

    for _ in range(rounds):
        measure("one process", partial(on_one_core, partial(ours, paths, vocabulary, None)))
        with RayExecutor(WORKERS) as executor:  # Its workers hold the cluster's cores.
            cold, _ = timed(partial(ours, paths[:16], vocabulary, executor, folder / "warm"))
            measure("RayExecutor", partial(ours, paths, vocabulary, executor))
        shutil.rmtree(folder / "warm")
        ray_data(paths[:16], vocabulary, None, folder / "warm")
        shutil.rmtree(folder / "warm")
        for size in (1024, None):
            measure(f"Ray Data, batch_size={size}", partial(ray_data, paths, vocabulary, size))
    if len(contents) != 1:
        raise SystemExit(f"the contenders have saved different tokens: {contents}")
    rows, found = contents.pop()[0], {name: medians(runs) for name, runs in results.items()}
    for name, (seconds, share) in found.items():
        yield f"tokenise and save, {name}", f"{rows / seconds:,.0f}", f"{share:.1%}", ""
    own, theirs = found["RayExecutor"][0], min(found[name][0] for name in found if "Ray Data" in name)
    yield "  RayExecutor over one process", f"{found['one process'][0] / own:.2f}", "", "≥ 1.7, under 5%"
    yield "  RayExecutor over Ray Data", f"{theirs / own:.2f}", "", "≥ 1"
    yield "  its first 16 shards, with the workers' start", f"{cold:.1f} s", "", ""


def python(index):
    """The job of many_cores.py, of about 1 ms."""
    return sum(number * number % 7 for number in range(index % 7, 12_000))


def mapping(rounds):
    from streamload.integrations.ray import RayExecutor

    with RayExecutor(WORKERS) as executor:
        places = {"processes=2": {"processes": WORKERS}, "RayExecutor": {"executor": executor}}
        data = sl.wrap(range(MAPPED_ROWS))
        loaders = [sl.Loader(data.map(python, **where), batch_size=32) for where in places.values()]
        turns = [[timed(partial(list, loader)) for loader in loaders] for _ in range(rounds + 1)]
        found = [medians(runs[1:]) for runs in zip(*turns, strict=True)]
        for name, (seconds, share) in zip(places, found, strict=True):
            yield f"a Python map, {name}", f"{MAPPED_ROWS / seconds:,.0f}", f"{share:.1%}", ""
        yield "  RayExecutor over processes=2", f"{found[0][0] / found[1][0]:.0%}", "", "≥ 85%"

        calls, submit = [], executor.submit
        executor.submit = lambda job: calls.append(None) or submit(job)
        seconds, share = timed(partial(list, loaders[1]))
        cost, length = seconds * share / len(calls), WORKERS * seconds / len(calls)
        yield "  the driver's CPU for a call, with its batches", f"{cost * 1e3:.2f} ms", "", ""
        yield (
            "  a call's length, and the least that is sought",
            f"{length * 1e3:.0f} ms",
            f"{executor_calls.SECONDS_IN_A_TRIP * 1e3:.0f} ms",
            "",
        )
        yield "  so one core could feed, as an estimate", f"{length / cost:.0f} workers", "", ""
        for loader in loaders:
            loader.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data")
    parser.add_argument("--copies", type=int, default=6, help="of the dictionary")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.inside:
        table = Table("", "Rows a second", "The driver's CPU", "Target")
        with ray_cluster.two_nodes() as cluster:
            ray_cluster.join(cluster.address)
            for row in (*mapping(given.rounds), *saving(given.inside, given.rounds)):
                table.add_row(*row)
            Console(width=120).print(table)
            os._exit(0)
    if not ray_cluster.can_isolate():
        raise SystemExit("Ray is started only in a network namespace of its own, and none can be made here")
    corpora.build(given.data)
    from huggingface_hub import hf_hub_download

    with tempfile.TemporaryDirectory() as name:
        shutil.copy(hf_hub_download("openai-community/gpt2", "tokenizer.json"), name)
        for number, path in enumerate(sorted((given.data / "prose").glob("*.parquet")) * given.copies):
            shutil.copy(path, Path(name, f"{number:04}.parquet"))
        os.environ |= {"TOKENIZERS_PARALLELISM": "false", "RAYON_NUM_THREADS": "1"}
        os.environ["PYTHONPATH"] = str(Path(__file__).parent.absolute())
        ray_cluster.run_isolated(__file__, "--inside", name, "--rounds", given.rounds, check=True)


if __name__ == "__main__":
    main()
