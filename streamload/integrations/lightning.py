"""Lets a Lightning checkpoint resume a loader exactly."""

from collections.abc import Iterator
from typing import Any

from lightning import LightningDataModule

from streamload import Loader


class _Passes:
    """A loader as Lightning iterates it, with a state that leaves out what Lightning has only read ahead."""

    def __init__(self, loader: Loader, length: bool) -> None:
        self._loader, self._length = loader, length
        self.limit: int | None = None
        """The trainer's `limit_train_batches`, if that is a count. Lightning takes it for a length."""
        self._reads_ahead = False
        self._given = self._restored = 0

    def __len__(self) -> int:
        if not self._length:
            raise TypeError("the loader has a length only with LoaderDataModule(length=True)")
        return self._loader.count_batches()

    def __iter__(self) -> Iterator[Any]:
        length = min([each for each in (len(self) if self._length else None, self.limit) if each], default=None)
        self._given, self._restored = self._restored, 0
        batches = iter(self._loader)
        for batch in batches:
            # Without a length, Lightning holds one batch that it has not trained on. With one, it never asks
            # for the end of the pass.
            self._given, self._reads_ahead = self._given + 1, length is None
            if self._given == length:
                self._given = 0
                self._end_pass(batches)
            yield batch
        self._reads_ahead, self._given = False, 0

    def _end_pass(self, batches: Any) -> None:
        """Moves the loader on to its next epoch, as Lightning will ask for no more of this one."""
        if self.limit and (not self._length or self.limit < len(self)):
            epoch = self._loader.epoch
            batches.close()
            self._loader.set_epoch(epoch + 1)
        else:
            next(batches, None)

    def state_dict(self) -> dict[str, Any]:
        return {"loader": self._loader.state_dict(before_last=self._reads_ahead), "given": self._given}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loader.load_state_dict(state["loader"])
        self._reads_ahead, self._restored = False, state["given"]


class LoaderDataModule(LightningDataModule):  # type: ignore[misc]
    """Give this to `Trainer.fit`. Lightning restores a bare loader's state only in the middle of an epoch.

    Args:
        train: The training loader. It counts its own epochs.
        val: Any validation loaders.
        length: Tell Lightning the loader's `count_batches`, for its progress bar and `estimated_stepping_batches`.
            Where `len` is unknown, that reads each epoch once more.
    """

    def __init__(self, train: Loader, val: Any = None, *, length: bool = False) -> None:
        super().__init__()
        self._train, self._val = _Passes(train, length), val
        self._has_length = length

    def train_dataloader(self) -> Any:
        if self.trainer and self._has_length:
            # Lightning stops an epoch at the length, and the next epoch may have another.
            self.trainer.reload_dataloaders_every_n_epochs = 1
        limit = self.trainer.limit_train_batches if self.trainer else None
        self._train.limit = limit if type(limit) is int else None
        if type(limit) is float and limit < 1 and self._has_length:
            self._train.limit = int(len(self._train) * limit)
        return self._train

    def val_dataloader(self) -> Any:
        return [] if self._val is None else self._val

    def state_dict(self) -> dict[str, Any]:
        return self._train.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._train.load_state_dict(state_dict)
