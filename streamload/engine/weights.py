"""Changes the weights of a remainder's sources: at a step of a mix's schedule, or after a restore with other ones."""

import math

import numpy as np

from streamload.engine.remainder import Remainder, Share
from streamload.recipe import Recipe

_ALL_USED = 1 << 50
"""A `Share.extra` above any cap, so that no further sample of the last lap is taken."""


def has_other_weights(left: Remainder, data: Recipe) -> bool:
    """Whether the remainder was planned with weights, their end or repeats that this data set does not have."""
    if len(left.shares) != len(data.branches):
        return False
    step = left.earlier + left.step
    weights, until = data.weights_at(step if left.until is None else min(step, left.until - 1))
    same = np.allclose([each.weight for each in left.shares], weights, rtol=1e-12, atol=0) and until == left.until
    return not same or [each.repeats for each in left.shares] != [each.repeats for each in data.branches]


def reweighted(left: Remainder, data: Recipe) -> Remainder:
    """The remainder under the weights of its step, which hold from here on."""
    weights, until = data.weights_at(step := left.earlier + left.step)
    shares = tuple(
        _with_repeats(share, branch.repeats)._replace(
            weight=weight, served=0, is_paused=not weight and (share.is_paused or bool(share.weight and left.pools))
        )
        for share, weight, branch in zip(left.shares, weights, data.branches, strict=True)
    )
    later = tuple(reweighted(each._replace(earlier=step - each.step), data) for each in left.later)
    return left._replace(shares=shares, ended=False, later=later, until=until)


def _with_repeats(share: Share, repeats: float | None) -> Share:
    """The share under another cap. If a lower one falls into a lap that has begun, the rest of that is left out."""
    if repeats and repeats < (share.repeats or math.inf) and 1 <= int(repeats) < share.next_lap:
        halves = tuple(each for each in share.half_used if each.range.lap < int(repeats))
        return share._replace(repeats=repeats, half_used=halves, extra=_ALL_USED)
    return share._replace(repeats=repeats, extra=share.extra * (int(share.repeats or 0) == int(repeats or 0)))


def awaited_weights(left: Remainder, data: Recipe) -> dict[int, float]:
    """The paused sources that have a part of their first lap left for a later entry, each with its next weight."""
    return {
        source: weight
        for source, (share, branch) in enumerate(zip(left.shares, data.branches, strict=True))
        if share.is_paused and left.until is not None and share.has_first_lap
        if (weight := next((weight for step, weight in branch.schedule if step >= left.until and weight), 0))
    }


def next_weights(left: Remainder, data: Recipe) -> Remainder:
    """The remainder at the schedule's next entry. Each source keeps how far it is ahead of its weight, or behind.

    Otherwise a source whose turn does not come between two entries would never give a sample.
    """
    new = reweighted(left._replace(later=()), data)
    old, weights = (np.array([share.weight for share in each.shares]) for each in (left, new))
    served = np.array([share.served for share in left.shares], float)
    if not (running := (old > 0) & (weights > 0) & [not share.is_empty for share in left.shares]).any():
        return new._replace(later=left.later)
    # What is owed shrinks with a weight, or a source that is being phased out would come in a burst.
    leads = (served - old * served[running].sum() / old[running].sum())[running]
    leads *= np.minimum(1, weights[running] / old[running])
    served = weights * max(0, (-leads / weights[running]).max())
    served[running] += leads
    shares = (share._replace(served=round(own)) for share, own in zip(new.shares, served.tolist(), strict=True))
    return new._replace(shares=tuple(shares), later=left.later)
