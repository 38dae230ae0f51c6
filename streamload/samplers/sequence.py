"""Batches of windows."""

from collections.abc import Sequence

from streamload.data.block import Key
from streamload.data.measure import By
from streamload.recipe import Recipe
from streamload.samplers.batch import BatchSampler, LastBatch
from streamload.transforms.windows import checked_windows


class SequenceSampler(BatchSampler):
    """Batches of `batch_size` windows of `size` steps. The options are those of `Dataset.windows`."""

    def __init__(
        self,
        size: int,
        *,
        batch_size: int,
        stride: int = 1,
        dilation: int = 1,
        along: Key | Sequence[Key] | None = None,
        by: By | None = None,
        partial: bool = False,
        last_batch: LastBatch = "normal",
    ) -> None:
        super().__init__(batch_size, last_batch=last_batch)
        self._windows = checked_windows(size, stride, dilation, along, by, partial)

    def prepare(self, data: Recipe) -> Recipe:
        return data.then(self._windows)
