"""`duration`, which lets a sampler measure encoded recordings in seconds."""

from dataclasses import dataclass

from streamload import arguments
from streamload.data.block import Key
from streamload.errors import FieldError


@dataclass(frozen=True)
class Duration:
    """A `by` that the loader answers itself, with the decoder that the data set has for the field."""

    field: Key

    def __call__(self, sample: object) -> float:
        raise FieldError(f"duration({self.field!r}) serves as a sampler's by= alone; elsewhere, store the seconds")


def duration(field: Key) -> Duration:
    """For a sampler's `by`: the seconds of an encoded recording, from its header.

    It follows the field's decoder, with its `root`, `offset` and `duration`. Where the samples have their durations in
    a field, as many manifests do, naming that field is faster.
    """
    return Duration(arguments.fields("field", field)[0])
