"""A loader's state: plain JSON with five fixed keys, which `docs/state-format.md` describes.

All that varies is inside two strings, because torch.distributed.checkpoint cuts lists short, needs the same keys when
it loads as when it saved, and may take each key from another rank.
"""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

from streamload.checkpoint import encoding
from streamload.checkpoint.adapt import adapt
from streamload.checkpoint.changes import source_changes
from streamload.checkpoint.checkpoint import Checkpoint, merge
from streamload.checkpoint.identity import Identity, differences
from streamload.concurrency.context import PassContext
from streamload.engine.setup import Setup
from streamload.errors import StateError

VERSION = 3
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


class Loading:
    """A state of any version, or a list of every rank's, on its way into a loader with this identity.

    With `strict`, the identity must agree with the one that the state was saved with.
    """

    def __init__(
        self, given: Mapping[str, Any] | Sequence[Mapping[str, Any]], identity: Identity, *, strict: bool
    ) -> None:
        self._states: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        self._identity, self._strict = json.loads(json.dumps(identity)), strict
        if not self._states:
            raise StateError("the list of states is empty")
        self._saved, *others = map(self._identity_of, self._states)
        if different := next(filter(None, (differences(self._saved, each) for each in others)), None):
            raise StateError(f"the states are of different runs: {'; '.join(different)}")
        self._is_old = any(each["version"] < VERSION for each in self._states)
        self.needs_data = self._is_old or not strict
        """Whether to call `adapted`, and not `checkpoint`."""

    def _identity_of(self, state: Any) -> Identity:
        if not isinstance(state, Mapping) or not {"version", "loader", "positions"} <= state.keys():
            raise StateError(f"this is not a state from Loader.state_dict(): {state!r:.80}")
        if state["version"] not in range(1, VERSION + 1):
            raise StateError(
                f"the state has version {state['version']}, and this release of streamload reads up to {VERSION}"
            )
        try:
            is_old = state["version"] < VERSION
            saved: Identity = _migration().identity_of(state, self._identity) if is_old else json.loads(state["loader"])
            different = differences(saved, self._identity)
        except _DAMAGE as error:
            raise StateError("the state is damaged") from error
        if different and self._strict:
            raise StateError(
                f"the state is from other data or arguments: {'; '.join(different)}. If that is meant, load it with "
                "strict=False, which keeps the place as far as it can"
            )
        return saved

    def checkpoint(self) -> Checkpoint:
        try:
            found = [
                encoding.load_checkpoint(encoding.unpack(base64.b64decode(each["positions"]))) for each in self._states
            ]
        except _DAMAGE as error:
            raise StateError("the state is damaged") from error
        return replace(merge(found), restored=True, lenient=not self._strict)

    async def adapted(self, setup: Setup, context: PassContext) -> tuple[Checkpoint, list[str]]:
        """The checkpoint, and sentences that say what differed and what that cost. It may read some of the data."""
        changes, costs = source_changes(self._saved, self._identity), list[str]()
        if self._is_old:
            checkpoint = await _migration().migrate(
                context, self._states, self._saved, setup.config, changes, None if self._strict else costs
            )
        else:
            checkpoint = self.checkpoint()
        return (
            (checkpoint, [])
            if self._strict
            else await adapt(checkpoint, self._saved, self._identity, changes, setup, context, costs)
        )


def _migration() -> Any:
    """It is large, and few programs need it."""
    return import_module("streamload.checkpoint.migrate")
