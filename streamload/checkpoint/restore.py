"""Finds the position at which a rank begins a pass: a new epoch, its saved position, or its share of others'."""

from collections.abc import Callable, Sequence

from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.reshard import reshard, saved_position
from streamload.checkpoint.reweight import has_other_weights, reweight
from streamload.distributed.ranks import RankInfo
from streamload.epoch.length import count_steps
from streamload.epoch.pools import Epoch
from streamload.epoch.position import Position
from streamload.epoch.stream import RankStream
from streamload.errors import StateError


def check_restorable(checkpoint: Checkpoint, ranks: RankInfo, stream: RankStream) -> None:
    """Raises unless the checkpoint holds all that this rank needs in order to go on."""
    if not checkpoint.world_size:
        return
    if checkpoint.world_size == ranks.world_size:
        reweighted = any(each and has_other_weights(each, stream.config) for _, each in checkpoint.ranks.values())
        can_count_from_start = checkpoint.in_step and not checkpoint.resharded and not reweighted
        if ranks.rank in checkpoint.ranks or can_count_from_start:
            return
    elif stream.traits.sharded:
        raise StateError(
            f"each rank has its own source, so a state of {checkpoint.world_size} ranks cannot serve {ranks.world_size}"
        )
    checkpoint.require_all_ranks()


async def restore(
    checkpoint: Checkpoint, epochs: Callable[[int], Epoch], ranks: RankInfo, *, equal_steps: bool
) -> tuple[Position, int]:
    """This rank's position, and the step at or after it with which the pass begins.

    With `equal_steps`, the position also gets the step at which all ranks end, if that can be counted ahead.
    """

    async def with_end(own: Position, everyone: Sequence[Position] | None) -> Position:
        epoch, steps = epochs(own.epoch), None
        if equal_steps and epoch.stream.traits.seekable:
            # With a process group the ranks can also find their end as they go, so counting must be cheap.
            steps = await count_steps(epoch, ranks, everyone, cheaply=ranks.group is not None)
        return own._replace(end_step=None if steps is None else own.step + steps)

    if checkpoint.world_size not in (0, ranks.world_size):
        everyone, *later = await reshard(checkpoint, epochs, ranks.world_size)
        own = everyone[ranks.rank]._replace(later_epochs=tuple(each[ranks.rank] for each in later))
        position, step = await with_end(own, everyone), checkpoint.step
    elif ranks.rank in checkpoint.ranks:
        position, step = await saved_position(checkpoint, epochs, ranks.rank)
    else:  # It begins the epoch, and passes over the steps that the other ranks have taken.
        own = await epochs(checkpoint.first_epoch).start(ranks.rank, ranks.world_size)
        position, step = await with_end(own, None), checkpoint.step
    if has_other_weights(position, epochs(position.epoch).stream.config):
        position = await reweight(position.at(step), epochs)
    # A pool that comes out differently is closed, so it must have lost its delivered batches by then.
    return position.at(step) if checkpoint.lenient and position.planned_step >= step else position, step
