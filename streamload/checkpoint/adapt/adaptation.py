"""Decides whether a checkpoint must be carried over, and does that for each epoch that it has begun."""

import json
from collections.abc import Callable
from contextlib import aclosing, closing
from dataclasses import replace

from streamload.checkpoint.adapt.changes import SourceChange, source_changes
from streamload.checkpoint.adapt.epoch import EpochAdapter
from streamload.checkpoint.adapt.former import FormerLoader
from streamload.checkpoint.adapt.report import Report
from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.identity import Identity, argument_differences
from streamload.checkpoint.reshard import positions_by_epoch
from streamload.checkpoint.reweight import has_other_weights
from streamload.concurrency.context import PassContext
from streamload.epoch.config import Config
from streamload.epoch.pools import Epoch
from streamload.errors import FieldError, ReplayError, StateError

_CHECKED_POOLS, _CHECKED_ROWS = 8, 20_000
"""Pools are made again until one of these is reached, to see whether a function has changed."""


async def adapt(
    checkpoint: Checkpoint, saved: Identity, identity: Identity, config: Config, context: PassContext
) -> tuple[Checkpoint, list[str]]:
    """The checkpoint from which this loader goes on, and sentences that say what differed and what that cost.

    The result is the same on all ranks, and is still for the old number of them.
    """
    changes = source_changes(saved, json.loads(json.dumps(identity)))
    report = Report(f"{phrase}." for phrase in argument_differences(saved, identity))
    report.add(*(sentence for change in changes for sentence in change.sentences))
    kept = (change.old if not change.other_data else None for change in changes if change.new is not None)
    carried = tuple(None if old is None else checkpoint.carried[old] for old in kept) if checkpoint.carried else ()
    checkpoint = replace(checkpoint, carried=carried)
    if not checkpoint.world_size:
        return checkpoint, report.sentences
    if unlisted := next((change for change in changes if change.unlisted), None):
        raise StateError(
            f"{unlisted.label} has other shards than the state, which is of version 1 and so does not list its own. "
            "Restore it with the same shards first, and save it again"
        )
    with closing(FormerLoader(checkpoint, saved, config, changes)) as former:

        def epochs(number: int) -> Epoch:
            return Epoch(number, former.stream(number), context, counted=False)

        comparable = former.can_replay and not any(each.has_removed or each.other_columns for each in changes)
        other_code = comparable and not await _pools_come_out_alike(checkpoint, epochs, config)
        if other_code:
            report.add("a function or the data gives other rows or batches than before.")
        needs_change = bool(report.sentences)
        _report_other_costs(checkpoint, config, changes, report)
        first = next(position for _, position in checkpoint.ranks.values() if position)
        if len(first.cursor.shares) == len(config.data.branches) and has_other_weights(first, config):
            report.add("the mix has other weights.")
        if needs_change:
            checkpoint = await _carry_over(checkpoint, former, epochs, config, changes, report, other_code)
    return checkpoint, report.finished()


def _report_other_costs(checkpoint: Checkpoint, config: Config, changes: list[SourceChange], report: Report) -> None:
    """Those that are known before any position is carried over."""
    if checkpoint.skip and report.sentences:
        report.add(f"{checkpoint.skip} batches are yet to be skipped, and they are batches of this loader.")
    if config.steps is not None and checkpoint.taken > config.steps:
        report.add(f"the pass has had {checkpoint.taken} steps, so it is over, and the next pass goes on from here.")
    for change in changes:
        if change.read_before:
            report.add_cost(
                f"{change.label} counts {change.read_before} as new, since the size or the source differs. "
                "What this epoch has delivered from there comes again."
            )


async def _pools_come_out_alike(checkpoint: Checkpoint, epochs: Callable[[int], Epoch], config: Config) -> bool:
    """Whether the first open pools can be made again. Any other that cannot is closed when its turn comes."""
    traits, rows = epochs(checkpoint.begun_epochs()[0]).stream.traits, 0
    if not traits.seekable:  # To read an iterable may move it on.
        return True
    ranks = [config.ranks.team().rank] if traits.sharded else sorted(checkpoint.ranks)
    positions = filter(None, (checkpoint.ranks[rank][1] for rank in ranks if rank in checkpoint.ranks))
    for position, pool in [(each, pool) for each in positions for pool in each.open_pools][:_CHECKED_POOLS]:
        try:
            async with aclosing(epochs(position.epoch)) as epoch:
                rows += len((await epoch.replay(pool)).rows)
        except (ReplayError, FieldError):
            return False
        if rows >= _CHECKED_ROWS:
            break
    return True


async def _carry_over(
    checkpoint: Checkpoint,
    former: FormerLoader,
    epochs: Callable[[int], Epoch],
    config: Config,
    changes: list[SourceChange],
    report: Report,
    other_code: bool,
) -> Checkpoint:
    ranks, endless = config.ranks.team(), config.steps is not None
    in_step, sharded = endless or ranks.uneven != "exact", any(each.source.sharded for each in config.data.branches)
    if ranks.rank not in checkpoint.ranks if sharded else in_step:
        checkpoint.require_all_ranks()
    old = await positions_by_epoch(checkpoint, epochs)
    first = min(old)
    if len(old) > 1 and not endless:
        report.add_cost(f"some ranks had begun epoch {first + 1}, which will begin anew.")
        old = {first: old[first]}
    new, cuts = [], {}
    for number, positions in old.items():
        with closing(EpochAdapter(checkpoint, former, epochs(number), config, changes, report)) as adapter:
            new.append(await adapter.positions(positions, other_code=other_code))
            cuts[number] = adapter.cuts()
    # What this rank has made of another's position would not fit that rank's own source.
    known = [ranks.rank] if sharded else list(checkpoint.ranks)
    own = {rank: new[0][rank]._replace(later_epochs=tuple(each[rank] for each in new[1:])) for rank in known}
    return replace(
        checkpoint,
        epoch=checkpoint.epoch if endless else first,
        first_epoch=first,
        taken=checkpoint.taken if endless else 0,
        in_step=in_step,
        resharded=True,
        ranks={rank: (position.step, position) for rank, position in own.items()},
        cuts=cuts,
        late_layout=(),
    )
