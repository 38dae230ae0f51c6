"""Peak memory over one epoch, each in a new process, with a corpus once and ten times over. Linux only."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import corpora

CASES = [("text", "parquet"), ("text", "arrow"), ("text", "jsonl.zst"), ("speech", "parquet"), ("speech", "arrow")]


def megabytes(name):
    return int(re.search(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure(root, corpus, suffix, repeats):
    from jobs import Job

    import streamload as sl

    job, imports = Job.on(root, corpus), megabytes("VmRSS")
    data = sl.read(job.files(suffix) * repeats, columns=[job.field])
    sampler = sl.BucketSampler(job.field, batch_size=job.batch_size)
    for _ in sl.Loader(data, sampler=sampler, shuffle=True, dtype=job.dtype if job.dtype.is_floating_point else None):
        pass
    print(imports, megabytes("VmHWM"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(arguments.data, *arguments.measure[:2], int(arguments.measure[2]))
        sys.exit()
    corpora.build(arguments.data)
    for case in CASES:
        command = [sys.executable, __file__, "--data", arguments.data, "--measure", *case]
        (imports, once), (_, tenfold) = (
            map(float, subprocess.check_output([*command, n]).split()) for n in ("1", "10")
        )
        print(
            f"{' '.join(case)}: imports {imports:.0f} MB; above them {once - imports:.0f} MB, and "
            f"{tenfold - imports:.0f} MB with ten times the data; the peak grows by {tenfold / once - 1:.0%}",
            flush=True,
        )
