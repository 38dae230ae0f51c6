"""One contender in a process of its own. It runs an epoch for each line on its input, and answers in JSON.

A line is "check" or "run", and how often the epoch lists each shard.
"""

import json
import os
import sys
import time
import warnings
from functools import lru_cache

os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", HF_DATASETS_OFFLINE="1", AWS_EC2_METADATA_DISABLED="true")
warnings.simplefilter("ignore")

import contenders  # noqa: E402
import torch  # noqa: E402
from jobs import Job  # noqa: E402


def fingerprint(batch):
    """Adds up over batches to the same number, whatever their order and padding, if the rows are the same."""
    if isinstance(batch, torch.Tensor):
        return batch.flatten(1).sum(1, dtype=torch.float64).square().sum().item()
    return 0.0


def epoch(batches, request):
    start, first, rows, total = time.perf_counter(), None, 0, 0.0
    for batch in batches:
        first = first or time.perf_counter() - start
        rows += len(batch)
        total += fingerprint(batch) if request == "check" else 0
    return {"seconds": time.perf_counter() - start, "first": first, "rows": rows, "fingerprint": total}


if __name__ == "__main__":
    root, corpus, name, variant, workers = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    if not name.startswith("streamload"):
        torch.set_num_threads(1)  # Peers are faster so.

    @lru_cache(maxsize=1)
    def batches(repeats):
        return getattr(contenders, name)(Job.on(root, corpus, repeats), int(workers), variant)

    batches(1)
    print("{}", file=answers)
    for request, repeats in map(str.split, sys.stdin):
        print(json.dumps(epoch(batches(int(repeats)), request)), file=answers)
