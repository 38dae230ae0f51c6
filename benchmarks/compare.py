"""Runs the same jobs on streamload and its peers, in turns, and reports the median of each.

Each loader runs with each of its worker counts, in a process that stays alive for the job, and its best count is shown.
The first epoch is not timed: it checks that all give the same rows, and samples the memory of the whole process tree.
Then each loader's list of shards is repeated until its epoch takes at least two seconds. A worker count that has under
70% of the speed of the same loader's best in that epoch is not timed further.
"""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import corpora
import psutil
from rich import box
from rich.console import Console
from rich.table import Table

HERE = Path(__file__).parent
CORES = len(os.sched_getaffinity(0))
THREADS = sorted({1, 2, CORES})
PROCESSES = sorted({0, 2, CORES})
SHORTEST_EPOCH = 2.0
HOPELESS = 0.7
# Installed apart and without their dependencies: Mosaic needs an older numpy, and both ask for torchvision.
OVERLAYS = {
    "mosaic": ["mosaicml-streaming", "numpy<2.2", "brotli", "catalogue", "cramjam", "python-snappy", "zstd"],
    "litdata": ["litdata", "lightning-utilities", "tifffile", "zstd"],
}
STORED = [
    ("streamload, Arrow", "streamload", "arrow", [CORES]),
    ("streamload, Arrow, unpacked", "streamload", "feather", [CORES]),
    ("streamload, Parquet", "streamload", "parquet", [CORES]),
    ("streamload, tar.zst", "streamload", "tar.zst", [CORES]),
    ("DataLoader, Arrow", "dataloader", "arrow", PROCESSES),
    ("DataLoader, Parquet", "dataloader", "parquet", PROCESSES),
    ("SPDL, Arrow", "spdl", "arrow", THREADS),
    ("SPDL, Arrow, unpacked", "spdl", "feather", THREADS),
    ("LitData", "litdata", "", PROCESSES),
    ("MosaicML Streaming, unpacked", "mosaic", "", PROCESSES),
    ("HF datasets, unpacked", "datasets", "", PROCESSES),
    ("WebDataset, tar.zst", "webdataset", "tar.zst", PROCESSES),
]
ITEMS = [
    ("streamload", "streamload_items", "default", [1]),
    ("streamload.DataLoader", "dataloader_items", "streamload", PROCESSES),
    ("streamload, threads", "streamload_items", "", THREADS),
    ("streamload, processes", "streamload_items", "processes", [CORES]),
    ("DataLoader", "dataloader_items", "", PROCESSES),
]
JOBS = {
    "tokens": (
        "text",
        [
            *STORED,
            ("streamload, jsonl.zst", "streamload", "jsonl.zst", [CORES]),
            ("DataLoader, jsonl.zst", "dataloader", "jsonl.zst", PROCESSES),
        ],
    ),
    "speech": ("speech", [*STORED, ("Arrow's decoding alone", "bare_decoding", "arrow", [CORES])]),
    "png": (
        "images",
        [
            ("streamload, threads", "streamload_png", "", THREADS),
            ("streamload, processes", "streamload_png", "processes", [CORES]),
            ("WebDataset", "webdataset_png", "", PROCESSES),
        ],
    ),
    "cheap-items": ("text", ITEMS),
    "costly-items": ("images", ITEMS),
    "tokenizing": (
        "prose",
        [
            (f"{label}, {result}", name, result, [CORES])
            for result in ("lists", "arrays")
            for label, name in (("streamload", "streamload_tokenizing"), ("the tokenizer alone", "tokenizer_alone"))
        ],
    ),
}


def overlay(root, name):
    folder = root / "environments" / name
    if name in OVERLAYS and not folder.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([*install, *OVERLAYS[name]], check=True)
    return os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])


class Contender:
    def __init__(self, root, corpus, name, variant, workers):
        self.workers, self.runs, self.memory, self._repeats = workers, [], 0, 1
        self._process = subprocess.Popen(
            [sys.executable, HERE / "runner.py", root, corpus, name, variant, str(workers)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
            env={**os.environ, "PYTHONPATH": overlay(root, name)},
        )
        self._answer()

    def _answer(self):
        if not (line := self._process.stdout.readline()):
            sys.exit(f"{self._process.args[2:]} failed")
        return json.loads(line)

    def _total(self, measure):
        total, own = 0, psutil.Process(self._process.pid)
        for process in [own, *own.children(recursive=True)]:
            with suppress(psutil.Error):
                total += measure(process)
        return total

    def _resident(self):
        return self._total(lambda process: process.memory_full_info().pss)

    def _ask(self, request):
        print(request, self._repeats, file=self._process.stdin)
        return self._answer()

    def check(self):
        done, sizes, idle = threading.Event(), [0], self._resident()

        def watch():
            while not done.is_set():
                sizes.append(self._resident())
                done.wait(0.03)

        (watcher := threading.Thread(target=watch)).start()
        try:
            answer = self._ask("check")
        finally:
            done.set()
            watcher.join()
        self.memory = max(sizes) - idle
        self._rows = answer["rows"]
        return answer["rows"], answer["fingerprint"]

    def lengthen(self):
        # The margin is for a machine whose speed drifts.
        while (seconds := self._ask("run")["seconds"]) < 1.2 * SHORTEST_EPOCH:
            self._repeats = math.ceil(self._repeats * 1.4 * SHORTEST_EPOCH / seconds)
        self.trial_rate = self._rows * self._repeats / seconds

    def run(self):
        before = self._total(lambda process: sum(process.cpu_times()[:4]))
        answer = self._ask("run")
        if answer["rows"] != self._rows * self._repeats:
            sys.exit(f"{self._process.args[2:]} gave {answer['rows']} rows, not {self._repeats} times {self._rows}")
        used = self._total(lambda process: sum(process.cpu_times()[:4])) - before
        self.runs.append({**answer, "cpu": used / self._repeats})

    def close(self):
        self._process.communicate()

    def summary(self):
        rates = [run["rows"] / run["seconds"] for run in self.runs]
        return {
            "workers": self.workers,
            "rate": statistics.median(rates),
            "slowest": min(rates),
            "fastest": max(rates),
            "cpu": statistics.median(run["cpu"] for run in self.runs),
            "memory": self.memory,
            "first": statistics.median(run["first"] for run in self.runs),
        }


def compare(root, job, rounds, only):
    corpus, entries = JOBS[job]
    field = [
        (label, Contender(root, corpus, name, variant, workers))
        for label, name, variant, counts in entries
        if re.search(only, label)
        for workers in counts
    ]
    checks = [(label, contender.check()) for label, contender in field]
    _, first = checks[0]
    for label, (rows, fingerprint) in checks:
        if rows != first[0] or (fingerprint and not math.isclose(fingerprint, first[1], rel_tol=1e-9)):
            sys.exit(f"{label} gave other rows: {rows, fingerprint} against {first}")
    for _, contender in field:
        contender.lengthen()
    best = {label: max(each.trial_rate for own, each in field if own == label) for label, _ in field}
    for label, contender in list(field):
        if contender.trial_rate < HOPELESS * best[label]:
            field.remove((label, contender))
            contender.close()
    for _ in range(rounds):
        for _, contender in field:
            contender.run()
    for _, contender in field:
        contender.close()
    summaries = [(label, contender.summary()) for label, contender in field]
    # Of those with the same label, the last stays.
    return dict(sorted(summaries, key=lambda item: item[1]["rate"]))


def table(job, results):
    columns = ("Workers", "Rows a second", "Spread", "CPU s", "Memory MB", "First batch s")
    shown = Table(job, *columns, box=box.MARKDOWN)
    for label, each in sorted(results.items(), key=lambda item: -item[1]["rate"]):
        rate, low, high = (f"{float(f'{each[key]:.3g}'):,.0f}" for key in ("rate", "slowest", "fastest"))
        cost = f"{each['cpu']:.2f}", f"{each['memory'] / 1e6:.0f}", f"{each['first']:.2f}"
        shown.add_row(label, str(each["workers"]), rate, f"{low} to {high}", *cost)
    return shown


def chart(results, path):
    import matplotlib.pyplot as plt

    titles = {"tokens": "Tokens, batches of 64", "speech": "Speech to float16, batches of 32"}
    figure, axes = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    for axis, (job, title) in zip(axes, titles.items(), strict=True):
        ranked = sorted((each["rate"], label) for label, each in results[job].items() if "alone" not in label)
        rates, labels = zip(*ranked, strict=True)
        bars = axis.barh(labels, rates, color=["#d9480f" if "streamload" in label else "#adb5bd" for label in labels])
        axis.bar_label(bars, [f"{float(f'{rate:.3g}'):,.0f}" for rate in rates], padding=3, fontsize=9)
        axis.set(title=title, xlabel=f"rows a second on {CORES} cores", xticks=[], xlim=(0, rates[-1] * 1.2))
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=HERE / "data")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--only", default="", help="run the contenders whose label matches this regular expression")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="where to draw the tokens and speech jobs")
    arguments = parser.parse_args()
    corpora.build(arguments.data)
    results = {}
    for job in arguments.jobs:
        results[job] = compare(arguments.data, job, arguments.rounds, arguments.only)
        Console(width=140).print(table(job, results[job]))
        (arguments.data / f"{job}.json").write_text(json.dumps(results[job]))
    if arguments.chart:
        chart(results, arguments.chart)
