"""Runs one trainer unbroken, then again from checkpoints of that run, and notes the samples of each step."""

import json
import os
import sys
from pathlib import Path

import torch

import streamload as sl

folder = Path(sys.argv[1])
ROWS = [{"id": i, "x": [float(i)] * (1 + i % 5)} for i in range(64)]


def loader(counted=False):
    data = ROWS if counted else sl.wrap(ROWS).filter(lambda row: row["id"] >= 8)
    return sl.Loader(data, sampler=sl.BucketSampler("x", batch_size=4), shuffle=True, pool=2000, dtype=torch.float32)


def drop_in():
    rows = [{"id": i, "x": torch.tensor([i], dtype=torch.float64)} for i in range(64)]
    return sl.DataLoader(rows, 4, True, dtype=torch.float32)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def forward(self, id, x):
        assert x.dtype == torch.float32
        self.seen.append(id.tolist())
        return {"loss": (x.mean() * self.weight - 1).square().sum() * 1e-4}


def with_lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from streamload.integrations.lightning import LoaderDataModule

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(kind, checkpoint=None):
        place, module = folder / kind, Module()
        callbacks = [
            ModelCheckpoint(place, "{step}", every_n_train_steps=1, save_top_k=-1),
            ModelCheckpoint(place, "{epoch}", every_n_epochs=1, save_top_k=-1),
        ]
        saving = {"enable_checkpointing": False} if checkpoint else {"callbacks": callbacks}
        saving |= {"limit_train_batches": 5} if "limit" in kind else {}
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=3,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **saving,
        )
        path = checkpoint and place / f"{checkpoint}.ckpt"
        data = drop_in() if "drop-in" in kind else LoaderDataModule(loader())
        if "bare" in kind:
            data = loader(counted="length" in kind)
        if kind == "budget":  # Its epochs differ in length, and each must still be whole.
            budget = sl.Loader(
                ROWS, sampler=sl.BucketSampler("x", max_tokens=13), shuffle=True, pool=1500, dtype=torch.float32
            )
            data = LoaderDataModule(budget, length=True)
        trainer.fit(module, data, ckpt_path=path)
        return module.model.seen

    runs = []
    for kind in ("bare", "bare, length", "budget", "limit", "drop-in", "drop-in, limit"):
        unbroken = fit(kind)
        resumed = {step: fit(kind, f"step={step}") for step in (3, 5, 7, 8, 11)}
        epoch_end = torch.load(folder / kind / "epoch=1.ckpt")["global_step"]
        runs.append([unbroken, {**resumed, epoch_end: fit(kind, "epoch=1")}])
    return runs


def with_accelerate():
    from accelerate import Accelerator

    def fit(step=None):
        accelerator, own, model = Accelerator(cpu=True), loader(), Model()
        prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        accelerator.register_for_checkpointing(own)
        if step:
            accelerator.load_state(folder / str(step))
        while own.epoch < 2:
            for batch in own:
                accelerator.backward(prepared(**batch)["loss"])
                optimizer.step()
                if not step:
                    accelerator.save_state(folder / str(len(model.seen)))
        accelerator.wait_for_everyone()
        return model.seen

    return [[fit(), {step: fit(step) for step in (3, 7, 8, 11)}]]


result = globals()[f"with_{sys.argv[2]}"]()
(folder / f"rank-{os.environ['RANK']}.json").write_text(json.dumps(result))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
