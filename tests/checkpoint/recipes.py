"""Recipes as plain values. Every token in their data is a number of its own, so a count of tokens tells what came."""

import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

import streamload as sl
from tests.support import write

FOLDER = tempfile.TemporaryDirectory()
SHARDS, ROWS, EOS = 40, 24, 1
STORED = ["parquet", "arrow", "arrows", "jsonl", "jsonl.zst", "npy"]
SEQUENCES = ["list", "dataset"]
KINDS = [*STORED, "written", *SEQUENCES, "iterable", "stateful", "generator"]
WINDOWS = {
    "along": lambda data: data.windows(3, stride=2, along="tokens", partial=True),
    "rows": lambda data: data.windows(3, stride=2).map(_name_window),
    "episodes": lambda data: data.windows(2, stride=3, dilation=2, by="episode", partial=True).map(_name_window),
    "filtered rows": lambda data: data.filter(lambda row: row["id"] % 4).windows(4, stride=3).map(_name_window),
    "regrouped": lambda data: data.map(_every_other_token, batched=True),
    "offsets": lambda data: data.windows({"id": [0, -2, 3]}, by="episode").map(_name_window),
}
PACKERS = {
    "pack": lambda size, eos: sl.PackSampler("tokens", length=8 + size, batch_size=2, eos=eos),
    "split": lambda size, eos: sl.PackSampler("tokens", length=3 + size, batch_size=3, split=True, eos=eos),
    "one shape": lambda size, eos: sl.PackSampler(
        "tokens", length=8 + 2 * size, batch_size=2, align=2, max_segments=5, eos=eos
    ),
}
SAMPLERS = {
    "batch": lambda size, _: sl.BatchSampler(size),
    "bucket": lambda size, _: sl.BucketSampler("tokens", batch_size=size),
    "budget": lambda size, _: sl.BucketSampler("tokens", max_tokens=9 * size),
    "group": lambda size, _: sl.GroupSampler(lambda row: int(row["tokens"][0]) // 10 % 3, size),
    **PACKERS,
}


def rows_of(kind, shards):
    ids = [(KINDS.index(kind) * SHARDS + shard) * ROWS + 1 + row for shard in shards for row in range(ROWS)]
    return [{"id": i, "episode": i // 11, "tokens": [*range(10 * i, 10 * i + 1 + i * i % 7), EOS]} for i in ids]


@cache
def _paths(kind):
    folder = Path(FOLDER.name, kind)
    if kind != "npy":
        return sorted(write(folder, rows_of(kind, range(SHARDS)), kind, SHARDS, group=5).iterdir())
    folder.mkdir()
    for shard in range(SHARDS):
        np.save(folder / f"{shard:02}.npy", np.concatenate([row["tokens"] for row in rows_of(kind, [shard])]))
    return sorted(folder.iterdir())


@cache
def _written(shards):
    with sl.Writer(folder := Path(FOLDER.name, f"written-{len(shards)}"), shard_size=1500) as writer:
        for row in rows_of("written", shards):
            writer.write(row)
    return folder


def _name_window(window):
    ids = [int(each) for each in window["id"]]
    return {"tokens": [(ids[0] * 1000 + sum(ids) % 1000) * 1000 + place for place in range(len(ids))]}


def _every_other_token(rows):
    return {"tokens": [[int(token)] for tokens in rows["tokens"] for token in tokens[:-1:2]]}


class Indexed:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Restarting:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Stateful:
    def __init__(self, rows):
        self.rows, self.start, self.given = rows, 0, 0

    def __iter__(self):
        self.given, self.start = self.start, 0
        while self.given < len(self.rows):
            self.given += 1
            yield self.rows[self.given - 1]

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = state["given"]


WRAPPED = {"list": list, "dataset": Indexed, "iterable": Restarting, "stateful": Stateful, "generator": iter}


@dataclass(frozen=True)
class Source:
    kind: str
    shards: tuple
    windows: str | None = None
    take: int | None = None
    rejects: int = 0
    """If not 0, a filter rejects about one sample in so many."""
    mapped: bool = False
    weight: int = 1

    @property
    def is_one_sequence(self):
        return self.kind == "npy" and not self.windows

    def data(self):
        if self.kind in WRAPPED:
            data = sl.wrap(WRAPPED[self.kind](rows_of(self.kind, self.shards)))
        else:
            data = sl.read(
                _written(self.shards) if self.kind == "written" else [_paths(self.kind)[each] for each in self.shards]
            )
        data = data.take(self.take) if self.take else data
        data = WINDOWS[self.windows](data) if self.windows else data
        if self.rejects:
            data = data.filter(lambda row: int(row["tokens"][0]) // 10 % 1009 % self.rejects)
        data = data.map(dict) if self.mapped else data
        return data.select("tokens")

    @cache  # noqa: B019
    def tokens(self):
        """What plain iteration gives."""
        return counted(np.concatenate([[EOS], *(row["tokens"] for row in self.data())]))


@dataclass(frozen=True)
class Recipe:
    sources: tuple
    sampler: str
    shuffle: bool
    stop: str | None = None
    """None if the one source is in no mix."""
    by: str | None = None
    eos: int | None = None
    steps: int | None = None
    size: int = 4
    pool: int = 3000
    seed: int = 0

    def loader(self, rank, world):
        data = self.sources[0].data()
        if self.stop:
            sources, weights = (
                {each.kind: of(each) for each in self.sources} for of in (Source.data, lambda each: each.weight)
            )
            data = sl.mix(sources, weights=weights, stop=self.stop, by=self.by)
        sampler, ranks = SAMPLERS[self.sampler](self.size, self.eos), sl.Ranks(rank, world, uneven="exact")
        options = {name: getattr(self, name) for name in ("shuffle", "seed", "pool", "steps")}
        return sl.Loader(data, sampler=sampler, ranks=ranks, timeout=20, **options)

    def tokens(self):
        return sum((each.tokens() for each in self.sources), Counter())


def counted(tokens):
    return Counter(token for token in np.ravel(tokens).tolist() if token > EOS)
