"""Trains with DDP and saves every few steps. With a third argument, it stands still at that step, to be killed."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import streamload as sl

folder, checkpoint = Path(sys.argv[1]), Path(sys.argv[1], "checkpoint.pt")
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(400, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
data = sl.read(sys.argv[2]).filter(lambda row: row["id"] % 5)
loader = sl.Loader(data, sampler=sl.BucketSampler("tokens", max_tokens=60), shuffle=True, pool=8000)
step = 0
if checkpoint.exists():
    saved = torch.load(checkpoint, weights_only=True)
    step = saved["step"]
    for name, part in [("model", model), ("optimizer", optimizer), ("loader", loader)]:
        part.load_state_dict(saved[name])
first_step = step
while loader.epoch < 2:
    for batch in loader:
        optimizer.zero_grad()
        (model(batch["tokens"]) - step).square().mean().backward()
        optimizer.step()
        step += 1
        if step % 4 == 0 and dist.get_rank() == 0:
            parts = {"model": model, "optimizer": optimizer, "loader": loader}
            torch.save({"step": step, **{name: part.state_dict() for name, part in parts.items()}}, checkpoint)
        if sys.argv[3:] == [str(step)]:
            (folder / "standing").touch()
            time.sleep(100)
result = {"first_step": first_step, "weights": model.module.weight.tolist()}
(folder / f"rank-{dist.get_rank()}.json").write_text(json.dumps(result))
dist.destroy_process_group()
