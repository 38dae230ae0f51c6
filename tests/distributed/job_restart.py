"""One of two nodes fails once, at the step that is given, and torchrun starts both again."""

import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import streamload as sl

folder, fails_at, rank = Path(sys.argv[1]), int(sys.argv[2]), int(os.environ["RANK"])
restarted = (folder / "failed").exists()
# Gloo would find the addresses of the first start in the agents' store. The loader is left to cope with that store.
store, _, _ = next(dist.rendezvous("env://"))
dist.init_process_group(
    "gloo", store=dist.PrefixStore(f"{restarted}", store), rank=rank, world_size=2, timeout=timedelta(seconds=60)
)
dist.distributed_c10d._get_process_group_store = lambda group: store


def fail_at(step):
    if step == fails_at and not restarted:
        time.sleep(1 if rank == 1 else 60 * (step >= 0))
        if rank == 1:
            (folder / "failed").touch()
            os._exit(1)


fail_at(-1)
data = sl.wrap([{"id": i} for i in range(400)]).filter(lambda row: row["id"] % 3 and row["id"] < 350)
loader, ids = sl.Loader(data, batch_size=10, shuffle=fails_at >= 0, seed=int(restarted), ranks=sl.Ranks(timeout=20)), []
time.sleep(0.5 * (restarted and rank == 0))
for step, batch in enumerate(loader):
    if rank == 0 and fails_at < 0 and not restarted:
        time.sleep(60)
    fail_at(step)
    dist.all_reduce(torch.ones(1))
    ids += batch["id"].tolist()
    loader.state_dict()
result = {"ids": ids, "steps": step + 1, "restarts": os.environ["TORCHELASTIC_RESTART_COUNT"]}
(folder / f"rank-{rank}.json").write_text(json.dumps(result))
dist.barrier()
dist.destroy_process_group()
