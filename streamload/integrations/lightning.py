"""Lets a Lightning checkpoint resume a loader exactly."""

from collections.abc import Iterator, Mapping
from typing import Any

from streamload import Loader


class LightningLoader:
    """Give this to `Trainer.fit`, or return it from `train_dataloader`. The loader counts its own epochs.

    Args:
        length: Tell Lightning the loader's length, for its progress bar and `estimated_stepping_batches`.
            Lightning stops an epoch at that count, so unless the loader has `steps=`, a resume on more ranks
            would end its first epoch early.
    """

    def __init__(self, loader: Loader, *, length: bool = False) -> None:
        self.loader, self._length = loader, length
        self._reads_ahead = False
        self._given = self._restored = 0

    def __len__(self) -> int:
        if not self._length:
            raise TypeError("LightningLoader has a length only with length=True")
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        length = len(self) if self._length else None
        self._given, self._restored = self._restored, 0
        batches = iter(self.loader)
        for batch in batches:
            self._given += 1
            # Without a length, Lightning holds one batch that it has not trained on. With one, it never asks
            # for the end of the pass.
            self._reads_ahead = length is None
            if self._given == length and (extra := next(batches, None)) is not None:
                yield batch
                batch = extra
            yield batch
        self._reads_ahead, self._given = False, 0

    def state_dict(self) -> dict[str, Any]:
        given = 0 if self._length and self._given == len(self) else self._given
        return {"loader": self.loader.state_dict(before_last=self._reads_ahead), "given": given}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state["loader"])
        self._reads_ahead, self._restored = False, state["given"]
