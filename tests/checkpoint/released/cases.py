"""The loaders whose states were saved by a release, and a summary of the batches that they give.

A case stands for a user's training script, which does not change when streamload does. So never edit or remove a case
that has a reference, nor the rows and functions that it uses. Add another, and see `save.py`. Where CHANGELOG.md asks
a step of such a script, the case takes it in `upgrade`.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import islice

import ml_dtypes
import numpy as np
import torch

import streamload as sl

WRITER_FORMATS = ["arrow", "parquet", "jsonl", "tar"]
MOST_LISTED_IDS = 1000


def row(number):
    """No id or token is 0, which is padding, and no two tokens are equal, so that each tells where it came from."""
    length = 1 + (number * number * 7 + number * 3) % 19
    tokens = list(range(20 * number, 20 * number + length))
    return {"id": number, "group": number * number % 5, "episode": number // 23, "tokens": tokens}


def rows(first=1, count=400):
    return [row(number) for number in range(first, first + count)]


def written(number):
    """What `Writer` was given."""
    size = number % 6
    return {
        "id": number,
        "long": 2**62 + number,
        "score": [0.1, float("nan"), float("-inf")][number % 3],
        "flag": number % 2 == 0,
        "text": "é\u2028\r\n" * size,
        "blob": bytes([255, 0, 10] * size),
        "tokens": np.arange(number, number + size, dtype=np.uint16),
        "mel": np.full((size, 3), number / 8, np.float32),
        "image": np.full((2, size + 1, 3), number % 256, np.uint8),
        "half": np.arange(size + 1).astype(ml_dtypes.bfloat16),
        "spectrum": np.full((size, 2), 1 + 2j, np.complex64),
        "mask": np.arange(size) > 1,
        "small": np.float16(size),
        "plain": [[number, 1]] * size,
        "words": ["a"] * size,
        "meta": {"name": "x", "sizes": [number]},
        "mixed": [1, "a", {"b": None}, 10**30][number % 4],
        "arrays": {"x": np.ones(size, np.int8)},
    }


WRITTEN = [written(number) for number in range(1, 91)]


class Items(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        sample = row(index + 1)
        return {**sample, "tokens": torch.tensor(sample["tokens"])}


class Restarting:
    def __iter__(self):
        return iter(rows())


class Stateful:
    def __init__(self):
        self.start = self.given = 0

    def __iter__(self):
        self.given, self.start = self.start, 0
        while self.given < 400:
            self.given += 1
            yield row(self.given)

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


def noisy(sample, rng):
    return {**sample, "noise": int(rng.integers(1 << 30))}


async def awaited(sample):
    return sample


def fragile(sample):
    return {**sample, "ratio": 1 / (sample["id"] % 7)}


def tokenized(sample):
    return {"id": sample["id"], "tokens": [len(sample["text"]) % 100] * 3}


def json_lines(file):
    return map(json.loads, file.read().splitlines())


def doubled_as_lists(columns):
    ids, tokens = [int(each) for each in columns["id"]], [[int(token) for token in each] for each in columns["tokens"]]
    return {"id": ids + [each + 1000 for each in ids], "tokens": tokens * 2}


def doubled_as_arrays(columns):
    ids, tokens = np.asarray(columns["id"]), [np.asarray(each, np.int32) for each in columns["tokens"]]
    return {"id": np.concatenate([ids, ids + 1000]), "tokens": tokens * 2, "features": np.ones((2 * len(ids), 4), "f4")}


def by_id(batch):
    return [sample["id"] for sample in batch] if isinstance(batch, list) else batch["id"].tolist()


def by_field(name, convert=int):
    return lambda batch: [convert(value) for value in batch[name]]


def by_first_token(batch):
    return batch["tokens"][:, 0].tolist()


def by_every_token(batch):
    """Packing cuts and joins samples, so the tokens are what must come once."""
    return [token for token in batch["tokens"].flatten().tolist() if token]


def by_ids_of_window(batch):
    return [[each for each in window if each] for window in batch["id"].tolist()]


@dataclass(frozen=True)
class Case:
    data: Callable
    """A function of the folder that holds the data files."""
    options: dict
    ids: Callable = by_id
    worlds: tuple = (1, 1)
    """The world size of each run. Each goes on from the states of the one before, and the test makes the last."""
    uneven: str = "exact"
    once: bool = True
    """False where samples are drawn, repeated or dropped by design, so that the epoch's samples follow its order."""
    passes: int = 1
    """How many passes the last run makes."""
    stop: float = 0.46
    """The share of its batches after which a run is stopped. Choose it to fall inside a pool after the first."""
    epoch: int = 0
    first: "Case | None" = None
    """The recipe of the first run, where it differs. The second run then restores with `strict=False`."""
    strict: bool = True
    grouped: bool = False
    """The first run's ranks are in a process group, and only the state of rank 0 is kept."""
    sharded: bool = False
    """`data` also takes the rank."""
    skip: int = 0
    """How many batches `skip` was asked to pass over just before the state was taken."""
    upgrade: dict = field(default_factory=dict)
    """The fields that have other values with today's code."""

    def upgraded(self):
        return replace(self, **self.upgrade)

    def loader(self, folder, rank, world, states=None):
        ranks = sl.Ranks(0, 1) if world == 1 == max(self.worlds) else sl.Ranks(rank, world, uneven=self.uneven)
        data = self.data(folder, rank) if self.sharded else self.data(folder)
        loader = sl.Loader(data, ranks=ranks, **{"shuffle": True, "seed": 7, **self.options})
        if states and self.strict:
            loader.load_state_dict(states[0] if self.grouped else states[rank] if len(states) == world else states)
        elif states:
            loader.load_state_dict(states, strict=False)
        elif self.epoch:
            loader.set_epoch(self.epoch)
        return loader

    def take(self, loader, count=None, passes=1):
        """Each batch's ids, and a digest of its values."""
        return [(self.ids(batch), digest(batch)) for _ in range(passes) for batch in islice(loader, count)]

    def rest(self, folder, states):
        """What each rank of the last run gives."""
        given = []
        for rank in range(self.worlds[-1]):
            with self.loader(folder, rank, self.worlds[-1], states) as loader:
                given.append(self.take(loader, passes=self.passes))
        return given


def exact(value):
    """Plain JSON in which types, dtypes and shapes count too, and NaN equals itself."""
    if isinstance(value, torch.Tensor):
        content = value.contiguous().reshape(-1).view(torch.uint8).numpy()
        return [str(value.dtype), list(value.shape), hashlib.sha256(content).hexdigest()]
    if isinstance(value, np.ndarray | np.generic):
        return [value.dtype.name, list(value.shape), hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, dict):
        return {name: exact(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [exact(member) for member in value]
    if isinstance(value, str | bytes):
        content = value.encode() if isinstance(value, str) else value
        return [type(value).__name__, hashlib.sha256(content).hexdigest()]
    return repr(value)


def digest(value):
    return hashlib.sha256(json.dumps(exact(value), sort_keys=True).encode()).hexdigest()[:16]


def summary(given):
    """Of every rank's batches. "samples" does not depend on which rank or batch a sample is in, and the others do."""
    order = [[ids for ids, _ in own] for own in given]
    samples = sorted(each for own in order for ids in own for each in ids)
    listed = len(samples) <= MOST_LISTED_IDS
    return {
        "samples": samples if listed else {"count": len(samples), "digest": digest(samples)},
        "order": order if listed else [{"batches": len(own), "digest": digest(own)} for own in order],
        "values": [digest([values for _, values in own]) for own in given],
    }


def stored(name, **options):
    return lambda folder: sl.read(folder / name, **options)


def then(data, transform):
    return lambda folder: transform(data(folder))


def mixed(**options):
    def data(folder):
        sources = [sl.read(folder / "parquet"), sl.read(folder / "other"), rows(2001, 150)]
        return sl.mix(sources, weights=[3, 2, 1], **options)

    return data


def case(data, sampler=None, pool=12_000, ids=by_id, options=None, **rest):
    """The small pool makes a few hundred rows into several pools. None leaves the pool at its default."""
    own = {"sampler": sampler or sl.BatchSampler(7), **({"pool": pool} if pool else {}), **(options or {})}
    return Case(stored(data) if isinstance(data, str) else data, own, ids, **rest)


def along(data, size=33, stride=32, **options):
    sampler = sl.SequenceSampler(size, batch_size=5, stride=stride, along="tokens")
    return case(data, sampler, ids=by_first_token, **options)


def over_rows(data, **options):
    sampler = sl.SequenceSampler(4, batch_size=5, **options)
    return case(data, sampler, 30_000, by_ids_of_window, {"collate": {"tokens": None}})


def packed(data, split, **options):
    return case(data, sl.PackSampler("tokens", length=32, batch_size=3, split=split), ids=by_every_token, **options)


def named(weights, **options):
    def data(folder):
        sources = {"a": sl.read(folder / "parquet"), "b": sl.read(folder / "other"), "c": rows(2001, 150)}
        return sl.mix({name: sources[name] for name in weights}, weights=weights, **options)

    return data


def some_shards(*numbers):
    return lambda folder: sl.read([folder / "many-parquet" / f"{number:02}.parquet" for number in numbers])


def changed(first, second, worlds=(1, 1, 1), **options):
    """A run with one recipe, then `strict=False` with another, whose state is the one that is kept."""
    return replace(second, first=first, worlds=worlds, **{"stop": 0.3, **options})


def pictures(data, pool=6000, **options):
    """Each picture's one pixel holds its id."""

    def ids(batch):
        return [256 * high + low for high, low, _ in batch["path"].flatten(1).tolist()]

    return case(then(data, lambda files: files.decode({"path": sl.Image()})), pool=pool, ids=ids, **options)


def random_order():
    return sl.wrap(Items(), order=torch.utils.data.RandomSampler(range(400)))


def weighted_order():
    return sl.wrap(Items(), order=torch.utils.data.WeightedRandomSampler(np.arange(1, 401), 300))


BUCKET = sl.BucketSampler("tokens", batch_size=6)
BUDGET = sl.BucketSampler("tokens", max_tokens=70)
PARQUET = stored("parquet")

CASES = {
    # Formats and layouts.
    "parquet": case("parquet"),
    "parquet, one large row group": case("parquet-large"),
    "parquet, long float rows as float16": case("parquet-floats", pool="5MB", options={"dtype": torch.float16}),
    "parquet, long float16 rows": case("parquet-halves", pool="3MB"),
    "parquet, dictionary of tokens": case("parquet-dictionary", BUCKET, "5MB"),
    "parquet, text": case("parquet-text", pool=30_000),
    "parquet, chosen columns": case(stored("parquet-text", columns=["id", "tokens"])),
    "parquet, uint8 lists": case("parquet-uint8", pool="1.2MB"),
    "arrow": case("arrow"),
    "arrow, zstd with text": case("arrow-zstd", pool=30_000),
    "arrow, one large batch": case("arrow-large"),
    "arrow, a batch read in slices": case("arrow-sliced", pool="2MB"),
    "arrow stream": case("arrow-stream"),
    **{f"{name}, integers": case(name, pool=20_000) for name in ("jsonl", "jsonl.zst", "jsonl.gz")},
    **{f"{name}, text": case(f"text-{name}", pool=30_000) for name in ("jsonl", "jsonl.zst", "jsonl.gz")},
    "jsonl, irregular lines": case("irregular-jsonl", pool=40_000, stop=0.35, options={"collate": list}),
    "tar": case("tar", pool=30_000),
    "tar.zst": case("tar.zst", pool=30_000),
    "mds": case("mds", pool=6000),
    "mds.zstd": case("mds.zstd", pool=6000),
    "megatron": case("megatron", BUCKET, 6000, ids=by_first_token),
    "megatron, packed": packed("megatron", split=True, pool=6000),
    "npy, rows": case("npy-rows", ids=by_first_token),
    "npy, one sequence": along("npy-flat"),
    "llm.c": along("llmc"),
    "bare tokens": along(stored("bare/train.bin", format="uint16")),
    "bare tokens, packed": packed(stored("bare/train.bin", format="uint16"), split=True),
    "many parquet shards": case("many-parquet", BUCKET),
    "many jsonl shards": case("many-jsonl", BUCKET, 20_000),
    **{f"written {name}": case(f"written-{name}", pool=40_000, options={"collate": list}) for name in WRITER_FORMATS},
    # Sources in memory.
    "list": case(lambda _: rows(), pool=30_000),
    "dataset": case(lambda _: Items(), BUCKET, 30_000),
    "dataset with an order": case(lambda _: sl.wrap(Items(), order=range(399, -1, -1)), pool=30_000),
    "iterable": case(lambda _: Restarting(), pool=30_000),
    "iterable with a state": case(lambda _: Stateful(), BUCKET, 30_000),
    # Samplers.
    "bucket by size": case("parquet", BUCKET),
    "bucket by tokens": case("parquet", BUDGET),
    "bucket with boundaries": case("parquet", sl.BucketSampler("tokens", batch_size=5, boundaries=[4, 12])),
    "group": case("parquet", sl.GroupSampler("group", 6)),
    "balanced": case("parquet", sl.BalancedSampler("group", 8), once=False),
    "balanced with a number of samples": case("parquet", sl.BalancedSampler("group", 8, samples=300), once=False),
    "pack": packed("parquet", split=False),
    "pack with split": packed("parquet", split=True),
    "own sampler": case("parquet", Pairs()),
    # Transforms.
    "batched map to lists": case(then(PARQUET, lambda data: data.map(doubled_as_lists, batched=True)), pool=30_000),
    "batched map to arrays": case(then(PARQUET, lambda data: data.map(doubled_as_arrays, batched=True))),
    "filter": case(then(PARQUET, lambda data: data.filter(lambda sample: sample["id"] % 3))),
    "random map": case(then(stored("jsonl.zst"), lambda data: data.map(noisy, random=True)), pool=30_000),
    "late map": case(then(PARQUET, lambda data: data.map(noisy, random=True, late=True)), BUCKET),
    "windows along": along("parquet", 6, 5),
    "windows over rows": over_rows("parquet", stride=3),
    "windows over episodes": over_rows("jsonl.zst", stride=2, dilation=2, by="episode", partial=True),
    "windows over a dataset": over_rows(lambda _: Items(), stride=2, by="episode"),
    "mix by samples": case(mixed(), pool=30_000, once=False),
    "mix by tokens": case(mixed(by="tokens", stop="all"), BUCKET, 30_000, once=False),
    # Passes.
    "unshuffled": case("parquet", BUCKET, options={"shuffle": False}),
    "a later epoch": case("parquet", epoch=3),
    "steps, across an epoch's end": case("parquet", options={"steps": 45}, once=False, passes=2),
    "steps of an endless mix": packed(mixed(stop="never"), True, options={"steps": 80}, once=False, passes=2),
    # Ranks.
    "three ranks": case("parquet", BUDGET, 6000, worlds=(3, 3)),
    "three ranks on streams": case("jsonl.zst", pool=6000, worlds=(3, 3)),
    "three ranks that fill": case("parquet", pool=6000, worlds=(3, 3), uneven="fill", once=False),
    "three ranks that drop": case("parquet", pool=6000, worlds=(3, 3), uneven="drop", once=False),
    "two ranks restored on three": case("parquet-large", BUCKET, 6000, worlds=(2, 3)),
    "three ranks on streams restored on two": case("text-jsonl.gz", pool=8000, worlds=(3, 2)),
    "two ranks on many shards restored on one": case("many-parquet", BUDGET, 6000, worlds=(2, 1)),
    "two ranks that pack restored on three": packed("parquet", True, pool=6000, stop=0.3, worlds=(2, 3)),
    "two ranks on an iterable restored on three": case(lambda _: Restarting(), worlds=(2, 3)),
    "two ranks that mix restored on three": case(mixed(), worlds=(2, 3), once=False),
    "saved after a resize": case("parquet", BUCKET, 6000, worlds=(2, 3, 3)),
    # The pools that the old ranks had begun are still being given out.
    "saved just after a resize": case("parquet", BUCKET, worlds=(3, 2, 2), stop=0.15),
    "saved after a resize and resized again": case("jsonl.zst", sl.GroupSampler("group", 6), 6000, worlds=(3, 2, 4)),
    "steps saved after a resize": case(
        "parquet", pool=6000, options={"steps": 30}, stop=0.34, worlds=(2, 3, 3), once=False, passes=2
    ),
    # The largest blocks and the growth of the first pools show only with the default pool, and much more data than it.
    "default pool, parquet": case("huge-parquet", pool=None, stop=0.1),
    "default pool, arrow": case("huge-arrow", pool=None, stop=0.1),
    "default pool, arrow stream": case("huge-arrow-stream", pool=None, stop=0.1),
    "default pool, tar": case("huge-tar", pool=None, stop=0.1),
    "default pool, jsonl": case("huge-jsonl", pool=None, stop=0.1),
    "default pool, a map": case(then(stored("huge-arrow"), lambda data: data.map(dict)), pool=None, stop=0.1),
}

# These need what came with version 2 of the state.
NO_SAMPLER = {"sampler": None}
NO_CAMERA = {"collate": {"camera": None}}  # Its encoded value depends on where the folder lies.
EVERY_OTHER = then(PARQUET, lambda data: data.filter(lambda sample: sample["id"] % 2))
CASES |= {
    # Formats and layouts.
    **{name: case(name, pool=20_000) for name in ("csv", "csv.gz", "tsv", "json-array")},
    "text": case("txt", pool=20_000, ids=by_field("text", lambda text: int(text.split()[1]))),
    "a function as format": case(stored("jsonl", format=json_lines), pool=30_000),
    "skipped damage": case(stored("damaged", on_error="skip"), pool=20_000),
    "a dotted column": case(stored("nested", columns=["id", "meta.group"]), pool=6000),
    "a glob": case(stored("many-parquet/[01]*.parquet"), pool=6000),
    "a brace pattern": case(stored("many-parquet/{05..31}.parquet"), pool=6000),
    "files by name": case(some_shards(*range(30, 5, -1)), pool=6000),
    "partitions": case("partitions"),
    "one split": case(stored("splits", split="train"), pool=6000),
    "all splits": case("splits", upgrade={"data": stored("splits", split="all")}),
    "a split of a card": case(stored("card", split="train"), pool=6000),
    "delta": case("delta"),
    "delta, partitioned by date": case("delta-dates", pool=20_000, upgrade={"strict": False}),
    "iceberg": case("iceberg"),
    "lerobot": case("robot", pool=6000, ids=by_field("index"), options=NO_CAMERA),
    "lerobot, offsets": case(
        then(stored("robot"), lambda data: data.windows({"camera": [-1, 0], "timestamp": range(3)})),
        ids=by_field("index"),
        options=NO_CAMERA,
    ),
    "files": pictures(lambda folder: sl.files(folder / "pictures/train")),
    "files with labels": pictures(lambda folder: sl.files(folder / "pictures/train", label="parent")),
    "files of all splits": pictures(
        lambda folder: sl.files(folder / "pictures", label="parent"),
        upgrade={"data": pictures(lambda folder: sl.files(folder / "pictures", label="parent", split="all")).data},
    ),
    "a split of files": pictures(lambda folder: sl.files(folder / "pictures/train").split(0.2)[0]),
    # Sources in memory.
    "dataset with a random order": case(lambda _: random_order(), pool=30_000),
    "dataset with draws as its order": case(lambda _: weighted_order(), pool=30_000, once=False),
    "dataset with batches": case(
        lambda _: sl.wrap(Items(), batches=torch.utils.data.BatchSampler(range(400), 9, False)),
        pool=30_000,
        options=NO_SAMPLER,
    ),
    "items that are batches": case(
        lambda _: [{"id": np.arange(at, at + 4)} for at in range(1, 401, 4)], pool=3000, options=NO_SAMPLER
    ),
    "generator": case(lambda _: iter(rows()), pool=30_000),
    "lists of each rank's own": case(
        lambda _, rank: sl.wrap(rows(1 + 1000 * rank, 200), sharded=True), worlds=(2, 2), sharded=True, once=False
    ),
    "iterables of each rank's own": case(
        lambda _, rank: sl.wrap(iter(rows(1 + 1000 * rank)), sharded=True), worlds=(2, 2), sharded=True, once=False
    ),
    # Samplers.
    "drop last": case("parquet", sl.BatchSampler(7, last_batch="drop"), once=False),
    "fill last": case("parquet", sl.GroupSampler("group", 6, last_batch="fill"), once=False),
    "bucket by a function": case("parquet", sl.BucketSampler(lambda row: len(row["tokens"]), batch_size=5, jitter=0)),
    "group by ids": case(lambda _: Items(), sl.GroupSampler(np.arange(400) % 4, 6), 30_000),
    "balanced by ids": case(lambda _: Items(), sl.BalancedSampler(np.arange(400) // 350, 8), 30_000, once=False),
    "balanced over one pool": case("parquet", sl.BalancedSampler("group", 8), None, once=False),
    "pack, aligned with one shape": case(
        "parquet",
        sl.PackSampler("tokens", length=32, batch_size=3, align=4, max_segments=8, keep="id"),
        ids=by_every_token,
    ),
    "pack documents": case(
        "documents", sl.PackSampler("tokens", length=32, batch_size=3, eos=0), 6000, ids=by_every_token
    ),
    "pack documents with split": case(
        "documents", sl.PackSampler("tokens", length=16, batch_size=5, eos=0, split=True), 6000, ids=by_every_token
    ),
    # Transforms.
    "select and rename": case(
        then(PARQUET, lambda data: data.rename({"group": "kind"}).select("id", "kind")), pool=6000
    ),
    "split": case(then(stored("jsonl"), lambda data: data.split(0.2)[0]), BUCKET),
    "split by a field": case(then(PARQUET, lambda data: data.split(0.6, by="episode", seed=3)[1]), pool=6000),
    "split of a dataset": case(lambda _: sl.wrap(Items()).split(0.2)[0].take(250), pool=30_000),
    "split of an iterable": case(lambda _: sl.wrap(Restarting()).split(0.2)[0], pool=30_000),
    "take": case(then(stored("parquet-large"), lambda data: data.take(333))),
    "take after a filter": case(then(EVERY_OTHER, lambda data: data.take(170)), pool=6000),
    "take of a mix": case(then(mixed(), lambda data: data.take(300)), pool=30_000),
    "async map": case(then(PARQUET, lambda data: data.map(awaited))),
    "map that skips": case(then(PARQUET, lambda data: data.map(fragile, on_error="skip"))),
    "batched filter": case(then(PARQUET, lambda data: data.filter(lambda rows: rows["id"] % 3 > 0, batched=True))),
    "random filter": case(then(PARQUET, lambda data: data.filter(lambda _, rng: rng.random() < 0.8, random=True))),
    "late filter": case(then(PARQUET, lambda data: data.filter(lambda sample: sample["id"] % 3, late=True))),
    "windows with offsets": case(then(PARQUET, lambda data: data.windows({"group": [-2, 0, 2]}, by="episode"))),
    "windows over an iterable": over_rows(lambda _: Restarting(), stride=3, by="episode", partial=True),
    "mix with names": case(named({"a": 3, "b": 1}, stop="all"), pool=30_000, once=False),
    "mix in a mix": case(lambda folder: sl.mix([mixed()(folder), rows(3001, 99)], weights=[5, 1]), once=False),
    "default pool, a map of text": case(then(stored("huge-jsonl"), lambda data: data.map(tokenized)), BUCKET, None),
    # Passes.
    "with a skip to come": case("parquet", skip=5, once=False),
    "at the last batch": case("parquet", stop=1.0, once=False),
    # Ranks.
    "a process group": case("parquet", pool=6000, worlds=(2, 2), uneven="fill", grouped=True, once=False),
    "a process group restored on one": case("parquet", BUDGET, 6000, worlds=(3, 1), uneven="fill", grouped=True),
    "a process group that drops restored on one": case(
        "jsonl.zst", BUDGET, 6000, worlds=(2, 1), uneven="drop", grouped=True
    ),
    "a process group that packs restored on one": packed(
        "parquet", True, pool=6000, worlds=(2, 1), uneven="fill", grouped=True
    ),
    "a process group with large pools restored on one": case(
        "counting", sl.BatchSampler(5000), None, worlds=(2, 1), uneven="fill", grouped=True
    ),
    "two ranks on a dataset restored on three": case(lambda _: Items(), BUCKET, worlds=(2, 3)),
    "two ranks on lines restored on three": case("csv", pool=6000, worlds=(2, 3)),
    "two ranks on windows restored on three": replace(over_rows("parquet", stride=3), worlds=(2, 3)),
    # States that were saved after `strict=False`.
    "saved after another batch size": changed(case("parquet"), case("parquet", sl.BatchSampler(11))),
    "saved after another sampler and pool": changed(case("jsonl.zst"), case("jsonl.zst", BUDGET, 5000)),
    "saved after another seed": changed(case("parquet"), case("parquet", options={"seed": 8})),
    "saved just after another batch size": changed(case("parquet"), case("parquet", sl.BatchSampler(3)), stop=0.04),
    "saved after another packed length": changed(
        packed("parquet", False), case("parquet", sl.PackSampler("tokens", length=40, batch_size=2), ids=by_every_token)
    ),
    "saved after shards were added": changed(case(some_shards(*range(25))), case(some_shards(*range(40)))),
    "saved after shards were removed": changed(
        case(some_shards(*range(40))), case(some_shards(*range(9, 40))), once=False
    ),
    "saved after another filter": changed(
        case(EVERY_OTHER, pool=6000),
        case(then(PARQUET, lambda data: data.filter(lambda sample: sample["id"] % 3)), pool=6000),
        once=False,
    ),
    "saved after other weights": changed(case(named({"a": 3, "b": 1})), case(named({"a": 1, "b": 1})), once=False),
    "saved after a source was added": changed(
        case(named({"a": 3, "b": 1})), case(named({"a": 3, "b": 1, "c": 1})), once=False
    ),
    "saved after another batch size of a dataset": changed(
        case(lambda _: Items(), pool=30_000), case(lambda _: Items(), BUCKET, 30_000)
    ),
    "saved after another batch size of an iterable": changed(
        case(lambda _: Stateful(), pool=30_000), case(lambda _: Stateful(), BUCKET, 30_000)
    ),
    "saved after another sampler on more ranks": changed(
        case("parquet", pool=6000), case("parquet", BUCKET, 6000), (2, 3, 3)
    ),
    "saved after another sampler and then resized": changed(
        case("parquet", pool=6000), case("parquet", BUCKET, 6000), (2, 2, 3)
    ),
}


def drop_in(dataset, **options):
    return lambda: sl.DataLoader(dataset(), batch_size=7, collate_fn=by_id, **options)


class TorchIterable(Restarting, torch.utils.data.IterableDataset):
    pass


class StatefulTorchIterable(Stateful, torch.utils.data.IterableDataset):
    pass


DROP_INS = {
    "shuffled": drop_in(Items, shuffle=True),
    "shuffled, with workers": drop_in(Items, shuffle=True, num_workers=2),
    "iterable": drop_in(TorchIterable),
    "iterable with a state": drop_in(StatefulTorchIterable),
    "iterable with a state, with a worker": drop_in(StatefulTorchIterable, num_workers=1),
}
