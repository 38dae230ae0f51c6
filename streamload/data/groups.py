"""The samples of one of a batch sampler's batches, which travel through the pipeline as a single row."""

from typing import Any

from streamload.data.columns import Indices


class Group(list[Any]):
    """A list of samples that knows where each came from. A user's function gets a plain copy."""

    def __init__(self, samples: list[Any], origin: Indices) -> None:
        super().__init__(samples)
        self.origin = origin
