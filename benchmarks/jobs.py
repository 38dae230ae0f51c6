"""The jobs that every loader does, and the plain PyTorch code for the steps that a peer leaves to its user."""

import io
import random
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


@dataclass(frozen=True)
class Job:
    """Shuffle, bucket by length, pad, cast."""

    folder: Path
    field: str
    batch_size: int
    dtype: torch.dtype
    peer_pool: int
    """The rows that a peer sorts at a time."""
    repeats: int = 1
    """How often each shard is listed, to make an epoch longer."""

    @classmethod
    def on(cls, root, corpus, repeats=1):
        own = {"speech": ("mel", 32, torch.float16, 512), "images": ("png", 64, torch.uint8, 4096)}
        return cls(Path(root, corpus), *own.get(corpus, ("tokens", 64, torch.int64, 4096)), repeats)

    def files(self, suffix):
        return [str(path) for path in sorted(self.folder.glob(f"*.{suffix}"))] * self.repeats

    def converted(self, name):
        """Where a peer keeps the corpus in its own format."""
        return self.folder.parent / "converted" / f"{self.folder.name}-{name}-{self.repeats}"

    def column(self, path):
        if path.endswith(".parquet"):
            return pq.read_table(path, columns=[self.field], use_threads=False)[self.field]
        with pa.memory_map(path) as file:
            return pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()[self.field]

    def rows(self, path):
        """A Parquet or Arrow shard's rows, as views of its decoded columns."""
        return [row for chunk in self.column(path).chunks for row in self.split(chunk)]

    def split(self, lists):
        values = lists.flatten()
        steps = values.flatten().to_numpy().reshape(len(values), -1) if self.field == "mel" else values.to_numpy()
        return [
            steps[start:stop]
            for start, stop in pairwise((lists.offsets.to_numpy() - lists.offsets[0].as_py()).tolist())
        ]

    def pad(self, rows):
        return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True).to(self.dtype)

    def buckets(self, rows):
        rows = sorted(rows, key=len)
        groups = [rows[start : start + self.batch_size] for start in range(0, len(rows), self.batch_size)]
        return random.sample(groups, len(groups))

    def batches(self, rows):
        pool = []
        for row in rows:
            pool.append(row)
            if len(pool) == self.peer_pool:
                yield from map(self.pad, self.buckets(pool))
                pool = []
        yield from map(self.pad, self.buckets(pool))

    def collate_pool(self, samples):
        return list(self.batches(sample[self.field] for sample in samples))


class Generated(IterableDataset):
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return iter(self.generate())


def in_workers(generate, workers):
    """The batches of a generator function that each worker runs."""
    return DataLoader(Generated(generate), batch_size=None, num_workers=workers, persistent_workers=workers > 0)


def workers_share(paths):
    worker = get_worker_info()
    own = paths[worker.id :: worker.num_workers] if worker else paths
    return random.sample(own, len(own))


def decode_png(data):
    from PIL import Image

    return np.asarray(Image.open(io.BytesIO(data)))


class Tokens(torch.utils.data.Dataset):
    """A cheap item: a row that is in memory."""

    def __init__(self, job):
        self.rows = [row.copy() for path in job.files("parquet") for row in job.rows(path)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return torch.from_numpy(self.rows[index])


class Pictures(torch.utils.data.Dataset):
    """A costly item: a PNG to decode and to scale up and down, mostly while holding the GIL."""

    def __init__(self, job):
        import tarfile

        self.pngs = []
        for path in job.files("tar")[: 4 * job.repeats]:
            with tarfile.open(path) as tar:
                self.pngs += [tar.extractfile(member).read() for member in tar if member.name.endswith(".png")]

    def __len__(self):
        return len(self.pngs)

    def __getitem__(self, index):
        from PIL import Image

        picture = Image.open(io.BytesIO(self.pngs[index])).resize((96, 96)).rotate(index % 30).resize((28, 28))
        return torch.from_numpy(np.array(picture))
