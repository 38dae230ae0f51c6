"""`mix`, which interleaves data sets."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from streamload import arguments
from streamload.data.measure import By, check_by
from streamload.dataset.dataset import Dataset
from streamload.dataset.late_checks import check_measured
from streamload.dataset.wrap import as_dataset
from streamload.errors import brief
from streamload.transforms.weigh import Weigh


def mix(
    datasets: Sequence[Any] | Mapping[str, Any],
    *,
    weights: Sequence[float] | Mapping[str, float],
    by: By | None = None,
    stop: Literal["first", "all", "never"] = "first",
) -> Dataset:
    """Interleaves data sets in set shares. A restore may change the weights.

    Args:
        datasets: Data sets, or anything that a `Loader` takes as data. A dict gives them names, by which
            `stats()`, `origins()` and saved states know them.
        weights: Each one's share of the samples, as a dict if they have names. A weight of 0 leaves one out.
        by: Make the weights shares of this field's tokens.
        stop: `"first"` ends with the first to run out. `"all"` repeats the shorter ones until each was seen
            whole. `"never"` repeats them all.
    """
    names, datasets, weights = _in_order(datasets, weights)
    shares = [
        arguments.number("a weight" if name is None else f"the weight of {name!r}", weight, allow_zero=True)
        for name, weight in zip(names, weights, strict=True)
    ]
    if not any(shares):
        raise ValueError(f"give a weight for each of the {len(datasets)} data sets, and one above zero, not {shares}")
    arguments.choice("stop", stop, "first", "all", "never")
    weigh = Weigh(None if by is None else check_by(by))
    branches, members = [], list(map(as_dataset, datasets))
    for name, dataset, share in zip(names, members, shares, strict=True):
        check_measured(dataset, by, "mix" if name is None else f"mix, for its source {name!r},")
        if dataset.stop not in (None, stop) or (dataset.stop and weigh not in dataset.branches[0].transforms):
            which = "" if name is None else f", unlike {name!r}"
            raise ValueError(f"a mix inside a mix must have the same by= and stop={which}")
        for branch in dataset.branches:
            transforms = branch.transforms if dataset.stop else (*branch.transforms, weigh)
            weight = branch.weight * share / sum(shares)
            branches.append(replace(branch, transforms=transforms, weight=weight, name=name or branch.name))
    return Dataset(tuple(branches), stop, max(each.splits for each in members))


def _in_order(datasets: Any, weights: Any) -> tuple[Sequence[str | None], Sequence[Any], Sequence[Any]]:
    """The names, the data sets and the weights, as lists of the same length."""
    if not isinstance(datasets, list | tuple | Mapping):
        raise TypeError(f"datasets must be a list of data sets, or a dict from name to data set, not {brief(datasets)}")
    if not isinstance(datasets, Mapping):
        if isinstance(weights, Mapping):
            raise TypeError("weights is a dict, so datasets must be one too, with the same names")
        if len(weights := list(weights)) != len(datasets):
            raise ValueError(f"give a weight for each of the {len(datasets)} data sets, not {weights}")
        return [None] * len(datasets), datasets, weights
    for name in datasets:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a source's name must be a string that is not empty, not {name!r}")
    if not isinstance(weights, Mapping):
        raise TypeError(f"the data sets have names, so weights must be a dict from name to weight, not {weights!r:.80}")
    faults = [f"{name!r} has no weight" for name in datasets if name not in weights]
    faults += [f"{name!r} has a weight but no data set" for name in weights if name not in datasets]
    if faults:
        raise ValueError(f"datasets and weights must have the same names, but {', and '.join(faults)}")
    return list(datasets), list(datasets.values()), [weights[name] for name in datasets]
