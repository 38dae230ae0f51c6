"""Accelerate needs no adapter: register the loader, and do not `prepare` it. Needs `accelerate`.

Run it with `python` or `accelerate launch`. Give a folder to save there, and run it again to resume.
"""

import os
import sys
import tempfile

import torch
from accelerate import Accelerator

import streamload as sl


def train(folder):
    accelerator = Accelerator()
    data = [{"x": x} for x in torch.randn(512, 4, generator=torch.Generator().manual_seed(0))]
    loader = sl.Loader(data, batch_size=16, shuffle=True, device=accelerator.device)
    model = torch.nn.Linear(4, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    accelerator.register_for_checkpointing(loader)
    if os.path.isdir(folder) and os.listdir(folder):
        accelerator.load_state(folder)
    while loader.epoch < 2:
        for step, batch in enumerate(loader):
            loss = torch.nn.functional.mse_loss(model(batch["x"])[:, 0], batch["x"].sum(1))
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            if step % 10 == 0:
                accelerator.save_state(folder)
    accelerator.print(f"trained on {loader.stats().batches} batches")
    accelerator.end_training()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        train(sys.argv[1] if len(sys.argv) > 1 else scratch)
