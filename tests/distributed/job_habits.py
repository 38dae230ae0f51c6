"""Runs people's habits on two ranks, and writes down what each rank got: its ids, its warnings and its error."""

import asyncio
import json
import random
import signal
import sys
import threading
import time
import warnings
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from itertools import islice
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
    def __init__(self, load=ROWS.__getitem__):
        self.load = load

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return self.load(index)


class Again:
    """An iterable without a length."""

    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def make(data=ROWS, uneven="fill", patience=20, **options):
    size = {} if "sampler" in options else {"batch_size": 10}
    return sl.Loader(data, ranks=sl.Ranks(uneven=uneven, timeout=patience), **{**size, **options})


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


def noise():
    return np.random.default_rng().random(3)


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
    "rows, filter, drop": lambda: make(sl.wrap(ROWS[: 300 + rank]).filter(bool), "drop"),
    "seed, filter, drop": lambda: kept(uneven="drop", shuffle=True, seed=rank),
    "seed, endless": lambda: make(shuffle=True, seed=rank, steps=10**9),
    "own generator": lambda: make(row for row in ROWS[rank::2]),
    "own dataset": lambda: make(Items(lambda i: {"id": i, "x": torch.full((3,), i + rank / 2)})),
    "own dataset, processes": lambda: make(sl.wrap(Items(lambda i: {"id": 2 * i + rank}), processes=1)),
    "own dataset, augmented": lambda: make(Items(lambda i: {"id": 2 * i + rank, "y": i % 2, "x": noise()})),
    "own list, numbered alike": lambda: make([{"id": i, "text": f"{rank} {i}"} for i in range(100)]),
    "own iterable, numbered alike": lambda: make(Again(lambda: ({"id": i, "x": i + rank / 2} for i in range(100)))),
    "own iterable": lambda: make(Again(lambda: ROWS[rank::2])),
    "own length": lambda: make(Again(lambda: ROWS[: 1000 - 50 * rank])),
    "own tensors": lambda: make(sl.wrap(TensorDataset(torch.arange(1000)[rank::2])).map(lambda row: {"id": row[0]})),
    "own list": lambda: make(ROWS[rank::2]),
    #
    "augmented, no ids": lambda: make(sl.wrap(Again(lambda: (noise() for _ in ROWS))).map(lambda _: {"id": 0})),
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
    "augmented dataset": lambda: make(Items(lambda i: {"id": i, "x": noise(), "flip": random.random() < 0.5})),
    "seeded by rank": lambda: make(Items(lambda i: {"id": i, "name": f"{i}.wav", "x": i + rank / 2})),
    "preview, other seed": lambda: after_preview(make(seed=3, shuffle=True), make(shuffle=True)),
    "preview, other iterable": lambda: after_preview(make(Again(lambda: ROWS[500:])), make(Again(lambda: ROWS))),
    "preview, other batches": lambda: after_preview(kept(batch_size=2), kept()),
    "own groups": own_groups,
    "pool": lambda: make(SHARDS, shuffle=True, pool=20_000 + 9000 * rank),
    "lopsided": lambda: make(sl.wrap(ROWS).filter(lambda row: row["id"] >= 460), shuffle=True, pool=3000),
    "short share": lambda: make(sl.wrap(Again(lambda: ROWS[:650] if rank else ROWS[650:]), sharded=True)),
}


def on_another_line(loader):
    batches = iter(loader)
    while batch := next(batches, None):
        yield batch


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
            for step, batch in enumerate(on_another_line(loader) if rank == 0 else loader):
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


def alone():
    """What rank 0 gets from passes that rank 1 does not run."""
    found, looked = {}, make(ROWS[:999], patience=0.2)
    list(islice(looked, 2))
    dist.barrier()

    async def count_async(loader, name):
        async for _ in loader:
            found[name] = found.get(name, 0) + 1
            if name == "cancelled" and found[name] == 50:
                asyncio.get_running_loop().call_later(0.1, asyncio.current_task().cancel)

    def interrupt():
        for found["interrupted"], _ in enumerate(make(shuffle=True, seed=95), 1):
            if found["interrupted"] == 50:
                threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()

    passes = {
        "plain": lambda: list(make(shuffle=True, seed=90, patience=0.2)),
        "exact": lambda: list(make(shuffle=True, seed=91, patience=0.2, uneven="exact")),
        "steps": lambda: list(make(shuffle=True, seed=92, patience=0.2, steps=5)),
        "after a look by all": lambda: list(looked),
        "async": lambda: asyncio.run(count_async(make(shuffle=True, seed=93, patience=0.2), "async")),
        "cancelled": lambda: asyncio.run(count_async(make(shuffle=True, seed=94), "cancelled")),
        "interrupted": interrupt,
    }
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name, whole_pass in passes.items() if rank == 0 else ():
        try:
            with suppress(KeyboardInterrupt, asyncio.CancelledError):
                whole_pass()
        except sl.RankError as error:
            found[name] = str(error)
    dist.barrier()
    return found


def training():
    """The ids of each pass. Both loaders read the same, and validation runs within training."""
    passes, validation = [], kept()
    list(islice(validation, 2))
    for _ in range(3):
        ids = []
        for step, batch in enumerate(kept()):
            ids += batch["id"].tolist()
            dist.all_reduce(torch.ones(1))
            if step == 5:
                passes.append([i for each in validation for i in each["id"].tolist()])
        passes.append(ids)
    return passes


def joined():
    """Rank 1 takes a few batches, and only when rank 0 has ended the rest, or none."""
    counts = []
    for rest in (None, 0):
        batches, count = iter(make(uneven="exact", shuffle=True, seed=80 + len(counts))), 0
        count += len(list(islice(batches, 3)))
        if rank and rest == 0:
            batches.close()
        dist.barrier()
        count += 0 if rank else len(list(batches))
        dist.barrier()
        counts.append(count + (len(list(islice(batches, rest))) if rank else 0))
    return counts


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
result |= {"training": training(), "joined": joined(), "alone": alone()}
result |= {"keys": keys_by_epoch(), "drop": calls_after_drop()}
(folder / f"rank-{rank}.json").write_text(json.dumps(result))
dist.barrier()
dist.destroy_process_group()
