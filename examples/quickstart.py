"""Writes Python's standard library to zstd shards, and trains a tiny byte-level language model on them."""

import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import torch
from rich.progress import Progress, TextColumn
from torch import nn

import streamload as sl

STEPS = 200


def write_shards(folder):
    with sl.Writer(folder, shard_size="1MB") as writer:
        for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
            for paragraph in path.read_bytes().split(b"\n\n"):
                if len(paragraph) > 8:
                    writer.write({"text": np.frombuffer(paragraph[:512], np.uint8)})


class Model(nn.Module):
    """Predicts each byte from the eight before it."""

    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.predict = nn.Embedding(256, 32), nn.Conv1d(32, 128, 8), nn.Linear(128, 256)

    def forward(self, text):
        past = nn.functional.pad(self.embed(text).transpose(1, 2), (7, 0))
        return self.predict(self.mix(past).relu().transpose(1, 2))


def train(folder):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = sl.Loader(
        sl.read(folder),
        sampler=sl.BucketSampler("text", max_tokens=2048),
        collate={"text": sl.Pad(dtype=torch.int64, mask="mask")},
        shuffle=True,
        steps=STEPS,
        device=device,
    )
    model = Model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scaler = torch.amp.GradScaler(enabled=device == "cuda")
    losses = []
    with loader, Progress(*Progress.get_default_columns(), TextColumn("loss {task.fields[loss]:.2f}")) as progress:
        task = progress.add_task(f"training on {device}", total=len(loader), loss=0)
        for batch in loader:
            text, real = batch["text"], batch["mask"][:, 1:]
            with torch.autocast(device, torch.float16, enabled=device == "cuda"):
                loss = nn.functional.cross_entropy(model(text[:, :-1])[real], text[:, 1:][real])
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
            progress.update(task, advance=1, loss=np.mean(losses[-20:]))
    print(f"loss fell from {losses[0]:.2f} to {np.mean(losses[-20:]):.2f}\n\n{loader.stats()}")


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write_shards(folder)
        train(folder)
