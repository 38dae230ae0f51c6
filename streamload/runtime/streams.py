"""A loader's streams: one for new epochs, and one for each restored epoch that was begun in another way."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.data import order_rules
from streamload.epoch.config import Config
from streamload.epoch.mixing import new_stream
from streamload.epoch.stream import RankStream
from streamload.sources.cut import Cut


class Streams:
    """Makes each stream when it is first needed, and keeps it, since a stream lives from pass to pass."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._made: dict[tuple[int, tuple[Cut, ...]], RankStream] = {}
        self.newest = self._under(order_rules.newest_version())

    def _under(self, version: int, cuts: tuple[Cut, ...] = ()) -> RankStream:
        if (version, cuts) not in self._made:
            self._made[version, cuts] = new_stream(self._config, order_rules.VERSIONS[version], cuts)
        return self._made[version, cuts]

    def of(self, checkpoint: Checkpoint, epoch: int) -> RankStream:
        """The stream for an epoch of the data, under the order rules and the cuts with which that was begun."""
        version, cuts = checkpoint.rules_of(epoch), checkpoint.cuts.get(epoch, ())
        return self._under(version, cuts if cuts and cuts != self._under(version).cuts() else ())

    def by_epoch(self, checkpoint: Checkpoint) -> Callable[[int], RankStream]:
        """The same for a pipeline. It makes no stream on that thread, and does not refer to this object."""
        kept = {epoch: self.of(checkpoint, epoch) for epoch in checkpoint.cuts}
        plain = {version: self._under(version) for _, version in checkpoint.rules}
        return lambda epoch: kept.get(epoch) or plain[checkpoint.rules_of(epoch)]

    def with_cuts(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint with the cuts of every epoch that its ranks have begun, and of none that they have ended."""
        begun = checkpoint.begun_epochs()
        cuts = {epoch: checkpoint.cuts.get(epoch) or self.of(checkpoint, epoch).cuts() for epoch in begun}
        return replace(checkpoint, cuts=cuts)

    def carry(self, carried: Sequence[str | None], *, besides: RankStream | None = None) -> None:
        """Sets each source's `SourceReader.carried`."""
        for stream in self._made.values():
            for reader, own in zip(stream.readers, carried if stream is not besides else (), strict=False):
                reader.carry(own)

    def close(self) -> None:
        for stream in self._made.values():
            stream.close()
