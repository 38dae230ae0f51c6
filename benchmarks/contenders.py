"""Each loader's way to do a job. A function gets the job, a worker count and a variant, and gives one epoch's
batches each time its result is iterated. Converting to a peer's own format happens here, outside the clock.
"""

import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest.mock import MagicMock

import numpy as np
import torch
from jobs import Generated, Pictures, Tokens, decode_png, in_workers, workers_share
from torch.utils.data import DataLoader


def streamload(job, workers, suffix):
    import streamload as sl

    field = f"{job.field}.npy" if suffix.startswith("tar") else job.field
    loader = sl.Loader(
        sl.read(job.files(suffix), columns=[field]),
        sampler=sl.BucketSampler(field, batch_size=job.batch_size),
        collate={field: sl.Pad(dtype=job.dtype)},
        shuffle=True,
        workers=workers,
    )
    return Generated(lambda: (batch[field] for batch in loader))


def dataloader(job, workers, suffix):
    def json_rows(path):
        import orjson
        import zstandard

        with zstandard.open(path) as file:
            return [np.array(orjson.loads(line)[job.field]) for line in file.read().splitlines()]

    def rows():
        for path in workers_share(job.files(suffix)):
            shard = json_rows(path) if suffix == "jsonl.zst" else job.rows(path)
            random.shuffle(shard)
            yield from shard

    return in_workers(lambda: job.batches(rows()), workers)


def _web_samples(job, suffix):
    import webdataset

    urls = [f"pipe:zstd -qdc {path}" if suffix.endswith("zst") else path for path in job.files(suffix)]
    return webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(job.peer_pool)


def webdataset(job, workers, suffix):
    samples = _web_samples(job, suffix).decode()
    return in_workers(lambda: job.batches(sample[f"{job.field}.npy"] for sample in samples), workers)


def spdl(job, workers, suffix):
    from spdl.pipeline import PipelineBuilder

    def batches():
        builder = PipelineBuilder().add_source(workers_share(job.files(suffix)))
        builder = builder.pipe(lambda path: list(map(job.pad, job.buckets(job.rows(path)))), concurrency=workers)
        pipeline = builder.add_sink(2).build(num_threads=workers)
        with pipeline.auto_stop():
            for shard in pipeline:
                yield from shard

    return Generated(batches)


def _in_pools(job, dataset, workers, **options):
    """A map-style or streaming dataset, read a pool of samples at a time."""
    pools = DataLoader(
        dataset,
        job.peer_pool,
        collate_fn=job.collate_pool,
        num_workers=workers,
        persistent_workers=workers > 0,
        **options,
    )
    return Generated(lambda: (batch for pool in pools for batch in pool))


def _all_rows(job):
    return (row for path in job.files("parquet") for row in job.rows(path))


def litdata(job, workers, _):
    import litdata
    from litdata.streaming import Cache

    folder = job.converted("litdata")
    if not (folder / "index.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        writer = Cache(str(folder), chunk_bytes="64MB", compression="zstd")
        for index, row in enumerate(_all_rows(job)):
            writer[index] = {job.field: row}
        writer.done()
        writer.merge()
    return _in_pools(job, litdata.StreamingDataset(str(folder), shuffle=True), workers)


def mosaic(job, workers, _):
    # No job uses these parts. They import transformers and torchvision, which would bring another build of torch.
    unused = ("vision", "text", "multimodal", "base.dataloader")
    sys.modules.update({f"streaming.{name}": MagicMock() for name in unused})
    from streaming import MDSWriter, StreamingDataset

    folder = job.converted("mds")
    if not (folder / "index.json").exists():
        with MDSWriter(out=str(folder), columns={job.field: "ndarray"}, compression="zstd") as writer:
            for row in _all_rows(job):
                writer.write({job.field: row})
    dataset = StreamingDataset(local=str(folder), shuffle=True, batch_size=job.peer_pool, keep_zip=True)
    return _in_pools(job, dataset, workers)


def datasets(job, workers, _):
    import datasets

    datasets.disable_progress_bars()
    once = replace(job, repeats=1)
    cache = str(once.converted("datasets"))
    dataset = datasets.Dataset.from_parquet(once.files("parquet"), cache_dir=cache, columns=[job.field])
    # Its numpy format is several times slower.
    tables = datasets.concatenate_datasets([dataset] * job.repeats).with_format("arrow")

    def batches():
        order = np.random.default_rng(torch.initial_seed() - getattr(torch.utils.data.get_worker_info(), "id", 0))
        pools = np.array_split(order.permutation(len(tables)), len(tables) // job.peer_pool)
        for indices in workers_share(pools):
            yield from job.batches(job.split(tables[indices][job.field].combine_chunks()))

    return in_workers(batches, workers)


def bare_decoding(job, workers, suffix):
    """No loader: the format's library alone, on every core."""

    def counts():
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            yield from pool.map(lambda path: range(len(job.column(path))), job.files(suffix))

    return Generated(counts)


def streamload_png(job, workers, variant):
    import streamload as sl

    processes = workers if variant == "processes" else 0
    data = sl.read(job.files("tar"), columns=["png", "cls"])
    data = data.map(lambda row: (decode_png(row["png"]), row["cls"]), processes=processes)
    loader = sl.Loader(data, batch_size=job.batch_size, shuffle=True, workers=workers)
    return Generated(lambda: (images for images, _ in loader))


def webdataset_png(job, workers, _):
    samples = _web_samples(job, "tar").map(lambda row: (decode_png(row["png"]), int(row["cls"])))
    return in_workers(lambda: (torch.as_tensor(images) for images, _ in samples.batched(job.batch_size)), workers)


def _items(job):
    if job.field == "png":
        return Pictures(job), torch.stack
    return Tokens(job), partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)


def streamload_items(job, workers, variant):
    import streamload as sl

    dataset, collate = _items(job)
    data = sl.wrap(dataset, processes=workers if variant == "processes" else 0)
    threads = None if variant == "default" else workers
    return sl.Loader(data, batch_size=job.batch_size, shuffle=True, collate=collate, workers=threads)


def dataloader_items(job, workers, variant):
    kind = DataLoader
    if variant == "streamload":
        from streamload import DataLoader as kind
    dataset, collate = _items(job)
    return kind(dataset, job.batch_size, True, collate_fn=collate, num_workers=workers, persistent_workers=workers > 0)


def _tokenizing(result):
    from corpora import tokenizer

    encode = tokenizer().encode_batch
    if result == "arrays":
        return lambda texts: [np.from_dlpack(each.ids_dlpack) for each in encode(texts)]
    return lambda texts: [each.ids for each in encode(texts)]


def streamload_tokenizing(job, workers, result):
    import streamload as sl

    tokenize = _tokenizing(result)
    data = sl.read(job.files("parquet")).map(lambda columns: {"tokens": tokenize(columns["text"])}, batched=True)
    loader = sl.Loader(
        data, sampler=sl.BucketSampler("tokens", batch_size=job.batch_size), shuffle=True, workers=workers
    )
    return Generated(lambda: (batch["tokens"] for batch in loader))


def tokenizer_alone(job, workers, result):
    import pyarrow.parquet as pq

    tokenize = _tokenizing(result)
    texts = pq.read_table(job.files("parquet"))["text"].to_pylist()
    return Generated(lambda: (tokenize(texts[start : start + 2048]) for start in range(0, len(texts), 2048)))
