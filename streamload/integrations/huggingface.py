"""A Hugging Face `Trainer` that trains on a loader, and resumes it from its own checkpoints."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch.distributed as dist
from transformers import DefaultFlowCallback, Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from streamload import Dataset, Loader, Ranks, StateError, StreamloadError
from streamload.integrations.hf_evaluation import Evaluation, batch_rows, from_all

_ALONE = object()
"""In place of a group: all ranks get the same data."""


class _Epochs:
    """All epochs as one stream, so that neither accumulation nor a resume depends on where one ends."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self.epoch_has_ended = False
        """It is set with an epoch's last batch, and stays set until the callback has seen it."""
        self.given = 0
        """The batches of the current epoch so far."""

    def __iter__(self) -> Iterator[Any]:
        empty = 0
        while empty < 2:  # A state from an epoch's very end gives one empty pass.
            batches, empty = iter(self._loader), empty + 1
            for batch in batches:
                self.given, empty = self.given + 1, 0
                if not batches.has_next():
                    self.given, self.epoch_has_ended = 0, True
                yield batch
            self.given = 0
        raise StreamloadError("the loader gives no batches")


class LoaderState(TrainerCallback, ExportableState):  # type: ignore[misc]
    """Keeps the loader's state in the checkpoint's `trainer_state.json`, and tells the trainer of epochs."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self.epochs = loader, _Epochs(loader)

    def state(self) -> dict[str, Any]:
        try:
            saved = self._loader.state_dict()
        except StateError:  # A live source has none.
            saved = None
        return {"args": {}, "attributes": {}, "loader": saved, "given": self.epochs.given}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.epochs.epoch_has_ended = False
        if not state.global_step:
            return
        if type(self).__name__ not in state.stateful_callbacks:
            raise StateError("the checkpoint has no loader state, as it was not saved by a LoaderTrainer")
        if (saved := state.stateful_callbacks[type(self).__name__])["loader"]:
            self._loader.load_state_dict(saved["loader"])
            self.epochs.given = saved.get("given", 0)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Makes the trainer, which sees a single stream, count the loader's epochs and act at their ends."""
        # Once an epoch has ended, the loader has the next one's number already.
        state.epoch = self._loader.epoch + (self._loader.progress if self.epochs.given else 0.0)
        ended, self.epochs.epoch_has_ended = self.epochs.epoch_has_ended, False
        if ended and not control.should_training_stop:  # At the very end, the trainer does this itself.
            DefaultFlowCallback().on_epoch_end(args, state, control)


class LoaderTrainer(Trainer):  # type: ignore[misc]
    """A `Trainer` whose `train_dataset` is a `Loader`. Its `eval_dataset`, and what `predict` takes, may be one.

    The loader sets the batch size. Without `max_steps`, its `count_batches` sets the schedule. Every key of a batch
    goes to the model, so leave other fields out with a rule of None.
    """

    def __init__(self, *args: Any, train_dataset: Loader | None = None, **options: Any) -> None:
        if isinstance(train_dataset, Dataset):
            raise TypeError("train_dataset must be a Loader, such as Loader(data, batch_size=8, shuffle=True)")
        super().__init__(*args, **options)
        if self.args.restore_callback_states_from_checkpoint:
            raise ValueError("restore_callback_states_from_checkpoint would replace the callback that holds the loader")
        self.loader = train_dataset
        self.args.ignore_data_skip = True
        self._evaluation: Evaluation | None = None
        self._loader_state = None if train_dataset is None else LoaderState(train_dataset)
        if self._loader_state:
            self.add_callback(self._loader_state)

    def _data_parallel_group(self) -> Any:
        """The ranks that get different data, where tensor or context parallelism makes those fewer than all."""
        mesh = getattr(self.accelerator, "torch_device_mesh", None)
        names = [name for name in getattr(mesh, "mesh_dim_names", None) or () if name.startswith("dp")]
        if mesh is None or math.prod(mesh[name].size() for name in names) == dist.get_world_size():
            return self._group_across_tensor_parallel() if mesh is None else None
        if not names:
            return _ALONE
        return mesh[names[0]].get_group() if len(names) == 1 else mesh[tuple(names)]._flatten().get_group()

    def _group_across_tensor_parallel(self) -> Any:
        """Without a mesh, tensor-parallel peers have consecutive ranks."""
        size = self.get_tp_size() if hasattr(self, "get_tp_size") and dist.is_initialized() else 1
        if size == 1:
            return None
        members = [list(range(first, dist.get_world_size(), size)) for first in range(size)]
        return dist.new_subgroups_by_enumeration(members)[0]  # type: ignore[no-untyped-call]

    @cached_property
    def _group(self) -> Any:
        return self._data_parallel_group()

    def _ranks_for(self, loader: Loader, **changes: Any) -> Ranks:
        """The loader's ranks, within the trainer's data-parallel group unless its user has chosen others."""
        own = loader.ranks
        chosen = {"rank": own.rank, "world_size": own.world_size, "group": own.group}
        if own.rank is None and own.group is None:
            chosen = {"rank": 0, "world_size": 1} if self._group is _ALONE else {"group": self._group}
        return Ranks(**{"uneven": own.uneven, "timeout": own.timeout, **chosen, **changes})

    def get_train_dataloader(self) -> Any:
        if self.loader is None or self._loader_state is None:
            raise ValueError("to train, give the trainer a Loader as its train_dataset")
        if self._group is not None:
            self.loader.ranks = self._ranks_for(self.loader)
        if self.args.max_steps < 0:
            batches = self.args.num_train_epochs * self.loader.count_batches()
            self.args.max_steps = math.ceil(batches / self.args.gradient_accumulation_steps)
        return self._loader_state.epochs

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        data = self.eval_dataset if data is None else data
        return data if isinstance(data, Loader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return test_dataset if isinstance(test_dataset, Loader) else super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(dataloader, Loader):
            return super().evaluation_loop(dataloader, *args, **options)
        if dataloader is self.loader and self.is_in_train:
            raise ValueError("a loader runs one pass at a time, so to evaluate on the training data, make a second one")
        original, exact = dataloader.ranks, self._ranks_for(dataloader, uneven="exact")
        # Of the ranks that have the same share, the first counts.
        shares = from_all(exact.team().rank)
        counts = shares.index(exact.team().rank) == (dist.get_rank() if dist.is_initialized() else 0)
        self._evaluation = evaluation = Evaluation(dataloader, counts)
        dataloader.ranks, self.gather_function = exact, evaluation.gather
        # The mean over a batch's own tokens needs no collective, and idle steps must not add to the others' counts.
        averaging, self.args.average_tokens_across_devices = self.args.average_tokens_across_devices, False
        try:
            with _as_batches_end(self, evaluation):
                output = super().evaluation_loop(evaluation, *args, **options)
        finally:
            dataloader.ranks, self.args.average_tokens_across_devices = original, averaging
            self.gather_function, self._evaluation = self.accelerator.gather_for_metrics, None
        return output._replace(num_samples=evaluation.rows)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        rows = batch_rows(inputs)
        loss, logits, labels = super().prediction_step(model, inputs, *args, **options)
        if self._evaluation and loss is not None:
            self._evaluation.loss_rows = rows
        return loss, logits, labels


@contextmanager
def _as_batches_end(trainer: LoaderTrainer, evaluation: Evaluation) -> Iterator[None]:
    """Tells `compute_metrics` which batch is the last, which the trainer knows only of Accelerate's own loaders."""
    compute = trainer.compute_metrics
    if compute is not None and trainer.args.batch_eval_metrics:
        trainer.compute_metrics = lambda prediction, compute_result: compute(
            prediction, compute_result=evaluation.is_last
        )
    try:
        yield
    finally:
        trainer.compute_metrics = compute
