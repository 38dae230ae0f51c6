"""A loader's state as plain JSON with fixed keys.

All that varies is in one compressed string: torch.distributed.checkpoint cuts lists short, and may take each key from
another rank.
"""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from streamload.epoch.position import Begun, Head, MixCursor, Position, Recipe, Track, Waiting
from streamload.errors import StateError
from streamload.sources.source import Address, Cursor

VERSION = 1
_TUPLES = {kind.__name__: kind for kind in (Address, Begun, Cursor, Head, MixCursor, Position, Recipe, Track, Waiting)}


@dataclass(frozen=True)
class Saved:
    """Where a pass begins."""

    epoch: int
    first_epoch: int
    """The data's epoch at step 0. With `steps`, passes and the data's epochs are not the same."""
    step: int = 0
    world: int = 0
    """0 at the start of an epoch, which suits any number of ranks."""
    in_step: bool = True
    dealt: bool = False
    """The positions were dealt anew since step 0, so they cannot be found by counting batches from there."""
    taken: int = 0
    """With `steps`: how many of this pass's batches were given."""
    ranks: Mapping[int, tuple[int, Position | None]] = field(default_factory=dict)
    """Each known rank's step and position. Without a position, it is at the start of the epoch after `step` others."""


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        members = [_plain(member) for member in value]
        return {type(value).__name__: members} if hasattr(value, "_fields") else members
    if isinstance(value, np.ndarray):
        return {"table": value.T.tolist()}
    if isinstance(value, int) and value >= 2**53:
        return {"hex": f"{value:x}"}
    return value


def _restored(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_restored, value))
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "table":
        return np.array(content, np.int64).T
    return int(content, 16) if kind == "hex" else _TUPLES[kind](*map(_restored, content))


def dump_position(position: Position) -> bytes:
    return zlib.compress(json.dumps(_plain(position), separators=(",", ":")).encode(), 1)


def load_position(data: bytes) -> Position:
    return _restored(json.loads(zlib.decompress(data)))  # type: ignore[no-any-return]


def dump(saved: Saved, identity: Mapping[str, Any]) -> dict[str, Any]:
    content = {**vars(saved), "ranks": _plain(tuple(sorted(saved.ranks.items(), key=lambda item: item[0])))}
    packed = zlib.compress(json.dumps(content, separators=(",", ":")).encode())
    return {
        "version": VERSION,
        "epoch": saved.epoch,
        "step": saved.step,
        "loader": json.dumps(identity),
        "positions": base64.b64encode(packed).decode(),
    }


def load(state: Mapping[str, Any] | Sequence[Mapping[str, Any]], identity: Mapping[str, Any]) -> Saved:
    states = [_load_one(each, identity) for each in (state if isinstance(state, list | tuple) else [state])]
    if not states:
        raise StateError("the list of states is empty")
    begun = [each for each in states if each.world]
    first = min(begun or states, key=lambda each: each.epoch)
    if any(each.epoch < first.epoch or each.world not in (0, first.world) for each in states):
        raise StateError("the states are of different runs or epochs")
    if first.in_step and len({(each.epoch, each.step) for each in states}) > 1:
        steps = [(each.epoch, each.step) for each in states]
        raise StateError(f"the ranks' states must be taken at the same step, but their epochs and steps are {steps}")
    ranks = {rank: entry for each in begun if each.epoch == first.epoch for rank, entry in each.ranks.items()}
    if len(states) == first.world:
        for rank, each in enumerate(states):
            if each.epoch > first.epoch and each.world:
                raise StateError("the ranks' states are inside different epochs")
            if not each.world:
                ranks[rank] = each.epoch - first.epoch, None
    return replace(first, ranks=ranks, step=max(each.step for each in states))


def _load_one(state: Any, identity: Mapping[str, Any]) -> Saved:
    if not isinstance(state, Mapping) or not {"version", "loader", "positions"} <= state.keys():
        raise StateError(f"this is not a state from Loader.state_dict(): {state!r:.80}")
    if state["version"] != VERSION:
        raise StateError(f"the state has version {state['version']}, and this release of streamload reads {VERSION}")
    try:
        theirs = dict(json.loads(state["loader"]))
        content = json.loads(zlib.decompress(base64.b64decode(state["positions"])))
        saved = Saved(**{**content, "ranks": dict(_restored(content["ranks"]))})
    except (ValueError, TypeError, KeyError, zlib.error) as error:
        raise StateError("the state is damaged") from error
    ours = json.loads(json.dumps(identity))
    differences = [
        f"{name} was {theirs[name]} and is {value}"
        for name, value in ours.items()
        if value is not None and theirs.get(name) is not None and theirs[name] != value
    ]
    if differences:
        raise StateError(f"the state is from other data or arguments: {'; '.join(differences)}")
    return saved
