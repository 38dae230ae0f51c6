"""The callback by which Lightning resumes streamload's loaders exactly.

Every `Trainer` loads it from an entry point, so it lies outside the package, which takes long to import. Lightning has
no public way to its training iterators, hence the private names. It touches none of them for other loaders alone.
"""

import sys
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

_KEY = "streamload"


def _callback(package: str) -> Any:
    """Lightning comes under two names, each with its own base class."""
    members = {"__reduce__": lambda _: (_callback, (package,))}
    return type("ResumeLoaders", (_Hooks, import_module(package).Callback), members)()


for_lightning = partial(_callback, "lightning.pytorch")
for_pytorch_lightning = partial(_callback, "pytorch_lightning")


def holds_a_batch(trainer: Any) -> bool:
    """Whether Lightning has taken a batch that it has not trained on, as it does where it knows no length."""
    return bool(getattr(trainer.fit_loop._data_fetcher, "batches", None))


def _all_loaders(trainer: Any) -> list[Any]:
    return getattr(getattr(trainer.fit_loop, "_combined_loader", None), "flattened", [])


def _ours(trainer: Any) -> Iterator[tuple[int, Any, bool]]:
    """Each training loader of streamload's, after its index among all, and whether it is the drop-in."""
    if sl := sys.modules.get("streamload"):
        for index, each in enumerate(_all_loaders(trainer)):
            if isinstance(loader := getattr(each, "streamload_loader", each), sl.Loader | sl.DataLoader):
                yield index, loader, isinstance(loader, sl.DataLoader)


def _with_states(trainer: Any) -> Iterator[tuple[int, Any, bool]]:
    """Like `_ours`, but as Lightning has them, and with their indices in its list of states."""
    loaders = _all_loaders(trainer)
    has_state = [hasattr(each, "state_dict") and hasattr(each, "load_state_dict") for each in loaders]
    return ((sum(has_state[:index]), loaders[index], is_drop_in) for index, _, is_drop_in in _ours(trainer))


def _states(checkpoint: dict[str, Any]) -> Any:
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader")


class _Hooks:
    """Lightning stores and loads the loaders' states itself. These hooks mend where that is not exact."""

    _loaded: Any = None
    """A checkpoint's states, until a batch is trained on."""
    _notes: dict[str, Any] | None = None
    """What `on_save_checkpoint` had added to that checkpoint."""
    _has_ended = _was_ahead = False

    def on_load_checkpoint(self, trainer: Any, _: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._loaded, self._notes = _states(checkpoint), checkpoint.get(_KEY)

    def on_train_start(self, trainer: Any, _: Any) -> None:
        self._has_ended = self._was_ahead = False
        if self._loaded and any(_ours(trainer)):
            self._resume(trainer)
        self._tell_drop_ins(trainer)

    def _resume(self, trainer: Any) -> None:
        loop, batches = trainer.fit_loop, trainer.fit_loop.epoch_loop.batch_progress
        # It leaves them at an epoch's end, and if `estimated_stepping_batches` has set up the data early.
        were_left, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
        if were_left and not self._notes:  # Without this callback, such states were not moved on to the next epoch.
            self._loaded = None
            return
        notes = self._notes or {"ended": batches.is_last_batch}
        self._has_ended, epochs = notes["ended"], loop.epoch_progress
        is_between_epochs = self._has_ended and epochs.current.processed == epochs.current.started
        if is_between_epochs and hasattr(loop, "on_iteration_done"):  # Older releases lack it.
            # Lightning would keep its first iterator, and may count on in the old epoch. Let it begin one as usual.
            self._load(trainer)
            loop.epoch_loop.reset()
            loop.epoch_loop.restarting = False
            for each in (loop, loop.epoch_loop):
                each.on_iteration_done()
            for count in (epochs.total, epochs.current):
                count.ready = count.completed = count.processed
            return
        if were_left:
            self._load(trainer)
            iter(loop._data_fetcher)
        if notes.get("cycled"):
            loop._combined_loader._iterator._consumed = notes["cycled"]
        if notes.get("length", loop.max_batches) != loop.max_batches and not self._has_ended:
            # Lightning ends the epoch at the new length, which would cut its rest short on more ranks.
            shift = batches.current.ready * notes["world_size"] // trainer.world_size - batches.current.ready
            vars(batches.current).update({name: count + shift for name, count in vars(batches.current).items()})

    def _load(self, trainer: Any) -> None:
        for index, loader, is_drop_in in _with_states(trainer):
            # Between epochs the data and the arguments may change, as they may for any loader under Lightning.
            loader.load_state_dict(self._loaded[index], strict=not self._has_ended)
            if is_drop_in and self._has_ended:
                loader._progress.leave_epoch()

    def _tell_drop_ins(self, trainer: Any, *, training: bool = True) -> None:
        for _, loader, is_drop_in in _ours(trainer):
            if is_drop_in:
                loader._progress.caller_is_ahead = training and trainer.num_training_batches == float("inf")

    def on_train_epoch_start(self, trainer: Any, _: Any) -> None:
        self._tell_drop_ins(trainer)
        for _, loader, is_drop_in in _ours(trainer):
            # After reloading the loaders, it drops the batch that it holds and calls `iter` again.
            if not is_drop_in and trainer.current_epoch and holds_a_batch(trainer):
                loader.set_epoch(loader.epoch)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._loaded, self._has_ended = None, False
        if any(_ours(trainer)) and trainer.is_last_batch:
            self._end_passes(trainer)

    def on_train_epoch_end(self, trainer: Any, _: Any) -> None:
        if not any(_ours(trainer)):
            return
        if self._loaded and self._has_ended:  # Only its validation was left, yet Lightning has read from the next.
            self._load(trainer)
        elif not self._has_ended and (trainer.is_last_batch or trainer.fit_loop._data_fetcher.done):
            self._end_passes(trainer)

    def _end_passes(self, trainer: Any) -> None:
        """Moves the loaders on to their next epochs. Lightning stops at a length or a limit without telling them."""
        self._has_ended = True
        for index, loader, is_drop_in in _ours(trainer):
            batches = trainer.fit_loop._combined_loader._iterator.iterators[index]
            if is_drop_in:
                loader._progress.leave_epoch()
            elif loader.progress < 1 or batches.has_next():
                loader.set_epoch(loader.epoch + 1)

    def on_train_end(self, trainer: Any, _: Any) -> None:
        self._was_ahead = any(_ours(trainer)) and holds_a_batch(trainer)  # For a checkpoint that is saved after `fit`.
        self._tell_drop_ins(trainer, training=False)

    def on_exception(self, trainer: Any, module: Any, _: BaseException) -> None:
        self.on_train_end(trainer, module)

    def on_save_checkpoint(self, trainer: Any, _: Any, checkpoint: dict[str, Any]) -> None:
        if not any(_ours(trainer)) or not _states(checkpoint):
            return
        if self._was_ahead or holds_a_batch(trainer):
            self._tell_drop_ins(trainer)
            for index, loader, is_drop_in in _with_states(trainer):
                state = loader.state_dict() if is_drop_in else loader.state_dict(before_last=True)
                _states(checkpoint)[index] = self._loaded[index] if self._loaded else state
            self._tell_drop_ins(trainer, training=not self._was_ahead)
        checkpoint[_KEY] = {
            "ended": self._has_ended,
            # Which of several loaders have run out and begun again. The epoch ends when all have.
            "cycled": list(getattr(trainer.fit_loop._combined_loader._iterator, "_consumed", ())),
            "length": trainer.num_training_batches,
            "world_size": trainer.world_size,
        }
