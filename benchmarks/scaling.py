"""Time and peak memory of an epoch in each format, for one shard of a usual size and one ten times as large.

    python benchmarks/scaling.py [--rows 200000] [--pool 16MB] [--formats parquet tar.zst ...]

The rows are random tokens of skewed lengths. Parquet has a single row group and Arrow a single record batch, which is
the worst case for memory. Each figure comes from a fresh process. Memory is its peak above the imports (Linux only).
"""

import argparse
import json
import re
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import streamload as sl

WINDOW = 128


def token_rows(rows: int) -> pa.LargeListArray:
    rng = np.random.default_rng(0)
    offsets = np.append(0, np.cumsum(rng.lognormal(4, 0.8, rows).clip(1, 1024).astype(np.int64)))
    return pa.LargeListArray.from_arrays(offsets, rng.integers(0, 50_000, offsets[-1], dtype=np.uint16))


def write_parquet(folder: Path, tokens: pa.LargeListArray) -> None:
    pq.write_table(pa.table({"tokens": tokens}), folder / "a.parquet", row_group_size=len(tokens), compression="zstd")


def write_arrow(folder: Path, tokens: pa.LargeListArray, opener: Callable) -> None:
    table = pa.table({"tokens": tokens})
    with opener(str(folder / "a.arrow"), table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table)


def arrays(tokens: pa.LargeListArray) -> list[np.ndarray]:
    return np.split(tokens.values.to_numpy(), tokens.offsets.to_numpy()[1:-1])


def write_samples(folder: Path, tokens: pa.LargeListArray, **options: str) -> None:
    with sl.Writer(folder, shard_size="1TB", **options) as writer:
        for row in arrays(tokens):
            writer.write({"tokens": row})


def write_megatron(folder: Path, tokens: pa.LargeListArray) -> None:
    offsets, count = tokens.offsets.to_numpy(), len(tokens)
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, count, count + 1)
    tables = np.diff(offsets).astype("<i4"), 2 * offsets[:-1], np.arange(count + 1)
    (folder / "a.idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
    tokens.values.to_numpy().tofile(folder / "a.bin")


def write_mds(folder: Path, tokens: pa.LargeListArray) -> None:
    config = json.dumps({"column_names": ["tokens"], "column_encodings": ["ndarray:uint16"], "column_sizes": [None]})
    samples = [struct.pack("<IBH", 3 + row.nbytes, 5, len(row)) + row.tobytes() for row in arrays(tokens)]
    offsets = np.cumsum([4 * (len(samples) + 2) + len(config), *map(len, samples)]).astype("<u4")
    head = struct.pack("<I", len(samples)) + offsets.tobytes() + config.encode()
    (folder / "a.mds").write_bytes(b"".join([head, *samples]))


def write_flat(folder: Path, tokens: pa.LargeListArray) -> None:
    np.save(folder / "a.npy", tokens.values.to_numpy())


def lines(tokens: pa.LargeListArray) -> list[str]:
    return [" ".join(map(str, row.tolist())) for row in arrays(tokens)]


def write_text(folder: Path, tokens: pa.LargeListArray, name: str, header: str = "") -> None:
    (folder / name).write_text(header + "\n".join(lines(tokens)))


def write_json_array(folder: Path, tokens: pa.LargeListArray) -> None:
    (folder / "a.json").write_text(json.dumps([{"tokens": line} for line in lines(tokens)], indent=2))


def own_format(file):
    return ({"tokens": line} for line in file)


FORMATS = {
    "parquet": write_parquet,
    "arrow": partial(write_arrow, opener=pa.ipc.new_file),
    "arrow-stream": partial(write_arrow, opener=pa.ipc.new_stream),
    "writer": write_samples,
    "jsonl.zst": partial(write_samples, format="jsonl"),
    "tar.zst": partial(write_samples, format="tar", compression="zstd"),
    "mds": write_mds,
    "megatron": write_megatron,
    "flat": write_flat,
    "csv": partial(write_text, name="a.csv", header="tokens\n"),
    "tsv": partial(write_text, name="a.tsv", header="tokens\n"),
    "text": partial(write_text, name="a.txt"),
    "json-array": write_json_array,
    "function": partial(write_text, name="a.own"),
}


def resident(key: str) -> int:
    return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(folder: str, format: str, pool: str) -> None:
    data = sl.read(
        folder,
        columns=[{"tar.zst": "tokens.npy", "text": "text"}.get(format, "tokens")],
        format=own_format if format == "function" else None,
    )
    if format == "flat":
        data = data.windows(WINDOW, stride=WINDOW, along="tokens")
    before, start = resident("VmRSS"), time.perf_counter()
    with sl.Loader(data, batch_size=64, shuffle=True, pool=pool) as loader:
        rows = sum(len(next(iter(batch.values()))) for batch in loader)
    print(json.dumps({"rows": rows, "seconds": time.perf_counter() - start, "peak": resident("VmHWM") - before}))


def run(format: str, rows: int, pool: str) -> dict[str, float]:
    tokens = token_rows(rows)
    with tempfile.TemporaryDirectory() as folder:
        FORMATS[format](Path(folder), tokens)
        command = [sys.executable, __file__, "--measure", folder, "--formats", format, "--pool", pool]
        result = json.loads(subprocess.check_output(command))
    expected = len(tokens.values) // WINDOW if format == "flat" else rows
    if result["rows"] != expected:
        raise SystemExit(f"{format} gave {result['rows']} rows in place of {expected}")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=200_000, help="the rows of the smaller shard")
    parser.add_argument("--pool", default="16MB", help="small enough that the smaller shard fills it")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(arguments.measure, arguments.formats[0], arguments.pool)
        return
    print("| Format | Seconds | At 10x | Ratio | Peak MB | At 10x |\n|---|---|---|---|---|---|")
    for format in arguments.formats:
        small, large = (run(format, arguments.rows * scale, arguments.pool) for scale in (1, 10))
        times = f"{small['seconds']:.2f} | {large['seconds']:.2f} | {large['seconds'] / small['seconds']:.1f}"
        print(f"| {format} | {times} | {small['peak'] / 1e6:.0f} | {large['peak'] / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
