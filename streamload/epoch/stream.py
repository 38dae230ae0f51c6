"""A data set's rows for one rank, read by read."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from streamload.concurrency.context import Run
from streamload.data.block import ROW, SHARD, SOURCE, Block, Describe
from streamload.data.columns import Indices
from streamload.dataset import Branch, Dataset
from streamload.epoch.position import Place
from streamload.samplers.pack import PackSampler
from streamload.samplers.sampler import Sampler
from streamload.sources.order import STRATA
from streamload.sources.source import Cursor, Settings, Supply
from streamload.transforms.chain import Chain, Portion, Weigh
from streamload.transforms.map import Map
from streamload.transforms.windows import Windows


@dataclass(slots=True)
class Read:
    portions: list[Portion]
    place: Place
    """Where reading goes on."""
    weight: float = 0.0
    order: Indices | None = None
    """How a mix interleaves the portions' rows."""
    repeats: bool = False


class Feed:
    """Of one source. Its places are cursors."""

    def __init__(
        self,
        data: Dataset,
        sampler: Sampler,
        prepare: Callable[[Block, Describe], Block],
        *,
        seed: int,
        shuffle: bool,
        pool: int,
    ) -> None:
        self.data = data
        self.supplies: list[Supply] = []
        self.chains: list[Chain] = []
        supplies = self.supplies

        # Functions that do not hold the feed, so that no cycle keeps a dropped loader's processes alive.
        def describe(origin: Indices) -> str:
            return supplies[int(origin[SOURCE])].describe(int(origin[SHARD]), int(origin[ROW]))

        def prepared(block: Block) -> Block:
            return prepare(block, describe)

        self.describe = describe
        for index, branch in enumerate(data.branches):
            settings = _settings(branch, index, len(data.branches), sampler, seed, shuffle, pool, prepared)
            supplies.append(branch.source.supply(settings))
            self.chains.append(Chain(supplies[-1], branch.steps, settings, describe))
        self.live = any(supply.live for supply in supplies)
        self.once = any(supply.once for supply in supplies)
        self.sharded = any(supply.sharded for supply in supplies)
        self.late = [mapper.step for chain in self.chains for mapper in chain.late]
        early = [step for chain in self.chains for step in chain.steps]
        self.costly = any(supply.costly for supply in supplies) or any(isinstance(step, Map) for step in early)
        self.premixed = all(supply.premixed for supply in supplies) and not any(isinstance(s, Windows) for s in early)

    def quick(self) -> bool:
        """A whole pool is read in a moment. Known once reading has begun."""
        return not self.costly and all(supply.quick() for supply in self.supplies)

    async def start(self, run: Run, epoch: int, rank: int, world: int) -> Place:
        return await self.supplies[0].start(run, epoch, rank, world)

    async def deal(self, run: Run, epoch: int, places: Sequence[Any], world: int) -> Sequence[Place]:
        return await self.supplies[0].deal(run, epoch, places, world)

    async def reads(self, run: Run, epoch: int, place: Any) -> AsyncGenerator[Read, None]:
        async with aclosing(self.chains[0].portions(run, epoch, place)) as portions:
            async for portion, cursor, weight in portions:
                yield Read([portion], cursor, weight)

    async def left(self, run: Run, epoch: int, place: Any) -> float | None:
        return await self.supplies[0].left(run, epoch, place)

    async def rows(self, run: Run, epoch: int, place: Any, *, cheaply: bool) -> int | None:
        if not all(step.keeps_rows for step in self.chains[0].steps):
            return None
        return await self.supplies[0].rows(run, epoch, place, cheaply=cheaply)

    def cursors(self, place: Any) -> list[tuple[Cursor, list[int]]]:
        """For each source: its cursor, and the coordinates of other blocks that the place needs."""
        return [(place, [])]

    def is_reweighted(self, place: Any) -> bool:
        return False

    def close(self) -> None:
        for chain in self.chains:
            chain.close()
            chain.supply.close()


def _settings(
    branch: Branch,
    index: int,
    sources: int,
    sampler: Sampler,
    seed: int,
    shuffle: bool,
    pool: int,
    prepare: Callable[[Block], Block],
) -> Settings:
    steps = [step for step in branch.steps if not isinstance(step, Weigh) and not step.late]
    block_bytes = min(2_000_000, max(pool // (2 * STRATA) // min(sources, 8), min(pool // 8, 4096)))
    if any(isinstance(step, Map) and not step.filters and not step.batched for step in steps):
        block_bytes = min(block_bytes, 250_000)  # Such a map often decodes, and its results are many times larger.
    slices = None
    if steps and isinstance(steps[0], Windows) and steps[0].along:
        slices = steps[0].stride, max(0, steps[0].span - steps[0].stride)
    elif not steps and isinstance(sampler, PackSampler) and sampler.split:
        slices = sampler.length, 0
    return Settings(
        index=index,
        seed=seed,
        shuffle=shuffle,
        pool=pool,
        block_bytes=max(256, block_bytes),
        block_rows=getattr(sampler, "batch_size", None) or 32,
        lanes=max(4, STRATA // sources),
        transformed=bool(steps),
        sequential=any(isinstance(step, Windows) and not step.along for step in steps),
        slices=slices,
        prepare=prepare,
    )
