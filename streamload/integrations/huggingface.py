"""Makes a Hugging Face `Trainer` train on a loader, and resume it from its own checkpoints."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch.distributed as dist
from transformers import DefaultFlowCallback, EvalPrediction, Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from streamload import Loader, Ranks, StateError, StreamloadError
from streamload.integrations import hf_sft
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
            raise StateError("the checkpoint has no loader state, as its trainer had no LoaderMixin")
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


class LoaderMixin(Trainer):  # type: ignore[misc]
    """Lets a subclass of `Trainer` take loaders. It comes first among the bases: `class T(LoaderMixin, SFTTrainer)`.

    `train_dataset` is a `Loader`. `eval_dataset`, its values if it is a dict, and what `predict` takes, may be one.
    The loader sets the batch size. Without `max_steps`, its `count_batches` sets the schedule. Every key of a batch
    goes to the model, so leave other fields out with a rule of None.
    """

    def __init__(self, *args: Any, train_dataset: Loader | None = None, **options: Any) -> None:
        if not isinstance(train_dataset, Loader | None):
            raise TypeError("train_dataset must be a Loader, such as Loader(data, batch_size=8, shuffle=True)")
        if any(isinstance(each, Loader) for each in args):
            raise TypeError("give loaders by keyword, as train_dataset= and eval_dataset=")
        self._is_sft = any(base.__name__ == "SFTTrainer" for base in type(self).__mro__)
        if self._is_sft:
            hf_sft.refuse_unused_options(args[1] if len(args) > 1 else options.get("args"), options)
            options["train_dataset"] = hf_sft.stand_in()
        super().__init__(*args, **options)
        self.train_dataset = None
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

    def _ranks_for(self, loader: Loader, *, to_evaluate: bool = False) -> Ranks:
        """The loader's ranks, within the trainer's data-parallel group unless its user has chosen others."""
        options = dict(vars(loader.ranks))
        if loader.ranks.rank is None and loader.ranks.group is None:
            options |= {"rank": 0, "world_size": 1} if self._group is _ALONE else {"group": self._group}
        if to_evaluate:
            options["uneven"] = "exact"
            options.pop("virtual", None)
        return Ranks(**options)

    def _prepare_dataset(self, dataset: Any, *args: Any, **options: Any) -> Any:
        """TRL tokenises and packs its data sets here."""
        is_ready = isinstance(dataset, Loader) or dataset is hf_sft.stand_in()
        return dataset if is_ready else super()._prepare_dataset(dataset, *args, **options)

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], *args: Any) -> None:
        """TRL asks its data sets for their columns here. A loader's batches are checked when they come."""
        others = {name: each for name, each in datasets.items() if not isinstance(each, Loader)}
        super()._reject_skip_prepare_without_labels(others, *args)

    def _prepare_inputs(self, inputs: Any) -> Any:
        inputs = super()._prepare_inputs(inputs)
        if self._is_sft:
            return hf_sft.completed(inputs, idle=bool(self._evaluation and self._evaluation.idle))
        config: Any = getattr(self.model, "config", None)
        caches = hasattr(config, "get_text_config") and getattr(config.get_text_config(), "use_cache", False)
        if caches and isinstance(inputs, Mapping) and "cu_seq_lens_q" in inputs:
            return {**inputs, "use_cache": False}  # With a cache, the samples of a packed row see each other.
        return inputs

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

    def evaluation_loop(
        self, dataloader: Any, description: str, prediction_loss_only: bool | None = None, *args: Any, **options: Any
    ) -> Any:
        if not isinstance(dataloader, Loader):
            return super().evaluation_loop(dataloader, description, prediction_loss_only, *args, **options)
        if dataloader is self.loader and self.is_in_train:
            raise ValueError("a loader runs one pass at a time, so to evaluate on the training data, make a second one")
        original, exact = dataloader.ranks, self._ranks_for(dataloader, to_evaluate=True)
        # Of the ranks that have the same share, the first counts.
        shares = from_all(exact.team().rank)
        counts = shares.index(exact.team().rank) == (dist.get_rank() if dist.is_initialized() else 0)
        only_loss = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        keeps_rows = not only_loss and (description == "Prediction" or not self.args.batch_eval_metrics)
        self._evaluation = evaluation = Evaluation(dataloader, counts=counts, sorts=keeps_rows)
        dataloader.ranks, self.gather_function = exact, evaluation.gather
        # The mean over a batch's own tokens needs no collective, and idle steps must not add to the others' counts.
        averaging, self.args.average_tokens_across_devices = self.args.average_tokens_across_devices, False
        try:
            with _metrics_of(self, evaluation):
                output = super().evaluation_loop(evaluation, description, prediction_loss_only, *args, **options)
        finally:
            dataloader.ranks, self.args.average_tokens_across_devices = original, averaging
            self.gather_function, self._evaluation = self.accelerator.gather_for_metrics, None
        joined = self.args.eval_do_concat_batches
        predictions, labels = evaluation.in_stored_order((output.predictions, output.label_ids), joined=joined)
        return output._replace(predictions=predictions, label_ids=labels, num_samples=evaluation.rows)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        rows = batch_rows(inputs)
        loss, logits, labels = super().prediction_step(model, inputs, *args, **options)
        if self._evaluation and loss is not None:
            self._evaluation.loss_rows = rows
        return loss, logits, labels


class LoaderTrainer(LoaderMixin, Trainer):  # type: ignore[misc]
    """A plain `Trainer` that takes loaders. See `LoaderMixin`."""


@contextmanager
def _metrics_of(trainer: LoaderMixin, evaluation: Evaluation) -> Iterator[None]:
    """Gives `compute_metrics` all rows in stored order, or tells it which batch is the last."""
    compute = trainer.compute_metrics

    def of_batch(prediction: Any, compute_result: bool) -> Any:
        # The trainer knows the end only of Accelerate's own loaders.
        return compute(prediction, compute_result=evaluation.is_last)

    def of_all(given: Any) -> Any:
        outputs = given.predictions, given.label_ids, given.inputs, given.losses
        return compute(EvalPrediction(*evaluation.in_stored_order(outputs, joined=trainer.args.eval_do_concat_batches)))

    if compute is not None:
        trainer.compute_metrics = of_batch if trainer.args.batch_eval_metrics else of_all
    try:
        yield
    finally:
        trainer.compute_metrics = compute
