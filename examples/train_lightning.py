"""Lightning, with a checkpoint that resumes the loader in the middle of an epoch. Needs `lightning`."""

import tempfile

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import streamload as sl


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.linear(batch["x"])[:, 0], batch["x"].sum(1))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def data():
    rows = [{"x": x} for x in torch.randn(512, 4, generator=torch.Generator().manual_seed(0))]
    return sl.Loader(rows, batch_size=16, shuffle=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        options = {"default_root_dir": folder, "logger": False, "max_epochs": 1, "devices": 1}
        saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=10, save_top_k=-1)
        lightning.Trainer(callbacks=[saving], **options).fit(Model(), data())
        resumed = lightning.Trainer(enable_checkpointing=False, **options)
        resumed.fit(Model(), data(), ckpt_path=f"{folder}/step=10.ckpt")
        print(f"resumed at step 10 and ended the epoch at step {resumed.global_step}")
