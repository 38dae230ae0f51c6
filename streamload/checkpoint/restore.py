"""Finds the position at which a rank begins a pass: a new epoch, its saved position, or its share of others'."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.concurrency.context import PassContext
from streamload.distributed.ranks import RankInfo
from streamload.engine.ledger import Position
from streamload.engine.remainder import Remainder
from streamload.engine.setup import Setup
from streamload.engine.sharing import common_end, may_be_counted, new_epoch, share_out
from streamload.engine.weights import has_other_weights, reweighted
from streamload.errors import StateError


def check_restorable(checkpoint: Checkpoint, ranks: RankInfo, setup: Setup) -> None:
    """Raises unless the checkpoint holds all that this rank needs in order to go on."""
    if not checkpoint.world_size:
        return
    if checkpoint.suits(ranks):
        reweighted = checkpoint.has_other_weights(setup.config.data)
        can_count_from_start = checkpoint.in_step and not checkpoint.changed and not reweighted
        if all(rank in checkpoint.ranks for rank in ranks.served) or can_count_from_start:
            return
    elif setup.traits.sharded:
        raise StateError(
            f"each rank has its own source, so a state of {checkpoint.world_size} ranks cannot serve {ranks.world_size}"
        )
    checkpoint.require_all_ranks()


async def restore(
    checkpoint: Checkpoint, setup: Setup, context: PassContext, ranks: RankInfo, *, equal_steps: bool
) -> Position:
    """This rank's position. With `equal_steps`, it has the step at which all ranks end, if that can be counted."""
    counts = equal_steps and may_be_counted(setup)
    wanted, everyone = range(ranks.world_size) if counts else [ranks.rank], list[Remainder]()
    if not checkpoint.suits(ranks):
        checkpoint = await resized(checkpoint, setup, context, ranks.world_size, wanted)
    if (position := checkpoint.ranks.get(ranks.rank)) is None:
        # It begins the epoch. If it lacks in a state, it passes over the steps that the other ranks have taken.
        everyone = await _unbegun(checkpoint, setup, context, checkpoint.first_epoch, ranks.world_size, wanted)
        start = everyone[wanted.index(ranks.rank)]._replace(earlier=checkpoint.earlier_of(ranks.rank))
        position = Position(start._replace(step=checkpoint.step_of(ranks.rank)), start)
    elif position.before is None:
        position = Position(position.rest._replace(earlier=checkpoint.earlier_of(ranks.rank)))
        everyone = [each.rest for each in checkpoint.ranks.values() if each]
    if counts and len(everyone) == ranks.world_size:
        # With a process group the ranks can also find their end as they go, so counting must be cheap. But a known
        # end changes how last batches are cut, and those of virtual ranks must be the same with a group and without.
        cheaply = ranks.group is not None and not setup.config.ranks.virtual
        end = await common_end(setup, context, everyone, ranks.uneven, cheaply=cheaply)
        rest, before, _ = position
        position = Position(rest._replace(end_step=end), before and before._replace(end_step=end))
    if has_other_weights(position.rest, setup.config.data):
        position = Position(reweighted(position.rest, setup.config.data))
    return position


async def _unbegun(
    checkpoint: Checkpoint, setup: Setup, context: PassContext, epoch: int, world_size: int, ranks: Sequence[int]
) -> list[Remainder]:
    """The shares of ranks that have not begun an epoch. Those in a state fit the others' in any release."""
    missing = [rank for rank in ranks if (epoch, rank) not in checkpoint.unbegun]
    made = dict(
        zip(missing, await new_epoch(setup, context, epoch, world_size, missing) if missing else [], strict=True)
    )
    return [made.get(rank) or checkpoint.unbegun[epoch, rank] for rank in ranks]


async def with_unbegun(checkpoint: Checkpoint, setup: Setup, context: PassContext) -> Checkpoint:
    """The checkpoint with the shares of all ranks that are not known to have begun the epochs that others have."""
    unbegun: dict[tuple[int, int], Remainder] = {}
    for epoch, ranks in lagging(checkpoint).items():
        found = await _unbegun(checkpoint, setup, context, epoch, checkpoint.world_size, ranks)
        unbegun |= {(epoch, rank): left for rank, left in zip(ranks, found, strict=True)}
    return replace(checkpoint, unbegun=unbegun)


def lagging(checkpoint: Checkpoint) -> dict[int, list[int]]:
    """For each epoch that some rank has begun, those that are not known to have."""
    latest = {rank: max(each.epoch for each in own.rest.epochs()) for rank, own in checkpoint.ranks.items() if own}
    ranks = range(checkpoint.world_size)
    found = {epoch: [rank for rank in ranks if latest.get(rank, -1) < epoch] for epoch in checkpoint.begun_epochs()}
    return {epoch: ranks for epoch, ranks in found.items() if ranks}


def by_epoch(checkpoint: Checkpoint) -> dict[int, dict[int, Remainder | None]]:
    """What each known rank has left of each epoch that is under way. It is None if unbegun, and not in the checkpoint.

    There are several such epochs only with `steps=`.
    """
    own = {
        rank: {each.epoch: each for each in left.rest.epochs()} if left else {}
        for rank, left in checkpoint.ranks.items()
    }
    found: dict[int, dict[int, Remainder | None]] = {}
    for epoch in checkpoint.begun_epochs():
        found[epoch] = {rank: each.get(epoch) or checkpoint.unbegun.get((epoch, rank)) for rank, each in own.items()}
        some = next(filter(None, [*found[epoch].values(), *(left for each in own.values() for left in each.values())]))
        shares = tuple(each._replace(order=each.order._replace(epoch=epoch)) for each in some.shares)
        finished = some._replace(epoch=epoch, shares=shares).finished()
        found[epoch] |= {rank: finished for rank, each in own.items() if min(each, default=epoch) > epoch}
    return found


def with_epochs(checkpoint: Checkpoint, epochs: Sequence[dict[int, Remainder]], step: int | None) -> Checkpoint:
    """The checkpoint in which each rank has its remainders of these epochs, at this step or else at its own."""
    ranks = {}
    for rank, left in epochs[0].items():
        own = checkpoint.step_of(rank) if step is None else step
        ranks[rank] = Position(left._replace(step=own, later=tuple(each[rank] for each in epochs[1:])))
    return replace(checkpoint, ranks=ranks, unbegun={}, changed=True)


async def resized(
    checkpoint: Checkpoint, setup: Setup, context: PassContext, world_size: int, ranks: Iterable[int]
) -> Checkpoint:
    """The checkpoint of these ranks among another number of them."""
    ranks, epochs = list(ranks), []
    with context.as_one_of(checkpoint.world_size):
        checkpoint = await with_unbegun(checkpoint, setup, context)
    for old in by_epoch(checkpoint).values():
        new = await share_out(setup, context, list(filter(None, old.values())), world_size, ranks)
        epochs.append(dict(zip(ranks, new, strict=True)))
    return replace(with_epochs(checkpoint, epochs, checkpoint.step), world_size=world_size, ahead=frozenset())
