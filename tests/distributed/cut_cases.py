"""Evaluations in which the ranks would have unequal steps. In the "short" ones, a rank has fewer rows than steps."""

import torch.distributed as dist

import streamload as sl
from tests.cases import ROWS, Items, Restarting, Stateful
from tests.support import THOROUGH, samples, write


def thins_out(row):
    return row["id"] < 70 or row["id"] % 4 == 0


def outside_gaps(row):
    return not (row["id"] < 25 or 80 <= row["id"] < 125 or row["id"] >= 205)


def build(folder):
    """From a case's name to a function that gives its data and its loader's options."""
    parquet, jsonl = write(folder / "parquet", ROWS, group=4), write(folder / "jsonl", ROWS, "jsonl")
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    own = ROWS[:200] if world == 1 else ROWS[130:200][rank - 1 :: world - 1] if rank else ROWS[:130]
    many = samples(750, 2)
    small = write(folder / "small", many, group=10)
    far = many if world == 1 else many[440:][rank - 1 :: world - 1] if rank else many[:440]
    budget, pack = sl.BucketSampler("tokens", max_tokens=150), {"length": 48, "batch_size": 2}

    def by(sampler, data=lambda: sl.read(parquet).filter(thins_out), pool=3000):
        return lambda: (data(), {"sampler": sampler, "pool": pool})

    def of(data, **options):
        return by(sl.BatchSampler(10), data, **options)

    slow = {
        "late gaps in an iterable": of(lambda: sl.wrap(Restarting()).filter(outside_gaps, late=True)),
        "late gaps in packed rows": by(
            sl.PackSampler("tokens", split=True, **pack),
            lambda: sl.read(parquet).filter(lambda row: not 10 <= row["id"] % 77 < 35, late=True),
        ),
    }
    return {
        "list": of(lambda: ROWS[:61]),
        "dataset": of(lambda: sl.wrap(Items()).take(61)),
        "parquet": of(lambda: sl.read(parquet).take(181)),
        "jsonl": of(lambda: sl.read(jsonl), pool=None),
        "one batch": of(lambda: sl.read(parquet).filter(lambda row: row["id"] < 35 or row["id"] % 10 == 0)),
        "many small pools": by(
            sl.BatchSampler(4), lambda: sl.read(small).filter(lambda row: row["id"] < 250 or row["id"] % 5 < 2)
        ),
        "far longer sharded generator": by(sl.BatchSampler(4), lambda: sl.wrap(iter(far), sharded=True)),
        "lopsided": by(sl.BatchSampler(7)),
        "iterable": of(Restarting),
        "generator": of(lambda: iter(ROWS[:61])),
        "filtered iterable": of(
            lambda: sl.wrap(Stateful()).filter(lambda row: row["id"] % 60 < 13 or row["id"] % 2 == 0)
        ),
        "sharded list": of(lambda: sl.wrap(own, sharded=True)),
        "sharded generator": of(lambda: sl.wrap(iter(own), sharded=True)),
        "token budget": by(budget),
        "group": by(sl.GroupSampler("group", 8)),
        "pack": by(sl.PackSampler("tokens", **pack)),
        "pack split": by(sl.PackSampler("tokens", split=True, **pack)),
        "late filter": of(lambda: sl.read(parquet).filter(thins_out).filter(lambda row: row["id"] % 3, late=True)),
        "late gaps": of(lambda: sl.read(parquet).filter(outside_gaps, late=True)),
        **(slow if THOROUGH else {}),
        "late and few": of(lambda: sl.wrap(ROWS).filter(lambda row: row["id"] % 40 < 3, late=True)),
        "short share": of(lambda: sl.read(parquet).filter(lambda row: row["id"] < 70 or row["id"] % 40 == 0)),
        "short iterable": of(
            lambda: sl.wrap(Restarting()).filter(lambda row: row["id"] % 60 < 10 or row["id"] in (15, 25))
        ),
    }
