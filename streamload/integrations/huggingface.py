"""A Hugging Face `Trainer` that trains on a loader, and resumes it from its own checkpoints."""

import math
from collections.abc import Iterator
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from streamload import Loader, StateError, StreamloadError


class _Epochs:
    """All epochs as one stream, so that neither accumulation nor a resume depends on where one ends."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        empty = 0
        while empty < 2:  # A state from an epoch's very end gives one empty pass.
            empty += 1
            for batch in self._loader:
                empty = 0
                yield batch
        raise StreamloadError("the loader gives no batches")


class LoaderState(TrainerCallback, ExportableState):  # type: ignore[misc]
    """Keeps the loader's state in the checkpoint's `trainer_state.json`."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def state(self) -> dict[str, Any]:
        try:
            return {"args": {}, "attributes": {}, "loader": self._loader.state_dict()}
        except StateError:  # A live source has none.
            return {"args": {}, "attributes": {}, "loader": None}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not state.global_step:
            return
        if type(self).__name__ not in state.stateful_callbacks:
            raise StateError("the checkpoint has no loader state, as it was not saved by a LoaderTrainer")
        if saved := state.stateful_callbacks[type(self).__name__]["loader"]:
            self._loader.load_state_dict(saved)


class LoaderTrainer(Trainer):  # type: ignore[misc]
    """A `Trainer` whose `train_dataset` is a `Loader`, and whose `eval_dataset` may be one.

    The loader sets the batch size. Give `max_steps` unless the loader has a length. Every key of a batch goes to
    the model, so leave other fields out with a rule of None.
    """

    def __init__(self, *args: Any, train_dataset: Loader, **options: Any) -> None:
        super().__init__(*args, **options)
        if self.args.restore_callback_states_from_checkpoint:
            raise ValueError("restore_callback_states_from_checkpoint would replace the callback that holds the loader")
        self.loader = train_dataset
        self.args.ignore_data_skip = True
        self.add_callback(LoaderState(train_dataset))

    def get_train_dataloader(self) -> Any:
        if self.args.max_steps < 0:
            batches = self.args.num_train_epochs * len(self.loader)
            self.args.max_steps = math.ceil(batches / self.args.gradient_accumulation_steps)
        return _Epochs(self.loader)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset or self.eval_dataset
        return data if isinstance(data, Loader) else super().get_eval_dataloader(eval_dataset)
