"""Estimates how much of a pass was delivered, from how much of the data its pools have read."""

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.restore import restore
from streamload.concurrency.context import PassContext
from streamload.distributed.ranks import RankInfo
from streamload.engine.pools import Epoch
from streamload.engine.position import Position, StreamCursor
from streamload.engine.stream import RankStream
from streamload.runtime.blocking import result_of


class Progress:
    """Answers `Loader.progress` for one pass. It works only when it is asked, and then once for each pool."""

    def __init__(self, stream: RankStream, start: Checkpoint, ranks: RankInfo) -> None:
        self._stream, self._start, self._ranks = stream, start, ranks
        self._restored: tuple[Position, int] | None = None
        self._position: Position | None = None
        self._bounds: tuple[float, float] | None = None
        """The shares of the epoch before and after that position's open pools."""
        self._reached = 0.0

    def at(self, delivered: tuple[Position, int] | None) -> float | None:
        """The share at a position and step, or else at the pass's start. None if the data's size is unknown."""
        if not self._stream.traits.seekable and not self._stream.config.data.is_mix:
            return None
        position, step = delivered or self._restore()
        if position is not self._position:
            bounds = result_of(lambda context: self._measure(context, position), self._stream.config.workers)
            self._position, self._bounds = position, bounds
        if self._bounds is None:
            return None
        before, after = self._bounds
        batches = sum(pool.batches for pool in position.open_pools)
        left = sum(pool.undelivered.bit_count() for pool in position.open_pools) - (step - position.step)
        self._reached = max(self._reached, after - (after - before) * max(0, left) / max(1, batches))
        return self._reached

    def _restore(self) -> tuple[Position, int]:
        async def find(context: PassContext) -> tuple[Position, int]:
            def epochs(number: int) -> Epoch:
                return Epoch(number, self._stream, context, counted=False, lenient=self._start.lenient)

            return await restore(self._start, epochs, self._ranks, equal_steps=False)

        self._restored = self._restored or result_of(find, self._stream.config.workers)
        return self._restored

    async def _measure(self, context: PassContext, position: Position) -> tuple[float, float] | None:
        async def share(cursor: StreamCursor) -> float | None:
            sources = zip(self._stream.readers, cursor.sources, strict=True)
            shares = [await reader.share_read(context, position.epoch, own) for reader, own in sources]
            return 1.0 if cursor.exhausted else self._stream.share_of(shares)

        after = await share(position.cursor)
        before = await share(position.open_pools[0].cursor) if position.open_pools else after
        return None if before is None or after is None else (min(before, after), after)
