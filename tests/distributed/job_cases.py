"""Runs the shared cases on every rank, with a collective in each step."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh

import streamload as sl
from tests import cases
from tests.support import plain, through_json

folder, rank = Path(sys.argv[1]), sl.Ranks().team().rank
CASES = cases.build(folder / f"data-{rank}")
STOP = 3


def make(name, **ranks):
    data, options = CASES[name]()
    return sl.Loader(data, shuffle=True, pool=12000, ranks=sl.Ranks(timeout=30, **ranks), **options)


def train(loader, at_stop=lambda: None):
    seen = []
    for batch in loader:
        seen.append(plain(batch))
        dist.all_reduce(torch.ones(1))
        if len(seen) == STOP:
            at_stop()
    return seen


def from_rank_0(value):
    box = [value]
    dist.broadcast_object_list(box)
    return through_json(box[0])


def stop_and_restore(name, uneven):
    loader, states = make(name, uneven=uneven), []
    whole = train(loader, lambda: states.append(loader.state_dict() if rank == 0 else None))
    state = from_rank_0(states[0]) if states else None
    restored = make(name, uneven=uneven)
    if state:
        restored.load_state_dict(state)
    return {"whole": whole, "rest": train(restored) if state else [], "state": state, "stats": vars(loader.stats())}


def through_checkpoint():
    loader = make("filter")
    whole = train(loader, lambda: dcp.save({"loader": loader}, checkpoint_id=folder / "checkpoint"))
    restored = make("filter")
    dcp.load({"loader": restored}, checkpoint_id=folder / "checkpoint")
    return {"whole": whole, "rest": train(restored)}


def lopsided(uneven):
    data = sl.read(folder / f"data-{rank}" / "parquet").filter(lambda row: 100 <= row["id"] < 130)
    try:
        return train(sl.Loader(data, batch_size=4, ranks=sl.Ranks(uneven=uneven)))
    except sl.StreamloadError as error:
        return str(error)


def with_a_silent_peer():
    try:
        return train(sl.Loader(CASES["filter"]()[0], batch_size=3, ranks=sl.Ranks(uneven="drop", timeout=0.5)))
    except sl.RankError as error:
        return str(error)


def virtual(name, state=None):
    """Twelve virtual ranks, saved by rank 0 alone after two rounds and at the end."""
    loader, states, seen = make(name, virtual=12), [], []
    if state:
        loader.load_state_dict(state)
    for batch in loader:
        seen.append(plain(batch))
        dist.all_reduce(torch.ones(1))
        if len(seen) in (1, 2 * 12 // dist.get_world_size()) and rank == 0:
            states.append(loader.state_dict())
    states.append(loader.state_dict() if rank == 0 else None)
    return {"batches": seen, "states": states, "sources": loader.stats().by_source}


VIRTUAL = ["token budget", "scheduled mix"]
early = make("token budget")
dist.init_process_group("gloo", timeout=timedelta(seconds=60))
if sys.argv[2] == "first":
    result = {f"{name}/{uneven}": stop_and_restore(name, uneven) for name in CASES for uneven in ("fill", "drop")}
    result |= {"early": train(early), "checkpoint": through_checkpoint()}
    result |= {"lopsided": {uneven: lopsided(uneven) for uneven in ("fill", "drop")}}
    result |= {f"virtual {name}": virtual(name) for name in VIRTUAL}
    result |= {"silent": with_a_silent_peer() if rank == 0 else None}
else:
    result = {}
    for name, state in json.loads((folder / "states.json").read_text()).items():
        resized = make(name)
        resized.load_state_dict(state)
        repeated = []
        seen = train(repeated.append(resized.stats().repeated) or batch for batch in resized)
        result[name] = {"steps": len(seen), "new": seen[: repeated.count(0)]}
    groups = [dist.new_group(members) for members in ([0, 2], [1, 3])]
    result["mesh"] = train(make("filter", group=init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["dp"]))
    for name, state in json.loads((folder / "virtual.json").read_text()).items():
        result[f"virtual {name}"] = virtual(name, state)
    result["groups"] = train(make("filter", group=groups[rank % 2]))
(folder / f"rank-{rank}.json").write_text(json.dumps(result))
dist.barrier()
dist.destroy_process_group()
