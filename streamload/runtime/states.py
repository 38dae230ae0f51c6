"""Turns one rank's checkpoint into that of all ranks, and a stored state into a checkpoint."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from streamload.checkpoint import encoding, state
from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.identity import identify
from streamload.checkpoint.restore import check_restorable, lagging, resized, with_unbegun
from streamload.concurrency.context import PassContext
from streamload.distributed.ranks import RankInfo
from streamload.distributed.sync import silence
from streamload.engine.remainder import Remainder
from streamload.engine.setup import Setup
from streamload.runtime.blocking import result_of
from streamload.runtime.peers import Peers

T = TypeVar("T")


def joint_checkpoint(
    own: Checkpoint, setup: Setup, peers: Peers, unbegun: dict[tuple[int, int], Remainder]
) -> Checkpoint:
    """The place of all ranks, as far as it is known here. It may wait for the other ranks.

    `unbegun` is that of an earlier result, and spares working those shares out again.
    """
    sync, ranks = peers.sync, setup.config.ranks.team()
    if not own.suits(ranks) and _knows_its_ranks(setup, ranks):
        # It has taken no batch since a resize. Its state must fit those of the ranks that have.
        own = for_ranks(own, setup, ranks)
    elif sync and own.world_size == sync.ranks.world_size > len(own.ranks) and (own.step or own.ahead):
        steps = {rank: own.step_of(rank) for rank in range(own.world_size) if rank not in own.ranks}
        if behind := sync.behind(steps, timeout := setup.config.timeout or sync.ranks.timeout):
            raise silence(behind, own.step, timeout)
        pools = {rank: encoding.load_pool(encoding.unpack(each)) for rank, each in sync.records_at(steps).items()}
        others = {rank: pool.position(steps[rank]) for rank, pool in pools.items()}
        own = replace(own, ranks={**others, **own.ranks})
    if setup.traits.sharded:
        return own
    known = {**unbegun, **own.unbegun}
    wanted = [(epoch, rank) for epoch, behind in lagging(own).items() for rank in behind]
    own = replace(own, unbegun={key: known[key] for key in wanted if key in known})
    return _result(partial(with_unbegun, own, setup), setup, own.world_size) if len(own.unbegun) < len(wanted) else own


def for_ranks(start: Checkpoint, setup: Setup, ranks: RankInfo) -> Checkpoint:
    """The checkpoint, shared out anew among all these ranks."""
    check_restorable(start, ranks, setup)
    size = ranks.world_size
    return _result(lambda context: resized(start, setup, context, size, range(size)), setup, size)


def loaded_checkpoint(given: Any, setup: Setup, *, strict: bool) -> tuple[Checkpoint, list[str]]:
    """A state's checkpoint, with what differed from this loader and what that cost."""
    loading, ranks = state.Loading(given, identify(setup.config), strict=strict), setup.config.ranks.team()
    start, report = (
        _result(partial(loading.adapted, setup), setup, ranks.world_size)
        if loading.needs_data
        else (loading.checkpoint(), [])
    )
    if _knows_its_ranks(setup, ranks):
        check_restorable(start, ranks, setup)
    return start, report


def _result(work: Callable[[PassContext], Awaitable[T]], setup: Setup, world_size: int) -> T:
    async def run(context: PassContext) -> T:
        context.world_size = world_size
        return await work(context)

    return result_of(run, setup.config.workers, setup.config.timeout)


def _knows_its_ranks(setup: Setup, ranks: RankInfo) -> bool:
    """Otherwise the process group may be yet to come."""
    return ranks.world_size > ranks.turns or setup.config.ranks.rank is not None
