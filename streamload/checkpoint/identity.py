"""What a loader must have in common with the one that saved a state: the data, and the arguments that set its order."""

import json
from typing import Any, TypeAlias

import numpy as np

from streamload.engine.config import Config
from streamload.samplers.balanced import BalancedSampler
from streamload.samplers.batch import BatchSampler, Items
from streamload.samplers.bucket import BucketSampler
from streamload.samplers.group import GroupSampler
from streamload.samplers.pack import PackSampler
from streamload.samplers.sequence import SequenceSampler
from streamload.transforms.kinds import is_early_map

Identity: TypeAlias = dict[str, Any]
"""JSON whose keys and tags are part of the state's format."""

_SAMPLER_TAGS: dict[type, str] = {
    Items: "items",
    BatchSampler: "batch",
    BucketSampler: "bucket",
    GroupSampler: "group",
    BalancedSampler: "balanced",
    PackSampler: "pack",
    SequenceSampler: "sequence",
}
_NOT_COMPARED = "kind", "shard_list", "row_limits", "chosen_items"
"""The list changes if the data moves, and other keys tell in better words what the last two do."""
CUSTOM = "custom:"
"""This comes before the class name of a user's own sampler."""


def identify(config: Config) -> Identity:
    """A loader's identity. It may read some MB of local shards."""
    sources = [
        {**branch.source.identity(), "name": branch.name, "transforms": [each.identity() for each in branch.transforms]}
        for branch in config.data.branches
    ]
    return {**identify_arguments(config), "sources": sources}


def identify_arguments(config: Config) -> Identity:
    """The part of the identity that is not about the data. It is the same on all ranks."""
    kind, options = type(config.sampler), config.sampler.identity()
    if any(branch.source.sharded for branch in config.data.branches):
        # Ids or lengths that are given by index belong to this rank's items, and one rank's state serves all.
        by_index = {name for name, value in vars(config.sampler).items() if isinstance(value, np.ndarray | list)}
        options = {name: None if name in by_index else value for name, value in options.items()}
    transforms = [each for branch in config.data.branches for each in branch.transforms]
    return {
        "seed": config.seed,
        "shuffle": config.shuffle,
        "pool": config.pool_bytes,
        "pool_given": config.pool_given if any(map(is_early_map, transforms)) else None,
        "steps": config.steps is not None,
        "uneven": "the default" if config.cuts_batches else config.ranks.uneven or "fill",
        "sampler": _SAMPLER_TAGS.get(kind, CUSTOM + kind.__name__),
        "sampler_options": options,
        "stop": config.data.stop,
    }


def differences(saved: Identity, current: Identity) -> list[str]:
    """A phrase for each difference. What either side lacks or has as None is unknown, and agrees with anything."""
    names = [[source.get("name") for source in each["sources"]] for each in (saved, current)]
    if names[0] != names[1] and all(names[0] + names[1]):  # Comparing them place by place would only add noise.
        return [*argument_differences(saved, current), f"the sources were {names[0]} and are {names[1]}"]
    return _differing(*({**_arguments_by_phrase(each), **_sources_by_phrase(each)} for each in (saved, current)))


def argument_differences(saved: Identity, current: Identity) -> list[str]:
    """Those differences that are not about the data."""
    return _differing(_arguments_by_phrase(saved), _arguments_by_phrase(current))


def _differing(theirs: dict[str, Any], ours: dict[str, Any]) -> list[str]:
    return [
        f"{phrase} was {theirs[phrase]} and is {value}".replace("NoneType", "not set")
        for phrase, value in json.loads(json.dumps(ours)).items()
        if value is not None and theirs.get(phrase) not in (None, value)
    ]


def _arguments_by_phrase(identity: Identity) -> dict[str, Any]:
    """An identity's values under the words by which an error names them."""
    sampler, kind = identity["sampler"], sampler_class(identity["sampler"])
    return {
        **{key: identity[key] for key in ("seed", "shuffle", "pool", "uneven")},
        "the pool's size": {True: "given", False: "the default", None: None}[identity.get("pool_given")],
        "steps": "set" if identity["steps"] else "not set",
        "sampler": kind.__name__ if kind else f"your {sampler.removeprefix(CUSTOM)}",
        **{f"the sampler's {name}": value for name, value in identity["sampler_options"].items()},
        "the mix's stop": repr(identity["stop"]) if identity["stop"] else "not set",
    }


def _sources_by_phrase(identity: Identity) -> dict[str, Any]:
    sources = identity["sources"]
    phrases = {"the data": [source["kind"] for source in sources]}
    for index, source in enumerate(sources):
        suffix = f" of source {index}" if len(sources) > 1 else ""
        compared = [key for key in source if key not in _NOT_COMPARED]
        phrases |= {f"the data's {key.replace('_', ' ')}{suffix}": source[key] for key in compared}
    return phrases


def sampler_class(tag: str) -> type | None:
    """The built-in sampler that a tag stands for."""
    return next((kind for kind, own in _SAMPLER_TAGS.items() if own == tag), None)
