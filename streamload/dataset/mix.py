"""`mix`, which interleaves data sets."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Literal, TypeAlias

from streamload import arguments
from streamload.data.measure import By, check_by
from streamload.dataset.dataset import Dataset
from streamload.dataset.late_checks import check_measured
from streamload.dataset.wrap import as_dataset
from streamload.errors import brief
from streamload.formats.tokens.flat_arrays import TOKENS
from streamload.runtime.samples import tokens_by_metadata, total_length
from streamload.transforms.weigh import Weigh

Weights: TypeAlias = Sequence[float] | Mapping[str, float] | Literal["size"]


def mix(
    datasets: Sequence[Any] | Mapping[str, Any],
    *,
    weights: Weights,
    by: By | None = None,
    stop: Literal["first", "all", "never"] = "first",
    temperature: float = 1.0,
    schedule: Mapping[int, Weights] | None = None,
    repeats: Mapping[str, float] | Mapping[int, float] | None = None,
) -> Dataset:
    """Interleaves data sets in set shares. A restore may change the weights, the schedule and the repeats.

    Args:
        datasets: Data sets, or anything that a `Loader` takes as data. A dict gives them names, by which
            `stats()`, `origins()` and saved states know them.
        weights: Each one's share of the samples, as a dict if they have names. A weight of 0 leaves one out.
            `"size"` is each one's `count()`, or with `by` its tokens, which this call reads unless metadata tells them.
        by: Make the weights shares of this field's tokens.
        stop: `"first"` ends with the first to run out. `"all"` repeats the shorter ones until each was seen
            whole. `"never"` repeats them all.
        temperature: All weights are raised to `1 / temperature`, so above 1 they become more even.
        schedule: From a step to the weights that hold from there on. Steps count a rank's received and skipped batches
            from 0, over all passes, restores and resizes.
        repeats: From a source's name or index to the most readings of it in an epoch, over all ranks and rounded down
            to samples. With `stop="first"` the mix ends there. Otherwise the source leaves it.
    """
    names, members = _in_order(datasets)
    arguments.choice("stop", stop, "first", "all", "never")
    weigh, power = Weigh(None if by is None else check_by(by)), 1 / arguments.number("temperature", temperature)
    for name, member in zip(names, members, strict=True):
        check_measured(member, by, "mix" if isinstance(name, int) else f"mix, for its source {name!r},")
        if member.stop not in (None, stop) or (member.stop and weigh not in member.branches[0].transforms):
            which = "" if isinstance(name, int) else f", unlike {name!r}"
            raise ValueError(f"a mix inside a mix must have the same by= and stop={which}")
    sizes, caps = cache(lambda: [_size(*each, by) for each in zip(names, members, strict=True)]), _caps(names, repeats)

    def shares(given: Weights) -> list[float]:
        found = sizes() if isinstance(given, str) and given == "size" else _weights(names, given)
        if not (largest := max(found, default=0)):
            raise ValueError(f"give a weight for each of the {len(names)} data sets, and one above zero, not {found}")
        found = found if power == 1 else [(each / largest) ** power for each in found]
        total = sum(found)
        return [each / total for each in found]

    entries = {0: shares(weights)}
    for step, given in _mapping("schedule", "step to weights", schedule).items():
        try:
            entries[arguments.integer("a step of the schedule", step, 0)] = shares(given)
        except (TypeError, ValueError) as error:
            error.add_note(f"in the schedule's entry for step {step!r}")
            raise
    steps = sorted({*entries, *(step for member in members for step, _ in member.branches[0].schedule)})
    outer = [entries[0]]
    for step in steps[1:]:
        outer.append(entries.get(step, outer[-1]))
    branches = []
    for index, (name, member) in enumerate(zip(names, members, strict=True)):
        inner = [member.weights_at(step)[0] for step in steps]
        for number, branch in enumerate(member.branches):
            if (cap := caps.get(name, branch.repeats)) not in (None, 1) and branch.source.is_read_once:
                raise ValueError(f"source {name!r} can only be read once, so it cannot have repeats={cap}")
            own = [within[number] * among[index] for within, among in zip(inner, outer, strict=True)]
            branches.append(
                replace(
                    branch,
                    transforms=branch.transforms if member.stop else (*branch.transforms, weigh),
                    name=name if isinstance(name, str) else branch.name,
                    weight=own[0],
                    schedule=tuple(zip(steps[1:], own[1:], strict=True)),
                    repeats=cap,
                )
            )
    return Dataset(tuple(branches), stop, max(each.splits for each in members))


def _in_order(datasets: Any) -> tuple[list[str | int], list[Dataset]]:
    """The names, or else the indices, and the data sets."""
    if isinstance(datasets, list | tuple):
        return list(range(len(datasets))), list(map(as_dataset, datasets))
    if not isinstance(datasets, Mapping):
        raise TypeError(f"datasets must be a list of data sets, or a dict from name to data set, not {brief(datasets)}")
    for name in datasets:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a source's name must be a string that is not empty, not {name!r}")
    return list(datasets), list(map(as_dataset, datasets.values()))


def _weights(names: list[str | int], weights: Any) -> list[float]:
    """The weights as numbers, in the order of the data sets."""
    if isinstance(weights, str):
        raise ValueError(f"weights must be numbers or 'size', not {weights!r}")
    if 0 in names:
        if isinstance(weights, Mapping):
            raise TypeError("weights is a dict, so datasets must be one too, with the same names")
        if len(weights := list(weights)) != len(names):
            raise ValueError(f"give a weight for each of the {len(names)} data sets, not {weights}")
        return [arguments.number("a weight", each, allow_zero=True) for each in weights]
    if names and not isinstance(weights, Mapping):
        raise TypeError(f"the data sets have names, so weights must be a dict from name to weight, not {weights!r:.80}")
    known = set(names)
    faults = [f"{name!r} has no weight" for name in names if name not in weights]
    faults += [f"{name!r} has a weight but no data set" for name in weights if name not in known]
    if faults:
        raise ValueError(f"datasets and weights must have the same names, but {', and '.join(faults)}")
    return [arguments.number(f"the weight of {name!r}", weights[name], allow_zero=True) for name in names]


def _caps(names: list[str | int], repeats: Any) -> dict[str | int, float]:
    given = _mapping("repeats", "a source's name or index to a number", repeats)
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f"repeats names {unknown[0]!r}, but the mix's sources are {brief(names)}")
    return {name: arguments.number(f"the repeats of {name!r}", cap) for name, cap in given.items()}


def _mapping(name: str, kind: str, given: Any) -> Mapping[Any, Any]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"{name} must be a dict from {kind}, not {brief(given)}")
    return given or {}


def _size(name: str | int, data: Dataset, by: By | None) -> float:
    """The samples or tokens of one reading. A mix has those of all its sources."""
    if any(branch.source.is_read_once for branch in data.branches):
        raise TypeError(f"source {name!r} is an iterator, which counting would use up; give numbers as weights")
    alone = [Dataset((replace(branch, weight=1.0, schedule=(), repeats=None),)) for branch in data.branches]
    if by is None and any(tokens_by_metadata(each, TOKENS) is not None for each in alone):
        raise ValueError(f"source {name!r} is flat token files, each of which counts as one sample; give by={TOKENS!r}")
    return sum(each.count() if by is None else total_length(each, by) for each in alone)
