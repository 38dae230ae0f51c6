"""A data module that can tell Lightning the length of any loader."""

from collections.abc import Iterator
from typing import Any

from lightning import LightningDataModule

from streamload import Loader
from streamload_lightning import holds_a_batch


class _Counted:
    """A loader whose length is its `count_batches`, or else unknown. The callback finds it by its attribute."""

    def __init__(self, loader: Loader, length: bool) -> None:
        self.streamload_loader, self.has_length = loader, length

    def __len__(self) -> int:
        if not self.has_length:
            raise TypeError("the loader has a length only with LoaderDataModule(length=True)")
        return self.streamload_loader.count_batches()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.streamload_loader)

    def state_dict(self, *, before_last: bool = False) -> dict[str, Any]:
        return {"loader": self.streamload_loader.state_dict(before_last=before_last)}

    def load_state_dict(self, state: dict[str, Any], *, strict: bool = True) -> None:
        self.streamload_loader.load_state_dict(state["loader"], strict=strict)


class LoaderDataModule(LightningDataModule):  # type: ignore[misc]
    """Give this to `Trainer.fit` for its `length`. A bare loader resumes just as well.

    Args:
        train: The training loader. It counts its own epochs.
        val: Any validation loaders.
        length: Tell Lightning the loader's `count_batches`, for its progress bar and `estimated_stepping_batches`.
            Where `len` is unknown, that reads each epoch once more.
    """

    def __init__(self, train: Loader, val: Any = None, *, length: bool = False) -> None:
        super().__init__()
        self._train, self._val = _Counted(train, length), val

    def train_dataloader(self) -> Any:
        if self.trainer and self._train.has_length:
            # Lightning stops an epoch at the length, and the next epoch may have another.
            self.trainer.reload_dataloaders_every_n_epochs = 1
        return self._train

    def val_dataloader(self) -> Any:
        return [] if self._val is None else self._val

    def state_dict(self) -> dict[str, Any]:
        # This is loaded before Lightning asks for the length, which must be that of the resumed epoch.
        return self._train.state_dict(before_last=bool(self.trainer) and holds_a_batch(self.trainer))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._train.load_state_dict(state_dict)
