"""Runs people's habits on two ranks, and writes down what each rank got: its ids, its warnings and its error."""

import json
import random
import sys
import time
import warnings
from collections import Counter
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import RandomSampler, Subset, TensorDataset, WeightedRandomSampler

import streamload as sl
from tests.support import write

dist.init_process_group("gloo", timeout=timedelta(seconds=60))
folder, rank = Path(sys.argv[1]), dist.get_rank()
ROWS = [{"id": i} for i in range(1000)]
SHARDS = write(folder / f"shards-{rank}", ROWS, shards=4, group=25)


class Items:
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index]


class Again:
    """An iterable without a length."""

    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def make(data=ROWS, uneven="fill", **options):
    size = {} if "sampler" in options else {"batch_size": 10}
    return sl.Loader(data, ranks=sl.Ranks(uneven=uneven, timeout=20), **{**size, **options})


def looked_at(loader, again=False):
    if rank == 0:
        next(iter(loader))
    if again:
        loader.set_epoch(0)
    return loader


def after_preview(preview, loader):
    looked_at(preview)
    return loader


def restored_on_rank_0():
    next(iter(loader := make()))
    state, loader = loader.state_dict(), make()
    if rank == 0:
        loader.load_state_dict(state)
    return loader


def kept(**options):
    return make(sl.wrap(ROWS).filter(lambda row: row["id"] % 7), **options)


def own_draws():
    return np.random.default_rng(rank).integers(1000, size=1000).tolist()


def own_groups():
    own = ROWS[:420] if rank == 0 else ROWS[420:]
    return make(sl.wrap(own, sharded=True), sampler=sl.GroupSampler([row["id"] % 3 for row in own], 10))


def augmented():
    for i in range(1000):
        yield {"id": i, "image": torch.rand(3), "masked": torch.randint(9, (4,)), "caption": f"{i} {rank}", "by": rank}


HABITS = {
    "seed": lambda: make(shuffle=True, seed=7 + rank),
    "seed, shards": lambda: make(SHARDS, shuffle=True, seed=7 + rank),
    "seed, exact": lambda: make(uneven="exact", shuffle=True, seed=7 + rank),
    "seed, steps": lambda: make(shuffle=True, seed=7 + rank, steps=50),
    "shuffle": lambda: make(shuffle=rank == 0),
    "a look": lambda: looked_at(make(shuffle=True)),
    "rows": lambda: make(ROWS[: 1000 - 100 * rank]),
    "files": lambda: make(sorted(SHARDS.iterdir())[rank::2]),
    "batch size": lambda: make(batch_size=10 + rank),
    "steps": lambda: make(steps=50 + rank),
    "restored on one": restored_on_rank_0,
    "own order": lambda: make(sl.wrap(Items(), order=range(rank, 1000, 2))),
    "own order, no length": lambda: make(sl.wrap(Items(), order=Again(lambda: range(rank, 1000, 2)))),
    "unseeded order": lambda: make(sl.wrap(Items(), order=np.random.default_rng(rank).permutation(1000))),
    "own subset": lambda: make(Subset(Items(), range(rank, 1000, 2))),
    #
    "own iterable": lambda: make(Again(lambda: ROWS[rank::2])),
    "own length": lambda: make(Again(lambda: ROWS[: 1000 - 50 * rank])),
    "own tensors": lambda: make(sl.wrap(TensorDataset(torch.arange(1000)[rank::2])).map(lambda row: {"id": row[0]})),
    "own list": lambda: make(ROWS[rank::2]),
    "own draws": lambda: make(sl.wrap(Items(), order=own_draws())),
    "own draws, no length": lambda: make(sl.wrap(Items(), order=Again(own_draws))),
    "weighted": lambda: make(sl.wrap(Items(), order=WeightedRandomSampler([1] * 1000, 400)), seed=rank),
    "balanced": lambda: make(sampler=sl.BalancedSampler(lambda row: row["id"] % 2, 10), shuffle=True, seed=rank),
    "other groups": lambda: make(sampler=sl.BalancedSampler(lambda row: row["id"] // 250, 10), pool=120_000),
    #
    "plain": lambda: make(shuffle=True),
    "seed, no shuffle": lambda: make(seed=rank),
    "seed, filter": lambda: kept(seed=rank),
    "seed, sharded": lambda: make(sl.wrap(ROWS[rank::2], sharded=True), shuffle=True, seed=rank),
    "a look, no shuffle": lambda: looked_at(kept()),
    "a look, set_epoch": lambda: looked_at(kept(shuffle=True), again=True),
    "preview": lambda: after_preview(make(ROWS[:50], batch_size=2, seed=3, shuffle=True), make(shuffle=True)),
    "preview alike": lambda: after_preview(kept(shuffle=True), kept(shuffle=True)),
    "augmented": lambda: make(Again(augmented)),
    "own groups": own_groups,
    "pool": lambda: make(SHARDS, shuffle=True, pool=20_000 + 9000 * rank),
    "lopsided": lambda: make(sl.wrap(ROWS).filter(lambda row: row["id"] >= 460), shuffle=True, pool=3000),
    "short share": lambda: make(sl.wrap(Again(lambda: ROWS[:650] if rank else ROWS[650:]), sharded=True)),
}


def progress_bar(loader):
    yield from loader


def random_case(seed):
    """A loader in which at most one thing depends on the rank, with the ids that the two should give."""
    pick = random.Random(seed).choice
    case = {
        "data": pick(["list", "dataset", "parquet", "jsonl", "jsonl.zst", "iterable", "order"]),
        "difference": pick([None, "seed", "epoch", "shuffle", "pool", "batch_size", "rows"]),
        "uneven": pick(["fill", "exact"]),
        "filter": pick([False, True]),
    }
    options = {
        "seed": 1,
        "epoch": 0,
        "shuffle": pick([True, True, False]),
        "pool": 30_000,
        "batch_size": 9,
        "rows": 300,
    }
    if rank and (name := case["difference"]):
        options[name] = not options[name] if name == "shuffle" else options[name] * 2 + 1
    rows, epoch = ROWS[: options.pop("rows")], options.pop("epoch")
    kinds = {
        "list": lambda: sl.wrap(rows),
        "dataset": lambda: sl.wrap(Subset(Items(), range(len(rows)))),
        "iterable": lambda: sl.wrap(Again(lambda: ROWS[:300])),
        "order": lambda: sl.wrap(Items(), order=RandomSampler(rows)),
    }
    data = kinds.get(case["data"], lambda: sl.read(write(folder / f"{seed}-{rank}", rows, case["data"])))()
    loader = make(data.filter(lambda row: row["id"] % 7) if case["filter"] else data, case["uneven"], **options)
    loader.set_epoch(epoch)
    return loader, {"case": case, "expected": [i for i in range(300) if i % 7 or not case["filter"]]}


def run_random(seed):
    loader, about = random_case(seed)
    HABITS[seed] = lambda: loader
    return {**run(seed, late=None), **about}


def run(name, late):
    ids, error, state = [], None, None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = HABITS[name]()
        time.sleep(0.1 * (rank == late))
        try:
            for step, batch in enumerate(progress_bar(loader) if rank == 0 else loader):
                ids += batch["id"].tolist()
                time.sleep(0.2 * (step == 0 and late == 1 - rank))
                if step == 20 and name in ("own groups", "preview", "preview alike", "a look, no shuffle"):
                    state = loader.state_dict()
        except sl.RankError as failure:
            error = str(failure)
    dist.all_gather_object(states := [None, None], state)
    if name == "own groups":
        (restored := own_groups()).load_state_dict(states[0])
        assert [i for batch in restored for i in batch["id"].tolist()] == ids[210:]
    messages = [str(each.message) for each in caught if each.category is UserWarning]
    return {"ids": ids, "error": error, "warnings": messages, "steps": loader.stats().batches}


def keys_by_epoch():
    loader, counts = kept(shuffle=True, pool=20_000), []
    for _ in range(12):
        for _ in loader:
            dist.all_reduce(torch.ones(1))
        dist.barrier()
        counts.append(dist.distributed_c10d._get_default_store().num_keys())
    return counts


def calls_after_drop():
    calls = Counter()
    data = sl.wrap(range(40_000)).map(lambda i: calls.update("x") or {"id": i})
    loader = make(data.filter(lambda row: row["id"] >= 19_900), uneven="drop", prefetch=2)
    return len(list(iter(loader))), calls["x"]


result = {name: run(name, late=number % 2) for number, name in enumerate(HABITS)}
result |= {"random": [run_random(seed) for seed in range(120)]}
result |= {"keys": keys_by_epoch(), "drop": calls_after_drop()}
(folder / f"rank-{rank}.json").write_text(json.dumps(result))
dist.barrier()
dist.destroy_process_group()
