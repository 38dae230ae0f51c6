"""`mix`, which interleaves data sets."""

from collections.abc import Sequence
from typing import Any, Literal

from streamload import arguments
from streamload.data.measure import By, check_by
from streamload.dataset.dataset import Dataset
from streamload.dataset.late_checks import check_measured
from streamload.dataset.wrap import as_dataset
from streamload.recipe import Branch
from streamload.transforms.weigh import Weigh


def mix(
    datasets: Sequence[Any],
    *,
    weights: Sequence[float],
    by: By | None = None,
    stop: Literal["first", "all", "never"] = "first",
) -> Dataset:
    """Interleaves data sets in set shares. A restore may change the weights.

    Args:
        datasets: Data sets, or anything that a `Loader` takes as data.
        weights: Each one's share of the samples. A weight of 0 leaves one out.
        by: Make the weights shares of this field's tokens.
        stop: `"first"` ends with the first to run out. `"all"` repeats the shorter ones until each was seen
            whole. `"never"` repeats them all.
    """
    if not isinstance(datasets, list | tuple):
        raise TypeError(f"datasets must be a list of data sets, not {datasets!r:.80}")
    shares = [arguments.number("a weight", weight, allow_zero=True) for weight in weights]
    if len(shares) != len(datasets) or not any(shares):
        raise ValueError(f"give a weight for each of the {len(datasets)} data sets, and one above zero, not {shares}")
    arguments.choice("stop", stop, "first", "all", "never")
    weigh = Weigh(None if by is None else check_by(by))
    branches, members = [], list(map(as_dataset, datasets))
    for dataset, share in zip(members, shares, strict=True):
        check_measured(dataset, by, "mix")
        if dataset.stop not in (None, stop) or (dataset.stop and weigh not in dataset.branches[0].transforms):
            raise ValueError("a mix inside a mix must have the same by= and stop=")
        for branch in dataset.branches:
            transforms = branch.transforms if dataset.stop else (*branch.transforms, weigh)
            branches.append(Branch(branch.source, transforms, branch.weight * share / sum(shares)))
    return Dataset(tuple(branches), stop, max(each.splits for each in members))
