"""What a save was made from, so that `resume=True` never joins the parts of two different runs."""

import dataclasses
import json
import sys
from functools import partial
from typing import Any

import xxhash

from streamload.formats.written.manifest import Inputs
from streamload.recipe import Branch
from streamload.saving.functions import code_and_values
from streamload.sources.shards import ShardSource
from streamload.writing.writer import Layout

_NOT_COMPARED = "processes", "executor", "concurrency", "skip"
_FUNCTION = "function "
_SKIPS = "on_error"
"""Only a run that skips has this. It may go on with one that raised, whose finished parts have no gaps."""


def inputs_of(branch: Branch, layout: Layout, *, rank: int) -> Inputs:
    """The functions' values count on rank 0 alone, since each rank may give them its own device."""
    source, functions, skips = branch.source, list[Any](), any(getattr(t, "skip", False) for t in branch.transforms)
    known = {key: value for key, value in source.identity().items() if key != "shard_list"}
    values = {f"the data's {key.replace('_', ' ')}": value for key, value in known.items()}
    if isinstance(source, ShardSource):
        values["the order of the shards"] = [shard.name for shard in source.shards]
        values["the options of read"] = [_described(source.shards[0].info, functions)]
        skips |= source.options.skip
    values["the transforms"] = [(type(each).__name__, _described(each, functions)) for each in branch.transforms]
    values |= {f"the writer's {name}": getattr(layout, name) or "" for name in ("format", "shard_size", "compression")}
    values[_SKIPS] = skips or None
    for number, function in enumerate(functions, 1):
        code, given = code_and_values(function)
        values[f"the code of {_FUNCTION}{number} in Python {sys.version_info.major}.{sys.version_info.minor}"] = code
        values |= {f"{name} in {_FUNCTION}{number}": repr(value) for name, value in given.items() if not rank}
    hashed = (item for item in values.items() if item[1] is not None)
    return {name: xxhash.xxh3_64_hexdigest(json.dumps(value, default=str).encode()) for name, value in hashed}


def differences(stored: Inputs, now: Inputs, *, strict: bool = True) -> list[str]:
    """The names of those that differ. What only one side knows agrees."""
    names = [name for name, value in now.items() if stored.get(name, value) != value]
    names += [_SKIPS] * (_SKIPS in stored and _SKIPS not in now)
    return [name for name in names if strict or not (_FUNCTION in name or name == _SKIPS)]


def _described(value: Any, functions: list[Any]) -> Any:
    """The plain values in a transform. Other objects have no form that is the same in every process."""
    inner = partial(_described, functions=functions)
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return list(map(inner, value))
    if isinstance(value, dict):
        return {key: inner(value[key]) for key in sorted(key for key in value if isinstance(key, str))}
    if type(value).__module__.startswith("streamload."):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        names = [each.name for each in fields] or getattr(value, "__dict__", [])
        return inner({name: getattr(value, name) for name in names if name not in _NOT_COMPARED})
    if callable(value):
        functions.append(value)
    return None
