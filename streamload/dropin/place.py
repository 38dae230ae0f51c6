"""How far a `DataLoader`'s caller has got in an epoch, and the state that stores this."""

import base64
import pickle
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from streamload.dropin import safe_pickle
from streamload.dropin.randomness import States
from streamload.errors import StateError

VERSION = 2


@dataclass
class WorkerPlace:
    """How far one worker, or the main process if there is none, has got. The fields' names are stored."""

    batches: int = 0
    """How many of its batches the caller has received."""
    random: States = field(default_factory=dict)
    own_state: bytes | None = None
    """What its dataset and that dataset's iterator gave as their states."""
    saved_at: int = 0
    """After how many batches those two were taken. An iterable is passed over from there."""
    ended: bool = False
    unsaved: str | None = None
    """Why the state of a map-style dataset is not in `own_state`, though it has one."""
    epoch: int | None = None
    """That of an iterable with `set_epoch`."""
    trace: dict[str, Any] | None = None
    """What an iterable has given, as `Trace` stores it."""


@dataclass
class SamplerPlace:
    """What it takes to draw an epoch's indices again. The fields' names are stored."""

    epochs: dict[str, int] = field(default_factory=dict)
    """The `epoch` of each sampler that has one, when the epoch began."""
    at_iter: States = field(default_factory=dict)
    at_first_draw: States = field(default_factory=dict)
    """The generators that `iter` and the first draw moved, as they were before."""
    first_indices: int | None = None
    """A hash of the first draw."""
    own_state: bytes | None = None
    """The state of a sampler that has one, after the draws that are done."""


@dataclass
class Place:
    """All that a `DataLoader`'s state holds. The fields' names are stored."""

    arguments: dict[str, Any]
    """What must be the same for the rest to have meaning."""
    rank: int
    world_size: int
    workers: list[WorkerPlace]
    sampler: SamplerPlace = field(default_factory=SamplerPlace)
    in_epoch: bool = False
    """Otherwise the next pass begins a new epoch."""
    base_seed: int | None = None
    done: int = 0
    """The caller has received the batches of the draws before this one."""
    also_done: list[int] = field(default_factory=list)
    """With `in_order=False`, also those of these later draws."""
    next_worker: int = 0
    random: States = field(default_factory=dict)
    """The generators of the main process, when the state was taken."""

    def dump(self) -> dict[str, Any]:
        """The state, which is plain JSON with fixed keys."""
        place = base64.b64encode(zlib.compress(safe_pickle.dumps(asdict(self)), 1)).decode()
        step = sum(each.batches for each in self.workers) if self.in_epoch else 0
        return {"kind": "DataLoader", "version": VERSION, "step": step, "place": place}

    @classmethod
    def load(cls, state: Any) -> "Place":
        if not isinstance(state, Mapping) or state.get("kind") != "DataLoader":
            raise StateError(f"this is not a state from streamload's DataLoader.state_dict(): {state!r:.80}")
        if state.get("version") not in range(1, VERSION + 1):
            raise StateError(f"the state has version {state.get('version')}, and this release reads up to {VERSION}")
        try:
            stored = safe_pickle.loads(zlib.decompress(base64.b64decode(state["place"])))
            workers = [WorkerPlace(**each) for each in stored["workers"]]
            return cls(**{**stored, "workers": workers, "sampler": SamplerPlace(**stored["sampler"])})
        except (ValueError, TypeError, LookupError, EOFError, zlib.error, pickle.UnpicklingError) as error:
            raise StateError("the state is damaged") from error
