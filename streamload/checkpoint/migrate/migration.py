"""Turns each rank's old place into a remainder."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from streamload.checkpoint.changes import SourceChange
from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.identity import Identity
from streamload.checkpoint.migrate.counting import count_up_to, start_of
from streamload.checkpoint.migrate.decoding import decode
from streamload.checkpoint.migrate.former import Former
from streamload.checkpoint.migrate.pools import replay
from streamload.checkpoint.migrate.records import (
    BLOCK,
    INDEX,
    LEFTOVER,
    PACKED,
    Ledger,
    Named,
    OpenPool,
    Place,
    Stored,
    Unread,
)
from streamload.checkpoint.migrate.shares import Converter
from streamload.concurrency.context import PassContext
from streamload.data.columns import Indices
from streamload.engine.config import Config
from streamload.engine.ledger import Position
from streamload.engine.remainder import Remainder
from streamload.errors import FieldError, ReplayError, StateError


async def migrate(
    context: PassContext,
    states: Sequence[Mapping[str, Any]],
    saved: Identity,
    config: Config,
    changes: Sequence[SourceChange],
    costs: list[str] | None,
) -> Checkpoint:
    """The checkpoint in one state or in every rank's, for the saved sources, shards and number of ranks.

    Where it cannot be told whether rows were delivered, they come again and `costs` says so. Without, it raises.
    """
    stored, team = decode(states), config.ranks.team()
    kept = "epoch", "first_epoch", "step", "world_size", "in_step", "taken", "skip", "carried", "late_layout"
    checkpoint = Checkpoint(**{name: getattr(stored, name) for name in kept}, restored=True, lenient=costs is not None)
    if not stored.world_size:
        return checkpoint
    if unlisted := next((change for change in changes if change.unlisted), None):
        raise StateError(
            f"{unlisted.label} has other shards than the state, which is of version 1 and so does not list its own. "
            "Restore it with the same shards first, and save it again"
        )
    is_lacking = team.world_size == stored.world_size and team.rank not in stored.ranks
    from_start = is_lacking or not all(place for _, place in stored.ranks.values())
    context = replace(context, rank=team.rank)
    async with AsyncExitStack() as stack:

        @cache
        def former(epoch: int) -> Former:
            made = Former(context, stored, saved, config, changes, epoch, from_start=from_start)
            stack.push_async_callback(made.aclose)
            return made

        places = await _places(former, stored, team.rank, is_lacking)
        epochs: dict[int, list[Remainder]] = {rank: [] for rank in places}
        for epoch in sorted({place.epoch for own in places.values() for place in own}):
            in_epoch = {rank: place for rank, own in places.items() for place in own if place.epoch == epoch}
            for rank, rest in (await _remainders(former(epoch), in_epoch, costs)).items():
                epochs[rank].append(rest)
    ranks = {rank: Position(rest._replace(later=tuple(later))) for rank, (rest, *later) in epochs.items()}
    return replace(checkpoint, changed=True, ranks=ranks)


async def _places(
    former: Callable[[int], Former], stored: Stored, own: int, is_lacking: bool
) -> dict[int, list[Place]]:
    """Each rank's place at its step, and in each later epoch that any rank has begun."""
    places, some = {}, former(stored.places()[0].epoch)
    for rank, (step, place) in stored.ranks.items():
        if place and (rank == own or not some.sharded):  # Another rank's place would not fit this rank's own source.
            places[rank] = [place.at(step), *place.later]
        elif rank == own or not some.sharded:
            start = await start_of(former(stored.epoch), stored, rank)
            empty = tuple(cursor._replace(spans=(), stripes=()) for cursor in start.unread.cursors)
            places[rank] = [start._replace(unread=Unread(empty, True), draws=start.draws and 0) if step else start]
    if is_lacking and stored.in_step and not stored.resharded and some.can_replay:
        epoch, step = stored.first_epoch, 0
        while True:
            start = (await start_of(former(epoch), stored, own))._replace(step=step)
            place = await count_up_to(former(epoch), start, own, stored.world_size, stored.step)
            if not some.saved["steps"] or place.step in (step, stored.step):
                break
            epoch, step = epoch + 1, place.step
        places[own] = [place._replace(step=stored.step, end_step=stored.places()[0].end_step)]
    last = max(each.epoch for each in (*stored.places(), *(place for own in places.values() for place in own)))
    for rank, begun in places.items():
        begun += [await start_of(former(epoch), stored, rank) for epoch in range(begun[-1].epoch + 1, last + 1)]
    return dict(sorted(places.items()))


async def _remainders(former: Former, places: dict[int, Place], costs: list[str] | None) -> dict[int, Remainder]:
    closed, result = {}, {}
    for rank, place in places.items():
        closed[rank] = await _closed(former, place, costs)
        if len(places) > 1:
            former.forget()
    _keep_earliest_pieces(closed)
    has_draws = any(place.draws is not None for place in closed.values())
    for rank, place in closed.items():
        shares = [
            await Converter(former, source, costs).share(cursor, place.waiting)
            for source, cursor in enumerate(place.unread.cursors)
        ]
        former.forget()
        # Resharding has set what was served to 0. Only the sources' lead over each other matters.
        behind = min(0, *(share.served / share.weight for share in shares if share.weight))
        shares = [share._replace(served=max(0, round(share.served - behind * share.weight))) for share in shares]
        ended = place.unread.ended and not len(place.waiting.table) if former.saved["stop"] else shares[0].is_empty
        draws = (place.draws or 0) if has_draws else None
        rest = Remainder(place.epoch, tuple(shares), ended=ended, draws=draws, step=place.step, pools=1)
        # A rank that knows no other's place could not count the common end again.
        result[rank] = rest._replace(layout=place.layout, end_step=place.end_step)
    return result


async def _closed(former: Former, place: Place, costs: list[str] | None) -> Place:
    """The place with all the rows that it has taken from its cursors, and not delivered, among the waiting ones."""
    owed, unread, draws = [place.waiting], place.unread, place.draws
    for pool in place.open_pools:
        if pool.borrowed or not (pool.undelivered or pool.leftover):
            continue
        if not pool.undelivered and pool.leftover_rows:
            owed.append(pool.leftover_rows)
            continue
        # The only pool of its data, or one that every rank has, keeps all its rows to draw from.
        is_all = former.balances and pool.last and not pool.seed[4] and (pool.draws is not None or pool.world_size == 1)
        ledger = await _ledger(former, pool, costs, only_counts=is_all)
        if is_all or pool.draws is not None:
            counted = len(_undelivered(ledger, pool, leftover=False)) if ledger else None
            draws = (draws or 0) + (len(pool.undelivered) * former.sampler.least_rows() if counted is None else counted)
        if is_all:
            unread = pool.unread if unread.exhausted else unread
        elif ledger:
            owed.append(ledger.rows.take(_undelivered(ledger, pool, leftover=pool.leftover > 0)))
        elif pool.seed[3] == place.reshards:
            owed, unread = [*owed, pool.waiting], pool.unread
        else:  # What followed the pool was shared out since, so its cursors would bring other ranks' rows too.
            raise StateError(
                "the state was taken just after a change in the number of ranks, and its pools can neither be made "
                "again nor traced. Take a state some hundred steps later, or pass a list of every rank's state"
            )
    owed += [Named.of(source, *block) for source, cursor in enumerate(unread.cursors) for block in cursor.returned]
    return place._replace(unread=unread, open_pools=(), waiting=Named.joined(owed), draws=draws)


async def _ledger(former: Former, pool: OpenPool, costs: list[str] | None, *, only_counts: bool) -> Ledger | None:
    """The pool's own if that is exact. That of `BalancedSampler` has the draws, and not the rows that are left."""
    is_exact = pool.ledger and pool.ledger.summary_of in (None, pool.undelivered)
    if is_exact and (only_counts or not (former.is_balanced and former.replaces)):
        return pool.ledger
    try:
        if not former.can_replay:
            raise ReplayError
        return await replay(former, pool)
    except (ReplayError, FieldError):
        if costs is None:
            raise
    costs.append("a half-used pool of the state cannot be made again, so its samples may come again.")
    return pool.ledger


def _undelivered(ledger: Ledger, pool: OpenPool, *, leftover: bool) -> Indices:
    if ledger.summary_of is not None:
        return np.flatnonzero(ledger.plans)
    return np.flatnonzero(np.isin(ledger.plans, [*pool.undelivered, *[LEFTOVER] * leftover]))


def _keep_earliest_pieces(places: dict[int, Place]) -> None:
    """After resharding, several ranks may owe pieces of one packed row. The one with the earliest gets all the rest."""
    every = Named.joined([place.waiting for place in places.values()]).table
    if len(places) < 2 or not every[:, PACKED].any():
        return
    order = np.lexsort((every[:, PACKED], every[:, INDEX], every[:, BLOCK]))
    is_later = np.zeros(len(every), bool)
    is_later[order[1:]] = ~np.diff(every[order][:, [BLOCK, INDEX]], axis=0).any(axis=1)
    sizes = np.cumsum([len(place.waiting.table) for place in places.values()])
    for (rank, place), dropped in zip(list(places.items()), np.split(is_later, sizes), strict=False):
        places[rank] = place._replace(waiting=place.waiting.take(np.flatnonzero(~dropped)))
