"""The size of one rank's state in a job of 1,024 ranks and 100,000 shards, and what it takes to save and to resize.

    python benchmarks/large_state.py [--ranks 1024] [--shards 100000]

One machine cannot run so many ranks. So each rank's open pool is planned here in turn and encoded as it would be
posted, and the state is put together from those records as `state_dict` does it.
"""

import argparse
import json
import tempfile
import time
from contextlib import aclosing
from pathlib import Path

import numpy as np
import pyarrow as pa

import streamload as sl
from streamload.checkpoint import encoding, state
from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.identity import identify
from streamload.engine.planner import Planner
from streamload.engine.sharing import new_epoch
from streamload.runtime.blocking import result_of


def write_shards(folder, count):
    """Links to one file of 32,768 rows of tokens."""
    offsets = np.cumsum(np.random.default_rng(0).integers(1, 200, 32_769)).astype(np.int32)
    table = pa.table({"tokens": pa.ListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int32))})
    with pa.ipc.new_file(str(folder / "rows"), table.schema) as writer:
        writer.write_table(table, 2048)
    for number in range(count):
        (folder / f"{number:06}.arrow").symlink_to("rows")
    return sl.read(folder / "*.arrow")


def make(data, ranks):
    return sl.Loader(data, sampler=sl.BucketSampler("tokens", batch_size=64), shuffle=True, ranks=ranks, steps=10**6)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--shards", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data = write_shards(Path(folder), options.shards)
        setup = make(data, sl.Ranks(0, options.ranks))._engine._setup

        async def post(context):
            context.world_size, records = options.ranks, []
            for rank, left in enumerate(await new_epoch(setup, context, 0, options.ranks, range(options.ranks))):
                async with aclosing(Planner(setup, context, rank, options.ranks).pools(left)) as pools:
                    records.append(encoding.pack(encoding.dump_pool((await anext(pools)).open)))
            return records

        records, identity, step = result_of(post, 2), identify(setup.config), 60
        start = time.perf_counter()
        ranks = {rank: encoding.load_pool(encoding.unpack(each)).position(step) for rank, each in enumerate(records)}
        saved = state.dump(Checkpoint(0, 0, step, options.ranks, taken=step, ranks=ranks), identity)
        print(f"posted by all ranks for one pool: {sum(map(len, records)) / 1e6:.1f} MB")
        print(f"state: {len(json.dumps(saved)) / 1e6:.2f} MB, put together in {time.perf_counter() - start:.1f} s")
        for world_size in (options.ranks, options.ranks * 3 // 4):
            with make(data, sl.Ranks(5, world_size)) as loader:
                start = time.perf_counter()
                loader.load_state_dict(saved)
                next(iter(loader))
                print(f"first batch after a restore on {world_size} ranks: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
