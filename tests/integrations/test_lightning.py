"""A run that Lightning resumes from any of its checkpoints trains on the batches that would have come."""

import pickle
import subprocess
import sys
from importlib import import_module

import pytest
import torch

import streamload as sl

lightning = pytest.importorskip("lightning.pytorch")
pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def sized(rows=8, batch_size=2, **options):
    return sl.Loader([{"id": i} for i in range(rows)], batch_size=batch_size, shuffle=True, **options)


def unsized(rows=8):
    kept = sl.wrap([{"id": i} for i in range(rows + 1)]).filter(lambda row: row["id"] > 0)
    return sl.Loader(kept, batch_size=2, shuffle=True)


def drop_in(rows=8, **options):
    return sl.DataLoader(range(rows), 2, True, generator=torch.Generator().manual_seed(rows), **options)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(8))


def module(loader, **options):
    return import_module("streamload.integrations.lightning").LoaderDataModule(loader, **options)


class OwnModule(lightning.LightningDataModule):
    def train_dataloader(self):
        return unsized()


DATA = {
    "sized": sized,
    "unsized": unsized,
    "steps": lambda: sized(10, steps=4),
    "drop-in": drop_in,
    "drop-in stream": lambda: sl.DataLoader(Stream(), 2),
    "dict": lambda: {"long": sized(), "short": sized(6), "drop-in": drop_in(4)},
    "unsized list": lambda: [unsized(6), unsized(), drop_in(4)],
    "own module": OwnModule,
    "module": lambda: module(unsized()),
    "counting module": lambda: module(unsized(), length=True),
}
RUNS = {
    "epochs": {},
    "limit": {"limit_train_batches": 3},
    "max_steps": {"max_epochs": None, "max_steps": 12},
    "validation": {"validates": True},
    "estimated steps": {"estimates": True},
    "reloading": {"reload_dataloaders_every_n_epochs": 1},
}


def plain(batch):
    return torch.utils._pytree.tree_map(torch.Tensor.tolist, batch)


def fit(data, checkpoint=None, *, folder=None, package=lightning, validates=False, estimates=False, **options):
    """The trainer, whose `seen` are the epoch and the batch of each step. It saves in `folder` wherever it can."""

    class Model(package.LightningModule):
        def training_step(self, batch):
            trainer.seen.append((self.current_epoch, plain(batch)))
            return self.weight.sum()

        def validation_step(self, batch):
            pass

        def val_dataloader(self):
            return [torch.zeros(1, 1)]

        def configure_optimizers(self):
            assert not estimates or trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters())

    class Saving(package.callbacks.Checkpoint):
        def on_train_batch_end(self, *_):
            trainer.save_checkpoint(folder / f"{trainer.global_step}-batch.ckpt")

        def on_validation_end(self, *_):
            trainer.save_checkpoint(folder / f"{trainer.global_step}-validation.ckpt")

        def on_train_epoch_end(self, *_):
            trainer.save_checkpoint(folder / f"{trainer.global_step}-epoch.ckpt")

    saving = {"callbacks": Saving()} if folder else {"enable_checkpointing": False}
    options = {"max_epochs": 3, "limit_val_batches": int(validates), "num_sanity_val_steps": 0, **options}
    (trainer := package.Trainer(**QUIET, **saving, **options)).seen = []
    (model := Model()).weight = torch.nn.Parameter(torch.zeros(1))
    trainer.fit(model, data, ckpt_path=checkpoint)
    return trainer


def check_every_checkpoint(make, folder, **options):
    unbroken = fit(make(), folder=folder, **options).seen
    assert {epoch for epoch, _ in unbroken} == {0, 1, 2}
    for path in sorted(folder.glob("[1-6]-*")):
        assert fit(make(), path, **options).seen == unbroken[int(path.name[0]) :], path.name


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("data", DATA)
@pytest.mark.sampled(2)
def test_every_checkpoint_resumes_exactly(data, run, tmp_path):
    check_every_checkpoint(DATA[data], tmp_path, **RUNS[run])


def test_the_package_pytorch_lightning_resumes_too(tmp_path):
    check_every_checkpoint(unsized, tmp_path, package=pytest.importorskip("pytorch_lightning"))


def test_workers_begin_a_resumed_epoch_with_its_own_order(tmp_path):
    def make():
        return sl.DataLoader(range(8), 2, sampler=torch.utils.data.DistributedSampler(range(8), 1, 0), num_workers=1)

    unbroken = fit(make(), folder=tmp_path, max_epochs=2).seen
    for name in ("4-batch", "4-epoch"):
        assert fit(make(), tmp_path / f"{name}.ckpt", max_epochs=2).seen == unbroken[4:]


@pytest.mark.parametrize("run", ["epochs", "reloading"])
@pytest.mark.parametrize("make", [sized, unsized])
def test_lightnings_epochs_are_the_loaders(make, run):
    loader = make()
    assert fit(make(), **RUNS[run]).seen == [(epoch, plain(batch)) for epoch in range(3) for batch in loader]


@pytest.mark.parametrize("data", ["sized", "unsized", "drop-in stream", "module"])
def test_a_checkpoint_that_is_saved_after_fit_goes_on_from_its_last_step(data, tmp_path):
    fit(DATA[data](), max_steps=2).save_checkpoint(tmp_path / "last.ckpt")
    unbroken, resumed = (fit(DATA[data](), path, max_steps=7).seen for path in (None, tmp_path / "last.ckpt"))
    assert [batch for _, batch in resumed] == [batch for _, batch in unbroken[2:]]


def test_the_batch_size_may_change_between_epochs(tmp_path):
    fit(sized(), folder=tmp_path, max_epochs=1)
    (expected := sized(batch_size=4)).set_epoch(1)
    seen = fit(sized(batch_size=4), tmp_path / "4-epoch.ckpt", max_epochs=2).seen
    assert seen == [(1, plain(batch)) for batch in expected]


def test_the_rest_of_an_epoch_is_whole_on_more_ranks(tmp_path, monkeypatch):
    before = fit(sized(24), folder=tmp_path, max_epochs=1).seen[:7]
    monkeypatch.setattr(lightning.Trainer, "world_size", 2)
    after = [fit(sized(24, ranks=sl.Ranks(rank, 2)), tmp_path / "7-batch.ckpt", max_epochs=1).seen for rank in (0, 1)]
    assert {i for _, batch in [*before, *after[0], *after[1]] for i in batch["id"]} == set(range(24))


@pytest.mark.parametrize("name", ["2-batch", "4-batch", "4-epoch"])
def test_a_checkpoint_of_the_released_data_module_resumes(name, tmp_path):
    unbroken, path = fit(DATA["module"](), folder=tmp_path).seen, tmp_path / f"{name}.ckpt"
    del (checkpoint := torch.load(path))["streamload"]
    for state in (checkpoint["LoaderDataModule"], *checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]):
        state["given"] = 0
    torch.save(checkpoint, path)
    assert fit(DATA["module"](), path).seen == unbroken[int(name[0]) :]


def test_other_loaders_leave_no_trace_in_a_checkpoint(tmp_path):
    fit(torch.utils.data.DataLoader(range(4)), folder=tmp_path, max_epochs=1)
    checkpoint = torch.load(tmp_path / "4-epoch.ckpt")
    assert "streamload" not in checkpoint and not checkpoint["callbacks"]


def test_a_trainer_can_be_pickled_for_spawned_ranks():
    callbacks = pickle.loads(pickle.dumps(lightning.Trainer(**QUIET))).callbacks
    assert [type(each).__name__ for each in callbacks].count("ResumeLoaders") == 1


def test_the_entry_point_imports_neither_torch_nor_the_package():
    code = "import sys, streamload_lightning; assert not {'torch', 'streamload'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
