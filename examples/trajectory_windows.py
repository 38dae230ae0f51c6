"""Imitation learning on windows of driving logs, balanced so that rare turns are seen as often as going straight."""

import tempfile
from collections import Counter

import numpy as np
import torch

import streamload as sl

STEERING = {"straight": 0.0, "left": -1.0, "right": 1.0}


def write_logs(folder):
    """One row for each time step."""
    rng = np.random.default_rng(0)
    with sl.Writer(folder, format="parquet", shard_size="100kB") as writer:
        for drive in range(120):
            command = str(rng.choice(list(STEERING), p=[0.8, 0.1, 0.1]))
            for _ in range(rng.integers(20, 60)):
                sensors = rng.normal(STEERING[command], 0.5, 6).astype(np.float32)
                writer.write({"drive": drive, "command": command, "sensors": sensors, "steering": STEERING[command]})


def train(folder):
    loader = sl.Loader(
        sl.read(folder).windows(8, stride=2, by="drive"),
        sampler=sl.BalancedSampler(lambda window: window["command"][-1], 32),
        shuffle=True,
        dtype=torch.float32,
    )
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(8 * 6, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    losses, seen = [], Counter()
    for batch in loader:
        loss = torch.nn.functional.mse_loss(model(batch["sensors"])[:, 0], batch["steering"][:, -1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seen.update(commands[-1] for commands in batch["command"])
    print(f"loss fell from {losses[0]:.2f} to {losses[-1]:.2f}, on {dict(seen)}")


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write_logs(folder)
        train(folder)
