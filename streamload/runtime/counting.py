"""Answers `len(loader)` and `count_batches`."""

from collections.abc import Hashable
from contextlib import aclosing, closing
from dataclasses import replace
from functools import partial

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.restore import restore
from streamload.concurrency.context import PassContext
from streamload.distributed.ranks import RankInfo
from streamload.engine.setup import Setup
from streamload.engine.sharing import common_end, may_be_counted, new_epoch, steps_left
from streamload.runtime.blocking import result_of
from streamload.runtime.estimate import Estimator
from streamload.runtime.late.planner import LatePlanner
from streamload.runtime.late.steps import kept_batches
from streamload.runtime.schedule import restored_pools


class Lengths:
    """Counts an epoch's batches on a thread of its own, and remembers the latest count, as loops ask at every step."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._config = setup, setup.config
        self._planned: tuple[Hashable, int] = None, 0
        self._estimated: tuple[Hashable, float | None] = None, None
        self._key: Hashable = None
        self._sizes: Hashable = None
        self._length: int | None = None
        self._counted_for = -1

    def of(self, epoch: int, ranks: RankInfo, *, running: bool) -> int | None:
        """The batches of a whole epoch on this rank, if that is known without reading the rows."""
        if not may_be_counted(self._setup) or not all(each.keeps_rows for each in self._setup.late_steps):
            return None
        # A single rank has all the rows in every epoch. A list may have grown, but not for the pass that is running.
        key, sizes = (
            (epoch if ranks.world_size > 1 else 0, ranks.rank, ranks.world_size, ranks.turns),
            self._data_sizes(),
        )
        if self._key != key or (self._sizes != sizes and self._counted_for != (epoch if running else None)):
            self._length = result_of(partial(self._count, epoch, ranks), self._config.workers, self._config.timeout)
            self._key, self._sizes = key, sizes
        self._counted_for = epoch
        return self._length

    async def _count(self, epoch: int, ranks: RankInfo, context: PassContext) -> int | None:
        context.world_size = ranks.world_size
        everyone = await new_epoch(self._setup, context, epoch, ranks.world_size, _counted(ranks))
        if ranks.equal_steps:
            steps = [await common_end(self._setup, context, everyone, ranks.uneven, cheaply=False)] * ranks.turns
        else:
            steps = [await steps_left(self._setup, context, each, cheaply=False) for each in everyone]
        return None if None in steps else sum(filter(None, steps))

    def known(self, start: Checkpoint, ranks: RankInfo, *, running: bool) -> int | None:
        """The steps of the pass from a checkpoint, with those before it, if that takes no more planning."""
        is_changed = start.changed or not start.suits(ranks)
        if not is_changed and (length := self.of(start.epoch, ranks, running=running)) is not None:
            return length
        key, count = self._planned
        return count if key == self._key_of_pass(start, ranks) else None

    def planned(self, start: Checkpoint, ranks: RankInfo, *, running: bool, exact: bool) -> int:
        """See `Loader.count_batches`."""
        if (count := self.known(start, ranks, running=running)) is not None:
            return count
        config = self._config
        for branch in config.data.branches:
            if not branch.source.countable or config.data.stop == "never":
                what = "a mix with stop='never'" if branch.source.countable else repr(branch.source)
                raise TypeError(f"{what} cannot be counted, as it may have no end or no second reading; give steps=")
        if self._setup.traits.sharded and ranks.equal_steps:
            raise TypeError("each rank has its own source, so none can count the steps that all take; give steps=")
        if not exact and not config.data.branches[0].schedule and (count := self._estimate(ranks)) is not None:
            return count
        # A setup of its own leaves the pass's processes and iterators alone.
        with closing(Setup(config)) as own:
            count = result_of(partial(_planned_batches, own, start, ranks), config.workers)
        self._planned = self._key_of_pass(start, ranks), count
        return count

    def _estimate(self, ranks: RankInfo) -> int | None:
        sampler, key = self._config.sampler, (ranks.equal_steps, ranks.world_size, self._data_sizes())
        if self._estimated[0] != key:
            total: float | None = sampler.samples and sampler.count(sampler.samples)
            if not sampler.samples:
                with closing(Estimator(self._config, ranks)) as estimator:
                    total = result_of(estimator.batches, self._config.workers)
            self._estimated = key, total
        total = self._estimated[1]
        return (
            None
            if total is None
            else round(total / (1 if self._setup.traits.sharded else ranks.world_size)) * ranks.turns
        )

    def _data_sizes(self) -> Hashable:
        """What changes when a wrapped list grows."""
        return tuple(term for reader in self._setup.readers for term in reader.terms(None).values())

    def _key_of_pass(self, start: Checkpoint, ranks: RankInfo) -> Hashable:
        """All that a pass's plans depend on, beside the loader's arguments."""
        restored = (start.step, start.world_size) if start.restored else None
        earlier = start.earlier_of(ranks.rank) if self._config.data.branches[0].schedule else 0
        return start.epoch, restored, earlier, ranks.rank, ranks.world_size, ranks.turns, self._data_sizes()


def _counted(ranks: RankInfo) -> range:
    """The ranks on whose batches this process's number depends."""
    return range(ranks.world_size) if ranks.equal_steps else ranks.served


async def _planned_batches(setup: Setup, start: Checkpoint, ranks: RankInfo, context: PassContext) -> int:
    """The steps of the pass that begins at a checkpoint, with those before it. Equal steps take every rank's plans."""
    counts, sifts = [], ranks.equal_steps and setup.sifts_batches
    context.rank, context.world_size = ranks.rank, ranks.world_size
    if sifts and (end := (await restore(start, setup, context, ranks, equal_steps=True)).rest.end_step) is not None:
        return ranks.turns * end
    for rank in _counted(ranks):
        context.rank, context.world_size = rank, ranks.world_size
        position = await restore(start, setup, context, replace(ranks, rank=rank), equal_steps=False)
        planner, step = LatePlanner(setup, context, rank, ranks.world_size), position.rest.step
        counts.append(step if rank in start.ranks or not start.suits(ranks) else 0)
        async with aclosing(restored_pools(planner, position, lenient=start.lenient or sifts)) as pools:
            async for pool in pools:
                plans = range(max(0, counts[-1] and step - pool.before.step), len(pool.plans))
                counts[-1] += len(plans) if ranks.equal_steps else await kept_batches(context, pool, plans)
    return ranks.turns * (min if ranks.uneven == "drop" else max)(counts) if ranks.equal_steps else sum(counts)
