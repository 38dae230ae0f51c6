"""One loader for each kind of source, transform and sampler. The shared checks of the promises run on all of them."""

import asyncio

import numpy as np
import torch

import streamload as sl
from tests.support import FORMATS, samples, write

ROWS = samples(230)
EOS = 9999


class Items(torch.utils.data.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return {**ROWS[index], "tokens": torch.tensor(ROWS[index]["tokens"])}


class Restarting:
    def __iter__(self):
        return iter(ROWS)


class Stateful:
    def __init__(self):
        self.start = self.given = 0

    def __iter__(self):
        self.given, self.start = self.start, 0
        while self.given < len(ROWS):
            self.given += 1
            yield ROWS[self.given - 1]

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = state["given"]


class Pairs(sl.Sampler):
    """The shortest with the longest."""

    async def plans(self, pool):
        lengths = await pool.lengths("tokens")
        order = np.argsort(lengths[: len(pool) // 2 * 2], kind="stable")
        for index in pool.rng.permutation(len(order) // 2):
            yield sl.Plan([order[index], order[-1 - index]])
        if pool.last and len(pool) % 2:
            yield sl.Plan([len(pool) - 1])


async def slowly(sample):
    await asyncio.sleep(0.0001 * (sample["id"] % 3))
    return sample


def noisy(sample, rng):
    return {**sample, "noise": int(rng.integers(1 << 30))}


def doubled(columns):
    return {"id": np.concatenate([columns["id"], columns["id"] + 1000]), "tokens": columns["tokens"] * 2}


def fragile(sample):
    return {**sample, "ratio": 1 / (sample["id"] % 7)}


def segments(sample):
    """None to three, in one dict."""
    tokens, first = sample["tokens"], 10 * sample["id"] + 1
    for number in range(min(3, len(tokens) // 4)):
        sample.update(id=first + number, tokens=tokens[4 * number :])
        yield sample


def halves(sample):
    yield from ({**sample, "id": 2 * sample["id"] + number} for number in range(2))


def shifted(by):
    return [{**row, "id": row["id"] + by, "tokens": [row["id"] + by + 1] * len(row["tokens"])} for row in ROWS[:90]]


def build(folder):
    """From a case's name to a function that gives its data and its loader's options."""
    paths = {format: write(folder / format, ROWS, format) for format in FORMATS}
    many = write(folder / "many", ROWS, shards=40, group=3)
    streams = write(folder / "streams", ROWS, "jsonl.zst", shards=37)
    large = write(folder / "large", ROWS, shards=2, group=1000)
    other = write(folder / "other", shifted(2000), "jsonl.zst")

    damaged = write(folder / "damaged", ROWS, "jsonl", shards=4)
    (damaged / "part-001.jsonl").write_text("{oops\n" + (damaged / "part-001.jsonl").read_text())
    (damaged / "part-009.parquet").write_bytes(next(paths["parquet"].iterdir()).read_bytes()[:-20])

    def zipped(*members):
        """Each member has the ids, and one or two of the other fields."""
        fields = [("id", "tokens"), ("id", "group", "episode")]
        parts = [[{name: row[name] for name in names} for row in ROWS] for names in fields]
        own = [
            write(folder / f"zip {format} {group}", rows, format, group=group)
            for rows, (format, group) in zip(parts, members, strict=True)
        ]
        return lambda: sl.zip(*map(sl.read, own))

    flat = folder / "flat.npy"
    np.save(flat, np.concatenate([[*row["tokens"], EOS] for row in ROWS]).astype(np.uint16))

    def stored(format="parquet"):
        data = sl.read(paths[format])
        if format.startswith("tar"):
            return data.map(lambda row: {name.removesuffix(".npy"): value for name, value in row.items()})
        return data

    def mixed(**options):
        return sl.mix([stored(), sl.read(other), shifted(4000)], weights=[3, 2, 1], **options)

    def windows(data, **options):
        return data, {"sampler": sl.SequenceSampler(4, batch_size=5, **options), "collate": {"tokens": None}}

    def by(sampler, data=stored):
        return lambda: (data(), {"sampler": sampler})

    def of(data):
        return lambda: (data(), {"batch_size": 7})

    bucket, pack = sl.BucketSampler("tokens", batch_size=6), {"length": 32, "batch_size": 3}
    return {
        **{format: by(bucket, lambda format=format: stored(format)) for format in FORMATS},
        "many shards": by(bucket, lambda: sl.read(many)),
        "many streams": by(bucket, lambda: sl.read(streams)),
        "large row groups": by(bucket, lambda: sl.read(large)),
        "skipped damage": by(bucket, lambda: sl.read(damaged, on_error="skip")),
        "zip": by(bucket, zipped(("parquet", 8), ("arrow", 12))),
        "zip of streams": by(bucket, zipped(("jsonl.gz", 0), ("parquet", 20))),
        "batch": of(stored),
        "group": by(sl.GroupSampler("group", 6)),
        "group ids": by(sl.GroupSampler(np.arange(len(ROWS)) % 4, 6), Items),
        "token budget": by(sl.BucketSampler("tokens", max_tokens=70)),
        "boundaries": by(sl.BucketSampler(lambda row: len(row["tokens"]), batch_size=5, boundaries=[4, 12])),
        "own sampler": by(Pairs()),
        "pack": by(sl.PackSampler("tokens", **pack)),
        "pack split": by(sl.PackSampler("tokens", length=8, batch_size=9, split=True)),
        "pack documents": by(sl.PackSampler("tokens", eos=EOS, align=4, max_segments=8, **pack), lambda: sl.read(flat)),
        "pack split documents": by(
            sl.PackSampler("tokens", length=8, batch_size=9, split=True, eos=8, align=2, max_segments=14, keep="id")
        ),
        "pack groups": by(
            sl.PackSampler("tokens", groups=True, segment_ids=True, **pack),
            lambda: stored().map(lambda row: {"tokens": [row["tokens"], row["tokens"][:3]]}),
        ),
        "pack late": by(
            sl.PackSampler("tokens", keep="noise", **pack), lambda: stored().map(noisy, random=True, late=True)
        ),
        "list": of(lambda: ROWS),
        "dataset": of(Items),
        "order": of(lambda: sl.wrap(Items(), order=range(len(ROWS) - 1, -1, -1))),
        "batch order": lambda: (sl.wrap(Items(), order=torch.utils.data.BatchSampler(range(len(ROWS)), 9, False)), {}),
        "iterable": of(Restarting),
        "bucketed iterable": by(bucket, Restarting),
        "stateful iterable": by(bucket, Stateful),
        "filter": of(lambda: stored().filter(lambda row: row["id"] % 3 and row["id"] < 150)),
        "random map": of(lambda: stored("jsonl.zst").map(noisy, random=True)),
        "late map": by(bucket, lambda: stored().map(noisy, random=True, late=True)),
        "async map": of(lambda: stored().map(slowly)),
        "batched map": of(lambda: stored().map(doubled, batched=True)),
        "generator": by(bucket, lambda: stored().map(segments).map(noisy, random=True)),
        "late generator": of(lambda: sl.wrap(Items()).filter(bool).map(halves, late=True).map(noisy, random=True)),
        "generators of a stream": of(lambda: sl.wrap(Restarting()).map(halves).map(segments).map(halves)),
        "windows of a generator": lambda: windows(stored("jsonl.zst").map(segments), stride=3, by="episode"),
        "generator of windows along": of(
            lambda: stored().map(halves).windows(6, stride=9, along="tokens").map(halves).map(noisy, random=True)
        ),
        "take of a generator": of(lambda: stored().split(0.3)[0].map(segments).take(100)),
        "skipping map": of(lambda: stored().map(fragile, on_error="skip")),
        "windows along": lambda: (stored(), {"sampler": sl.SequenceSampler(6, batch_size=9, stride=5, along="tokens")}),
        "row windows": lambda: windows(stored(), stride=3),
        "episode windows": lambda: windows(stored(), stride=2, dilation=2, by="episode", partial=True),
        "stream windows": lambda: windows(stored("jsonl.zst"), stride=3, by="episode", partial=True),
        "dataset windows": lambda: windows(Items(), stride=2, by="episode"),
        "iterable windows": lambda: windows(Restarting(), stride=3, by="episode", partial=True),
        "offset windows": of(lambda: stored().windows({"id": [-2, 0, 2], "group": range(4)}, by="episode")),
        "split": by(bucket, lambda: stored("jsonl").split(0.2)[0].select("id", "tokens")),
        "split by": of(lambda: stored().split(0.4, by="id")[1].rename({"group": "kind"})),
        "split dataset": of(lambda: sl.wrap(Items()).split(0.2)[0].take(150)),
        "take": by(bucket, lambda: sl.read(large).take(170)),
        "take of streams": of(lambda: stored("jsonl.zst").filter(lambda row: row["id"] % 4).take(130)),
        "take of a batched map": of(lambda: stored().map(doubled, batched=True).take(200)),
        "drop last": by(sl.BatchSampler(7, last_batch="drop")),
        "fill last": by(sl.GroupSampler("group", 6, last_batch="fill")),
        "balanced": by(sl.BalancedSampler("group", 8)),
        "balanced samples": by(sl.BalancedSampler("group", 8, samples=100)),
        "balanced ids": by(
            sl.BalancedSampler(np.arange(len(ROWS)) // 200, 8), lambda: sl.wrap(Items()).map(noisy, random=True)
        ),
        "balanced, augmented": by(sl.BalancedSampler("group", 8), lambda: stored().map(noisy, random=True)),
        "per group": by(sl.BalancedSampler("episode", 8, per_group=2)),
        "per group ids": by(sl.BalancedSampler(np.arange(len(ROWS)) // 20, 8, per_group=2), Items),
        "per group iterable": by(sl.BalancedSampler("group", 6, per_group=2), Restarting),
        "mix": of(mixed),
        "mix all by tokens": by(bucket, lambda: mixed(stop="all", by="tokens")),
        "scheduled mix": by(
            sl.PackSampler("tokens", split=True, **pack),
            lambda: mixed(stop="all", by="tokens", schedule={2: [1, 0, 4], 3: [1, 1, 1], 9: "size"}, repeats={2: 1.5}),
        ),
        "steps": lambda: (mixed(stop="never"), {"sampler": sl.PackSampler("tokens", split=True, **pack), "steps": 30}),
    }


# These drop or repeat samples by design, or end where the ranks' shares make them.
INEXACT = [
    "drop last",
    "fill last",
    "balanced",
    "balanced samples",
    "balanced ids",
    "balanced, augmented",
    "per group",
    "per group ids",
    "per group iterable",
    "mix",
    "mix all by tokens",
    "scheduled mix",
    "steps",
]
