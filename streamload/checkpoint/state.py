"""A loader's state: plain JSON with five fixed keys, which `docs/state-format.md` describes.

All that varies is inside two strings, because torch.distributed.checkpoint cuts lists short, needs the same keys when
it loads as when it saved, and may take each key from another rank.
"""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from streamload.checkpoint import encoding, version_1
from streamload.checkpoint.checkpoint import Checkpoint, merge
from streamload.checkpoint.identity import Identity, differences
from streamload.data import order_rules
from streamload.errors import StateError

VERSION = 2
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, zlib.error)


def dump(checkpoint: Checkpoint, identity: Identity) -> dict[str, Any]:
    """The state for a checkpoint of a loader with this identity."""
    return {
        "version": VERSION,
        "epoch": checkpoint.epoch,
        "step": checkpoint.step,
        "loader": json.dumps(identity),
        "positions": base64.b64encode(encoding.pack(encoding.dump_checkpoint(checkpoint))).decode(),
    }


def load(
    state: Mapping[str, Any] | Sequence[Mapping[str, Any]], identity: Identity, *, strict: bool
) -> tuple[Checkpoint, Identity]:
    """The checkpoint in a state of any version, or in a list of every rank's, and the identity that it was saved with.

    With `strict`, that must agree with the one that is given.
    """
    states = state if isinstance(state, list | tuple) else [state]
    if not states:
        raise StateError("the list of states is empty")
    checkpoints, identities = zip(*(_load_one(each, identity, strict) for each in states), strict=True)
    if different := next(filter(None, (differences(identities[0], each) for each in identities[1:])), None):
        raise StateError(f"the states are of different runs: {'; '.join(different)}")
    return replace(merge(checkpoints), restored=True, lenient=not strict), identities[0]


def _load_one(state: Any, identity: Identity, strict: bool) -> tuple[Checkpoint, Identity]:
    if not isinstance(state, Mapping) or not {"version", "loader", "positions"} <= state.keys():
        raise StateError(f"this is not a state from Loader.state_dict(): {state!r:.80}")
    if state["version"] not in (1, VERSION):
        raise StateError(
            f"the state has version {state['version']}, and this release of streamload reads up to {VERSION}"
        )
    try:
        theirs, content = json.loads(state["loader"]), encoding.unpack(base64.b64decode(state["positions"]))
        if state["version"] == 1:
            theirs, checkpoint = version_1.load_identity(theirs, identity), version_1.load_checkpoint(content)
        else:
            checkpoint = encoding.load_checkpoint(content)
        different = differences(theirs, identity)
    except _DAMAGE as error:
        raise StateError("the state is damaged") from error
    if different and strict:
        raise StateError(
            f"the state is from other data or arguments: {'; '.join(different)}. If that is meant, load it with "
            "strict=False, which keeps the place as far as it can"
        )
    if checkpoint.world_size and not {version for _, version in checkpoint.rules} <= order_rules.VERSIONS.keys():
        raise StateError("the state's epoch was begun by a later release of streamload, whose order this one lacks")
    return checkpoint, theirs
