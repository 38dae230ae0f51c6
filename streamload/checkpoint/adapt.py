"""Carries a checkpoint over to a loader with other data or arguments, for `load_state_dict(strict=False)`.

A remainder does not depend on the sampler, the sizes or the functions, so most changes only close the open pools.
"""

from contextlib import aclosing
from dataclasses import replace

import numpy as np

from streamload.checkpoint.adapt_source import SourceAdapter
from streamload.checkpoint.changes import SourceChange
from streamload.checkpoint.checkpoint import Checkpoint
from streamload.checkpoint.identity import Identity, argument_differences
from streamload.checkpoint.report import Report
from streamload.checkpoint.restore import by_epoch, with_epochs
from streamload.concurrency.context import PassContext
from streamload.data.columns import Array
from streamload.engine.planner import Planner
from streamload.engine.remainder import Remainder
from streamload.engine.setup import Setup
from streamload.engine.sharing import new_epoch, share_of_draws
from streamload.engine.weights import has_other_weights, reweighted
from streamload.errors import FieldError, ReplayError, StateError


async def adapt(
    checkpoint: Checkpoint,
    saved: Identity,
    identity: Identity,
    changes: list[SourceChange],
    setup: Setup,
    context: PassContext,
    costs: list[str],
) -> tuple[Checkpoint, list[str]]:
    """The checkpoint from which this loader goes on, and sentences that say what differed and what that cost.

    The result is the same on all ranks, and is still for the old number of them. `costs` are those of a migration.
    """
    report, config = Report(f"{phrase}." for phrase in argument_differences(saved, identity)), setup.config
    report.add(*(sentence for change in changes for sentence in change.sentences))
    shrinks = any(change.new is None or change.has_removed or change.other_take for change in changes)
    changes = [change for change in changes if change.new is not None]
    kept = [None if change.other_data else change.old for change in changes] if checkpoint.carried else []
    checkpoint = replace(checkpoint, carried=tuple(None if old is None else checkpoint.carried[old] for old in kept))
    checkpoint = replace(checkpoint, given=_totals(checkpoint.given, changes) if config.data.is_mix else None)
    if not checkpoint.world_size:
        return checkpoint, report.sentences
    if unlisted := next((change for change in changes if change.unlisted), None):
        raise StateError(
            f"{unlisted.label} has other shards than the state, which is of version 1 and so does not list its own. "
            "Restore it with the same shards first, and save it again"
        )
    context.world_size = checkpoint.world_size
    if other_code := not report.sentences and not await _pool_comes_out_alike(checkpoint, setup, context):
        report.add("a function or the data gives other rows or batches than before.")
    needs_change = bool(report.sentences)
    if checkpoint.skip and needs_change:
        report.add(f"{checkpoint.skip} batches are yet to be skipped, and they are batches of this loader.")
    if config.steps is not None and checkpoint.taken > config.steps * checkpoint.turns:
        report.add(f"the pass has had {checkpoint.taken} steps, so it is over, and the next pass goes on from here.")
    if checkpoint.has_other_weights(config.data):
        report.add("the mix has other weights.")
    if checkpoint.shrunk and any(change.old is None or change.added or change.other_take for change in changes):
        report.add_cost("data was taken away earlier in this epoch. Any of that which is back comes again whole.")
    for change in changes:
        former = saved["sources"][change.old]["transforms"] if change.old is not None else ()
        if (change.other_transforms or other_code) and any(each.startswith("filter(") for each in former):
            report.add("rows that a filter has rejected, up to a pool ahead of the batches, stay out of this epoch.")
    for cost in costs:
        report.add_cost(cost)
    if not needs_change:
        return checkpoint, report.finished()

    ranks, endless = config.ranks.team(), config.steps is not None
    in_step, epochs = endless or ranks.uneven != "exact", by_epoch(checkpoint)
    if ranks.rank not in checkpoint.ranks if setup.traits.sharded else in_step:
        checkpoint.require_all_ranks()
    first = min(epochs)
    if len(epochs) > 1 and not endless:
        report.add_cost(f"some ranks had begun epoch {first + 1}, which will begin anew.")
        epochs = {first: epochs[first]}
    # What this rank could make of another's remainder would not fit that rank's own source.
    known = [ranks.rank] if setup.traits.sharded else list(checkpoint.ranks)
    adapters = [
        SourceAdapter(checkpoint, saved, identity, change, setup, context, report, other_code=other_code)
        for change in changes
    ]
    new = [
        await _carry_over({rank: old[rank] for rank in known}, epoch, adapters, saved, setup, context, report)
        for epoch, old in epochs.items()
    ]
    is_level = len(known) == checkpoint.world_size and not checkpoint.ahead
    checkpoint = with_epochs(checkpoint, new, checkpoint.step if is_level else None)
    pass_number, taken = (checkpoint.epoch, checkpoint.taken) if endless else (first, 0)
    checkpoint = replace(checkpoint, epoch=pass_number, first_epoch=first, taken=taken, in_step=in_step, late_layout=())
    return replace(checkpoint, shrunk=checkpoint.shrunk or shrinks), report.finished()


def _totals(given: Array | None, changes: list[SourceChange]) -> Array | None:
    """What today's sources have given. A new one has given nothing."""
    if given is None:
        return None
    return np.stack([0 * given[:, 0] if each.old is None else given[:, each.old] for each in changes], axis=1)


async def _pool_comes_out_alike(checkpoint: Checkpoint, setup: Setup, context: PassContext) -> bool:
    """Whether one of the open pools can be made again. Any other that cannot is closed when its turn comes."""
    ranks = [setup.config.ranks.team().rank] if setup.traits.sharded else sorted(checkpoint.ranks)
    opened = [(rank, own) for rank in ranks if (own := checkpoint.ranks.get(rank)) and own.digest]
    if not opened or not setup.traits.seekable:  # To read an iterable may move it on.
        return True
    context.rank, (_, before, digest) = opened[0]
    assert before

    async def last_step(own: int, _: int) -> int:
        return own

    try:
        async with aclosing(
            Planner(setup, context, context.rank, checkpoint.world_size, False, last_step).pools(before)
        ) as pools:
            pool = await anext(pools, None)
    except (ReplayError, FieldError):
        return False
    return pool is not None and pool.open.digest == digest


async def _carry_over(
    old: dict[int, Remainder | None],
    epoch: int,
    adapters: list[SourceAdapter],
    saved: Identity,
    setup: Setup,
    context: PassContext,
    report: Report,
) -> dict[int, Remainder]:
    """The new remainders of one epoch."""
    fresh = dict(zip(old, await new_epoch(setup, context, epoch, context.world_size, old), strict=True))
    fresh = {rank: left._replace(pools=1) for rank, left in fresh.items()}
    begun = {rank: left for rank, left in old.items() if left}
    if len(begun) < len(old) and not setup.traits.sharded:
        report.add_cost(f"epoch {epoch} begins anew, since the state does not tell every rank's share of it.")
        return fresh
    draws = [left.draws for left in begun.values() if left.draws is not None]
    if (draws or saved["sampler"] == "balanced") and not (setup.balances or setup.drawn_ahead):
        report.add_cost("the former sampler drew with replacement, so this epoch begins anew.")
        return fresh
    if draws and setup.balances:
        return {
            rank: left._replace(draws=share_of_draws(setup, sum(draws), number, len(fresh)))
            for number, (rank, left) in enumerate(fresh.items())
        }
    if not begun:
        return fresh
    by_source = [await each.shares(list(begun.values()), [fresh[rank] for rank in begun]) for each in adapters]
    same_sources = [each.change.old for each in adapters] == list(range(len(saved["sources"])))
    same_end = same_sources and saved["stop"] == setup.config.data.stop
    for (rank, left), shares in zip(begun.items(), zip(*by_source, strict=True), strict=True):
        ended = left.ended and same_end and all(each.keeps_its_share for each in adapters)
        left = left._replace(
            shares=shares, ended=ended, draws=None, pools=max(1, left.pools), layout=(), end_step=None, cut_to=None
        )
        # What each source has served counts on only if those that are left keep their proportions.
        total = sum(share.weight for share in shares) or 1
        left = left._replace(shares=tuple(share._replace(weight=share.weight / total) for share in shares))
        data = setup.config.data
        fresh[rank] = reweighted(left, data) if has_other_weights(left, data) or not saved["stop"] else left
    return fresh
