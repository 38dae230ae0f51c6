"""`Dataset.probe`: a map that adds what the headers of media files tell."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamload.concurrency.context import PassContext
from streamload.data.block import Block, Describe, Key
from streamload.data.columns import Column, Fixed, Objects
from streamload.errors import ShardError
from streamload.media.decoder import Decoder, Header
from streamload.sources.source import Source
from streamload.transforms.decode import without
from streamload.transforms.decode_job import Work
from streamload.transforms.map import Map
from streamload.transforms.media_jobs import MediaJobs

_TYPES = {"height": np.int64, "width": np.int64, "seconds": np.float64}


@dataclass(frozen=True, kw_only=True)
class Probe(Map):
    """`Dataset.probe` among a data set's transforms. To all but its runner, it is a map like any other."""

    decoders: tuple[tuple[Key, Decoder], ...]
    function: Callable[..., Any] = Header
    filters: bool = False
    batched: bool = False
    random: bool = False
    processes: int = 0
    executor: None = None
    concurrency: int = 1
    late: bool = False

    def identity(self) -> str:
        fields = [f"{name}={type(decoder).__name__}" for name, decoder in self.decoders]
        return f"probe({', '.join([*fields, *['skip'] * self.skip])})"


class Prober:
    """A `Probe` as one loader runs it on one source."""

    def __init__(self, transform: Probe, source: Source, describe: Describe) -> None:
        self.transform, self._describe = transform, describe
        self._jobs = MediaJobs(source, dict(transform.decoders).values(), describe, skip=transform.skip)

    async def apply(self, context: PassContext, epoch: int, block: Block) -> tuple[Block, list[str], int]:
        """The rows with their new fields, and a message for each row that was skipped."""
        if not len(block):
            return block, [], 0
        block, failures = block.by_field(self._describe), dict[int, ShardError]()
        names = dict[Key, Key](enumerate(getattr(block.form, "_fields", ())))  # A tuple becomes a dict.
        columns = {names.get(key, key): column for key, column in (block.columns or {}).items()}
        for name, decoder in self.transform.decoders:
            headers, failed = await self._jobs.headers(context, block, name, decoder, self._work(decoder))
            columns |= {f"{name}_{member}": _column(headers, member) for member in decoder.probed}
            failures |= failed
        return without(replace(block, columns=columns, form=dict), dict(sorted(failures.items())))

    def _work(self, decoder: Decoder) -> Work:
        return Work(decoder.headers_together, lambda encoded, *_: decoder.header(encoded), list, self.transform.skip)

    def close(self) -> None:
        """It holds nothing."""


def _column(headers: list[Any], member: str) -> Column:
    """One member of each row's header, or an array of them for a list of files. A row that failed has None."""
    place, dtype = Header._fields.index(member), _TYPES[member]
    if list not in map(type, headers):
        return Fixed(np.array([each[place] if each else 0 for each in headers], dtype))
    lists = (each if isinstance(each, list) else [each] if each else [] for each in headers)
    return Objects([np.array([header[place] for header in own], dtype) for own in lists])
