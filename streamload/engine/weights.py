"""Changes the weights of a remainder's sources: at a step of a mix's schedule, or after a restore with other ones."""

import numpy as np

from streamload.engine.remainder import Remainder
from streamload.recipe import Recipe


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
        share._replace(
            weight=weight,
            served=0,
            repeats=branch.repeats,
            extra=share.extra * (int(share.repeats or 0) == int(branch.repeats or 0)),
        )
        for share, weight, branch in zip(left.shares, weights, data.branches, strict=True)
    )
    later = tuple(reweighted(each._replace(earlier=step - each.step), data) for each in left.later)
    return left._replace(shares=shares, ended=False, later=later, until=until)


def next_weights(left: Remainder, data: Recipe) -> Remainder:
    """The same for the schedule's next entry. Each source keeps how far it is ahead of its weight, or behind.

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
