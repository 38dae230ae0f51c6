"""Answers `len(loader)` and `count_batches`."""

from collections.abc import Hashable
from contextlib import closing
from functools import partial

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.concurrency.context import PassContext
from streamload.distributed.ranks import RankInfo
from streamload.engine.length import count_batches, count_steps, may_be_counted
from streamload.engine.mixing import new_stream
from streamload.engine.pools import Epoch
from streamload.engine.stream import RankStream
from streamload.runtime.blocking import result_of
from streamload.runtime.estimate import Estimator
from streamload.runtime.planning_ahead import planned_batches


class Lengths:
    """Counts an epoch's batches on a thread of its own, and remembers the latest count, as loops ask at every step."""

    def __init__(self) -> None:
        self._planned: tuple[Hashable, int] = None, 0
        self._estimated: tuple[Hashable, float | None] = None, None
        self._key: Hashable = None
        self._sizes: Hashable = None
        self._length: int | None = None
        self._counted_for = -1

    def of(self, stream: RankStream, number: int, ranks: RankInfo, *, running: bool) -> int | None:
        """The batches of a whole epoch on this rank, if that is known without reading the rows."""
        if not may_be_counted(stream) or not all(each.keeps_rows for each in stream.late_maps):
            return None
        # A single rank has all the rows in every epoch. A list may have grown, but not for the pass that is running.
        key = stream.rules, stream.kept_cuts, number if ranks.world_size > 1 else 0, ranks.rank, ranks.world_size
        sizes = _sizes(stream)
        if self._key != key or (self._sizes != sizes and self._counted_for != (number if running else None)):
            self._length = self._count(stream, number, ranks)
            self._key, self._sizes = key, sizes
        self._counted_for = number
        return self._length

    def _count(self, stream: RankStream, number: int, ranks: RankInfo) -> int | None:
        async def count(context: PassContext) -> int | None:
            epoch = Epoch(number, stream, context)
            if ranks.uneven == "exact":
                return await count_batches(epoch, await epoch.start(ranks.rank, ranks.world_size), cheaply=False)
            return await count_steps(epoch, ranks, cheaply=False)

        return result_of(count, stream.config.workers, stream.config.timeout)

    def known(self, stream: RankStream, start: Checkpoint, ranks: RankInfo, *, running: bool) -> int | None:
        """The steps of the pass from a checkpoint, with those before it, if that takes no more planning."""
        if (
            not _is_resharded(start, ranks)
            and (length := self.of(stream, start.epoch, ranks, running=running)) is not None
        ):
            return length
        key, count = self._planned
        return count if key == _key_of_pass(stream, start, ranks) else None

    def planned(self, stream: RankStream, start: Checkpoint, ranks: RankInfo, *, running: bool, exact: bool) -> int:
        """See `Loader.count_batches`."""
        if (count := self.known(stream, start, ranks, running=running)) is not None:
            return count
        config = stream.config
        for branch in config.data.branches:
            if not branch.source.countable or config.data.stop == "never":
                what = "a mix with stop='never'" if branch.source.countable else repr(branch.source)
                raise TypeError(f"{what} cannot be counted, as it may have no end or no second reading; give steps=")
        if stream.traits.sharded and ranks.equal_steps:
            raise TypeError("each rank has its own source, so none can count the steps that all take; give steps=")
        if not exact and (count := self._estimate(stream, ranks)) is not None:
            return count
        # A stream of its own leaves the pass's processes and iterators alone.
        with closing(new_stream(config, stream.rules, stream.kept_cuts)) as own:
            count = result_of(partial(planned_batches, stream=own, start=start, ranks=ranks), config.workers)
        self._planned = _key_of_pass(stream, start, ranks), count
        return count

    def _estimate(self, stream: RankStream, ranks: RankInfo) -> int | None:
        config, sampler, key = (
            stream.config,
            stream.config.sampler,
            (ranks.equal_steps, ranks.world_size, _sizes(stream)),
        )
        if self._estimated[0] != key:
            total: float | None = sampler.samples and sampler.count(sampler.samples)
            if not sampler.samples:
                with closing(Estimator(config, stream.rules, ranks)) as estimator:
                    total = result_of(estimator.batches, config.workers)
            self._estimated = key, total
        total = self._estimated[1]
        return None if total is None else round(total / (1 if stream.traits.sharded else ranks.world_size))


def _sizes(stream: RankStream) -> Hashable:
    """What changes when a wrapped list grows."""
    return tuple(term for reader in stream.readers for term in reader.terms(None).values())


def _is_resharded(start: Checkpoint, ranks: RankInfo) -> bool:
    return start.resharded or start.world_size not in (0, ranks.world_size)


def _key_of_pass(stream: RankStream, start: Checkpoint, ranks: RankInfo) -> Hashable:
    """All that a pass's plans depend on, beside the loader's arguments."""
    restored = (start.step, start.world_size) if start.restored else None
    return stream.rules, stream.kept_cuts, start.epoch, restored, ranks.rank, ranks.world_size, _sizes(stream)
