"""What a restore costs behind a tokenising map, and what the default's smaller pools cost the shuffle.

Each first batch is made in a new process, and timed in CPU seconds with the imports. It runs with tokenizers 0.x too.
"""

import argparse
import json
import pickle
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import corpora
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import streamload as sl

SAMPLERS = {
    "batch": lambda: sl.BatchSampler(64),
    "bucket": lambda: sl.BucketSampler("tokens", batch_size=64),
    "pack": lambda: sl.PackSampler("tokens", length=2048, batch_size=8, too_long="cut"),
    "split": lambda: sl.PackSampler("tokens", length=2048, batch_size=8, split=True),
}
CASES = [
    ("parquet", "batched", "batch", "64MB"),
    ("parquet", "batched", "batch", "default"),
    ("parquet", "batched", "bucket", "default"),
    ("parquet", "batched", "pack", "default"),
    ("jsonl", "batched", "split", "default"),
    ("jsonl", "single", "batch", "default"),
    ("mix", "batched", "split", "default"),
]
REPEATS = 3
"""The shards are listed so often, since the corpus alone does not fill a pool of 64 MB."""
PLACES = (130_000, 145_000, 160_000)
"""A state is taken after so many samples, where pools have their full size. The one that maps the most is timed."""
WINDOW, STRETCH = 10, 1000


@cache
def tokenizer():
    from tokenizers import Tokenizer

    found = Tokenizer.from_pretrained("openai-community/gpt2")
    return found.compile() if hasattr(found, "compile") else found


def tokenize(texts):
    return [each.ids for each in tokenizer().encode_batch(texts)]


def remembering():
    """The same tokens for a text that has come before, at no cost, so that whole epochs are quick."""
    known = {}

    def remembered(texts):
        if new := [text for text in texts if text not in known]:
            known.update(zip(new, tokenize(new), strict=True))
        return [known[text] for text in texts]

    return remembered


def write(prose, folder):
    """GCIDE in its alphabetical order, with each entry's place as its id."""
    folder.mkdir(parents=True)
    start = 0
    for path in sorted(prose.glob("*.parquet")):
        table = pq.read_table(path)
        table = table.append_column("id", pa.array(np.arange(start, start := start + len(table))))
        pq.write_table(table, folder / path.name, 2048, compression="zstd")
        (folder / f"{path.stem}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))


def loader(folder, case, encode, repeats=REPEATS):
    kind, calls, sampler, pool = case

    def tokenized(files):
        if calls == "batched":
            return sl.read(files).map(lambda rows: {"id": rows["id"], "tokens": encode(rows["text"])}, batched=True)
        return sl.read(files).map(lambda row: {"id": row["id"], "tokens": encode([row["text"]])[0]})

    files = sorted(folder.glob("*.jsonl" if kind == "jsonl" else "*.parquet")) * repeats
    data = tokenized(files)
    if kind == "mix":
        data = sl.mix([tokenized(files[first::4]) for first in range(4)], weights=[4, 3, 2, 1], stop="all")
    return sl.Loader(data, sampler=SAMPLERS[sampler](), shuffle=True, pool=None if pool == "default" else pool)


def first_batch(folder, case, state):
    with loader(folder, case, tokenize) as batches:
        if state.stat().st_size:
            batches.load_state_dict(pickle.loads(state.read_bytes()))
        tokenizer()
        next(iter(batches))
        print(time.process_time())


def costliest_state(folder, case, encode):
    sizes, states = [], []

    def counting(texts):
        sizes.append(sum(map(len, texts)))
        return encode(texts)

    def mapped_text(state):
        with loader(folder, case, counting) as batches:
            batches.load_state_dict(state)
            sizes.clear()
            next(iter(batches))
            return sum(sizes)

    with loader(folder, case, encode) as batches:
        for _ in batches:
            if batches.stats().rows >= PLACES[len(states)]:
                states.append(batches.state_dict())
            if len(states) == len(PLACES):
                break
    return max(states, key=mapped_text)


def shuffle_quality(folder, sampler, pool, encode):
    with loader(folder, ("parquet", "batched", sampler, pool), encode, repeats=1) as batches:
        ids, widths = zip(*((batch["id"].numpy(), batch["tokens"].shape[1]) for batch in batches), strict=True)
    order = np.concatenate(ids)
    lengths = sum(map(len, encode(pq.read_table(sorted(folder.glob("*.parquet")))["text"].to_pylist())))
    padding = 1 - lengths / (np.array(widths) @ list(map(len, ids)))
    windows = [np.concatenate(ids[start : start + WINDOW]) for start in range(0, len(ids) - WINDOW, WINDOW)]
    stretches = np.mean([len(np.unique(window // STRETCH)) for window in windows])
    return (
        f"correlation {abs(np.corrcoef(np.arange(len(order)), order)[0, 1]):.3f}; {WINDOW} batches come from "
        f"{stretches:.0f} of the {order.max() // STRETCH + 1} stretches of {STRETCH} rows; padding {padding:.1%}"
    )


def seconds(root, case, state):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps(state) if state else b"")
        command = [sys.executable, __file__, "--data", root, "--measure", *case, file.name]
        return float(subprocess.check_output(command))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data")
    parser.add_argument("--measure", nargs=5, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    root, folder = arguments.data, arguments.data / "numbered_prose"
    if arguments.measure:
        first_batch(folder, arguments.measure[:4], Path(arguments.measure[4]))
        sys.exit()
    if not folder.exists():
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as name:
            corpora.prose(Path(name))
            write(Path(name), Path(name, "numbered"))
            Path(name, "numbered").rename(folder)
    remembered = remembering()
    for case in CASES:
        cold, restored = seconds(root, case, None), seconds(root, case, costliest_state(folder, case, remembered))
        print(f"{', '.join(case)}: {cold:.1f} CPU seconds from cold, {restored:.1f} after a restore", flush=True)
    for sampler in ("batch", "bucket"):
        for pool in ("64MB", "default"):
            print(f"{sampler}, {pool}: {shuffle_quality(folder, sampler, pool, remembered)}", flush=True)
