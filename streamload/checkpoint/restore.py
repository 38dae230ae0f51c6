"""Finds the position at which a rank begins: a new epoch, a saved place, or its share of other ranks' places."""

from collections.abc import Sequence
from contextlib import aclosing

import numpy as np

from streamload.checkpoint.state import Saved
from streamload.concurrency.context import Run
from streamload.distributed.ranks import Team
from streamload.epoch.mixing import MixFeed
from streamload.epoch.planning import Planner
from streamload.epoch.pools import Pools
from streamload.epoch.position import BLOCK, OFFSET, PLACE, Begun, MixCursor, Position, Waiting, from_bits, to_bits
from streamload.epoch.rows import both
from streamload.errors import StateError


def check_restorable(saved: Saved, team: Team, planner: Planner) -> None:
    if not saved.world:
        return
    missing = sorted(set(range(saved.world)) - saved.ranks.keys())
    if saved.world != team.world:
        if planner.feed.sharded:
            raise StateError(
                f"each rank has its own source, so a state of {saved.world} ranks cannot serve {team.world}"
            )
    elif team.rank not in missing or (saved.in_step and not saved.dealt and not _reweighted(saved, planner)):
        return
    if missing:
        raise StateError(
            f"the state lacks the place of rank {', '.join(map(str, missing[:8]))} of {saved.world}, as it was taken "
            "with uneven='exact' or without a process group; pass a list of every rank's state"
        )


def _reweighted(saved: Saved, planner: Planner) -> bool:
    return any(position and planner.feed.is_reweighted(position.place) for _, position in saved.ranks.values())


class Beginning:
    def __init__(self, planner: Planner, run: Run, team: Team, *, equal_epochs: bool) -> None:
        self._planner, self._feed, self._run, self._team = planner, planner.feed, run, team
        self._equal_epochs = equal_epochs and team.world > 1 and team.uneven != "exact"

    async def fresh(self, epoch: int, rank: int, world: int) -> Position:
        place = await self._feed.start(self._run, epoch, rank, world)
        return Position(epoch, 0, place, draws=self._share_of_draws(self._planner.sampler.samples, rank, world))

    def _share_of_draws(self, draws: int | None, rank: int, world: int) -> int | None:
        """In whole batches, so that only the last rank has a short one."""
        if draws is None:
            return None
        size = self._planner.sampler.least_rows()
        low, high = (min(draws, -(-draws // size) * each // world * size) for each in (rank, rank + 1))
        return high - low

    async def position(self, saved: Saved) -> tuple[Position, int]:
        """A position, and the step at or after it with which the pass begins."""
        rank, world = self._team.rank, self._team.world
        if saved.world not in (0, world):
            position = await self._resized(saved)
            step = position.step
        else:
            step, known = saved.ranks.get(rank, (saved.step, None))
            if known:
                position = known
            elif rank in saved.ranks:
                position, step = await self.fresh(saved.epoch, rank, world), 0
                position = _finished(position) if saved.ranks[rank][0] else position
            else:
                position = await self.fresh(saved.first_epoch, rank, world)
                position = position._replace(end=await self._end(position, None))
        if self._feed.is_reweighted(position.place):
            position = await self._with_new_weights(position.at(step))
        return position, step

    async def batches(self, position: Position, *, cheaply: bool) -> int | None:
        """How many batches a rank has left of its own, if that can be known without reading."""
        sampler = self._planner.sampler
        if sampler.count(0) is None:
            return None
        rows = position.draws
        if rows is None:
            if (rows := await self._feed.rows(self._run, position.epoch, position.place, cheaply=cheaply)) is None:
                return None
            rows += len(position.waiting.table) + sum(begun.rest for begun in position.begun)
        elif position.draws and (await self._feed.rows(self._run, position.epoch, position.place, cheaply=cheaply)) in (
            0,
            None,
        ):
            return None
        return (sampler.count(rows) or 0) + sum(begun.todo.bit_count() for begun in position.begun)

    async def steps(self, epoch: int, positions: Sequence[Position] | None, *, cheaply: bool) -> int | None:
        """The steps that all ranks take, from these positions or else from the epoch's start."""
        if self._feed.sharded and self._team.world > 1:
            return None
        counts = []
        for rank in range(self._team.world):
            position = positions[rank] if positions else await self.fresh(epoch, rank, self._team.world)
            if (count := await self.batches(position, cheaply=cheaply)) is None:
                return None
            counts.append(count)
        return min(counts) if self._team.uneven == "drop" else max(counts)

    async def _end(self, own: Position, positions: Sequence[Position] | None) -> int | None:
        if not self._equal_epochs or not all(supply.seeks for supply in self._feed.supplies):
            return None
        steps = await self.steps(own.epoch, positions, cheaply=self._team.group is not None)
        return None if steps is None else own.step + steps

    async def _resized(self, saved: Saved) -> Position:
        """Deals out what every old rank had left. With `steps` they may be in different epochs, so each is dealt."""
        known: list[dict[int, Position]] = []
        for rank in range(saved.world):
            step, position = saved.ranks[rank]
            if position is None:
                position = await self.fresh(saved.epoch, rank, saved.world)
                position = _finished(position) if step else position
            else:
                position = position.at(step)
            known.append({each.epoch: each for each in (position, *position.later)})
        dealt = []
        for epoch in range(min(map(min, known)), max(map(max, known)) + 1):
            old = [
                by_epoch[epoch] if epoch in by_epoch else await self.fresh(epoch, rank, saved.world)
                for rank, by_epoch in enumerate(known)
                if epoch >= min(by_epoch)
            ]
            dealt.append(await self._deal(epoch, old, saved.step))
        own, *later = (positions[self._team.rank] for positions in dealt)
        return own._replace(end=await self._end(own, dealt[0]), later=tuple(later))

    async def _deal(self, epoch: int, old: list[Position], step: int) -> list[Position]:
        world = self._team.world
        places = await self._feed.deal(self._run, epoch, [position.place for position in old], world)
        pools = [begun for each in old for begun in each.begun if (begun.todo or begun.rest) and not begun.borrowed]
        shares = _deal_batches(pools, world)
        waiting = [Waiting()] * world
        for index, rows in enumerate(each.waiting for each in old if len(each.waiting.table)):
            waiting[index % world] = both(waiting[index % world], rows)
        readers = [rank for rank in range(world) if not places[rank].exhausted] or [0]
        draws = None if old[0].draws is None else sum(each.draws or 0 for each in old)
        own_draws = {rank: self._share_of_draws(draws, index, len(readers)) for index, rank in enumerate(readers)}
        return [
            Position(
                epoch,
                step,
                places[rank],
                tuple(shares[rank]),
                waiting[rank],
                pools=max(each.pools for each in old),
                deals=1 + max(each.deals for each in old),
                layout=max((each.layout for each in old), key=len),
                draws=own_draws.get(rank, None if draws is None else 0),
            )
            for rank in range(world)
        ]

    async def _with_new_weights(self, position: Position) -> Position:
        """Gives the pooled rows that were not delivered back to their sources, as the old weights chose them."""
        assert isinstance(self._feed, MixFeed) and isinstance(position.place, MixCursor)
        unused, fills = position.waiting, self._planner.sampler.fills()
        async with aclosing(Pools(self._planner, self._run, position.epoch)) as pools:
            for begun in (begun for begun in position.begun if not begun.borrowed):
                planned = await pools.replay(begun)
                offsets = np.full(len(planned.rows), np.iinfo(np.int64).max)
                for plan in map(planned.plans.plan, from_bits(begun.todo).tolist()):
                    # Rows that fill a batch come last in it, and were given before.
                    count = len(plan.rows) - (plan.repeated if fills else 0)
                    np.minimum.at(offsets, plan.rows[:count], plan.packing.starts[:count] if plan.packing else 0)
                rows = np.flatnonzero(offsets < np.iinfo(np.int64).max)
                unused = both(unused, planned.rows.waiting(rows, offsets[rows]))
                if begun.rest:
                    unused = both(unused, planned.rest.waiting)
        heads, table = [], []
        for block in dict.fromkeys(unused.blocks):
            numbers = [number for number, each in enumerate(unused.blocks) if each == block]
            own = unused.table[np.isin(unused.table[:, BLOCK], numbers)]
            own = own[np.argsort(own[:, OFFSET], kind="stable")]
            own = own[np.unique(own[:, PLACE], return_index=True)[1]]
            if (whole := own[:, OFFSET] == 0).any():
                heads.append((*block, to_bits(own[whole, PLACE])))
            table.append(own[~whole])
        halves = np.concatenate([Waiting().table, *table])  # Partly packed rows go on where they were cut.
        used, halves[:, BLOCK] = np.unique(halves[:, BLOCK], return_inverse=True)
        return position._replace(
            place=self._feed.reweighted(position.place, heads),
            begun=(),
            waiting=Waiting(tuple(unused.blocks[number] for number in used), halves),
            deals=position.deals + 1,
            later=tuple([await self._with_new_weights(each) for each in position.later]),
        )


def _finished(position: Position) -> Position:
    place = position.place
    if isinstance(place, MixCursor):
        tracks = tuple(track._replace(cursor=track.cursor._replace(spans=(), stripes=())) for track in place.tracks)
        return position._replace(place=MixCursor(tracks, exhausted=True))
    return position._replace(place=place._replace(spans=(), stripes=()), draws=position.draws and 0)


def _deal_batches(pools: list[Begun], world: int) -> list[list[Begun]]:
    """Equal numbers of batches for each rank, from as few pools as can be, and of all sizes."""
    total, before = sum(begun.todo.bit_count() for begun in pools), 0
    shares: list[list[Begun]] = [[] for _ in range(world)]
    for begun in pools:
        plans = np.array(begun.order(0), np.int64)
        owners = (before + np.arange(len(plans))) * world // max(1, total)
        ranks = np.unique(owners).tolist() or [min(world - 1, before * world // max(1, total))]
        for rank in ranks:
            rest = begun.rest if rank == ranks[-1] else 0
            shares[rank].append(begun._replace(todo=to_bits(plans[owners == rank]), rest=rest))
        before += len(plans)
    return shares
