"""Trains on two ranks, is killed, comes back on one with a new source and a larger batch, and names a step's documents.

The data is the source code of Python's standard library, as bytes.
"""

import json
import os
import signal
import sysconfig
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import streamload as sl

SAVE_EVERY, KILLED_AT, SUSPECT, LAST_STEP = 10, 25, 33, 40


def write_source(folder, module):
    paragraphs = Path(sysconfig.get_path("stdlib"), f"{module}.py").read_text(encoding="utf-8").split("\n\n")
    lines = [json.dumps({"text": text, "tokens": list(text.encode())}) + "\n" for text in paragraphs if text]
    (folder / f"{module}.jsonl").write_text("".join(lines))


def make_loader(folder, weights, batch_size):
    data = sl.mix({name: sl.read(folder / f"{name}.jsonl") for name in weights}, weights=weights, by="tokens")
    sampler = sl.PackSampler("tokens", length=128, batch_size=batch_size, split=True)
    return sl.Loader(data, sampler=sampler, shuffle=True)


def train_step(model, optimizer, batch):
    tokens = batch["tokens"]
    loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def first_run(rank, folder):
    dist.init_process_group("gloo", init_method=(folder / "rendezvous").as_uri(), rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), lr=50)
    loader = make_loader(folder, {"argparse": 2, "inspect": 1}, batch_size=4)
    for step, batch in enumerate(loader, 1):
        train_step(model, optimizer, batch)
        if step % SAVE_EVERY == 0 and rank == 0:  # One rank's state holds the place of both.
            torch.save(
                {"step": step, "model": model.module.state_dict(), "loader": loader.state_dict()}, folder / "ckpt"
            )
        if step == KILLED_AT and rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)


def second_run(folder):
    saved, model = torch.load(folder / "ckpt"), torch.nn.Embedding(256, 256)
    model.load_state_dict(saved["model"])
    optimizer = torch.optim.SGD(model.parameters(), lr=50)
    with make_loader(folder, {"argparse": 2, "inspect": 1, "typing": 2}, batch_size=6) as loader:
        print(*loader.load_state_dict(saved["loader"], strict=False), sep="\n")
        for step, batch in zip(range(saved["step"] + 1, LAST_STEP + 1), loader, strict=False):
            loss = train_step(model, optimizer, batch)
            if step == SUSPECT:
                print(f"step {step} has a loss of {loss:.2f} and these documents:")
                for source, shard, row in dict.fromkeys(loader.origins()):
                    text = json.loads(Path(shard).read_text().splitlines()[row])["text"]
                    print(f"  {source}, row {row}: {text.strip()!r:.60}")
        print("tokens since the restore:", {name: each.tokens for name, each in loader.stats().sources.items()})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for module in ("argparse", "inspect", "typing"):
            write_source(Path(name), module)
        try:
            mp.spawn(first_run, (Path(name),), nprocs=2)
        except (mp.ProcessExitedException, mp.ProcessRaisedException):  # The other rank may be first to notice.
            print(f"the run on two ranks was killed at step {KILLED_AT}")
        second_run(Path(name))
