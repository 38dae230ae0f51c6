"""Lets a Lightning checkpoint resume a loader exactly."""

from collections.abc import Iterator
from typing import Any

from lightning import LightningDataModule

from streamload import Loader


class _Passes:
    """A loader as Lightning iterates it, with a state that leaves out what Lightning has only read ahead."""

    def __init__(self, loader: Loader, length: bool) -> None:
        self._loader, self._length = loader, length
        self._reads_ahead = False
        self._given = self._restored = 0

    def __len__(self) -> int:
        if not self._length:
            raise TypeError("the loader has a length only with LoaderDataModule(length=True)")
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        length = len(self) if self._length else None
        self._given, self._restored = self._restored, 0
        batches = iter(self._loader)
        for batch in batches:
            # Without a length, Lightning holds one batch that it has not trained on. With one, it never asks
            # for the end of the pass.
            self._given, self._reads_ahead = self._given + 1, length is None
            if self._given == length:
                self._given = 0
                next(batches, None)
            yield batch
        self._reads_ahead, self._given = False, 0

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
        length: Tell Lightning the loader's length, for its progress bar and `estimated_stepping_batches`.
            Lightning stops an epoch at that count, so unless the loader has `steps=`, a resume on more ranks
            would end its first epoch early.
    """

    def __init__(self, train: Loader, val: Any = None, *, length: bool = False) -> None:
        super().__init__()
        self._train, self._val = _Passes(train, length), val

    def train_dataloader(self) -> Any:
        return self._train

    def val_dataloader(self) -> Any:
        return [] if self._val is None else self._val

    def state_dict(self) -> dict[str, Any]:
        return self._train.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._train.load_state_dict(state_dict)
