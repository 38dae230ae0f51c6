"""Counts what each batch holds of each source of a mix."""

import numpy as np

from streamload.data.block import LAP, SOURCE, places_among
from streamload.data.columns import Array, Indices
from streamload.engine.planning import PlannedPool
from streamload.runtime.late.steps import Mapped
from streamload.samplers.plan import PlanTable


def count_planned(pool: PlannedPool, plans: PlanTable, *, repeats: bool) -> Array:
    """Each source's samples, repeats and tokens in each of these plans. With `repeats`, every sample is one."""
    return _summed(pool, np.repeat(np.arange(len(plans)), plans.counts), *_count_rows(pool, plans, repeats), len(plans))


def count_mapped(mapped: Mapped, *, repeats: bool) -> Array:
    """The same for what late maps have made of a single plan."""
    block, pool, number, _ = mapped
    sources, planned = _count_rows(pool, pool.plans.select([number]), repeats)
    if pool.plans.packing:
        return _summed(pool, 0, sources, planned * (mapped.places() >= 0), 1)
    before = pool.late_rows(number).origin
    counts, kept = np.ones((3, len(block))), places_among(before, block.origin)
    # Where a batched map has regrouped the rows, they share the repeats.
    counts[1] = planned[1].mean() if kept is None else planned[1, kept]
    weigh = pool.setup.chains[sources[0]].weigh
    counts[2] = weigh.tokens_after(block, planned[2], before, pool.setup.describe) if weigh else 0
    return _summed(pool, 0, block.origin[:, SOURCE], counts, 1)


def _count_rows(pool: PlannedPool, plans: PlanTable, repeats: bool) -> tuple[Indices, Array]:
    """The source of each row of some plans, and what the row adds to its samples, repeats and tokens."""
    rows, origin = plans.all_rows(), pool.block.origin
    counts = np.ones((3, len(rows)))
    if not repeats:
        counts[1] = (origin[rows, LAP] > 0) | pool.planned_again(plans)
    if packing := plans.segments():
        # A sample that is split counts where it begins, and its tokens where they lie.
        counts[:2] *= packing.begins
        counts[2] = packing.lengths
    else:
        counts[2] = 0 if pool.tokens is None else pool.tokens[rows]
    return origin[rows, SOURCE], counts


def _summed(pool: PlannedPool, batch: Indices | int, sources: Indices, counts: Array, batches: int) -> Array:
    width = len(pool.setup.readers)
    sums = [np.bincount(batch * width + sources, each, batches * width) for each in counts]
    return np.stack(sums, axis=1).reshape(batches, width, 3)
