"""Two ranks begin an epoch of many rows, and both go on from the state of rank 0 with a filter."""

import json
import sys
from itertools import islice
from pathlib import Path

import torch.distributed as dist

import streamload as sl

dist.init_process_group("gloo")
folder = Path(sys.argv[1])
data = sl.read(folder / "rows.parquet")
with sl.Loader(data, batch_size=1000, shuffle=True) as loader:
    seen = [i for batch in islice(loader, 40) for i in batch["id"].tolist()]
    states = [loader.state_dict()]
dist.broadcast_object_list(states)
filtered = data.filter(lambda rows: rows["id"] % 3 > 0, batched=True)
with sl.Loader(filtered, batch_size=1000, shuffle=True, ranks=sl.Ranks(uneven="exact")) as loader:
    report = loader.load_state_dict(states[0], strict=False)
    rest = [i for batch in loader for i in batch["id"].tolist()]
(folder / f"rank-{dist.get_rank()}.json").write_text(json.dumps([seen, rest, report]))
dist.barrier()
dist.destroy_process_group()
