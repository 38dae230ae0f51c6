"""The result of a save."""

from dataclasses import dataclass, field, replace
from typing import Any

from streamload.errors import StreamloadError
from streamload.formats.discovery.maker import ShardMaker
from streamload.formats.reader import ReadOptions
from streamload.formats.written.manifest import Record
from streamload.saving.parts import Skips
from streamload.sources.shards import ShardSource
from streamload.sources.source import Source
from streamload.stats import log
from streamload.storage.store import Store
from streamload.writing.place import Place


@dataclass
class Saved:
    """What a save has made."""

    place: Place
    records: list[Record] = field(default_factory=list)
    """It is empty on a rank that has ended before the others."""
    skips: Skips = field(default_factory=lambda: Skips(logs=True))
    was_finished: bool = False

    def checked(self) -> "Saved":
        """Itself, for a save that has ended. It raises if that has no sample, and tells how much was skipped."""
        if not self.records:
            kept = ", and it keeps its old shards" * any(name.startswith("part-") for name in self.place.names())
            skipped = "".join(f". All were skipped, the first as {first}" for first in self.skips.messages[:1])
            raise StreamloadError(f"the data set has no sample, so nothing was saved in {self.place}{kept}{skipped}")
        if (count := len(self.skips.messages)) > 1:
            log.warning("this run of the save in %s has skipped %d samples or damaged stretches", self.place, count)
        return self

    @property
    def source(self) -> Source:
        if not self.records:
            return _Unfinished(self.place)
        store = Store(filesystem=self.place.filesystem)
        maker = ShardMaker(store, None)  # Not `read`, which refuses the folder while another writer is adding to it.
        names = [record.name for record in self.records]
        shards = (replace(maker.shard(self.place.entry(store, name)), name=name) for name in names)
        return ShardSource(tuple(shards), store, ReadOptions())


@dataclass(frozen=True, eq=False, repr=False)
class _Unfinished(Source):
    place: Place
    sharded: bool = False

    def __repr__(self) -> str:
        return f"an unfinished save in {self.place}"

    def reader(self, settings: Any = None) -> Any:
        raise StreamloadError(
            f"other ranks were still writing to {self.place} when this one had saved its parts; call read on that "
            "folder once all have ended. With a process group, save waits for them"
        )

    def identity(self) -> dict[str, Any]:
        return self.reader()  # type: ignore[no-any-return]
