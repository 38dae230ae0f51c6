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
    if own.world_size not in (0, ranks.world_size) and _knows_its_ranks(setup, ranks):
        # It has taken no batch since a resize. Its state must fit those of the ranks that have.
        check_restorable(own, ranks, setup)
        own = _result(
            lambda context: resized(own, setup, context, ranks.world_size, range(ranks.world_size)),
            setup,
            ranks.world_size,
        )
    elif sync and own.world_size == sync.ranks.world_size > len(own.ranks) and own.step:
        records = sync.records_at(own.step, setup.config.timeout or sync.ranks.timeout)
        others = {rank: encoding.load_pool(encoding.unpack(each)).position(own.step) for rank, each in records.items()}
        own = replace(own, ranks={**others, **own.ranks})
    if setup.traits.sharded:
        return own
    known = {**unbegun, **own.unbegun}
    wanted = [(epoch, rank) for epoch, behind in lagging(own).items() for rank in behind]
    own = replace(own, unbegun={key: known[key] for key in wanted if key in known})
    return _result(partial(with_unbegun, own, setup), setup, own.world_size) if len(own.unbegun) < len(wanted) else own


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
    return ranks.world_size > 1 or setup.config.ranks.rank is not None
