"""Small data sets, and batches as plain values to compare."""

import gzip
import io
import json
import os
import tarfile
import threading
import time
from collections import Counter
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import zstandard

from streamload.kernels import extension

THOROUGH = bool(os.environ.get("STREAMLOAD_THOROUGH"))
FORMATS = ["parquet", "arrow", "arrows", "jsonl", "jsonl.zst", "jsonl.gz", "tar", "tar.zst"]
needs_kernel = pytest.mark.skipif(not extension.available(), reason="needs the native kernel, and so a C compiler")


def samples(count, longest=20):
    """Each sample's tokens all equal its id plus one, so a token tells where it came from."""
    lengths = np.random.default_rng(count).integers(1, longest + 1, count).tolist()
    return [{"id": i, "group": i * i % 5, "episode": i // 23, "tokens": [i + 1] * n} for i, n in enumerate(lengths)]


def write(folder, rows, format="parquet", shards=3, group=16):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(shards):
        part = rows[len(rows) * number // shards : len(rows) * (number + 1) // shards]
        path = folder / f"part-{number:03}.{format.replace('arrows', 'arrow')}"
        if format in ("parquet", "arrow", "arrows"):
            table = pa.Table.from_pylist(part, pa.Table.from_pylist(rows[:1]).schema)
            if format == "parquet":
                pq.write_table(table, path, row_group_size=group)
                continue
            with (pa.ipc.new_file if format == "arrow" else pa.ipc.new_stream)(str(path), table.schema) as writer:
                writer.write_table(table, group)
            continue
        data = _tar(part) if format.startswith("tar") else "".join(json.dumps(row) + "\n" for row in part).encode()
        compress = {".zst": zstandard.compress, ".gz": partial(gzip.compress, mtime=0)}.get(path.suffix, bytes)
        path.write_bytes(compress(data))
    return folder


def _tar(rows):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as tar:
        for row in rows:
            for name, value in row.items():
                content = io.BytesIO()
                np.save(content, np.array(value))
                member = tarfile.TarInfo(f"{row['id']:06}.{name}.npy")
                member.size = content.tell()
                tar.addfile(member, io.BytesIO(content.getvalue()))
    return out.getvalue()


def plain(value):
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(member) for key, member in value.items()}
    return [plain(member) for member in value] if isinstance(value, list | tuple) else value


def batches(loader, count=None):
    return [plain(batch) for batch in islice(loader, count)]


def contents(loaded):
    """What the batches hold, however it was batched and padded."""
    found = Counter()
    for batch in loaded:
        if "position_ids" in batch:
            found.update(token for row in batch["tokens"][2] for token in row if token)
        else:
            noise = batch["noise"][2] if "noise" in batch else [0] * len(batch["id"][2])
            for row, each in zip(batch["id"][2], noise, strict=True):
                found[json.dumps([[i for i in row if i] if isinstance(row, list) else row, each])] += 1
    return found


def ids(loader, count=None):
    return [i for batch in islice(loader, count) for i in batch["id"].tolist()]


def through_json(state):
    return json.loads(json.dumps(state))


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("streamload")]
