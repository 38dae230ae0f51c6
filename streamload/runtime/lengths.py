"""Answers `len(loader)`."""

from collections.abc import Hashable

from streamload.concurrency.context import PassContext
from streamload.distributed.ranks import RankInfo
from streamload.epoch.length import count_batches, count_steps, may_be_counted
from streamload.epoch.pools import Epoch
from streamload.epoch.stream import RankStream
from streamload.errors import LoaderTimeoutError
from streamload.runtime.loop_thread import LoopThread
from streamload.stats import Counters


class Lengths:
    """Counts an epoch's batches on a thread of its own, and remembers the latest count, as loops ask at every step."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._key: Hashable = None
        self._sizes: Hashable = None
        self._length: int | None = None
        self._counted_for = -1

    def of(self, stream: RankStream, number: int, ranks: RankInfo, *, running: bool) -> int | None:
        """The batches of a whole epoch on this rank, if that is known without reading the rows."""
        if not may_be_counted(stream) or not all(each.keeps_rows for each in stream.late_maps):
            return None
        # A single rank has all the rows in every epoch. A list may have grown, but not for the pass that is running.
        key = stream.rules, number if ranks.world_size > 1 else 0, ranks.rank, ranks.world_size
        sizes = tuple(stream.readers[0].terms(None).values())
        if self._key != key or (self._sizes != sizes and self._counted_for != (number if running else None)):
            self._length = self._count(stream, number, ranks)
            self._key, self._sizes = key, sizes
        self._counted_for = number
        return self._length

    def _count(self, stream: RankStream, number: int, ranks: RankInfo) -> int | None:
        counts: list[int | None] = []
        errors: list[BaseException | None] = []

        async def count(context: PassContext) -> None:
            epoch = Epoch(number, stream, context)
            if ranks.uneven == "exact":
                start = await epoch.start(ranks.rank, ranks.world_size)
                counts.append(await count_batches(epoch, start, cheaply=False))
            else:
                counts.append(await count_steps(epoch, ranks, cheaply=False))

        timeout = stream.config.timeout
        thread = LoopThread(count, errors.append, workers=stream.config.workers, counters=self._counters)
        try:
            if not thread.wait(timeout):
                raise LoaderTimeoutError(f"the batches were not counted within timeout={timeout:g} s")
        finally:
            thread.stop()
        if errors[0] is not None:
            raise errors[0]
        return counts[0]
