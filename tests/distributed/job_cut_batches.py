"""Evaluates with the default of `uneven`, with a collective in each step, and saves at every step."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import streamload as sl
from tests.distributed.cut_cases import build
from tests.support import THOROUGH, batches, plain

folder, rank = Path(sys.argv[1]), sl.Ranks().team().rank
dist.init_process_group("gloo", timeout=timedelta(seconds=60))
CASES, PAIR = build(folder / f"data-{rank}"), dist.new_group([0, 1])


def make(name, state=None, **ranks):
    data, options = CASES[name]()
    loader = sl.Loader(data, ranks=sl.Ranks(timeout=20, **ranks), **options)
    if state:
        loader.load_state_dict(state)
    return loader


def run(loader, states=None, group=None):
    seen = []
    for batch in loader:
        seen.append(plain(batch))
        dist.all_reduce(torch.ones(1), group=group)
        if states is not None and rank == 0:
            states.append(loader.state_dict())
    return seen


def case(name, uneven=None):
    loader, box = make(name, uneven=uneven), [[]]
    try:
        count = loader.count_batches()
    except TypeError:
        count = None
    whole = run(loader, box[0])
    dist.broadcast_object_list(box)
    steps = [step for step in range(1, len(whole) + 1) if THOROUGH or step in (1, len(whole) - 4, len(whole) - 1)]
    rests = {step: run(make(name, box[0][step - 1], uneven=uneven)) for step in steps}
    on_two = {}
    for step in steps if rank < 2 < dist.get_world_size() and "sharded" not in name else ():
        resized = make(name, box[0][step - 1], uneven=uneven, group=PAIR)
        on_two[step] = {"whole": run(resized, group=PAIR), "repeated": resized.stats().repeated}
    again = make(name, uneven=uneven)
    # Of an iterable, a rank's very last batch waits for the others.
    preview = batches(again, 2) if rank == (0 if name in ("generator", "short iterable") else 1) else []
    dist.barrier()
    if "generator" in name:  # It would go on after the preview.
        again = make(name)
    again.set_epoch(0)
    found = {"whole": whole, "again": run(again), "preview": preview, "rests": rests, "states": box[0], "count": count}
    return found | {"on two": on_two, "repeated": loader.stats().repeated}


result = {name: case(name) for name in sys.argv[2:] or CASES}
result["fill"] = case("lopsided", "fill")
(folder / f"rank-{rank}.json").write_text(json.dumps(result))
dist.barrier()
dist.destroy_process_group()
