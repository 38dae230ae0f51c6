"""Saves a release's states, with the data that they were taken on and the batches that must follow them.

Run it from this repository's root, on a clean checkout of the released commit:

    git worktree add ../release COMMIT
    PYTHONPATH=../release python tests/checkpoint/released/save.py COMMIT

That writes `tests/checkpoint/released/COMMIT.tar.xz`, which the tests find by themselves. An archive that exists is
never overwritten: it stands for checkpoints that users hold, so a test that fails on it calls for a change to the code.
To guard new cases with an old release, save them under a new name:

    PYTHONPATH=../release python tests/checkpoint/released/save.py COMMIT-videos "a new case" "another new case"

The data is kept as bytes because a state holds digests of its shards, and another version of pyarrow or zstd would
write other bytes.
"""

import argparse
import csv
import dataclasses
import datetime
import gzip
import io
import json
import multiprocessing
import os
import struct
import subprocess
import tarfile
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

# These are imported from beside the script, since the released checkout has a package named `tests` too.
import cases
import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import zstandard
from PIL import Image
from pyiceberg.catalog.sql import SqlCatalog

import streamload as sl

HERE = Path(__file__).resolve().parent


def parquet(table, rows=None, **options):
    pq.write_table(table, buffer := io.BytesIO(), row_group_size=rows, **options)
    return buffer.getvalue()


def arrow(table, rows=None, opener=pa.ipc.new_file, **options):
    with opener(buffer := io.BytesIO(), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=rows)
    return buffer.getvalue()


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def tar(rows):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for row in rows:
            fields = {"id": b"%d" % row["id"], "tokens.npy": npy(np.array(row["tokens"])), "txt": row["text"].encode()}
            for name, data in fields.items():
                add(archive, f"{row['id']:06}.{name}", data)
    return buffer.getvalue()


def add(archive, name, data):
    member = tarfile.TarInfo(name)
    member.size = len(data)
    archive.addfile(member, io.BytesIO(data))


def mds(rows):
    config = {
        "column_names": ["id", "tokens"],
        "column_encodings": ["int", "ndarray:uint16"],
        "column_sizes": [8, None],
    }
    samples = []
    for row in rows:
        tokens = struct.pack("<BH", 5, len(row["tokens"])) + np.array(row["tokens"], "<u2").tobytes()
        samples.append(struct.pack("<Iq", len(tokens), row["id"]) + tokens)
    head = json.dumps(config).encode()
    offsets = np.cumsum([4 * (len(rows) + 2) + len(head), *map(len, samples)]).astype("<u4")
    return b"".join([struct.pack("<I", len(rows)), offsets.tobytes(), head, *samples])


def lists(lengths, values):
    return pa.ListArray.from_arrays(np.cumsum([0, *lengths]).astype(np.int32), values)


def parts(rows, count):
    return [rows[len(rows) * part // count : len(rows) * (part + 1) // count] for part in range(count)]


def shards(folder, suffix, encode, rows, count=3):
    return {f"{folder}/{number:02}.{suffix}": encode(part) for number, part in enumerate(parts(rows, count))}


def tabular_files(rows, texts):
    table = pa.Table.from_pylist
    # A chunk must hold many of these long rows, or a change to its size would round to the same cuts.
    ids = np.arange(1, 2401)
    frames = 20 + ids * 7 % 23
    tokens = 900 + ids * 37 % 700

    def mels(dtype):
        values = np.repeat(ids % 3, frames * 80) + np.tile(np.arange(80) / 3, frames.sum())
        return pa.table({"id": ids, "mel": lists(frames, pa.FixedSizeListArray.from_arrays(values.astype(dtype), 80))})

    def cycling(dtype):
        return pa.table({"id": ids, "tokens": lists(tokens, (np.arange(tokens.sum()) % 200).astype(dtype))})

    return {
        **shards("parquet", "parquet", lambda part: parquet(table(part), 8), rows),
        **shards("parquet-text", "parquet", lambda part: parquet(table(part), 100), texts),
        **shards("many-parquet", "parquet", lambda part: parquet(table(part), 4), rows, 40),
        "parquet-large/a.parquet": parquet(table(rows)),
        "parquet-floats/a.parquet": parquet(mels("f4"), 1200, use_dictionary=False, compression="zstd"),
        "parquet-halves/a.parquet": parquet(mels("f2"), 1200, use_dictionary=False, compression="zstd"),
        "parquet-dictionary/a.parquet": parquet(cycling("i8"), 1200, use_dictionary=True, compression="zstd"),
        "parquet-uint8/a.parquet": parquet(cycling("u1"), 1200, compression="zstd"),
        **shards("arrow", "arrow", lambda part: arrow(table(part), 8), rows),
        **shards("arrow-zstd", "arrow", lambda part: arrow(table(part), 50, compression="zstd"), texts),
        **shards("arrow-stream", "arrow", lambda part: arrow(table(part), 5, pa.ipc.new_stream), rows),
        "arrow-large/a.arrow": arrow(table(rows)),
        "arrow-sliced/a.arrow": arrow(wide(range(1, 2001), 300), compression="zstd"),
    }


def stream_files(rows, texts):
    files = {}
    for suffix, compress in {"": bytes, ".zst": zstandard.compress, ".gz": lambda d: gzip.compress(d, mtime=0)}.items():
        for folder, own in {"jsonl": rows, "text-jsonl": texts}.items():
            plain = shards(folder + suffix, "jsonl" + suffix, jsonl, own)
            files |= {name: compress(data) for name, data in plain.items()}
    irregular = [{**row, "text": None} if row["id"] % 4 else {**row, "extra": {"a": [1.5]}} for row in texts]
    return {
        **files,
        **shards("irregular-jsonl", "jsonl", jsonl, irregular),
        **shards("many-jsonl", "jsonl.zst", lambda part: zstandard.compress(jsonl(part)), rows, 37),
        **shards("other", "jsonl.zst", lambda part: zstandard.compress(jsonl(part)), cases.rows(1001, 200)),
        **shards("tar", "tar", tar, texts[:250]),
        **shards("tar.zst", "tar.zst", lambda part: zstandard.compress(tar(part)), texts[:250]),
    }


def mds_files(rows):
    files = {}
    for suffix in ("", ".zstd"):
        listed = []
        for number, part in enumerate(parts(rows, 3)):
            name, data = f"{number}.mds", mds(part)
            files[f"mds{suffix}/{name}{suffix}"] = zstandard.compress(data) if suffix else data
            raw, packed = {"basename": name, "bytes": len(data)}, {"basename": name + suffix} if suffix else None
            listed.append({"format": "mds", "samples": len(part), "raw_data": raw, "zip_data": packed})
        files[f"mds{suffix}/index.json"] = json.dumps({"version": 2, "shards": listed}).encode()
    return files


def token_files(rows):
    sequences = [np.array(row["tokens"], "<u2") for row in rows]
    index = [
        struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, len(rows), len(rows) + 1),
        np.array([len(each) for each in sequences], "<i4").tobytes(),
        np.cumsum([0, *(each.nbytes for each in sequences[:-1])]).astype("<i8").tobytes(),
        np.arange(len(rows) + 1, dtype="<i8").tobytes(),
    ]
    flat = np.arange(1, 20_001, dtype="<u2")
    return {
        "megatron/a.bin": np.concatenate(sequences).tobytes(),
        "megatron/a.idx": b"".join(index),
        "npy-rows/a.npy": npy(flat.reshape(-1, 40)),
        "npy-flat/a.npy": npy(flat),
        "llmc/a.bin": struct.pack("<3i", 20240520, 1, len(flat)).ljust(1024, b"\0") + flat.tobytes(),
        "bare/train.bin": flat.tobytes(),
    }


def wide(ids, width):
    """Rows of about `width` equal floats, which take next to no room once compressed."""
    lengths = [width + number % 5 * 100 for number in ids]
    return pa.table({"id": ids, "wave": lists(lengths, np.ones(sum(lengths)))})


def huge_files():
    """Each folder decodes to about 160 MB."""
    ids = range(1, 2001)

    def lines(part):
        return zstandard.compress(jsonl({"id": number, "text": "a" * (80_000 + number % 5)} for number in part), 9)

    def members(part):
        rows = ({"id": number, "tokens": [1], "text": "a" * (80_000 + number % 5)} for number in part)
        return zstandard.compress(tar(rows), 9)

    def stream(part):
        return arrow(wide(part, 9800), 4, pa.ipc.new_stream, compression="zstd")

    return {
        **shards("huge-tar", "tar.zst", members, ids, 2),
        **shards("huge-arrow-stream", "arrow", stream, ids, 2),
        **shards("huge-parquet", "parquet", lambda part: parquet(wide(part, 9800), 250, compression="zstd"), ids, 2),
        **shards("huge-arrow", "arrow", lambda part: arrow(wide(part, 9800), 250, compression="zstd"), ids, 2),
        **shards("huge-jsonl", "jsonl.zst", lines, ids, 2),
    }


def delimited(rows, separator=","):
    writer = csv.DictWriter(text := io.StringIO(), ["id", "group", "text"], extrasaction="ignore", delimiter=separator)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def png(number):
    Image.new("RGB", (1, 1), (*divmod(number, 256), 0)).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def layout_files(rows, texts):
    def table(part):
        return parquet(pa.Table.from_pylist(part), 8)

    damaged = shards("damaged", "jsonl", jsonl, rows)
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n  - {split: train, path: a/*}\n"
    return {
        **shards("csv", "csv", delimited, texts),
        **shards("csv.gz", "csv.gz", lambda part: gzip.compress(delimited(part), mtime=0), texts),
        **shards("tsv", "tsv", partial(delimited, separator="\t"), texts),
        **shards("txt", "txt", lambda part: "".join(row["text"] + "\n" for row in part).encode(), texts),
        **shards("json-array", "json", lambda part: json.dumps(part).encode(), rows),
        **{name: data.replace(b'"group": 4,', b"oops") for name, data in damaged.items()},
        **shards("nested", "parquet", table, [{"id": row["id"], "meta": row} for row in rows]),
        **{f"partitions/year={2020 + at}/a.parquet": table(part) for at, part in enumerate(parts(rows, 3))},
        "splits/train.parquet": table(rows[:300]),
        "splits/test.parquet": table(rows[300:]),
        "card/README.md": (card + "  - {split: test, path: b/*}\n---\n").encode(),
        **shards("card/a", "parquet", table, rows[:300]),
        **shards("card/b", "parquet", table, rows[300:]),
        "documents/a.npy": npy(np.concatenate([[*row["tokens"], 0] for row in rows]).astype("<u2")),
        "counting/a.arrow": arrow(pa.table({"id": (np.arange(300_000) % 251).astype("u1")}), 10_000),
        **{f"pictures/{'train' if at < 200 else 'val'}/{'abc'[at % 3]}/{at}.png": png(at) for at in range(1, 240)},
    }


def robot_files():
    """Sixteen episodes of 25 steps. No case decodes the camera."""
    file = "chunk-{chunk_index:03d}/file-{file_index:03d}"
    info = {"codebase_version": "v3.0", "fps": 10, "total_episodes": 16, "chunks_size": 1000}
    info |= {"data_path": f"data/{file}.parquet", "video_path": f"videos/{{video_key}}/{file}.mp4"}
    info["features"] = {"camera": {"dtype": "video"}, "task_index": {"dtype": "int64"}}
    episodes = [
        {"episode_index": at, "length": 25, "data/chunk_index": 0, "data/file_index": at // 8}
        | {"videos/camera/chunk_index": 0, "videos/camera/file_index": 0, "videos/camera/from_timestamp": 2.5 * at}
        for at in range(16)
    ]
    steps = [{"index": at, "episode_index": at // 25, "timestamp": at % 25 / 10, "task_index": 0} for at in range(400)]
    return {
        "robot/meta/info.json": json.dumps(info).encode(),
        "robot/meta/tasks.parquet": parquet(pa.table({"task_index": [0], "__index_level_0__": ["push"]})),
        "robot/meta/episodes/chunk-000/file-000.parquet": parquet(pa.Table.from_pylist(episodes)),
        "robot/videos/camera/chunk-000/file-000.mp4": b"",
        **{
            f"robot/data/chunk-000/file-00{at}.parquet": parquet(pa.Table.from_pylist(part), 10)
            for at, part in enumerate(parts(steps, 2))
        },
    }


def write_tables(folder, rows):
    dated = [{**row, "day": datetime.date(2024, 1, 1 + row["group"])} for row in rows]
    for part, dated_part in zip(parts(rows, 2), parts(dated, 2), strict=True):
        deltalake.write_deltalake(folder / "delta", pa.Table.from_pylist(part), partition_by="group", mode="append")
        table = pa.Table.from_pylist(dated_part)
        deltalake.write_deltalake(folder / "delta-dates", table, partition_by="day", mode="append")
    catalog = SqlCatalog("catalog", uri="sqlite:///:memory:")
    catalog.create_namespace("data")
    table = catalog.create_table("data.rows", pa.Table.from_pylist(rows).schema, location=str(folder / "iceberg"))
    for part in parts(rows, 4):
        table.append(pa.Table.from_pylist(part))


def write_data(folder):
    rows = cases.rows()
    texts = [{**row, "text": f"línea {row['id']} " + "word " * (row["id"] % 13)} for row in rows]
    files = tabular_files(rows, texts) | stream_files(rows, texts) | mds_files(rows) | token_files(rows) | huge_files()
    files |= layout_files(rows, texts) | robot_files()
    write_tables(folder, rows)
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    for format in cases.WRITER_FORMATS:
        with sl.Writer(folder / f"written-{format}", format=format) as writer:
            for part in parts(cases.WRITTEN, 3):
                for sample in part:
                    writer.write(sample)
                writer.next_shard()


def run_and_stop(case, folder, world, states):
    """What each rank gave before it was stopped, its state then, and what it gave after that without a restore."""
    lengths = []
    for rank in range(world):
        with case.loader(folder, rank, world, states) as loader:
            lengths.append(len(case.take(loader)))
    before, stopped, after = [], [], []
    for rank in range(world):
        with case.loader(folder, rank, world, states) as loader:
            batches = iter(loader)
            before.append(case.take(batches, max(1, int(min(lengths) * case.stop))))
            if case.skip:
                loader.skip(case.skip)
            stopped.append(json.loads(json.dumps(loader.state_dict())))
            after.append(case.take(batches) + case.take(loader, passes=case.passes - 1))
    return before, stopped, after


def rank_of_a_group(name, folder, rank):
    """What a rank gave before it was stopped, its state then, and what it gave after that."""
    case, os.environ["GLOO_SOCKET_IFNAME"] = cases.CASES[name], "lo"
    world = case.worlds[0]
    dist.init_process_group("gloo", f"file://{folder.parent / name}", rank=rank, world_size=world)
    with case.loader(folder, rank, world) as loader:
        count = int(len(case.take(loader)) * case.stop)
    with case.loader(folder, rank, world) as loader:
        before = case.take(batches := iter(loader), count)
        dist.barrier()
        state = json.loads(json.dumps(loader.state_dict()))
        dist.barrier()
        after = case.take(batches)
    dist.barrier()
    dist.destroy_process_group()
    return before, state, after


def run_and_stop_a_group(name, folder, world):
    with ProcessPoolExecutor(world, multiprocessing.get_context("spawn")) as ranks:
        before, states, after = zip(*ranks.map(partial(rank_of_a_group, name, folder), range(world)), strict=True)
    return list(before), [states[0]], list(after)


def drop_in_reference(make):
    torch.manual_seed(7)
    batches = iter(loader := make())
    for _ in range(20):
        next(batches)
    return {"state": json.loads(json.dumps(loader.state_dict())), "rest": list(batches)}


def reference(name, folder):
    """The release must keep its own promises on a case, or the reference would guard a bug."""
    case, states, given = cases.CASES[name], None, []
    runs = [case.first, dataclasses.replace(case, strict=False)] if case.first else [case] * len(case.worlds[1:])
    for run, world in zip(runs, case.worlds[:-1], strict=True):
        if case.grouped:
            before, states, unbroken = run_and_stop_a_group(name, folder, world)
        else:
            before, states, unbroken = run_and_stop(dataclasses.replace(run, worlds=case.worlds), folder, world, states)
        given += before
    rest = case.rest(folder, states)
    if case.worlds[-1] == case.worlds[-2]:
        assert rest == unbroken, "the restore differs from the run that was not stopped"
    if case.once:
        with case.loader(folder, 0, 1) as loader:
            whole = cases.summary([case.take(loader)])
        assert cases.summary(given + rest)["samples"] == whole["samples"], "the epoch does not give each sample once"
    return {"states": states, **cases.summary(rest)}


def released_commit():
    checkout = Path(sl.__file__).resolve().parent.parent
    if checkout in HERE.parents:
        raise SystemExit("streamload was imported from this working tree; put a released checkout on PYTHONPATH")

    def git(*arguments):
        return subprocess.check_output(["git", "-C", checkout, *arguments], text=True).strip()

    if git("status", "--porcelain", "streamload"):
        raise SystemExit(f"{checkout} has changes that are not committed")
    return git("rev-parse", "HEAD")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", help="the archive's name, without its suffix")
    parser.add_argument("cases", nargs="*", help="the cases to save; by default, all")
    arguments = parser.parse_args()
    path = HERE / f"{arguments.name}.tar.xz"
    if path.exists():
        raise SystemExit(f"{path.name} exists, and references are never overwritten; give another name")
    if unknown := set(arguments.cases) - cases.CASES.keys():
        raise SystemExit(f"there is no case {min(unknown)!r}")
    saved = {"commit": released_commit(), "cases": {}}
    if not arguments.cases:
        saved["drop_ins"] = {name: drop_in_reference(make) for name, make in cases.DROP_INS.items()}
    with tempfile.TemporaryDirectory() as temporary:
        write_data(folder := Path(temporary, "data"))
        for name in arguments.cases or cases.CASES:
            print(name, flush=True)
            saved["cases"][name] = reference(name, folder)
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:xz") as archive:
            # This comes first, so that collecting the tests need not unpack the data.
            add(archive, "references.json", json.dumps(saved).encode())
            for file in sorted(each for each in folder.rglob("*") if each.is_file()):
                add(archive, file.relative_to(folder).as_posix(), file.read_bytes())
    with path.open("xb") as file:
        file.write(buffer.getvalue())


if __name__ == "__main__":
    main()
