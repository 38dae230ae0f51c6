"""What a save was made from, so that `resume=True` never joins the parts of two different runs."""

import dataclasses
import json
import os
import sys
from collections.abc import Iterator
from functools import partial
from types import CodeType
from typing import Any

import xxhash

from streamload.formats.written.manifest import Inputs
from streamload.recipe import Branch
from streamload.sources.shards import ShardSource
from streamload.writing.writer import Layout

_WHERE_IT_RUNS = "processes", "executor", "concurrency"
_CODE = f"the functions' code in Python {sys.version_info.major}.{sys.version_info.minor}"
_ARGUMENTS = "the arguments that functools.partial gives the functions"
_FUNCTIONS = "the functions"


def inputs_of(branch: Branch, layout: Layout, *, by_rank: bool) -> Inputs:
    """With `by_rank`, the functions' arguments are left out, since each rank may give them its own device."""
    source, functions = branch.source, list[Any]()
    known = {key: value for key, value in source.identity().items() if key != "shard_list"}
    values = {f"the data's {key.replace('_', ' ')}": value for key, value in known.items()}
    if isinstance(source, ShardSource):
        values["the order of the shards"] = [shard.name for shard in source.shards]
        values["the options of read"] = source.options.skip, _described(source.shards[0].info, functions)
    values["the transforms"] = [(each.identity(), _described(each, functions)) for each in branch.transforms]
    values |= {f"the writer's {name}": getattr(layout, name) or "" for name in ("format", "shard_size", "compression")}
    layers = [list(_layers(each)) for each in functions]
    values[_CODE] = [_code(getattr(own[-1], "__code__", None) or _call_of(own[-1])) for own in layers]
    given = [[(each.args, each.keywords) for each in own if isinstance(each, partial)] for own in layers]
    values[_ARGUMENTS] = None if by_rank else _described(given, [], paths=False)
    hashed = (item for item in values.items() if item[1] is not None)
    return {name: xxhash.xxh3_64_hexdigest(json.dumps(value, default=str).encode()) for name, value in hashed}


def differences(stored: Inputs, now: Inputs, *, strict: bool = True) -> list[str]:
    """The names of those that differ. What only one side knows agrees."""
    names = (name for name, value in now.items() if stored.get(name, value) != value)
    return [name for name in names if strict or _FUNCTIONS not in name]


def _described(value: Any, functions: list[Any], *, paths: bool = True) -> Any:
    """The plain values in a transform. Other objects have no form that is the same in every process."""
    inner = partial(_described, functions=functions, paths=paths)
    if isinstance(value, str):
        return value if paths or not os.path.isabs(value) else None
    if isinstance(value, bool | int | float):
        return value
    if isinstance(value, list | tuple):
        return list(map(inner, value))
    if isinstance(value, dict):
        return {key: inner(value[key]) for key in sorted(key for key in value if isinstance(key, str))}
    if type(value).__module__.startswith("streamload."):
        names = [each.name for each in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else vars(value)
        return inner({name: getattr(value, name) for name in names if name not in _WHERE_IT_RUNS})
    if callable(value):
        functions.append(value)
    return None


def _layers(function: Any) -> Iterator[Any]:
    """The function, and then those that it wraps."""
    while function is not None:
        yield function
        function = function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)


def _call_of(function: Any) -> Any:
    kind = type(function)
    return getattr(kind.__call__, "__code__", None) or str(getattr(function, "__name__", kind.__name__))


def _code(code: Any) -> Any:
    """What a function does, without its name and its place in a file."""
    if isinstance(code, CodeType):
        return code.co_code.hex(), code.co_names, list(map(_code, code.co_consts))
    return sorted(map(repr, code)) if isinstance(code, frozenset) else repr(code)
